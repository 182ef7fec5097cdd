"""Computes each step's projection once, where an exporter repeated it.

litert-torch projects a step's output for the next step, and again, in another layout or with all
the other steps, for the layer's result.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from lstmconv import ops
from lstmconv.ir import Graph, Inputs, Node, Op, Value, transform


def share_projections(graph: Graph) -> Graph:
    """Move dense layers before the moves of their rows, where two then become one."""
    layers = {node: _row_sources(node.input) for node in graph.find(ops.Dense)}
    counts = Counter((x, *node.inputs[1:]) for node, sources in layers.items() for x in sources)
    shared = {
        node
        for node, sources in layers.items()
        if any(counts[x, *node.inputs[1:]] > 1 and x.made_by(ops.Binary) for x in sources)
    }

    @cache
    def project(op: ops.Dense, x: Value, weights: Value, bias: Value | None) -> Value:
        move = _move_of_rows(x)
        if not move:
            return op(x, weights, bias)
        parts = [project(op, part, weights, bias) for part in move.operands]
        if isinstance(move.op, ops.Reshape):
            return ops.reshape(parts[0], (*x.shape[:-1], weights.shape[0]))
        return move.op.apply(*parts)[0]

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return [project(node.op, *inputs)] if node in shared else None

    return transform(graph, visit) if shared else graph


def _row_sources(x: Value) -> set[Value]:
    """Return the values whose rows x is made of."""
    found, pending = {x}, [x]
    for value in pending:
        move = _move_of_rows(value)
        pending += (new := set(move.operands if move else ()) - found)
        found |= new
    return {value for value in found if not _move_of_rows(value)}


def _move_of_rows(x: Value) -> Node[Op] | None:
    """Return the node that made x, if it moves whole rows."""
    node = x.producer
    match node and node.op:
        case ops.Reshape() if node:
            return node if node.input.shape[-1:] == x.shape[-1:] else None
        case ops.Transpose(perm=perm):
            return node if perm[-1] == x.rank - 1 else None
        case ops.Concat(axis=axis):
            return node if axis != x.rank - 1 else None
    return None
