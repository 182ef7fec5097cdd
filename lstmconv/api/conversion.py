"""Converting a model: read, change, write, verify, and only then put the files in place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lstmconv.api import summary
from lstmconv.api.model import ModelLike, start_job
from lstmconv.api.summary import TensorInfo
from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import UsageError, titled
from lstmconv.formats.arrays import Arrays, PathLike
from lstmconv.formats.catalog import target_format
from lstmconv.formats.files import staging
from lstmconv.formats.options import ExportOptions, Profile, Shapes
from lstmconv.hints import Hint, Option
from lstmconv.passes.quantize.precision import Precision
from lstmconv.passes.state.modes import StateMode
from lstmconv.passes.target import Form
from lstmconv.pipeline import loading
from lstmconv.pipeline.importing import advising
from lstmconv.pipeline.job import Destination
from lstmconv.pipeline.options import Options, read_options, verify_options
from lstmconv.pipeline.stages import STAGES
from lstmconv.runtimes.processes import preload
from lstmconv.verification.result import Verification


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `convert` did."""

    files: tuple[Path, ...]
    """The target, then any files that were written beside it."""
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...] = ()
    """The notes, with their codes."""
    verification: Verification
    delay: int | None = None
    """Of a stream: by how many of its steps the first output is late."""
    min_runtime_version: str | None = None
    """Of a TFLite file: the oldest release of TensorFlow Lite that has all its operators."""


def convert(
    source: ModelLike,
    target: PathLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    state: StateMode = "auto",
    state_pairs: Mapping[str, str] | None = None,
    stream: int | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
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
    require_runtime: bool = False,
    report: PathLike | None = None,
    save_inputs: PathLike | None = None,
) -> Conversion:
    """Convert `source` to the format that `target`'s name gives, with the command's options.

    If the two differ, nothing is written and `VerificationError` is raised.
    """
    path = Path(target)
    format_, _ = target_format(path)
    checks = verify_options(atol, rtol, min_snr, seed, require_runtime, report, save_inputs)
    options = Options(
        read=read_options(shapes, constants, signature, keep_outputs, cut_inputs),
        state=state,
        state_pairs=dict(state_pairs or {}),
        stream=stream,
        drop_cell_clip=drop_cell_clip,
        quantize=quantize,
        calibration=calibration,
        float_io=float_io,
        export=ExportOptions(lstm, profile, opset),
        verify=checks if verify else None,
        inputs=inputs,
    )
    options.check_for(format_)
    if verify:
        preload(format_.runtime_for(profile))
    elif report or save_inputs:
        why = f"{Option('report')} and {Option('save_inputs')} need verification"
        raise UsageError(why, hint=Hint("leave {} out", Option("verify", False)))
    job = start_job(source, options)
    given = {"inputs": inputs, "atol": atol, "rtol": rtol, "min_snr": min_snr}
    given |= {"seed": seed or None, "require_runtime": require_runtime or None}
    for keyword in (keyword for keyword in given if given[keyword] is not None and not verify):
        text = f"{Option(keyword)} is ignored, because of {Option('verify', False)}"
        job.diagnostics.note("option-ignored", text)
    with titled(f"cannot read {job.name}"):
        preload(job.format.runtime_for("litert") if verify and job.format else None)
    with titled(f"cannot convert {job.name} to {format_.title}"), staging(path) as folder:
        job.destination = Destination(format_, path, folder)
        job.run([loading.read])
        with advising(job):
            model = job.run(STAGES)
    return Conversion(
        files=job.files,
        inputs=summary.port_infos(model.inputs, model.input_values),
        outputs=summary.port_infos(model.outputs, model.output_values),
        **note_fields(job.diagnostics),
        verification=job.verification,
        delay=job.streamed.delay if job.streamed else None,
        min_runtime_version=job.min_runtime_version,
    )
