"""The operands of each operation. The validator, the importer and the exporter all use these.

An overload is written `inputs -> outputs`, and each operand `name:kind[axes]`, with `?` if it is
optional or `*` if it repeats. The kind is one of `_KINDS`; without one, the operand is a tensor
of the operation's data type. Axes with one letter have one size. `|3` says that the list may end
there, and that the rest needs feature level 3.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from lstmconv.formats.nnapi.codes import OperandType as Type

F32, F16, I32 = Type.TENSOR_FLOAT32, Type.TENSOR_FLOAT16, Type.TENSOR_INT32
BOOL8, U8, I8 = Type.TENSOR_BOOL8, Type.TENSOR_QUANT8_ASYMM, Type.TENSOR_QUANT8_ASYMM_SIGNED
SYMM8, SYMM16 = Type.TENSOR_QUANT8_SYMM, Type.TENSOR_QUANT16_SYMM
PER_CHANNEL = Type.TENSOR_QUANT8_SYMM_PER_CHANNEL
GATES = ("input", "forget", "cell", "output")

Types = tuple[Type, ...]
_CASTABLE = (F32, F16, I32, U8)
_TENSORS = tuple(each for each in Type if each.is_tensor)

# The types that a kind allows, by the operation's data type. None stands for any other.
_KINDS: dict[str, Mapping[Type | None, Types]] = {
    "data": {each: (each,) for each in Type},
    "int": {None: (Type.INT32,)},
    "bool": {None: (Type.BOOL,)},
    "float": {None: (Type.FLOAT32,)},
    "real": {F16: (Type.FLOAT16,), None: (Type.FLOAT32,)},
    "element": {F16: (Type.FLOAT16,), F32: (Type.FLOAT32,), None: (Type.INT32,)},
    "ints": {None: (I32,)},
    "bools": {None: (BOOL8,)},
    "floats": {None: (F32, F16)},
    "bytes": {None: (U8, I8)},
    "symm8": {None: (SYMM8,)},
    "symm16": {None: (SYMM16,)},
    "bias": {F16: (F16,), F32: (F32,), None: (I32,)},
    "filter": {F16: (F16,), F32: (F32,), U8: (U8, PER_CHANNEL), None: (I8, PER_CHANNEL)},
    "cast": {each: _CASTABLE if each in _CASTABLE else (each,) for each in Type},
    "graph": {None: (Type.SUBGRAPH,)},
    "any": {None: tuple(each for each in Type if each is not Type.SUBGRAPH)},
}
_SLOT = re.compile(r"(\w+)(?::(\w+))?(?:\[(\w+)\])?([?*]?)")


@dataclass(frozen=True)
class Slot:
    name: str
    kind: str
    axes: str
    optional: bool
    repeats: bool

    def types(self, data: Type | None) -> Types:
        allowed = _KINDS[self.kind]
        return allowed[data if data in allowed else None]


@dataclass(frozen=True, eq=False)
class Overload:
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    level: int

    @cached_property
    def positions(self) -> dict[str, int]:
        return {slot.name: position for position, slot in enumerate(self.inputs)}

    @cached_property
    def data_slot(self) -> Slot | None:
        """The operand whose type is the operation's data type."""
        return next((slot for slot in self.inputs + self.outputs if slot.kind == "data"), None)

    @cache  # noqa: B019 (overloads live as long as the module)
    def sized(self, inputs: int, outputs: int) -> "Overload | None":
        """Return this overload with these numbers of operands, or None if it cannot have them."""
        slots = _repeated(self.inputs, inputs), _repeated(self.outputs, outputs)
        fits = (len(slots[0]), len(slots[1])) == (inputs, outputs)
        return Overload(*slots, self.level) if fits else None


@dataclass(frozen=True)
class Signature:
    declarations: tuple[str, ...]
    types: Mapping[Type, int]
    """The data types, each with the feature level from which this operation takes it."""
    rank: int | None = None
    """Its tensors have this rank at most."""

    @cached_property
    def overloads(self) -> list[Overload]:
        sides = (map(_prefixes, declaration.split("->")) for declaration in self.declarations)
        pairs = itertools.chain.from_iterable(itertools.product(*each) for each in sides)
        return [Overload(inputs, outputs, max(a, b)) for (inputs, a), (outputs, b) in pairs]


def _prefixes(side: str) -> Iterator[tuple[tuple[Slot, ...], int]]:
    slots: list[Slot] = []
    level = 1
    for word in side.split():
        if match := _SLOT.fullmatch(word):
            name, kind, axes, mark = match.groups("")
            slots.append(Slot(name, kind or "data", axes, mark == "?", mark == "*"))
        else:
            yield tuple(slots), level
            level = int(word.removeprefix("|"))
    yield tuple(slots), level


def _repeated(slots: tuple[Slot, ...], count: int) -> tuple[Slot, ...]:
    times = max(1, count - len(slots) + 1)
    return tuple(each for slot in slots for each in [slot] * (times if slot.repeats else 1))


def _gates(pattern: str, optional: str = "input", gates: tuple[str, ...] = GATES) -> str:
    return " ".join(pattern.format(gate) + "?" * (optional in (gate, "all")) for gate in gates)


def _cell(side: str = "", axes: str = "UIO", quantized: bool = False) -> str:
    u, i, o = list(axes)
    matrix, vector, bias = (":symm8", ":symm16", ":ints") if quantized else ("", "", "")
    return f"""
        {_gates(f"{side}input_to_{{}}_weights{matrix}[{u}{i}]")}
        {_gates(f"{side}recurrent_to_{{}}_weights{matrix}[{u}{o}]")}
        {_gates(f"{side}cell_to_{{}}_weights{vector}[{u}]", "all", ("input", "forget", "output"))}
        {_gates(f"{side}{{}}_gate_bias{bias}[{u}]")}
        {side}projection_weights{matrix}[{o}{u}]? {side}projection_bias{bias}[{o}]?
    """


def _windows(first: str, rest: str, last: str = "") -> tuple[str, str]:
    """Return the declarations with explicit padding, and with a padding scheme."""
    tail = f"stride_w:int stride_h:int {rest} fuse:int {last} -> output[abcd]"
    explicit = "left:int right:int top:int bottom:int"
    return f"input[efgh] {first} {explicit} {tail}", f"input[efgh] {first} scheme:int {tail}"


def _resizing(break_: str) -> tuple[str, str]:
    """Return the declarations that resize to given sizes, and by factors."""
    tail = f"{break_} nchw:bool |4 align_corners:bool |4 half_pixel:bool -> output"
    return f"input width:int height:int {tail}", f"input factor_w:real factor_h:real {tail}"


_STATES = "output_state_in[BO] cell_state_in[BU]"
_CLIPS = "activation:int cell_clip:real projection_clip:real"
_NORM = _gates("{}_layer_norm_weights[U]", "all")
_LSTM = f"""
    input[BI] {_cell()} {_STATES} {_CLIPS} |3 {_NORM}
    -> scratch output_state_out[BO] cell_state_out[BU] output[BO]
"""
_SEQUENCE_LSTM = f"""
    input[TBI] {_cell()} {_STATES} {_CLIPS} time_major:bool {_NORM}
    -> output[TBO] |4 output_state_out[BO] cell_state_out[BU]
"""
_TWO_LSTMS = f"""
    input[TBI] {_cell("fw_")} {_cell("bw_", "uio")}
    fw_output_state_in[BO] fw_cell_state_in[BU] bw_output_state_in[Bo] bw_cell_state_in[Bu]
    aux_input[TBA]?
    {_gates("fw_aux_input_to_{}_weights[UA]", "all")}
    {_gates("bw_aux_input_to_{}_weights[uA]", "all")}
    {_CLIPS} merge_outputs:bool time_major:bool
    {_gates("fw_{}_layer_norm_weights[U]", "all")} {_gates("bw_{}_layer_norm_weights[u]", "all")}
    -> {{}} |4
    fw_output_state_out[BO] fw_cell_state_out[BU] bw_output_state_out[Bo] bw_cell_state_out[Bu]
"""
_QUANTIZED_LSTM = f"""
    input[BI] {_cell(quantized=True)} output_state_in[BO] cell_state_in:symm16[BU]
    {_gates("{}_layer_norm_weights:symm16[U]", "all")} cell_clip:float projection_clip:float
    {_gates("{}_gate_scale:float", "none")} hidden_zero_point:int hidden_scale:float
    -> output_state_out[BO] cell_state_out:symm16[BU] output[BO]
"""
_16BIT_LSTM = f"""
    input[BI] {_gates("input_to_{}_weights[UI]", "none")}
    {_gates("recurrent_to_{}_weights[UU]", "none")} {_gates("{}_gate_bias:ints[U]", "none")}
    cell_state_in:symm16[BU] output_state_in[BU] -> cell_state_out:symm16[BU] output[BU]
"""
_RNN = "weights[UI] recurrent_weights[UU] bias[U] output_state_in[BU]"
_SEQUENCE_RNN = f"""
    input[TBI] {_RNN} activation:int time_major:int -> output[TBU] |4 output_state_out[BU]
"""
_TWO_RNNS = """
    input[TBI] fw_weights[UI] fw_recurrent_weights[UU] fw_bias[U] fw_output_state_in[BU]
    bw_weights[ui] bw_recurrent_weights[uu] bw_bias[u] bw_output_state_in[Bu]
    aux_input[TBA]? fw_aux_weights[UA]? bw_aux_weights[uA]?
    activation:int time_major:bool merge_outputs:bool
    -> {} |4 fw_output_state_out[BU] bw_output_state_out[Bu]
"""
_FILTER = "filter:filter[ijkl] bias:bias[m]"
_DILATED = "|3 nchw:bool |3 dilation_w:int dilation_h:int"
_POOL = _windows("", "filter_w:int filter_h:int", "|3 nchw:bool")
_UNARY, _BINARY = ("input -> output",), ("a b -> output",)
_FUSED = ("a b fuse:int -> output",)
_REDUCE = ("input axes:ints[n] keep:bool -> output",)
_STRIDED_SLICE = """
    input begin:ints[n] end:ints[n] strides:ints[n] begin_mask:int end_mask:int shrink_mask:int
    -> output
"""

_FLOAT = {F32: 1, F16: 3}
_REAL = _FLOAT | {U8: 1, I8: 4}
_NUMBER = _REAL | {I32: 1}

_TABLE = {
    "LSTM": Signature((_LSTM,), _FLOAT),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Signature((_SEQUENCE_LSTM,), _FLOAT),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Signature(
        tuple(map(_TWO_LSTMS.format, ["output[TBM]", "fw_output[TBO] bw_output[TBo]"])), _FLOAT
    ),
    "QUANTIZED_LSTM": Signature((_QUANTIZED_LSTM,), {I8: 4}),
    "QUANTIZED_16BIT_LSTM": Signature((_16BIT_LSTM,), {U8: 3}),
    "RNN": Signature(
        (f"input[BI] {_RNN} activation:int -> output_state_out[BU] output[BU]",), _FLOAT
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Signature((_SEQUENCE_RNN,), _FLOAT),
    "BIDIRECTIONAL_SEQUENCE_RNN": Signature(
        tuple(map(_TWO_RNNS.format, ["output[TBM]", "fw_output[TBU] bw_output[TBu]"])), _FLOAT
    ),
    "FULLY_CONNECTED": Signature(
        ("input weights[UI] bias:bias[U] fuse:int -> output[BU]",), _REAL, 4
    ),
    "BATCH_MATMUL": Signature(
        ("a b adjoint_a:bool adjoint_b:bool -> output",), _FLOAT | {I32: 6, I8: 6}, 4
    ),
    "CONV_2D": Signature(_windows(_FILTER, "", _DILATED), _REAL),
    "DEPTHWISE_CONV_2D": Signature(_windows(_FILTER, "multiplier:int", _DILATED), _REAL),
    "GROUPED_CONV_2D": Signature(_windows(_FILTER, "groups:int", "nchw:bool"), _REAL),
    "AVERAGE_POOL_2D MAX_POOL_2D": Signature(_POOL, _REAL),
    "L2_POOL_2D": Signature(_POOL, _FLOAT),
    "TRANSPOSE_CONV_2D": Signature(
        (
            _windows(_FILTER, "", "nchw:bool")[0],
            _windows(f"{_FILTER} shape:ints[n]", "", "nchw:bool")[1],
        ),
        _REAL,
    ),
    "RESIZE_BILINEAR": Signature(_resizing("|3"), _REAL | {U8: 3}),
    "RESIZE_NEAREST_NEIGHBOR": Signature(_resizing(""), _REAL),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": Signature(("input block:int |3 nchw:bool -> output",), _REAL),
    "INSTANCE_NORMALIZATION": Signature(
        ("input gain:real offset:real epsilon:real nchw:bool -> output",), _FLOAT
    ),
    "LOCAL_RESPONSE_NORMALIZATION": Signature(
        ("input radius:int offset:real alpha:real exponent:real |3 axis:int -> output",), _FLOAT, 4
    ),
    "ADD MUL": Signature(_FUSED, _REAL | {I32: 4}, 4),
    "SUB": Signature(_FUSED, _REAL | {U8: 3, I32: 4}, 4),
    "DIV": Signature(_FUSED, _FLOAT | {I32: 4}, 4),
    "MAXIMUM MINIMUM": Signature(_BINARY, _NUMBER),
    "POW": Signature(_BINARY, _FLOAT),
    "PRELU": Signature(_BINARY, _REAL),
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": Signature(
        ("a b -> output:bools",), _NUMBER | {BOOL8: 3}
    ),
    "LOGICAL_AND LOGICAL_OR": Signature(_BINARY, {BOOL8: 3}),
    "LOGICAL_NOT": Signature(_UNARY, {BOOL8: 3}),
    "SELECT": Signature(("condition:bools a b -> output",), _NUMBER),
    "RELU RELU1 RELU6 LOGISTIC": Signature(_UNARY, _REAL, 4),
    "TANH": Signature(_UNARY, _REAL | {U8: 3}, 4),
    "FLOOR": Signature(_UNARY, _FLOAT, 4),
    "EXP LOG SIN SQRT": Signature(_UNARY, _FLOAT),
    "RSQRT": Signature(_UNARY, _FLOAT | {U8: 7, I8: 7}),
    "ABS": Signature(_UNARY, _FLOAT | {I32: 4}),
    "NEG": Signature(_UNARY, _FLOAT | {I32: 3}),
    "HARD_SWISH": Signature(_UNARY, _REAL),
    "ELU": Signature(("input alpha:real -> output",), _FLOAT),
    "CAST": Signature(
        ("input -> output:cast",),
        {each: 3 if each in _CASTABLE else 4 for each in _TENSORS if each is not PER_CHANNEL},
    ),
    "QUANTIZE": Signature(("input -> output:bytes",), _FLOAT),
    "DEQUANTIZE": Signature(
        ("input -> output:floats",), {U8: 1, I8: 4, SYMM8: 3, PER_CHANNEL: 3}, 4
    ),
    "SOFTMAX": Signature(("input beta:real |3 axis:int -> output",), _REAL, 4),
    "LOG_SOFTMAX": Signature(("input beta:real axis:int -> output",), _FLOAT),
    "L2_NORMALIZATION": Signature(("input |3 axis:int -> output",), _REAL | {U8: 3}, 4),
    "MEAN": Signature(("input axes:ints[n] keep:int -> output",), _REAL, 4),
    "REDUCE_MAX REDUCE_MIN": Signature(_REDUCE, _REAL, 4),
    "REDUCE_SUM REDUCE_PROD": Signature(_REDUCE, _FLOAT, 4),
    "REDUCE_ALL REDUCE_ANY": Signature(_REDUCE, {BOOL8: 3}, 4),
    "ARGMAX ARGMIN": Signature(("input axis:int -> output:ints",), _NUMBER),
    "TOPK_V2": Signature(("input count:int -> values indices:ints",), _NUMBER),
    "RESHAPE": Signature(("input shape:ints[n] -> output",), _REAL | {I32: 6}, 4),
    "TRANSPOSE": Signature(("input perm:ints[n]? -> output",), _REAL, 4),
    "SQUEEZE": Signature(("input axes:ints[n]? -> output",), _REAL, 4),
    "EXPAND_DIMS": Signature(("input axis:int -> output",), _NUMBER),
    "CONCATENATION": Signature(("parts* axis:int -> output",), _REAL, 4),
    "PACK": Signature(("axis:int parts* -> output",), _NUMBER),
    "SPLIT": Signature(("input axis:int count:int -> parts*",), _NUMBER),
    "SLICE": Signature(("input begin:ints[n] size:ints[n] -> output",), _NUMBER),
    "STRIDED_SLICE": Signature((_STRIDED_SLICE,), _REAL, 4),
    "REVERSE": Signature(("input axis:ints[n] -> output",), _NUMBER, 8),
    "GATHER": Signature(("input axis:int indices:ints -> output",), _NUMBER),
    "EMBEDDING_LOOKUP": Signature(
        ("indices:ints[n] input -> output",), {F32: 1, F16: 4, I32: 3, U8: 3, I8: 4}
    ),
    "TILE": Signature(("input multiples:ints[n] -> output",), _NUMBER),
    "PAD": Signature(("input paddings:ints[nm] -> output",), _REAL, 4),
    "PAD_V2": Signature(("input paddings:ints[nm] value:element -> output",), _REAL, 4),
    "MIRROR_PAD": Signature(("input paddings:ints[nm] mode:int -> output",), _NUMBER),
    "FILL": Signature(("shape:ints[n] value:element -> output",), _FLOAT | {I32: 4}),
    "IF": Signature(
        ("condition:bools[n] then:graph otherwise:graph arguments:any* -> results:any*",), {}
    ),
    "WHILE": Signature(("test:graph body:graph arguments:any* -> results:any*",), {}),
}
SIGNATURES = {name: signature for names, signature in _TABLE.items() for name in names.split()}
