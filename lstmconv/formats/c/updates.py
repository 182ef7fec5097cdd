"""Finds the writes into a buffer of fixed size, such as a decoder's, at a place that changes."""

from collections.abc import Sequence
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import I32, Inputs, Model, Node, Value, sizes, transform


def with_updates_scattered(model: Model, diagnostics: Diagnostics) -> Model:
    """Scatter the new rows, where a reader has joined them with two slices whose sizes change."""
    return model.with_graph(transform(model.graph, _scattered))


def _scattered(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
    if not isinstance(node.op, ops.Concat) or len(inputs) != 3 or node.input.type.is_static:
        return None
    axis, (head, rows, tail) = node.op.axis, filter(None, inputs)
    before, after = head.made_by(ops.Slice), tail.made_by(ops.Slice)
    if not (before and after and before.input is after.input and rows.type.is_static):
        return None
    x, place, count = before.input, head.shape[axis], rows.shape[axis]
    parts = (before, 0), (after, place + count)
    if x.shape != node.output.shape or any(
        (cut.op.starts[axis], cut.op.steps[axis], cut.op.core_axes(x.shape)) != (start, 1, [axis])
        for cut, start in parts
    ):
        return None
    places = ops.add(ops.Iota(count)(), sizes(place, I32))
    updated = ops.scatter_at(
        ops.move_axis(x, axis, 0), [places], ops.move_axis(rows, axis, 0), None
    )
    return [ops.move_axis(updated, 0, axis)]
