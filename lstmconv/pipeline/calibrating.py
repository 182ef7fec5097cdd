"""Turns `--calibration` into the calls to calibrate on, and the samples to verify on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, hinted, titled
from lstmconv.executor import bind_sizes, checked_inputs, real, with_initial_state
from lstmconv.formats.samples import Batch, as_calls, layout, read_samples, stacked
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Model, Value
from lstmconv.passes.quantize.calibration import Feed
from lstmconv.pipeline import streaming
from lstmconv.pipeline.adapting import Reference

_MIN_SAMPLES_TO_SPLIT = 10
_HELD_OUT = 5
"""One sample in this many is held out."""


@dataclass(frozen=True)
class Calibration:
    runs: Sequence[Sequence[Feed]] = ()
    """State is carried through each run: all samples in a row, or for a stream one clip."""
    used: Sequence[Batch] = ()
    held_out: Sequence[Batch] | None = None


def read_calibration(reference: Reference, model: Model, diagnostics: Diagnostics) -> Calibration:
    """`model` is the reference in float32."""
    options, streamed = reference.options, reference.streamed
    sampled = streamed.whole if streamed else model
    expected = layout(sampled, sampled.state_pairs)
    if options.calibration is None:
        why = f"{Option('quantize', options.quantize)} needs samples of the model's inputs"
        raise UsageError(why, hint=Hint("{} with {}", Option("calibration"), expected))
    with titled("the calibration data does not fit the model"), hinted(lambda: expected):
        known = reference.loaded.imported.options.constants
        batches = read_samples(
            options.calibration, sampled, sampled.state_pairs, diagnostics, known
        )
        feeds = [feed for batch in batches for feed in _samples(sampled, reference.model, batch)]
    carries = not streamed and (bool(model.states) or len(feeds[0]) < len(model.inputs))
    used, spared = ([feeds[k] for k in part] for part in _split(len(feeds), carries, diagnostics))
    runs = [streaming.calls_of(streamed, clip, model) for clip in used] if streamed else [used]
    return Calibration(runs, stacked(used), stacked(spared))


def _samples(model: Model, source: Model, batch: Batch) -> list[Feed]:
    """Check each sample. Integers for an input that is quantized in `source` are stored numbers."""
    stacks, types = {}, dict(zip(source.inputs, (value.type for value in source.input_values)))
    for index, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        if name := next(filter(port.answers_to, batch), None):
            array = batch[name]
            array = real(array, types.get(port, value.type)) if array.dtype.kind in "iu" else array
            _check_numbers(name, array, value)
            stacks[port.name] = as_calls(name, array, value.shape, model.axes(index).batch, True)
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) != 1:
        raise UsageError(f"the arrays must hold equally many samples, not {counts}")
    feeds = [dict(zip(stacks, sample)) for sample in zip(*stacks.values())]
    bind_sizes(model, checked_inputs(model, with_initial_state(model, feeds[0])))
    return feeds


def _check_numbers(name: str, array: Array, value: Value) -> None:
    if not array.size:
        raise UsageError(f"{name!r} holds no samples")
    if not np.all(np.isfinite(array)):
        raise UsageError(f"{name!r} holds values that are not finite numbers")
    if value.type.is_float and float(np.abs(array).max()) > float(np.finfo(value.dtype).max):
        raise UsageError(f"{name!r} holds values that are too large for {value.dtype}")


def _split(count: int, streams: bool, diagnostics: Diagnostics) -> tuple[list[int], list[int]]:
    """Choose the samples to calibrate on, and those to judge on. A stream spares its end."""
    everything = list(range(count))
    if count < _MIN_SAMPLES_TO_SPLIT:
        text = (
            f"calibration has fewer than {_MIN_SAMPLES_TO_SPLIT} samples, so none is held out to "
            "judge the result on"
        )
        diagnostics.note("few-samples", text)
        return everything, everything
    order = everything if streams else np.random.default_rng(0).permutation(count).tolist()
    spared = sorted(order[-(count // _HELD_OUT) :])
    return sorted(set(everything) - set(spared)), spared
