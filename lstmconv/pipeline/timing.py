"""`--lstm fastest`: each form is written, and timed on the real runtime."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lstmconv import progress
from lstmconv.errors import LimitError, UnsupportedError
from lstmconv.formats.mapping import releasing
from lstmconv.formats.samples import Batch
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Opaque, Recurrent, operands_of
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.recurrent.base import present
from lstmconv.passes.target import Form
from lstmconv.pipeline import exporting, streaming
from lstmconv.pipeline.given import given_inputs
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.verifying import staged_job, under_test
from lstmconv.verification.models import ModelUnderTest

_TIMING_ROUNDS = 3
_MAX_UNROLLED_BYTES = 1 << 29


def choose_form(job: Job) -> None:
    if job.options.export.lstm != "fastest":
        return
    graph, runtime = job.model.graph, job.to.format.runtime_for(job.options.export.profile)
    integer = graph.find(IntegerLstm)  # whose other forms compute in floats
    unknown = graph.find(Opaque)
    if not runtime or integer or unknown or not graph.find(Recurrent):
        job.options = _with_form(job.options, "auto")
        text = f"there is nothing to time here, so {Option('lstm', 'fastest')} acts as auto"
    else:
        call = _sample_call(job)
        seconds = _timings(job, call)
        best = min(seconds, key=seconds.__getitem__)
        job.options = _with_form(job.options, best)
        listed = ", ".join(f"{form} {1000 * each:.3g} ms" for form, each in seconds.items())
        where = f"on this machine, at {_sizes(job, call)}"
        text = f"{Option('lstm', best)} is the fastest {where}: {listed}"
    job.diagnostics.note("form-timed", text)


def _with_form(options: Options, form: Form) -> Options:
    return replace(options, export=replace(options.export, lstm=form))


def _sample_call(job: Job) -> list[Array]:
    """The user's call of median size, with zeros for inputs that it lacks, or a made-up one."""
    from lstmconv.verification.inputs import probes, replay

    model, batches = job.model, given_inputs(job)
    if not batches:
        spec = probes.ProbeSpec("timed", steps=50, batch=1, calls=1)
        return probes.InputGenerator(model).make(spec).calls[0]
    if streamed := job.streamed:
        clip = replay.clips(streamed, *_as_given(streamed.whole, batches[0]))[0]
        batches = streaming.calls_of(streamed, clip, model)[:1]
    given = (replay.from_arrays(model, *_as_given(model, batch), {}) for batch in batches)
    calls = [call for probe in given for call in probe.calls]
    return sorted(calls, key=lambda call: sum(array.size for array in call))[len(calls) // 2]


def _as_given(model: Model, batch: Batch) -> tuple[Batch, dict[int, Array]]:
    """The arrays that this model takes, and a zero for each input in case it has none."""
    arrays = {name: x for name, x in batch.items() if any(p.answers_to(name) for p in model.inputs)}
    return arrays, dict.fromkeys(range(len(model.inputs)), np.zeros(()))


def _sizes(job: Job, call: Sequence[Array]) -> str:
    listed = ", ".join(f"{port.name} {list(x.shape)}" for port, x in zip(job.model.inputs, call))
    if job.options.inputs is not None or not job.model.symbols:
        return listed
    return f"the made-up sizes {listed} ({Option('inputs')} or {Option('shapes')} gives yours)"


@releasing
def _timings(job: Job, call: Sequence[Array]) -> dict[Form, float]:
    from lstmconv.verification.runner import time_call

    def written(form: Form) -> ModelUnderTest:
        trial = job.fork(options=_with_form(job.options, form))
        trial.run([exporting.legalize, exporting.write])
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
        seconds[form] = min(seconds[form], time_call(models[form], call))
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
