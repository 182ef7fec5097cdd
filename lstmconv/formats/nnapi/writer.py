"""From IR nodes to operations, and the table of rules that do it.

A reshape costs nothing here. Each rule asks for its inputs in the shapes that its operation
takes, and declares its outputs in the shapes that it gives. An operation that reshapes is added
only where the two differ, so tensors of rank 0, or of a rank over 4, seldom come to exist.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from lstmconv.errors import Problem, UnsupportedError, located
from lstmconv.formats.nnapi.builder import Builder
from lstmconv.formats.nnapi.codes import Lifetime, OperandType
from lstmconv.formats.nnapi.document import ChannelQuant, Operand, Subgraph
from lstmconv.formats.nnapi.signatures import BOOL8, F16, F32, I8, I32, PER_CHANNEL, SYMM16, U8
from lstmconv.formats.nnapi.validate.faults import reread_results
from lstmconv.ir import Dim, Graph, Node, OpTable, TensorType, Value, constant, dims
from lstmconv.ir.graph import Kind, ancestors
from lstmconv.ops import broadcast, reshape

WriteRule: TypeAlias = Callable[[Node[Any], "Writer"], None]
WRITERS = OpTable[WriteRule]()
writes = WRITERS.register
MAX_RANK = 4

_PLAIN = {each.dtype: each for each in (F32, F16, I32, BOOL8, U8)}
_QUANTIZED = {each.dtype: each for each in (U8, I8, SYMM16, I32, OperandType.TENSOR_QUANT16_ASYMM)}


def numbers(sizes: Iterable[Dim]) -> tuple[int, ...]:
    sizes = tuple(sizes)
    if not dims.is_static(sizes):
        raise UnsupportedError("a size or a position here changes at run time")
    return dims.static(sizes)


def declared(type_: TensorType) -> Operand:
    """Return a temporary operand of this type. Plain uint8 gets the scale 1."""
    shape, q = numbers(type_.shape) or (1,), type_.quantization
    if 0 in shape:
        raise UnsupportedError(f"NNAPI cannot declare the empty tensor {type_}")
    if q and q.axis is not None:
        if type_.dtype == I32.dtype:
            return Operand(I32, shape)  # a bias, whose scales follow from the filter's
        if type_.dtype == PER_CHANNEL.dtype and not any(q.zero_points):
            return Operand(PER_CHANNEL, shape, channels=ChannelQuant(q.axis, q.scales))
    elif kind := (_QUANTIZED if q else _PLAIN).get(type_.dtype):
        scale, zero_point = (q.scale, q.zero_point) if q else (float(kind is U8), 0)
        return Operand(kind, shape, scale=scale, zero_point=zero_point)
    raise UnsupportedError(f"NNAPI has no type for {type_}")


class Writer:
    """Writes one graph. Those of its loops and branches are added to `referenced`."""

    def __init__(self, graph: Graph, referenced: list[Subgraph]) -> None:
        self.graph = graph
        self.referenced = referenced
        self.builder = Builder()
        self.scratch: list[Operand] = []
        """These are the scratch outputs of single-step LSTMs."""
        self.equal_outputs: dict[Operand, Operand] = {}
        """Maps an output of an operation to another that holds the same numbers."""
        self._shapes: dict[Value, dict[tuple[int, ...], Operand]] = {}
        self._inputs = [self.result(value) for value in graph.inputs]
        for operand in self._inputs:
            operand.lifetime = Lifetime.SUBGRAPH_INPUT

    def emit(self, name: str, *outputs: Value | Operand, **inputs: Any) -> None:
        """Add an operation as `Builder.add` does, replacing each value with its operand."""
        given = {k: self.tensor(v) if isinstance(v, Value) else v for k, v in inputs.items()}
        results = [self.result(each) if isinstance(each, Value) else each for each in outputs]
        self.builder.add(name, results, given)

    def result(self, value: Value, shape: Iterable[Dim] | None = None) -> Operand:
        """Return a new operand, for an operation that computes `value` in this shape."""
        operand = declared(value.type if shape is None else value.type.with_shape(shape))
        self._shapes[value] = {operand.dimensions: operand}
        return operand

    def alias(self, value: Value, other: Value) -> None:
        """Record that `value` has the elements of `other`, in the same order."""
        self.any_shape(other)
        self._shapes[value] = self._shapes[other]

    def any_shape(self, value: Value) -> Operand:
        """Return a value's operand in the shape that it was computed in, writing it if needed."""
        if value not in self._shapes:
            for node in ancestors([value], self._shapes.__contains__):
                self.write(node)
        if value not in self._shapes:
            assert value.data is not None
            operand = self.result(value)
            operand.lifetime = Lifetime.CONSTANT_COPY
            operand.data = value.data.reshape(operand.dimensions)
        return next(iter(self._shapes[value].values()))

    def tensor(self, value: Value, shape: Iterable[Dim] | None = None) -> Operand:
        """Return a value's operand in this shape, by default its own."""
        wanted = numbers(value.shape if shape is None else shape) or (1,)
        computed, known = self.any_shape(value), self._shapes[value]
        if wanted not in known and value.data is not None:
            known[wanted] = self.any_shape(reshape(value, wanted))
        elif wanted not in known:
            known[wanted] = self._reshaped(computed, wanted)
        return known[wanted]

    def made_by(self, value: Value, kind: type[Kind]) -> Node[Kind] | None:
        """Do as `Value.made_by` does, without looking outside a branch or a loop's body."""
        return None if value in self.graph.inputs else value.made_by(kind)

    def is_used(self, *values: Value) -> bool:
        return any(self.graph.uses[value] for value in values)

    def reference(self, graph: Graph) -> Operand:
        subgraph = Writer(graph, self.referenced).subgraph()
        self.referenced.append(subgraph)
        index = np.array(len(self.referenced) - 1, OperandType.SUBGRAPH.dtype)
        return Operand(OperandType.SUBGRAPH, (), Lifetime.SUBGRAPH, index)

    def write(self, node: Node[Any]) -> None:
        rule = WRITERS.find(node.op)
        assert rule, f"{node.op.label} reached the writer, which has no rule for it"
        rule(node, self)

    def subgraph(self, scratch: Sequence[bool] = ()) -> Subgraph:
        """Write the graph. `scratch` marks the outputs whose contents do not matter."""
        problems: list[Problem] = []
        for node in self.graph.nodes:
            self.builder.place = node.place
            try:
                with located(node.place):
                    self.write(node)
            except UnsupportedError as error:
                problems += error.problems
                self._shapes |= {value: {(): Operand(F32)} for value in node.outputs}
        if problems:
            raise UnsupportedError.of(problems)
        self.builder.place = "the model's outputs"
        marks = scratch or [False] * len(self.graph.outputs)
        with located(self.builder.place):
            outputs = [self._output(value, mark) for value, mark in zip(self.graph.outputs, marks)]
            outputs = self._copy_reread_results(outputs)
        return self.builder.subgraph(self._inputs, outputs)

    def _output(self, value: Value, scratch: bool) -> Operand:
        """Return an operand that can be an output: an operation's result that is not one yet."""
        operand = self.tensor(value)
        spares = [each for each in self.scratch if scratch and str(each) == str(operand)]
        choices = [*spares, operand, self.equal_outputs.get(operand, operand)]
        output = next((c for c in choices if c.lifetime is Lifetime.TEMPORARY_VARIABLE), None)
        output = output or self._copy(operand)
        output.lifetime = Lifetime.SUBGRAPH_OUTPUT
        return output

    def _copy_reread_results(self, outputs: list[Operand]) -> list[Operand]:
        """Copy each result of IF or WHILE that is an output and is read, or Android aborts."""
        copies = {each: self._copy(each) for _, each in reread_results(self.builder.operations)}
        for result, copy in copies.items():
            result.lifetime, copy.lifetime = copy.lifetime, result.lifetime
        return [copies.get(each, each) for each in outputs]

    def _copy(self, operand: Operand) -> Operand:
        copy = _like(operand, operand.dimensions)
        if operand.type in (F32, F16, U8, I8) and len(operand.dimensions) <= MAX_RANK:
            self.emit("RESHAPE", copy, input=operand, shape=operand.dimensions)
        else:
            self.emit("CAST", copy, input=operand)
        return copy

    def _reshaped(self, operand: Operand, shape: tuple[int, ...]) -> Operand:
        result = _like(operand, shape)
        if operand.data is not None:
            return replace(result, lifetime=operand.lifetime, data=operand.data.reshape(shape))
        added = [k for k in range(len(shape)) if shape[:k] + shape[k + 1 :] == operand.dimensions]
        if operand.type is BOOL8:
            self._reshape_booleans(operand, result)
        elif added and (operand.type is I32 or len(shape) > MAX_RANK):
            self.emit("EXPAND_DIMS", result, input=operand, axis=added[0])
        elif len(shape) > MAX_RANK:
            self._raise_rank(operand, result)
        else:
            self.emit("RESHAPE", result, input=operand, shape=shape)
        return result

    def _reshape_booleans(self, operand: Operand, result: Operand) -> None:
        """Reshape booleans as floats, since no operation moves booleans."""
        one, zero = (broadcast(constant(k, F32.dtype), operand.dimensions) for k in (1, 0))
        floats = Operand(F32, operand.dimensions)
        self.emit("SELECT", floats, condition=operand, a=one, b=zero)
        self.emit("NOT_EQUAL", result, a=self._reshaped(floats, result.dimensions), b=[0])

    def _raise_rank(self, operand: Operand, result: Operand) -> None:
        """Reshape above rank 4 with GATHER, whose result takes on the rank of its indices."""
        *leading, a, b, c = result.dimensions
        indices = np.arange(np.prod(leading)).reshape(leading)
        rows = self._reshaped(operand, (indices.size, a, b, c))
        self.emit("GATHER", result, input=rows, axis=0, indices=indices)


def _like(operand: Operand, shape: tuple[int, ...]) -> Operand:
    temporary = Lifetime.TEMPORARY_VARIABLE
    return replace(operand, dimensions=shape, lifetime=temporary, data=None, name="")
