"""Define the table of reading rules, and the `Reader` that each rule is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lstmconv.errors import UnsupportedError
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.document import Document, Operand
from lstmconv.formats.reading import ImportContext, MissingInputError
from lstmconv.ir import Table, Value
from lstmconv.ops import dequantize


@dataclass(frozen=True)
class Reader:
    """One operation's inputs, by the names in its signature."""

    call: Call
    document: Document
    context: ImportContext
    values: Mapping[Operand, Value]
    trace: Callable[[Operand, Sequence[Value]], Sequence[Value]]
    """Reads the graph of a SUBGRAPH operand, for these arguments."""

    def all(self, name: str) -> list[Value]:
        """Return the values of a repeated input, without dequantizing them."""
        return [self._value(operand) for operand in self.call.all(name)]

    def stored(self, name: str) -> Value:
        return self._value(self.call[name])

    def __getitem__(self, name: str) -> Value:
        """Return an input dequantized. The importer quantizes the result again if needed."""
        return real(self.stored(name))

    def optional(self, name: str) -> Value | None:
        """Return an input as it is stored, or None if it is omitted."""
        return self.stored(name) if self.call.has(name) else None

    def numbers(self, name: str) -> list[Any]:
        """Return the elements of an input that must be constant."""
        value = self.stored(name)
        if value.data is None:
            at, hint = self.call.place(name), self.context.hint_to_fix(value)
            raise UnsupportedError(f"{name} is known only at run time", at=at, hint=hint)
        return list(value.data.ravel().tolist())

    def number(self, name: str, default: Any = None) -> Any:
        """Return a constant scalar, or `default` for a trailing input that is left off."""
        return self.numbers(name)[0] if self.call.has(name) else default

    def _value(self, operand: Operand) -> Value:
        if operand not in self.values:
            raise MissingInputError
        return self.values[operand]


ReadRule: TypeAlias = Callable[[Reader], Value | Sequence[Value]]
READERS = Table[str, ReadRule]()
"""A rule returns its operation's outputs. Any past the operation's last are dropped."""
reads = READERS.register


def real(value: Value) -> Value:
    return dequantize(value) if value.type.quantization else value
