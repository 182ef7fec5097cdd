"""The stages from a model to a staged file."""

from pathlib import Path

from lstmconv import progress
from lstmconv.errors import UnsupportedError
from lstmconv.formats import files
from lstmconv.ir import Model
from lstmconv.passes import legalize as legalizer
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.pipeline import signatures
from lstmconv.pipeline.job import Job


def legalize(job: Job) -> Model:
    if job.options.export.lstm == "fused" and (loops := [*unrecovered_loops(job.model.graph)]):
        raise UnsupportedError.of(loops)
    with progress.step(f"Legalizing for {job.target.name}"):
        return legalizer.legalize(job.model, job.target, job.options.export.lstm, job.diagnostics)


def write(job: Job) -> None:
    """Source code cannot be read back or run, so the model file that it holds is staged first."""
    format_, path = job.to.format, job.to.path
    if job.format is not format_:
        _note_annotations(job)
    job.staged = _stage(job, f"model{format_.suffix}" if format_.is_code(path) else path.name)


def _note_annotations(job: Job) -> None:
    held = {key: each for key, each in job.model.annotations.items() if each and key[0] != "_"}
    lost = (
        f"{key} {', '.join(map(repr, each))}" if isinstance(each, dict) else key
        for key, each in held.items()
    )
    if held:
        text = f"{job.to.format.title} has no place for the source's {'; '.join(lost)}"
        job.diagnostics.note("metadata-dropped", text)


def write_code(job: Job) -> None:
    if job.to.format.is_code(job.to.path):
        job.staged = _stage(job, job.to.path.name)


def _stage(job: Job, name: str) -> Path:
    """Write the model into a folder of its own, with the files that go beside it."""
    path = files.new_folder(job.to.folder) / name
    with progress.step(f"Writing {job.to.path}"):
        job.min_runtime_version = job.to.format.write(
            signatures.models(job), path, job.options.export, job.diagnostics
        )
    return path
