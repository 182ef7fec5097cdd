"""A probe as named arrays, and back: the form of `--inputs` and `--save-inputs`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lstmconv.errors import UsageError, located
from lstmconv.executor import bind_sizes, checked_inputs, converted, filled, sizes_shown, stored
from lstmconv.formats.samples import as_calls, count_samples, stacks_of
from lstmconv.hints import Option
from lstmconv.ir import Array, Bindings, Model, dims
from lstmconv.ir.model import find_port
from lstmconv.passes.stream.driver import Streamed
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import number, step_counts


def to_arrays(model: Model, probe: Probe, calls: int, state: Collection[int]) -> dict[str, Array]:
    """Stack the first calls of a probe. State that is fed back is left out."""
    return {
        port.name: np.stack([call[index] for call in probe.calls[:calls]])
        for index, port in enumerate(model.inputs)
        if not (probe.streams and index in state)
    }


def from_arrays(
    model: Model, arrays: Mapping[str, Any], state: Mapping[int, Array], pinned: Bindings
) -> Probe:
    """Each array is for every call, or stacks the calls. State that is left out is fed back."""
    given = {find_port(model.inputs, name, "input"): np.asarray(a) for name, a in arrays.items()}
    shapes = [tuple(dims.substitute(d, pinned) for d in v.shape) for v in model.input_values]
    with located(str(Option("inputs"))):
        stacks = {
            k: as_calls(model.inputs[k].name, array, shapes[k], model.axes(k).batch)
            for k, array in given.items()
        }
    counts = {len(stack) for stack in stacks.values()} - {1}
    if len(counts) > 1 or 0 in counts:
        why = f"the arrays hold {' and '.join(map(str, sorted(counts)))} calls"
        raise UsageError(
            why, at=str(Option("inputs")), hint="stack the same calls, one or more, in each"
        )
    omitted = {index: start for index, start in state.items() if index not in given}
    first = _call(model, {index: stack[0] for index, stack in stacks.items()}, omitted)
    stacks = {
        k: _as_input(model, k, stack).reshape(len(stack), *first[k].shape)
        for k, stack in stacks.items()
    }
    calls = [
        [stacks[k][call % len(stacks[k]), ...] if k in stacks else x for k, x in enumerate(first)]
        for call in range(counts.pop() if counts else 2)  # a second call shows leftover state
    ]
    sizes = bind_sizes(model, calls[0])
    steps = max((number(walk, sizes) for walk in step_counts(model.graph)), default=1)
    streams, samples = bool(omitted) or not state, count_samples(model, dict(arrays))
    return Probe("given inputs", calls, streams, steps * len(calls), samples=samples)


def _as_input(model: Model, index: int, array: Array) -> Array:
    """Give an array, or a stack of them, the element type of an input."""
    type_ = model.input_values[index].type
    array = stored(array, type_) if type_.quantization and array.dtype.kind == "f" else array
    return np.asarray(converted(model.inputs[index], type_, np.asarray(array)), order="C")


def _call(model: Model, arrays: dict[int, Array], omitted: Mapping[int, Array]) -> list[Array]:
    values = model.input_values
    sizes = sizes_shown(model, {model.inputs[index].name: each for index, each in arrays.items()})
    arrays = {index: _as_input(model, index, array) for index, array in arrays.items()}
    for index, start in omitted.items():
        shape = tuple(number(dim, sizes) for dim in values[index].shape)
        arrays[index] = filled(start, shape, values[index].type)
    feeds = {model.inputs[index].name: array for index, array in arrays.items()}
    return [np.asarray(array, order="C") for array in checked_inputs(model, feeds)]


def clips(
    streamed: Streamed, arrays: Mapping[str, Any], state: Mapping[int, Array]
) -> list[dict[str, Array]]:
    """Cut whole sequences to whole calls. Arrays of one call each are the calls of one stream."""
    model = streamed.whole
    names = [port.name for port in model.inputs]
    calls = from_arrays(model, arrays, state, {}).calls
    found = [dict(zip(names, call)) for call in calls]
    if streamed.length(found[0]) < streamed.frames:
        why = f"the arrays have fewer steps than the {streamed.frames} of one call"
        raise UsageError(why, at=str(Option("inputs")), hint="whole clips")
    is_one_stream = streamed.length(found[0]) == streamed.frames
    if not is_one_stream:  # a single clip need not be made twice
        del found[max(map(len, stacks_of(model, dict(arrays)).values())) :]
    return [
        run[0]
        | {n: np.concatenate([call[n] for call in run], t.axis) for n, t in streamed.inputs.items()}
        for run in ([found] if is_one_stream else map(streamed.calls, found))
    ]
