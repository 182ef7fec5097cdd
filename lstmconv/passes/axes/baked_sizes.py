"""Detects that a graph still assumes an old size, though it was imported with a symbol there."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from lstmconv import ops
from lstmconv.ir import Bindings, Dim, Graph, Node, dims
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.constants import pattern_of
from lstmconv.passes.axes.mapping import TIME, axes_with, input_maps, operands_with_steps
from lstmconv.passes.axes.ranges import Range
from lstmconv.passes.axes.resize_rules import RESIZE_RULES, at_larger_sizes


def has_baked_sizes(graph: Graph, old: Bindings) -> bool:
    signs = (
        rule.is_baked(node, axis, old)
        for node in graph.walk()
        if (rule := RESIZE_RULES.find(unwrapped(node.op)))
        for symbol in old
        for axis in axes_with(symbol, node.input.shape)
    )
    sizes = {dim for value in (*graph.inputs, *graph.uses) for dim in value.shape}
    lengths = {dim: dims.substitute(dim, old) for dim in sizes if dims.depends_on(dim, old)}
    return (
        any(signs)
        or any(_counts_to_old_size(node, old, lengths) for node in graph.walk())
        or any(_meets_a_number(node, old) for node in graph.walk())
        or _batch_axis_moved(graph, old)
    )


def _counts_to_old_size(node: Node[Any], old: Bindings, lengths: dict[Dim, Dim]) -> bool:
    """Return whether a loop, a repeat, a reshape, a crop or a mask has an old length."""
    op = node.op
    if isinstance(op, ops.Loop):
        resized = (d for v in node.operands for d in v.shape if d != at_larger_sizes(d, old))
        return any(dims.substitute(dim, old) == op.trips for dim in resized)
    counts: Collection[Dim] = [p.length for v in operands_with_steps(node) if (p := pattern_of(v))]
    regroups = isinstance(op, ops.Reshape) and any(
        size in lengths and size not in node.output.shape for size in node.input.shape
    )
    if isinstance(op, ops.Broadcast) or regroups:
        counts = Counter(node.output.shape) - Counter(node.input.shape)
    elif isinstance(op, ops.Tile):
        own = dims.symbols_in(node.input.shape)
        lengths = {k: v for k, v in lengths.items() if set(own).isdisjoint(dims.symbols_in([k]))}
        counts = op.repeats
    elif isinstance(op, ops.Slice) and op.written:
        size = node.input.shape[op.written[0]]
        bounds = Range.written(node, dims.substitute(size, old)) if size in lengths else None
        others = [k for k, v in lengths.items() if bounds and 1 < len(bounds.taken) == v]
        others = [k for k in others if k != node.output.shape[op.written[0]]]
        others = [k for k in others if dims.symbols_in([k]) == dims.symbols_in([size])]
        return bool(bounds and bounds.readings(size, others) != bounds.readings(size, []))
    return any(count != 1 and count in lengths.values() for count in counts)


def _meets_a_number(node: Node[Any], old: Bindings) -> bool:
    """Return whether a resized axis must equal a number. Reading lets that pass for a formula."""
    met: dict[int, list[Dim]] = {}
    for value, kept in zip(node.inputs, input_maps(node)):
        for axis, to in kept.items() if value else ():
            met.setdefault(to, []).append(value.shape[axis])  # type: ignore[union-attr]
    if isinstance(node.op, ops.MatMul):
        met[-1] = [node.input.shape[-1], node.operands[1].shape[-2]]
    if isinstance(node.op, ops.Broadcast):
        met = {to: [*each, node.output.shape[to]] for to, each in met.items()}
    return any(
        any(dims.depends_on(size, old) for size in each) and any(isinstance(n, int) for n in each)
        for each in met.values()
    )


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
