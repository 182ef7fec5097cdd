"""Making recurrent ops ready for integers, and quantizing those that stay one operator."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Inputs, Model, Node, Value, transform
from lstmconv.ir.types import I8, I16, Array, DType, Quantization
from lstmconv.ops import Operands, Quantize
from lstmconv.ops.quantized import CELLS_16X8, IntegerLstm
from lstmconv.ops.quantized.lstm import CELL_SCALES, NORM_BIAS_SCALE
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.base import Gates
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.fusion import integer_bias, product_scales, quantizer_of
from lstmconv.passes.quantize.qdq import recast
from lstmconv.passes.quantize.scales import HEADROOM, Moments, Range, min_scale, symmetric_weights
from lstmconv.passes.quantize.trained import rounded_weights
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.lower import unroll_counted
from lstmconv.passes.simplify import tidy
from lstmconv.passes.target import Target

_NEARLY_FULL = 1.8
_ALIKE = 1.25
"""A scale that is this much coarser than need be costs 2 dB."""


def prepared(model: Model, target: Target, plan: Plan) -> Model:
    """Adapt the layers that become an integer operator, and unroll loops where need be."""

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Recurrent) or not is_fused(node, plan):
            return None
        layer = replace(PendingLayer.of(node, model.graph.nested_uses), o=node.op.name(inputs))
        return adapted(layer, target.cells[target.integer_cell(node.op) or IntegerLstm]).build()

    changed = model.with_graph(transform(model.graph, visit))
    return tidy(unroll_counted(changed) if _unrolls(target, plan.unrolls_loops) else changed)


def _unrolls(target: Target, asked: bool) -> bool:
    """Say whether loops are unrolled before calibration, as the target has no integer ones."""
    kind = target.integers.other_cells
    return kind == "unrolled" or (kind == "floats" and (asked or not target.loops))


def quantized_nodes(graph: Graph, target: Target, unrolls: bool = False) -> Iterator[Node[Any]]:
    """Branches stay in floats, and so does a loop, unless it is unrolled or has integer kernels."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Loop) and (
            target.integers.other_cells == "loop"
            or (isinstance(node.op.trips, int) and _unrolls(target, unrolls))
        ):
            yield from quantized_nodes(node.op.body, target, unrolls)
        else:
            yield node


def is_fused(node: Node[Any], plan: Plan) -> bool:
    """Say whether a layer becomes one integer operator."""
    return plan.in_integers(node) and plan[node].form == "fused"


def is_16x8(node: Node[Any], target: Target, plan: Plan) -> bool:
    """Say whether a layer becomes one integer operator, whose states have 16 bits."""
    return is_fused(node, plan) and target.integer_cell(node.op) is not IntegerLstm


def cell_limit(node: Node[Any], seen: Statistics) -> float:
    """Return the size at which a layer's cells may saturate, if some of them have run away.

    Their outputs stopped changing long before, and they would set the scale of all the others.
    """
    if node not in seen.cell_ranges:
        return math.inf
    limit = seen.cell_ranges[node].best_limit(HEADROOM * seen.ranges[node, "c"].peak)
    return limit if limit < (node.op.cell_clip or math.inf) else math.inf


def is_loop(node: Node[Any], target: Target, plan: Plan) -> bool:
    """Say whether a layer is quantized as a loop in 16 bits, even if that is unrolled later."""
    return target.integers.other_cells == "loop" or plan[node].form == "loop"


def lowered(node: Node[ops.Recurrent], as_loop: bool, dtype: DType, limit: float) -> Graph:
    """Write a layer in ordinary ops, as a graph of its operands that are not constant."""
    op, o = node.op, ops.operands_of(node)
    if isinstance(op, ops.Lstm) and limit < math.inf:
        op, o = replace(op, cell_clip=limit), replace(o, c=o.c and ops.Clip(-limit, limit)(o.c))
    inputs = tuple(dict.fromkeys(value for value in node.operands if not ops.is_constant(value)))
    if as_loop:
        packs = _are_alike(o.weights) and _are_alike(o.recurrent)
        return Graph(inputs, tuple(lower.as_loop(op, o, hoists=False, packs=packs)))
    return Graph(inputs, tuple(lower.as_loop(op, o, unrolls=True, in_8_bits=dtype == I8)))


def _are_alike(matrices: Gates[Value]) -> bool:
    """Say whether the gates' weights lose little by sharing one scale, and so one dense layer."""
    if any(matrix.data is None for matrix in present(matrices)):
        return False
    peaks = [np.abs(_data(matrix)).max() for matrix in present(matrices)]
    return bool(max(peaks) <= _ALIKE * min(peaks))


def has_unlike_rows(matrix: Value) -> bool:
    """Say whether the typical row of a matrix loses a bit by sharing its scale with the others."""
    peaks = np.abs(_data(matrix)).max(1)
    return bool(peaks.max() > 2 * np.median(peaks))


def hidden_quantizer(seen: Range, dtype: DType, bounded: bool) -> Quantize:
    """An h that cannot leave -1 to 1 gets all of that if it is cheap, so that layers share it."""
    if bounded and (dtype == I16 or seen.high - seen.low > _NEARLY_FULL):
        return Range(-1, 1).quantizer(dtype)
    return seen.with_headroom(dtype)


def cell_quantizer(seen: Range, clip: float | None) -> Quantize:
    peak = min(seen.peak * HEADROOM, clip or math.inf)
    scale = next((scale for scale in CELL_SCALES if scale * 2**15 >= peak), CELL_SCALES[-1])
    return Quantize(I16, Quantization.of(scale))


def integer_lstm(
    node: Node[ops.Lstm], o: Operands[Value], h: Quantize, c: Quantize, seen: Statistics
) -> Sequence[Value]:
    """`o` holds a quantized x, real states, and constant float parameters."""
    x_scale, dtype = quantizer_of(o.x).quantization.scale, o.x.dtype

    def matrix(value: Value, least: Any = 0) -> Value:
        return rounded_weights(
            value, per_channel=False, min_scale=least, moments=seen.moments(value)
        )

    def gate(k: int) -> tuple[Value | None, ...]:
        weights, recurrent, bias, peephole, norm = (
            group[k] for group in (o.weights, o.recurrent, o.bias, o.peephole, o.norm)
        )
        if not (weights and recurrent and bias):
            return (None,) * 5
        if norm:
            least = min_scale(_data(bias), NORM_BIAS_SCALE, dtype)
            weights, norm = (
                matrix(weights),
                symmetric_weights(_data(norm), I16, min_scale=least),
            )
            q = Quantization.of(quantizer_of(norm).quantization.scale * NORM_BIAS_SCALE)
        else:
            weights = matrix(weights, min_scale(_data(bias), x_scale, dtype))
            q = product_scales(o.x, weights)
        peephole = peephole and symmetric_weights(_data(peephole), I16)
        return weights, matrix(recurrent), integer_bias(bias, q, dtype), peephole, norm

    weights, recurrent, bias, peephole, norm = zip(*map(gate, range(4)))
    stored = Operands(
        o.x, weights, recurrent, bias, peephole, norm, h=o.h and h(o.h), c=o.c and c(o.c)
    )
    op = recast(node.op, IntegerLstm, hidden=h.quantization, cell_scale=c.quantization.scale)
    if o.has("norm"):
        scales = (
            seen.ranges[node, name].with_headroom(I16).quantization.scale for name in op.gates
        )
        op = replace(op, gate_scales=tuple(scales))
    if o.projection:
        # With no zero point, since the kernels disagree on its sign.
        product = seen.ranges[node, "m"].symmetric.quantizer(I8).quantization
        offset = o.projection_bias or ops.zeros(o.projection.shape[:1], o.projection.dtype)
        projection = matrix(o.projection, min_scale(_data(offset), product.scale, dtype))
        q = Quantization.of(product.scale * quantizer_of(projection).quantization.scale)
        projection_bias = o.projection_bias and integer_bias(offset, q, dtype)
        op = replace(op, product=product)
        stored = replace(stored, projection=projection, projection_bias=projection_bias)
    return op.on(stored)


def cell_16x8(
    op: ops.Recurrent,
    o: Operands[Value],
    held: Sequence[Quantize],
    result: Quantize,
    moments: Callable[[Value], Moments | None] = lambda matrix: None,
) -> Sequence[Value]:
    """`op` is a float cell. `o` holds a quantized x, real states, and real constant parameters."""

    def matrix(value: Value) -> Value:
        return rounded_weights(value, per_channel=True, min_scale=0, moments=moments(value))

    stored = replace(
        o.map(ops.expanded),
        weights=tuple(each and matrix(each) for each in o.weights),
        recurrent=tuple(each and matrix(each) for each in o.recurrent),
        projection=o.projection and matrix(o.projection),
        h=o.h and held[0](o.h),
        c=o.c and held[-1](o.c),
    )
    return recast(op, CELLS_16X8[type(op)], held=tuple(held), result=result).on(stored)


def _data(value: Value) -> Array:
    return np.asarray(ops.known_data(value))
