"""Choosing the rule that fits two models and the user's options, and applying it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lstmconv.passes.quantize import dequantized
from lstmconv.verification.compare.comparator import Comparator, OutputResult
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.tolerance import (
    FLOAT16_SNR_DB,
    FLOOR_SNR_DB,
    KEPT_SNR_DB,
    NOISE_MARGIN_DB,
    QUANTIZED_SNR_DB,
    RANDOM_INPUTS_SNR_DB,
    SPARED_CALLS,
    Tolerance,
    coarser,
    default_tolerance,
)
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs.probes import real
from lstmconv.verification.models import VerifyOptions
from lstmconv.verification.result import Purpose
from lstmconv.verification.runner import Outputs, execute

_MAX_MEASURED_CALLS = 32
_NOISIER_DB = 3


@dataclass(frozen=True)
class ComparisonResult:
    comparator: Comparator
    output_results: list[OutputResult]
    required: bool
    exact: bool
    """The same arithmetic, inside the default tolerance."""

    @property
    def comparison(self) -> Comparison:
        return self.comparator.comparison

    @property
    def passed(self) -> bool:
        return bool(self.output_results) and _all_pass(self.output_results)


def is_quantized(pairing: Pairing) -> bool:
    return pairing.reference.graph.rounds or bool(coarser(pairing.other, pairing.reference))


def judge(
    comparison: Comparison, options: VerifyOptions, purpose: Purpose, required: bool
) -> ComparisonResult:
    pairing, comparator = comparison.pairing, Comparator(comparison, purpose, required)
    outputs = range(len(pairing.outputs) if comparison.trials else 0)
    default = default_tolerance(pairing.reference, pairing.other)
    quantized = is_quantized(pairing)
    usual = replace(default, perturbation=0) if quantized else default
    results = [comparator.within(usual, k) for k in outputs]
    formats = {runner.tested.format for runner in (comparison.reference, comparison.other)}
    same_kernels = len(formats) == 1 or not pairing.reference.graph.rounds
    exact = same_kernels and not coarser(pairing.other, pairing.reference) and _all_pass(results)
    if options.atol is not None or options.rtol is not None:
        stated = Tolerance(
            default.atol if options.atol is None else options.atol,
            default.rtol if options.rtol is None else options.rtol,
        )
        results = [comparator.within(stated, k) for k in outputs]
    elif options.min_snr is not None:
        results = [comparator.above(options.min_snr, k, strict=True) for k in outputs]
    elif quantized and not exact:
        most = least_snr_db(pairing, options)
        results = [comparator.above(most, k) for k in outputs]
        if pairing.reference.graph.rounds and not _all_pass(results):
            own = _own_bounds(comparison, purpose)
            results = [
                comparator.above(min(most, max(own[k], FLOOR_SNR_DB)), k, SPARED_CALLS)
                if results[k].failure
                else results[k]
                for k in outputs
            ]
    return ComparisonResult(comparator, results, required, exact)


def _all_pass(results: Iterable[OutputResult]) -> bool:
    return all(each.check.passed for each in results)


def least_snr_db(pairing: Pairing, options: VerifyOptions) -> float:
    losses = coarser(pairing.other, pairing.reference)
    if losses - {"float16"}:
        return RANDOM_INPUTS_SNR_DB if options.inputs is None else QUANTIZED_SNR_DB
    return FLOAT16_SNR_DB if losses else KEPT_SNR_DB


def _own_bounds(comparison: Comparison, purpose: Purpose) -> dict[int, float]:
    """For each output of a quantized reference, a margin below its SNR against itself in floats.

    A runtime may be noisier than the executor. That is believed only down to the default bound,
    or a file that was misread would pass for a noisy one.
    """
    pairing = comparison.pairing
    model, twin = pairing.reference, dequantized(pairing.reference)
    types = [value.type for value in model.input_values]
    executed: Outputs = []
    observed: Outputs = []
    ideal: Outputs = []
    for trial in comparison.trials:
        sequence = pairing.reference_calls(trial.probe)
        stored = sequence["calls"][:_MAX_MEASURED_CALLS]
        reals = [list(map(real, call, types)) for call in stored]
        ours = execute(model, sequence | {"calls": stored})
        theirs = execute(twin, sequence | {"calls": reals})
        if not isinstance(ours, str) and not isinstance(theirs, str):
            observed += trial.expected[: len(ours)]
            executed += pairing.results(ours, 0)
            floats = [
                (replace(a, type=twin.output_values[a.index].type), b) for a, b in pairing.outputs
            ]
            ideal += replace(pairing, outputs=floats).results(theirs, 0)

    def snr_db(calls: Outputs, output: int) -> float:
        errors = [distance(a[output], b[output]) for a, b in zip(calls, ideal)]
        return comparison.signal(output).snr_db(errors)

    bounds = {}
    for k, (ref, _) in enumerate(pairing.outputs):
        read, run = snr_db(executed, k), snr_db(observed, k)
        bounds[k] = min(read - NOISE_MARGIN_DB, max(run - NOISE_MARGIN_DB, QUANTIZED_SNR_DB))
        if run < read - _NOISIER_DB and purpose == "gate":
            runner = comparison.reference
            cause = (
                f", as {runner.runtime.noise}" if runner.runtime and runner.runtime.noise else ""
            )
            comparison.diagnostics.note(
                "reference-noisy",
                f"the noisy side is {runner.name}{cause}: {ref} has an SNR of {run:.1f} dB "
                f"there against the model in floats, and of {read:.1f} dB on the executor",
            )
    return bounds
