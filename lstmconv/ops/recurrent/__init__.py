"""The recurrent ops."""

from lstmconv.ops.recurrent.base import PER_GATE, Gates, Operands, Recurrent, operands_of, present
from lstmconv.ops.recurrent.bidirectional import Bidirectional
from lstmconv.ops.recurrent.lstm import CELL, FORGET, GATE_NORM, INPUT, OUTPUT, Lstm
from lstmconv.ops.recurrent.simple import Gru, Rnn
