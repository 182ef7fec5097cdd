"""Running an op at a lower rank: the axes that it treats alike are merged. Rank 4 always does."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Dim, Node, Op, OpTable, Replacement, Shape, Value, dims
from lstmconv.passes.legalize.decompositions.reduction import divided_sum

_MAX_RANK = 4
Merge = Callable[[Any, Sequence[Value]], Value]


def _around(x: Value, axis: int) -> Value:
    """As [before, axis, after]."""
    shape = x.shape
    return ops.reshape(
        x, (dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :]))
    )


def _restored(x: Value, shape: Shape, axis: int) -> Value:
    return ops.reshape(x, (*shape[:axis], x.shape[1], *shape[axis + 1 :]))


def _on_one_axis(op: Any, inputs: Sequence[Value]) -> Value:
    return replace(op, axis=1)(*(_around(x, op.axis) for x in inputs))  # type: ignore[no-any-return]


def _axis_by_axis(middle: Callable[[Any, Value, int], Value]) -> Merge:
    def merge(op: Op, inputs: Sequence[Value]) -> Value:
        (x,) = inputs
        for axis in range(x.rank):
            x = _restored(middle(op, _around(x, axis), axis), x.shape, axis)
        return x

    return merge


def _mean(op: ops.Reduce, inputs: Sequence[Value]) -> Value:
    """Means of integers would be rounded once for each axis."""
    (x,) = inputs
    return _axis_by_axis(_reduce)(op, inputs) if x.type.is_float else divided_sum(op, x)


def _reduce(op: ops.Reduce, x: Value, axis: int) -> Value:
    return ops.reduce(op.kind, x, [1], keep=True) if axis in op.axes else x


def _slice(op: ops.Slice, x: Value, axis: int) -> Value:
    return ops.narrow(x, 1, op.starts[axis], op.counts[axis], op.steps[axis])


def _pad(op: ops.Pad, x: Value, axis: int) -> Value:
    return replace(op, before=(0, op.before[axis], 0), after=(0, op.after[axis], 0))(x)


def _tile(op: ops.Tile, x: Value, axis: int) -> Value:
    return ops.Tile((1, op.repeats[axis], 1))(x)


def _aligned(x: Value, rank: int) -> Shape:
    return (1,) * (rank - x.rank) + x.shape


def _broadcast(op: ops.Broadcast, inputs: Sequence[Value]) -> Value:
    x = ops.reshape(inputs[0], _aligned(inputs[0], len(op.shape)))
    for axis, size in enumerate(op.shape):
        rows = _around(x, axis)
        x = _restored(ops.broadcast(rows, (rows.shape[0], size, rows.shape[2])), x.shape, axis)
    return x


def _elementwise(op: Op, inputs: Sequence[Value]) -> Value:
    full = dims.broadcast(*(x.shape for x in inputs))
    axes = [sizes for sizes in zip(*(_aligned(x, len(full)) for x in inputs)) if set(sizes) != {1}]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda sizes: [d == 1 for d in sizes])]
    if len(runs) > _MAX_RANK:
        return op(*(ops.reshape(ops.broadcast(x, full), [-1]) for x in inputs))
    shapes = ([dims.product(sizes[k] for sizes in run) for run in runs] for k in range(len(inputs)))
    return op(*map(ops.reshape, inputs, shapes))


def _transpose(op: ops.Transpose, inputs: Sequence[Value]) -> Value:
    """Each axis in turn is brought to its place, past those that are still to come."""
    (x,) = inputs
    sizes, waiting = x.shape, list(range(x.rank))
    placed: Dim = 1
    for axis in op.perm:
        passed = dims.product(sizes[other] for other in waiting[: waiting.index(axis)])
        if 1 not in (passed, sizes[axis]):
            x = ops.transpose(ops.reshape(x, (placed, passed, sizes[axis], -1)), (0, 2, 1, 3))
        waiting.remove(axis)
        placed *= sizes[axis]
    return x


def _gather(op: ops.Gather, inputs: Sequence[Value]) -> Value:
    return replace(op, axis=1)(_around(inputs[0], op.axis), ops.reshape(inputs[1], [-1]))


def _matmul(op: ops.MatMul, inputs: Sequence[Value]) -> Value:
    batch = dims.broadcast(*(x.shape[:-2] for x in inputs))
    whole = (ops.broadcast(x, (*batch, *x.shape[-2:])) for x in inputs)
    return op(*(ops.reshape(x, (-1, *x.shape[-2:])) for x in whole))


def _dense(op: ops.Dense, inputs: Sequence[Value]) -> Value:
    x, weights, *bias = inputs
    return ops.dense(ops.reshape(x, (-1, x.shape[-1])), weights, *bias)


_MERGES = OpTable[Merge].of(
    ([ops.Elementwise, ops.Quantize, ops.Dequantize], _elementwise),
    ([ops.Transpose], _transpose),
    ([ops.Broadcast], _broadcast),
    ([ops.Gather], _gather),
    ([ops.MatMul], _matmul),
    ([ops.Dense], _dense),
    ([ops.Concat, ops.Softmax, ops.ArgReduce, ops.CumSum], _on_one_axis),
    (ops.Reduce.variants("mean"), _mean),
    ([ops.Reduce], _axis_by_axis(_reduce)),
    ([ops.Slice], _axis_by_axis(_slice)),
    ([ops.Pad], _axis_by_axis(_pad)),
    ([ops.Tile], _axis_by_axis(_tile)),
)


def with_axes_merged(node: Node[Any]) -> Replacement:
    merge = _MERGES.find(node.op)
    return ops.reshape(merge(node.op, node.operands), node.output.shape) if merge else None
