"""Ops that compute in integers, wholly or in part."""

from lstmconv.ops.quantized.cells_16x8 import CELLS_16X8, Cell16x8, Gru16x8, Lstm16x8, Rnn16x8
from lstmconv.ops.quantized.hybrid import HYBRIDS, HybridCell, HybridLstm, HybridRnn, Rounded
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.quantized.ordinary import Quantized

__all__ = [
    "CELLS_16X8",
    "HYBRIDS",
    "Cell16x8",
    "Gru16x8",
    "HybridCell",
    "HybridLstm",
    "HybridRnn",
    "IntegerLstm",
    "Lstm16x8",
    "Quantized",
    "Rnn16x8",
    "Rounded",
]
