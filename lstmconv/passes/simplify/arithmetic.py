"""Drops arithmetic that does nothing, and folds arithmetic into the op before it."""

import math
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, Node, Op, Quantization, Replacement, Uses, Value, constant, rule
from lstmconv.ops import (
    Binary,
    Broadcast,
    Cast,
    Clip,
    Dense,
    Dequantize,
    MatMul,
    Reduce,
    Transpose,
    Unary,
    Weighted,
    Where,
)
from lstmconv.ops.quantized import Rounded

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "and": True, "or": False}
_COMMUTATIVE = {"add", "mul", "and", "or", "maximum", "minimum"}
_OPPOSITE = {"equal": "not_equal", "not_equal": "equal"}


def _orders(node: Node[Binary]) -> list[tuple[Value, Value]]:
    a, b = node.operands
    return [(a, b), (b, a)] if node.op.kind in _COMMUTATIVE else [(a, b)]


def _with_number(value: Value, kind: str) -> tuple[Value, float] | None:
    """Return (x, number) if `value` is `kind(x, number)` and has the shape of x."""
    node = value.made_by(Binary)
    for x, other in _orders(node) if node and node.op.kind == kind else ():
        if x.shape == value.shape and (number := ops.uniform_value(other)) is not None:
            return x, number
    return None


@rule(Binary)
def drop_neutral(node: Node[Binary], uses: Uses) -> Replacement:
    kind, result = node.op.kind, node.output
    x, number = _with_number(result, kind) or (None, None)
    if kind == "mul" and number == 0 and not result.type.is_float:
        return ops.zeros(result.shape, result.dtype)
    return x if kind in _NEUTRAL and number == _NEUTRAL[kind] else None


@rule(Binary)
def use_simpler_op(node: Node[Binary], uses: Uses) -> Replacement:
    found = _with_number(node.output, node.op.kind)
    if not found or not node.output.type.is_float:
        return None
    x, number = found
    match node.op.kind, number:
        case "pow", 2:
            return ops.mul(x, x)
        case "pow", 0.5:
            return ops.sqrt(x)
        case "maximum", _ if math.isfinite(number):
            return Clip(low=number)(x)
        case "minimum", _ if math.isfinite(number):
            return Clip(high=number)(x)
    return None


@rule(Binary)
def find_gelu(node: Node[Binary], uses: Uses) -> Replacement:
    """Match x * (erf(x / sqrt(2)) + 1), which is twice the GELU, as exporters spell it out."""
    for x, other in _orders(node) if node.op.kind == "mul" else ():
        shifted = _with_number(other, "add")
        erf = shifted[0].made_by(Unary) if shifted and shifted[1] == 1 else None
        scaled = _with_number(erf.input, "div") if erf and erf.op.kind == "erf" else None
        if scaled and scaled[0] is x and math.isclose(scaled[1], math.sqrt(2), rel_tol=1e-7):
            return ops.mul(Unary("gelu")(x), 2)
    return None


@rule(Binary)
def merge_powers_of_two(node: Node[Binary], uses: Uses) -> Replacement:
    outer = _with_number(node.output, "mul")
    inner = outer and _with_number(outer[0], "mul")
    return inner[0] if outer and inner and {outer[1], inner[1]} == {2, 0.5} else None


@rule(Clip)
def merge_clips(node: Node[Clip], uses: Uses) -> Replacement:
    """Merge two one-sided clips. A two-sided one stays, as it may be a cell clip before a ReLU."""
    first = node.input.made_by(Clip)
    if not first or any(math.isfinite(op.high - op.low) for op in (first.op, node.op)):
        return None
    if _is_opposite(first.op, first.input.made_by(Clip)):
        return None  # those two are merged first
    merged = Clip(max(first.op.low, node.op.low), min(first.op.high, node.op.high))
    return merged(first.input) if merged.low <= merged.high else None


def _is_opposite(op: Clip, other: Node[Clip] | None) -> bool:
    ends = (op.low - other.op.low, op.high - other.op.high) if other else (0,)
    return all(map(math.isinf, ends))


@rule(Unary)
def invert_comparison(node: Node[Unary], uses: Uses) -> Replacement:
    test = node.input.made_by(Binary)
    if node.op.kind == "not" and test and test.op.kind in _OPPOSITE:
        return Binary(_OPPOSITE[test.op.kind])(*test.inputs)
    return None


@rule(Unary)
def fold_negation(node: Node[Unary], uses: Uses) -> Replacement:
    stored = node.input.made_by(Dequantize)
    if node.op.kind == "neg" and stored and (data := stored.input.data) is not None:
        q = stored.input.type.quantization
        if not q or (not any(q.zero_points) and data.min() > np.iinfo(data.dtype).min < 0):
            return ops.dequantize(constant(-data, q=q))
    return None


@rule(Cast)
def skip_lossless_cast(node: Node[Cast], uses: Uses) -> Replacement:
    first = node.input.made_by(Cast)
    lossless = first and np.can_cast(first.input.dtype, first.op.dtype)
    return node.op(first.input) if first and lossless else None


@rule(Where)
def drop_constant_where(node: Node[Where], uses: Uses) -> Replacement:
    condition, a, b = node.operands
    decided = ops.uniform_value(condition)
    return None if decided is None else ops.broadcast(a if decided else b, node.output.shape)


@rule(Binary)
def broadcast_implicitly(node: Node[Binary], uses: Uses) -> Replacement:
    for index, value in enumerate(node.operands):
        expanded, other = value.made_by(Broadcast), node.operands[1 - index]
        if expanded and other is not value and other.shape == node.output.shape:
            return node.op(*(expanded.input if each is value else each for each in node.operands))
    return None


@rule(Reduce)
def drop_trivial_reduction(node: Node[Reduce], uses: Uses) -> Replacement:
    trivial = all(node.input.shape[axis] == 1 for axis in node.op.axes)
    return ops.reshape(node.input, node.output.shape) if trivial else None


@rule(MatMul)
def dense_for_matrix(node: Node[MatMul], uses: Uses) -> Replacement:
    x, matrix = node.operands
    transposes_freely = ops.is_constant(matrix) or matrix.made_by(Transpose)
    if matrix.rank == 2 and x.type.is_float and transposes_freely:
        return ops.dense(x, ops.transpose(matrix, (1, 0)))
    return None


def _channel_vector(value: Value, layer: Node[Any]) -> Value | None:
    channels = layer.output.shape[-1]
    if not ops.is_constant(value) or value.rank > layer.output.rank:
        return None
    if value.data is not None and value.type.size == 1:
        return ops.broadcast(ops.reshape(value, ()), [channels])
    is_vector = value.shape[-1:] == (value.type.size,) == (channels,)
    return ops.reshape(value, [channels]) if is_vector else None


@rule(Binary)
def fold_into_layer(node: Node[Binary], uses: Uses) -> Replacement:
    """Fold a constant bias or factor for each channel into a dense layer or a convolution."""
    for result, other in _orders(node) if node.op.kind in ("add", "mul") else ():
        layer: Node[Op] | None = result.producer
        if not layer or not isinstance(layer.op, Weighted) or uses[result] > 1:
            continue
        x, weights, bias = layer.inputs
        vector = _channel_vector(other, layer)
        if not vector or not weights:
            continue
        if node.op.kind == "add" and not bias:
            return layer.op(x, weights, vector)
        if result.dtype != F32 or any(v and v.data is None for v in (bias, vector)):
            continue
        if node.op.kind == "add":
            return layer.op(x, weights, ops.add(bias, vector))
        if weights.data is not None and uses[weights] == 1:
            column = ops.reshape(vector, vector.shape + (1,) * (weights.rank - 1))
            return layer.op(x, ops.mul(weights, column), bias and ops.mul(bias, vector))
    return None


@rule(Binary)
def fold_into_scales(node: Node[Binary], uses: Uses) -> Replacement:
    """Fold a positive factor for each row of a hybrid dense layer into that row's scale."""
    result, other = node.operands
    layer = result.made_by(Dense) if node.op.kind == "mul" and uses[result] == 1 else None
    if not layer or not layer.input.made_by(Rounded):
        return None
    x, _, bias = layer.inputs
    stored, vector = layer.operands[1].made_by(Dequantize), _channel_vector(other, layer)
    q = stored and stored.input.type.quantization
    if not stored or not q or q.axis is not None or q.zero_point or not vector:
        return None
    if stored.input.data is None or vector.data is None:
        return None
    scales = vector.data * F32.type(q.scale)
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    weights = ops.dequantize(constant(stored.input.data, q=Quantization.of(scales, 0, 0)))
    return layer.op(x, weights, bias and ops.mul(bias, vector))


TIDY_RULES = (drop_neutral, skip_lossless_cast, drop_constant_where, fold_into_layer)
RULES = (
    *TIDY_RULES,
    use_simpler_op,
    find_gelu,
    merge_powers_of_two,
    merge_clips,
    invert_comparison,
    fold_negation,
    broadcast_implicitly,
    drop_trivial_reduction,
    dense_for_matrix,
    fold_into_scales,
)
