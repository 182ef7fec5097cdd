"""Measure the errors of a comparison's trials, and decide whether each output passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True, eq=False)
class Sample:
    """One output of one call."""

    trial: Trial
    call: int
    output: int

    @property
    def expected(self) -> Array:
        return self.trial.expected[self.call][self.output]

    @property
    def found(self) -> Array | None:
        """Return the other model's result, or None if it has none of the right shape."""
        if isinstance(self.trial.found, str):
            return None
        found = self.trial.found[self.call][self.output]
        return found if found.shape == self.expected.shape else None

    @cached_property
    def error(self) -> Array:
        if self.found is None:
            return np.full(self.expected.shape if self.expected.size else 1, math.inf)
        return distance(self.expected, self.found)


@dataclass(frozen=True)
class OutputResult:
    check: Check
    failure: Sample | None
    """This sample best shows why the check failed."""
    rule: Literal["elementwise", "snr", "parameters"] = "elementwise"
    """`check.bound` puts this kind of rule in words."""


class Comparator:
    """Applies an error bound to each output of a comparison."""

    def __init__(self, comparison: Comparison, purpose: Purpose, required: bool) -> None:
        self.comparison, self.purpose, self.required = comparison, purpose, required
        self.chaotic_trials: set[Trial] = set()
        self.drift = Drift(comparison)
        self.signal = cache(comparison.signal)

    def samples(self, output: int) -> Iterator[Sample]:
        for trial in self.comparison.trials:
            yield from (Sample(trial, call, output) for call in range(len(trial.expected)))

    def within(self, tolerance: Tolerance, output: int) -> OutputResult:
        """Check each element against the tolerance, except where drift hides the result."""
        compared, failure = [], None
        for sample in self.samples(output):
            mask, inside = self._compare(sample, tolerance, use_drift=not failure)
            failure = failure or (None if inside else sample)
            compared += [(sample, mask)] if mask.any() else []
        return OutputResult(self._check(output, compared, not failure, str(tolerance)), failure)

    def _compare(self, sample: Sample, tolerance: Tolerance, use_drift: bool) -> tuple[Array, bool]:
        """Return a mask of the elements that could be compared, and whether those pass."""
        error, mask = sample.error, np.ones(sample.error.shape, bool)
        if not np.isfinite(error).all():
            return mask, False
        steps, variation = sample.trial.probe.steps, self.signal(sample.output).variation
        allowed = tolerance.allowed(sample.expected, steps, variation)
        if (inside := bool((error <= allowed).all())) or not use_drift:
            return mask, inside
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
        samples = sorted(self.samples(output), key=lambda each: each.error.max(initial=0))
        kept = samples[: len(samples) - int(ignored * len(samples))]
        errors = np.concatenate([sample.error.ravel() for sample in kept])
        refs = self.comparison.pairing.outputs[output]
        types = completed(refs[0].type, refs[1].type)
        by_snr = types[0].is_float or types[0].quantization
        if by_snr:
            bound, passed = self._judge_by_snr(least_db, output, kept, strict)
        else:
            share = 10 ** (-least_db / 20)
            bound = f"at most {share:.1%} of the values differ"
            passed = int(np.count_nonzero(errors)) <= share * errors.size
        bound += f" on {1 - ignored:.0%} of the calls" if ignored else ""
        failure = None
        if not passed or not np.isfinite(samples[-1].error).all():
            large_error = samples[-1].error.max(initial=0) / 2
            failure = next(s for s in self.samples(output) if s.error.max(initial=0) >= large_error)
        compared = [(s, np.ones(s.error.shape, bool)) for s in samples if s.error.size]
        check = self._check(output, compared, not failure, bound)
        return OutputResult(check, failure, "snr" if by_snr else "elementwise")

    def _judge_by_snr(
        self, least_db: float, output: int, samples: Sequence[Sample], strict: bool
    ) -> tuple[str, bool]:
        """Return the rule that decided, in words, and whether the output met it."""
        signal, errors = self.signal(output), [sample.error for sample in samples]
        bound, snr_db = f"SNR at least {least_db:.3g} dB", signal.snr_db(errors)
        if strict:
            return bound, snr_db >= least_db
        pairing, model = self.comparison.pairing, self.comparison.reference.recovered
        head = _output_layer(model.output_values[pairing.outputs[output][0].index])
        step = pairing.output_step(output)
        is_regression = head and not isinstance(head, Softmax)
        by_column = is_regression and errors[0].shape[-1] <= _MAX_COLUMNS and not step
        worst_db = signal.worst_column_db(errors) if by_column else math.inf
        if snr_db >= FLOOR_SNR_DB and worst_db < COLUMN_SNR_DB:
            return f"SNR at least {COLUMN_SNR_DB} dB in each column", False
        if snr_db >= least_db:
            return bound, True
        if max(error.max(initial=0) for error in errors) < (ROUNDING_STEPS + 0.5) * step:
            return f"at most {ROUNDING_STEPS} steps of the output's rounding", True
        # The top class depends on the gaps between the scores, even if those never vary.
        contrast_db = signal.snr_db(errors, with_contrast=True)
        if head and snr_db >= FLOOR_SNR_DB and contrast_db >= least_db:
            gaps = f"{least_db:.3g} dB with the gaps between its columns counted"
            return f"SNR at least {FLOOR_SNR_DB} dB, and {gaps}", True
        return bound, False

    def _check(
        self, output: int, compared: Sequence[tuple[Sample, Array]], passed: bool, bound: str
    ) -> Check:
        comparison = self.comparison
        errors = [sample.error[mask] for sample, mask in compared]
        is_empty = not any(sample.expected.size for sample in self.samples(output))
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
            passed=passed and (bool(compared) or is_empty),
            bound=bound,
            calls=len(compared),
            max_error=float(max((error.max() for error in errors), default=0)),
            snr_db=self.signal(output).snr_db(errors),
            top_class_agreement=_top_class_agreement([s for s, _ in compared]) if scores else None,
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


def _top_class_agreement(samples: Sequence[Sample]) -> float | None:
    """Return the share of rows with the same top class. A tie counts for either class."""
    hits = []
    for sample in samples:
        if sample.found is not None:
            chosen = np.take_along_axis(sample.expected, sample.found.argmax(-1)[..., None], -1)
            hits.append((chosen[..., 0] == sample.expected.max(-1)).ravel())
    return float(np.concatenate(hits).mean()) if hits else None
