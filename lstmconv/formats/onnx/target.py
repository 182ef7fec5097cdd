"""What ONNX supports: the standard's operators, on the types that onnxruntime has kernels for."""

from collections.abc import Iterable
from functools import cache, partial

import onnx

from lstmconv import ops
from lstmconv.errors import UsageError
from lstmconv.formats.onnx.reader import OLDEST_OPSET
from lstmconv.formats.onnx.rules import (
    hybrid,
    layers,
    normalization,
    opaque,
    quantized,
    recurrent,
    sampling,
)
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.profile import Profile
from lstmconv.hints import Hint, Option
from lstmconv.ir import F64, AsSize, EnsureSize, OpKey, OpTable, Sizes
from lstmconv.ops import Binary, Gru, Lstm, Reduce, Rnn, Unary
from lstmconv.ops.elementwise import TRIGONOMETRY
from lstmconv.ops.quantized import HybridLstm
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.kernels import ANY, Kernel
from lstmconv.passes.legalize import idioms, non_finite
from lstmconv.passes.legalize.decompositions.elementwise import ONLY_SLOPE_BROADCASTS
from lstmconv.passes.legalize.decompositions.layers import (
    FIXED_PADDING,
    FLOAT_MATRIX,
    NARROW_PADDING,
)
from lstmconv.passes.legalize.decompositions.quantization import scales
from lstmconv.passes.legalize.decompositions.reduction import LAST_AXIS, empty_mean
from lstmconv.passes.legalize.decompositions.sampling import space_from
from lstmconv.passes.target import Integers, Remedy
from lstmconv.runtimes.catalog import ONNXRUNTIME

DEFAULT_OPSET = 14
_COMMON = {
    Feature.NO_BIAS,
    Feature.LENGTHS,
    Feature.GATE_CLIP,
    Feature.REVERSE,
    Feature.RELU,
    Feature.SIGMOID,
}
_GATED = _COMMON | {Feature.IDENTITY, Feature.OTHER_ACTIVATIONS}
_FLOATS = "f16 f32 f64"
_NUMBERS = f"{_FLOATS} i32 i64"
# A 16-bit constant is not worth a newer opset.
_NO_INT16_WEIGHTS = scales(
    "it is no 16-bit constant", lambda x, q: x.data is None or x.dtype.itemsize != 2
)


def _kernels(opset: int, may_rise: bool) -> OpTable[Kernel]:
    def since(first: int, keys: Iterable[OpKey]) -> Iterable[OpKey]:
        return keys if opset >= first else ()

    functions = "ceil cos exp floor log sigmoid sin sqrt tanh"
    movers = [ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, ops.Gather, ops.Scatter]
    return OpTable[Kernel].of(
        (Unary.variants(functions), Kernel(_FLOATS)),
        (since(9, Unary.variants("erf")), Kernel("f16 f32")),
        (since(9, Unary.variants(" ".join(TRIGONOMETRY))), Kernel("f16 f32")),
        (since(11, Unary.variants("round")), Kernel(_FLOATS)),
        (
            [*Unary.variants("elu softplus"), *since(14, Unary.variants("hard_swish"))],
            Kernel("f16 f32"),
        ),
        (since(20, Unary.variants("gelu gelu_tanh")), Kernel("f16 f32")),
        ([*Unary.variants("abs neg"), *since(9, Unary.variants("sign"))], Kernel(_NUMBERS)),
        ([*Unary.variants("not"), *Binary.variants("and or")], Kernel("bool")),
        (Binary.variants("add sub mul div pow less"), Kernel(_NUMBERS)),
        (Binary.variants("maximum minimum"), Kernel(_NUMBERS if opset >= 12 else _FLOATS)),
        (since(12, Binary.variants("less_equal")), Kernel(_NUMBERS)),
        (Binary.variants("equal"), Kernel(f"{_NUMBERS} bool")),
        (since(10, Binary.variants("mod")), Kernel(_NUMBERS)),
        (Binary.variants("prelu"), Kernel("f16 f32", when=(ONLY_SLOPE_BROADCASTS,))),
        ([ops.Clip], Kernel(_FLOATS)),
        ([ops.Where], Kernel(f"{_NUMBERS} u8 qu8")),
        ([ops.Cast], Kernel(ANY)),
        (
            [*movers, ops.Broadcast, ops.Tile, idioms.Pick, *idioms.Split.variants("split")],
            Kernel(ANY),
        ),
        (
            ops.Pad.variants("constant reflect edge"),
            Kernel(f"{_NUMBERS} i8 u8 qi8 qu8" if opset >= 11 else _FLOATS),
        ),
        ([ops.Iota], Kernel("f32 f64 i32 i64")),
        ([ops.TopK], Kernel(_NUMBERS)),
        ([ops.NonZero], Kernel("bool")),
        ([Reduce, *since(11, [ops.CumSum])], Kernel(_NUMBERS)),
        (Reduce.variants("mean"), Kernel(_NUMBERS, when=(empty_mean(0),))),
        ([ops.ArgReduce], Kernel(f"{_FLOATS} i32")),
        ([ops.Softmax], Kernel(_FLOATS, when=() if opset >= 13 else (LAST_AXIS,))),
        (
            since(0 if may_rise else normalization.LAYER_NORM_OPSET, [ops.LayerNorm]),
            Kernel(_FLOATS),
        ),
        ([ops.Dense], Kernel(_FLOATS, when=(FLOAT_MATRIX,))),
        ([ops.MatMul], Kernel(_NUMBERS)),
        ([ops.Conv], Kernel("f16 f32", when=(FIXED_PADDING,))),
        ([ops.ConvTranspose], Kernel("f16 f32", when=(layers.PLAIN_TRANSPOSED,))),
        (since(13, [ops.Resize]), Kernel("f32", when=(sampling.PLAIN_RESIZE, space_from(2)))),
        (
            since(0 if may_rise else 16, [ops.GridSample]),
            Kernel("f32", when=(sampling.PLANAR_GRID,)),
        ),
        ([ops.ScatterReduce], Kernel("f32 f64 i32 i64")),
        (ops.Pool.variants("max"), Kernel(_FLOATS, when=(FIXED_PADDING, NARROW_PADDING))),
        (ops.Pool.variants("average"), Kernel("f16 f32", when=(FIXED_PADDING, NARROW_PADDING))),
        ([ops.Quantize], Kernel(_FLOATS, outputs="qi8 qu8 qi16 qu16")),
        ([ops.Dequantize], Kernel("f16 qi8 qu8 qi16 qu16 qi32", when=(_NO_INT16_WEIGHTS,))),
        (
            [
                Sizes,
                AsSize,
                EnsureSize,
                ops.Loop,
                ops.If,
                recurrent.Packed,
                layers.ChannelsFirst,
                opaque.OnnxNode,
                quantized.Fence,
                hybrid.IntegerProduct,
            ],
            Kernel(ANY),
        ),
    )


@cache
def profile(options: ExportOptions) -> Profile:
    newest = onnx.defs.onnx_opset_version()
    if options.opset is not None and not OLDEST_OPSET <= options.opset <= newest:
        hint = Hint(
            "{}, or another from {} to {}", Option("opset", DEFAULT_OPSET), OLDEST_OPSET, newest
        )
        raise UsageError(f"there is no opset {options.opset}", hint=hint)
    is_old = (options.opset or newest) < hybrid.OPSET
    lacking = (*options.without_ops, *("DynamicQuantizeLinear", hybrid.LSTM) * is_old)
    lstm = frozenset(_GATED | {Feature.PEEPHOLE, Feature.COUPLED_FORGET})
    return Profile(
        name="ONNX",
        runtime=ONNXRUNTIME,
        cells={
            **dict.fromkeys((Lstm, HybridLstm), lstm),
            Gru: frozenset(_GATED),
            Rnn: frozenset(_COMMON),
        },
        unrun_cell_types=frozenset({F64}),
        kernels=_kernels(options.opset or DEFAULT_OPSET, may_rise=options.opset is None),
        loses_infinity=OpTable[Remedy].of(([ops.Clip], non_finite.by_choice)),
        preparations=(
            partial(hybrid.with_integer_products, lacking=lacking),
            quantized.with_unsigned_weights,
        ),
        integers=Integers(whole_hybrid=partial(hybrid.objection, lacking=lacking)),
        lowerings=(
            recurrent.pack_operands,
            layers.use_channels_first,
        ),
        pairs=recurrent.can_pair,
    )
