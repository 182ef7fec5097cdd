"""Ops that interpolate between the elements of a tensor."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce as fold
from typing import Literal

from lstmconv.errors import UnsupportedError, require
from lstmconv.ir import F32, I32, Dim, Shape, Value, constant, dims, sizes
from lstmconv.ops import elementwise as e
from lstmconv.ops.composite import Composite
from lstmconv.ops.elementwise import Unary, add, cast, div, maximum, minimum, mul, relu, sub, where
from lstmconv.ops.indexing import Gather, Iota, gather_at, positions
from lstmconv.ops.layout import broadcast, move_axis, reshape, unsqueeze
from lstmconv.ops.reduction import reduce
from lstmconv.ops.slicing import pick

Mode = Literal["nearest", "linear", "cubic"]
_floor, _ceil = Unary("floor"), Unary("ceil")
_REACH = {"linear": 1, "cubic": 2}


def _centered(at: Value, scale: Value, old: Value, new: Value) -> Value:
    return sub(div(add(at, 0.5), scale), 0.5)


# ONNX's coordinate transformation modes map an output position to a position in the input.
MAPPINGS: dict[str, Callable[[Value, Value, Value, Value], Value]] = {
    "half_pixel": _centered,
    "pytorch_half_pixel": lambda at, scale, old, new: mul(
        _centered(at, scale, old, new), minimum(sub(new, 1), 1)
    ),
    "half_pixel_symmetric": lambda at, scale, old, new: add(
        _centered(at, scale, old, new), mul(sub(old, div(new, scale)), 0.5)
    ),
    "align_corners": lambda at, scale, old, new: div(mul(at, sub(old, 1)), maximum(sub(new, 1), 1)),
    "asymmetric": lambda at, scale, old, new: div(at, scale),
    "tf_half_pixel_for_nn": lambda at, scale, old, new: div(add(at, 0.5), scale),
}
ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: _ceil(sub(at, 0.5)),
    "round_prefer_ceil": lambda at: _floor(add(at, 0.5)),
    "floor": _floor,
    "ceil": _ceil,
}


def clamped(at: Value, extent: Dim) -> Value:
    """Return the nearest position that is on the axis."""
    return minimum(relu(at), sizes(extent - 1, at.dtype))


def _weight(distance: Value, mode: Mode, a: float) -> Value:
    """Evaluate the linear kernel, or Keys's cubic kernel with the parameter `a`."""
    d = e.absolute(distance)
    if mode == "linear":
        return relu(sub(1, d))
    near = add(mul(mul(d, d), sub(mul(d, a + 2), a + 3)), 1)
    gap = relu(sub(2, d))
    return where(e.less(d, 1), near, mul(mul(sub(d, 1), a), mul(gap, gap)))


@dataclass(frozen=True)
class Resize(Composite):
    """Interpolates x so that `axes` get these `sizes`."""

    axes: tuple[int, ...]
    sizes: Shape
    mode: Mode
    mapping: str
    scales: tuple[float, ...] = ()
    """Holds a scale for each axis, if the scales are not the ratios of the sizes."""
    rounding: str = "floor"
    cubic: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    keeps_ratio: bool = field(default=False, compare=False)
    """The file shows that the sizes follow those of x, which matters once they are numbers."""

    def core_axes(self, shape: Shape) -> tuple[int, ...]:
        return self.axes

    def shortcut(self, x: Value) -> Value | None:
        """A resize of all axes is narrowed to the spatial ones, in either layout, if it can be."""
        grown = [(n, x.shape[a]) for a, n in zip(self.axes, self.sizes) if n != x.shape[a]]
        follows = (not isinstance(n, int) and dims.divide(n, old) for n, old in grown)
        if grown and not self.keeps_ratio and all(isinstance(r, int) and r for r in follows):
            return replace(self, keeps_ratio=True)(x)
        if len(self.axes) < x.rank:
            return None
        scales = self.scales or (1,) * x.rank
        changed = {a for a in self.axes if self.sizes[a] != x.shape[a] or scales[a] != 1}
        for axes in (range(2, x.rank), range(1, x.rank - 1)) if changed else ():
            if changed <= set(axes):
                part = slice(axes.start, axes.stop)
                narrow = replace(
                    self, axes=(*axes,), sizes=self.sizes[part], scales=self.scales[part]
                )
                return narrow(x)
        return None if changed else x

    def expand(self, x: Value) -> Value:
        for k, (axis, size) in enumerate(zip(self.axes, self.sizes)):
            old, new = sizes(x.shape[axis], F32), sizes(size, F32)
            scale = constant(self.scales[k], F32) if self.scales else div(new, old)
            if size != x.shape[axis] or (self.scales and self.scales[k] != 1):
                at = MAPPINGS[self.mapping](cast(Iota(size)(), F32), scale, old, new)
                x = self._sampled(x, axis, at, scale)
        return x

    def _sampled(self, x: Value, axis: int, at: Value, scale: Value) -> Value:
        extent = x.shape[axis]
        if self.mode == "nearest":
            return Gather(axis)(x, cast(clamped(ROUNDINGS[self.rounding](at), extent), I32))
        if not x.type.is_float:
            raise UnsupportedError(f"interpolating {x.dtype} is not supported")
        narrowing = self._narrowing(scale)
        reach = math.ceil(_REACH[self.mode] / narrowing)
        taps = add(unsqueeze(_floor(at), 1), constant(range(1 - reach, reach + 1), F32))
        weights = _weight(mul(sub(taps, unsqueeze(at, 1)), narrowing), self.mode, self.cubic)
        inside = clamped(taps, extent)
        if self.exclude_outside:
            weights = where(e.equal(taps, inside), weights, 0)
        weights = cast(div(weights, reduce("sum", weights, [1], keep=True)), x.dtype)
        weights = reshape(weights, (*weights.shape, *[1] * (x.rank - axis - 1)))
        return reduce("sum", mul(Gather(axis)(x, cast(inside, I32)), weights), [axis + 1])

    def _narrowing(self, scale: Value) -> float:
        """Return the factor on distances. Antialiasing widens the kernel as the axis shrinks."""
        if not self.antialias:
            return 1
        if scale.data is None:
            raise UnsupportedError("antialiasing needs fixed sizes")
        return min(float(scale.data), 1)


@dataclass(frozen=True)
class GridSample(Composite):
    """x is [batch, channels, *space]. The grid's last axis has coordinates, last axis first.

    They run from -1 to 1: between the outer elements' centers with `align_corners`, else edges.
    """

    mode: Mode
    padding: Literal["zeros", "border", "reflection"]
    align_corners: bool

    def expand(self, x: Value, grid: Value) -> Value:
        fits = x.rank == grid.rank > 2 and grid.shape[-1] == x.rank - 2 and grid.type.is_float
        require(fits, f"the grid {grid.type} does not fit {x.type}")
        if not x.type.is_float and self.mode != "nearest":
            raise UnsupportedError(f"interpolating {x.dtype} is not supported")
        points = reshape(grid, (x.shape[0], dims.product(grid.shape[1:-1]), x.rank - 2))
        axes = [self._taps(pick(points, 2, x.rank - 3 - k), n) for k, n in enumerate(x.shape[2:])]
        image, rows = move_axis(x, 1, -1), positions(points.shape[:2], 0)
        terms = []
        for corner in itertools.product(*axes):
            places, weights = zip(*corner)
            weight = cast(unsqueeze(fold(mul, weights), 2), x.dtype)
            terms.append(mul(gather_at(image, [rows, *places]), weight))
        return move_axis(reshape(fold(add, terms), (*grid.shape[:-1], x.shape[1])), -1, 1)

    def _taps(self, coordinate: Value, extent: Dim) -> list[tuple[Value, Value]]:
        """Return the indices on one axis that a coordinate reads, each with its weight."""
        margin = 0 if self.align_corners else 0.5
        span = sizes(extent - self.align_corners, coordinate.dtype)
        at = sub(mul(mul(add(coordinate, 1), 0.5), span), margin)

        def padded(place: Value) -> Value:
            if self.padding == "reflection":
                phase = e.mod(add(place, margin), maximum(mul(span, 2), 1))
                place = sub(sub(span, e.absolute(sub(phase, span))), margin)
            return clamped(place, extent)

        if self.mode == "nearest":
            nearest = Unary("round")(at if self.padding == "zeros" else padded(at))
            taps = [(nearest, constant(1, at.dtype))]
        else:
            reach = _REACH[self.mode]
            places = [add(_floor(at), k) for k in range(1 - reach, reach + 1)]
            taps = [(place, _weight(sub(place, at), self.mode, -0.75)) for place in places]
        if self.padding == "zeros":
            taps = [(p, where(e.equal(p, padded(p)), weight, 0)) for p, weight in taps]
        return [(cast(padded(place), I32), broadcast(weight, at.shape)) for place, weight in taps]


def nearest_by_product(x: Value, space: Sequence[Dim], aligned: bool, half_pixel: bool) -> Value:
    """Resize as TFLite and NNAPI do. ONNX divides, which in float32 can pick another element."""
    for axis, size in enumerate(space, 1):
        corner = int(aligned and size != 1)
        old, new = sizes(x.shape[axis] - corner, F32), sizes(size - corner, F32)
        centers = add(cast(Iota(size)(), F32), half_pixel / 2)
        at = add(mul(centers, div(old, maximum(new, 1))), aligned / 2)
        x = Gather(axis)(x, cast(clamped(at, x.shape[axis]), I32))
    return x
