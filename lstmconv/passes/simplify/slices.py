"""Simplifies slices, concatenations and broadcasts that undo or repeat one another."""

from itertools import accumulate
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Dim, Node, Replacement, Uses, Value, constant, dims, rule
from lstmconv.ops import Broadcast, Concat, Dequantize, Reshape, Slice, Tile, Transpose


@rule(Slice)
def drop_whole_slice(node: Node[Slice], uses: Uses) -> Replacement:
    whole = not any(node.op.starts) and node.output.shape == node.input.shape
    return node.input if whole else None


@rule(Slice)
def merge_slices(node: Node[Slice], uses: Uses) -> Replacement:
    first, second = node.input.made_by(Slice), node.op
    if not first:
        return None
    starts = (a + b * step for a, b, step in zip(first.op.starts, second.starts, first.op.steps))
    steps = (1 if n == 1 else a * b for a, b, n in zip(first.op.steps, second.steps, second.counts))
    return Slice(tuple(starts), second.counts, tuple(steps))(first.input)


@rule(Slice)
def slice_before_reshape(node: Node[Slice], uses: Uses) -> Replacement:
    reshape, op = node.input.made_by(Reshape), node.op
    if not reshape:
        return None
    x = reshape.input
    if uses[node.input] > 1 and not (x.producer and isinstance(x.producer.op, Slice | Concat)):
        return None
    back = Reshape(x.shape)
    for axis in op.core_axes(node.input.shape):
        place = back.axis_after(node.input.shape, axis)
        if place is None:
            return None
        x = ops.narrow(x, place, op.starts[axis], op.counts[axis], op.steps[axis])
    return ops.reshape(x, op.counts)


@rule(Reshape)
def count_from_reshape(node: Node[Reshape], uses: Uses) -> Replacement:
    """A loop's slice is not cut short by the end of its axis if a reshape needs all of it."""
    sliced = node.input.made_by(Slice)
    axes = [axis for axis, count in enumerate(node.input.shape) if dims.is_counted(count)]
    if not sliced or len(axes) != 1:
        return None
    op, (axis,) = sliced.op, axes
    count = dims.divide(node.output.type.size, dims.product(dims.replace_at(op.counts, axis, 1)))
    if not isinstance(count, int) or count == 0:
        return None
    return node.op(op.with_range(axis, op.starts[axis], count)(sliced.input))


@rule(Slice)
def slice_one_part(node: Node[Slice], uses: Uses) -> Replacement:
    joined, op = node.input.made_by(Concat), node.op
    if not joined or node.input.type.quantization != joined.input.type.quantization:
        return None
    axis = joined.op.axis
    start = op.starts[axis]
    for part in joined.operands:
        ends = (start, start + (op.counts[axis] - 1) * op.steps[axis])
        gaps = (gap for end in ends for gap in (end, part.shape[axis] - 1 - end))
        if all(dims.at_least_if_filled(gap, 0, op.counts[axis]) for gap in gaps):
            return op.with_range(axis, start, op.counts[axis])(part)
        start -= part.shape[axis]
    return None


@rule(Slice)
def slice_whole_parts(node: Node[Slice], uses: Uses) -> Replacement:
    """Take whole parts directly, so a buffer that is filled row by row becomes one `Concat`."""
    joined, op = node.input.made_by(Concat), node.op
    axis = joined.op.axis if joined else 0
    if not joined or node.input.type.quantization or op.core_axes(node.input.shape) != [axis]:
        return None
    edges = list(accumulate((part.shape[axis] for part in joined.operands), initial=0))
    start, stop = op.starts[axis], op.starts[axis] + op.counts[axis]
    if op.steps[axis] != 1 or start == stop or start not in edges or stop not in edges:
        return None
    return joined.op(*joined.operands[edges.index(start) : edges.index(stop)])


@rule(Concat)
def rejoin_slices(node: Node[Concat], uses: Uses) -> Replacement:
    axis, parts = node.op.axis, [node.input]
    for part in node.operands[1:]:
        whole = _rejoined(parts[-1], part, axis)
        parts[-1:] = [whole] if whole else [parts[-1], part]
    return node.op(*parts) if len(parts) < len(node.inputs) else None


def _rejoined(left: Value, right: Value, axis: int) -> Value | None:
    first, second = left.made_by(Slice), right.made_by(Slice)
    if not first or not second or first.input is not second.input or first.op.steps[axis] != 1:
        return None
    start, count, more = first.op.starts[axis], first.op.counts[axis], second.op.counts[axis]
    if second.op != first.op.with_range(axis, start + count, more):
        return None
    return first.op.with_range(axis, start, count + more)(first.input)


@rule(Concat)
def flatten_concat(node: Node[Concat], uses: Uses) -> Replacement:
    parts: list[Value] = []
    for part in node.operands:
        inner = part.made_by(Concat)
        parts += inner.operands if inner and inner.op == node.op and uses[part] <= 1 else [part]
    return node.op(*parts) if len(parts) > len(node.inputs) else None


@rule(Tile)
def broadcast_instead_of_tile(node: Node[Tile], uses: Uses) -> Replacement:
    if all(1 in pair for pair in zip(node.input.shape, node.op.repeats)):
        return ops.broadcast(node.input, node.output.shape)
    return None


@rule(Broadcast, Reshape, Transpose, Slice, Concat)
def fill_uniform(node: Node[Any], uses: Uses) -> Replacement:
    """Replace a tensor of one repeated number by a broadcast scalar."""
    q = node.output.type.quantization
    if (q and q.axis is not None) or (isinstance(node.op, Broadcast) and not node.input.rank):
        return None
    number = ops.uniform_value(node.input)
    if number is None or any(ops.uniform_value(other) != number for other in node.operands[1:]):
        return None
    return ops.broadcast(constant(number, node.output.dtype, q), node.output.shape)


@rule(Reshape, Slice)
def broadcast_last(node: Node[Reshape | Slice], uses: Uses) -> Replacement:
    """Reshape or slice before a broadcast, so a learned initial state is one broadcast constant."""
    expanded, op, shape = node.input.made_by(Broadcast), node.op, node.input.shape
    if not expanded or expanded.input.data is None or node.output.type.quantization:
        return None
    small = ops.with_rank(expanded.input, len(shape))
    sizes: list[Dim] = [1] * node.output.rank
    for axis, dim in enumerate(small.shape):
        if dim != 1 and isinstance(op, Slice):
            small = ops.narrow(small, axis, op.starts[axis], op.counts[axis], op.steps[axis])
            sizes[axis] = op.counts[axis]
        elif dim != 1 and isinstance(op, Reshape):
            if (place := op.axis_after(shape, axis)) is None:
                return None
            sizes[place] = dim
    return ops.broadcast(ops.reshape(small, sizes), node.output.shape)


@rule(Reshape, Transpose, Slice, Concat)
def arrange_before_dequantizing(node: Node[Any], uses: Uses) -> Replacement:
    """Rearrange quantized or float16 weights in their stored form, so that they stay small."""
    stored = [part.input for value in node.operands if (part := value.made_by(Dequantize))]
    if len(stored) < len(node.inputs) or len({value.dtype for value in stored}) > 1:
        return None
    if node.op.symbols or any(value.data is None for value in stored):
        return None
    try:
        return ops.dequantize(node.op(*stored))
    except UnsupportedError:
        return None  # the scales cannot follow


RULES = (
    drop_whole_slice,
    fill_uniform,
    arrange_before_dequantizing,
    merge_slices,
    count_from_reshape,
    slice_one_part,
    slice_whole_parts,
    broadcast_last,
    slice_before_reshape,
    rejoin_slices,
    flatten_concat,
    broadcast_instead_of_tile,
)
