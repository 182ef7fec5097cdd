"""Chooses the calls of a self-test. They are generated, so no file holds the user's data."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, cycle, islice
from typing import NamedTuple

import numpy as np

from lstmconv.errors import Error, LimitError
from lstmconv.executor import Executor, with_initial_state
from lstmconv.formats.options import SAMPLE_CALLS, SampleCalls
from lstmconv.ir import Array, Model, Value
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator, ProbeSpec
from lstmconv.verification.inputs.sizing import work

_MAX_BYTES = 1 << 14
"""A self-test stores only one call if more would take this much flash."""
_FRAMES = 7
"""So many inputs fill the state in turn. It is a prime, so that a dilated window sees several."""
_MAX_STORED, _MAX_WARM_UP_SECONDS = 3, 2
_QUIET_CALLS = 3
"""The state is full once each tensor has changed, and this many calls changed no new element."""
Calls = Sequence[Sequence[Array]]
StatePairs = Mapping[int, int]


class _Call(NamedTuple):
    inputs: list[Array]
    changes: dict[Value, Array]
    """These say where the call changed each state that can change."""
    gave_nan: bool


class _Attempt(NamedTuple):
    calls: SampleCalls
    succeeded: bool
    """Every stored call ran and gave no NaN, which would hide the layers before it."""


def with_sample_calls(model: Model) -> Model:
    with suppress(LimitError):
        usual = next(attempts := _attempts(model))
        chosen = next((each for each in chain([usual], attempts) if each.succeeded), usual)
        return replace(model, annotations={**model.annotations, SAMPLE_CALLS: chosen.calls})
    return model


def _attempts(model: Model) -> Iterator[_Attempt]:
    """Try ever milder inputs. Generated state comes last, as it may be one that never occurs."""
    generator = InputGenerator(model)
    pairs = {
        k: j
        for k, j in model.state_pairs.items()
        if _can_change(model.input_values[k], model.output_values[j])
    }
    for fed_back in (pairs, {}) if pairs else (pairs,):
        spec: ProbeSpec | None = TYPICAL
        while spec:
            yield _warmed_up(model, generator.make(replace(spec, calls=_FRAMES)).calls, fed_back)
            spec = spec.milder()


def _warmed_up(model: Model, inputs: Calls, fed_back: StatePairs) -> _Attempt:
    """Fill the state first, as a stream's delay and an empty history hide most of a model.

    State inputs are stored as they are by then. For hidden state, the self-test repeats the calls.
    """
    size = sum(value.type.min_bytes for value in (*model.input_values, *model.output_values))
    stored = min(max(1, _MAX_BYTES // (size or 1)), _MAX_STORED)
    most = stored + int(_MAX_WARM_UP_SECONDS / (work(model.graph, {}) or 1))
    latest = deque[_Call](maxlen=stored)
    written = defaultdict[Value, Array](lambda: np.array(False))
    filling_calls = idle_calls = 0
    for count, call in enumerate(islice(_streamed(model, inputs, fed_back), most), 1):
        latest.append(call)
        for state, changed in call.changes.items():
            if (changed & ~written[state]).any():
                written[state], filling_calls = changed | written[state], count
        idle_calls = 0 if any(each.any() for each in call.changes.values()) else idle_calls + 1
        # After a whole round of inputs that changed nothing, no later call can change anything.
        has_settled = idle_calls >= _FRAMES or all(each.any() for each in written.values())
        if has_settled and count >= filling_calls + _QUIET_CALLS:
            break

    # A state that stays at zero hides its weights, so it is generated like any other input.
    moving = {k: j for k, j in fed_back.items() if written[model.input_values[k]].any()}
    if moving != fed_back and (retry := _warmed_up(model, inputs, moving)).succeeded:
        return retry
    kept = [call.inputs for call in latest] or inputs[:stored]
    succeeded = sum(not call.gave_nan for call in latest) == stored
    return _Attempt(SampleCalls(kept, filling_calls if model.states else 0), succeeded)


def _streamed(model: Model, inputs: Calls, fed_back: StatePairs) -> Iterator[_Call]:
    """Run from the initial state until a call fails."""
    execute, names = Executor(model), [port.name for port in model.inputs]
    initial = with_initial_state(model, {})
    fed = {names[k]: initial[names[k]] for k in fed_back}
    ports = ((model.input_values[k], model.output_values[j]) for k, j in fed_back.items())
    states = [*model.state_values, *ports]
    with suppress(Error):
        for arrays in cycle(inputs):
            feeds, before = dict(zip(names, arrays)) | fed, [*execute.states, *fed.values()]
            results = execute(feeds)
            fed = {names[k]: results[model.outputs[j].name] for k, j in fed_back.items()}
            changes = zip(states, map(np.not_equal, before, [*execute.states, *fed.values()]))
            yield _Call(
                [*feeds.values()],
                {old: changed for (old, new), changed in changes if _can_change(old, new)},
                any(np.isnan(y).any() for y in results.values() if y.dtype.kind == "f"),
            )


def _can_change(old: Value, new: Value) -> bool:
    return old is not new and old.type.size != 0
