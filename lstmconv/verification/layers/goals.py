"""Define the goals of an input search: a difference in the outputs, or an inner threshold."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Model, Op, Value
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.search import Goal
from lstmconv.verification.layers.results import Watched, watch
from lstmconv.verification.runner import Outputs

_NEAR_SHARE = 0.02
_EPSILON = 1e-12


@dataclass(frozen=True)
class ModelRunner:
    """Runs a model on the executor, with the calls of the reference (0) or the other model (1)."""

    comparison: Comparison
    model: Model
    side: int = 0

    def watch(self, probe: Probe, values: Sequence[Value] = ()) -> tuple[Outputs | str, Watched]:
        pairing = self.comparison.pairing
        sequence = (pairing.reference_calls, pairing.other_calls)[self.side](probe)
        results, seen = watch(self.model, sequence, set(values))
        return self.comparison.real(results, self.side), seen

    def run(self, probe: Probe) -> Outputs | str:
        return self.watch(probe)[0]


ErrorRatio = Callable[[Outputs, Outputs], float]
"""Returns the error between two runs, as a multiple of the allowed error."""


def difference_goal(
    ours: ModelRunner, perturbed_model: ModelRunner, error_ratio: ErrorRatio, wanted: float
) -> Goal:
    """Aim for outputs that differ. Until they do, reward inputs that avoid saturation."""
    saturating_ops = [
        (op, n.input) for n in ours.model.graph.nodes if _saturates(op := unwrapped(n.op))
    ]

    def goal(probe: Probe) -> float:
        expected, seen = ours.watch(probe, [value for _, value in saturating_ops])
        found = perturbed_model.run(probe)
        if isinstance(expected, str) or isinstance(found, str) or not _is_finite(expected):
            return math.inf
        if (reached := error_ratio(expected, found)) >= wanted:
            return 0
        saturation = sum(
            min((_distance_to_active_range(op, x) for x in seen[value]), default=0)
            for op, value in saturating_ops
        )
        return math.log(wanted / (reached + _EPSILON)) + saturation

    return goal


def _is_finite(results: Outputs) -> bool:
    return all(np.isfinite(array).all() for call in results for array in call)


def _saturates(op: Op) -> bool:
    saturating_ops = ops.ArgReduce | ops.Softmax | ops.Clip
    return isinstance(op, saturating_ops) or op in (ops.sigmoid, ops.tanh)


def _distance_to_active_range(op: Op, x: Array) -> float:
    """Return how far the nearest element is from the range in which the op's result varies."""
    if not x.size:
        return 0
    if isinstance(op, ops.ArgReduce | ops.Softmax):
        ranked = np.sort(np.moveaxis(x, op.axis, -1).astype(float))[..., -2:]
        return float(np.nan_to_num((ranked[..., -1] - ranked[..., 0]).min()))
    low, high = (op.low, op.high) if isinstance(op, ops.Clip) else (-2, 2)
    return float(np.nan_to_num(np.maximum(low - x.astype(float), x - high).clip(0).min()))


class Threshold(NamedTuple):
    value: Value
    bound: float
    is_comparison: bool
    """It belongs to a comparison, and not to a clip."""

    def is_crossed(self, arrays: Sequence[Array]) -> bool:
        sides = [((x < self.bound).any(), (x > self.bound).any()) for x in arrays]
        return all(map(any, zip(*sides)))


def thresholds(model: Model) -> Iterator[Threshold]:
    for node in model.graph.nodes:
        op = node.op
        if isinstance(op, ops.Clip) and node.input.type.is_float:
            bounds = filter(math.isfinite, (op.low, op.high))
            yield from (Threshold(node.input, float(np.float32(b)), False) for b in bounds)
        elif isinstance(op, ops.Binary) and op.kind in ("less", "less_equal", "minimum", "maximum"):
            for x, other in (node.operands, node.operands[::-1]):
                data = ops.known_data(other)
                if data is not None and data.size and x.type.is_float:
                    ends = sorted({*filter(math.isfinite, map(float, (data.min(), data.max())))})
                    is_comparison = op.kind in ("less", "less_equal")
                    yield from (Threshold(x, end, is_comparison) for end in ends)


def threshold_goal(runner: ModelRunner, threshold: Threshold) -> Goal:
    def goal(probe: Probe) -> float:
        arrays = runner.watch(probe, [threshold.value])[1][threshold.value]
        gaps = [distance(np.array(threshold.bound), x).min(initial=math.inf) for x in arrays]
        near = _NEAR_SHARE * (abs(threshold.bound) or 1)
        return math.log(min(gaps, default=math.inf) / near + _EPSILON)

    return goal
