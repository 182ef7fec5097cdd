"""Ops that convert between real numbers and their quantized or float16 forms."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F16, F32, Array, AxisChange, DType, Quantization, TensorType
from lstmconv.ir.graph import Environment, Node, Op, Value, constant
from lstmconv.ops.elementwise import Cast, cast


def round_away(x: Any) -> Any:
    return np.trunc(x + np.copysign(0.5, x))


def real_values(stored: Array, q: Quantization | None) -> Array:
    if q is None:
        return stored.astype(F32)
    scales, zero_points = q.arrays(stored.ndim)
    return np.asarray((stored.astype(F32) - zero_points.astype(F32)) * scales)


@dataclass(frozen=True)
class Dequantize(Op):
    """Converts a quantized type or float16 to float32.

    It is not folded, so that weights stay as small as they were stored.
    """

    folds = False
    core_rank = 0

    def infer(self, x: TensorType) -> TensorType:
        require(x.quantization or x.dtype == F16, f"{x} is neither quantized nor float16")
        return TensorType(F32, x.shape)

    def run(self, node: Node[Any], arrays: Any, env: Environment) -> list[Array]:
        return [real_values(arrays[0], node.input.type.quantization)]


@dataclass(frozen=True)
class Quantize(Op):
    """Quantizes real numbers. It rounds to the nearest and saturates. NaN gives the lowest."""

    dtype: DType
    quantization: Quantization
    ties_to_even: bool = field(default=False, compare=False)
    """If set, ties round to even as in ONNX, not away from zero. A target's kernel may differ."""

    core_rank = 0

    @property
    def rounds(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        require(x.is_float and self.dtype.kind in "iu", f"cannot quantize {x} to {self.dtype}")
        return TensorType(self.dtype, x.shape, self.quantization)

    def change_axes(self, change: AxisChange) -> Self | None:
        return self if self.quantization.axis is None else None

    def evaluate(self, x: Array) -> Any:
        scales, zero_points = self.quantization.arrays(x.ndim)
        steps = (x / scales).astype(np.float64)
        bounds = np.iinfo(self.dtype)
        nearest = np.round(steps) if self.ties_to_even else round_away(steps)
        return np.fmax(np.minimum(nearest + zero_points, bounds.max), bounds.min)


dequantize = Dequantize()


def is_constant(x: Value) -> bool:
    """Return whether x is a constant, or the `Dequantize` of one."""
    node = x.made_by(Dequantize)
    return (node.input if node else x).data is not None


def known_data(x: Value) -> Array | None:
    """Return the elements of a constant, also if it is stored behind a `Dequantize`."""
    node = x.made_by(Dequantize)
    if node and node.input.data is not None:
        return real_values(node.input.data, node.input.type.quantization)
    return x.data


def real_data(x: Value) -> Array | None:
    """Return `known_data`, with a quantized constant as the real numbers that it stands for."""
    data, q = known_data(x), x.type.quantization
    return real_values(data, q) if q and data is not None else data


def expanded(x: Value) -> Value:
    """Fold the `Dequantize` of a constant. Any other value is returned as it is."""
    data = known_data(x)
    return x if data is None or x.data is not None else constant(data)


def stored_like(new: Value, old: Value) -> Value:
    """Store the constant `new` in the quantized or float16 form that `old` has.

    Each row of `old` must have become some rows of `new`, which holds only the numbers of `old` and
    zeros. So nothing is lost.
    """
    node = old.made_by(Dequantize)
    if not node or new.data is None:
        return new
    q, dtype = node.input.type.quantization, node.input.dtype
    if q is None:
        return dequantize(constant(new.data, dtype))
    if q.axis or not all(q.scales):
        return new
    repeats = len(new.data) // len(q.scales) if q.axis == 0 else 1
    rows = Quantization.of(np.repeat(q.scales, repeats), np.repeat(q.zero_points, repeats), 0)
    return dequantize(Quantize(dtype, rows)(new))


def alike(values: Sequence[Value]) -> list[Value]:
    """Prepare values for joining. They keep their quantization only if all of them have one."""
    casts = (value.made_by(Cast) for value in values)
    typed = [c.input if c and c.input.dtype == v.dtype else v for c, v in zip(casts, values)]
    is_mixed = len({value.type.quantization is None for value in typed}) > 1
    return [cast(value, value.dtype) for value in typed] if is_mixed else typed
