"""Writing a model into a staging folder, in the form that was asked for or the fastest one."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from lstmconv import ir, progress
from lstmconv.api.opening import open_source
from lstmconv.api.subjects import subject
from lstmconv.errors import LimitError, UnsupportedError
from lstmconv.formats import registry
from lstmconv.formats.base import ExportOptions
from lstmconv.formats.reading import Reading
from lstmconv.formats.sniff import SUFFIXES, FormatName, target_suffix
from lstmconv.ops import Recurrent, operands_of
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent import present
from lstmconv.passes.target import Form
from lstmconv.verification.models import ModelUnderTest

# Source code cannot be read back or run, so the model file that it holds is checked in its place.
_CHECKED_AS = {".c": ".nnapi.json", ".tflite.cc": ".tflite"}
_TIMING_ROUNDS = 3
_MAX_UNROLLED_BYTES = 1 << 29


@dataclass(frozen=True)
class StagedFile:
    """A model file that is written, and not yet in its place."""

    path: Path
    format: FormatName
    options: ExportOptions
    legalized: ir.Model
    notes: list[str]

    def subject(self, name: str) -> ModelUnderTest:
        return subject(
            open_source(self.path, Reading()),
            self.path.parent,
            name=name,
            profile=self.options.profile,
        )


def write_draft(model: ir.Model, target: Path, options: ExportOptions, folder: Path) -> StagedFile:
    suffix = target_suffix(target)
    name = f"model{_CHECKED_AS[suffix]}" if suffix in _CHECKED_AS else target.name

    def write(form: Form) -> StagedFile:
        path, chosen = folder / form / name, replace(options, lstm=form)
        notes: list[str] = []
        path.parent.mkdir()
        with progress.step(f"Writing {target}"):
            legalized = registry.write(model, SUFFIXES[suffix], path, chosen, notes)
        return StagedFile(path, SUFFIXES[suffix], chosen, legalized, notes)

    if options.lstm != "fastest":
        return write(options.lstm)
    drafts = [write("auto")]
    integer = model.graph.find(IntegerLstm)  # whose other forms compute in floats
    if drafts[0].format == "nnapi" or integer or not model.graph.find(Recurrent):
        drafts[0].notes.append("there is nothing to time here, so --lstm fastest acts as auto")
        return drafts[0]
    for form in _other_forms(model):
        with contextlib.suppress(UnsupportedError, LimitError):
            drafts.append(write(form))
    return _fastest(drafts)


def _other_forms(model: ir.Model) -> list[Form]:
    """Runtimes repack the weights for each unrolled step, which is not tried where that is vast."""
    repacked = sum(
        steps * matrix.type.min_bytes
        for node in model.graph.find(Recurrent)
        if isinstance(steps := node.input.shape[node.op.time_axis], int)
        for matrix in present(operands_of(node).recurrent)
    )
    return ["loop", "unrolled"] if repacked <= _MAX_UNROLLED_BYTES else ["loop"]


def _fastest(drafts: list[StagedFile]) -> StagedFile:
    from lstmconv.verification.runner import time_call

    subjects = [draft.subject(draft.options.lstm) for draft in drafts]
    turns = progress.track(subjects * _TIMING_ROUNDS, "Timing each form")
    times = [time_call(subject) for subject in turns]  # in turns, so a busy spell touches them all
    seconds = [min(times[k :: len(drafts)]) for k in range(len(drafts))]
    best = drafts[seconds.index(min(seconds))]
    listed = ", ".join(f"{d.options.lstm} {1000 * s:.3g} ms" for d, s in zip(drafts, seconds))
    best.notes.append(f"--lstm {best.options.lstm} is the fastest on this machine: {listed}")
    return best


def final_file(draft: StagedFile, target: Path, folder: Path) -> Path:
    """The file that becomes `target`, alone in its folder with those that go beside it."""
    if target_suffix(target) not in _CHECKED_AS:
        return draft.path
    path = folder / "source" / target.name
    path.parent.mkdir()
    if draft.format == "tflite":
        from lstmconv.formats.tflite.c_array import write_c_array

        write_c_array(draft.path.read_bytes(), path)
    else:
        registry.package(draft.format).write(draft.legalized, path, draft.options, [])
    return path
