"""Finds the least and the greatest number that each value can hold, by interval arithmetic.

The bounds hold for every input on which the model does not fail. They say nothing about NaN.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import AsSize, DataSymbol, Dim, DType, Graph, Node, OpTable, Sizes, Value, dims
from lstmconv.ops import Binary, Reduce, Unary
from lstmconv.ops.elementwise import UNARY

LARGEST_SIZE = 1 << 30
"""No axis is longer than this, and no loop makes more trips."""


class Interval(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, dtype: DType) -> "Interval":
        if dtype.kind in "iu":
            return cls(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return cls(0, 1) if dtype.kind == "b" else _UNBOUNDED

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high


_UNBOUNDED, _ZERO, _UNIT = Interval(-math.inf, math.inf), Interval(0, 0), Interval(-1, 1)


def _hull(*parts: Iterable[float]) -> Interval:
    numbers = [number for part in parts for number in part]
    return _UNBOUNDED if any(map(math.isnan, numbers)) else Interval(min(numbers), max(numbers))


def _common(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), min(a.high, b.high))


def _sum(a: Interval, b: Interval) -> Interval:
    return _hull([a.low + b.low, a.high + b.high])


def _negated(a: Interval) -> Interval:
    return Interval(-a.high, -a.low)


def _absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.magnitude)


def _product(a: Interval, b: Interval) -> Interval:
    return _hull(x * y if x and y else 0 for x in a for y in b)


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(*map(max, a, b))


def _minimum(a: Interval, b: Interval) -> Interval:
    return Interval(*map(min, a, b))


def _rising(function: Callable[..., Any], a: Interval, start: float = -math.inf) -> Interval:
    with np.errstate(all="ignore"):
        return _hull(function(np.maximum(np.array(a, float), start)).tolist())


_FORMULAS: dict[str, Callable[..., Interval]] = {
    "add": _sum,
    "sub": lambda a, b: _sum(a, _negated(b)),
    "neg": _negated,
    "abs": _absolute,
    "maximum": _maximum,
    "minimum": _minimum,
    "prelu": lambda x, slope: _hull(x, _product(x, slope)),
    **dict.fromkeys(("sin", "cos", "sign"), lambda a: _UNIT),
    **{
        kind: partial(_rising, UNARY[kind])
        for kind in ("ceil", "floor", "round", "exp", "sigmoid", "tanh", "erf", "atan", "softplus")
    },
    **{kind: partial(_rising, UNARY[kind], start=0) for kind in ("sqrt", "log", "rsqrt")},
}


class Bounds:
    """Maps the values of a graph, and of its bodies, to their intervals."""

    def __init__(self, graph: Graph, limits: Mapping[Value, Interval] | None = None) -> None:
        """`limits` bounds some values more tightly than the graph shows."""
        self._known: dict[object, Interval] = {}
        self._limits = dict(limits or {})
        inputs = [self[value] for value in graph.inputs]
        self._run(graph, inputs)
        for node in reversed(graph.nodes):
            self._find_limits(node)
        if self._limits != (limits or {}):
            self._run(graph, inputs)

    @classmethod
    def behind(cls, value: Value, depth: int = 16) -> "Bounds":
        """Bound a value by the nodes that are at most `depth` steps before it."""
        inputs = {value}
        for _ in range(depth):
            inputs = {x for v in inputs for x in (v.producer.operands if v.producer else [v])}
        return cls(Graph(tuple(inputs), (value,)))

    def __getitem__(self, value: Value) -> Interval:
        if value not in self._known:
            data = value.data
            if data is None:
                return self._limits.get(value) or Interval.of(value.dtype)
            self._known[value] = _hull([data.min().item(), data.max().item()] if data.size else [0])
        return self._known[value]

    def size(self, dim: Dim) -> Interval:
        if isinstance(dim, int):
            return Interval(dim, dim)
        total = _ZERO
        for atoms, factor in dim.terms:
            term = Interval(factor, factor)
            for atom in atoms:
                term = _product(term, self._atom(atom))
            total = _sum(total, term)
        return total

    def _atom(self, atom: dims.Atom) -> Interval:
        if isinstance(atom, DataSymbol) and atom.definition.axis is None:
            return self[atom.definition.value]
        if isinstance(atom, dims.Symbol):
            return self._known.get(atom, Interval(0, LARGEST_SIZE))
        left, right = self.size(atom.left), self.size(atom.right)
        if isinstance(atom, dims.Quotient):
            return _whole_quotient(left, right)
        return _minimum(left, right) if isinstance(atom, dims.Min) else _hull(left, right)

    def _find_limits(self, node: Node[Any]) -> None:
        """An index outside its table makes the model fail, as does a length beyond its sequence."""
        op = node.op
        if isinstance(op, ops.Gather):
            extent = self.size(node.input.shape[op.axis]).high
            self._limits[node.operands[1]] = Interval(-extent, extent - 1)
        elif isinstance(op, ops.Recurrent) and (o := ops.operands_of(node)).lengths:
            self._limits[o.lengths] = Interval(0, self.size(op.extents(o).steps).high)
        elif node.output in self._limits and (limit := self._limit_before(node)):
            self._limits[node.input] = _common(limit, self._limits.get(node.input, limit))

    def _limit_before(self, node: Node[Any]) -> Interval | None:
        """Limit the first operand of a node whose result is limited, and cannot have wrapped."""
        op, limit, whole = node.op, self._limits[node.output], Interval.of(node.output.dtype)
        if not node.operands or node.input.dtype.kind != "i":
            return None
        if isinstance(op, ops.Reshape | ops.Transpose | ops.Cast):
            return limit if self[node.input].within(whole) else None
        if not isinstance(op, Binary) or self[node.output] == whole:
            return None
        other = self[node.operands[1]]
        if op in (ops.div, ops.floor_divide) and other.low > 0:
            return _product(_sum(limit, _UNIT), other)
        undone = {ops.add: _negated(other), ops.sub: other}.get(op)
        return undone and _sum(limit, undone)

    def _set(self, values: Iterable[Value], intervals: Iterable[Interval]) -> None:
        for value, (low, high) in zip(values, intervals):
            whole = Interval.of(value.dtype)
            if value.type.is_float:
                largest = float(np.finfo(value.dtype).max)
                low, high = (
                    -math.inf if low < -largest else low,
                    math.inf if high > largest else high,
                )
            elif not Interval(low, high).within(whole):  # it may wrap round
                low, high = whole
            self._known[value] = _common(Interval(low, high), self._limits.get(value, whole))

    def _run(self, graph: Graph, inputs: Sequence[Interval]) -> list[Interval]:
        self._set(graph.inputs, inputs)
        for node in graph.nodes:
            self._set(node.outputs, self._results(node, [self[value] for value in node.operands]))
        return [self[value] for value in graph.outputs]

    def _results(self, node: Node[Any], given: Sequence[Interval]) -> Sequence[Interval]:
        op = node.op
        if isinstance(op, ops.Loop):
            return self._loop(op, given)
        if isinstance(op, ops.If):
            return list(map(_hull, *(self._run(graph, given[1:]) for graph in op.graphs)))
        if rule := _RULES.find(op):
            found = rule(node, self, *given)
        else:
            found = _hull(*map(self.__getitem__, node.data_operands)) if op.moves_only else None
        extents = [self.size(dim).high for value in node.operands[:1] for dim in value.shape]
        positions = Interval(0, max(extents, default=LARGEST_SIZE))
        return [
            positions if node.operands and value in node.found_positions else found or _UNBOUNDED
            for value in node.outputs
        ]

    def _loop(self, op: ops.Loop, given: Sequence[Interval]) -> list[Interval]:
        """Begin with carried values that may be anything, and narrow those that only count."""
        trips = LARGEST_SIZE if op.trips is None else self.size(op.trips).high
        self._known[op.counter] = Interval(0, max(trips - 1, 0))
        parameters, outer = op.body.inputs[: op.carried], given[op.carried :]
        results = self._run(op.body, [*(Interval.of(v.dtype) for v in parameters), *outer])
        carried = []
        for start, before, after, result in zip(given, parameters, op.body.outputs, results):
            step, others = self._change(before, after)
            counted = _sum(_hull(start, *others), _product(step, Interval(0, trips)))
            carried.append(_hull(start, counted if counted.within(result) else result))
        results = self._run(op.body, [*carried, *outer])
        return [*carried, *(_hull(rows, _ZERO) for rows in results[op.carried :])]

    def _change(self, before: Value, after: Value) -> tuple[Interval, list[Interval]]:
        """Bound what one trip adds to a carried value, and the other values that it may take."""
        node = after.producer
        if after is before:
            return _ZERO, []
        if (
            node
            and node.op in (ops.add, ops.sub)
            and before in node.operands[: 2 - (node.op == ops.sub)]
        ):
            step = self[node.operands[node.input is before]]
            return step if node.op == ops.add else _negated(step), []
        if node and isinstance(node.op, ops.Where | ops.Reshape | ops.Concat | ops.Slice):
            steps, others = zip(*(self._change(before, value) for value in node.data_operands))
            return _hull(*steps), [each for part in others for each in part]
        return _ZERO, [self[after]]


_RULES = OpTable[Callable[..., Interval | None]]()


@_RULES.register(Unary, Binary)
def _by_formula(node: Node[Any], bounds: Bounds, *given: Interval) -> Interval | None:
    return _FORMULAS[node.op.kind](*given) if node.op.kind in _FORMULAS else None


@_RULES.register(*Binary.variants("mul"))
def _multiplied(node: Node[Any], bounds: Bounds, a: Interval, b: Interval) -> Interval:
    is_square = node.input is node.operands[1]
    return _product(_absolute(a), _absolute(a)) if is_square else _product(a, b)


def _whole_quotient(a: Interval, b: Interval) -> Interval:
    if b.has_zero:
        return _hull(a, _ZERO) if b.low >= 0 else _hull(a, _negated(a))
    return _hull(q for x in a for y in b for q in (x // y, -(-x // y)))


@_RULES.register(*Binary.variants("div floor_div"))
def _divided(node: Node[Any], bounds: Bounds, a: Interval, b: Interval) -> Interval | None:
    if not node.input.type.is_float:
        return _whole_quotient(a, b)
    quotient = _UNBOUNDED if b.has_zero else _product(a, _hull(1 / y for y in b))
    return quotient if node.op == ops.div else _rising(np.floor, quotient)


@_RULES.register(*Binary.variants("mod"))
def _remainder(node: Node[Any], bounds: Bounds, a: Interval, b: Interval) -> Interval:
    return _hull(b, _ZERO)


@_RULES.register(*Binary.variants("pow"))
def _power(node: Node[Any], bounds: Bounds, a: Interval, b: Interval) -> Interval | None:
    if b.low < 0 and node.input.type.is_float:
        return None
    largest = _rising(lambda x: x ** max(b.high, 0), Interval(1, max(a.magnitude, 1))).high
    return Interval(0 if a.low >= 0 else -largest, largest)


@_RULES.register(ops.Clip)
def _clipped(node: Node[ops.Clip], bounds: Bounds, x: Interval) -> Interval:
    return _hull(min(max(end, node.op.low), node.op.high) for end in x)


@_RULES.register(ops.Cast)
def _converted(node: Node[ops.Cast], bounds: Bounds, x: Interval) -> Interval:
    if node.op.dtype.kind == "b":
        return _UNBOUNDED
    if node.input.type.is_float and node.op.dtype.kind != "f":
        # No format says what a float beyond int64 becomes, so there is room left to add to it.
        rounded = _product(x, Interval(1 - 2**-20, 1 + 2**-20))
        return _hull(int(min(max(end, -(2**62)), 2**62)) for end in rounded)
    return x


@_RULES.register(ops.Dequantize)
def _dequantized(node: Node[Any], bounds: Bounds, x: Interval) -> Interval:
    q = node.input.type.quantization
    return _product(_sum(x, _negated(_hull(q.zero_points))), _hull(q.scales)) if q else x


@_RULES.register(ops.Pad)
def _padded(node: Node[ops.Pad], bounds: Bounds, x: Interval) -> Interval:
    return _hull(x, [node.op.value if node.input.type.is_float else int(node.op.value)])


@_RULES.register(Reduce, ops.CumSum)
def _reduced(node: Node[Any], bounds: Bounds, x: Interval) -> Interval | None:
    kind, shape = getattr(node.op, "kind", "sum"), node.input.shape
    if kind == "prod":
        return _hull(x, [x.low if x.low >= 0 else -1, 0, 1]) if x.within(_UNIT) else None
    count = bounds.size(dims.product(shape[axis] for axis in node.op.core_axes(shape)))
    return _product(x, _hull(count, [1])) if kind == "sum" else x


@_RULES.register(ops.ScatterReduce)
def _scattered(node: Node[Any], bounds: Bounds, *given: Interval) -> Interval | None:
    (x, _, updates), count = given, bounds.size(node.operands[1].shape[0])
    if node.op.kind == "sum":
        return _sum(x, _product(updates, _hull(count, _ZERO)))
    return None if node.op.kind == "prod" else _hull(x, updates)


@_RULES.register(ops.Dense, ops.Conv, ops.MatMul)
def _sum_of_products(node: Node[Any], bounds: Bounds, *given: Interval) -> Interval:
    x, weights, *bias = given
    shape = node.operands[1].shape
    count = bounds.size(shape[-2] if isinstance(node.op, ops.MatMul) else dims.product(shape[1:]))
    return _sum(_product(_hull(_product(x, weights), _ZERO), count), _hull(_ZERO, *bias))


@_RULES.register(ops.Recurrent)
def _recurrent(node: Node[ops.Recurrent], bounds: Bounds, *given: Interval) -> Interval | None:
    """A state that tanh and sigmoid update grows by at most 1 in each step."""
    o = ops.operands_of(node)
    if o.projection or not set(node.op.activations) <= {ops.SIGMOID, ops.TANH}:
        return None
    steps = bounds.size(node.op.extents(o).steps).high if isinstance(node.op, ops.Lstm) else 1
    return _sum(_hull(_ZERO, *(bounds[v] for v in (o.h, o.c) if v)), Interval(-steps, steps))


_RULES.register(AsSize, ops.TopK, ops.Pool)(lambda node, bounds, x: x)
_RULES.register(Sizes)(lambda node, bounds: _hull(_ZERO, *map(bounds.size, node.op.dims)))
_RULES.register(ops.Iota)(lambda node, bounds: _hull(_ZERO, bounds.size(node.op.count)))
_RULES.register(*ops.Softmax.variants("plain"))(lambda node, bounds, x: Interval(0, 1))
