"""Detects that a graph still assumes an old size, though it was imported with a symbol there."""

import itertools
import math
from collections.abc import Collection
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Bindings, Graph, Node, dims
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.resize_rules import RESIZE_RULES, at_larger_sizes

_MIN_SUSPECT_SIZE = 3
"""The numbers 2 and 0.5 are too common to suggest a size."""


def has_baked_sizes(graph: Graph, old: Bindings) -> bool:
    signs = (
        rule.is_baked(node, axis, old)
        for node in graph.walk()
        if (rule := RESIZE_RULES.find(unwrapped(node.op)))
        for symbol in old
        for axis in axes_with(symbol, node.input.shape)
    )
    return (
        any(signs)
        or any(_counts_to_old_size(node, old) for node in graph.walk())
        or _batch_axis_moved(graph, old)
    )


def note_old_numbers(graph: Graph, old: Collection[int], diagnostics: Diagnostics) -> None:
    """Note each number that equals an old size or its inverse. That may be chance, so it stays."""
    for node in graph.find(ops.Binary):
        numbers = (v.data.item() for v in node.operands if v.data is not None and v.data.size == 1)
        for number, size in itertools.product(numbers, old):
            matches = number == size or math.isclose(number * size, 1, rel_tol=1e-3)
            if matches and size >= _MIN_SUSPECT_SIZE and node.output.type.is_float:
                text = f"the number {number:g} may stand for the old size {size}, and is unchanged"
                diagnostics.note("size-assumed", f"{node.place}: {text}", node.place)


def _counts_to_old_size(node: Node[Any], old: Bindings) -> bool:
    """Return whether a loop's trip count or a number of repeats equals an old size."""
    op = node.op
    if isinstance(op, ops.Loop):
        resized = (d for v in node.operands for d in v.shape if d != at_larger_sizes(d, old))
        return any(dims.substitute(dim, old) == op.trips for dim in resized)
    if isinstance(op, ops.Broadcast | ops.Tile):
        grown = set(node.output.shape) - set(node.input.shape)
        return not grown.isdisjoint(set(old.values()) - {1})
    return False


def _batch_axis_moved(graph: Graph, old: Bindings) -> bool:
    """Return whether swapped singleton axes left an output's batch far from its input position."""
    for symbol in (symbol for symbol, size in old.items() if size == 1 and symbol != TIME):
        input_position = next(
            axis for value in graph.inputs for axis in axes_with(symbol, value.shape)
        )
        for output in graph.outputs:
            axes = axes_with(symbol, output.shape)
            is_far = axes and (axes[0] > input_position + 1 or axes[0] == output.rank - 1)
            if is_far and output.shape[input_position : input_position + 1] == (1,):
                return True
    return False
