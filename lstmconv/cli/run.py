"""`lstmconv run`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lstmconv
from lstmconv.cli import options, terminal
from lstmconv.diagnostics import Diagnostics, note_fields


def run(
    model: Annotated[Path, Argument(help="An ONNX, TFLite or NNAPI model.")],
    inputs: Annotated[
        Path,
        Option(metavar="PATH", help="The inputs of one call: a NumPy file, or a folder."),
    ],
    output: Annotated[
        Path, Option(metavar="FILE.npz", help="Where to write the outputs, by name.")
    ],
    shape: options.Shapes = None,
    constant: options.Constants = None,
    signature: options.Signature = None,
    keep_output: options.KeptOutputs = None,
    cut_input: options.CutInputs = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once on the NumPy executor, from its initial state."""
    from lstmconv.formats.arrays import save_arrays

    shapes, constants = options.parse_shapes(shape), options.parse_constants(constant)
    session = lstmconv.Session(
        model,
        shapes=shapes,
        constants=constants,
        signature=signature,
        keep_outputs=keep_output or (),
        cut_inputs=cut_input or (),
    )
    diagnostics = Diagnostics()
    results = session._call(inputs, diagnostics)
    save_arrays(results, output)
    terminal.show_notes(diagnostics.texts)
    if as_json:
        listed = [{"name": k, "dtype": v.dtype.name, "shape": v.shape} for k, v in results.items()]
        terminal.show_json({"files": [output], "outputs": listed, **note_fields(diagnostics)})
        return
    for name, array in results.items():
        terminal.echo(f"{name}: {array.dtype}{list(array.shape)}")
    terminal.echo(f"wrote {output}")
