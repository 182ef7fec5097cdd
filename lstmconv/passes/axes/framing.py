"""Exporters write framing and slicing as a gather, whose indices hide how it goes on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Graph, Inputs, Model, Node, Value, dims, replay, transform
from lstmconv.ir.graph import needed_by

_LONG = 1 << 15
"""A size for each dynamic axis at which the indices show their pattern."""


def with_gathers_explained(model: Model) -> Model:
    return model.with_graph(transform(model.graph, _explained))


def _explained(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.Gather) or node.operands[1].rank not in (1, 2):
        return None
    x, axis, indices = inputs[0], node.op.axis, _example(node.operands[1])
    if not x or indices is None or len(indices) < 2 or indices.min() < 0:
        return None
    rows = indices.reshape(len(indices), -1)
    first, step, length = int(rows[0, 0]), int(rows[1, 0] - rows[0, 0]), rows.shape[1]
    if not np.array_equal(rows, first + step * np.arange(len(rows))[:, None] + np.arange(length)):
        return None
    count = node.operands[1].shape[0]
    if indices.ndim == 1 and not step and isinstance(count, int):
        return [ops.concat([ops.narrow(x, axis, first, 1)] * count, axis)]
    if indices.ndim == 1 and step and (step > 0 or isinstance(count, int)):
        return [ops.narrow(x, axis, first, count, step)]
    if step <= 0:
        return None
    frames = ops.Frames(length, step)(
        ops.move_axis(ops.narrow(x, axis, first, x.shape[axis] - first), axis, -1)
    )
    return [ops.move_axis(ops.move_axis(ops.narrow(frames, -2, 0, count), -2, axis), -1, axis + 1)]


def _example(indices: Value) -> Array | None:
    """Their numbers, if they depend on nothing but the sizes of the inputs."""
    graph = Graph((), (indices,))
    leaves = (value for value in needed_by([indices], lambda value: False) if not value.producer)
    if any(value.data is None for value in leaves) or any(
        type(symbol) is not dims.Symbol for symbol in graph.free_symbols
    ):
        return None
    return replay(graph, [], dict.fromkeys(graph.free_symbols, _LONG))[0].data
