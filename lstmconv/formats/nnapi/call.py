"""Pair an operation with its signature, so that its operands have names."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from lstmconv.errors import InvalidModelError, Problem
from lstmconv.formats.nnapi.codes import OperandType
from lstmconv.formats.nnapi.document import Operand, Operation
from lstmconv.formats.nnapi.signatures import SIGNATURES, Overload, Slot


@dataclass(frozen=True)
class OperandProblem(Problem):
    """A problem with one operand of an operation."""

    operation_place: str
    operation_type: str
    operand_name: str
    exceeds_max_rank: bool = False


class Call:
    def __init__(self, operation: Operation, overload: Overload) -> None:
        self.operation = operation
        self.type = operation.type
        self.signature = SIGNATURES[operation.type]
        self.overload = overload
        self.slots = overload.inputs + overload.outputs
        self.operands = operation.inputs + operation.outputs

    @classmethod
    def of(cls, operation: Operation) -> Self:
        """Choose the overload with this many operands whose types fit best."""
        overloads = SIGNATURES[operation.type].overloads
        counts = len(operation.inputs), len(operation.outputs)
        sized = (overload.sized(*counts) for overload in overloads)
        calls = [cls(operation, overload) for overload in sized if overload]
        if not calls:
            inputs = _counts(overload.inputs for overload in overloads)
            outputs = _counts(overload.outputs for overload in overloads)
            why = f"{operation.type} takes {inputs} inputs and {outputs} outputs"
            raise InvalidModelError(
                f"{why}, not {counts[0]} and {counts[1]}",
                at=operation.place,
                hint="keep a NO_VALUE operand in the position of each omitted one",
            )
        return min(calls, key=lambda call: len(list(call.mistyped()))) if calls[1:] else calls[0]

    @property
    def data_type(self) -> OperandType | None:
        slot = self.overload.data_slot
        return self.operands[self.slots.index(slot)].type if slot else None

    def mistyped(self) -> Iterator[int]:
        """Yield the positions, among inputs and then outputs, of operands with a wrong type."""
        data = self.data_type
        for position, (slot, operand) in enumerate(zip(self.slots, self.operands)):
            if operand.type not in slot.types(data):
                yield position

    def position(self, name: str) -> int:
        if name in self.overload.positions:
            return self.overload.positions[name]
        return [slot.name for slot in self.slots].index(name)

    def __getitem__(self, name: str) -> Operand:
        return self.operands[self.position(name)]

    def has(self, name: str) -> bool:
        """Return whether this input exists and is not omitted."""
        return name in self.overload.positions and not self[name].is_omitted

    def all(self, name: str) -> list[Operand]:
        return [operand for slot, operand in zip(self.slots, self.operands) if slot.name == name]

    def known(self, name: str) -> Any:
        """Return a scalar input's value, or None if it is absent or not constant."""
        data = self[name].data if self.has(name) else None
        return data.item() if data is not None and data.size == 1 else None

    def place(self, operand: str | int) -> str:
        position = self.position(operand) if isinstance(operand, str) else operand
        inputs = len(self.overload.inputs)
        path = f"inputs[{position}]" if position < inputs else f"outputs[{position - inputs}]"
        return f"{self.operation.place}.{path} ({self.slots[position].name} of {self.type})"

    def problem(self, operand: str | int, why: str, hint: str = "") -> OperandProblem:
        name = operand if isinstance(operand, str) else self.slots[operand].name
        return OperandProblem(why, self.place(operand), hint, self.operation.place, self.type, name)


def _counts(sides: Iterator[tuple[Slot, ...]]) -> str:
    counts = sorted({(len(side), any(slot.repeats for slot in side)) for side in sides})
    return " or ".join(f"at least {count}" if repeats else str(count) for count, repeats in counts)
