"""Measure how much an output varies with the inputs. Its constant part is not signal."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from lstmconv.ir import Array

_MIN_ROWS = 8
"""With fewer rows an element may stay constant by chance, so all elements are pooled."""


@dataclass(frozen=True)
class Signal:
    variation: Array | float
    """This holds each element's range of values, over all calls and dynamic axes."""
    power: float
    """This is the mean variance of the elements."""
    contrast: float = 0
    """The variance of the elements' own means."""
    column_powers: Array | None = None
    """The power at each position of the last axis, if there were enough rows to measure it."""

    @classmethod
    def of(cls, blocks: Iterable[Array], shape: Sequence[object]) -> "Signal":
        """Measure one output over stacks of calls. `shape` holds an int for each fixed axis."""
        fixed = [size if isinstance(size, int) else 1 for size in shape or (1,)]
        by_width: dict[int, _Moments] = {}
        seen: set[int] = set()
        for block in (each for each in blocks if each.size):
            distinct = {hash(call.tobytes()): k for k, call in enumerate(block)}
            if new := [k for key, k in distinct.items() if key not in seen]:
                rows = _as_rows(np.nan_to_num(block[new], posinf=0, neginf=0, copy=False), fixed)
                moments, earlier = _Moments.of(rows), by_width.get(rows.shape[1])
                by_width[rows.shape[1]] = earlier.joined(moments) if earlier else moments
                seen.update(distinct)
        if not by_width:
            return cls(math.inf, 0)
        own = by_width.get(math.prod(fixed))
        if not own or own.rows < _MIN_ROWS or len(by_width) > 1:
            count, mean, variance, low, high = reduce(
                _Moments.joined, map(_Moments.pooled, by_width.values())
            )
            if count < _MIN_ROWS // 2:
                return cls(math.inf, float(variance + mean**2))
            return cls(float(high - low), float(variance))
        powers = own.variance.reshape(-1, fixed[-1])
        variation = (own.high - own.low).reshape(fixed)
        return cls(variation, float(powers.mean()), float(own.mean.var()), powers.mean(0))

    def snr_db(self, noise: float, with_contrast: bool = False) -> float:
        """`noise` is the mean square of the errors."""
        power = self.power + self.contrast * with_contrast
        with np.errstate(all="ignore"):
            return float(10 * np.log10(power / np.float64(noise))) if noise else math.inf

    def worst_column_db(self, noise: Array) -> float:
        """Return the lowest SNR among the columns that vary, given the noise of each."""
        if (powers := self.column_powers) is None or powers.shape != noise.shape:
            return math.inf
        with np.errstate(all="ignore"):
            decibels = 10 * np.log10(powers / noise)
        return float(decibels.min(initial=math.inf, where=(powers > 0) & (noise > 0)))


class _Moments(NamedTuple):
    """These describe each column of some rows."""

    rows: int
    mean: Any
    variance: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, rows: Array) -> "_Moments":
        return cls(len(rows), rows.mean(0), rows.var(0), rows.min(0), rows.max(0))

    def joined(self, other: "_Moments") -> "_Moments":
        share, gap = other.rows / (self.rows + other.rows), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        ends = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _Moments(self.rows + other.rows, self.mean + share * gap, variance, *ends)

    def pooled(self) -> "_Moments":
        """Take all the columns as one."""
        variance, count = self.variance.mean() + self.mean.var(), self.rows * len(self.mean)
        return _Moments(count, self.mean.mean(), variance, self.low.min(), self.high.max())


def _as_rows(block: Array, fixed: Sequence[int]) -> Array:
    """Reshape to one column for each element of the fixed axes, or to one if those differ."""
    kept = [axis for axis, size in enumerate(fixed, 1) if size != 1]
    if block.ndim != 1 + len(fixed) or any(block.shape[axis] != fixed[axis - 1] for axis in kept):
        return block.reshape(-1, 1)
    return np.moveaxis(block, kept, range(-len(kept), 0)).reshape(-1, math.prod(fixed))
