"""Lets the framework's outputs settle what the numbers in a resized model stand for."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, get_args

from lstmconv.choices import Assumption
from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import AmbiguousSizeError, UnsupportedError
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Option
from lstmconv.ir.model import find_port
from lstmconv.passes.axes.resize import changed_axes
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.importing import Imported
from lstmconv.pipeline.loading import Loaded, load, load_to_stream
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.verifying import against_framework

if TYPE_CHECKING:
    from lstmconv.verification.compare.bounds import ComparisonResult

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
        tried = list(islice(_readings(imported, options), _MAX_READINGS + 1))
        readings = [each for each in tried if each]
        if not readings or len(tried) > _MAX_READINGS:
            raise
        plain = replace(options, stream=None, state="auto")
        results = [against_framework(adapt(r, plain, None, Diagnostics())) for r in readings]
        distances = [*map(_distance, results)]
        if distances.count(0) > 1 or (min(distances) and not options.verify):
            raise  # as with outputs at the old size, for which all readings agree
        if not all(tried) and not _has_new_sizes(results[0], imported):
            raise  # a reading that cannot be built would agree with those too
    best = readings[distances.index(min(distances))]
    chosen = Option("assume", best.imported.options.assume)
    text = f"{chosen} is the reading that gives the outputs of {Option('expected')}"
    return replace(best, notes=(*best.notes, Note("resized", text))) if not min(distances) else best


def _distance(result: "ComparisonResult") -> float:
    errors = (each.check.max_error for each in result.output_results)
    return 0 if result.passed else max(errors, default=0) or math.inf


def _has_new_sizes(result: "ComparisonResult", imported: Imported) -> bool:
    """Say whether each resized axis was compared at another size than the file's own."""
    pairing, trials = result.comparison.pairing, result.comparison.trials
    calls = [call for each in trials for call in pairing.reference_calls(each.probe)["calls"]]
    ports = pairing.reference.inputs
    return all(
        any(call[find_port(ports, name, "input")].shape[axis] != old for call in calls)
        for (name, axis), old in changed_axes(imported.model, imported.shapes).items()
    )


def _load(imported: Imported, options: Options) -> Loaded:
    return load_to_stream(imported, options.stream) if options.stream else load(imported)


def _readings(imported: Imported, options: Options) -> Iterator[Loaded | None]:
    """Yield the model for each way to answer the open questions, or None if it cannot be built."""
    try:
        yield _load(imported, options)
    except AmbiguousSizeError as error:
        for choice in get_args(Assumption):
            read = imported.options | ReadOptions(assume={error.nodes[0]: choice})
            yield from _readings(replace(imported, options=read), options)
    except UnsupportedError:
        yield None
