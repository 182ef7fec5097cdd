"""From a valid document to the IR."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lstmconv.errors import InvalidModelError, UnsupportedError, located, require
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi import rules  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import RELAXED, OperandType
from lstmconv.formats.nnapi.document import Document, Operand, Operation, Subgraph
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.nnapi.reader import READERS, Reader
from lstmconv.formats.nnapi.signatures import SIGNATURES
from lstmconv.formats.nnapi.validate import execution_order, kernel_faults, violations
from lstmconv.formats.reading import MissingInputError, Reading
from lstmconv.ir import Model, Port, Quantization, Symbol, TensorType, Value, constant, dims
from lstmconv.ops import Quantize, reshape
from lstmconv.passes.quantize.fusion import fuse_qdq

_MAX_PROBLEMS = 20


def read(source: Source, reading: Reading) -> Model:
    document = parse(source)
    if problems := violations(document):
        raise InvalidModelError.of(problems[:_MAX_PROBLEMS])
    for fault in kernel_faults(document):
        reading.diagnostics.note("kernel-quirk", f"{fault.at}: {fault.why}")
    model = _Importer(document, reading).model()
    return model.with_graph(fuse_qdq(model.graph))


class _Importer:
    def __init__(self, document: Document, reading: Reading) -> None:
        self.document = document
        self.reading = reading
        calls = [Call.of(each) for each in document.operations() if each.type in SIGNATURES]
        self._calls = {call.operation: call for call in calls}
        self._biases = {
            operand
            for call in calls
            for slot, operand in zip(call.slots, call.operands)
            if slot.name.endswith("bias")
        }

    def model(self) -> Model:
        main = self.document.main
        ports = zip(_ports(main.inputs, "input"), main.inputs)
        inputs = self.reading.inputs([(port, self._type(port, each)) for port, each in ports])
        values = self._read(main, inputs)
        self.reading.raise_problems()
        scratch = {each.outputs[0] for each in main.operations if each.type == "LSTM"}
        outputs = [
            (replace(port, scratch=operand in scratch), values[operand])
            for port, operand in zip(_ports(main.outputs, "output"), main.outputs)
        ]
        return replace(self.reading.model(outputs), annotations={RELAXED: self.document.relaxed})

    def _quantization(self, operand: Operand) -> Quantization | None:
        """Android ignores the scale of an integer tensor, unless it is a bias."""
        scaled = operand.type.is_quantized or operand in self._biases
        return operand.quantization if scaled else None

    def _type(self, port: Port, operand: Operand) -> TensorType:
        shape = operand.dimensions
        if operand.type.is_tensor and not shape:
            shape = self.reading.unranked(port)
        sizes = (size or Symbol(f"{port.name}_{axis}").dim for axis, size in enumerate(shape))
        return TensorType(operand.type.dtype, tuple(sizes), self._quantization(operand))

    def _read(self, graph: Subgraph, inputs: Sequence[Value]) -> dict[Operand, Value]:
        values = dict(zip(graph.inputs, inputs))
        for operand in {each for operation in graph.operations for each in operation.inputs}:
            if operand.data is not None and operand.type is not OperandType.SUBGRAPH:
                values[operand] = constant(operand.data, q=self._quantization(operand))
        for operation in execution_order(graph):
            place = f"{operation.place} ({operation.type})"
            outputs = self.reading.node(place, partial(self._operation, operation, values))
            values.update(zip(operation.outputs, outputs or ()))
        return values

    def _trace(self, operand: Operand, arguments: Sequence[Value]) -> Sequence[Value]:
        graph = self.document.subgraph(operand)
        with self.reading.nested(len(graph.operations)):
            values = self._read(graph, arguments)
        if not values.keys() >= set(graph.outputs):
            raise MissingInputError
        return [values[output] for output in graph.outputs]

    def _operation(self, operation: Operation, values: dict[Operand, Value]) -> Sequence[Value]:
        if operation.type not in READERS:
            raise UnsupportedError(
                f"lstmconv does not read the NNAPI operation {operation.type}",
                hint="split the model, and convert the part without it",
            )
        call = self._calls[operation]
        result = READERS[operation.type](
            Reader(call, self.document, self.reading, values, self._trace)
        )
        results = [result] if isinstance(result, Value) else result
        outputs = []
        for position, operand in enumerate(operation.outputs):
            with located(call.place(len(operation.inputs) + position)):
                outputs.append(self._as_declared(results[position], operand))
        return outputs

    def _as_declared(self, value: Value, operand: Operand) -> Value:
        if operand.type.is_tensor and not value.rank:
            value = reshape(value, [1])
        if value.type.is_float and operand.type.is_quantized and operand.quantization:
            value = Quantize(operand.type.dtype, operand.quantization)(value)
        if (value.dtype, value.shape) == (operand.type.dtype, operand.dimensions):
            return value
        why = f"the operation gives {value.type}, and this operand is declared as {operand}"
        require(value.dtype == operand.type.dtype, why)
        if operand.dimensions and not self.reading.resized:
            require(value.rank == len(operand.dimensions), why)
            for found, declared in zip(value.shape, operand.dimensions):
                dims.unify(found, declared or found, why)
        return value


def _ports(operands: list[Operand], kind: str) -> list[Port]:
    taken = {operand.name for operand in operands}
    ports = []
    for position, operand in enumerate(operands):
        name = operand.name or f"{kind}_{position}"
        while not operand.name and name in taken:
            name += "_"
        ports.append(Port(name))
    return ports
