"""One node that is being streamed, with all that its rule may ask."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lstmconv.errors import UnsupportedError
from lstmconv.ir import Dim, Node, Op, Value, dims
from lstmconv.passes.axes.mapping import rewrapped
from lstmconv.passes.axes.time import TIME
from lstmconv.passes.stream.buffers import Buffers, Chunk

_MANY_CALLS = 1 << 20
"""Formulas in the length are judged this far on, where no clamp acts any more."""


class UnevenStrideError(UnsupportedError):
    """A call must take `factor` times as many frames."""

    factor: int


@dataclass(frozen=True)
class Clock:
    """How a size that depends on the length of the sequence grows with the calls."""

    frames: int

    def growth(self, dim: Dim) -> Dim:
        return self._after(dim, _MANY_CALLS + 1) - self._after(dim, _MANY_CALLS)

    def at_first_call(self, dim: Dim) -> int:
        """Had it always grown as it does later on."""
        size = self._after(dim, _MANY_CALLS) - (_MANY_CALLS - 1) * self.growth(dim)
        if not isinstance(size, int):
            raise UnsupportedError(f"its place in time, {dim}, depends on more than the length")
        return size

    def _after(self, dim: Dim, calls: int) -> Dim:
        return dims.substitute(dim, {TIME: calls * self.frames})


@dataclass
class Site:
    node: Node[Any]
    inputs: list[Value | None]
    chunks: dict[int, Chunk]
    """The inputs that are sequences, by position."""
    buffers: Buffers
    clock: Clock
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

    def divided(self, stride: int, step: int) -> int:
        if stride % step:
            error = UnevenStrideError(f"it moves {step} steps at a time, and a call has {stride}")
            error.factor = step // math.gcd(step, stride)
            raise error
        return stride // step


def needs_whole_sequence(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} needs the whole sequence, so it cannot stream")
