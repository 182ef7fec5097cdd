"""Choose the error bound that fits two models and the user's options, and apply it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from lstmconv.executor import real
from lstmconv.ir import Array
from lstmconv.passes.quantize import dequantized
from lstmconv.verification.compare import tolerance
from lstmconv.verification.compare.comparator import Comparator, OutputResult
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.task import measure_task
from lstmconv.verification.compare.tolerance import Tolerance, default_tolerance, precision_losses
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.models import VerifyOptions
from lstmconv.verification.result import Purpose, Task
from lstmconv.verification.runner import execute

_MAX_MEASURED_CALLS = 32
_NOISIER_DB = 3


@dataclass(frozen=True)
class ComparisonResult:
    comparator: Comparator
    output_results: list[OutputResult]
    required: bool
    exact: bool
    """Both models use the same arithmetic, and agree within the default tolerance."""
    reference_is_noisy: bool = False
    """The reference's runtime adds clearly more quantization noise than the executor does."""
    task: Task | None = None
    is_unbounded: bool = False
    """Only the weights were rounded and the inputs were random, so no bound applied."""

    @property
    def comparison(self) -> Comparison:
        return self.comparator.comparison

    @property
    def passed(self) -> bool:
        return (
            bool(self.output_results)
            and _all_pass(self.output_results)
            and not (self.task and self.task.shortfall)
        )


def is_quantized(pairing: Pairing) -> bool:
    return pairing.reference.graph.rounds or bool(precision_losses(pairing))


def is_coarse(pairing: Pairing) -> bool:
    """Return whether the models are quantized or compute in float16."""
    return is_quantized(pairing) or default_tolerance(pairing) != tolerance.FLOAT32


def judge(
    comparison: Comparison, options: VerifyOptions, purpose: Purpose, required: bool
) -> ComparisonResult:
    pairing, comparator = comparison.pairing, Comparator(comparison, purpose, required)
    outputs = range(len(pairing.outputs) if comparison.trials else 0)
    default = default_tolerance(pairing)
    quantized = is_quantized(pairing)
    strictest = replace(default, perturbation=0) if quantized else default
    results = [comparator.within(strictest, k) for k in outputs]
    formats = {runner.tested.format for runner in (comparison.reference, comparison.other)}
    same_kernels = len(formats) == 1 or not pairing.reference.graph.rounds
    exact = same_kernels and not precision_losses(pairing) and _all_pass(results)
    is_noisy = is_unbounded = False
    if options.atol is not None or options.rtol is not None:
        stated = Tolerance(
            default.atol if options.atol is None else options.atol,
            default.rtol if options.rtol is None else options.rtol,
        )
        results = [comparator.within(stated, k) for k in outputs]
    elif options.min_snr is not None:
        results = [comparator.check_snr(options.min_snr, k, strict=True) for k in outputs]
    elif is_unbounded := options.only_weights_rounded and options.inputs is None:
        results = [
            comparator.check_finite(k, "finite results, as the inputs are random") for k in outputs
        ]
    elif quantized and not exact:
        default_db = tolerance.required_snr_db(pairing, options)
        results = [comparator.check_snr(default_db, k) for k in outputs]
        if pairing.reference.graph.rounds and not _all_pass(results):
            measured, is_noisy = _measured_bounds(comparison, purpose)
            for k in outputs:
                if results[k].failure:
                    least_db = min(default_db, max(measured[k], tolerance.FLOOR_SNR_DB))
                    results[k] = comparator.check_snr(least_db, k, tolerance.IGNORED_CALL_SHARE)
    if precision_losses(pairing) and (options.atol, options.rtol) == (None, None):
        for k in _followed_state(comparison):
            state = comparator.check_finite(k, "finite results, as it is state")
            results[k] = replace(state, check=replace(state.check, required=bool(state.failure)))
    result = ComparisonResult(comparator, results, required, exact, is_noisy, None, is_unbounded)
    return _with_task(
        result, options, by_default_snr=quantized and not exact and not options.states_bound
    )


def _followed_state(comparison: Comparison) -> set[int]:
    """Return the state outputs whose effect on the other outputs some trial shows."""
    pairing = comparison.pairing
    deciding = ({*pairing.deciding_outputs(trial.probe)} for trial in comparison.trials)
    return {k for each in deciding for k in range(len(pairing.outputs)) if k not in each}


def _with_task(
    result: ComparisonResult, options: VerifyOptions, by_default_snr: bool
) -> ComparisonResult:
    """With `max_drop`, the task replaces the default SNR bound on its output and on the state."""
    comparator, pairing = result.comparator, result.comparison.pairing
    task = measure_task(result.comparison, options)
    judged = task.output if task else options.judged_output
    decides = by_default_snr and options.max_drop is not None and not options.graphs_differ
    results = [*result.output_results]
    for k, (ref, _) in enumerate(pairing.outputs if judged and results else ()):
        if decides and (ref.port.name == judged or ref.index in pairing.feedback.values()):
            finite = comparator.check_finite(k, "the task's metric")
            results[k] = finite if results[k].check.required else results[k]
        if task and ref.port.name == judged:
            check = replace(results[k].check, has_classes=task.metric == "accuracy")
            check = check if check.has_classes else replace(check, top_class_agreement=None)
            results[k] = replace(results[k], check=check)
    return replace(result, output_results=results, task=task)


def _all_pass(results: Iterable[OutputResult]) -> bool:
    return all(each.check.passed for each in results)


def _measured_bounds(comparison: Comparison, purpose: Purpose) -> tuple[dict[int, float], bool]:
    """Return an SNR bound for each output, and whether the reference's runtime is noisy.

    Each bound lies a margin below the quantized reference's SNR against its own float form. A noisy
    runtime lowers it only as far as the default bound, or a misread file would pass.
    """
    pairing = comparison.pairing
    model, float_model = pairing.reference, dequantized(pairing.reference)
    types = [value.type for value in model.input_values]
    executed, observed, in_floats = (list[list[Array]]() for _ in range(3))
    for trial in comparison.trials:
        sequence = pairing.reference_calls(trial.probe)
        stored = sequence["calls"][:_MAX_MEASURED_CALLS]
        reals = [list(map(real, call, types)) for call in stored]
        ours = execute(model, sequence | {"calls": stored})
        theirs = execute(float_model, sequence | {"calls": reals})
        if not isinstance(ours, str) and not isinstance(theirs, str):
            observed += trial.expected[: len(ours)]
            executed += pairing.results(ours, 0)
            floats = [
                (replace(a, type=float_model.output_values[a.index].type), b)
                for a, b in pairing.outputs
            ]
            in_floats += replace(pairing, outputs=floats).results(theirs, 0)

    def snr_db(calls: list[list[Array]], output: int) -> float:
        errors = [distance(a[output], b[output]) for a, b in zip(calls, in_floats)]
        squares, count = sum(np.square(e).sum() for e in errors), sum(e.size for e in errors)
        return comparison.signal(output).snr_db(squares / (count or 1))

    bounds, is_noisy = {}, False
    for k, (ref, _) in enumerate(pairing.outputs):
        executor_db, runtime_db = snr_db(executed, k), snr_db(observed, k)
        runtime_bound = max(runtime_db - tolerance.NOISE_MARGIN_DB, tolerance.QUANTIZED_SNR_DB)
        bounds[k] = min(executor_db - tolerance.NOISE_MARGIN_DB, runtime_bound)
        if runtime_db < executor_db - _NOISIER_DB and purpose == "gate":
            runner, is_noisy = comparison.reference, True
            noise = runner.runtime and runner.runtime.noise
            cause = f", as {noise}" if noise else ""
            comparison.diagnostics.note(
                "reference-noisy",
                f"the noisy side is {runner.name}{cause}: {ref} has an SNR of {runtime_db:.1f} dB "
                f"there against the model in floats, and of {executor_db:.1f} dB on the executor",
            )
    return bounds, is_noisy
