"""Pads, tiles and slices."""

from collections.abc import Callable

from lstmconv import ops
from lstmconv.ir import I32, Dim, Node, Replacement, Value, constant, dims, sizes
from lstmconv.ops import Pad, Slice, Tile
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import decomposes
from lstmconv.passes.target import Target

# Each mode maps a position outside an axis of n elements to the index that it is read from.
_SOURCES: dict[str, Callable[[Value, Value], Value]] = {
    "edge": lambda at, n: ops.minimum(ops.maximum(at, 0), ops.sub(n, 1)),
    "wrap": ops.mod,
    "reflect": lambda at, n: ops.minimum(ops.absolute(at), ops.sub(ops.mul(ops.sub(n, 1), 2), at)),
    "symmetric": lambda at, n: ops.minimum(
        ops.maximum(at, ops.sub(-1, at)), ops.sub(ops.sub(ops.mul(n, 2), 1), at)
    ),
}


@decomposes(*Pad.variants(" ".join(_SOURCES)))
def pad_by_gathering(node: Node[Pad], target: Target) -> Replacement:
    op, x = node.op, node.input

    def border(x: Value, axis: int, start: Dim, count: Dim) -> list[Value]:
        at = ops.add(ops.Iota(count)(), sizes(start, I32))
        places = _SOURCES[op.mode](at, sizes(x.shape[axis], I32))
        return [ops.Gather(axis)(x, places)] if count != 0 else []

    for axis, (before, after) in enumerate(zip(op.before, op.after)):
        head, tail = border(x, axis, -before, before), border(x, axis, x.shape[axis], after)
        x = ops.concat([*head, x, *tail], axis)
    return x


@decomposes(*Pad.variants("constant"))
def pad_by_joining(node: Node[Pad], target: Target) -> Replacement:
    op, x = node.op, node.input
    if x.type.quantization or not target.has(ops.Concat(0), x.dtype):
        return None
    for axis, widths in enumerate(zip(op.before, op.after)):
        shapes = (dims.replace_at(x.shape, axis, width) for width in widths)
        head, tail = (ops.broadcast(constant(op.value, x.dtype), shape) for shape in shapes)
        x = ops.concat([head, x, tail], axis)
    return x


@decomposes(Tile)
def tile_by_broadcasting(node: Node[Tile], target: Target) -> Replacement:
    x = node.input
    if Tile in target.kernels:
        return None
    for axis, repeats in enumerate(node.op.repeats):
        before, after = x.shape[:axis], x.shape[axis:]
        repeated = ops.broadcast(ops.unsqueeze(x, axis), (*before, repeats, *after))
        x = ops.reshape(repeated, (*before, repeats * after[0], *after[1:]))
    return x


def picked_axes(op: Slice) -> list[int]:
    """Return the axes on which one index is taken, chosen by a loop's counter or by the data."""
    moves = (dims.is_counted(start) or dims.depends_on_data(start) for start in op.starts)
    return [axis for axis, holds in enumerate(moves) if holds and op.counts[axis] == 1]


def _take_step_first(node: Node[Slice]) -> Value:
    op, axis = node.op, picked_axes(node.op)[0]
    return op.with_range(axis, 0, 1)(ops.narrow(node.input, axis, op.starts[axis], 1))


STEP_APART = Condition(
    "a loop's step is taken by itself",
    lambda node: picked_axes(node.op)[:1] in ([], node.op.core_axes(node.input.shape)),
    _take_step_first,
)


def _slice_by_gathering(node: Node[Slice]) -> Value:
    op, x = node.op, node.input
    for axis in op.core_axes(x.shape):
        start, count, step = op.starts[axis], op.counts[axis], op.steps[axis]
        places = ops.add(ops.mul(ops.Iota(count)(), step), sizes(start, I32))
        fixed = isinstance(start, int)
        x = ops.narrow(x, axis, start, count, step) if fixed else ops.Gather(axis)(x, places)
    return x


FIXED_STARTS = Condition(
    "it starts at a fixed place, or takes one step",
    lambda node: dims.is_static(node.op.starts) or picked_axes(node.op),
    _slice_by_gathering,
)
