"""Sorting, scatters and ranges."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, I32, Node, Replacement, constant
from lstmconv.ops import Iota, Scatter, TopK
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
    """Each element counts those that go before it."""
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
    """Each element looks for the update that names it."""
    x, indices, updates = node.operands
    if not (x.type.is_static and indices.type.is_static):
        return None
    (extent,), (count,) = x.type.static_shape, indices.type.static_shape
    if indices.data is not None:
        order = np.arange(extent)
        order[indices.data] = extent + np.arange(count)
        return ops.Gather(0)(ops.concat([x, updates], 0), constant(order, I32))
    _check_comparisons(extent * count, "scattering", target)
    own = constant(np.arange(extent)[:, None], indices.dtype)
    named = ops.logical_or(ops.equal(own, indices), ops.equal(ops.sub(own, extent), indices))
    updated = ops.not_equal(ops.reduce("max", ops.cast(named, F32), [1]), 0)
    return ops.where(updated, ops.Gather(0)(updates, first_true(named, 1)), x)


@decomposes(Iota)
def list_numbers(node: Node[Iota], target: Target) -> Replacement:
    op = node.op
    if isinstance(op.count, int):
        return constant(op.evaluate(), op.dtype)
    return ops.cast(Iota(op.count, I32)(), op.dtype) if op.dtype != I32 else None
