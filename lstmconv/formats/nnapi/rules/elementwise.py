"""Arithmetic, comparisons, activations and casts."""

from dataclasses import dataclass

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.nnapi.arithmetic import LARGEST
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import BOOL, F16, F32, U8, Array, Node, Value
from lstmconv.ops import Binary, Cast, Clip, Dequantize, Quantize, Unary, Where

UNARY = {
    "ABS": "abs",
    "EXP": "exp",
    "FLOOR": "floor",
    "HARD_SWISH": "hard_swish",
    "LOG": "log",
    "LOGICAL_NOT": "not",
    "LOGISTIC": "sigmoid",
    "NEG": "neg",
    "RSQRT": "rsqrt",
    "SIN": "sin",
    "SQRT": "sqrt",
    "TANH": "tanh",
}
_WITH_ACTIVATION = {"ADD": "add", "SUB": "sub", "MUL": "mul", "DIV": "div"}
BINARY = _WITH_ACTIVATION | {
    "EQUAL": "equal",
    "LESS": "less",
    "LESS_EQUAL": "less_equal",
    "LOGICAL_AND": "and",
    "LOGICAL_OR": "or",
    "MAXIMUM": "maximum",
    "MINIMUM": "minimum",
    "NOT_EQUAL": "not_equal",
    "POW": "pow",
    "PRELU": "prelu",
}
_SWAPPED = {"GREATER": "less", "GREATER_EQUAL": "less_equal"}
_BOOLEAN_ORDERINGS = {"less": "and", "less_equal": "or"}
_CLIPS = {"RELU": ops.relu, "RELU1": ops.relu1, "RELU6": ops.relu6}
_FUSED = (Clip(), *_CLIPS.values())
NAMES = {kind: name for name, kind in (UNARY | BINARY).items()} | {"elu": "ELU", "floor_div": "DIV"}


@dataclass(frozen=True)
class SaturatingCast(Cast):
    """A cast that saturates, as NNAPI's CAST to uint8 does."""

    def evaluate(self, x: Array) -> Array:
        return x.clip(0, 255).astype(self.dtype)


def activated(r: Reader, result: Value) -> Value:
    """Apply the activation that is fused into the operation."""
    code = r.number("fuse", 0)
    require(0 <= code < len(_FUSED), f"there is no fused activation {code}")
    return _FUSED[code](result) if code else result


def _write_unary(name: str, node: Node[ops.Elementwise], w: Writer, **options: float) -> None:
    """Write an operation with one input, in whatever shape that input was computed."""
    x = w.any_shape(node.input)
    w.emit(name, w.result(node.output, x.dimensions), input=x, **options)


@reads(*UNARY)
def read_unary(r: Reader) -> Value:
    return Unary(UNARY[r.call.type])(r["input"])


@reads("ELU")
def read_elu(r: Reader) -> Value:
    return ops.Activation("elu", r.number("alpha"))(r["input"])


@writes(Unary)
def write_unary(node: Node[Unary], w: Writer) -> None:
    _write_unary(NAMES[node.op.kind], node, w, **({"alpha": 1} if node.op.kind == "elu" else {}))


@reads(*BINARY)
def read_binary(r: Reader) -> Value:
    a, b = r["a"], r["b"]
    if r.call.type == "DIV" and not a.type.is_float:
        return ops.floor_divide(a, b)
    return activated(r, _binary(BINARY[r.call.type], a, b))


@reads(*_SWAPPED)
def read_greater(r: Reader) -> Value:
    return _binary(_SWAPPED[r.call.type], r["b"], r["a"])


def _binary(kind: str, a: Value, b: Value) -> Value:
    """NNAPI orders booleans too: false comes before true."""
    if a.dtype == BOOL and kind in _BOOLEAN_ORDERINGS:
        return Binary(_BOOLEAN_ORDERINGS[kind])(Unary("not")(a), b)
    return Binary(kind)(a, b)


@writes(Binary)
def write_binary(node: Node[Binary], w: Writer) -> None:
    name, (a, b) = NAMES[node.op.kind], node.operands
    w.emit(name, node.output, a=a, b=b, **({"fuse": 0} if name in _WITH_ACTIVATION else {}))


@reads(*_CLIPS)
def read_clip(r: Reader) -> Value:
    return _CLIPS[r.call.type](r["input"])


def is_implied(node: Node[Clip]) -> bool:
    """Say whether a clip only does what the arithmetic before it does on Android."""
    before = node.input.made_by(Binary)
    clamps = before and before.op.kind in _WITH_ACTIVATION.values()
    return bool(clamps) and node.op == Clip(-LARGEST, LARGEST)


@writes(Clip)
def write_clip(node: Node[Clip], w: Writer) -> None:
    if is_implied(node):
        w.alias(node.output, node.input)
    else:
        _write_unary(next(name for name, clip in _CLIPS.items() if clip == node.op), node, w)


@reads("SELECT")
def read_select(r: Reader) -> Value:
    condition, a, b = r["condition"], r["a"], r["b"]
    require(condition.rank == a.rank == b.rank, "SELECT needs operands of one shape")
    return ops.where(condition, a, b)


@writes(Where)
def write_where(node: Node[Where], w: Writer) -> None:
    """SELECT does not broadcast, so legalization has done that."""
    condition, a, b = node.operands
    w.emit("SELECT", node.output, condition=condition, a=a, b=b)


@reads("CAST")
def read_cast(r: Reader) -> Value:
    """CAST converts the stored numbers, and saturates on the way to uint8."""
    x, output = r.stored("input"), r.call["output"]
    q = output.quantization if output.type.is_quantized else None
    if (x.dtype, x.type.quantization) == (output.type.dtype, q):
        return x
    if q:
        stored = ops.cast(x, F32)
        stored = Clip(0, 255)(stored) if output.type.dtype == U8 else stored
        stored = Unary("floor")(stored) if x.type.is_float else stored
        return ops.mul(ops.sub(stored, q.zero_point), q.scale)
    if x.data is not None and (x.dtype, output.type.dtype) == (F16, F32):
        return ops.dequantize(x)
    return ops.cast(x, output.type.dtype)


@writes(Cast)
def write_cast(node: Node[Cast], w: Writer) -> None:
    _write_unary("CAST", node, w)


@reads("QUANTIZE")
def read_quantize(r: Reader) -> Value:
    return r["input"]


@writes(Quantize)
def write_quantize(node: Node[ops.Elementwise], w: Writer) -> None:
    _write_unary("QUANTIZE", node, w)


@reads("DEQUANTIZE")
def read_dequantize(r: Reader) -> Value:
    return ops.cast(r["input"], r.call["output"].type.dtype)


@writes(Dequantize)
def write_dequantize(node: Node[ops.Elementwise], w: Writer) -> None:
    q = node.input.type.quantization
    if q and q.axis is not None:
        w.emit("DEQUANTIZE", node.output, input=node.input)
    else:
        _write_unary("DEQUANTIZE" if q else "CAST", node, w)


@reads("FILL")
def read_fill(r: Reader) -> Value:
    return ops.broadcast(r["value"], r.numbers("shape"))
