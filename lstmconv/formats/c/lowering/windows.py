"""Convolutions and pools as arithmetic on windows. Floats and integers share these steps."""

import math

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering.primitives import Windows
from lstmconv.ir import F64, Array, Value


def windows(op: ops.Window, x: Value, fill: float) -> Value:
    none = (0,) * len(op.kernel)
    padded = ops.Pad((0, *op.before, 0), (0, *op.after, 0), value=fill)(x)
    return Windows(op.kernel, op.strides, op.dilations, none, none)(padded)


def tap_axes(op: ops.Window) -> range:
    return range(1 + len(op.kernel), 1 + 2 * len(op.kernel))


def taps_inside(op: ops.Pool, x: Value) -> Array:
    """Return an average's divisors. With no padding, one number serves all positions."""
    if not op.is_padded:
        return np.array(math.prod(op.kernel), F64)
    return op.counts(x.type.static_shape, F64)


def by_group(op: ops.Conv, taps: Value) -> Value:
    """Reshape windows to [batch, *space, *kernel, groups, 1, channels of a group]."""
    return ops.reshape(taps, (*taps.shape[:-1], op.groups, 1, -1))


def filters_by_group(op: ops.Conv, weights: Value) -> Value:
    """Arrange weights as [*kernel, groups, outputs of a group, channels of a group]."""
    grouped = ops.reshape(weights, (op.groups, -1, *weights.shape[1:]))
    return ops.transpose(grouped, (*range(2, grouped.rank - 1), 0, 1, -1))
