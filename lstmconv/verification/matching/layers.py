"""Reports a graph match layer by layer."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Graph, Node, Value
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.signal import Signal
from lstmconv.verification.inputs.sizing import cost
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.matching.simulation import watch
from lstmconv.verification.result import Agreement, LayerCheck

_KINDS = {
    ops.Recurrent: "layer",
    ops.Dense: "dense",
    ops.Weighted: "conv",
    ops.MatMul: "matmul",
    ops.Gather: "embedding",
    ops.LayerNorm: "norm",
}
_MAX_SECONDS, _USUAL_SECONDS, _MAX_CALLS = 3, 0.02, 8


class Layer(NamedTuple):
    """A node of the reference with learned parameters, and the other model's node for it."""

    name: str
    ours: Node[Any]
    theirs: Node[Any] | None


def _parameters(node: Node[Any]) -> dict[int, Value]:
    is_layer = isinstance(node.op, tuple(_KINDS))
    constants = ((k, v) for k, v in enumerate(node.inputs) if v and v.data is not None)
    return {k: v for k, v in constants if is_layer and v.type.is_float and v.type.size}


def _with_parameters(graph: Graph) -> list[Node[Any]]:
    """Nodes that share all their parameters count as one layer."""
    nodes = {(*_parameters(node).values(),): node for node in reversed([*graph.walk()])}
    return [
        node
        for node in graph.walk()
        if _parameters(node) and nodes[*_parameters(node).values(),] is node
    ]


def paired_layers(matched: MatchedModels) -> list[Layer]:
    """A layer that the match left unpaired takes the next free one with weights of its shape."""

    def key(node: Node[Any]) -> object:
        position, first = next(iter(_parameters(node).items()))
        return position, len(node.outputs), [size for size in first.shape if size != 1]

    pairing, counterparts, counts = (
        matched.models.pairing,
        matched.match.counterparts,
        Counter[str](),
    )
    taken = set(counterparts.values())
    free = [node for node in _with_parameters(pairing.other.graph) if node not in taken]
    layers = []
    for node in _with_parameters(pairing.reference.graph):
        kind = next(name for base, name in _KINDS.items() if isinstance(node.op, base))
        name = node.origin.layer if kind == "layer" else f"{kind}{counts[kind]}"
        counts[kind] += 1
        theirs = counterparts.get(node) or next(
            (each for each in free if key(each) == key(node)), None
        )
        free = [each for each in free if each is not theirs]
        layers.append(Layer(name, node, theirs))
    return layers


def layer_checks(matched: MatchedModels) -> tuple[tuple[LayerCheck, ...], bool]:
    """Also say whether each layer of either model has a counterpart with the same parameters."""
    layers, outcomes = paired_layers(matched), matched.match.outcomes
    untried = {node for o in outcomes if not o.was_tried for node in o.region.graphs[0].walk()}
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
        for (name, ours, theirs), errors in zip(layers, _errors(matched, layers))
    )
    is_whole = len(layers) == len(_with_parameters(matched.models.pairing.other.graph)) > 0
    return checks, is_whole and all(each.parameters in ("equal", "rounded") for each in checks)


def _agreement(matched: MatchedModels, ours: Node[Any], theirs: Node[Any]) -> Agreement:
    a, b = _parameters(ours), _parameters(theirs)
    lone = ((a | b)[k].data for k in a.keys() ^ b.keys())
    if any(map(np.any, lone)) or not all(
        matched.models.are_equal(a[k], b[k]) for k in a.keys() & b.keys()
    ):
        return "different"
    return "equal" if matched.models.restored.isdisjoint(b.values()) else "rounded"


def _errors(
    matched: MatchedModels, layers: Sequence[Layer]
) -> Iterator[tuple[float, float] | None]:
    """Run both models on the executor, as they round, and compare each layer's results."""
    comparison, pairing = matched.comparison, matched.models.pairing
    probe = comparison.trials[0].probe
    seconds = cost(comparison.pairing.reference, probe.calls[0]) or 1e-6
    is_identical = not matched.match.outcomes and not matched.models.precision
    if is_identical or seconds > _MAX_SECONDS:
        return itertools.repeat((0.0, math.inf) if is_identical else None)
    probe = replace(
        probe, calls=probe.calls[: min(max(2, int(_USUAL_SECONDS / seconds)), _MAX_CALLS)]
    )
    if matched.models.precision:
        pairing = replace(
            comparison.pairing,
            reference=comparison.reference.recovered,
            other=comparison.other.recovered,
        )
    results = []
    for side, model in enumerate((pairing.reference, pairing.other)):
        last = {(node.origin, node.output.type.size): node for node in model.graph.nodes}
        nodes = [layer.theirs if side else layer.ours for layer in layers]
        if matched.models.precision:
            nodes = [node and last.get((node.origin, node.output.type.size)) for node in nodes]
        seen = watch(pairing, side, probe, [node.output for node in nodes if node])[1]
        results.append([seen[node.output] if node else [] for node in nodes])
    return map(_error, *results)


def _error(ours: Sequence[Array], theirs: Sequence[Array]) -> tuple[float, float] | None:
    """Return the largest error and the SNR, in whichever order of their axes fits best."""
    shapes = [{each.shape for each in side} for side in (ours, theirs)]
    if (
        len(ours) != len(theirs)
        or [*map(len, shapes)] != [1, 1]
        or not 0 < ours[0].size == theirs[0].size
    ):
        return None
    a, b = np.stack(ours).astype(float), np.stack([each.squeeze() for each in theirs])
    orders = itertools.permutations(range(1, b.ndim)) if b.ndim < 6 else [range(1, b.ndim)]
    error = min(
        (distance(a, b.transpose(0, *order).reshape(a.shape)) for order in orders), key=np.sum
    )
    power = np.nan_to_num(a, posinf=0, neginf=0).reshape(-1, *a.shape[1:][-1:]).var(0).mean()
    return float(error.max()), Signal(math.inf, power).snr_db(np.square(error).mean())
