"""Matrix products, convolutions and pools."""

from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.rules.elementwise import activated
from lstmconv.formats.nnapi.writer import Writer, numbers, writes
from lstmconv.ir import F32, Node, Quantization, Shape, Value, constant, dims, sizes
from lstmconv.ops import Conv, Dense, MatMul, Pool, Transpose, Window

_SAME = 1
_TO_NHWC = Transpose((0, 2, 3, 1))
_DEPTHWISE_LAYOUT = Transpose((3, 1, 2, 0))
"""Between [1, height, width, out] and [out, height, width, 1], in either direction."""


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
    given = w.first(x)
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
    image = activated(r, image)
    return _TO_NHWC.inverse(image) if r.number("nchw") else image


def _window(r: Reader, x: Value, kernel: tuple[int, ...]) -> dict[str, Any]:
    strides = r.number("stride_h"), r.number("stride_w")
    dilations = r.number("dilation_h", 1), r.number("dilation_w", 1)
    before: Shape = r.number("top", 0), r.number("left", 0)
    after: Shape = r.number("bottom", 0), r.number("right", 0)
    if r.number("scheme") == _SAME:
        spans = Window(kernel, strides, dilations, before, after).spans
        before, after = ops.same_padding(x.shape[1:3], spans, strides)
    return vars(Window(kernel, strides, dilations, before, after))


@reads("CONV_2D", "DEPTHWISE_CONV_2D", "GROUPED_CONV_2D")
def read_conv(r: Reader) -> Value:
    x, weights, groups = _image(r), r.stored("filter"), r.number("groups", 1)
    if weights.rank != 4 or not weights.type.is_static:
        raise UnsupportedError(
            "the filter needs four known extents", hint=r.reading.hint_to_fix(sizes(weights.shape))
        )
    if r.call.type == "DEPTHWISE_CONV_2D":
        weights = _DEPTHWISE_LAYOUT(weights)
        groups = weights.type.static_shape[0] // max(1, r.number("multiplier"))
    op = Conv(**_window(r, x, weights.type.static_shape[1:3]), groups=groups)
    real_weights = ops.dequantize(weights) if weights.type.quantization else weights
    return _finished(r, op(x, real_weights, _real_bias(r)))


def _real_bias(r: Reader) -> Value:
    """With a scale for each of the filter's channels, the bias declares none."""
    bias, channels = r["bias"], r.call["filter"].channels
    if not channels:
        return bias
    scales = np.multiply(channels.scales, r.call["input"].scale, dtype=F32)
    if bias.data is None:
        return ops.mul(ops.cast(bias, F32), constant(scales))
    return ops.dequantize(constant(bias.data, q=Quantization.of(scales, 0, 0)))


def _planar(shape: Shape) -> Shape:
    """A sequence is an image of height 1."""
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
    window = _window(r, x, (r.number("filter_h"), r.number("filter_w")))
    pool = Pool(**window, kind="max" if r.call.type == "MAX_POOL_2D" else "average")
    return _finished(r, ops.sqrt(pool(ops.mul(x, x))) if r.call.type == "L2_POOL_2D" else pool(x))


@writes(Pool)
def write_pool(node: Node[Pool], w: Writer) -> None:
    _write_window(f"{node.op.kind.upper()}_POOL_2D", node, w, **_pair("filter", node.op.kernel))
