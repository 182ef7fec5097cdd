"""The stages from a model to a file in its place."""

import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lstmconv import progress
from lstmconv.errors import LimitError, UnsupportedError
from lstmconv.formats import files
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.ops import Opaque, Recurrent, operands_of
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.recurrent.base import present
from lstmconv.passes import legalize as legalizer
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.target import Form
from lstmconv.pipeline import signatures
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.verifying import staged_job, under_test
from lstmconv.verification.models import ModelUnderTest

_TIMING_ROUNDS = 3
_MAX_UNROLLED_BYTES = 1 << 29


def choose_form(job: Job) -> None:
    """For the fastest form, each is written and timed on the real runtime."""
    if job.options.export.lstm != "fastest":
        return
    graph, runtime = job.model.graph, job.to.format.runtime_for(job.options.export.profile)
    integer = graph.find(IntegerLstm)  # whose other forms compute in floats
    unknown = graph.find(Opaque)
    if not runtime or integer or unknown or not graph.find(Recurrent):
        job.options = _with_form(job.options, "auto")
        text = f"there is nothing to time here, so {Option('lstm', 'fastest')} acts as auto"
    else:
        seconds = _timings(job)
        best = min(seconds, key=seconds.__getitem__)
        job.options = _with_form(job.options, best)
        listed = ", ".join(f"{form} {1000 * each:.3g} ms" for form, each in seconds.items())
        text = f"{Option('lstm', best)} is the fastest on this machine: {listed}"
    job.diagnostics.note("form-timed", text)


def _with_form(options: Options, form: Form) -> Options:
    return replace(options, export=replace(options.export, lstm=form))


def _timings(job: Job) -> dict[Form, float]:
    from lstmconv.verification.runner import time_call

    def written(form: Form) -> ModelUnderTest:
        trial = job.fork(options=_with_form(job.options, form))
        trial.run([legalize, write])
        return replace(
            under_test(staged_job(trial), trial.to.folder), profile=job.options.export.profile
        )

    models: dict[Form, ModelUnderTest] = {"auto": written("auto")}
    for form in _other_forms(job.model):
        with suppress(UnsupportedError, LimitError):
            models[form] = written(form)
    seconds = dict.fromkeys(models, math.inf)
    # In turns, so that a busy spell touches them all.
    for form in progress.track([*models] * _TIMING_ROUNDS, "Timing each form"):
        seconds[form] = min(seconds[form], time_call(models[form]))
    return seconds


def _other_forms(model: Model) -> list[Form]:
    """Runtimes repack the weights for each unrolled step, which is not tried where that is vast."""
    repacked = sum(
        steps * matrix.type.min_bytes
        for node in model.graph.find(Recurrent)
        if isinstance(steps := node.input.shape[node.op.time_axis], int)
        for matrix in present(operands_of(node).recurrent)
    )
    return ["loop", "unrolled"] if repacked <= _MAX_UNROLLED_BYTES else ["loop"]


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


def publish(job: Job) -> None:
    staged = _stage(job, job.to.path.name) if job.to.format.is_code(job.to.path) else job.staged
    assert staged
    job.files = tuple(files.publish(staged, job.to.path))


def _stage(job: Job, name: str) -> Path:
    """Write the model into a folder of its own, with the files that go beside it."""
    path = Path(tempfile.mkdtemp(dir=job.to.folder), name)
    with progress.step(f"Writing {job.to.path}"):
        job.min_runtime_version = job.to.format.write(
            signatures.models(job), path, job.options.export, job.diagnostics
        )
    return path
