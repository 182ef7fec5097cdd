"""A conversion, from an imported model to a staged file that has passed verification."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from lstmconv.choices import Form
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Hint, Option
from lstmconv.passes.axes.mapping import TIME, is_independent
from lstmconv.pipeline import gpu, signatures
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.importing import cut_hints, import_model
from lstmconv.pipeline.loading import Loaded, load, load_to_stream
from lstmconv.pipeline.lowering import Lowered, Planned, calibrate, lower, plan
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.reach import note_faster_form
from lstmconv.pipeline.timing import fastest_form
from lstmconv.pipeline.verifying import verify
from lstmconv.pipeline.writing import Destination, Staged, note_lost_annotations, write
from lstmconv.verification.result import Verification

if TYPE_CHECKING:
    from lstmconv.verification.check import Screen


@dataclass(frozen=True)
class Converted:
    lowered: Lowered
    """This is the main signature."""
    staged: Staged
    verification: Verification
    diagnostics: Diagnostics


def convert(
    loaded: Loaded,
    options: Options,
    to: Destination,
    diagnostics: Diagnostics,
    check_files: Callable[[Path], None],
) -> Converted:
    """`check_files` sees the staged file before verification, which may write a report."""
    diagnostics.extend(loaded.notes)
    with cut_hints(loaded.imported, loaded.model):
        reference = adapt(loaded, options, to.profile, diagnostics)
        form = options.export.lstm
        form = fastest_form(reference, to, diagnostics) if form == "fastest" else form
        planned = plan(reference, to.profile, form, notes := Diagnostics())
        calibration = calibrate(planned, diagnostics)

    def attempt(planned: Planned, own: Diagnostics, screen: "Screen | None" = None) -> Converted:
        """Only the last attempt's `own` notes are kept."""
        notes = Diagnostics([*diagnostics, *own])
        with cut_hints(loaded.imported, loaded.model):
            main = lower(planned, notes, calibration)
            if options.export.lstm == "auto":
                note_faster_form(planned.model, planned.plan, to.profile, notes)
            lowered = _with_other_signatures(main, to, form, notes)
            if loaded.imported.source.format is not to.format:
                note_lost_annotations(main.model, to, notes)
            staged = write({key: each.model for key, each in lowered.items()}, to, notes)
        check_files(staged.path)
        if not options.verify:
            return Converted(main, staged, Verification(), notes)
        gpu.note_device(to.profile, main.model, notes)
        gpu.note_float16_cost(main.reference, to.profile, notes)
        ordered = dict(sorted(lowered.items(), key=lambda each: each[1] is not main))
        found = verify(ordered, staged, to, notes, screen if len(lowered) == 1 else None)
        return Converted(main, staged, found, notes)

    if not options.verify or options.quantize in (None, "float32"):
        return attempt(planned, notes)
    from lstmconv.pipeline.mixing import PrecisionSearch

    return PrecisionSearch(planned, calibration[1]).run(attempt, notes)


def _with_other_signatures(
    main: Lowered, to: Destination, form: Form, diagnostics: Diagnostics
) -> dict[str, Lowered]:
    """Return all that goes into the file, in the source's order, by the keys that it gets there."""
    imported = main.reference.loaded.imported
    source, own, picked = imported.source, imported.signature, imported.options.signature
    if own is None:
        return {DEFAULT_SIGNATURE: main}
    others = ", ".join(repr(key) for key in source.signatures if key != own)
    if signatures.keeps_all(replace(main.reference.options, read=imported.options), to.profile):
        try:
            signatures.refuse_shared_variables(source)
            return {
                key: main if key == own else _other(main, key, to, form, diagnostics)
                for key in source.signatures
            }
        except UnsupportedError as error:
            if own != DEFAULT_SIGNATURE:
                raise
            text = f"only {own!r} is converted, as {error.problems[0].why}"
            diagnostics.note("signature-dropped", text)
    elif others and picked:
        diagnostics.note("signature-dropped", f"these signatures are not converted: {others}")
    signatures.note_frozen_variables(source, own, diagnostics)
    key = DEFAULT_SIGNATURE if picked or not to.format.has_signatures else own
    if to.format.has_signatures and key != own:
        diagnostics.note("signature-renamed", f"the signature {own!r} is named {key!r}")
    return {key: main}


def _other(main: Lowered, key: str, to: Destination, form: Form, notes: Diagnostics) -> Lowered:
    first = main.reference.loaded.imported
    options, diagnostics = (
        replace(main.reference.options, inputs=None, expected=None),
        Diagnostics(),
    )
    try:
        read = main.reference.options.read | ReadOptions(signature=key)
        imported = import_model(first.source, read, one_of_all=True)
        loaded = load(imported)
        # A further signature that does nothing along time is converted as it is, beside the stream.
        if options.stream and any(a.time is not None for a in loaded.model.interface.axes.values()):
            timed = load_to_stream(imported, options.stream)
            loaded = loaded if is_independent(timed.model.graph, TIME) else timed
        diagnostics.extend(loaded.notes)
        reference = adapt(loaded, options, to.profile, diagnostics)
        lowered = lower(plan(reference, to.profile, form, diagnostics), diagnostics)
    except UnsupportedError as error:
        hint = Hint("{}, to convert that alone", Option("signature", first.signature))
        error.problems = [Problem(f"in {key!r}, {p.why}", p.at, hint) for p in error.problems]
        raise
    notes.extend(
        replace(note, text=f"in {key!r}, {note.text}") for note in diagnostics if note not in notes
    )
    return lowered
