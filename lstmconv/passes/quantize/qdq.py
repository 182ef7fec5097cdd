"""From integer and hybrid ops to float ones, between Dequantize and Quantize."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Inputs, Model, Node, Op, Value, constant, dims, replay, transform
from lstmconv.ir.types import F16, F32, I8, Quantization, TensorType
from lstmconv.ops import Operands, dequantize
from lstmconv.ops.quantization import real_values
from lstmconv.ops.quantized import (
    CELLS_16X8,
    HYBRIDS,
    Cell16x8,
    HybridCell,
    IntegerLstm,
    Quantized,
    Rounded,
)
from lstmconv.ops.quantized.lstm import NORM_BIAS_SCALE
from lstmconv.passes.quantize.fusion import product_scales, quantizer_of

RecurrentT = TypeVar("RecurrentT", bound=ops.Recurrent)
Expand = Callable[[Node[Any], Inputs], Sequence[Value] | None]
"""Gives the real results of a node that rounds, or None to keep the node."""
_PLAIN = {kind: plain for kinds in (HYBRIDS, CELLS_16X8) for plain, kind in kinds.items()}


class Saturation(ops.Clip):
    """A clip that only a quantized range implies."""


def to_qdq(graph: Graph, keeps: Callable[[Node[Any]], bool] = lambda node: False) -> Graph:
    """Every tensor keeps its quantization, but the ops between them compute in float32."""
    return expanded(graph, lambda node, inputs: None if keeps(node) else in_floats(node, inputs))


def expanded(graph: Graph, expand: Expand) -> Graph:
    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        results = isinstance(node.op, _ROUNDING) and expand(node, inputs)
        if not results:
            return None
        return [
            quantizer_of(old)(new) if old.type.quantization else new
            for old, new in zip(node.outputs, results)
        ]

    return (
        transform(graph, visit) if any(isinstance(n.op, _ROUNDING) for n in graph.walk()) else graph
    )


def dequantized(
    model: Model,
    kept: Callable[[Value], ops.Quantize | None] = lambda value: None,
    to_match: bool = False,
) -> Model:
    """Make the inputs, outputs, state and weights float32, with no rounding in between.

    Only where `kept` gives a quantized tensor's `Quantize` do its real numbers pass through that.
    A model that is made `to_match` another keeps its stored weights, and marks each `Saturation`.
    """

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        if x and isinstance(node.op, ops.Quantize):
            clip, x = _implied_clip(node), ops.cast(x, F32)
            clip = Saturation(clip.low, clip.high) if clip and to_match else clip
            return [rounded(node.output, clip(x) if clip else x)]
        if x and isinstance(node.op, ops.Dequantize) and to_match and x.dtype == F16:
            return None
        if x and isinstance(node.op, ops.Dequantize):
            is_new = not node.input.producer
            return [rounded(node.input, x) if is_new and x.dtype == F32 else ops.cast(x, F32)]
        if isinstance(node.op, ops.Pad):
            return [on_reals(node)(x)]
        if x and isinstance(node.op, ops.Cast) and node.input.type.quantization:
            return [node.op(quantizer_of(node.input)(x))]
        return None

    def rounded(old: Value, x: Value) -> Value:
        quantize = kept(old)
        return dequantize(quantize(x)) if quantize else x

    def real(value: Value) -> Value:
        q = value.type.quantization
        if q and value.data is not None:
            # Recovery takes a bias for one only if it is a plain constant.
            keeps = to_match and value.dtype.itemsize <= 2
            return dequantize(value) if keeps else constant(real_values(value.data, q))
        return Value(TensorType(F32, value.shape)) if q else value

    graph = to_qdq(model.graph)
    inputs = tuple(map(real, graph.inputs))
    states = tuple(
        replace(state, initial=real_values(state.initial, q))
        if (q := v.type.quantization)
        else state
        for state, (v, _) in zip(model.states, model.state_values)
    )
    outputs = replay(graph, inputs, visit=visit, constants=real)
    return replace(model, graph=Graph(inputs, outputs), states=states)


def _implied_clip(node: Node[ops.Quantize]) -> ops.Clip | None:
    """Quantizers drop a layer's ReLU, and let a range that starts at 0 do its work."""
    made, q, limits = node.input.producer, node.op.quantization, np.iinfo(node.op.dtype)
    while made and isinstance(made.op, ops.Reshape | ops.Transpose):
        made = made.input.producer
    is_layer = made and (isinstance(made.op, ops.Weighted | ops.MatMul) or made.op == ops.add)
    if not is_layer or set(q.zero_points) != {limits.min}:
        return None
    ends_at_6 = np.allclose(np.multiply(q.scales, limits.max - limits.min), 6, rtol=1e-3)
    return ops.relu6 if ends_at_6 else ops.relu


def clipped(op: ops.Clip, quantize: ops.Quantize, x: Value) -> Value:
    """No kernel clips at any bounds, but the maximum and the minimum have kernels."""
    for bound, limit in ((op.low, ops.maximum), (op.high, ops.minimum)):
        if math.isfinite(bound):
            x = limit(dequantize(quantize(x)), dequantize(quantize(constant(bound, F32))))
    return dequantize(quantize(x))


def on_reals(node: Node[Any]) -> Op:
    """Return the op that moves real values as this node moves stored ones."""
    op: Op = node.op
    q = node.output.type.quantization
    return (
        replace(op, value=(op.value - q.zero_point) * q.scale)
        if q and isinstance(op, ops.Pad)
        else op
    )


def recast(op: ops.Recurrent, kind: type[RecurrentT], **changes: Any) -> RecurrentT:
    """Make a cell of another class, with the attributes that the two classes share."""
    shared = {f.name: getattr(op, f.name) for f in fields(kind) if hasattr(op, f.name)}
    return kind(**shared | changes)


def in_floats(node: Node[Any], inputs: Inputs) -> Sequence[Value]:
    op = node.op
    if isinstance(op, ops.Recurrent):
        plain, operands = float_cell(op, op.name(inputs))
        return plain.on(operands)
    if isinstance(op, Quantized):
        reals = [value and dequantize(value) for value in inputs]
        return [op.activation(op.inner(*reals) if op.inner else reals[0])]
    assert inputs[0]
    return [inputs[0]]


def float_cell(op: ops.Recurrent, o: Operands[Value]) -> tuple[ops.Recurrent, Operands[Value]]:
    """Return the float op that an integer or a hybrid layer stands for, with its operands."""
    if isinstance(op, Cell16x8):
        return recast(op, _PLAIN[type(op)]), o.map(
            lambda v: dequantize(v) if v.type.quantization else v
        )
    if not isinstance(op, IntegerLstm):
        return recast(op, _PLAIN[type(op)]) if isinstance(op, HybridCell) else op, o
    # A cell that is clipped anyway may as well saturate where the int16 one does.
    cell_clip = op.cell_clip and min(op.cell_clip, op.cell_scale * 2**15)
    return recast(op, ops.Lstm, cell_clip=cell_clip), real_operands(op, o)


def real_operands(op: IntegerLstm, o: Operands[Value]) -> Operands[Value]:
    """The kernels take a bias to be in its accumulator's scale, whatever the file says."""

    def bias(value: Value | None, q: Quantization) -> Value | None:
        if value is None:
            return None
        if value.data is not None:
            return constant(real_values(value.data, q))
        return ops.mul(ops.cast(value, F32), q.scale)

    def accumulator(weights: Value, norm: Value | None) -> Quantization:
        if norm is None:
            return product_scales(o.x, weights)
        return Quantization.of(quantizer_of(norm).quantization.scale * NORM_BIAS_SCALE)

    h, c = (None if state and ops.is_zero(state) else state for state in (o.h, o.c))
    gates = zip(o.bias, o.weights, o.norm)
    real = replace(
        replace(o, h=h, c=c, bias=(), projection_bias=None).map(dequantize),
        bias=tuple(w and bias(b, accumulator(w, n)) for b, w, n in gates),
    )
    if o.projection:
        scale = (op.product or op.hidden).scale * quantizer_of(o.projection).quantization.scale
        real = replace(real, projection_bias=bias(o.projection_bias, Quantization.of(scale)))
    elif op.product and op.product != op.hidden and o.x.dtype == I8:
        # The kernel stores m in its own scale, and then reads the same integers as h.
        units, steps = (
            dims.static([op.extents(o).units])[0],
            op.product.zero_point - op.hidden.zero_point,
        )
        gain = constant(np.eye(units) * (op.hidden.scale / op.product.scale), F32)
        offset = constant(np.full(units, steps * op.hidden.scale), F32) if steps else None
        real = replace(real, projection=gain, projection_bias=offset)
    return real


_ROUNDING = (Quantized, IntegerLstm, Cell16x8, HybridCell, Rounded)
