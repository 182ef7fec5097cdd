"""Moving between real numbers and their compact forms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F16, F32, Array, Bindings, DType, Node, Quantization, TensorType, Value
from lstmconv.ir.graph import Op, constant


def real_values(stored: Array, q: Quantization | None) -> Array:
    if q is None:
        return stored.astype(F32)
    scales, zero_points = q.arrays(stored.ndim)
    return np.asarray((stored.astype(F32) - zero_points.astype(F32)) * scales)


@dataclass(frozen=True)
class Dequantize(Op):
    """To float32, from a quantized type or from float16.

    It is not folded, so that weights stay as small as they were stored.
    """

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        require(x.quantization or x.dtype == F16, f"{x} is neither quantized nor float16")
        return TensorType(F32, x.shape)

    def run(self, node: Node[Any], arrays: Any, sizes: Bindings) -> list[Array]:
        return [real_values(arrays[0], node.input.type.quantization)]


@dataclass(frozen=True)
class Quantize(Op):
    """From real numbers, rounding to the nearest and saturating."""

    dtype: DType
    quantization: Quantization

    def infer(self, x: TensorType) -> TensorType:
        require(x.is_float and self.dtype.kind in "iu", f"cannot quantize {x} to {self.dtype}")
        return TensorType(self.dtype, x.shape, self.quantization)

    def evaluate(self, x: Array) -> Any:
        scales, zero_points = self.quantization.arrays(x.ndim)
        steps = (x / scales).astype(np.float64)
        bounds = np.iinfo(self.dtype)
        return np.clip(
            np.trunc(steps + np.copysign(0.5, steps)) + zero_points, bounds.min, bounds.max
        )


dequantize = Dequantize()


def is_constant(x: Value) -> bool:
    """Whether `known_data` has an answer."""
    node = x.made_by(Dequantize)
    return (node.input if node else x).data is not None


def known_data(x: Value) -> Array | None:
    """The elements of a constant, also where it is stored compactly behind a `Dequantize`."""
    node = x.made_by(Dequantize)
    if node and node.input.data is not None:
        return real_values(node.input.data, node.input.type.quantization)
    return x.data


def expanded(x: Value) -> Value:
    """A compactly stored constant as a plain one; anything else as it is."""
    data = known_data(x)
    return x if data is None or x.data is not None else constant(data)
