"""Finds where NaN and infinity may arise in a graph, and where they matter."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Node, Value
from lstmconv.ops import Binary
from lstmconv.ops.elementwise import COMPARISONS
from lstmconv.passes.bounds import Bounds

Follows = Callable[[Value], object]

_POW = Binary("pow")
_FLAT_POWER = 0.25
"""With a smaller exponent, a power of the largest float is an ordinary number."""


def _is_pointwise(value: Value) -> bool:
    """Say whether a value is no layer's result, in which infinities of both signs would meet."""
    op = value.producer and value.producer.op
    return (
        not op or op.moves_only or bool(op.graphs) or isinstance(op, ops.Elementwise | ops.Reduce)
    )


def _scores(values: Iterable[Value]) -> list[Value]:
    return [node.input for value in values if (node := value.made_by(ops.Softmax))]


def _is_layer(value: Value) -> bool:
    op = value.producer and value.producer.op
    return isinstance(op, ops.Weighted | ops.MatMul | ops.Recurrent | ops.Bidirectional)


def _has_one_source(value: Value) -> bool:
    """Say whether a value follows from one tensor alone, through no layer."""
    node = value.producer
    if not node or node.op.moves_only or node.op.graphs or isinstance(node.op, ops.Pool):
        return True
    return _is_pointwise(value) and len({x for x in node.operands if x.data is None}) == 1


def _closure(start: Iterable[Value], edges: dict[Value, list[Value]], test: Follows) -> set[Value]:
    found, pending = set(), list(start)
    while pending:
        value = pending.pop()
        if value not in found and value.type.is_float and test(value):
            found.add(value)
            pending += edges.get(value, ())
    return found


class FloatFlow:
    """Follows floats through a graph, and through its loops and branches."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, list(graph.walk())
        self.sources: dict[Value, list[Value]] = defaultdict(list)
        self.readers: dict[Value, list[Value]] = defaultdict(list)
        for node in self.nodes:
            for source, result in _edges(node):
                self.sources[result].append(source)
                self.readers[source].append(result)

    @cached_property
    def bounds(self) -> Bounds:
        return Bounds(self.graph)

    def is_unbounded(self, value: Value) -> bool:
        return self.bounds[value].magnitude == math.inf

    def before(self, values: Iterable[Value], test: Follows = lambda value: True) -> set[Value]:
        return _closure(values, self.sources, test)

    def after(self, values: Iterable[Value]) -> set[Value]:
        return _closure(values, self.readers, lambda v: _is_pointwise(v) and self.is_unbounded(v))

    @cached_property
    def stored(self) -> set[Value]:
        """These constants, which are no layer's weights, hold an infinity or the largest float."""
        read = {v for node in self.nodes if not _is_layer(node.output) for v in node.operands}
        return {v for v in read if v.type.is_float and v.data is not None and _is_extreme(v)}

    @cached_property
    def masks(self) -> set[Value]:
        """These may hold an infinity that the file stores."""
        pads = (node for node in self.nodes if isinstance(node.op, ops.Pad))
        return self.after([*self.stored, *(n.output for n in pads if math.isinf(n.op.value))])

    @cached_property
    def _poles(self) -> dict[Value, Value]:
        places = {ops.div: 1, ops.log: 0, ops.rsqrt: 0, _POW: 0}
        nodes = (n for n in self.nodes if isinstance(n.op, ops.Elementwise) and n.op in places)
        operands = ((node.output, node.operands[places[node.op]]) for node in nodes)
        return {result: x for result, x in operands if self.bounds[x].has_zero}

    @property
    def poles(self) -> list[Value]:
        """These may come of a division by 0, or of its like."""
        return [*self._poles]

    @property
    def divisors(self) -> list[Value]:
        """These may be the 0 of such a division or logarithm."""
        return [x for y, x in self._poles.items() if y.producer and y.producer.op != _POW]

    @cached_property
    def made_infinite(self) -> set[Value]:
        return self.masks | self.after(self.poles)

    @cached_property
    def tests(self) -> tuple[list[Value], list[Value]]:
        """These values are tested for NaN, and these for infinity."""
        pairs = list(self._compared())
        for_infinity = [a for pair in pairs for a, b in (pair, pair[::-1]) if _is_extreme(b)]
        return [a for a, b in pairs if a is b], for_infinity

    def _compared(self) -> Iterator[tuple[Value, ...]]:
        nodes = (n for n in self.nodes if isinstance(n.op, Binary) and n.op.kind in COMPARISONS)
        return (tuple(node.operands) for node in nodes if node.input.type.is_float)

    def _near(self, values: Iterable[Value]) -> set[Value]:
        return self.before(values, lambda value: not value.made_by(ops.Softmax))

    def _masked(self) -> set[Value]:
        """Find the infinities of masks and poles that a tested softmax turns into NaN."""
        scores = _scores(self.before(self.tests[0]))
        return self.before(scores, lambda value: value in self.made_infinite)

    def needs(self) -> tuple[set[Value], set[Value]]:
        """Find the values in which a test must see a NaN, and those in which an infinity."""
        for_nan, for_infinity = self.tests
        compared = self.before((v for pair in self._compared() for v in pair), _is_pointwise)
        nan = self.before([*for_nan, *for_infinity]) | compared

        # A NaN also comes of infinities. Behind a softmax, only those of a mask are looked for.
        met = (x for v in self._near(for_nan) if _may_cancel(v) for x in self.sources[v])
        return nan, self._masked() | self.before([*for_infinity, *met], self._may_be_infinite)

    def untested_needs(self) -> set[Value]:
        """Find the values in which the largest float, for an infinity, would change a result."""
        masked = self.before(self.graph.outputs, self.masks.__contains__)
        return masked | self._before_logarithms() | self._overflowing_masks()

    def _before_logarithms(self) -> set[Value]:
        """The logarithm of the largest float is only 88, which would pass for a result."""
        logs = {node.output: node.input for node in self.nodes if self._flattens(node)}
        if not logs:
            return set()
        made = self.masks | self.after(value for value in self.poles if value not in logs)
        shown = [logs[v] for v in self.before(self.graph.outputs, _is_pointwise) if v in logs]
        found = self.before(logs.values(), made.__contains__)
        found |= self.before(shown, self.after(self.graph.inputs).__contains__)
        return found | {log for log, x in logs.items() if x in found}

    def _flattens(self, node: Node[Any]) -> bool:
        if node.op == _POW:
            low, high = self.bounds[node.operands[1]]
            return low < _FLAT_POWER and high > -_FLAT_POWER and self.is_unbounded(node.input)
        return node.op == ops.log and self.bounds[node.input].high == math.inf

    def _overflowing_masks(self) -> set[Value]:
        """Two masks of the lowest float add up to an infinity, which a softmax tells from one."""
        if not (scores := _scores(self.sources)):
            return set()
        finite = _closure(self.stored - self.masks, self.readers, _is_pointwise)
        either = finite | self.masks
        sums = (n for n in self.nodes if n.op in (ops.add, ops.sub) and n.output in finite)
        met = self.after(node.output for node in sums if either.issuperset(node.operands))
        return self.before(scores, (met | self.masks).__contains__) if met else set()

    def tested_extremes(self) -> list[Node[Any]]:
        """Find each maximum or minimum of many numbers whose own result is tested for NaN."""
        alone = self.before(self.tests[0], _has_one_source)
        makers = (value.producer for value in alone if value.producer)
        kinds = (n for n in makers if isinstance(n.op, ops.Pool | ops.Reduce))
        return sorted((n for n in kinds if n.op.kind in ("max", "min")), key=self.nodes.index)

    def unrounded(self, has_float_inputs: bool) -> tuple[set[Value], list[Node[Any]]]:
        """Find the values that stay floats for a test, and the layers that would round one away."""
        tested = [*self.tests[0], *self.tests[1]]
        if not tested:
            return set(), []
        near, masked = self._near(tested), self._masked()
        kept = self.before(tested, lambda value: value in near and not _is_layer(value))
        kept |= {v for v in self.before(tested) if masked.intersection(_scores([v]))} | masked
        starts = [v for v in self.graph.inputs if has_float_inputs or v in kept]
        roots = (n for n in self.nodes if n.op in (ops.log, ops.sqrt, ops.rsqrt, _POW))
        starts += (node.output for node in roots if self.bounds[node.input].low < 0)
        reached = _closure([*starts, *self.masks, *self.poles], self.readers, near.__contains__)
        layers = (node for node in self.nodes if _is_layer(node.output))
        return kept, [node for node in layers if not reached.isdisjoint(node.outputs)]

    def _may_be_infinite(self, value: Value) -> bool:
        op = value.producer and value.producer.op
        return self.is_unbounded(value) and not isinstance(op, ops.Recurrent | ops.Bidirectional)


def _edges(node: Node[Any]) -> Iterator[tuple[Value, Value]]:
    op = node.op
    if not op.graphs:
        yield from ((x, y) for x in node.data_operands for y in node.outputs)
    for body in op.graphs:
        yield from zip(node.operands[isinstance(op, ops.If) :], body.inputs)
        yield from zip(body.outputs, node.outputs)
    if isinstance(op, ops.Loop):
        yield from zip(op.body.outputs[: op.carried], op.body.inputs)
        yield from zip(node.operands[: op.carried], node.outputs)


def _is_extreme(value: Value) -> bool:
    """Say whether comparing with this value tells the largest float from an infinity."""
    while value.producer and isinstance(value.producer.op, ops.Broadcast | ops.Reshape):
        value = value.producer.input
    data = value.data
    return data is not None and bool((np.abs(data) >= np.finfo(data.dtype).max).any())


def _may_cancel(value: Value) -> bool:
    """Say whether the node that makes a value can turn an infinity into NaN."""
    node = value.producer
    if not node or node.op.moves_only or node.op.graphs or isinstance(node.op, ops.Cast | ops.Clip):
        return False
    known = [x.data for x in node.operands if x.data is not None]
    is_affine = node.op in (ops.add, ops.sub, ops.mul, ops.div) and bool(known)
    return not (is_affine and np.isfinite(known[0]).all() and known[0].all())
