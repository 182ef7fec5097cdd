"""Converting a model: read, change, write, verify, and only then put the files in place."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lstmconv.api import summary
from lstmconv.api.model import Model, ModelLike, start_job
from lstmconv.api.summary import TensorInfo
from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import UsageError, titled
from lstmconv.formats import mapping
from lstmconv.formats.arrays import Arrays, PathLike
from lstmconv.formats.catalog import FORMATS, Format, FormatName, target_format
from lstmconv.formats.files import publish, staging
from lstmconv.formats.options import ExportOptions, Profile, Shapes
from lstmconv.hints import Hint, Option
from lstmconv.passes.quantize.precision import Precision
from lstmconv.passes.state.modes import StateMode
from lstmconv.passes.target import Form
from lstmconv.pipeline import loading
from lstmconv.pipeline.importing import advising
from lstmconv.pipeline.job import Destination, Job
from lstmconv.pipeline.options import Options, check_choice, read_options, verify_options
from lstmconv.pipeline.stages import STAGES
from lstmconv.runtimes.processes import preload
from lstmconv.verification.result import Verification


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What `convert` did."""

    files: tuple[Path, ...]
    """The target, then any files that were written beside it."""
    data: bytes | None = field(default=None, repr=False)
    """The converted model, if no target was named."""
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


@mapping.releasing
def convert(
    source: ModelLike,
    target: PathLike | None = None,
    *,
    format: FormatName | None = None,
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

    With a `format` and no target, the result has the file's bytes, and nothing is left on disk.
    If the two models differ, nothing is written and `VerificationError` is raised.
    """
    format_ = _format(target, format)
    path = Path(f"converted{format_.suffix}" if target is None else target)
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
        export=ExportOptions(lstm, profile, opset, single_file=target is None),
        verify=checks if verify else None,
        inputs=inputs,
    )
    options.check_for(format_)
    if verify:
        preload(format_.runtime_for(profile))
    elif report or save_inputs:
        why = f"{Option('report')} and {Option('save_inputs')} need verification"
        raise UsageError(why, hint=Hint("leave {} out", Option("verify", False)))
    if isinstance(source, Model) and target is not None:
        _free_files(source, path)
    job = start_job(source, options)
    given = {"inputs": inputs, "atol": atol, "rtol": rtol, "min_snr": min_snr}
    given |= {"seed": seed or None, "require_runtime": require_runtime or None}
    for keyword in (keyword for keyword in given if given[keyword] is not None and not verify):
        text = f"{Option(keyword)} is ignored, because of {Option('verify', False)}"
        job.diagnostics.note("option-ignored", text)
    with titled(f"cannot read {job.name}"):
        preload(job.format.runtime_for("litert") if verify and job.format else None)
    # For bytes, a name that nothing else in the shared folder has.
    place = Path(tempfile.gettempdir(), os.urandom(5).hex()) if target is None else path
    with titled(f"cannot convert {job.name} to {format_.title}"), staging(place) as folder:
        result, staged = _stage(job, Destination(format_, path, folder))
        del job  # its weights are views of the source, which may be the file to replace
        if target is None:
            return replace(result, data=staged.read_bytes())
        return replace(result, files=tuple(publish(staged, path)))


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


def _free_files(model: Model, target: Path) -> None:
    """A loaded model outlives the call, so to be saved over its own file it moves to memory."""
    files = model._job.source.files() if model._job.source else []
    if Path(os.path.realpath(target)) in files and mapping.is_mapped(files):
        model._job = model._job.in_memory()


def _stage(job: Job, destination: Destination) -> tuple[Conversion, Path]:
    """The result, and the file, which has passed but is not yet in its place."""
    job.destination = destination
    job.run([loading.read])
    with advising(job):
        model = job.run(STAGES)
    assert job.staged
    result = Conversion(
        files=(),
        inputs=summary.port_infos(model.inputs, model.input_values),
        outputs=summary.port_infos(model.outputs, model.output_values),
        **note_fields(job.diagnostics),
        verification=job.verification,
        delay=job.streamed.delay if job.streamed else None,
        min_runtime_version=job.min_runtime_version,
    )
    return result, job.staged
