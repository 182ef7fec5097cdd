"""Finds the part of each value's range that can change a graph's outputs."""

import math
from collections.abc import Mapping
from typing import Any

from lstmconv import ops
from lstmconv.ir import I16, DType, Graph, Node, Value
from lstmconv.passes.quantize.calibration import Statistics
from lstmconv.passes.quantize.scales import EVERYTHING, Range

HIGHEST_MASK, HIGHEST_SATURATED_MASK = -100, -16
_LONG_ROW = 4096
"""A softmax of dynamic length is taken to have this many elements."""


def needed_ranges(
    graph: Graph, seen: Statistics, dtypes: Mapping[Node[Any], DType]
) -> dict[Value, Range]:
    """Beyond these ranges a value may saturate, as a gate's argument or an attention mask does."""
    needed = dict.fromkeys(graph.outputs, EVERYTHING)
    for node in reversed(graph.nodes):
        result = needed.get(node.output, EVERYTHING) if len(node.outputs) == 1 else EVERYTHING
        for k, value in enumerate(node.operands):
            if node.op.moves_only:
                own = result
            elif node.op == ops.add and value.type.is_float and result != EVERYTHING:
                other = _with_masks(node.operands[1 - k], seen)
                own = Range(result.low - other.high, result.high - other.low)
            else:
                own = _active_range(node, seen, dtypes.get(node, I16))
            needed[value] = needed.get(value, Range()) | own
    return needed


def useful_range(value: Value, seen: Statistics, needed: Range) -> Range:
    """Return the part of the calibrated range that is needed. Only a mask cuts a constant's."""
    whole = _with_masks(value, seen) if needed.low > -math.inf else seen.range(value)
    if not ops.is_constant(value):
        return whole & needed
    is_mask = whole.low <= HIGHEST_MASK
    return whole & Range(min(needed.low, HIGHEST_SATURATED_MASK), math.inf) if is_mask else whole


def _with_masks(value: Value, seen: Statistics) -> Range:
    data = ops.known_data(value)
    is_masked = value in seen.masked if data is None else data.min(initial=0) == -math.inf
    return seen.range(value) | Range(-math.inf if is_masked else 0)


def _active_range(node: Node[Any], seen: Statistics, dtype: DType) -> Range:
    """Outside this range of its input, an op's result no longer changes by half a step."""
    reach = math.log(2 ** (8 * dtype.itemsize + 1))
    if isinstance(node.op, ops.Softmax) and not node.op.log:
        crowd = node.input.shape[node.op.axis]
        crowd = crowd if isinstance(crowd, int) else _LONG_ROW
        return Range(min(seen.least_peaks.get(node, 0) - reach - math.log(crowd), 0), math.inf)
    if not isinstance(node.op, ops.Unary):
        return EVERYTHING
    reach = {ops.sigmoid: reach, ops.tanh: reach / 2}.get(node.op, math.inf)
    return Range(-reach, reach)
