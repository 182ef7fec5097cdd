"""Read what onnxruntime's `quantize_dynamic` writes, as hybrid ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.fused import add_optional
from lstmconv.formats.onnx.rules.layers import channels_first, channels_last, read_convolution
from lstmconv.formats.onnx.rules.quantized import saturated
from lstmconv.formats.onnx.rules.recurrent import read_layer
from lstmconv.ir import Model, Node, Op, Replacement, Uses, Value, constant, rewrite, rule
from lstmconv.ir.types import F32, I8, I32, U8, Quantization, TensorType
from lstmconv.ops.quantized import HybridLstm, Rounded


@dataclass(frozen=True)
class _DynamicQuantize(Op):
    """Returns x as uint8, with its scale and its zero point."""

    folds = False

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        require(x.dtype == F32, f"cannot quantize {x}")
        return TensorType(U8, x.shape), TensorType(F32, ()), TensorType(U8, ())


@dataclass(frozen=True)
class _IntegerProduct(Op):
    """Computes `multiply(x - its zero point, weights - theirs)` as int32."""

    multiply: Callable[[Value, Value], Value]
    convolves: bool

    folds = False

    def infer(self, x: TensorType, weights: TensorType, *_: TensorType | None) -> TensorType:
        require({x.dtype, weights.dtype} <= {I8, U8}, f"cannot multiply {x} by {weights}")
        reals = (Value(TensorType(F32, each.shape)) for each in (x, weights))
        return TensorType(I32, self.multiply(*reals).shape)

    def real_weights(self, weights: Value, zero_points: Value | None, scales: Value) -> Value:
        axis = 0 if self.convolves else weights.rank - 1
        offsets = ops.cast(zero_points, F32) if zero_points else constant(0, F32)
        if weights.data is None or offsets.data is None or offsets.rank > 1:
            trailing = [1] * (weights.rank - 1 - axis)
            offsets = ops.reshape(offsets, (-1, *trailing)) if offsets.rank == 1 else offsets
            return ops.mul(ops.sub(ops.cast(weights, F32), offsets), scales)
        count = max(np.size(scales.data), offsets.data.size)  # type: ignore[arg-type]
        q = Quantization.of(np.resize(scales.data, count), offsets.data, axis)  # type: ignore[arg-type]
        return ops.dequantize(constant(weights.data, q=q))


@reads("DynamicQuantizeLinear")
def read_dynamic_quantize(node: SourceNode) -> Sequence[Value]:
    return _DynamicQuantize().apply(node.input())


@reads("MatMulInteger", "ConvInteger")
def read_integer_product(node: SourceNode) -> Value:
    op = _IntegerProduct(ops.matmul, False)
    if node.kind == "ConvInteger":
        op = _IntegerProduct(partial(read_convolution, node, bias=None), True)
    return op(node.input(0), node.input(1), node.optional(2), node.optional(3))


@reads("com.microsoft.MatMulIntegerToFloat")
def read_scaled_product(node: SourceNode) -> Value:
    return _as_floats(*map(node.input, range(4)), *map(node.optional, (4, 5, 6)))


@reads("com.microsoft.DynamicQuantizeMatMul")
def read_dynamic_product(node: SourceNode) -> Value:
    x, scale, zero_point = _DynamicQuantize().apply(node.input())
    optional = map(node.optional, (3, 4))
    return _as_floats(x, node.input(1), scale, node.input(2), zero_point, *optional)


def _as_floats(x: Value, weights: Value, scale: Value, scales: Value, *rest: Value | None) -> Value:
    *zero_points, bias = rest
    sums = _IntegerProduct(ops.matmul, False)(x, weights, *zero_points)
    return add_optional(ops.mul(ops.cast(sums, scale.dtype), ops.mul(scale, scales)), bias)


@reads("com.microsoft.DynamicQuantizeLSTM")
def read_dynamic_lstm(node: SourceNode) -> Sequence[Value]:
    def matrices(index: int, scales_index: int) -> Value:
        """Dequantize matrices that are stored as [directions, inputs, gates * units]."""
        given = map(node.input, (index, scales_index, scales_index + 1))
        stored, scales, zero_points = (value.data for value in given)
        if stored is None or scales is None or zero_points is None:
            raise UnsupportedError("the weights and their scales must be constants")
        fits = stored.ndim == 3 and scales.shape[:1] == zero_points.shape[:1] == stored.shape[:1]
        require(fits, f"the scales do not fit input {index}")
        parts = zip(stored, map(partial(Quantization.of, axis=0), scales, zero_points))
        return ops.stack([ops.dequantize(constant(part.T, q=q)) for part, q in parts])

    cell = partial(HybridLstm, rounding="whole")
    return read_layer(node, "LSTM", matrices(1, 8), matrices(2, 10), cell)


def with_hybrid_ops(model: Model) -> Model:
    """Turn integer products that are rescaled at once into hybrid ops, and the rest into floats."""
    graph = model.graph
    if any(isinstance(node.op, _DynamicQuantize | _IntegerProduct) for node in graph.walk()):
        graph = rewrite(graph, [_scaled_product])
        graph = rewrite(graph, [_decompose_quantize, _decompose_product])
    return model.with_graph(graph)


@rule(ops.Binary)
def _scaled_product(node: Node[ops.Binary], uses: Uses) -> Replacement:
    sums, factor = sorted(node.operands, key=lambda value: not value.made_by(ops.Cast))
    cast, scaling = sums.made_by(ops.Cast), factor.made_by(ops.Binary)
    product = cast.input.made_by(_IntegerProduct) if cast else None
    source = product.input.made_by(_DynamicQuantize) if product else None
    if not product or not source or not scaling or {node.op, scaling.op} != {ops.mul}:
        return None
    op, (_, weights, zero_point, zero_points) = product.op, product.inputs
    own, scales = sorted(scaling.operands, key=lambda value: value.data is not None)
    if (own, zero_point) != source.outputs[1:] or scales.data is None or not weights:
        return None
    if np.any(scales.data <= 0) or scales.rank > 1 or (op.convolves and scales.data.size > 1):
        return None
    x, rounded = source.input, Rounded("whole", 0)
    x = channels_first(rounded(channels_last(x))) if op.convolves else rounded(x)
    return op.multiply(x, op.real_weights(weights, zero_points, scales))


@rule(_DynamicQuantize)
def _decompose_quantize(node: Node[_DynamicQuantize], uses: Uses) -> Replacement:
    x, nearest = node.input, ops.Unary("round")
    low = ops.minimum(ops.reduce("min", x, range(x.rank)), 0)
    span = ops.sub(ops.maximum(ops.reduce("max", x, range(x.rank)), 0), low)
    scale = ops.where(ops.less(0, span), ops.div(span, 255), 1)
    zero_point = nearest(ops.div(ops.neg(low), scale))
    steps = saturated(ops.add(nearest(ops.div(x, scale)), zero_point), U8)
    return ops.cast(steps, U8), scale, ops.cast(zero_point, U8)


@rule(_IntegerProduct)
def _decompose_product(node: Node[_IntegerProduct], uses: Uses) -> Replacement:
    op, x, (zero_point, zero_points) = node.op, ops.cast(node.input, F32), node.inputs[2:]
    if zero_point:
        by_row = zero_point.rank == 1 and x.rank > 1
        x = ops.sub(x, ops.cast(ops.unsqueeze(zero_point, 1) if by_row else zero_point, F32))
    weights = op.real_weights(node.operands[1], zero_points, constant(1, F32))
    return ops.cast(op.multiply(x, weights), I32)
