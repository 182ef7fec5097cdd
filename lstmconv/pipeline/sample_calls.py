"""Chooses the calls of a self-test. They are generated, so no file holds the user's data."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, cycle, islice, starmap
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
_PROBE = replace(TYPICAL, calls=7)
"""These fill the state inputs. Their number is a prime, so that a dilated window sees several."""
_MAX_STORED, _MAX_WARM_UP_SECONDS = 3, 2
_QUIET_CALLS = 3
"""The state is full once each tensor has changed, and this many calls changed no new element."""
Calls = Sequence[Sequence[Array]]


class _Call(NamedTuple):
    inputs: list[Array]
    changes: list[Array]
    """These say where the call changed each state that can change."""
    gave_nan: bool


def with_sample_calls(model: Model) -> Model:
    with suppress(LimitError):
        size = sum(value.type.min_bytes for value in (*model.input_values, *model.output_values))
        stored = min(max(1, _MAX_BYTES // (size or 1)), _MAX_STORED)
        calls = _warmed_up(model, _generated(model, stored), stored)
        return replace(model, annotations={**model.annotations, SAMPLE_CALLS: calls})
    return model


def _generated(model: Model, stored: int) -> Calls:
    """Prefer milder inputs if the usual ones fail or give a NaN, which hides a model's layers."""
    generator = InputGenerator(model)
    spec: ProbeSpec | None = _PROBE
    while spec:
        inputs = generator.make(replace(spec, calls=_PROBE.calls)).calls
        if sum(not call.gave_nan for call in islice(_streamed(model, inputs), stored)) == stored:
            return inputs
        spec = spec.milder()
    return generator.make(_PROBE).calls


def _warmed_up(model: Model, inputs: Calls, stored: int) -> SampleCalls:
    """Fill the state first, as a stream's delay and an empty history hide most of a model.

    State inputs are stored as they are by then. For hidden state, the self-test repeats the calls.
    """
    if not model.states and not model.state_pairs:
        return SampleCalls(inputs[:stored])
    most = stored + int(_MAX_WARM_UP_SECONDS / (work(model.graph, {}) or 1))
    latest = deque[Sequence[Array]](maxlen=stored)
    written = defaultdict[int, Array](lambda: np.array(False))
    filling_calls = 0
    for count, call in enumerate(islice(_streamed(model, inputs), most), 1):
        latest.append(call.inputs)
        for k, changed in enumerate(call.changes):
            if (changed & ~written[k]).any():
                written[k], filling_calls = changed | written[k], count
        if count >= filling_calls + _QUIET_CALLS and all(each.any() for each in written.values()):
            break
    return SampleCalls([*latest] or inputs[:stored], filling_calls if model.states else 0)


def _streamed(model: Model, inputs: Calls) -> Iterator[_Call]:
    """Run from the initial state until a call fails. A random state may be one that never occurs.

    A state that is only passed on would stay at zero, so it is generated like any other input.
    """
    execute, names = Executor(model), [port.name for port in model.inputs]
    pairs = {
        names[k]: model.outputs[j].name
        for k, j in model.state_pairs.items()
        if _can_change(model.input_values[k], model.output_values[j])
    }
    fed = {name: array for name, array in with_initial_state(model, {}).items() if name in pairs}
    changing = [*starmap(_can_change, model.state_values)]
    with suppress(Error):
        for arrays in cycle(inputs):
            feeds = dict(zip(names, arrays)) | fed
            before = [*compress(execute.states, changing), *fed.values()]
            results = execute(feeds)
            fed = {name: results[pairs[name]] for name in fed}
            after = [*compress(execute.states, changing), *fed.values()]
            gave_nan = any(np.isnan(y).any() for y in results.values() if y.dtype.kind == "f")
            yield _Call([*feeds.values()], [*map(np.not_equal, before, after)], gave_nan)


def _can_change(old: Value, new: Value) -> bool:
    return old is not new and old.type.size != 0
