"""How far rounding-sized noise moves the reference itself, which a right twin may move too."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from lstmconv.ir import Array, Graph, Inputs, Model, Node, Value, constant, replay
from lstmconv.ops import Activation, Dequantize, Gru, Lstm, known_data
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.runner import Outputs, execute

_PERTURBED_RUNS = 3
_GATE_ERROR = 1 / 32
"""As a share of the noise: about two roundings of a gate that is open."""
_MIN_SLICE = 8


def distance(expected: Array, found: Array) -> Array:
    """Equal infinities are no error, and a NaN is an infinite one."""
    with np.errstate(invalid="ignore"):
        error = np.where(expected == found, 0, np.abs(expected - found))
    return np.where(np.isnan(error), math.inf, error)


class Drift:
    """Runs the reference with noise on its weights, inputs and gates, on demand."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._runs: dict[tuple[Trial, int], Outputs | str] = {}

    def estimates(
        self, trial: Trial, call: int, output: int, perturbation: float
    ) -> Iterator[Array]:
        """For each element, growing as more runs are made."""
        moved = np.zeros(trial.expected[call][output].shape)
        for number in range(1, _PERTURBED_RUNS + 1) if perturbation else ():
            plain, perturbed = (
                self._run(trial, 0, perturbation),
                self._run(trial, number, perturbation),
            )
            if not isinstance(plain, str) and not isinstance(perturbed, str):
                before, after = plain[call][output], perturbed[call][output]
                if before.shape == after.shape == moved.shape:
                    moved = np.maximum(moved, distance(before, after))
                    yield _envelope(moved)

    def _run(self, trial: Trial, number: int, perturbation: float) -> Outputs | str:
        """Run 0 has no noise."""
        if (trial, number) not in self._runs:
            comparison = self._comparison
            job = comparison.reference.recovered, comparison.pairing.reference_calls(trial.probe)
            result = execute(*(_perturbed(*job, perturbation, number) if number else job))
            self._runs[trial, number] = comparison.real(result, 0)
        return self._runs[trial, number]


@dataclass(frozen=True, kw_only=True)
class _Rough(Activation):
    """A runtime's sigmoid has an absolute error, which shows when a shut gate meets a big cell."""

    error: float
    rng: np.random.Generator

    def evaluate(self, x: Array) -> Array:
        noise = self.rng.uniform(-self.error, self.error, x.shape)
        return np.asarray(super().evaluate(x) + noise, x.dtype)


def _perturbed(
    model: Model, sequence: CallSequence, perturbation: float, seed: int
) -> tuple[Model, CallSequence]:
    rng = np.random.default_rng(seed)

    def noisy(array: Array) -> Array:
        if array.dtype.kind != "f" or not array.ndim:
            return array
        factors = np.array([1 - perturbation, 1 + perturbation], array.dtype)
        perturbed = array * factors[rng.integers(0, 2, array.shape, np.uint8)]
        # Whole numbers may be tokens, sizes or the marks of a mask, which nothing rounds.
        return np.where(array == np.round(array), array, perturbed)

    def weight(value: Value) -> Value:
        return value if value.data is None else Value(value.type, noisy(value.data))

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(node.op, Lstm | Gru):
            gate = _Rough(**vars(node.op.gate), error=perturbation * _GATE_ERROR, rng=rng)
            return replace(node.op, gate=gate).apply(*inputs)
        data = known_data(node.output) if isinstance(node.op, Dequantize) else None
        return None if data is None else [constant(noisy(data))]

    inputs = model.graph.inputs
    outputs = replay(model.graph, inputs, visit=visit, constants=weight)
    calls = [list(map(noisy, call)) for call in sequence["calls"]]
    return model.with_graph(Graph(inputs, outputs)), sequence | {"calls": calls}


def _envelope(moved: Array) -> Array:
    """Each element's drift, taken as the largest in its time step, batch row or channel.

    One element may keep still by chance. The least over the axes keeps early steps strict.
    """
    bounds = [
        moved.max(tuple(set(range(moved.ndim)) - {axis}), keepdims=True, initial=0)
        for axis, extent in enumerate(moved.shape)
        if moved.size >= _MIN_SLICE * extent
    ]
    return np.asarray(reduce(np.minimum, bounds, np.full(moved.shape, moved.max(initial=0))))
