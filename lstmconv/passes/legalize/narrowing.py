"""Prepares a model's int64 arithmetic for a target that computes it in int32.

Sums and products wrap round, so their low 32 bits are right whatever their size. Only a reader of
the whole number, such as a comparison, needs one that fits. Where the bounds do not show that it
does, the same arithmetic in float32 gives its high bits. If that is too coarse, it is refused.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.ir import (
    BOOL,
    F32,
    I32,
    I64,
    AsSize,
    Graph,
    Inputs,
    Model,
    Node,
    Op,
    OpTable,
    Replacement,
    TensorType,
    Uses,
    Value,
    constant,
    dims,
    rule,
    transform,
)
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Binary, Reduce, Unary
from lstmconv.ops.elementwise import COMPARISONS
from lstmconv.passes.bounds import LARGEST_SIZE, Bounds, Interval
from lstmconv.passes.legalize.decompositions.elementwise import power_by_products
from lstmconv.passes.legalize.decompositions.reduction import divided_sum
from lstmconv.passes.legalize.decompositions.registry import DECOMPOSITIONS
from lstmconv.passes.legalize.element_types import computed_in
from lstmconv.passes.simplify import simplify
from lstmconv.passes.target import Target

_INT32 = Interval.of(I32)
_HINT = "do this step outside the model, or cast to int32 before it if its numbers fit"
_WRAP = 2.0**32
_EXACT = 1 << 23
_ROUNDING = 2.0**-24
_QUOTIENTS = ("div", "floor_div")
_floor = Unary("floor")


@dataclass(frozen=True)
class _Unproved(Op):
    """Stands for a result that cannot be narrowed. It is refused only if it is still needed."""

    result: TensorType
    problem: Problem

    folds = False

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.result


class _Estimate(NamedTuple):
    """An integer, computed in float32."""

    value: Value
    error: float
    """It is off by no more than this."""
    exact_to: float
    """It is exact up to this magnitude, and off only by rounding beyond."""


def fit_to_int32(model: Model, target: Target, diagnostics: Diagnostics) -> Model:
    """Afterwards, the model gives the same results if each int64 in it is cut to 32 bits."""

    @rule(Reduce, Binary)
    def spell_out(node: Node[Any], uses: Uses) -> Replacement:
        """A mean holds a sum, and a fixed power holds products."""
        kind = node.op.kind if node.output.dtype == I64 else ""
        if kind == "pow" and ops.uniform_value(node.operands[1]) is not None:
            return power_by_products(node, target)
        return divided_sum(node.op, node.input) if kind == "mean" else None

    model = simplify(model, [spell_out])
    narrowing = _Narrowing(model.graph, target, diagnostics)
    graph = transform(model.graph, narrowing.visit)
    names = [f"output {port.name!r}" for port in model.outputs]
    names += (f"state {state.name!r}" for state in model.states)
    outputs = tuple(map(narrowing.port, model.graph.outputs, graph.outputs, names))
    graph = Graph(graph.inputs, outputs)
    problems = [node.op.problem for node in graph.find(_Unproved)]
    for state in model.states:
        if not narrowing.fits(initial := constant(state.initial)):
            problems.append(narrowing.problem(initial, f"state {state.name!r}"))
    if problems:
        raise UnsupportedError.of(problems)
    return model.with_graph(graph)


def without_int64_kernel(node: Node[Any], target: Target) -> Replacement:
    """Use the int32 kernel if the numbers are shown to fit it, or else no kernel of this op."""
    x = next(iter(node.data_operands), None)
    if not x or x.dtype != I64 or x.type.quantization or not target.has(node.op, I32):
        return None
    bounds = Bounds.behind(node.output)
    if all(bounds[value].within(_INT32) for value in (*node.data_operands, node.output)):
        return computed_in(I32, node)
    lacking = replace(target, kernels=OpTable())
    results = (decompose(node, lacking) for decompose in DECOMPOSITIONS.matches(node.op))
    return next(filter(None, results), None)


def _kind(node: Node[Any]) -> str:
    return getattr(node.op, "kind", "")


def _wraps(node: Node[Any]) -> bool:
    """Say whether the low bits of the result depend only on those of the operands."""
    is_linear = node.op.moves_only or isinstance(node.op, ops.CumSum | ops.MatMul)
    return is_linear or _kind(node) in ("add", "sub", "mul", "neg", "sum", "prod")


def _cut(x: Value) -> Value:
    """Give the low 32 bits of a float, where a cast would saturate."""
    turns = _floor(ops.add(ops.mul(_floor(ops.mul(x, 2 / _WRAP)), 0.5), 0.5))
    return ops.cast(ops.sub(x, ops.mul(turns, _WRAP)), I32)


def _truncated(x: Value, may_be_negative: bool) -> Value:
    if x.producer and x.producer.op in map(Unary, ("floor", "ceil", "round")):
        return x
    return ops.where(ops.less(x, 0), Unary("ceil")(x), _floor(x)) if may_be_negative else _floor(x)


class _Narrowing:
    """Its methods take the old graph's values, and give those of the new one."""

    def __init__(self, graph: Graph, target: Target, diagnostics: Diagnostics) -> None:
        self.target, self.diagnostics = target, diagnostics
        given = [*graph.inputs, *(v for node in graph.find(ops.Opaque) for v in node.outputs)]
        given += (node.output for node in graph.find(AsSize))  # `_saturated` makes these fit
        self.bounds = Bounds(graph, {value: _INT32 for value in given if value.dtype == I64})
        self.new: dict[Value, Value] = {}
        self.estimates: dict[Value, _Estimate] = {}
        """These are of the values that do not fit, and of those that follow from them."""

    def fits(self, value: Value) -> bool:
        is_wide = value.dtype == I64 and not value.type.quantization
        return not is_wide or self.bounds[value].within(_INT32)

    def problem(self, value: Value, place: str) -> Problem:
        extreme = max(self.bounds[value], key=abs)
        why = f"{self.target.name} has no int64 arithmetic, and a value may reach {int(extreme)}"
        return Problem(f"{why}, which does not fit int32", place, _HINT)

    def visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        self.new.update((old, new) for old, new in zip(node.inputs, inputs) if old and new)
        op, result = node.op, node.output
        wide = [value for value in node.data_operands if not self.fits(value)]
        if isinstance(op, AsSize) and wide and node.input.contents is None:
            return op.apply(self._saturated(node.input, node.place))
        if op.graphs or isinstance(op, AsSize | ops.Recurrent):  # a length must be on its axis
            return None
        follows = wide or not self.fits(result) or not self.estimates.keys().isdisjoint(node.inputs)
        if isinstance(op, ops.Cast) and node.input.type.is_float and follows:
            real = ops.cast(self.new[node.input], F32)
            whole = _truncated(real, self.bounds[node.input].low < 0)
            self.estimates[result] = _Estimate(whole, 0, _EXACT)
            return [ops.cast(_cut(whole), I64)]
        if result.dtype == I64 and follows:
            self._follow(node)
        if isinstance(op, ops.Pad) and result.dtype == I64:
            return replace(op, value=(int(op.value) + 2**31) % 2**32 - 2**31).apply(*inputs)
        if _wraps(node) or not follows:
            return None
        reads_high_bits = wide or op == ops.absolute
        if exact := self._in_floats(node) or (reads_high_bits and self._in_parts(node)):
            return [ops.cast(exact, result.dtype)]
        if not wide and (self.fits(result) or not node.operands or _kind(node) in _QUOTIENTS):
            return None
        problem = self.problem(wide[0] if wide else result, node.place)
        return [_Unproved(value.type, problem)(*filter(None, inputs)) for value in node.outputs]

    def port(self, old: Value, new: Value, place: str) -> Value:
        """A count that outgrows its port makes the call fail. Any other number must fit."""
        if self.fits(old):
            return new
        self.new[old] = new
        is_count = all(map(self._counts, ancestors([old], self.fits)))
        if not (old.producer and is_count and self._is_close(old)):
            return _Unproved(new.type, self.problem(old, place))(new)
        text = f"a call fails if {place} does not fit int32"
        self.diagnostics.note("range-assumed", text, place)
        gap = ops.absolute(ops.sub(self._estimate(old).value, ops.cast(self._low(old), F32)))
        wrapped = _floor(ops.mul(gap, 2 / _WRAP))
        if self.target.has(ops.floor_divide, F32):  # it fails on a divisor of 0
            zero = ops.floor_divide(0, ops.relu(ops.sub(1, wrapped)))
        else:
            zero = ops.Gather(0).unfolded(constant([0], F32), ops.cast(wrapped, I32))
        return ops.add(new, ops.cast(zero, I64))

    def _saturated(self, value: Value, place: str) -> Value:
        """A position that does not fit lies beyond every axis, so only its sign matters."""
        if not self._is_close(value):
            return _Unproved(value.type, self.problem(value, place))(self.new[value])
        estimate = self._estimate(value).value
        is_near = ops.less(ops.absolute(estimate), 1.5 * LARGEST_SIZE)
        far = ops.cast(ops.Clip(-LARGEST_SIZE, LARGEST_SIZE)(estimate), I32)
        return ops.cast(ops.where(is_near, self._low(value), far), I64)

    def _is_close(self, value: Value) -> bool:
        """Say whether the estimate shows if a value has wrapped round."""
        estimate = self._estimate(value)
        return estimate.exact_to > _EXACT / 2 or estimate.error + self._rounding(value) < 2**29

    def _counts(self, node: Node[Any]) -> bool:
        """A count is a rounded float, or a sum or a small multiple of numbers that fit."""
        if isinstance(node.op, ops.Pad):
            return _INT32.low <= node.op.value <= _INT32.high
        is_small = node.op != ops.mul or self.bounds[node.output].magnitude <= 2**40
        return is_small and all(value.producer or self.fits(value) for value in node.operands)

    def _low(self, value: Value) -> Value:
        return ops.cast(self.new[value], I32)

    def _rounding(self, value: Value) -> float:
        return self.bounds[value].magnitude * _ROUNDING

    def _estimate(self, value: Value) -> _Estimate:
        if value in self.estimates:
            return self.estimates[value]
        size, cast = self.bounds[value].magnitude, ops.cast(self.new[value], F32)
        if self.fits(value) or value.data is not None:
            return _Estimate(cast, size * _ROUNDING * (size > _EXACT), _EXACT)
        return _Estimate(cast, math.inf, -1)

    def _follow(self, node: Node[Any]) -> None:
        """Repeat a node on the estimates of its operands."""
        op, result, data = node.op, node.output, node.data_operands
        if (
            data
            and all(value.dtype == I64 for value in data)
            and (accuracy := self._accuracy(node))
        ):
            found = op(
                *(self._estimate(v).value if v in data else self.new[v] for v in node.operands)
            )
            if op == ops.div:
                found = _truncated(found, any(self.bounds[value].low < 0 for value in data))
            rounds = not op.moves_only or isinstance(op, ops.Pad)
            error = accuracy[0] + self._rounding(result) * rounds
            self.estimates[result] = _Estimate(found, error, accuracy[1])

    def _accuracy(self, node: Node[Any]) -> tuple[float, float] | None:
        """Give the error that an estimate inherits, and the magnitude up to which it is exact."""
        op, data = node.op, node.data_operands
        kind, sizes = _kind(node), [self.bounds[value].magnitude for value in data]
        errors = [self._estimate(value).error for value in data]
        exact_to = min(self._estimate(value).exact_to for value in data)
        if op.moves_only or kind in ("neg", "abs", "minimum", "maximum", "min", "max"):
            return None if op.finds_positions else (max(errors), exact_to)
        if self.bounds[node.output] == Interval.of(I64):  # the source itself may wrap round
            return None
        if kind in ("add", "sub"):
            return sum(errors), exact_to - min(sizes)
        if kind == "mul":
            return errors[0] * sizes[1] + errors[1] * sizes[0], exact_to
        if kind in _QUOTIENTS and self.fits(data[1]) and errors[1] <= self._rounding(data[1]):
            least = 1 if self.bounds[data[1]].has_zero else min(map(abs, self.bounds[data[1]]))
            return (errors[0] + self._rounding(data[0])) / least + 1, exact_to // (
                sizes[1] or 1
            ) - 1
        if isinstance(op, ops.CumSum) or (isinstance(op, Reduce) and kind == "sum"):
            shape = node.input.shape
            count = self.bounds.size(dims.product(shape[a] for a in op.core_axes(shape))).high
            error = count * (errors[0] + count * sizes[0] * _ROUNDING)
            return error, exact_to if self.bounds[node.input].low >= 0 else -1
        return None

    def _in_floats(self, node: Node[Any]) -> Value | None:
        """Use the estimates alone, where they are exact for all the numbers that matter."""
        op, result = node.op, node.output
        if result in self.estimates:
            found = self.estimates[result]
            return found.value if self.bounds[result].magnitude < found.exact_to else None
        if not node.operands or node.input.dtype != I64:
            return None
        if isinstance(op, ops.Cast) and result.dtype in (BOOL, F32):
            found = self._estimate(node.input)
            return found.value if found.exact_to > _EXACT / 2 else None
        if isinstance(op, Binary) and op.kind in COMPARISONS:
            a, b = map(self._estimate, node.operands)
            size = min(self.bounds[value].magnitude for value in node.operands)
            return op(a.value, b.value) if size < min(a.exact_to, b.exact_to) else None
        return None

    def _in_parts(self, node: Node[Any]) -> Value | None:
        """Put the result together from the low bits and the estimates of the operands."""
        op, kind = node.op, _kind(node)
        if not isinstance(op, ops.Cast | Binary | Unary):
            return None
        lows, estimates = [*map(self._low, node.operands)], [*map(self._estimate, node.operands)]
        error = sum(each.error for each in estimates) + 3 * sum(map(self._rounding, node.operands))
        if isinstance(op, ops.Cast) and op.dtype.kind in "iu":
            return lows[0]
        divisor = ops.uniform_value(node.operands[-1]) or 0
        if kind == "mod" and 0 < divisor < 2**31 and not _WRAP % divisor:
            return op(*lows)
        if not error < 2**31 - 2**28:
            return None
        if not isinstance(op, Binary):
            whole = _whole(lows[0], estimates[0].value)
            if kind == "abs":
                return ops.where(ops.less(whole, 0), ops.neg(lows[0]), lows[0])
            return op(whole)
        (a, b), (x, y) = lows, (each.value for each in estimates)
        if kind in COMPARISONS:
            return op(_whole(ops.sub(a, b), ops.sub(x, y)), 0)
        if kind in ("minimum", "maximum"):
            is_less = ops.less(_whole(ops.sub(a, b), ops.sub(x, y)), 0)
            return ops.where(is_less, *((a, b) if kind == "minimum" else (b, a)))
        span = self.bounds[node.operands[1]]
        if kind not in (*_QUOTIENTS, "mod") or span.low < 0 or span.high > 2**27:
            return None
        rough = _cut(_floor(ops.div(x, ops.cast(b, F32))))
        rest = ops.sub(a, ops.mul(rough, b))
        if kind == "mod":
            return op(rest, b)
        if kind == "div":
            is_negative = ops.cast(ops.less(_whole(a, x), 0), I32)
            rest = ops.add(rest, ops.mul(is_negative, ops.sub(b, 1)))
        return ops.add(rough, ops.floor_divide(rest, b))


def _whole(low: Value, estimate: Value) -> Value:
    """Give the float that is nearest to an integer. It is 0 only if the integer is."""
    real = ops.cast(low, F32)
    turns = _floor(ops.add(ops.mul(ops.sub(estimate, real), 1 / _WRAP), 0.5))
    return ops.add(real, ops.mul(turns, _WRAP))
