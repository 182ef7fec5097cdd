"""Walks a TFLite graph, and hands each operator to its rule.

Variables become plain values: each write makes a new one, and a read before any write is state.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmconv import limits, ops
from lstmconv.errors import InvalidModelError, UnsupportedError, located, require
from lstmconv.formats.nodes import NodeInputs
from lstmconv.formats.reading import (
    Declared,
    ImportContext,
    MissingInputError,
    UnknownOperatorError,
)
from lstmconv.formats.tflite.document import ABSENT, DTYPES, Document, Operator, Subgraph, Tensor
from lstmconv.formats.tflite.operators import options_table
from lstmconv.ir import I8, Array, Shape, State, Table, TensorType, Value, constant
from lstmconv.ir.graph import check_type

ReadRule = Callable[["SourceNode"], Value | Sequence[Value]]
READERS = Table[str, ReadRule]()
_TAKE_STORED: set[str] = set()
_TAKE_COMPLEX = {
    "REAL", "IMAG", "COMPLEX_ABS", "SHAPE", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE",
    "SLICE", "STRIDED_SLICE",
}  # fmt: skip
# On constants, LiteRT runs these once and not on every call.
_EVALUATED_ONCE = {"DEQUANTIZE", "RESHAPE", "GATHER"}


def reads(*names: str, stored: bool = False) -> Callable[[ReadRule], ReadRule]:
    """Unless `stored`, a rule sees real numbers, and its results are quantized for it."""
    _TAKE_STORED.update(names if stored else ())
    return READERS.register(*names)


@dataclass
class Variable:
    state: State | None
    """This is None if every call writes the variable before reading it."""
    before: Value
    now: Value


@dataclass
class SignatureState:
    """What all the subgraphs of one file share."""

    document: Document
    context: ImportContext
    variables: dict[int | bytes, Variable] = field(default_factory=dict)
    """Variable tensors by index, and resource variables by name."""
    resources: list[bytes] = field(default_factory=list)
    """A handle is a position in this list."""


def tensor_type(tensor: Tensor) -> TensorType:
    if tensor.type not in DTYPES:
        why = f"{tensor.type.lower()} tensors are not supported"
        raise UnsupportedError(why)
    return TensorType(DTYPES[tensor.type], tensor.shape, declared_type(tensor).quantization)


def declared_type(tensor: Tensor) -> Declared:
    sizes = tensor.signature if len(tensor.signature) == len(tensor.shape) else tensor.shape
    shape = tuple(-1 if size == -1 else fixed for size, fixed in zip(sizes, tensor.shape))
    q = tensor.quantization
    if q and len(shape) == 1 and q.axis is not None:
        q = replace(q, axis=0)  # a depthwise bias may repeat its weights' axis
    q = q if "INT" in tensor.type and q and any(q.scales) else None
    return Declared(tensor.type.lower(), shape if shape or tensor.has_rank else None, q)


def _constant(tensor: Tensor) -> Value:
    with located(f"tensor {tensor.name!r}"):
        if tensor.packing:
            hint = "export the model with plain weights"
            raise UnsupportedError(f"{tensor.packing} tensors are not supported", hint=hint)
        type_ = tensor_type(tensor)
        data = np.empty(0, np.uint8) if tensor.data is None else tensor.data
        limits.check(type_.rank, limits.RANK, "a tensor's rank")
        fits = data.nbytes == type_.min_bytes and min(tensor.shape, default=0) >= 0
        require(fits, f"{data.nbytes:,} bytes do not make {type_}")
        require(
            data.nbytes or math.prod(filter(None, tensor.shape)) < 1 << 30, f"{type_} is too large"
        )
        return constant(data.view(type_.dtype).reshape(tensor.shape), q=type_.quantization)


@dataclass
class Scope:
    signature: SignatureState
    graph: Subgraph
    role: str = "main"
    """main, nested, or init for the graph that gives resource variables their first values."""
    values: dict[int, Value | None] = field(default_factory=dict)
    _written_once: dict[int, Array] = field(default_factory=dict)

    def value(self, index: int, shape: Shape | None = None) -> Value:
        """`shape` is that of a variable as its operator sees it; the file may store it flat."""
        tensor = self.graph.tensors[index]
        if index not in self.values and tensor.is_variable:
            self.values[index] = self._hidden_state(index, shape)
        elif index not in self.values:
            filled = tensor.data is not None or tensor.packing or 0 in tensor.shape
            require(filled, f"tensor {index} {tensor.name!r} is read before anything writes it")
            self.values[index] = _constant(tensor)
        value = self.values[index]
        if value is None:
            raise MissingInputError
        return value if shape is None else ops.reshape(value, shape)

    def assign(self, index: int, value: Value | None) -> None:
        self.values[index] = value
        if value and self.role == "main" and (variable := self.signature.variables.get(index)):
            variable.now = ops.reshape(value, variable.before.shape)

    def _hidden_state(self, index: int, shape: Shape | None) -> Value:
        if self.role != "main":
            raise UnsupportedError("state that is kept inside a loop or branch is not supported")
        tensor = self.graph.tensors[index]
        declared = Value(tensor_type(tensor))
        check_type(declared.type)
        before = Value(ops.reshape(declared, shape or declared.shape).type)
        q = before.type.quantization
        # LiteRT starts an int8 variable at its zero point, and any other at 0.
        initial = np.array(q.zero_point if q and before.dtype == I8 else 0).astype(before.dtype)
        if index in self._written_once:
            initial = self._written_once[index].reshape(before.type.static_shape)
        self.signature.variables[index] = Variable(State(tensor.name, initial), before, before)
        return before

    def run(self, inputs: Sequence[Value]) -> None:
        graph = self.graph
        require(len(inputs) == len(graph.inputs), f"graph {graph.name!r} has other inputs")
        self.values.update(zip(graph.inputs, inputs))
        for number, operator in enumerate(graph.operators):
            if self.role != "init" or not self._prepares_table(operator):
                node = SourceNode(operator, self)
                self.store(operator, self.signature.context.node(node.place(number), node.read))

    def _prepares_table(self, operator: Operator) -> bool:
        """A table matters only to the lookups in it, and those are refused or cut away."""
        handle = (*operator.inputs, *operator.outputs, ABSENT)[0]
        is_resource = handle != ABSENT and self.graph.tensors[handle].type == "RESOURCE"
        return is_resource and "TABLE" in operator.name.upper()

    def store(self, operator: Operator, values: Sequence[Value] | None) -> None:
        for position, index in enumerate(operator.outputs):
            tensor = self.graph.tensors[index]
            value = values[position] if values and position < len(values) else None
            once = tensor.is_variable and operator.name in _EVALUATED_ONCE
            data = ops.known_data(value) if value and once else None
            if data is not None and data.size == math.prod(tensor.shape):
                self._written_once[index] = data
            else:
                self.assign(index, value)


class SourceNode(NodeInputs):
    """An operator's inputs and options."""

    def __init__(self, operator: Operator, scope: Scope) -> None:
        self.operator, self.scope, self.kind = operator, scope, operator.name
        self.context, self.input_count = scope.signature.context, len(operator.inputs)

    def place(self, number: int) -> str:
        where = "" if self.scope.role == "main" else f" of {self.scope.graph.name!r}"
        return f"operator {number}{where} (TFLite {self.kind})"

    def read(self) -> Sequence[Value]:
        if self.kind not in READERS:
            raise UnknownOperatorError.named(self.kind.removeprefix("CUSTOM:"))
        types = (self.tensor(index).type for index in self.operator.inputs if index != ABSENT)
        if self.kind not in _TAKE_COMPLEX and "COMPLEX64" in types:
            raise UnsupportedError(f"{self.kind} of complex numbers is not supported")
        result = READERS[self.kind](self)
        values = [result] if isinstance(result, Value) else result
        if self.kind in _TAKE_STORED:
            return values
        require(len(values) == len(self.operator.outputs), f"{len(values)} outputs are needed")
        return [self._as_declared(value, k) for k, value in enumerate(values)]

    def _as_declared(self, value: Value, position: int) -> Value:
        declared = self.output_type(position)
        if declared.quantization and value.type.is_float:
            weights = value.made_by(ops.Dequantize)
            if weights and weights.input.data is not None and weights.input.type == declared:
                return weights.input
            return ops.Quantize(declared.dtype, declared.quantization)(value)
        return value

    def tensor(self, index: int) -> Tensor:
        return self.scope.graph.tensors[index]

    def output_type(self, position: int = 0) -> TensorType:
        """Return the declared type. Trust its element type, and not its shape."""
        require(position < len(self.operator.outputs), f"output {position} is missing")
        return tensor_type(self.tensor(self.operator.outputs[position]))

    def index(self, position: int) -> int:
        return self.operator.inputs[position] if position < self.input_count else ABSENT

    def stored(self, position: int) -> Value | None:
        return None if self.index(position) == ABSENT else self.scope.value(self.index(position))

    def optional(self, position: int) -> Value | None:
        value = self.stored(position)
        real = value and value.type.quantization and self.kind not in _TAKE_STORED
        return ops.dequantize(value) if real else value

    def option(self, name: str, default: Any = 0) -> Any:
        """Like LiteRT, this ignores options that are of another operator's kind."""
        own = self.operator.options_table == options_table(self.kind)
        value = self.operator.options.get(name) if own else None
        return (
            default if value is None else value.tolist() if isinstance(value, np.ndarray) else value
        )

    def call(self, option: str, arguments: Sequence[Value], role: str = "nested") -> list[Value]:
        """Read the subgraph that an option names, and return its outputs."""
        scope = Scope(self.scope.signature, self.subgraph(option), role)
        with self.context.nested(len(scope.graph.operators)):
            scope.run(arguments)
        return [scope.value(index) for index in scope.graph.outputs]

    def subgraph(self, option: str) -> Subgraph:
        graphs, index = self.scope.signature.document.subgraphs, int(self.option(option))
        if not 0 <= index < len(graphs) or graphs[index] is self.scope.graph:
            raise InvalidModelError(f"graph {index} cannot be called from here")
        return graphs[index]
