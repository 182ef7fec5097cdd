"""Converts a model: reads, changes, writes and verifies it, and only then puts files in place."""

import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from lstmconv.api import summary
from lstmconv.api.junit import write_verification
from lstmconv.api.keywords import DEFAULTS, ConvertKeywords, takes
from lstmconv.api.model import Model, ModelLike, imported, loaded
from lstmconv.api.summary import TensorInfo
from lstmconv.choices import FormatName
from lstmconv.diagnostics import Diagnostics, Note, note_fields
from lstmconv.errors import UsageError, VerificationError, titled
from lstmconv.formats import mapping, publishing
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.catalog import FORMATS, Format, target_format
from lstmconv.formats.files import Source
from lstmconv.hints import Hint, Option
from lstmconv.passes.footprint import Footprint, footprint
from lstmconv.passes.plan import LayerPlan
from lstmconv.pipeline import conversion, loading, signatures
from lstmconv.pipeline.importing import import_model
from lstmconv.pipeline.options import Options, check_choice
from lstmconv.pipeline.reach import RuntimeSupport, reach
from lstmconv.pipeline.writing import Destination
from lstmconv.runtimes.processes import preload
from lstmconv.verification.result import Verification

_NEED_VERIFICATION = (
    "inputs",
    "expected",
    "labels",
    "atol",
    "rtol",
    "min_snr",
    "seed",
    "require_runtime",
)


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `convert` did."""

    files: tuple[Path, ...]
    """The target comes first, and then any files that were written beside it."""
    data: bytes | None = field(default=None, repr=False)
    """This is the converted model, if no target was named."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    plan: tuple[LayerPlan, ...] = ()
    footprint: Footprint
    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...] = ()
    """These are the notes, with their codes."""
    verification: Verification
    delay: int | None = None
    """A stream's first output is late by this many of its steps."""
    min_runtime_version: str | None = None
    """This is the oldest release of TensorFlow Lite that has all of a TFLite file's operators."""
    operators: tuple[str, ...] = ()
    """The file has these, by its format's names."""
    runs_on: tuple[RuntimeSupport, ...] = ()
    """This says of each runtime whether a TFLite file loads there."""


@takes(ConvertKeywords)
@mapping.releasing
def convert(
    source: ModelLike,
    target: PathLike | None = None,
    *,
    format: FormatName | None = None,
    **keywords: Unpack[ConvertKeywords],
) -> Conversion:
    """Convert `source` to the format that `target`'s name gives, with the command's options.

    With a `format` and no target, the result has the file's bytes, and nothing is left on disk.
    If the two models differ, nothing is written and `VerificationError` is raised.
    """
    format_ = _format(target, format)
    options = Options.of({**keywords, "single_file": target is None})
    options.check_for(format_)
    profile, diagnostics = format_.profile(options.export), Diagnostics()
    if options.verify:
        preload(profile.runtime)
    else:
        _note_unverified(keywords, diagnostics)
    # Bytes are staged under a name that nothing else in the shared folder has.
    place = Path(tempfile.gettempdir(), os.urandom(5).hex()) if target is None else Path(target)
    if isinstance(source, Model):
        _free_files(source, place)
    read = imported(source, options.read, signatures.keeps_all(options, profile))
    preload(read.source.format.runtime if options.verify and read.source.format else None)
    paths, title = read.source.paths, f"cannot convert {read.source.name} to {format_.title}"
    replaced = paths if paths and publishing.is_same_entry(paths[0], place) else []
    data = [options.calibration, options.inputs, options.expected]
    with titled(title), publishing.staging(place) as folder:
        publishing.refuse_overwriting([place], [*data, *(() if replaced else paths)])
        publishing.refuse_overwriting(options.checks.files, [*data, *paths])
        path = Path(f"converted{format_.suffix}") if target is None else place
        try:
            converted = conversion.convert(
                loaded(source, read, options),
                options,
                Destination(format_, options.export, path, folder),
                diagnostics,
                lambda staged: publishing.check_side_files(
                    staged, place, [*data, *paths], replaced
                ),
            )
        except VerificationError as error:
            write_verification(error.verification, "convert", str(path), options.checks.junit)
            raise
        write_verification(converted.verification, "convert", str(path), options.checks.junit)
        result, staged = _described(converted, format_), converted.staged.path
        del read, converted  # their weights are views of the source, which may be replaced now
        if target is None:
            return replace(result, data=staged.read_bytes())
        return replace(result, files=tuple(publishing.publish(staged, place, replaced)))


def save(model: Model, target: PathLike, **options: Unpack[ConvertKeywords]) -> Conversion:
    """Write a loaded or made model. This is `convert`, and takes its keywords."""
    return convert(model, target, **options)


def _format(target: PathLike | None, name: FormatName | None) -> Format:
    if name is not None:
        check_choice("format", name, FormatName)
    if target is None:
        if name is None:
            hint = Hint(
                "{}, or {} for bytes", Option("target", "model.tflite"), Option("format", "tflite")
            )
            raise UsageError("neither a target nor a format is given", hint=hint)
        return FORMATS[name]
    format_, _ = target_format(Path(target))
    if name not in (None, format_.name):
        why = f"the target's name asks for {format_.title}, against {Option('format', name)}"
        raise UsageError(why, at=str(target), hint=Hint("leave {} out", Option("format")))
    return format_


def _note_unverified(keywords: ConvertKeywords, diagnostics: Diagnostics) -> None:
    hint = Hint("leave {} out", Option("verify", False))
    if keywords.get("report") or keywords.get("save_inputs"):
        raise UsageError(
            f"{Option('report')} and {Option('save_inputs')} need verification", hint=hint
        )
    for name in (name for name in ("junit", "max_drop") if keywords.get(name) is not None):
        raise UsageError(f"{Option(name)} needs verification", hint=hint)
    for name in _NEED_VERIFICATION:
        value = keywords.get(name)
        if value is not None and (DEFAULTS[name] is None or value != DEFAULTS[name]):
            text = f"{Option(name)} is ignored, because of {Option('verify', False)}"
            may_settle = name in ("inputs", "expected") and keywords.get("expected") is not None
            diagnostics.note("option-ignored", text + ", except to settle a resize" * may_settle)


def _free_files(model: Model, target: Path) -> None:
    """A loaded model outlives the call, so to be saved over its own file it moves to memory."""
    old = model._loaded.imported
    file, paths = old.source.file, old.source.paths
    if file and Path(os.path.realpath(target)) in paths and mapping.is_mapped(paths):
        source = replace(old.source, file=file.in_memory())
        model._loaded = loading.load(import_model(source, old.options))


def _described(converted: conversion.Converted, format_: Format) -> Conversion:
    reference, file = converted.lowered.reference, Source.open(converted.staged.model_path)
    profile = format_.profile(reference.options.export)
    model, streamed = converted.lowered.model, reference.streamed
    facts = converted.staged.facts
    used = facts.footprint or footprint(model, source=reference.model)
    return Conversion(
        files=(),
        inputs=summary.port_infos(model.inputs, model.input_values),
        outputs=summary.port_infos(model.outputs, model.output_values),
        plan=(*converted.lowered.plan.layers, *converted.lowered.plan.others),
        footprint=replace(used, ram_bytes=converted.verification.arena_bytes or used.ram_bytes),
        **note_fields(converted.diagnostics),
        verification=converted.verification,
        delay=streamed.delay if streamed else None,
        min_runtime_version=facts.min_runtime_version,
        **reach(file, format_, reference.model, reference.options, profile)._asdict(),
    )
