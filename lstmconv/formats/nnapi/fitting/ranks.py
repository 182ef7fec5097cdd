"""Most operations stop at rank 4, so axes that an op treats alike are merged.

Nothing lowers a rank that is over 4 already. A model input of such a rank is therefore left as
it is, for the operations that take any rank.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.formats.nnapi.writer import MAX_RANK
from lstmconv.ir import Dim, Node, Op, Replacement, Shape, Uses, Value, dims, rule
from lstmconv.ir.graph import ancestors

Merge = Callable[[Any, Sequence[Value]], Value]


def _around(x: Value, axis: int) -> Value:
    """As [before, axis, after]."""
    shape = x.shape
    return ops.reshape(x, (dims.product(shape[:axis]), shape[axis], -1))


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
    return ops.Tile(tuple(full // size for full, size in zip(op.shape, x.shape)))(x)


def _elementwise(op: Op, inputs: Sequence[Value]) -> Value:
    full = dims.broadcast(*(x.shape for x in inputs))
    axes = [sizes for sizes in zip(*(_aligned(x, len(full)) for x in inputs)) if set(sizes) != {1}]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda sizes: [d == 1 for d in sizes])]
    if len(runs) > MAX_RANK:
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
    return ops.Gather(1)(_around(inputs[0], op.axis), ops.reshape(inputs[1], [-1]))


def _matmul(op: ops.MatMul, inputs: Sequence[Value]) -> Value:
    return op(*(ops.reshape(x, (-1, *x.shape[-2:])) for x in inputs))


_MERGES: dict[type[Op], Merge] = {
    ops.Binary: _elementwise,
    ops.Where: _elementwise,
    ops.Transpose: _transpose,
    ops.Broadcast: _broadcast,
    ops.Gather: _gather,
    ops.MatMul: _matmul,
    ops.Concat: _on_one_axis,
    ops.Softmax: _on_one_axis,
    ops.ArgReduce: _on_one_axis,
    ops.Reduce: _axis_by_axis(_reduce),
    ops.Slice: _axis_by_axis(_slice),
    ops.Pad: _axis_by_axis(_pad),
    ops.Tile: _axis_by_axis(_tile),
}


def _is_high(value: Value) -> bool:
    return value.rank > MAX_RANK


def _stems_from_high_input(node: Node[Any]) -> bool:
    chain = [node, *ancestors(node.operands, lambda value: not _is_high(value))]
    read = (value for each in chain for value in each.operands)
    return any(_is_high(value) and not value.producer and value.data is None for value in read)


@rule(*_MERGES)
def merge_axes(node: Node[Any], uses: Uses) -> Replacement:
    if not any(map(_is_high, [*node.operands, node.output])) or _stems_from_high_input(node):
        return None
    merge = next(merge for kind, merge in _MERGES.items() if isinstance(node.op, kind))
    return ops.reshape(merge(node.op, node.operands), node.output.shape)


RULES = (merge_axes,)
