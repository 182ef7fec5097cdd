"""The whole of one verification: which runs are compared, and the verdict."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics, note_fields
from lstmconv.errors import Problem, UnsupportedError, UsageError
from lstmconv.executor import bind_sizes, real
from lstmconv.formats.arrays import save_arrays
from lstmconv.formats.samples import Batch, stacked
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array
from lstmconv.ops import Opaque
from lstmconv.passes.state.modes import with_all_state_hidden
from lstmconv.passes.stream.driver import Streamed
from lstmconv.verification import remarks
from lstmconv.verification.compare import overlap
from lstmconv.verification.compare.bounds import (
    ComparisonResult,
    is_quantized,
    judge,
)
from lstmconv.verification.compare.long_stream import long_stream
from lstmconv.verification.compare.matching import pair, pair_by_name
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.tolerance import precision_losses
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.given import GivenInputs
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator, Probe
from lstmconv.verification.inputs.sizing import affordable_calls, is_quick
from lstmconv.verification.matching.layers import layer_checks
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.result import Diagnosis, Purpose, Verdict, Verification
from lstmconv.verification.runner import Runner, runs

Screen = Callable[[Iterator[ComparisonResult]], bool]
"""Says whether to go on, given the results on the user's samples. It may skip the later ones."""

_MAX_EXECUTED_CALLS = 20
_INEXACT_TRANSFORM_DB = 50
_MAX_BACKGROUND_CALLS = 64
_MAX_BACKGROUND_CLIPS = 8


def check(
    reference: ModelUnderTest,
    other: ModelUnderTest,
    options: VerifyOptions,
    notes: Sequence[str] = (),
    screen: Screen | None = None,
) -> Verification:
    """Compare two models, and write the files that `options` names. `notes` go in the report.

    If `screen` rejects the first figures, nothing more is done and the verdict is `unchecked`.
    """
    with progress.step("Verifying"):
        verifier = _Verifier(reference, other, options)
        if screen and not verifier.passes(screen):
            return Verification()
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
        self.given = (
            None
            if options.inputs is None
            else GivenInputs(reference, options.inputs, options.labels)
        )
        self.diagnostics = Diagnostics()
        self.results: list[ComparisonResult] = []
        self.fallback_reasons: list[str] = []
        """These say why the executor stood in for a real runtime."""
        self.matched: MatchedModels | None = None
        self.branch_probes: list[Probe] = []

    @cached_property
    def _runner(self) -> Runner:
        """This runs the reference as the options changed it."""
        changed = self.reference.changed
        return Runner(self.reference, changed) if changed else self.source_runner

    @cached_property
    def _pairing(self) -> Pairing:
        model, feedback = self._runner.model, self._runner.recovered.state_pairs
        pairing = pair(model, self.other.model, feedback, self._starts, self.diagnostics)
        if not pairing.fault():
            remarks.on_pairing(pairing, self.other, self.options, self.diagnostics)
        return pairing

    @cached_property
    def _first(self) -> Comparison:
        return self._run(self._pairing, self._runner)

    @cached_property
    def _long(self) -> Comparison | None:
        first, pairing = self._first, self._pairing
        if not (self.given and first.trials and precision_losses(pairing)):
            return None
        batches = self.options.background
        further = (p for x in batches for p in GivenInputs(self.reference, [x]).probes(pairing))
        if not (probe := long_stream(first, further)):
            return None
        described = replace(pairing, call_description=", as one long stream,")
        comparison = replace(first, pairing=described, trials=[], background=[])
        comparison.run([probe], self._generator(pairing, self._runner))
        return comparison if comparison.trials else None

    def passes(self, screen: Screen) -> bool:
        def results() -> Iterator[ComparisonResult]:
            yield (first := judge(self._first, self.options, "gate", required=True))
            if self._long:
                judged = first.task.output if first.task else None
                options = replace(self.options, judged_output=judged)
                yield judge(self._long, options, "gate", required=True)

        return not self.given or bool(self._pairing.fault()) or screen(results())

    def decide(self) -> Verification:
        reference, pairing = self.reference, self._pairing
        if fault := pairing.fault():
            return self._verification("different", Diagnosis(summary=fault, kind="not-compared"))
        for tested in (each for each in (reference, self.other) if not each.runtime):
            why = "NNAPI has no runtime off Android" if tested.format else "there is no file"
            self.fallback_reasons.append(f"{why}, so only the executor ran {tested.name}")
            self.diagnostics.note("executor-used", self.fallback_reasons[-1])
        gate = self._judge(self._first, "gate")
        if gate.task:
            self.options = replace(self.options, judged_output=gate.task.output)
        if gate.passed and self._long:
            self.results.append(judge(self._long, self.options, "gate", required=True))
        if self.given and reference.streamed:  # whole sequences are compared at one length only
            self.given = replace(self.given, labels=None)
        if all(result.passed for result in self.gates):
            # A bound on quantization noise leaves room for a kernel to misread the file.
            is_rounded = self.other.model.graph.rounds or self.options.only_weights_rounded
            loose = is_rounded and not gate.exact
            self._against_executor(self.other_runner, gate, required=loose)
            if reference.streamed:
                self._against_whole(pairing, reference.streamed)
            elif reference.changed:
                self._against_source(pairing)
            else:
                self._against_executor(self.source_runner, gate, required=False)
            if self.options.expected is not None:
                self._against_framework(pairing)
        self._require_runtimes()
        return self._conclude()

    @property
    def gates(self) -> list[ComparisonResult]:
        return [result for result in self.results if result.comparator.purpose == "gate"]

    def _require_runtimes(self) -> None:
        if (reasons := dict.fromkeys(self.fallback_reasons)) and self.options.require_runtime:
            hint = Hint("leave {} out, to accept the executor", Option("require_runtime", True))
            raise UnsupportedError.of(Problem(why, hint=hint) for why in reasons)

    @cached_property
    def _starts(self) -> Mapping[str, Array]:
        """Give the initial value of each state that either model may take as an input."""
        source = self.reference.recovered
        starts = {port.name: source.initial_input(k) for k, port in enumerate(source.inputs)}
        known = {port.name for port in source.inputs}
        if self.reference.streamed or all(port.name in known for port in self.other.model.inputs):
            return starts
        hidden = with_all_state_hidden(source)
        states = zip(hidden.states, hidden.state_values)
        return starts | {
            s.name: real(s.initial, v.type) for s, (v, _) in states if s.name not in known
        }

    def _compare(self, pairing: Pairing, runner: Runner, purpose: Purpose) -> ComparisonResult:
        return self._judge(self._run(pairing, runner), purpose)

    def _generator(self, pairing: Pairing, runner: Runner) -> InputGenerator:
        return InputGenerator(
            runner.recovered,
            seed=self.options.seed,
            pinned=pairing.pinned,
            state_inputs=pairing.state_inputs,
            spans=pairing.spans,
        )

    def _run(self, pairing: Pairing, runner: Runner) -> Comparison:
        generator, given = self._generator(pairing, runner), self.given
        if given is None:
            probes = [generator.make(spec) for spec in generator.specs(is_quantized(pairing))]
        else:
            probes = given.probes(pairing)
        comparison = Comparison(
            pairing,
            runner,
            self.other_runner,
            self.diagnostics,
            source_also_fails=self._source_fails,
            fallback_reasons=self.fallback_reasons,
        )
        comparison.run(probes, generator)
        if self.options.background and comparison.trials:
            self._add_background(comparison, self.options.background)
        if given is not None and not comparison.trials:
            why = f"{self.reference.name} cannot run these inputs: {comparison.reference_failure}"
            raise UsageError(why, at=str(Option("inputs")))
        if 0 < len(comparison.trials) < len(probes):
            dropped = len(probes) - len(comparison.trials)
            self.diagnostics.note(
                "probes-dropped",
                f"{dropped} of {len(probes)} probes were dropped, because the reference could not "
                f"run them: {comparison.reference_failure}",
            )
        return comparison

    def _judge(self, comparison: Comparison, purpose: Purpose) -> ComparisonResult:
        pairing, runner = comparison.pairing, comparison.reference
        if is_first := not self.gates and bool(comparison.trials):
            self._match(comparison)
            if self.branch_probes and self.given is None:
                comparison.run(self.branch_probes, self._generator(pairing, runner))
        result = judge(comparison, self.options, purpose, purpose == "gate")
        can_retry = runner.runtime and runner.runtime.noise and not runner.precise
        if result.reference_is_noisy and not result.passed and can_retry:
            runner.precise = True
            text = f"{runner.name} was run again, with slower kernels that do not saturate"
            self.diagnostics.note("reference-noisy", text)
            return self._compare(pairing, runner, purpose)
        if not result.passed and runner.has_inexact_transform:
            text = (
                f"{runner.runtime} computes a Fourier transform of {runner.tested.name} inexactly"
            )
            self.diagnostics.note("reference-noisy", f"{text}, so the executor's results were used")
            self._against_executor(runner, result, required=True)
            runner.runtime = None
            return self._compare(pairing, runner, purpose)
        if is_first and self.matched and result.passed:
            result = self.matched.confirmed(result)
        if purpose == "gate":
            remarks.on_comparison(result, self.diagnostics)
        self.results.append(result)
        return result

    def _add_background(self, comparison: Comparison, batches: Sequence[Batch]) -> None:
        most = _MAX_BACKGROUND_CLIPS if self.reference.streamed else _MAX_BACKGROUND_CALLS
        calls = (dict(zip(batch, call)) for batch in batches for call in zip(*batch.values()))
        some = GivenInputs(self.reference, stacked(itertools.islice(calls, most)))
        sequences = [*map(comparison.pairing.reference_calls, some.probes(comparison.pairing))]
        for run in comparison.reference.run(sequences) if sequences else ():
            results = comparison.real(run, 0)
            comparison.background += [] if isinstance(results, str) else [results]

    def _source_fails(self) -> bool:
        return not self.source_runner.runtime or not runs(self.reference)

    def _match(self, comparison: Comparison) -> None:
        with progress.step("Matching the graphs"):
            self.matched = MatchedModels(comparison, self.options)
            self.branch_probes, missed = self.matched.branch_probes()
        remarks.on_branches(missed, self.diagnostics)
        differs = any(not each.is_noisy for each in self.matched.match.differences)
        self.options = replace(
            self.options,
            graphs_differ=differs,
            only_weights_rounded=self.matched.only_rounds_weights,
        )
        comparison.graphs_match = not self.matched.match.differences

    def _through(self, gate: Pairing, runner: Runner) -> Pairing:
        """Pair a form of the source with the other model, by way of the changed source."""
        feedback = runner.recovered.state_pairs
        named = pair_by_name(runner.model, gate.reference, feedback, self._starts)
        inputs = {a.index: b for a, b in gate.inputs}
        outputs = {a.index: b for a, b in gate.outputs}
        return replace(
            named,
            other=gate.other,
            inputs=[(a, inputs[b.index]) for a, b in named.inputs],
            outputs=[(a, outputs[b.index]) for a, b in named.outputs],
            ports_changed=True,
        )

    def _against_whole(self, gate: Pairing, streamed: Streamed) -> None:
        """The source runs whole sequences. The executor stands in where it cannot take them."""
        source = self._through(gate, self.source_runner)
        length = overlap.min_test_length(streamed)
        length = max(map(streamed.length, self.given.clips(streamed))) if self.given else length
        own, source_was_compared = overlap.source_length(source, streamed, length), False
        if own and (own == length or not self.given) and not self.reference.approximated_by:
            joined = overlap.stream_pairing(source, gate, streamed, own)
            source_was_compared = len(joined.outputs) == len(source.outputs)
            if joined.outputs:
                self._compare(joined, self.source_runner, "gate")
        if not source_was_compared or own < length:
            runner = Runner(self.reference, streamed.whole)
            joined = overlap.stream_pairing(self._through(gate, runner), gate, streamed, length)
            if not joined.outputs:
                why = f"the clips end before the stream's delay of {streamed.delay} steps does"
                raise UsageError(why, at=str(Option("inputs")), hint="longer clips")
            self._compare(joined, runner, "gate")
        if not source_was_compared:
            text = (
                f"{self.reference.name} does not return every step of the stream at this length, "
                "so the stream was compared with the executor, and the executor with that file"
            )
            self.diagnostics.note("reference-changed", text)
            self._against_executor(self.source_runner, None, required=True)

    def _against_source(self, gate: Pairing) -> None:
        """Options were applied to the IR, so the source's own file is compared as well."""
        reference, given = self.reference, self.given
        pairing = self._through(gate, self.source_runner)
        symbolic_model = None if reference.approximated_by or given else reference.symbolic_model
        if shared := symbolic_model and overlap.resize_pairing(pairing, gate, symbolic_model):
            self._compare(shared, self.source_runner, "gate")
        drifts = reference.approximated_by and not is_quantized(gate)
        # Arrays for an axis that became dynamic may have a size that the source does not take.
        if not pairing.fault() and not (
            given and reference.symbolic_model and not given.fits(pairing)
        ):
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

    def _against_framework(self, gate: Pairing) -> None:
        """A target that is called in another way than the source is checked through that."""
        from lstmconv.verification.framework import Framework

        framework = Framework(self.reference, self.options)
        # The task compares the two files, and says nothing of the export before them.
        unjudged = Framework(self.reference, replace(self.options, judged_output=None))
        source = unjudged.compare_source(self.source_runner, self.diagnostics)
        self.results.append(source)
        if source.passed and not self.reference.streamed and not framework.model.states:
            pairing = self._through(gate, Runner(self.reference, framework.model))
            if not pairing.spare_inputs[0]:
                self.results.append(framework.compare(pairing, self.other_runner, self.diagnostics))

    def _against_executor(
        self, runner: Runner, gate: ComparisonResult | None, required: bool
    ) -> None:
        """Check that a file computes on its runtime what lstmconv reads in it."""
        if not runner.runtime or runner.model.graph.find(Opaque):
            return
        pairing = pair_by_name(runner.model, runner.model, {}, {})
        generator = InputGenerator(runner.model, seed=self.options.seed)
        # The user's inputs may leave out a branch.
        branches = self.branch_probes if self.given else []
        if gate:
            probes = [
                self._on_runner(runner, gate, p)
                for p in (gate.comparison.trials[0].probe, *branches)
            ]
        else:
            probes = [generator.make(TYPICAL)]
        if not required and not is_quick(runner.model, probes[0].calls[0]):
            return
        comparison = Comparison(
            pairing,
            runner,
            runner.executed(),
            self.diagnostics,
            fallback_reasons=self.fallback_reasons,
        )
        comparison.run(probes, generator)
        if runner.runtime and comparison.trials:
            least_db = _INEXACT_TRANSFORM_DB if runner.has_inexact_transform else None
            result = judge(comparison, VerifyOptions(min_snr=least_db), "executor", required)
            self.results.append(result)
            if not required and not result.passed:
                self.diagnostics.note(
                    "executor-disagrees",
                    f"the executor and {runner.runtime} disagree on {runner.tested.name}",
                )

    def _on_runner(self, runner: Runner, gate: ComparisonResult, probe: Probe) -> Probe:
        """Return the first calls that a probe of the gate makes on one of its runners."""
        pairing = gate.comparison.pairing
        sequence = pairing.other_calls if runner is self.other_runner else pairing.reference_calls
        probe = replace(probe, calls=probe.calls[:_MAX_EXECUTED_CALLS])
        calls = [list(call) for call in sequence(probe)["calls"][:_MAX_EXECUTED_CALLS]]
        most = affordable_calls(runner.model.graph, bind_sizes(runner.model, calls[0]))
        del calls[max(1, most) :]
        return replace(probe, calls=calls, streams=False, spec=None, samples=0, labels=None)

    def _conclude(self) -> Verification:
        failures = (each for each in self.results if each.required and not each.passed)
        if failed := next(failures, None):
            outputs_pass = not any(each.failure for each in failed.output_results)
            if failed.task and failed.task.shortfall and outputs_pass:
                worse = Diagnosis(
                    summary=str(failed.task), kind="task-worse", output=failed.task.output
                )
                return replace(self._verification("different", worse), task=failed.task)
            from lstmconv.verification.diagnose.diagnosis import diagnose
            from lstmconv.verification.diagnose.export import diagnose_export

            if (
                failed.comparator.purpose == "expected"
                and failed.comparison.other is not self.other_runner
            ):
                diagnosis, inputs = diagnose_export(failed, bool(self.reference.symbolic_model))
            else:
                matched = self.matched if failed is self.gates[0] else None
                diagnosis, inputs = diagnose(failed, matched)
            return replace(self._verification("different", diagnosis), failing_inputs=inputs)
        differences = self.matched.match.differences if self.matched else []
        if self.matched and self.matched.is_inconclusive:
            from lstmconv.verification.diagnose.diagnosis import diagnose_unconfirmed

            return self._verification("inconclusive", diagnose_unconfirmed(self.matched))
        own = (gate for gate in self.gates if gate.comparison.other is self.other_runner)
        exact = not (differences or self.reference.approximated_by) and all(g.exact for g in own)
        return self._verification("equivalent" if exact else "within-bound")

    def _verification(self, verdict: Verdict, diagnosis: Diagnosis | None = None) -> Verification:
        layers, parameters_match = layer_checks(self.matched) if self.matched else ((), False)
        if match := self.matched and not diagnosis and self.matched.match:
            remarks.on_match(match, self.diagnostics)
        return Verification(
            verdict=verdict,
            layers=layers,
            parameters_match=parameters_match and not diagnosis,
            regions=match.agreeing_regions if match else None,
            **note_fields(self.diagnostics),
            checks=tuple(each.check for result in self.results for each in result.output_results),
            diagnosis=diagnosis,
            task=next((each.task for each in self.results if each.task), None),
            reference_bytes=self.reference.size,
            other_bytes=self.other.size,
            arena_bytes=self.other_runner.arena_bytes,
        )
