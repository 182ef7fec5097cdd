"""Ops that move elements to places given by a tensor, and ops that make such tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import UnsupportedError, require
from lstmconv.ir import BOOL, I32, Array, AxisMap, Dim, DType, Shape, TensorType, dims
from lstmconv.ir.graph import Node, Op, Value, ancestors, sizes
from lstmconv.ops.elementwise import Cast, add, cast, less, maximum, minimum, mul, sub, where
from lstmconv.ops.layout import (
    AlongAxis,
    Movement,
    Pad,
    Transpose,
    axis_of,
    is_filled_with,
    reshape,
    unsqueeze,
)
from lstmconv.ops.slicing import narrow, pick, reverse


def _check_indices(indices: Array, extent: int) -> None:
    inside = not indices.size or (indices.min() >= -extent and indices.max() < extent)
    require(inside, f"an index is outside an axis of size {extent}")


def wrapped(index: Dim, extent: Dim) -> Dim:
    """Return the place of an index that may count from the end of an axis, which is not empty."""
    return index + extent * dims.if_filled(dims.is_negative(index), extent)


@dataclass(frozen=True)
class Gather(Movement, AlongAxis):
    """Computes `np.take`."""

    axis: int
    wraps: bool = False
    """If set, an index may be negative, and then counts from the end."""

    selectors = (1,)

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype.kind == "i", f"indices must be integers, not {indices.dtype}")
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        return x.with_shape(x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :])

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        (x, indices), axis = node.operands, self.axis
        kept = {a: a if a < axis else a + indices.rank - 1 for a in range(x.rank) if a != axis}
        return [kept, {a: axis + a for a in range(indices.rank)}]

    def shortcut(self, x: Value, indices: Value) -> Value | None:
        if indices.dtype.itemsize < 4:
            return self(x, cast(indices, I32))
        if self.wraps and not may_be_negative(indices):
            return Gather(self.axis)(x, indices)
        known = indices.contents
        if known is None:
            return None
        extent = x.shape[self.axis]
        places = [wrapped(n, extent) if self.wraps or isinstance(n, int) else n for n in known.flat]
        if len(places) == 1:
            shape = self.infer(x.type, indices.type).shape
            return reshape(narrow(x, self.axis, places[0], 1), shape)
        if places != list(known.flat) or self.wraps:
            normalized = np.array(places, object).reshape(known.shape)
            return Gather(self.axis)(x, sizes(normalized, indices.dtype))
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
    """Copies the vector `x` and sets `x[indices] = updates`. Of equal indices, the last counts."""

    selectors = (1,)

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        return _infer_scatter(x, indices, updates)

    def shortcut(self, x: Value, indices: Value, updates: Value) -> Value | None:
        return x if indices.shape == (0,) else None

    def folds_sizes(self, *inputs: Value) -> bool:
        return False

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        _check_indices(indices, len(x))
        result = x.copy()
        result[indices] = updates
        return result


SCATTER_REDUCTIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class ScatterReduce(Op):
    """Works like `Scatter`, but combines each update with the element in its place."""

    kind: str

    selectors = (1,)

    @property
    def label(self) -> str:
        return f"scatter_{self.kind}"

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        require(x.dtype.kind in "fiu" and not x.quantization, f"cannot reduce {x}")
        return _infer_scatter(x, indices, updates)

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        _check_indices(indices, len(x))
        result = x.copy()
        SCATTER_REDUCTIONS[self.kind].at(result, indices, updates)
        return result


def _infer_scatter(x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
    fits = x.rank == indices.rank == updates.rank == 1 and x.dtype == updates.dtype
    require(fits and indices.dtype.kind == "i", f"cannot scatter {updates} into {x}")
    dims.unify(indices.shape[0], updates.shape[0], "each update needs one index")
    return x


@dataclass(frozen=True)
class Iota(Op):
    """Produces 0, 1, ... `count` - 1."""

    count: Dim
    dtype: DType = I32

    finds_positions = (0,)

    def infer(self) -> TensorType:
        return TensorType(self.dtype, (self.count,))

    def evaluate(self) -> Array:
        return np.arange(*dims.static([self.count]))


@dataclass(frozen=True)
class TopK(Op):
    """Finds the last axis's largest values, sorted, and their int32 indices. Ties keep order."""

    count: Dim

    finds_positions = (1,)
    core_rank = 1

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
    """Return each element's index on `axis`, shaped to broadcast against `shape`."""
    return reshape(Iota(shape[axis])(), (d if a == axis else 1 for a, d in enumerate(shape)))


def may_be_negative(indices: Value) -> bool:
    """Return False if the indices only rearrange values that are known not to be negative."""

    def is_origin(value: Value) -> bool:
        node = value.producer
        if node and isinstance(node.op, Cast):
            return node.input.dtype.kind == "u" and not np.can_cast(node.input.dtype, value.dtype)
        return not node or not node.op.moves_only

    def is_safe(value: Value) -> bool:
        if value.data is not None:
            return bool(np.all(value.data >= 0))
        if (known := value.contents) is not None:
            return all(dims.at_least(n, 0) for n in known.flat)
        is_position = value.producer is not None and value in value.producer.found_positions
        return is_position or value.dtype.kind in "bu"

    moves = ancestors([indices], is_origin)
    if any(isinstance(node.op, Pad) and node.op.value < 0 for node in moves):
        return True
    read = [indices, *(value for node in moves for value in node.data_operands)]
    return not all(map(is_safe, filter(is_origin, read)))


def from_start(indices: Value, extent: Dim) -> Value:
    """Normalize indices that may count from the end."""
    if not may_be_negative(indices):
        return indices
    indices = cast(indices, I32)
    return sub(indices, mul(maximum(minimum(indices, 0), -1), sizes(extent, I32)))


def _offsets(shape: Shape, coordinates: Sequence[Value]) -> Value:
    """Return the row-major offsets of coordinates on the leading axes. Coordinates broadcast."""
    flat = cast(coordinates[0], I32)
    for extent, coordinate in zip(shape[1:], coordinates[1:]):
        flat = add(mul(flat, sizes(extent, I32)), cast(coordinate, I32))
    return flat


def gather_at(x: Value, coordinates: Sequence[Value]) -> Value:
    """Take `x[tuple(coordinates)]`. The coordinates broadcast, and index the leading axes."""
    leading = len(coordinates)
    rows = reshape(x, (dims.product(x.shape[:leading]), *x.shape[leading:]))
    return Gather(0)(rows, _offsets(x.shape, coordinates))


def scatter_at(x: Value, coordinates: Sequence[Value], updates: Value, kind: str | None) -> Value:
    """Set `x[tuple(coordinates)] = updates`, or combine the updates with x as `kind` says."""
    row = dims.product(x.shape[len(coordinates) :])
    places = _offsets(x.shape, coordinates)
    if row != 1:
        places = add(mul(unsqueeze(places, -1), sizes(row, I32)), Iota(row)())
    op = ScatterReduce(kind) if kind else Scatter()
    return reshape(op(*(reshape(v, [v.type.size]) for v in (x, places, updates))), x.shape)


def along_axis(x: Value, indices: Value, axis: int) -> list[Value]:
    """Return the coordinates that `np.take_along_axis` reads."""
    require(x.rank == indices.rank, f"{indices.type} cannot index {x.type}")
    return [indices if a == axis else positions(indices.shape, a) for a in range(x.rank)]


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    return gather_at(x, along_axis(x, indices, axis))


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


def coordinates_of(
    x: Value, indices: Value, batch_axes: int = 0, wraps: bool = False
) -> list[Value]:
    """Split the last axis of GatherND's `indices` into coordinates, after any batch axes."""
    depth = indices.shape[-1] if indices.rank > batch_axes >= 0 else 0
    if not isinstance(depth, int):
        raise UnsupportedError(f"the number of coordinates in {indices.type} is not fixed")
    fits = indices.dtype.kind == "i" and 0 < depth <= x.rank - batch_axes
    require(fits, f"{indices.type} cannot index {x.type}")
    columns = [pick(indices, -1, k) for k in range(depth)]
    columns = list(map(from_start, columns, x.shape[batch_axes:])) if wraps else columns
    return [positions(indices.shape[:-1], axis) for axis in range(batch_axes)] + columns


def gather_nd(x: Value, indices: Value, batch_axes: int = 0, wraps: bool = False) -> Value:
    return gather_at(x, coordinates_of(x, indices, batch_axes, wraps))
