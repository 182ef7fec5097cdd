"""The statements of generated code. Each knows the memory that it reads and writes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from lstmconv.formats.c.tensors import Operand, Tensor, View
from lstmconv.ir import Symbol


class Access(NamedTuple):
    view: View
    writes: bool


@dataclass(eq=False)
class Assign:
    """Loops that set each element of the target."""

    target: View
    source: Tensor

    @cached_property
    def accesses(self) -> list[Access]:
        return [*(Access(view, False) for view in self.source.views()), Access(self.target, True)]

    @property
    def does_nothing(self) -> bool:
        return isinstance(self.source, View) and self.source.placed() == self.target.placed()


@dataclass(eq=False)
class Line:
    """C text with operands, as in a `Formula`. A view that has axes stands for its address."""

    template: str
    operands: Sequence[Operand] = ()
    writes: Sequence[View] = ()
    may_fail: bool = False
    kept: Sequence[View] = ()
    """If the call fails here, this memory must be as it was."""

    @cached_property
    def accesses(self) -> list[Access]:
        read = (v for each in self.operands if isinstance(each, Tensor) for v in each.views())
        reads = (Access(view, False) for view in (*read, *self.kept))
        return [*reads, *(Access(view, True) for view in self.writes)]


@dataclass(eq=False)
class Block:
    """A loop or a branch."""

    head: Line
    counter: Symbol | None = None
    body: list[Statement] = field(default_factory=list)

    @cached_property
    def accesses(self) -> list[Access]:
        """An offset that changes from trip to trip may be anywhere in its buffer."""
        inner = (access for each in (self.head, *self.body) for access in each.accesses)
        placed = ((view.placed(), writes) for view, writes in inner)
        wide = (Access(v if isinstance(v.offset, int) else v.buffer.view(), w) for v, w in placed)
        return [*dict.fromkeys(wide)]


Statement: TypeAlias = Assign | Line | Block


def blocks_in(statements: Sequence[Statement]) -> Iterator[Block]:
    """Yield each block after those inside it."""
    for statement in statements:
        if isinstance(statement, Block):
            yield from blocks_in(statement.body)
            yield statement
