"""Chooses the calls of a self-test. They are generated, so no file holds the user's data."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle

from lstmconv.errors import Error, LimitError
from lstmconv.executor import Executor
from lstmconv.formats.options import SAMPLE_CALLS, SampleCalls
from lstmconv.ir import Array, Model
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from lstmconv.verification.inputs.sizing import work

_MAX_BYTES = 1 << 14
"""A self-test stores only one call if more would take this much flash."""
_MAX_WARM_UP_SECONDS = 2


def with_sample_calls(model: Model) -> Model:
    with suppress(LimitError):
        size = sum(value.type.min_bytes for value in (*model.input_values, *model.output_values))
        inputs = InputGenerator(model).make(TYPICAL).calls[: max(1, _MAX_BYTES // (size or 1))]
        calls = SampleCalls(inputs, _warm_up(model, inputs) if model.states else 0)
        return replace(model, annotations={**model.annotations, SAMPLE_CALLS: calls})
    return model


def _warm_up(model: Model, inputs: Sequence[Sequence[Array]]) -> int:
    """Count the calls until the outputs have changed. By then, a stream's delay is over."""
    execute, names = Executor(model), [port.name for port in model.inputs]
    results = (execute(dict(zip(names, arrays))) for arrays in cycle(inputs))
    most = int(_MAX_WARM_UP_SECONDS / (work(model.graph, {}) or 1))
    count = 1
    with suppress(Error):
        unchanged = {name: y.tobytes() for name, y in next(results).items()}
        for calls, found in zip(range(2, most), results):
            if changed := [name for name, y in unchanged.items() if found[name].tobytes() != y]:
                count, unchanged = calls, {k: y for k, y in unchanged.items() if k not in changed}
            if not unchanged:
                break
    return count
