"""Chooses the calls of a self-test. They are generated, so no file holds the user's data."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress, cycle, islice

import numpy as np

from lstmconv.errors import Error, LimitError
from lstmconv.executor import Executor
from lstmconv.formats.options import SAMPLE_CALLS, SampleCalls
from lstmconv.ir import Array, Model
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from lstmconv.verification.inputs.sizing import work

_MAX_BYTES = 1 << 14
"""A self-test stores only one call if more would take this much flash."""
_PROBE = replace(TYPICAL, calls=7)
"""The warm-up repeats these. Their number is a prime, so that a dilated window sees several."""
_MAX_STORED, _MAX_WARM_UP_SECONDS = 3, 2
_QUIET_CALLS = 3
"""The state is full once each tensor has changed, and this many calls changed no new element."""
Calls = Sequence[Sequence[Array]]


def with_sample_calls(model: Model) -> Model:
    with suppress(LimitError):
        size = sum(value.type.min_bytes for value in (*model.input_values, *model.output_values))
        stored = min(max(1, _MAX_BYTES // (size or 1)), _MAX_STORED)
        calls = _warmed_up(model, InputGenerator(model).make(_PROBE).calls, stored)
        return replace(model, annotations={**model.annotations, SAMPLE_CALLS: calls})
    return model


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
    for count, (arrays, changes) in enumerate(islice(_streamed(model, inputs), most), 1):
        latest.append(arrays)
        for k, changed in enumerate(changes):
            if (changed & ~written[k]).any():
                written[k], filling_calls = changed | written[k], count
        if count >= filling_calls + _QUIET_CALLS and all(each.any() for each in written.values()):
            break
    return SampleCalls([*latest] or inputs[:stored], filling_calls if model.states else 0)


def _streamed(model: Model, inputs: Calls) -> Iterator[tuple[list[Array], list[Array]]]:
    """Yield the inputs of each call, and where it changed each state, until a call fails."""
    execute, names = Executor(model), [port.name for port in model.inputs]
    pairs = {names[k]: model.outputs[j].name for k, j in model.state_pairs.items()}
    fed = {names[k]: inputs[0][k] for k in model.state_pairs}
    ports = ((model.input_values[k], model.output_values[j]) for k, j in model.state_pairs.items())
    can_change = [
        old is not new and old.type.size != 0 for old, new in (*model.state_values, *ports)
    ]
    with suppress(Error):
        for arrays in cycle(inputs):
            feeds, before = dict(zip(names, arrays)) | fed, [*execute.states, *fed.values()]
            results = execute(feeds)
            fed = {name: results[output] for name, output in pairs.items()}
            after = [*execute.states, *fed.values()]
            yield [*feeds.values()], [*compress(map(np.not_equal, before, after), can_change)]
