"""Exact ways round the element types that NNAPI's operations lack.

No operation moves or casts booleans, and few move or reduce integers.
"""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.formats.nnapi.rules.elementwise import FloorDivide, SaturatingCast
from lstmconv.formats.nnapi.writer import MAX_RANK
from lstmconv.ir import BOOL, F32, I8, I32, U8, Node, Op, Replacement, Uses, Value, constant, rule
from lstmconv.ops import Binary, Cast, Concat, Dequantize, Pad, Reduce, Reshape, Slice, Transpose

_HALF = 1 << 16
_COMBINE = {
    "sum": ops.add,
    "mean": ops.add,
    "prod": ops.mul,
    "max": ops.maximum,
    "min": ops.minimum,
}
_floor_divide = FloorDivide()


def _is_plain(x: Value, dtype: object) -> bool:
    return x.dtype == dtype and not x.type.quantization


@rule(Cast)
def cast_flags_by_choice(node: Node[Cast], uses: Uses) -> Replacement:
    x, dtype = node.input, node.op.dtype
    if dtype == BOOL:
        return ops.not_equal(x, 0)
    return ops.where(x, constant(1, dtype), constant(0, dtype)) if x.dtype == BOOL else None


@rule(Op)
def move_flags_as_numbers(node: Node[Any], uses: Uses) -> Replacement:
    op = node.op
    if not op.moves_only or node.output.dtype != BOOL or isinstance(op, Reshape):
        return None
    if isinstance(op, ops.Where):
        condition, a, b = node.operands
        chosen = ops.logical_and(condition, a), ops.logical_and(ops.logical_not(condition), b)
        return ops.logical_or(*chosen)
    return ops.not_equal(
        op(*(ops.cast(v, F32) if v.dtype == BOOL else v for v in node.operands)), 0
    )


@rule(Concat, Transpose, Pad, Slice)
def move_integers_in_halves(node: Node[Any], uses: Uses) -> Replacement:
    """float32 holds each 16-bit half of an integer exactly."""
    op = node.op
    if not _is_plain(node.output, I32):
        return None
    if isinstance(op, Slice) and set(op.steps) == {1}:
        return None
    if isinstance(op, Transpose) and op.is_free(node.input.shape):
        return None
    highs = [_floor_divide(value, _HALF) for value in node.operands]
    lows = [ops.sub(value, ops.mul(high, _HALF)) for value, high in zip(node.operands, highs)]
    movers = [replace(op, value=k) for k in divmod(op.value, _HALF)] if isinstance(op, Pad) else []
    high, low = (
        ops.cast(move(*(ops.cast(value, F32) for value in half)), I32)
        for move, half in zip(movers or (op, op), (highs, lows))
    )
    return ops.add(ops.mul(high, _HALF), low)


@rule(Reduce)
def reduce_integers_in_pairs(node: Node[Reduce], uses: Uses) -> Replacement:
    op, x = node.op, node.input
    if x.dtype != I32:
        return None
    for axis in op.axes:
        leftovers = []
        while (extent := x.type.static_shape[axis]) > 1:
            half = extent // 2
            leftovers += [ops.narrow(x, axis, extent - 1, 1)] * (extent % 2)
            x = _COMBINE[op.kind](ops.narrow(x, axis, 0, half), ops.narrow(x, axis, half, half))
        for leftover in leftovers:
            x = _COMBINE[op.kind](x, leftover)
    if op.kind == "mean":
        x = ops.div(x, constant(node.input.type.size // x.type.size, I32))
    return ops.reshape(x, node.output.shape)


@rule(Binary)
def divide_integers(node: Node[Binary], uses: Uses) -> Replacement:
    """DIV rounds integers down, and not towards zero."""
    op, (a, b) = node.op, node.operands
    if a.dtype != I32 or op not in map(Binary, ("div", "mod", "pow")):
        return None
    if op.kind == "pow":
        return ops.cast(op(ops.cast(a, F32), ops.cast(b, F32)), I32)
    if op.kind == "mod":
        return ops.sub(a, ops.mul(_floor_divide(a, b), b))
    size = _floor_divide(ops.absolute(a), ops.absolute(b))
    return ops.where(ops.equal(ops.less(a, 0), ops.less(b, 0)), size, ops.neg(size))


@rule(Binary, Reduce, Cast, ops.MatMul, ops.Dense)
def wrap_bytes_round(node: Node[Any], uses: Uses) -> Replacement:
    """NNAPI saturates uint8, so it is computed in int32 and wrapped before it is narrowed."""
    x = node.input
    if not _is_plain(node.output, U8):
        return None
    if not isinstance(node.op, Cast):
        return ops.cast(node.op(*(value and ops.cast(value, I32) for value in node.inputs)), U8)
    return (
        SaturatingCast(U8)(Binary("mod")(x, 256))
        if x.dtype == I32 and node.op == Cast(U8)
        else None
    )


@rule(Dequantize)
def expand_odd_weights(node: Node[Dequantize], uses: Uses) -> Replacement:
    """Constants of a type that DEQUANTIZE does not take are written as floats."""
    x, q = node.input, node.input.type.quantization
    if x.data is None or not q:
        return None
    symmetric = x.dtype == I8 and not any(q.zero_points)
    taken = (x.dtype in (I8, U8) if q.axis is None else symmetric) and min(q.scales) > 0
    return None if taken and x.rank <= MAX_RANK else ops.expanded(node.output)


RULES = (
    cast_flags_by_choice,
    move_flags_as_numbers,
    move_integers_in_halves,
    reduce_integers_in_pairs,
    divide_integers,
    wrap_bytes_round,
    expand_odd_weights,
)
