"""`--expected`: holds a source and its conversion to the outputs of the framework that made it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, located
from lstmconv.executor import Executor, bind_sizes
from lstmconv.formats.samples import Batch, as_calls
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.passes.quantize import dequantized
from lstmconv.passes.state.modes import stateless
from lstmconv.runtimes.protocol import CallSequence, run_calls
from lstmconv.verification.compare.bounds import ComparisonResult, is_quantized, judge
from lstmconv.verification.compare.matching import pair_by_name
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.given import GivenInputs
from lstmconv.verification.inputs.probes import InputGenerator, Probe
from lstmconv.verification.inputs.sizing import number
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.runner import Runner

Results = dict[int, Array]
"""These are the outputs that the framework gives for one call, by their positions in the model."""


@dataclass
class RecordedRunner(Runner):
    """Hands a comparison the results that the framework has given already."""

    results: Sequence[Outputs | str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.tested.name

    @property
    def runtime_name(self) -> str:
        return "framework"

    def run(self, sequences: Sequence[CallSequence]) -> list[Outputs | str]:
        return list(self.results)


class Framework:
    """Stands for the network as it was trained: the source's ports, in floats."""

    def __init__(self, reference: ModelUnderTest, options: VerifyOptions) -> None:
        self.reference, self.options = reference, options
        source = reference.as_trained or reference.recovered
        is_stateful = any(state.deliberate for state in source.states)
        self.model = dequantized(source if is_stateful else stateless(source))
        self.tested = ModelUnderTest(name="the framework", model=self.model, prepared=self.model)

    def compare_source(self, source_runner: Runner, diagnostics: Diagnostics) -> ComparisonResult:
        """The source runs on its own runtime, unless the options gave it other sizes."""
        model = self.reference.as_trained
        runner = Runner(self.reference, model) if model else source_runner
        starts = {
            port.name: self.model.initial_input(k) for k, port in enumerate(self.model.inputs)
        }
        pairing = pair_by_name(self.model, runner.model, self.model.state_pairs, starts)
        return self.compare(replace(pairing, ports_changed=True), runner, diagnostics)

    def compare(
        self, pairing: Pairing, other: Runner, diagnostics: Diagnostics
    ) -> ComparisonResult:
        generator = InputGenerator(
            self.model,
            seed=self.options.seed,
            pinned=pairing.pinned,
            state_inputs=pairing.state_inputs,
            spans=pairing.spans,
        )
        probes = self._given_probes(pairing)
        count = len(probes)
        if callable(function := self.options.expected):
            if not (probes and is_quantized(pairing)):  # whose bound is for the user's inputs
                probes += map(generator.make, generator.specs(is_quantized(pairing)))
            del probes[1 if self.model.states else len(probes) :]  # nothing can reset its state
        probes = [replace(probe, spec=None) for probe in probes]
        sequences = [pairing.reference_calls(probe) for probe in probes]
        if callable(function):
            call = _calling(function, self.model, diagnostics)
        else:
            call = _replaying(function or (), self.model, sequences)
        results, given = self._record(call, sequences)
        if any(len(probe.calls) > 1 and probe.streams for probe in probes[:count]):
            given.update(pairing.shared.values())  # only a paired output is fed back
        pairing = replace(pairing, outputs=[(a, b) for a, b in pairing.outputs if a.index in given])
        runner = RecordedRunner(self.tested, self.model, results=results)
        comparison = Comparison(pairing, runner, other, diagnostics)
        comparison.run(probes, generator)
        compared = {id(trial.probe) for trial in comparison.trials}
        lost = [result for p, result in zip(probes[:count], results) if id(p) not in compared]
        if lost or not compared:  # only a probe of our own may be passed over
            reason = lost[0] if lost and isinstance(lost[0], str) else comparison.reference_failure
            why = f"the framework gave no usable result: {reason}"
            hint = _HOW_IT_IS_CALLED if callable(function) else "leave those samples out"
            raise UsageError(why, at=str(Option("expected")), hint=hint)
        return judge(comparison, self.options, "expected", required=True)

    def _given_probes(self, pairing: Pairing) -> list[Probe]:
        """Make exactly the user's calls, on whole sequences even if the target is a stream."""
        batches = self.options.inputs or ()
        given = GivenInputs(replace(self.reference, streamed=None), batches)
        return [
            replace(probe, calls=probe.calls[:1]) if _repeats_one_call(batch, probe) else probe
            for batch, probe in zip(batches, given.probes(pairing))
        ]

    def _record(
        self, call: Callable[[Sequence[Array]], Results], sequences: Sequence[CallSequence]
    ) -> tuple[list[Outputs | str], set[int]]:
        """Return the results, and which outputs the framework gave. The executor adds others."""
        executor, names = Executor(self.model), [port.name for port in self.model.inputs]
        given: set[int] = set()

        def completed(arrays: Sequence[Array]) -> list[Array]:
            found = call(arrays)
            given.update(found)
            if len(found) < len(self.model.outputs):
                found = dict(enumerate(executor(dict(zip(names, arrays))).values())) | found
            return [found[k] for k in sorted(found)]

        results: list[Outputs | str] = []
        for sequence in sequences:
            try:
                results.append(Outputs(run_calls(sequence, completed, executor.reset)))
            except _FrameworkError as error:
                results.append(str(error))
        return results, given


_HOW_IT_IS_CALLED = "a function that takes the model's inputs in order, and returns its outputs"


class _FrameworkError(Exception):
    """The user's function failed, perhaps only on this probe."""


def _repeats_one_call(batch: Batch, probe: Probe) -> bool:
    """A single call is made twice, to show leftover state, and has only one expected result."""
    return (
        len(probe.calls) == 2
        and sum(x.size for x in batch.values()) <= sum(x.size for x in probe.calls[0])
        and all(np.array_equal(a, b, equal_nan=True) for a, b in zip(*probe.calls))
    )


def _replaying(
    batches: Sequence[Batch], model: Model, sequences: Sequence[CallSequence]
) -> Callable[[Sequence[Array]], Results]:
    """Cut the expected arrays into calls. Another shape is a difference, and not an error."""
    sizes = [bind_sizes(model, call) for sequence in sequences for call in sequence["calls"]]
    calls: list[Results] = []
    for batch in batches:
        at = sizes[min(len(calls), len(sizes) - 1)]
        stacks = {}
        for k, (port, value) in enumerate(zip(model.outputs, model.output_values)):
            if name := next(filter(port.answers_to, batch), None):
                stacks[k] = _stacked(name, batch[name], [number(dim, at) for dim in value.shape])
        calls += (dict(zip(stacks, arrays)) for arrays in zip(*stacks.values()))
    if len(calls) != len(sizes):
        why = f"these are the outputs of {len(calls)} calls, and the inputs make {len(sizes)}"
        raise UsageError(why, at=str(Option("expected")), hint="one result for each sample")
    pending = iter(calls)
    return lambda arrays: next(pending)


def _stacked(name: str, array: Array, shape: Sequence[int]) -> Array:
    try:
        return as_calls(name, array, tuple(shape), None)
    except UsageError:
        return array if array.ndim > len(shape) else array[None]


def _calling(
    function: Any, model: Model, diagnostics: Diagnostics
) -> Callable[[Sequence[Array]], Results]:
    """Call a PyTorch module, a Keras model or a plain function, each as it likes its inputs."""
    packages = {kind.__module__.partition(".")[0] for kind in type(function).__mro__}
    is_keras = not packages.isdisjoint({"keras", "tf_keras"})
    torch = sys.modules["torch"] if "torch" in packages and not is_keras else None

    def call(arrays: Sequence[Array]) -> Results:
        inputs = [torch.tensor(each) if torch else each.copy() for each in arrays]
        try:
            with torch.no_grad() if torch else nullcontext():
                returned = function(inputs) if is_keras and inputs[1:] else function(*inputs)
        except Exception as error:
            raise _FrameworkError(f"{type(error).__name__}: {error}") from error
        with located(str(Option("expected"))):
            return _by_position(returned, model, diagnostics)

    return call


def _by_position(returned: Any, model: Model, diagnostics: Diagnostics) -> Results:
    if isinstance(returned, Mapping):
        named = {k: n for k, p in enumerate(model.outputs) for n in returned if p.answers_to(n)}
        if named:
            for name in (name for name in returned if name not in named.values()):
                text = f"ignoring {name!r}, as the model has no such output"
                diagnostics.note("data-ignored", text)
            return {k: next(_arrays(returned[name])) for k, name in named.items()}
    arrays = list(_arrays(returned))
    if not 0 < len(arrays) <= len(model.outputs):
        listed = ", ".join(repr(port.name) for port in model.outputs)
        why = f"the function returns {len(arrays)} arrays, and the model's outputs are {listed}"
        raise UsageError(why, hint="a function that returns a dict of them by name")
    return dict(enumerate(arrays))


def _arrays(item: Any) -> Iterator[Array]:
    """Flatten nested results, such as PyTorch's `(y, (h, c))`."""
    if isinstance(item, Mapping | list | tuple):
        for each in item.values() if isinstance(item, Mapping) else item:
            yield from _arrays(each)
    elif item is not None:
        array = np.array(item.detach().cpu().numpy() if hasattr(item, "detach") else item)
        if array.dtype.kind in "OSUc":
            why = f"the function returns a {type(item).__name__} that is no array of real numbers"
            raise UsageError(why, hint=_HOW_IT_IS_CALLED)
        yield array
