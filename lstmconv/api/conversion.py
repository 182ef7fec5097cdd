"""Converting a model: read, change, write, verify, and only then put the files in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lstmconv.api import summary
from lstmconv.api.exporting import final_file, write_draft
from lstmconv.api.model import Model, ModelLike, open_model
from lstmconv.api.opening import Arrays, PathLike, Shapes, make_request, named_arrays, optional_path
from lstmconv.api.precision import Quantizing
from lstmconv.api.subjects import Changes, check_choice, reference
from lstmconv.api.summary import TensorInfo
from lstmconv.errors import UnsupportedError, UsageError, VerificationError, titled
from lstmconv.formats import registry
from lstmconv.formats.base import ExportOptions, Profile
from lstmconv.formats.files import publish, staging
from lstmconv.formats.sniff import SUFFIXES, TITLES, FormatName, target_suffix
from lstmconv.passes.quantize.precision import Precision
from lstmconv.passes.state.modes import StateMode, choose_mode
from lstmconv.passes.target import Form
from lstmconv.runtimes.processes import preload
from lstmconv.verification.models import Settings
from lstmconv.verification.result import Verification


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `convert` did."""

    files: tuple[Path, ...]
    """The target, then any files that were written beside it."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    notes: tuple[str, ...]
    verification: Verification


def convert(
    source: ModelLike,
    target: PathLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: StateMode = "auto",
    state_pairs: Mapping[str, str] | None = None,
    keep_outputs: Sequence[str] = (),
    signature: str | None = None,
    lstm: Form = "auto",
    profile: Profile = "litert",
    drop_cell_clip: bool = False,
    quantize: Precision | None = None,
    calibration: Arrays | None = None,
    float_io: bool = False,
    opset: int | None = None,
    verify: bool = True,
    inputs: Arrays | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    min_snr: float | None = None,
    seed: int = 0,
    report: PathLike | None = None,
    save_inputs: PathLike | None = None,
) -> Conversion:
    """Convert `source` to the format that `target`'s name gives, with the command's options.

    If the two differ, nothing is written and `VerificationError` is raised.
    """
    path = Path(target)
    format_, options = SUFFIXES[target_suffix(path)], ExportOptions(lstm, profile, opset)
    _check_options(format_, options)
    settings = Settings(
        atol=atol,
        rtol=rtol,
        min_snr=min_snr,
        seed=seed,
        report=optional_path(report),
        save_inputs=optional_path(save_inputs),
    )
    changes = Changes(state, dict(state_pairs or {}), drop_cell_clip)
    quantizing = Quantizing(quantize, calibration, float_io)
    if verify:
        preload(format_, profile)
    elif report or save_inputs:
        raise UsageError(
            "--report and --save-inputs need verification", hint="leave --no-verify out"
        )
    opened = open_model(source, make_request(shapes, constants, signature, keep_outputs))
    if verify and opened.format:
        preload(opened.format)

    with titled(f"cannot convert {opened.name} to {TITLES[format_]}"), staging(path) as folder:
        notes = opened.notes
        abilities = registry.package(format_).target(options)
        keeps_state = abilities.hidden_state
        if state == "auto":
            changes = replace(changes, state=choose_mode(opened.model, keeps_state, notes))
        elif state == "carry" and not keeps_state:
            raise UnsupportedError(
                f"{TITLES[format_]} keeps no state between calls", hint="--state explicit"
            )
        if changes.drops_a_clip(opened):
            notes.append("the cell clip is left out, so results differ where a cell would reach it")
        changed = changes.apply(opened)
        pairs = {} if changes.state in ("reset", "carry") else changes.state_pairs
        final, samples = quantizing.apply(changed, pairs, abilities, lstm, notes)
        draft = write_draft(final, path, options, folder)
        notes = list(dict.fromkeys(notes + draft.notes))
        verification = Verification()
        if verify:
            from lstmconv.verification.check import check

            given = samples if inputs is None else named_arrays(inputs, changed)
            settings = replace(settings, inputs=given)
            subjects = reference(opened, changes, changed, folder), draft.subject(str(path))
            verification = check(*subjects, settings, notes)
        _raise_if_failed(verification, notes)
        written = publish(final_file(draft, path, folder), path)

    legalized = draft.legalized
    return Conversion(
        files=tuple(written),
        inputs=summary.port_infos(legalized.inputs, legalized.input_values),
        outputs=summary.port_infos(legalized.outputs, legalized.output_values),
        notes=tuple(notes),
        verification=verification,
    )


def save(model: Model, target: PathLike, **options: Any) -> Conversion:
    """Write a loaded or made model. This is `convert`, and takes its keywords."""
    return convert(model, target, **options)


def _check_options(format_: FormatName, options: ExportOptions) -> None:
    check_choice("lstm form", options.lstm, Form)
    check_choice("profile", options.profile, Profile)
    given = {
        "--opset": ("onnx", options.opset is not None),
        "--profile": ("tflite", options.profile != "litert"),
    }
    for option, (owner, is_given) in given.items():
        if is_given and format_ != owner:
            raise UsageError(f"{option} does not apply to {TITLES[format_]}", hint="leave it out")


def _raise_if_failed(verification: Verification, notes: list[str]) -> None:
    try:
        verification.raise_if_failed()
    except VerificationError as error:
        error.title = "the converted model differs from its source, so nothing was written"
        error.verification = replace(verification, notes=(*notes, *verification.notes))
        raise
