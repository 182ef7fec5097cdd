"""Convolutions and pools. Tensors are channels-last: [batch, *space, channels]."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, Self

import numpy as np

from lstmconv import limits
from lstmconv.errors import require
from lstmconv.ir import Array, Dim, DType, Op, Shape, TensorType, Value, dims
from lstmconv.ir.graph import check_type
from lstmconv.ops.layout import reshape
from lstmconv.ops.linear import Weighted, check_operands
from lstmconv.ops.reduction import Reduce
from lstmconv.ops.slicing import narrow

Padding = Callable[[Shape], tuple[Shape, Shape]]
"""Maps the spatial sizes to the padding before and after."""


@dataclass(frozen=True)
class Window(Op):
    """An op with a sliding window. Each attribute has an entry for each spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    padding: Padding | None = field(default=None, compare=False, repr=False, kw_only=True)
    """Holds the file's padding rule, such as SAME, if the padding depends on the input's size."""

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]

    @property
    def is_padded(self) -> bool:
        return any(pad != 0 for pad in self.before + self.after)

    def padded_by(self, padding: Padding, space: Shape) -> Self:
        before, after = padding(space)
        return replace(self, before=before, after=after, padding=padding)

    def with_padding(self, index: int, before: Dim, after: Dim) -> Self:
        """Return this op with other padding on one spatial axis."""
        befores = dims.replace_at(self.before, index, before)
        return replace(self, before=befores, after=dims.replace_at(self.after, index, after))

    def same(self, space: Shape) -> tuple[Shape, Shape]:
        return same_padding(space, self.spans, self.strides)

    def is_same_padded(self, shape: Shape) -> bool:
        """Return whether the padding is what TensorFlow's SAME gives for this input shape."""
        return (self.before, self.after) == self.same(shape[1:-1])

    def core_axes(self, shape: Shape) -> list[int]:
        space = enumerate(zip(self.kernel, self.strides, self.before, self.after), 1)
        return [*(axis for axis, each in space if each != (1, 1, 0, 0)), len(shape) - 1]

    def _space(self, shape: Shape) -> list[Dim]:
        padded = (a + dim + b for a, dim, b in zip(self.before, shape[1:-1], self.after))
        return [(n - span) // step + 1 for n, span, step in zip(padded, self.spans, self.strides)]

    def check_attributes(self, x: TensorType) -> None:
        attributes = (self.kernel, self.strides, self.dilations, self.before, self.after)
        require({len(each) for each in attributes} == {x.rank - 2}, f"the window does not fit {x}")
        sizes = self.kernel + self.strides + self.dilations
        require(min(sizes, default=0) > 0, "kernel sizes, strides and dilations must be positive")
        if not self._is_reduction(x.shape):
            hint = "export the model with smaller windows"
            limits.check(math.prod(self.kernel), limits.WINDOW, "the size of a window", hint)

    def _is_reduction(self, shape: Shape) -> bool:
        """Return whether the op is computed as a reduction, which takes any window."""
        return False

    def _output(self, x: TensorType, channels: Dim) -> TensorType:
        negative = any(dims.at_least(-1, pad) for pad in self.before + self.after)
        require(not negative, "the padding is negative")
        space = self._space(x.shape)
        require(not any(dims.at_least(0, dim) for dim in space), f"{x} is smaller than the window")
        padded = (a + dim + b for a, dim, b in zip(self.before, x.shape[1:], self.after))
        check_type(x.with_shape((x.shape[0], *padded, x.shape[-1])))
        return x.with_shape((x.shape[0], *space, channels))

    def _taps(self, x: Array, fill: float) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield each kernel position, with the inputs that it reads for all output positions."""
        space = dims.static(self._space(x.shape))
        require(min(space) > 0, f"shape {list(x.shape)} is smaller than the window")
        widths = [(0, 0), *zip(dims.static(self.before), dims.static(self.after)), (0, 0)]
        padded = np.pad(x, widths, constant_values=fill) if self.is_padded else x
        for place in itertools.product(*map(range, self.kernel)):
            axes = zip(place, self.dilations, self.strides, space)
            index = (slice(k * gap, k * gap + (n - 1) * step + 1, step) for k, gap, step, n in axes)
            yield place, padded[(slice(None), *index)]


@dataclass(frozen=True)
class Conv(Window, Weighted):
    """Weights are [out, *kernel, in / groups]. The bias is optional."""

    groups: int = 1

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> TensorType:
        _check_filters(self, self.groups, x, weights, bias)
        return self._output(x, weights.shape[0])

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Any:
        width = weights.shape[-1]
        taps = np.stack([tap for _, tap in self._taps(x, 0)], -2)
        places = taps.shape[-2]
        columns = taps.reshape(-1, places, self.groups, width).transpose(2, 0, 1, 3)
        filters = weights.reshape(self.groups, -1, places * width).transpose(0, 2, 1)
        products = columns.reshape(self.groups, -1, places * width) @ filters
        result = products.transpose(1, 0, 2).reshape(*taps.shape[:-2], len(weights))
        return result if bias is None else result + bias


@dataclass(frozen=True)
class ConvTranspose(Window, Weighted):
    """Input position i adds x * weights[:, k] to output position i * stride + k * dilation.

    `before` and `after` are then cropped off, and a negative `after` adds zeros. Weights are
    [out, *kernel, in / groups], and the bias is optional.
    """

    groups: int = 1

    def _space(self, shape: Shape) -> list[Dim]:
        axes = zip(shape[1:-1], self.strides, self.spans, self.before, self.after)
        return [(n - 1) * step + span - before - after for n, step, span, before, after in axes]

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> TensorType:
        _check_filters(self, self.groups, x, weights, bias)
        space = self._space(x.shape)
        negative = any(dims.at_least(-1, size) for size in (*self.before, *(n - 1 for n in space)))
        require(not negative, f"the padding does not fit {x}")
        return x.with_shape((x.shape[0], *space, weights.shape[0]))

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Any:
        before, space = dims.static(self.before), dims.static(self._space(x.shape))
        reach = [(n - 1) * step + 1 for n, step in zip(x.shape[1:-1], self.strides)]
        room = map(sum, zip(reach, self.spans, np.maximum(np.negative(dims.static(self.after)), 0)))
        result = np.zeros((len(x), *room, len(weights)), x.dtype)
        rows = x.reshape(-1, self.groups, weights.shape[-1]).swapaxes(0, 1)
        for place in np.ndindex(self.kernel):
            filters = weights[:, *place].reshape(self.groups, -1, weights.shape[-1]).swapaxes(1, 2)
            axes = zip(place, self.dilations, reach, self.strides)
            index = (slice(k * gap, k * gap + n, step) for k, gap, n, step in axes)
            result[:, *index] += (rows @ filters).swapaxes(0, 1).reshape(*x.shape[:-1], -1)
        result = result[:, *(slice(start, start + n) for start, n in zip(before, space))]
        return result if bias is None else result + bias


def _check_filters(
    op: Window, groups: int, x: TensorType, weights: TensorType, bias: TensorType | None
) -> None:
    why = f"weights {weights} in {groups} groups do not fit the input {x}"
    require(x.rank == weights.rank > 2 and weights.shape[1:-1] == op.kernel, why)
    require(groups > 0 and dims.divide(weights.shape[0], groups), why)
    require(x.is_float, f"cannot convolve {x}")
    check_operands(x, weights, bias)
    dims.unify(x.shape[-1], weights.shape[-1] * groups, why)
    require(not bias or bias.shape == weights.shape[:1], f"bias {bias} does not fit {weights}")
    op.check_attributes(x)


@dataclass(frozen=True)
class Pool(Window):
    """Takes the maximum or the average of each window, and leaves the padding out of both."""

    kind: Literal["max", "average"] = "max"

    @property
    def label(self) -> str:
        return f"{self.kind}_pool"

    @property
    def variant(self) -> str:
        return self.kind

    def infer(self, x: TensorType) -> TensorType:
        require(x.is_float, f"cannot pool {x}")
        self.check_attributes(x)
        return self._output(x, x.shape[-1])

    def _is_reduction(self, shape: Shape) -> bool:
        if math.prod(self.kernel) <= limits.WINDOW or self.is_padded or max(self.dilations) > 1:
            return False
        axes = zip(self.kernel, self.strides, self._space(shape))
        return all(size == stride or count == 1 for size, stride, count in axes)

    def shortcut(self, x: Value) -> Value | None:
        if not self._is_reduction(x.shape):
            return None
        kind = "max" if self.kind == "max" else "mean"
        for axis, (count, size) in enumerate(zip(self._space(x.shape), self.kernel), 1):
            shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
            x = Reduce(kind, (axis + 1,))(reshape(narrow(x, axis, 0, count * size), shape))
        return x

    def evaluate(self, x: Array) -> Any:
        if self.kind == "max":
            return reduce(np.maximum, (tap for _, tap in self._taps(x, -np.inf)))
        return sum(tap for _, tap in self._taps(x, 0)) / self.counts(x.shape, x.dtype)

    def counts(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Count, for each output position, the places of its window that are not padding."""
        ones = np.ones((1, *shape[1:-1], 1), dtype)
        return np.asarray(sum(tap for _, tap in self._taps(ones, 0)))


def same_padding(space: Shape, spans: Sequence[int], strides: Sequence[int]) -> tuple[Shape, Shape]:
    """Return the padding that gives ceil(size / stride) outputs. An odd element goes after."""
    require(min(strides, default=0) > 0, "strides must be positive")
    totals = [
        dims.maximum(((size + step - 1) // step - 1) * step + span - size, 0)
        for size, span, step in zip(space, spans, strides)
    ]
    return tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
