"""Ops that take a part of a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from lstmconv.errors import require
from lstmconv.ir import Array, AxisChange, Dim, Quantization, Shape, TensorType, Value, dims
from lstmconv.ir.graph import ancestors, named_size
from lstmconv.ops.layout import Movement, axis_of, pad_axis, reshape, squeeze, unsqueeze, zeros

_TO_THE_END = 10**9
"""Exporters write a huge bound for "to the end". This one, tf2onnx's, is the smallest."""
_EXTENT = dims.Symbol("<extent>")


@dataclass(frozen=True)
class Slice(Movement):
    """Takes `counts` elements from `starts`, `steps` apart, on each axis. No start is negative."""

    starts: Shape
    counts: Shape
    steps: tuple[int, ...]
    written: tuple[int, Dim, Dim | None] | None = field(default=None, compare=False, kw_only=True)
    """Holds the axis, the start and the stop that a file gave, which matter at other sizes."""

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.starts) == x.rank and all(self.steps), f"this slice does not fit {x}")
        for start, count, step, extent in zip(self.starts, self.counts, self.steps, x.shape):
            ends = (start, start + (count - 1) * step)
            outside = any(dims.at_least(-1, end) or dims.at_least(end, extent) for end in ends)
            require(not (outside and dims.at_least(count, 1)), f"a slice reaches outside {x}")
        q = x.quantization
        if q and q.axis is not None:
            index = self._index(q.axis)
            q = Quantization.of(q.scales[index], q.zero_points[index], q.axis)
        return TensorType(x.dtype, self.counts, q)

    def core_axes(self, shape: Shape) -> list[int]:
        """Return the axes that are not taken whole and in order."""
        spans = zip(self.starts, self.counts, self.steps, shape)
        return [axis for axis, (*span, extent) in enumerate(spans) if span != [0, extent, 1]]

    def change_axes(self, change: AxisChange) -> Self:
        starts, steps = change.apply(self.starts, 0), change.apply(self.steps, 1)
        counts = (n if a is None else self.counts[a] for a, n in zip(change.sources, change.shape))
        return replace(self, starts=starts, counts=tuple(counts), steps=steps, written=None)

    def with_extents(self, extents: Mapping[int, Dim]) -> Self:
        return replace(self, counts=tuple(extents.get(*each) for each in enumerate(self.counts)))

    def with_range(self, axis: int, start: Dim, count: Dim) -> Self:
        starts = dims.replace_at(self.starts, axis, start)
        counts = dims.replace_at(self.counts, axis, count)
        return replace(self, starts=starts, counts=counts, written=None)

    def _index(self, axis: int) -> slice:
        start, count, step = dims.static((self.starts[axis], self.counts[axis], self.steps[axis]))
        stop = start + count * step
        return slice(start, stop if stop >= 0 else None, step) if count else slice(0)

    def shortcut(self, x: Value) -> Value | None:
        if 0 in self.counts and not x.type.quantization:
            return zeros(self.counts, x.dtype)
        return x if not self.written and not self.core_axes(x.shape) else None

    def evaluate(self, x: Array) -> Array:
        result = x[tuple(map(self._index, range(x.ndim)))]
        require(result.shape == self.counts, f"a slice reaches outside shape {list(x.shape)}")
        return result


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """Slice one axis."""
    starts: list[Dim] = [0] * x.rank
    counts, steps = list(x.shape), [1] * x.rank
    axis = axis_of(axis, x.rank)
    starts[axis], counts[axis], steps[axis] = start, count, 1 if count == 1 else step
    return Slice(tuple(starts), tuple(counts), tuple(steps))(x)


def pick(x: Value, axis: int, index: Dim) -> Value:
    """Take one index of an axis, and drop that axis."""
    return squeeze(narrow(x, axis, index, 1), axis)


def slice_range(extent: Dim, start: Dim | None, stop: Dim | None, step: int) -> tuple[Dim, Dim]:
    """Return the first index and the count of `[start:stop:step]`, as Python clamps them.

    The first index of an empty range may lie beyond the axis.
    """
    if step > 1 and start is not None and stop is not None and isinstance(stop - start, int):
        # The stop may pass the end although no element does.
        many = -((start - stop) // step)
        limits = [(many, 1), (start, 0), (extent - 1, start + (many - 1) * step)]
        if all(dims.at_least(*pair) for pair in limits):
            return start, many
    # A symbol stands in for the extent, as a formula does not show that it is never negative.
    stands_in = not isinstance(extent, int) and dims.is_static((start or 0, stop or 0))
    n = _EXTENT.dim if stands_in else extent

    def position(bound: Dim | None, default: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _TO_THE_END:
            return n if bound > 0 else -1
        if bound is None:
            return default
        return named_size(dims.shortened(bound + n * dims.is_negative(bound)))

    if step > 0:
        first, last = dims.maximum(position(start, 0), 0), dims.minimum(position(stop, n), n)
    else:
        first, last = dims.minimum(position(start, n), n - 1), dims.maximum(position(stop, -1), -1)
    is_apart = not (dims.at_least(first, -1) and dims.at_least(last, -1))
    if is_apart and dims.depends_on_data(start or 0, stop or 0):  # the count could overflow int32
        first, last = (dims.maximum(dims.minimum(end, n), -1) for end in (first, last))
    first, last = named_size(first), named_size(last)
    count = ((last - first) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step)
    count = count if count == n else dims.shortened(dims.maximum(count, 0))
    first, inner = (dims.substitute(d, {_EXTENT: extent}) for d in (first, dims.unclamped(count)))
    return first, named_size(inner if count == dims.unclamped(count) else dims.maximum(inner, 0))


def python_slice(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    """Take `x[start:stop:step]` on one axis. Bounds may be negative, and are clamped."""
    require(step != 0, "a slice has a step of 0")
    extent = x.shape[axis_of(axis, x.rank)]
    first, count = slice_range(extent, start, stop, step)
    if not dims.is_plain(count) and _is_filled(x, extent):
        first, count = (dims.if_filled(each, extent) for each in (first, count))
    if abs(step) >= _TO_THE_END and not isinstance(count, int):
        first, count = dims.if_filled(first, extent), 1  # tf2onnx's way to take one index
    return narrow(x, axis, 0, 0) if dims.at_least(0, count) else narrow(x, axis, first, count, step)


def written_slice(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int) -> Value:
    """Take a file's `python_slice`. It keeps its bounds, and stays even if it takes everything."""
    result, axis = python_slice(x, axis, start, stop, step), axis_of(axis, x.rank)
    start, stop = start or 0, None if isinstance(stop, int) and stop >= _TO_THE_END else stop
    start = 0 if isinstance(start, int) and start <= -_TO_THE_END else start
    is_known = all(type(each) is dims.Symbol for each in dims.symbols_in([start, stop or 0]))
    if step < 0 or x.rank < 2 or x.data is not None or not is_known:
        return result
    if result is x and (start, stop, step) != (0, None, 1):
        steps = dims.replace_at((1,) * x.rank, axis, step)
        return Slice((0,) * x.rank, x.shape, steps, written=(axis, start, stop))(x)
    node = result.made_by(Slice) if result is not x else None
    return replace(node.op, written=(axis, start, stop))(x) if node and node.input is x else result


def _is_filled(x: Value, extent: Dim) -> bool:
    """Return whether x comes from an op that needs this size to be 1 at least."""
    nodes = ancestors([x], lambda value: extent not in value.shape)
    return any(node.op.needs_elements for node in nodes)


def reverse(x: Value, axis: int) -> Value:
    return python_slice(x, axis, None, None, -1)


def split(x: Value, axis: int, parts: int | Sequence[Dim]) -> list[Value]:
    """Split an axis into this many equal parts, or into parts of these sizes."""
    extent = x.shape[axis_of(axis, x.rank)]
    if isinstance(parts, int):
        require(parts > 0 and not dims.at_least(parts, extent + 1), f"cannot split {x.type}")
        parts = [extent // parts] * parts
    dims.unify(sum(parts), extent, f"parts of {list(parts)} do not make axis {axis} of {x.type}")
    start: Dim = 0
    pieces = []
    for count in parts:
        pieces.append(narrow(x, axis, start, count))
        start += count
    return pieces


def window_of(x: Value, axis: int, start: Dim, stop: Dim) -> Value:
    """Take the elements from `start` up to `stop`, with zeros for those outside the axis."""
    before, after = dims.maximum(-start, 0), dims.maximum(stop - x.shape[axis], 0)
    return narrow(pad_axis(x, axis, before, after), axis, start + before, stop - start)


def dilate(x: Value, axis: int, step: int) -> Value:
    """Insert zeros between the elements of an axis, so that they are `step` apart."""
    spaced = pad_axis(unsqueeze(x, axis + 1), axis + 1, 0, step - 1)
    joined = reshape(spaced, dims.replace_at(x.shape, axis, x.shape[axis] * step))
    return narrow(joined, axis, 0, (x.shape[axis] - 1) * step + 1)
