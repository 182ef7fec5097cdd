"""Ops that combine the elements along an axis."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from lstmconv import limits
from lstmconv.errors import require
from lstmconv.ir import I32, Array, AxisChange, DType, Op, Shape, TensorType, Value, constant, dims
from lstmconv.ops.elementwise import Binary, add, div, mul
from lstmconv.ops.layout import AlongAxis, axis_of, broadcast, pad_axis
from lstmconv.ops.slicing import narrow, reverse

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "prod": np.prod,
}


def identity(kind: str, dtype: DType) -> float:
    """Return the result of a reduction over no elements."""
    bounds = None if dtype.kind == "f" else np.iinfo(dtype)
    low, high = (bounds.min, bounds.max) if bounds else (-np.inf, np.inf)
    return {"prod": 1, "max": low, "min": high}.get(kind, 0)


def _check_axes(x: TensorType, axes: Iterable[int]) -> None:
    for axis in axes:
        require(0 <= axis < x.rank, f"cannot reduce axis {axis} of {x}")


@dataclass(frozen=True)
class Reduce(Op):
    """Applies the function that `REDUCTIONS` lists under `kind` over `axes`, which are sorted."""

    kind: str
    axes: tuple[int, ...]
    keep: bool = False
    if_empty: float | None = field(default=None, compare=False, kw_only=True)
    """The source's runtime gives this, 0 or NaN, as the mean of no floats."""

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

    def core_axes(self, shape: Shape) -> tuple[int, ...]:
        return self.axes

    def change_axes(self, change: AxisChange) -> Self:
        return replace(self, axes=tuple(k for k, a in enumerate(change.sources) if a in self.axes))

    def shortcut(self, x: Value) -> Value | None:
        if any(x.shape[axis] == 0 for axis in self.axes):
            fill = constant(self.if_empty or identity(self.kind, x.dtype), x.dtype)
            return broadcast(fill, self.infer(x.type).shape)
        return None if self.axes else x

    def evaluate(self, x: Array) -> Any:
        if self.if_empty is not None and not x.size:
            return np.sum(x, self.axes, keepdims=self.keep) + self.if_empty
        start = {"initial": identity(self.kind, x.dtype)} if self.kind in ("max", "min") else {}
        return REDUCTIONS[self.kind](x, self.axes, keepdims=self.keep, **start)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        is_polynomial = self.kind in ("sum", "prod")
        return np.asarray(self.evaluate(*contents), object) if is_polynomial else None


@dataclass(frozen=True)
class ArgReduce(AlongAxis):
    """Finds the first index of the `max` or the `min` on an axis, and drops that axis."""

    kind: str
    axis: int
    dtype: DType = I32

    finds_positions = (0,)

    @property
    def label(self) -> str:
        return f"arg_{self.kind}"

    @property
    def variant(self) -> str:
        return self.kind

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, [self.axis])
        require(x.shape[self.axis] != 0, f"{x} has no element to find")
        return TensorType(self.dtype, x.shape[: self.axis] + x.shape[self.axis + 1 :])

    def evaluate(self, x: Array) -> Any:
        return x.argmax(self.axis) if self.kind == "max" else x.argmin(self.axis)


@dataclass(frozen=True)
class CumSum(AlongAxis):
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        _check_axes(x, [self.axis])
        require(x.dtype.kind in "fiu" and not x.quantization, f"cannot sum {x}")
        return x

    def evaluate(self, x: Array) -> Array:
        return np.cumsum(x, self.axis)


@dataclass(frozen=True)
class Softmax(AlongAxis):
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
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        powers = np.exp(shifted)
        total = powers.sum(self.axis, keepdims=True)
        return shifted - np.log(total) if self.log else powers / total


@dataclass(frozen=True)
class LayerNorm(Op):
    """Computes (x - mean) / sqrt(variance + epsilon) * scale + bias over the last axis."""

    epsilon: float

    core_rank = 1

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


def reduce(
    kind: str, x: Value, axes: Iterable[int], keep: bool = False, if_empty: float | None = None
) -> Value:
    ordered = tuple(sorted({axis_of(axis, x.rank) for axis in axes}))
    if_empty = if_empty if kind == "mean" and x.type.is_float else None
    return Reduce(kind, ordered, keep, if_empty=if_empty)(x)


def local_response_norm(
    x: Value, before: int, after: int, bias: float, alpha: float, beta: float
) -> Value:
    """Compute x / (bias + alpha * the sum of the nearby squares on the last axis) ** beta."""
    require(min(before, after) >= 0, "the window is empty")
    limits.check(before + after, limits.WINDOW, "the size of a window")
    squares = pad_axis(mul(x, x), -1, before, after)
    near = (narrow(squares, -1, k, x.shape[-1]) for k in range(before + after + 1))
    return div(x, Binary("pow")(add(mul(functools.reduce(add, near), alpha), bias), beta))


def cumsum(x: Value, axis: int, exclusive: bool, backwards: bool) -> Value:
    axis = axis_of(axis, x.rank)
    if backwards:
        return reverse(cumsum(reverse(x, axis), axis, exclusive, False), axis)
    if exclusive:
        x = narrow(pad_axis(x, axis, 1, 0), axis, 0, x.shape[axis])
    return CumSum(axis)(x)
