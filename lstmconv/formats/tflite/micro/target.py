"""The profiles of TFLite Micro and Ethos-U."""

import math
from dataclasses import replace

from lstmconv.formats.tflite.micro import ethos_u, kernels, lowerings
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.tflite.rules import quantized
from lstmconv.ir import F16, F32, F64, I32, I64, U8, DType, Value
from lstmconv.ops import Lstm, Operands
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.simplify import blocks
from lstmconv.passes.target import Integers
from lstmconv.runtimes import catalog


def _unsupported_reason(op: Lstm, o: Operands[Value], dtype: DType) -> str:
    if isinstance(op, IntegerLstm) and op.product and not o.projection:
        m, h = op.product, op.hidden
        if m.zero_point != h.zero_point or not math.isclose(m.scale, h.scale, rel_tol=1e-6):
            return "TFLite Micro's LSTM operator ignores the scale of its last intermediate tensor"
    return "TFLite Micro has no uint8 LSTM operator" if dtype == U8 else ""


_INTEGERS = Integers(
    unsupported_reason=_unsupported_reason, per_channel=False, scales_unlike_rows=True
)
MICRO = TfliteProfile(
    name="TFLite Micro",
    runtime=catalog.MICRO,
    has_fill=False,
    gathered_types=kernels.GATHERS,
    empty_constants=True,
    cells=dict.fromkeys((Lstm, IntegerLstm), frozenset({Feature.BATCH_MAJOR, Feature.CELL_CLIP})),
    kernels=kernels.KERNELS,
    loses_nan=kernels.LOSES_NAN,
    loses_infinity=kernels.LOSES_INFINITY,
    substitutes={F64: None, F16: F32, I64: I32},
    preparations=(quantized.with_signed_activations,),
    lowerings=(blocks.stack_in_blocks,),
    integer_lowerings=lowerings.RULES,
    constant_cell_weights=True,
    integers=replace(
        _INTEGERS,
        other_cells="loop",
        stateful_unsupported_reason="CMSIS-NN's integer LSTM operator ignores its state",
    ),
    hidden_state=True,
    data_batches=False,
    low_memory=True,
    dynamic_shapes=False,
    absorbs_projection=True,
    float16_weights=False,
)
ETHOS_U = replace(
    MICRO,
    name="Ethos-U",
    integer_lowerings=(*MICRO.integer_lowerings, quantized.reverse_by_parts),
    left_by_npu=ethos_u.cpu_operators,
    integers=replace(_INTEGERS, other_cells="unrolled", floats=False),
    loops=False,
    branches=False,
)
