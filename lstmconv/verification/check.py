"""The whole of one verification: which legs are compared, and the verdict."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from lstmconv import progress
from lstmconv.errors import UsageError
from lstmconv.executor import bind_sizes
from lstmconv.formats.arrays import save_arrays
from lstmconv.ir import Array, Model
from lstmconv.ops.quantized import rounds
from lstmconv.passes.state.modes import initial_values, state_pairs
from lstmconv.verification.compare.bounds import Ruling, is_quantized, rule_on
from lstmconv.verification.compare.matching import pair, pair_by_name
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.probes import TYPICAL, Probe, Supply, real
from lstmconv.verification.inputs.sizing import affordable_calls
from lstmconv.verification.models import Settings, Subject
from lstmconv.verification.result import Diagnosis, Purpose, Verdict, Verification
from lstmconv.verification.runner import Leg

_MOST_EXECUTED_CALLS = 20


def check(
    reference: Subject, other: Subject, settings: Settings, notes: Sequence[str] = ()
) -> Verification:
    """Compare two models, and write the files that `settings` names. `notes` go in the report."""
    with progress.step("Verifying"):
        case = _Case(reference, other, settings)
        verification = case.decide()
    if settings.save_inputs and verification.failing_inputs is not None:
        save_arrays(verification.failing_inputs, settings.save_inputs)
    if settings.report:
        from lstmconv.verification.report.page import write_report

        write_report(settings.report, verification, reference, other, case.rulings, notes)
    return verification


class _Case:
    def __init__(self, reference: Subject, other: Subject, settings: Settings) -> None:
        self.reference, self.other, self.settings = reference, other, settings
        self.source_leg, self.other_leg = Leg.real(reference), Leg.real(other)
        self.notes: list[str] = []
        self.rulings: list[Ruling] = []

    def decide(self) -> Verification:
        reference = self.reference
        leg = Leg(reference, reference.changed) if reference.changed else self.source_leg
        feedback = self._feedback(leg.layered)
        pairing = pair(leg.model, self.other.model, feedback, self._starts, self.notes)
        if fault := pairing.fault():
            return self._verification("different", Diagnosis(summary=fault))
        self._describe(pairing)
        gate = self._compare(pairing, leg, "gate")
        if gate.passed:
            # A bound on quantization noise leaves room for a kernel to misread the file.
            loose = rounds(self.other.model.graph) and not gate.exact
            self._against_executor(self.other_leg, gate, required=loose)
            if reference.changed:
                self._against_source(pairing)
            else:
                self._against_executor(self.source_leg, gate, required=False)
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
        found = initial_values(self.reference.layered).items()
        return {
            name: real(start, value.type) for name, (value, start) in found if name not in known
        }

    def _describe(self, pairing: Pairing) -> None:
        name = self.other.name
        exposed = set(pairing.exposed.values())
        ignored = [str(end) for end in pairing.spare_outputs[1] if end.index not in exposed]
        pinned = [f"{symbol} = {size}" for symbol, size in pairing.pinned.items()]
        if ignored:
            self.notes.append(
                f"only {name} has these outputs, so they were not compared: {', '.join(ignored)}"
            )
        if pinned:
            self.notes.append(f"{name} fixes dynamic axes, so only {', '.join(pinned)} was tried")
        if pairing.reference.states and not pairing.carries:
            self.notes.append(f"{name} keeps no state, so the reference was reset before each call")
        for subject in (self.reference, self.other):
            if subject.format == "nnapi":
                why = "NNAPI has no runtime off Android"
                self.notes.append(f"{why}, so only the executor ran {subject.name}")
        if is_quantized(pairing) and self.settings.inputs is None:
            self.notes.append("quantization was judged on random inputs; --inputs gives real ones")

    def _compare(self, pairing: Pairing, leg: Leg, purpose: Purpose) -> Ruling:
        state, given = pairing.state_inputs, self.settings.inputs
        supply = Supply(
            leg.layered,
            seed=self.settings.seed,
            pinned=pairing.pinned,
            state_inputs=state,
            spans=pairing.spans,
        )
        if given is None:
            probes = [supply.make(recipe) for recipe in supply.recipes(is_quantized(pairing))]
        else:
            usable = self._usable(given, pairing.reference)
            probes = [replay.from_arrays(pairing.reference, usable, state, pairing.pinned)]
        comparison = Comparison(pairing, leg, self.other_leg, self.notes)
        comparison.run(probes, supply)
        if given is not None and not comparison.trials:
            why = f"{self.reference.name} cannot run these inputs: {comparison.obstacle}"
            raise UsageError(why, at="--inputs")
        if 0 < len(comparison.trials) < len(probes):
            dropped = len(probes) - len(comparison.trials)
            self.notes.append(
                f"{dropped} of {len(probes)} probes were dropped, because the reference could not "
                f"run them: {comparison.obstacle}"
            )
        self.rulings.append(rule_on(comparison, self.settings, purpose, purpose == "gate"))
        return self.rulings[-1]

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
        feedback = self._feedback(reference.layered)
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
            ruling = self._compare(pairing, self.source_leg, purpose)
            if drifts and ruling.findings:
                drift = max(finding.check.max_error for finding in ruling.findings)
                moved = f"by up to {drift:.3g}" if not ruling.passed else "on none of the probes"
                self.notes.append(f"{reference.approximated_by} changed the outputs {moved}")
            if purpose == "gate":
                return
        self._against_executor(self.source_leg, None, required=True)

    def _against_executor(self, leg: Leg, gate: Ruling | None, required: bool) -> None:
        """Whether a file computes on its runtime what lstmconv reads in it."""
        if not leg.runtime:
            return
        pairing = pair_by_name(leg.model, leg.model, {}, {})
        supply = Supply(leg.model, seed=self.settings.seed)
        probe = self._first_probe(leg, gate) if gate else supply.make(TYPICAL)
        comparison = Comparison(pairing, leg, leg.executed(), self.notes)
        comparison.run([probe], supply)
        if leg.runtime and comparison.trials:
            ruling = rule_on(comparison, Settings(), "executor", required)
            self.rulings.append(ruling)
            if not required and not ruling.passed:
                self.notes.append(f"the executor and {leg.runtime} disagree on {leg.subject.name}")

    def _first_probe(self, leg: Leg, gate: Ruling) -> Probe:
        pairing, probe = gate.comparison.pairing, gate.comparison.trials[0].probe
        script = pairing.other_script if leg is self.other_leg else pairing.reference_script
        calls = [list(call) for call in script(probe)["calls"][:_MOST_EXECUTED_CALLS]]
        del calls[max(1, affordable_calls(leg.model.graph, bind_sizes(leg.model, calls[0]))) :]
        return replace(probe, calls=calls, streams=False, recipe=None)

    def _conclude(self) -> Verification:
        gates = [ruling for ruling in self.rulings if ruling.required]
        if failed := next((ruling for ruling in gates if not ruling.passed), None):
            from lstmconv.verification.diagnose.diagnosis import diagnose

            diagnosis, inputs = diagnose(failed)
            return replace(self._verification("different", diagnosis), failing_inputs=inputs)
        exact = not self.reference.approximated_by and all(
            ruling.exact for ruling in gates if ruling.comparison.other is self.other_leg
        )
        return self._verification("equivalent" if exact else "within-bound")

    def _verification(self, verdict: Verdict, diagnosis: Diagnosis | None = None) -> Verification:
        return Verification(
            verdict=verdict,
            notes=tuple(dict.fromkeys(self.notes)),
            checks=tuple(each.check for ruling in self.rulings for each in ruling.findings),
            diagnosis=diagnosis,
            reference_bytes=self.reference.size,
            other_bytes=self.other.size,
            arena_bytes=self.other_leg.arena_bytes,
        )
