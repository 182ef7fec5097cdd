"""Taking many models to other formats and back, in a process pool."""

import contextvars
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from lstmconv import errors, hints, progress
from lstmconv.api.comparison import import_what_applies, verify
from lstmconv.api.conversion import convert
from lstmconv.api.junit import write_junit
from lstmconv.api.keywords import RoundtripKeywords, takes
from lstmconv.api.model import Model, load
from lstmconv.api.trip import Outcome, Trip
from lstmconv.choices import FormatName
from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import Error, UnsupportedError, UsageError, VerificationError
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.catalog import FORMATS, Format
from lstmconv.formats.exclusion import check_names
from lstmconv.formats.publishing import publish, refuse_overwriting, staging
from lstmconv.hints import Option
from lstmconv.pipeline import loading
from lstmconv.pipeline.importing import refuse_unread
from lstmconv.pipeline.options import Options, check_choice
from lstmconv.verification.inputs.probes import TYPICAL
from lstmconv.verification.inputs.sizing import Sizer, number
from lstmconv.verification.models import check_suffix

_SUFFIXES = tuple(each.suffix for each in FORMATS.values())
_FOR_SOME = ("shapes", "constants", "assume", "state_pairs", "profile", "without_ops")
"""These keywords apply only to the models or the formats that they fit."""
_OUTCOMES: dict[type[Error], Outcome] = {
    VerificationError: "different",
    UnsupportedError: "refused",
    errors.InvalidModelError: "invalid",
    UsageError: "invalid",
}


@dataclass(frozen=True)
class _Request:
    via: Sequence[FormatName]
    options: Options
    keywords: Mapping[str, Any]
    """`convert` and `verify` take these for every model and format."""
    syntax: hints.Syntax = field(default_factory=hints.syntax)


@takes(RoundtripKeywords)
def roundtrip(
    paths: PathLike | Iterable[PathLike],
    *,
    via: FormatName | Sequence[FormatName] = (),
    jobs: int | None = None,
    junit: PathLike | None = None,
    **keywords: Unpack[RoundtripKeywords],
) -> list[Trip]:
    """Convert each model, or each in a folder, to every other format and back, and verify both.

    An option that names an input applies to the models that have it. Nothing is kept on disk.
    """
    formats = [via] if isinstance(via, str) else list(dict.fromkeys(via))
    for name in formats:
        check_choice("format", name, FormatName)
    if jobs is not None and jobs < 1:
        raise UsageError(f"{jobs} is not a number of processes", at=str(Option("jobs")))
    shared = {name: each for name, each in keywords.items() if name not in _FOR_SOME}
    request = _Request(formats, Options.of(keywords), shared)
    if excluded := request.options.export.without_ops:
        check_names(excluded, {n for each in FORMATS.values() for n in each.operator_names.known})
    models = _models([paths] if isinstance(paths, str | os.PathLike) else paths)
    if not junit:
        return _all_trips(models, request, jobs)
    path = Path(junit)
    check_suffix("junit", path, ".xml")
    refuse_overwriting([path], models)
    with staging(path) as folder:  # a wrong path is refused before the work is done
        trips = _all_trips(models, request, jobs)
        write_junit(trips, folder / path.name)
        publish(folder / path.name, path)
    return trips


def _all_trips(models: Sequence[Path], request: _Request, jobs: int | None) -> list[Trip]:
    trips = dict(_in_pool(models, request, jobs or os.cpu_count() or 1))
    for model in (each for each in models if each not in trips):
        # A worker that dies takes the pool along, so what is left runs one model to a pool.
        trips[model] = [Trip(model=model, outcome="error", message="the worker process died")]
        trips.update(_in_pool([model], request, 1))
    return [trip for model in models for trip in trips[model]]


def _models(paths: Iterable[PathLike]) -> list[Path]:
    found: list[Path] = []
    for path in map(Path, paths):
        named = (p for p in path.rglob("*") if p.name.lower().endswith(_SUFFIXES))
        found += sorted(p for p in named if not p.is_dir()) if path.is_dir() else [path]
    if not found:
        hint = f"name files, or folders that hold {', '.join(_SUFFIXES)} files"
        raise UsageError("no model was found", hint=hint)
    return list(dict.fromkeys(found))


def _in_pool(
    models: Sequence[Path], request: _Request, jobs: int
) -> Iterator[tuple[Path, list[Trip]]]:
    pool = ProcessPoolExecutor(min(jobs, len(models)))
    try:
        futures = {pool.submit(_quietly, model, request): model for model in models}
        with progress.step("Round trips", len(models)) as advance:
            for future in as_completed(futures):
                yield futures[future], future.result()
                advance()
    except BrokenProcessPool:
        return
    finally:
        pool.shutdown(cancel_futures=True)


def _quietly(path: Path, request: _Request) -> list[Trip]:
    """A fork inherits the listener to progress, which only the parent may use."""
    return contextvars.Context().run(hints.using(request.syntax)(_trips), path, request)


def _trips(path: Path, request: _Request) -> list[Trip]:
    try:
        refuse_unread(imported := import_what_applies(path, request.options.read))
        source = Model(loading.load(imported))
    except Exception as error:  # noqa: BLE001 (one bad model does not stop the rest)
        return [_failed(path, error)]
    trips = []
    for via in request.via or [name for name in FORMATS if name != source.format]:
        start = time.perf_counter()
        try:
            trip = _with_sizes(path, source, via, request)
        except Exception as error:  # noqa: BLE001
            trip = _failed(path, error)
        trips.append(replace(trip, via=via, seconds=time.perf_counter() - start))
    return trips


def _failed(path: Path, error: Exception) -> Trip:
    kinds = [outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind)]
    found = error.verification if isinstance(error, VerificationError) else None
    return Trip(
        model=path,
        outcome=kinds[0] if kinds else "error",
        max_error=found.max_error if found else None,
        message=str(error) if isinstance(error, Error) else repr(error),
    )


def _with_sizes(path: Path, source: Model, via: FormatName, request: _Request) -> Trip:
    """Where a format refuses dynamic axes, small sizes stand for them."""
    try:
        return _there_and_back(path, source, via, request)
    except UnsupportedError:
        if not (model := source._model).symbols:
            raise
    sizes = Sizer(model, {}).choose(TYPICAL.steps, TYPICAL.batch)
    ports = zip(model.inputs, model.input_values)
    shapes = {p.name: [number(d, sizes) for d in v.shape] for p, v in ports if not v.type.is_static}
    trip = _there_and_back(path, load(source, shapes=shapes), via, request)
    listed = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
    pinned = Note("sizes-pinned", f"dynamic axes were fixed, at {listed}")
    return replace(trip, **note_fields([pinned, *trip.diagnostics]))


def _there_and_back(path: Path, source: Model, via: FormatName, request: _Request) -> Trip:
    def own(format_: Format) -> dict[str, Any]:
        export, known = request.options.export, format_.operator_names.known
        return {
            "profile": export.profile if format_.profiles else None,
            "without_ops": [each for each in export.without_ops if each in known],
        }

    home, ports = source._loaded.imported.source.format or FORMATS[via], source._model.inputs
    pairs = request.options.state_pairs.items()
    named = {k: v for k, v in pairs if any(port.answers_to(k) for port in ports)}
    options = {**request.keywords, "state_pairs": named}
    with tempfile.TemporaryDirectory() as folder:
        there = Path(folder, f"there{FORMATS[via].suffix}")
        back = Path(folder, f"back{home.suffix}")
        first = convert(source, there, **own(FORMATS[via]), **options)
        convert(there, back, **own(home), verify=False)
        last = verify(source, back, profile=own(home)["profile"], **options)
    last.raise_if_failed()
    both = (first.verification, last)
    return Trip(
        model=path,
        outcome="equivalent" if all(v.verdict == "equivalent" for v in both) else "within-bound",
        max_error=max(each.max_error or 0 for each in both),
        **note_fields(first.diagnostics),
    )
