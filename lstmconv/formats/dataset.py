"""All that `--inputs`, `--calibration` and `--expected` take, with any labels."""

import itertools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, located
from lstmconv.executor import sizes_shown
from lstmconv.formats import samples
from lstmconv.formats.arrays import Arrays
from lstmconv.formats.labels import Labels, split_labels
from lstmconv.formats.recordings import expected, files, windows
from lstmconv.formats.recordings.windows import Budget, Cut, Window
from lstmconv.formats.samples import LABELS, Batch
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Model, dims

TO_VERIFY = Budget(windows=20_000, calls=50_000, steps=2_000_000, longest=10_000)
TO_CALIBRATE = Budget(windows=1_000, calls=5_000, steps=100_000, longest=1_000, stretch=1_250)


@dataclass(frozen=True, kw_only=True)
class Request:
    """This says how to read data for a model."""

    model: Model
    state: Collection[int] = ()
    """These inputs may be left out."""
    known: Collection[str] = ()
    """Arrays of these names are kept, though the model lacks them."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    columns: str | Sequence[str | int] | None = None
    hop: int | None = None
    labels: Any = None
    needs_labels: bool = False
    """Otherwise `labels` only names what is no input."""
    budget: Budget = TO_VERIFY
    by_rows: bool = False
    """An array that fits as one call is taken as a stack of samples, if it can be."""
    frames: int | None = None
    """The samples are clips for a stream, which takes so many steps in a call."""
    clip_length: int | None = None

    @property
    def label_name(self) -> str | None:
        return self.labels if isinstance(self.labels, str) else None


@dataclass(frozen=True)
class Dataset:
    batches: list[Batch]
    labels: Labels | None = None
    cuts: Sequence[Cut] = ()
    """The batches are the windows of these recordings, if they are not arrays."""


def read_dataset(given: Arrays, request: Request, diagnostics: Diagnostics) -> Dataset:
    path = _path(given)
    if path and (found := files.find_files(path, diagnostics)):
        with located(str(path)):
            data = _from_recordings(path, found, request, diagnostics)
    else:
        data = _from_arrays(given, request, diagnostics)
    if request.needs_labels and not request.label_name:
        return replace(data, labels=_given_labels(data, request))
    return data


def read_one_window(given: Arrays, request: Request, diagnostics: Diagnostics | None) -> Batch:
    """Where no note can be given, a recording that must be cut short or padded is an error."""
    whole = replace(request, budget=replace(request.budget, longest=math.inf))
    data = read_dataset(given, whole, Diagnostics() if diagnostics is None else diagnostics)
    if data.batches[1:] or any(len(stack) > 1 for stack in data.batches[0].values()):
        why = f"this makes {sum(each.count for each in data.cuts):,} windows, and not one call"
        raise UsageError(why, at=str(given), hint=f"one file of {data.cuts[0].length:,} rows")
    for cut in (each for each in data.cuts if each.rest and diagnostics is None):
        why = f"it has {cut.recording.rows:,} rows, and one window takes {cut.length:,}"
        raise UsageError(why, at=str(cut.recording.path), hint=f"a file of {cut.length:,} rows")
    return data.batches[0]


def is_recorded(given: object) -> bool:
    """Say whether these are tables or audio."""
    return bool(files.find_files(_path(given), Diagnostics()))


def _path(given: object) -> Path | None:
    return Path(given) if isinstance(given, str | os.PathLike) else None


def _from_arrays(given: Arrays, request: Request, diagnostics: Diagnostics) -> Dataset:
    model, name = request.model, request.label_name if request.needs_labels else None
    batches = samples.read_samples(given, model, request.state, diagnostics, request.known, name)
    if not name:
        return Dataset(batches)
    with located(str(Option("labels"))):
        labels = [_split(batch.pop(LABELS), [batch], request)[0] for batch in batches]
        return Dataset(batches, Labels.of(labels, model.metadata))


def _split(labels: Array, batches: Sequence[Batch], request: Request) -> list[Array]:
    model = request.model
    counts = [samples.count_samples(model, each, request.by_rows) for each in batches]
    return split_labels(labels, counts, bool(model.states or model.state_pairs or request.frames))


def _given_labels(data: Dataset, request: Request) -> Labels:
    """The caller has an array of them, with one for each sample or window."""
    with located(str(Option("labels"))):
        labels = samples.as_array(request.labels)
        if data.cuts and labels.shape[:1] == (sum(each.count for each in data.cuts),):
            labels = labels[expected.used_windows(data.cuts)]
        return Labels.of(_split(labels, data.batches, request), request.model.metadata)


def _only_input(request: Request) -> int:
    model = request.model
    needed = [k for k in range(len(model.inputs)) if k not in request.state]
    if len(needed) == 1:
        return needed[0]
    listed = ", ".join(repr(model.inputs[k].name) for k in needed) or "none"
    hint = Hint(
        "{} for an input that never changes, {} for state, or an .npz file with them all",
        Option("constants"),
        Option("state_pairs"),
    )
    raise UsageError(f"a table or audio feeds one input, and the model takes {listed}", hint=hint)


def _from_recordings(
    path: Path, found: Sequence[Path], request: Request, diagnostics: Diagnostics
) -> Dataset:
    model, index = request.model, _only_input(request)
    window = Window.of(model, index)
    if request.frames:
        window = replace(window, frames=request.frames, length=request.clip_length, carries=False)
    wanted = files.Wanted(
        features=window.features,
        window_size=window.size,
        columns=request.columns,
        labels=request.label_name,
        needs_labels=request.needs_labels and bool(request.label_name),
    )
    recordings = files.read_recordings(path, found, wanted, diagnostics)
    files.check_rate(recordings[0], {**model.metadata, **request.constants})
    cuts = windows.cut(path, recordings, window, request.hop, request.budget, diagnostics)
    runs = [run for each in cuts if each.runs for run in _runs(each, window)]
    if not window.carries:
        groups = ([*group] for _, group in itertools.groupby(runs, lambda run: run[0].shape[1:]))
        runs = [(np.concatenate(x), np.concatenate(y)) for x, y in (zip(*g) for g in groups)]
    batches = [{model.inputs[index].name: window.calls(stack)} for stack, _ in runs]
    if not wanted.needs_labels:
        return Dataset(batches, cuts=cuts)
    by_row = recordings[0].labels is not None
    if by_row and cuts[0].length > 1:
        text = "where a window has one answer, its label is the one on its last row"
        diagnostics.note("data-read", text)
    return Dataset(batches, _run_labels([y for _, y in runs], recordings, model, by_row), cuts)


def _runs(cut: Cut, window: Window) -> list[tuple[Array, Array]]:
    """Return the windows of each run, and their labels."""
    recording = cut.recording
    stack = cut.windows(windows.in_type(recording, window.type))
    if recording.labels is not None:
        return [(stack[run], cut.windows(recording.labels)[run]) for run in cut.runs]
    counts = (1 if window.carries else len(run) for run in cut.runs)
    return [(stack[run], np.full(n, recording.label or "")) for run, n in zip(cut.runs, counts)]


def _run_labels(
    labels: Sequence[Array], recordings: Sequence[files.Recording], model: Model, by_row: bool
) -> Labels:
    """A class that only the unused windows have still takes its place among the names."""
    every = [np.unique(r.label or "" if r.labels is None else r.labels) for r in recordings]
    found = Labels.of([*labels, np.concatenate(every)], model.metadata, by_row)
    return replace(found, batches=found.batches[:-1])


def read_expected(
    given: Arrays, model: Model, inputs: Dataset, diagnostics: Diagnostics
) -> list[Batch]:
    """A table or audio holds the first output that is no state."""
    path = _path(given)
    if not path or not (found := files.find_files(path, diagnostics)):
        return _of_used_windows(samples.read_outputs(given, model, diagnostics), inputs.cuts)
    states = model.state_pairs.values()
    index = next((k for k in range(len(model.outputs)) if k not in states), 0)
    value, name = model.output_values[index], model.outputs[index].name
    recordings = files.read_recordings(path, found, files.Wanted(), diagnostics)
    is_pcm = recordings[0].rate and not (value.type.is_float or value.type.quantization)
    values = np.concatenate(
        [windows.in_type(r, value.type) if is_pcm else r.read() for r in recordings]
    )

    def shape(call: Batch) -> expected.Sizes:
        sizes = dict.fromkeys(model.symbols, 1) | sizes_shown(model, call)
        found = [dims.substitute(dim, sizes) for dim in value.shape]
        if not dims.is_static(found):
            why = f"the size of {name!r} depends on the data, so rows cannot be shared out"
            raise UsageError(why, hint="a folder with an .npy file for each sample")
        return dims.static(found)

    with located(str(path)):
        if inputs.cuts:
            port = next(iter(inputs.batches[0]))
            window = Window.of(model, [each.name for each in model.inputs].index(port))
            blanks = (
                np.empty((window.batch_size, c.length, c.recording.width)) for c in inputs.cuts
            )
            shapes = [shape({port: window.calls(blank)[0]}) for blank in blanks]
            stacks = expected.by_window(values, inputs.cuts, shapes, window.batch_size)
        else:
            calls = (samples.stacks_of(model, batch) for batch in inputs.batches)
            shapes = [shape(dict(zip(c, call))) for c in calls for call in zip(*c.values())]
            stacks = expected.by_call(values, shapes)
    return [{name: stack} for stack in stacks]


def _of_used_windows(batches: list[Batch], cuts: Sequence[Cut]) -> list[Batch]:
    total = sum(each.count for each in cuts)
    if cuts and len(batches) == 1 and all(x.shape[:1] == (total,) for x in batches[0].values()):
        used = expected.used_windows(cuts)
        return [{name: array[used] for name, array in batches[0].items()}]
    return batches
