"""Arithmetic, comparisons, activations and casts."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import CODES, dtype_of
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import BOOL, F16, F32, F64, I8, Node, Quantization, Value, constant
from lstmconv.ops import Activation, Binary, Cast, Clip, Unary, Where

_UNARY = {
    kind.title().replace("_", ""): kind
    for kind in ops.elementwise.UNARY
    if kind not in ("elu", "gelu", "gelu_tanh", "rsqrt")
}
_BINARY = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Max": "maximum", "Min": "minimum",
    "PRelu": "prelu", "And": "and", "Or": "or", "Equal": "equal", "Less": "less",
    "LessOrEqual": "less_equal", "Sum": "add",
}  # fmt: skip
NAMES = {kind: name for name, kind in reversed([*_UNARY.items(), *_BINARY.items()])}
NAMES |= {"elu": "Elu", "pow": "Pow", "mod": "Mod"}

# Each activation maps to its kind in the IR, and the default of each parameter that it takes.
ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Sigmoid": ("sigmoid", ()),
    "Tanh": ("tanh", ()),
    "Softplus": ("softplus", ()),
    "Relu": ("relu", ()),
    "Softsign": ("softsign", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "ThresholdedRelu": ("thresholded_relu", (1,)),
    "Elu": ("elu", (1,)),
    "HardSigmoid": ("hard_sigmoid", (0.2, 0.5)),
    "Affine": ("affine", (1, 0)),
    "ScaledTanh": ("scaled_tanh", (1, 1)),
}
_COMPOSED: dict[str, Callable[..., Value]] = {
    "Greater": lambda a, b: ops.less(b, a),
    "GreaterOrEqual": lambda a, b: ops.less_equal(b, a),
    "Xor": ops.not_equal,
    "Reciprocal": lambda x: ops.div(1, x),
    "Mish": lambda x: ops.mul(x, ops.tanh(Unary("softplus")(x))),
    "Expm1": ops.expm1,
    "Log1p": ops.log1p,
    "IsNaN": lambda x: ops.not_equal(x, x),
}
_TAKE_TWO = {"Greater", "GreaterOrEqual", "Xor"}
_STEPS = Quantization.of(1)
_FLOAT32_MAX = 3.4028234e38


@reads(*_UNARY)
def read_unary(node: SourceNode) -> Value:
    return Unary(_UNARY[node.kind])(node.input())


@reads(*_BINARY)
def read_binary(node: SourceNode) -> Value:
    variadic = node.kind in ("Max", "Min", "Sum")
    operands = node.inputs if variadic else [node.input(0), node.input(1)]
    weights = _scaled_weights(*operands) if node.kind == "Mul" else None
    return weights or reduce(Binary(_BINARY[node.kind]), operands)


def _scaled_weights(*factors: Value) -> Value | None:
    """Keep int8 weights that are cast and then scaled as they are stored. `read_cast` starts it."""
    steps, scales = sorted(factors, key=lambda value: value.data is not None)
    x = cast.input if (cast := steps.made_by(ops.Dequantize)) else None
    if not x or x.data is None or x.type.quantization != _STEPS:
        return None
    shape = (1,) * (x.rank - scales.rank) + scales.shape
    axes = [axis for axis, size in enumerate(shape) if size != 1] or [0]
    fits = len(axes) == 1 and len(shape) == x.rank and shape[axes[0]] in (1, x.shape[axes[0]])
    if not fits or scales.data is None or not np.all((scales.data > 0) & (scales.data < np.inf)):
        return ops.mul(*map(ops.expanded, factors))
    return ops.dequantize(constant(x.data, q=Quantization.of(scales.data, 0, axes[0])))


@reads(*_COMPOSED)
def read_composed(node: SourceNode) -> Value:
    return _COMPOSED[node.kind](*map(node.input, range(1 + (node.kind in _TAKE_TWO))))


@writes(Unary, Binary)
def write_function(node: Node[Unary | Binary], w: Writer) -> None:
    kind, last = node.op.kind, node.operands[-1]
    if kind == "prelu" and last.data is not None and last.data.size == 1:
        w.emit("LeakyRelu", [node.input], node.outputs, alpha=float(last.data.item()))
    elif kind == "mod" and last.type.is_float:
        _write_float_mod(node, w)
    elif kind.startswith("gelu"):
        w.emit("Gelu", node.inputs, node.outputs, approximate="none" if kind == "gelu" else "tanh")
    else:
        w.emit(NAMES[kind], node.inputs, node.outputs)


def _write_float_mod(node: Node[Unary | Binary], w: Writer) -> None:
    """Fix the sign: ONNX's float Mod follows the dividend, and the IR's follows the divisor."""
    divisor, rest = node.operands[1], Value(node.output.type)
    w.emit("Mod", node.inputs, [rest], fmod=1)
    is_opposite = ops.less(ops.mul(Unary("sign")(rest), Unary("sign")(divisor)), 0)
    w.refs[node.output] = w.ref(ops.where(is_opposite, ops.add(rest, divisor), rest))


@reads(*ACTIVATIONS.keys() - _UNARY.keys())
def read_activation(node: SourceNode) -> Value:
    kind, defaults = ACTIVATIONS[node.kind]
    return Activation(kind, *map(node.real, ("alpha", "beta"), defaults))(node.input())


@reads("IsInf")
def read_is_infinite(node: SourceNode) -> Value:
    x, signs = node.input(), {"detect_positive": math.inf, "detect_negative": -math.inf}
    widened = x.made_by(Cast)  # PyTorch asks this in float64, which few targets have
    if widened and widened.input.type.is_float and np.can_cast(widened.input.dtype, x.dtype):
        x = widened.input
    tests = [ops.equal(x, bound) for name, bound in signs.items() if node.integer(name, 1)]
    return reduce(ops.logical_or, tests) if tests else ops.zeros(x.shape, BOOL)


def selu(node: SourceNode, x: Value, prefix: str = "") -> Value:
    elu = Activation("elu", node.real(f"{prefix}alpha", 1.6732632))
    return ops.mul(elu(x), node.real(f"{prefix}gamma", 1.050701))


@reads("Selu")
def read_selu(node: SourceNode) -> Value:
    return selu(node, node.input())


@reads("Celu")
def read_celu(node: SourceNode) -> Value:
    alpha = node.real("alpha", 1)
    return ops.mul(Unary("elu")(ops.div(node.input(), alpha)), alpha)


@reads("Swish")
def read_swish(node: SourceNode) -> Value:
    return ops.mul(node.input(), ops.sigmoid(ops.mul(node.input(), node.real("alpha", 1))))


@reads("Gelu")
def read_gelu(node: SourceNode) -> Value:
    exact = node.choice("approximate", "none", "tanh") == "none"
    return Unary("gelu" if exact else "gelu_tanh")(node.input())


@reads("Mean")
def read_mean(node: SourceNode) -> Value:
    return ops.div(reduce(ops.add, node.inputs), len(node.inputs))


@reads("Pow")
def read_pow(node: SourceNode) -> Value:
    x, exponent = node.input(0), node.input(1)
    powers = exponent.data
    is_whole = powers is not None and np.array_equal(powers, np.abs(np.round(powers)))
    if x.type.is_float or not exponent.type.is_float or is_whole:
        return Binary("pow")(x, ops.cast(exponent, x.dtype))
    return ops.cast(Binary("pow")(ops.cast(x, F64), ops.cast(exponent, F64)), x.dtype)


@reads("Mod")
def read_mod(node: SourceNode) -> Value:
    a, b = node.input(0), node.input(1)
    if not node.integer("fmod", 0):
        return Binary("mod")(a, b)
    return ops.mul(Unary("sign")(a), Binary("mod")(ops.absolute(a), ops.absolute(b)))


@reads("Clip")
def read_clip(node: SourceNode) -> Value:
    x = node.input()
    for index, (name, bound) in enumerate({"min": ops.maximum, "max": ops.minimum}.items(), 1):
        if limit := node.optional(index):
            x = bound(x, limit)
        elif name in node.attributes and abs(node.real(name)) < _FLOAT32_MAX:
            x = bound(x, node.real(name))
    return x


@writes(Clip)
def write_clip(node: Node[Clip], w: Writer) -> None:
    if node.op == ops.relu:
        w.emit("Relu", node.inputs, node.outputs)
        return
    bounds, dtype = {"min": node.op.low, "max": node.op.high}, node.input.dtype
    given = {k: constant(v, dtype) if math.isfinite(v) else None for k, v in bounds.items()}
    w.emit_moved("Clip", node, 11, given)


@reads("Where")
def read_where(node: SourceNode) -> Value:
    return ops.where(node.input(0), *ops.alike([node.input(1), node.input(2)]))


@writes(Where)
def write_where(node: Node[Where], w: Writer) -> None:
    w.emit("Where", node.inputs, node.outputs)


@reads("Cast", "CastLike")
def read_cast(node: SourceNode) -> Value:
    x = node.input()
    dtype = dtype_of(node.integer("to")) if node.kind == "Cast" else node.input(1).dtype
    is_weight = x.data is not None and x.data.size > 1 and dtype == F32
    if is_weight and x.dtype == I8 and node.readers == ["Mul"]:
        return ops.dequantize(constant(x.data, q=_STEPS))
    return ops.dequantize(x) if is_weight and x.dtype == F16 else ops.cast(x, dtype)


@writes(Cast)
def write_cast(node: Node[Cast], w: Writer) -> None:
    w.emit("Cast", node.inputs, node.outputs, to=CODES[node.op.dtype])


@reads("Identity", "Dropout")
def read_identity(node: SourceNode) -> list[Value]:
    if node.number(2, 0):
        raise UnsupportedError("this dropout is random", hint="export the model in evaluation mode")
    return [node.input(), ops.broadcast(constant(True), node.input().shape)]
