"""Matrix products, convolutions and pools."""

import math
from dataclasses import fields, replace
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from lstmconv import ops
from lstmconv.ir import Node, Replacement, Value, constant, dims
from lstmconv.ops import Conv, ConvTranspose, Dense, MatMul, Pad, Pool, Window
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import always_decomposes

WindowT = TypeVar("WindowT", bound=Window)


@always_decomposes(Dense)
def _dense_by_matmul(node: Node[Dense]) -> Value:
    x, weights, *bias = node.operands
    return reduce(ops.add, bias, ops.matmul(x, ops.transpose(weights, (1, 0))))


FLOAT_MATRIX = Condition(
    "its input is a float matrix",
    lambda node: node.input.rank == 2 and node.input.type.is_float,
    _dense_by_matmul,
)


@always_decomposes(MatMul)
def matmul_by_sums(node: Node[MatMul]) -> Replacement:
    a, b = node.operands
    return ops.reduce("sum", ops.mul(ops.unsqueeze(a, -1), ops.unsqueeze(b, -3)), [-2])


def _broadcast_batches(node: Node[MatMul]) -> Value:
    batch = node.output.shape[:-2]
    return node.op(*(ops.broadcast(x, (*batch, *x.shape[-2:])) for x in node.operands))


SAME_BATCHES = Condition(
    "both sides have the same leading axes",
    lambda node: node.operands[0].shape[:-2] == node.operands[1].shape[:-2],
    _broadcast_batches,
)


def _in_two_dimensions(node: Node[Conv | Pool]) -> Replacement:
    op = node.op
    if len(op.kernel) > 2:
        return _depth_as_channels(node) if isinstance(op, Conv) else _pool_depth_separately(node)
    flat = replace(
        op,
        kernel=(1, *op.kernel),
        strides=(1, *op.strides),
        dilations=(1, *op.dilations),
        before=(0, *op.before),
        after=(0, *op.after),
    )
    widened = [ops.unsqueeze(value, 1) for value in node.operands[:2]]
    return ops.squeeze(flat(*widened, *node.inputs[2:]), 1)


def _on_axes(op: WindowT, axes: slice) -> WindowT:
    names = (each.name for each in fields(Window) if not each.kw_only)
    attributes: Any = {name: getattr(op, name)[axes] for name in names}
    return replace(op, **attributes)


def _depth_as_channels(node: Node[Any]) -> Value:
    """Merge the first spatial axis into the batch, and its kernel taps into the channels."""
    op, (x, weights, *_), (batch, depth, *rest) = node.op, node.operands, node.output.shape
    x = ops.pad_axis(x, 1, op.before[0], op.after[0])
    starts = (k * op.dilations[0] for k in range(op.kernel[0]))
    taps = (ops.narrow(x, 1, start, depth, op.strides[0]) for start in starts)
    joined = ops.concat([ops.reshape(tap, (-1, op.groups, weights.shape[-1])) for tap in taps], 2)
    filters = ops.reshape(ops.move_axis(weights, 1, -2), (weights.shape[0], *op.kernel[1:], -1))
    images = ops.reshape(joined, (batch * depth, *x.shape[2:-1], op.kernel[0] * x.shape[-1]))
    y = _on_axes(op, slice(1, None))(images, filters, node.inputs[2])
    return ops.reshape(y, (batch, depth, *rest))


def _pool_depth_separately(node: Node[Any]) -> Value:
    op, (batch, depth, *rest) = node.op, node.input.shape
    planes = _on_axes(op, slice(1, None))(ops.reshape(node.input, (batch * depth, *rest)))
    columns = ops.reshape(planes, (batch, depth, dims.product(planes.shape[1:])))
    return ops.reshape(_on_axes(op, slice(1))(columns), node.output.shape)


def pad_separately(node: Node[Conv | Pool]) -> Value:
    op, x = node.op, node.input
    none = (0,) * len(op.kernel)
    unpadded, pad = replace(op, before=none, after=none), Pad((0, *op.before, 0), (0, *op.after, 0))
    if isinstance(op, Conv):
        return unpadded(pad(x), *node.inputs[1:])
    if op.kind == "max":
        return unpadded(replace(pad, value=float(np.finfo(x.dtype).min))(x))
    ones = ops.broadcast(constant(1, x.dtype), (1, *x.shape[1:-1], 1))
    return ops.div(unpadded(pad(x)), unpadded(pad(ones)))


def _pool_by_slices(node: Node[Pool]) -> Value:
    """Compute the pool as the maximum or the mean of shifted slices."""
    op, x, shape = node.op, node.input, node.output.shape
    if op.is_padded:
        return pad_separately(node)
    starts = ([k * gap for k, gap in zip(place, op.dilations)] for place in np.ndindex(op.kernel))
    taps = (ops.Slice((0, *start, 0), shape, (1, *op.strides, 1))(x) for start in starts)
    total = reduce(ops.maximum if op.kind == "max" else ops.add, taps)
    return total if op.kind == "max" else ops.div(total, math.prod(op.kernel))


def is_depthwise(node: Node[Conv]) -> bool:
    return node.op.groups > 1 and node.operands[1].shape[-1] == 1


def split_groups(node: Node[Conv]) -> Value:
    groups, (x, weights, bias) = node.op.groups, (*node.operands[:2], node.inputs[2])
    biases = ops.split(bias, 0, groups) if bias else [None] * groups
    parts = zip(ops.split(x, -1, groups), ops.split(weights, 0, groups), biases)
    return ops.concat([replace(node.op, groups=1)(*part) for part in parts], -1)


PLANAR = Condition("its window has two axes", lambda n: len(n.op.kernel) == 2, _in_two_dimensions)
SAME_OR_VALID = Condition(
    "its padding is TensorFlow's SAME, or none",
    lambda node: not node.op.is_padded or node.op.is_same_padded(node.input.shape),
    pad_separately,
)
FIXED_PADDING = Condition(
    "its padding is fixed",
    lambda node: dims.is_static(node.op.before + node.op.after),
    pad_separately,
)
NARROW_PADDING = Condition(
    "its padding is narrower than its window",
    lambda node: not any(map(dims.at_least, node.op.before + node.op.after, node.op.kernel * 2)),
    pad_separately,
)
UNDILATED = Condition("it has no dilation", lambda n: max(n.op.dilations) == 1, _pool_by_slices)
UNDILATED_GROUPS = Condition(
    "it has no dilation beside groups",
    lambda node: node.op.groups == 1 or is_depthwise(node) or max(node.op.dilations) == 1,
    split_groups,
)


@always_decomposes(ConvTranspose)
def conv_by_phases(node: Node[ConvTranspose]) -> Value:
    """Each phase of a stride sees every stride-th weight, and so is a plain convolution.

    One convolution gives all the phases as channels, which are then interleaved.
    """
    op, (x, weights, *bias) = node.op, node.operands
    rank, channels = len(op.kernel), node.output.shape[-1]
    taps = tuple(-(-span // stride) for span, stride in zip(op.spans, op.strides))
    weights = ops.expanded(weights)
    for axis, (gap, count, stride) in enumerate(zip(op.dilations, taps, op.strides), 1):
        weights = ops.window_of(ops.dilate(weights, axis, gap), axis, 0, count * stride)
    split = (size for pair in zip(taps, op.strides) for size in pair)
    weights = ops.reshape(weights, (channels, *split, weights.shape[-1]))
    order = (0, *range(2, 2 * rank + 1, 2), *range(1, 2 * rank, 2), -1)
    weights = ops.reshape(ops.transpose(weights, order), (-1, *taps, weights.shape[-1]))
    # Only these rows of phases hold the result. Rows beyond the input's reach hold just the bias.
    firsts = [cropped // stride for cropped, stride in zip(op.before, op.strides)]
    ends = [
        (cropped + size + stride - 1) // stride
        for cropped, size, stride in zip(op.before, node.output.shape[1:], op.strides)
    ]
    for axis, (first, end, count) in enumerate(zip(firsts, ends, taps), 1):
        weights = ops.reverse(weights, axis)
        x = ops.window_of(x, axis, first - count + 1, end)
    phases = math.prod(op.strides)
    offsets = (ops.Tile((1, phases))(ops.unsqueeze(ops.expanded(b), 1)) for b in bias)
    weights = ops.stored_like(weights, node.operands[1])
    plain = Conv(taps, (1,) * rank, (1,) * rank, (0,) * rank, (0,) * rank, op.groups)
    y = plain(x, weights, next((ops.reshape(b, [-1]) for b in offsets), None))
    y = ops.depth_to_space(y, op.strides, channels_first=True)
    for axis, (cropped, stride) in enumerate(zip(op.before, op.strides), 1):
        y = ops.narrow(y, axis, cropped - cropped // stride * stride, node.output.shape[axis])
    return y
