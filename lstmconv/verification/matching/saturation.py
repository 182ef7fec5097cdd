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
    """Yield the region with each clip reduced to its ReLU, and then with no `Saturation` either."""
    if not models.spans or not any(isinstance(node.op, Clip | Lstm) for node in region.nodes):
        return
    cell_ranges = (models.cell_ranges.get(node.origin) for node in region.nodes)
    cell_range = min(filter(None, cell_ranges), default=None)
    low, high = _known_range(region, models)

    def visit(keeps_implied: bool, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(op := node.op, Lstm):
            clip = cell_range and min(op.cell_clip or cell_range, cell_range)
            return replace(op, cell_clip=clip).apply(*inputs)
        if not isinstance(op, Clip):
            return None
        if isinstance(op, Saturation):
            return Clip(0 if keeps_implied else -math.inf).apply(*inputs)
        # Saturation cannot replace a bound that lies well inside the quantized range.
        new_low = op.low if not op.low or low < _MARGIN * op.low < 0 else -math.inf
        return Clip(new_low, op.high if high > _MARGIN * op.high > 0 else math.inf).apply(*inputs)

    for keeps_implied in (True, False):
        yield [transform(graph, partial(visit, keeps_implied)) for graph in region.graphs]


def _known_range(region: Region, models: Unrounded) -> tuple[float, float]:
    """Return the quantized range that the region's clips feed, or (0, 0) if that is not clear."""
    ours, theirs = (graph.find(Clip) for graph in region.graphs)
    nodes: list[Node[Any] | None] = [*ours, *theirs] if len(ours) == len(theirs) else []
    if not nodes and all(node.op.moves_only or node in ours for node in region.nodes):
        nodes = [pair.theirs.producer for pair in region.outputs]  # they have lost the clip
    spans = [models.spans[n.origin] for n in nodes if n and n.origin in models.spans]
    if not spans or len(spans) != len(ours):
        return 0, 0
    return max(low for low, _ in spans), min(high for _, high in spans)
