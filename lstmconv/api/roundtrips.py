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
from typing import Any

from lstmconv import hints, progress
from lstmconv.api.comparison import open_with_what_applies, verify
from lstmconv.api.conversion import convert
from lstmconv.api.junit import write_junit
from lstmconv.api.model import Model, load
from lstmconv.api.trip import Outcome, Trip
from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import (
    Error,
    InvalidModelError,
    UnsupportedError,
    UsageError,
    VerificationError,
)
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.catalog import FORMATS, FormatName
from lstmconv.formats.files import publish, staging
from lstmconv.formats.options import Profile, ReadOptions, Shapes
from lstmconv.hints import Option
from lstmconv.passes.state.modes import StateMode
from lstmconv.pipeline.options import check_choice, read_options
from lstmconv.verification.inputs.probes import TYPICAL
from lstmconv.verification.inputs.sizing import Sizer, number
from lstmconv.verification.models import VerifyOptions, check_suffix

_SUFFIXES = tuple(each.suffix for each in FORMATS.values())
_OUTCOMES: dict[type[Error], Outcome] = {
    VerificationError: "different",
    UnsupportedError: "refused",
    InvalidModelError: "invalid",
    UsageError: "invalid",
}


@dataclass(frozen=True)
class _Plan:
    via: Sequence[FormatName]
    read: ReadOptions
    state_pairs: Mapping[str, str]
    profile: Profile
    options: Mapping[str, Any]
    """Keywords that `convert` and `verify` share."""
    syntax: hints.Syntax = field(default_factory=hints.syntax)


def roundtrip(
    paths: PathLike | Iterable[PathLike],
    *,
    via: FormatName | Sequence[FormatName] = (),
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: StateMode = "auto",
    state_pairs: Mapping[str, str] | None = None,
    profile: Profile = "litert",
    drop_cell_clip: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    min_snr: float | None = None,
    seed: int = 0,
    require_runtime: bool = False,
    jobs: int | None = None,
    junit: PathLike | None = None,
) -> list[Trip]:
    """Convert each model, or each in a folder, to every other format and back, and verify both.

    An option that names an input applies to the models that have it. Nothing is kept on disk.
    """
    formats = [via] if isinstance(via, str) else list(dict.fromkeys(via))
    for name in formats:
        check_choice("format", name, FormatName)
    check_choice("state", state, StateMode)
    check_choice("profile", profile, Profile)
    if jobs is not None and jobs < 1:
        raise UsageError(f"{jobs} is not a number of processes", at=str(Option("jobs")))
    bounds: dict[str, Any] = {
        "atol": atol,
        "rtol": rtol,
        "min_snr": min_snr,
        "seed": seed,
        "require_runtime": require_runtime,
    }
    VerifyOptions(**bounds)  # a wrong value is refused once, and not for each model
    options = bounds | {"state": state, "drop_cell_clip": drop_cell_clip}
    plan = _Plan(
        formats, read_options(shapes, constants), dict(state_pairs or {}), profile, options
    )
    models = _models([paths] if isinstance(paths, str | os.PathLike) else paths)
    if not junit:
        return _all_trips(models, plan, jobs)
    path = Path(junit)
    check_suffix("junit", path, ".xml")
    with staging(path) as folder:  # a wrong path is refused before the work is done
        trips = _all_trips(models, plan, jobs)
        write_junit(trips, folder / path.name)
        publish(folder / path.name, path)
    return trips


def _all_trips(models: Sequence[Path], plan: _Plan, jobs: int | None) -> list[Trip]:
    trips = dict(_in_pool(models, plan, jobs or os.cpu_count() or 1))
    for model in (each for each in models if each not in trips):
        # A worker that dies takes the pool along, so what is left runs one model to a pool.
        trips[model] = [Trip(model=model, outcome="error", message="the worker process died")]
        trips.update(_in_pool([model], plan, 1))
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


def _in_pool(models: Sequence[Path], plan: _Plan, jobs: int) -> Iterator[tuple[Path, list[Trip]]]:
    pool = ProcessPoolExecutor(min(jobs, len(models)))
    try:
        futures = {pool.submit(_quietly, model, plan): model for model in models}
        with progress.step("Round trips", len(models)) as advance:
            for future in as_completed(futures):
                yield futures[future], future.result()
                advance()
    except BrokenProcessPool:
        return
    finally:
        pool.shutdown(cancel_futures=True)


def _quietly(path: Path, plan: _Plan) -> list[Trip]:
    """A fork inherits the listener to progress, which only the parent may use."""
    return contextvars.Context().run(hints.using(plan.syntax)(_trips), path, plan)


def _trips(path: Path, plan: _Plan) -> list[Trip]:
    try:
        source = load(Model(open_with_what_applies(path, plan.read)))
    except Exception as error:  # noqa: BLE001 (one bad model does not stop the rest)
        return [_failed(path, error)]
    trips = []
    for via in plan.via or [name for name in FORMATS if name != source.format]:
        start = time.perf_counter()
        try:
            trip = _with_sizes(path, source, via, plan)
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


def _with_sizes(path: Path, source: Model, via: FormatName, plan: _Plan) -> Trip:
    """Where a format refuses dynamic axes, small sizes stand for them."""
    try:
        return _there_and_back(path, source, via, plan)
    except UnsupportedError:
        if not (model := source._model).symbols:
            raise
    sizes = Sizer(model, {}).choose(TYPICAL.steps, TYPICAL.batch)
    ports = zip(model.inputs, model.input_values)
    shapes = {p.name: [number(d, sizes) for d in v.shape] for p, v in ports if not v.type.is_static}
    trip = _there_and_back(path, load(source, shapes=shapes), via, plan)
    listed = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
    pinned = Note("sizes-pinned", f"dynamic axes were fixed, at {listed}")
    return replace(trip, **note_fields([pinned, *trip.diagnostics]))


def _there_and_back(path: Path, source: Model, via: FormatName, plan: _Plan) -> Trip:
    def profile(name: FormatName) -> Profile:
        return plan.profile if FORMATS[name].profiles else "litert"

    home, ports = (source._job.format or FORMATS[via]).name, source._model.inputs
    pairs = {k: v for k, v in plan.state_pairs.items() if any(p.answers_to(k) for p in ports)}
    options = {**plan.options, "state_pairs": pairs}
    with tempfile.TemporaryDirectory() as folder:
        there = Path(folder, f"there{FORMATS[via].suffix}")
        back = Path(folder, f"back{FORMATS[home].suffix}")
        first = convert(source, there, profile=profile(via), **options)
        convert(there, back, profile=profile(home), verify=False)
        last = verify(source, back, profile=profile(home), **options)
    last.raise_if_failed()
    both = (first.verification, last)
    return Trip(
        model=path,
        outcome="equivalent" if all(v.verdict == "equivalent" for v in both) else "within-bound",
        max_error=max(each.max_error or 0 for each in both),
        **note_fields(first.diagnostics),
    )
