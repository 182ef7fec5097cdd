"""Convolutions and pools in float64, which onnxruntime has no kernels for."""

from collections.abc import Sequence

import numpy as np

from lstmconv import ops
from lstmconv.ir import F64, I32, Dim, Node, Replacement, Value, constant, dims
from lstmconv.ops import Conv, Pool, Window
from lstmconv.passes.legalize.decompositions.layers import pad_separately
from lstmconv.passes.legalize.decompositions.registry import always_decomposes


def _windows(op: Window, x: Value, space: Sequence[Dim]) -> Value:
    """Gather what each output position reads, as [batch, *space, *kernel, channels]."""
    for k, (count, size, step, gap) in enumerate(zip(space, op.kernel, op.strides, op.dilations)):
        starts = ops.unsqueeze(ops.mul(ops.Iota(count)(), step), 1)
        x = ops.Gather(1 + 2 * k)(x, ops.add(starts, constant(np.arange(size) * gap, I32)))
    return ops.transpose(x, (0, *range(1, x.rank - 1, 2), *range(2, x.rank - 1, 2), -1))


@always_decomposes(Conv, Pool)
def by_gathering_windows(node: Node[Conv | Pool]) -> Replacement:
    op, shape = node.op, node.output.shape
    if node.input.dtype != F64:
        return None
    if op.is_padded:
        return pad_separately(node)
    windows = _windows(op, node.input, shape[1:-1])
    if isinstance(op, Pool):
        kind = "max" if op.kind == "max" else "mean"
        return ops.reduce(kind, windows, range(len(shape) - 1, windows.rank - 1))
    weights, rows = node.operands[1], dims.product(shape[:-1])
    taps, width = dims.product(op.kernel), weights.shape[-1]
    groups = ops.transpose(ops.reshape(windows, (rows, taps, op.groups, width)), (2, 0, 1, 3))
    filters = ops.transpose(ops.reshape(weights, (op.groups, -1, taps * width)), (0, 2, 1))
    products = ops.matmul(ops.reshape(groups, (op.groups, rows, taps * width)), filters)
    y = ops.reshape(ops.transpose(products, (1, 0, 2)), shape)
    return ops.add(y, node.inputs[2]) if node.inputs[2] else y
