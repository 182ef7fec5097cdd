"""Leaves out of a region the clips that a quantized range may stand for."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lstmconv.ir import Graph, Inputs, Node, Value, transform
from lstmconv.ops import Clip, Lstm
from lstmconv.passes.quantize.qdq import Saturation
from lstmconv.verification.matching.structure import Region
from lstmconv.verification.matching.unrounded import Unrounded

_MARGIN = 1.05


def unclipped_forms(region: Region, models: Unrounded) -> Iterator[list[Graph]]:
    """Yield the region without its clips but those at 0, and then without implied ReLUs too."""
    if not models.spans or not any(isinstance(node.op, Clip | Lstm) for node in region.nodes):
        return
    cell_ranges = (models.cell_ranges.get(node.origin) for node in region.nodes)
    cell_range = min(filter(None, cell_ranges), default=None)
    # The ranges tell where each clip of one side has one on the other, whose result is quantized.
    ours, theirs = (graph.find(Clip) for graph in region.graphs)
    spans = [models.spans[node.origin] for node in ours + theirs if node.origin in models.spans]
    spans = spans if spans and len(ours) == len(theirs) == len(spans) else [(0, 0)]
    low, high = max(low for low, _ in spans), min(high for _, high in spans)

    def visit(keeps_implied: bool, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(op := node.op, Lstm):
            clip = cell_range and min(op.cell_clip or cell_range, cell_range)
            return replace(op, cell_clip=clip).apply(*inputs)
        if not isinstance(op, Clip):
            return None
        if isinstance(op, Saturation):
            return Clip(0 if keeps_implied else -math.inf).apply(*inputs)
        # A range that reaches well beyond a bound does not do its work.
        keeps_low, keeps_high = (
            not op.low or low < _MARGIN * op.low < 0,
            high > _MARGIN * op.high > 0,
        )
        return Clip(op.low if keeps_low else -math.inf, op.high if keeps_high else math.inf).apply(
            *inputs
        )

    for keeps_implied in (True, False):
        yield [transform(graph, partial(visit, keeps_implied)) for graph in region.graphs]
