"""Making a new graph from an old one: replaying it, or applying rules until none fits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lstmconv.errors import located
from lstmconv.ir.dims import Bindings, is_static
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Value, stamp

Uses: TypeAlias = Counter[Value]
"""How often each value is read. Values made in this sweep count 0, so test with `> 1`."""
Replacement: TypeAlias = Value | Sequence[Value] | None
RuleFunction: TypeAlias = Callable[[Node[Any], Uses], Replacement]
Visit: TypeAlias = Callable[[Node[Any], Inputs], Sequence[Value] | None]

_MAX_SWEEPS = 200
_SHARED_CONSTANT_BYTES = 256


@dataclass(frozen=True)
class Rule:
    roots: tuple[type[Op], ...]
    function: RuleFunction


def rule(*roots: type[Op]) -> Callable[[RuleFunction], Rule]:
    """Mark a function that returns what replaces a node of these ops, or None to leave it."""
    return lambda function: Rule(roots, function)


def replay(
    graph: Graph,
    inputs: Sequence[Value],
    sizes: Bindings | None = None,
    visit: Visit | None = None,
    constants: Callable[[Value], Value] = lambda value: value,
) -> tuple[Value, ...]:
    """The outputs of `graph` for other inputs and sizes, inferring every type again.

    `visit` sees each old node with its new inputs, in bodies too, and may give its new outputs.
    """
    mapping = dict(zip(graph.inputs, inputs))

    def mapped(value: Value) -> Value:
        if value not in mapping:
            mapping[value] = constants(value)
        return mapping[value]

    def trace(body: Graph, arguments: Sequence[Value]) -> Sequence[Value]:
        return replay(body, arguments, sizes, visit, constants)

    for node in graph.nodes:
        arguments = [value and mapped(value) for value in node.inputs]
        with located(node.place):
            outputs = visit(node, arguments) if visit else None
            if outputs is None:
                outputs = node.op.bound(sizes or {}).retrace(arguments, trace)
        stamp(outputs, node.place)
        mapping.update(zip(node.outputs, outputs))
    return tuple(map(mapped, graph.outputs))


def transform(graph: Graph, visit: Visit) -> Graph:
    """One pass of `visit` over every node."""
    return Graph(graph.inputs, replay(graph, graph.inputs, visit=visit))


def redirect(graph: Graph, replacements: Mapping[Node[Any], Sequence[Value]]) -> Graph:
    """Give some nodes other outputs, which may be built on whatever does not depend on them."""

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return replacements.get(node) or (node.outputs if tuple(inputs) == node.inputs else None)

    return transform(graph, visit)


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Apply `rules`, earlier ones first, until none fits. Equal nodes are merged on the way."""
    rewriter = _Rewriter(tuple(rules))
    for _ in range(_MAX_SWEEPS):
        rewriter.changed = False
        graph = Graph(graph.inputs, rewriter.sweep(graph, graph.inputs))
        if not rewriter.changed:
            break
    return graph


class _Rewriter:
    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.changed = False
        self._by_kind: dict[type[Op], list[Rule]] = {}
        self._constants: dict[object, Value] = {}

    def sweep(self, graph: Graph, inputs: Sequence[Value]) -> tuple[Value, ...]:
        mapping = dict(zip(graph.inputs, inputs))
        uses: Uses = Counter({new: graph.uses[old] for old, new in mapping.items()})
        made: dict[object, Sequence[Value]] = {}
        for old in graph.nodes:
            arguments = tuple(v and (mapping.get(v) or self._shared(v)) for v in old.inputs)
            outputs = made.get((old.op, arguments))
            if outputs is None:
                outputs = made[old.op, arguments] = self._visit(old, arguments, graph.uses, uses)
            else:
                self.changed = True
            for before, after in zip(old.outputs, outputs):
                mapping[before] = after
                uses[after] += graph.uses[before]
        return tuple(mapping.get(value, value) for value in graph.outputs)

    def _visit(self, old: Node[Any], inputs: Inputs, counts: Uses, uses: Uses) -> Sequence[Value]:
        outputs = old.outputs
        if inputs != old.inputs or old.op.graphs:
            with located(old.place):
                outputs = old.op.retrace(inputs, self.sweep)
            stamp(outputs, old.place)
        node = outputs[0].producer
        if node is None or node.outputs != outputs or outputs[0] in inputs:
            return outputs
        own = Counter({new: counts[before] for before, new in zip(old.outputs, outputs)})
        uses.update(own)
        replacement = self._replace(node, uses)
        uses.subtract(own)
        return replacement or outputs

    def _replace(self, node: Node[Any], uses: Uses) -> Sequence[Value] | None:
        kind = type(node.op)
        if kind not in self._by_kind:
            self._by_kind[kind] = [each for each in self.rules if issubclass(kind, each.roots)]
        for each in self._by_kind[kind]:
            with located(node.place):
                result = each.function(node, uses)
            if result is not None:
                outputs = (result,) if isinstance(result, Value) else result
                _check_types(each, node, outputs)
                stamp(outputs, node.place)
                self.changed = True
                return outputs
        return None

    def _shared(self, value: Value) -> Value:
        if value.data is None or value.data.nbytes > _SHARED_CONSTANT_BYTES:
            return value
        return self._constants.setdefault((value.type, value.data.tobytes()), value)


def _check_types(culprit: Rule, node: Node[Any], outputs: Sequence[Value]) -> None:
    for old, new in zip(node.outputs, outputs, strict=True):
        sizes_agree = all(a == b or not is_static((a, b)) for a, b in zip(old.shape, new.shape))
        if not sizes_agree or old.rank != new.rank or new.type.with_shape(old.shape) != old.type:
            name = culprit.function.__name__
            raise AssertionError(f"{name} turned {old.type} into {new.type} at {node.place}")
