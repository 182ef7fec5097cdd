"""Output. Names come from models, so nothing that is printed may steer the terminal."""

import dataclasses
import errno
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from lstmconv.progress import Advance

if TYPE_CHECKING:
    from rich.progress import Progress

SCHEMA = 1
CLOSED_PIPE = 141
"""Shells give this exit code for SIGPIPE."""
# Windows reports a closed pipe as EINVAL, and POSIX a terminal that has hung up as EIO.
_NO_READER = errno.EPIPE, errno.EINVAL if os.name == "nt" else errno.EIO
_display: "Progress | None" = None


@contextmanager
def ending_on_closed_pipe() -> Iterator[None]:
    """Typer and Rich would exit with 1, which here means that two models differ."""
    try:
        yield
    except (OSError, SystemExit) as error:
        cause = error.__context__ if isinstance(error, SystemExit) else error
        if not isinstance(cause, OSError) or cause.errno not in _NO_READER:
            raise
        for stream in (1, 2):  # Python flushes them once more as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.exit(CLOSED_PIPE)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


@ending_on_closed_pipe()
def echo(text: str = "", err: bool = False) -> None:
    stream = sys.stderr if err else sys.stdout
    encoding = stream.encoding or "utf-8"
    typer.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)


def show_notes(notes: Iterable[str]) -> None:
    for note in notes:
        echo(f"note: {note}", err=True)


@ending_on_closed_pipe()
def show_json(document: Mapping[str, Any]) -> None:
    typer.echo(json.dumps({"schema": SCHEMA, **_plain(document)}, indent=2))


def _plain(item: Any) -> Any:
    if dataclasses.is_dataclass(item):
        item = {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return {key: _plain(value) for key, value in item.items()}
    if isinstance(item, tuple | list | frozenset):
        return [_plain(each) for each in (sorted(item) if isinstance(item, frozenset) else item)]
    if isinstance(item, float) and not math.isfinite(item):
        return None
    return item if isinstance(item, str | int | float | None) else str(item)


@ending_on_closed_pipe()
def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


@contextmanager
def show_step(title: str, parts: int | None) -> Iterator[Advance]:
    """Show a line on a terminal for as long as the step lasts. A pipe gets nothing."""
    global _display
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    outer = _display
    display = _display = outer or Progress(*columns, console=Console(stderr=True), transient=True)
    task = display.add_task(printable(title), total=parts)
    display.start()
    try:
        yield lambda: display.advance(task)
    finally:
        display.remove_task(task)
        if not outer:
            display.stop()
            _display = None
