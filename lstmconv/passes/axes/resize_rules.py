"""What resizing an axis means for each op that works along that axis.

`RESIZE_RULES` has a row for each such op. Resizing refuses any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Bindings, Dim, Node, Op, OpTable, Symbol, dims
from lstmconv.ir.dims import replace_at
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, axes_with


@dataclass
class ResizedAxis:
    node: Node[Any]
    index: int
    old: int
    new: Dim
    lengths: dict[Dim, Dim]
    """Maps the old size of each resized axis that was met so far to its new size."""
    diagnostics: Diagnostics
    trips: dict[Symbol, Dim]
    """Maps the counter of each loop over a resized axis to the new size of that axis."""

    def assume(self, text: str) -> None:
        self.diagnostics.note("size-assumed", f"{self.node.place}: {text}", self.node.place)


class ResizeRule(NamedTuple):
    resize: Callable[[Any, ResizedAxis], Op] = lambda op, axis: op
    """Returns the op with its attributes adapted to the new size."""
    is_baked: Callable[[Node[Any], int, Bindings], bool] = lambda node, axis, old: False
    """Tells whether a node that was imported with a symbol on `axis` still assumes the old size."""


def _enlarged(sizes: Bindings) -> Bindings:
    return {symbol: 4 * size + 64 for symbol, size in sizes.items()}


def at_larger_sizes(dim: Dim, old: Bindings) -> Dim:
    return dims.substitute(dim, _enlarged(old))


def _refuse_weights(op: Op, axis: ResizedAxis) -> Op:
    raise UnsupportedError(f"its weights are for an axis of {axis.old}, which would change")


def _resize_sum(op: Op, axis: ResizedAxis) -> Op:
    axis.assume(f"a sum over {axis.old} positions stays a sum; a factor after it is unchanged")
    return op


def _resize_gather(op: Op, axis: ResizedAxis) -> Op:
    if ops.is_constant(axis.node.operands[1]) or dims.as_symbol(axis.new) is None:
        raise UnsupportedError(f"its indices were computed for an axis of {axis.old}")
    return op


def _has_fixed_indices(node: Node[ops.Gather], axis: int, old: Bindings) -> bool:
    return axis == node.op.axis and ops.is_constant(node.operands[1])


def _keep_ratio(op: ops.Resize, axis: ResizedAxis) -> Op:
    k = op.axes.index(axis.index)
    if not op.scales and op.sizes[k] != axis.old:
        axis.assume(f"resizing from {axis.old} to {op.sizes[k]} keeps that ratio")
    return replace(op, sizes=replace_at(op.sizes, k, axis.new * op.sizes[k] // axis.old))


def _has_fixed_output(node: Node[Any], axis: int, old: Bindings) -> bool:
    return dims.substitute(size := node.output.shape[axis], old) == at_larger_sizes(size, old)


def _resize_window(op: ops.Conv | ops.Pool, axis: ResizedAxis) -> Op:
    k = axis.index - 1
    if k == len(op.kernel):
        return _refuse_weights(op, axis)
    space = axis.node.input.shape[1:-1]
    original: Any = unwrapped(axis.node.op)
    if op.padding and op.padding(space) == (original.before, original.after):
        before, after = op.padding(replace_at(space, k, axis.new))
        return op.with_padding(k, before[k], after[k])
    if op.strides[k] > 1 and op.after[k] != 0 and op.before[k] != op.after[k]:
        text = f"the padding stays {op.before[k]} and {op.after[k]}"
        axis.assume(f"{text}, though it may have been chosen for {axis.old} steps")
    if axis.node.output.shape[axis.index] == 1:
        axis.assume(f"a window over all {axis.old} positions keeps its size, and now slides")
    return op


def _was_global_pool(node: Node[ops.Pool], axis: int, old: Bindings) -> bool:
    before, after = (dims.substitute(v.shape[axis], old) for v in (node.input, node.output))
    return after == 1 != before and node.output.shape[axis] != 1


def _resize_slice(op: ops.Slice, axis: ResizedAxis) -> Op:
    k = axis.index
    start, count, step = op.starts[k], op.counts[k], op.steps[k]
    if dims.is_counted(start) and count == 1:
        start = _resize_loop_index(start, axis)
    elif not isinstance(start, int) or not isinstance(count, int) or step < -1:
        raise UnsupportedError("it takes a part of the resized axis that cannot be followed")
    elif step > 0:
        start, count = _resize_range(start, count, step, axis)
    else:
        lowest, count = _resize_range(start - count + 1, count, 1, axis)
        start = lowest + count - 1
    return op.with_range(k, start, count)


def _resize_loop_index(start: Dim, axis: ResizedAxis) -> Dim:
    """Return the new index of the step that a loop reads, and record its new trip count."""
    for counter in dims.symbols_in([start]):
        if start in (counter.dim, axis.old - 1 - counter.dim):
            axis.trips[counter] = axis.new
            return start if start == counter.dim else axis.new - 1 - counter.dim
    raise UnsupportedError("a loop does not take the resized axis step by step")


def _resize_range(start: int, count: int, step: int, axis: ResizedAxis) -> tuple[Dim, Dim]:
    """Return the new start and count. A crop keeps its margins, and any other range its length."""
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
        side = "end" if rest < start else "start"
        axis.assume(f"{taken} keeps its size, and its place from the {side}")
    return (start + axis.new - axis.old if rest < start else start), count


def _has_fixed_range(node: Node[ops.Slice], axis: int, old: Bindings) -> bool:
    """A slice should move or grow with its axis, unless it takes the first of several positions."""
    start, count = node.op.starts[axis], node.op.counts[axis]
    if (start, count) == (0, 1) and dims.substitute(node.input.shape[axis], old) != 1:
        return False
    return not dims.is_counted(start) and all(
        at_larger_sizes(dim, old) == at_larger_sizes(dim, _enlarged(old)) for dim in (start, count)
    )


def _confuses_time_and_batch(node: Node[ops.Recurrent], axis: int, old: Bindings) -> bool:
    steps = node.input.shape[node.op.time_axis]
    if old.get(TIME) == 1 and steps == 1 and axes_with(TIME, node.input.shape):
        return True
    has_singleton = any(old.get(symbol) == 1 for symbol in dims.symbols_in([steps]))
    return has_singleton and dims.substitute(steps, old) != 1


def _grows_wrong_axis(node: Node[ops.Reshape], axis: int, old: Bindings) -> bool:
    """A -1 in the target shape may absorb the change on an axis that holds other elements."""
    shape, target = node.input.shape, node.op.shape
    symbols = [each for each in dims.symbols_in([shape[axis]]) if each in old]
    grown = [k for symbol in symbols for k in axes_with(symbol, target)]
    if not grown or dims.divide(shape[axis], symbols[0].dim) not in (None, 1):
        return not grown
    outside, size = (dims.substitute(d, old) for d in (dims.product(shape[:axis]), shape[axis]))
    spans = ([dims.substitute(dims.product(target[:n]), old) for n in (k, k + 1)] for k in grown)
    return not any(
        dims.divide(outside, before)
        and dims.divide(through, outside)
        and (size == 1 or through != outside)
        for before, through in spans
    )


RESIZE_RULES = OpTable[ResizeRule].of(
    ([ops.Pad, ops.Concat, ops.Tile, ops.Frames, ops.OverlapAdd, ops.NonZero], ResizeRule()),
    ([ops.Reduce, ops.ArgReduce, ops.Softmax, ops.CumSum, ops.TopK, ops.MatMul], ResizeRule()),
    (ops.Reduce.variants("sum"), ResizeRule(_resize_sum)),
    ([ops.Dense, ops.LayerNorm], ResizeRule(_refuse_weights)),
    ([ops.Gather], ResizeRule(_resize_gather, _has_fixed_indices)),
    ([ops.Resize], ResizeRule(_keep_ratio, _has_fixed_output)),
    ([ops.ConvTranspose], ResizeRule(is_baked=_has_fixed_output)),
    ([ops.Conv], ResizeRule(_resize_window)),
    ([ops.Pool], ResizeRule(_resize_window, _was_global_pool)),
    ([ops.Slice], ResizeRule(_resize_slice, _has_fixed_range)),
    ([ops.Recurrent], ResizeRule(is_baked=_confuses_time_and_batch)),
    ([ops.Reshape], ResizeRule(is_baked=_grows_wrong_axis)),  # `Layouts.reshaped` resizes it
)
