"""Joins the user's samples into one stream, as rounding errors may add up over many calls."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import cost

_FRAMES, _PIECE = 4000, 16
_EXECUTED_SECONDS, _RUN_SECONDS = 4, 40
"""These budgets are in the executor's estimated seconds. A real runtime takes far fewer."""


def long_stream(comparison: Comparison, further: Iterable[Probe]) -> Probe | None:
    """Repeat the calls of the trials and of `further` probes, unless a trial is long already.

    A model has no long stream if it keeps state by accident, or needs fresh state for each clip.
    """
    pairing, first = comparison.pairing, comparison.trials[0].probe
    streamed, states = comparison.reference.tested.streamed, pairing.reference.states
    is_deliberate = streamed or pairing.feedback or any(state.deliberate for state in states)
    if not (pairing.remembers(first) and is_deliberate) or (streamed and streamed.answers):
        return None
    are_real = comparison.reference.runtime and comparison.other.runtime
    budget = _RUN_SECONDS if are_real else _EXECUTED_SECONDS
    affordable = int(budget / (cost(pairing.reference, first.calls[0]) or 1e-6))
    count = min(_FRAMES // (streamed.frames if streamed else 1), affordable)
    probes = [trial.probe for trial in comparison.trials]
    if any(2 * len(probe.calls) > count for probe in probes):
        return None
    shapes = [array.shape for array in first.calls[0]]
    calls = (call for probe in itertools.chain(probes, further) for call in probe.calls)
    alike = (call for call in calls if [array.shape for array in call] == shapes)
    joined = [*itertools.islice(_shuffled_laps([*itertools.islice(alike, count)]), count)]
    steps = count * first.steps // len(first.calls)
    return Probe("one long stream", joined, True, steps)


def _shuffled_laps(calls: Sequence[list[Array]]) -> Iterator[list[Array]]:
    """Yield the calls, and then pieces of them in random orders, so that each meets new states."""
    yield from calls
    pieces = [calls[k : k + _PIECE] for k in range(0, len(calls), _PIECE)]
    rng = np.random.default_rng(0)
    while True:
        yield from (call for k in rng.permutation(len(pieces)) for call in pieces[k])
