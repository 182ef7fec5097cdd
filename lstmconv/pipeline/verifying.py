"""The stage that compares the staged file with its source, and what it hands to verification."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lstmconv.diagnostics import Note
from lstmconv.errors import Error, Problem, VerificationError
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.pipeline import loading, parts, resizing, transforming
from lstmconv.pipeline.given import given_inputs
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.signatures import written_as
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.result import Verification, with_notes_first


@releasing
def verify(job: Job) -> None:
    if job.options.verify is None:
        return
    for each in (job, *job.others):
        staged = staged_job(job, None if each is job else each.signature)
        verification = compare(each, staged, job.to.folder, job.diagnostics.texts)
        try:
            verification.raise_if_failed()
        except VerificationError as error:
            if verification.diagnosis and verification.diagnosis.kind == "differs":
                error.title = "the converted model differs from its source"
            error.title += ", so nothing was written"
            error.verification = with_notes_first(job.diagnostics, verification)
            raise
        job.verification = verification if each is job else job.verification & verification


def staged_job(job: Job, signature: str | None = None) -> Job:
    """The staged file, read back under the target's name."""
    assert job.staged
    key = signature or written_as(job) if job.to.format.has_signatures else None
    options = Options(read=ReadOptions(signature=key), export=job.options.export)
    staged = replace(loading.open_file(job.staged, options), name=str(job.to.path))
    try:
        staged.run([loading.read])
    except Error as error:
        hint = f"report it, with the model; {Option('verify', False)} writes the file unchecked"
        bug = Error.of(Problem(each.why, each.at, hint) for each in error.problems)
        bug.title = "lstmconv has a bug: it cannot read what it wrote"
        raise bug from error
    return staged


def compare(job: Job, other: Job, scratch: Path, notes: Sequence[str] = ()) -> Verification:
    """`other` against the job's source, as the options changed that. `notes` go in the report."""
    from lstmconv.verification.runner import runs

    kept = parts.kept_operators(job, other)
    changed = job.after[transforming.set_state] is not job.after[loading.recover]
    if not kept or (not changed and not parts.is_random(kept) and runs(under_test(job, scratch))):
        return _compare(job, other, scratch, notes)
    nothing = "nothing was compared, as all of the model is behind or in an unknown operator"
    verification = with_notes_first([Note("part-compared", nothing)], Verification())
    done = list(job.after)
    for ours, theirs, aliases, note in parts.around(job, other, kept):
        ours.run(done[: done.index(transforming.set_state) + 1])
        verification = _compare(ours, theirs, scratch, notes, aliases)
        verification = with_notes_first([Note("part-compared", note)], verification)
        if verification.checks:
            break
    return verification


def _compare(
    job: Job, other: Job, scratch: Path, notes: Sequence[str], aliases: Mapping[str, str] = {}
) -> Verification:
    from lstmconv.verification.check import check

    options, changed = job.options, job.after[transforming.set_state]
    assert options.verify
    if given := given_inputs(job):
        choices = replace(options.verify, inputs=given)
    else:
        choices = replace(options.verify, inputs=job.held_out, background=job.calibrated_on)
    exported = _as_exported(job)
    recovered = exported.run([loading.read, loading.simplify, loading.recover])
    drops_clip = job.after[transforming.drop_cell_clip] is not job.after[loading.resize]
    reference = replace(
        under_test(exported, scratch),
        prepared=recovered,
        changed=None if changed is recovered else changed,
        streamed=job.streamed,
        symbolic_model=None if job.streamed else _freed(job, recovered),
        state_pairs=options.state_pairs,
        approximated_by=str(Option("drop_cell_clip", True)) if drops_clip else "",
    )
    tested = under_test(other, scratch)
    model = _as_part(tested.model, aliases) if aliases else tested.model
    tested = replace(tested, model=model, profile=other.options.export.profile)
    return check(reference, tested, choices, notes)


def _as_part(model: Model, aliases: Mapping[str, str]) -> Model:
    """It may have an input that the reference's part lacks, for the sake of its sizes alone."""
    inputs, outputs = (
        tuple(replace(port, alias=aliases.get(port.name, port.alias)) for port in side)
        for side in (model.inputs, model.outputs)
    )
    uses = (model.graph.uses[value] for value in model.input_values)
    inputs = tuple(replace(port, scratch=not count) for port, count in zip(inputs, uses))
    return replace(model, inputs=inputs, outputs=outputs)


def under_test(job: Job, scratch: Path) -> ModelUnderTest:
    """Runtimes need a file, so a part of a source, or one that came as bytes, goes to `scratch`."""
    model, source, format_, read = job.run([loading.read]), job.source, job.format, job.options.read
    path = whole = source.path if source else None
    if source and format_ and job.context and format_.runtime_for("litert"):
        path = whole = source.on_disk(scratch, format_.suffix)
        if read.keep_outputs or read.cut_inputs:
            path = scratch / f"source{id(job)}{format_.suffix}"
            format_.extract(source, job.signature, job.context.name_graph, model, path)
    return ModelUnderTest(
        name=job.name,
        format=format_,
        path=path,
        folder=whole.parent if whole else None,
        model=model,
        size=source.size() if source else None,
        signature=job.signature,
        constants=job.context.options.constants if job.context else {},
    )


def _as_exported(job: Job) -> Job:
    """With the sizes that the file fixes, which are the only ones that its runtime takes."""
    if job.context and job.context.resized:
        exported = job.unstreamed(resizing.exported_options(job.context.options))
        with suppress(Error):
            exported.run([loading.read])
            return exported
    return job


def _freed(job: Job, exported: Model) -> Model | None:
    options = job.options.read
    if changed := resizing.changed_axes(exported, options.shapes):
        shapes = {
            name: [-1 if (name, axis) in changed else size for axis, size in enumerate(shape)]
            for name, shape in options.shapes.items()
        }
        with suppress(Error):
            return loading.load_again(job, replace(options, shapes=shapes))
    return None
