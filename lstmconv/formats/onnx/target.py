"""What ONNX supports."""

import onnx

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.formats.onnx import reader
from lstmconv.formats.onnx.rules import layers, quantized, recurrent
from lstmconv.formats.options import ExportOptions
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model, Node, Replacement, Uses, rule
from lstmconv.ops import Gru, LayerNorm, Lstm, Rnn
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.legalize import decompose, idioms
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.simplify import TIDY_RULES, arithmetic, simplify
from lstmconv.passes.target import Target

DEFAULT_OPSET = 14
_LAYER_NORM_OPSET = 17
_COMMON = {
    Feature.NO_BIAS,
    Feature.LENGTHS,
    Feature.GATE_CLIP,
    Feature.REVERSE,
    Feature.RELU,
    Feature.SIGMOID,
}
_GATED = _COMMON | {Feature.IDENTITY, Feature.OTHER_ACTIVATIONS}
TARGET = Target(
    name="ONNX",
    cells={
        Lstm: frozenset(_GATED | {Feature.PEEPHOLE, Feature.COUPLED_FORGET}),
        Gru: frozenset(_GATED),
        Rnn: frozenset(_COMMON),
    },
    pairs=recurrent.can_pair,
)
# The opset that brought each function in. Before it, or with None, the function is spelled out.
_FUNCTIONS = {
    "sign": 9,
    "erf": 9,
    "round": 11,
    "less_equal": 12,
    "hard_swish": 14,
    "gelu": 20,
    "gelu_tanh": 20,
    "not_equal": None,
    "rsqrt": None,
}


def target(options: ExportOptions) -> Target:
    return TARGET


def legalize(model: Model, options: ExportOptions, diagnostics: Diagnostics) -> Model:
    opset = opset_for(model, options)
    model = place_layers(
        expand_unsupported(model, TARGET, options.lstm, diagnostics),
        TARGET,
        options.lstm,
        diagnostics,
    )
    rules = [
        recurrent.pack_operands,
        quantized.expand_wide_weights,
        quantized.use_unsigned_weights,
        quantized.move_int16_in_floats,
        layers.use_channels_first,
        layers.matmul_unless_gemm,
        decompose.logic_for_choice,
        _float_remainder,
        decompose.without(
            *(name for name, since in _FUNCTIONS.items() if not since or opset < since)
        ),
        decompose.pads_other_than("reflect", "edge"),
        *([decompose.softmax_on_last_axis] if opset < 13 else []),
        *([decompose.spell_layer_norm] if opset < _LAYER_NORM_OPSET else []),
    ]
    model = simplify(model, [*TIDY_RULES, arithmetic.fold_negation, *rules])
    return simplify(idioms.find_splits(model, unstacks=False), [idioms.find_pick])


def opset_for(model: Model, options: ExportOptions) -> int:
    oldest, newest = reader.OLDEST_OPSET, onnx.defs.onnx_opset_version()
    if options.opset is None:
        usual = _LAYER_NORM_OPSET if model.graph.find(LayerNorm) else DEFAULT_OPSET
        return max(usual, quantized.min_opset(model))
    if not oldest <= options.opset <= newest:
        raise UsageError(
            f"there is no opset {options.opset}",
            hint=Hint(
                "{}, or another from {} to {}", Option("opset", DEFAULT_OPSET), oldest, newest
            ),
        )
    return options.opset


@rule(ops.Binary)
def _float_remainder(node: Node[ops.Binary], uses: Uses) -> Replacement:
    return decompose.without("mod").function(node, uses) if node.input.type.is_float else None
