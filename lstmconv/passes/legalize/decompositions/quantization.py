"""Conversions between real and quantized numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I16, Node, Quantization, Replacement, Value, constant
from lstmconv.ops import Dequantize, Quantize
from lstmconv.ops.quantized import Rounded
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import always_decomposes
from lstmconv.passes.legalize.element_types import moved_in_floats


@always_decomposes(Dequantize)
def _dequantize_by_arithmetic(node: Node[Dequantize]) -> Value:
    x, q = node.input, node.input.type.quantization
    if x.data is not None:
        return ops.expanded(node.output)
    if q is None:
        return ops.cast(x, F32)
    scales, zero_points = (constant(array, F32) for array in q.arrays(x.rank))
    if made := x.made_by(Quantize):
        steps = ops.add(ops.Unary("round")(ops.div(ops.cast(made.input, F32), scales)), zero_points)
        stored = ops.Clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)(steps)
    else:
        stored = ops.cast(x, F32)
    return ops.mul(ops.sub(stored, zero_points), scales)


@always_decomposes(Rounded)
def skip_rounding(node: Node[Rounded]) -> Replacement:
    """Drop the rounding. Only hybrid kernels round their inputs, and none absorbed this node."""
    return node.input


def scales(text: str, holds: Callable[[Value, Quantization], object]) -> Condition:
    """Return a condition on how the input of a `Dequantize` is quantized."""

    def is_met(node: Node[Dequantize]) -> object:
        q = node.input.type.quantization
        return q is None or holds(node.input, q)

    return Condition(text, is_met, _dequantize_by_arithmetic)


ONE_SCALE = scales("it has one scale", lambda x, q: q.axis is None)


def _is_centered(node: Node[Any]) -> bool:
    q = node.output.type.quantization
    return not q or node.output.dtype != I16 or not any(q.zero_points)


SAME_SCALE = Condition(
    "it keeps the scale", lambda node: node.input.type.quantization == node.output.type.quantization
)
CENTERED = Condition("its 16-bit zero point is 0", _is_centered, moved_in_floats)
