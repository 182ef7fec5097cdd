"""The whole of one verification: which runs are compared, and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError, UsageError
from lstmconv.executor import bind_sizes
from lstmconv.formats.arrays import save_arrays
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Opaque
from lstmconv.passes.state.modes import initial_values, state_pairs
from lstmconv.passes.stream.driver import Streamed
from lstmconv.verification import remarks
from lstmconv.verification.compare import overlap
from lstmconv.verification.compare.bounds import ComparisonResult, is_quantized, judge
from lstmconv.verification.compare.matching import pair, pair_by_name
from lstmconv.verification.compare.pairing import ZERO, Pairing
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator, Probe, real
from lstmconv.verification.inputs.sizing import affordable_calls, is_quick
from lstmconv.verification.layers.evidence import failure_by_trace
from lstmconv.verification.layers.review import Review
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.result import Diagnosis, Purpose, Verdict, Verification
from lstmconv.verification.runner import Runner, runs

_MAX_EXECUTED_CALLS = 20
_MAX_BACKGROUND_CALLS = 64
_MAX_BACKGROUND_CLIPS = 8
_STREAMED_STEPS = 48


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
        self.review: Review | None = None

    def decide(self) -> Verification:
        reference = self.reference
        runner = Runner(reference, reference.changed) if reference.changed else self.source_runner
        feedback = self._feedback(runner.recovered)
        pairing = pair(runner.model, self.other.model, feedback, self._starts, self.diagnostics)
        if fault := pairing.fault():
            return self._verification("different", Diagnosis(summary=fault, kind="not-compared"))
        remarks.on_pairing(pairing, self.reference, self.other, self.options, self.diagnostics)
        gate = self._compare(pairing, runner, "gate")
        if gate.passed:
            # A bound on quantization noise leaves room for a kernel to misread the file.
            loose = self.other.model.graph.rounds and not gate.exact
            self._against_executor(self.other_runner, gate, required=loose)
            if reference.streamed:
                self._against_whole(pairing, reference.streamed)
            elif reference.changed:
                self._against_source(pairing)
            else:
                self._against_executor(self.source_runner, gate, required=False)
        self._require_runtimes()
        return self._conclude()

    def _require_runtimes(self) -> None:
        reasons = [note.text for note in self.diagnostics if note.code == "executor-used"]
        if reasons and self.options.require_runtime:
            hint = Hint("leave {} out, to accept the executor", Option("require_runtime", True))
            raise UnsupportedError.of(Problem(why, hint=hint) for why in reasons)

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
            probes = self._given(pairing, given)
        comparison = Comparison(
            pairing, runner, self.other_runner, self.diagnostics, has_same_gap=self._source_fails
        )
        comparison.run(probes, generator)
        if self.options.background and comparison.trials:
            some = {k: v[:_MAX_BACKGROUND_CALLS] for k, v in self.options.background.items()}
            played = runner.run(
                [pairing.reference_calls(p) for p in self._given(pairing, some)][
                    :_MAX_BACKGROUND_CLIPS
                ]
            )
            results = (comparison.real(run, 0) for run in played)
            comparison.background = [
                c for calls in results if not isinstance(calls, str) for c in calls
            ]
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
        result = judge(comparison, self.options, purpose, purpose == "gate")
        if not self.results and comparison.trials:
            result = self._reviewed(result, generator)
        if purpose == "gate":
            remarks.on_comparison(result, self.diagnostics)
        self.results.append(result)
        return result

    def _source_fails(self) -> bool:
        return not self.source_runner.runtime or not runs(self.reference)

    def _reviewed(self, result: ComparisonResult, generator: InputGenerator) -> ComparisonResult:
        """The result, once the probes that the models' insides call for have run too."""
        options, comparison = self.options, result.comparison
        self.review = review = Review(result, generator, options)
        if not result.passed:
            return result
        usual = len(comparison.trials)
        if aimed := review.probes():
            comparison.run(aimed, generator)
            if not review.rounds:  # or else the bound is for ordinary inputs
                result = judge(comparison, options, "gate", required=True)
        own_bound = (options.atol, options.rtol, options.min_snr) == (None, None, None)
        for trial in comparison.trials if review.leads and own_bound else ():
            result = failure_by_trace(result, review, trial) if result.passed else result
        if result.passed and review.rounds:
            del comparison.trials[usual:]
        return result

    def _given(self, pairing: Pairing, arrays: Mapping[str, Array]) -> list[Probe]:
        if streamed := self.reference.streamed:
            clips = self._clips(streamed, arrays)
            if isinstance(pairing, overlap.Joined):
                return [
                    overlap.as_probe(pairing, [clip], _clip_probe(streamed, clip)) for clip in clips
                ]
            return [
                overlap.as_probe(pairing, streamed.calls(clip), _clip_probe(streamed, clip))
                for clip in clips
            ]
        model = pairing.reference
        return [
            replay.from_arrays(
                model, self._usable(model, arrays), pairing.state_inputs, pairing.pinned
            )
        ]

    def _usable(self, model: Model, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Without the inputs that options added to this model, or took from it."""
        reference = self.reference
        ports = (*reference.model.inputs, *(reference.changed or model).inputs)
        absent = [port for port in ports if port not in model.inputs]
        return {
            name: array
            for name, array in arrays.items()
            if name not in reference.constants and not any(p.answers_to(name) for p in absent)
        }

    def _clips(self, streamed: Streamed, arrays: Mapping[str, Array]) -> list[dict[str, Array]]:
        state = dict.fromkeys(streamed.pairs, ZERO)
        return replay.clips(streamed, self._usable(streamed.whole, arrays), state)

    def _through(self, gate: Pairing, model: Model) -> Pairing:
        """A form of the source with the other model, by way of the source as it was changed."""
        named = pair_by_name(
            model,
            gate.reference,
            self._feedback(
                model if model is not self.reference.model else self.reference.recovered
            ),
            self._starts,
        )
        inputs = {a.index: b for a, b in gate.inputs}
        outputs = {a.index: b for a, b in gate.outputs}
        return replace(
            named,
            other=gate.other,
            inputs=[(a, inputs[b.index]) for a, b in named.inputs],
            outputs=[(a, outputs[b.index]) for a, b in named.outputs],
            restated=True,
        )

    def _against_whole(self, gate: Pairing, streamed: Streamed) -> None:
        """The source runs whole sequences. The executor stands in where it cannot take them."""
        source, whole = (self._through(gate, m) for m in (self.reference.model, streamed.whole))
        if self.options.inputs is None:
            length = overlap.telling_length(streamed, _STREAMED_STEPS)
        else:
            length = streamed.length(self._clips(streamed, self.options.inputs)[0])
        own = overlap.own_length(source, streamed, length)
        is_fed = own == length or (own and self.options.inputs is None)
        heard = (
            overlap.joined(source, gate, streamed, own)
            if is_fed and not self.reference.approximated_by
            else None
        )
        if heard and heard.outputs:
            self._compare(heard, self.source_runner, "gate")
        is_heard = heard and len(heard.outputs) == len(source.outputs)
        if not is_heard or own < length:
            self._compare(
                overlap.joined(whole, gate, streamed, length),
                Runner(self.reference, streamed.whole),
                "gate",
            )
        if not is_heard:
            text = (
                f"{self.reference.name} cannot give all that the stream is to match, so the "
                "executor ran the whole sequences, and was itself compared with that file"
            )
            self.diagnostics.note("reference-changed", text)
            self._against_executor(self.source_runner, None, required=True)

    def _against_source(self, gate: Pairing) -> None:
        """Options were applied to the IR, so the source's own file is heard as well."""
        reference = self.reference
        pairing = self._through(gate, reference.model)
        is_same = not reference.approximated_by and self.options.inputs is None
        shared = is_same and reference.freed and overlap.resized(pairing, gate, reference.freed)
        if shared:
            self._compare(shared, self.source_runner, "gate")
        drifts = reference.approximated_by and not is_quantized(gate)
        if not pairing.fault() and self._fits(pairing):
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

    def _fits(self, pairing: Pairing) -> bool:
        """Arrays for an axis that was freed may have a size that the source does not take."""
        try:
            if self.options.inputs is not None and self.reference.freed:
                self._given(pairing, self.options.inputs)
        except UsageError:
            return False
        return True

    def _against_executor(
        self, runner: Runner, gate: ComparisonResult | None, required: bool
    ) -> None:
        """Whether a file computes on its runtime what lstmconv reads in it."""
        if not runner.runtime or runner.model.graph.find(Opaque):
            return
        pairing = pair_by_name(runner.model, runner.model, {}, {})
        generator = InputGenerator(runner.model, seed=self.options.seed)
        probe = self._first_probe(runner, gate) if gate else generator.make(TYPICAL)
        if not required and not is_quick(runner.model, probe.calls[0]):
            return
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
        layers = self.review.checks() if self.review else ()
        if verdict != "different":
            remarks.on_layers(layers, self.diagnostics)
        return Verification(
            verdict=verdict,
            layers=layers,
            parameters_match=bool(
                self.review and verdict != "different" and self.review.parameters_match
            ),
            notes=self.diagnostics.texts,
            checks=tuple(each.check for result in self.results for each in result.output_results),
            diagnosis=diagnosis,
            reference_bytes=self.reference.size,
            other_bytes=self.other.size,
            arena_bytes=self.other_runner.arena_bytes,
        )


def _clip_probe(streamed: Streamed, clip: Mapping[str, Array]) -> Probe:
    return Probe("given inputs", [], True, streamed.length(clip))
