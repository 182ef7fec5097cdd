"""Find where a comparison first failed, and which simple mistake would explain it."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lstmconv.executor import bind_sizes
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Recurrent
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.bounds import ComparisonResult, is_coarse, is_quantized
from lstmconv.verification.compare.comparator import Sample
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.overlap import Overlap
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.diagnose.differences import description, differing_layer, first_step
from lstmconv.verification.diagnose.hypotheses import hypotheses
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.sizing import is_executable, work
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.result import Diagnosis
from lstmconv.verification.runner import execute

_MAX_SECONDS = 20


def diagnose(
    result: ComparisonResult, matched: MatchedModels | None
) -> tuple[Diagnosis, dict[str, Array] | None]:
    """Return the diagnosis of a failed comparison, and the inputs that show the failure."""
    comparison = result.comparison
    if not (sample := first_failure(result)):
        why = "rounding alone changes the reference's outputs too much"
        if not comparison.trials:
            why = (
                f"the reference ran no probe ({comparison.reference_failure or 'it has no output'})"
            )
        return Diagnosis(
            summary=f"nothing was compared: {why}",
            kind="not-compared",
            cause=f"give {Option('inputs')}",
        ), None
    pairing, probe = comparison.pairing, sample.trial.probe
    output = pairing.outputs[sample.output][0].port.name
    summary = _summary(comparison, sample, output)
    failed = result.output_results[sample.output]
    check = failed.check
    if failed.rule == "snr" and math.isfinite(check.snr_db):
        summary += f", with an SNR of {check.snr_db:.1f} dB (the bound: {check.bound})"
    elif failed.rule == "predicted":
        summary += ", as the difference between the graphs predicts"
    found = Diagnosis(summary=summary, probe=probe.name, output=output)
    calls = len(probe.calls)
    if isinstance(refusal := sample.trial.found, str):
        runtime = comparison.other.runtime
        too_old = runtime and runtime.too_old and re.search(runtime.too_old, refusal)
        found = replace(found, kind="runtime-too-old" if too_old else "does-not-run")
    else:
        calls = sample.call + 1
        found = replace(found, call=sample.call)
    if isinstance(pairing, Overlap):
        found = replace(found, call=None, cause=pairing.claim)
    elif sample.found is not None and is_executable(pairing.reference, probe.calls[0]):
        found = _Diagnoser(comparison, sample).with_cause(found, matched)
    return found, replay.to_arrays(pairing.reference, probe, calls, pairing.state_inputs)


def diagnose_unconfirmed(matched: MatchedModels) -> Diagnosis:
    """Describe a difference between the graphs that no input was found for."""
    layer = differing_layer(matched)
    return Diagnosis(
        summary="the graphs differ inside, and no input was found that shows it in the outputs",
        kind="inconclusive",
        layer=layer.name if layer else matched.match.differences[0].place,
        cause=description(matched, 2e-5),
    )


def first_failure(result: ComparisonResult) -> Sample | None:
    failures = (each.failure for each in result.output_results if each.failure)
    trials = result.comparison.trials
    return min(failures, key=lambda each: (trials.index(each.trial), each.call), default=None)


def _summary(comparison: Comparison, sample: Sample, output: str) -> str:
    results, other = sample.trial.found, comparison.other
    if isinstance(results, str):
        return f"{other.name} does not {'load' if other.refusal else 'run'}: {results}"
    found = results[sample.call][sample.output]
    if sample.found is None:
        return f"output {output!r} has shape {list(found.shape)}, not {list(sample.expected.shape)}"
    if np.isnan(found).any():
        return f"output {output!r} holds NaN"
    return f"output {output!r} is off by {sample.error.max():.3g}"


class _Diagnoser:
    """Reruns the calls up to the one that failed, with changes, to find the cause."""

    def __init__(self, comparison: Comparison, sample: Sample) -> None:
        assert not isinstance(sample.trial.found, str)
        self.comparison, self.sample, self.pairing = comparison, sample, comparison.pairing
        calls = slice(sample.call + 1)
        self.probe = replace(sample.trial.probe, calls=sample.trial.probe.calls[calls])
        self.expected, self.found = sample.trial.expected[calls], sample.trial.found[calls]
        self.sequence = self.pairing.reference_calls(self.probe)
        self.model = comparison.reference.recovered
        coarse = is_coarse(self.pairing)
        self.noise = 0.05 if coarse else 2e-5
        """An error below this share of a value's peak is taken as noise."""
        self.max_distance = (0.3 if coarse else 0.02) * run_distance(self.expected, self.found)
        """Results this close to the other model's count as reproducing it."""

    def with_cause(self, found: Diagnosis, matched: MatchedModels | None) -> Diagnosis:
        if cause := next(self._whole_model_causes(), None):
            return replace(found, cause=cause)
        matched = matched if matched and matched.match.differences else None
        layer = matched and differing_layer(matched)
        # Many mistakes give the same class index.
        is_telling = (
            not matched or matched.models.pairing.outputs[self.sample.output][0].type.is_float
        )
        cause = self._matching_mistake(layer.name if layer else None) if is_telling else None
        cause = cause or (description(matched, self.noise) if matched else None)
        if not cause and is_quantized(self.pairing):
            bound = Option("min_snr")
            cause = f"no mistake was found; if it is only quantization noise, see {bound}"
        if matched and layer:
            label = ", ".join(filter(None, (layer.name, layer.ours.origin.place)))
            found = replace(
                found, layer=label, step=first_step(matched, layer, self.probe, self.noise)
            )
        elif matched:
            found = replace(found, layer=matched.match.differences[0].place)
        return replace(found, cause=cause)

    def _whole_model_causes(self) -> Iterator[str]:
        """Yield the causes that do not lie in a single layer."""
        comparison, pairing = self.comparison, self.pairing
        sequence = pairing.other_calls(self.probe)
        if self.sample.call and not pairing.carries:
            (fresh,) = comparison.other.run([_with_resets(sequence)])
            if run_distance(self.expected, comparison.real(fresh, 1)) <= self.max_distance:
                yield "differs from the second call on: state is not reset"
        if self.sample.call and pairing.carries:
            stateless = _with_resets(self.sequence) | {"feedback": {}}
            if self._reproduces(self.model, stateless):
                yield "differs from the second call on: state is not kept between calls"
        for first, second in itertools.combinations(range(len(pairing.outputs)), 2):
            swapped = Outputs(_swapped(call, first, second) for call in self.found)
            if run_distance(self.expected, swapped) <= self.max_distance:
                names = pairing.outputs[first][0], pairing.outputs[second][0]
                yield "matches with the outputs {} and {} swapped".format(*names)
        if comparison.reference.tested is comparison.other.tested:
            yield f"{comparison.reference.runtime} and the executor disagree on this file"
        if runtime := comparison.other.runtime:
            executed = comparison.real(execute(pairing.other, sequence), 1)
            if run_distance(self.expected, executed) <= self.max_distance:
                yield f"the file matches on the executor, but {runtime} computes something else"
        runtime = comparison.reference.runtime
        if runtime and self._reproduces(pairing.reference, self.sequence):
            yield f"{runtime} and the executor disagree on the reference"

    def _reproduces(self, model: Model, sequence: CallSequence) -> bool:
        results = self.comparison.real(execute(model, sequence), 0)
        return run_distance(self.found, results) <= self.max_distance

    def _matching_mistake(self, suspect: str | None) -> str | None:
        """Return the first common mistake that reproduces the failure, in one layer or in all."""
        layers = self.model.graph.find(Recurrent)
        suspects = [layer for layer in layers if layer.origin.layer == suspect] or layers
        groups = [[layer] for layer in suspects] + [layers] * (len(layers) > 1)
        trials = ((g, *each) for g in groups for each in hypotheses(self.model, g))
        sizes = bind_sizes(self.model, self.probe.calls[0])
        seconds = work(self.model.graph, sizes) * (len(self.probe.calls) + 10)
        shapes = [value.shape for value in self.model.graph.outputs]
        for group, text, model in itertools.islice(trials, int(_MAX_SECONDS / (seconds or 1))):
            fits = [v.shape for v in model.graph.outputs] == shapes
            if fits and self._reproduces(model, self.sequence):
                where = group[0].place if len(group) == 1 else "every layer"
                return f"matches {text}" + (f" in {where}" if len(layers) > 1 else "")
        return None


def _with_resets(sequence: CallSequence) -> CallSequence:
    return sequence | {"resets": len(sequence["calls"])}


def _swapped(items: list[Array], first: int, second: int) -> list[Array]:
    order = {first: second, second: first}
    return [items[order.get(index, index)] for index in range(len(items))]


def run_distance(ours: Outputs, theirs: Outputs | str) -> float:
    """Return the Euclidean distance between two runs, or NaN if they cannot be compared."""
    if isinstance(theirs, str):
        return math.nan
    pairs = [pair for calls in zip(ours, theirs) for pair in zip(*calls)]
    if any(a.shape != b.shape for a, b in pairs):
        return math.nan
    total = math.hypot(*(float(np.linalg.norm(distance(a, b))) for a, b in pairs))
    return total if math.isfinite(total) else math.nan
