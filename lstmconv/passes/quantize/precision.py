"""`--quantize`: from any model to one of the five precisions."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import F16, F32, F64, I8, I16, Model
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.passes.quantize import cells, trained, weights
from lstmconv.passes.quantize.calibration import Feed, Pairs, Statistics
from lstmconv.passes.quantize.integer import Quantizer
from lstmconv.passes.quantize.ports import holds_indices, quantized
from lstmconv.passes.quantize.qdq import dequantized
from lstmconv.passes.recover import recover
from lstmconv.passes.retype import retype
from lstmconv.passes.simplify import simplify
from lstmconv.passes.target import Form, Target

Precision = Literal["float32", "float16", "dynamic", "int8", "int16x8"]
INTEGERS = {"int8": I8, "int16x8": I16}


def in_float32(model: Model, precision: Precision, diagnostics: Diagnostics) -> Model:
    """The start of every change of precision. Cells that rounding hid may now be recovered."""
    for dtype in (F16, F64):
        model = retype(model, dtype, F32, diagnostics, f"{Option('quantize')} starts from float32")
    plain = simplify(dequantized(model))
    if not model.graph.rounds and not model.graph.find(ops.Dequantize):
        return plain
    plain = recover(plain, diagnostics)
    values = (value for node in model.graph.walk() for value in node.operands)
    if precision not in INTEGERS or not any(value.type.quantization for value in values):
        return plain
    kept = simplify(dequantized(model, partial(trained.usable, dtype=INTEGERS[precision])))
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


def with_weights_in(model: Model, precision: Precision, target: Target) -> Model:
    if precision == "float32":
        return model
    if precision == "float16":
        if not target.float16_weights:
            raise UnsupportedError(
                f"{target.name} reads no float16", hint=Option("quantize", "int8")
            )
        return model.with_graph(weights.halved(model.graph))
    return model.with_graph(weights.hybrid(model.graph, target.integers.per_channel))


def in_integers(
    model: Model,
    precision: Precision,
    target: Target,
    runs: Sequence[Sequence[Feed]],
    diagnostics: Diagnostics,
    *,
    form: Form = "auto",
    pairs: Pairs = (),
    float_io: bool = False,
) -> Model:
    dtype = INTEGERS[precision]
    if dtype == I16 and not target.integers.int16:
        raise UnsupportedError(
            f"{target.name} has no 16-bit operators", hint=Option("quantize", "int8")
        )
    model = cells.prepared(model, target, dtype, form, diagnostics)
    for port, value in zip(model.inputs, model.input_values):
        if holds_indices(model.graph, value):
            diagnostics.note(
                "float-fallback",
                f"input {port.name!r} stays float32, as the model casts it to integers",
            )
    fused = cells.fused_cells(model.graph, target, dtype, form)
    loops = target.integers.other_cells == "loop"
    seen = Statistics(
        model, runs, pairs, cells.lowered_cells(model.graph, fused) if loops else None
    )
    model = quantized(model, Quantizer(model.graph, seen, target, dtype, fused), pairs, float_io)
    kinds = {
        node.op.label
        for node in cells.quantized_nodes(model.graph, target)
        if any(value.type.is_float for value in node.outputs)
        and not (node.op.moves_only or isinstance(node.op, ops.Dequantize | ops.Recurrent))
    }
    if kinds:
        diagnostics.note(
            "float-fallback",
            f"these have no {dtype} kernel, and compute in floats: {', '.join(sorted(kinds))}",
        )
    return model
