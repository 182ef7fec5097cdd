"""One node that is being streamed, with all that its rule may ask."""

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
    """Formulas in the length are judged this far on, where every stride fits and no clamp acts."""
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
    """How a size that depends on the length of the sequence grows with the calls."""

    frames: int

    def growth(self, dim: Dim) -> Dim:
        """With each call. A stride may make that uneven, and then calls must be longer."""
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
        """Had it always grown as it does later on."""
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
    """The inputs that are sequences, by position."""
    buffers: Buffers
    rate: FrameRate
    state_names: Sequence[str | None]
    """For each state of a layer: its name, or None if the model takes and returns it already."""
    lag: int = 0
    """Set by a rule that gives the last steps: how many more the whole sequence has by then."""

    @property
    def chunk(self) -> Chunk:
        return self.chunks[min(self.chunks)]

    def apply(self, op: Op, x: Value) -> Value:
        """The node's op with other attributes, and with another first input."""
        return rewrapped(self.node.op, op)(x, *self.inputs[1:])


def needs_whole_sequence(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the whole sequence, so it cannot stream")
