"""Sorting, gathers, scatters and ranges."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, I32, DType, Node, Replacement, Value, constant
from lstmconv.ops import Gather, Iota, Scatter, ScatterReduce, TopK
from lstmconv.ops.reduction import identity
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.reduction import first_true
from lstmconv.passes.legalize.decompositions.registry import decomposes
from lstmconv.passes.target import Target

_MAX_COMPARISONS = 1 << 22


def _check_comparisons(count: int, what: str, target: Target) -> None:
    if count > _MAX_COMPARISONS:
        why = f"{target.name} has no operator for {what}, and it would take {count:,} comparisons"
        raise UnsupportedError(why, hint="do this step outside the model")


@decomposes(TopK)
def rank_by_counting(node: Node[TopK], target: Target) -> Replacement:
    """Sort by counting, for each element, the elements that come before it."""
    x, indices = node.input, node.outputs[1]
    if not x.type.is_static or x.type.quantization:
        return None
    rows = ops.reshape(x, (-1, x.shape[-1]))
    count, extent = rows.type.static_shape
    _check_comparisons(count * extent**2, "sorting that keeps the order of ties", target)
    own, others = ops.unsqueeze(rows, 2), ops.unsqueeze(rows, 1)
    earlier = ops.logical_and(ops.equal(own, others), constant(np.tri(extent, k=-1, dtype=bool)))
    ahead = ops.cast(ops.logical_or(ops.less(own, others), earlier), F32)
    places = ops.unsqueeze(ops.reduce("sum", ahead, [2]), 1)
    found = first_true(ops.equal(places, ops.unsqueeze(ops.Iota(node.op.count, F32)(), 1)), 2)
    values = ops.gather_elements(rows, found, 1)
    return ops.reshape(values, indices.shape), ops.reshape(found, indices.shape)


@decomposes(Scatter)
def scatter_by_gathering(node: Node[Scatter], target: Target) -> Replacement:
    return _gather_last_update(node, I32 if target.has(ScatterReduce("max"), I32) else F32)


def _gather_last_update(node: Node[Scatter], dtype: DType = I32) -> Value:
    """Number the old elements and then the updates, and gather each place's highest number."""
    x, indices, updates = node.operands
    numbers = ops.cast(Iota(x.shape[0] + updates.shape[0])(), dtype)
    old, new = ops.split(numbers, 0, [x.shape[0], updates.shape[0]])
    order = ops.cast(ScatterReduce("max")(old, indices, new), I32)
    return ops.Gather(0)(ops.concat([x, updates], 0), order)


def _has_distinct_indices(node: Node[Scatter]) -> bool:
    indices = node.operands[1]
    while (moved := indices.producer) and isinstance(moved.op, ops.Cast | ops.Reshape):
        indices = moved.input
    top = indices.made_by(TopK)
    return bool(top and indices in top.found_positions and indices.type.size == indices.shape[-1])


DISTINCT_INDICES = Condition("its indices are distinct", _has_distinct_indices, _gather_last_update)


@decomposes(ScatterReduce)
def scatter_by_comparing(node: Node[ScatterReduce], target: Target) -> Replacement:
    x, indices, _ = node.operands
    if ScatterReduce in target.kernels or not (x.type.is_static and indices.type.is_static):
        return None
    (extent,), (count,) = x.type.static_shape, indices.type.static_shape
    _check_comparisons(extent * count, "scattering", target)
    return compared_with_each_index(node)


def compared_with_each_index(node: Node[ScatterReduce]) -> Value:
    """Compare each position with every index, and reduce the updates that match."""
    kind, (x, indices, updates) = node.op.kind, node.operands
    (extent,) = x.type.static_shape
    hits = ops.equal(constant(np.arange(extent)[:, None], indices.dtype), indices)
    own = ops.unsqueeze(x, 1)
    neutral = own if kind in ("max", "min") else identity(kind, x.dtype)
    return ops.reduce(kind, ops.concat([own, ops.where(hits, updates, neutral)], 1), [1])


def _count_from_start(node: Node[Gather]) -> Value:
    (x, indices), axis = node.operands, node.op.axis
    return Gather(axis)(x, ops.from_start(indices, x.shape[axis]))


FROM_START = Condition("no index is negative", lambda node: not node.op.wraps, _count_from_start)


@decomposes(Iota)
def list_numbers(node: Node[Iota], target: Target) -> Replacement:
    op = node.op
    if isinstance(op.count, int):
        return constant(op.evaluate(), op.dtype)
    return ops.cast(Iota(op.count, I32)(), op.dtype) if op.dtype != I32 else None
