"""Comparing any two models."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lstmconv.api.model import ModelLike, job_for, start_job
from lstmconv.errors import Error, UnsupportedError, UsageError, titled
from lstmconv.formats.arrays import Arrays, PathLike
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ExportOptions, Profile, ReadOptions, Shapes
from lstmconv.hints import Option
from lstmconv.passes.state.modes import StateMode
from lstmconv.pipeline import loading, transforming, verifying
from lstmconv.pipeline.job import Job
from lstmconv.pipeline.options import Options, read_options, verify_options
from lstmconv.pipeline.stages import through
from lstmconv.runtimes.processes import preload
from lstmconv.verification.result import Verification, with_notes_first

_CHOICES = ("signature-chosen", "option-ignored", "data-ignored")


@releasing
def verify(
    reference: ModelLike,
    other: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: StateMode = "auto",
    state_pairs: Mapping[str, str] | None = None,
    stream: int | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
    signature: str | None = None,
    profile: Profile = "litert",
    drop_cell_clip: bool = False,
    inputs: Arrays | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    min_snr: float | None = None,
    seed: int = 0,
    require_runtime: bool = False,
    report: PathLike | None = None,
    save_inputs: PathLike | None = None,
) -> Verification:
    """Compare `other` with `reference` as the options change it, on their real runtimes.

    `profile` names the runtime for `other`. A difference is a result, and raises nothing.
    """
    options = Options(
        read=read_options(shapes, constants, signature, keep_outputs, cut_inputs),
        state=state,
        state_pairs=dict(state_pairs or {}),
        stream=stream,
        drop_cell_clip=drop_cell_clip,
        export=ExportOptions(profile=profile),
        verify=verify_options(atol, rtol, min_snr, seed, require_runtime, report, save_inputs),
        inputs=inputs,
    )
    ours = start_job(reference, options)
    ours.run([loading.read])
    preload(ours.format.runtime_for("litert") if ours.format else None)
    theirs = _open_other(other, options.read)
    preload(theirs.format.runtime_for(profile) if theirs.format else None)
    if profile != "litert" and not (theirs.format and theirs.format.profiles):
        why = f"{Option('profile')} is for TFLite, and {theirs.name} is not"
        raise UsageError(why, hint="leave it out")
    with (
        titled(f"cannot compare {theirs.name} with {ours.name}"),
        tempfile.TemporaryDirectory() as folder,
    ):
        ours.run(through(transforming.set_state))
        theirs = theirs.fork(options=replace(theirs.options, export=options.export))
        found = verifying.compare(ours, theirs, Path(folder))
    read = (*ours.diagnostics, *theirs.diagnostics)
    choices = (note for note in read if note.code in _CHOICES)
    return with_notes_first(choices, found)


def _open_other(source: ModelLike, options: ReadOptions) -> Job:
    """Its inputs keep their shapes, unless it cannot be read without the given ones."""
    options = replace(options, keep_outputs=(), cut_inputs=())
    try:
        return open_with_what_applies(source, replace(options, shapes={}))
    except UnsupportedError:
        if not options.shapes:
            raise
        return open_with_what_applies(source, options)


def _read(source: ModelLike, options: ReadOptions) -> Job:
    job = job_for(source, options)
    job.run([loading.read])
    return job


def open_with_what_applies(source: ModelLike, options: ReadOptions) -> Job:
    """Leave out the choices that name an input or a signature that this model lacks."""

    def applies(part: ReadOptions) -> bool:
        try:
            _read(source, part)
        except Error as error:
            return not isinstance(error, UsageError)
        return True

    try:
        return _read(source, options)
    except UsageError:
        signature = options.signature if applies(ReadOptions(signature=options.signature)) else None
        base = ReadOptions(signature=signature)
        shapes = {k: v for k, v in options.shapes.items() if applies(replace(base, shapes={k: v}))}
        base = replace(base, shapes=shapes)
        given = options.constants.items()
        constants = {k: v for k, v in given if applies(replace(base, constants={k: v}))}
        return _read(source, replace(base, constants=constants))
