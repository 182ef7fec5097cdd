"""The stages from a file to the model that the user means."""

from dataclasses import replace
from pathlib import Path

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UnsupportedError, UsageError, titled
from lstmconv.formats.files import Source, map_file
from lstmconv.ir import Model
from lstmconv.ops import Recurrent, unread
from lstmconv.passes import prepare
from lstmconv.passes import recover as recovery
from lstmconv.passes import resize as resizing
from lstmconv.passes import simplify as simplifier
from lstmconv.pipeline import signatures
from lstmconv.pipeline.importing import advising, import_file
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options


def open_file(path: Path, options: Options) -> Job:
    with titled(f"cannot read {path}"):
        return Job(str(path), options, Source(map_file(path), path))


def read(job: Job) -> Model:
    """A shape that changes a fixed size goes to the file's own graph, if that can take it."""
    options = job.options.read
    if job.built:
        if options.constants or options.signature or options.cut_inputs:
            raise UsageError("this model has no file to read again", hint="save it first")
        job.pending_shapes = options.shapes
        return job.built
    with titled(f"cannot read {job.name}"), progress.step(f"Reading {job.name}"), advising(job):
        options = signatures.choose(job)
        try:
            model = import_file(job, options)
            takes_shapes = not (job.reading and job.reading.resized) or _has_own_layers(model)
        except UsageError:
            raise
        except Error:
            if not (job.reading and job.reading.resized):
                raise
            takes_shapes = False
        if not takes_shapes:
            model = import_file(job, replace(options, shapes={}))
            job.pending_shapes = options.shapes
    job.diagnostics.extend(job.reading.diagnostics if job.reading else ())
    return model


def refuse_unread(job: Job) -> None:
    """For a job that needs all of its model, and cannot hand an operator on as it is."""
    if problems := unread(job.run([read]).graph):
        with titled(f"cannot read {job.name}"), advising(job):
            raise UnsupportedError.of(problems)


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
    """The importer has cut a file's graph already. This is for a model that has no file."""
    names = job.options.read.keep_outputs
    return prepare.keep_outputs(job.model, names) if names and job.built else None


def resize(job: Job) -> Model | None:
    if not job.pending_shapes:
        return None
    text = "the file's graph fixes other sizes, so its layers were resized"
    job.diagnostics.note("resized", text)
    with titled(f"cannot give {job.name} these shapes"):
        return simplifier.simplify(resizing.resize(job.model, job.pending_shapes))
