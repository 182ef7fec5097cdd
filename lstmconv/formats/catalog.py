"""A record for each format. This imports nothing heavy: a format's modules load on first use.

Each format's package is laid out alike:

    importer    a whole file to a model       reader    one node, as its reading rule sees it
    exporter    a legal model to a file       writer    what a writing rule emits with
    target      its runtimes' profiles        rules/    reading and writing, by family of ops
    name_graph  its tensors' names, and a part of a file for the runtime (if it has one)
    operator_names  what a runtime loses with each operator that it lacks

Standalone C is only written, so it has no importer, reader, name graph or operator names.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from lstmconv.choices import FormatName, ProfileName, TargetName
from lstmconv.errors import UsageError
from lstmconv.runtimes.catalog import COMPILED_C, LITERT, ONNXRUNTIME, Runtime

if TYPE_CHECKING:
    from lstmconv.diagnostics import Diagnostics
    from lstmconv.formats.cuts import NameGraph
    from lstmconv.formats.exclusion import OperatorNames
    from lstmconv.formats.files import Source
    from lstmconv.formats.options import ExportOptions
    from lstmconv.formats.profile import Profile
    from lstmconv.formats.reading import ImportContext
    from lstmconv.ir import Model
    from lstmconv.passes.footprint import Footprint

DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True, kw_only=True)
class SignatureInfo:
    """One of a file's entry points."""

    inputs: set[str]
    """These are all the names that its inputs answer to."""
    uses: set[str]
    changes: set[str]
    """It uses and changes the variables of these names."""


@dataclass(frozen=True, kw_only=True)
class FileFacts:
    """What only the writer knows of a file."""

    min_runtime_version: str | None = None
    """This is the oldest release of the runtime that loads it."""
    footprint: Footprint | None = None
    """A file that plans its own memory takes exactly this."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    name: TargetName
    title: str
    suffix: str
    code_suffix: str | None = None
    """Source code with this suffix holds a model file, and is verified as that file."""
    magic: bytes = b""
    """The start of a file matches this pattern. A format with none is never read."""
    options: tuple[str, ...] = ()
    """Of the export options that some format lists, this one takes only these."""
    has_signatures: bool = False
    runtime: Runtime | None = None
    """This runs a source file, and files that are written for the default profile."""

    @property
    def profiles(self) -> tuple[ProfileName, ...]:
        return get_args(ProfileName) if "profile" in self.options else ()

    @property
    def is_read(self) -> bool:
        return bool(self.magic)

    def is_code(self, path: Path) -> bool:
        return path.name.lower().endswith(self.code_suffix or ())

    def read(self, source: Source, context: ImportContext) -> Model:
        """Build the IR. `context` makes the inputs, and gathers notes and problems."""
        model: Model = self._module("importer").read(source, context)
        return model

    def signatures(self, source: Source) -> Mapping[str, SignatureInfo]:
        return self._module("importer").signatures(source) if self.has_signatures else {}

    def extract(
        self, source: Source, signature: str | None, part: NameGraph, model: Model, path: Path
    ) -> None:
        """Write a part of a file, with its operators as they are. `model` is that part, as read."""
        self._module("name_graph").extract(source, signature, part, model, path)

    def profile(self, options: ExportOptions) -> Profile:
        profile: Profile = self._module("target").profile(options)
        names = options.without_ops
        return self.operator_names.without(names, profile) if names else profile

    @property
    def operator_names(self) -> OperatorNames:
        names: OperatorNames = self._module("operator_names").NAMES
        return names

    def write(
        self,
        models: Mapping[str, Model],
        path: Path,
        options: ExportOptions,
        diagnostics: Diagnostics,
    ) -> FileFacts:
        """Write legal models, by signature, into an empty folder, with any files beside them."""
        return self._module("exporter").write(models, path, options, diagnostics) or FileFacts()

    def _module(self, name: str) -> Any:
        return import_module(f"lstmconv.formats.{self.name}.{name}")


ONNX = Format(
    name="onnx",
    title="ONNX",
    suffix=".onnx",
    magic=rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42\x72]",  # the tag of any field of ModelProto
    options=("opset", "without_ops"),
    runtime=ONNXRUNTIME,
)
TFLITE = Format(
    name="tflite",
    title="TFLite",
    suffix=".tflite",
    code_suffix=".tflite.cc",
    magic=rb".{4}TFL3",
    options=("profile", "without_ops"),
    has_signatures=True,
    runtime=LITERT,
)
NNAPI = Format(
    name="nnapi",
    title="NNAPI",
    suffix=".nnapi.json",
    code_suffix=".c",
    options=("without_ops",),
    magic=rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{",
)
STANDALONE = Format(name="c", title="standalone C", suffix=".standalone.c", runtime=COMPILED_C)
FORMATS: dict[FormatName, Format] = {"onnx": ONNX, "tflite": TFLITE, "nnapi": NNAPI}
"""These are both read and written."""
TARGETS = (*FORMATS.values(), STANDALONE)


def target_format(path: Path) -> tuple[Format, str]:
    """Return the format that a file's name asks for, in any letter case, and its suffix."""
    suffixes = {s: f for f in TARGETS for s in (f.suffix, f.code_suffix) if s}
    for suffix in sorted(suffixes, key=len, reverse=True):
        if path.name.lower().endswith(suffix):
            return suffixes[suffix], suffix
    hint = f"end its name with one of {', '.join(suffixes)}"
    raise UsageError("the target's name gives no format", at=str(path), hint=hint)
