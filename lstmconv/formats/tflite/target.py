"""The profile of each TFLite runtime."""

from dataclasses import replace
from functools import partial

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.tflite import gpu_kernels, kernels, ports
from lstmconv.formats.tflite.micro.target import ETHOS_U, MICRO
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.tflite.rules import quantized, quantized_cells, recurrent
from lstmconv.ir import F16, F32, F64, I16, I32, I64, U8, Model, Node, Replacement, Uses, rule
from lstmconv.ops import Lstm, Rnn
from lstmconv.ops.quantized import HybridLstm, HybridRnn, IntegerLstm
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.simplify import TIDY_RULES, blocks, simplify
from lstmconv.passes.target import Integers, Unrolling
from lstmconv.runtimes.catalog import COMPILED_MODEL, GPU, LITERT

_EVERY_CELL = {Feature.BATCH_MAJOR, Feature.RELU, Feature.RELU6, Feature.RELU1}
_LSTM_OPTIONS = {
    Feature.CIFG, Feature.PEEPHOLE, Feature.PROJECTION, Feature.LAYER_NORM, Feature.DIAGONAL,
    Feature.CELL_CLIP, Feature.PROJECTION_CLIP,
}  # fmt: skip


@rule(Lstm)
def _batch_inside(node: Node[Lstm], uses: Uses) -> Replacement:
    """LiteRT runs batch-major rows one by one, so from 8 rows two transposes cost less."""
    op, batch = node.op, node.input.shape[0]
    if op.time_major or type(op) is not Lstm or not isinstance(batch, int) or batch < 8:
        return None
    return adapted(PendingLayer.of(node, uses), set(Feature) - {Feature.BATCH_MAJOR}).build()


def _with_batches_inside(model: Model, diagnostics: Diagnostics) -> Model:
    return simplify(model, [*TIDY_RULES, _batch_inside])


def _note_16x8(model: Model, diagnostics: Diagnostics) -> Model:
    if any(node.input.dtype == I16 for node in model.graph.find(IntegerLstm)):
        text = "the source's 16x8 LSTM is kept, and only TFLite Micro runs it"
        diagnostics.note("runtime-needed", text)
    return model


_COMPILED = TfliteProfile(
    name="LiteRT's CompiledModel",
    runtime=COMPILED_MODEL,
    signatures=True,
    cells={},
    kernels=kernels.LITERT,
    accelerator=gpu_kernels.ROWS_BY_SLICE,
    preferred=frozenset({"SLICE"}),
    unrolling=Unrolling(steps=256, weight_bytes=8 << 20, block_bytes=1 << 20),
    loses_nan=kernels.LITERT_LOSES_NAN,
    loses_infinity=kernels.LITERT_LOSES_INFINITY,
    substitutes={F64: None, F16: F32},
    preparations=(quantized.with_signed_activations,),
    lowerings=(blocks.stack_in_blocks,),
    integer_lowerings=(quantized.use_hybrid_kernel,),
    integers=Integers(hybrid=True, other_cells="unrolled"),
    hidden_state=True,
    data_batches=False,
)
_LITERT = replace(
    _COMPILED,
    name="TFLite",
    runtime=LITERT,
    accelerator=gpu_kernels.RIGHT,
    preferred=frozenset(),
    unrolling=Unrolling(),
    guards_resizing=True,
    cells={
        **dict.fromkeys((Lstm, HybridLstm), frozenset(_EVERY_CELL | _LSTM_OPTIONS)),
        **dict.fromkeys((Rnn, HybridRnn), frozenset(_EVERY_CELL | {Feature.IDENTITY})),
        IntegerLstm: frozenset({Feature.BATCH_MAJOR} | _LSTM_OPTIONS - {Feature.DIAGONAL}),
    },
    preparations=(*_COMPILED.preparations, _note_16x8, _with_batches_inside),
    lowerings=(
        quantized_cells.use_basic_kernel,
        recurrent.use_step_operator,
        blocks.stack_in_blocks,
    ),
    integers=replace(
        _COMPILED.integers,
        unsupported_reason=quantized_cells.litert_unsupported_reason,
        max_unrolled_steps=128,
    ),
    pairs=recurrent.can_pair,
    merges=recurrent.can_merge,
)
_GPU = replace(
    _COMPILED,
    name="LiteRT's GPU accelerator",
    runtime=GPU,
    gpu_operators=gpu_kernels.OPERATORS,
    preferred=frozenset({"SLICE", "TILE"}),
    kernels=kernels.OF_FIXED_SIZES,
    accelerator=gpu_kernels.TAKEN,
    unrolling=Unrolling(steps=1024, weight_bytes=256 << 20, block_bytes=1 << 20),
    substitutes={**_COMPILED.substitutes, I64: I32},
    dynamic_shapes=False,
    hidden_state=False,
)
_WEB_PORTS = (F32, I32, U8)
_WEB = replace(
    _GPU,
    name="LiteRT.js",
    port_types=_WEB_PORTS,
    accelerator=gpu_kernels.TAKEN_IN_BROWSERS,
    unrolling=Unrolling(steps=256, weight_bytes=32 << 20, block_bytes=1 << 20),
    preparations=(*_GPU.preparations, partial(ports.with_ports_in, _WEB_PORTS)),
)
_PROFILES = {
    "litert": _LITERT,
    "compiled": _COMPILED,
    "gpu": _GPU,
    "web": _WEB,
    "micro": MICRO,
    "ethos-u": ETHOS_U,
}


def profile(options: ExportOptions) -> TfliteProfile:
    return _PROFILES[options.profile]
