"""Ops that compute in integers, wholly or in part."""

from lstmconv.ops.quantized.hybrid import HYBRIDS, HybridCell, HybridLstm, HybridRnn, Rounded
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.quantized.ordinary import Quantized

__all__ = [
    "HYBRIDS",
    "HybridCell",
    "HybridLstm",
    "HybridRnn",
    "IntegerLstm",
    "Quantized",
    "Rounded",
]
