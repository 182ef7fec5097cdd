"""Reading and writing any format. A format's package is imported on first use."""

import importlib
from dataclasses import replace
from pathlib import Path
from typing import cast

from lstmconv import limits
from lstmconv.formats.base import ExportOptions, Format, Source
from lstmconv.formats.reading import Reading
from lstmconv.formats.sniff import HEAD_BYTES, FormatName, source_format
from lstmconv.ir import Model
from lstmconv.ir.dims import ImpliedSizeError


def package(name: FormatName) -> Format:
    return cast(Format, importlib.import_module(f"lstmconv.formats.{name}"))


def format_of(source: Source) -> FormatName:
    return source_format(bytes(source.data[:HEAD_BYTES]))


def read(source: Source, request: Reading, notes: list[str]) -> tuple[Model, Reading]:
    """The model as the file has it, and the reading that succeeded.

    Where the graph ties one dynamic axis to another, or to a number, the reading starts again.
    """
    reader = package(format_of(source))
    while True:
        reading = replace(request)
        try:
            with limits.metered_folding(source.size):
                model = reader.read(source, reading)
        except ImpliedSizeError as error:
            if error.symbol in request.implied:
                raise
            request = replace(request, implied=request.implied | {error.symbol: error.size})
        else:
            notes += reading.notes
            fixed = {symbol: n for symbol, n in request.implied.items() if isinstance(n, int)}
            notes += [f"the graph works only where {symbol} is {n}" for symbol, n in fixed.items()]
            return model, reading


def write(
    model: Model, name: FormatName, path: Path, options: ExportOptions, notes: list[str]
) -> Model:
    """Write a simplified model, and return it as it was legalized to the format."""
    legalized = package(name).legalize(model, options, notes)
    package(name).write(legalized, path, options, notes)
    return legalized
