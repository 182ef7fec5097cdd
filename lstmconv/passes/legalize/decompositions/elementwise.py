"""Arithmetic, activations, choices and casts."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.polynomial.chebyshev import Chebyshev, cheb2poly

from lstmconv import ops
from lstmconv.ir import BOOL, F32, F64, I32, Node, Replacement, Value, constant, dims, sizes
from lstmconv.ops import Binary, Cast, Clip, Unary, Where
from lstmconv.passes.bounds import Bounds
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import always_decomposes, decomposes
from lstmconv.passes.target import Target

# This is a minimax fit of atanh(erf(x)) / x in x squared. Erf's relative error is then 1e-7.
_ERF_POLYNOMIAL = (
    1.41892921e-07, -5.66901398e-06, 8.76397819e-05, -0.000619789343, -0.00019182719,
    0.102769055, 1.12837927,
)  # fmt: skip
# This is Abramowitz and Stegun's formula 4.4.49, for atan(x) / x in x squared. Its error is 2e-8.
_ATAN_POLYNOMIAL = (
    0.0028662257, -0.0161657367, 0.0429096138, -0.07528964, 0.1065626393, -0.1420889944,
    0.1999355085, -0.3333314528, 1,
)  # fmt: skip


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose coefficients start with that of the highest power."""
    total = constant(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        total = ops.add(ops.mul(total, x), coefficient)
    return total


def _interpolated(function: Callable[[float], float], degree: int, x: Value) -> Value:
    """Compute a smooth function of an x between 0 and 1, to the last digits of float64."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, [0, 1])
    return _polynomial(ops.sub(ops.mul(x, 2), 1), cheb2poly(series.coef)[::-1].tolist())


def _erf(x: Value) -> Value:
    """The form tanh(x * slope) keeps the digits of a small result."""

    def slope(share: float) -> float:
        size = 2 * share / (1 - 2 * share / 3)
        return math.log1p(2 * math.erf(size) / math.erfc(size)) / (2 * size)

    if x.dtype != F64:
        return ops.tanh(ops.mul(x, _polynomial(ops.mul(x, x), _ERF_POLYNOMIAL)))
    size = ops.minimum(ops.absolute(x), 6)  # from there on, the result rounds to 1
    return ops.tanh(
        ops.mul(x, _interpolated(slope, 38, ops.div(size, ops.add(ops.mul(size, 2 / 3), 2))))
    )


def _gelu_tanh(x: Value) -> Value:
    inner = ops.mul(ops.add(ops.mul(ops.mul(x, x), 0.044715), 1), x)
    return ops.mul(x, ops.sigmoid(ops.mul(inner, 2 * math.sqrt(2 / math.pi))))


def _round(x: Value) -> Value:
    up = Unary("floor")(ops.add(x, 0.5))
    is_odd = Binary("mod")(up, 2)
    return ops.sub(up, ops.mul(ops.cast(ops.equal(ops.sub(up, x), 0.5), x.dtype), is_odd))


def _sign(x: Value) -> Value:
    if x.type.is_float:  # this keeps a NaN
        return ops.where(ops.less(0, x), 1, ops.where(ops.less(x, 0), -1, x))
    return ops.sub(ops.cast(ops.less(0, x), x.dtype), ops.cast(ops.less(x, 0), x.dtype))


def _cos(x: Value) -> Value:
    """Halving is exact, where adding a quarter turn would round a large angle."""
    sine = Unary("sin")(ops.mul(x, 0.5))
    return ops.sub(1, ops.mul(ops.add(sine, sine), sine))


def _atan(x: Value) -> Value:
    size = ops.absolute(x)
    small = ops.minimum(size, ops.div(1, size))
    square = ops.mul(small, small)
    if x.dtype == F64:
        ratio = _interpolated(lambda s: math.atan(math.sqrt(s)) / math.sqrt(s), 20, square)
    else:
        ratio = _polynomial(square, _ATAN_POLYNOMIAL)
    angle = ops.mul(small, ratio)
    return ops.mul(_sign(x), ops.where(ops.less(1, size), ops.sub(math.pi / 2, angle), angle))


def _atan2(y: Value, x: Value) -> Value:
    def is_negative(v: Value) -> Value:
        return ops.less(ops.add(v, ops.div(1, v)), 0)  # -0 too

    angle = Unary("atan")(ops.where(ops.equal(y, 0), 0, ops.absolute(ops.div(y, x))))
    angle = ops.where(is_negative(x), ops.sub(math.pi, angle), angle)
    return ops.where(is_negative(y), ops.neg(angle), angle)


def _acos(x: Value) -> Value:
    """The roots come before the quotient, as LiteRT 1.0 takes the root of infinity for NaN."""
    return ops.mul(Unary("atan")(ops.div(ops.sqrt(ops.sub(1, x)), ops.sqrt(ops.add(x, 1)))), 2)


def _asinh(x: Value) -> Value:
    """The root is never given infinity, for which LiteRT 2.1 returns NaN."""
    size = ops.absolute(x)
    inverse = ops.div(1, ops.maximum(size, float(np.finfo(x.dtype).eps)))
    root = ops.sqrt(ops.add(ops.mul(inverse, inverse), 1))
    return ops.mul(_sign(x), ops.log1p(ops.add(size, ops.div(size, ops.add(inverse, root)))))


def _prelu(x: Value, slope: Value) -> Value:
    return ops.add(ops.relu(x), ops.mul(Clip(high=0)(x), slope))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": lambda x: ops.maximum(x, ops.neg(x)),
    "neg": lambda x: ops.mul(x, -1),
    "ceil": lambda x: ops.neg(Unary("floor")(ops.neg(x))),
    "cos": _cos,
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
    "tan": lambda x: ops.div(Unary("sin")(x), Unary("cos")(x)),
    "asin": lambda x: Unary("atan")(ops.div(x, ops.sqrt(ops.mul(ops.sub(1, x), ops.add(x, 1))))),
    "acos": _acos,
    "sinh": lambda x: ops.mul(ops.tanh(x), Unary("cosh")(x)),
    "cosh": lambda x: ops.mul(ops.add(ops.exp(x), ops.exp(ops.neg(x))), 0.5),
    "asinh": _asinh,
    "acosh": lambda x: Unary("asinh")(ops.mul(ops.sqrt(ops.sub(x, 1)), ops.sqrt(ops.add(x, 1)))),
    "atanh": lambda x: ops.mul(ops.sub(ops.log1p(x), ops.log1p(ops.neg(x))), 0.5),
    "atan2": _atan2,
    "less_equal": lambda a, b: ops.logical_or(ops.less(a, b), ops.equal(a, b)),
    "not_equal": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "prelu": _prelu,
}


@decomposes(Unary, Binary)
def by_formula(node: Node[Unary | Binary], target: Target) -> Replacement:
    formula = _FORMULAS.get(node.op.kind)
    return formula(*node.operands) if formula else None


@decomposes(*Binary.variants("minimum maximum"))
def extremum_by_choice(node: Node[Binary], target: Target) -> Replacement:
    """This is for integers only, because a comparison would lose a NaN."""
    a, b = node.operands
    if a.type.is_float or not target.has(ops.Where(), a.dtype):
        return None
    return ops.where(ops.less(a, b), *((a, b) if node.op.kind == "minimum" else (b, a)))


@decomposes(*Unary.variants("atan"))
def atan_by_atan2(node: Node[Unary], target: Target) -> Replacement:
    x, atan2 = node.input, Binary("atan2")
    return atan2(x, 1) if target.has(atan2, x.dtype) else _atan(x)


ONLY_SLOPE_BROADCASTS = Condition(
    "only the slope is broadcast",
    lambda node: node.input.shape == node.output.shape,
    lambda node: _prelu(*node.operands),
)


@decomposes(*Binary.variants("mod"))
def mod_by_division(node: Node[Binary], target: Target) -> Replacement:
    a, b = node.operands
    return ops.sub(a, ops.mul(ops.floor_divide(a, b), b))


@decomposes(*Binary.variants("div"))
def round_quotient_up(node: Node[Binary], target: Target) -> Replacement:
    """Truncate by adding 1 to the floor of a negative quotient that has a remainder."""
    a, b = node.operands
    if a.type.is_float or not any(target.has(op, a.dtype) for op in (ops.floor_divide, ops.mod)):
        return None
    floor = ops.floor_divide(a, b)
    inexact = ops.not_equal(ops.mul(floor, b), a)
    return ops.add(floor, ops.cast(ops.logical_and(inexact, ops.less(floor, 0)), a.dtype))


@decomposes(*Binary.variants("floor_div"))
def floor_divide(node: Node[Binary], target: Target) -> Replacement:
    a, b = node.operands
    if a.type.is_float:
        return Unary("floor")(ops.div(a, b))
    if target.has(ops.mod, a.dtype):
        multiple = ops.sub(a, ops.mod(a, b))
        has_division = target.has(ops.div, a.dtype)
        return ops.div(multiple, b) if has_division else _divide_multiple(multiple, b, near=a)
    if not target.has(ops.div, a.dtype):
        return None
    quotient = ops.div(a, b)
    rest = ops.sub(a, ops.mul(quotient, b))
    too_high = ops.less(ops.mul(Unary("sign")(rest), Unary("sign")(b)), 0)
    return ops.sub(quotient, ops.cast(too_high, a.dtype))


def _divide_multiple(rest: Value, divisor: Value, near: Value) -> Value:
    """Divide a 64-bit multiple of the divisor exactly. Each float32 estimate adds 22 bits.

    The first is made from a number near the multiple, which itself may have wrapped round.
    """
    estimates = []
    for _ in range(3):
        ratio = ops.div(ops.cast(near, F32), ops.cast(divisor, F32))
        estimates.append(ops.cast(Unary("round")(ratio), rest.dtype))
        near = rest = ops.sub(rest, ops.mul(estimates[-1], divisor))
    return reduce(ops.add, estimates)


@decomposes(*Binary.variants("pow"))
def power_by_products(node: Node[Binary], target: Target) -> Replacement:
    x, exponent = node.operands
    number = ops.uniform_value(exponent)
    if number is not None and math.isfinite(number) and number % 1:
        return ops.broadcast(_fractional_power(x, number), node.output.shape)
    if number is None or number % 1 or (number < 0 and not x.type.is_float):
        return (_power_by_logarithm if x.type.is_float else _power_by_squaring)(x, exponent)
    result = constant(1, x.dtype)
    for bit in f"{abs(int(number)):b}":
        result = ops.mul(result, result)
        result = ops.mul(result, x) if bit == "1" else result
    return ops.broadcast(ops.div(1, result) if number < 0 else result, node.output.shape)


def _fractional_power(x: Value, exponent: float) -> Value:
    """Of the negative numbers, only infinity has such a power."""
    if Bounds.behind(x)[x].low == -math.inf:
        x = ops.where(ops.equal(x, -math.inf), math.inf, x)
    root = {0.5: ops.sqrt, -0.5: ops.rsqrt}.get(exponent)
    return root(x) if root else ops.exp(ops.mul(ops.log(x), exponent))


def _power_by_squaring(x: Value, exponent: Value) -> Value:
    """Only the powers of 0, 1 and -1 fit their type beyond its width, and those repeat."""
    width = max(8 * x.dtype.itemsize, 32)
    is_outside = ops.logical_or(ops.less(exponent, 0), ops.less(width - 1, exponent))
    rest = ops.where(is_outside, ops.add(ops.mod(exponent, 2), width - 2), exponent)
    if x.dtype.kind == "i":
        is_large = ops.logical_or(ops.less(x, -1), ops.less(1, x))
        x = ops.where(ops.logical_and(ops.less(exponent, 0), is_large), 0, x)
    result = constant(1, x.dtype)
    while width := width // 2:
        lacks_bit = ops.less(rest, width)
        result = ops.mul(ops.mul(result, result), ops.where(lacks_bit, 1, x))
        rest = ops.where(lacks_bit, rest, ops.sub(rest, width))
    return result


def _power_by_logarithm(x: Value, exponent: Value) -> Value:
    """This is C's `pow`, but for the sign of a power of -0."""
    base, fraction = ops.absolute(x), ops.less(Unary("floor")(exponent), exponent)
    size = ops.exp(ops.mul(ops.log(base), exponent))
    signed = ops.where(ops.equal(ops.mod(exponent, 2), 1), ops.neg(size), size)
    is_undefined = ops.logical_and(fraction, ops.less(-math.inf, x))
    power = ops.where(ops.less(x, 0), ops.where(is_undefined, math.nan, signed), size)
    is_unit = ops.logical_and(ops.equal(base, 1), ops.equal(ops.absolute(exponent), math.inf))
    is_one = ops.logical_or(ops.equal(exponent, 0), ops.logical_or(ops.equal(x, 1), is_unit))
    return ops.where(is_one, 1, power)


@always_decomposes(Clip)
def _clip_by_min_max(node: Node[Clip]) -> Value:
    x, op = node.input, node.op
    x = x if op.low == -math.inf else ops.maximum(x, op.low)
    return x if op.high == math.inf else ops.minimum(x, op.high)


def clips(*native: Clip) -> Condition:
    listed = " or ".join(f"{clip.low:g} to {clip.high:g}" for clip in native)
    return Condition(f"it clips from {listed}", lambda node: node.op in native, _clip_by_min_max)


@decomposes(Where)
def choose_by_arithmetic(node: Node[Where], target: Target) -> Replacement:
    condition, a, b = node.operands
    if a.dtype == BOOL:
        chosen = ops.logical_and(condition, a), ops.logical_and(ops.logical_not(condition), b)
        return ops.logical_or(*chosen)
    if a.type.is_float or a.type.quantization:
        return None if target.has(node.op, F32) else _choose_by_gathering(node, target)
    flags = ops.cast(condition, a.dtype)
    return ops.add(ops.mul(flags, a), ops.mul(ops.sub(1, flags), b))


def _choose_by_gathering(node: Node[Where], target: Target) -> Replacement:
    """Join the elements of both sides and gather them, which keeps NaN and infinity apart."""
    condition, a, b = node.operands

    def places(x: Value, first: Value) -> Value:
        for axis, size in enumerate(x.shape):
            after = x.shape[axis + 1 :]
            steps = ops.mul(ops.Iota(size)(), sizes(dims.product(after), I32))
            along = ops.reshape(steps, (size, *[1] * len(after)))
            first = first if size == 1 else ops.add(first, along)
        return first

    if not target.has(Cast(I32), BOOL):
        return None
    both = ops.concat([ops.reshape(x, [x.type.size]) for x in (a, b)], 0)
    sides = places(a, constant(0, I32)), places(b, sizes(a.type.size, I32))
    at = ops.add(ops.mul(ops.cast(condition, I32), ops.sub(*sides)), sides[1])
    return ops.Gather(0)(both, ops.broadcast(at, node.output.shape))


SAME_SHAPES = Condition(
    "its inputs have one shape",
    lambda node: all(value.shape == node.output.shape for value in node.operands),
    lambda node: node.op(*(ops.broadcast(value, node.output.shape) for value in node.operands)),
)


@decomposes(Cast)
def cast_in_steps(node: Node[Cast], target: Target) -> Replacement:
    x, dtype = node.input, node.op.dtype
    if dtype == BOOL:
        return None if x.type.quantization else ops.not_equal(x, 0)
    if x.dtype == BOOL and target.has(ops.where, F32):
        carrier = dtype if dtype == I32 and target.has(ops.where, I32) else F32
        return ops.cast(ops.where(x, constant(1, carrier), constant(0, carrier)), dtype)
    return None
