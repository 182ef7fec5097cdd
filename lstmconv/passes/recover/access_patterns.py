"""Strided patterns on a tensor's elements.

A cell works on matrices of batch rows by units, but exporters keep these inside tensors of any
rank and layout. A pattern names such a matrix by flat position, so reshaping does not change it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from numpy.lib.stride_tricks import as_strided

from lstmconv import ops
from lstmconv.ir import Array, Dim, Expr, Shape, Value, dims

_TYPICAL_SIZE = 1009
_cached = lru_cache(4096)  # unrolled steps ask the same questions, and symbolic sums are slow


class StridedAxis(NamedTuple):
    """An axis of `length` elements, `stride` apart. A stride of 0 repeats one element."""

    length: Dim
    stride: Dim = 0


SINGLE = StridedAxis(1)


class AccessPattern(NamedTuple):
    """Element [t, b, j] is t `steps`, b `rows` and j `columns` away from `offset`."""

    offset: Dim
    steps: StridedAxis
    rows: StridedAxis
    columns: StridedAxis

    @staticmethod
    def of(offset: Dim, *axes: StridedAxis) -> AccessPattern:
        """Build a pattern in its canonical form, so that equal patterns compare equal."""
        return AccessPattern(offset, *(SINGLE if axis.length == 1 else axis for axis in axes))

    @property
    def axes(self) -> tuple[StridedAxis, StridedAxis, StridedAxis]:
        return self.steps, self.rows, self.columns


class IndexedPattern(NamedTuple):
    """A pattern in a tensor's indices: its first element, and each stride's move on each axis."""

    first: Shape
    moves: tuple[Shape, ...]
    lengths: Shape

    def pattern(self, strides: Shape, start: Dim = 0) -> AccessPattern:
        """Return the flat pattern of these elements in a tensor with these strides."""

        def flat(index: Shape) -> Dim:
            return sum(i * stride for i, stride in zip(index, strides))

        axes = map(StridedAxis, self.lengths, map(flat, self.moves))
        return AccessPattern.of(start + flat(self.first), *axes)

    def span(self, axis: int) -> tuple[Dim, Dim]:
        """Return the lowest and the highest index on an axis."""
        reaches = [move[axis] * (length - 1) for move, length in zip(self.moves, self.lengths)]
        return (
            self.first[axis] + sum(reach for reach in reaches if estimate(reach) < 0),
            self.first[axis] + sum(reach for reach in reaches if estimate(reach) > 0),
        )


def estimate(dim: Dim) -> int:
    """Evaluate a size with large numbers for its symbols. That guides guesses, but is no proof."""
    if isinstance(dim, int):
        return dim
    sizes = dict.fromkeys(dims.symbols_in([dim]), _TYPICAL_SIZE)
    return dims.static([dims.substitute(dim, sizes)])[0]


@_cached
def strides_of(shape: Shape) -> Shape:
    return tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape)))


@_cached
def broadcast_strides(shape: Shape, rank: int) -> Shape:
    own = (0 if dim == 1 else stride for dim, stride in zip(shape, strides_of(shape)))
    return (0,) * (rank - len(shape)) + tuple(own)


@_cached
def whole_patterns(shape: Shape, steps: Dim) -> tuple[AccessPattern, ...]:
    """Return the ways to see a whole tensor as a matrix, with the units last or first."""
    if 0 in shape:
        return ()
    wide = [dim for dim in shape if dim != 1] or [1]
    last, before, after = shape[-1:] or (1,), dims.product(shape[:-1]), dims.product(wide[1:])
    units_last = StridedAxis(before, last[0]), StridedAxis(last[0], 1)
    units_first = StridedAxis(after, 1), StridedAxis(wide[0], after)
    patterns = [AccessPattern.of(0, StridedAxis(steps), *m) for m in (units_last, units_first)]
    return tuple(w for w in dict.fromkeys(patterns) if isinstance(w.columns.length, int))


@_cached
def locate(pattern: AccessPattern, shape: Shape) -> IndexedPattern | None:
    """Convert a pattern to indices of `shape`, if each stride provably stays on one axis."""
    if 0 in shape:
        return None
    strides = strides_of(shape)
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    first: list[Dim] = [0] * len(shape)
    rest = pattern.offset
    for axis in axes:
        first[axis] = _quotient(rest, strides[axis])
        rest -= first[axis] * strides[axis]
    moves = []
    for each in pattern.axes:
        move: list[Dim] = [0] * len(shape)
        for axis in axes:
            if (step := dims.divide(each.stride, strides[axis])) is not None:
                move[axis] = step
                break
        moves.append(tuple(move))
    indexed = IndexedPattern(
        tuple(first), tuple(moves), tuple(each.length for each in pattern.axes)
    )
    for axis in axes[1:]:  # the outermost axis cannot overflow if the others do not
        low, high = indexed.span(axis)
        if not dims.at_least(low, 0) or not (high == 0 or dims.at_least(shape[axis] - 1, high)):
            return None
    return indexed if rest == 0 else None


def _quotient(offset: Dim, stride: Dim) -> Dim:
    """Guess `offset // stride`, term by term."""
    if isinstance(offset, int) and isinstance(stride, int):
        return offset // stride
    atoms, factor = stride.terms[0] if isinstance(stride, Expr) else ((), stride)
    monomial = Expr(((atoms, 1),)) if atoms else 1
    guess: Dim = 0
    for term_atoms, term_factor in offset.terms if isinstance(offset, Expr) else [((), offset)]:
        part = dims.divide(Expr(((term_atoms, 1),)) if term_atoms else 1, monomial)
        guess += (part or 0) * (term_factor // factor)
    return guess - 1 if estimate(offset - guess * stride) < 0 else guess


@_cached
def remap(
    pattern: AccessPattern, shape: Shape, strides: Shape, start: Dim = 0
) -> AccessPattern | None:
    """Follow a pattern into the tensor that this one is a strided copy of."""
    merged: list[StridedAxis] = []
    for each in (each for each in map(StridedAxis, shape, strides) if each.length != 1):
        if merged and merged[-1].stride == each.length * each.stride:
            each = StridedAxis(merged.pop().length * each.length, each.stride)
        merged.append(each)
    indexed = locate(pattern, tuple(each.length for each in merged))
    return indexed and indexed.pattern(tuple(each.stride for each in merged), start)


def first_step_matrix(data: Array, pattern: AccessPattern) -> Array | None:
    """Return a view of a pattern's first step as [rows, columns], with one row if all repeat."""
    pattern = pattern._replace(steps=SINGLE, rows=pattern.rows if pattern.rows.stride else SINGLE)
    if not dims.is_static((pattern.offset, *pattern.rows, *pattern.columns)):
        return None
    indexed = locate(pattern, data.shape)
    if indexed is None:
        return first_step_matrix(data.ravel(), pattern) if data.ndim > 1 else None
    corner = data[(*map(slice, indexed.first, data.shape), None)]
    _, _, rows, columns = indexed.pattern(data.strides)
    shape, strides = map(dims.static, zip(rows, columns))
    return as_strided(corner, shape, strides, writeable=False)


def extract(x: Value, pattern: AccessPattern) -> Value | None:
    """Return the pattern as a tensor of [steps, rows, columns], if slicing can produce it."""
    for shape in (x.shape, _nested_shape(x.type.size, pattern)):
        indexed = None if shape is None else locate(pattern, shape)
        if shape is not None and indexed and (result := _sliced(x, shape, indexed)):
            return result
    return None


def _nested_shape(size: Dim, pattern: AccessPattern) -> Shape | None:
    """Return a shape in which each of the pattern's strides has an axis of its own."""
    strides = [a.stride * (1 if estimate(a.stride) > 0 else -1) for a in pattern.axes if a.stride]
    cuts = [size, *sorted(strides, key=estimate, reverse=True)[:-1], 1]
    shape = [dims.divide(outer, inner) for outer, inner in pairwise(cuts)]
    return None if None in shape else tuple(dim for dim in shape if dim is not None)


def _sliced(x: Value, shape: Shape, indexed: IndexedPattern) -> Value | None:
    counts: list[Dim] = [1] * len(shape)
    steps = [1] * len(shape)
    used: list[int] = []
    for move, length in zip(indexed.moves, indexed.lengths):
        for axis, step in enumerate(move):
            if step != 0:
                if axis in used or not isinstance(step, int):
                    return None
                counts[axis], steps[axis] = length, step
                used.append(axis)
    part = ops.Slice(indexed.first, tuple(counts), tuple(steps))(ops.reshape(x, shape))
    part = ops.reshape(part, (counts[axis] for axis in sorted(used)))
    part = ops.transpose(part, map(sorted(used).index, used))
    kept = (length if any(move) else 1 for move, length in zip(indexed.moves, indexed.lengths))
    return ops.broadcast(ops.reshape(part, kept), indexed.lengths)


def evenly_spaced(patterns: Sequence[AccessPattern]) -> AccessPattern | None:
    """Return one pattern that has these patterns as its steps, if they are evenly spaced."""
    first = patterns[0]
    stride = patterns[1].offset - first.offset if len(patterns) > 1 else 0
    for index, pattern in enumerate(patterns):
        if pattern != first._replace(offset=first.offset + index * stride):
            return None
    return first._replace(steps=StridedAxis(len(patterns), stride))


def backwards(pattern: AccessPattern) -> AccessPattern:
    length, stride = pattern.steps
    last = pattern.offset + (length - 1) * stride
    return pattern._replace(offset=last, steps=StridedAxis(length, -stride))
