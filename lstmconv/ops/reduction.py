"""Ops that combine the elements along an axis."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import I32, Array, DType, Op, TensorType, Value, dims
from lstmconv.ops.layout import Pad, axis_of
from lstmconv.ops.slicing import narrow, reverse

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
}


def _check_axes(x: TensorType, axes: Iterable[int]) -> None:
    for axis in axes:
        require(0 <= axis < x.rank and x.shape[axis] != 0, f"cannot reduce axis {axis} of {x}")


@dataclass(frozen=True)
class Reduce(Op):
    """The function that `REDUCTIONS` lists under `kind`, over sorted `axes`."""

    kind: str
    axes: tuple[int, ...]
    keep: bool = False

    @property
    def label(self) -> str:
        return f"reduce_{self.kind}"

    @property
    def variant(self) -> str:
        return self.kind

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, self.axes)
        require(x.dtype.kind in "fiu" and not x.quantization, f"cannot reduce {x}")
        shape = [(1 if axis in self.axes else dim, axis) for axis, dim in enumerate(x.shape)]
        return x.with_shape(dim for dim, axis in shape if self.keep or axis not in self.axes)

    def shortcut(self, x: Value) -> Value | None:
        return None if self.axes else x

    def evaluate(self, x: Array) -> Any:
        return REDUCTIONS[self.kind](x, self.axes, keepdims=self.keep)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        return (
            np.asarray(self.evaluate(*contents), object) if self.kind in ("sum", "prod") else None
        )


@dataclass(frozen=True)
class ArgReduce(Op):
    """The first index of the `max` or the `min` on an axis, which is dropped."""

    kind: str
    axis: int
    dtype: DType = I32

    @property
    def label(self) -> str:
        return f"arg_{self.kind}"

    @property
    def variant(self) -> str:
        return self.kind

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, [self.axis])
        return TensorType(self.dtype, x.shape[: self.axis] + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array) -> Any:
        return x.argmax(self.axis) if self.kind == "max" else x.argmin(self.axis)


@dataclass(frozen=True)
class CumSum(Op):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, [self.axis])
        require(x.dtype.kind in "fiu" and not x.quantization, f"cannot sum {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return np.cumsum(x, self.axis)


@dataclass(frozen=True)
class Softmax(Op):
    axis: int
    log: bool = False

    @property
    def variant(self) -> str:
        return "log" if self.log else "plain"

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, [self.axis])
        require(x.is_float, f"softmax does not take {x}")
        return x

    def evaluate(self, x: Array) -> Any:
        shifted = x - x.max(self.axis, keepdims=True)
        powers = np.exp(shifted)
        total = powers.sum(self.axis, keepdims=True)
        return shifted - np.log(total) if self.log else powers / total


@dataclass(frozen=True)
class LayerNorm(Op):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, over the last axis."""

    epsilon: float

    def infer(self, x: TensorType, scale: TensorType, bias: TensorType | None) -> TensorType:
        _check_axes(x, [x.rank - 1])
        for part in filter(None, (scale, bias)):
            why = f"{part} does not fit the last axis of {x}"
            require(x.is_float and part.rank == 1 and part.dtype == x.dtype, why)
            dims.unify(part.shape[0], x.shape[-1], why)
        return x

    def evaluate(self, x: Array, scale: Array, bias: Array | None) -> Any:
        centered = x - x.mean(-1, keepdims=True)
        variance = np.mean(centered * centered, -1, keepdims=True)
        scaled = centered / np.sqrt(variance + self.epsilon) * scale
        return scaled if bias is None else scaled + bias


def reduce(kind: str, x: Value, axes: Iterable[int], keep: bool = False) -> Value:
    return Reduce(kind, tuple(sorted({axis_of(axis, x.rank) for axis in axes})), keep)(x)


def cumsum(x: Value, axis: int, exclusive: bool, backwards: bool) -> Value:
    axis = axis_of(axis, x.rank)
    if backwards:
        return reverse(cumsum(reverse(x, axis), axis, exclusive, False), axis)
    if exclusive:
        shifted = Pad(tuple(int(a == axis) for a in range(x.rank)), (0,) * x.rank)(x)
        x = narrow(shifted, axis, 0, x.shape[axis])
    return CumSum(axis)(x)
