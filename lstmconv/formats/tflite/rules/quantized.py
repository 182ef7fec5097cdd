"""Ordinary operators in their integer and hybrid forms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.tflite.reader import SourceNode
from lstmconv.formats.tflite.rules.elementwise import CLIPS
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import Inputs, Model, Node, Op, Value, constant, dims
from lstmconv.ir.rewrite import Replacement, Uses, rule, transform
from lstmconv.ir.types import F32, I8, I16, I64, U8, Quantization, TensorType
from lstmconv.ops import Conv, Dense, Dequantize, Quantize, Weighted
from lstmconv.ops.quantized import Quantized, Rounded
from lstmconv.passes.legalize.decompositions.layers import is_depthwise
from lstmconv.passes.quantize.fusion import (
    integer_bias,
    product_scales,
    quantizer_of,
    stored,
    with_sign_flipped,
)


def real_weights(weights: Value) -> Value:
    """Dequantize a hybrid operator's int8 weights, which old converters declared as uint8."""
    if weights.dtype == U8 and weights.data is not None:
        scale = quantizer_of(weights).quantization.scale
        weights = constant(weights.data.view(I8), q=Quantization.of(scale))
    return ops.dequantize(weights)


def is_hybrid(node: SourceNode, position: int = 0) -> bool:
    """Say whether the input at this position is float, and the weights are quantized."""
    x, weights = node.stored(position), node.stored(1)
    return bool(x and x.dtype == F32 and weights and weights.type.quantization)


def read_factors(node: SourceNode, x: Value) -> tuple[Value, Value]:
    """Read the input and the weights of a product or a convolution, which may be hybrid."""
    weights = node.stored(1)
    if not is_hybrid(node) or not weights:
        return x, node.input(1)
    dense, q = "CONV" not in node.kind, quantizer_of(weights).quantization
    asymmetric = node.option("AsymmetricQuantizeInputs") if dense else q.axis is not None
    rounded = Rounded("asymmetric" if asymmetric else "symmetric", x.rank - 1 if dense else 1)
    return rounded(x), real_weights(weights)


def hybrid_weights(real: Value, per_channel: bool) -> Value | None:
    """Return the stored form of real weights, if a hybrid kernel takes it."""
    weights = stored(real)
    q = weights and weights.type.quantization
    if not weights or not q or weights.data is None:
        return None
    weights = with_sign_flipped(weights) if weights.dtype == U8 else weights
    data = weights.data
    if weights.dtype != I8 or any(quantizer_of(weights).quantization.zero_points):
        return None
    if per_channel and q.axis == 0:
        return constant(data, q=Quantization.of(q.scales, 0, 0))
    return constant(data, q=Quantization.of(q.scales[0])) if len(set(q.scales)) == 1 else None


@dataclass(frozen=True)
class Hybrid(Op):
    """A dense layer or a convolution that takes a float input and int8 weights."""

    inner: Weighted
    asymmetric: bool

    folds = False

    @property
    def label(self) -> str:
        return self.inner.label

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> TensorType:
        return self.inner.infer(x, TensorType(F32, weights.shape), bias)


def with_signed_activations(model: Model, diagnostics: Diagnostics) -> Model:
    """ONNX may pair uint8 activations with int8 weights. TFLite's kernels need int8 for both."""
    graph = model.graph

    def quantizer_like(x: Value) -> Quantize:
        q = quantizer_of(x).quantization
        return Quantize(I8, Quantization.of(q.scales, np.subtract(q.zero_points, 128), q.axis))

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        if x and isinstance(node.op, Quantize) and node.op.dtype == U8:
            return [node.op(ops.dequantize(quantizer_like(node.output)(x)))]
        if not x or not isinstance(node.op, Dequantize) or x.dtype != U8:
            return None
        if made := x.made_by(Quantize):
            return [made.input]
        real = ops.dequantize(x)
        return [ops.dequantize(quantizer_like(x)(ops.expanded(real)))]

    def is_mixed(node: Node[Any]) -> bool:
        x, weights = map(stored, node.operands[:2])
        if not x or not weights or x.dtype != U8:
            return False
        return weights.dtype == I8 or quantizer_of(weights).quantization.axis is not None

    mixed = any(is_mixed(node) for node in graph.walk() if isinstance(node.op, Weighted))
    return model.with_graph(transform(graph, visit)) if mixed else model


@rule(Weighted)
def use_hybrid_kernel(node: Node[Weighted], uses: Uses) -> Replacement:
    source = node.input
    while source.producer and source.producer.op.moves_only:
        source = source.producer.input
    rounded, weights = source.made_by(Rounded), hybrid_weights(node.operands[1], per_channel=True)
    if not rounded or not weights:
        return None
    if isinstance(node.op, Conv) and node.op.groups > 1:
        per_channel = quantizer_of(weights).quantization.axis is not None
        if not (per_channel and is_depthwise(node)):  # type: ignore[arg-type]
            return None
    op, bias = Hybrid(node.op, rounded.op.rounding != "symmetric"), node.inputs[2]
    scaled = _scaled_afterwards(op, node.input, weights, bias) if type(node.op) is Dense else None
    return scaled or op(node.input, weights, bias)


def _scaled_afterwards(op: Hybrid, x: Value, weights: Value, bias: Value | None) -> Value | None:
    """A scale for each row needs TFLite 2.17. One scale, and a MUL for the ratios, needs 2.3."""
    scales = np.array(quantizer_of(weights).quantization.scales, F32)
    offsets = ops.known_data(bias) if bias else np.zeros(())
    if len(set(scales)) == 1 or offsets is None:
        return None
    with np.errstate(all="ignore"):
        ratios = scales / scales.max()
        offsets = offsets / ratios
    if not np.isfinite(offsets).all():
        return None
    shared = constant(weights.data, q=Quantization.of(scales.max()))
    return ops.mul(op(x, shared, bias and constant(offsets, F32)), constant(ratios))


@rule(ops.Slice)
def reverse_by_parts(node: Node[ops.Slice], uses: Uses) -> Replacement:
    """Ethos-U55 and U65 cannot reverse an axis, as a backward LSTM needs."""
    x, op = node.input, node.op
    axes = op.core_axes(x.shape)
    if len(axes) != 1 or op.steps[axes[0]] != -1 or not x.type.quantization:
        return None
    (axis,), counts = axes, node.output.type.static_shape
    parts = [ops.narrow(x, axis, op.starts[axis] - k, 1) for k in range(counts[axis])]
    return ops.concat(parts, axis)


def _write_as(op: Op, inputs: Inputs, node: Node[Any], w: Writer) -> dict[str, Any]:
    """Write the float op's operator with this node's types, and give its options."""
    stand_in = Node(op, inputs, [node.output.type])
    w.write_nodes([stand_in])
    w.refs[node.output] = index = w.refs[stand_in.output]
    return w.makers[index].options if index in w.makers else {}


@writes(Dequantize)
def write_dequantize(node: Node[Dequantize], w: Writer) -> None:
    """LiteRT expands a constant once, into memory that moves when a state is resized.

    Behind a RESHAPE the weights no longer count as constant, and are expanded on every call.
    """
    if w.expands_in_rank_4(node.output):
        reshape = ops.Reshape(node.output.shape)
        w.refs[node.output] = w.ref(reshape.unfolded(w.as_filters(node.output)))
        return
    source = w.ref(node.input)
    if w.context.resizes_state and node.input.data is not None:
        source = w.tensor(node.input.type, "weight")
        w.emit("RESHAPE", [node.input, w.vector(node.input.shape)], [source])
    w.emit("DEQUANTIZE", [source], node.outputs)


@writes(Hybrid)
def write_hybrid(node: Node[Hybrid], w: Writer) -> None:
    inner, inputs = node.op.inner, list(node.inputs)
    if isinstance(inner, Conv) and inner.groups == 1 and w.context.resizes_state:
        # The hybrid kernel sums its weights once, into memory that moves when a state is resized.
        inputs[1] = ops.dequantize(node.operands[1])
    options = _write_as(inner, inputs, node, w)
    if isinstance(inner, Dense):
        options["AsymmetricQuantizeInputs"] = node.op.asymmetric


def _needs_rows(x: Value, weights: Value) -> bool:
    """Up to LiteRT 1.0, the reference kernel for channel scales takes any output for a matrix.

    It reads only the first two sizes, and so computes garbage. 16x8 with a bias always runs on it.
    """
    return x.rank != 2 and quantizer_of(weights).quantization.axis is not None


def _write_as_rows(node: Node[Quantized], w: Writer) -> dict[str, Any]:
    *batch, units = shape = node.output.shape
    rows = Value(node.output.type.with_shape((dims.product(batch), units)))
    x = node.input
    if w.context.is_compiled:  # the GPU accelerator fails where the two ranks differ
        x = ops.reshape(x, (rows.shape[0], x.shape[-1]))
    product = w.emit("FULLY_CONNECTED", [x, *node.inputs[1:]], [rows], FusedActivationFunction=0)
    w.emit("RESHAPE", [rows, w.reshape_target(shape)], node.outputs)
    return product.options


@writes(Quantized)
def write_quantized(node: Node[Quantized], w: Writer) -> None:
    op, inputs, x = node.op, list(node.inputs), node.input
    if isinstance(op.inner, Conv) and not inputs[2]:
        zeros = ops.zeros(node.output.shape[-1:], F32)
        inputs[2] = integer_bias(zeros, product_scales(*node.operands), x.dtype)
    elif isinstance(op.inner, Conv) and x.dtype == I16:  # depthwise kernels read no other bias
        inputs[2] = constant(node.operands[2].data, I64, node.operands[2].type.quantization)
    if op.inner == ops.prelu and node.operands[1].type.size == 1:
        slope = ops.dequantize(node.operands[1])
        inputs[1] = slope if ops.is_constant(slope) else inputs[1]  # it becomes an option
    if isinstance(op.inner, Dense) and _needs_rows(*node.operands[:2]):
        options = _write_as_rows(node, w)
    else:
        options = _write_as(op.inner or op.result, inputs, node, w)
    if op.activation in CLIPS:
        options["FusedActivationFunction"] = list(CLIPS).index(op.activation) + 1
    if op.inner in (ops.add, ops.sub) and x.dtype == I16:
        options["PotScaleInt16"] = False
