"""The sigmoid and tanh of the 16-bit kernels. Results are Q0.15: 1 is 2**15.

There are two families. LiteRT's and Android's LSTMs evaluate gemmlowp's series. TFLite Micro's
LSTM, and the LOGISTIC and TANH operators everywhere, interpolate in a table.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import numpy as np

from lstmconv.ir import I16, I64, Array
from lstmconv.ops.quantized.fixed_point import saturate, shift_away, shift_up

Kind = Literal["sigmoid", "tanh"]
Function = Callable[[Array], Any]
ONE = 2**15 - 1
_EVERY_INT16 = np.arange(2**16, dtype=np.uint16).view(I16).astype(I64)


def _times(a: Any, b: Any) -> Any:
    return saturate(shift_up(a * b, 15), I16)


def _fixed(real: float, fraction_bits: int = 15) -> int:
    return round(math.ldexp(real, fraction_bits))


def _exp_of_negative(x: Array, fraction_bits: int) -> Any:
    """Compute exp(x) for x <= 0: a Taylor series for the low bits, and a factor for each other."""
    quarter = 1 << fraction_bits - 2
    last = (x & quarter - 1) - quarter
    offset = (last << 15 - fraction_bits) + _fixed(1 / 8)
    square = _times(offset, offset)
    higher = shift_away(_times(square, square), 2) + _times(square, offset)
    series = offset + shift_away(_times(higher, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = saturate(centre + _times(centre, series), I16)
    for power in range(-2, min(15 - fraction_bits, 5)):
        factor = _fixed(math.exp(-(2**power)))
        result = np.where((last - x) >> fraction_bits + power & 1, _times(result, factor), result)
    return np.where(x == 0, ONE, np.where(x < -32 << fraction_bits, 0, result))


def _two_over_one_plus(x: Array) -> Any:
    """Compute 2 / (1 + x) in Q2.13, by three steps of Newton's method."""
    half = shift_away(x + ONE, 1)
    result = _fixed(48 / 17, 13) + _times(half, _fixed(-32 / 17, 13))
    for _ in range(3):
        result = result + saturate(_times(result, _fixed(1, 13) - _times(half, result)) << 2, I16)
    return result


@cache
def by_series(kind: Kind, fraction_bits: int = 12) -> Function:
    x = _EVERY_INT16
    if kind == "sigmoid":
        upper = saturate(_two_over_one_plus(_exp_of_negative(-abs(x), fraction_bits)) << 1, I16)
        table = np.select([x > 0, x < 0], [upper, ONE - upper], _fixed(1 / 2))
    else:
        quotient = _two_over_one_plus(_exp_of_negative(-abs(x), fraction_bits - 1))
        table = np.sign(x) * saturate((quotient - _fixed(1, 13)) << 2, I16)
    return table.take  # type: ignore[no-any-return]


@cache
def _knots() -> Array:
    """Return sigmoid(k / 24) in Q0.16, each raised by half of its chord's error."""
    knot, middle, following = (
        2**16 / (1 + np.exp((-np.arange(255) - k / 2) / 24)) for k in range(3)
    )
    raised = knot + (middle - (knot + following) / 2) / 2
    return np.append(np.round(raised), 2**16 - 1).astype(I64)


def by_table(kind: Kind, scale: float = 2**-12) -> Function:
    """Return the function for inputs of this scale. The table is indexed in steps of 2**-12 / 3."""
    fraction, exponent = math.frexp(scale * 3 * 2**12)
    shift = max(15 - exponent, 0)
    factor = int(math.ldexp(fraction, exponent + shift))
    bits, top = (9, ONE << 10) if kind == "sigmoid" else (8, 2**16 - 1 << 8)
    knots = _knots()

    def evaluate(x: Array) -> Any:
        position = shift_up(x * factor, min(shift, 62))
        index, rest = np.divmod(np.abs(position), 1 << bits)
        inside = np.minimum(index, 254)
        chord = (knots[inside] << bits) + rest * (knots[inside + 1] - knots[inside])
        upper = np.where(index > 254, top, chord)
        if kind == "tanh":
            return np.sign(position) * shift_up(upper - 2**23, 8)
        return np.where(position >= 0, shift_up(upper, 10), 2**15 - shift_up(upper, 10))

    return evaluate
