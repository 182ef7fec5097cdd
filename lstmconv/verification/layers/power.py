"""Measure whether damage to a layer would have moved the outputs beyond the bound."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lstmconv.ir import Array, Graph, Model, Node
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.tolerance import ROUNDING_STEPS, default_tolerance
from lstmconv.verification.compare.trials import Trial
from lstmconv.verification.layers.parameters import Layer, with_changes
from lstmconv.verification.runner import Outputs

_FAR_BEYOND_DRIFT = 100


class ErrorMetric:
    """Measures two runs of the executor by the rule that judged the real runtimes."""

    def __init__(self, result: ComparisonResult, trial: Trial, least_db: float | None) -> None:
        """Take drift from `trial`. `least_db` is the SNR bound, or None for a tolerance."""
        self._comparator, self._trial, self._least_db = result.comparator, trial, least_db
        self._pairing = result.comparison.pairing
        self._tolerance = default_tolerance(self._pairing)

    def __call__(self, expected: Outputs, found: Outputs) -> float:
        """Return the worst output's error, as a multiple of the allowed error."""
        pairs = [pair for calls in zip(expected, found) for pair in enumerate(zip(*calls))]
        if any(a.shape != b.shape for _, (a, b) in pairs):
            return np.inf
        ratios = (self._error_ratio(k, a, distance(a, b)) for k, (a, b) in pairs if a.size)
        return max(ratios, default=0)

    def _error_ratio(self, output: int, expected: Array, error: Array) -> float:
        signal, type_ = self._comparator.signal(output), self._pairing.outputs[output][0].type
        if not (type_.is_float or type_.quantization):
            return np.inf if error.any() else 0
        if self._least_db is not None:
            noise = np.sqrt(signal.power) * 10 ** (-self._least_db / 20)
            steps = ROUNDING_STEPS * self._pairing.output_step(output)
            return float(np.sqrt(np.square(error).mean()) / (max(noise, steps) or 1e-30))
        count = self._trial.probe.steps
        ratio = float((error / self._tolerance.allowed(expected, count)).max())
        if ratio > _FAR_BEYOND_DRIFT or not ratio:
            return ratio
        allowed = self._tolerance.allowed(expected, count, signal.variation)
        return float((error / (allowed + self._drifts[output])).max())

    @cached_property
    def _drifts(self) -> list[float]:
        def typical(output: int) -> float:
            estimates = self._comparator.drift.estimates(self._trial, 0, output, self._tolerance)
            drift = next(estimates, np.zeros(0))
            return float(np.median(drift)) if drift.size else 0

        return [typical(output) for output in range(len(self._pairing.outputs))]


def damaged(model: Model, layers: Iterable[Layer]) -> Model:
    """Return the model with these layers' weights rolled by one place, negated and halved."""
    numbers = {
        value: np.roll(layer.real(position), 1) / -2
        for layer in layers
        for position, value in layer.parameters.items()
        if value.rank > 1 or position == min(layer.parameters)
    }
    return with_changes(model, numbers)


def post_dominators(graph: Graph, layers: Sequence[Layer]) -> dict[Layer, set[Layer]]:
    """Return, for each layer, the layers that lie on all of its paths to the outputs."""
    by_node = {layer.node: layer for layer in layers}
    outputs = set(graph.outputs)
    after: dict[Node[Any], set[Layer]] = {}
    for node in reversed(graph.nodes):
        paths = [
            after[user] | ({by_node[user]} if user in by_node else set())
            for value in node.outputs
            for user in graph.users.get(value, ())
        ]
        is_last = not paths or not outputs.isdisjoint(node.outputs)
        after[node] = set() if is_last else set.intersection(*paths)
    return {layer: after.get(layer.node, set()) for layer in layers}
