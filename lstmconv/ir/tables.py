"""Tables of rules and facts. Each rejects a second entry for a key."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Self, TypeAlias, TypeVar

from lstmconv.ir.graph import Op, Variant

Key = TypeVar("Key")
Entry = TypeVar("Entry")
OpKey: TypeAlias = type[Op] | Variant


def import_rules(package: str) -> None:
    """Import each module of a package, which registers its rules in their tables."""
    for module in pkgutil.iter_modules(import_module(package).__path__):
        import_module(f"{package}.{module.name}")


class Table(dict[Key, Entry]):
    @classmethod
    def of(cls, *rows: tuple[Iterable[Key], Entry]) -> Self:
        """Build a table from rows, each of which gives several keys the same entry."""
        table: Self = cls()
        for keys, entry in rows:
            table.register(*keys)(entry)
        return table

    def register(self, *keys: Key) -> Callable[[Entry], Entry]:
        def add(entry: Entry) -> Entry:
            for key in keys:
                if key in self:
                    raise ValueError(f"{key} is in the table already")
                self[key] = entry
            return entry

        return add


class OpTable(Table[OpKey, Entry]):
    """A lookup tries the op's variant, then its class, and then its base classes."""

    def matches(self, op: Op) -> Iterator[Entry]:
        for kind in type(op).__mro__:
            for key in (Variant(kind, op.variant or ""), kind):
                if key in self:
                    yield self[key]

    def find(self, op: Op) -> Entry | None:
        return next(self.matches(op), None)
