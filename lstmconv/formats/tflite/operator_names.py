"""What a TFLite runtime loses with each builtin operator that it lacks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import tflite

from lstmconv import ops
from lstmconv.formats.exclusion import OperatorNames
from lstmconv.formats.files import Source
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import names_of
from lstmconv.formats.tflite.rules import elementwise, reduction
from lstmconv.formats.tflite.rules.recurrent import OneStep
from lstmconv.ir import Node, Op
from lstmconv.ops import Binary, Lstm, Pad, Rnn, Unary
from lstmconv.ops.quantized import HybridLstm, HybridRnn, IntegerLstm
from lstmconv.passes.legalize.decompositions.control import writes_rows
from lstmconv.passes.legalize.idioms import Split, Stack


def _in_file(source: Source) -> Iterator[str]:
    return (op.name for graph in decode(source.data).subgraphs for op in graph.operators)


def _has_one_slope(node: Node[Any]) -> bool:
    return node.operands[1].type.size == 1 and ops.is_constant(node.operands[1])


def _is_op(op: Op, node: Node[Any]) -> bool:
    return bool(node.op == op)


_ONLY_IF: dict[str, Callable[[Node[Any]], object]] = {
    **{name: partial(_is_op, op) for op, name in elementwise.CLIPS.items()},
    "LEAKY_RELU": _has_one_slope,
    "PRELU": lambda node: not _has_one_slope(node),
    "DYNAMIC_UPDATE_SLICE": writes_rows,
    "PADV2": lambda node: node.op.value,
    "SPLIT": lambda node: not node.op.drops_axis,
    "UNPACK": lambda node: node.op.drops_axis,
    "LSTM": lambda node: isinstance(node.op.cell, Lstm),
    "RNN": lambda node: isinstance(node.op.cell, Rnn),
}
_SCATTERS = [ops.Scatter, ops.ScatterReduce]
NAMES = OperatorNames(
    known=set(names_of(tflite.BuiltinOperator).values()),
    in_file=_in_file,
    ops={
        **{name: Unary.variants(kind) for name, kind in elementwise.UNARY.items()},
        **{name: Binary.variants(kind) for name, kind in elementwise.BINARY.items()},
        **{name: ops.Reduce.variants(kind) for name, kind in reduction.REDUCTIONS.items()},
        **{name: [ops.Clip] for name in elementwise.CLIPS.values()},
        "GELU": Unary.variants("gelu gelu_tanh"),
        "LEAKY_RELU": Binary.variants("prelu"),
        "SELECT_V2": [ops.Where, *_SCATTERS],
        "SCATTER_ND": _SCATTERS,
        "DYNAMIC_UPDATE_SLICE": [ops.Loop],
        "PAD": Pad.variants("constant"),
        "PADV2": Pad.variants("constant"),
        "MIRROR_PAD": Pad.variants("reflect symmetric"),
        "TILE": [ops.Tile],
        "PACK": [Stack],
        "SPLIT": [Split],
        "UNPACK": [Split],
        "RANGE": [ops.Iota],
        "TOPK_V2": [ops.TopK],
        "CUMSUM": [ops.CumSum],
        "RESIZE_BILINEAR": [ops.Resize],
        "FULLY_CONNECTED": [ops.Dense],
        "BATCH_MATMUL": [ops.MatMul],
        "MAX_POOL_2D": ops.Pool.variants("max"),
        "AVERAGE_POOL_2D": ops.Pool.variants("average"),
        "LSTM": [OneStep],
        "RNN": [OneStep],
        "UNIDIRECTIONAL_SEQUENCE_LSTM": [Lstm, HybridLstm, IntegerLstm],
        "UNIDIRECTIONAL_SEQUENCE_RNN": [Rnn, HybridRnn],
    },
    only_if=_ONLY_IF,
    pairs={"BIDIRECTIONAL_SEQUENCE_LSTM": Lstm, "BIDIRECTIONAL_SEQUENCE_RNN": Rnn},
    fields={"WHILE": {"loops": False}, "IF": {"branches": False}, "FILL": {"has_fill": False}},
)
