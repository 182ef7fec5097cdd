"""Lets the framework's outputs settle what the numbers in a resized model stand for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import get_args

from lstmconv.choices import Assumption
from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import AmbiguousSizeError, UnsupportedError
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Option
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.importing import Imported
from lstmconv.pipeline.loading import Loaded, load, load_to_stream
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.verifying import distance_to_framework

_MAX_READINGS = 64


def load_settled(imported: Imported, options: Options) -> Loaded:
    """Load a model as the options ask. Of several readings, take the one that the framework has.

    If none is, the nearest is taken, and verification shows how it differs.
    """
    try:
        return _load(imported, options)
    except AmbiguousSizeError:
        if options.expected is None:
            raise
        readings = list(islice(_readings(imported, options), _MAX_READINGS + 1))
        if not 0 < len(readings) <= _MAX_READINGS:
            raise
        plain = replace(options, stream=None, state="auto")
        distances = [distance_to_framework(adapt(r, plain, None, Diagnostics())) for r in readings]
        if distances.count(0) > 1 or (min(distances) and not options.verify):
            raise  # as with outputs at the old size, for which all readings agree
    best = readings[distances.index(min(distances))]
    chosen = Option("assume", best.imported.options.assume)
    text = f"{chosen} is the reading that gives the outputs of {Option('expected')}"
    return replace(best, notes=(*best.notes, Note("resized", text))) if not min(distances) else best


def _load(imported: Imported, options: Options) -> Loaded:
    return load_to_stream(imported, options.stream) if options.stream else load(imported)


def _readings(imported: Imported, options: Options) -> Iterator[Loaded]:
    """Yield the model for each way to answer the open questions that can be carried out."""
    try:
        yield _load(imported, options)
    except AmbiguousSizeError as error:
        for choice in get_args(Assumption):
            read = imported.options | ReadOptions(assume={error.nodes[0]: choice})
            yield from _readings(replace(imported, options=read), options)
    except UnsupportedError:
        return
