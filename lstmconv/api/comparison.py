"""Compares any two models."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from lstmconv.api.junit import write_verification
from lstmconv.api.keywords import VerifyKeywords, takes
from lstmconv.api.model import ModelLike, imported, loaded
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UnsupportedError, UsageError, titled
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ExportOptions, ReadOptions
from lstmconv.formats.publishing import refuse_overwriting
from lstmconv.hints import Option
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.gpu import note_device
from lstmconv.pipeline.importing import Imported
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.verifying import compare
from lstmconv.runtimes.processes import preload
from lstmconv.verification.result import Verification, with_notes_first

_REPORTED = ("signature-chosen", "option-ignored", "data-ignored", "data-read", "gpu-missing")
"""The other notes on reading are about a conversion, and there is none."""


@takes(VerifyKeywords)
@releasing
def verify(
    reference: ModelLike, other: ModelLike, **keywords: Unpack[VerifyKeywords]
) -> Verification:
    """Compare `other` with `reference` as the options change it, on their real runtimes.

    `profile` names the runtime for `other`. A difference is a result, and raises nothing.
    """
    options = Options.of(keywords)
    ours = imported(reference, options.read)
    preload(ours.source.format.runtime if ours.source.format else None)
    theirs = _import_other(other, options.read)
    format_, name = theirs.source.format, theirs.source.name
    if options.export != ExportOptions() and not (format_ and format_.profiles):
        why = f"{Option('profile')} is for TFLite, and {name} is not"
        raise UsageError(why, hint="leave it out")
    preload(format_.profile(options.export).runtime if format_ else None)
    with titled(f"cannot compare {name} with {ours.source.name}"):
        read = [options.inputs, options.expected, *ours.source.paths, *theirs.source.paths]
        refuse_overwriting(options.checks.files, read)
        model, diagnostics = loaded(reference, ours, options), Diagnostics()
        adapted = adapt(model, options, None, diagnostics)
        if format_:
            note_device(format_.profile(options.export), theirs.model, diagnostics)
        with tempfile.TemporaryDirectory() as folder:
            found = compare(adapted, theirs, Path(folder), diagnostics)
    notes = (*model.notes, *diagnostics, *theirs.notes)
    found = with_notes_first((note for note in notes if note.code in _REPORTED), found)
    write_verification(found, "verify", name, options.checks.junit)
    return found


def _import_other(source: ModelLike, options: ReadOptions) -> Imported:
    """Its inputs keep their shapes, unless it cannot be read without the given ones."""
    options = replace(options, keep_outputs=(), cut_inputs=(), assume={})
    try:
        return import_what_applies(source, replace(options, shapes={}))
    except UnsupportedError:
        if not options.shapes:
            raise
        return import_what_applies(source, options)


def import_what_applies(source: ModelLike, options: ReadOptions) -> Imported:
    """Leave out the choices that name an input or a signature that this model lacks."""

    def applies(part: ReadOptions) -> bool:
        try:
            imported(source, part)
        except Error as error:
            return not isinstance(error, UsageError)
        return True

    try:
        return imported(source, options)
    except UsageError:
        signature = options.signature if applies(ReadOptions(signature=options.signature)) else None
        base = ReadOptions(signature=signature)
        shapes = {k: v for k, v in options.shapes.items() if applies(replace(base, shapes={k: v}))}
        base = replace(base, shapes=shapes)
        given = options.constants.items()
        constants = {k: v for k, v in given if applies(replace(base, constants={k: v}))}
        return imported(source, replace(base, constants=constants))
