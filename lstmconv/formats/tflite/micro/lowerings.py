"""Rewrites the integer operators that TFLite Micro halts on, or that CMSIS-NN miscomputes.

The interpreter that verifies a file has neither assertions nor CMSIS-NN, so it shows none of these.
"""

import math
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.formats.tflite.rules.layers import POINTWISE
from lstmconv.ir import I8, I16, Node, Quantization, Replacement, Uses, Value, dims, rule
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.legalize.decompositions.layers import is_depthwise
from lstmconv.passes.quantize.fusion import quantizer_of, requantized

_MAX_GATE_SCALE = 2.5
"""A 16-bit LOGISTIC or TANH asserts that its input's scale is below 8/3."""


def on_rows(node: Node[Any]) -> Value:
    x = node.input
    source = reshape.input if (reshape := x.made_by(ops.Reshape)) else x
    rows = ops.reshape(source, (dims.product(x.shape[:-1]), x.shape[-1]))
    return ops.reshape(node.op(rows, *node.inputs[1:]), node.output.shape)


@rule(Quantized)
def _dense_on_rows(node: Node[Quantized], uses: Uses) -> Replacement:
    """CMSIS-NN's int8 dense layer halts on a result that is no matrix."""
    halts = isinstance(node.op.inner, ops.Dense) and node.input.dtype == I8 and node.input.rank > 2
    return on_rows(node) if halts else None


@rule(Quantized)
def _dense_by_conv(node: Node[Quantized], uses: Uses) -> Replacement:
    """Its 16x8 dense layer takes one scale of weights, and its convolution one for each row."""
    if not isinstance(node.op.inner, ops.Dense) or node.input.dtype != I16:
        return None
    x, weights = node.operands[:2]
    if not weights.type.is_per_channel:
        return None
    conv = replace(node.op, inner=POINTWISE)
    image = ops.reshape(x, (1, 1, dims.product(x.shape[:-1]), x.shape[-1]))
    filters = ops.reshape(weights, (weights.shape[0], 1, 1, x.shape[-1]))
    return ops.reshape(conv(image, filters, node.inputs[2]), node.output.shape)


@rule(Quantized)
def _conv_by_groups(node: Node[Quantized], uses: Uses) -> Replacement:
    """Its 16x8 convolution ignores groups."""
    conv, x = node.op.inner, node.input
    if not isinstance(conv, ops.Conv) or conv.groups == 1 or x.dtype != I16:
        return None
    if is_depthwise(Node(conv, node.inputs, [node.output.type])):
        return None
    parts = [
        ops.split(value, axis, conv.groups) if value else [None] * conv.groups
        for value, axis in zip(node.inputs, (-1, 0, 0))
    ]
    single = replace(node.op, inner=replace(conv, groups=1))
    return ops.concat([single(*each) for each in zip(*parts)], -1)


@rule(Quantized)
def _refine_gate_input(node: Node[Quantized], uses: Uses) -> Replacement:
    """Halving the scale is exact, but for inputs at which these functions have long saturated."""
    if node.op.inner not in (ops.sigmoid, ops.tanh) or node.input.dtype != I16:
        return None
    scale = quantizer_of(node.input).quantization.scale
    if scale <= _MAX_GATE_SCALE:
        return None
    finer = Quantization.of(scale / 2 ** math.ceil(math.log2(scale / _MAX_GATE_SCALE)))
    return node.op(requantized(node.input, ops.Quantize(I16, finer)))


RULES = (_dense_on_rows, _dense_by_conv, _conv_by_groups, _refine_gate_input)
