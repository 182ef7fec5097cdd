"""`lstmconv verify`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

import lstmconv
from lstmconv.cli import options, terminal
from lstmconv.cli.failures import DIFFERENT
from lstmconv.cli.verdict import show_verdict


def verify(
    reference: Annotated[Path, Argument(help="The model that is taken to be right.")],
    other: Annotated[Path, Argument(help="The model to check, from any converter.")],
    shape: options.Shapes = None,
    constant: options.Constants = None,
    state: options.State = options.StateMode.AUTO,
    state_pair: options.StatePairs = None,
    stream: options.Stream = None,
    keep_output: options.KeptOutputs = None,
    cut_input: options.CutInputs = None,
    signature: options.Signature = None,
    profile: options.Profile = options.RuntimeProfile.LITERT,
    drop_cell_clip: options.DropCellClip = False,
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
    """Compare two models on their real runtimes, and say where they differ."""
    verification = lstmconv.verify(
        reference,
        other,
        shapes=options.parse_shapes(shape),
        constants=options.parse_constants(constant),
        state=state.value,
        state_pairs=options.parse_state_pairs(state_pair),
        stream=stream,
        keep_outputs=keep_output or (),
        cut_inputs=cut_input or (),
        signature=signature,
        profile=profile.value,
        drop_cell_clip=drop_cell_clip,
        inputs=inputs,
        atol=atol,
        rtol=rtol,
        min_snr=min_snr,
        seed=seed,
        require_runtime=require_runtime,
        report=report,
        save_inputs=save_inputs,
    )
    terminal.show_notes(verification.notes)
    if as_json:
        terminal.show_json(verification.to_json())
    else:
        show_verdict(verification)
    if verification.verdict == "different":
        raise Exit(DIFFERENT)
