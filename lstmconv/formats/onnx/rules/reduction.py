"""Reductions and softmax."""

from collections.abc import Callable

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.onnx.reader import SourceNode, in_float32, reads
from lstmconv.formats.onnx.tensors import CODES
from lstmconv.formats.onnx.writer import Writer, int64s, writes
from lstmconv.ir import BOOL, F32, F64, I32, I64, Node, Value, constant, dims, sizes
from lstmconv.ops import ArgReduce, CumSum, Reduce, Softmax

Combine = Callable[[str, Value], Value]


def _log_sum_exp(x: Value, over: Combine) -> Value:
    bounds = np.finfo(x.dtype)  # infinity minus itself would be NaN
    top = ops.Clip(float(bounds.min), float(bounds.max))(over("max", x))
    return ops.add(ops.log(over("sum", ops.exp(ops.sub(x, top)))), top)


_PLAIN = {f"Reduce{kind.title()}": kind for kind in ops.reduction.REDUCTIONS}
_COMPOSED: dict[str, Callable[[Value, Combine], Value]] = {
    "ReduceL1": lambda x, over: over("sum", ops.absolute(x)),
    "ReduceL2": lambda x, over: ops.sqrt(over("sum", ops.mul(x, x))),
    "ReduceSumSquare": lambda x, over: over("sum", ops.mul(x, x)),
    "ReduceLogSum": lambda x, over: ops.log(over("sum", x)),
    "ReduceLogSumExp": _log_sum_exp,
}


@reads(*_PLAIN, *_COMPOSED)
def read_reduce(node: SourceNode) -> Value:
    x, keep = node.input(), node.flag("keepdims", True)
    everything = () if node.integer("noop_with_empty_axes", 0) else range(x.rank)
    axes = node.moved_integers("axes", 1) or everything
    if node.kind in _PLAIN and x.dtype == BOOL:
        return ops.less(0, ops.reduce(_PLAIN[node.kind], ops.cast(x, I32), axes, keep))
    if node.kind in _PLAIN:
        return ops.reduce(_PLAIN[node.kind], x, axes, keep, if_empty=0)
    stays_integer = not x.type.is_float and node.kind in ("ReduceL1", "ReduceSumSquare")
    real = x if stays_integer or x.dtype == F64 else ops.cast(x, F32)
    result = _COMPOSED[node.kind](real, lambda kind, v: ops.reduce(kind, v, axes, keep=True))
    result = ops.cast(result, x.dtype)
    return result if keep else ops.squeeze(result, *axes)


@reads("GlobalLpPool")
@in_float32
def read_global_lp_pool(node: SourceNode) -> Value:
    x, p, power = node.input(), node.integer("p", 2), ops.Binary("pow")
    require(p > 0, "p must be positive")
    return power(ops.reduce("sum", power(ops.absolute(x), p), range(2, x.rank), keep=True), 1 / p)


@reads("GlobalAveragePool", "GlobalMaxPool")
def read_global_pool(node: SourceNode) -> Value:
    kind = "max" if node.kind == "GlobalMaxPool" else "mean"
    return ops.reduce(kind, node.input(), range(2, node.input().rank), keep=True)


@writes(Reduce)
def write_reduce(node: Node[Reduce], w: Writer) -> None:
    op = node.op
    since, axes = 13 if op.kind == "sum" else 18, {"axes": int64s(*op.axes)}
    w.emit_moved(f"Reduce{op.kind.title()}", node, since, {**axes}, keepdims=int(op.keep))


@reads("ArgMax", "ArgMin")
def read_arg_reduce(node: SourceNode) -> Value:
    x = node.input()
    axis = node.axis(x.rank, 0)
    find = ArgReduce(node.kind[3:].lower(), axis, I64)
    if node.integer("select_last_index", 0):
        result = ops.sub(sizes(x.shape[axis] - 1), find(ops.reverse(x, axis)))
    else:
        result = find(x)
    return ops.unsqueeze(result, axis) if node.integer("keepdims", 1) else result


@writes(ArgReduce)
def write_arg_reduce(node: Node[ArgReduce], w: Writer) -> None:
    op = node.op
    outputs = node.outputs if op.dtype == I64 else ()
    found = w.emit(f"Arg{op.kind.title()}", node.inputs, outputs, axis=op.axis, keepdims=0)
    if not outputs:
        w.emit("Cast", [found], node.outputs, to=CODES[op.dtype])


@reads("CumSum")
def read_cumsum(node: SourceNode) -> Value:
    x = node.input()
    axes = node.moved_integers("axis", 1) or ()
    require(len(axes) == 1, "the axis must be one number")
    return ops.cumsum(x, axes[0], node.flag("exclusive"), node.flag("reverse"))


@writes(CumSum)
def write_cumsum(node: Node[CumSum], w: Writer) -> None:
    w.emit("CumSum", [node.input, constant(node.op.axis, I64)], node.outputs)


@reads("Softmax", "LogSoftmax", "Hardmax")
def read_softmax(node: SourceNode) -> Value:
    is_old = node.opset < 13  # it used to span this axis and all later ones
    axis = node.axis(node.input().rank, 1 if is_old else -1)
    x = merged_from(node.input(), axis) if is_old else node.input()
    if node.kind == "Hardmax":
        best = ops.unsqueeze(ArgReduce("max", axis)(x), axis)
        result = ops.cast(ops.equal(best, ops.positions(x.shape, axis)), x.dtype)
    else:
        result = Softmax(axis, node.kind == "LogSoftmax")(x)
    return ops.reshape(result, node.input().shape)


@writes(Softmax)
def write_softmax(node: Node[Softmax], w: Writer) -> None:
    w.emit("LogSoftmax" if node.op.log else "Softmax", node.inputs, node.outputs, axis=node.op.axis)


def merged_from(x: Value, axis: int) -> Value:
    return ops.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
