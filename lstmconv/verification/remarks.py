"""The notes on what a verification assumed, and on what it could not show."""

import math
from collections.abc import Sequence

from lstmconv.diagnostics import Diagnostics
from lstmconv.executor import bind_sizes
from lstmconv.hints import Option
from lstmconv.runtimes.protocol import MAX_RESULT_SIZE
from lstmconv.verification.compare.bounds import ComparisonResult, is_quantized
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.tolerance import RANDOM_INPUTS_SNR_DB
from lstmconv.verification.inputs.sizing import number
from lstmconv.verification.matching.driver import GraphMatch
from lstmconv.verification.models import ModelUnderTest, VerifyOptions

_MAX_NAMES = 6


def on_pairing(
    pairing: Pairing,
    other: ModelUnderTest,
    options: VerifyOptions,
    diagnostics: Diagnostics,
) -> None:
    name = other.name
    exposed = set(pairing.exposed.values())
    ignored = [str(ref) for ref in pairing.spare_outputs[1] if ref.index not in exposed]
    pinned = [f"{symbol} = {size}" for symbol, size in pairing.pinned.items()]
    if options.min_snr is not None and (options.atol, options.rtol) != (None, None):
        stated = Option("rtol" if options.atol is None else "atol")
        diagnostics.note("option-ignored", f"{Option('min_snr')} is ignored, because of {stated}")
    if ignored:
        diagnostics.note(
            "outputs-not-compared",
            f"only {name} has these outputs, so they were not compared: {', '.join(ignored)}",
        )
    if pinned:
        diagnostics.note(
            "sizes-pinned", f"{name} fixes dynamic axes, so only {', '.join(pinned)} was tried"
        )
    if pairing.reference.states and not pairing.carries:
        diagnostics.note(
            "state-reset", f"{name} keeps no state, so the reference was reset before each call"
        )
    if is_quantized(pairing) and options.inputs is None:
        diagnostics.note(
            "random-inputs",
            "the rounding was measured on random inputs, which say little about a trained model; "
            f"{Option('inputs', 'data.npz')} measures it on real ones",
        )


def on_comparison(result: ComparisonResult, diagnostics: Diagnostics) -> None:
    comparison = result.comparison
    checks = (each.check for each in result.output_results if each.check.required)
    worst = min((each.snr_db for each in checks), default=math.inf)
    if result.is_unbounded and worst < RANDOM_INPUTS_SNR_DB:
        text = f"the SNR on random inputs is only {worst:.1f} dB, so measure it before you ship"
        diagnostics.note("random-inputs", text)
    if chaotic := sorted({trial.probe.name for trial in result.comparator.chaotic_trials}):
        diagnostics.note(
            "probes-chaotic",
            "rounding alone changes the reference so much that parts of these probes were not "
            f"compared: {', '.join(chaotic)}",
        )
    for (ref, _), each in zip(comparison.pairing.outputs, result.output_results):
        sizes = bind_sizes(comparison.pairing.reference, comparison.trials[0].probe.calls[0])
        size = number(ref.type.size, sizes)
        if size and each.check.passed and not each.check.calls:
            text = f"output {ref} was empty on every call; {Option('inputs')} can fill it"
            diagnostics.note("outputs-empty", text)
        elif size > MAX_RESULT_SIZE:
            text = f"output {ref} has {size:,} values, of which an even sample was compared"
            diagnostics.note("outputs-sampled", text)


def on_match(match: GraphMatch, diagnostics: Diagnostics) -> None:
    if places := [each.place for each in match.differences if not each.is_noisy]:
        text = f"the graphs differ at {listed(places)}, though no input here broke the bound"
        diagnostics.note("parameters-differ", text)
    if places := [each.place for each in match.outcomes if each.is_noisy or not each.was_tried]:
        diagnostics.note(
            "layers-unchecked",
            "only the probes checked these regions, which differ in form: they could not be tried "
            f"alone, or rounded weights hid the result: {listed(places)}",
        )


def on_branches(places: Sequence[str], diagnostics: Diagnostics) -> None:
    if places:
        text = f"no input was found that takes both branches of {listed([*dict.fromkeys(places)])}"
        diagnostics.note("branches-not-run", f"{text}, so one did not run on the real runtimes")


def listed(names: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return separator.join(names[:_MAX_NAMES]) + more
