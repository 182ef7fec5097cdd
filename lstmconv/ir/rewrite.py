"""Builds a new graph from an old one, by replaying it or by applying rules until none fits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lstmconv.errors import located
from lstmconv.ir.dims import Bindings, DataSymbol, Dim, Symbol, is_static, symbols_in
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Value, defined_size, stamp
from lstmconv.ir.pool import ArrayPool

Uses: TypeAlias = Counter[Value]
"""Counts how often each value is read. Values that the current sweep made count 0."""
Replacement: TypeAlias = Value | Sequence[Value] | None
RuleFunction: TypeAlias = Callable[[Node[Any], Uses], Replacement]
Visit: TypeAlias = Callable[[Node[Any], Inputs], Sequence[Value] | None]

_MAX_SWEEPS = 200
_SMALL_BYTES = 256
"""A constant up to this size is cheap to copy, so it counts as read once."""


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
    """Rebuild `graph` on other inputs and sizes, and return its outputs. Types are inferred anew.

    `visit` sees each old node with its new inputs, in bodies too, and may give its new outputs.
    """
    mapping = dict(zip(graph.inputs, inputs))
    bindings = {**(sizes or {}), **redefined(graph.inputs, inputs)}

    def mapped(value: Value) -> Value:
        if value not in mapping:
            mapping[value] = constants(value)
        return mapping[value]

    def trace(body: Graph, arguments: Sequence[Value]) -> Sequence[Value]:
        return replay(body, arguments, bindings, visit, constants)

    for node in graph.nodes:
        arguments = [value and mapped(value) for value in node.inputs]
        with located(node.place):
            outputs = visit(node, arguments) if visit else None
            if outputs is None:
                outputs = node.op.bound(bindings).retrace(arguments, trace)
            elif bindings and _has_stale_sizes(node, bindings):
                # The visitor used the old node, so its result may use sizes that old values define.
                known = mapping | {value: value for value in mapping.values()}
                outputs = replay(Graph(tuple(known), tuple(outputs)), [*known.values()], bindings)
        stamp(outputs, node.origin)
        mapping.update(zip(node.outputs, outputs))
        bindings.update(redefined(node.outputs, outputs))
    return tuple(map(mapped, graph.outputs))


def redefined(old: Sequence[Value], new: Sequence[Value]) -> dict[Symbol, Dim]:
    """Map each size that a value in `old` defines to the size that its replacement gives."""
    return {
        symbol: defined_size(after, symbol.definition.axis)
        for before, after in zip(old, new)
        for symbol in before.defines
        if after is not before
    }


def _has_stale_sizes(node: Node[Any], bindings: Bindings) -> bool:
    shapes = (dim for value in (*node.operands, *node.outputs) for dim in value.shape)
    symbols = (*node.op.symbols, *symbols_in(shapes))
    return any(isinstance(symbol, DataSymbol) and symbol in bindings for symbol in symbols)


def transform(graph: Graph, visit: Visit) -> Graph:
    """Return the graph after one pass of `visit` over every node."""
    return Graph(graph.inputs, replay(graph, graph.inputs, visit=visit))


def redirect(graph: Graph, replacements: Mapping[Node[Any], Sequence[Value]]) -> Graph:
    """Replace the outputs of some nodes. A replacement must not depend on a replaced node."""

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return replacements.get(node) or (node.outputs if tuple(inputs) == node.inputs else None)

    return transform(graph, visit)


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Apply `rules`, earlier ones first, until none fits. Equal nodes are merged on the way."""
    rewriter = _Rewriter(tuple(rules))
    for _ in range(_MAX_SWEEPS):
        rewriter.changed = ""
        graph = Graph(graph.inputs, rewriter.sweep(graph, graph.inputs, {}))
        if not rewriter.changed:
            return graph
    raise AssertionError(f"the rules do not converge: {rewriter.changed} still applies")


class _Rewriter:
    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.changed = ""
        """Names the rule that last changed the graph."""
        self._by_kind: dict[type[Op], list[Rule]] = {}
        self._arrays = ArrayPool()
        self._constants: dict[object, Value] = {}

    def sweep(self, graph: Graph, inputs: Sequence[Value], sizes: Bindings) -> tuple[Value, ...]:
        mapping = dict(zip(graph.inputs, inputs))
        sizes = {**sizes, **redefined(graph.inputs, inputs)}
        uses: Uses = Counter({new: graph.uses[old] for old, new in mapping.items()})
        for value, count in graph.uses.items():
            if value.data is not None:
                shared = self._shared(value)
                uses[shared] = uses[shared] + count if value.data.nbytes > _SMALL_BYTES else 1
        made: dict[object, Sequence[Value]] = {}
        for old in graph.nodes:
            arguments = tuple(v and (mapping.get(v) or self._shared(v)) for v in old.inputs)
            op = old.op.bound(sizes) if not sizes.keys().isdisjoint(old.op.symbols) else old.op
            if (op, arguments) in made:
                self.changed = "merging"
            else:
                outputs = self._retraced(old, op, arguments, sizes)
                made[op, arguments] = self._visit(old, outputs, arguments, graph.uses, uses)
            outputs = made[op, arguments]
            sizes.update(redefined(old.outputs, outputs))
            for before, after in zip(old.outputs, outputs):
                mapping[before] = after
                uses[after] += graph.uses[before]
        return tuple(mapping.get(value, value) for value in graph.outputs)

    def _retraced(self, old: Node[Any], op: Op, inputs: Inputs, sizes: Bindings) -> Sequence[Value]:
        if inputs == old.inputs and op is old.op and not op.graphs:
            return old.outputs
        with located(old.place):
            outputs = op.retrace(inputs, lambda body, given: self.sweep(body, given, sizes))
        stamp(outputs, old.origin)
        return outputs

    def _visit(
        self, old: Node[Any], outputs: Sequence[Value], inputs: Inputs, counts: Uses, uses: Uses
    ) -> Sequence[Value]:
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
        with located(node.place):
            for each in self._by_kind[kind]:
                if (result := each.function(node, uses)) is not None:
                    outputs = (result,) if isinstance(result, Value) else result
                    _check_types(each, node, outputs)
                    stamp(outputs, node.origin)
                    self.changed = each.function.__name__
                    return outputs
        return None

    def _shared(self, value: Value) -> Value:
        if value.data is None:
            return value
        if value not in self._constants:
            key = value.type, id(self._arrays.intern(value.data))
            self._constants[value] = self._constants.setdefault(key, value)
        return self._constants[value]


def _check_types(applied: Rule, node: Node[Any], outputs: Sequence[Value]) -> None:
    for old, new in zip(node.outputs, outputs, strict=True):
        sizes_agree = all(a == b or not is_static((a, b)) for a, b in zip(old.shape, new.shape))
        if not sizes_agree or old.rank != new.rank or new.type.with_shape(old.shape) != old.type:
            name = applied.function.__name__
            raise AssertionError(f"{name} turned {old.type} into {new.type} at {node.place}")
