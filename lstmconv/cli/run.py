"""`lstmconv run`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lstmconv
from lstmconv.api.keywords import RunKeywords
from lstmconv.cli import options, terminal
from lstmconv.diagnostics import Diagnostics, note_fields


@options.with_flags(RunKeywords)
def run(
    model: Annotated[Path, Argument(help="An ONNX, TFLite or NNAPI model.")],
    inputs: Annotated[
        Path,
        Option(
            metavar="PATH",
            help="The inputs of one call: a NumPy, CSV, TSV or WAV file, or a folder.",
        ),
    ],
    output: Annotated[
        Path, Option(metavar="FILE.npz", help="Where to write the outputs, by name.")
    ],
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Run a model once on the NumPy executor, from its initial state."""
    from lstmconv.formats.arrays import save_arrays
    from lstmconv.formats.publishing import refuse_overwriting

    session = lstmconv.Session(model, **keywords)
    refuse_overwriting([output], [inputs, *session._loaded.imported.source.paths])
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
