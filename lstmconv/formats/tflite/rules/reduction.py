"""Reductions, softmax and normalization."""

import math

import tflite

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, int32s, writes
from lstmconv.ir import I32, Node, Value
from lstmconv.ops import ArgReduce, CumSum, Reduce, Softmax

REDUCTIONS = {
    "SUM": "sum",
    "MEAN": "mean",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
}
_NAMES = {kind: name for name, kind in REDUCTIONS.items()}
_L2_EPSILON = 1e-6


@reads(*REDUCTIONS)
def read_reduce(node: SourceNode) -> Value:
    kind, keep = REDUCTIONS[node.kind], bool(node.option("KeepDims"))
    return ops.reduce(kind, node.input(), node.integers_at(1), keep, if_empty=math.nan)


@reads("REDUCE_ANY", "REDUCE_ALL")
def read_logical_reduce(node: SourceNode) -> Value:
    kind, keep = "max" if node.kind == "REDUCE_ANY" else "min", bool(node.option("KeepDims"))
    return ops.less(0, ops.reduce(kind, ops.cast(node.input(), I32), node.integers_at(1), keep))


@writes(Reduce)
def write_reduce(node: Node[Reduce], w: Writer) -> None:
    op = node.op
    w.emit(_NAMES[op.kind], [node.input, int32s(op.axes)], node.outputs, KeepDims=op.keep)


@reads("ARG_MAX", "ARG_MIN")
def read_arg_reduce(node: SourceNode) -> Value:
    x, dtype = node.input(), node.output_type().dtype
    require(dtype.kind == "i", f"an index cannot be {dtype}")
    return ArgReduce(node.kind[4:].lower(), ops.axis_of(node.integer_at(1), x.rank), dtype)(x)


@writes(ArgReduce)
def write_arg_reduce(node: Node[ArgReduce], w: Writer) -> None:
    op, code = node.op, getattr(tflite.TensorType, node.op.dtype.name.upper())
    w.emit(f"ARG_{op.kind.upper()}", [node.input, int32s(op.axis)], node.outputs, OutputType=code)


@reads("CUMSUM")
def read_cumsum(node: SourceNode) -> Value:
    options = node.option("Exclusive"), node.option("Reverse")
    return ops.cumsum(node.input(), node.integer_at(1), *options)


@writes(CumSum)
def write_cumsum(node: Node[CumSum], w: Writer) -> None:
    w.emit("CUMSUM", [node.input, int32s(node.op.axis)], node.outputs, Exclusive=False)


@reads("SOFTMAX", "LOG_SOFTMAX")
def read_softmax(node: SourceNode) -> Value:
    x, log = node.input(), node.kind == "LOG_SOFTMAX"
    beta = 1 if log else node.option("Beta")
    return Softmax(x.rank - 1, log)(x if beta == 1 else ops.mul(x, beta))


@writes(Softmax)
def write_softmax(node: Node[Softmax], w: Writer) -> None:
    if node.op.log:
        w.emit("LOG_SOFTMAX", node.inputs, node.outputs)
    else:
        w.emit("SOFTMAX", node.inputs, node.outputs, Beta=1.0)


@reads("L2_NORMALIZATION")
def read_l2_normalization(node: SourceNode) -> Value:
    x = node.input()
    length = ops.sqrt(ops.reduce("sum", ops.mul(x, x), [-1], keep=True))
    return ops.div(x, ops.maximum(length, _L2_EPSILON))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def read_local_response_norm(node: SourceNode) -> Value:
    names = ("Radius", "Radius", "Bias", "Alpha", "Beta")
    return ops.local_response_norm(node.input(), *map(node.option, names))
