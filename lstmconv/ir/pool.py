"""Finding equal arrays, so that a weight that is used many times is held and stored once."""

import numpy as np

from lstmconv.ir.types import Array

_SAMPLES = 256


class ArrayPool:
    def __init__(self) -> None:
        self._alike: dict[object, list[Array]] = {}

    def intern(self, array: Array) -> Array:
        """The first array of this pool with the same bits. Most are told apart by a sample."""
        sample = array.flat[:: array.size // _SAMPLES | 1]
        alike = self._alike.setdefault((array.dtype, array.shape, sample.tobytes()), [])
        for known in alike:
            if sample.size == array.size or _same_bits(known, array):
                return known
        alike.append(array)
        return array


def _same_bits(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(
        a.view(bits), b.view(bits)
    )
