"""`--quantize`: from any model to float32, and from there to the precision of each layer."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from lstmconv import ops
from lstmconv.choices import Form, Precision
from lstmconv.diagnostics import Diagnostics
from lstmconv.hints import Option
from lstmconv.ir import F16, F32, F64, Model, Node
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.passes.naming import assign_layers
from lstmconv.passes.plan import INTEGERS, Plan, Precisions
from lstmconv.passes.quantize import trained, weights
from lstmconv.passes.quantize.qdq import dequantized
from lstmconv.passes.recover import recover
from lstmconv.passes.retype import retype
from lstmconv.passes.simplify import simplify
from lstmconv.passes.target import Target

_CONVERSIONS = (ops.Quantize, ops.Dequantize, ops.Recurrent)


def in_float32(model: Model, precision: Precision, diagnostics: Diagnostics) -> Model:
    """Start a change of precision. Cells that rounding hid may be recovered now."""
    for dtype in (F16, F64):
        model = retype(model, dtype, F32, diagnostics, f"{Option('quantize')} starts from float32")
    plain = simplify(dequantized(model))
    if not model.graph.rounds and not model.graph.find(ops.Dequantize):
        return plain
    plain = recover(plain, diagnostics)
    values = (value for node in model.graph.walk() for value in node.operands)
    if precision not in INTEGERS or not any(value.type.quantization for value in values):
        return plain
    kept = simplify(
        dequantized(model, partial(trained.equivalent_quantizer, dtype=INTEGERS[precision]))
    )
    if why := _why_replaced(model, kept, plain):
        diagnostics.note("source-scales", f"the source's scales are replaced, as {why}")
        return plain
    text = (
        "the source's scales are kept where the kernels take them, and the samples give the "
        f"others; to replace them all, first convert with {Option('quantize', 'float32')}"
    )
    diagnostics.note("source-scales", text)
    return kept


def _why_replaced(source: Model, kept: Model, plain: Model) -> str:
    """`kept` is the source in floats with the scales that can stay, and `plain` with none."""
    if source.graph.find(IntegerLstm):
        return f"it has an integer LSTM; leave out {Option('quantize')} to keep them"
    if not kept.graph.find(ops.Dequantize):
        return "the kernels take none of them"
    if len(kept.graph.find(ops.Recurrent)) < len(plain.graph.find(ops.Recurrent)):
        return "some of them lie inside a recovered cell"
    return ""


def with_narrow_weights(model: Model, precisions: Precisions, target: Target, form: Form) -> Model:
    """Apply the precisions that need no calibration."""

    def nodes_in(precision: Precision) -> set[Node[Any]]:
        layers = assign_layers(model.graph).items()
        return {node for node, layer in layers if precisions.get(layer) == precision}

    if "float16" in precisions.values():
        model = model.with_graph(weights.with_float16_weights(model.graph, nodes_in("float16")))
    if "dynamic" in precisions.values():
        fuses = form not in ("loop", "unrolled")
        model = model.with_graph(weights.hybrid(model.graph, nodes_in("dynamic"), target, fuses))
    return model


def is_float32(model: Model) -> bool:
    values = (value for node in model.graph.walk() for value in (*node.operands, *node.outputs))
    return not any(value.type.quantization or value.dtype in (F16, F64) for value in values)


def note_float_operators(nodes: Iterable[Node[Any]], plan: Plan, diagnostics: Diagnostics) -> None:
    """Name the operators that compute in floats. A layer that does has a note of its own."""
    places: dict[str, dict[str, None]] = {}
    named = {each.layer for each in (*plan.layers, *plan.others) if each.precision not in INTEGERS}
    for node in nodes:
        is_named = node.origin.layer in named
        is_passive = node.op.moves_only or node.op.graphs or isinstance(node.op, _CONVERSIONS)
        has_floats = any(value.type.is_float for value in (*node.operands, *node.outputs))
        if has_floats and not (is_named or is_passive):
            places.setdefault(node.op.label, {})[node.place] = None
    if places:
        listed = "; ".join(f"{kind} in {_listed([*at])}" for kind, at in sorted(places.items()))
        why = "as they or their neighbours have no integer kernel or take floats"
        diagnostics.note("float-fallback", f"these operators compute in floats, {why}: {listed}")


def _listed(places: list[str]) -> str:
    return places[0] + f" and {len(places) - 1} more" * (len(places) > 1)
