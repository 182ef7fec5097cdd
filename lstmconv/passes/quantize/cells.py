"""Making recurrent ops ready for integers, and quantizing the LSTM."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import (
    I8,
    I16,
    Array,
    DType,
    Graph,
    Inputs,
    Model,
    Node,
    Quantization,
    Value,
    transform,
)
from lstmconv.ops import Operands, Quantize
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.quantized.lstm import CELL_SCALES, NORM_BIAS_SCALE
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.fusion import integer_bias, product_scales, quantizer_of
from lstmconv.passes.quantize.qdq import recast
from lstmconv.passes.quantize.scales import HEADROOM, Range, min_scale, symmetric_weights
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.lower import unroll_counted
from lstmconv.passes.simplify import tidy
from lstmconv.passes.target import Form, Target

_NEARLY_FULL = 1.8


def why_not_integer(layer: PendingLayer, target: Target, dtype: DType) -> str:
    """Nothing, if the target's integer LSTM operator can run this layer."""
    if type(layer.op) not in (ops.Lstm, IntegerLstm) or IntegerLstm not in target.cells:
        return f"{target.name} has no integer {layer.op.label.removeprefix('integer ')} operator"
    if missing := layer.features - target.cells[IntegerLstm]:
        listed = ", ".join(sorted(feature.value for feature in missing))
        return f"{target.name}'s integer LSTM operator does not support: {listed}"
    return target.integers.objection(layer.op, layer.o, dtype)


def prepared(
    model: Model, target: Target, dtype: DType, form: Form, diagnostics: Diagnostics
) -> Model:
    """Each cell fits the integer LSTM operator, or is unrolled, or will compute in floats."""
    refusals: list[Problem] = []

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Recurrent) or node not in top:
            return None
        layer = replace(PendingLayer.of(node, model.graph.uses), o=node.op.name(inputs))
        plainer = adapted(layer, target.cells.get(IntegerLstm, layer.features))
        why = why_not_integer(plainer, target, dtype) or _why_not_constant(plainer.o)
        if not why and form not in ("loop", "unrolled"):
            return plainer.build()
        static = isinstance(node.op.extents(layer.o).steps, int)
        if form == "fused" and target.integers.unrolls:
            refusals.append(Problem(why, node.place, Option("lstm", "auto")))
        why = why or f"{Option('lstm', form)} asks"
        fate = "is unrolled" if unrolls and static else "computes in floats"
        diagnostics.note("layer-lowered", f"{node.place} {fate}, as {why}")
        return lower.as_loop(layer.op, layer.o) if unrolls and static else None

    unrolls = form == "unrolled" or (target.integers.unrolls and form != "loop")
    top = set(model.graph.nodes)
    changed = model.with_graph(transform(model.graph, visit))
    if refusals:
        raise UnsupportedError.of(refusals)
    return tidy(unroll_counted(changed) if unrolls or not target.loops else changed)


def integer_cells(graph: Graph, target: Target, dtype: DType) -> set[Node[Any]]:
    layers = {
        n: PendingLayer.of(n, graph.uses) for n in graph.nodes if isinstance(n.op, ops.Recurrent)
    }
    return {
        node
        for node, layer in layers.items()
        if not why_not_integer(layer, target, dtype) and not _why_not_constant(layer.o)
    }


def _why_not_constant(o: Operands[Value]) -> str:
    parameters = replace(o, h=None, c=None, aux=None, lengths=None).flat()[1:]
    return "" if all(not v or v.data is not None for v in parameters) else "its weights are inputs"


def hidden_quantizer(seen: Range, dtype: DType, bounded: bool) -> Quantize:
    """An h that cannot leave -1 to 1 gets all of that if it is cheap, so that layers share it."""
    if bounded and (dtype == I16 or seen.high - seen.low > _NEARLY_FULL):
        return Range(-1, 1).quantizer(dtype)
    return seen.roomy(dtype)


def cell_quantizer(seen: Range, clip: float | None) -> Quantize:
    peak = min(seen.peak * HEADROOM, clip or math.inf)
    scale = next((scale for scale in CELL_SCALES if scale * 2**15 >= peak), CELL_SCALES[-1])
    return Quantize(I16, Quantization.of(scale))


def integer_lstm(
    node: Node[ops.Lstm], o: Operands[Value], h: Quantize, c: Quantize, seen: Statistics
) -> Sequence[Value]:
    """`o` holds a quantized x, real states, and constant float parameters."""
    x_scale, dtype = quantizer_of(o.x).quantization.scale, o.x.dtype

    def matrix(value: Value, source: str, least: Any = 0) -> Value:
        moments = seen.moments.get((node, source))
        return symmetric_weights(_data(value), min_scale=least, moments=moments)

    def gate(k: int) -> tuple[Value | None, ...]:
        weights, recurrent, bias, peephole, norm = (
            group[k] for group in (o.weights, o.recurrent, o.bias, o.peephole, o.norm)
        )
        if not (weights and recurrent and bias):
            return (None,) * 5
        if norm:
            least = min_scale(_data(bias), NORM_BIAS_SCALE, dtype)
            weights, norm = (
                matrix(weights, "x"),
                symmetric_weights(_data(norm), I16, min_scale=least),
            )
            q = Quantization.of(quantizer_of(norm).quantization.scale * NORM_BIAS_SCALE)
        else:
            weights = matrix(weights, "x", min_scale(_data(bias), x_scale, dtype))
            q = product_scales(o.x, weights)
        peephole = peephole and symmetric_weights(_data(peephole), I16)
        return weights, matrix(recurrent, "h"), integer_bias(bias, q, dtype), peephole, norm

    weights, recurrent, bias, peephole, norm = zip(*map(gate, range(4)))
    stored = Operands(
        o.x, weights, recurrent, bias, peephole, norm, h=o.h and h(o.h), c=o.c and c(o.c)
    )
    op = recast(node.op, IntegerLstm, hidden=h.quantization, cell_scale=c.quantization.scale)
    if o.has("norm"):
        scales = (seen.ranges[node, name].roomy(I16).quantization.scale for name in op.gates)
        op = replace(op, gate_scales=tuple(scales))
    if o.projection:
        # With no zero point, since the kernels disagree on its sign.
        product = seen.ranges[node, "m"].symmetric.quantizer(I8).quantization
        offset = o.projection_bias or ops.zeros(o.projection.shape[:1], o.projection.dtype)
        projection = matrix(o.projection, "m", min_scale(_data(offset), product.scale, dtype))
        q = Quantization.of(product.scale * quantizer_of(projection).quantization.scale)
        projection_bias = o.projection_bias and integer_bias(offset, q, dtype)
        op = replace(op, product=product)
        stored = replace(stored, projection=projection, projection_bias=projection_bias)
    return op.on(stored)


def _data(value: Value) -> Array:
    return np.asarray(value.data)
