"""Matches a choice between a new and an old state as a mask, by sequence lengths or by flags."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import BOOL, I32, Dim, Sizes, Symbol, Value, dims, sizes
from lstmconv.passes.recover.access_patterns import SINGLE, extract
from lstmconv.passes.recover.tracing import Tracer, View, linear_in


class Lengths(NamedTuple):
    """Row b runs while its time, which may count down, is less than `lengths[b]`."""

    lengths: View
    reverse: bool

    def vector(self) -> Value | None:
        """Return the lengths, clamped to the range that a recurrent op accepts."""
        value, pattern = self.lengths
        found = extract(value, pattern._replace(steps=SINGLE))
        if found is None:
            return None
        lengths = ops.reshape(found, [pattern.rows.length])
        lengths = ops.minimum(ops.maximum(lengths, 0), sizes(pattern.steps.length, lengths.dtype))
        return ops.cast(lengths, I32)


class Flags(NamedTuple):
    """Row b takes each step on which its flag is `wanted`, as in Keras. There may be gaps."""

    flags: View
    wanted: bool


Mask = Lengths | Flags


class Choice(NamedTuple):
    mask: Mask
    running: View
    ended: View

    def oriented(self, running: Collection[View]) -> Choice:
        if isinstance(self.mask, Flags) and self.ended in running:
            return Choice(Flags(self.mask.flags, not self.mask.wanted), self.ended, self.running)
        return self


def read_choice(tracer: Tracer, view: View, counter: Symbol) -> Choice | None:
    """Match a masked update. With flags, the caller picks the running branch with `oriented`."""
    operands = tracer.operands(view, ops.where) or _weighted_sum(tracer, view)
    if not operands:
        return None
    test, *branches = operands
    if negated := tracer.operands(test, ops.logical_not):
        test, branches = negated[0], branches[::-1]
    if by_lengths := _by_lengths(tracer, test, branches, counter):
        return by_lengths
    if test.pattern.columns.stride:
        return None
    flags = View(test.value, test.pattern._replace(columns=SINGLE))
    return Choice(Flags(flags, True), *branches)


def _weighted_sum(tracer: Tracer, view: View) -> list[View]:
    """tf2onnx writes a choice as `a * test + b * not test`."""

    def weighted(term: View) -> Iterator[tuple[View, View]]:
        for x, weight in tracer.commuted_operands(term, ops.mul):
            tests = tracer.operands(weight) if isinstance(tracer.op(weight), ops.Cast) else []
            yield from ((test, x) for test in tests if test.value.dtype == BOOL)

    for first, second in tracer.commuted_operands(view, ops.add):
        for (test, a), (other, b) in itertools.product(weighted(first), weighted(second)):
            if tracer.operands(other, ops.logical_not) == [test]:
                return [test, a, b]
    return []


def _by_lengths(tracer: Tracer, test: View, branches: list[View], counter: Symbol) -> Choice | None:
    op, sides = tracer.op(test), tracer.operands(test)
    if op not in (ops.less, ops.less_equal) or not sides or sides[0].value.dtype.kind != "i":
        return None
    slack = int(op == ops.less_equal)
    # The test is a < b + slack. With the time as b, its opposite is time + slack - 1 < a.
    for order, shift in ((1, -slack), (-1, slack - 1)):
        time, bound = sides[::order]
        linear, lengths = _read_time(tracer, time, counter), _per_row(bound)
        if linear and lengths:
            start, slope = linear[0] + shift, linear[1]
            if (start, slope) in ((0, 1), (test.pattern.steps.length - 1, -1)):
                return Choice(Lengths(lengths, slope != 1), *branches[::order])
    return None


def _read_time(tracer: Tracer, view: View, counter: Symbol) -> tuple[Dim, Dim] | None:
    """Return the start and the slope of an integer that depends only on the trip."""
    offset, steps, rows, columns = view.pattern
    op, data = tracer.op(view), view.value.data
    if rows.stride or columns.stride:
        return None
    if isinstance(op, Sizes) and not steps.stride and dims.is_static([offset]):
        return linear_in(op.dims[dims.static([offset])[0]], counter, steps.length)
    counts = data is not None and np.array_equal(data.ravel(), np.arange(data.size))
    return (offset, steps.stride) if counts or isinstance(op, ops.Iota) else None


def begins_at_zero(tracer: Tracer, view: View, mask: Lengths) -> View | None:
    """Return s if the view is `where(0 < lengths, s, 0)`, which a recurrent op does itself."""
    operands = tracer.operands(view, ops.where)
    sides = tracer.operands(operands[0], ops.less) if operands else []
    if not sides or not ops.is_zero(sides[0].value) or tracer.scalar(operands[2]) != 0:
        return None
    return operands[1] if _per_row(sides[1]) == mask.lengths else None


def _per_row(view: View) -> View | None:
    """Return one column of a view, if all its columns and steps are the same."""
    value, pattern = view
    varies = pattern.steps.stride or pattern.columns.stride
    return None if varies else View(value, pattern._replace(columns=SINGLE))
