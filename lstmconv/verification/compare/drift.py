"""Measure drift: how far noise the size of rounding errors moves the reference's outputs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from lstmconv.ir import Graph, Inputs, Model, Node, Op, Value, constant, dims, replay
from lstmconv.ir.types import Array, TensorType
from lstmconv.ops import Activation, Dequantize, Gru, Lstm, MatMul, Unary, Weighted, known_data
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.tolerance import Tolerance
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.inputs.sizing import is_executable, number
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.runner import execute

_PERTURBED_RUNS, _MANY_RUNS = 3, 12
"""Where the graphs match, an error is likely a jump at a discontinuity, which a run may miss."""
_GATE_ERROR = 1 / 32
"""A gate's error as a share of the noise. It is about two roundings of a value near 1."""
_MIN_SLICE = 8
_USUAL_TERMS = 4
_MAX_WHOLE = 2048
_RELATIVELY_EXACT = {"abs", "ceil", "exp", "floor", "neg", "round", "rsqrt", "sign", "sqrt"}
"""Runtimes compute the other functions to an absolute error, however small their results."""


def distance(expected: Array, found: Array) -> Array:
    """Return the absolute errors. Equal infinities give 0, and a NaN gives infinity."""
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.where(expected == found, 0, np.abs(expected - found))
    return np.where(np.isnan(error), math.inf, error)


class Drift:
    """Runs the reference with noise on its weights, inputs and results, on demand."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._runs: dict[tuple[Trial, int], Outputs | str] = {}

    def estimates(
        self, trial: Trial, call: int, output: int, tolerance: Tolerance
    ) -> Iterator[Array]:
        """Yield each element's drift after each noisy run, or nothing if none can be run."""
        drift = np.zeros(trial.expected[call][output].shape)
        model = self._comparison.reference.recovered
        if not tolerance.perturbation or not is_executable(model, trial.probe.calls[0]):
            return
        reshaped, runs = 0, _MANY_RUNS if self._comparison.graphs_match else _PERTURBED_RUNS
        for run in range(1, runs + 1):
            plain, perturbed = (self._run(trial, k, tolerance) for k in (0, run))
            if not isinstance(plain, str) and not isinstance(perturbed, str):
                before, after = plain[call][output], perturbed[call][output]
                if before.shape == after.shape == drift.shape:
                    drift = np.maximum(drift, distance(before, after))
                    yield envelope(drift)
                reshaped += before.shape == drift.shape != after.shape
        if reshaped == runs:  # noise changes even a size that depends on the data
            yield np.full(drift.shape, math.inf)

    def _run(self, trial: Trial, run: int, tolerance: Tolerance) -> Outputs | str:
        """Return the results of one run on the executor. Run 0 has no noise."""
        if (trial, run) not in self._runs:
            comparison = self._comparison
            model = comparison.reference.recovered
            sequence = comparison.pairing.reference_calls(trial.probe)
            if run:
                model, sequence = _perturbed(model, sequence, tolerance, run)
            self._runs[trial, run] = comparison.real(execute(model, sequence), 0)
        return self._runs[trial, run]


@dataclass(frozen=True, kw_only=True)
class _NoisyGate(Activation):
    """Adds a runtime's absolute error to a gate, which matters when the cell state is large."""

    error: float
    rng: np.random.Generator

    def evaluate(self, x: Array) -> Array:
        noise = self.rng.uniform(-self.error, self.error, x.shape)
        return np.asarray(super().evaluate(x) + noise, x.dtype)


@dataclass(frozen=True)
class _RoundingNoise(Op):
    """Perturbs the result of an op, as another runtime's rounding might."""

    relative: float
    absolute: float
    rng: np.random.Generator

    folds = False

    def infer(self, x: TensorType, bias: TensorType | None) -> TensorType:
        return x

    def evaluate(self, x: Array, bias: Array | None) -> Array:
        sizes = np.abs(x) if bias is None else np.maximum(np.abs(x), np.abs(bias))
        x = np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0, x)  # fast kernels flush these to zero
        noisy = _moved(x, self.relative * sizes, self.rng)
        return noisy + _random_signs(x, self.rng) * self.absolute


def _random_signs(x: Array, rng: np.random.Generator) -> Array:
    return np.asarray(np.array([-1, 1], x.dtype)[rng.integers(0, 2, x.shape, np.uint8)])


def _moved(x: Array, amount: Array, rng: np.random.Generator) -> Array:
    """Add noise to `x`, but not to small whole numbers, which may be tokens, sizes or masks."""
    is_exact = (x == np.round(x)) & (np.abs(x) < _MAX_WHOLE) | ~np.isfinite(x)
    with np.errstate(over="ignore"):
        return np.asarray(x + _random_signs(x, rng) * np.where(is_exact, 0, amount), x.dtype)


def _term_count(node: Node[Any]) -> float:
    """Estimate how many numbers are added up for one element of the result."""
    if isinstance(node.op, Weighted):
        return number(dims.product(node.operands[1].shape[1:]), {})
    return number(node.input.shape[-1], {}) if isinstance(node.op, MatMul) else _USUAL_TERMS


def _perturbed(
    model: Model, sequence: CallSequence, tolerance: Tolerance, seed: int
) -> tuple[Model, CallSequence]:
    """Add noise to a model and its inputs. Offsets get little, or it would hide the signal."""
    rng, share = np.random.default_rng(seed), tolerance.perturbation

    def noisy_input(array: Array) -> Array:
        if array.dtype.kind != "f" or not array.size:
            return array
        means = array.mean(tuple(range(array.ndim - 1)), np.float64)
        sizes = np.clip(np.abs(array - means), np.abs(array) * _GATE_ERROR, np.abs(array))
        return _moved(array, share * sizes, rng)

    model = model.with_graph(with_noise(model.graph, tolerance, rng))
    return model, sequence | {"calls": [list(map(noisy_input, call)) for call in sequence["calls"]]}


def with_noise(graph: Graph, tolerance: Tolerance, rng: np.random.Generator) -> Graph:
    """Return a graph with noise on its weights, and on the result of each op."""
    share = tolerance.perturbation

    def noisy_weights(array: Array) -> Array:
        is_matrix = array.dtype.kind == "f" and array.ndim > 1 and array.size > array.shape[-1]
        return _moved(array, share * np.abs(array), rng) if is_matrix else array

    def weight(value: Value) -> Value:
        return value if value.data is None else Value(value.type, noisy_weights(value.data))

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, Lstm | Gru):
            gate = _NoisyGate(**vars(op.gate), error=share * _GATE_ERROR, rng=rng)
            return replace(op, gate=gate).apply(*inputs)
        if isinstance(op, Dequantize) and (data := known_data(node.output)) is not None:
            return [constant(noisy_weights(data))]
        computes = node.operands and not (op.moves_only or op.graphs or op.selectors)
        if not computes or len(node.outputs) > 1 or not node.output.type.is_float:
            return None
        has_absolute_error = isinstance(op, Unary) and op.kind not in _RELATIVELY_EXACT
        relative = tolerance.rounding * math.sqrt(max(_term_count(node), _USUAL_TERMS))
        rounded = _RoundingNoise(relative, 2 * share * _GATE_ERROR * has_absolute_error, rng)
        return [rounded(*op.apply(*inputs), inputs[2] if isinstance(op, Weighted) else None)]

    return Graph(graph.inputs, replay(graph, graph.inputs, visit=visit, constants=weight))


def envelope(drift: Array) -> Array:
    """Return each element's drift as the largest in its time step, batch row or channel.

    One element may show no drift by chance. The minimum over the axes keeps early steps strict.
    """
    bounds = [
        drift.max(tuple(set(range(drift.ndim)) - {axis}), keepdims=True, initial=0)
        for axis, extent in enumerate(drift.shape)
        if drift.size >= _MIN_SLICE * extent
    ]
    return np.asarray(reduce(np.minimum, bounds, np.full(drift.shape, drift.max(initial=0))))
