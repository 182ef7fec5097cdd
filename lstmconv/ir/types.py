"""Tensor types. Quantization is part of the type."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lstmconv.errors import require
from lstmconv.ir.dims import Dim, Shape, is_static, lower_bound, product, static

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

F16, F32, F64, BOOL = map(np.dtype, ("float16", "float32", "float64", "bool"))
I8, U8, I16, I32, I64 = map(np.dtype, ("int8", "uint8", "int16", "int32", "int64"))
ELEMENT_NAMES = {"uint16", *(each.name for each in (F16, F32, F64, BOOL, I8, U8, I16, I32, I64))}
_dtype_name = cache(str)  # every type rule formats its messages, and NumPy's str() is slow


@dataclass(frozen=True)
class Quantization:
    """real = scale * (stored - zero_point), with one pair, or one for each index of `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @classmethod
    def of(cls, scale: Any, zero_point: Any = 0, axis: int | None = None) -> Quantization:
        """Build one from numbers or arrays. Scales are rounded to float32, as in every format."""
        scales = np.asarray(scale, F32).ravel()
        zero_points = np.asarray(zero_point, I64).ravel()
        require(scales.size and zero_points.size in (1, scales.size), "scales lack zero points")
        require(np.all(np.isfinite(scales) & (scales >= 0)), "a scale is negative or not finite")
        return cls(
            tuple(scales.tolist()),
            tuple(np.broadcast_to(zero_points, scales.shape).tolist()),
            axis if scales.size > 1 else None,
        )

    @property
    def scale(self) -> float:
        require(self.axis is None, "one scale is needed here, not one for each channel")
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return self.zero_points[0]

    def arrays(self, rank: int) -> tuple[Array, Array]:
        """Return the scales and zero points, shaped to broadcast against this rank."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, F32).reshape(shape), np.reshape(self.zero_points, shape)

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale {self.scale:.6g}, zero point {self.zero_point}"
        return f"{len(self.scales)} scales on axis {self.axis}"


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape
    quantization: Quantization | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_static(self) -> bool:
        return is_static(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        return static(self.shape)

    @cached_property
    def min_bytes(self) -> int:
        """Return the size in memory when each dynamic axis is at its smallest."""
        size = self.dtype.itemsize
        for dim in self.shape:
            size *= dim if isinstance(dim, int) else int(max(lower_bound(dim, depth=0), 1))
        return size

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_per_channel(self) -> bool:
        """Return whether the type is quantized with a scale for each index of an axis."""
        return self.quantization is not None and self.quantization.axis is not None

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape), self.quantization)

    def __str__(self) -> str:
        quantization = f" ({self.quantization})" if self.quantization else ""
        return f"{_dtype_name(self.dtype)}{list(self.shape)}{quantization}"
