"""NNAPI graphs: read from `.nnapi.json`, and written to that or to C."""

from pathlib import Path

from lstmconv.errors import InvalidModelError
from lstmconv.formats.base import ExportOptions, Source
from lstmconv.formats.nnapi import rules
from lstmconv.formats.nnapi.c_writer import write_c
from lstmconv.formats.nnapi.codes import ANDROID_VERSIONS
from lstmconv.formats.nnapi.exporter import export
from lstmconv.formats.nnapi.fitting import legalize
from lstmconv.formats.nnapi.fitting.cells import TARGET
from lstmconv.formats.nnapi.importer import Importer
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.nnapi.json_writer import write_json
from lstmconv.formats.nnapi.validate import feature_level, kernel_faults, violations
from lstmconv.formats.reading import Reading
from lstmconv.ir import Model
from lstmconv.passes.quantize import fuse_qdq
from lstmconv.passes.target import Target

__all__ = ["legalize", "read", "rules", "target", "write"]

_MAX_PROBLEMS = 20


def read(source: Source, reading: Reading) -> Model:
    document = parse(source)
    if problems := violations(document):
        raise InvalidModelError.of(problems[:_MAX_PROBLEMS])
    reading.notes += (f"{fault.at}: {fault.why}" for fault in kernel_faults(document))
    model = Importer(document, reading).model()
    return model.with_graph(fuse_qdq(model.graph))


def target(options: ExportOptions) -> Target:
    return TARGET


def write(model: Model, path: Path, options: ExportOptions, notes: list[str]) -> None:
    document = export(model, notes)
    level = feature_level(document)
    android = ANDROID_VERSIONS.get(level, "12 with an updated NNAPI module")
    notes.append(f"the graph needs NNAPI feature level {level} (Android {android})")
    (write_c if path.suffix.lower() == ".c" else write_json)(document, path)
