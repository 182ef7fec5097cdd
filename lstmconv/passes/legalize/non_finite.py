"""Lets NaN and infinity reach the operators that test for them, where kernels would lose them.

Only the nodes in which one of them matters are changed, so other models stay as they are.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import Problem
from lstmconv.ir import Inputs, Model, Node, OpKey, Value, transform
from lstmconv.ops import Binary, Unary
from lstmconv.passes.float_flow import FloatFlow
from lstmconv.passes.target import Target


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
    if node.op == ops.log:
        # With AVX-512 it overflows near the largest float, so such numbers are divided first.
        is_huge = ops.less(float(np.finfo(x.dtype).max) / 4, x)
        divided = ops.add(node.op(ops.mul(x, 0.25)), math.log(4))
        return ops.where(ops.less(x, math.inf), ops.where(is_huge, divided, node.op(x)), x)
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


SATURATING: Sequence[OpKey] = (
    *Binary.variants("add sub mul div"),
    *ops.Reduce.variants("max min"),
    ops.Dense,
    ops.Conv,
    ops.Pool,
)
"""TFLite's and NNAPI's kernels for these ops give the largest float for an infinity."""


def undefined_tests(model: Model) -> Iterator[Problem]:
    why = "this result is tested for NaN, and whether a runtime keeps one depends on its place"
    for node in FloatFlow(model.graph).tested_extremes():
        yield Problem(why, node.place, "test this operator's input for NaN, and not its result")


def keep_non_finite(model: Model, target: Target) -> Model:
    """Return the same model if it needs no change."""
    flow = FloatFlow(model.graph)
    nan, infinite = flow.needs()
    infinite |= flow.untested_needs() if target.loses_infinity.find(ops.add) else set()
    remedies = {
        node: remedy
        for values, table in ((infinite, target.loses_infinity), (nan, target.loses_nan))
        for value in values
        if (node := value.producer) and (remedy := table.find(node.op))
    }

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return [remedies[node](node, [v for v in inputs if v])] if node in remedies else None

    return model.with_graph(transform(model.graph, visit)) if remedies else model
