"""Chooses the calls of a self-test. They are generated, so no file holds the user's data."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from lstmconv.errors import Error, LimitError
from lstmconv.executor import Executor, with_initial_state
from lstmconv.formats.options import SAMPLE_CALLS, SampleCalls
from lstmconv.ir import Array, Model
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from lstmconv.verification.inputs.sizing import work

_MAX_BYTES = 1 << 14
"""A self-test stores only one call if more would take this much flash."""
_MAX_WARM_UP_SECONDS = 2
_QUIET_CALLS = 3
"""The state counts as full once this many calls have written to no new element."""
Calls = Sequence[Sequence[Array]]


def with_sample_calls(model: Model) -> Model:
    with suppress(LimitError):
        size = sum(value.type.min_bytes for value in (*model.input_values, *model.output_values))
        inputs = InputGenerator(model).make(TYPICAL).calls[: max(1, _MAX_BYTES // (size or 1))]
        has_state = model.states or model.state_pairs
        calls = _warmed_up(model, inputs) if has_state else SampleCalls(inputs)
        return replace(model, annotations={**model.annotations, SAMPLE_CALLS: calls})
    return model


def _warmed_up(model: Model, inputs: Calls) -> SampleCalls:
    """Fill the state first, as a stream's delay and an empty history hide most of a model.

    State inputs are stored as they are by then. For hidden state, the self-test repeats the calls.
    """
    most = len(inputs) + int(_MAX_WARM_UP_SECONDS / (work(model.graph, {}) or 1))
    latest = deque[Sequence[Array]](maxlen=len(inputs))
    written: list[Array] = []
    filling_calls = 0
    for count, (arrays, changes) in enumerate(islice(_streamed(model, inputs), most), 1):
        latest.append(arrays)
        before, written = written, [*map(np.logical_or, changes, written)] or changes
        if sum(map(np.sum, written)) > sum(map(np.sum, before)):
            filling_calls = count
        if count >= filling_calls + _QUIET_CALLS and all(w.any() for w in written if w.size):
            break
    return SampleCalls([*latest] or inputs, filling_calls if model.states else 0)


def _streamed(model: Model, inputs: Calls) -> Iterator[tuple[list[Array], list[Array]]]:
    """Yield the inputs of each call, and where it changed each state, until a call fails."""
    execute, names = Executor(model), [port.name for port in model.inputs]
    pairs = {names[k]: model.outputs[j].name for k, j in model.state_pairs.items()}
    fed = {name: array for name, array in with_initial_state(model, {}).items() if name in pairs}
    with suppress(Error):
        for arrays in cycle(inputs):
            feeds, before = dict(zip(names, arrays)) | fed, [*execute.states, *fed.values()]
            results = execute(feeds)
            fed = {name: results[output] for name, output in pairs.items()}
            after = [*execute.states, *fed.values()]
            yield [*feeds.values()], [*map(np.not_equal, before, after)]
