"""The power of a check: whether a damaged layer would have moved the outputs beyond the bound."""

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
        """Drift is taken from `trial`. `least_db` is the bound, if that is on the SNR."""
        self._comparator, self._trial, self._least_db = result.comparator, trial, least_db
        self._pairing = result.comparison.pairing
        self._tolerance = default_tolerance(self._pairing.reference, self._pairing.other)

    def __call__(self, expected: Outputs, found: Outputs) -> float:
        """How many times the allowed error they are apart, on the output that shows most."""
        pairs = [pair for calls in zip(expected, found) for pair in enumerate(zip(*calls))]
        if any(a.shape != b.shape for _, (a, b) in pairs):
            return np.inf
        return max((self._excess(k, a, distance(a, b)) for k, (a, b) in pairs if a.size), default=0)

    def _excess(self, output: int, expected: Array, error: Array) -> float:
        signal, type_ = self._comparator.signal(output), self._pairing.outputs[output][0].type
        if not (type_.is_float or type_.quantization):
            return np.inf if error.any() else 0
        if self._least_db is not None:
            noise = np.sqrt(signal.power) * 10 ** (-self._least_db / 20)
            steps = ROUNDING_STEPS * self._pairing.output_step(output)
            return float(np.sqrt(np.square(error).mean()) / (max(noise, steps) or 1e-30))
        count = self._trial.probe.steps
        coarse = float((error / self._tolerance.allowed(expected, count)).max())
        if coarse > _FAR_BEYOND_DRIFT or not coarse:
            return coarse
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
    """Their weights are moved by one place, negated and halved. Offsets are left alone."""
    numbers = {
        value: np.roll(layer.real(position), 1) / -2
        for layer in layers
        for position, value in layer.parameters.items()
        if value.rank > 1 or position == min(layer.parameters)
    }
    return with_changes(model, numbers)


def passed_through(graph: Graph, layers: Sequence[Layer]) -> dict[Layer, set[Layer]]:
    """For each layer, those that all its ways to the outputs lead through: its post-dominators."""
    by_node = {layer.node: layer for layer in layers}
    outputs = set(graph.outputs)
    after: dict[Node[Any], set[Layer]] = {}
    for node in reversed(graph.nodes):
        ways = [
            after[user] | ({by_node[user]} if user in by_node else set())
            for value in node.outputs
            for user in graph.users.get(value, ())
        ]
        is_last = not ways or not outputs.isdisjoint(node.outputs)
        after[node] = set() if is_last else set.intersection(*ways)
    return {layer: after.get(layer.node, set()) for layer in layers}
