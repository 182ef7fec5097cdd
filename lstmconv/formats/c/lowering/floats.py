"""Writes the float layers in ops that the writer has rules for."""

import math
from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering import windows
from lstmconv.formats.c.lowering.primitives import MatrixProduct
from lstmconv.ir import F32, U8, Node, Replacement, Uses, Value, constant, dims, rule
from lstmconv.passes.legalize.decompositions.reduction import divided_sum, layer_norm_by_means
from lstmconv.passes.quantize.fusion import with_sign_flipped

_MAX_TERMS = 1024
"""A longer sum is taken in blocks, as rounding errors grow with each term."""


def _matrix_product(x: Value, weights: Value, bias: Value | None, axes: int = 1) -> Value | None:
    """Multiply with a kernel, if one takes these weights. Those in 8 bits stay so."""
    compact = weights.made_by(ops.Dequantize)
    stored = compact.input if compact else weights
    q, rows = stored.type.quantization, dims.static(weights.shape[:1])
    if x.dtype != F32 or stored.data is None or (q and (q.axis or stored.dtype.itemsize > 1)):
        return None
    stored = with_sign_flipped(stored) if stored.dtype == U8 else stored
    start = ops.expanded(bias) if bias else constant(np.zeros(rows, F32))
    operands = [constant(np.reshape(stored.data, (*rows, -1)))]  # type: ignore[arg-type]
    if q := stored.type.quantization:
        operands.append(constant(np.broadcast_to(q.scales, rows), F32))
        if any(q.zero_points):
            total = ops.unsqueeze(ops.reduce("sum", x, range(-axes, 0)), -1)
            start = ops.sub(
                start, ops.mul(total, constant(np.multiply(q.scales, q.zero_points), F32))
            )
    return MatrixProduct(axes)(x, start, *operands)


def _with_bias(y: Value, bias: Value | None) -> Value:
    return ops.add(y, bias) if bias else y


@rule(ops.Dense)
def dense(node: Node[ops.Dense], uses: Uses) -> Replacement:
    (x, weights, *_), bias = node.operands, node.inputs[2]
    product = _matrix_product(x, weights, bias)
    return product or _with_bias(ops.matmul(x, ops.transpose(weights, (1, 0))), bias)


@rule(ops.Conv)
def convolution(node: Node[ops.Conv], uses: Uses) -> Replacement:
    op, (x, weights, *_), bias = node.op, node.operands, node.inputs[2]
    taps = windows.windows(op, x, 0)
    if op.groups == 1 and (y := _matrix_product(taps, weights, bias, len(op.kernel) + 1)):
        return y
    terms = ops.mul(windows.by_group(op, taps), windows.filters_by_group(op, weights))
    sums = ops.reduce("sum", terms, [*windows.tap_axes(op), -1])
    return _with_bias(ops.reshape(sums, node.output.shape), bias)


@rule(ops.Binary)
def accumulate(node: Node[ops.Binary], uses: Uses) -> Replacement:
    """A product with no bias starts from what is added to it, as a cell's second product does."""
    if node.op != ops.add:
        return None
    for start, y in (node.operands, node.operands[::-1]):
        made = y.made_by(MatrixProduct)
        if made and uses[y] <= 1 and start.shape == y.shape and ops.is_zero(made.operands[1]):
            return made.op(made.input, start, *made.operands[2:])
    return None


@rule(ops.Binary)
def square(node: Node[ops.Binary], uses: Uses) -> Replacement:
    """Square by multiplying, as the C library's pow takes hundreds of instructions."""
    x, exponent = node.operands
    if node.op.kind != "pow" or x.shape != node.output.shape or ops.uniform_value(exponent) != 2:
        return None
    return ops.mul(x, x)


@rule(ops.Pool)
def pool(node: Node[ops.Pool], uses: Uses) -> Replacement:
    op, x, axes = node.op, node.input, windows.tap_axes(node.op)
    if op.kind == "max":
        return ops.reduce("max", windows.windows(op, x, -math.inf), axes)
    sums = ops.reduce("sum", windows.windows(op, x, 0), axes)
    return ops.div(sums, constant(windows.taps_inside(op, x), x.dtype))


@rule(ops.Reduce)
def long_sum(node: Node[ops.Reduce], uses: Uses) -> Replacement:
    op, x = node.op, node.input
    if op.kind == "mean":
        return divided_sum(op, x)
    sizes = dims.static(x.shape[axis] for axis in op.axes)
    if op.kind != "sum" or x.dtype != F32 or math.prod(sizes) <= _MAX_TERMS:
        return None
    if len(op.axes) > 1:
        inner = replace(op, axes=op.axes[-1:], keep=True)(x)
        return ops.reshape(replace(op, axes=op.axes[:-1])(inner), node.output.shape)
    x = ops.move_axis(x, op.axes[0], -1)
    whole, rest = ops.split(x, -1, [sizes[0] - sizes[0] % _MAX_TERMS, sizes[0] % _MAX_TERMS])
    blocks = ops.reduce("sum", ops.reshape(whole, (*x.shape[:-1], -1, _MAX_TERMS)), [-1])
    total = ops.add(ops.reduce("sum", blocks, [-1]), ops.reduce("sum", rest, [-1]))
    return ops.reshape(total, node.output.shape)


@rule(ops.Softmax)
def softmax(node: Node[ops.Softmax], uses: Uses) -> Replacement:
    axes = [node.op.axis]
    shifted = ops.sub(node.input, ops.reduce("max", node.input, axes, keep=True))
    total = ops.reduce("sum", powers := ops.exp(shifted), axes, keep=True)
    return ops.sub(shifted, ops.log(total)) if node.op.log else ops.div(powers, total)


@rule(ops.LayerNorm)
def layer_norm(node: Node[ops.LayerNorm], uses: Uses) -> Replacement:
    return layer_norm_by_means(node)


RULES = (dense, convolution, accumulate, square, pool, long_sum, softmax, layer_norm)
