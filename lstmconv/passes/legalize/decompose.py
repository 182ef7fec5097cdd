"""Ordinary ops spelled in simpler ones, for the targets that lack them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from lstmconv import ops
from lstmconv.ir import BOOL, F32, Node, Replacement, Rule, Uses, Value, constant, rule
from lstmconv.ops import Binary, Clip, Conv, CumSum, LayerNorm, Pad, Pool, Softmax, Unary, Window

# Abramowitz and Stegun's formula 7.1.26, whose error of 1.5e-7 is that of float32 rounding.
_ERF_SCALE = 0.3275911
_ERF_POLYNOMIAL = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _erf(x: Value) -> Value:
    t = ops.div(1, ops.add(ops.mul(ops.absolute(x), _ERF_SCALE), 1))
    tail = ops.mul(t, _ERF_POLYNOMIAL[0])
    for coefficient in _ERF_POLYNOMIAL[1:]:
        tail = ops.mul(ops.add(tail, coefficient), t)
    return ops.mul(Unary("sign")(x), ops.sub(1, ops.mul(tail, ops.exp(ops.neg(ops.mul(x, x))))))


def _gelu_tanh(x: Value) -> Value:
    inner = ops.mul(ops.add(ops.mul(ops.mul(x, x), 0.044715), 1), x)
    return ops.mul(x, ops.sigmoid(ops.mul(inner, 2 * math.sqrt(2 / math.pi))))


def _round(x: Value) -> Value:
    up = Unary("floor")(ops.add(x, 0.5))
    is_odd = Binary("mod")(up, 2)
    return ops.sub(up, ops.mul(ops.cast(ops.equal(ops.sub(up, x), 0.5), x.dtype), is_odd))


def _sign(x: Value) -> Value:
    return ops.sub(ops.cast(ops.less(0, x), x.dtype), ops.cast(ops.less(x, 0), x.dtype))


def _mod(a: Value, b: Value) -> Value:
    x, y = (a, b) if a.type.is_float else (ops.cast(a, F32), ops.cast(b, F32))
    return ops.cast(ops.sub(x, ops.mul(Unary("floor")(ops.div(x, y)), y)), a.dtype)


_SPELLINGS: dict[str, Callable[..., Value]] = {
    "ceil": lambda x: ops.neg(Unary("floor")(ops.neg(x))),
    "cos": lambda x: Unary("sin")(ops.add(x, math.pi / 2)),
    "elu": lambda x: ops.add(ops.relu(x), ops.sub(ops.exp(Clip(high=0)(x)), 1)),
    "erf": _erf,
    "gelu": lambda x: ops.mul(ops.mul(x, ops.add(Unary("erf")(ops.div(x, math.sqrt(2))), 1)), 0.5),
    "gelu_tanh": _gelu_tanh,
    "hard_swish": lambda x: ops.mul(x, ops.Activation("hard_sigmoid", 1 / 6, 0.5)(x)),
    "round": _round,
    "rsqrt": lambda x: ops.div(1, ops.sqrt(x)),
    "sign": _sign,
    "softplus": lambda x: ops.add(
        ops.relu(x), ops.log(ops.add(ops.exp(ops.neg(ops.absolute(x))), 1))
    ),
    "less_equal": lambda a, b: ops.logical_or(ops.less(a, b), ops.equal(a, b)),
    "mod": _mod,
    "not_equal": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "prelu": lambda x, slope: ops.add(ops.relu(x), ops.mul(Clip(high=0)(x), slope)),
}


def without(*kinds: str) -> Rule:
    """A rule that spells out these kinds of `Unary` and `Binary`."""

    @rule(Unary, Binary)
    def spell_out(node: Node[Unary | Binary], uses: Uses) -> Replacement:
        return _SPELLINGS[node.op.kind](*node.operands) if node.op.kind in kinds else None

    return spell_out


def clips_other_than(*native: Clip) -> Rule:
    @rule(Clip)
    def use_maximum_and_minimum(node: Node[Clip], uses: Uses) -> Replacement:
        x, op = node.input, node.op
        if op in native and x.type.is_float:
            return None
        x = x if op.low == -math.inf else ops.maximum(x, op.low)
        return x if op.high == math.inf else ops.minimum(x, op.high)

    return use_maximum_and_minimum


@rule(ops.Where)
def logic_for_choice(node: Node[ops.Where], uses: Uses) -> Replacement:
    """For targets that cannot choose between bools."""
    condition, a, b = node.operands
    if a.dtype != BOOL:
        return None
    return ops.logical_or(
        ops.logical_and(condition, a), ops.logical_and(ops.logical_not(condition), b)
    )


@rule(LayerNorm)
def spell_layer_norm(node: Node[LayerNorm], uses: Uses) -> Replacement:
    x, scale, bias = node.input, *node.inputs[1:]
    centered = ops.sub(x, ops.reduce("mean", x, [-1], keep=True))
    variance = ops.reduce("mean", ops.mul(centered, centered), [-1], keep=True)
    result = ops.mul(ops.div(centered, ops.sqrt(ops.add(variance, node.op.epsilon))), scale)
    return ops.add(result, bias) if bias else result


@rule(Softmax)
def softmax_on_last_axis(node: Node[Softmax], uses: Uses) -> Replacement:
    x, axis = node.input, node.op.axis
    if axis == x.rank - 1:
        return None
    return ops.move_axis(replace(node.op, axis=x.rank - 1)(ops.move_axis(x, axis, -1)), -1, axis)


@rule(CumSum)
def cumsum_as_product(node: Node[CumSum], uses: Uses) -> Replacement:
    x, axis = node.input, node.op.axis
    extent = x.shape[axis]
    if not isinstance(extent, int) or extent > 4096:
        return None
    rows = ops.cast(ops.move_axis(x, axis, -1), F32)
    sums = ops.dense(rows, constant(np.tri(extent), F32))
    return ops.move_axis(ops.cast(sums, x.dtype), -1, axis)


@rule(Window)
def window_in_two_dimensions(node: Node[Window], uses: Uses) -> Replacement:
    op = node.op
    if len(op.kernel) != 1:
        return None
    flat = replace(
        op,
        kernel=(1, *op.kernel),
        strides=(1, *op.strides),
        dilations=(1, *op.dilations),
        before=(0, *op.before),
        after=(0, *op.after),
    )
    widened = [ops.unsqueeze(value, 1) for value in node.operands[:2]]
    return ops.squeeze(flat(*widened, *node.inputs[2:]), 1)


@rule(Conv, Pool)
def pad_before_window(node: Node[Conv | Pool], uses: Uses) -> Replacement:
    """For targets whose windows are padded as SAME or not at all."""
    op, x = node.op, node.input
    return None if not op.is_padded or op.is_same_padded(x.shape) else padded_apart(node)


def padded_apart(node: Node[Conv | Pool]) -> Value:
    op, x = node.op, node.input
    none = (0,) * len(op.kernel)
    bare, pad = replace(op, before=none, after=none), Pad((0, *op.before, 0), (0, *op.after, 0))
    if isinstance(op, Conv):
        return bare(pad(x), *node.inputs[1:])
    if op.kind == "max":
        return bare(replace(pad, value=float(np.finfo(x.dtype).min))(x))
    ones = ops.broadcast(constant(1, x.dtype), (1, *x.shape[1:-1], 1))
    return ops.div(bare(pad(x)), bare(pad(ones)))


@rule(Pool)
def spell_dilated_pool(node: Node[Pool], uses: Uses) -> Replacement:
    """As the maximum or the mean of shifted slices."""
    op, x, shape = node.op, node.input, node.output.shape
    if max(op.dilations) == 1:
        return None
    if op.is_padded:
        return padded_apart(node)
    taps = (
        ops.Slice(
            (0, *(k * gap for k, gap in zip(place, op.dilations)), 0), shape, (1, *op.strides, 1)
        )(x)
        for place in np.ndindex(op.kernel)
    )
    total = reduce(ops.maximum if op.kind == "max" else ops.add, taps)
    return total if op.kind == "max" else ops.div(total, math.prod(op.kernel))


def is_depthwise(node: Node[Conv]) -> bool:
    return node.op.groups > 1 and node.operands[1].shape[-1] == 1


@rule(Conv)
def split_groups(node: Node[Conv], uses: Uses) -> Replacement:
    groups, (x, weights, bias) = node.op.groups, (*node.operands[:2], node.inputs[2])
    if groups == 1 or is_depthwise(node):
        return None
    biases = ops.split(bias, 0, groups) if bias else [None] * groups
    parts = zip(ops.split(x, -1, groups), ops.split(weights, 0, groups), biases)
    return ops.concat([replace(node.op, groups=1)(*part) for part in parts], -1)


def pads_other_than(*modes: str) -> Rule:
    @rule(Pad)
    def pad_with_slices(node: Node[Pad], uses: Uses) -> Replacement:
        x, op = node.input, node.op
        if op.mode == "constant" or op.mode in modes:
            return None
        for axis, (before, after) in enumerate(zip(op.before, op.after)):
            extent = x.shape[axis]
            head, tail = {
                "edge": ((0, 1, 1), (extent - 1, 1, 1)),
                "wrap": ((extent - before, before, 1), (0, after, 1)),
                "reflect": ((before, before, -1), (extent - 2, after, -1)),
                "symmetric": ((before - 1, before, -1), (extent - 1, after, -1)),
            }[op.mode]
            sides = [
                [
                    ops.broadcast(
                        ops.narrow(x, axis, *span), (*x.shape[:axis], count, *x.shape[axis + 1 :])
                    )
                ]
                if count != 0
                else []
                for span, count in ((head, before), (tail, after))
            ]
            x = ops.concat([*sides[0], x, *sides[1]], axis)
        return x

    return pad_with_slices
