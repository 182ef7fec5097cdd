"""Ops that move elements to places fixed by their attributes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from lstmconv.errors import UnsupportedError, require
from lstmconv.ir import Array, Dim, DType, Node, Op, Quantization, Shape, TensorType, Value, dims
from lstmconv.ir.axes import AxisChange, AxisMap
from lstmconv.ir.graph import constant
from lstmconv.ops.elementwise import Cast, broadcast_mapping

PadMode = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


@dataclass(frozen=True)
class Movement(Op):
    moves_only = True


class AlongAxis(Op):
    """A base class for ops that work along the one axis that their `axis` field names."""

    axis: int

    def core_axes(self, shape: Shape) -> Collection[int]:
        return [self.axis]

    def change_axes(self, change: AxisChange) -> Self:
        return replace(self, axis=change.sources.index(self.axis))  # type: ignore[call-arg]


@dataclass(frozen=True)
class Reshape(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        dims.unify(x.size, dims.product(self.shape), f"cannot reshape {x} to {list(self.shape)}")
        q = x.quantization
        if q and q.axis is not None:
            q = replace(q, axis=self.axis_after(x.shape, q.axis))
            if q.axis is None:
                raise UnsupportedError(f"reshaping {x} would merge or split its scales")
        return TensorType(x.dtype, self.shape, q)

    def axis_after(self, shape: Shape, axis: int) -> int | None:
        """Return where an input axis is in the output, or None if it is merged or split."""
        before = dims.product(shape[:axis])
        for index, dim in enumerate(self.shape):
            if dim == shape[axis] and dims.product(self.shape[:index]) == before:
                return index
        return None

    def shortcut(self, x: Value) -> Value | None:
        return x if x.shape == self.shape else None

    def evaluate(self, x: Array) -> Array:
        shape = dims.static(self.shape)
        require(x.size == dims.product(shape), f"cannot reshape {x.shape} to {shape}")
        return x.reshape(shape)


@dataclass(frozen=True)
class Transpose(Movement):
    """Output axis i is input axis perm[i]. Quantization follows its axis."""

    perm: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.perm) == list(range(x.rank)), f"{self.perm} does not permute {x}")
        q = x.quantization
        if q and q.axis is not None:
            q = replace(q, axis=self.perm.index(q.axis))
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm), q)

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.perm.index, range(len(self.perm)))))

    def is_free(self, shape: Shape) -> bool:
        """Return whether only axes of size 1 move, so that a reshape does the same."""
        moved = [axis for axis in self.perm if shape[axis] != 1]
        return moved == sorted(moved)

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return [dict(enumerate(self.inverse.perm))]

    def shortcut(self, x: Value) -> Value | None:
        return x if self.is_free(x.shape) and self.infer(x.type) == x.type else None

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)


@dataclass(frozen=True)
class Concat(Movement, AlongAxis):
    """Parts with different scales give a result with a scale for each index of `axis`."""

    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        first = parts[0]
        shape = list(first.shape)
        for part in parts[1:]:
            why = f"cannot join {first} and {part} on axis {self.axis}"
            require(part.rank == first.rank and part.dtype == first.dtype, why)
            for axis, dim in enumerate(part.shape):
                joined = axis == self.axis
                shape[axis] = shape[axis] + dim if joined else dims.unify(shape[axis], dim, why)
        shape[self.axis] = dims.shortened(shape[self.axis])
        return TensorType(first.dtype, tuple(shape), self._quantization(parts))

    def _quantization(self, parts: Sequence[TensorType]) -> Quantization | None:
        q = parts[0].quantization
        if all(part.quantization == q for part in parts) and (not q or q.axis != self.axis):
            return q
        scales: list[float] = []
        zero_points: list[int] = []
        for part in parts:
            q, extent = part.quantization, part.shape[self.axis]
            if not q or q.axis not in (None, self.axis) or not isinstance(extent, int):
                raise UnsupportedError("cannot join tensors that are quantized differently")
            scales += q.scales * (extent // len(q.scales))
            zero_points += q.zero_points * (extent // len(q.scales))
        return Quantization.of(scales, zero_points, self.axis)

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return super().axes_mapping(node) * len(node.inputs)

    def shortcut(self, *parts: Value) -> Value | None:
        filled = [part for part in parts if part.shape[self.axis] != 0] or [parts[0]]
        if len(filled) == 1:
            return filled[0]
        return self(*filled) if len(filled) < len(parts) else None

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Broadcast(Movement):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        why = f"cannot broadcast {x} to {list(self.shape)}"
        require(x.rank <= len(self.shape), why)
        for own, wanted in zip(x.shape[::-1], self.shape[::-1]):
            if own != 1 and (wanted == 1 or dims.cannot_stretch(wanted, own)):
                dims.unify(wanted, own, why)
        return x.with_shape(self.shape)

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return [broadcast_mapping(node.input, node.output)]

    def with_extents(self, extents: Mapping[int, Dim]) -> Self:
        return replace(self, shape=tuple(extents.get(*each) for each in enumerate(self.shape)))

    def shortcut(self, x: Value) -> Value | None:
        return x if x.shape == self.shape else None

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, dims.static(self.shape))


@dataclass(frozen=True)
class Tile(Movement):
    repeats: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.repeats) == x.rank, f"{list(self.repeats)} repeats do not fit {x}")
        return x.with_shape(dim * repeat for dim, repeat in zip(x.shape, self.repeats))

    def core_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, repeats in enumerate(self.repeats) if repeats != 1]

    def change_axes(self, change: AxisChange) -> Self:
        return replace(self, repeats=change.apply(self.repeats, 1))

    def shortcut(self, x: Value) -> Value | None:
        return x if all(repeat == 1 for repeat in self.repeats) else None

    def evaluate(self, x: Array) -> Array:
        return np.tile(x, dims.static(self.repeats))


@dataclass(frozen=True)
class Pad(Movement):
    """The modes are NumPy's. `value` is a stored number, so a quantized 0 is the zero point."""

    before: Shape
    after: Shape
    mode: PadMode = "constant"
    value: float = 0

    @property
    def variant(self) -> str:
        return self.mode

    def infer(self, x: TensorType) -> TensorType:
        require(len(self.before) == len(self.after) == x.rank, f"the padding does not fit {x}")
        negative = any(dims.at_least(-1, pad) for pad in self.before + self.after)
        require(not negative, "the padding is negative")
        require(self.mode == "constant" or 0 not in x.shape, f"cannot repeat the empty {x}")
        if self.mode in ("reflect", "symmetric"):
            reach = zip(self.before + self.after, x.shape * 2)
            too_far = any(dims.at_least(pad, dim + (self.mode != "reflect")) for pad, dim in reach)
            require(not too_far, f"{x} is too short to mirror that far")
        return x.with_shape(a + dim + b for a, dim, b in zip(self.before, x.shape, self.after))

    def core_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, sides in enumerate(zip(self.before, self.after)) if sides != (0, 0)]

    def change_axes(self, change: AxisChange) -> Self:
        return replace(self, before=change.apply(self.before, 0), after=change.apply(self.after, 0))

    def with_padding(self, axis: int, before: Dim, after: Dim) -> Self:
        befores = dims.replace_at(self.before, axis, before)
        return replace(self, before=befores, after=dims.replace_at(self.after, axis, after))

    def shortcut(self, x: Value) -> Value | None:
        return x if all(pad == 0 for pad in self.before + self.after) else None

    def evaluate(self, x: Array) -> Array:
        widths = list(zip(dims.static(self.before), dims.static(self.after)))
        if self.mode == "constant":
            return np.pad(x, widths, constant_values=x.dtype.type(self.value))
        return np.pad(x, widths, self.mode)


def axis_of(axis: int, rank: int) -> int:
    """Normalize an axis that may count from the end."""
    require(-rank <= axis < rank, f"rank {rank} has no axis {axis}")
    return int(axis) % rank


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """Reshape x. One size may be -1, and is then inferred."""
    target = list(shape)
    if -1 in target:
        require(target.count(-1) == 1, f"the shape {target} has more than one -1")
        known = -dims.product(target)
        is_empty = known == x.type.size == 0
        target[target.index(-1)] = 0 if is_empty else dims.floor_divide(x.type.size, known)
    return Reshape(tuple(target))(x)


def squeeze(x: Value, *axes: int) -> Value:
    dropped = {axis_of(axis, x.rank) for axis in axes}
    for axis in dropped:
        dims.unify(x.shape[axis], 1, f"cannot drop axis {axis} of {x.type}")
    return reshape(x, (dim for axis, dim in enumerate(x.shape) if axis not in dropped))


def unsqueeze(x: Value, *axes: int) -> Value:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes of size 1, as broadcasting does."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def transpose(x: Value, perm: Iterable[int]) -> Value:
    return Transpose(tuple(axis_of(axis, x.rank) for axis in perm))(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    perm = list(range(x.rank))
    perm.insert(axis_of(destination, x.rank), perm.pop(axis_of(source, x.rank)))
    return transpose(x, perm)


def concat(parts: Sequence[Value], axis: int) -> Value:
    require(parts, "there is nothing to join")
    return Concat(axis_of(axis, parts[0].rank))(*parts)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(part, axis) for part in parts], axis)


def broadcast(x: Value, shape: Iterable[Dim]) -> Value:
    return Broadcast(tuple(shape))(x)


def pad_axis(x: Value, axis: int, before: Dim, after: Dim) -> Value:
    """Pad one axis with zeros."""
    return Pad((0,) * x.rank, (0,) * x.rank).with_padding(axis_of(axis, x.rank), before, after)(x)


def depth_to_space(x: Value, block: Sequence[int], channels_first: bool = False) -> Value:
    """Spread each position's channels over a block. `channels_first` selects ONNX's CRD order."""
    require(x.rank == len(block) + 2 and min(block) > 0, f"blocks of {block} do not fit {x.type}")
    (batch, *space, depth), rank = x.shape, len(block)
    channels = depth // dims.product(block)
    parts = (channels, *block) if channels_first else (*block, channels)
    x = reshape(x, (batch, *space, *parts))
    pairs = (axis for k in range(1, rank + 1) for axis in (k, rank + k + channels_first))
    x = transpose(x, (0, *pairs, rank + 1 if channels_first else -1))
    return reshape(x, (batch, *(size * step for size, step in zip(space, block)), channels))


def space_to_depth(x: Value, block: Sequence[int], channels_first: bool = False) -> Value:
    """Undo `depth_to_space`."""
    require(x.rank == len(block) + 2 and min(block) > 0, f"blocks of {block} do not fit {x.type}")
    (batch, *space, channels), rank = x.shape, len(block)
    space = [size // step for size, step in zip(space, block)]
    x = reshape(x, (batch, *(size for pair in zip(space, block) for size in pair), channels))
    inner = tuple(range(2, 2 * rank + 1, 2))
    depth = (-1, *inner) if channels_first else (*inner, -1)
    x = transpose(x, (0, *range(1, 2 * rank, 2), *depth))
    return reshape(x, (batch, *space, channels * dims.product(block)))


def zeros(shape: Iterable[Dim], dtype: DType, q: Quantization | None = None) -> Value:
    """Return real zeros, so a quantized tensor is filled with its zero point."""
    return broadcast(constant(q.zero_point if q else 0, dtype, q), shape)


def uniform_value(x: Value) -> float | None:
    """Return the stored number that fills `x`, or None unless x is known to hold no other."""
    while (node := x.made_by(Movement)) and len(node.inputs) == 1 and not isinstance(node.op, Pad):
        x = node.input
    if x.data is None or not x.data.size:
        return None
    first = x.data.flat[0]
    return first.item() if x.data.flat[-1] == first and np.all(x.data == first) else None


def is_filled_with(x: Value, size: Dim) -> bool:
    """Return whether every element of an integer tensor is known to equal this size."""
    while (node := x.made_by(Cast)) and np.can_cast(node.input.dtype, x.dtype):
        x = node.input
    expanded = x.made_by(Broadcast)
    contents = (expanded.input if expanded else x).contents
    return uniform_value(x) == size or (contents is not None and set(contents.flat) == {size})


def zero_of(x: Value) -> int:
    """Return the stored number that stands for 0."""
    return x.type.quantization.zero_point if x.type.quantization else 0


def is_zero(x: Value) -> bool:
    return uniform_value(x) == zero_of(x)
