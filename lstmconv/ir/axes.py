"""The types in which an op states what it does to axes."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from lstmconv.ir.dims import Shape

T = TypeVar("T")
AxisMap: TypeAlias = dict[int, int]
"""Maps each axis that an op treats position by position to that axis of the op's first output."""


class AxisChange(NamedTuple):
    """Describes an input whose axes were permuted, merged or added."""

    sources: tuple[int | None, ...]
    """Holds the old index of each axis, or None for a new axis, which the op must leave alone."""
    shape: Shape
    old_rank: int

    def apply(self, entries: Sequence[T], neutral: T) -> tuple[T, ...]:
        """Rearrange an attribute that has an entry for each axis. New axes get `neutral`."""
        return tuple(neutral if axis is None else entries[axis] for axis in self.sources)

    def keeps_last(self, count: int) -> bool:
        """Return whether the last `count` axes are still the last, in the same order."""
        return all(self.sources[-k] == self.old_rank - k for k in range(1, count + 1))
