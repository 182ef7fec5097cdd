"""Walks an ONNX graph, and hands each node to the rule for its operator."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.files import Source
from lstmconv.formats.onnx.tensors import read_tensor, text
from lstmconv.formats.reading import MissingInputError, NodeInputs, Reading
from lstmconv.ir import Array, Dim, Table, Value, constant

OLDEST_OPSET = 7
ReadRule = Callable[["SourceNode"], Value | Sequence[Value]]
READERS = Table[str, ReadRule]()
"""By operator name, with its domain in front unless that is the standard one."""
reads = READERS.register
Names = ChainMap[str, Value | None]
"""A name holds None if the node that makes it was refused."""


@dataclass
class Scope:
    source: Source
    reading: Reading
    opset: int
    names: Names = field(default_factory=ChainMap)

    def value(self, name: str) -> Value:
        require(name in self.names, f"{text(name)!r} is read before anything makes it")
        value = self.names[name]
        if value is None:
            raise MissingInputError
        return value

    def add_initializers(self, graph: onnx.GraphProto, payloads: Mapping[int, memoryview]) -> None:
        if graph.sparse_initializer:
            raise UnsupportedError(
                "sparse initializers are not supported", hint="store them densely"
            )
        for index, tensor in enumerate(graph.initializer):
            read = partial(self._initializer, tensor, payloads.get(index))
            values = self.reading.node(f"initializer {text(tensor.name)!r}", read)
            self.names[tensor.name] = values[0] if values else None

    def _initializer(self, tensor: onnx.TensorProto, payload: memoryview | None) -> list[Value]:
        return [constant(read_tensor(tensor, self.source, payload))]

    def add_nodes(self, graph: onnx.GraphProto) -> None:
        for index, proto in enumerate(graph.node):
            node = SourceNode(proto, self)
            label = f" {text(proto.name)!r}" if proto.name else ""
            values = self.reading.node(f"node {index}{label} (ONNX {node.kind})", node.read)
            for position, name in enumerate(proto.output):
                self.names[name] = values[position] if values and name else None


class SourceNode(NodeInputs):
    """A node's inputs and attributes."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.opset = proto, scope, scope.opset
        self.reading, self.input_count = scope.reading, len(proto.input)
        domain = "" if proto.domain in ("", "ai.onnx") else f"{text(proto.domain)}."
        self.kind = domain + text(proto.op_type)
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}

    def read(self) -> Sequence[Value]:
        if self.kind not in READERS:
            standard = "." not in self.kind
            require(not standard or onnx.defs.has(self.kind), f"ONNX has no operator {self.kind!r}")
            raise self.unsupported(self.kind)
        result = READERS[self.kind](self)
        values = [result] if isinstance(result, Value) else result
        if any(self.proto.output[len(values) :]):
            raise UnsupportedError(f"only {len(values)} of this operator's outputs are supported")
        return values

    def optional(self, position: int) -> Value | None:
        name = self.proto.input[position] if position < self.input_count else ""
        return self.scope.value(name) if name else None

    def moved_sizes(self, name: str, index: int) -> list[Dim] | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        if name in self.attributes:
            return list(self.integers(name))
        return self.sizes(index) if self.optional(index) else None

    def moved_integers(self, name: str, index: int) -> tuple[int, ...] | None:
        if name in self.attributes:
            return self.integers(name)
        return self.integers_at(index) if self.optional(index) else None

    def _attribute(self, name: str, kind: int, default: Any) -> Any:
        if name not in self.attributes:
            require(default is not None, f"the attribute {name!r} is missing")
            return default
        attribute = self.attributes[name]
        plain = attribute.type == kind and not attribute.ref_attr_name
        require(plain, f"the attribute {name!r} is of the wrong type")
        return onnx.helper.get_attribute_value(attribute)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self._attribute(name, AttributeProto.INTS, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def reals(self, name: str) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, ()))

    def string(self, name: str) -> str:
        return text(self._attribute(name, AttributeProto.STRING, None))

    def choice(self, name: str, *choices: str) -> str:
        """One of `choices`, the first by default."""
        chosen = text(self._attribute(name, AttributeProto.STRING, choices[0]))
        require(chosen in choices, f"{name} is {chosen!r}, not one of {', '.join(choices)}")
        return chosen

    def strings(self, name: str) -> list[str]:
        return [text(item) for item in self._attribute(name, AttributeProto.STRINGS, ())]

    def tensor(self, name: str) -> Array:
        return read_tensor(self._attribute(name, AttributeProto.TENSOR, None), self.scope.source)

    def axis(self, rank: int, default: int | None = None) -> int:
        return ops.axis_of(self.integer("axis", default), rank)

    def graph(self, name: str) -> onnx.GraphProto:
        return self._attribute(name, AttributeProto.GRAPH, None)  # type: ignore[no-any-return]

    def call(self, name: str, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a graph attribute for these inputs."""
        graph, outer = self.graph(name), self.scope
        require(len(graph.input) == len(arguments), f"{name} must have {len(arguments)} inputs")
        scope = Scope(outer.source, outer.reading, outer.opset, outer.names.new_child())
        with outer.reading.nested(len(graph.node)):
            scope.add_initializers(graph, {})
            scope.names.update((info.name, value) for info, value in zip(graph.input, arguments))
            scope.add_nodes(graph)
        return [scope.value(info.name) for info in graph.output]
