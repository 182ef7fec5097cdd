"""Matrix products, convolutions and pools."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.rules.elementwise import activated
from lstmconv.formats.tflite.rules.quantized import is_hybrid, read_factors
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import Node, Shape, Value, dims
from lstmconv.ops import Conv, ConvTranspose, Dense, Dequantize, MatMul, Pool, Transpose, Window
from lstmconv.ops.quantized import Rounded
from lstmconv.passes.legalize.decompositions.layers import is_depthwise

POINTWISE = Conv((1, 1), (1, 1), (1, 1), (0, 0), (0, 0))
_SAME, _VALID = 0, 1
_SWAP_CHANNELS = Transpose((3, 1, 2, 0))


def swap_channels(weights: Value) -> Value:
    """Convert between [out, h, w, 1] and depthwise [1, h, w, out], without dequantizing weights."""
    compact = weights.made_by(Dequantize)
    return ops.dequantize(_SWAP_CHANNELS(compact.input)) if compact else _SWAP_CHANNELS(weights)


@reads("FULLY_CONNECTED")
def read_dense(node: SourceNode) -> Value:
    x, weights = node.input(0), node.input(1)
    if node.option("WeightsFormat"):
        raise UnsupportedError("shuffled weights are not supported", hint="the default format")
    require(weights.rank == 2, f"the weights must be a matrix, not {weights.type}")
    x = x if node.option("KeepNumDims") else ops.reshape(x, (-1, weights.shape[1]))
    return activated(node, ops.dense(*read_factors(node, x), _bias(node)))


def _bias(node: SourceNode) -> Value | None:
    bias = node.optional(2)
    return ops.reshape(bias, [-1]) if bias and bias.type.size != 0 else None


@writes(Dense)
def write_dense(node: Node[Dense], w: Writer) -> None:
    options = {"FusedActivationFunction": 0, "KeepNumDims": node.input.rank != 2}
    weights, has_conv = node.operands[1], "CONV_2D" not in w.context.profile.without_ops
    if w.expands_in_rank_4(weights) and weights not in w.sources and has_conv:
        w.refs[node.output] = w.ref(_as_pointwise_conv(node, w))
    elif not _wrote_bias_apart(node, w):
        w.emit("FULLY_CONNECTED", node.inputs, node.outputs, **options)


def _as_pointwise_conv(node: Node[Dense], w: Writer) -> Value:
    """Filters have rank 4. Behind a RESHAPE, XNNPACK would expand the weights on every call."""
    x, weights = node.operands[:2]
    image = ops.reshape(x, (dims.product(x.shape[:-1]), 1, 1, x.shape[-1]))
    return ops.reshape(POINTWISE(image, w.as_filters(weights), node.inputs[2]), node.output.shape)


def _wrote_bias_apart(node: Node[Dense] | Node[Conv], w: Writer) -> bool:
    """The GPU accelerator misreads a bias, unless it and the weights are constants of its graph."""
    x, weights, *bias = node.operands
    varies = any(
        not ops.is_constant(each) or each in w.sources or w.expands_in_rank_4(each)
        for each in node.operands[1:]
    )
    if is_apart := bool(w.context.is_compiled and bias and varies and weights.type.is_float):
        w.refs[node.output] = w.ref(ops.add(node.op(x, weights, None), *bias))
    return is_apart


@reads("BATCH_MATMUL")
def read_matmul(node: SourceNode) -> Value:
    a = ops.move_axis(node.input(), -1, -2) if node.option("AdjX") else node.input()
    a, b = read_factors(node, a)
    return MatMul()(a, ops.move_axis(b, -1, -2) if node.option("AdjY") else b)


@writes(MatMul)
def write_matmul(node: Node[MatMul], w: Writer) -> None:
    w.emit("BATCH_MATMUL", node.inputs, node.outputs, AdjX=False, AdjY=False)


def _read_window(node: SourceNode, kernel: tuple[int, ...], space: Shape = ()) -> dict[str, Any]:
    """Return a `Window`'s attributes. It slides over `space`, or else over the first input."""
    axes, none = "DHW"[-len(kernel) :], (0,) * len(kernel)
    strides = tuple(node.option(f"Stride{axis}") for axis in axes)
    dilations = tuple(node.option(f"Dilation{axis}Factor", 1) for axis in axes)
    window = Window(kernel, strides, dilations, none, none)
    if node.option("Padding") == _SAME:
        window = window.padded_by(window.same, space or node.input().shape[1:-1])
    return dict(vars(window))


def _window_options(op: Window) -> dict[str, Any]:
    strides = {"StrideH": op.strides[0], "StrideW": op.strides[1]}
    return {"Padding": _SAME if op.is_padded else _VALID, **strides, "FusedActivationFunction": 0}


@reads("CONV_2D", "DEPTHWISE_CONV_2D")
def read_conv(node: SourceNode) -> Value:
    x, weights = read_factors(node, node.input(0))
    why = f"weights {weights.type} do not fit the input {x.type}"
    require(x.rank == weights.rank == 4 and weights.type.is_static and 0 not in weights.shape, why)
    weights = weights if node.kind == "CONV_2D" else swap_channels(weights)
    groups = dims.divide(x.shape[3], weights.shape[3])
    window = _read_window(node, weights.type.static_shape[1:3])
    op = Conv(**window, groups=groups if isinstance(groups, int) else 1)
    if op == POINTWISE and x.shape[1:3] == (1, 1) and (stored := _expanded_filters(node)):
        matrix = ops.dequantize(ops.squeeze(stored, 1, 2))
        return activated(node, ops.dense(x, matrix, _bias(node)))
    return activated(node, op(x, weights, _bias(node)))


def _expanded_filters(node: SourceNode) -> Value | None:
    """Return the 8-bit filters of a float convolution, which may stand for a dense layer's."""
    given = node.stored(1)
    expansion = given and given.made_by(Dequantize)
    return expansion.input if expansion and expansion.input.type.quantization else None


@writes(Conv)
def write_conv(node: Node[Conv], w: Writer) -> None:
    if _wrote_bias_apart(node, w):
        return
    op, (x, weights, *given) = node.op, node.operands
    bias = given[0] if given else ops.zeros(weights.shape[:1], x.dtype)
    options = _window_options(op) | dict(zip(("DilationHFactor", "DilationWFactor"), op.dilations))
    if is_depthwise(node):
        options["DepthMultiplier"] = weights.shape[0] // op.groups
        w.emit("DEPTHWISE_CONV_2D", [x, swap_channels(weights), bias], node.outputs, **options)
    else:
        w.emit("CONV_2D", [x, weights, bias], node.outputs, **options)


@reads("CONV_3D")
def read_conv_3d(node: SourceNode) -> Value:
    """Read CONV_3D, whose weights are [*kernel, in, out]."""
    x, weights = node.input(), node.input(1)
    fits = x.rank == weights.rank == 5 and weights.type.is_static
    require(fits, f"{weights.type} do not fit {x.type}")
    op = Conv(**_read_window(node, weights.type.static_shape[:3]))
    return activated(node, op(x, ops.move_axis(weights, -1, 0), _bias(node)))


@reads("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def read_conv_transpose(node: SourceNode) -> Value:
    """Read a transposed convolution, whose padding is given as that of the forward one."""
    shape, weights, x = node.sizes(0), node.input(1), node.input(2)
    rank = 4 if node.kind == "TRANSPOSE_CONV" else 5
    fits = x.rank == weights.rank == len(shape) == rank and weights.type.is_static
    require(fits, f"{weights.type} do not fit {x.type}")
    x = Rounded("asymmetric", 1)(x) if is_hybrid(node, 2) else x
    weights = weights if rank == 4 else ops.move_axis(weights, 3, 0)
    op = ConvTranspose(**_read_window(node, weights.type.static_shape[1:-1], tuple(shape[1:-1])))
    axes = zip(x.shape[1:], op.strides, op.spans, op.before, shape[1:])
    after = tuple((size - 1) * step + span - first - n for size, step, span, first, n in axes)
    return activated(node, replace(op, after=after)(x, weights, node.optional(3)))


@reads("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def read_pool(node: SourceNode) -> Value:
    x, kernel = node.input(), (node.option("FilterHeight"), node.option("FilterWidth"))
    window = _read_window(node, kernel)
    pool = Pool(**window, kind="max" if node.kind == "MAX_POOL_2D" else "average")
    return activated(node, ops.sqrt(pool(ops.mul(x, x))) if node.kind == "L2_POOL_2D" else pool(x))


@writes(Pool)
def write_pool(node: Node[Pool], w: Writer) -> None:
    options = _window_options(node.op) | dict(zip(("FilterHeight", "FilterWidth"), node.op.kernel))
    w.emit(f"{node.op.kind.upper()}_POOL_2D", node.inputs, node.outputs, **options)
