"""Builds an ONNX model, handing each node to the rule for its op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
from onnx import TensorProto, helper

from lstmconv.errors import Problem, UnsupportedError
from lstmconv.formats.onnx import wire
from lstmconv.formats.onnx.tensors import CODES, value_info
from lstmconv.formats.rules import Rules
from lstmconv.formats.writing import GraphWriter, write_array
from lstmconv.ir import I64, Array, Graph, Model, Node, Op, Symbol, Value, constant

WriteRule = Callable[[Node[Any], "Writer"], None]
WRITERS = Rules[type[Op], WriteRule]()
writes = WRITERS.register
Operand = Value | str | None

LARGEST_FILE = (1 << 31) - (1 << 26)
"""Protobuf stops at 2 GiB. Past this, which leaves room for the graph, weights go beside it."""
_INLINE_BYTES = 1024
_PAGE = 4096


@dataclass
class Document:
    """What all the graphs of one file share."""

    opset: int
    taken: set[str]
    needed_opset: int = 0
    problems: list[Problem] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    _counts: Counter[str] = field(default_factory=Counter)

    def name(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self.taken:
            self._counts[stem] += 1
        self.taken.add(name)
        return name


class Writer(GraphWriter[str]):
    size_type = I64
    rules = WRITERS
    format_name = "ONNX"

    def __init__(self, document: Document, outer: Writer | None = None) -> None:
        super().__init__(document.problems)
        self.document, self.outer, self.opset = document, outer, document.opset
        self.nodes: list[onnx.NodeProto] = []
        self.uses: Counter[Value] = Counter()
        self._reserved: dict[Value, str] = {}

    def needs(self, opset: int) -> None:
        self.document.needed_opset = max(self.document.needed_opset, opset)

    def write_constant(self, value: Value) -> str:
        if self.outer:
            return self.outer.ref(value)
        assert value.data is not None
        name = self.document.name("weight" if value.data.size > 8 else "constant")
        self.document.weights[name] = value.data
        return name

    def declare(self, value: Value) -> str:
        stem = value.producer.op.label if value.producer else "value"
        return self._reserved.pop(value, None) or self.document.name(stem.lower().replace(" ", "_"))

    def read_size(self, symbol: Symbol) -> Value:
        if not self.outer:
            return super().read_size(symbol)
        size = self.outer.vector([symbol.dim])
        self.refs[size] = self.outer.ref(size)
        return size

    def emit(
        self,
        kind: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Value | None] = (),
        **attributes: Any,
    ) -> str:
        """Add a node, and name its first output, which is a temporary if none is given."""
        names = [
            each if isinstance(each, str) else self.ref(each) if each else "" for each in inputs
        ]
        results = [self.out(value) if value else "" for value in outputs]
        results = results or [self.document.name(kind.lower())]
        for listed in (names, results):
            while listed and not listed[-1]:
                listed.pop()
        self.nodes.append(
            helper.make_node(kind, names, results, self.document.name(kind), **attributes)
        )
        return results[0]

    def emit_moved(
        self,
        kind: str,
        node: Node[Any],
        since: int,
        moved: dict[str, Value | None],
        **attributes: Any,
    ) -> None:
        """For an operator whose attributes became inputs in opset `since`."""
        inputs = list(moved.values())
        if self.opset < since:
            given = {name: value.data for name, value in moved.items() if value}
            if any(data is None for data in given.values()):
                self.needs(since)
            attributes |= {name: data.tolist() for name, data in given.items() if data is not None}
            inputs = []
        self.emit(kind, [node.input, *inputs], node.outputs, **attributes)

    def graph(
        self, name: str, inputs: Sequence[tuple[str, Value]], outputs: Sequence[tuple[str, Value]]
    ) -> onnx.GraphProto:
        self.refs.update((value, label) for label, value in inputs)
        self.uses = Graph(tuple(self.refs), tuple(value for _, value in outputs)).uses
        self._reserved = {value: label for label, value in reversed(outputs)}
        for label, value in outputs:
            if self.ref(value) != label:
                title = self.document.name("Identity")
                self.nodes.append(helper.make_node("Identity", [self.ref(value)], [label], title))
        takes, gives = ([value_info(k, v.type) for k, v in each] for each in (inputs, outputs))
        return helper.make_graph(self.nodes, name, takes, gives)

    def body(
        self,
        graph: Graph,
        parameters: Sequence[Value],
        outputs: Sequence[Value],
        counter: Symbol | None = None,
    ) -> onnx.GraphProto:
        """A nested graph. A loop's first parameter is the value of its `counter`."""
        inner, name = Writer(self.document, self), self.document.name
        inner.refs = {value: self.ref(value) for value in graph.inputs if value not in parameters}
        if counter:
            inner.given_sizes[counter] = parameters[0]
        return inner.graph(
            name("body"), [(name("in"), v) for v in parameters], [(name("out"), v) for v in outputs]
        )


def int64s(*numbers: int) -> Value:
    return constant(numbers, I64)


def build(model: Model, names: Sequence[str], opset: int) -> tuple[onnx.ModelProto, Document]:
    """The model without its weights, which are in the document."""
    inputs = [(port.name, value) for port, value in zip(model.inputs, model.input_values)]
    document = Document(opset, {*names, *(name for name, _ in inputs)})
    writer = Writer(document)
    writer.sources = list(model.input_values)
    graph = writer.graph("main", inputs, list(zip(names, model.output_values)))
    if document.problems:
        raise UnsupportedError.of(document.problems)
    imports = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports), 4)  # 3 wants weights listed as inputs
    proto = helper.make_model(
        graph, opset_imports=imports, ir_version=version, producer_name="lstmconv"
    )
    return proto, document


def save(proto: onnx.ModelProto, weights: dict[str, Array], path: Path, notes: list[str]) -> None:
    tensors = [
        (TensorProto(name=name, data_type=CODES[array.dtype], dims=array.shape), array)
        for name, array in weights.items()
    ]
    if sum(array.nbytes for array in weights.values()) > LARGEST_FILE:
        sidecar = path.with_name(f"{path.name}.data")
        large = [each for each in tensors if each[1].nbytes > _INLINE_BYTES]
        tensors = [each for each in tensors if each[1].nbytes <= _INLINE_BYTES]
        proto.graph.initializer.extend(_save_external(large, sidecar))
        notes.append(f"the weights are in {sidecar.name}, as an ONNX file holds 2 GB at most")
    with path.open("wb") as file:
        wire.save(file, proto, tensors)


def _save_external(tensors: Sequence[tuple[TensorProto, Array]], path: Path) -> list[TensorProto]:
    with path.open("wb") as file:
        for tensor, array in tensors:
            file.write(bytes(-file.tell() % _PAGE))
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
            write_array(file, array)
    return [tensor for tensor, _ in tensors]
