"""Run the probes on both models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import RuntimeCrashError
from lstmconv.ir import Array
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.signal import Signal
from lstmconv.verification.inputs.probes import InputGenerator, Probe
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.runner import Runner

_OVERFLOW_MARGIN = 64
_MAX_POSITIVE = 1e15


@dataclass(frozen=True, eq=False)
class Trial:
    """One probe's results as real numbers, by call and then by paired output."""

    probe: Probe
    expected: Outputs
    found: Outputs | str
    """This holds the other model's results, or why it could not run the probe."""


@dataclass
class Comparison:
    """Two runners that should agree. The executor replaces a runtime that cannot run its file."""

    pairing: Pairing
    reference: Runner
    other: Runner
    diagnostics: Diagnostics
    trials: list[Trial] = field(default_factory=list)
    reference_failure: str = ""
    """Why the reference could not run a probe."""
    background: list[Outputs] = field(default_factory=list)
    """Further results of the reference, which only show how much its outputs vary."""
    source_also_fails: Callable[[], bool] = lambda: False
    """Returns whether the source's own file cannot be run either."""
    fallback_reasons: list[str] = field(default_factory=list)
    """Says, for each runtime that the executor replaced, why it did."""
    graphs_match: bool = False

    def run(self, probes: Sequence[Probe], generator: InputGenerator) -> None:
        try:
            accepted = self._run_reference(probes, generator)
        except RuntimeCrashError as error:
            accepted, self.reference_failure = [], error.problems[0].why
        if not accepted and not self.trials and self.reference.runtime:
            self._fall_back(self.reference, self.reference_failure)
            accepted = self._run_reference(probes, generator)
        sequences = [self.pairing.other_calls(probe) for probe, _ in accepted]
        results = self.other.run(sequences) if sequences else []
        refusals = [result for result in results if isinstance(result, str)]
        refused = self.other.runtime and not self.trials and len(refusals) == len(results) > 0
        if refused and self._is_runtime_limitation(refusals[0]):
            self._fall_back(self.other, refusals[0])
            results = self.other.run(sequences)
        self.trials += [
            Trial(probe, expected, self.real(result, 1))
            for (probe, expected), result in zip(accepted, results)
            # At the edges of its sizes a call may fail, as long as it gives no other numbers.
            if not (isinstance(result, str) and probe.spec and probe.spec.sizes)
        ]

    def signal(self, output: int) -> Signal:
        runs = (*(trial.expected for trial in self.trials), *self.background)
        shape = self.pairing.outputs[output][0].type.shape
        return Signal.of((block for run in runs for block in run.blocks(output)), shape)

    def _is_runtime_limitation(self, refusal: str) -> bool:
        if self.other.lacks_float64(refusal):
            return self.source_also_fails()
        return bool(self.other.known_gap(refusal))

    def real(self, result: Outputs | str, side: int) -> Outputs | str:
        return result if isinstance(result, str) else self.pairing.results(result, side)

    def _run_reference(
        self, probes: Sequence[Probe], generator: InputGenerator
    ) -> list[tuple[Probe, Outputs]]:
        """Run the reference. A probe that it fails on is retried with milder values, or dropped."""
        accepted = []
        while probes and not self.reference.refusal:
            results = self.reference.run([self.pairing.reference_calls(each) for each in probes])
            retries = []
            for probe, result in zip(probes, results):
                milder = probe.spec and probe.spec.milder()
                if reference_failure := _unusable_reason(result, last_chance=not milder):
                    self.reference_failure = reference_failure
                    retries += [generator.make(milder)] if milder else []
                elif not isinstance(real := self.real(result, 0), str):
                    accepted.append((probe, real))
            probes = retries
        return accepted

    def _fall_back(self, runner: Runner, why: str) -> None:
        reason = (
            f"{runner.runtime} could not run {runner.tested.name}, so the executor stood in "
            f"for it: {runner.known_gap(why) or why}"
        )
        self.fallback_reasons.append(reason)
        self.diagnostics.note("executor-used", reason)
        runner.runtime, runner.refusal = None, ""


def _unusable_reason(result: Outputs | str, last_chance: bool) -> str | None:
    if isinstance(result, str):
        return result

    def floats() -> Iterator[Array]:
        return (x for k in range(len(result[0])) for x in result.blocks(k) if x.dtype.kind == "f")

    if any(np.isnan(array).any() for array in floats()):
        return "it gives NaN"
    # Infinities that even the mildest probe gives belong to the model, as in a masked score.
    return "it overflows" if not last_chance and any(map(_overflows, floats())) else None


def _overflows(array: Array) -> bool:
    """Return whether any value is huge. Masks use large negative ones, so those get more room."""
    limit = float(np.finfo(array.dtype).max) / _OVERFLOW_MARGIN
    return bool(((array < -limit) | (array > min(limit, _MAX_POSITIVE))).any())
