"""`lstmconv convert`"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lstmconv
from lstmconv.cli import options, terminal
from lstmconv.cli.inspect import describe_tensor
from lstmconv.cli.verdict import show_verdict


class Form(StrEnum):
    AUTO = "auto"
    FUSED = "fused"
    LOOP = "loop"
    UNROLLED = "unrolled"
    FASTEST = "fastest"


class Precision(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    DYNAMIC = "dynamic"
    INT8 = "int8"
    INT16X8 = "int16x8"


def convert(
    source: Annotated[Path, Argument(help="An ONNX, TFLite or NNAPI model.")],
    target: Annotated[
        Path, Argument(help="Ends in .onnx, .tflite, .nnapi.json, .c or .tflite.cc.")
    ],
    shape: options.Shapes = None,
    constant: options.Constants = None,
    state: options.State = options.StateMode.AUTO,
    state_pair: options.StatePairs = None,
    stream: options.Stream = None,
    keep_output: options.KeptOutputs = None,
    cut_input: options.CutInputs = None,
    signature: options.Signature = None,
    lstm: Annotated[
        Form,
        Option(
            case_sensitive=False,
            help="auto: fused where exact. fused: refuse otherwise. fastest: time each form.",
        ),
    ] = Form.AUTO,
    profile: options.Profile = options.RuntimeProfile.LITERT,
    drop_cell_clip: options.DropCellClip = False,
    quantize: Annotated[
        Precision | None,
        Option(case_sensitive=False, help="Change the precision. By default it is the source's."),
    ] = None,
    calibration: Annotated[
        Path | None,
        Option(metavar="PATH", help="Samples for int8 and int16x8: a NumPy file, or a folder."),
    ] = None,
    float_io: Annotated[
        bool, Option("--float-io", help="Keep float inputs and outputs with int8 and int16x8.")
    ] = False,
    opset: Annotated[
        int | None, Option(help="The ONNX opset. By default 14, or what the model needs.")
    ] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Write the target unchecked.")] = False,
    inputs: options.Inputs = None,
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    min_snr: options.MinSnr = None,
    seed: options.Seed = 0,
    require_runtime: options.RequireRuntime = False,
    report: options.Report = None,
    save_inputs: options.SaveInputs = None,
    as_json: options.Json = False,
) -> None:
    """Convert a model, verify the result, then write it."""
    if not no_verify:
        from lstmconv.api.preloading import preload_for

        preload_for(source, target, profile.value)
    result = lstmconv.convert(
        source,
        target,
        shapes=options.parse_shapes(shape),
        constants=options.parse_constants(constant),
        state=state.value,
        state_pairs=options.parse_state_pairs(state_pair),
        stream=stream,
        keep_outputs=keep_output or (),
        cut_inputs=cut_input or (),
        signature=signature,
        lstm=lstm.value,
        profile=profile.value,
        drop_cell_clip=drop_cell_clip,
        quantize=quantize.value if quantize else None,
        calibration=calibration,
        float_io=float_io,
        opset=opset,
        verify=not no_verify,
        inputs=inputs,
        atol=atol,
        rtol=rtol,
        min_snr=min_snr,
        seed=seed,
        require_runtime=require_runtime,
        report=report,
        save_inputs=save_inputs,
    )
    notes = (*result.notes, *result.verification.notes)
    terminal.show_notes(notes)
    if as_json:
        described = {
            "notes": notes,
            "diagnostics": (*result.diagnostics, *result.verification.diagnostics),
            "files": result.files,
            "inputs": result.inputs,
            "outputs": result.outputs,
            "delay": result.delay,
            "min_runtime_version": result.min_runtime_version,
        }
        terminal.show_json({**result.verification.to_json(), **described})
        return
    show_verdict(result.verification)
    for kind, tensors in (("input", result.inputs), ("output", result.outputs)):
        for tensor in (each for each in tensors if each.scale is not None):
            terminal.echo(f"{kind} {tensor.name}: {describe_tensor(tensor)}")
    if result.min_runtime_version and profile in ("litert", "compiled"):
        terminal.echo(f"needs TFLite {result.min_runtime_version} or later")
    for file in result.files:
        terminal.echo(f"wrote {file} ({file.stat().st_size:,} bytes)")
