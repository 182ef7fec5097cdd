"""Measure how much an output varies with the inputs. Its constant part is not signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    def of(cls, results: Sequence[Array], shape: Sequence[object]) -> "Signal":
        """Measure one output over many calls. `shape` holds an int for each fixed axis."""
        finite = [np.nan_to_num(each, posinf=0, neginf=0) for each in results if each.size]
        if not finite:
            return cls(math.inf, 0)
        distinct = {(each.shape, hash(each.tobytes())): each for each in finite}.values()
        fixed = [size if isinstance(size, int) else 1 for size in shape or (1,)]
        rows = [_as_rows(each, fixed) for each in distinct]
        is_few = sum(map(len, rows)) < _MIN_ROWS
        if is_few or any(each.shape[1] != math.prod(fixed) for each in rows):
            values = np.concatenate([each.ravel() for each in distinct])
            if values.size < _MIN_ROWS // 2:
                return cls(math.inf, float(np.square(values).mean()))
            return cls(float(np.ptp(values)), float(values.var()))
        values = np.concatenate(rows)
        powers = values.var(0).reshape(-1, fixed[-1])
        variation, contrast = np.ptp(values, 0).reshape(fixed), float(values.mean(0).var())
        return cls(variation, float(powers.mean()), contrast, powers.mean(0))

    def snr_db(self, errors: Sequence[Array], with_contrast: bool = False) -> float:
        power = self.power + self.contrast * with_contrast
        with np.errstate(all="ignore"):
            noise = np.float64(sum(np.square(each).sum() for each in errors))
            count = sum(each.size for each in errors)
            return float(10 * np.log10(power * count / noise)) if noise else math.inf

    def worst_column_db(self, errors: Sequence[Array]) -> float:
        """Return the lowest SNR among the columns that vary."""
        powers = self.column_powers
        if powers is None or any(each.shape[-1] != len(powers) for each in errors):
            return math.inf
        noise = np.square(np.concatenate([e.reshape(-1, len(powers)) for e in errors])).mean(0)
        counts = (powers > 0) & (noise > 0)
        with np.errstate(all="ignore"):
            return float((10 * np.log10(powers / noise)).min(initial=math.inf, where=counts))


def _as_rows(array: Array, fixed: Sequence[int]) -> Array:
    """Reshape to one column for each element of the fixed axes, or to one if those differ."""
    kept = [axis for axis, size in enumerate(fixed) if size != 1]
    if array.ndim != len(fixed) or any(array.shape[axis] != fixed[axis] for axis in kept):
        return array.reshape(-1, 1)
    return np.moveaxis(array, kept, range(-len(kept), 0)).reshape(-1, math.prod(fixed))
