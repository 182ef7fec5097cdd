"""Measures what each layer of the other model does to the outputs.

The reference runs on the executor again and again. Each time, one more of its layers gives the
results that the other model had there. The change in the outputs is that layer's loss.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops, progress
from lstmconv.executor import stored
from lstmconv.ir import Array, Graph, Node, Origin, Value
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.trials import Trial
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import cost
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.matching.simulation import watch
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.runner import execute

# These budgets are in the executor's estimated seconds. Real samples deserve more than probes do.
_PROBE_SECONDS, _SAMPLE_SECONDS, _MAX_SECONDS = 0.1, 0.5, 20
_MIN_PROBE_CALLS, _MIN_SAMPLE_CALLS, _MAX_CALLS = 2, 8, 200
_MAX_SHARE = 3
"""One layer's loss may be this many times the whole error, as others may cancel some of it."""
_MAX_PERMUTED_AXES = 4
_VERY_NEAR, _NEAR = 0.003, 0.25
"""These are shares of a result's variance, by which the other model's may be off."""

Loss = tuple[float, float]
"""This is the largest error in the outputs, and their lowest SNR."""
Results = Mapping[Value, Sequence[Array]]


def layer_losses(
    matched: MatchedModels, layers: Sequence[tuple[Node[Any], Node[Any] | None]]
) -> list[Loss | None]:
    """`layers` pairs the nodes of the unrounded models, in the reference's order."""
    comparison, pairing = matched.comparison, matched.models.pairing
    if matched.models.precision:
        ours, theirs = comparison.reference.recovered, comparison.other.recovered
        pairing = replace(comparison.pairing, reference=ours, other=theirs)
    if not (probe := _affordable(comparison.trials[0].probe, pairing, len(layers))):
        return [None] * len(layers)
    deciding = pairing.deciding_outputs(probe)
    signals = {k: comparison.signal(k) for k in deciding}
    measured = {k: _noises(comparison.trials, k, len(probe.calls)) for k in deciding}

    def loss(before: Outputs, after: Outputs) -> Loss | None:
        pairs = {k: [(a[k], b[k]) for a, b in zip(before, after)] for k in deciding}
        if any(a.shape != b.shape for each in pairs.values() for a, b in each):
            return None
        errors = {k: np.concatenate([distance(*p).ravel() for p in pairs[k]]) for k in pairs}
        noises = {k: np.square(e).mean() for k, e in errors.items() if e.size}
        decibels = []
        for k, noise in noises.items():
            first, whole = measured[k]
            if noise > _MAX_SHARE * first > 0:  # some other value was taken for the layer's result
                return None
            gain = whole / first if matched.models.precision and first else 1
            decibels.append(signals[k].snr_db(gain * noise))
        largest = max(float(e.max(initial=0)) for e in errors.values())
        return largest, min(decibels, default=math.inf)

    losses: list[Loss | None] = []
    replaced: dict[Value, Sequence[Array]] = {}
    before = _run(pairing, probe, replaced)
    for results in progress.track(_their_results(pairing, probe, layers), "Measuring each layer"):
        after = _run(pairing, probe, replaced | {**results}) if results else None
        losses.append(loss(before, after) if before and after else None)
        if losses[-1]:
            before, replaced = after, replaced | {**results}
    return losses


def _noises(trials: Sequence[Trial], output: int, calls: int) -> tuple[float, float]:
    """Return the mean squared error of the first calls, which may be silence, and that of all."""
    ran = [(each.expected, each.found) for each in trials if not isinstance(each.found, str)]
    pairs = (pair for a, b in ran for pair in zip(a.blocks(output), b.blocks(output)))
    errors = (distance(a, b).reshape(len(a), -1) for a, b in pairs if a.shape == b.shape and a.size)
    noises = np.concatenate([np.zeros(0), *(np.square(each).mean(1) for each in errors)])
    is_measured = noises[:calls].any() and np.isfinite(noises).all()
    return (float(noises[:calls].mean()), float(noises.mean())) if is_measured else (0, 0)


def _affordable(probe: Probe, pairing: Pairing, layers: int) -> Probe | None:
    """Keep as many of a probe's calls as the executor has time for."""
    first = replace(probe, calls=probe.calls[:1])
    seconds = (layers + 2) * cost(pairing.reference, probe.calls[0]) or 1e-6
    seconds += cost(pairing.other, pairing.other_calls(first)["calls"][0])
    budget, least = (
        (_PROBE_SECONDS, _MIN_PROBE_CALLS) if probe.spec else (_SAMPLE_SECONDS, _MIN_SAMPLE_CALLS)
    )
    calls = int(min(max(least, budget / seconds), _MAX_SECONDS / seconds, _MAX_CALLS))
    return replace(probe, calls=probe.calls[:calls]) if calls else None


def _run(pairing: Pairing, probe: Probe, replaced: Results) -> Outputs | None:
    """Run the reference, with these results in place of its own."""
    pending = {value: iter(arrays) for value, arrays in replaced.items()}

    def observe(node: Node[Any], arguments: object, results: list[Array]) -> None:
        for k, value in enumerate(node.outputs):
            array = next(pending[value], None) if value in pending else None
            if array is not None and array.shape == results[k].shape:
                results[k] = stored(array, value.type)

    calls = pairing.reference_calls(probe)
    outputs = execute(pairing.reference, calls, observe, observe_nested=observe)
    return None if isinstance(outputs, str) else pairing.results(outputs, 0)


def _their_results(
    pairing: Pairing, probe: Probe, layers: Sequence[tuple[Node[Any], Node[Any] | None]]
) -> list[Results]:
    """Give the other model's results for each layer, as the reference's values would hold them."""
    graph, others = pairing.reference.graph, _computed(pairing.other.graph)
    own = [_results_of(graph, ours) for ours, _ in layers]
    sizes = {value.type.size for values in own for value in values}
    seen = watch(pairing, 0, probe, [value for values in own for value in values])[1]
    if all(isinstance(size, int) for size in sizes):
        others = {value: origin for value, origin in others.items() if value.type.size in sizes}
    found = watch(pairing, 1, probe, others)[1]

    def nearest(ours: Sequence[Array], node: Node[Any] | None) -> Sequence[Array]:
        alike = [v for v in others if [x.size for x in found[v]] == [x.size for x in ours]]
        linked = [value for value in alike if node and others[value] == node.origin]
        spread = _squares(ours, [x.mean() for x in ours])
        # A layer that was rewritten has no node of its own, so its result is found by its numbers.
        for values, most in ((linked, _VERY_NEAR), (alike, _NEAR), (linked, math.inf)):
            forms = (form for value in values for form in _layouts(found[value], ours))
            best = min(forms, key=lambda form: _squares(ours, form), default=[])
            if best and _squares(ours, best) <= most * spread:
                return best
        return []

    return [
        {v: arrays for v in values if seen[v] and (arrays := nearest(seen[v], theirs))}
        for values, (_, theirs) in zip(own, layers)
    ]


def _computed(graph: Graph) -> dict[Value, Origin]:
    """List the real values that are computed, apart from the final states of cells."""
    values = ((v, n.origin) for n in graph.walk() for v in n.outputs[:2])
    return {v: origin for v, origin in values if v.type.is_float or v.type.quantization}


def _results_of(graph: Graph, layer: Node[Any]) -> list[Value]:
    """List the values that carry a layer's result. A kernel may apply the activation behind it."""
    nodes = [node for node in graph.walk() if node.origin == layer.origin]
    like = [node for node in nodes if node.output.type.size == layer.output.type.size]
    if not (node := layer if layer in nodes else next(reversed(like), None)):
        return []
    users = graph.users.get(node.output, [])
    if len(users) == 1 == graph.uses[node.output] and isinstance(users[0].op, ops.Clip):
        node = users[0]
    return [value for value in node.outputs[:2] if graph.nested_uses[value]]


def _layouts(theirs: Sequence[Array], ours: Sequence[Array]) -> Iterator[list[Array]]:
    """Yield their arrays in our shapes, in each order of their axes."""
    rank = theirs[0].squeeze().ndim
    is_simple = rank > _MAX_PERMUTED_AXES or any(x.squeeze().ndim != rank for x in theirs)
    for order in [None] if is_simple else itertools.permutations(range(rank)):
        moved = (x if order is None else x.squeeze().transpose(order) for x in theirs)
        yield [x.reshape(like.shape) for x, like in zip(moved, ours)]


def _squares(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """Sum the squared errors of the last few calls."""
    pairs = [*zip(ours, theirs)][-_MIN_PROBE_CALLS:]
    return sum(float(np.square(distance(a, b), dtype=float).sum()) for a, b in pairs)
