"""`--quantize`: from any model to one of the five precisions."""

from collections.abc import Sequence
from functools import partial

from lstmconv import ops
from lstmconv.choices import Precision
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import F16, F32, F64, I8, I16, DType, Model
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.passes.float_flow import FloatFlow
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize import cells, trained, weights
from lstmconv.passes.quantize.calibration import Feed, Statistics
from lstmconv.passes.quantize.integer import Quantizer
from lstmconv.passes.quantize.ports import holds_indices, quantized
from lstmconv.passes.quantize.qdq import dequantized
from lstmconv.passes.recover import recover
from lstmconv.passes.retype import retype
from lstmconv.passes.simplify import simplify
from lstmconv.passes.target import Target

INTEGERS = {"int8": I8, "int16x8": I16}


def _in_float32(model: Model, precision: Precision, diagnostics: Diagnostics) -> Model:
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


def with_weights_in(
    source: Model, precision: Precision, target: Target, diagnostics: Diagnostics
) -> Model:
    """Do all that needs no calibration. For an integer precision, the result is in float32."""
    model = _in_float32(source, precision, diagnostics)
    if precision in INTEGERS:
        return model
    if precision == "float16" and not target.float16_weights:
        raise UnsupportedError(f"{target.name} reads no float16", hint=Option("quantize", "int8"))
    if precision == "float16":
        model = model.with_graph(weights.with_float16_weights(model.graph))
    elif precision == "dynamic":
        model = model.with_graph(weights.hybrid(model.graph, target.integers))
    if _is_float32(source) and _is_float32(model):
        why = "is in float32 already" if precision == "float32" else "has no weights to narrow"
        text = f"{Option('quantize', precision)} changes nothing, as the model {why}"
        diagnostics.note("option-ignored", text)
    return model


def _is_float32(model: Model) -> bool:
    values = (value for node in model.graph.walk() for value in (*node.operands, *node.outputs))
    return not any(value.type.quantization or value.dtype in (F16, F64) for value in values)


def in_integers(
    model: Model,
    dtype: DType,
    target: Target,
    plan: Plan,
    runs: Sequence[Sequence[Feed]],
    float_io: bool,
    diagnostics: Diagnostics,
) -> Model:
    """Calibrate a float model on runs of calls, and quantize its activations to `dtype`."""
    if dtype == I16 and not target.integers.int16:
        raise UnsupportedError(
            f"{target.name} has no 16-bit operators", hint=Option("quantize", "int8")
        )
    plan.raise_if_refused()
    model = cells.prepared(model, target, plan, dtype)
    unrounded, layers = FloatFlow(model.graph).unrounded(float_io)
    if layers:
        why = f"{dtype} holds no NaN or infinity, and the model tests for one behind this layer"
        unused = Option("calibration"), Option("float_io")
        hint = Hint("{}, without {} and {}", Option("quantize", "dynamic"), *unused)
        raise UnsupportedError.of([Problem(why, layers[0].place, hint)])
    for port, value in zip(model.inputs, model.input_values):
        if value in unrounded or holds_indices(model.graph, value):
            use = "tests it for NaN or infinity" if value in unrounded else "casts it to integers"
            text = f"input {port.name!r} stays float32, as the model {use}"
            diagnostics.note("float-fallback", text)
    loops = target.integers.other_cells == "loop"
    seen = Statistics(model, runs, cells.lowered_cells(model.graph, plan) if loops else None)
    fused = cells.fused_cells(model.graph, plan)
    quantizer = Quantizer(model.graph, seen, target, dtype, fused)
    quantizer.unrounded = unrounded
    model = quantized(model, quantizer, float_io)
    kinds = {
        node.op.label
        for node in cells.quantized_nodes(model.graph, target)
        if any(value.type.is_float for value in node.outputs)
        and not (node.op.moves_only or isinstance(node.op, ops.Dequantize | ops.Recurrent))
    }
    if kinds:
        others = " or lead to a test for NaN or infinity" if unrounded else ""
        text = f"these have no {dtype} kernel{others}, and compute in floats"
        diagnostics.note("float-fallback", f"{text}: {', '.join(sorted(kinds))}")
    return model
