"""Computes for all steps at once what was computed for each step.

A vectorized value has a new first axis, with an entry for each step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lstmconv import limits, ops
from lstmconv.ir import AxisChange, Dim, Graph, Inputs, Node, Op, Shape, Value, dims, transform

_MAX_RANK = 4
"""Above this, mobile runtimes lack most kernels."""
_MAX_DEPTH = 250


def vectorize(
    node: Node[Any], vectorized: Inputs, count: Dim, max_rank: int = _MAX_RANK
) -> Value | None:
    """Return a node's vectorized output. `vectorized` has None for inputs that all steps share."""
    op: Op = node.op
    shape, values = node.output.shape, [*node.operands, *node.outputs]
    max_rank = limits.RANK if isinstance(op, ops.Reshape) else max_rank
    if any(value.type.quantization or value.rank >= max_rank for value in values):
        return None
    mixed = [new or old for new, old in zip(vectorized, node.inputs)]
    x = vectorized[0] if vectorized and not any(vectorized[1:]) else None
    match op:
        case ops.Elementwise() | ops.MatMul() if any(vectorized):
            aligned = (new and _aligned(new, len(shape)) for new in vectorized)
            return op(*(new or old for new, old in zip(aligned, node.inputs)))
        case ops.Concat():
            parts = (ops.broadcast(v, (count, *v.shape[-len(shape) :])) for v in mixed if v)
            return ops.concat(list(parts), op.axis + 1)
        case ops.Gather(axis=0) if not vectorized[0]:
            return op(*mixed)
        case ops.Reshape() if x:
            return ops.reshape(x, (count, *shape))
        case ops.Broadcast() if x:
            return ops.broadcast(_aligned(x, len(shape)), (count, *shape))
        case ops.Transpose() if x:
            return ops.transpose(x, (0, *(axis + 1 for axis in op.perm)))
    if not x or op.rounds or len(node.outputs) > 1:
        return None
    if shifted := op.change_axes(AxisChange((None, *range(x.rank - 1)), x.shape, x.rank - 1)):
        return shifted(*mixed)
    if op.axes_mapping(node)[0].get(0) == 0:  # the steps can join the op's batch axis
        batch = ops.reshape(x, (count * x.shape[1], *x.shape[2:]))
        return ops.reshape(op(batch, *node.inputs[1:]), (count, *shape))
    return None


def _aligned(x: Value, rank: int) -> Value:
    return ops.reshape(x, (x.shape[0], *[1] * (rank + 1 - x.rank), *x.shape[1:]))


def vectorize_slices(x: Value, first: ops.Slice, advance: Shape, count: Dim) -> Value | None:
    """Stack `count` slices of x, each starting `advance` after the last, along one axis only."""
    moving = [(axis, step) for axis, step in enumerate(advance) if step != 0]
    if len(moving) != 1:
        return None
    ((axis, step),) = moving
    if first.counts[axis] != 1 or not isinstance(step, int):
        return None
    counts = dims.replace_at(first.counts, axis, count)
    steps = dims.replace_at(first.steps, axis, step)
    taken = ops.move_axis(ops.Slice(first.starts, counts, steps)(x), axis, 0)
    return ops.reshape(taken, (count, *first.counts))


def restack(graph: Graph) -> Graph:
    """Where steps are cut from sequences, treated alike and joined, treat the whole sequences.

    That is how Keras writes a `TimeDistributed` layer, and what surrounds an unrolled cell.
    """
    joins = {node for node in graph.find(ops.Concat) if _Stacker().stack(tuple(node.operands))}

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if node not in joins:
            return None
        whole = _Stacker().stack(tuple(value for value in inputs if value))
        if whole is None:
            return None
        return [ops.reshape(ops.move_axis(whole, 0, node.op.axis), node.output.shape)]

    return transform(graph, visit) if joins else graph


class _Stacker:
    def __init__(self) -> None:
        self._known: dict[tuple[Value, ...], Value | None] = {}

    def stack(self, values: tuple[Value, ...], depth: int = 0) -> Value | None:
        if values not in self._known:
            self._known[values] = self._stack(values, depth) if depth < _MAX_DEPTH else None
        return self._known[values]

    def _stack(self, values: tuple[Value, ...], depth: int) -> Value | None:
        first = values[0].producer
        nodes = [v.producer for v in values if v.producer and v.type == values[0].type]
        if not first or len(nodes) < len(values) or len(first.outputs) > 1:
            return None
        if any(node.op != first.op for node in nodes):
            return _stack_slices(nodes)
        vectorized: list[Value | None] = []
        for column in zip(*(node.inputs for node in nodes), strict=False):
            shared = len(set(column)) == 1
            vectorized.append(None if shared or None in column else self.stack(column, depth + 1))
            if not shared and not vectorized[-1]:
                return None
        if not any(vectorized) or any(len(node.inputs) != len(first.inputs) for node in nodes):
            return None
        return vectorize(first, vectorized, len(nodes), limits.RANK)


def _stack_slices(nodes: Sequence[Node[Any]]) -> Value | None:
    first, x = nodes[0].op, nodes[0].inputs
    if not all(isinstance(node.op, ops.Slice) and node.inputs == x for node in nodes):
        return None
    advance = tuple(b - a for a, b in zip(first.starts, nodes[1].op.starts))
    for index, node in enumerate(nodes):
        starts = tuple(start + index * step for start, step in zip(first.starts, advance))
        if node.op != replace(first, starts=starts):
            return None
    return vectorize_slices(nodes[0].input, first, advance, len(nodes))
