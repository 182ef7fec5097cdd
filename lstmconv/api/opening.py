"""From whatever the user hands us to a model in the IR."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from lstmconv import ir, progress
from lstmconv.errors import Error, UsageError, titled
from lstmconv.formats import registry
from lstmconv.formats.arrays import load_arrays
from lstmconv.formats.base import Source
from lstmconv.formats.files import map_file
from lstmconv.formats.reading import Reading
from lstmconv.formats.sniff import FormatName
from lstmconv.ops import Recurrent
from lstmconv.passes.prepare import keep_outputs
from lstmconv.passes.recover import recover
from lstmconv.passes.resize import resize
from lstmconv.passes.simplify import simplify

PathLike = str | os.PathLike[str]
Shapes = Mapping[str, Sequence[int]]
Arrays = Mapping[str, Any] | np.ndarray[Any, Any] | PathLike
"""Arrays by name, one array for a model with one input, or a `.npz` or `.npy` file."""


@runtime_checkable
class Message(Protocol):
    """An `onnx.ModelProto`, described so that `onnx` need not be imported."""

    def SerializeToString(self) -> bytes: ...  # noqa: N802


@dataclass(frozen=True)
class LoadedModel:
    """A model that has been read. One made from arrays has no `source` and no `format`."""

    name: str
    raw: ir.Model
    """As the file has it, with `--set` and `--shape` applied."""
    format: FormatName | None = None
    source: Source | None = None
    request: Reading = field(default_factory=Reading)
    read_notes: Sequence[str] = ()
    new_shapes: Shapes = field(default_factory=dict)
    """Sizes that the file's own graph does not take, and that `model` is resized to instead."""
    resized: bool = False
    """`raw` has other sizes than those that the file fixes."""

    @cached_property
    def _recovered(self) -> tuple[ir.Model, list[str]]:
        notes: list[str] = []
        with titled(f"cannot read {self.name}"), progress.step("Simplifying"):
            simple = simplify(self.raw)
            fused = recover(simple, notes)
            return simple if fused is simple else simplify(fused), notes

    @property
    def recovered(self) -> ir.Model:
        """Simplified, with a recurrent op for each cell."""
        return self._recovered[0]

    @cached_property
    def model(self) -> ir.Model:
        """`recovered`, with the outputs and sizes that were asked for."""
        model = (
            keep_outputs(self.recovered, self.request.kept) if self.request.kept else self.recovered
        )
        with titled(f"cannot give {self.name} these shapes"):
            return simplify(resize(model, self.new_shapes)) if self.new_shapes else model

    @property
    def notes(self) -> list[str]:
        resized = "the file's graph fixes other sizes, so its layers were resized"
        return [*self.read_notes, *self._recovered[1], *([resized] if self.new_shapes else [])]

    def as_exported(self) -> "LoadedModel":
        """With the sizes that the file fixes, which are the only ones that its runtime takes."""
        if self.resized and self.source:
            with suppress(Error):
                return _read(self.name, self.source, replace(self.request, shapes={}))
        return self

    def with_request(self, request: Reading) -> "LoadedModel":
        """Read again, with these choices on top of the earlier ones."""
        if request == Reading():
            return self
        old = self.request
        both = Reading(
            {**old.shapes, **request.shapes},
            {**old.constants, **request.constants},
            request.signature or old.signature,
            request.kept or old.kept,
        )
        if self.source:
            return _read(self.name, self.source, both)
        if both.constants or both.signature:
            raise UsageError("this model has no file to read again", hint="save it first")
        return replace(self, request=both, new_shapes=both.shapes)


def open_source(given: PathLike | bytes | Message, request: Reading) -> LoadedModel:
    if isinstance(given, Message):
        given = given.SerializeToString()
    if isinstance(given, bytes | bytearray | memoryview):
        return _read("the model", Source(memoryview(bytes(given))), request)
    if not isinstance(given, str | os.PathLike):
        hint = "a path, bytes, an onnx.ModelProto or a lstmconv.Model"
        raise UsageError(f"a {type(given).__name__} is not a model", hint=hint)
    path = Path(given)
    with titled(f"cannot read {path}"):
        return _read(str(path), Source(map_file(path), path), request)


def make_request(
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    keep_outputs: Sequence[str] = (),
) -> Reading:
    for name, shape in (shapes or {}).items():
        if not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
            raise UsageError(f"the sizes {list(shape)} are not all positive integers", at=name)
    sizes = {name: tuple(map(int, shape)) for name, shape in (shapes or {}).items()}
    kept = (keep_outputs,) if isinstance(keep_outputs, str) else tuple(keep_outputs)
    return Reading(sizes, dict(constants or {}), signature, kept)


def _read(name: str, source: Source, request: Reading) -> LoadedModel:
    """A `--shape` that changes a fixed size goes to the file's own graph if that can take it."""

    def attempt(asked: Reading) -> LoadedModel:
        notes: list[str] = []
        raw, reading = registry.read(source, asked, notes)
        format_ = registry.format_of(source)
        return LoadedModel(name, raw, format_, source, request, notes, resized=reading.resized)

    with titled(f"cannot read {name}"), progress.step(f"Reading {name}"):
        try:
            opened = attempt(request)
            if not opened.resized or _has_own_layers(opened):
                return opened
        except UsageError:
            raise
        except Error:
            if not request.shapes:
                raise
        return replace(attempt(replace(request, shapes={})), new_shapes=request.shapes)


def _has_own_layers(opened: LoadedModel) -> bool:
    """A loop or unrolled cell has its length built in, and would read part of a longer input."""
    layers = [len(model.graph.find(Recurrent)) for model in (opened.raw, opened.recovered)]
    return layers[0] >= layers[1]


def optional_path(given: PathLike | None) -> Path | None:
    return Path(given) if given else None


def named_arrays(given: Arrays, model: ir.Model) -> Mapping[str, Any]:
    arrays = load_arrays(Path(given)) if isinstance(given, str | os.PathLike) else given
    if isinstance(arrays, Mapping):
        return arrays
    names = [port.name for port in model.inputs]
    if len(names) != 1:
        why = f"one array was given, and the model's inputs are {', '.join(map(repr, names))}"
        raise UsageError(why, hint="an .npz file with an array for each name")
    return {names[0]: arrays}
