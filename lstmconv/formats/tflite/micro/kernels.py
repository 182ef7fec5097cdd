"""What the kernels of TFLite Micro take.

The table follows the source of the reference kernels, and a test runs every entry on them. It
also keeps to the limits of CMSIS-NN's kernels, which most Cortex-M builds use in their place.
Those stop at rank 4 for dense layers, matrix products, transposes and pads.
"""

from lstmconv import ops
from lstmconv.formats.tflite.micro.lowerings import on_rows
from lstmconv.formats.tflite.rules.opaque import TfliteOperator
from lstmconv.ir import F32, I8, AsSize, OpTable, Sizes, dims
from lstmconv.ops import Binary, Pad, Reduce, Softmax, Unary
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import ANY, Condition, Kernel
from lstmconv.passes.legalize import non_finite
from lstmconv.passes.legalize.decompositions.control import KNOWN_STACKS, stacks
from lstmconv.passes.legalize.decompositions.elementwise import (
    ONLY_SLOPE_BROADCASTS,
    clips,
)
from lstmconv.passes.legalize.decompositions.indexing import FROM_START
from lstmconv.passes.legalize.decompositions.layers import PLANAR, SAME_OR_VALID, UNDILATED
from lstmconv.passes.legalize.decompositions.layout import FIXED_STARTS, STEP_APART
from lstmconv.passes.legalize.decompositions.quantization import (
    CENTERED,
    ONE_SCALE,
    SAME_SCALE,
)
from lstmconv.passes.legalize.decompositions.reduction import (
    LAST_AXIS,
    MATRIX,
    TWO_AXES,
)
from lstmconv.passes.legalize.idioms import Pick, Split, Stack
from lstmconv.passes.target import Remedy

_INTEGER = "qi8 qi16"
GATHERS = (F32, I8)
_FIXED_OR_GATHERED = Condition(
    "it is at a fixed place, or GATHER takes its type",
    lambda node: dims.is_static(node.op.indices) or node.input.dtype in GATHERS,
)
_ONE_RESULT_SCALE = Condition("it has one scale", lambda node: node.op.quantization.axis is None)
_RELU6_KEEPS_SCALE = Condition(
    "a ReLU6 keeps the scale", lambda node: node.op != ops.relu6 or SAME_SCALE.holds(node)
)
_HAS_ROWS = Condition("its input has two axes or more", lambda node: node.input.rank > 1, on_rows)

KERNELS = OpTable[Kernel].of(
    (
        Unary.variants("abs ceil cos elu exp floor log neg round rsqrt sin sqrt"),
        Kernel("f32", rank=6),
    ),
    (Unary.variants("sigmoid tanh"), Kernel(f"f32 {_INTEGER}", rank=6)),
    (Unary.variants("hard_swish"), Kernel("f32 qi8", rank=6)),
    (Unary.variants("not"), Kernel("bool")),
    (Binary.variants("and or"), Kernel("bool", rank=4)),
    (Binary.variants("add sub mul maximum minimum"), Kernel(f"f32 i32 {_INTEGER}", rank=4)),
    (Binary.variants("div less less_equal"), Kernel("f32 i32", rank=4)),
    (Binary.variants("floor_div mod"), Kernel("f32", rank=4)),
    (Binary.variants("equal not_equal"), Kernel("f32 bool i32", rank=4)),
    (Binary.variants("prelu"), Kernel("f32 qi8", rank=4, when=(ONLY_SLOPE_BROADCASTS,))),
    (
        [ops.Clip],
        Kernel(f"f32 {_INTEGER}", rank=6, when=(clips(ops.relu, ops.relu6), _RELU6_KEEPS_SCALE)),
    ),
    ([ops.Where], Kernel(f"f32 i8 i16 {_INTEGER}", rank=4)),
    ([ops.Cast], Kernel("f32 bool i8 i16 i32", rank=6, outputs="f32 i8 i16 i32")),
    ([ops.Reshape], Kernel(ANY)),
    ([ops.Transpose], Kernel(f"f32 i8 i16 {_INTEGER}", rank=4)),
    (
        [ops.Slice],
        Kernel(
            f"f32 bool i8 i16 i32 {_INTEGER}",
            rank=4,
            when=(STEP_APART, FIXED_STARTS),
        ),
    ),
    ([Pick], Kernel(f"f32 bool i8 i16 i32 {_INTEGER}", rank=4, when=(_FIXED_OR_GATHERED,))),
    (
        [ops.Concat],
        Kernel(f"f32 bool i8 i16 i32 {_INTEGER}", rank=5, operands=10, when=(CENTERED,)),
    ),
    ([ops.Gather], Kernel("f32 i8 qi8", when=(FROM_START,))),
    ([ops.Broadcast], Kernel(f"f32 bool i8 i16 i32 {_INTEGER}", rank=5)),
    ([Stack, Split], Kernel(f"f32 i8 i16 i32 {_INTEGER}", rank=5)),
    (Pad.variants("constant"), Kernel(f"f32 i32 {_INTEGER}", rank=4, when=(CENTERED,))),
    (Pad.variants("reflect symmetric"), Kernel("f32 qi8", rank=5)),
    (Reduce.variants("sum mean"), Kernel(f"f32 {_INTEGER}", rank=4, when=(TWO_AXES,))),
    (Reduce.variants("max min"), Kernel("f32 qi8", rank=4)),
    ([ops.CumSum], Kernel("f32", rank=6)),
    ([ops.ArgReduce], Kernel("f32 qi8", rank=6)),
    (Softmax.variants("plain"), Kernel(f"f32 {_INTEGER}", rank=6, when=(LAST_AXIS,))),
    (Softmax.variants("log"), Kernel("f32 qi8", when=(LAST_AXIS, MATRIX))),
    ([ops.Dense], Kernel(f"f32 {_INTEGER}", rank=4, when=(_HAS_ROWS,))),
    ([ops.MatMul], Kernel(f"f32 {_INTEGER}", rank=4)),
    ([ops.Conv], Kernel(f"f32 {_INTEGER}", when=(PLANAR, SAME_OR_VALID))),
    ([ops.Pool], Kernel(f"f32 {_INTEGER}", when=(PLANAR, UNDILATED, SAME_OR_VALID))),
    ([ops.Quantize], Kernel("f32", rank=6, outputs=_INTEGER, when=(_ONE_RESULT_SCALE,))),
    ([ops.Dequantize], Kernel("qi8 qu8 qi16", rank=6, when=(ONE_SCALE,))),
    (
        [Quantized],
        Kernel(
            _INTEGER,
            outputs=_INTEGER,
            otherwise=Kernel("qi8 qu8", outputs="qi8", otherwise=Kernel("qi8", outputs="qu8")),
        ),
    ),
    (
        [ops.Loop],
        Kernel(ANY, when=(KNOWN_STACKS, stacks(Kernel(f"f32 i8 i16 i32 {_INTEGER}", rank=5)))),
    ),
    ([Sizes, AsSize, ops.If, TfliteOperator], Kernel(ANY)),
)

LOSES_NAN = OpTable[Remedy].of((Binary.variants("maximum minimum"), non_finite.with_nan_passed))
LOSES_INFINITY = OpTable[Remedy].of((non_finite.SATURATING, non_finite.in_halves))
