"""Normalization. Group norm needs no rule, as the standard defines it in other operators."""

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, in_float32, reads
from lstmconv.formats.onnx.rules.reduction import merged_from
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import F32, Node, Value, constant
from lstmconv.ops import LayerNorm

LAYER_NORM_OPSET = 17


@reads("LayerNormalization")
def read_layer_norm(node: SourceNode) -> list[Value]:
    x, scale, bias = node.input(), node.input(1), node.optional(2)
    axis, op = node.axis(x.rank, -1), LayerNorm(node.real("epsilon", 1e-5))
    rows, inner = merged_from(x, axis), x.shape[axis:]

    def as_vector(part: Value) -> Value:
        return merged_from(ops.broadcast(ops.reshape(part, part.shape[-len(inner) :]), inner), 0)

    if all(size == 1 for part in (scale, bias) if part for size in part.shape[: -len(inner)]):
        y = ops.reshape(op(rows, as_vector(scale), bias and as_vector(bias)), x.shape)
    else:
        y = ops.mul(ops.reshape(op(rows, as_vector(constant(1, x.dtype)), None), x.shape), scale)
        y = ops.add(y, bias) if bias else y
    mean, variance = _moments(ops.cast(x, F32), range(axis, x.rank))
    return [y, mean, ops.div(1, ops.sqrt(ops.add(variance, op.epsilon)))]


def _moments(x: Value, axes: range) -> tuple[Value, Value]:
    mean = ops.reduce("mean", x, axes, keep=True)
    centered = ops.sub(x, mean)
    return mean, ops.reduce("mean", ops.mul(centered, centered), axes, keep=True)


@writes(LayerNorm)
def write_layer_norm(node: Node[LayerNorm], w: Writer) -> None:
    w.needs(LAYER_NORM_OPSET)
    w.emit("LayerNormalization", node.inputs, node.outputs, epsilon=node.op.epsilon)


def _per_channel(vector: Value, x: Value) -> Value:
    require(x.rank >= 2, f"{x.type} has no channels")
    shape = vector.shape if vector.rank > 1 else (x.shape[1], *[1] * (x.rank - 2))
    return ops.reshape(ops.cast(vector, x.dtype), shape)


@reads("BatchNormalization")
def read_batch_norm(node: SourceNode) -> Value:
    if node.integer("training_mode", 0):
        raise UnsupportedError("this batch norm trains", hint="export the model in evaluation mode")
    x = node.input()
    scale, bias, mean, variance = (ops.expanded(node.input(k)) for k in range(1, 5))
    factor = ops.div(scale, ops.sqrt(ops.add(variance, node.real("epsilon", 1e-5))))
    offset = ops.sub(bias, ops.mul(mean, factor))
    return ops.add(ops.mul(x, _per_channel(factor, x)), _per_channel(offset, x))


@reads("InstanceNormalization")
@in_float32
def read_instance_norm(node: SourceNode) -> Value:
    x = node.input()
    mean, variance = _moments(x, range(2, x.rank))
    normed = ops.div(ops.sub(x, mean), ops.sqrt(ops.add(variance, node.real("epsilon", 1e-5))))
    return ops.add(ops.mul(normed, _per_channel(node.input(1), x)), _per_channel(node.input(2), x))


@reads("LpNormalization")
@in_float32
def read_lp_norm(node: SourceNode) -> Value:
    x, p = node.input(), node.integer("p", 2)
    require(p in (1, 2), "p must be 1 or 2")
    terms = ops.mul(x, x) if p == 2 else ops.absolute(x)
    total = ops.reduce("sum", terms, [node.axis(x.rank, -1)], keep=True)
    norm = ops.sqrt(total) if p == 2 else total
    return ops.div(x, ops.where(ops.equal(norm, 0), 1, norm))


@reads("LRN")
@in_float32
def read_local_response_norm(node: SourceNode) -> Value:
    x, size = ops.move_axis(node.input(), 1, -1), node.integer("size")
    require(size > 0, "the size must be positive")
    numbers = node.real("bias", 1), node.real("alpha", 1e-4) / size, node.real("beta", 0.75)
    return ops.move_axis(ops.local_response_norm(x, (size - 1) // 2, size // 2, *numbers), -1, 1)


@reads("RMSNormalization", "SimplifiedLayerNormalization")
@in_float32
def read_rms_norm(node: SourceNode) -> Value:
    x, scale = node.input(0), node.input(1)
    squares = ops.reduce("mean", ops.mul(x, x), range(node.axis(x.rank, -1), x.rank), keep=True)
    normed = ops.div(x, ops.sqrt(ops.add(squares, node.real("epsilon", 1e-5))))
    return ops.mul(ops.cast(normed, scale.dtype), scale)
