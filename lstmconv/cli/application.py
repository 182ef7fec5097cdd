"""The commands, gathered into one program."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from lstmconv.cli.convert import convert
from lstmconv.cli.failures import guarded
from lstmconv.cli.inspect import inspect
from lstmconv.cli.make import make
from lstmconv.cli.recorder import recorder
from lstmconv.cli.roundtrip import roundtrip
from lstmconv.cli.run import run
from lstmconv.cli.terminal import ending_on_closed_pipe
from lstmconv.cli.verify import verify

_OBJECTS_BETWEEN_COLLECTIONS = 400_000
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
COMMANDS = (convert, verify, roundtrip, run, inspect, make, recorder)

app = typer.Typer(
    help="Convert LSTM models among TFLite, ONNX and Android NNAPI, and prove each conversion.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in COMMANDS:
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(guarded(command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"lstmconv {version('lstmconv')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # The runtimes work on the other cores meanwhile, and BLAS threads would wait for each other.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # a last collection would only delay the exit
    for number in _ENDINGS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit)
    with ending_on_closed_pipe():
        app(prog_name="lstmconv")


def _exit(number: int, _: object) -> None:
    """An exit, unlike the default, removes the staged files. A second signal must not stop that."""
    for each in _ENDINGS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)
