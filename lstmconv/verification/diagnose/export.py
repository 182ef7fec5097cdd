"""Explains why a source differs from the framework that it was exported from."""

import itertools

from lstmconv.hints import Option
from lstmconv.ir import Array
from lstmconv.ops import Gru, Recurrent
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.comparator import Sample
from lstmconv.verification.diagnose.diagnosis import first_failure, run_distance
from lstmconv.verification.diagnose.hypotheses import hypotheses
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.sizing import cost
from lstmconv.verification.result import Diagnosis
from lstmconv.verification.runner import execute

_MAX_SECONDS = 20
_REPRODUCED = 0.02
"""A mistake explains the difference if undoing it leaves no more than this share."""


def diagnose_export(
    result: ComparisonResult, is_resized: bool
) -> tuple[Diagnosis, dict[str, Array] | None]:
    """Return the diagnosis of a source that failed, and the inputs that show the failure."""
    comparison, sample = result.comparison, first_failure(result)
    if not sample:
        summary = "nothing was compared: rounding alone changes the outputs too much"
        return Diagnosis(summary=summary, kind="not-compared"), None
    pairing, probe, found = comparison.pairing, sample.trial.probe, sample.trial.found
    output = pairing.outputs[sample.output][0].port.name
    if isinstance(found, str):
        what = f"it does not run: {found}"
    elif sample.found is None:
        shape = list(found[sample.call][sample.output].shape)
        what = f"output {output!r} has shape {shape}, not {list(sample.expected.shape)}"
    else:
        what = f"output {output!r} is off by {sample.error.max():.3g}"
    layer, cause = _mistake(result, sample) or _usual_cause(result, is_resized)
    name = comparison.other.tested.name
    subject = f"{name}, at the new sizes," if is_resized else f"the source {name} itself"
    diagnosis = Diagnosis(
        summary=f"{subject} differs from the framework: {what}",
        kind="source-differs",
        probe=probe.name,
        call=sample.call,
        output=output,
        layer=layer,
        cause=cause,
    )
    inputs = replay.to_arrays(pairing.reference, probe, sample.call + 1, pairing.state_inputs)
    return diagnosis, inputs


def _mistake(result: ComparisonResult, sample: Sample) -> tuple[str | None, str] | None:
    """Find a change to the source's layers that makes it give what the framework gives."""
    comparison, trial = result.comparison, sample.trial
    model, sequence = comparison.pairing.reference, comparison.pairing.reference_calls(trial.probe)
    sequence = sequence | {"calls": sequence["calls"][: sample.call + 1]}
    expected = trial.expected[: sample.call + 1]
    limit = _REPRODUCED * run_distance(expected, trial.found)
    layers = model.graph.find(Recurrent)
    groups = [layers] + [[layer] for layer in layers] * (len(layers) > 1)
    trials = ((group, *each) for group in groups for each in hypotheses(model, group))
    seconds = cost(model, trial.probe.calls[0]) * (len(expected) + 10)
    for group, text, changed in itertools.islice(trials, int(_MAX_SECONDS / (seconds or 1))):
        if run_distance(expected, comparison.real(execute(changed, sequence), 0)) <= limit:
            names = ", ".join(layer.place for layer in group)
            return names, f"the framework gives what the source would {text}"
    return None


def _usual_cause(result: ComparisonResult, is_resized: bool) -> tuple[str | None, str]:
    graph = result.comparison.pairing.reference.graph
    # The two biases of such a GRU are summed on reading, so the other form cannot be tried.
    if early := [node.place for node in graph.find(Gru) if not node.op.reset_after]:
        return ", ".join(early), (
            "the likely cause is the reset gate, which the file applies before the recurrent "
            "product (linear_before_reset=0); PyTorch, and Keras by default, apply it after"
        )
    if is_resized:
        return None, (
            "the file may not show how the network changes with its sizes, as with an adaptive "
            f"pool; export it at these sizes, or check {Option('assume')}"
        )
    return None, (
        "no simple mistake explains it; check that the weights are the same, and that dropout and "
        "batch normalization were in evaluation mode both times"
    )
