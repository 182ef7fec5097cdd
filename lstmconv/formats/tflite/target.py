"""What each TFLite runtime takes, and the rewrites that bring ordinary ops within it."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.formats.options import MICRO_PROFILES, ExportOptions, Profile
from lstmconv.formats.tflite.rules import quantized_cells, recurrent
from lstmconv.formats.tflite.rules.elementwise import CLIPS
from lstmconv.formats.tflite.rules.quantized import with_quantized_operators
from lstmconv.hints import Option
from lstmconv.ir import F16, F32, F64, I32, I64, Model, Node, Replacement, Rule, Uses, rule
from lstmconv.ops import ArgReduce, Binary, Dequantize, Lstm, Rnn, Softmax, Tile, Unary
from lstmconv.ops.quantized import HybridLstm, HybridRnn, IntegerLstm
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.legalize import decompose, idioms
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.retype import retype, uses_dtype
from lstmconv.passes.simplify import TIDY_RULES, blocks, simplify
from lstmconv.passes.target import Integers, Target

_EVERY_CELL = {Feature.BATCH_MAJOR, Feature.RELU, Feature.RELU6, Feature.RELU1}
_LSTM_OPTIONS = {
    Feature.CIFG, Feature.PEEPHOLE, Feature.PROJECTION, Feature.LAYER_NORM, Feature.DIAGONAL,
    Feature.CELL_CLIP, Feature.PROJECTION_CLIP,
}  # fmt: skip
_MICRO = Target(
    name="TFLite Micro",
    cells=dict.fromkeys((Lstm, IntegerLstm), frozenset({Feature.BATCH_MAJOR, Feature.CELL_CLIP})),
    integers=Integers(objection=quantized_cells.micro_objection, per_channel=False, unrolls=True),
    dynamic_shapes=False,
    hidden_state=True,
    absorbs_projection=True,
    float16_weights=False,
)
TARGETS: dict[Profile, Target] = {
    "litert": Target(
        name="TFLite",
        cells={
            **dict.fromkeys((Lstm, HybridLstm), frozenset(_EVERY_CELL | _LSTM_OPTIONS)),
            **dict.fromkeys((Rnn, HybridRnn), frozenset(_EVERY_CELL | {Feature.IDENTITY})),
            IntegerLstm: frozenset({Feature.BATCH_MAJOR} | _LSTM_OPTIONS - {Feature.DIAGONAL}),
        },
        integers=Integers(objection=quantized_cells.litert_objection, hybrid=True, unrolls=True),
        pairs=recurrent.can_pair,
        merges=recurrent.can_merge,
        hidden_state=True,
    ),
    "compiled": Target(
        name="LiteRT's CompiledModel",
        cells={},
        integers=Integers(hybrid=True, unrolls=True),
        hidden_state=True,
    ),
    "micro": _MICRO,
    "ethos-u": replace(_MICRO, name="Ethos-U", loops=False, branches=False),
}
_LACKING_INT64 = {"div", "pow", "abs", "sign", "arg_max", "arg_min"}


@rule(Lstm)
def batch_inside(node: Node[Lstm], uses: Uses) -> Replacement:
    """Batch major, LiteRT runs the rows one by one. From 8 rows, two transposes cost less."""
    op, batch = node.op, node.input.shape[0]
    if op.time_major or type(op) is not Lstm or not isinstance(batch, int) or batch < 8:
        return None
    return adapted(PendingLayer.of(node, uses), set(Feature) - {Feature.BATCH_MAJOR}).build()


@rule(Unary, Binary, ArgReduce)
def _compute_in_int32(node: Node[Any], uses: Uses) -> Replacement:
    if node.input.dtype != I64 or node.op.label not in _LACKING_INT64:
        return None
    return ops.cast(node.op(*(ops.cast(value, I32) for value in node.operands)), node.output.dtype)


@rule(Binary)
def _spell_wide_prelu(node: Node[Binary], uses: Uses) -> Replacement:
    """PRELU takes rank 4 at most, and only its slope is broadcast."""
    fits = node.output.rank <= 4 and node.input.shape == node.output.shape
    return None if fits else decompose.without("prelu").function(node, uses)


@rule(ops.Where)
def _choose_integers_by_arithmetic(node: Node[ops.Where], uses: Uses) -> Replacement:
    condition, a, b = node.operands
    return ops.add(b, ops.mul(ops.cast(condition, I32), ops.sub(a, b))) if a.dtype == I32 else None


@rule(Dequantize)
def _expand_float16(node: Node[Dequantize], uses: Uses) -> Replacement:
    return (
        ops.expanded(node.output)
        if node.input.dtype == F16 and ops.is_constant(node.output)
        else None
    )


@rule(Tile)
def _tile_by_broadcasting(node: Node[Tile], uses: Uses) -> Replacement:
    x = node.input
    for axis, repeats in enumerate(node.op.repeats):
        before, after = x.shape[:axis], x.shape[axis:]
        spread = ops.broadcast(ops.unsqueeze(x, axis), (*before, repeats, *after))
        x = ops.reshape(spread, (*before, repeats * after[0], *after[1:]))
    return x


@rule(Softmax)
def _log_softmax_on_rows(node: Node[Softmax], uses: Uses) -> Replacement:
    x = node.input
    if not node.op.log or x.rank == 2:
        return None
    return ops.reshape(Softmax(1, log=True)(ops.reshape(x, (-1, x.shape[-1]))), x.shape)


_RULES = (
    decompose.without("erf", "softplus"),
    decompose.spell_layer_norm,
    decompose.softmax_on_last_axis,
    decompose.window_in_two_dimensions,
    decompose.spell_dilated_pool,
    decompose.pad_before_window,
    decompose.pads_other_than("reflect", "symmetric"),
    _compute_in_int32,
    _spell_wide_prelu,
)
_LITERT_RULES = (
    decompose.clips_other_than(*CLIPS),
    quantized_cells.use_basic_kernel,
    recurrent.use_step_operator,
)
_MICRO_RULES = (
    decompose.clips_other_than(ops.relu, ops.relu6),
    decompose.without("gelu", "gelu_tanh", "sign"),
    decompose.logic_for_choice,
    _choose_integers_by_arithmetic,
    _expand_float16,
    _tile_by_broadcasting,
    _log_softmax_on_rows,
)


def rules(profile: Profile) -> tuple[Rule, ...]:
    return *_RULES, *(_MICRO_RULES if profile in MICRO_PROFILES else _LITERT_RULES)


def target(options: ExportOptions) -> Target:
    return TARGETS[options.profile]


def legalize(model: Model, options: ExportOptions, diagnostics: Diagnostics) -> Model:
    if uses_dtype(model, F64):
        raise UnsupportedError(
            "TFLite does not compute in float64", hint=Option("quantize", "float32")
        )
    model = retype(model, F16, F32, diagnostics, "LiteRT computes no float16")
    if options.profile in MICRO_PROFILES:
        model = retype(model, I64, I32, diagnostics, "TFLite Micro computes no int64")
    model = expand_unsupported(model, target(options), options.lstm, diagnostics)
    if options.profile == "litert" and options.lstm in ("auto", "fused"):
        model = simplify(model, [*TIDY_RULES, batch_inside])
    model = place_layers(model, target(options), options.lstm, diagnostics)
    model = simplify(model, [*TIDY_RULES, *rules(options.profile), blocks.stack_in_blocks])
    model = with_quantized_operators(model, options.profile, diagnostics)
    model = simplify(model, [idioms.take_step_first])
    return simplify(idioms.find_splits(model, unstacks=True), [idioms.find_pick, idioms.find_stack])
