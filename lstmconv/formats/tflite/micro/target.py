"""The profiles of TFLite Micro and Ethos-U."""

from dataclasses import replace

from lstmconv.formats.tflite.micro import kernels
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.tflite.rules import quantized, quantized_cells
from lstmconv.ir import F16, F32, F64, I32, I64
from lstmconv.ops import Lstm
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.simplify import blocks
from lstmconv.passes.target import Integers
from lstmconv.runtimes import catalog

_INTEGERS = Integers(unsupported_reason=quantized_cells.micro_unsupported_reason, per_channel=False)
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
    integer_lowerings=(quantized.reverse_by_parts,),
    integers=replace(_INTEGERS, other_cells="unrolled"),
    loops=False,
    branches=False,
)
