"""Cuts recordings into the windows that a model takes. A window never spans two files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.executor import stored
from lstmconv.formats.recordings.files import Recording
from lstmconv.hints import Hint, Option
from lstmconv.ir import I16, Array, Model, TensorType

_SAMPLES_IN_A_STEP = 160
"""So many samples of audio cost about as much as a row of a table."""
_MIN_WINDOWS = 20


@dataclass(frozen=True, kw_only=True)
class Budget:
    """This bounds how much of long recordings is used, and so the time and the memory."""

    windows: int
    calls: int
    """This holds in place of `windows` for a stream."""
    steps: int
    """This bounds all the windows together."""
    longest: float
    """A dynamic length gets at most so many steps."""
    stretch: int | None = None
    """A stream may start afresh after so many calls. Otherwise it starts only with a file."""


@dataclass(frozen=True, kw_only=True)
class Window:
    """This says how an input holds rows."""

    type: TensorType
    time: int | None
    batch: int | None
    length: int | None
    """The window has so many rows, or else any number."""
    features: int | None
    carries: bool
    """State lasts from one window to the next."""
    frames: int | None = None
    """A stream takes the window in calls of so many rows."""

    @classmethod
    def of(cls, model: Model, index: int) -> "Window":
        type_, (time, batch) = model.input_values[index].type, model.axes(index)
        long = [k for k, size in enumerate(type_.shape) if size != 1 and k != batch]
        if time is None and (long[1:] or not all(isinstance(type_.shape[k], int) for k in long)):
            time = long[0]
        length = 1 if time is None else type_.shape[time]
        sizes = [type_.shape[k] for k in long if k != time]
        fixed = [size for size in sizes if isinstance(size, int)]
        return cls(
            type=type_,
            time=time,
            batch=batch,
            length=length if isinstance(length, int) else None,
            features=math.prod(fixed) if fixed == sizes else None,
            carries=bool(model.state_pairs)
            or any(state.deliberate or length == 1 for state in model.states),
        )

    @property
    def size(self) -> int | None:
        return self.length and self.features and self.length * self.features

    @property
    def batch_size(self) -> int:
        size = 1 if self.batch is None else self.type.shape[self.batch]
        return size if isinstance(size, int) else 1

    def calls(self, windows: Array) -> Array:
        """Lay out windows of the shape [count, rows, columns] as a stack of calls."""
        shape = self.type.shape
        order = [k for k in (self.batch, self.time) if k is not None]
        order += [k for k in range(len(shape)) if k not in order]
        free = {self.batch: 1, self.time: self.length or windows.shape[1]}
        sizes = [n if isinstance(n := shape[k], int) else free.get(k, -1) for k in order]
        stack = windows.reshape(len(windows) // self.batch_size, *sizes)
        return stack.transpose(0, *(1 + np.argsort(order)))


@dataclass(frozen=True)
class Cut:
    """This says where a recording's windows lie, and which of them are used."""

    recording: Recording
    length: int
    hop: int
    runs: Sequence[Array] = ()
    """Each run has the numbers of some windows, and starts from fresh state."""

    @property
    def count(self) -> int:
        return max(self.recording.rows - self.length, 0) // self.hop + 1

    @property
    def rest(self) -> int:
        """Count the rows after the last window. A recording that is too short has fewer than 0."""
        return self.recording.rows - (self.count - 1) * self.hop - self.length

    def windows(self, rows: Array) -> Array:
        """View anything that has a row for each of the recording's as [count, length, columns]."""
        if len(rows) < self.length:
            rows = np.pad(rows, [(0, self.length - len(rows)), (0, 0)])
        return sliding_window_view(rows, self.length, 0)[:: self.hop].swapaxes(1, 2)


def cut(
    given: Path,
    recordings: Sequence[Recording],
    window: Window,
    hop: int | None,
    budget: Budget,
    diagnostics: Diagnostics,
) -> list[Cut]:
    first = recordings[0]
    length, step_rows = _length(first, window, hop), _SAMPLES_IN_A_STEP if first.rate else 1
    longest = budget.longest * step_rows
    if window.frames and math.isfinite(longest):
        longest = (budget.stretch or budget.calls) * window.frames
    overlaps = length and not (window.carries or window.frames or first.rate)
    cuts = []
    for each in recordings:
        own = length or hop or each.rows // max(math.ceil(each.rows / longest), 1)
        if each.rows < own and not each.rate:
            why = f"it has {each.rows} rows, and one window takes {own}"
            raise UsageError(why, at=str(each.path), hint="a longer table")
        cuts.append(Cut(each, own, hop or (1 if overlaps else own)))
    mean = sum(each.length * each.count for each in cuts) // sum(each.count for each in cuts)
    most = budget.calls if window.carries else budget.windows
    most = min(most, max(budget.steps * step_rows // mean, _MIN_WINDOWS))
    if window.frames:
        most = max(budget.calls * window.frames // mean, 1)
    chosen = _in_stretches(cuts, most, budget.stretch) if window.carries else _spread(cuts, most)
    cuts = [replace(each, runs=runs) for each, runs in zip(cuts, chosen)]
    cuts = _in_whole_batches(cuts, window)
    _note(given, cuts, diagnostics)
    return cuts


def _length(recording: Recording, window: Window, hop: int | None) -> int | None:
    """Return the rows in a window, once the columns are known to fit."""
    width, features = recording.width, window.features
    if features in (width, None):
        return window.length
    if width == window.size and not recording.rate:
        return 1
    if width == 1 and window.length == 1 and hop:
        return features
    why = f"the model takes {features} features in each step, and this gives {width}"
    hint: Hint | str = Hint("{} with a column for each feature", Option("columns"))
    if recording.rate:
        hint = "the features that the model was trained on, in an .npz file or a table"
    if width == 1 and window.length == 1:
        hint = Hint("{} if those are consecutive samples; else {}", Option("hop", features), hint)
    raise UsageError(why, at=str(recording.path), hint=hint)


def _evenly(count: int, most: int) -> Array:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _spread(cuts: Sequence[Cut], most: int) -> list[list[Array]]:
    starts = np.cumsum([0, *(each.count for each in cuts)])
    numbers = _evenly(starts[-1], most)
    parts = np.split(numbers, np.searchsorted(numbers, starts[1:-1]))
    return [[part - start] if len(part) else [] for part, start in zip(parts, starts)]


def _in_stretches(cuts: Sequence[Cut], most: int, stretch: int | None) -> list[list[Array]]:
    size = min(stretch, most) if stretch and sum(each.count for each in cuts) > most else most
    runs = [
        (k, np.arange(start, min(start + size, each.count)))
        for k, each in enumerate(cuts)
        for start in range(0, each.count if stretch and not each.recording.label else 1, size)
    ]
    kept = max(len(runs) * most // sum(len(run) for _, run in runs), 1)
    chosen: list[list[Array]] = [[] for _ in cuts]
    for index in _evenly(len(runs), kept):
        chosen[runs[index][0]].append(runs[index][1])
    return chosen


def _in_whole_batches(cuts: list[Cut], window: Window) -> list[Cut]:
    """Leave out the last windows, if they do not fill a call of a fixed batch."""
    size, count = window.batch_size, sum(len(run) for each in cuts for run in each.runs)
    if size > 1 and (window.carries or count < size or len({each.length for each in cuts}) > 1):
        why = f"the model takes {size} sequences in each call, which these files do not fill"
        raise UsageError(why, hint=Hint("a batch of 1, which {} gives", Option("shapes")))
    left, kept = count - count % size, []
    for each in cuts:
        runs = []
        for run in each.runs:
            runs += [run[:left]] if left > 0 else []
            left -= len(run)
        kept.append(replace(each, runs=runs))
    return kept


def _note(given: Path, cuts: Sequence[Cut], diagnostics: Diagnostics) -> None:
    first, total = cuts[0], sum(each.count for each in cuts)
    unit = "audio sample" if first.recording.rate else "row"
    if total > len(cuts):
        sizes = f" of {_counted(first.length, unit)}, with {Option('hop', first.hop)}"
        is_even = len({each.length for each in cuts}) == 1
        diagnostics.note("data-read", f"{given} is cut into {total:,} windows{sizes * is_even}")
    if (used := sum(len(run) for each in cuts for run in each.runs)) < total:
        runs = [run for each in cuts for run in each.runs]
        how = "spread evenly"
        if all(run[-1] - run[0] < len(run) for run in runs) and used > len(runs):
            how = f"in {_counted(len(runs), 'unbroken run')}"
        text = f"{used:,} of the {total:,} windows of {given} are used, {how}"
        diagnostics.note("data-ignored", text)
    rests = [each.rest for each in cuts]
    if dropped := sum(rest for rest in rests if rest > 0):
        text = f"ignoring {_counted(dropped, unit)} in {given}, after a file's last whole window"
        diagnostics.note("data-ignored", text)
    if short := sum(rest < 0 for rest in rests):
        text = f"silence is added to {_counted(short, 'short file')} in {given}, to fill a window"
        diagnostics.note("data-read", text)


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"


def in_type(recording: Recording, type_: TensorType) -> Array:
    """Read a recording as a tensor holds it. Audio lies within ±1, or else fills an int16."""
    values = recording.read()
    if type_.is_float or type_.quantization:
        result = stored(values, type_)
        is_held = np.isfinite(result).all()
    else:
        if recording.rate and type_.dtype == I16:
            values = np.clip(np.round(values * 2**15), -(2**15), 2**15 - 1)
        result = stored(values, type_)
        is_held = np.equal(result, values).all()
    if not is_held:
        why = f"it holds numbers that do not fit the model's {type_.dtype}"
        hint = "an .npz file with the numbers as the model takes them"
        raise UsageError(why, at=str(recording.path), hint=hint)
    return result
