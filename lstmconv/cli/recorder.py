"""`lstmconv recorder`"""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

import lstmconv
from lstmconv.cli import options, terminal


def recorder(
    folder: Annotated[Path, Argument(help="Where to write the C source and its Makefile.")],
    as_json: options.Json = False,
) -> None:
    """Write a stand-in for libneuralnetworks.so that saves a program's NNAPI models.

    It records each finished model as a .nnapi.json file, and computes nothing.
    """
    files = lstmconv.write_recorder(folder)
    if as_json:
        terminal.show_json({"files": files})
        return
    for file in files:
        terminal.echo(f"wrote {file}")
    terminal.echo(f"build it with: make -C {shlex.quote(str(folder))}")
