"""Ops that compute in integers, wholly or in part."""

from lstmconv.ir import Graph
from lstmconv.ops.quantization import Quantize
from lstmconv.ops.quantized.hybrid import HYBRIDS, HybridCell, HybridLstm, HybridRnn, Rounded
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.quantized.ordinary import Quantized
from lstmconv.ops.recurrent import Bidirectional

__all__ = [
    "HYBRIDS",
    "HybridCell",
    "HybridLstm",
    "HybridRnn",
    "IntegerLstm",
    "Quantized",
    "Rounded",
    "rounds",
]


def rounds(graph: Graph) -> bool:
    """Whether values are rounded to integers as the graph runs, which runtimes do differently."""
    ops = (n.op.forward if isinstance(n.op, Bidirectional) else n.op for n in graph.walk())
    return any(
        isinstance(op, Quantize | Quantized | Rounded | HybridCell | IntegerLstm) for op in ops
    )
