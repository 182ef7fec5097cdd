"""ONNX in and out."""

from pathlib import Path

import onnx

from lstmconv import ops
from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.formats.base import ExportOptions, Source
from lstmconv.formats.onnx import reader, writer
from lstmconv.formats.onnx.rules import layers, quantized, quantized_dynamic, recurrent
from lstmconv.formats.onnx.tensors import value_info
from lstmconv.formats.reading import Reading
from lstmconv.formats.writing import output_names
from lstmconv.ir import Array, Model, Node, Replacement, TensorType, Uses, rule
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


def read(source: Source, reading: Reading) -> Model:
    model = quantized.with_quantized_types(reader.read_model(source, reading))
    return quantized_dynamic.with_hybrid_ops(model)


def target(options: ExportOptions) -> Target:
    return TARGET


def legalize(model: Model, options: ExportOptions, notes: list[str]) -> Model:
    opset = _opset(model, options)
    model = place_layers(
        expand_unsupported(model, TARGET, options.lstm, notes), TARGET, options.lstm, notes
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


def write(model: Model, path: Path, options: ExportOptions, notes: list[str]) -> None:
    names, opset = output_names(model, notes), _opset(model, options)
    proto, document = writer.build(model, names, opset)
    if (needed := document.needed_opset) > opset:
        if options.opset:
            raise UnsupportedError(f"this model needs opset {needed}", hint=f"--opset {needed}")
        proto, document = writer.build(model, names, needed)
    if opset < DEFAULT_OPSET:
        _check_old_opset(proto, document.weights)
    writer.save(proto, document.weights, path, notes)


def _opset(model: Model, options: ExportOptions) -> int:
    oldest, newest = reader.OLDEST_OPSET, onnx.defs.onnx_opset_version()
    if options.opset is None:
        usual = _LAYER_NORM_OPSET if model.graph.find(LayerNorm) else DEFAULT_OPSET
        return max(usual, quantized.min_opset(model))
    if not oldest <= options.opset <= newest:
        raise UsageError(f"there is no opset {options.opset}", hint=f"--opset {oldest} to {newest}")
    return options.opset


def _check_old_opset(proto: onnx.ModelProto, weights: dict[str, Array]) -> None:
    """Old opsets lack operators and types here and there, which ONNX's own checker knows best."""
    trial = onnx.ModelProto()
    trial.CopyFrom(proto)
    for name, array in weights.items():
        if array.size <= 64:
            trial.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            trial.graph.input.append(value_info(name, TensorType(array.dtype, array.shape)))
    try:
        onnx.checker.check_model(trial, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        why = f"this opset is too old for the model: {str(error).strip().splitlines()[0]}"
        raise UnsupportedError(why, hint=f"--opset {DEFAULT_OPSET}") from error


@rule(ops.Binary)
def _float_remainder(node: Node[ops.Binary], uses: Uses) -> Replacement:
    return decompose.without("mod").function(node, uses) if node.input.type.is_float else None
