"""Arithmetic, comparisons, activations and casts."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import F16, Node, Value, constant
from lstmconv.ops import Activation, Binary, Cast, Clip, Quantize, Unary, Where

ACTIVATIONS = (ops.IDENTITY, ops.RELU, ops.RELU1, ops.RELU6, ops.TANH)
"""The index is the activation's code."""
CLIPS = {ops.relu: "RELU", ops.relu1: "RELU_N1_TO_1", ops.relu6: "RELU6"}
"""These are in the order of their codes, from 1."""

_FUNCTIONS = "abs ceil cos elu exp floor hard_swish log neg round rsqrt sign sin sqrt tanh"
UNARY = {kind.upper(): kind for kind in _FUNCTIONS.split()}
UNARY |= {"LOGISTIC": "sigmoid", "LOGICAL_NOT": "not"}
_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "prelu", "atan2")
BINARY = {kind.upper(): kind for kind in (*_ARITHMETIC, *ops.elementwise.COMPARISONS)}
BINARY |= {"FLOOR_DIV": "floor_div", "FLOOR_MOD": "mod", "LOGICAL_AND": "and", "LOGICAL_OR": "or"}
_NAMES = {kind: name for name, kind in (UNARY | BINARY).items()}
_TAKE_ACTIVATION = ("ADD", "SUB", "MUL", "DIV")


def _square(x: Value) -> Value:
    return ops.mul(x, x)


_COMPOSED: dict[str, tuple[int, Callable[..., Value]]] = {
    **{name: (1, clip) for clip, name in CLIPS.items()},
    "RELU_0_TO_1": (1, Clip(0, 1)),
    "SQUARE": (1, _square),
    "SQUARED_DIFFERENCE": (2, lambda a, b: _square(ops.sub(a, b))),
    "GREATER": (2, lambda a, b: ops.less(b, a)),
    "GREATER_EQUAL": (2, lambda a, b: ops.less_equal(b, a)),
    "SELECT_V2": (3, ops.where),
}


def read_activation(node: SourceNode) -> Activation:
    code = node.option("FusedActivationFunction")
    require(0 <= code <= 6, f"there is no activation {code}")
    if code >= len(ACTIVATIONS):
        why = f"LiteRT miscomputes activation code {code}, which it reads as no activation"
        raise UnsupportedError(why, hint="export the model with tanh or a ReLU")
    return ACTIVATIONS[code]


def activated(node: SourceNode, x: Value) -> Value:
    activation = read_activation(node)
    if activation == ops.TANH:
        raise UnsupportedError("LiteRT's kernels disagree on a fused tanh", hint="a TANH operator")
    return activation(x)


@reads(*UNARY)
def read_unary(node: SourceNode) -> Value:
    return Unary(UNARY[node.kind])(node.input())


@reads(*BINARY)
def read_binary(node: SourceNode) -> Value:
    return activated(node, Binary(BINARY[node.kind])(node.input(0), node.input(1)))


@reads(*_COMPOSED)
def read_composed(node: SourceNode) -> Value:
    count, compose = _COMPOSED[node.kind]
    return compose(*map(node.input, range(count)))


@writes(Unary, Binary)
def write_function(node: Node[Unary | Binary], w: Writer) -> None:
    kind, last = node.op.kind, node.operands[-1]
    slope = ops.known_data(last) if kind == "prelu" and last.type.size == 1 else None
    may_meet_gpu = w.context.is_compiled and "PRELU" not in w.context.profile.without_ops
    if (
        slope is not None
        and not 0 <= slope.item() <= 1
        and may_meet_gpu
        and node.input.type.is_float
    ):
        # The GPU accelerator miscomputes a leaky ReLU with such a slope.
        channels = [dim for dim in node.input.shape[-1:] if isinstance(dim, int)]
        slopes = constant(np.full(channels, slope.item()), node.input.dtype)
        w.emit("PRELU", [node.input, slopes], node.outputs)
    elif slope is not None:
        w.emit("LEAKY_RELU", [node.input], node.outputs, Alpha=slope.item())
    elif kind.startswith("gelu"):
        w.emit("GELU", node.inputs, node.outputs, Approximate=kind != "gelu")
    elif _NAMES[kind] in _TAKE_ACTIVATION:
        w.emit(_NAMES[kind], node.inputs, node.outputs, FusedActivationFunction=0)
    else:
        w.emit(_NAMES[kind], node.inputs, node.outputs)


@writes(Clip)
def write_clip(node: Node[Clip], w: Writer) -> None:
    x = w.ref(node.input)
    maker = w.makers.get(x)
    has_no_activation = maker and maker.options.get("FusedActivationFunction") == 0
    can_fuse = w.uses[node.input] == 1 and node.input.type == node.output.type
    if maker and has_no_activation and can_fuse and "RNN" not in maker.name:
        maker.options["FusedActivationFunction"] = list(CLIPS).index(node.op) + 1
        w.refs[node.output] = x
    else:
        w.emit(CLIPS[node.op], [x], node.outputs)


@reads("LEAKY_RELU")
def read_leaky_relu(node: SourceNode) -> Value:
    return ops.prelu(node.input(), node.option("Alpha"))


@reads("GELU")
def read_gelu(node: SourceNode) -> Value:
    return Unary("gelu_tanh" if node.option("Approximate") else "gelu")(node.input())


@reads("ADD_N")
def read_add_n(node: SourceNode) -> Value:
    return reduce(ops.add, node.inputs)


@reads("SELECT")
def read_select(node: SourceNode) -> Value:
    condition, a, b = map(node.input, range(3))
    return ops.where(ops.unsqueeze(condition, *range(condition.rank, a.rank)), a, b)


@writes(Where)
def write_where(node: Node[Where], w: Writer) -> None:
    w.emit("SELECT_V2", node.inputs, node.outputs)


@reads("CAST", stored=True)
def read_cast(node: SourceNode) -> Value:
    x, declared = node.input(), node.output_type()
    return x if x.type == declared.with_shape(x.shape) else ops.cast(x, declared.dtype)


@writes(Cast)
def write_cast(node: Node[Cast], w: Writer) -> None:
    w.emit("CAST", node.inputs, node.outputs)


@reads("QUANTIZE", "DEQUANTIZE")
def read_conversion(node: SourceNode) -> Value:
    """Quantized inputs and outputs are converted for every rule, so only float16 is left."""
    x = node.input()
    return ops.dequantize(x) if x.dtype == F16 else x


@writes(Quantize)
def write_quantize(node: Node[Quantize], w: Writer) -> None:
    w.emit("QUANTIZE", node.inputs, node.outputs)
