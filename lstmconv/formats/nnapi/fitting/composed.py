"""Ops that NNAPI lacks, or takes in a narrower form, composed of those that it has."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, I32, Node, Replacement, Uses, Value, constant, dims, rule
from lstmconv.ops import Conv, CumSum, Dense, Lstm, MatMul, Pad, Scatter, TopK, Where
from lstmconv.passes.legalize import decompose

_MAX_COMPARISONS = 1 << 22
_MAX_INDICES = 1 << 16


@rule(Lstm)
def last_step_for_final_state(node: Node[Lstm], uses: Uses) -> Replacement:
    """State outputs need feature level 4. The final h alone is there in the sequence."""
    op, (y, h, c) = node.op, node.outputs
    if op.single_step or not uses[h] or uses[c]:
        return None
    return y, ops.pick(y, op.time_axis, y.shape[op.time_axis] - 1), c


@rule(Where)
def broadcast_choices(node: Node[Where], uses: Uses) -> Replacement:
    shape = node.output.shape
    if all(value.shape == shape for value in node.operands):
        return None
    return node.op(*(ops.broadcast(value, shape) for value in node.operands))


@rule(MatMul, Dense)
def match_product_operands(node: Node[MatMul | Dense], uses: Uses) -> Replacement:
    """FULLY_CONNECTED takes no integers. BATCH_MATMUL does not broadcast, and needs level 6."""
    a, b, *bias = node.operands
    if isinstance(node.op, Dense):
        if a.dtype != I32:
            return None
        product = ops.matmul(a, ops.transpose(b, (1, 0)))
        return ops.add(product, *bias) if bias else product
    batch = node.output.shape[:-2]
    if a.type.is_float and b.rank == 2:
        return ops.dense(a, ops.transpose(b, (1, 0)))
    if a.shape[:-2] == b.shape[:-2]:
        return None
    return node.op(*(ops.broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b)))


@rule(Conv)
def split_dilated_groups(node: Node[Conv], uses: Uses) -> Replacement:
    return decompose.split_groups.function(node, uses) if max(node.op.dilations) > 1 else None


@rule(Pad)
def pad_by_gathering(node: Node[Pad], uses: Uses) -> Replacement:
    op, x = node.op, node.input
    if op.mode == "constant" or max(node.output.type.static_shape) > _MAX_INDICES:
        return None
    for axis, widths in enumerate(zip(dims.static(op.before), dims.static(op.after))):
        if any(widths):
            places = np.pad(np.arange(x.type.static_shape[axis]), widths, op.mode)
            x = ops.Gather(axis)(x, constant(places, I32))
    return x


@rule(CumSum)
def cumsum_by_doubling(node: Node[CumSum], uses: Uses) -> Replacement:
    x, axis = node.input, node.op.axis
    extent, shift = x.type.static_shape[axis], 1
    while shift < extent:
        before = tuple(shift * (k == axis) for k in range(x.rank))
        x = ops.add(x, Pad(before, (0,) * x.rank)(ops.narrow(x, axis, 0, extent - shift)))
        shift *= 2
    return x


def _check_comparisons(count: int, what: str) -> None:
    if count > _MAX_COMPARISONS:
        why = f"NNAPI has no operation for {what}, and composing it takes {count:,} comparisons"
        raise UnsupportedError(why, hint="do this step outside the model")


def _first_match(flags: Value) -> Value:
    return ops.ArgReduce("max", flags.rank - 1)(ops.cast(flags, F32))


@rule(TopK)
def rank_by_counting(node: Node[TopK], uses: Uses) -> Replacement:
    """TOPK_V2 leaves the order of ties open, so each element counts those that go before it."""
    x, indices = node.input, node.outputs[1]
    if not uses[indices]:
        return None
    rows = ops.reshape(x, (-1, x.shape[-1]))
    count, extent = rows.type.static_shape
    _check_comparisons(count * extent**2, "sorting that keeps the order of ties")
    own, others = ops.unsqueeze(rows, 2), ops.unsqueeze(rows, 1)
    earlier = ops.logical_and(ops.equal(own, others), constant(np.tri(extent, k=-1, dtype=bool)))
    ahead = ops.cast(ops.logical_or(ops.less(own, others), earlier), F32)
    places = ops.unsqueeze(ops.reduce("sum", ahead, [2]), 1)
    found = _first_match(ops.equal(places, ops.unsqueeze(ops.Iota(node.op.count, F32)(), 1)))
    values = ops.gather_elements(rows, found, 1)
    return ops.reshape(values, indices.shape), ops.reshape(found, indices.shape)


@rule(Scatter)
def scatter_by_gathering(node: Node[Scatter], uses: Uses) -> Replacement:
    """Each element looks for the update that names it."""
    x, indices, updates = node.operands
    (extent,), (count,) = x.type.static_shape, indices.type.static_shape
    if indices.data is not None:
        order = np.arange(extent)
        order[indices.data] = extent + np.arange(count)
        return ops.Gather(0)(ops.concat([x, updates], 0), constant(order, I32))
    _check_comparisons(extent * count, "scattering")
    own = constant(np.arange(extent)[:, None], indices.dtype)
    named = ops.logical_or(ops.equal(own, indices), ops.equal(ops.sub(own, extent), indices))
    updated = ops.not_equal(ops.reduce("max", ops.cast(named, F32), [1]), 0)
    return ops.where(updated, ops.Gather(0)(updates, _first_match(named)), x)


RULES = (
    last_step_for_final_state,
    broadcast_choices,
    match_product_operands,
    split_dilated_groups,
    pad_by_gathering,
    decompose.pads_other_than(),
    cumsum_by_doubling,
    rank_by_counting,
    scatter_by_gathering,
)
