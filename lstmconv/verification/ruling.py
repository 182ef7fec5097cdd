"""Choosing the rule that fits two models and the user's settings, and applying it."""

import math
from dataclasses import dataclass, replace

from lstmconv.ops.quantized import rounds
from lstmconv.verification.legs import execute
from lstmconv.verification.measure import Finding, Judge, distance, snr_db
from lstmconv.verification.pairing import Pairing
from lstmconv.verification.ports import outputs_of
from lstmconv.verification.probes import real
from lstmconv.verification.result import Purpose
from lstmconv.verification.subject import Settings
from lstmconv.verification.tolerance import (
    FINE_SNR_DB,
    NOISE_MARGIN_DB,
    QUANTIZED_SNR_DB,
    Tolerance,
    coarser,
    default_tolerance,
)
from lstmconv.verification.trials import Comparison


@dataclass(frozen=True)
class Ruling:
    comparison: Comparison
    findings: list[Finding]
    exact: bool
    """The same arithmetic, inside the default tolerance."""

    @property
    def passed(self) -> bool:
        return bool(self.findings) and all(each.check.passed for each in self.findings)


def is_quantized(pairing: Pairing) -> bool:
    return rounds(pairing.reference.graph) or bool(coarser(pairing.other, pairing.reference))


def rule_on(comparison: Comparison, purpose: Purpose, settings: Settings) -> Ruling:
    pairing, judge = comparison.pairing, Judge(comparison, purpose)
    outputs = range(len(pairing.outputs) if comparison.trials else 0)
    losses = coarser(pairing.other, pairing.reference)
    default = default_tolerance(pairing.reference, pairing.other)
    quantized = is_quantized(pairing)
    strict = [judge.within(replace(default, shake=0) if quantized else default, k) for k in outputs]
    exact = not losses and all(finding.check.passed for finding in strict)
    findings = strict
    if settings.atol is not None or settings.rtol is not None:
        stated = Tolerance(
            default.atol if settings.atol is None else settings.atol,
            default.rtol if settings.rtol is None else settings.rtol,
        )
        findings = [judge.within(stated, k) for k in outputs]
    elif settings.min_snr is not None:
        findings = [judge.above(settings.min_snr, k) for k in outputs]
    elif quantized and not exact:
        most = QUANTIZED_SNR_DB if losses - {"float16"} else FINE_SNR_DB
        own = _own_snr_db(comparison) if rounds(pairing.reference.graph) else {}
        bounds = [min(most, own.get(k, math.inf) - NOISE_MARGIN_DB) for k in outputs]
        findings = [judge.above(max(bound, 0), k) for k, bound in enumerate(bounds)]
    elif judge.blind_probes and purpose == "gate":
        comparison.notes.append(
            "rounding alone changes the reference so much that parts of these probes were not "
            f"compared: {', '.join(sorted(judge.blind_probes))}"
        )
    return Ruling(comparison, findings, exact)


def _own_snr_db(comparison: Comparison) -> dict[int, float]:
    """For each output, how near a quantized reference comes to the same model in floats."""
    from lstmconv.passes.quantize import dequantized

    pairing = comparison.pairing
    twin = dequantized(pairing.reference)
    twins = {end.index: end for end in outputs_of(twin)}
    ideal = replace(
        pairing, reference=twin, outputs=[(twins[a.index], b) for a, b in pairing.outputs]
    )
    types = [value.type for value in pairing.reference.input_values]
    expected, errors = [], []
    for trial in comparison.trials:
        script = pairing.reference_script(trial.probe)
        calls = [list(map(real, call, types)) for call in script["calls"]]
        result = execute(twin, script | {"calls": calls})
        for ours, theirs in zip(trial.expected, [] if isinstance(result, str) else result):
            expected.append(ours)
            errors.append(list(map(distance, ours, ideal.real_outputs(theirs, 0))))
    return {k: snr_db(*pair) for k, pair in enumerate(zip(zip(*expected), zip(*errors)))}
