"""Matrix products, convolutions, pools and other operations on images."""

from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.nnapi.reader import Reader, reads, real
from lstmconv.formats.nnapi.rules.elementwise import activated
from lstmconv.formats.nnapi.writer import Writer, numbers, writes
from lstmconv.ir import F32, Node, Quantization, Shape, Value, constant, dims, sizes
from lstmconv.ops import Conv, ConvTranspose, Dense, MatMul, Pool, Transpose, Window
from lstmconv.ops.sampling import nearest_by_product

_SAME = 1
_TO_NHWC = Transpose((0, 2, 3, 1))
_DEPTHWISE_LAYOUT = Transpose((3, 1, 2, 0))
"""This converts between [1, height, width, out] and [out, height, width, 1], either way."""


def _bias(node: Node[Any]) -> Value:
    x, weights, bias = node.inputs
    assert x and weights
    return bias or ops.zeros(weights.shape[:1], x.dtype)


@reads("FULLY_CONNECTED")
def read_fully_connected(r: Reader) -> Value:
    x, weights = r["input"], r["weights"]
    require(x.rank >= 2 and weights.rank == 2, f"cannot multiply {x.type} by {weights.type}")
    return activated(r, ops.dense(ops.reshape(x, (-1, weights.shape[1])), weights, r["bias"]))


@writes(Dense)
def write_dense(node: Node[Dense], w: Writer) -> None:
    x, weights = node.operands[:2]
    (outputs, width), rows = numbers(weights.shape), dims.product(x.shape[:-1])
    given = w.any_shape(x)
    if len(given.dimensions) not in (2, 3, 4) or given.dimensions[-1] != width:
        given = w.tensor(x, (rows, width))
    result = w.result(node.output, (rows, outputs))
    w.emit("FULLY_CONNECTED", result, input=given, weights=weights, bias=_bias(node), fuse=0)


@reads("BATCH_MATMUL")
def read_batch_matmul(r: Reader) -> Value:
    a, b = (ops.move_axis(r[k], -1, -2) if r.number(f"adjoint_{k}") else r[k] for k in "ab")
    require(a.rank == b.rank, f"{a.type} and {b.type} must have one rank")
    return MatMul()(a, b)


@writes(MatMul)
def write_matmul(node: Node[MatMul], w: Writer) -> None:
    inputs: dict[str, Any] = {}
    for name, x in zip("ab", node.operands):
        swap = w.made_by(x, Transpose)
        adjoint = swap and swap.op.perm == (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        inputs |= {name: swap.input if swap and adjoint else x, f"adjoint_{name}": bool(adjoint)}
    w.emit("BATCH_MATMUL", node.output, **inputs)


def _image(r: Reader) -> Value:
    x = r["input"]
    require(x.rank == 4, f"the input must have rank 4, not be {x.type}")
    return _TO_NHWC(x) if r.number("nchw") else x


def _finished(r: Reader, image: Value) -> Value:
    image = activated(r, image) if r.call.has("fuse") else image
    return _TO_NHWC.inverse(image) if r.number("nchw") else image


def _window(r: Reader, image: Shape, kernel: tuple[int, ...]) -> dict[str, Any]:
    strides = r.number("stride_h"), r.number("stride_w")
    dilations = r.number("dilation_h", 1), r.number("dilation_w", 1)
    before: Shape = r.number("top", 0), r.number("left", 0)
    after: Shape = r.number("bottom", 0), r.number("right", 0)
    window = Window(kernel, strides, dilations, before, after)
    is_same = r.number("scheme") == _SAME
    return vars(window.padded_by(window.same, image[1:3]) if is_same else window)


@reads("CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D")
def read_conv(r: Reader) -> Value:
    x, weights, groups = _image(r), r.stored("filter"), r.number("groups", 1)
    if weights.rank != 4 or not weights.type.is_static:
        hint = r.context.hint_to_fix(sizes(weights.shape))
        raise UnsupportedError("the filter needs four known extents", hint=hint)
    if r.call.type == "DEPTHWISE_CONV_2D":
        weights = _DEPTHWISE_LAYOUT(weights)
        groups = weights.type.static_shape[0] // max(1, r.number("multiplier"))
    op = Conv(**_window(r, x.shape, weights.type.static_shape[1:3]), groups=groups)
    return _finished(r, op(x, real(weights), _real_bias(r)))


def _real_bias(r: Reader) -> Value:
    """Dequantize a bias. With a per-channel filter it declares no scale, so that is derived."""
    bias, channels = r["bias"], r.call["filter"].channels
    if not channels:
        return bias
    scales = np.multiply(channels.scales, r.call["input"].scale, dtype=F32)
    if bias.data is None:
        return ops.mul(ops.cast(bias, F32), constant(scales))
    return ops.dequantize(constant(bias.data, q=Quantization.of(scales, 0, 0)))


def _planar(shape: Shape) -> Shape:
    """Return a sequence's shape as that of an image of height 1."""
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _pair(name: str, sizes: tuple[int, ...]) -> dict[str, int]:
    height, width = (1, *sizes)[-2:]
    return {f"{name}_w": width, f"{name}_h": height}


def _write_window(name: str, node: Node[Window], w: Writer, **inputs: Any) -> None:
    op, x = node.op, w.tensor(node.input, _planar(node.input.shape))
    (top, left), (bottom, right) = ((0, *numbers(pads))[-2:] for pads in (op.before, op.after))
    inputs |= {"left": left, "right": right, "top": top, "bottom": bottom, "fuse": 0}
    if max(op.dilations) > 1:
        inputs |= {"nchw": False, **_pair("dilation", op.dilations)}
    result = w.result(node.output, _planar(node.output.shape))
    w.emit(name, result, input=x, **_pair("stride", op.strides), **inputs)


@writes(Conv)
def write_conv(node: Node[Conv], w: Writer) -> None:
    weights, groups, bias = node.operands[1], node.op.groups, _bias(node)
    weights = ops.reshape(weights, _planar(weights.shape))
    if groups == 1:
        _write_window("CONV_2D", node, w, filter=weights, bias=bias)
    elif weights.shape[-1] == 1:
        options = {"filter": _DEPTHWISE_LAYOUT(weights), "multiplier": weights.shape[0] // groups}
        _write_window("DEPTHWISE_CONV_2D", node, w, bias=bias, **options)
    else:
        options = {"filter": weights, "groups": groups, "nchw": False}
        _write_window("GROUPED_CONV_2D", node, w, bias=bias, **options)


@reads("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def read_pool(r: Reader) -> Value:
    x = _image(r)
    window = _window(r, x.shape, (r.number("filter_h"), r.number("filter_w")))
    pool = Pool(**window, kind="max" if r.call.type == "MAX_POOL_2D" else "average")
    return _finished(r, ops.sqrt(pool(ops.mul(x, x))) if r.call.type == "L2_POOL_2D" else pool(x))


@writes(Pool)
def write_pool(node: Node[Pool], w: Writer) -> None:
    _write_window(f"{node.op.kind.upper()}_POOL_2D", node, w, **_pair("filter", node.op.kernel))


@reads("TRANSPOSE_CONV_2D")
def read_conv_transpose(r: Reader) -> Value:
    """SAME has the padding of the convolution that would take the output back to the input."""
    x, weights = _image(r), r["filter"]
    if not weights.type.is_static:
        raise UnsupportedError("the filter needs known extents")
    space = x.shape
    if r.call.has("shape"):
        space = tuple(r.numbers("shape"))
        require(len(space) == 4, "the output's shape must have 4 sizes")
        space = (space[0], *space[2:], space[1]) if r.number("nchw") else space
    op = ConvTranspose(**_window(r, space, weights.type.static_shape[1:3]))
    if r.number("scheme") == _SAME:
        axes = zip(space[1:], op.strides, op.spans, op.before)
        after = ((n - 1) // step * step + span - n - first for n, step, span, first in axes)
        op = replace(op, after=tuple(after))
    return _finished(r, op(x, weights, _real_bias(r)))


@reads("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def read_resize(r: Reader) -> Value:
    x, aligned, half_pixel = _image(r), r.number("align_corners", 0), r.number("half_pixel", 0)
    require(not (aligned and half_pixel), "corners cannot be aligned, with half-pixel centers")
    if r.call.has("width"):
        space: Shape = r.number("height"), r.number("width")
    elif dims.is_static(x.shape[1:3]):
        factors = np.array([r.number("factor_h"), r.number("factor_w")], F32)
        require(np.isfinite(factors).all() and factors.min() > 0, "the factors must be positive")
        space = tuple(map(int, factors * np.array(x.shape[1:3], F32)))
    else:
        hint = r.context.hint_to_fix(sizes(x.shape[1:3]))
        raise UnsupportedError("resizing by factors needs a known height and width", hint=hint)
    if r.call.type == "RESIZE_NEAREST_NEIGHBOR":
        return _finished(r, nearest_by_product(x, space, aligned, half_pixel))
    mapping = "align_corners" if aligned else "half_pixel" if half_pixel else "asymmetric"
    return _finished(r, ops.Resize((1, 2), space, "linear", mapping)(x))


@reads("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def read_pixel_shuffle(r: Reader) -> Value:
    move = ops.depth_to_space if r.call.type == "DEPTH_TO_SPACE" else ops.space_to_depth
    return _finished(r, move(_image(r), [r.number("block")] * 2))


@reads("INSTANCE_NORMALIZATION")
def read_instance_norm(r: Reader) -> Value:
    x = _image(r)
    centered = ops.sub(x, ops.reduce("mean", x, (1, 2), keep=True))
    variance = ops.reduce("mean", ops.mul(centered, centered), (1, 2), keep=True)
    normed = ops.div(centered, ops.sqrt(ops.add(variance, r["epsilon"])))
    return _finished(r, ops.add(ops.mul(normed, r["gain"]), r["offset"]))


@reads("LOCAL_RESPONSE_NORMALIZATION")
def read_local_response_norm(r: Reader) -> Value:
    axis, names = r.number("axis", -1), ("radius", "radius", "offset", "alpha", "exponent")
    x = ops.local_response_norm(ops.move_axis(r["input"], axis, -1), *map(r.number, names))
    return ops.move_axis(x, -1, axis)
