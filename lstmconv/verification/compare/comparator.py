"""Measure the errors of a comparison's trials, and decide whether each output passes."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np

from lstmconv.ir import Array, Op, Value
from lstmconv.ops import Cast, Dense, Dequantize, MatMul, Quantize, Reshape, Softmax, add, mul
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.verification.compare.drift import Drift, distance
from lstmconv.verification.compare.pairing import completed
from lstmconv.verification.compare.tolerance import (
    COLUMN_SNR_DB,
    FLOOR_SNR_DB,
    ROUNDING_STEPS,
    Tolerance,
)
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.result import Check, Purpose

_CHANCE_SHARE = 0.25
_MAX_COLUMNS = 16
_SCORES = re.compile("logit|class|prob", re.IGNORECASE)
_ERRORS = np.dtype(
    [(name, float) for name in ("largest", "squares", "count", "wrong", "rows", "same_top")]
)
"""These figures are kept for each call, in place of its errors."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One output of one call."""

    trial: Trial
    call: int
    output: int

    @cached_property
    def expected(self) -> Array:
        return np.asarray(self.trial.expected[self.call][self.output])

    @cached_property
    def found(self) -> Array | None:
        """Return the other model's result, or None if it has none of the right shape."""
        if isinstance(self.trial.found, str):
            return None
        found = self.trial.found[self.call][self.output]
        return found if found.shape == self.expected.shape else None

    @cached_property
    def error(self) -> Array:
        return _error(self.expected, self.found)


@dataclass(frozen=True)
class OutputResult:
    check: Check
    failure: Sample | None
    """This sample best shows why the check failed."""
    rule: Literal["elementwise", "snr", "predicted"] = "elementwise"
    """`check.bound` puts this kind of rule in words."""
    least_db: float = -math.inf


class Comparator:
    """Applies an error bound to each output of a comparison."""

    def __init__(self, comparison: Comparison, purpose: Purpose, required: bool) -> None:
        self.comparison, self.purpose, self.required = comparison, purpose, required
        self.chaotic_trials: set[Trial] = set()
        self.drift = Drift(comparison)
        self.signal = cache(comparison.signal)

    def _blocks(self, output: int) -> Iterator[tuple[Trial, int, Array, Array | None]]:
        """Yield the number of each block's first call, and both models' stacked results."""
        for trial in self.comparison.trials:
            call = 0
            blocks = iter(()) if isinstance(trial.found, str) else trial.found.blocks(output)
            is_aligned = (
                not isinstance(trial.found, str) and trial.found.starts == trial.expected.starts
            )
            for expected in trial.expected.blocks(output):
                if is_aligned and (found := next(blocks)).shape == expected.shape:
                    yield trial, call, expected, found
                else:  # a shape differs somewhere
                    for k in range(call, call + len(expected)):
                        own = Sample(trial, k, output).found
                        yield trial, k, expected[k - call][None], None if own is None else own[None]
                call += len(expected)

    def within(self, tolerance: Tolerance, output: int) -> OutputResult:
        """Check each element against the tolerance, except where drift hides the result."""
        figures, failure = [], None
        for trial, first, expected, found in self._blocks(output):
            error = _error(expected, found)
            allowed = tolerance.allowed(expected, trial.probe.steps, self.signal(output).variation)
            mask = np.ones(error.shape, bool)
            is_off = np.any(error > (allowed if expected.size else 0), tuple(range(1, error.ndim)))
            for k in () if failure else np.flatnonzero(is_off):
                sample = Sample(trial, first + int(k), output)
                mask[k], inside = self._with_drift(sample, tolerance)
                if not inside:
                    failure = sample
                    break
            figures.append(_figures(expected, found, error, mask))
        check = self._check(output, np.concatenate(figures), not failure, str(tolerance))
        return OutputResult(check, failure)

    def _with_drift(self, sample: Sample, tolerance: Tolerance) -> tuple[Array, bool]:
        """Return a mask of the elements that could be compared, and whether those pass."""
        error, mask = sample.error, np.ones(sample.error.shape, bool)
        if not np.isfinite(error).all():
            return mask, False
        steps, variation = sample.trial.probe.steps, self.signal(sample.output).variation
        allowed = tolerance.allowed(sample.expected, steps, variation)
        trial, peak = sample.trial, np.abs(sample.expected).max()
        if trial in self.chaotic_trials and self.comparison.pairing.remembers(trial.probe):
            return ~mask, True  # the state has already diverged
        drift = None
        for drift in self.drift.estimates(trial, sample.call, sample.output, tolerance):
            mask = drift <= max(tolerance.max_drift_share * peak, tolerance.atol)
            outside = mask & (error > allowed + drift)
            # In a chaotic model, a few elements show no drift in any run by mere chance.
            if outside.sum() <= (0 if mask.all() else _CHANCE_SHARE * mask.sum()):
                self.chaotic_trials |= set() if mask.all() else {trial}
                return mask & ~outside, True
        # Without a drift estimate, a small signal may be only the rounding of larger terms.
        unscaled = tolerance.allowed(sample.expected, steps)
        return mask, drift is None and bool((error <= unscaled).all())

    def check_snr(
        self, least_db: float, output: int, ignored: float = 0, *, strict: bool = False
    ) -> OutputResult:
        """Check that the SNR over all calls reaches `least_db`, or the error is only rounding.

        The share `ignored` of the calls is left out, worst first, but a NaN always fails. The
        output's rounding excuses an error only if the reference rounds too, and never if `strict`.
        """
        blocks, trials = self._blocks(output), self.comparison.trials
        figures = np.concatenate([_figures(a, b, _error(a, b)) for _, _, a, b in blocks])
        order = np.argsort(figures["largest"], kind="stable")
        is_kept = np.argsort(order) < len(order) - int(ignored * len(order))
        kept, largest = figures[is_kept], figures["largest"].max()
        refs = self.comparison.pairing.outputs[output]
        types = completed(refs[0].type, refs[1].type)
        by_snr = types[0].is_float or types[0].quantization
        if by_snr:
            bound, passed = self._judge_by_snr(least_db, output, figures, is_kept, strict)
        else:
            share = 10 ** (-least_db / 20)
            bound = f"at most {share:.1%} of the values differ"
            passed = kept["wrong"].sum() <= share * kept["count"].sum()
        bound += f" on {1 - ignored:.0%} of the calls" if ignored else ""
        failure = None
        if not passed or not np.isfinite(largest):
            calls = [(trial, k) for trial in trials for k in range(len(trial.expected))]
            failure = Sample(*calls[np.argmax(figures["largest"] >= largest / 2)], output)
        check = self._check(output, figures, not failure, bound)
        return OutputResult(check, failure, "snr" if by_snr else "elementwise", least_db)

    def check_finite(self, output: int, bound: str) -> OutputResult:
        """Measure an output that something else decides on. Only a NaN or a wrong shape fails."""
        result = self.check_snr(-math.inf, output, strict=True)
        return replace(result, check=replace(result.check, bound=bound))

    def _judge_by_snr(
        self, least_db: float, output: int, figures: Array, is_kept: Array, strict: bool
    ) -> tuple[str, bool]:
        """Return the rule that decided, in words, and whether the output met it."""
        signal, kept = self.signal(output), figures[is_kept]
        bound, snr_db = f"SNR at least {least_db:.3g} dB", signal.snr_db(_noise(kept))
        if strict:
            return bound, snr_db >= least_db
        pairing, model = self.comparison.pairing, self.comparison.reference.recovered
        head = _output_layer(model.output_values[pairing.outputs[output][0].index])
        step = pairing.output_step(output)
        is_regression = head and not isinstance(head, Softmax)
        columns = 0 if signal.column_powers is None else len(signal.column_powers)
        worst_db = math.inf
        if is_regression and 0 < columns <= _MAX_COLUMNS and not step and math.isfinite(snr_db):
            errors = (call for _, _, a, b in self._blocks(output) for call in _error(a, b))
            squares = (
                np.square(e).reshape(-1, columns).sum(0)
                for e in itertools.compress(errors, is_kept)
            )
            worst_db = signal.worst_column_db(
                sum(squares, np.zeros(columns)) * columns / kept["count"].sum()
            )
        if snr_db >= FLOOR_SNR_DB and worst_db < COLUMN_SNR_DB:
            return f"SNR at least {COLUMN_SNR_DB} dB in each column", False
        if snr_db >= least_db:
            return bound, True
        if kept["largest"].max() < (ROUNDING_STEPS + 0.5) * step:
            return f"at most {ROUNDING_STEPS} steps of the output's rounding", True
        # The top class depends on the gaps between the scores, even if those never vary.
        contrast_db = signal.snr_db(_noise(kept), with_contrast=True)
        if head and snr_db >= FLOOR_SNR_DB and contrast_db >= least_db:
            gaps = f"{least_db:.3g} dB with the gaps between its columns counted"
            return f"SNR at least {FLOOR_SNR_DB} dB, and {gaps}", True
        return bound, False

    def _check(self, output: int, figures: Array, passed: bool, bound: str) -> Check:
        comparison = self.comparison
        calls, rows = int(np.count_nonzero(figures["count"])), figures["rows"].sum()
        is_empty = not calls and not any(a.size for _, _, a, _ in self._blocks(output))
        refs = comparison.pairing.outputs[output]
        scores = _output_layer(comparison.reference.model.output_values[refs[0].index])
        return Check(
            purpose=self.purpose,
            required=self.required,
            reference=comparison.reference.name,
            other=comparison.other.name + comparison.pairing.call_description,
            reference_runtime=comparison.reference.runtime_name,
            other_runtime=comparison.other.runtime_name,
            output=refs[0].port.name,
            passed=passed and (bool(calls) or is_empty),
            bound=bound,
            calls=calls,
            max_error=float(figures["largest"].max()),
            snr_db=self.signal(output).snr_db(_noise(figures)),
            top_class_agreement=float(figures["same_top"].sum() / rows)
            if scores and rows
            else None,
            samples=sum(trial.probe.samples for trial in comparison.trials) or None,
            has_classes=isinstance(scores, Softmax) or bool(_SCORES.search(refs[0].port.name)),
        )


def _output_layer(value: Value) -> Op | None:
    """Return the dense layer or softmax that computes `value`, if it has several columns."""
    columns = value.shape[-1:]
    while value.producer and value.producer.operands:
        op = unwrapped(value.producer.op)
        if isinstance(op, Dense | MatMul | Softmax):
            return op if columns == value.shape[-1:] != (1,) else None
        if not (
            isinstance(op, Reshape | Cast | Quantize | Dequantize | Quantized) or op in (add, mul)
        ):
            break
        value = max(value.producer.operands, key=lambda operand: operand.data is None)
    return None


def _error(expected: Array, found: Array | None) -> Array:
    if found is None:  # a wrong shape is an error, even where nothing is expected
        return np.full(expected.shape if expected.size else [1] * expected.ndim, math.inf)
    return distance(expected, found)


def _figures(
    expected: Array, found: Array | None, error: Array, mask: Array | None = None
) -> Array:
    """Sum up each call of a block. A tie for the top class counts for either class."""
    figures, axes = np.zeros(len(error), _ERRORS), tuple(range(1, error.ndim))
    error = error if mask is None else np.where(mask, error, 0)
    figures["count"] = error[0].size if mask is None else mask.sum(axes)
    figures["largest"], figures["wrong"] = error.max(axes, initial=0), np.count_nonzero(error, axes)
    figures["squares"] = np.square(error).sum(axes)
    if found is not None and found.size:
        chosen = np.take_along_axis(expected, found.argmax(-1)[..., None], -1)
        hits = (chosen[..., 0] == expected.max(-1)).reshape(len(error), -1)
        figures["rows"], figures["same_top"] = hits.shape[1], hits.sum(1)
    return figures


def _noise(figures: Array) -> float:
    return float(figures["squares"].sum() / (figures["count"].sum() or 1))
