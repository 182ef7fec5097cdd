"""What a rule that reads an operation is given, and the table of such rules."""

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
        """Of an input that repeats, as they are stored."""
        return [self._value(operand) for operand in self.call.all(name)]

    def stored(self, name: str) -> Value:
        return self._value(self.call[name])

    def __getitem__(self, name: str) -> Value:
        """As real numbers. Where the output is quantized, the importer quantizes the result."""
        return real(self.stored(name))

    def optional(self, name: str) -> Value | None:
        """As it is stored, or None if it is omitted."""
        return self.stored(name) if self.call.has(name) else None

    def numbers(self, name: str) -> list[Any]:
        """The elements of an input that must be constant."""
        value = self.stored(name)
        if value.data is None:
            at, hint = self.call.place(name), self.context.hint_to_fix(value)
            raise UnsupportedError(f"{name} is known only at run time", at=at, hint=hint)
        return list(value.data.ravel().tolist())

    def number(self, name: str, default: Any = None) -> Any:
        """`default` is for a trailing input that may be left off."""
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
