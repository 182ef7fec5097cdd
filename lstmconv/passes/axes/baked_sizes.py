"""The signs that a graph has an old size built in, though it reads with a symbol in its place."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Bindings, Dim, Graph, Node, OpTable, dims
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, axes_with

_LEAST_TELLING_SIZE = 3
"""A 2 or a half is no sign of a size."""
_SIGNS: OpTable[Callable[[Node[Any], int, Bindings], bool]] = OpTable()
"""Each is asked about one resized axis of a node's first input."""


def has_baked_sizes(graph: Graph, old: Bindings) -> bool:
    signs = (
        sign(node, axis, old)
        for node in graph.walk()
        if (sign := _SIGNS.find(unwrapped(node.op)))
        for symbol in old
        for axis in axes_with(symbol, node.input.shape)
    )
    return (
        any(signs)
        or any(_counts_to_old_size(node, old) for node in graph.walk())
        or _batch_axis_moved(graph, old)
    )


def note_old_numbers(graph: Graph, old: Collection[int], diagnostics: Diagnostics) -> None:
    """A number may equal a size by chance, so it is left as it is."""
    for node in graph.find(ops.Binary):
        numbers = (v.data.item() for v in node.operands if v.data is not None and v.data.size == 1)
        for number, size in itertools.product(numbers, old):
            is_like = number == size or math.isclose(number * size, 1, rel_tol=1e-3)
            if is_like and size >= _LEAST_TELLING_SIZE and node.output.type.is_float:
                text = f"the number {number:g} may stand for the old size {size}, and is unchanged"
                diagnostics.note("size-assumed", f"{node.place}: {text}", node.place)


def _grown(sizes: Bindings) -> Bindings:
    return {symbol: 4 * size + 64 for symbol, size in sizes.items()}


def _longer(dim: Dim, old: Bindings) -> Dim:
    return dims.substitute(dim, _grown(old))


def _counts_to_old_size(node: Node[Any], old: Bindings) -> bool:
    """A loop's trips, or the number of times that something is repeated."""
    op = node.op
    if isinstance(op, ops.Loop):
        resized = (d for v in node.operands for d in v.shape if d != _longer(d, old))
        return any(dims.substitute(dim, old) == op.trips for dim in resized)
    if isinstance(op, ops.Broadcast | ops.Tile):
        grown = set(node.output.shape) - set(node.input.shape)
        return not grown.isdisjoint(set(old.values()) - {1})
    return False


def _batch_axis_moved(graph: Graph, old: Bindings) -> bool:
    """Axes of size 1 were swapped, so that an output has its batch far from the inputs' place."""
    for symbol in (symbol for symbol, size in old.items() if size == 1 and symbol != TIME):
        home = next(axis for value in graph.inputs for axis in axes_with(symbol, value.shape))
        for output in graph.outputs:
            axes = axes_with(symbol, output.shape)
            if (
                axes
                and output.shape[home : home + 1] == (1,)
                and (axes[0] > home + 1 or axes[0] == output.rank - 1)
            ):
                return True
    return False


@_SIGNS.register(ops.Slice)
def _stops_short(node: Node[ops.Slice], axis: int, old: Bindings) -> bool:
    """Unless it takes just the first position of several, it should move or grow with the axis."""
    start, count = node.op.starts[axis], node.op.counts[axis]
    if (start, count) == (0, 1) and dims.substitute(node.input.shape[axis], old) != 1:
        return False
    is_fixed = all(_longer(dim, old) == _longer(dim, _grown(old)) for dim in (start, count))
    return is_fixed and not dims.is_counted(start)


@_SIGNS.register(ops.Resize, ops.ConvTranspose)
def _has_fixed_result(node: Node[Any], axis: int, old: Bindings) -> bool:
    return dims.substitute(size := node.output.shape[axis], old) == _longer(size, old)


@_SIGNS.register(ops.Pool)
def _covered_the_axis(node: Node[ops.Pool], axis: int, old: Bindings) -> bool:
    was, now = (dims.substitute(v.shape[axis], old) for v in (node.input, node.output))
    return now == 1 != was and node.output.shape[axis] != 1


@_SIGNS.register(ops.Gather)
def _has_fixed_indices(node: Node[ops.Gather], axis: int, old: Bindings) -> bool:
    return axis == node.op.axis and ops.is_constant(node.operands[1])


@_SIGNS.register(ops.Recurrent)
def _confuses_time_and_batch(node: Node[ops.Recurrent], axis: int, old: Bindings) -> bool:
    steps = node.input.shape[node.op.time_axis]
    if old.get(TIME) == 1 and steps == 1 and axes_with(TIME, node.input.shape):
        return True
    has_unit = any(old.get(symbol) == 1 for symbol in dims.symbols_in([steps]))
    return has_unit and dims.substitute(steps, old) != 1


@_SIGNS.register(ops.Reshape)
def _moves_the_axis(node: Node[ops.Reshape], axis: int, old: Bindings) -> bool:
    """A -1 took up the change, on another axis than the one that holds the same elements."""
    shape, target = node.input.shape, node.op.shape
    symbols = [each for each in dims.symbols_in([shape[axis]]) if each in old]
    holders = [k for symbol in symbols for k in axes_with(symbol, target)]
    if not holders or dims.divide(shape[axis], symbols[0].dim) not in (None, 1):
        return not holders
    outside, size = (dims.substitute(d, old) for d in (dims.product(shape[:axis]), shape[axis]))
    spans = ([dims.substitute(dims.product(target[:n]), old) for n in (k, k + 1)] for k in holders)
    return not any(
        dims.divide(outside, before)
        and dims.divide(through, outside)
        and (size == 1 or through != outside)
        for before, through in spans
    )
