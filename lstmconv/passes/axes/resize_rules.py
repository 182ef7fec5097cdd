"""What resizing an axis means for each op that works along that axis.

`RESIZE_RULES` has a row for each such op. Resizing refuses any other.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Bindings, Dim, Node, Op, OpTable, Shape, Symbol, dims
from lstmconv.ir.dims import replace_at
from lstmconv.ops.layout import is_filled_with
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.ranges import MIN_LENGTH, Range, clamped
from lstmconv.passes.axes.readings import Chooser, Reading


@dataclass
class ResizedAxis:
    node: Node[Any]
    index: int
    old: int
    new: Dim
    chooser: Chooser
    lengths: Sequence[Dim]
    """Lists the sizes of the resized axes that were met so far, the latest first."""
    trips: dict[Symbol, Dim]
    """Maps the counter of each loop over a resized axis to the new size of that axis."""
    ranges: dict[Range, bool]
    """Holds the bounds of the file's slices, each with whether it has been followed."""

    def choose(self, subject: str, readings: Sequence[Reading]) -> Shape:
        return self.chooser.choose(self.node.place, subject, readings).sizes

    def doubt_if_computed(self) -> None:
        """Call this where the node's numbers are taken as they are."""
        if (place := self.node.place) in self.chooser.assumptions.computed:
            subject = "the file computes its numbers from a size, behind one that is built in"
            self.chooser.confirm(place, subject, "they do not depend on the resized axis", self.new)

    def lengths_of(self, size: Dim) -> list[Dim]:
        """Return the lengths that come from the same input axis, and that had this size."""
        related = (n for n in self.lengths if dims.symbols_in([n]) == dims.symbols_in([self.new]))
        return [n for n in related if dims.substitute(n, self.chooser.old) == size]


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


def _meets_weights(node: Node[Any], axis: int, old: Bindings) -> bool:
    return axis == node.input.rank - 1


def _resize_product(op: Op, axis: ResizedAxis) -> Op:
    return _refuse_weights(op, axis) if any(map(ops.is_constant, axis.node.operands)) else op


def _resize_padding(op: Op, axis: ResizedAxis) -> Op:
    axis.doubt_if_computed()
    return op


def _resize_count(op: ops.TopK, axis: ResizedAxis) -> Op:
    if op.count != axis.old or axis.old == 1:
        return op
    readings = [Reading("fixed", (op.count,), "it takes that many")]
    readings += [Reading("scales", (axis.new,), "it sorts the whole axis")]
    return replace(op, count=axis.choose(f"it takes the largest {op.count}", readings)[0])


def _takes_all(node: Node[ops.TopK], axis: int, old: Bindings) -> bool:
    return node.op.count == dims.substitute(node.input.shape[-1], old) != 1


def _resize_gather(op: Op, axis: ResizedAxis) -> Op:
    if ops.is_constant(axis.node.operands[1]) or dims.as_symbol(axis.new) is None:
        raise UnsupportedError(f"its indices were computed for an axis of {axis.old}")
    return op


def _has_fixed_indices(node: Node[ops.Gather], axis: int, old: Bindings) -> bool:
    return axis == node.op.axis and ops.is_constant(node.operands[1])


def _resize_output(op: ops.Resize, axis: ResizedAxis) -> Op:
    size = op.sizes[k := op.axes.index(axis.index)]
    readings = [Reading("scales", (axis.new * size // axis.old,), "it keeps that ratio")]
    if not op.scales and not op.keeps_ratio and size != axis.old:
        meaning = "it gives the length of another tensor"
        others = [Reading("scales", (n,), meaning) for n in axis.lengths_of(size)]
        fixed = [Reading("fixed", (size,), "it always gives that size")]
        readings = others + readings + fixed
    (size,) = axis.choose(f"it resizes an axis from {axis.old} to {size}", readings)
    return replace(op, sizes=replace_at(op.sizes, k, size))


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
    if not _may_be_same_padding(op, k, axis.old):
        return op
    same = tuple(each[k] for each in op.same(replace_at(space, k, axis.new)))
    paddings = [(op.before[k], op.after[k]), same]
    results: list[Shape] = [
        (a, (a + axis.new + b - op.spans[k]) // op.strides[k]) for a, b in paddings
    ]
    readings = [Reading("fixed", results[0], "it is the same at each length")]
    readings += [Reading("scales", results[1], "it stands for SAME padding")]
    subject = f"the padding of {op.before[k]} and {op.after[k]} may have been chosen for {axis.old}"
    return op.with_padding(k, *paddings[results.index(axis.choose(subject, readings))])


def _may_be_same_padding(op: ops.Window, k: int, size: Dim) -> bool:
    """Exporters write TensorFlow's SAME as numbers, which with a stride depend on the length."""
    before, after = (each[k] for each in op.same((size,) * len(op.kernel)))
    is_uneven = op.strides[k] > 1 and before != after
    return is_uneven and not op.padding and (op.before[k], op.after[k]) == (before, after)


def _has_fixed_window(node: Node[Any], axis: int, old: Bindings) -> bool:
    op: Any = unwrapped(node.op)
    size = dims.substitute(node.input.shape[axis], old)
    if not axis or axis > len(op.kernel):
        return bool(axis) and isinstance(op, ops.Conv)
    is_whole = isinstance(op, ops.Pool) and MIN_LENGTH <= op.kernel[axis - 1] == size
    return is_whole or _may_be_same_padding(op, axis - 1, size)


def _resize_slice(op: ops.Slice, axis: ResizedAxis) -> Op:
    k = axis.index
    start, count, step = op.starts[k], op.counts[k], op.steps[k]
    if dims.is_counted(start) and count == 1:
        start = _resize_loop_index(start, axis)
    elif not isinstance(start, int) or not isinstance(count, int) or step < -1:
        raise UnsupportedError("it takes a part of the resized axis that cannot be followed")
    elif step > 0:
        start, count = _resize_range(_bounds(Range.of(start, count, step, axis.old), axis), axis)
    else:
        lowest, count = _resize_range(Range.of(start - count + 1, count, 1, axis.old), axis)
        start = lowest + count - 1
    return op.with_range(k, start, count)


def _bounds(plain: Range, axis: ResizedAxis) -> Range:
    """Return the bounds that the file wrote. A simplified slice is known by what it takes."""
    alike = [each for each in axis.ranges if (each.size, each.taken) == (plain.size, plain.taken)]
    own = Range.written(axis.node) if isinstance(axis.node.op, ops.Slice) else None
    found = own if own in alike else alike[0] if len(alike) == 1 else plain
    if found in alike:
        axis.ranges[found] = True
    return found or plain


def _resize_loop_index(start: Dim, axis: ResizedAxis) -> Dim:
    """Return the new index of the step that a loop reads, and record its new trip count."""
    for counter in dims.symbols_in([start]):
        if start in (counter.dim, axis.old - 1 - counter.dim):
            axis.trips[counter] = axis.new
            return start if start == counter.dim else axis.new - 1 - counter.dim
    raise UnsupportedError("a loop does not take the resized axis step by step")


def _resize_range(bounds: Range, axis: ResizedAxis) -> tuple[Dim, Dim]:
    """Return the new start and count."""
    taken, step = bounds.taken, bounds.step
    if len(taken) == 1 and 4 * min(bounds.start, axis.old - taken.stop) >= axis.old:
        why = f"it takes position {taken.start} of {axis.old}, which is at neither end"
        raise UnsupportedError(why)
    lengths = axis.lengths_of(len(taken)) if len(taken) > 1 else []
    subject = f"a slice takes {len(taken)} of {axis.old} positions, from {taken.start} on"
    readings = bounds.readings(axis.new, lengths)
    has_numbers = bounds.start > 0 or 0 < (bounds.stop or 0) != axis.old
    is_fixed = {each.sizes for each in readings} == {
        r.sizes for r in readings if r.assumption == "fixed"
    }
    if has_numbers and is_fixed:
        axis.doubt_if_computed()
    first, last = axis.choose(subject, readings)
    gaps = axis.chooser.samples((first, last - first, axis.new - last))
    sticks_out = any(dims.at_least(-1, gap) for each in gaps for gap in each)
    if bounds.is_clamped:
        first, last = clamped(first, last, axis.new)
    elif sticks_out and (len(gaps) == 1 or (isinstance(last - first, int) and len(taken) > 1)):
        forms = (clamped(first, last, axis.new), (first, last))  # weights may need the second
        first, last = axis.choose("", [Reading("fixed", each) for each in forms])
    return first, (last - first + step - 1) // step


def _has_fixed_range(node: Node[ops.Slice], axis: int, old: Bindings) -> bool:
    """A slice should move or grow with its axis, unless its numbers can only mean what they say."""
    op, size = node.op, node.input.shape[axis]
    if op.written and op.written[0] == axis:
        bounds = Range.written(node, dims.substitute(size, old))
        readings = {each.sizes for each in bounds.readings(size, [])} if bounds else None
        return bool(bounds and readings != {bounds.literal(size)})
    start, count = op.starts[axis], op.counts[axis]
    if (start, count) == (0, 1) and dims.substitute(size, old) != 1:
        return False
    start, count = (_if_large(dim, old) for dim in (start, count))
    is_late = isinstance(start, int) and dims.at_least(4 * start - 1, dims.substitute(size, old))
    is_fixed = isinstance(start, int) and (isinstance(count, int) or is_late)
    return is_fixed and not dims.is_counted(op.starts[axis])


def _if_large(dim: Dim, old: Bindings) -> Dim:
    """Return the number at which a formula stops growing, or else the formula."""
    large = at_larger_sizes(dim, old)
    return large if large == at_larger_sizes(dim, _enlarged(old)) else dim


def _has_fixed_steps(node: Node[ops.Recurrent], axis: int, old: Bindings) -> bool:
    lengths, size = ops.operands_of(node).lengths, dims.substitute(node.input.shape[axis], old)
    is_full = axis == node.op.time_axis and lengths and is_filled_with(lengths, size)
    return bool(is_full) or _meets_weights(node, axis, old) or _confuses_time_and_batch(node, old)


def _confuses_time_and_batch(node: Node[ops.Recurrent], old: Bindings) -> bool:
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
    if not grown:
        return True
    outside, size = (dims.substitute(d, old) for d in (dims.product(shape[:axis]), shape[axis]))
    sizes = [dims.substitute(dim, old) for dim in target]
    is_merged = size == 1 and shape[axis] not in target
    is_unflattened = (len(shape), len(target)) == (2, 3) and size != 1
    is_merged |= is_unflattened and any(old[symbol] == 1 for symbol in symbols)
    if is_merged and 1 in target[max(grown[0] - 1, 0) : grown[0] + 2]:
        return True  # the 1 beside it is this axis
    factor = dims.divide(shape[axis], symbols[0].dim) or 1
    if not isinstance(factor, int):
        return False
    return not any(
        dims.divide(outside * outer, dims.product(sizes[:k]))
        and dims.divide(through := dims.product(sizes[: k + 1]), outside * outer)
        and (dims.substitute(symbols[0].dim, old) == 1 or size == 1 or through != outside * outer)
        for k in grown
        for outer in range(1, factor + 1)
        if not factor % outer
    )


RESIZE_RULES = OpTable[ResizeRule].of(
    ([ops.Pad], ResizeRule(_resize_padding)),
    ([ops.Concat, ops.Tile, ops.Frames, ops.OverlapAdd, ops.NonZero], ResizeRule()),
    ([ops.Reduce, ops.ArgReduce, ops.Softmax, ops.CumSum], ResizeRule()),
    ([ops.TopK], ResizeRule(_resize_count, _takes_all)),
    ([ops.MatMul], ResizeRule(_resize_product)),
    ([ops.Dense, ops.LayerNorm], ResizeRule(_refuse_weights, _meets_weights)),
    ([ops.Gather], ResizeRule(_resize_gather, _has_fixed_indices)),
    ([ops.Resize], ResizeRule(_resize_output, _has_fixed_output)),
    ([ops.ConvTranspose], ResizeRule(is_baked=_has_fixed_output)),
    ([ops.Conv, ops.Pool], ResizeRule(_resize_window, _has_fixed_window)),
    ([ops.Slice], ResizeRule(_resize_slice, _has_fixed_range)),
    ([ops.Recurrent], ResizeRule(is_baked=_has_fixed_steps)),
    ([ops.Reshape], ResizeRule(is_baked=_grows_wrong_axis)),  # `Layouts.reshaped` resizes it
)
