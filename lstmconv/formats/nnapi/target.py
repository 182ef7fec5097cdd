"""Reducing a model to ops that NNAPI has, at ranks and in element types that they take."""

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.nnapi.fitting import composed, elements, quantized, ranks
from lstmconv.formats.nnapi.fitting.cells import TARGET
from lstmconv.formats.options import ExportOptions
from lstmconv.ir import F32, F64, I32, I64, Model, rewrite
from lstmconv.passes.legalize import decompose
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.retype import retype
from lstmconv.passes.target import Target

_RULES = (
    *elements.RULES,
    *composed.RULES,
    decompose.without(
        "ceil", "cos", "erf", "gelu", "gelu_tanh", "mod", "round", "sign", "softplus"
    ),
    decompose.spell_layer_norm,
    decompose.spell_dilated_pool,
    *ranks.RULES,
)


def legalize(model: Model, options: ExportOptions, diagnostics: Diagnostics) -> Model:
    model = retype(model, I64, I32, diagnostics, "NNAPI has no int64")
    model = retype(model, F64, F32, diagnostics, "NNAPI has no float64")
    model = quantized.without_int16(
        expand_unsupported(model, TARGET, options.lstm, diagnostics), diagnostics
    )
    model = place_layers(model, TARGET, options.lstm, diagnostics)
    return quantized.with_integer_operations(model.with_graph(rewrite(model.graph, _RULES)))


def target(options: ExportOptions) -> Target:
    return TARGET
