"""Reading a choice between a new and an old state as a test of time against sequence lengths."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import I32, Dim, Sizes, Symbol, Value, dims, sizes
from lstmconv.passes.recover.access_patterns import ONCE, extract
from lstmconv.passes.recover.tracing import Tracer, View, linear_in


class Mask(NamedTuple):
    """Row b runs while its time, which may count down, is less than `lengths[b]`."""

    lengths: View
    reverse: bool

    def vector(self) -> Value | None:
        """The lengths, within the range that a recurrent op takes."""
        value, pattern = self.lengths
        found = extract(value, pattern._replace(steps=ONCE))
        if found is None:
            return None
        lengths = ops.reshape(found, [pattern.rows.length])
        lengths = ops.minimum(ops.maximum(lengths, 0), sizes(pattern.steps.length, lengths.dtype))
        return ops.cast(lengths, I32)


class Choice(NamedTuple):
    mask: Mask
    running: View
    ended: View


def read_choice(tracer: Tracer, view: View, counter: Symbol) -> Choice | None:
    operands = tracer.operands(view, ops.where)
    if not operands:
        return None
    test, *branches = operands
    if negated := tracer.operands(test, ops.logical_not):
        test, branches = negated[0], branches[::-1]
    op, sides = tracer.op(test), tracer.operands(test)
    if op not in (ops.less, ops.less_equal) or not sides or sides[0].value.dtype.kind != "i":
        return None
    slack = int(op == ops.less_equal)
    # The test is a < b + slack. With the time as b, its opposite is time + slack - 1 < a.
    for order, shift in ((1, -slack), (-1, slack - 1)):
        clock, bound = sides[::order]
        line, lengths = _read_clock(tracer, clock, counter), _per_row(bound)
        if line and lengths:
            start, slope = line[0] + shift, line[1]
            if (start, slope) in ((0, 1), (view.pattern.steps.length - 1, -1)):
                return Choice(Mask(lengths, slope != 1), *branches[::order])
    return None


def _read_clock(tracer: Tracer, view: View, counter: Symbol) -> tuple[Dim, Dim] | None:
    """The start and the slope of an integer that only depends on the trip."""
    offset, steps, rows, columns = view.pattern
    op, data = tracer.op(view), view.value.data
    if rows.stride or columns.stride:
        return None
    if isinstance(op, Sizes) and not steps.stride and dims.is_static([offset]):
        return linear_in(op.dims[dims.static([offset])[0]], counter, steps.length)
    counts = data is not None and np.array_equal(data.ravel(), np.arange(data.size))
    return (offset, steps.stride) if counts or isinstance(op, ops.Iota) else None


def begins_at_zero(tracer: Tracer, view: View, mask: Mask) -> View | None:
    """The s of `where(0 < lengths, s, 0)`, which is how a recurrent op reads its state anyway."""
    operands = tracer.operands(view, ops.where)
    sides = tracer.operands(operands[0], ops.less) if operands else []
    if not sides or not ops.is_zero(sides[0].value) or tracer.scalar(operands[2]) != 0:
        return None
    return operands[1] if _per_row(sides[1]) == mask.lengths else None


def _per_row(view: View) -> View | None:
    """One column of a view whose columns and steps are all the same."""
    value, pattern = view
    varies = pattern.steps.stride or pattern.columns.stride
    return None if varies else View(value, pattern._replace(columns=ONCE))
