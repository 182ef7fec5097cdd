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


class Walk(NamedTuple):
    """`length` elements, `stride` apart. A stride of 0 repeats one element."""

    length: Dim
    stride: Dim = 0


ONCE = Walk(1)


class AccessPattern(NamedTuple):
    """Element [t, b, j] is t `steps`, b `rows` and j `columns` away from `offset`."""

    offset: Dim
    steps: Walk
    rows: Walk
    columns: Walk

    @staticmethod
    def of(offset: Dim, *walks: Walk) -> AccessPattern:
        """In the canonical form that equal patterns share."""
        return AccessPattern(offset, *(ONCE if walk.length == 1 else walk for walk in walks))

    @property
    def walks(self) -> tuple[Walk, Walk, Walk]:
        return self.steps, self.rows, self.columns


class Place(NamedTuple):
    """A pattern by axes: its first element, and how far each of its walks moves on each axis."""

    first: Shape
    moves: tuple[Shape, ...]
    lengths: Shape

    def pattern(self, strides: Shape, start: Dim = 0) -> AccessPattern:
        """Where these elements are, if each axis has this stride."""

        def flat(index: Shape) -> Dim:
            return sum(i * stride for i, stride in zip(index, strides))

        walks = map(Walk, self.lengths, map(flat, self.moves))
        return AccessPattern.of(start + flat(self.first), *walks)

    def span(self, axis: int) -> tuple[Dim, Dim]:
        """The lowest index on an axis, and the highest."""
        reaches = [move[axis] * (length - 1) for move, length in zip(self.moves, self.lengths)]
        return (
            self.first[axis] + sum(reach for reach in reaches if typical(reach) < 0),
            self.first[axis] + sum(reach for reach in reaches if typical(reach) > 0),
        )


def typical(dim: Dim) -> int:
    """A size with large numbers for its symbols. It guides guesses, and proves nothing."""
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
    """The ways to see all of a tensor as a matrix: with the units last, or with them first."""
    if 0 in shape:
        return ()
    wide = [dim for dim in shape if dim != 1] or [1]
    last, before, after = shape[-1:] or (1,), dims.product(shape[:-1]), dims.product(wide[1:])
    patterns = [
        AccessPattern.of(0, Walk(steps), Walk(before, last[0]), Walk(last[0], 1)),
        AccessPattern.of(0, Walk(steps), Walk(after, 1), Walk(wide[0], after)),
    ]
    return tuple(w for w in dict.fromkeys(patterns) if isinstance(w.columns.length, int))


@_cached
def locate(pattern: AccessPattern, shape: Shape) -> Place | None:
    """The pattern by the axes of `shape`, if each walk provably keeps to one axis."""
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
    for walk in pattern.walks:
        move: list[Dim] = [0] * len(shape)
        for axis in axes:
            if (step := dims.divide(walk.stride, strides[axis])) is not None:
                move[axis] = step
                break
        moves.append(tuple(move))
    place = Place(tuple(first), tuple(moves), tuple(walk.length for walk in pattern.walks))
    for axis in axes[1:]:  # the outermost axis cannot overflow if the others do not
        low, high = place.span(axis)
        if not dims.at_least(low, 0) or not (high == 0 or dims.at_least(shape[axis] - 1, high)):
            return None
    return place if rest == 0 else None


def _quotient(offset: Dim, stride: Dim) -> Dim:
    """A guess at `offset // stride`, term by term."""
    if isinstance(offset, int) and isinstance(stride, int):
        return offset // stride
    atoms, factor = stride.terms[0] if isinstance(stride, Expr) else ((), stride)
    unit = Expr(((atoms, 1),)) if atoms else 1
    guess: Dim = 0
    for term_atoms, term_factor in offset.terms if isinstance(offset, Expr) else [((), offset)]:
        part = dims.divide(Expr(((term_atoms, 1),)) if term_atoms else 1, unit)
        guess += (part or 0) * (term_factor // factor)
    return guess - 1 if typical(offset - guess * stride) < 0 else guess


@_cached
def remap(
    pattern: AccessPattern, shape: Shape, strides: Shape, start: Dim = 0
) -> AccessPattern | None:
    """Follow a pattern into the tensor that this one is a strided copy of."""
    merged: list[Walk] = []
    for walk in (walk for walk in map(Walk, shape, strides) if walk.length != 1):
        if merged and merged[-1].stride == walk.length * walk.stride:
            walk = Walk(merged.pop().length * walk.length, walk.stride)
        merged.append(walk)
    place = locate(pattern, tuple(walk.length for walk in merged))
    return place and place.pattern(tuple(walk.stride for walk in merged), start)


def one_step_of(data: Array, pattern: AccessPattern) -> Array | None:
    """One step of a pattern as [rows, columns], with one row if they repeat. Nothing is copied."""
    pattern = pattern._replace(steps=ONCE, rows=pattern.rows if pattern.rows.stride else ONCE)
    if not dims.is_static((pattern.offset, *pattern.rows, *pattern.columns)):
        return None
    place = locate(pattern, data.shape)
    if place is None:
        return one_step_of(data.ravel(), pattern) if data.ndim > 1 else None
    corner = data[(*map(slice, place.first, data.shape), None)]
    _, _, rows, columns = place.pattern(data.strides)
    shape, strides = map(dims.static, zip(rows, columns))
    return as_strided(corner, shape, strides, writeable=False)


def extract(x: Value, pattern: AccessPattern) -> Value | None:
    """The pattern as a tensor of [steps, rows, columns], if slicing can give it."""
    for shape in (x.shape, _nested_shape(x.type.size, pattern)):
        place = None if shape is None else locate(pattern, shape)
        if shape is not None and place and (result := _sliced(x, shape, place)):
            return result
    return None


def _nested_shape(size: Dim, pattern: AccessPattern) -> Shape | None:
    """A shape that gives each walk an axis of its own."""
    strides = [w.stride * (1 if typical(w.stride) > 0 else -1) for w in pattern.walks if w.stride]
    cuts = [size, *sorted(strides, key=typical, reverse=True)[:-1], 1]
    shape = [dims.divide(outer, inner) for outer, inner in pairwise(cuts)]
    return None if None in shape else tuple(dim for dim in shape if dim is not None)


def _sliced(x: Value, shape: Shape, place: Place) -> Value | None:
    counts: list[Dim] = [1] * len(shape)
    steps = [1] * len(shape)
    used: list[int] = []
    for move, length in zip(place.moves, place.lengths):
        for axis, step in enumerate(move):
            if step != 0:
                if axis in used or not isinstance(step, int):
                    return None
                counts[axis], steps[axis] = length, step
                used.append(axis)
    part = ops.Slice(place.first, tuple(counts), tuple(steps))(ops.reshape(x, shape))
    part = ops.reshape(part, (counts[axis] for axis in sorted(used)))
    part = ops.transpose(part, map(sorted(used).index, used))
    kept = (length if any(move) else 1 for move, length in zip(place.moves, place.lengths))
    return ops.broadcast(ops.reshape(part, kept), place.lengths)


def evenly_spaced(patterns: Sequence[AccessPattern]) -> AccessPattern | None:
    """One pattern with a step for each of these."""
    first = patterns[0]
    stride = patterns[1].offset - first.offset if len(patterns) > 1 else 0
    for index, pattern in enumerate(patterns):
        if pattern != first._replace(offset=first.offset + index * stride):
            return None
    return first._replace(steps=Walk(len(patterns), stride))


def backwards(pattern: AccessPattern) -> AccessPattern:
    length, stride = pattern.steps
    last = pattern.offset + (length - 1) * stride
    return pattern._replace(offset=last, steps=Walk(length, -stride))
