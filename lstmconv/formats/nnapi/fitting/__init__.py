"""Reducing a model to ops that NNAPI has, at ranks and in element types that they take."""

from lstmconv.formats.base import ExportOptions
from lstmconv.formats.nnapi.fitting import composed, elements, quantized, ranks
from lstmconv.formats.nnapi.fitting.cells import TARGET
from lstmconv.ir import F32, F64, I32, I64, Model, rewrite
from lstmconv.passes.legalize import decompose
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.retype import retype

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


def legalize(model: Model, options: ExportOptions, notes: list[str]) -> Model:
    model = retype(model, I64, I32, notes, "NNAPI has no int64")
    model = retype(model, F64, F32, notes, "NNAPI has no float64")
    model = quantized.without_int16(expand_unsupported(model, TARGET, options.lstm, notes), notes)
    model = place_layers(model, TARGET, options.lstm, notes)
    return quantized.with_integer_operations(model.with_graph(rewrite(model.graph, _RULES)))
