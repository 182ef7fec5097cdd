"""Build an ONNX model, passing each node to the rule for its op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import helper

from lstmconv import ops
from lstmconv.errors import Problem
from lstmconv.formats.onnx.tensors import value_info
from lstmconv.formats.writing import GraphWriter, ShapeOf, checked_axes
from lstmconv.ir import I64, Array, Graph, Node, OpTable, Symbol, Value, constant

WriteRule = Callable[[Node[Any], "Writer"], None]
WRITERS = OpTable[WriteRule]()
writes = WRITERS.register
Operand = Value | str | None


@dataclass
class Document:
    """The state that all the graphs of one file share."""

    opset: int
    taken: set[str]
    portable: bool = True
    """Recurrent operators avoid the defaults and options that some runtimes get wrong."""
    folds_weights: bool = False
    """The model computes in floats, so its int8 weights are to be expanded when the file loads."""
    needed_opset: int = 0
    problems: list[Problem] = field(default_factory=list)
    weights: dict[str, Array] = field(default_factory=dict)
    domains: dict[str, int] = field(default_factory=dict)
    types: list[onnx.ValueInfoProto] = field(default_factory=list)
    """`domains` and `types` describe the unknown operators that are copied unchanged."""
    _counts: Counter[str] = field(default_factory=Counter)

    def name(self, stem: str) -> str:
        while (name := f"{stem}_{self._counts[stem]}") in self.taken:
            self._counts[stem] += 1
        self.taken.add(name)
        return name


class Writer(GraphWriter[str]):
    size_type = I64
    rules = WRITERS

    def __init__(self, document: Document, outer: Writer | None = None) -> None:
        super().__init__(document.problems)
        self.document, self.outer, self.opset = document, outer, document.opset
        self.nodes: list[onnx.NodeProto] = []
        self.uses: Counter[Value] = Counter()
        self.own_sizes: set[Symbol] = set()
        """A nested graph defines these symbols itself."""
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
        if not self.outer or symbol in self.own_sizes:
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
        """Add a node, and return its first output's name. With no outputs, it gets a temporary."""
        names = [x if isinstance(x, str) else self.ref(x) if x else "" for x in inputs]
        results = [self.out(value) if value else "" for value in outputs]
        results = results or [self.document.name(kind.lower())]
        for listed in (names, results):
            while listed and not listed[-1]:
                listed.pop()
        node = helper.make_node(kind, names, results, self.document.name(kind), **attributes)
        self.nodes.append(node)
        return results[0]

    def emit_moved(
        self,
        kind: str,
        node: Node[Any],
        since: int,
        moved: dict[str, Value | None],
        **attributes: Any,
    ) -> None:
        """Add an operator whose attributes `moved` became inputs in opset `since`."""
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
        self._check_axes(Graph(tuple(self.sources), tuple(value for _, value in outputs)))
        self._reserved = {value: label for label, value in reversed(outputs)}
        for label, value in outputs:
            if self.ref(value) != label:
                title = self.document.name("Identity")
                self.nodes.append(helper.make_node("Identity", [self.ref(value)], [label], title))
        takes, gives = ([value_info(k, v.type) for k, v in each] for each in (inputs, outputs))
        return helper.make_graph(self.nodes, name, takes, gives)

    def _check_axes(self, graph: Graph) -> None:
        """Pass inputs through reshapes that fail unless their checked axes are equal."""
        for value, axis in sorted(checked_axes(graph), key=lambda each: self.uses[each[0]]):
            size = value.shape[axis]
            wanted = None if self.uses[value] else ops.narrow(ShapeOf(I64)(value), 0, axis, 1)
            if wanted:  # a runtime skips what no output needs, so the other input is reshaped
                value = next(each for each in self.sources if size in each.shape)
                axis = value.shape.index(size)
            self.refs[value] = self.ensure_size(value, axis, wanted or self.vector([size]))

    def ensure_size(self, x: Value, axis: int, size: Value, outputs: Sequence[Value] = ()) -> str:
        # A 0 keeps the size of its axis. onnxruntime would see through a Concat, and drop it.
        place = self.vector(int(k == axis) for k in range(x.rank))
        return self.emit("Reshape", [x, ops.mul(size, place)], outputs)

    def body(
        self,
        graph: Graph,
        parameters: Sequence[Value],
        outputs: Sequence[Value],
        counters: Mapping[Symbol, Value] = {},
    ) -> onnx.GraphProto:
        """Write a nested graph. `counters` gives the parameter that holds a loop's trip number."""
        inner, name = Writer(self.document, self), self.document.name
        inner.refs = {value: self.ref(value) for value in graph.inputs if value not in parameters}
        inner.own_sizes = graph.defined_symbols | {s for v in parameters for s in v.defines}
        inner.given_sizes.update(counters)
        body_name, inputs = name("body"), [(name("in"), value) for value in parameters]
        return inner.graph(body_name, inputs, [(name("out"), value) for value in outputs])


def int64s(*numbers: int) -> Value:
    return constant(numbers, I64)
