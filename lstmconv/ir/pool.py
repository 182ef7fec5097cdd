"""Finds equal arrays, so that a weight that is used many times is held and stored once."""

import numpy as np

from lstmconv.ir.types import Array

_SAMPLES = 256


class ArrayPool:
    def __init__(self) -> None:
        self._by_sample: dict[object, list[Array]] = {}

    def intern(self, array: Array) -> Array:
        """Return the pool's first array with the same bits. A sample tells most arrays apart."""
        sample = array.flat[:: array.size // _SAMPLES | 1]
        candidates = self._by_sample.setdefault((array.dtype, array.shape, sample.tobytes()), [])
        for known in candidates:
            if sample.size == array.size or _same_bits(known, array):
                return known
        candidates.append(array)
        return array


def _same_bits(a: Array, b: Array) -> bool:
    is_same_memory, bits = a.__array_interface__ == b.__array_interface__, f"u{a.itemsize}"
    return is_same_memory or np.array_equal(a.view(bits), b.view(bits))
