"""Writes the ordinary integer ops in fixed point. Each rounds its result once."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering import fixed_point, windows
from lstmconv.formats.c.lowering.fixed_point import UNIT, Fixed, Matrix, added, quantized
from lstmconv.formats.c.lowering.primitives import Function, Lookup
from lstmconv.ir import (
    F64,
    I8,
    I32,
    I64,
    Environment,
    Node,
    OpTable,
    Replacement,
    Uses,
    Value,
    dims,
    rule,
)
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.quantize.fusion import quantizer_of

Terms = Callable[..., list[Fixed]]
"""Maps the inner op and its inputs to the terms whose sum is the real result."""
_TERMS = OpTable[Terms]()
_MAX_BIAS = 2**39
"""A 16x8 bias is stored in 64 bits, of which TFLite uses 40."""
_LOG2 = math.log(2)


@rule(Quantized)
def in_fixed_point(node: Node[Quantized], uses: Uses) -> Replacement:
    op, x = node.op, node.input
    if isinstance(op.inner, ops.Weighted):
        return _layer(node, op.inner)
    if isinstance(op.inner, ops.Unary) and x.dtype.itemsize == 1:
        every_byte = np.arange(256).astype(x.dtype)
        with np.errstate(all="ignore"):
            (table,) = op.run(node, [every_byte], Environment(rounding="nearest"))
        return Lookup(tuple(table.tolist()), op.result.dtype, op.result.quantization)(x)
    if isinstance(op.inner, ops.Softmax) and x.type.size != x.shape[op.inner.axis]:
        return _row_by_row(op, op.inner, x)
    inputs = [*map(Fixed.of, node.operands)]
    if isinstance(op.inner, ops.Clip):
        low, high = max(op.inner.low, op.activation.low), min(op.inner.high, op.activation.high)
        return quantized(inputs, op.result, ops.Clip(low, high))
    terms = _TERMS.find(op.inner) if op.inner else lambda op, unit, x: [x]
    assert terms
    return quantized(
        terms(op.inner, op.result.quantization.scale, *inputs), op.result, op.activation
    )


def _row_by_row(op: Quantized, softmax: ops.Softmax, x: Value) -> Value:
    """Take a softmax of one row at a time, as its powers take four bytes each."""
    moved, counter = ops.move_axis(x, softmax.axis, -1), ops.new_counter()
    rows = ops.reshape(moved, (-1, moved.shape[-1]))
    of_row = replace(op, inner=replace(softmax, axis=0))
    (y,) = ops.loop(counter, rows.shape[0], [], lambda _: [of_row(ops.pick(rows, 0, counter.dim))])
    return ops.move_axis(ops.reshape(y, moved.shape), -1, softmax.axis)


def _layer(node: Node[Quantized], op: ops.Weighted) -> Value:
    """Lower a dense layer or a convolution. Its bias is taken to have the scale of the sums."""
    (stored, weights, *bias), result = node.operands, node.op.result
    q, unit = quantizer_of(weights).quantization, result.quantization.scale
    x, steps = Fixed.of(stored), quantizer_of(stored).quantization.scale * np.array(q.scales, F64)

    def taps(value: Value) -> Value:
        return windows.windows(op, value, ops.zero_of(value)) if isinstance(op, ops.Conv) else value

    is_known = all(each.data is not None for each in (weights, *bias))
    is_plain = is_known and weights.dtype == I8 and not any(q.zero_points) and x.reach <= 2**15
    if is_plain and getattr(op, "groups", 1) == 1:
        x = x.moved(taps).widened()
        real_bias = bias[0].data * steps if bias else 0
        products, span = [(x, Matrix.of(weights))], unit * 2 ** (8 * result.dtype.itemsize)
        sums = fixed_point.affine(products, real_bias, unit * UNIT, span, weights.rank - 1)
        return fixed_point.finished(sums, result, node.op.activation)
    filters = Fixed.of(weights, scale=1).moved(lambda v: ops.cast(v, v.dtype))
    if isinstance(op, ops.Conv):
        x = x.moved(lambda v: windows.by_group(op, taps(v)))
        sums = (x * filters.moved(lambda v: windows.filters_by_group(op, v))).sum(
            [*windows.tap_axes(op), -1]
        )
    else:
        sums = (x.moved(lambda v: ops.unsqueeze(v, -2)) * filters).sum([-1])
    rows = sums.value.shape[node.output.rank - 1 :]  # those of a convolution are still in groups
    for each in bias:
        offset = Fixed.of(each, x.scale)
        if each.data is None and offset.reach > _MAX_BIAS:
            bounded = ops.Clip(-_MAX_BIAS, _MAX_BIAS)(ops.cast(each, I64))
            offset = Fixed(bounded, x.scale, -_MAX_BIAS, _MAX_BIAS)
        offset = offset.moved(lambda v: ops.reshape(ops.cast(v, v.dtype), rows))
        is_wide = sums.reach + offset.reach >= 2**31
        sums = added([sums, offset], x.scale, dtype=I64 if is_wide else I32)
    scales = np.broadcast_to(q.scales, weights.type.static_shape[:1]).reshape(dims.static(rows))
    y = quantized([sums.times(scales, unit)], result, node.op.activation)
    return ops.reshape(y, node.output.shape)


@_TERMS.register(*ops.Binary.variants("add sub"))
def _sum(op: ops.Binary, unit: float, a: Fixed, b: Fixed) -> list[Fixed]:
    return [a, b if op.kind == "add" else -b]


@_TERMS.register(*ops.Binary.variants("mul"))
def _product(op: ops.Binary, unit: float, a: Fixed, b: Fixed) -> list[Fixed]:
    return [a * b]


@_TERMS.register(*ops.Binary.variants("maximum minimum"))
def _extreme(op: ops.Binary, unit: float, *inputs: Fixed) -> list[Fixed]:
    a, b = (added([x], unit) for x in inputs)
    return [Fixed(op(a.value, b.value), unit, min(a.low, b.low), max(a.high, b.high))]


@_TERMS.register(*ops.Binary.variants("prelu"))
def _prelu(op: ops.Binary, unit: float, x: Fixed, slope: Fixed) -> list[Fixed]:
    return [added([x], x.scale, ops.relu), added([x], x.scale, ops.Clip(high=0)) * slope]


@_TERMS.register(*ops.Unary.variants("sigmoid tanh"))
def _activation(op: ops.Unary, unit: float, x: Fixed) -> list[Fixed]:
    return [fixed_point.activated(ops.Activation(op.kind), [x])]


@_TERMS.register(ops.MatMul)
def _matmul(op: ops.MatMul, unit: float, a: Fixed, b: Fixed) -> list[Fixed]:
    most = a.reach * b.reach * dims.static(a.value.shape[-1:])[0]
    factors = (x.centered(I32 if most < 2**31 else I64).value for x in (a, b))
    return [Fixed(op(*factors), a.scale * b.scale, -most, most)]


@_TERMS.register(ops.Reduce)
def _reduce(op: ops.Reduce, unit: float, x: Fixed) -> list[Fixed]:
    if op.kind in ("max", "min"):
        return [x.extreme(op.kind, op.axes, op.keep)]
    return [(x.mean if op.kind == "mean" else x.sum)(op.axes, op.keep)]


@_TERMS.register(ops.Pool)
def _pool(op: ops.Pool, unit: float, x: Fixed) -> list[Fixed]:
    fill, axes = x.low if op.kind == "max" else x.zero_point, windows.tap_axes(op)
    taps = x.moved(lambda v: windows.windows(op, v, fill))
    if op.kind == "max":
        return [taps.extreme("max", axes)]
    return [taps.sum(axes).times(1 / windows.taps_inside(op, x.value), unit)]


@_TERMS.register(ops.Softmax)
def _softmax(op: ops.Softmax, unit: float, x: Fixed) -> list[Fixed]:
    """Compute a softmax from powers of 2, of which the largest is 1."""
    peak = x.extreme("max", [op.axis], keep=True)
    gaps = added([peak, -x], _LOG2 * UNIT, ops.Clip(0, 30.9 * _LOG2))
    powers = Fixed(Function("exp2_of_negative")(gaps.value), 2.0**-30, 0, 2**30)
    total = powers.sum([op.axis], keep=True)
    if op.log:
        logarithm = Function("log2_of")(total.value)
        return [x, -peak, Fixed(logarithm, -_LOG2 * UNIT, 30 << 16, 63 << 16, 30 << 16)]
    return [powers * total.reciprocal(60, least=2**30)]
