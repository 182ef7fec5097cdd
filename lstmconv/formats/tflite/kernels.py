"""What the builtin kernels of LiteRT take.

The tables follow the kernels' source, and a test runs every entry on its runtime. Plain 8- and
16-bit integers are only ever moved: the kernels that compute with them take them to be quantized.
XNNPACK, LiteRT's default delegate, claims some operators at any rank and then fails above 6.
"""

import math

from lstmconv import ops
from lstmconv.formats.tflite.rules.elementwise import CLIPS
from lstmconv.formats.tflite.rules.opaque import TfliteOperator
from lstmconv.formats.tflite.rules.quantized import Hybrid
from lstmconv.formats.tflite.rules.quantized_cells import BasicStep
from lstmconv.formats.tflite.rules.recurrent import OneStep
from lstmconv.ir import I16, AsSize, EnsureSize, OpTable, Sizes
from lstmconv.ops import Binary, Pad, Reduce, Softmax, Unary
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import ANY, Condition, Kernel
from lstmconv.passes.legalize import non_finite
from lstmconv.passes.legalize.decompositions.control import KNOWN_STACKS, stacks
from lstmconv.passes.legalize.decompositions.elementwise import (
    ONLY_SLOPE_BROADCASTS,
    SAME_SHAPES,
    clips,
)
from lstmconv.passes.legalize.decompositions.indexing import DISTINCT_INDICES, FROM_START
from lstmconv.passes.legalize.decompositions.layers import PLANAR, SAME_OR_VALID, UNDILATED
from lstmconv.passes.legalize.decompositions.layout import STEP_APART
from lstmconv.passes.legalize.decompositions.quantization import (
    CENTERED,
    scales,
)
from lstmconv.passes.legalize.decompositions.reduction import (
    LAST_AXIS,
    empty_mean,
)
from lstmconv.passes.legalize.decompositions.sampling import BILINEAR, space_from
from lstmconv.passes.legalize.idioms import Pick, Split, Stack
from lstmconv.passes.target import Remedy

_INTEGER = "qi8 qu8 qi16"
_MOVED = f"f32 bool i8 u8 i16 i32 i64 {_INTEGER}"
_BILINEAR = Kernel("f32", when=(BILINEAR, space_from(1)))
_STACKED = Kernel("f32 bool i8 i16 i32 i64 qi8 qi16", rank=8)
_CONV = (PLANAR, SAME_OR_VALID)
_POOL = (PLANAR, UNDILATED, SAME_OR_VALID)
_EMPTY_IS_NAN = empty_mean(math.nan)
_NO_INT16_RELU1 = Condition(
    "it is no ReLU1 of 16 bits", lambda node: node.op != ops.relu1 or node.input.dtype != I16
)
_PLAIN_INT16 = scales(
    "it has 8 bits, or one scale and no zero point",
    lambda x, q: x.dtype.itemsize == 1 or (q.axis is None and not q.zero_point),
)
# LiteRT 1.0 fails on the other forms of these two, or miscomputes them, whatever their versions.
_INT16_SOFTMAX = Kernel("qi16", rank=4, when=(LAST_AXIS,))
_NEW_SCALE = Condition(
    "a quantized result has another scale than the input",
    lambda node: not (q := node.input.type.quantization) or q != node.output.type.quantization,
)

LITERT = OpTable[Kernel].of(
    (
        Unary.variants("ceil cos elu exp floor gelu gelu_tanh log round rsqrt sin sqrt"),
        Kernel("f32"),
    ),
    (Unary.variants("sigmoid tanh"), Kernel(f"f32 {_INTEGER}")),
    (Unary.variants("hard_swish"), Kernel("f32 qi8 qu8")),
    (Unary.variants("abs sign"), Kernel("f32 i32")),
    (Unary.variants("neg"), Kernel("f32 i32 i64")),
    (Unary.variants("not"), Kernel("bool")),
    (Binary.variants("and or"), Kernel("bool", rank=4)),
    (Binary.variants("add sub"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=5)),
    (Binary.variants("mul"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=4)),  # 2.14 aborts above
    (Binary.variants("maximum minimum"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=5)),
    (Binary.variants("div"), Kernel("f32 i32", rank=5)),
    (Binary.variants("atan2"), Kernel("f32", when=(SAME_SHAPES,))),
    (Binary.variants("floor_div pow"), Kernel("f32 i32", rank=4)),
    (Binary.variants("mod less less_equal"), Kernel("f32 i32 i64", rank=4)),
    (Binary.variants("equal not_equal"), Kernel("f32 bool i32 i64", rank=4)),
    (Binary.variants("prelu"), Kernel("f32 qi8 qu8", rank=4, when=(ONLY_SLOPE_BROADCASTS,))),
    ([ops.Clip], Kernel(f"f32 {_INTEGER}", when=(clips(*CLIPS), _NO_INT16_RELU1))),
    ([ops.Where], Kernel(_MOVED, rank=5)),
    (
        [ops.Cast],
        Kernel("f32 bool i8 u8 i16 u16 i32 i64", outputs="f32 bool i8 u8 i16 u16 i32 i64"),
    ),
    ([ops.Reshape], Kernel(ANY)),
    ([ops.Transpose], Kernel(_MOVED, rank=6)),
    ([ops.Slice], Kernel(_MOVED, rank=5, when=(STEP_APART,))),
    ([Pick], Kernel(_MOVED, rank=5)),
    ([ops.Concat], Kernel(_MOVED, rank=6, when=(CENTERED,))),
    ([ops.Gather], Kernel(_MOVED, when=(FROM_START,))),
    ([ops.Broadcast], Kernel(_MOVED, rank=8)),
    ([ops.Tile], Kernel("f32 bool i8 u8 i32 i64 qi8 qu8")),
    ([Stack], Kernel(f"f32 i8 u8 i16 i32 i64 {_INTEGER}")),
    ([Split], Kernel(f"f32 i8 u8 i16 i32 {_INTEGER}")),
    (Pad.variants("constant"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=5)),
    (Pad.variants("reflect symmetric"), Kernel(f"f32 i32 i64 {_INTEGER}", when=(CENTERED,))),
    ([ops.Scatter], Kernel("f32 i32 i64", when=(DISTINCT_INDICES,))),
    ([ops.ScatterReduce], Kernel("f32 i32")),
    ([ops.Resize], _BILINEAR),
    ([ops.Iota], Kernel("f32 i32 i64")),
    ([ops.TopK], Kernel("f32 i32 i64 qi8 qu8")),
    ([ops.NonZero], Kernel("bool")),
    (Reduce.variants("sum"), Kernel("f32 i32 i64 qi8 qu8", rank=6, when=(_NEW_SCALE,))),
    (Reduce.variants("max min"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=6)),
    (Reduce.variants("mean"), Kernel(f"f32 i32 i64 {_INTEGER}", rank=6, when=(_EMPTY_IS_NAN,))),
    ([*Reduce.variants("prod"), ops.CumSum], Kernel("f32 i32 i64")),
    ([ops.ArgReduce], Kernel("f32 i32 qi8 qu8")),
    (
        Softmax.variants("plain"),
        Kernel("f32 qi8 qu8", rank=6, when=(LAST_AXIS,), otherwise=_INT16_SOFTMAX),
    ),
    (Softmax.variants("log"), Kernel("f32 qi8 qu8", when=(LAST_AXIS,))),
    ([ops.Dense], Kernel(f"f32 {_INTEGER}", rank=6)),
    ([ops.MatMul], Kernel("f32 qi8 qi16", rank=5)),
    ([ops.Conv], Kernel(f"f32 {_INTEGER}", when=_CONV)),
    ([ops.Pool], Kernel(f"f32 {_INTEGER}", when=_POOL)),
    ([ops.Quantize], Kernel("f32", outputs=_INTEGER)),
    ([ops.Dequantize], Kernel(f"f16 {_INTEGER}", when=(_PLAIN_INT16,))),
    (
        [Quantized],
        Kernel("qi8 qu8", outputs="qi8 qu8", otherwise=Kernel("qi16", outputs="qi8 qi16")),
    ),
    ([ops.Loop], Kernel(ANY, when=(KNOWN_STACKS, stacks(_STACKED)))),
    ([EnsureSize], Kernel(ANY)),
    ([Sizes, AsSize, ops.If, OneStep, BasicStep, Hybrid, TfliteOperator], Kernel(ANY)),
)
OF_FIXED_SIZES = OpTable[Kernel](
    {key: kernel for key, kernel in LITERT.items() if key not in (ops.Scatter, ops.ScatterReduce)}
)
"""LiteRT learns the size of a segment reduction only by running, so no GPU loads such a file."""

_EXTREMES = (Binary.variants("maximum minimum"), non_finite.with_nan_passed)
_SATURATING = (non_finite.SATURATING, non_finite.in_halves)
_ENDS = (Unary.variants("log rsqrt"), non_finite.with_ends_mended)
LITERT_LOSES_NAN = OpTable[Remedy].of(
    _EXTREMES,
    _ENDS,
    (Unary.variants("exp"), non_finite.with_nan_passed),
    ([ops.Pool], non_finite.with_nan_pooled),
)
LITERT_LOSES_INFINITY = OpTable[Remedy].of(_SATURATING, _ENDS)
