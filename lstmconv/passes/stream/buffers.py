"""The chunk of a sequence that one call sees, and the state that keeps earlier calls' steps."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lstmconv import ops
from lstmconv.ir import I32, Dim, State, TensorType, Value, constant, dims

_MIRRORS = {"edge": (0, 0), "reflect": (-1, 0), "symmetric": (-1, -1)}
"""Each padding mode has a slope and an offset that map a step before 0 to the one it repeats."""


@dataclass(frozen=True)
class Chunk:
    """In call c, `value` holds `width` steps of a sequence, from step `c * stride + first` on.

    `first` is never positive, so no step is missed. Steps before 0 hold no meaningful numbers.
    A chunk that is wider than its stride repeats some steps of the call before.
    """

    value: Value
    axis: int
    stride: int
    width: int
    first: int = 0
    outer: Dim = 1
    inner: Dim = 1
    """A reshape may have merged time with other axes, to `outer * width * inner`."""

    @property
    def end(self) -> int:
        return self.first + self.width

    def with_value(self, value: Value) -> Self:
        return replace(self, value=value)

    def narrowed(self, first: int, width: int) -> Self:
        value = ops.narrow(self.value, self.axis, first - self.first, width)
        return replace(self, value=value, first=first, width=width)


class Buffers:
    """The state of a stream. All of it starts as zeros, so a caller needs no initial values."""

    def __init__(self) -> None:
        self._states: dict[Value, State] = {}
        self._next: dict[Value, Value] = {}
        self._names: Counter[str] = Counter()
        self._calls: Value | None = None
        self._last_call = 0

    def new(self, name: str, type_: TensorType) -> Value:
        """Add a state that holds what `keep` got in the last call. A `{}` gets a number."""
        before = Value(type_)
        zero = np.array(ops.zero_of(before), type_.dtype)
        self._states[before] = State(name.format(self._names[name]), zero, deliberate=True)
        self._names[name] += 1
        return before

    def keep(self, before: Value, after: Value) -> None:
        self._next[before] = after

    def finished(self) -> list[tuple[State, Value, Value]]:
        """Return each state, with its value before a call and after it."""
        if self._calls:
            self.keep(self._calls, ops.minimum(ops.add(self._calls, 1), self._last_call))
        return [(state, before, self._next[before]) for before, state in self._states.items()]

    @property
    def counts_calls(self) -> bool:
        return self._calls is not None

    def calls(self, limit: int) -> Value:
        """Return this call's number. It saturates at the largest `limit`, so it never overflows."""
        self._calls = self._calls or self.new("calls", TensorType(I32, (1,)))
        self._last_call = max(self._last_call, limit)
        return self._calls

    def select_if_started(self, first: int, stride: int, new: Value, old: Value) -> Value:
        """Return `old` in each call c where step `c * stride + first` is negative, else `new`."""
        if first >= 0:
            return new
        begins = -(first // stride)
        return ops.where(ops.less_equal(begins, self.calls(begins)), new, old)

    def window(self, chunk: Chunk, first: int, width: int, fill: float | None = None) -> Chunk:
        """Return `width` steps from `first`, up to the chunk's end. Steps before 0 get `fill`."""
        if (first, width, fill) == (chunk.first, chunk.width, None):
            return chunk
        if (chunk.outer, chunk.inner) != (1, 1):
            return self._merged_window(chunk, first, width, fill)
        window = self._with_history(chunk, chunk.first - first).narrowed(first, width)
        history_is_fill = chunk.first == 0 and fill == ops.zero_of(chunk.value)
        return (
            window if fill is None or first >= 0 or history_is_fill else self._masked(window, fill)
        )

    def _merged_window(self, chunk: Chunk, first: int, width: int, fill: float | None) -> Chunk:
        shape, axis = chunk.value.shape, chunk.axis
        before, after = shape[:axis], shape[axis + 1 :]
        apart = ops.reshape(chunk.value, (*before, chunk.outer, chunk.width, chunk.inner, *after))
        own = Chunk(apart, axis + 1, chunk.stride, chunk.width, chunk.first)
        window = self.window(own, first, width, fill).value
        value = ops.reshape(window, (*before, chunk.outer * width * chunk.inner, *after))
        return replace(chunk, value=value, first=first, width=width)

    def _with_history(self, chunk: Chunk, steps: int) -> Chunk:
        if steps <= 0:
            return chunk
        x, axis = chunk.value, chunk.axis
        shape = dims.replace_at(x.shape, axis, steps)
        history = self.new("history{}", x.type.with_shape(shape))
        joined = ops.concat([history, x], axis)
        self.keep(history, ops.narrow(joined, axis, chunk.stride, steps))
        return replace(chunk, value=joined, first=chunk.first - steps, width=chunk.width + steps)

    def _masked(self, chunk: Chunk, fill: float) -> Chunk:
        x = chunk.value
        begins = -(np.arange(chunk.first, chunk.end) // chunk.stride)
        shape = [-1 if axis == chunk.axis else 1 for axis in range(x.rank)]
        begun = ops.less_equal(constant(begins.reshape(shape), I32), self.calls(int(begins[0])))
        return chunk.with_value(ops.where(begun, x, constant(fill, x.dtype, x.type.quantization)))

    def mirrored(self, chunk: Chunk, first: int, width: int, mode: str) -> Chunk:
        """Return a `window` whose steps before 0 repeat later ones, if those have arrived."""
        window = self.window(chunk, first, chunk.end - first)
        if first >= 0:
            return window.narrowed(first, width)
        slope, offset = _MIRRORS[mode]
        start = ops.add(ops.mul(self.calls(-(first // chunk.stride)), chunk.stride), first)
        steps = ops.add(start, constant(np.arange(width), I32))
        sources = ops.maximum(steps, ops.add(ops.mul(steps, slope), offset))
        places = ops.minimum(ops.sub(sources, start), window.width - 1)
        return replace(window, value=ops.Gather(chunk.axis)(window.value, places), width=width)


def farthest_mirrored(mode: str, padding: int) -> int:
    """Return the step that the first step of the padding repeats."""
    slope, offset = _MIRRORS[mode]
    return offset - slope * padding
