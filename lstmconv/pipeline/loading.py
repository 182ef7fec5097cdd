"""The stages from a file to the model that the user means."""

from dataclasses import replace
from pathlib import Path

from lstmconv import progress
from lstmconv.errors import UnsupportedError, UsageError, titled
from lstmconv.formats.files import Source
from lstmconv.formats.options import ReadOptions
from lstmconv.ir import Model
from lstmconv.ops import unread
from lstmconv.passes import prepare
from lstmconv.passes import recover as recovery
from lstmconv.passes import simplify as simplifier
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.time import with_time_named
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.pipeline import resizing, signatures
from lstmconv.pipeline.importing import advising
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options


def open_file(path: Path, options: Options) -> Job:
    with titled(f"cannot read {path}"):
        return Job(str(path), options, Source.open(path))


def read(job: Job) -> Model:
    if job.options.stream:
        job.options = replace(job.options, read=with_time_free(job))
    options = job.options.read
    if job.built:
        if options.constants or options.signature or options.cut_inputs:
            raise UsageError("this model has no file to read again", hint="save it first")
        job.pending_shapes = options.shapes
        return job.built
    with titled(f"cannot read {job.name}"), progress.step(f"Reading {job.name}"), advising(job):
        model = resizing.import_with_shapes(job, signatures.choose(job))
    job.diagnostics.extend(job.context.diagnostics if job.context else ())
    return model


def with_time_free(job: Job) -> ReadOptions:
    """The job's options, with shapes that name the axis of time."""
    options = job.options.read
    if any(TIME.name in shape for shape in options.shapes.values()):
        return options
    try:
        model = load_again(job, resizing.exported_options(options))
    except UnsupportedError:
        model = load_again(job, options)
    with titled(f"cannot stream {job.name}"):
        return replace(options, shapes=with_time_named(model, options.shapes))


def load_again(job: Job, options: ReadOptions) -> Model:
    return job.unstreamed(options).run([read, simplify, recover, cut, resize])


def refuse_unread(job: Job) -> None:
    """For a job that needs all of its model, and cannot hand an operator on as it is."""
    if problems := unread(job.run([read]).graph):
        with titled(f"cannot read {job.name}"), advising(job):
            raise UnsupportedError.of(problems)


def simplify(job: Job) -> Model:
    with titled(f"cannot read {job.name}"), progress.step("Simplifying"):
        return simplifier.simplify(job.model)


def recover(job: Job) -> Model:
    with titled(f"cannot read {job.name}"), progress.step("Recovering layers"):
        model = recovery.recover(job.model, job.diagnostics)
    for loop in unrecovered_loops(model.graph):
        job.diagnostics.note("loop-kept", f"{loop.at}: {loop.why}", loop.at)
    return model


def cut(job: Job) -> Model | None:
    """The importer has cut a file's graph already. This is for a model that has no file."""
    names = job.options.read.keep_outputs
    return prepare.keep_outputs(job.model, names) if names and job.built else None


def resize(job: Job) -> Model | None:
    if not job.pending_shapes:
        resizing.note_readings(job, job.after[read], job.model)
        return None
    with titled(f"cannot give {job.name} these shapes"):
        model = resizing.resized(job, job.after[simplify])
    resizing.note_readings(job, job.after[read], model)
    outputs = zip(model.outputs, model.output_values)
    listed = ", ".join(f"{port.name!r} {list(value.shape)}" for port, value in outputs)
    text = f"the file's graph fixes other sizes, so its layers were resized, to give {listed}"
    if not job.options.stream:
        job.diagnostics.note("resized", text)
    return model
