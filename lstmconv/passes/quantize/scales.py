"""Choose scales, and round weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, F64, I8, I16, Array, DType, Quantization, Value, constant
from lstmconv.ops import Quantize
from lstmconv.ops.quantization import real_values

HEADROOM = 2
"""An int16 range is doubled, to leave room for values beyond those that calibration saw."""
_GUMBEL_SCALE = 0.78
"""Extremes grow by this many of their standard deviations for each factor of e more samples."""
_USUAL_SAMPLES = 500
_MIN_SCALE = 2.0**-30
_MIN_DAMPING = 0.01
MAX_COMPENSATION = 2
"""A weight may end this many steps from its nearest integer, to make up for its neighbours."""


@dataclass(frozen=True)
class Range:
    """A range that always includes 0, which must be exact for padding and for fresh state."""

    low: float = 0
    high: float = 0

    @classmethod
    def of(cls, x: Array) -> Self:
        low, high = float(x.min(initial=0)), float(x.max(initial=0))
        if math.isfinite(high - low):
            return cls(low, high)
        finite = np.isfinite(x)
        return cls(float(x.min(initial=0, where=finite)), float(x.max(initial=0, where=finite)))

    @classmethod
    def expected(cls, blocks: Sequence["Range"], samples: int) -> Self:
        """Estimate the range of future samples. Few or scattered samples make it wider."""
        tail = max(1, _GUMBEL_SCALE * math.log(_USUAL_SAMPLES / samples))
        lows, highs = np.array([(each.low, each.high) for each in blocks]).T
        low, high = lows.min() - tail * lows.std(), highs.max() + tail * highs.std()
        return cls(float(low), float(high))

    def __or__(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))

    def __and__(self, other: "Range") -> "Range":
        return Range(max(self.low, other.low), min(self.high, other.high))

    def __mul__(self, factor: float) -> "Range":
        return Range(self.low * factor, self.high * factor)

    def with_headroom(self, dtype: DType) -> Quantize:
        """Return a quantizer for a calibrated range, which later inputs may exceed."""
        if dtype == I16 and self.peak == 1:  # a mask's 1 must be exact
            return Quantize(dtype, Quantization.of(HEADROOM * 2**-15))
        return (self * HEADROOM if dtype == I16 else self).quantizer(dtype)

    @classmethod
    def held_by(cls, quantize: Quantize, margin: int = 0) -> Self:
        """Return the numbers that a quantizer holds, and `margin` more steps at each end."""
        limits = np.iinfo(quantize.dtype)
        ends = np.array([limits.min - margin, limits.max + margin])
        return cls(*map(float, real_values(ends, quantize.quantization)))

    def fits(self, quantize: Quantize) -> bool:
        return self in Range.held_by(quantize, margin=1)

    def __contains__(self, other: "Range") -> bool:
        return self.low <= other.low and other.high <= self.high

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def symmetric(self) -> "Range":
        return Range(-self.peak, self.peak)

    def quantizer(self, dtype: DType) -> Quantize:
        """Return a quantizer, symmetric for int16. An all-zero range becomes -1 to 1."""
        if not self.peak:
            return Range(-1, 1).quantizer(dtype)
        if dtype == I16 or self.low == -self.high:
            scale = max(self.peak / np.iinfo(dtype).max, _MIN_SCALE)
            return Quantize(dtype, Quantization.of(scale))
        scale = max((self.high - self.low) / 255, _MIN_SCALE)
        return Quantize(dtype, Quantization.of(scale, round(-self.low / scale) - 128))

    def binary_quantizer(self) -> Quantize:
        """Return an int16 quantizer whose scale is a power of two, so that shifts can rescale."""
        scale = 2.0 ** (math.ceil(math.log2(self.peak or 1)) - 15)
        return Quantize(I16, Quantization.of(max(scale, _MIN_SCALE)))


EVERYTHING = Range(-math.inf, math.inf)


@dataclass(frozen=True, eq=False)
class Moments:
    """The sum of the outer products of the rows that a matrix was multiplied by."""

    products: Array
    rows: int

    @classmethod
    def of(cls, x: Array) -> Self:
        rows = x.reshape(-1, x.shape[-1]).astype(F64)
        return cls(rows.T @ rows, len(rows))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.products + other.products, self.rows + other.rows)


def min_scale(bias: Array, input_scale: float, activations: DType) -> Array:
    """Return, for each row of weights, the finest scale at which its bias fits the accumulator."""
    return np.asarray(np.abs(bias) / input_scale / 2.0 ** (38 if activations == I16 else 30))


def symmetric_weights(
    data: Array,
    dtype: DType = I8,
    *,
    per_channel: bool = False,
    min_scale: float | Array = 0,
    moments: Moments | None = None,
) -> Value:
    """Quantize weights with no zero point, per tensor or per index of the first axis."""
    if not np.all(np.isfinite(data)):
        raise UnsupportedError("weights that are not finite cannot be quantized")
    largest = np.iinfo(dtype).max
    rows = data.reshape(len(data), -1).astype(F64)
    overall = np.abs(rows).max() or 1
    # A dead channel keeps a scale near the others', or its bias would not fit.
    peaks = np.maximum(np.abs(rows).max(1), overall * 2**-10)
    scales = np.maximum(peaks / largest, np.maximum(min_scale, _MIN_SCALE))
    q = Quantization.of(scales if per_channel else scales.max(), 0, 0)
    steps = rows / np.array(q.scales, F32)[:, None]
    rounded = _compensated(steps, moments, largest) if moments else np.round(steps)
    return constant(rounded.reshape(data.shape), dtype, q)


def pair_peaks(matrix: Array) -> Array:
    """Return each row's largest magnitude, of an element or of the sum of columns 2k and 2k+1."""
    wide = matrix.astype(F32)
    sums = wide[:, :-1:2] + wide[:, 1::2]
    return np.asarray(np.maximum(np.abs(wide).max(1), np.abs(sums).max(1, initial=0)))


def _compensated(steps: Array, moments: Moments, largest: int) -> Array:
    """Round a column at a time, and let the later ones make up for its error.

    Inputs that move together can stand in for each other (Frantar et al., 2022, "GPTQ"). The fewer
    rows were seen, the less their correlations are trusted.
    """
    width = steps.shape[1]
    damping = np.trace(moments.products) / width * max(_MIN_DAMPING, width / moments.rows)
    if not 0 < damping < np.inf:
        return np.round(steps)
    spread = np.linalg.cholesky(np.linalg.inv(moments.products + damping * np.eye(width)))
    columns = steps.T.copy()
    errors = np.zeros_like(columns)
    for k in range(width):
        wanted = columns[k] - spread[k, :k] @ errors[:k]
        nearest = np.round(columns[k])
        move = np.clip(np.round(wanted) - nearest, -MAX_COMPENSATION, MAX_COMPENSATION)
        columns[k] = np.clip(nearest + move, -largest, largest)
        errors[k] = (wanted - columns[k]) / spread[k, k]
    return columns.T
