"""Rewrites gathers as the slices, frames or repeats that they stand for, which can be resized."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Graph, Inputs, Model, Node, Value, dims, replay, transform
from lstmconv.ir.graph import needed_by

_SAMPLE_SIZE = 1 << 15
"""Each dynamic axis gets this size, which is large enough for the indices to show a pattern."""


def with_gathers_as_slices(model: Model) -> Model:
    return model.with_graph(transform(model.graph, _as_slice_or_frames))


def _as_slice_or_frames(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.Gather) or node.operands[1].rank not in (1, 2):
        return None
    x, axis, indices = inputs[0], node.op.axis, _sample_indices(node.operands[1])
    if not x or indices is None or len(indices) < 2 or indices.min() < 0:
        return None
    times, size = int(np.count_nonzero(indices == 0)), node.input.shape[axis]
    is_repeat = indices.ndim == 1 and 1 < times < len(indices)
    is_repeat &= node.output.shape[axis] == size * times
    if is_repeat and np.array_equal(indices, np.arange(len(indices)) // times):
        copies = ops.Tile(tuple(times if k == axis + 1 else 1 for k in range(x.rank + 1)))
        return [ops.reshape(copies(ops.unsqueeze(x, axis + 1)), node.output.shape)]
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
    signal = ops.move_axis(ops.narrow(x, axis, first, x.shape[axis] - first), axis, -1)
    frames = ops.Frames(length, step)(signal)
    return [ops.move_axis(ops.move_axis(ops.narrow(frames, -2, 0, count), -2, axis), -1, axis + 1)]


def _sample_indices(indices: Value) -> Array | None:
    """Evaluate the indices at `_SAMPLE_SIZE`, if they depend only on the inputs' sizes."""
    graph = Graph((), (indices,))
    leaves = (value for value in needed_by([indices], lambda value: False) if not value.producer)
    only_input_axes = all(type(symbol) is dims.Symbol for symbol in graph.free_symbols)
    if not only_input_axes or any(value.data is None for value in leaves):
        return None
    return replay(graph, [], dict.fromkeys(graph.free_symbols, _SAMPLE_SIZE))[0].data
