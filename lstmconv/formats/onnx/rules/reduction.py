"""Reductions, softmax and normalization."""

from collections.abc import Callable

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import CODES
from lstmconv.formats.onnx.writer import Writer, int64s, writes
from lstmconv.ir import BOOL, I32, I64, Node, Value, constant, dims, sizes
from lstmconv.ops import ArgReduce, CumSum, LayerNorm, Reduce, Softmax

LAYER_NORM_OPSET = 17
Combine = Callable[[str, Value], Value]


def _log_sum_exp(x: Value, over: Combine) -> Value:
    top = over("max", x)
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
    x, keep = node.input(), bool(node.integer("keepdims", 1))
    everything = () if node.integer("noop_with_empty_axes", 0) else range(x.rank)
    axes = node.moved_integers("axes", 1) or everything
    if node.kind in _PLAIN and x.dtype == BOOL:
        return ops.less(0, ops.reduce(_PLAIN[node.kind], ops.cast(x, I32), axes, keep))
    if node.kind in _PLAIN:
        return ops.reduce(_PLAIN[node.kind], x, axes, keep)
    result = _COMPOSED[node.kind](x, lambda kind, value: ops.reduce(kind, value, axes, keep=True))
    return result if keep else ops.squeeze(result, *axes)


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
    return ops.cumsum(
        x, axes[0], bool(node.integer("exclusive", 0)), bool(node.integer("reverse", 0))
    )


@writes(CumSum)
def write_cumsum(node: Node[CumSum], w: Writer) -> None:
    w.emit("CumSum", [node.input, constant(node.op.axis, I64)], node.outputs)


@reads("Softmax", "LogSoftmax")
def read_softmax(node: SourceNode) -> Value:
    x, log = node.input(), node.kind == "LogSoftmax"
    if node.opset >= 13:
        return Softmax(node.axis(x.rank, -1), log)(x)
    axis = node.axis(x.rank, 1)  # it used to span this axis and all later ones
    return ops.reshape(Softmax(axis, log)(_merged_from(x, axis)), x.shape)


@writes(Softmax)
def write_softmax(node: Node[Softmax], w: Writer) -> None:
    w.emit("LogSoftmax" if node.op.log else "Softmax", node.inputs, node.outputs, axis=node.op.axis)


def _merged_from(x: Value, axis: int) -> Value:
    return ops.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))


@reads("LayerNormalization")
def read_layer_norm(node: SourceNode) -> Value:
    x = node.input()
    axis = node.axis(x.rank, -1)
    scale, bias = (
        part and _merged_from(ops.broadcast(part, x.shape[axis:]), 0)
        for part in (node.input(1), node.optional(2))
    )
    result = LayerNorm(node.real("epsilon", 1e-5))(_merged_from(x, axis), scale, bias)
    return ops.reshape(result, x.shape)


@writes(LayerNorm)
def write_layer_norm(node: Node[LayerNorm], w: Writer) -> None:
    w.needs(LAYER_NORM_OPSET)
    w.emit("LayerNormalization", node.inputs, node.outputs, epsilon=node.op.epsilon)


def _per_channel(vector: Value, x: Value) -> Value:
    require(x.rank >= 2, f"{x.type} has no channels")
    return ops.reshape(ops.cast(vector, x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


@reads("BatchNormalization")
def read_batch_norm(node: SourceNode) -> Value:
    if node.integer("training_mode", 0):
        raise UnsupportedError("this batch norm trains", hint="export the model in evaluation mode")
    x, scale, bias, mean, variance = (
        node.input(),
        *(ops.expanded(node.input(k)) for k in range(1, 5)),
    )
    factor = ops.div(scale, ops.sqrt(ops.add(variance, node.real("epsilon", 1e-5))))
    offset = ops.sub(bias, ops.mul(mean, factor))
    return ops.add(ops.mul(x, _per_channel(factor, x)), _per_channel(offset, x))


@reads("InstanceNormalization")
def read_instance_norm(node: SourceNode) -> Value:
    x, axes = node.input(), range(2, node.input().rank)
    centered = ops.sub(x, ops.reduce("mean", x, axes, keep=True))
    variance = ops.reduce("mean", ops.mul(centered, centered), axes, keep=True)
    unit = ops.div(centered, ops.sqrt(ops.add(variance, node.real("epsilon", 1e-5))))
    return ops.add(ops.mul(unit, _per_channel(node.input(1), x)), _per_channel(node.input(2), x))
