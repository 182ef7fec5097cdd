"""Finds the recordings in a file or a folder, and reads their features and their labels."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, located
from lstmconv.formats.arrays import natural_order, note_ignored, reading
from lstmconv.formats.recordings.table import Column, Table, read_table
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array

FOLDER = "folder"
"""These labels are the names of the folders that hold the files."""
_AUDIO, _TABLES = (".wav", ".wave"), (".csv", ".tsv", ".tab")
_RATE_KEY = re.compile(r"(.*[_. ])?(sampl(e|ing)[-_ ]?rate|sr)", re.IGNORECASE)
_INDEX_NAME = re.compile(r"(Unnamed: \d+)?")


@dataclass(frozen=True, kw_only=True)
class Recording:
    """One file, with a row for each step and a column for each feature."""

    path: Path
    rows: int
    width: int
    read: Callable[[], Array]
    rate: int | None = None
    """Audio has so many rows in a second."""
    names: tuple[str, ...] = ()
    labels: Array | None = None
    """This has a row of labels for each row."""
    label: str | None = None
    """This is the class of the whole file."""


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """The columns to take from each file."""

    features: int | None = None
    """The model takes so many in a step. None accepts any number."""
    window_size: int | None = None
    """A row of so many numbered columns is a whole window."""
    columns: str | Sequence[str | int] | None = None
    labels: str | None = None
    needs_labels: bool = False


def find_files(given: object, diagnostics: Diagnostics) -> list[Path]:
    """List the audio files or else the tables at a path. NumPy's files go before both."""
    if not isinstance(given, Path):
        return []
    with reading(given):
        if not given.is_dir():
            return [given] if given.suffix.lower() in _AUDIO + _TABLES else []
        if any(re.search(r"\.(np[yz]|pb)$|^test_data_set_", p.name) for p in given.iterdir()):
            return []
        inside = (path.relative_to(given) for path in given.rglob("*") if path.is_file())
        shown = [path for path in inside if not any(part[0] == "." for part in path.parts)]
    shown.sort(key=lambda path: [*map(natural_order, map(Path, path.parts))])
    for suffixes in (_AUDIO, _TABLES):
        if files := [given / path for path in shown if path.suffix.lower() in suffixes]:
            others = [path.as_posix() for path in shown if path.suffix.lower() not in suffixes]
            note_ignored(others, f"in {given}, as its {suffixes[0]} files are read", diagnostics)
            return files
    return []


def read_recordings(
    given: Path, files: Sequence[Path], wanted: Wanted, diagnostics: Diagnostics
) -> list[Recording]:
    read = _audio if files[0].suffix.lower() in _AUDIO else _table
    recordings = []
    for path in files:
        with located(str(path)):
            each = read(path, given, wanted, diagnostics)
            if wanted.needs_labels and each.labels is None:
                each = replace(each, label=_folder_label(path, given, wanted))
            recordings.append(each)
            _check_alike(recordings[0], each)
    return recordings


def check_rate(recording: Recording, facts: Mapping[str, object]) -> None:
    """`facts` are the model's metadata and its constants, where it may state its sample rate."""
    for key in filter(_RATE_KEY.fullmatch, facts if recording.rate else ()):
        stated = re.fullmatch(r"\[?(\d+)(\.0*)?\]?", str(facts[key]).strip())
        if stated and int(stated[1]) != recording.rate:
            why = f"its sample rate is {recording.rate} Hz, and the model's {key!r} is {stated[1]}"
            hint = _resampling(recording.path, int(stated[1]))
            raise UsageError(why, at=str(recording.path), hint=hint)


def _resampling(path: Path, rate: int) -> str:
    return f'resample it: ffmpeg -i "{path}" -ar {rate} resampled.wav'


def _check_alike(first: Recording, other: Recording) -> None:
    if first.rate and other.rate != first.rate:
        why = f"the sample rates are mixed: {other.rate} Hz here, {first.rate} Hz in {first.path}"
        raise UsageError(why, hint=_resampling(other.path, first.rate))
    is_named = all(first.names) and all(other.names)
    if other.width != first.width or (is_named and other.names != first.names):
        why = f"its columns are {_listed(other.names)}, and {first.path} has {_listed(first.names)}"
        raise UsageError(why, hint=Option("columns", ",".join(first.names)) if is_named else "")


def _folder_label(path: Path, given: Path, wanted: Wanted) -> str:
    if wanted.labels != FOLDER:
        why = f"audio has no column {wanted.labels!r}"
        raise UsageError(
            why, hint=Hint("{}, with a folder for each class", Option("labels", FOLDER))
        )
    folders = path.relative_to(given).parts[:-1]
    if not folders:
        why = "this file is in no folder of a class"
        raise UsageError(why, hint="a folder that has one folder for each class, as in yes/1.wav")
    return folders[0]


@contextmanager
def _decoding() -> Iterator[None]:
    import soundfile

    try:
        yield
    except soundfile.LibsndfileError as error:
        why = f"this cannot be read as audio: {error.error_string}"
        raise UsageError(why, hint="save it again as a WAV file of PCM or floats") from error


def _audio(path: Path, given: Path, wanted: Wanted, diagnostics: Diagnostics) -> Recording:
    """Only the header is read here, as a large folder is not used whole."""
    import soundfile

    with reading(path), path.open("rb") as file, _decoding():
        info = soundfile.info(file)
    if not info.frames:
        raise UsageError("this file holds no audio", hint="leave it out")
    names = [str(k + 1) for k in range(info.channels)]
    asked = names if wanted.columns is None else _split(wanted.columns, names)
    if not set(asked) <= set(names):
        why = f"its channels are {_listed(names)}, and not {_listed(asked)}"
        raise UsageError(why, hint=Option("columns", "1"))
    if mixes := len(asked) > 1 and len(asked) != wanted.features:
        text = f"the channels in {given} are averaged; {Option('columns', '1')} takes the first"
        diagnostics.note("data-read", text)

    def read() -> Array:
        with located(str(path)), reading(path), path.open("rb") as file, _decoding():
            audio = soundfile.read(file, dtype="float32", always_2d=True)[0]
        audio = audio[:, [*map(names.index, asked)]]
        return np.asarray(audio.mean(1, keepdims=True) if mixes else audio)

    width = 1 if mixes else len(asked)
    return Recording(path=path, rows=info.frames, width=width, read=read, rate=info.samplerate)


def _table(path: Path, given: Path, wanted: Wanted, diagnostics: Diagnostics) -> Recording:
    table = read_table(path)
    if count := table.skipped_lines:
        text = f"ignoring {count} line{'s' * (count != 1)} of text above the rows in {given}"
        diagnostics.note("data-ignored", text)
    for line in table.totals_lines:
        diagnostics.note("data-ignored", f"ignoring the totals on line {line} of {path}")
    if table.empty_rows:
        diagnostics.note("data-ignored", f"ignoring empty rows between the others in {given}")
    labels = _label_columns(table, wanted)
    rest = [each for each in table.columns if all(each is not label for label in labels)]
    if wanted.columns is None:
        features = _features(rest, wanted)
        why = "as the features are the columns of numbers, without an index"
    else:
        features = _named(table, wanted.columns, "columns")
        why = f"as {Option('columns')} names others"
    unused = [c.name or c.number for c in rest if all(c is not each for each in features)]
    note_ignored(unused, f"among the columns in {given}, {why}", diagnostics)
    values = np.stack([each.as_numbers() for each in features], 1)
    return Recording(
        path=path,
        rows=table.rows,
        width=len(features),
        read=lambda: values,
        names=tuple(each.name for each in features),
        labels=np.stack([c.values() for c in labels], 1)
        if labels and wanted.needs_labels
        else None,
    )


def _label_columns(table: Table, wanted: Wanted) -> list[Column]:
    try:
        return _named(table, wanted.labels, "labels") if wanted.labels else []
    except UsageError:
        if wanted.needs_labels and wanted.labels != FOLDER:
            raise
        return []


def _features(columns: Sequence[Column], wanted: Wanted) -> list[Column]:
    numeric = [each for each in columns if each.numbers is not None]
    is_named = any(each.name for each in columns)
    numeric = [each for each in numeric if not (is_named and numeric[1:] and _is_index(each))]
    is_numbered = len({re.sub(r"\d+", "", each.name) for each in numeric}) == 1
    count = wanted.features or max(len(numeric), 1)
    if len(numeric) == count or (len(numeric) == wanted.window_size and is_numbered):
        return numeric
    why = (
        f"the model takes {count} feature{'s' * (count != 1)}, and the table has {len(numeric)} "
        f"column{'s' * (len(numeric) != 1)} of numbers: {_listed(_keys(numeric))}"
    )
    if len(numeric) < count:
        texts = [f"{c} holds {_first_cell(c)}" for c in columns if c.numbers is None]
        hint = f"a column of plain numbers for each feature, or {Option('columns')} to name them"
        raise UsageError("; ".join([why, *texts[:3]]), hint=hint)
    # A column that only rises is most likely a count or a time.
    likely = sorted(numeric, key=lambda each: bool(np.all(np.diff(np.asarray(each.numbers)) > 0)))
    chosen = ",".join(_keys(sorted(likely[:count], key=lambda each: each.number)))
    raise UsageError(why, hint=Hint("{}, or whichever are the features", Option("columns", chosen)))


def _first_cell(column: Column) -> str:
    return next(map(repr, column.cells.dropna()), "nothing")


def _is_index(column: Column) -> bool:
    """pandas and R write the rows' numbers first, and give them no name."""
    is_unnamed = column.number == 1 and _INDEX_NAME.fullmatch(column.name)
    return bool(is_unnamed and not np.any(np.asarray(column.numbers) % 1))


def _keys(columns: Sequence[Column]) -> list[str]:
    """Return what names each column in an option."""
    names = [each.name for each in columns]
    return [
        c.name if c.name and "," not in c.name and names.count(c.name) == 1 else str(c.number)
        for c in columns
    ]


def _split(asked: str | Sequence[str | int], names: Sequence[str]) -> list[str]:
    parts = asked.split(",") if isinstance(asked, str) else asked
    return [str(asked)] if asked in names else [str(each).strip() for each in parts]


def _named(table: Table, asked: str | Sequence[str | int], keyword: str) -> list[Column]:
    def column(key: str) -> Column:
        found = [each for each in table.columns if key and each.name == key]
        found = found or [c for c in table.columns if key and _loose(c.name) == _loose(key)]
        found = found or [each for each in table.columns if str(each.number) == key]
        if len(found) != 1:
            why = f"the table has {len(found) or 'no'} column{'s' * bool(found)} named {key!r}"
            hint = Hint("{} with some of {}", Option(keyword), _listed(_keys(table.columns)))
            raise UsageError(why, hint=hint)
        return found[0]

    return [column(key) for key in _split(asked, [each.name for each in table.columns]) or [""]]


def _loose(name: str) -> str:
    return " ".join(name.casefold().split())


def _listed(names: Sequence[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
