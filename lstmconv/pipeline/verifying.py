"""The stage that compares the staged file with its source, and what it hands to verification."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lstmconv.errors import Error, VerificationError
from lstmconv.formats.arrays import named_arrays
from lstmconv.hints import Option
from lstmconv.pipeline import loading, transforming
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.result import Verification


def verify(job: Job) -> None:
    if job.options.verify is None:
        return
    verification = compare(job, staged_model(job), job.to.folder, job.diagnostics.texts)
    try:
        verification.raise_if_failed()
    except VerificationError as error:
        error.title = "the converted model differs from its source, so nothing was written"
        notes = (*job.diagnostics.texts, *verification.notes)
        error.verification = replace(verification, notes=notes)
        raise
    job.verification = verification


def compare(
    job: Job, other: ModelUnderTest, scratch: Path, notes: Sequence[str] = ()
) -> Verification:
    """`other` against the job's source, as the options changed that. `notes` go in the report."""
    from lstmconv.verification.check import check

    options, changed = job.options, job.after[transforming.set_state]
    assert options.verify
    inputs = job.samples if options.inputs is None else named_arrays(options.inputs, changed)
    exported = _as_exported(job)
    recovered = exported.run([loading.read, loading.simplify, loading.recover])
    drops_clip = job.after[transforming.drop_cell_clip] is not job.after[loading.resize]
    reference = replace(
        under_test(exported, scratch),
        prepared=recovered,
        changed=None if changed is recovered else changed,
        state_pairs=options.state_pairs,
        approximated_by=str(Option("drop_cell_clip", True)) if drops_clip else "",
    )
    return check(reference, other, replace(options.verify, inputs=inputs), notes)


def staged_model(job: Job) -> ModelUnderTest:
    assert job.staged
    staged = under_test(loading.open_file(job.staged, Options()), job.to.folder)
    return replace(staged, name=str(job.to.path), profile=job.options.export.profile)


def under_test(job: Job, scratch: Path) -> ModelUnderTest:
    """Runtimes need a file, so a source that came as bytes is written into `scratch`."""
    model, source, format_ = job.run([loading.read]), job.source, job.format
    path = source.path if source else None
    if source and format_ and not path:
        path = scratch / f"source{id(job)}{format_.suffix}"
        path.write_bytes(source.data)
    return ModelUnderTest(
        name=job.name,
        format=format_,
        path=path,
        model=model,
        size=source.size() if source else None,
        signature=job.options.read.signature,
        constants=job.options.read.constants,
    )


def _as_exported(job: Job) -> Job:
    """With the sizes that the file fixes, which are the only ones that its runtime takes."""
    if job.changes_fixed_sizes:
        exported = job.restarted(replace(job.options.read, shapes={}))
        with suppress(Error):
            exported.run([loading.read])
            return exported
    return job
