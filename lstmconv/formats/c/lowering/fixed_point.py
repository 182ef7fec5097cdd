"""Fixed-point arithmetic on graph values.

Each tensor carries the range of its integers for any input at all. Types, multipliers and shifts
are chosen from those ranges, so no sum or product can overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.c.lowering.primitives import (
    KNOTS,
    Interpolate,
    MatrixProduct,
    Product,
    Rescale,
)
from lstmconv.hints import Hint, Option
from lstmconv.ir import F64, I16, I32, I64, Array, DType, Value, constant, dims
from lstmconv.ops.quantized.fixed_point import shift_up
from lstmconv.ops.quantized.ordinary import UNBOUNDED
from lstmconv.passes.quantize.fusion import quantizer_of

UNIT = 2.0**-16
"""This is the scale of the arguments and the results of gates."""
_GOOD_ERROR = 2.0**-10
"""Wider multipliers are tried while their rounding moves a result by more steps than this."""
_MAX_ERROR = 0.25
"""The widest may move a small result by this many steps, and a large one in proportion."""
_MAX_BIAS_COST = 2**8
"""A bias may make the steps of the other rows this many times coarser."""
_WIDTHS = ((31, 31), (63, 31), (63, 62))
"""These bits for the sum and for a multiplier are tried in turn, from the fastest."""


@dataclass(frozen=True)
class Fixed:
    """Integers from `low` to `high`, each of which means scale * (integer - zero_point)."""

    value: Value
    scale: float
    low: int
    high: int
    zero_point: int = 0

    @classmethod
    def of(cls, stored: Value, scale: float | None = None) -> Fixed:
        """Take a quantized tensor, with its own scale unless another is given."""
        q, limits = quantizer_of(stored).quantization, np.iinfo(stored.dtype)
        low, high = limits.min, limits.max
        if stored.data is not None:
            low, high = int(stored.data.min()), int(stored.data.max())
        return cls(stored, q.scale if scale is None else scale, low, high, q.zero_point)

    @classmethod
    def nearest(cls, reals: Array, scale: float) -> Fixed:
        steps = np.round(np.asarray(reals, F64) / scale)
        low, high = int(steps.min()), int(steps.max())
        return cls(constant(steps, _type_for(low, high)), scale, low, high)

    @property
    def ends(self) -> tuple[int, int]:
        return self.low - self.zero_point, self.high - self.zero_point

    @property
    def reach(self) -> int:
        """Return the most steps that an element may be from 0."""
        return max(map(abs, self.ends))

    @property
    def peak(self) -> float:
        return self.reach * abs(self.scale)

    def moved(self, move: Callable[[Value], Value]) -> Fixed:
        return replace(self, value=move(self.value))

    def split(self, parts: int) -> list[Fixed]:
        return [replace(self, value=part) for part in ops.split(self.value, -1, parts)]

    def __neg__(self) -> Fixed:
        """The result is only for `added` and `quantized`, as its scale is negative."""
        return replace(self, scale=-self.scale)

    def complement(self) -> Fixed:
        """Return 1 - x."""
        return added(
            [replace(-self, zero_point=self.zero_point + round(1 / self.scale))], self.scale
        )

    def centered(self, dtype: DType | None = None) -> Fixed:
        """Subtract the zero point, and give plain integers of 32 bits or more."""
        return added([self], self.scale, dtype=dtype or _type_for(*self.ends))

    def widened(self) -> Fixed:
        """Give the int16 that the matrix kernel takes. Bytes fill its upper bits."""
        return added([self], self.scale / (128 if self.reach < 256 else 1), dtype=I16)

    def __mul__(self, other: Fixed) -> Fixed:
        a, b = (x.centered() if x.zero_point else x for x in (self, other))
        corners = [m * n for m in (a.low, a.high) for n in (b.low, b.high)]
        low, high = min(corners), max(corners)
        return Fixed(Product(_type_for(low, high))(a.value, b.value), a.scale * b.scale, low, high)

    def times(self, factors: Array, unit: float) -> Fixed:
        """Multiply by constants. The result's scale is `unit` over a power of two, so it shifts."""
        peak = float(np.abs(factors).max()) * abs(self.scale) / unit or 1
        bits = min(30, 59 - self.reach.bit_length()) - math.ceil(math.log2(peak))
        return self * Fixed.nearest(factors, unit * 2.0 ** -min(bits, 56) / self.scale)

    def sum(self, axes: Iterable[int], keep: bool = False) -> Fixed:
        axes = tuple(axes)
        count = math.prod(dims.static(self.value.shape[axis] for axis in axes))
        low, high = (count * end for end in self.ends)
        terms = self.centered(_type_for(low, high)).value
        return Fixed(ops.reduce("sum", terms, axes, keep), self.scale, low, high)

    def mean(self, axes: Iterable[int], keep: bool = False) -> Fixed:
        total = self.sum(axes, keep)
        count, kept = dims.static(x.value.type.size for x in (self, total))
        return replace(total, scale=self.scale * kept / count)

    def extreme(self, kind: str, axes: Iterable[int], keep: bool = False) -> Fixed:
        return self.centered().moved(lambda x: ops.reduce(kind, x, axes, keep))

    def reciprocal(self, bits: int, least: int) -> Fixed:
        """Return 1 / x, as 2**bits over its integers. These are known to be `least` or more."""
        value = ops.div(constant(1 << bits, I64), ops.cast(self.value, I64))
        return Fixed(value, 2.0**-bits / self.scale, 0, (1 << bits) // least)


def _type_for(low: int, high: int) -> DType:
    if max(-low, high) >= 2**63:
        raise _too_wide()
    return I32 if low >= -(2**31) and high < 2**31 else I64


def _too_wide(why: str = "its scales are too far apart for 64-bit integers") -> UnsupportedError:
    hint = Hint(
        "{}, or float32 for this layer with {}", Option("quantize", "float32"), Option("precision")
    )
    return UnsupportedError(why, hint=hint)


def _multipliers(terms: Sequence[Fixed], scale: float, zero_point: int) -> tuple[list[int], int]:
    """Return a multiplier for each term, and the shift that they share."""
    ratios = [term.scale / scale for term in terms]
    sizes = [max(-term.low, term.high) + abs(term.zero_point) for term in terms]
    total = sum(abs(ratio) * size for ratio, size in zip(ratios, sizes)) + abs(zero_point) + 1
    largest = max(map(abs, ratios)) or 1
    for sum_bits, bits in _WIDTHS:
        shift = min(sum_bits - math.frexp(total * 1.001)[1], bits - math.frexp(largest * 1.001)[1])
        found = [round(math.ldexp(ratio, shift)) for ratio in ratios]
        errors = [abs(math.ldexp(m, -shift) - r) * t.reach for m, r, t in zip(found, ratios, terms)]
        if shift >= 0 and sum(errors) <= _GOOD_ERROR:
            break
    bounds = (max(_MAX_ERROR, abs(r) * t.reach * UNIT) for r, t in zip(ratios, terms))
    if shift < 0 or any(error > bound for error, bound in zip(errors, bounds)):
        raise _too_wide()
    while shift and not any(m % 2 for m in found):
        found, shift = [m // 2 for m in found], shift - 1
    return found, shift


def _rescale(
    terms: Sequence[Fixed], scale: float, zero_point: int, dtype: DType, clip: ops.Clip
) -> tuple[Rescale, int, int]:
    """Return the op that adds and rounds the terms, and the range of its result."""
    multipliers, shift = _multipliers(terms, scale, zero_point)
    offset = (zero_point << shift) - sum(m * term.zero_point for m, term in zip(multipliers, terms))
    spans = [sorted((m * term.low, m * term.high)) for m, term in zip(multipliers, terms)]
    ends = [shift_up(sum(side) + offset, shift) for side in zip(*spans)]
    reach = sum(max(-low, high) for low, high in spans) + abs(offset) + (1 << shift >> 1)
    held = np.iinfo(dtype)
    bounds = (bound / scale + zero_point for bound in (clip.low, clip.high))
    low, high = (round(min(max(bound, held.min), held.max)) for bound in bounds)
    limits = None if low <= ends[0] and ends[1] <= high else (low, high)
    op = Rescale(tuple(multipliers), offset, shift, reach, limits, dtype)
    return op, min(max(ends[0], low), high), max(min(ends[1], high), low)


def added(
    terms: Sequence[Fixed], scale: float, clip: ops.Clip = UNBOUNDED, dtype: DType = I32
) -> Fixed:
    """Add the terms, and round their sum once. It saturates where the type ends."""
    op, low, high = _rescale(terms, scale, 0, dtype, clip)
    return Fixed(op.apply(*(term.value for term in terms))[0], scale, low, high)


def _quantizing(terms: Sequence[Fixed], result: ops.Quantize, clip: ops.Clip) -> Rescale:
    q = result.quantization
    op, _, _ = _rescale(terms, q.scale, q.zero_point, result.dtype, clip)
    return replace(op, quantization=q)


def quantized(terms: Sequence[Fixed], result: ops.Quantize, clip: ops.Clip = UNBOUNDED) -> Value:
    return _quantizing(terms, result, clip).apply(*(term.value for term in terms))[0]


def has_table(activation: ops.Activation) -> bool:
    """Say whether `activated` computes this function."""
    lowest, highest = activation.evaluate(KNOTS[[0, -1]])
    saturates = bool(lowest < UNIT and highest > 1 - UNIT)
    return activation == ops.TANH or (activation.kind in ("sigmoid", "hard_sigmoid") and saturates)


def activated(
    activation: ops.Activation, terms: Sequence[Fixed], clip: ops.Clip = UNBOUNDED, name: str = ""
) -> Fixed:
    """Apply a gate's function to the sum of the terms. tanh(x) is 2 sigmoid(2 x) - 1."""
    is_tanh = activation == ops.TANH
    function = ops.SIGMOID if is_tanh else activation
    knots, middles = function.evaluate(KNOTS), function.evaluate((KNOTS[1:] + KNOTS[:-1]) / 2)
    # Each knot moves by half of the sag of the chords beside it, which halves the largest error.
    sags = np.convolve(middles - (knots[1:] + knots[:-1]) / 2, [0.25, 0.25])
    entries = np.clip(np.round((knots + sags - 0.5) / UNIT), -32767, 32767).astype(int)
    table = Interpolate(tuple(entries.tolist()), function.kind, name or activation.kind)
    y = table(added(terms, UNIT / 2 if is_tanh else UNIT, clip).value)
    return Fixed(y, 2 * UNIT, -32767, 32767) if is_tanh else Fixed(y, UNIT, -32767, 32767, -32768)


class Matrix(NamedTuple):
    """Constant int8 weights [rows, columns] with no zero point, and the scale of each row."""

    weights: Array
    scales: Array

    @classmethod
    def of(cls, *stored: Value) -> Matrix:
        """Stack the rows of quantized constants."""
        arrays = [np.asarray(each.data).reshape(each.type.static_shape[0], -1) for each in stored]
        scales = (quantizer_of(each).quantization.scales for each in stored)
        rows = [np.broadcast_to(each, len(array)) for each, array in zip(scales, arrays)]
        return cls(np.concatenate(arrays), np.concatenate(rows))


def affine(
    products: Sequence[tuple[Fixed, Matrix]],
    bias: Any,
    unit: float = UNIT,
    saturation: float = math.inf,
    column_axes: int = 1,
) -> Fixed:
    """Add the products of widened inputs with their matrices to the real bias.

    The scale is `unit`, doubled as often as it takes for the largest possible sum to fit. A row
    that its bias holds beyond `saturation` gives just that, so it costs the others no precision.
    """
    steps = [x.scale * matrix.scales for x, matrix in products]
    sizes = (np.abs(m.weights.astype(I16)).sum(1, I64) * x.reach for x, m in products)
    swing = sum(size * step for size, step in zip(sizes, steps))
    is_free = np.abs(bias) <= swing + saturation
    bias = np.where(is_free, bias, np.copysign(saturation, bias))
    steps = [step * is_free for step in steps]
    reach = float(np.max(np.abs(bias) + swing * is_free))
    if np.abs(bias).max() > _MAX_BIAS_COST * max(unit * 2**29, np.max(swing)):
        raise _too_wide("one bias is so large that 32-bit sums would lose the other rows")
    least = max(reach * 2.0**-29, 2.001 * float(np.max(steps)), unit)
    scale = unit * 2.0 ** math.ceil(math.log2(least / unit))
    total = Fixed.nearest(bias, scale).value
    for (x, matrix), step in zip(products, steps):
        factors = constant(np.round(step / scale * 2**32), I32)
        total = MatrixProduct(column_axes)(x.value, total, constant(matrix.weights), factors)
    most = math.ceil(reach / scale) + 2**20  # roundings add up to far less than this margin
    return Fixed(total, scale, -most, most)


def finished(sums: Fixed, result: ops.Quantize, clip: ops.Clip) -> Value:
    """Quantize the result of `affine` row by row, so that the wide sums are never all in RAM."""
    node = sums.value.made_by(MatrixProduct)
    assert node
    return replace(node.op, finish=_quantizing([sums], result, clip))(*node.inputs)
