"""How generated code gets at a tensor's elements: from memory, or by computing them where needed.

Slices, transposes and broadcasts only change the indices, and so they cost no code and no RAM.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lstmconv.formats.c_text import c_numbers
from lstmconv.ir import Array, Dim, DType, Symbol

Extents = tuple[int, ...]
Kind = Literal["constant", "input", "output", "state", "scratch"]


@dataclass(eq=False)
class Buffer:
    """An array of the generated code."""

    name: str
    dtype: DType
    size: int
    kind: Kind
    data: Array | None = None
    scope: object = None
    """A scratch buffer holds nothing that matters outside this list of statements."""
    twin: Buffer | None = None
    """The caller may pass the same array for this state input, and for the output that feeds it."""
    home: View | None = None
    """The memory plan has put this buffer inside another, from the start of that view."""

    @property
    def memory(self) -> Buffer:
        """Return the same buffer for all that may be one array."""
        return self.twin or self

    def view(self, shape: Extents | None = None) -> View:
        shape = (self.size,) if shape is None else shape
        return View(shape, self.dtype, self, 0, _row_major(shape))


class Axis(NamedTuple):
    """An axis that walks an axis of another tensor in steps. With no source, it repeats."""

    size: int
    source: int | None
    step: int = 1


@dataclass(frozen=True)
class Tensor:
    shape: Extents
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cost(self) -> int:
        """Count the operations that an element takes. At 0, it is not worth storing."""
        return 0

    def views(self) -> Iterator[View]:
        """Yield the memory that its elements come from."""
        raise NotImplementedError

    def reindexed(self, axes: Sequence[Axis], starts: Mapping[int, Dim] = {}) -> Self:
        """Give it other axes. Each old axis is read from its start, or else from 0."""
        raise NotImplementedError

    def reshaped(self, shape: Extents) -> Self:
        """Raise `ValueError` if the elements would have to be copied."""
        raise NotImplementedError

    def at(self, *indices: Dim, axis: int = 0) -> Self:
        """Take one index on each of the axes from `axis` on."""
        starts = dict(enumerate(indices, axis))
        kept = [Axis(size, k) for k, size in enumerate(self.shape) if k not in starts]
        return self.reindexed(kept, starts)

    def varies_along(self, axis: int) -> bool:
        """An index on an axis that only repeats never reaches the code."""
        return self.at(0, axis=axis) != self.at(1, axis=axis)

    def narrowed(self, axis: int, start: Dim, count: int) -> Self:
        axes = [Axis(count if k == axis else size, k) for k, size in enumerate(self.shape)]
        return self.reindexed(axes, {axis: start})

    def with_last(self, *axes: int) -> Self:
        """Move these axes to the end."""
        order = [*(k for k in range(len(self.shape)) if k not in axes), *axes]
        return self.reindexed([Axis(self.shape[k], k) for k in order])

    def broadcast(self, shape: Extents) -> Self:
        sources = enumerate(shape, len(self.shape) - len(shape))
        return self.reindexed(
            [Axis(size, k if k >= 0 and self.shape[k] == size else None) for k, size in sources]
        )


@dataclass(frozen=True)
class View(Tensor):
    """Elements in memory. The offset and the strides count elements."""

    buffer: Buffer
    offset: Dim
    strides: Extents

    @property
    def is_contiguous(self) -> bool:
        return self.strides == _row_major(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.is_contiguous and self.offset == 0 and self.size == self.buffer.size

    def views(self) -> Iterator[View]:
        yield self

    def reindexed(self, axes: Sequence[Axis], starts: Mapping[int, Dim] = {}) -> Self:
        offset = self.offset + sum(start * self.strides[k] for k, start in starts.items())
        strides = (0 if k is None else self.strides[k] * step for _, k, step in axes)
        return self._with_layout(tuple(each.size for each in axes), offset, tuple(strides))

    def reshaped(self, shape: Extents) -> Self:
        unread = as_strided(np.zeros(1, np.int8), self.shape, self.strides)
        return self._with_layout(shape, self.offset, unread.reshape(shape, copy=False).strides)

    def _with_layout(self, shape: Extents, offset: Dim, strides: Extents) -> Self:
        """An axis of size 1 gets the stride 0, so that equal layouts compare equal."""
        strides = tuple(stride * (size > 1) for size, stride in zip(shape, strides))
        return replace(self, shape=shape, offset=offset, strides=strides)

    def placed(self) -> View:
        """Return the same elements in the buffer that the memory plan has given them."""
        view = self
        while home := view.buffer.home:
            view = view.moved_to(home)
        return view

    def moved_to(self, home: View) -> View:
        return replace(self, buffer=home.buffer, offset=self.offset + home.offset)

    def may_overlap(self, other: View) -> bool:
        """Both views are to be placed already."""
        if self.buffer.memory is not other.buffer.memory:
            return False
        gap, (low, high), (first, last) = other.offset - self.offset, self._reach, other._reach
        return not isinstance(gap, int) or (gap + first <= high and low <= gap + last)

    @property
    def _reach(self) -> tuple[int, int]:
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)


@dataclass(frozen=True)
class Formula(Tensor):
    """Each element is a C expression, in which `{0}` stands for the first operand, and so on."""

    template: str
    operands: tuple[Operand, ...] = ()
    """The tensors have this one's shape."""
    operations: int = 1
    compares_integers: bool = False
    """Compilers warn if a type decides such a test, so its operands are put into variables."""
    name: str = "value"
    """A variable that holds an element is named this."""

    @property
    def cost(self) -> int:
        is_constant = not self._reads_memory
        return 0 if is_constant else self.operations + sum(each.cost for each in self._tensors)

    @property
    def _reads_memory(self) -> bool:
        return any(view.buffer.kind != "constant" for view in self.views())

    @property
    def _tensors(self) -> list[Tensor]:
        return [each for each in self.operands if isinstance(each, Tensor)]

    def views(self) -> Iterator[View]:
        return (view for each in self._tensors for view in each.views())

    def reindexed(self, axes: Sequence[Axis], starts: Mapping[int, Dim] = {}) -> Self:
        return self._mapped(tuple(each.size for each in axes), lambda x: x.reindexed(axes, starts))

    def reshaped(self, shape: Extents) -> Self:
        return self._mapped(shape, lambda x: x.reshaped(shape))

    def _mapped(self, shape: Extents, change: Callable[[Tensor], Tensor]) -> Self:
        operands = (change(each) if isinstance(each, Tensor) else each for each in self.operands)
        return replace(self, shape=shape, operands=tuple(operands))


@dataclass(frozen=True, kw_only=True)
class Reduction(Formula):
    """Each element takes loops over `counters`. The operands are the first total and the term.

    The template gives the next total from the one before and the term. The counters are part of
    the term's offsets, so the memory plan sees that it reads more than its own position.
    """

    counters: tuple[tuple[Symbol, int], ...]

    @property
    def cost(self) -> int:
        return 1 + super().cost


Operand: TypeAlias = Tensor | Buffer | Dim
"""A buffer is a whole constant table. The symbols of a size are variables of the code."""


def literal(number: object, dtype: DType, shape: Extents = ()) -> Formula:
    return Formula(shape, dtype, c_numbers(np.array(number).astype(dtype))[0], operations=0)


def _row_major(shape: Extents) -> Extents:
    return tuple(math.prod(shape[k + 1 :]) * (size > 1) for k, size in enumerate(shape))
