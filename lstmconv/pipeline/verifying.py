"""Hands a staged file and its reference to verification."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lstmconv.choices import ProfileName
from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import Error, Problem, UsageError, VerificationError
from lstmconv.formats.files import new_folder
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Hint, Option
from lstmconv.ir import Graph, Model, Value, replay
from lstmconv.passes.canonical import canonicalize
from lstmconv.passes.state.pairs import with_given_pairs
from lstmconv.pipeline import parts
from lstmconv.pipeline.adapting import Reference, adapt, expected_outputs, given_data
from lstmconv.pipeline.calibrating import Calibration
from lstmconv.pipeline.importing import Imported, import_model
from lstmconv.pipeline.loading import load, load_with_time_axis, with_symbolic_sizes
from lstmconv.pipeline.lowering import Lowered
from lstmconv.pipeline.source import ModelSource, Written
from lstmconv.pipeline.writing import Destination, Staged
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.result import Verification, with_notes_first

if TYPE_CHECKING:
    from lstmconv.verification.check import Screen
    from lstmconv.verification.compare.bounds import ComparisonResult


@releasing
def verify(
    lowered: Mapping[str, Lowered],
    staged: Staged,
    to: Destination,
    diagnostics: Diagnostics,
    screen: "Screen | None" = None,
) -> Verification:
    """Compare each signature of the staged file with its reference, and raise if they differ."""
    passed = None
    for key, each in lowered.items():
        other = read_back(staged, to, key, each.model)
        found = compare(each.reference, other, to.folder, diagnostics, each, screen)
        try:
            found.raise_if_failed()
        except VerificationError as error:
            if found.diagnosis and found.diagnosis.kind == "differs":
                error.title = "the converted model differs from its source"
            error.title += ", so nothing was written"
            error.verification = with_notes_first(diagnostics, found)
            raise
        passed = passed & found if passed else found
    return passed or Verification()


def read_back(staged: Staged, to: Destination, signature: str, legal: Model) -> Imported:
    """Import the staged file, under the target's name. C is taken as the `legal` model in it."""
    if not to.format.is_read:
        inputs = tuple(Value(value.type) for value in legal.graph.inputs)  # apart from the source's
        built = legal.with_graph(Graph(inputs, replay(legal.graph, inputs)))
        written = Written(to.format, staged.path, staged.facts.footprint)
        return import_model(ModelSource(str(to.path), built=built, written=written), ReadOptions())
    source = replace(ModelSource.open(staged.model_path), name=str(to.path))
    key = signature if to.format.has_signatures else None
    try:
        return import_model(source, ReadOptions(signature=key))
    except Error as error:
        hint = f"report it, with the model; {Option('verify', False)} writes the file unchecked"
        bug = Error.of(Problem(each.why, each.at, hint) for each in error.problems)
        bug.title = "lstmconv has a bug: it cannot read what it wrote"
        raise bug from error


def compare(
    reference: Reference,
    other: Imported,
    scratch: Path,
    diagnostics: Diagnostics,
    lowered: Lowered | None = None,
    screen: "Screen | None" = None,
) -> Verification:
    """Where both models have an operator that nothing here runs, compare the parts around it."""
    from lstmconv.verification.runner import runs

    loaded, options = reference.loaded, reference.options
    kept = parts.kept_operators(loaded.imported, other)
    is_unchanged = loaded.exported and reference.model.graph is loaded.exported.graph
    if not kept or (
        is_unchanged and not parts.is_random(kept) and runs(under_test(loaded.imported, scratch))
    ):
        return _compare(reference, other, scratch, diagnostics, lowered, screen=screen)
    if options.labels is not None:
        why = "the task cannot be measured, as no runtime here runs the whole model"
        hint = Hint("leave it out, or end the model earlier with {}", Option("keep_outputs"))
        raise UsageError(why, at=str(Option("labels")), hint=hint)
    nothing = "nothing was compared, as all of the model is behind or in an unknown operator"
    verification = with_notes_first([Note("part-compared", nothing)], Verification())
    unused = (name for name in ("inputs", "expected") if getattr(options, name) is not None)
    ignored = "".join(f", and not on {Option(name)}" for name in unused)
    for ours, theirs, aliases, note in parts.around(loaded.imported, other, kept):
        part = (load_with_time_axis if reference.streamed else load)(ours)
        adapted = adapt(
            part, replace(options, inputs=None, expected=None), reference.target, Diagnostics()
        )
        verification = _compare(adapted, theirs, scratch, diagnostics, None, aliases)
        verification = with_notes_first([Note("part-compared", note + ignored)], verification)
        if verification.checks:
            break
    return verification


def _compare(
    reference: Reference,
    other: Imported,
    scratch: Path,
    diagnostics: Diagnostics,
    lowered: Lowered | None,
    aliases: Mapping[str, str] = {},
    screen: "Screen | None" = None,
) -> Verification:
    from lstmconv.verification.check import check

    options = reference.options
    checks = _checks(reference, diagnostics)
    if not checks.inputs:
        calibration = lowered.calibration if lowered else Calibration()
        checks = replace(
            checks,
            inputs=calibration.held_out,
            labels=calibration.labels,
            are_held_out=True,
            background=calibration.used,
        )
    ours = _reference_under_test(reference, scratch)
    theirs = under_test(other, scratch, options.export.profile)
    theirs = replace(theirs, model=_as_part(theirs.model, aliases)) if aliases else theirs
    if lowered:
        plan = (*lowered.plan.layers, *lowered.plan.others)
        theirs = replace(theirs, written=lowered.model, plan=plan)
    return check(ours, theirs, checks, diagnostics.texts, screen)


def _checks(reference: Reference, diagnostics: Diagnostics) -> VerifyOptions:
    data, expected = given_data(reference, diagnostics), expected_outputs(reference, diagnostics)
    checks = replace(reference.options.checks, expected=expected)
    return replace(checks, inputs=data.batches, labels=data.labels) if data else checks


def _reference_under_test(reference: Reference, scratch: Path) -> ModelUnderTest:
    loaded = reference.loaded
    exported = loaded.exported or canonicalize(loaded.imported.model, Diagnostics()).recovered
    exported = with_given_pairs(exported, reference.options.state_pairs)
    return replace(
        under_test(loaded.imported, scratch),
        prepared=exported,
        changed=None if reference.model.graph is exported.graph else reference.model,
        as_trained=None if reference.as_trained.graph is exported.graph else reference.as_trained,
        streamed=reference.streamed,
        symbolic_model=None if reference.streamed else with_symbolic_sizes(loaded),
        approximated_by=str(Option("drop_cell_clip", True)) if reference.drops_clip else "",
    )


def against_framework(reference: Reference) -> "ComparisonResult":
    """Compare a resized model with `--expected`, on the executor."""
    from lstmconv.verification.framework import Framework
    from lstmconv.verification.runner import Runner

    model, ignored = reference.as_trained, Diagnostics()
    tested = ModelUnderTest(name="", model=model, prepared=model, changed=reference.model)
    tested = replace(tested, constants=reference.loaded.imported.options.constants)
    framework = Framework(tested, _checks(reference, ignored))
    return framework.compare_source(Runner(tested, model), ignored)


def _as_part(model: Model, aliases: Mapping[str, str]) -> Model:
    """It may have an input that the reference's part lacks, for the sake of its sizes alone."""
    inputs, outputs = (
        tuple(replace(port, alias=aliases.get(port.name, port.alias)) for port in side)
        for side in (model.inputs, model.outputs)
    )
    uses = (model.graph.uses[value] for value in model.input_values)
    inputs = tuple(replace(port, scratch=not count) for port, count in zip(inputs, uses))
    return replace(model, inputs=inputs, outputs=outputs)


def under_test(
    imported: Imported, scratch: Path, profile: ProfileName = "litert"
) -> ModelUnderTest:
    """Runtimes need a file, so a part of a source, or one that came as bytes, goes to `scratch`."""
    if written := imported.source.written:
        return ModelUnderTest(
            name=imported.source.name,
            format=written.format,
            path=written.path,
            model=imported.model,
            footprint=written.footprint,
        )
    file, format_, context = imported.source.file, imported.source.format, imported.context
    path = whole = file.path if file else None
    if file and format_ and context and format_.runtime:
        path = whole = file.on_disk(scratch, format_.suffix)
        if imported.options.cuts:
            path = new_folder(scratch) / f"part{format_.suffix}"
            format_.extract(file, imported.signature, context.name_graph, imported.model, path)
    return ModelUnderTest(
        name=imported.source.name,
        format=format_,
        path=path,
        folder=whole.parent if whole else None,
        model=imported.model,
        size=file.size() if file else None,
        profile=profile,
        signature=imported.signature,
        constants=context.options.constants if context else {},
    )
