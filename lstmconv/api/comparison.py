"""Comparing any two models."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lstmconv.api.model import ModelLike, open_model
from lstmconv.api.opening import (
    Arrays,
    LoadedModel,
    PathLike,
    Shapes,
    make_request,
    named_arrays,
    optional_path,
)
from lstmconv.api.subjects import Changes, check_choice, subject
from lstmconv.api.subjects import reference as reference_subject
from lstmconv.errors import Error, UnsupportedError, UsageError, titled
from lstmconv.formats.base import Profile
from lstmconv.formats.reading import Reading
from lstmconv.passes.state.modes import StateMode
from lstmconv.runtimes.processes import preload
from lstmconv.verification.check import check
from lstmconv.verification.models import Settings
from lstmconv.verification.result import Verification


def verify(
    reference: ModelLike,
    other: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: StateMode = "auto",
    state_pairs: Mapping[str, str] | None = None,
    keep_outputs: Sequence[str] = (),
    signature: str | None = None,
    profile: Profile = "litert",
    drop_cell_clip: bool = False,
    inputs: Arrays | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    min_snr: float | None = None,
    seed: int = 0,
    report: PathLike | None = None,
    save_inputs: PathLike | None = None,
) -> Verification:
    """Compare `other` with `reference` as the options change it, on their real runtimes.

    `profile` names the runtime for `other`. A difference is a result, and raises nothing.
    """
    check_choice("profile", profile, Profile)
    changes = Changes(state, dict(state_pairs or {}), drop_cell_clip)
    settings = Settings(
        atol=atol,
        rtol=rtol,
        min_snr=min_snr,
        seed=seed,
        report=optional_path(report),
        save_inputs=optional_path(save_inputs),
    )
    request = make_request(shapes, constants, signature, keep_outputs)
    ours = open_model(reference, request)
    preload(ours.format or "nnapi")
    theirs = _open_other(other, request)
    preload(theirs.format or "nnapi", profile)
    if profile != "litert" and theirs.format != "tflite":
        raise UsageError(f"--profile is for TFLite, and {theirs.name} is not", hint="leave it out")
    with (
        titled(f"cannot compare {theirs.name} with {ours.name}"),
        tempfile.TemporaryDirectory() as folder,
    ):
        changed = changes.apply(ours)
        if inputs is not None:
            settings = replace(settings, inputs=named_arrays(inputs, changed))
        return check(
            reference_subject(ours, changes, changed, Path(folder)),
            subject(theirs, Path(folder), profile=profile),
            settings,
        )


def _open_other(source: ModelLike, request: Reading) -> LoadedModel:
    """Its inputs keep their shapes, unless it cannot be read without `--shape`."""
    request = replace(request, kept=())
    try:
        return open_with_what_applies(source, replace(request, shapes={}))
    except UnsupportedError:
        if not request.shapes:
            raise
        return open_with_what_applies(source, request)


def open_with_what_applies(source: ModelLike, request: Reading) -> LoadedModel:
    """Leave out the choices that name an input or a signature that this model lacks."""

    def applies(part: Reading) -> bool:
        try:
            open_model(source, part)
        except Error as error:
            return not isinstance(error, UsageError)
        return True

    try:
        return open_model(source, request)
    except UsageError:
        signature = request.signature if applies(Reading(signature=request.signature)) else None
        base = Reading(signature=signature)
        shapes = {k: v for k, v in request.shapes.items() if applies(replace(base, shapes={k: v}))}
        base = replace(base, shapes=shapes)
        given = request.constants.items()
        constants = {k: v for k, v in given if applies(replace(base, constants={k: v}))}
        return open_model(source, replace(base, constants=constants))
