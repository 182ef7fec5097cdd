"""Resizing, and sampling at a grid."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import F32, I64, Dim, Node, Value, constant, dims, sizes
from lstmconv.ops import GridSample, Resize
from lstmconv.ops.sampling import MAPPINGS, ROUNDINGS
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.sampling import by_definition

_MODES: dict[str, Any] = {
    "nearest": "nearest", "linear": "linear", "cubic": "cubic",
    "bilinear": "linear", "bicubic": "cubic",
}  # fmt: skip
_FINEST_EXACT_SCALE = 64
_NOT_IN_OPSET_13 = ("half_pixel_symmetric", "tf_half_pixel_for_nn")


@reads("Resize", "Upsample")
def read_resize(node: SourceNode) -> Value:
    x, is_old = node.input(), node.kind == "Upsample" or node.opset < 11
    axes = [ops.axis_of(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    old = [x.shape[axis] for axis in axes]
    if (given := node.optional(3)) and given.type.size != 0:
        new, scales = _requested_sizes(node, old, node.sizes(3))
    else:
        scales = node.reals("scales") or _scales(node, 1 if is_old else 2)
        new = [_scaled(size, scale) for size, scale in zip(old, scales)]
    fits = len(new) == len(axes) and len(scales) in (0, len(axes))
    require(fits, f"the sizes do not fit {x.type}")
    shape, factors = dict(zip(axes, new)), dict(zip(axes, scales))
    space = tuple(range(x.rank))
    ratios = all(
        n * Fraction(s).denominator == o * Fraction(s).numerator
        for o, n, s in zip(old, new, scales)
    )
    mapping = node.choice("coordinate_transformation_mode", *MAPPINGS, "tf_crop_and_resize")
    if mapping not in MAPPINGS:
        raise UnsupportedError("resizing a region is not supported")
    rounding = node.choice("nearest_mode", *ROUNDINGS)
    if is_old:
        mapping, rounding = "asymmetric", "ceil" if min(scales, default=1) < 1 else "floor"
        if min(scales, default=1) < 1 < max(scales):
            why = "before opset 11, growing and shrinking at once is not supported"
            raise UnsupportedError(why)
    return Resize(
        space,
        tuple(shape.get(axis, x.shape[axis]) for axis in space),
        _MODES[node.choice("mode", *_MODES)],
        mapping,
        () if ratios else tuple(factors.get(axis, 1) for axis in space),
        rounding,
        node.real("cubic_coeff_a", -0.75),
        node.flag("antialias"),
        node.flag("exclude_outside"),
        keeps_ratio=not given or given.type.size == 0,
    )(x)


def _scales(node: SourceNode, position: int) -> list[float]:
    data = node.constant(position)
    require(np.all((data > 0) & np.isfinite(data)), "the scales must be positive")
    return list(data.ravel().tolist())


def _scaled(size: Dim, scale: float) -> Dim:
    """Multiply a size by a scale in float32, and round down."""
    exact = Fraction(scale)
    if exact.denominator <= _FINEST_EXACT_SCALE:
        return size * exact.numerator // exact.denominator
    return ops.as_sizes(ops.cast(ops.mul(sizes(size, F32), scale), I64))[0]


def _requested_sizes(
    node: SourceNode, old: Sequence[Dim], new: Sequence[Dim]
) -> tuple[list[Dim], list[float]]:
    """Return the new sizes and their scales, after applying the aspect ratio policy."""
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return list(new), []
    if not dims.is_static([*old, *new]):
        raise UnsupportedError("keeping the aspect ratio needs fixed sizes")
    ratios = np.divide(dims.static(new), dims.static(old), dtype=F32)
    scale = float(ratios.min() if policy == "not_larger" else ratios.max())
    return [int(size * scale + 0.5) for size in dims.static(old)], [scale] * len(old)


def _fits_operator(node: Node[Resize]) -> bool:
    op = node.op
    axes = zip(op.axes, op.scales, op.sizes)
    scaled = all(_scaled(node.input.shape[axis], scale) == size for axis, scale, size in axes)
    planar = len(op.axes) == 2 or (op.mode != "cubic" and len(op.axes) <= 3)
    return planar and scaled and not op.antialias and op.mapping not in _NOT_IN_OPSET_13


PLAIN_RESIZE = Condition(
    "opset 13 has it in a form that onnxruntime runs", _fits_operator, by_definition
)


@writes(Resize)
def write_resize(node: Node[Resize], w: Writer) -> None:
    op, shape = node.op, node.output.shape
    given = [constant((1, 1, *op.scales), F32)] if op.scales else [None, w.vector(shape)]
    options: dict[str, Any] = {"mode": op.mode, "coordinate_transformation_mode": op.mapping}
    if op.mode == "nearest":
        options["nearest_mode"] = op.rounding
    elif op.mode == "cubic":
        options |= {"cubic_coeff_a": op.cubic, "exclude_outside": int(op.exclude_outside)}
    w.emit("Resize", [node.input, None, *given], node.outputs, **options)


@reads("GridSample", "com.microsoft.GridSample")
def read_grid_sample(node: SourceNode) -> Value:
    mode = _MODES[node.choice("mode", "linear", *_MODES)]
    padding: Any = node.choice("padding_mode", "zeros", "border", "reflection")
    return GridSample(mode, padding, node.flag("align_corners"))(node.input(0), node.input(1))


PLANAR_GRID = Condition(
    "it has two axes, and a grid of the same type",
    lambda node: node.input.rank == 4 and node.input.dtype == node.operands[1].dtype,
    by_definition,
)


@writes(GridSample)
def write_grid_sample(node: Node[GridSample], w: Writer) -> None:
    op = node.op
    w.needs(16)
    mode = op.mode if w.opset >= 20 or op.mode == "nearest" else f"bi{op.mode}"
    options = {"mode": mode, "padding_mode": op.padding, "align_corners": int(op.align_corners)}
    w.emit("GridSample", node.inputs, node.outputs, **options)
