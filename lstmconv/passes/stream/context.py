"""What a streaming rule can ask about the node that it streams."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from lstmconv.errors import UnsupportedError
from lstmconv.ir import Dim, Node, Op, Value, dims
from lstmconv.passes.axes.mapping import TIME, rewrapped
from lstmconv.passes.stream.buffers import Buffers, Chunk

_LONGEST_STRIDE = 4097


@cache
def _many_calls() -> int:
    """Return a call count that every stride divides, and at which no size is still clamped."""
    return math.lcm(*range(1, _LONGEST_STRIDE))


class UnevenStrideError(UnsupportedError):
    """A call must take `factor` times as many frames."""

    factor: int

    @classmethod
    def by(cls, factor: int) -> Self:
        error = cls("a stride does not divide the frames of a call")
        error.factor = factor
        return error


@dataclass(frozen=True)
class FrameRate:
    """Tells how a size that depends on the sequence's length grows with the calls."""

    frames: int

    def growth(self, dim: Dim) -> Dim:
        """Return how much the size grows in each call. Raise if a stride makes that uneven."""
        start = self._after(dim, _many_calls())
        total = self._after(dim, 2 * _many_calls()) - start
        for calls in range(1, _LONGEST_STRIDE):
            growth = self._after(dim, _many_calls() + calls) - start
            if growth * _many_calls() == total * calls:
                if calls > 1:
                    raise UnevenStrideError.by(calls)
                return growth
        raise needs_whole_sequence(f"a size of {dim}, which does not grow evenly,")

    def at_first_call(self, dim: Dim) -> int:
        """Return the size at the first call, extrapolated back from its steady growth."""
        size = self._after(dim, _many_calls()) - (_many_calls() - 1) * self.growth(dim)
        if not isinstance(size, int):
            raise UnsupportedError(f"its place in time, {dim}, depends on more than the length")
        return size

    def _after(self, dim: Dim, calls: int) -> Dim:
        return dims.substitute(dim, {TIME: calls * self.frames})


@dataclass
class StreamContext:
    node: Node[Any]
    inputs: list[Value | None]
    chunks: dict[int, Chunk]
    """Holds the inputs that are sequences, by position."""
    buffers: Buffers
    rate: FrameRate
    state_names: Sequence[str | None]
    """Names each state of a layer, or has None if the model already takes and returns it."""
    lag: int = 0
    """A rule that returns the last steps sets this to how many steps its result is behind."""

    @property
    def chunk(self) -> Chunk:
        return self.chunks[min(self.chunks)]

    def apply(self, op: Op, x: Value) -> Value:
        """Apply `op` in place of the node's op, with x as the first input."""
        return rewrapped(self.node.op, op)(x, *self.inputs[1:])


def needs_whole_sequence(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the whole sequence, so it cannot stream")
