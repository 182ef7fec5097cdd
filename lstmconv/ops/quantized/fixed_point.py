"""Integer arithmetic that rounds as the kernels do. Numbers are int64 arrays, so none overflows."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F64, I32, I64, Array, DType, TensorType
from lstmconv.ops.quantization import round_away


def saturate(x: Any, dtype: DType) -> Any:
    largest = (1 << 8 * dtype.itemsize - (dtype.kind == "i")) - 1
    return np.minimum(np.maximum(x, -largest - 1 if dtype.kind == "i" else 0), largest)


def shift_up(x: Any, bits: Any) -> Any:
    """Compute x / 2**bits, with halves rounded up."""
    return (x + (1 << bits >> 1)) >> bits


def shift_away(x: Any, bits: Any) -> Any:
    """Compute x / 2**bits, with halves rounded away from zero."""
    return np.sign(x) * shift_up(np.abs(x), bits)


def divide(x: Any, divisor: int) -> Any:
    """Divide and round towards zero, as C does."""
    return np.sign(x) * (np.abs(x) // divisor)


def centered(stored: Array, type_: TensorType) -> Array:
    """Subtract the zero points. The result is float64, which multiplies exactly and fast."""
    q = type_.quantization
    return np.asarray(stored.astype(F64) - (q.arrays(stored.ndim)[1] if q else 0))


@dataclass(frozen=True)
class Multiplier:
    """Holds real factors in fixed point, each as mantissa / 2**31 * 2**exponent."""

    mantissa: Any
    exponent: Any

    @classmethod
    def of(cls, real: Any) -> Self:
        require(np.all(np.asarray(real) < 2**30), f"the ratio of two scales is {np.max(real):g}")
        fraction, exponent = np.frexp(np.asarray(real, F64))
        mantissa = round_away(fraction * 2**31).astype(I64)
        carry, vanishes = mantissa >> 31, exponent < -31
        return cls(np.where(vanishes, 0, mantissa >> carry), np.maximum(exponent + carry, -31))

    def __call__(self, x: Array) -> Any:
        """Scale 32-bit accumulators. This rounds twice."""
        return shift_away(self._high(x), np.maximum(-self.exponent, 0))

    def upwards(self, x: Array) -> Any:
        """Scale 32-bit accumulators with every half rounded up, as the matrix library ruy does."""
        return shift_up(self._high(x), np.maximum(-self.exponent, 0))

    def nearest(self, x: Array) -> Any:
        """Scale and round once, as the kernels that scale in floating point do."""
        return round_away(x * np.ldexp(self.mantissa, self.exponent - 31))

    def wide(self, x: Array) -> Any:
        """Scale 64-bit accumulators, which leave room for only 16 bits of the mantissa."""
        mantissa = np.minimum(shift_up(self.mantissa, 16), 2**15 - 1)
        return shift_up(x.astype(I64) * mantissa, np.maximum(15 - self.exponent, 0))

    def _high(self, x: Array) -> Any:
        widened = saturate(x.astype(I64) << np.maximum(self.exponent, 0), I32)
        return shift_up(widened * self.mantissa, 31)


def inverse_sqrt(x: Array) -> Multiplier:
    """Compute 1 / sqrt(x) for positive integers, by five steps of Newton's method in Q3.28."""
    bits = np.frexp(np.maximum(x, 2))[1].astype(I64)
    pairs = (31 - bits) // 2 - 1
    half = shift_away(np.where(pairs < 0, x >> 2, x << 2 * np.maximum(pairs, 0)) >> 1, 1)
    root = np.full_like(x, 1 << 28)
    for _ in range(5):
        cube = saturate(shift_up(shift_up(root * root, 31) * root, 31) << 6, I32)
        root = saturate((shift_up(root * (3 << 27), 31) - shift_up(half * cube, 31)) << 3, I32)
    root = shift_up(root * round(2**30.5), 31) << np.maximum(pairs - 11, 0)
    trivial = x <= 1
    return Multiplier(
        np.where(trivial, 2**31 - 1, root), np.where(trivial, 0, np.minimum(pairs - 11, 0))
    )
