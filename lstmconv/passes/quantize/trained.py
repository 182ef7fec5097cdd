"""Reuse the scales that a quantization-aware model holds in Quantize and Dequantize pairs."""

from collections.abc import Iterator

import numpy as np

from lstmconv import ops
from lstmconv.ir import I8, U8, Array, DType, Graph, Quantization, Value
from lstmconv.ops import Quantize
from lstmconv.passes.quantize.fusion import quantizer_of, stored
from lstmconv.passes.quantize.scales import Moments, symmetric_weights


def equivalent_quantizer(x: Value, dtype: DType) -> Quantize | None:
    """Return a quantizer equivalent to that of `x`, if the kernels of `dtype` accept it."""
    if not (q := x.type.quantization):
        return None
    if x.dtype == U8:
        q = Quantization.of(q.scales, np.subtract(q.zero_points, 128), q.axis)
    own = Quantize(I8 if x.dtype == U8 else x.dtype, q)
    if x.data is not None:
        fits = own.dtype == I8 and x.rank > 1 and not any(q.zero_points)
    else:
        fits = own.dtype == dtype and q.axis is None and (dtype == I8 or not q.zero_point)
    return own if fits and all(q.scales) else None


def activations(graph: Graph) -> Iterator[tuple[Value, Quantize]]:
    """Yield each value whose only user is a Quantize, together with that op."""
    for node in graph.nodes:
        if isinstance(node.op, Quantize) and graph.uses[node.input] == 1:
            yield node.input, node.op


def rounded_weights(
    value: Value, *, per_channel: bool, min_scale: float | Array, moments: Moments | None
) -> Value:
    """Return the weights as stored if a kernel accepts them, or else quantize them again."""
    if kept := stored(value):
        q = quantizer_of(kept).quantization
        has_valid_axis = q.axis is None or (per_channel and q.axis == 0)
        if has_valid_axis and np.all(np.array(q.scales) >= min_scale):
            return kept
    data = np.asarray(ops.known_data(value))
    return symmetric_weights(data, per_channel=per_channel, min_scale=min_scale, moments=moments)
