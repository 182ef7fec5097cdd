"""Runs an op in another element type, for a target that lacks the kernel for its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import (
    BOOL,
    F16,
    F32,
    I32,
    AsSize,
    DType,
    Node,
    Replacement,
    Value,
    constant,
)
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.quantize.fusion import quantizer_of
from lstmconv.passes.quantize.qdq import on_reals

_HALF = 1 << 16
_CONVERSIONS = (ops.Cast, ops.Quantize, ops.Dequantize, Quantized, AsSize)


def widened(node: Node[Any]) -> Replacement:
    """Run the node in a type that holds all its values. Integers wrap round on the way back."""
    x = next(iter(node.data_operands), None)
    if x is None or node.op.graphs or isinstance(node.op, _CONVERSIONS):
        return None
    if x.type.quantization:
        return moved_in_floats(node) if node.op.moves_only and x.dtype.itemsize < 4 else None
    if x.dtype == F16:
        return computed_in(F32, node)
    if x.dtype.itemsize > 2 or (x.dtype == BOOL and isinstance(node.op, ops.Where)):
        return None
    in_floats = node.op.moves_only or x.dtype == BOOL
    return computed_in(F32 if in_floats else I32, node)


def as_last_resort(node: Node[Any]) -> Replacement:
    """Move int32 elements in floats, which takes many operators."""
    x = next(iter(node.data_operands), None)
    is_moved = x and x.dtype == I32 and not x.type.quantization and node.op.moves_only
    return moved_in_floats(node) if is_moved else None


def moved_in_floats(node: Node[Any]) -> Value:
    """Run an op that only moves elements in float32, in a way that loses nothing."""
    if node.output.type.quantization:
        reals = (ops.dequantize(v) if v in node.data_operands else v for v in node.operands)
        return quantizer_of(node.output)(on_reals(node)(*reals))
    return _moved_in_halves(node) if node.output.dtype == I32 else computed_in(F32, node)[0]


def computed_in(dtype: DType, node: Node[Any]) -> list[Value]:
    inputs = enumerate(node.inputs)
    results = node.op.apply(
        *(v if k in node.op.selectors else v and ops.cast(v, dtype) for k, v in inputs)
    )
    return [ops.cast(new, old.dtype) for new, old in zip(results, node.outputs)]


def _moved_in_halves(node: Node[Any]) -> Value:
    """Move each 16-bit half of an int32 separately, as float32 holds those exactly."""

    def moved(half: Callable[[Value], Value]) -> Value:
        op = node.op
        if isinstance(op, ops.Pad):
            op = replace(op, value=ops.uniform_value(half(constant(op.value, I32))) or 0)
        inputs = (
            v if k in op.selectors else ops.cast(half(v), F32) for k, v in enumerate(node.operands)
        )
        return ops.cast(op(*inputs), I32)

    high, low = moved(lambda x: ops.floor_divide(x, _HALF)), moved(lambda x: ops.mod(x, _HALF))
    return ops.add(ops.mul(high, _HALF), low)
