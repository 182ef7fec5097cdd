"""The goals of a search: to take a branch, or to carry a region's difference to the outputs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Node, Op
from lstmconv.ir.graph import ancestors
from lstmconv.ops.elementwise import COMPARISONS
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.matching.regions import Outcome
from lstmconv.verification.matching.search import Goal
from lstmconv.verification.matching.simulation import saturates, watch
from lstmconv.verification.outputs import Outputs

_TINY = 1e-12
_NOT_REACHED = 1000


def branch_goal(pairing: Pairing, side: int, node: Node[Any], condition: bool) -> Goal:
    """Aim for the branch that `condition` takes, by bringing what it compares close together."""
    tests = (
        each for each in ancestors([node.input], lambda _: False) if each.op.variant in COMPARISONS
    )
    compared = [each.operands for each in tests][-1:]

    def goal(probe: Probe) -> float:
        results, seen = watch(pairing, side, probe, [node.input, *(v for c in compared for v in c)])
        if isinstance(results, str) or _has_nan(results) or not seen[node.input]:
            return _NOT_REACHED
        if condition in seen[node.input]:
            return 0
        gaps = (
            distance(x * 1.0, y).min(initial=1e30)
            for a, b in compared
            for x, y in zip(seen[a], seen[b])
        )
        return 1 + math.asinh(1e6 * min(gaps, default=0)) / 10

    return goal


def difference_goal(
    pairing: Pairing, outcome: Outcome, visibility: Callable[[Probe, Outputs, Outputs], float]
) -> Goal:
    """Aim for outputs with a `visibility` of 1.

    Until then, reward inputs that come near the counterexample, make the region's two sides differ,
    and keep later ops out of saturation.
    """
    assert outcome.counterexample
    inputs = dict(zip((each.ours for each in outcome.region.inputs), outcome.counterexample.arrays))
    a, b, _ = pair = outcome.region.outputs[0]
    saturating = [
        n
        for n in pairing.reference.graph.nodes
        if (saturates(n) or isinstance(n.op, ops.ArgReduce)) and n.output.serial > a.serial
    ]

    def goal(probe: Probe) -> float:
        expected, ours = watch(pairing, 0, probe, [a, *inputs, *(n.input for n in saturating)])
        if isinstance(expected, str) or _has_nan(expected):
            return math.inf
        found, theirs = watch(pairing, 1, probe, [b])
        if isinstance(found, str) or (visible := visibility(probe, expected, found)) >= 1:
            return 0
        if not ours[a] and a.data is None:
            return _NOT_REACHED
        inner = max(
            (_relative_gap(pair.transposed(x), y) for x, y in zip(ours[a], theirs[b])),
            default=1,
        )
        away = sum(
            min((_unlikeness(x, wanted) for x in ours[v]), default=0)
            for v, wanted in inputs.items()
        )
        saturation = sum(
            min((_saturation(n.op, x) for x in ours[n.input]), default=0) for n in saturating
        )
        if inner < 1e-5:
            return _NOT_REACHED / 2 + away
        return -math.log(visible + _TINY) - math.log(inner) + math.log1p(saturation)

    return goal


def _has_nan(results: Outputs) -> bool:
    return any(np.isnan(array).any() for call in results for array in call)


def _relative_gap(x: Array, y: Array) -> float:
    if x.size != y.size:
        return 1
    error = distance(x.ravel().astype(float), y.ravel()).max(initial=0)
    return float(min(error / (np.abs(np.nan_to_num(x * 1.0)).max(initial=0) + _TINY), 1))


def _unlikeness(x: Array, wanted: Array) -> float:
    """Return how far an array is from having the peak, and the usual number, of another."""
    if not x.size or not wanted.size:
        return 0
    x, wanted = (np.nan_to_num(each.astype(float)).clip(-1e30, 1e30) for each in (x, wanted))
    peak, wanted_peak = np.abs(x).max() + _TINY, np.abs(wanted).max() + _TINY
    return float(
        abs(math.log(peak / wanted_peak))
        + math.log1p(np.abs(x - np.median(wanted)).min() / wanted_peak)
    )


def _saturation(op: Op, x: Array) -> float:
    """Return how far the nearest element is from the range in which the op's result varies."""
    if not x.size:
        return 0
    if isinstance(op, ops.ArgReduce | ops.Softmax):
        ranked = np.sort(np.moveaxis(x, op.axis, -1).astype(float))[..., -2:]
        return float(np.nan_to_num((ranked[..., -1] - ranked[..., 0]).min()))
    low, high = (op.low, op.high) if isinstance(op, ops.Clip) else (-2, 2)
    return float(np.nan_to_num(np.maximum(low - x.astype(float), x - high).clip(0).min()))
