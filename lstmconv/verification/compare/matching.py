"""Pairing two models' ports: by name, else by shape, else by what they compute."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Array, Model
from lstmconv.verification.compare import ports
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.ports import Match, by_name, by_shape, inputs_of, unmatched
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from lstmconv.verification.runner import execute


def pair(
    reference: Model,
    other: Model,
    feedback: Mapping[int, int],
    starts: Mapping[str, Array],
    diagnostics: Diagnostics,
) -> Pairing:
    """Whatever is not paired by name is noted."""
    named = pair_by_name(reference, other, feedback, starts)
    inputs = list(by_shape(*unmatched(inputs_of(reference), inputs_of(other), named.inputs)))
    outputs = list(by_shape(*unmatched(*ports.compared_outputs(reference, other), named.outputs)))
    options = [replace(named, inputs=named.inputs + guess) for guess in inputs]
    if len(inputs) == len(outputs) == 1:
        chosen, how = replace(options[0], outputs=named.outputs + outputs[0]), "by shape"
    else:
        scored = [score for option in options for score in _scores(option, outputs)]
        chosen, how = min(scored, key=lambda score: score[0])[1], "by shape and closest results"
    guesses = chosen.inputs[len(named.inputs) :] + chosen.outputs[len(named.outputs) :]
    if guesses:
        listed = ", ".join(f"{a} with {b}" for a, b in guesses)
        diagnostics.note("ports-paired", f"names differ, so these were paired {how}: {listed}")
    return chosen


def pair_by_name(
    reference: Model, other: Model, feedback: Mapping[int, int], starts: Mapping[str, Array]
) -> Pairing:
    return Pairing(
        reference=reference,
        other=other,
        inputs=by_name(inputs_of(reference), inputs_of(other)),
        outputs=by_name(*ports.compared_outputs(reference, other)),
        feedback=feedback,
        starts=starts,
    )


def _scores(partial: Pairing, guesses: list[Match]) -> list[tuple[float, Pairing]]:
    """Measure on the executor how far apart the results are, for each way to pair them."""
    options = [replace(partial, outputs=partial.outputs + guess) for guess in guesses]
    first = options[0]
    if not first.fault():
        probe = InputGenerator(first.reference, pinned=first.pinned).make(replace(TYPICAL, calls=1))
        ours = execute(first.reference, first.reference_calls(probe))
        theirs = execute(first.other, first.other_calls(probe))
        if not isinstance(ours, str) and not isinstance(theirs, str):
            return [(_distance(option, ours[0], theirs[0]), option) for option in options]
    return [(math.inf, option) for option in options]


def _distance(pairing: Pairing, ours: list[Array], theirs: list[Array]) -> float:
    pairs = zip(pairing.real_outputs(ours, 0), pairing.real_outputs(theirs, 1))
    errors = [np.abs(a - b).mean() if a.shape == b.shape and a.size else 0 for a, b in pairs]
    return float(np.nan_to_num(sum(errors), nan=math.inf))
