"""Telling a parameter that differs from rounding noise of its size, which a bound cannot do."""

from dataclasses import replace

import numpy as np

from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.comparator import OutputResult, Sample
from lstmconv.verification.compare.trials import Trial
from lstmconv.verification.layers.review import Review

_MAX_CALLS = 16
_MIN_CALLS = 4
_UNEXPLAINED_SHARE = 0.5


def failure_by_trace(result: ComparisonResult, review: Review, trial: Trial) -> ComparisonResult:
    """The result as a failure, if the runtimes' error is mostly what the leads predict.

    Where a converter only folded or reordered parameters, the prediction is far off.
    """
    probe = replace(trial.probe, calls=trial.probe.calls[:_MAX_CALLS])
    plain, predicted = review.ours.run(probe), review.suspect.run(probe)
    if isinstance(plain, str) or isinstance(predicted, str) or isinstance(trial.found, str):
        return result
    for output, old in enumerate(result.output_results if len(plain) >= _MIN_CALLS else ()):
        runs = (trial.expected, trial.found, plain, predicted)
        columns = [[call[output].ravel() for call in run[: len(plain)]] for run in runs]
        if len({tuple(map(len, column)) for column in columns}) > 1:
            continue
        expected, found, before, after = map(np.concatenate, columns)
        error = found - expected
        if np.square(error - (after - before)).sum() < _UNEXPLAINED_SHARE * np.square(error).sum():
            samples = (Sample(trial, call, output) for call in range(len(plain)))
            worst = max(samples, key=lambda sample: sample.error.max(initial=0))
            bound = f"no trace of the parameters that differ in {review.leads[0].ours.name}"
            largest = max(old.check.max_error, float(worst.error.max()))
            check = replace(old.check, passed=False, bound=bound, max_error=largest)
            results = [*result.output_results]
            results[output] = OutputResult(check, worst)
            return replace(result, output_results=results)
    return result
