"""Reports a graph match layer by layer."""

import math
from typing import Any, NamedTuple

import numpy as np

from lstmconv.ir import Graph, Node
from lstmconv.passes.naming import name_layers, parameters
from lstmconv.verification.matching.losses import layer_losses
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.result import Agreement, LayerCheck


class Layer(NamedTuple):
    """A node of the reference with learned parameters, and the other model's node for it."""

    name: str
    ours: Node[Any]
    theirs: Node[Any] | None


def _with_parameters(graph: Graph) -> list[Node[Any]]:
    """Nodes that share all their parameters count as one layer."""
    nodes: dict[object, Node[Any]] = {}
    for node in graph.walk():
        if own := (*parameters(node).values(),):
            nodes.setdefault(own, node)
    return [*nodes.values()]


def paired_layers(matched: MatchedModels) -> list[Layer]:
    """A layer that the match left unpaired takes the next free one with weights of its shape."""

    def key(node: Node[Any]) -> object:
        position, first = next(iter(parameters(node).items()))
        return position, len(node.outputs), [size for size in first.shape if size != 1]

    pairing, counterparts = matched.models.pairing, matched.match.counterparts
    name_layers(pairing.reference.graph)
    taken = set(counterparts.values())
    free = [node for node in _with_parameters(pairing.other.graph) if node not in taken]
    layers = []
    for node in _with_parameters(pairing.reference.graph):
        theirs = counterparts.get(node) or next(
            (each for each in free if key(each) == key(node)), None
        )
        free = [each for each in free if each is not theirs]
        layers.append(Layer(node.origin.layer, node, theirs))
    return layers


def layer_checks(matched: MatchedModels) -> tuple[tuple[LayerCheck, ...], bool]:
    """Also say whether each layer of either model has a counterpart with the same parameters."""
    layers, outcomes = paired_layers(matched), matched.match.outcomes
    untried = {node for o in outcomes if not o.was_tried for node in o.region.graphs[0].walk()}
    if matched.models.precision or matched.match.agreeing_regions is None:
        losses = layer_losses(matched, [layer[1:] for layer in layers])
    else:
        losses = [(0.0, math.inf)] * len(layers)
    checks = tuple(
        LayerCheck(
            name=name,
            origin=ours.origin.place,
            counterpart=(theirs.origin.place or name) if theirs else None,
            parameters=_agreement(matched, ours, theirs) if theirs else "unpaired",
            max_error=errors and errors[0],
            snr_db=errors and errors[1],
            checked=ours not in untried,
        )
        for (name, ours, theirs), errors in zip(layers, losses)
    )
    is_whole = len(layers) == len(_with_parameters(matched.models.pairing.other.graph)) > 0
    return checks, is_whole and all(each.parameters in ("equal", "rounded") for each in checks)


def _agreement(matched: MatchedModels, ours: Node[Any], theirs: Node[Any]) -> Agreement:
    a, b = parameters(ours), parameters(theirs)
    lone = ((a | b)[k].data for k in a.keys() ^ b.keys())
    if any(map(np.any, lone)) or not all(
        matched.models.are_equal(a[k], b[k]) for k in a.keys() & b.keys()
    ):
        return "different"
    return "equal" if matched.models.restored.isdisjoint(b.values()) else "rounded"
