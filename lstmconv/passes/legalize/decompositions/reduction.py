"""Reductions, softmax and normalization."""

from dataclasses import replace
from functools import reduce

from lstmconv import ops
from lstmconv.ir import F32, Dim, Node, Replacement, Value, dims, sizes
from lstmconv.ops import ArgReduce, CumSum, LayerNorm, Reduce, Softmax
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import always_decomposes, decomposes
from lstmconv.passes.target import Target

COMBINE = {"sum": ops.add, "prod": ops.mul, "max": ops.maximum, "min": ops.minimum}


@decomposes(*Reduce.variants("mean"))
def mean_by_sum(node: Node[Reduce], target: Target) -> Replacement:
    return divided_sum(node.op, node.input)


def divided_sum(op: Reduce, x: Value) -> Value:
    count = dims.product(x.shape[axis] for axis in op.axes)
    count = dims.maximum(count, 1) if op.if_empty == 0 else count
    return ops.div(Reduce("sum", op.axes, op.keep)(x), sizes(count, x.dtype))


def _may_be_emptied(size: Dim) -> bool:
    """Say whether a crop or the data may leave no elements of an input that has some."""
    is_cut = dims.may_be_zero(size) or dims.unclamped(size) != size
    return is_cut and not dims.at_least_if_filled(size, 1, size)


def empty_mean(result: float) -> Condition:
    """The kernel gives this result as the mean of no floats."""

    def holds(node: Node[Reduce]) -> bool:
        op, shape = node.op, node.input.shape
        agrees = op.if_empty is None or (op.if_empty == 0) == (result == 0)
        return agrees or not any(_may_be_emptied(shape[axis]) for axis in op.axes)

    text = f"a mean of no elements is to be {result:g}"
    return Condition(text, holds, lambda node: divided_sum(node.op, node.input))


@decomposes(Reduce)
def reduce_in_pairs(node: Node[Reduce], target: Target) -> Replacement:
    op, x, combine = node.op, node.input, COMBINE[node.op.kind]
    if not dims.is_static(x.shape[axis] for axis in op.axes):
        return None
    for axis in op.axes:
        leftovers = []
        while isinstance(extent := x.shape[axis], int) and extent > 1:
            half = extent // 2
            leftovers += [ops.narrow(x, axis, extent - 1, 1)] * (extent % 2)
            x = combine(ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
        x = reduce(combine, leftovers, x)
    return ops.reshape(x, node.output.shape)


def first_true(flags: Value, axis: int) -> Value:
    return ArgReduce("max", axis)(ops.cast(flags, F32))


@decomposes(ArgReduce)
def find_extreme(node: Node[ArgReduce], target: Target) -> Replacement:
    op, x = node.op, node.input
    if x.type.quantization:
        return op(ops.dequantize(x))
    if x.type.is_float:
        return None
    is_extreme = ops.equal(x, ops.reduce(op.kind, x, [op.axis], keep=True))
    return ops.cast(first_true(is_extreme, op.axis), op.dtype)


@decomposes(CumSum)
def cumsum_by_doubling(node: Node[CumSum], target: Target) -> Replacement:
    x, axis = node.input, node.op.axis
    extent, shift = x.shape[axis], 1
    if not isinstance(extent, int):
        return None
    while shift < extent:
        x = ops.add(x, ops.pad_axis(ops.narrow(x, axis, 0, extent - shift), axis, shift, 0))
        shift *= 2
    return x


@always_decomposes(LayerNorm)
def layer_norm_by_means(node: Node[LayerNorm]) -> Replacement:
    x, scale, bias = node.input, *node.inputs[1:]
    centered = ops.sub(x, ops.reduce("mean", x, [-1], keep=True))
    variance = ops.reduce("mean", ops.mul(centered, centered), [-1], keep=True)
    result = ops.mul(ops.div(centered, ops.sqrt(ops.add(variance, node.op.epsilon))), scale)
    return ops.add(result, bias) if bias else result


def _on_last_axis(node: Node[Softmax]) -> Value:
    x, axis = node.input, node.op.axis
    return ops.move_axis(replace(node.op, axis=x.rank - 1)(ops.move_axis(x, axis, -1)), -1, axis)


def _on_rows(node: Node[Softmax]) -> Value:
    x = node.input
    return ops.reshape(replace(node.op, axis=1)(ops.reshape(x, (-1, x.shape[-1]))), x.shape)


LAST_AXIS = Condition(
    "it is on the last axis", lambda node: node.op.axis == node.input.rank - 1, _on_last_axis
)
MATRIX = Condition("its input is a matrix", lambda node: node.input.rank == 2, _on_rows)


def _two_axes_first(node: Node[Reduce]) -> Value:
    op = node.op
    partial = replace(op, axes=op.axes[:2], keep=True)(node.input)
    return ops.reshape(replace(op, axes=op.axes[2:])(partial), node.output.shape)


TWO_AXES = Condition("it has 2 axes at most", lambda n: len(n.op.axes) <= 2, _two_axes_first)
