"""Loading a model."""

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, Unpack, runtime_checkable

from lstmconv import ir
from lstmconv.api import summary
from lstmconv.api.keywords import ReadKeywords, takes
from lstmconv.api.summary import LayerInfo, StateInfo, TensorInfo
from lstmconv.errors import UsageError
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.files import Source
from lstmconv.formats.mapping import release, releasing
from lstmconv.formats.options import ReadOptions
from lstmconv.pipeline import loading
from lstmconv.pipeline.importing import Imported, import_model, refuse_unread
from lstmconv.pipeline.loading import Loaded
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.settling import load_settled
from lstmconv.pipeline.source import ModelSource


@runtime_checkable
class Message(Protocol):
    """This describes an `onnx.ModelProto`, so that `onnx` need not be imported."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


class MappedFileOwner:
    """Unmaps the files of its model as soon as it goes, and not at the next collection."""

    _loaded: Loaded

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            loaded, files = weakref.ref(self._loaded), self._loaded.imported.source.paths
            vars(self).clear()
            if loaded() is None:
                release(files)


class Model(MappedFileOwner):
    """A loaded model, to look at or to pass to the other calls. Get one from `load`."""

    def __init__(self, loaded: Loaded) -> None:
        self._loaded = loaded

    @property
    def _model(self) -> ir.Model:
        return self._loaded.model

    @property
    def format(self) -> str | None:
        """This is `onnx`, `tflite` or `nnapi`, or None for a model that was made from arrays."""
        format_ = self._loaded.imported.source.format
        return format_.name if format_ else None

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
        """These are the directions of each LSTM, GRU and RNN, in execution order."""
        return summary.layer_infos(self._model)

    def __repr__(self) -> str:
        return f"<lstmconv.Model of {self._loaded.imported.source.name}>"


ModelLike = Model | PathLike | bytes | Message


def built_model(name: str, model: ir.Model) -> Model:
    return Model(loading.load(import_model(ModelSource(name, built=model), ReadOptions())))


def source_of(given: ModelLike) -> ModelSource:
    if isinstance(given, Model):
        return given._loaded.imported.source
    if isinstance(given, Message):
        given = given.SerializeToString()
    if isinstance(given, bytes | bytearray | memoryview):
        return ModelSource("the model", Source(memoryview(bytes(given))))
    if isinstance(given, str | os.PathLike):
        return ModelSource.open(Path(given))
    hint = "a path, bytes, an onnx.ModelProto or a lstmconv.Model"
    raise UsageError(f"a {type(given).__name__} is not a model", hint=hint)


def imported(given: ModelLike, options: ReadOptions, one_of_all: bool = False) -> Imported:
    """A `Model` is imported again only if the options add to those that it was loaded with."""
    if isinstance(given, Model):
        if options == ReadOptions():
            return given._loaded.imported
        options = given._loaded.imported.options | options
        one_of_all = one_of_all and not (options.signature or options.cuts)
    return import_model(source_of(given), options, one_of_all)


def loaded(given: ModelLike, read: Imported, options: Options) -> Loaded:
    """Load what `imported` gave, unless a `Model` has that already."""
    if isinstance(given, Model) and given._loaded.imported is read and not options.stream:
        return given._loaded
    return load_settled(read, options)


def whole_model(given: ModelLike, keywords: Mapping[str, Any]) -> Loaded:
    """Load a model, and refuse it if any of its operators is unknown."""
    options = Options.of(keywords)
    refuse_unread(read := imported(given, options.read))
    return loaded(given, read, options)


@takes(ReadKeywords)
@releasing
def load(source: ModelLike, **keywords: Unpack[ReadKeywords]) -> Model:
    """Read a model from a path, from bytes, or from an `onnx.ModelProto`."""
    return Model(whole_model(source, keywords))
