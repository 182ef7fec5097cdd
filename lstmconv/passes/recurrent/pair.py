"""Finding the two directions of a layer, and joining them into one operator."""

from collections.abc import Iterator, Sequence
from typing import Any

from lstmconv.ir import Graph, Node, Value, redirect
from lstmconv.ir.graph import ancestors, stamp
from lstmconv.ops import Bidirectional, Concat, Recurrent, operands_of
from lstmconv.passes.target import Target

Halves = tuple[Node[Recurrent], Node[Recurrent]]


def opposites(graph: Graph) -> Iterator[Halves]:
    """Yield the forward and backward ops that share a source or an input, as one layer's do."""
    layers = [node for node in graph.nodes if isinstance(node.op, Recurrent)]
    backwards = [node for node in layers if node.op.reverse]
    for forward in (node for node in layers if not node.op.reverse):
        for backward in backwards:
            if _belong_together(forward, backward):
                yield forward, backward


def _belong_together(forward: Node[Recurrent], backward: Node[Recurrent]) -> bool:
    a, b = forward.op, backward.op
    same_source = a.partner is not None and a.partner == b.partner
    if type(a) is not type(b) or a.time_major != b.time_major:
        return False
    if forward.input is not backward.input and not same_source:
        return False
    first, second = operands_of(forward), operands_of(backward)
    if first.x.shape[:2] != second.x.shape[:2] or first.lengths is not second.lengths:
        return False
    upstream = ancestors([*forward.operands, *backward.operands], lambda value: False)
    return first.aux is second.aux and forward not in upstream and backward not in upstream


def paired(graph: Graph, target: Target) -> Graph:
    while halves := next((each for each in opposites(graph) if target.pairs(*each)), None):
        graph = redirect(graph, _joined(graph, *halves, target))
    return graph


def _joined(
    graph: Graph, forward: Node[Recurrent], backward: Node[Recurrent], target: Target
) -> dict[Node[Any], Sequence[Value]]:
    sequences = (forward.output, backward.output)
    (join, *_) = graph.users.get(forward.output) or [forward]
    merged = (
        (join.op, join.inputs) == (Concat(2), sequences)
        and all(graph.uses[sequence] == 1 for sequence in sequences)
        and target.merges(forward, backward)
    )
    op = Bidirectional(forward.op, backward.op, merged)
    outputs = op.apply(*forward.inputs, *backward.inputs)
    stamp(outputs, forward.origin)
    count = len(forward.op.states)
    ahead, behind = outputs[-2 * count : -count], outputs[-count:]
    joins = {join: outputs[:1]} if merged else {}
    return {forward: (outputs[0], *ahead), backward: (outputs[not merged], *behind), **joins}
