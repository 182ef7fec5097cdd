"""Ops that move elements to places given by a tensor, and ops that make such tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import BOOL, I32, Array, Dim, DType, Op, TensorType, Value, dims, sizes
from lstmconv.ops.elementwise import add, cast, less, mul, sub, where
from lstmconv.ops.layout import Movement, Transpose, axis_of, is_filled_with, reshape
from lstmconv.ops.slicing import narrow, pick, reverse


def _check_indices(indices: Array, extent: int) -> None:
    inside = not indices.size or (indices.min() >= -extent and indices.max() < extent)
    require(inside, f"an index is outside an axis of size {extent}")


@dataclass(frozen=True)
class Gather(Movement):
    """`np.take`. Only ONNX lets an index count from the end; the other runtimes stop."""

    axis: int

    selectors = (1,)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def shortcut(self, x: Value, indices: Value) -> Value | None:
        if indices.dtype.itemsize < 4:
            return self(x, cast(indices, I32))
        known = indices.contents
        if known is None:
            return None
        extent = x.shape[self.axis]
        places = [index + extent if dims.at_least(-1, index) else index for index in known.flat]
        if len(places) == 1:
            shape = self.infer(x.type, indices.type).shape
            return reshape(narrow(x, self.axis, places[0], 1), shape)
        if places != list(known.flat):
            return self(x, sizes(np.reshape(np.array(places, object), known.shape), indices.dtype))
        return None

    def evaluate(self, x: Array, indices: Array) -> Any:
        _check_indices(indices, x.shape[self.axis])
        return np.take(x, indices, self.axis)

    def folds_sizes(self, *inputs: Value) -> bool:
        return inputs[1].data is not None

    def evaluate_sizes(self, *contents: Array) -> Array:
        return np.asarray(self.evaluate(contents[0], contents[1].astype(int)), object)


@dataclass(frozen=True)
class Scatter(Movement):
    """A copy of the vector `x` with `x[indices] = updates`. The indices are distinct."""

    selectors = (1,)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        fits = x.rank == indices.rank == updates.rank == 1 and x.dtype == updates.dtype
        require(fits and indices.dtype.kind == "i", f"cannot scatter {updates} into {x}")
        dims.unify(indices.shape[0], updates.shape[0], "each update needs one index")
        return x

    def folds_sizes(self, *inputs: Value) -> bool:
        return False

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        _check_indices(indices, len(x))
        result = x.copy()
        result[indices] = updates
        return result


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ... `count` - 1."""

    count: Dim
    dtype: DType = I32

    def infer(self) -> TensorType:
        return TensorType(self.dtype, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(*dims.static([self.count]))


@dataclass(frozen=True)
class TopK(Op):
    """The largest values of the last axis, in order, and their int32 indices. Ties keep order."""

    count: Dim

    def infer(self, x: TensorType) -> tuple[TensorType, TensorType]:
        fits = x.rank and x.dtype != BOOL and not dims.at_least(self.count, x.shape[-1] + 1)
        require(fits, f"{x} has no {self.count} largest")
        shape = (*x.shape[:-1], self.count)
        return x.with_shape(shape), TensorType(I32, shape)

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        ascending = np.argsort(x[..., ::-1], stable=True)
        indices = (x.shape[-1] - 1 - ascending)[..., ::-1][..., slice(self.count)]
        return np.take_along_axis(x, indices, -1), indices


def positions(shape: tuple[Dim, ...], axis: int) -> Value:
    """Each element's index on `axis`, shaped to broadcast against `shape`."""
    return reshape(Iota(shape[axis])(), (d if a == axis else 1 for a, d in enumerate(shape)))


def gather_at(x: Value, coordinates: list[Value]) -> Value:
    """`x[tuple(coordinates)]`: the coordinates broadcast, and index the leading axes."""
    flat = cast(coordinates[0], I32)
    for extent, coordinate in zip(x.shape[1:], coordinates[1:]):
        flat = add(mul(flat, sizes(extent, I32)), cast(coordinate, I32))
    leading = len(coordinates)
    return Gather(0)(reshape(x, (dims.product(x.shape[:leading]), *x.shape[leading:])), flat)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """`np.take_along_axis`."""
    require(x.rank == indices.rank, f"{indices.type} cannot index {x.type}")
    shape = indices.shape
    return gather_at(x, [indices if a == axis else positions(shape, a) for a in range(x.rank)])


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Reverse the first `lengths` steps of each row, and leave the rest in place."""
    if is_filled_with(lengths, x.shape[axis_of(time_axis, x.rank)]):
        return reverse(x, time_axis)
    rest = [axis for axis in range(x.rank) if axis not in (time_axis, batch_axis)]
    order = Transpose((time_axis, batch_axis, *rest))
    x, ends = order(x), cast(lengths, I32)
    time, row = positions(x.shape[:2], 0), positions(x.shape[:2], 1)
    source = where(less(time, ends), sub(sub(ends, 1), time), time)
    return order.inverse(gather_at(x, [source, row]))


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The last axis of `indices` holds coordinates, which follow any shared batch axes."""
    depth = indices.shape[-1] if indices.rank > batch_axes >= 0 else 0
    fits = isinstance(depth, int) and 0 < depth <= x.rank - batch_axes
    require(fits, f"{indices.type} cannot index {x.type}")
    batches = [positions(indices.shape[:-1], axis) for axis in range(batch_axes)]
    return gather_at(x, batches + [pick(indices, -1, k) for k in range(*dims.static([depth]))])
