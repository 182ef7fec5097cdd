"""Detect a changed parameter whose effect is too small for the error bound to catch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.comparator import OutputResult, Sample
from lstmconv.verification.compare.trials import Trial
from lstmconv.verification.layers.review import Review

_MAX_CALLS = 16
_MIN_CALLS = 4
_MAX_NAMES = 3
# These are ratios of sums of squares.
_MAX_UNEXPLAINED = 0.5
_MIN_OVER_ROUNDING = 100


def failure_from_parameters(
    result: ComparisonResult, review: Review, trial: Trial
) -> ComparisonResult:
    """Return the result as a failure if the differing parameters predict most of the error.

    If a converter only folded or reordered parameters, the prediction is either far off, or no
    larger than the effect of rounding them, which the control model measures.
    """
    probe = replace(trial.probe, calls=trial.probe.calls[:_MAX_CALLS])
    results = [trial.expected, trial.found]
    results += (each.run(probe) for each in (review.ours, review.suspect, review.control))
    runs = [run[: len(probe.calls)] for run in results if not isinstance(run, str)]
    if len(runs) < len(results) or len(probe.calls) < _MIN_CALLS:
        return result
    for output, old in enumerate(result.output_results):
        if _is_predicted([[call[output] for call in run] for run in runs]):
            samples = (Sample(trial, call, output) for call in range(len(probe.calls)))
            worst = max(samples, key=lambda sample: sample.error.max(initial=0))
            names = ", ".join(pair.ours.name for pair in review.differing_layers[:_MAX_NAMES])
            bound = f"no measurable effect of the parameters that differ in {names}"
            largest = max(old.check.max_error, float(worst.error.max()))
            check = replace(old.check, passed=False, bound=bound, max_error=largest)
            changed = [*result.output_results]
            changed[output] = OutputResult(check, worst, "parameters")
            return replace(result, output_results=changed)
    return result


def _is_predicted(runs: Sequence[Sequence[Array]]) -> bool:
    if len({tuple(each.shape for each in run) for run in runs}) > 1:
        return False
    expected, found, plain, suspect, control = (
        np.concatenate([each.ravel() for each in run]) for run in runs
    )
    error, predicted = found - expected, suspect - plain
    is_significant = predicted @ predicted > _MIN_OVER_ROUNDING * np.square(control - suspect).sum()
    is_explained = np.square(error - predicted).sum() < _MAX_UNEXPLAINED * error @ error
    return bool(is_significant and is_explained)
