"""Walk an ONNX graph, and pass each node to the rule for its operator."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, wraps
from typing import Any

import onnx
from onnx import AttributeProto

from lstmconv import limits, ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.files import Source
from lstmconv.formats.nodes import NodeInputs
from lstmconv.formats.onnx.name_graph import readers_of
from lstmconv.formats.onnx.tensors import read_tensor, text, value_info
from lstmconv.formats.reading import ImportContext, MissingInputError, UnknownOperatorError
from lstmconv.ir import F16, F32, Array, Dim, Table, Value, constant

OLDEST_OPSET = 7
ReadRule = Callable[["SourceNode"], Value | Sequence[Value]]
READERS = Table[str, ReadRule]()
"""The key is the operator's name, prefixed with its domain unless that is the standard one."""
reads = READERS.register
Names = ChainMap[str, Value | None]
"""A name maps to None if the node that writes it was refused."""
_STANDARD = ("", "ai.onnx")
# onnxruntime has these in the standard's domain.
_RUNTIME_OPERATORS = {"Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale"}


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((entry.version for entry in imports if entry.domain in _STANDARD), None)


@dataclass
class Scope:
    source: Source
    context: ImportContext
    model: onnx.ModelProto
    opset: int
    readers: Mapping[str, list[str]]
    names: Names = field(default_factory=ChainMap)
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    """In a function, the attributes that it was called with."""
    where: str = ""

    def value(self, name: str) -> Value:
        require(name in self.names, f"{text(name)!r} is read before anything makes it")
        value = self.names[name]
        if value is None:
            raise MissingInputError
        return value

    def add_initializers(self, graph: onnx.GraphProto, payloads: Mapping[int, memoryview]) -> None:
        if graph.sparse_initializer:
            why = "sparse initializers are not supported"
            raise UnsupportedError(why, hint="store them densely")
        for index, tensor in enumerate(graph.initializer):
            if tensor.name in self.readers:
                read = partial(self._initializer, tensor, payloads.get(index))
                values = self.context.node(f"initializer {text(tensor.name)!r}", read)
                self.names[tensor.name] = values[0] if values else None

    def _initializer(self, tensor: onnx.TensorProto, payload: memoryview | None) -> list[Value]:
        return [constant(read_tensor(tensor, self.source, payload))]

    def add_nodes(self, nodes: Iterable[onnx.NodeProto]) -> None:
        for index, proto in enumerate(nodes):
            node = SourceNode(proto, self)
            self.assign(proto, self.context.node(node.place(index), node.read))

    def assign(self, proto: onnx.NodeProto, values: Sequence[Value] | None) -> None:
        self.names.update(dict.fromkeys(proto.output) | dict(zip(proto.output, values or ())))


class SourceNode(NodeInputs):
    """A node's inputs and attributes."""

    def __init__(self, proto: onnx.NodeProto, scope: Scope) -> None:
        self.proto, self.scope, self.opset = proto, scope, scope.opset
        self.context, self.input_count = scope.context, len(proto.input)
        domain = "" if proto.domain in _STANDARD else f"{text(proto.domain)}."
        self.kind = domain + text(proto.op_type)
        given = (
            (a.name, scope.arguments.get(a.ref_attr_name) if a.ref_attr_name else a)
            for a in proto.attribute
        )
        self.attributes = {name: attribute for name, attribute in given if attribute}

    def place(self, index: int) -> str:
        label = f" {text(self.proto.name)!r}" if self.proto.name else ""
        return f"node {index}{label}{self.scope.where} (ONNX {self.kind})"

    @cached_property
    def schema(self) -> onnx.defs.OpSchema | None:
        known = "." not in self.kind and onnx.defs.has(self.kind, self.opset)
        return onnx.defs.get_schema(self.kind, self.opset) if known else None

    @property
    def readers(self) -> list[str]:
        """Return the kinds of the nodes that read this node's outputs."""
        return [kind for name in self.proto.output for kind in self.scope.readers.get(name, ())]

    def read(self) -> Sequence[Value]:
        key = self.proto.domain, self.proto.op_type, self.proto.overload
        for function in self.scope.model.functions:
            if (function.domain, function.name, function.overload) == key:
                where = f" of {text(function.name)!r}"
                return self._inline(function, function.attribute_proto, where)
        result = READERS[self.kind](self) if self.kind in READERS else self._read_by_definition()
        values = [result] if isinstance(result, Value) else result
        for position, name in enumerate(self.proto.output[len(values) :], len(values)):
            if name and name in self.scope.readers:
                raise UnsupportedError(f"output {position} of {self.kind} is not supported")
        return values

    def _read_by_definition(self) -> Sequence[Value]:
        """Read an operator that has no rule by inlining the standard's definition of it."""
        is_known = "." in self.kind or onnx.defs.has(self.kind) or self.kind in _RUNTIME_OPERATORS
        if not is_known and self.scope.model.producer_name == "tf2onnx":
            raise UnsupportedError(f"tf2onnx left TensorFlow's {self.kind} in the file unconverted")
        require(is_known, f"ONNX has no operator {self.kind!r}")
        function = self.schema and self._definition(self.schema)
        if not self.schema or not function:
            raise UnknownOperatorError.named(self.kind)
        defaults = (each.default_value for each in self.schema.attributes.values())
        known = len(self.context.problems)
        with suppress(MissingInputError):
            return self._inline(function, defaults, f" of {self.kind}")
        if not (causes := self.context.problems[known:]):
            raise MissingInputError
        del self.context.problems[known:]
        why = f"this {self.kind} is not supported, as in its definition {causes[0].why}"
        raise UnknownOperatorError(why)

    def _definition(self, schema: Any) -> onnx.FunctionProto | None:
        plain = schema.function_opset_versions
        typed = schema.context_dependent_function_opset_versions
        if not (opsets := [*plain, *typed]):
            return None
        opset = max((each for each in opsets if each <= self.opset), default=min(opsets))
        if opset in plain:
            data = schema.get_function_with_opset_version(opset)
        else:
            types = [each.SerializeToString() for each in self.input_types()]
            data = schema.get_context_dependent_function_with_opset_version(
                opset, self.resolved.SerializeToString(), types
            )
        return onnx.FunctionProto.FromString(data) if data else None

    def _inline(
        self, function: onnx.FunctionProto, defaults: Iterable[AttributeProto], where: str
    ) -> list[Value]:
        given = dict(zip(function.input, self.proto.input))
        outputs = {name: own for name, own in zip(function.output, self.proto.output) if own}
        body = copy.deepcopy(list(function.node))
        _omit(body, {name for name in function.input if not given.get(name)})
        scope = replace(
            self.scope,
            opset=standard_opset(function.opset_import) or self.opset,
            readers=readers_of(body, outputs),
            names=ChainMap({name: self.scope.value(own) for name, own in given.items() if own}),
            arguments={each.name: each for each in defaults if each.type} | self.attributes,
            where=where,
        )
        with self.context.nested(len(body), limits.CALLS):
            scope.add_nodes(body)
        names = function.output[: len(self.proto.output)]
        return [scope.value(name) if name in outputs else constant(0) for name in names]

    @property
    def resolved(self) -> onnx.NodeProto:
        """Return the node, with references to its function's attributes replaced by values."""
        proto = copy.deepcopy(self.proto)
        del proto.attribute[:]
        for name, attribute in self.attributes.items():
            proto.attribute.append(attribute)
            proto.attribute[-1].name = name
        return proto

    def input_types(self) -> list[onnx.TypeProto]:
        values = map(self.optional, range(self.input_count))
        return [value_info("", value.type).type if value else onnx.TypeProto() for value in values]

    def read_as(self, kind: str, *inputs: Value | None, opset: int = 0, **attributes: Any) -> Value:
        """Read a standard operator on `inputs`. `attributes` override this node's own."""
        names = [f"input {k}" if value else "" for k, value in enumerate(inputs)]
        proto = onnx.helper.make_node(kind, names, ["output"], **attributes)
        proto.attribute.extend(a for a in self.resolved.attribute if a.name not in attributes)
        values = ChainMap(dict(zip(names, inputs)))
        scope = replace(self.scope, opset=opset or self.opset, names=values)
        return SourceNode(proto, scope).read()[0]

    def optional(self, position: int) -> Value | None:
        name = self.proto.input[position] if position < self.input_count else ""
        return self.scope.value(name) if name else None

    def moved_sizes(self, name: str, index: int) -> list[Dim] | None:
        """Return sizes that older opsets give as an attribute, and newer ones as an input."""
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
        require(attribute.type == kind, f"the attribute {name!r} is of the wrong type")
        return onnx.helper.get_attribute_value(attribute)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self._attribute(name, AttributeProto.INTS, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def reals(self, name: str) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, ()))

    def string(self, name: str) -> str:
        return text(self._attribute(name, AttributeProto.STRING, None))

    def choice(self, name: str, *choices: str) -> str:
        """Return a string attribute that must be one of `choices`. The first is the default."""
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
        """Read the graph attribute `name` with these arguments, and return its outputs."""
        graph, outer = self.graph(name), self.scope
        require(len(graph.input) == len(arguments), f"{name} must have {len(arguments)} inputs")
        readers = readers_of(graph.node, (info.name for info in graph.output))
        scope = replace(outer, readers=readers, names=outer.names.new_child())
        with outer.context.nested(len(graph.node)):
            scope.add_initializers(graph, {})
            scope.names.update((info.name, value) for info, value in zip(graph.input, arguments))
            scope.add_nodes(graph.node)
        return [scope.value(info.name) for info in graph.output]


def _omit(nodes: Iterable[onnx.NodeProto], names: set[str]) -> None:
    """Mark these inputs as omitted wherever they are read."""
    for node in nodes if names else ():
        node.input[:] = ["" if name in names else name for name in node.input]
        for attribute in node.attribute:
            _omit(attribute.g.node, names)


def in_float32(rule: Callable[[SourceNode], Value]) -> ReadRule:
    """Make a rule compute in float32, because its intermediate results could overflow float16."""

    @wraps(rule)
    def read(node: SourceNode) -> Value:
        if node.input().dtype != F16:
            return rule(node)
        given = map(node.optional, range(node.input_count))
        wide = (ops.cast(value, F32) if value and value.dtype == F16 else value for value in given)
        return ops.cast(node.read_as(node.kind, *wide), F16)

    return read
