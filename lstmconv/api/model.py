"""Loading a model."""

import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lstmconv import ir
from lstmconv.api import summary
from lstmconv.api.summary import LayerInfo, StateInfo, TensorInfo
from lstmconv.errors import UsageError
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.files import Source
from lstmconv.formats.mapping import release, releasing
from lstmconv.formats.options import ReadOptions, Shapes
from lstmconv.pipeline import loading
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options, read_options
from lstmconv.pipeline.stages import LOADING


@runtime_checkable
class Message(Protocol):
    """An `onnx.ModelProto`, described so that `onnx` need not be imported."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class MappedFileOwner:
    """Has a job, whose files it unmaps as soon as it goes, and not at the next collection."""

    _job: Job

    def __del__(self) -> None:
        if hasattr(self, "_job") and self._job.source:
            job, files = weakref.ref(self._job), self._job.source.files()
            vars(self).clear()
            if job() is None:
                release(files)


class Model(MappedFileOwner):
    """A loaded model, to look at or to pass to the other calls. Get one from `load`."""

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def _model(self) -> ir.Model:
        return self._job.run(LOADING)

    @property
    def format(self) -> str | None:
        """`onnx`, `tflite` or `nnapi`; None for a model made from arrays."""
        return self._job.format.name if self._job.format else None

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return summary.port_infos(self._model.inputs, self._model.input_values)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return summary.port_infos(self._model.outputs, self._model.output_values)

    @property
    def state(self) -> tuple[StateInfo, ...]:
        return summary.state_infos(self._model)

    @property
    def lstms(self) -> tuple[LayerInfo, ...]:
        """Each direction of each LSTM, GRU and RNN, in execution order."""
        return summary.layer_infos(self._model)

    def __repr__(self) -> str:
        return f"<lstmconv.Model of {self._job.name}>"


ModelLike = Model | PathLike | bytes | Message


def open_model(given: ModelLike, options: ReadOptions) -> Job:
    """A job whose model has been read, all of it."""
    job = job_for(given, options)
    loading.refuse_unread(job)
    return job


def job_for(given: ModelLike, options: ReadOptions) -> Job:
    """A `Model`'s own is for looking at: fork it to go on."""
    if isinstance(given, Message):
        given = given.SerializeToString()
    if isinstance(given, Model):
        job = given._job
        job = job if options == ReadOptions() else job.restarted(job.options.read | options)
    elif isinstance(given, bytes | bytearray | memoryview):
        job = Job("the model", Options(read=options), Source(memoryview(bytes(given))))
    elif isinstance(given, str | os.PathLike):
        job = loading.open_file(Path(given), Options(read=options))
    else:
        hint = "a path, bytes, an onnx.ModelProto or a lstmconv.Model"
        raise UsageError(f"a {type(given).__name__} is not a model", hint=hint)
    return job


def start_job(given: ModelLike, options: Options) -> Job:
    """A job of its own."""
    job = job_for(given, options.read)
    job = job.restarted(job.options.read) if options.stream else job  # to be read with time free
    return job.fork(options=replace(options, read=job.options.read))


@releasing
def load(
    source: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
) -> Model:
    """Read a model from a path, from bytes, or from an `onnx.ModelProto`."""
    return Model(
        open_model(source, read_options(shapes, constants, signature, keep_outputs, cut_inputs))
    )
