"""Finds the groups of nodes that C computes better as one."""

from collections.abc import Sequence
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import I32, Inputs, Model, Node, Replacement, Uses, Value, rule, sizes, transform
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.quantize.fusion import is_uniform, stored


def with_updates_scattered(model: Model, diagnostics: Diagnostics) -> Model:
    """Scatter the rows that a decoder writes into its buffer of fixed size.

    Readers join them with the slices before and after, whose sizes change.
    """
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


@rule(ops.ArgReduce)
def arg_reduce_on_integers(node: Node[ops.ArgReduce], uses: Uses) -> Replacement:
    """Wider integers may differ where their floats are equal, so they are left alone."""
    x = stored(node.input)
    return node.op(x) if x and is_uniform(x) and x.dtype.itemsize <= 2 else None


@rule(ops.Quantize)
def function_of_bytes(node: Node[ops.Quantize], uses: Uses) -> Replacement:
    """Any function of 8 bits is a table, and so needs no floats."""
    function = node.input.made_by(ops.Unary)
    x = function and stored(function.input)
    if not (function and x and x.dtype.itemsize == 1 == node.op.dtype.itemsize):
        return None
    return Quantized(function.op, node.op)(x) if is_uniform(x) and is_uniform(node.output) else None
