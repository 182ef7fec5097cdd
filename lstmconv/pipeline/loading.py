"""The stages from a file to the model that the user means."""

from dataclasses import replace
from pathlib import Path

from lstmconv import limits, progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UsageError, titled
from lstmconv.formats.files import Source, map_file
from lstmconv.formats.options import ReadOptions
from lstmconv.formats.reading import Reading
from lstmconv.ir import Dim, Model, Symbol
from lstmconv.ir.dims import ImpliedSizeError
from lstmconv.ops import Recurrent
from lstmconv.passes import prepare
from lstmconv.passes import recover as recovery
from lstmconv.passes import resize as resizing
from lstmconv.passes import simplify as simplifier
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options


def open_file(path: Path, options: Options) -> Job:
    with titled(f"cannot read {path}"):
        return Job(str(path), options, Source(map_file(path), path))


def read(job: Job) -> Model:
    """A shape that changes a fixed size goes to the file's own graph, if that can take it."""
    options = job.options.read
    if job.built:
        if options.constants or options.signature:
            raise UsageError("this model has no file to read again", hint="save it first")
        job.pending_shapes = options.shapes
        return job.built
    with titled(f"cannot read {job.name}"), progress.step(f"Reading {job.name}"):
        try:
            model, reading = _import(job, options)
            takes_shapes = not reading.resized or _has_own_layers(model)
        except UsageError:
            raise
        except Error:
            if not options.shapes:
                raise
            takes_shapes = False
        if not takes_shapes:
            model, reading = _import(job, replace(options, shapes={}))
            job.pending_shapes = options.shapes
    job.changes_fixed_sizes = reading.resized
    job.diagnostics.extend(reading.diagnostics)
    return model


def _import(job: Job, options: ReadOptions) -> tuple[Model, Reading]:
    """Where the graph ties one dynamic axis to another, or to a number, this starts again."""
    assert job.source and job.format
    implied: dict[Symbol, Dim] = {}
    while True:
        reading = Reading(options, implied)
        try:
            with limits.metered_folding(job.source.size):
                return job.format.read(job.source, reading), reading
        except ImpliedSizeError as error:
            if error.symbol in implied:
                raise
            implied[error.symbol] = error.size


def _has_own_layers(model: Model) -> bool:
    """A loop or unrolled cell has its length built in, and would read part of a longer input."""
    recovered = recovery.recover(simplifier.simplify(model), Diagnostics())
    return len(model.graph.find(Recurrent)) >= len(recovered.graph.find(Recurrent))


def simplify(job: Job) -> Model:
    with titled(f"cannot read {job.name}"), progress.step("Simplifying"):
        return simplifier.simplify(job.model)


def recover(job: Job) -> Model:
    with titled(f"cannot read {job.name}"), progress.step("Recovering layers"):
        return recovery.recover(job.model, job.diagnostics)


def cut(job: Job) -> Model | None:
    names = job.options.read.keep_outputs
    return prepare.keep_outputs(job.model, names) if names else None


def resize(job: Job) -> Model | None:
    if not job.pending_shapes:
        return None
    text = "the file's graph fixes other sizes, so its layers were resized"
    job.diagnostics.note("resized", text)
    with titled(f"cannot give {job.name} these shapes"):
        return simplifier.simplify(resizing.resize(job.model, job.pending_shapes))
