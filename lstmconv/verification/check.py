"""The whole of one verification: which runs are compared, and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.executor import bind_sizes
from lstmconv.formats.arrays import save_arrays
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Opaque
from lstmconv.passes.state.modes import initial_values, state_pairs
from lstmconv.verification.compare.bounds import ComparisonResult, is_quantized, judge
from lstmconv.verification.compare.matching import pair, pair_by_name
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator, Probe, real
from lstmconv.verification.inputs.sizing import affordable_calls
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.result import Diagnosis, Purpose, Verdict, Verification
from lstmconv.verification.runner import Runner

_MAX_EXECUTED_CALLS = 20


def check(
    reference: ModelUnderTest,
    other: ModelUnderTest,
    options: VerifyOptions,
    notes: Sequence[str] = (),
) -> Verification:
    """Compare two models, and write the files that `options` names. `notes` go in the report."""
    with progress.step("Verifying"):
        verifier = _Verifier(reference, other, options)
        verification = verifier.decide()
    if options.save_inputs and verification.failing_inputs is not None:
        save_arrays(verification.failing_inputs, options.save_inputs)
    if options.report:
        from lstmconv.verification.report.page import write_report

        write_report(options.report, verification, reference, other, verifier.results, notes)
    return verification


class _Verifier:
    def __init__(
        self, reference: ModelUnderTest, other: ModelUnderTest, options: VerifyOptions
    ) -> None:
        self.reference, self.other, self.options = reference, other, options
        self.source_runner, self.other_runner = Runner.real(reference), Runner.real(other)
        self.diagnostics = Diagnostics()
        self.results: list[ComparisonResult] = []

    def decide(self) -> Verification:
        reference = self.reference
        runner = Runner(reference, reference.changed) if reference.changed else self.source_runner
        feedback = self._feedback(runner.recovered)
        pairing = pair(runner.model, self.other.model, feedback, self._starts, self.diagnostics)
        if fault := pairing.fault():
            return self._verification("different", Diagnosis(summary=fault))
        self._describe(pairing)
        gate = self._compare(pairing, runner, "gate")
        if gate.passed:
            # A bound on quantization noise leaves room for a kernel to misread the file.
            loose = self.other.model.graph.rounds and not gate.exact
            self._against_executor(self.other_runner, gate, required=loose)
            if reference.changed:
                self._against_source(pairing)
            else:
                self._against_executor(self.source_runner, gate, required=False)
        return self._conclude()

    def _feedback(self, model: Model) -> dict[int, int]:
        named = {
            source: sink
            for source, sink in self.reference.state_pairs.items()
            if any(port.answers_to(source) for port in model.inputs)
            and any(port.answers_to(sink) for port in model.outputs)
        }
        return state_pairs(model, named)

    @cached_property
    def _starts(self) -> Mapping[str, Array]:
        known = {port.name for port in self.reference.model.inputs}
        if all(port.name in known for port in self.other.model.inputs):
            return {}
        found = initial_values(self.reference.recovered).items()
        return {
            name: real(start, value.type) for name, (value, start) in found if name not in known
        }

    def _describe(self, pairing: Pairing) -> None:
        name = self.other.name
        exposed = set(pairing.exposed.values())
        ignored = [str(ref) for ref in pairing.spare_outputs[1] if ref.index not in exposed]
        pinned = [f"{symbol} = {size}" for symbol, size in pairing.pinned.items()]
        if ignored:
            self.diagnostics.note(
                "outputs-not-compared",
                f"only {name} has these outputs, so they were not compared: {', '.join(ignored)}",
            )
        if pinned:
            self.diagnostics.note(
                "sizes-pinned", f"{name} fixes dynamic axes, so only {', '.join(pinned)} was tried"
            )
        if pairing.reference.states and not pairing.carries:
            self.diagnostics.note(
                "state-reset", f"{name} keeps no state, so the reference was reset before each call"
            )
        for tested in (self.reference, self.other):
            if not tested.format or not tested.format.runtime_for(tested.profile):
                why = "NNAPI has no runtime off Android" if tested.format else "there is no file"
                self.diagnostics.note(
                    "executor-used", f"{why}, so only the executor ran {tested.name}"
                )
        if is_quantized(pairing) and self.options.inputs is None:
            self.diagnostics.note(
                "random-inputs",
                f"quantization was judged on random inputs; {Option('inputs')} gives real ones",
            )

    def _compare(self, pairing: Pairing, runner: Runner, purpose: Purpose) -> ComparisonResult:
        state, given = pairing.state_inputs, self.options.inputs
        generator = InputGenerator(
            runner.recovered,
            seed=self.options.seed,
            pinned=pairing.pinned,
            state_inputs=state,
            spans=pairing.spans,
        )
        if given is None:
            probes = [generator.make(spec) for spec in generator.specs(is_quantized(pairing))]
        else:
            usable = self._usable(given, pairing.reference)
            probes = [replay.from_arrays(pairing.reference, usable, state, pairing.pinned)]
        comparison = Comparison(pairing, runner, self.other_runner, self.diagnostics)
        comparison.run(probes, generator)
        if given is not None and not comparison.trials:
            why = f"{self.reference.name} cannot run these inputs: {comparison.obstacle}"
            raise UsageError(why, at=str(Option("inputs")))
        if 0 < len(comparison.trials) < len(probes):
            dropped = len(probes) - len(comparison.trials)
            self.diagnostics.note(
                "probes-dropped",
                f"{dropped} of {len(probes)} probes were dropped, because the reference could not "
                f"run them: {comparison.obstacle}",
            )
        self.results.append(judge(comparison, self.options, purpose, purpose == "gate"))
        return self.results[-1]

    def _usable(self, arrays: Mapping[str, Array], model: Model) -> dict[str, Array]:
        """Without the inputs that options added to this model, or took from it."""
        reference = self.reference
        ports = (*reference.model.inputs, *(reference.changed or model).inputs)
        absent = [port for port in ports if port not in model.inputs]
        return {
            name: array
            for name, array in arrays.items()
            if name not in reference.constants and not any(p.answers_to(name) for p in absent)
        }

    def _against_source(self, gate: Pairing) -> None:
        """Options were applied to the IR, so the source's own file is heard as well."""
        reference = self.reference
        feedback = self._feedback(reference.recovered)
        named = pair_by_name(reference.model, gate.reference, feedback, self._starts)
        inputs = {a.index: b for a, b in gate.inputs}
        outputs = {a.index: b for a, b in gate.outputs}
        pairing = replace(
            named,
            other=gate.other,
            inputs=[(a, inputs[b.index]) for a, b in named.inputs],
            outputs=[(a, outputs[b.index]) for a, b in named.outputs],
            restated=True,
        )
        drifts = reference.approximated_by and not is_quantized(gate)
        if not pairing.fault():
            purpose: Purpose = "drift" if reference.approximated_by else "gate"
            result = self._compare(pairing, self.source_runner, purpose)
            if drifts and result.output_results:
                drift = max(
                    output_result.check.max_error for output_result in result.output_results
                )
                moved = f"by up to {drift:.3g}" if not result.passed else "on none of the probes"
                self.diagnostics.note(
                    "drift", f"{reference.approximated_by} changed the outputs {moved}"
                )
            if purpose == "gate":
                return
        self._against_executor(self.source_runner, None, required=True)

    def _against_executor(
        self, runner: Runner, gate: ComparisonResult | None, required: bool
    ) -> None:
        """Whether a file computes on its runtime what lstmconv reads in it."""
        if not runner.runtime or runner.model.graph.find(Opaque):
            return
        pairing = pair_by_name(runner.model, runner.model, {}, {})
        generator = InputGenerator(runner.model, seed=self.options.seed)
        probe = self._first_probe(runner, gate) if gate else generator.make(TYPICAL)
        comparison = Comparison(pairing, runner, runner.executed(), self.diagnostics)
        comparison.run([probe], generator)
        if runner.runtime and comparison.trials:
            result = judge(comparison, VerifyOptions(), "executor", required)
            self.results.append(result)
            if not required and not result.passed:
                self.diagnostics.note(
                    "executor-disagrees",
                    f"the executor and {runner.runtime} disagree on {runner.tested.name}",
                )

    def _first_probe(self, runner: Runner, gate: ComparisonResult) -> Probe:
        pairing, probe = gate.comparison.pairing, gate.comparison.trials[0].probe
        sequence = pairing.other_calls if runner is self.other_runner else pairing.reference_calls
        calls = [list(call) for call in sequence(probe)["calls"][:_MAX_EXECUTED_CALLS]]
        del calls[
            max(1, affordable_calls(runner.model.graph, bind_sizes(runner.model, calls[0]))) :
        ]
        return replace(probe, calls=calls, streams=False, spec=None)

    def _conclude(self) -> Verification:
        gates = [result for result in self.results if result.required]
        if failed := next((result for result in gates if not result.passed), None):
            from lstmconv.verification.diagnose.diagnosis import diagnose

            diagnosis, inputs = diagnose(failed)
            return replace(self._verification("different", diagnosis), failing_inputs=inputs)
        exact = not self.reference.approximated_by and all(
            result.exact for result in gates if result.comparison.other is self.other_runner
        )
        return self._verification("equivalent" if exact else "within-bound")

    def _verification(self, verdict: Verdict, diagnosis: Diagnosis | None = None) -> Verification:
        return Verification(
            verdict=verdict,
            notes=self.diagnostics.texts,
            checks=tuple(each.check for result in self.results for each in result.output_results),
            diagnosis=diagnosis,
            reference_bytes=self.reference.size,
            other_bytes=self.other.size,
            arena_bytes=self.other_runner.arena_bytes,
        )
