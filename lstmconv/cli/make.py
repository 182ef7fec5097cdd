"""`lstmconv make`"""

from pathlib import Path
from typing import Annotated, Any, cast, get_args

from typer import Argument, Option

import lstmconv
from lstmconv.cli import options, terminal
from lstmconv.maker.choices import ActivationName, FeatureName, Kind


def _one_of(choices: Any) -> Any:
    return Option(metavar=f"[{'|'.join(get_args(choices))}]", parser=str.lower)


_FEATURES = f"Repeatable, or with commas between: {', '.join(get_args(FeatureName))}."


def make(
    target: Annotated[
        Path, Argument(help="Ends in .onnx, .tflite, .nnapi.json, .standalone.c, .c or .tflite.cc.")
    ],
    kind: Annotated[str, _one_of(Kind)] = "sequence",
    features: Annotated[options.Texts, Option("--with", metavar="FEATURE", help=_FEATURES)] = None,
    activation: Annotated[str, _one_of(ActivationName)] = "tanh",
    batch: Annotated[int, Option(help="The batch size.")] = 2,
    steps: Annotated[int, Option(help="The sequence length.")] = 7,
    input_size: Annotated[int, Option(help="The input's width.")] = 3,
    units: Annotated[int, Option(help="The number of cells.")] = 5,
    projection_size: Annotated[int, Option(help="The output's width, with a projection.")] = 4,
    seed: Annotated[int, Option(help="For the weights and the inputs.")] = 0,
    everything: Annotated[
        bool, Option("--all", help="Write every valid combination of optional inputs.")
    ] = False,
    no_verify: Annotated[bool, Option("--no-verify", help="Write the models unchecked.")] = False,
    as_json: options.Json = False,
) -> None:
    """Make an LSTM test model, with inputs and expected outputs beside it."""
    names = ",".join(features or ()).lower().replace("_", "-").replace(",", " ").split()
    cases = lstmconv.make(
        target,
        kind=cast(Kind, kind),
        features=cast(list[FeatureName], names),
        activation=cast(ActivationName, activation),
        batch=batch,
        steps=steps,
        input_size=input_size,
        units=units,
        projection_size=projection_size,
        seed=seed,
        all=everything,
        verify=not no_verify,
    )
    if not everything:
        terminal.show_notes(cases[0].notes)
    if as_json:
        terminal.show_json({"cases": cases})
    elif everything:
        terminal.echo(f"wrote {len(cases)} models, their arrays and an index to {target.parent}")
        if cases[0].model.suffix.lower() == ".c":
            terminal.echo(f"wrote {target}, a program that runs and checks them all on a device")
    else:
        for file in (cases[0].model, cases[0].inputs, cases[0].expected):
            terminal.echo(f"wrote {file}")
