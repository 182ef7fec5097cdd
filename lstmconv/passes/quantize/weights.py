"""Apply the precisions that need no calibration, as they only change how weights are stored."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, F32, Graph, Inputs, Node, Value, constant, replay, transform
from lstmconv.ops import Operands, dequantize
from lstmconv.ops.quantized import HYBRIDS, HybridLstm, Rounded
from lstmconv.ops.recurrent import present
from lstmconv.passes.float_flow import FloatFlow
from lstmconv.passes.quantize.fusion import stored
from lstmconv.passes.quantize.qdq import recast
from lstmconv.passes.quantize.scales import pair_peaks, symmetric_weights
from lstmconv.passes.target import Target

_MIN_ELEMENTS = 64
"""Smaller tensors take less room than the operator that would expand them."""


def with_float16_weights(graph: Graph, nodes: Collection[Node[Any]]) -> Graph:
    """Store these nodes' weights as float16, except those whose values are too large for it."""
    wide = {value for node in graph.walk() if node not in nodes for value in node.operands}

    def halve(value: Value) -> Value:
        if value.data is None or not _is_worthwhile(value) or value in wide:
            return value
        fits = np.abs(value.data).max() <= np.finfo(F16).max
        return dequantize(constant(value.data, F16)) if fits else value

    return Graph(graph.inputs, replay(graph, graph.inputs, constants=halve))


def hybrid(graph: Graph, nodes: Collection[Node[Any]], target: Target, fuses: bool) -> Graph:
    """Store the weights of these nodes as int8, and use hybrid kernels where they exist.

    Such a kernel rounds its input, so a layer before a test for NaN or infinity gets none.
    A layer has a scale for each row, unless it `fuses` into an operator that takes only one.
    """
    integers = target.integers
    as_int8, per_channel = cache(int8_weights), integers.per_channel
    as_paired, objection = cache(_paired_weights), integers.whole_hybrid
    _, tested = FloatFlow(graph).unrounded(has_float_inputs=True)

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op = node.op
        if node not in nodes:
            return None
        rounds_whole = objection and node not in tested and not objection(node)
        if rounds_whole and isinstance(op, ops.Lstm | ops.Dense):
            return _rounding_whole(op, inputs, as_paired)
        if isinstance(op, ops.Recurrent):
            kind = None if node in tested else HYBRIDS.get(type(op))
            is_fused = fuses and kind in target.cells and integers.hybrid
            o = int8_matrices(op.name(inputs), per_channel, per_channel and not is_fused)
            return (recast(op, kind, rounding="asymmetric") if kind else op).on(o)
        if not isinstance(op, ops.Weighted | ops.Gather):
            return None
        x, second, *rest = inputs
        assert x and second
        if isinstance(op, ops.Gather):
            table = _is_worthwhile(x) and stored(as_int8(x, False))
            return [dequantize(op(table, second))] if table else None
        if not _is_worthwhile(second):
            return None
        rounded = x if node in tested else Rounded("asymmetric", op.sample_axes(x.type))(x)
        return [op(rounded, as_int8(second, per_channel), *rest)]

    return transform(graph, visit)


def _rounding_whole(
    op: ops.Lstm | ops.Dense, inputs: Inputs, as_int8: Callable[..., tuple[Value, ...]]
) -> Sequence[Value]:
    if isinstance(op, ops.Dense):
        x, weights, bias = inputs
        return [op(Rounded("whole", 0)(x), *as_int8(weights), bias)]
    o = op.name(inputs)
    o = replace(o, weights=as_int8(*o.weights), recurrent=as_int8(*o.recurrent))
    return recast(op, HybridLstm, rounding="whole").on(o)


def _paired_weights(*matrices: Value) -> tuple[Value, ...]:
    """Quantize matrices so that two neighbouring products with uint8 add up within 16 bits.

    One scale for all is faster, and is taken if it costs the typical row less than a bit.
    """
    arrays = [np.asarray(each.data) for each in matrices]
    scales = [pair_peaks(array) / 127 for array in arrays]
    if is_shared := np.max(scales) <= 2 * np.median(scales):
        scales = [np.asarray(np.max(scales))] * len(arrays)
    return tuple(
        dequantize(symmetric_weights(array, per_channel=not is_shared, min_scale=least))
        for array, least in zip(arrays, scales)
    )


def int8_weights(value: Value, per_channel: bool = False, min_scale: float = 0) -> Value:
    if value.data is None:
        return value
    return dequantize(symmetric_weights(value.data, per_channel=per_channel, min_scale=min_scale))


def int8_matrices(o: Operands[Value], per_gate: bool, per_row: bool) -> Operands[Value]:
    """Quantize a layer's matrices. Gates share a scale unless `per_gate`: a loop joins them."""
    least: dict[Value, float] = {}
    for gates in () if per_gate else (o.weights, o.recurrent, o.aux_weights):
        peaks = {v: float(np.abs(v.data).max()) for v in present(gates) if v.data is not None}
        least |= dict.fromkeys(peaks, max(peaks.values(), default=0) / 127)
    return with_matrices(o, lambda v: int8_weights(v, per_row and v.rank > 1, least.get(v, 0)))


def with_matrices(o: Operands[Value], change: Callable[[Value], Value]) -> Operands[Value]:
    """Change the operands that a hybrid kernel takes as int8. A diagonal is not one of them."""
    names = ["weights", "aux_weights", "peephole"]
    names += ["recurrent"] if all(not r or r.rank == 2 for r in o.recurrent) else []
    gates: Any = {name: tuple(v and change(v) for v in getattr(o, name)) for name in names}
    return replace(o, **gates, projection=o.projection and change(o.projection))


def _is_worthwhile(value: Value) -> bool:
    return value.data is not None and value.dtype == F32 and value.data.size >= _MIN_ELEMENTS
