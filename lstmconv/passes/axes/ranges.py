"""What a slice that was read at one size takes at another."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from lstmconv import ops
from lstmconv.ir import Dim, Node, dims
from lstmconv.passes.axes.readings import Reading

MIN_LENGTH = 4
"""A smaller number may equal a length by chance."""
_MAX_DIVISOR = 10


class Range(NamedTuple):
    """These are a slice's bounds as in Python, on an axis that has `size` elements in the file."""

    start: int
    stop: int | None
    step: int
    size: int

    @classmethod
    def of(cls, start: int, count: int, step: int, size: int) -> Self:
        """Return the bounds of a slice whose file did not give any."""
        stop = start + count * step
        return cls(start, None if stop >= size else stop - step + 1, step, size)

    @classmethod
    def written(cls, node: Node[ops.Slice], size: Dim | None = None) -> Self | None:
        """Return the file's bounds, if they are numbers. `size` stands in for a formula."""
        if not node.op.written:
            return None
        axis, start, stop = node.op.written
        size = node.input.shape[axis] if size is None else size
        if not isinstance(start, int) or not isinstance(stop, int | None):
            return None
        return cls(start, stop, node.op.steps[axis], size) if isinstance(size, int) else None

    @property
    def taken(self) -> range:
        return range(self.size)[self.start : self.stop : self.step]

    @property
    def is_clamped(self) -> bool:
        return max(abs(self.start), abs(self.stop or 0)) > self.size

    def literal(self, new: Dim) -> tuple[Dim, Dim]:
        """Return the start and the stop that the file's operator has on an axis of `new`."""
        stop = new if self.stop is None else self.stop + new * (self.stop < 0)
        return self.start + new * (self.start < 0), stop

    def readings(self, new: Dim, lengths: Sequence[Dim]) -> list[Reading]:
        """Return each start and stop that may be meant. `lengths` had the size of the result.

        A bound that counts from the end, or that is near the start, means what it says. One that
        is late, or a simple fraction of the length, may have been computed from that.
        """
        start, size, taken = self.start, self.size, self.taken
        stop = size if self.stop is None else self.stop
        first, last = self.literal(new)
        last = new if stop == size else last
        fixed = Reading("fixed", (first, last), "the bounds stay as the file has them")
        if self.is_clamped and stop != size:
            return [fixed]
        if (start, self.stop) == (0, size) and 1 < size < MIN_LENGTH:
            whole = Reading("scales", (0, new), "it takes the whole axis")
            return [whole, fixed._replace(sizes=(0, size))]
        if len(taken) == 1 and start == size - 1 > 1:
            return [Reading("scales", (new - 1, last if stop < 0 else new))]
        moves_start = 4 * start > size or 0 < start >= size - MIN_LENGTH
        is_late = len(taken) > 1 and (2 * stop >= size or MIN_LENGTH <= stop == size // 2)
        moves_stop = 0 < stop < size and (moves_start or is_late)
        margins = (
            new - size + start if moves_start else first,
            new - size + stop if moves_stop else last,
        )
        moved = Reading("scales", margins, "they keep their distance from the end")
        crops = [each for n in lengths if self.step == 1 for each in self._crops(new, n)]
        is_near = 4 * len(taken) >= 3 * size or any(isinstance(new - n, int) for n in lengths)
        if crops and start >= 0 and (stop == size or (is_near and len(taken) >= MIN_LENGTH)):
            return [*crops, moved]
        shares = self._shares(new, margins)
        if not moves_start and not moves_stop:
            return [fixed, *crops, *shares] if start < 0 else [*crops, fixed, *shares]
        scaled = [moved, *shares] if start else [*shares, moved]
        is_most = 2 * len(taken) > size and moves_start and not moves_stop
        return [fixed, *crops, *scaled] if is_most or start < 0 else [*crops, *scaled, fixed]

    def _shares(self, new: Dim, others: tuple[Dim, Dim]) -> list[Reading]:
        """Return the reading in which a bound is the length divided by a whole number, if any."""
        is_single = len(self.taken) == 1
        before, after = self._divisor(self.start), 0 if is_single else self._divisor(self.stop or 0)
        first = new // before if before else others[0]
        last = new // after if after else first + 1 if is_single else others[1]
        meaning = (
            f"the bound {self.stop if after else self.start} is 1/{after or before} of the axis"
        )
        return [Reading("scales", (first, last), meaning)] if before or after else []

    def _divisor(self, bound: int) -> int:
        """Return k if the bound is size // k, or else 0. A bound below k would be so by chance."""
        divisors = range(2, min(bound, _MAX_DIVISOR) + 1)
        return next((k for k in divisors if self.size // k == bound), 0)

    def _crops(self, new: Dim, length: Dim) -> list[Reading]:
        """Return the ways to cut the axis to the length of another tensor."""
        start, rest = self.taken.start, self.size - self.taken.stop
        starts: list[Dim] = []
        if self.start >= 0 and (self.stop or 0) > 0:
            starts += [start, *[(new - length) // 2] * (0 < start == (start + rest) // 2)]
        if not rest and length != new and (self.start < 0 or 4 * start > self.size):
            starts += [new - length]
        meaning = "it crops to the length of another tensor"
        return [Reading("scales", (each, each + length), meaning) for each in starts]


def clamped(first: Dim, last: Dim, size: Dim) -> tuple[Dim, Dim]:
    first, last = (dims.minimum(dims.maximum(bound, 0), size) for bound in (first, last))
    return first, dims.maximum(first, last)
