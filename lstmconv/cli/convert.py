"""`lstmconv convert`"""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import lstmconv
from lstmconv.api.keywords import DEFAULTS, ConvertKeywords
from lstmconv.choices import ProfileName
from lstmconv.cli import options, terminal
from lstmconv.cli.inspect import describe_tensor, loading_runtimes
from lstmconv.cli.verdict import show_verdict
from lstmconv.errors import Error
from lstmconv.formats.catalog import STANDALONE, target_format


@options.with_flags(ConvertKeywords)
def convert(
    source: Annotated[Path, Argument(help="An ONNX, TFLite or NNAPI model.")],
    target: Annotated[
        Path, Argument(help="Ends in .onnx, .tflite, .nnapi.json, .standalone.c, .c or .tflite.cc.")
    ],
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Convert a model, verify the result, then write it."""
    if keywords["verify"]:
        _start_runtimes(source, target if keywords["profile"] == DEFAULTS["profile"] else None)
    result = lstmconv.convert(source, target, **keywords)
    notes = (*result.notes, *result.verification.notes)
    terminal.show_notes(notes)
    if as_json:
        own: tuple[str, ...] = (
            "files",
            "inputs",
            "outputs",
            "plan",
            "delay",
            "min_runtime_version",
        )
        own += ("operators", "runs_on", "footprint")
        described = {
            "notes": notes,
            "diagnostics": (*result.diagnostics, *result.verification.diagnostics),
            **{name: getattr(result, name) for name in own},
        }
        terminal.show_json({**result.verification.to_json(), **described})
        return
    show_verdict(result.verification)
    if keywords["quantize"] or target_format(target)[0] is STANDALONE:
        used = result.footprint
        terminal.echo(
            f"footprint: {used.weight_bytes:,} bytes of weights, {used.ram_bytes:,} of RAM, "
            f"{used.macs:,} multiply-accumulates a call"
        )
    for kind, tensors in (("input", result.inputs), ("output", result.outputs)):
        for tensor in (each for each in tensors if each.scale is not None):
            terminal.echo(f"{kind} {tensor.name}: {describe_tensor(tensor)}")
    if result.min_runtime_version and _checks_versions(target, keywords["profile"]):
        terminal.echo(f"needs TFLite {result.min_runtime_version} or later")
    if loading := loading_runtimes(result.runs_on):
        terminal.echo(f"runs on {loading}")
    for each in (each for each in result.runs_on if each.option):
        terminal.echo(f"  for {each.runtime}, use {each.option}")
    for file in result.files:
        terminal.echo(f"wrote {file} ({file.stat().st_size:,} bytes)")


def _start_runtimes(source: Path, target: Path | None) -> None:
    """Start the formats' usual runtimes while the rest of lstmconv is still being imported."""
    from lstmconv.formats.sniff import HEAD_BYTES, source_format
    from lstmconv.runtimes.processes import preload

    with suppress(OSError, Error):  # the conversion itself reports these
        preload(target_format(target)[0].runtime if target else None)
        if source.is_file():
            with source.open("rb") as file:
                preload(source_format(file.read(HEAD_BYTES)).runtime)


def _checks_versions(target: Path, profile: ProfileName) -> bool:
    from lstmconv.formats.options import ExportOptions

    runtime = target_format(target)[0].profile(ExportOptions(profile=profile)).runtime
    return bool(runtime and runtime.checks_versions)
