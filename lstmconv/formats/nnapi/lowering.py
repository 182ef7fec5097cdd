"""Rewrites that only NNAPI needs."""

from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.formats.nnapi.rules.elementwise import SaturatingCast
from lstmconv.formats.nnapi.rules.reduction import fuse_softmax_scale
from lstmconv.hints import Hint, Option
from lstmconv.ir import (
    F16,
    F32,
    I16,
    I32,
    U8,
    Model,
    Node,
    Replacement,
    TensorType,
    Uses,
    Value,
    rewrite,
    rule,
)
from lstmconv.ops import Dequantize, Lstm, Quantize, Rnn, operands_of
from lstmconv.ops.quantization import real_values
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.passes.bounds import Bounds, Interval
from lstmconv.passes.quantize.qdq import on_reals
from lstmconv.passes.simplify import simplify


def without_int16(model: Model, diagnostics: Diagnostics) -> Model:
    """Only the integer LSTMs take 16-bit tensors. Between other operations they become floats."""
    graph = rewrite(model.graph, [_skip_rounding]) if model.graph.find(Dequantize) else model.graph
    if len(graph.find(Quantize)) < len(model.graph.find(Quantize)):
        diagnostics.note(
            "type-changed", "16-bit tensors became float32, as NNAPI's operations take none"
        )
    model = model.with_graph(graph)
    problems = [
        Problem(
            "NNAPI has no operation that computes with this 16-bit tensor",
            f"{kind} {port.name!r}",
            Hint(
                "{}, or {} if it is state", Option("quantize", "float32"), Option("state", "reset")
            ),
        )
        for kind, ports, values in (
            ("input", model.inputs, model.input_values),
            ("output", model.outputs, model.output_values),
        )
        for port, value in zip(ports, values)
        for neighbours in [[*graph.users.get(value, []), *filter(None, [value.producer])]]
        if value.dtype == I16 and any(not isinstance(n.op, IntegerLstm) for n in neighbours)
    ]
    if problems:
        raise UnsupportedError.of(problems)
    return model


def with_float32_rnns(model: Model, diagnostics: Diagnostics) -> Model:
    """Android's RNN kernels, unlike its LSTM kernels, add up float16 in float16."""
    is_needed = any(node.input.dtype == F16 for node in model.graph.find(Rnn))
    return simplify(model, [_widen_rnn]) if is_needed else model


@rule(Rnn)
def _widen_rnn(node: Node[Rnn], uses: Uses) -> Replacement:
    if node.input.dtype != F16:
        return None
    inputs = (ops.cast(v, F32) if v and v.dtype == F16 else v for v in node.inputs)
    return [ops.cast(each, F16) for each in node.op.apply(*inputs)]


def with_scaled_softmax(model: Model, diagnostics: Diagnostics) -> Model:
    return simplify(model, [fuse_softmax_scale]) if model.graph.find(ops.Softmax) else model


@rule(Dequantize)
def _skip_rounding(node: Node[Dequantize], uses: Uses) -> Replacement:
    before = node.input.producer
    if node.input.dtype != I16 or not before or node.input.type.is_per_channel:
        return None
    if isinstance(before.op, Quantize):
        return _saturated(before.input, node.input.type)
    if not before.op.moves_only:
        return None
    reals = (ops.dequantize(v) if v.dtype == I16 else v for v in before.operands)
    return on_reals(before)(*reals)


def _saturated(x: Value, type_: TensorType) -> Value:
    """Keep a float within what a quantized type holds, unless it is so but for a step."""
    assert type_.quantization
    ends = real_values(np.array(Interval.of(type_.dtype)), type_.quantization)
    low, high, step = float(ends[0]), float(ends[1]), type_.quantization.scale
    return (
        x
        if Bounds.behind(x, 3)[x].within(Interval(low - step, high + step))
        else ops.Clip(low, high)(x)
    )


@rule(IntegerLstm)
def one_step_each(node: Node[IntegerLstm], uses: Uses) -> Replacement:
    op, o = node.op, operands_of(node)
    steps = o.x.type.static_shape[op.time_axis]
    if steps == 1:
        return None
    rows = []
    for x in ops.split(o.x, op.time_axis, steps):
        y, h, c = op.on(replace(o, x=x))
        o = replace(o, h=h, c=c)
        rows.append(y)
    return ops.concat(rows, op.time_axis), h, c


@rule(Lstm)
def last_step_for_final_state(node: Node[Lstm], uses: Uses) -> Replacement:
    """State outputs need feature level 4. The final h alone is there in the sequence."""
    op, (y, h, c) = node.op, node.outputs
    if op.single_step or not uses[h] or uses[c]:
        return None
    return y, ops.pick(y, op.time_axis, y.shape[op.time_axis] - 1), c


@rule(ops.Cast)
def wrap_bytes_round(node: Node[ops.Cast], uses: Uses) -> Replacement:
    """CAST saturates on the way to uint8."""
    wraps = node.op == ops.Cast(U8) and node.input.dtype == I32
    return SaturatingCast(U8)(ops.mod(ops.cast(node.input, I32), 256)) if wraps else None
