"""Lets NaN and infinity reach the operators that test for them, where kernels would lose them.

Only the nodes before such a test are changed, so other models stay as they are.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Inputs, Model, Node, OpKey, Value, transform
from lstmconv.ops import Binary, Unary
from lstmconv.ops.elementwise import COMPARISONS
from lstmconv.passes.bounds import Bounds
from lstmconv.passes.target import Target

Follows = Callable[[Value], object]

_LOG = Unary("log")


def _is_number(x: Value) -> Value:
    return ops.less_equal(-math.inf, x)


def _passing_nan(result: Value, operands: Iterable[Value]) -> Value:
    unknown = (x for x in operands if x.data is None or np.isnan(x.data).any())
    return reduce(lambda y, x: ops.where(_is_number(x), y, x), unknown, result)


def with_nan_passed(node: Node[Any], operands: Sequence[Value]) -> Value:
    return _passing_nan(node.op(*operands), operands)


def with_ends_mended(node: Node[Unary], operands: Sequence[Value]) -> Value:
    """XNNPACK's logarithm of infinity or NaN is 88, and its reciprocal root of 0 is NaN."""
    (x,) = operands
    if node.op == _LOG:
        return ops.where(ops.less(x, math.inf), node.op(x), x)
    return ops.where(ops.equal(x, 0), math.inf, node.op(x))


def by_choice(node: Node[ops.Clip], operands: Sequence[Value]) -> Value:
    (x,), low, high = operands, node.op.low, node.op.high
    x = x if low == -math.inf else ops.where(ops.less(x, low), low, x)
    return x if high == math.inf else ops.where(ops.less(high, x), high, x)


def _scaled(x: Value, factor: float) -> Value:
    """Multiply by a positive factor. A leaky ReLU does that for one sign, and never saturates."""
    return ops.prelu(ops.neg(ops.prelu(ops.neg(x), factor)), factor)


def in_halves(node: Node[Any], operands: Sequence[Value]) -> Value:
    """Compute half the result and double it, which turns the largest float back into infinity."""
    if node.op in (ops.add, ops.sub):
        halved = {0, 1}
    else:
        halved = {int(node.op == ops.mul and operands[1].data is not None), 2}
    halves = [_scaled(x, 0.5) if k in halved else x for k, x in enumerate(operands)]
    absent = [None] * (len(node.inputs) - len(halves))
    return _scaled(node.op(*halves, *absent), 2)


def with_nan_pooled(node: Node[ops.Pool], operands: Sequence[Value]) -> Value:
    """XNNPACK's pools give an infinity for NaN, so the places of NaN are pooled too."""
    (x,) = operands
    count = node.op(ops.cast(ops.logical_not(_is_number(x)), x.dtype))
    return ops.where(ops.less(0, count), math.nan, in_halves(node, operands))


SATURATING: Sequence[OpKey] = (*Binary.variants("add sub mul div"), ops.Dense, ops.Conv, ops.Pool)
"""TFLite's and NNAPI's kernels for these ops give the largest float for an infinity."""


def keep_non_finite(model: Model, target: Target) -> Model:
    """Return the same model if it needs no change."""
    flow = _Flow(model.graph)
    nan, infinite = flow.needs()
    infinite |= flow.before_logarithms() if target.loses_infinity.find(ops.add) else set()
    remedies = {
        node: remedy
        for values, table in ((infinite, target.loses_infinity), (nan, target.loses_nan))
        for value in values
        if (node := value.producer) and (remedy := table.find(node.op))
    }

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return [remedies[node](node, [v for v in inputs if v])] if node in remedies else None

    return model.with_graph(transform(model.graph, visit)) if remedies else model


def _is_pointwise(value: Value) -> bool:
    """Say whether a value is no layer's result, in which infinities of both signs would meet."""
    op = value.producer and value.producer.op
    return (
        not op or op.moves_only or bool(op.graphs) or isinstance(op, ops.Elementwise | ops.Reduce)
    )


def _closure(start: Iterable[Value], edges: dict[Value, list[Value]], test: Follows) -> set[Value]:
    found, pending = set(), list(start)
    while pending:
        value = pending.pop()
        if value not in found and value.type.is_float and test(value):
            found.add(value)
            pending += edges.get(value, ())
    return found


class _Flow:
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
    def made_infinite(self) -> set[Value]:
        """These may be infinite for ordinary inputs: they follow from a mask, or from a pole."""
        stored = (v for node in self.nodes for v in node.operands if v.data is not None)
        return self.after([*stored, *(node.output for node in self.nodes if self._is_pole(node))])

    def _is_pole(self, node: Node[Any]) -> bool:
        if isinstance(node.op, ops.Pad):
            return math.isinf(node.op.value)
        at = {ops.div: 1, _LOG: 0, ops.rsqrt: 0, Binary("pow"): 0}.get(node.op)
        return at is not None and self.bounds[node.operands[at]].has_zero

    def needs(self) -> tuple[set[Value], set[Value]]:
        """Find the values in which a NaN matters, and those in which an infinity does."""
        tests = [
            node.operands
            for node in self.nodes
            if isinstance(node.op, Binary) and node.op.kind in COMPARISONS
            if node.input.type.is_float
        ]
        for_nan = [a for a, b in tests if a is b]
        for_infinity = [a for pair in tests for a, b in (pair, pair[::-1]) if _is_extreme(b)]
        compared = self.before((value for pair in tests for value in pair), _is_pointwise)
        nan = self.before([*for_nan, *for_infinity]) | compared

        # A NaN also comes of infinities. Behind a softmax, only those of a mask are looked for.
        near = self.before(for_nan, lambda value: not value.made_by(ops.Softmax))
        for_infinity += (x for value in near if _may_cancel(value) for x in self.sources[value])
        scores = [
            x for v in self.before(for_nan) if v.made_by(ops.Softmax) for x in self.sources[v]
        ]
        masked = self.before(scores, lambda value: value in self.made_infinite)

        return nan, masked | self.before(for_infinity, self._may_be_infinite)

    def before_logarithms(self) -> set[Value]:
        """Find where an infinity is on its way to an output, through a logarithm.

        The logarithm of the largest float is only 88, which would pass for a result.
        """
        shown = self.before(self.graph.outputs, _is_pointwise)
        logs = [value for value in shown if value.producer and value.producer.op == _LOG]
        logs = [value for value in logs if self.bounds[value].high == math.inf]
        if not logs:
            return set()
        poles = (node.output for node in self.nodes if node.op != _LOG and self._is_pole(node))
        return self.before(logs, self.after([*self.graph.inputs, *poles]).__contains__)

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
