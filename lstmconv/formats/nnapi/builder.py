"""Add operations to a subgraph by their operands' names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import Lifetime, OperandType
from lstmconv.formats.nnapi.document import Operand, Operation, Subgraph
from lstmconv.formats.nnapi.signatures import SIGNATURES, Overload

FUSE_CODES = {"RELU": 1, "RELU1": 2, "RELU6": 3}


class Builder:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.place = ""
        """The source's node that is being written."""
        self._literals: dict[object, Operand] = {}

    def add(self, name: str, outputs: Sequence[Operand], inputs: Mapping[str, Any]) -> None:
        """Add an operation. An input is an operand, a list of them, None, or constant numbers."""
        overload = _overload(name, inputs, len(outputs))
        slot = overload.data_slot
        data = _listed(inputs.get(slot.name, outputs[0]))[0].type if slot else None
        operands = []
        for slot in overload.inputs:
            given = inputs[slot.name]
            if slot.repeats or isinstance(given, Operand):
                operands += _listed(given)
            elif given is None:
                operands.append(_omitted(slot.types(data)[0], len(slot.axes)))
            else:
                operands.append(self.literal(slot.types(data)[0], given))
        self.operations.append(Operation(name, operands, list(outputs), self.place))

    def literal(self, type_: OperandType, numbers: Any) -> Operand:
        data = np.asarray(numbers, type_.dtype)
        operand = Operand(type_, data.shape, Lifetime.CONSTANT_COPY, data)
        return self._literals.setdefault((type_, data.shape, data.tobytes()), operand)

    def subgraph(self, inputs: list[Operand], outputs: list[Operand]) -> Subgraph:
        operations = self._with_activations_fused(_needed(self.operations, outputs))
        used = (operand for each in operations for operand in (*each.inputs, *each.outputs))
        return Subgraph(list(dict.fromkeys([*inputs, *used])), operations, inputs, outputs)

    def _with_activations_fused(self, operations: list[Operation]) -> list[Operation]:
        readers = Counter(operand for each in operations for operand in each.inputs)
        writers = {each.outputs[0]: each for each in operations}
        kept = []
        for operation in operations:
            x, y = operation.inputs[0], operation.outputs[0]
            private = x.lifetime is Lifetime.TEMPORARY_VARIABLE and readers[x] == 1
            fusable = operation.type in FUSE_CODES and private and x in writers
            fusable = fusable and writers[x].type in SIGNATURES
            if fusable and (call := Call.of(writers[x])).known("fuse") == 0:
                code = self.literal(OperandType.INT32, FUSE_CODES[operation.type])
                writers[x].inputs[call.position("fuse")] = code
                writers[x].outputs = [y]
            else:
                kept.append(operation)
        return kept


def _omitted(type_: OperandType, rank: int) -> Operand:
    """Return an omitted operand. It needs a valid type and scale, as Android checks those too."""
    return Operand(type_, (0,) * rank, Lifetime.NO_VALUE, scale=float(type_.is_quantized))


def _listed(operands: Operand | list[Operand]) -> list[Operand]:
    return operands if isinstance(operands, list) else [operands]


def _overload(name: str, inputs: Mapping[str, Any], outputs: int) -> Overload:
    for overload in SIGNATURES[name].overloads:
        has_names = overload.positions.keys() == inputs.keys()
        if has_names and overload.sized(len(overload.inputs), outputs):
            return overload
    raise AssertionError(f"{name} has no overload with {list(inputs)} and {outputs} outputs")


def _needed(operations: list[Operation], outputs: list[Operand]) -> list[Operation]:
    wanted = set(outputs)
    needed = []
    for operation in reversed(operations):
        if not wanted.isdisjoint(operation.outputs):
            wanted.update(operation.inputs)
            needed.append(operation)
    return needed[::-1]
