"""Turns `--calibration` into the calls to calibrate on, and the samples to verify on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, hinted, titled
from lstmconv.executor import bind_sizes, checked_inputs, real, with_initial_state
from lstmconv.formats.dataset import TO_CALIBRATE, read_dataset
from lstmconv.formats.labels import Labels
from lstmconv.formats.samples import Batch, as_calls, layout, stacked
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Model, Value
from lstmconv.passes.quantize.calibration import Feed
from lstmconv.pipeline import streaming
from lstmconv.pipeline.adapting import Reference, data_request

_MIN_SAMPLES_TO_SPLIT = 10
_MAX_JOINED_CALLS = 3000
_HELD_OUT = 5
"""One sample in this many is held out."""


@dataclass(frozen=True)
class Calibration:
    runs: Sequence[Sequence[Feed]] = ()
    """State is carried through each run: all arrays in a row, one recording, or one clip."""
    used: Sequence[Batch] = ()
    held_out: Sequence[Batch] | None = None
    labels: Labels | None = None
    """These are the right answers for `held_out`, if there are no `--inputs` to have them."""


class _Sample(NamedTuple):
    feed: Feed
    run: int
    """State is carried among the samples that share this number."""
    labels: Array | None


def read_calibration(reference: Reference, model: Model, diagnostics: Diagnostics) -> Calibration:
    """`model` is the reference in float32."""
    options, streamed = reference.options, reference.streamed
    request = replace(
        data_request(reference, model),
        budget=TO_CALIBRATE,
        by_rows=True,
        needs_labels=options.labels is not None and options.inputs is None,
    )
    expected = layout(request.model, request.state)
    if options.calibration is None:
        why = f"{Option('quantize', options.quantize)} needs samples of the model's inputs"
        raise UsageError(why, hint=Hint("{} with {}", Option("calibration"), expected))
    with titled("the calibration data does not fit the model"), hinted(lambda: expected):
        data = read_dataset(options.calibration, request, diagnostics)
        feeds = [_feeds(request.model, reference.model, batch) for batch in data.batches]
    carries = not streamed and (bool(model.states) or len(feeds[0][0]) < len(model.inputs))
    labels = data.labels.batches if data.labels else [None] * len(feeds)
    samples = [
        _Sample(feed, k if data.cuts and carries else 0, own)
        for k, (batch, answers) in enumerate(zip(feeds, labels))
        for feed, own in zip(batch, _shared_out(answers, len(batch)))
    ]
    used, spared = ([samples[k] for k in part] for part in _split(samples, carries, diagnostics))
    if streamed:
        runs = [streaming.calls_of(streamed, each.feed, model) for each in used]
    else:
        runs = [[each.feed for each in run] for _, run in groupby(used, lambda each: each.run)]
    if len(runs) > 1 and not (streamed and streamed.answers):
        # The state of a long stream may reach further than that of any one recording.
        shapes = [x.shape for x in runs[0][0].values()]
        joined = (
            feed for run in runs for feed in run if [x.shape for x in feed.values()] == shapes
        )
        runs.append([*islice(joined, _MAX_JOINED_CALLS)])
    held_labels = data.labels and replace(data.labels, batches=[*map(_labels, _batches(spared))])
    return Calibration(runs, _stacked(used), _stacked(spared), held_labels)


def _shared_out(labels: Array | None, calls: int) -> Sequence[Array | None]:
    """A single label is for the last call."""
    if labels is None or len(labels) < calls:
        return [*[None] * (calls - 1), labels]
    return np.split(labels, calls)


def _batches(samples: Sequence[_Sample]) -> list[list[_Sample]]:
    groups = groupby(samples, lambda each: (each.run, [x.shape for x in each.feed.values()]))
    return [[*group] for _, group in groups]


def _stacked(samples: Sequence[_Sample]) -> list[Batch]:
    return [batch for group in _batches(samples) for batch in stacked(dict(s.feed) for s in group)]


def _labels(samples: Sequence[_Sample]) -> Array:
    return np.concatenate([each.labels for each in samples if each.labels is not None])


def _feeds(model: Model, source: Model, batch: Batch) -> list[Feed]:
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


def _split(
    samples: Sequence[_Sample], streams: bool, diagnostics: Diagnostics
) -> tuple[list[int], list[int]]:
    """Choose the samples to calibrate on, and those to judge on. A stream spares its end.

    Of many recordings, whole ones are spared.
    """
    count, runs = len(samples), samples[-1].run + 1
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
    if runs >= _HELD_OUT:
        chosen = set(np.random.default_rng(0).permutation(runs)[: runs // _HELD_OUT])
        spared = [k for k in everything if samples[k].run in chosen]
    return sorted(set(everything) - set(spared)), spared
