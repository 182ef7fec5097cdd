"""Which of a file's signatures are converted, and under what names."""

import itertools
from dataclasses import replace

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.options import ReadOptions
from lstmconv.formats.profile import Profile
from lstmconv.hints import Hint, Option
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.source import ModelSource


def keeps_all(options: Options, profile: Profile) -> bool:
    """All signatures are converted, unless an option is about the tensors of one."""
    narrowed = options.read.signature or options.read.cuts or options.state_pairs
    return profile.signatures and not narrowed and options.calibration is None


def choose(
    source: ModelSource, options: ReadOptions, one_of_all: bool, diagnostics: Diagnostics
) -> ReadOptions:
    """Return the options for reading one signature, with its key filled in."""
    found, key = source.signatures, options.signature
    listed = ", ".join(map(repr, found))
    if key is not None and key not in found:
        hint = f"one of {listed}" if found else Hint("leave {} out", Option("signature"))
        if source.format and source.format.has_signatures:
            raise UsageError(f"the file has no signature {key!r}", hint=hint)
        text = f"{Option('signature')} is ignored, as {source.name} has no signatures"
        diagnostics.note("option-ignored", text)
        key = None
    if key is None and len(found) > 1 and not one_of_all:
        if DEFAULT_SIGNATURE not in found:
            hint = Hint("{}, or another of {}", Option("signature", next(iter(found))), listed)
            raise UsageError("the file has several signatures", hint=hint)
        text = (
            f"of the signatures {listed}, {DEFAULT_SIGNATURE!r} is read; "
            f"{Option('signature')} chooses"
        )
        diagnostics.note("signature-chosen", text)
    if key is None:
        key = DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in found else next(iter(found), None)
    if key is None or not one_of_all:
        return replace(options, signature=key)
    foreign = {name for each in found.values() for name in each.inputs} - found[key].inputs
    shapes, constants = (
        {name: each for name, each in given.items() if name not in foreign}
        for given in (options.shapes, options.constants)
    )
    return replace(options, shapes=shapes, constants=constants, signature=key)


def refuse_shared_variables(source: ModelSource) -> None:
    for (writer, a), (reader, b) in itertools.permutations(source.signatures.items(), 2):
        for name in sorted(a.changes & b.uses):
            why = f"the signatures {reader!r} and {writer!r} share the variable {name!r}"
            raise UnsupportedError(
                why, hint=Hint("{}, to convert one alone", Option("signature", reader))
            )


def note_frozen_variables(source: ModelSource, kept: str, diagnostics: Diagnostics) -> None:
    """Only the signature `kept` is converted, and the others may have changed its variables."""
    found = source.signatures
    for key in (key for key in found if key != kept):
        for name in sorted(found[key].changes & found[kept].uses):
            text = (
                f"{key!r} no longer changes the variable {name!r}, which starts from "
                "its first value"
            )
            diagnostics.note("variable-frozen", text)
