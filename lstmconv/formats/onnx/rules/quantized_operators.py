"""Read each QLinear operator as a float one between Dequantize and Quantize."""

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.fused import contributed
from lstmconv.formats.onnx.rules.layers import channels_first, channels_last
from lstmconv.ir import F32, Value

# Their inputs are a tensor, its scale and its zero point, for each operand, and then the output's.
_OPERANDS = {
    "Add": 2, "Mul": 2, "Sigmoid": 1, "LeakyRelu": 1, "Softmax": 1, "ReduceMean": 1,
    "AveragePool": 1, "GlobalAveragePool": 1,
}  # fmt: skip


def _dequantized(node: SourceNode, first: int, axis: int = 1) -> Value:
    if node.input(first + 1).rank > 1:
        raise UnsupportedError("scales for each matrix of a batch are not supported")
    given = map(node.optional, range(first, first + 3))
    return ops.cast(node.read_as("DequantizeLinear", *given, axis=axis), F32)


def _quantized(node: SourceNode, y: Value, first: int, like: Value) -> Value:
    zero_point = node.optional(first + 1) or ops.zeros((), like.dtype)
    return node.read_as("QuantizeLinear", y, node.input(first), zero_point, axis=-1)


def _bias(node: SourceNode, position: int, factor: float = 1) -> Value | None:
    """Dequantize a bias, which is stored in the scale of the products."""
    scales = ops.mul(ops.mul(node.input(1), node.input(4)), factor)
    bias = node.optional(position)
    return bias and node.read_as("DequantizeLinear", bias, scales, axis=-1)


def _in_layout(node: SourceNode, kind: str, x: Value, *others: Value | None) -> Value:
    opset = node.integer("opset", 0)
    if node.integer("channels_last", 0):
        return channels_last(node.read_as(kind, channels_first(x), *others))
    return node.read_as(kind, x, *others, opset=opset)


@reads(*contributed(*(f"QLinear{kind}" for kind in _OPERANDS)))
def read_quantized(node: SourceNode) -> Value:
    kind = node.proto.op_type.removeprefix("QLinear")
    operands = [_dequantized(node, 3 * k) for k in range(_OPERANDS[kind])]
    return _quantized(node, _in_layout(node, kind, *operands), 3 * len(operands), node.input())


@reads("QLinearConv", *contributed("QLinearConv"))
def read_quantized_conv(node: SourceNode) -> Value:
    x, weights = _dequantized(node, 0), _dequantized(node, 3, axis=0)
    y = _in_layout(node, "Conv", x, weights, _bias(node, 8))
    return _quantized(node, y, 6, node.input())


@reads("QLinearMatMul")
def read_quantized_matmul(node: SourceNode) -> Value:
    y = ops.matmul(_dequantized(node, 0, -2), _dequantized(node, 3, -1))
    return _quantized(node, y, 6, node.input())


@reads(*contributed("QGemm"))
def read_quantized_gemm(node: SourceNode) -> Value:
    weights = _dequantized(node, 3, axis=1 - node.integer("transB", 0))
    y = node.read_as("Gemm", _dequantized(node, 0), weights, _bias(node, 6, node.real("alpha", 1)))
    return _quantized(node, y, 7, node.input()) if node.optional(7) else y


@reads(*contributed("QLinearConcat"))
def read_quantized_concat(node: SourceNode) -> Value:
    parts = [_dequantized(node, first) for first in range(2, node.input_count, 3)]
    return _quantized(node, ops.concat(parts, node.integer("axis")), 0, node.input(2))


@reads(*contributed("QLinearWhere"))
def read_quantized_where(node: SourceNode) -> Value:
    y = ops.where(node.input(), _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, y, 7, node.input(1))
