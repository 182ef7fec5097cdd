"""What an op that works along a resized axis makes of the old size in its attributes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Dim, Node, Op, OpTable, Symbol, dims
from lstmconv.ops.quantized.ordinary import unwrapped

T = TypeVar("T")


@dataclass
class Axis:
    """One axis of an op's input, before the change and after it."""

    node: Node[Any]
    index: int
    old: int
    new: Dim
    lengths: dict[Dim, Dim]
    """The other resized axes that were met so far, by their old sizes."""
    diagnostics: Diagnostics
    trips: dict[Symbol, Dim] = field(default_factory=dict)
    """For the counter of each loop that walks a resized axis, that axis's size."""

    def assume(self, reading: str) -> None:
        self.diagnostics.note("size-assumed", f"{self.node.place}: {reading}", self.node.place)


ALONG: OpTable[Callable[[Any, Axis], Op]] = OpTable()


def changed(items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


@ALONG.register(
    *(ops.Recurrent, ops.Pad, ops.Concat, ops.Tile, ops.Frames, ops.OverlapAdd, ops.ConvTranspose),
    *(ops.Reduce, ops.ArgReduce, ops.Softmax, ops.CumSum, ops.TopK, ops.MatMul, ops.NonZero),
)
def _any_size(op: Op, axis: Axis) -> Op:
    return op


@ALONG.register(ops.Dense, ops.LayerNorm)
def _weighted(op: Op, axis: Axis) -> Op:
    raise UnsupportedError(f"its weights are for an axis of {axis.old}, which would change")


@ALONG.register(*ops.Reduce.variants("sum"))
def _sum(op: Op, axis: Axis) -> Op:
    axis.assume(f"a sum over {axis.old} positions stays a sum; a factor after it is unchanged")
    return op


@ALONG.register(ops.Gather)
def _gather(op: Op, axis: Axis) -> Op:
    if ops.is_constant(axis.node.operands[1]) or dims.as_symbol(axis.new) is None:
        raise UnsupportedError(f"its indices were computed for an axis of {axis.old}")
    return op


@ALONG.register(ops.Resize)
def _resize(op: ops.Resize, axis: Axis) -> Op:
    place = op.axes.index(axis.index)
    if not op.scales and op.sizes[place] != axis.old:
        axis.assume(f"resizing from {axis.old} to {op.sizes[place]} keeps that ratio")
    return replace(op, sizes=changed(op.sizes, place, axis.new * op.sizes[place] // axis.old))


@ALONG.register(ops.Conv, ops.Pool)
def _window(op: ops.Conv | ops.Pool, axis: Axis) -> Op:
    k = axis.index - 1
    if k == len(op.kernel):
        return _weighted(op, axis)
    space = axis.node.input.shape[1:-1]
    own: Any = unwrapped(axis.node.op)
    if op.padding and op.padding(space) == (own.before, own.after):
        before, after = (side[k] for side in op.padding(changed(space, k, axis.new)))
        return replace(op, before=changed(op.before, k, before), after=changed(op.after, k, after))
    if op.strides[k] > 1 and op.after[k] != 0 and op.before[k] != op.after[k]:
        sides = f"{op.before[k]} and {op.after[k]}"
        axis.assume(
            f"the padding stays {sides}, though it may have been chosen for {axis.old} steps"
        )
    if axis.node.output.shape[axis.index] == 1:
        axis.assume(f"a window over all {axis.old} positions keeps its size, and now slides")
    return op


@ALONG.register(ops.Slice)
def _slice(op: ops.Slice, axis: Axis) -> Op:
    k = axis.index
    start, count, step = op.starts[k], op.counts[k], op.steps[k]
    if dims.is_counted(start) and count == 1:
        start = _walked(start, axis)
    elif not isinstance(start, int) or not isinstance(count, int) or step < -1:
        raise UnsupportedError("it takes a part of the resized axis that cannot be followed")
    elif step > 0:
        start, count = _part(start, count, step, axis)
    else:
        lowest, count = _part(start - count + 1, count, 1, axis)
        start = lowest + count - 1
    return replace(op, starts=changed(op.starts, k, start), counts=changed(op.counts, k, count))


def _walked(start: Dim, axis: Axis) -> Dim:
    for counter in dims.symbols_in([start]):
        if start in (counter.dim, axis.old - 1 - counter.dim):
            axis.trips[counter] = axis.new
            return start if start == counter.dim else axis.new - 1 - counter.dim
    raise UnsupportedError("a loop does not take the resized axis step by step")


def _part(start: int, count: int, step: int, axis: Axis) -> tuple[Dim, Dim]:
    """The first position stays the first, and the last the last. Other parts have two readings."""
    rest = axis.old - 1 - (start + (count - 1) * step)
    if count == 1 and 4 * min(start, rest) >= axis.old:
        raise UnsupportedError(f"it takes position {start} of {axis.old}, which is at neither end")
    symbols = dims.symbols_in([axis.new])
    lengths = {old for old, new in axis.lengths.items() if dims.symbols_in([new]) == symbols}
    is_crop = count > 1 and (
        count in lengths or (count * step > start + rest and {start, rest}.isdisjoint(lengths))
    )
    taken = f"a slice of {count} out of {axis.old} positions"
    if is_crop:
        rest -= rest % step
        if max(start, rest) >= step:
            axis.assume(f"{taken} still leaves out the first {start} and the last {rest}")
        return start, (axis.new - start - rest + step - 1) // step
    if count > 1 or (start and rest) or axis.old == 2:
        axis.assume(
            f"{taken} keeps its size, and its place from the {'end' if rest < start else 'start'}"
        )
    return (start + axis.new - axis.old if rest < start else start), count
