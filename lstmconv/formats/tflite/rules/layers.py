"""Matrix products, convolutions and pools."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.rules.elementwise import activated
from lstmconv.formats.tflite.rules.quantized import read_factors
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import Node, Value, dims
from lstmconv.ops import Conv, Dense, Dequantize, MatMul, Pool, Transpose, Window
from lstmconv.passes.legalize.decompositions.layers import is_depthwise

_SAME, _VALID = 0, 1
_POOLS = {"MAX_POOL_2D": "max", "AVERAGE_POOL_2D": "average"}
_SWAP_CHANNELS = Transpose((3, 1, 2, 0))


def swap_channels(weights: Value) -> Value:
    """Between [out, h, w, 1] and a depthwise filter's [1, h, w, out], keeping weights compact."""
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
    keeps = node.input.rank != 2
    w.emit(
        "FULLY_CONNECTED", node.inputs, node.outputs, FusedActivationFunction=0, KeepNumDims=keeps
    )


@reads("BATCH_MATMUL")
def read_matmul(node: SourceNode) -> Value:
    a, b = (
        ops.move_axis(node.input(index), -1, -2) if node.option(flag) else node.input(index)
        for index, flag in enumerate(("AdjX", "AdjY"))
    )
    return MatMul()(a, b)


@writes(MatMul)
def write_matmul(node: Node[MatMul], w: Writer) -> None:
    w.emit("BATCH_MATMUL", node.inputs, node.outputs, AdjX=False, AdjY=False)


def _read_window(node: SourceNode, kernel: tuple[int, ...]) -> dict[str, Any]:
    strides = node.option("StrideH"), node.option("StrideW")
    dilations = node.option("DilationHFactor", 1), node.option("DilationWFactor", 1)
    window = Window(kernel, strides, dilations, (0, 0), (0, 0))
    if node.option("Padding") == _SAME:
        before, after = ops.same_padding(node.input().shape[1:-1], window.spans, strides)
        window = replace(window, before=before, after=after)
    return dict(vars(window))


def _window_options(op: Window) -> dict[str, Any]:
    padding = _SAME if op.is_padded else _VALID
    return {
        "Padding": padding,
        "StrideH": op.strides[0],
        "StrideW": op.strides[1],
        "FusedActivationFunction": 0,
    }


@reads("CONV_2D", "DEPTHWISE_CONV_2D")
def read_conv(node: SourceNode) -> Value:
    x, weights = read_factors(node, node.input(0))
    why = f"weights {weights.type} do not fit the input {x.type}"
    require(x.rank == weights.rank == 4 and weights.type.is_static and 0 not in weights.shape, why)
    weights = weights if node.kind == "CONV_2D" else swap_channels(weights)
    groups = dims.divide(x.shape[3], weights.shape[3])
    window = _read_window(node, weights.type.static_shape[1:3])
    op = Conv(**window, groups=groups if isinstance(groups, int) else 1)
    return activated(node, op(x, weights, _bias(node)))


@writes(Conv)
def write_conv(node: Node[Conv], w: Writer) -> None:
    op, (x, weights, *given) = node.op, node.operands
    bias = given[0] if given else ops.zeros(weights.shape[:1], x.dtype)
    options = _window_options(op) | dict(zip(("DilationHFactor", "DilationWFactor"), op.dilations))
    if is_depthwise(node):
        options["DepthMultiplier"] = weights.shape[0] // op.groups
        w.emit("DEPTHWISE_CONV_2D", [x, swap_channels(weights), bias], node.outputs, **options)
    else:
        w.emit("CONV_2D", [x, weights, bias], node.outputs, **options)


@reads("TRANSPOSE_CONV")
def read_conv_transpose(node: SourceNode) -> Value:
    """Its padding is that of the convolution that would take the output back to the input."""
    shape, weights, x = node.sizes(0), node.input(1), node.input(2)
    require(x.rank == weights.rank == len(shape) == 4, f"{weights.type} do not fit {x.type}")
    strides, kernel = (
        (node.option("StrideH"), node.option("StrideW")),
        weights.type.static_shape[1:3],
    )
    same = node.option("Padding") == _SAME
    before = ops.same_padding(tuple(shape[1:3]), kernel, strides)[0] if same else (0, 0)
    axes = zip(x.shape[1:], strides, kernel, before, shape[1:])
    after = tuple((size - 1) * step + span - first - n for size, step, span, first, n in axes)
    op = ops.ConvTranspose(kernel, strides, (1, 1), before, after)
    return activated(node, op(x, weights, node.optional(3)))


@reads(*_POOLS)
def read_pool(node: SourceNode) -> Value:
    window = _read_window(node, (node.option("FilterHeight"), node.option("FilterWidth")))
    return activated(node, Pool(**window, kind=_POOLS[node.kind])(node.input()))  # type: ignore[arg-type]


@writes(Pool)
def write_pool(node: Node[Pool], w: Writer) -> None:
    options = _window_options(node.op) | dict(zip(("FilterHeight", "FilterWidth"), node.op.kernel))
    w.emit(f"{node.op.kind.upper()}_POOL_2D", node.inputs, node.outputs, **options)
