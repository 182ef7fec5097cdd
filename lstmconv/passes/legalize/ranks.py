"""Runs an op at rank 4 or less, by merging the axes that it treats alike."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from lstmconv import ops
from lstmconv.ir import AxisChange, Dim, Node, Op, Replacement, Value, dims
from lstmconv.passes.legalize.decompositions.reduction import divided_sum

_MAX_RANK = 4


def with_axes_merged(node: Node[Op]) -> Replacement:
    """Return the node's outputs as ops of a lower rank compute them, or None if none can."""
    op, x = node.op, node.input
    result: Value | None
    match op:
        case ops.Transpose():
            result = _transpose(op, x)
        case ops.Broadcast():
            result = _broadcast(op, x)
        case ops.Gather():
            result = replace(op, axis=1)(_around(x, op.axis), ops.reshape(node.operands[1], [-1]))
        case ops.MatMul():
            batch = node.output.shape[:-2]
            whole = (ops.broadcast(v, (*batch, *v.shape[-2:])) for v in node.operands)
            result = op(*(ops.reshape(v, (-1, *v.shape[-2:])) for v in whole))
        case ops.Reduce(kind="mean") if not x.type.is_float:
            result = divided_sum(op, x)  # a mean of integers would be rounded once for each axis
        case ops.Reduce():
            result = _axis_by_axis(replace(op, keep=True), [x])
        case _ if op.core_rank == 0:
            result = _elementwise(op, node.operands)
        case _ if op.core_rank:
            rows = op.apply(ops.reshape(x, (-1, *x.shape[-op.core_rank :])), *node.inputs[1:])
            return [ops.reshape(new, old.shape) for new, old in zip(rows, node.outputs)]
        case _:
            result = _axis_by_axis(op, node.operands)
    return result and ops.reshape(result, node.output.shape)


def _around(x: Value, axis: int) -> Value:
    """Reshape x to [the axes before `axis`, `axis`, the axes after it]."""
    before, after = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    return ops.reshape(x, (before, x.shape[axis], after))


def _axis_by_axis(op: Op, inputs: Sequence[Value]) -> Value | None:
    """Apply the op to each of its core axes in turn, at rank 3."""
    result = None
    for axis in op.core_axes(inputs[0].shape):
        shape, merged = inputs[0].shape, [_around(x, axis) for x in inputs]
        on_middle = op.change_axes(AxisChange((None, axis, None), merged[0].shape, len(shape)))
        if not on_middle:
            return None
        y = on_middle(*merged)
        result = ops.reshape(y, dims.replace_at(shape, axis, y.shape[1] if y.rank == 3 else 1))
        inputs = [result]
    return result


def _broadcast(op: ops.Broadcast, x: Value) -> Value:
    x = ops.with_rank(x, len(op.shape))
    for axis, size in enumerate(op.shape):
        rows = _around(x, axis)
        rows = ops.broadcast(rows, dims.replace_at(rows.shape, 1, size))
        x = ops.reshape(rows, dims.replace_at(x.shape, axis, size))
    return x


def _elementwise(op: Op, inputs: Sequence[Value]) -> Value:
    """Merge each run of neighbouring axes on which the same inputs are broadcast."""
    full = dims.broadcast(*(x.shape for x in inputs))
    aligned = ((1,) * (len(full) - x.rank) + x.shape for x in inputs)
    axes = [sizes for sizes in zip(*aligned) if set(sizes) != {1}]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda sizes: [d == 1 for d in sizes])]
    if len(runs) > _MAX_RANK:
        return op(*(ops.reshape(ops.broadcast(x, full), [-1]) for x in inputs))
    shapes = ([dims.product(sizes[k] for sizes in run) for run in runs] for k in range(len(inputs)))
    return op(*map(ops.reshape, inputs, shapes))


def _transpose(op: ops.Transpose, x: Value) -> Value:
    """Move each axis in turn to its place, past the axes that are still to be moved."""
    sizes, waiting = x.shape, list(range(x.rank))
    placed: Dim = 1
    for axis in op.perm:
        passed = dims.product(sizes[other] for other in waiting[: waiting.index(axis)])
        if 1 not in (passed, sizes[axis]):
            x = ops.transpose(ops.reshape(x, (placed, passed, sizes[axis], -1)), (0, 2, 1, 3))
        waiting.remove(axis)
        placed *= sizes[axis]
    return x
