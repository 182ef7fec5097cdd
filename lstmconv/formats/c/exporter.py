"""Writes a legal model as `NAME.standalone.c` and `NAME.standalone.h`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.c import library, program
from lstmconv.formats.c.header import header_text
from lstmconv.formats.c.lowering import lowered
from lstmconv.formats.c.self_test import write_self_test
from lstmconv.formats.c.source import Source
from lstmconv.formats.c.writer import Names
from lstmconv.formats.c_text import header_beside, identifier
from lstmconv.formats.catalog import STANDALONE, FileFacts
from lstmconv.formats.options import SAMPLE_CALLS, ExportOptions, SampleCalls
from lstmconv.formats.recorded import KEY
from lstmconv.ir import Model
from lstmconv.passes.footprint import footprint

_PUBLIC = ("context", "reset", "run", "self_test", "self_test_memory")


def write(
    models: Mapping[str, Model], path: Path, options: ExportOptions, diagnostics: Diagnostics
) -> FileFacts:
    (legal,), header = models.values(), header_beside(path)
    if legal.metadata.keys() - {KEY}:
        listed = ", ".join(repr(key) for key in legal.metadata if key != KEY)
        diagnostics.note("metadata-dropped", f"standalone C has no place for the metadata {listed}")
    prefix = identifier(path.name[: -len(STANDALONE.suffix)])
    names = Names([*library.definitions(), *(f"{prefix}_{each}" for each in _PUBLIC)])
    model = lowered(legal)
    built = program.build(model, prefix, names)
    source = Source(built, names)
    weight_bytes = sum(data.nbytes for data in source.constants.values())
    used = replace(footprint(legal), weight_bytes=weight_bytes, ram_bytes=built.context_bytes)
    header.write_text(header_text(model, built, used), "utf-8", newline="\n")
    with path.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        source.write(file, header.name)
        calls = legal.annotations.get(SAMPLE_CALLS, SampleCalls())
        write_self_test(file, model, built, calls, names, diagnostics)
    return FileFacts(footprint=used)
