"""Read the operators of onnxruntime's optimizer as the standard operators that it fused."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.elementwise import ACTIVATIONS, selu
from lstmconv.ir import Value

_GELUS = {"Gelu": "gelu", "BiasGelu": "gelu", "FastGelu": "gelu_tanh"}


def contributed(*names: str) -> list[str]:
    return [f"com.microsoft.{name}" for name in names]


def add_optional(x: Value, other: Value | None) -> Value:
    return ops.add(x, other) if other else x


def _activated(node: SourceNode, x: Value, parameters: Sequence[float | None]) -> Value:
    name = node.string("activation") if "activation" in node.attributes else "Affine"
    if name == "Clip" and len(bounds := [each for each in parameters if each is not None]) == 2:
        return ops.Clip(*bounds)(x)
    if name not in ACTIVATIONS:
        raise UnsupportedError(f"the fused activation {name} is not supported")
    kind, defaults = ACTIVATIONS[name]
    pairs = zip([*parameters, None, None], defaults)
    return ops.Activation(kind, *(default if own is None else own for own, default in pairs))(x)


@reads(*contributed("FusedConv"))
def read_fused_conv(node: SourceNode) -> Value:
    y = add_optional(node.read_as("Conv", *map(node.optional, range(3))), node.optional(3))
    return _activated(node, y, node.reals("activation_params"))


@reads(*contributed("FusedGemm"))
def read_fused_gemm(node: SourceNode) -> Value:
    names = "activation_alpha", "activation_beta"
    parameters = [node.real(name) if name in node.attributes else None for name in names]
    y = node.read_as("Gemm", *map(node.optional, range(3)))
    if "activation" in node.attributes and node.string("activation") == "Selu":
        return selu(node, y, "activation_")
    return _activated(node, y, parameters)


@reads(*contributed("FusedMatMul", "TransposeMatMul"))
def read_fused_matmul(node: SourceNode) -> Value:
    def factor(x: Value, side: str) -> Value:
        x = ops.move_axis(x, 0, -2) if node.integer(f"transBatch{side}", 0) else x
        return ops.move_axis(x, -1, -2) if node.integer(f"trans{side}", 0) and x.rank > 1 else x

    product = ops.matmul(factor(node.input(0), "A"), factor(node.input(1), "B"))
    return ops.mul(product, node.real("alpha", 1))


@reads(*contributed(*_GELUS))
def read_gelu(node: SourceNode) -> Value:
    return ops.Unary(_GELUS[node.proto.op_type])(add_optional(node.input(), node.optional(1)))


@reads(*contributed("QuickGelu"))
def read_quick_gelu(node: SourceNode) -> Value:
    return node.read_as("Swish", node.input(), alpha=node.real("alpha", 1.702))


@reads(*contributed("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def read_skip_norm(node: SourceNode) -> list[Value]:
    """Read a skip norm. Outputs 1 and 2 are training statistics, and output 3 is the sum."""
    if any(name and name in node.scope.readers for name in node.proto.output[1:3]):
        raise UnsupportedError(f"the statistics of {node.kind} are not supported")
    is_rms, epsilon = "Simplified" in node.kind, node.real("epsilon", 1e-12)
    x = add_optional(ops.add(node.input(0), node.input(1)), node.optional(3 if is_rms else 4))
    if is_rms:
        y = node.read_as("RMSNormalization", x, node.input(2), epsilon=epsilon)
    else:
        y = node.read_as("LayerNormalization", x, node.input(2), node.optional(3), epsilon=epsilon)
    return [y, x, x, x]
