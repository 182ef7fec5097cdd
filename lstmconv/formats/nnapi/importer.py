"""From a valid document to the IR."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lstmconv.errors import InvalidModelError, located, require
from lstmconv.formats.cuts import NameGraph, NodeRef
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi import rules  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.nnapi.arithmetic import saturation
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import RELAXED, OperandType
from lstmconv.formats.nnapi.document import Document, Operand, Operation, Subgraph
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.nnapi.reader import READERS, Reader
from lstmconv.formats.nnapi.rules.opaque import NnapiOperation
from lstmconv.formats.nnapi.signatures import SIGNATURES
from lstmconv.formats.nnapi.validate import execution_order, kernel_faults, violations
from lstmconv.formats.reading import (
    Declared,
    ImportContext,
    MissingInputError,
    UnknownOperatorError,
)
from lstmconv.ir import Model, Port, Quantization, Value, constant, dims
from lstmconv.ops import Opaque, Quantize, reshape
from lstmconv.passes.quantize.fusion import fuse_qdq

_MAX_PROBLEMS = 20


def read(source: Source, context: ImportContext) -> Model:
    document = parse(source)
    if problems := violations(document):
        raise InvalidModelError.of(problems[:_MAX_PROBLEMS])
    for fault in kernel_faults(document):
        context.diagnostics.note("kernel-quirk", f"{fault.at}: {fault.why}", fault.at)
    model = _Importer(document, context).model()
    return model.with_graph(fuse_qdq(model.graph))


class _Importer:
    def __init__(self, document: Document, context: ImportContext) -> None:
        self.document = document
        self.context = context
        calls = [Call.of(each) for each in document.operations() if each.type in SIGNATURES]
        self._calls = {call.operation: call for call in calls}
        self._biases = {
            operand
            for call in calls
            for slot, operand in zip(call.slots, call.operands)
            if slot.name.endswith("bias")
        }

    def model(self) -> Model:
        main, order = self.document.main, execution_order(self.document.main)
        ports = {"input": main.inputs, "output": main.outputs}
        scratch = {each.outputs[0] for each in main.operations if each.type == "LSTM"}
        names = {each: each.name or f"operands[{k}]" for k, each in enumerate(main.operands)}
        operands = {name: operand for operand, name in names.items()}
        inputs, outputs = (
            {
                replace(port, scratch=each in scratch): names[each]
                for port, each in zip(_ports(side, kind), side)
            }
            for kind, side in ports.items()
        )
        nodes = [
            NodeRef(
                k,
                each.type,
                *(tuple(map(names.__getitem__, side)) for side in (each.inputs, each.outputs)),
            )
            for k, each in enumerate(order)
        ]
        given = self.context.begin(
            NameGraph(inputs, outputs, nodes), lambda _, name: self.declared(operands[name])
        )
        fed = {operands[name]: value for name, value in given.items() if value}
        values = self._constants(main) | fed
        for ref in self.context.name_graph.nodes:
            node = _Node(self, order[ref.index], values)
            results = self.context.main_node(ref, node.place, node)
            values |= dict(zip(node.operation.outputs, results or ())) | fed
        model = self.context.model(lambda name: values.get(operands[name]))
        return replace(
            model,
            metadata=self.document.metadata,
            annotations={RELAXED: self.document.relaxed},
            saturation=saturation(self.document),
        )

    def _quantization(self, operand: Operand) -> Quantization | None:
        """Android ignores the scale of an integer tensor, unless it is a bias."""
        scaled = operand.type.is_quantized or operand in self._biases
        return operand.quantization if scaled else None

    def declared(self, operand: Operand) -> Declared:
        shape = tuple(size or -1 for size in operand.dimensions)
        known = bool(shape) or not operand.type.is_tensor
        return Declared(
            operand.type.dtype.name, shape if known else None, self._quantization(operand)
        )

    def _constants(self, graph: Subgraph) -> dict[Operand, Value]:
        return {
            operand: constant(operand.data, q=self._quantization(operand))
            for operand in {each for operation in graph.operations for each in operation.inputs}
            if operand.data is not None and operand.type is not OperandType.SUBGRAPH
        }

    def _trace(self, operand: Operand, arguments: Sequence[Value]) -> Sequence[Value]:
        graph = self.document.subgraph(operand)
        values = self._constants(graph) | dict(zip(graph.inputs, arguments))
        with self.context.nested(len(graph.operations)):
            for node in (_Node(self, each, values) for each in execution_order(graph)):
                values.update(
                    zip(node.operation.outputs, self.context.node(node.place, node.read) or ())
                )
        if not values.keys() >= set(graph.outputs):
            raise MissingInputError
        return [values[output] for output in graph.outputs]

    def read(self, operation: Operation, values: dict[Operand, Value]) -> Sequence[Value]:
        if operation.type not in READERS:
            raise UnknownOperatorError.named(operation.type)
        call = self._calls[operation]
        result = READERS[operation.type](
            Reader(call, self.document, self.context, values, self._trace)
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
        if operand.dimensions and not self.context.resized:
            require(value.rank == len(operand.dimensions), why)
            for found, declared in zip(value.shape, operand.dimensions):
                dims.unify(found, declared or found, why)
        return value


@dataclass(frozen=True)
class _Node:
    importer: _Importer
    operation: Operation
    values: dict[Operand, Value]

    @property
    def place(self) -> str:
        return self.operation.label

    def read(self) -> Sequence[Value]:
        return self.importer.read(self.operation, self.values)

    def declared(self) -> list[Declared]:
        return list(map(self.importer.declared, self.operation.outputs))

    def opaque(self, op: Opaque) -> Sequence[Value]:
        operands = self.operation.inputs
        computed = [each for each in operands if each.data is None and not each.is_omitted]
        if not self.values.keys() >= set(computed):
            raise MissingInputError
        kept = NnapiOperation(
            **vars(op), operands=tuple(None if each in computed else each for each in operands)
        )
        return kept.on([self.values[each] for each in computed])


def _ports(operands: list[Operand], kind: str) -> list[Port]:
    taken = {operand.name for operand in operands}
    ports = []
    for position, operand in enumerate(operands):
        name = operand.name or f"{kind}_{position}"
        while not operand.name and name in taken:
            name += "_"
        ports.append(Port(name))
    return ports
