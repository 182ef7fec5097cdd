"""The profile of standalone C."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.c import idioms
from lstmconv.formats.c.lowering.fixed_point import has_table
from lstmconv.formats.c.rules.elementwise import FLOATS, INTEGERS
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.profile import Profile
from lstmconv.hints import Hint, Option
from lstmconv.ir import F16, F32, U8, AsSize, DType, Model, Node, OpTable, Sizes, Value, Variant
from lstmconv.ops import Binary, Operands, Recurrent, Reduce, Unary
from lstmconv.ops.elementwise import BINARY, COMPARISONS, UNARY
from lstmconv.ops.quantized import CELLS_16X8, Quantized
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.kernels import ANY, Condition, Kernel
from lstmconv.passes.legalize.decompositions.layers import split_groups
from lstmconv.passes.target import Integers
from lstmconv.runtimes.catalog import COMPILED_C

_FLOAT, _INTEGER, _QUANTIZED = "f32 f64", "i32 i64", "qi8 qu8 qi16"
_NUMBERS = f"{_FLOAT} {_INTEGER}"
_STORED = ANY.replace("f16 ", "")
_IN_FIXED_POINT = {
    **dict.fromkeys([*UNARY, "prelu"], "qi8 qu8"),
    **dict.fromkeys(["add", "sub", "mul", "maximum", "minimum", "sigmoid", "tanh"], _QUANTIZED),
}
_MIN_GROUP_ROWS = 8


def _function(kind: str) -> tuple[list[Variant], Kernel]:
    floats, integers = _FLOAT if kind in FLOATS else "", _INTEGER if kind in INTEGERS else ""
    listed = " ".join(filter(None, (floats, integers, _IN_FIXED_POINT.get(kind, ""))))
    return [Variant(Binary if kind in BINARY else Unary, kind)], Kernel(listed)


def _has_small_groups(node: Node[ops.Conv]) -> bool:
    groups = node.op.groups
    return groups == 1 or node.output.type.static_shape[-1] < _MIN_GROUP_ROWS * groups


_SMALL_GROUPS = Condition("any groups are too small for a matrix", _has_small_groups, split_groups)
_MOVES = (ops.Reshape, ops.Transpose, ops.Broadcast, ops.Slice, ops.Concat, ops.Gather, ops.Scatter)
KERNELS = OpTable[Kernel].of(
    *map(_function, FLOATS | INTEGERS),
    (Binary.variants(" ".join(COMPARISONS)), Kernel(f"{_NUMBERS} bool")),
    ([*Binary.variants("and or"), *Unary.variants("not")], Kernel("bool")),
    ([*_MOVES, *ops.Pad.variants("constant"), ops.Where, ops.Loop, ops.If], Kernel(_STORED)),
    ([ops.Cast, Sizes, AsSize, ops.ArgReduce, ops.TopK], Kernel(_STORED)),
    ([ops.Clip, ops.MatMul, *Reduce.variants("sum max min")], Kernel(f"{_NUMBERS} {_QUANTIZED}")),
    ([ops.CumSum, ops.ScatterReduce, *Reduce.variants("prod")], Kernel(_NUMBERS)),
    (
        [ops.Dense, ops.Pool, ops.Softmax, *Reduce.variants("mean")],
        Kernel(f"{_FLOAT} {_QUANTIZED}"),
    ),
    ([ops.Conv], Kernel(f"{_FLOAT} {_QUANTIZED}", when=(_SMALL_GROUPS,))),
    ([ops.LayerNorm], Kernel(_FLOAT)),
    ([ops.Quantize], Kernel("f32", outputs=f"{_QUANTIZED} qu16")),
    ([ops.Dequantize], Kernel(f"{_QUANTIZED} qu16 qi32 qi64")),
    ([Quantized], Kernel(_QUANTIZED, outputs=_QUANTIZED)),
)


def _unsupported_reason(op: Recurrent, o: Operands[Value], dtype: DType) -> str:
    if others := [each for each in op.activations if not has_table(each)]:
        return f"standalone C's integer {op.label} kernel has no {others[0]} activation"
    parameters = present(tuple(replace(o, h=None, c=None, aux=None, lengths=None).flat()[1:]))
    if not all(map(ops.is_constant, parameters)):
        return "its weights are inputs"
    scales = (each.type.quantization for each in parameters)
    has_offsets = dtype == U8 or any(q and any(q.zero_points) for q in scales)
    return "standalone C's integer kernels take no weights with a zero point" * has_offsets


def _note_float16_weights(model: Model, diagnostics: Diagnostics) -> Model:
    if any(node.input.dtype == F16 for node in model.graph.find(ops.Dequantize)):
        text = Hint(
            "float16 weights are stored as float32, which C has; {} takes less flash",
            Option("quantize", "dynamic"),
        )
        diagnostics.note("type-changed", str(text))
    return model


_ADAPTED = {Feature.AUX, Feature.DIAGONAL, Feature.NO_BIAS}
STANDALONE = Profile(
    name="standalone C",
    runtime=COMPILED_C,
    cells={
        **dict.fromkeys(CELLS_16X8, frozenset(Feature)),
        **dict.fromkeys(CELLS_16X8.values(), frozenset(Feature) - _ADAPTED),
    },
    kernels=KERNELS,
    substitutes={F16: F32},
    preparations=(_note_float16_weights, idioms.with_updates_scattered),
    integer_lowerings=(idioms.arg_reduce_on_integers, idioms.function_of_bytes),
    integers=Integers(unsupported_reason=_unsupported_reason, other_cells="loop"),
    hidden_state=True,
    hides_stream_state=True,
    low_memory=True,
    dynamic_shapes=False,
    float16_weights=False,
    has_self_test=True,
)


def profile(options: ExportOptions) -> Profile:
    return STANDALONE
