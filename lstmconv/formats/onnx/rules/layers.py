"""Matrix products, convolutions and pools."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, in_float32, reads
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import F32, Dim, Node, Op, Replacement, Shape, TensorType, Uses, Value, dims, rule
from lstmconv.ops import Conv, ConvTranspose, Dense, MatMul, Pad, Pool, Transpose, Window
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.layers import conv_by_phases
from lstmconv.passes.quantize.fusion import stored


@reads("MatMul")
def read_matmul(node: SourceNode) -> Value:
    return ops.matmul(node.input(0), node.input(1))


@reads("Gemm")
def read_gemm(node: SourceNode) -> Value:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    a = ops.move_axis(a, -1, -2) if node.integer("transA", 0) else a
    if b.rank != 2:
        why = "Gemm is supported only with a matrix as B"
        raise UnsupportedError(why, hint="export it as MatMul")
    b = b if node.integer("transB", 0) else ops.transpose(b, (1, 0))
    beta = node.real("beta", 1)
    alpha, c = node.real("alpha", 1), _scaled(c, beta) if c and beta else None
    if c and alpha == 1 and c.shape == b.shape[:1]:
        return ops.dense(a, b, c)
    result = _scaled(ops.dense(a, b), alpha)
    return ops.add(result, c) if c else result


def _scaled(x: Value, factor: float) -> Value:
    if not x.type.is_float and factor % 1:
        raise UnsupportedError(f"scaling {x.dtype} by {factor:g} is not supported")
    return x if factor == 1 else ops.mul(x, factor)


@writes(Dense)
def write_dense(node: Node[Dense], w: Writer) -> None:
    x, _, bias = node.inputs
    if w.opset < 11:
        bias = bias or ops.zeros((), node.input.dtype)
    w.emit("Gemm", [x, _unfused_weights(node, w), bias], node.outputs, transB=1)


@writes(MatMul)
def write_matmul(node: Node[MatMul], w: Writer) -> None:
    w.emit("MatMul", [node.input, _unfused_weights(node, w)], node.outputs)


def _unfused_weights(node: Node[Dense | MatMul], w: Writer) -> Value | str:
    """Without a Sum after 8-bit weights, onnxruntime would round a wider input to 8 bits too."""
    x, weights = map(stored, node.operands[:2])
    is_narrow = x and x.dtype.itemsize == 1
    if is_narrow or not weights or weights.data is None or w.document.folds_weights:
        return node.operands[1]
    return w.emit("Sum", [node.operands[1]])


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def _explicit_window(node: SourceNode, kernel: tuple[int, ...]) -> dict[str, Any]:
    rank = len(kernel)
    strides, dilations = (node.integers(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.integers("pads", [0] * 2 * rank)
    return dict(vars(Window(kernel, strides, dilations, pads[:rank], pads[rank:])))


def _auto_pad(node: SourceNode) -> str:
    return node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")


def read_window(node: SourceNode, x: Value, kernel: tuple[int, ...]) -> dict[str, Any]:
    """Return the attributes of a `Window` over `x`, which is channels-last."""
    window, mode = Window(**_explicit_window(node, kernel)), _auto_pad(node)
    if mode.startswith("SAME"):
        rule = window.same if mode == "SAME_UPPER" else partial(_same_lower, window)
        window = window.padded_by(rule, x.shape[1:-1])
    return dict(vars(window))


def _same_lower(window: Window, space: Shape) -> tuple[Shape, Shape]:
    after, before = window.same(space)
    return before, after


def read_convolution(node: SourceNode, x: Value, weights: Value, bias: Value | None) -> Value:
    x, weights = channels_last(x), channels_last(weights)
    require(weights.type.is_static, "the weights must have a fixed shape")
    window = read_window(node, x, weights.type.static_shape[1:-1])
    return channels_first(Conv(**window, groups=node.integer("group", 1))(x, weights, bias))


@reads("Conv")
def read_conv(node: SourceNode) -> Value:
    return read_convolution(node, node.input(0), node.input(1), node.optional(2))


@reads("ConvTranspose")
def read_conv_transpose(node: SourceNode) -> Value:
    x, weights, groups = channels_last(node.input(0)), node.input(1), node.integer("group", 1)
    require(weights.type.is_static and weights.rank == x.rank, f"{weights.type} are not filters")
    require(groups > 0, "there must be a group")
    kernel, space = weights.type.static_shape[2:], x.shape[1:-1]
    grouped = ops.move_axis(ops.reshape(weights, (groups, -1, *weights.shape[1:])), 1, -1)
    filters = ops.reshape(grouped, (-1, *grouped.shape[2:]))
    op = ConvTranspose(**_explicit_window(node, kernel), groups=groups)
    mode, before, after = _auto_pad(node), op.before, op.after
    extras = node.integers("output_padding", [0] * len(kernel))
    wanted: Sequence[Dim] = node.integers("output_shape", ())[-len(kernel) :]
    if mode.startswith("SAME") and not wanted:
        # As on onnxruntime, a kernel that is shorter than its stride leaves the result shorter.
        parts = zip(space, op.strides, op.spans, extras)
        wanted = [(size - 1) * step + min(step, span + extra) for size, step, span, extra in parts]
    if wanted:
        axes = zip(space, op.strides, op.spans, extras, wanted)
        totals = [(size - 1) * step + span + extra - n for size, step, span, extra, n in axes]
        halves = ((total + (mode != "SAME_UPPER")) // 2 for total in totals)
        before = tuple(dims.maximum(half, 0) for half in halves)
        after = tuple(total - first for total, first in zip(totals, before))
    after = tuple(pad - extra for pad, extra in zip(after, extras))
    return channels_first(replace(op, before=before, after=after)(x, filters, node.optional(2)))


@reads("LpPool")
@in_float32
def read_lp_pool(node: SourceNode) -> Value:
    x, p = node.input(), node.integer("p", 2)
    require(p > 0, "p must be positive")
    kernel, pow_ = node.integers("kernel_shape"), ops.Binary("pow")
    means = _pool(node, channels_last(pow_(ops.absolute(x), p)), counts_all=True)
    return pow_(ops.mul(means, math.prod(kernel)), 1 / p)


@reads("MaxPool", "AveragePool")
def read_pool(node: SourceNode) -> Value:
    x = channels_last(node.input())
    if x.type.is_float:
        return _pool(node, x)
    if q := x.type.quantization:
        return ops.Quantize(x.dtype, q)(_pool(node, ops.dequantize(x)))
    return ops.cast(_pool(node, ops.cast(x, F32)), x.dtype)


def _pool(node: SourceNode, x: Value, counts_all: bool = False) -> Value:
    """Pool `x`. With `counts_all`, an average counts zeros wherever the window leaves the input."""
    window = read_window(node, x, node.integers("kernel_shape"))
    op = Pool(**window, kind="max" if node.kind == "MaxPool" else "average")
    op.check_attributes(x.type)
    if op.kind == "max" and op.padding and max(op.dilations) > 1:
        why = "onnxruntime and the standard differ on a dilated pool with auto_pad SAME"
        raise UnsupportedError(why, hint="export it with explicit pads")
    if not node.integer("ceil_mode", 0) or op.padding:  # SAME leaves no remainder to round
        is_counted = counts_all or (op.kind == "average" and node.integer("count_include_pad", 0))
        return channels_first(_unpadded(op)(_padded(op, x)) if is_counted else op(x))
    space = x.shape[1:-1]
    if counts_all:
        ceiled = op.padded_by(partial(_ceil_padding, op), space)
        return channels_first(_unpadded(op)(_padded(ceiled, x)))
    if op.kind == "average" and node.integer("count_include_pad", 0):
        overhang = tuple(_overhang(op, space))
        return channels_first(replace(_unpadded(op), after=overhang)(_padded(op, x)))
    return channels_first(op.padded_by(partial(_ceil_padding, op), space)(x))


def _padded(op: Pool, x: Value) -> Value:
    return Pad((0, *op.before, 0), (0, *op.after, 0))(x)


def _unpadded(op: Pool) -> Pool:
    none = (0,) * len(op.kernel)
    return replace(op, before=none, after=none, padding=None) if op.is_padded else op


def _ceil_padding(op: Pool, space: Shape) -> tuple[Shape, Shape]:
    return op.before, tuple(pad + extra for pad, extra in zip(op.after, _overhang(op, space)))


def _overhang(op: Pool, space: Shape) -> list[Dim]:
    """Return how far `ceil_mode` reaches past the padding. No window starts in that padding."""
    extras = []
    for size, before, after, span, step in zip(space, op.before, op.after, op.spans, op.strides):
        padded = before + size + after
        last = dims.minimum((padded - span + step - 1) // step, (before + size - 1) // step)
        extras.append(dims.maximum(last * step + span - padded, 0))
    return extras


@dataclass(frozen=True)
class ChannelsFirst(Op):
    """A convolution or pool whose input, weights and output have ONNX's layout."""

    inner: Conv | ConvTranspose | Pool

    folds = False

    @property
    def label(self) -> str:
        return self.inner.label

    def infer(self, x: TensorType, *rest: TensorType | None) -> TensorType:
        to_last = Transpose((0, *range(2, x.rank), 1))
        operands = (to_last.infer(t) if t and t.rank > 1 else t for t in (x, *rest))
        return to_last.inverse.infer(self.inner.infer(*operands))  # type: ignore[arg-type]


def _fits_operator(node: Node[ConvTranspose]) -> bool:
    op = node.op
    fixed = dims.is_static(op.before + op.after) and node.operands[1].data is not None
    return fixed and all(dims.at_least(pad + step, 1) for pad, step in zip(op.after, op.strides))


PLAIN_TRANSPOSED = Condition(
    "its weights are plain constants, and it adds less than a stride",
    _fits_operator,
    conv_by_phases,
)


@rule(Conv, ConvTranspose, Pool)
def use_channels_first(node: Node[Conv | ConvTranspose | Pool], uses: Uses) -> Replacement:
    op = node.op
    operands = (channels_first(v) if v and v.rank > 1 else v for v in node.inputs)
    return channels_last(ChannelsFirst(op)(*operands))


@writes(ChannelsFirst)
def write_window(node: Node[ChannelsFirst], w: Writer) -> None:
    op = node.op.inner
    window = {"kernel_shape": op.kernel, "strides": op.strides, "pads": op.before + op.after}
    if max(op.dilations) > 1:
        window["dilations"] = op.dilations
    if isinstance(op, ConvTranspose):
        x, weights, bias = node.inputs
        grouped = ops.reshape(node.operands[1], (op.groups, -1, *node.operands[1].shape[1:]))
        weights = ops.reshape(ops.move_axis(grouped, 1, 2), (-1, grouped.shape[1], *op.kernel))
        window["pads"] = op.before + tuple(dims.maximum(pad, 0) for pad in op.after)
        window["output_padding"] = tuple(dims.maximum(-pad, 0) for pad in op.after)
        w.emit("ConvTranspose", [x, weights, bias], node.outputs, group=op.groups, **window)
        return
    if isinstance(op, Conv):
        w.emit("Conv", node.inputs, node.outputs, group=op.groups, **window)
        return
    w.needs({"max": 10, "average": 19}[op.kind] if "dilations" in window else 0)
    # onnxruntime 1.20 moves a Pad into the pool after it, and forgets to count its zeros.
    counts = {"count_include_pad": 1} if op.kind == "average" and not op.is_padded else {}
    w.emit(f"{op.kind.title()}Pool", node.inputs, node.outputs, **window, **counts)
