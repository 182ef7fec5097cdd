"""Matches the two models of a comparison, and lets the real runtimes confirm what differs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from lstmconv import ops
from lstmconv.executor import real, stored
from lstmconv.ir import Array
from lstmconv.ops.quantized import Cell16x8, IntegerLstm, Quantized
from lstmconv.verification.compare.bounds import ComparisonResult, is_coarse, judge
from lstmconv.verification.compare.comparator import OutputResult, Sample
from lstmconv.verification.compare.drift import distance, with_noise
from lstmconv.verification.compare.tolerance import FLOAT32, default_tolerance, precision_losses
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.inputs.domains import span_of
from lstmconv.verification.inputs.probes import HELD, LARGE, PADDED, TYPICAL, InputGenerator, Probe
from lstmconv.verification.inputs.sizing import cost, is_quick, work
from lstmconv.verification.matching import goals
from lstmconv.verification.matching.driver import GraphMatch, match
from lstmconv.verification.matching.regions import Outcome
from lstmconv.verification.matching.search import Search
from lstmconv.verification.matching.simulation import watch
from lstmconv.verification.matching.unrounded import Unrounded
from lstmconv.verification.models import VerifyOptions
from lstmconv.verification.outputs import Outputs

# These budgets are in the executor's estimated seconds.
_SECONDS_A_BRANCH = 0.3
_SECONDS_A_DIFFERENCE = 3
_SECONDS_A_ROUNDED_CALL = 0.02
"""In a slower model, a difference that may be only noise is not worth a search."""
_COST_OF_ROUNDING = 8
"""A try takes this many times as long where the executor also runs the integer kernels."""
_MAX_SEARCHES = _MAX_PREDICTED_TRIALS = 3
_NEAR_CALLS, _MAX_CALLS = 7, 32
_INTEGER_SPREADS = 3
"""Integers get noisier far out, so a search stays within this many spreads of the centre."""
# A search aims at these multiples of the tolerance, or of the noise of a coarse model.
_OVER_TOLERANCE, _OVER_NOISE = 100, 3
# These are ratios of sums of squares.
_MAX_UNEXPLAINED, _MIN_OVER_ROUNDING = 0.6, 10


class MatchedModels:
    """All its probes hold real numbers, apart from those that it gives out."""

    def __init__(self, comparison: Comparison, options: VerifyOptions) -> None:
        self.comparison, self._options = comparison, options
        pairing = comparison.pairing
        self.models = Unrounded.of(
            pairing, comparison.reference.recovered, comparison.other.recovered
        )
        self._types = [value.type for value in pairing.reference.input_values]
        self._rounds = pairing.reference.graph.rounds or pairing.other.graph.rounds
        self._max_spreads = _INTEGER_SPREADS if self._rounds else math.inf
        self.match: GraphMatch = match(self.models, self._usual_probes(), options.seed)

    @cached_property
    def _generator(self) -> InputGenerator:
        pairing = self.comparison.pairing
        own = {k: span for k, type_ in enumerate(self._types) if (span := span_of(type_))}
        return InputGenerator(
            self.models.pairing.reference,
            seed=self._options.seed,
            state_inputs=pairing.state_inputs,
            spans=pairing.spans | own,
        )

    def _usual_probes(self) -> Iterator[Probe]:
        """State is carried for a call, so that it is not all zeros."""
        calls = 1 + self.comparison.pairing.carries
        made = (trial.probe.spec for trial in self.comparison.trials[:1])
        for spec in (next(made, None) or TYPICAL, PADDED, replace(LARGE, magnitude=2)):
            yield self._generator.make(replace(spec, calls=calls, streams=False))

    def in_real_numbers(self, probe: Probe) -> Probe:
        dtypes = [value.dtype for value in self.models.pairing.reference.input_values]
        calls = [
            [real(x, t).astype(d) for x, t, d in zip(c, self._types, dtypes)] for c in probe.calls
        ]
        return replace(probe, calls=calls)

    def _as_stored(self, probe: Probe) -> Probe:
        return replace(
            probe, calls=[[*map(stored, c, self._types)] for c in probe.calls], spec=None
        )

    def branch_probes(self) -> tuple[list[Probe], list[str]]:
        """Return probes that take every branch of both models, and the places of any left out."""
        pairing, missed = self.models.pairing, []
        models = enumerate((pairing.reference, pairing.other))
        branches = [(side, node) for side, model in models for node in model.graph.find(ops.If)]
        probes = [next(self._usual_probes())] if branches else []
        if not probes or not is_quick(pairing.reference, probes[0].calls[0]):
            return [], [node.place for _, node in branches]
        search = Search(self._generator, {}, self._max_spreads)
        for side, node in branches:
            for condition in (True, False):
                goal = goals.branch_goal(pairing, side, node, condition)
                found = search.best(probes, goal, _SECONDS_A_BRANCH * (1 - side))
                if goal(found) > 0:
                    missed.append(node.place)
                elif found not in probes:
                    probes.append(replace(found, name=f"a branch of {node.place}"))
        return [*map(self._as_stored, probes[1:])], missed

    def confirmed(self, result: ComparisonResult) -> ComparisonResult:
        """Return a failure in place of `result` if the real runtimes show a difference inside."""
        options, comparison = self._options, self.comparison
        usual = len(comparison.trials)
        if not self.match.differences:
            return result
        first = comparison.pairing.other_calls(comparison.trials[0].probe)["calls"][0]
        may_be_noise = all(each.is_noisy for each in self.match.differences)
        is_slow = self._rounds and cost(comparison.pairing.other, first) > _SECONDS_A_ROUNDED_CALL
        if may_be_noise and is_slow:
            return self._as_predicted(result, comparison.trials[0], _NEAR_CALLS)
        for probe in () if options.has_own_inputs else self._witnesses(result):
            comparison.run([probe], self._generator)
            # The bound for integers is for ordinary inputs, so there only the prediction can tell.
            found = result if self._rounds else judge(comparison, options, "gate", required=True)
            for trial in comparison.trials[usual:]:
                found = self._as_predicted(found, trial)
            if not found.passed:
                return found
            del comparison.trials[usual:]
        for trial in comparison.trials[:_MAX_PREDICTED_TRIALS]:
            result = self._as_predicted(result, trial)
        return result

    @property
    def only_rounds_weights(self) -> bool:
        """Say whether the other model is the reference with narrower weights, and nothing else.

        It may round a layer's input as that arrives, but to no scale that data could exceed.
        """
        pairing = self.comparison.pairing
        scaled = ops.Quantize, Quantized, IntegerLstm, Cell16x8
        has_scales = any(map(pairing.other.graph.find, scaled))
        outcomes = self.match.outcomes
        is_confirmed = all(o.was_tried and (o.is_noisy or not o.counterexample) for o in outcomes)
        in_floats = default_tolerance(pairing) == FLOAT32 and not pairing.reference.graph.rounds
        return is_confirmed and in_floats and not has_scales and bool(precision_losses(pairing))

    @property
    def is_inconclusive(self) -> bool:
        """Say whether a difference that was not confirmed still stands against a pass."""
        is_judged_as_asked = self._options.states_bound or self._options.has_own_inputs
        return not is_judged_as_asked and any(not each.is_noisy for each in self.match.differences)

    def _witnesses(self, result: ComparisonResult) -> Iterator[Probe]:
        """Work back from each difference to the model inputs that show it best."""
        for outcome in self.match.differences[:_MAX_SEARCHES]:
            assert outcome.counterexample
            arrays = zip(outcome.region.inputs, outcome.counterexample.arrays)
            wanted = {pair.ours: _telling_numbers(x) for pair, x in arrays}
            search = Search(self._generator, wanted, self._max_spreads)
            goal = goals.difference_goal(
                self.models.pairing, outcome, partial(self._visibility, result)
            )
            seconds = _SECONDS_A_DIFFERENCE / (_COST_OF_ROUNDING if self._rounds else 1)
            best = search.best(self._starts(outcome), goal, seconds)
            name = f"{best.name}, aimed at {outcome.place}"
            yield self._as_stored(best := replace(best, name=name))
            # More calls give the prediction more to explain.
            near = [call for _ in range(_NEAR_CALLS) for call in search.near(best, 0.05).calls]
            yield self._as_stored(replace(best, calls=best.calls + near))

    def _starts(self, outcome: Outcome) -> list[Probe]:
        assert outcome.counterexample
        model = self.models.pairing.reference
        sizes = {symbol: outcome.counterexample.sizes[symbol] for symbol in model.symbols}
        if work(model.graph, sizes) > _SECONDS_A_DIFFERENCE:
            return [self._generator.make(TYPICAL)]
        calls = 3 if self.comparison.pairing.carries else 1
        specs = [replace(each, calls=calls, sizes=sizes) for each in (TYPICAL, PADDED, HELD)]
        first, *others = map(self._generator.make, [*specs, HELD])
        # Where the region starts at the model's inputs, its counterexample may do as it is.
        found = dict(
            zip((pair.ours for pair in outcome.region.inputs), outcome.counterexample.arrays)
        )
        direct = [[found.get(v, x) for v, x in zip(model.input_values, c)] for c in first.calls]
        return [first, replace(first, name=outcome.counterexample.name, calls=direct), *others]

    def _visibility(
        self, result: ComparisonResult, probe: Probe, ours: Outputs, theirs: Outputs
    ) -> float:
        """Measure two unrounded runs. From 1 on, the real runtimes should show their difference."""
        pairing, runs = self.comparison.pairing, [ours, theirs]
        if self._rounds:  # the rounding noise depends on the inputs
            rounded = (watch(pairing, side, self._as_stored(probe))[0] for side in (0, 1))
            runs += [run for run in rounded if not isinstance(run, str)]
        ratios = [0.0]
        outputs = (each for calls in zip(*runs) for each in enumerate(zip(*calls)))
        for output, (a, b, *rounded_results) in outputs:
            if not a.size or any(x.shape != a.shape for x in (b, *rounded_results)):
                ratios.append(math.inf if a.shape != b.shape else 0)
                continue
            signal, error = result.comparator.signal(output), distance(a, b)
            if is_coarse(pairing):
                noise = signal.power * 10 ** (-result.output_results[output].check.snr_db / 10)
                if len(rounded_results) == 2:
                    noise += np.square(rounded_results[1] - rounded_results[0] - (b - a)).mean()
                ratios.append(math.sqrt(np.square(error).mean() / (noise or 1e-30)) / _OVER_NOISE)
            else:
                allowed = FLOAT32.allowed(a, 1, signal.variation)
                ratios.append((error / allowed).max() / _OVER_TOLERANCE)
        return max(ratios)

    def _as_predicted(
        self, result: ComparisonResult, trial: Trial, calls: int = _MAX_CALLS
    ) -> ComparisonResult:
        """Fail the result if the difference inside predicts much of the real runtimes' error.

        This confirms a difference that is smaller than the bound, or than the rounding noise.
        """
        pairing = self.models.pairing
        probe = self.in_real_numbers(replace(trial.probe, calls=trial.probe.calls[:calls]))
        is_open = result.passed and not self._options.states_bound
        if not is_open or not is_quick(pairing.reference, probe.calls[0]):
            return result
        noisy = pairing.other
        if self.models.noisy:
            noise = replace(FLOAT32, perturbation=self.models.precision)
            noisy = noisy.with_graph(with_noise(noisy.graph, noise, np.random.default_rng(0)))
        sides = (pairing, 0), (pairing, 1), (replace(pairing, other=noisy), 1)
        results = [trial.expected, trial.found, *(watch(*side, probe)[0] for side in sides)]
        runs = [run[:calls] for run in results if not isinstance(run, str)]
        for output, old in enumerate(result.output_results if len(runs) == len(results) else ()):
            if _is_predicted([[call[output] for call in run] for run in runs]):
                samples = (Sample(trial, call, output) for call in range(len(probe.calls)))
                worst = max(samples, key=lambda sample: sample.error.max(initial=0))
                bound = f"no effect of the difference in {self.match.differences[0].place}"
                largest = max(old.check.max_error, float(worst.error.max()))
                check = replace(old.check, passed=False, bound=bound, max_error=largest)
                changed = [*result.output_results]
                changed[output] = OutputResult(check, worst, "predicted")
                return replace(result, output_results=changed)
        return result


def _telling_numbers(x: Array) -> list[float]:
    """Return a counterexample's numbers if they are few, and otherwise its extremes."""
    numbers = np.unique(x).astype(float).tolist()
    return numbers if len(numbers) <= 2 or x.dtype.kind != "f" else [numbers[0], numbers[-1]]


def _is_predicted(runs: Sequence[Sequence[Array]]) -> bool:
    if len({tuple(each.shape for each in run) for run in runs}) > 1:
        return False
    flat = np.array([np.concatenate([each.ravel() for each in run]) for run in runs])
    expected, found, ours, theirs, noisy = flat[:, np.isfinite(flat).all(0)]
    error, predicted = found - expected, theirs - ours
    is_significant = predicted @ predicted > _MIN_OVER_ROUNDING * np.square(noisy - theirs).sum()
    return bool(
        is_significant and np.square(error - predicted).sum() < _MAX_UNEXPLAINED * error @ error
    )
