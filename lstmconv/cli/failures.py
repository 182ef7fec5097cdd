"""From exceptions to messages and exit codes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import typer

from lstmconv import errors, hints, progress
from lstmconv.cli import terminal
from lstmconv.cli.options import as_flags
from lstmconv.errors import Error, InvalidModelError, VerificationError

DIFFERENT, BAD_INPUT, REFUSED, FAILED = 1, 2, 3, 4
_EXIT_CODES = {
    VerificationError: DIFFERENT,
    errors.UsageError: BAD_INPUT,
    InvalidModelError: BAD_INPUT,
    errors.UnsupportedError: REFUSED,
}
_MAX_PROBLEMS = 50
_DEBUG = "LSTMCONV_TRACEBACK"


def exit_code(error: Error) -> int:
    return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), FAILED)


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    @hints.using(as_flags)
    def run(**options: Any) -> None:
        try:
            with progress.listening(terminal.show_step):
                command(**options)
        except typer.Exit:
            raise
        except Exception as caught:
            if os.environ.get(_DEBUG):
                raise
            error = caught if isinstance(caught, Error) else _unexpected(caught)
            _report(error, options.get("as_json", False))
            raise typer.Exit(exit_code(error)) from None

    return run


def _unexpected(caught: Exception) -> Error:
    if isinstance(caught, MemoryError):
        return InvalidModelError("the model needs more memory than there is")
    hint = f"report it, with the model and the traceback that {_DEBUG}=1 shows"
    error = Error(f"{type(caught).__name__}: {caught}", hint=hint)
    error.title = "lstmconv has a bug"
    return error


def _report(error: Error, as_json: bool) -> None:
    verification = error.verification if isinstance(error, VerificationError) else None
    terminal.show_notes(verification.notes if verification else ())
    terminal.echo(f"error: {error.title or 'cannot continue'}", err=True)
    for number, problem in enumerate(error.problems[:_MAX_PROBLEMS]):
        for line in [""] * bool(number) + problem.lines():
            terminal.echo(line, err=True)
    if (more := len(error.problems) - _MAX_PROBLEMS) > 0:
        terminal.echo(f"and {more} more", err=True)
    if as_json:
        problems = [{"why": p.why, "at": p.at, "hint": p.hint} for p in error.problems]
        failure = {"title": error.title, "exit_code": exit_code(error), "problems": problems}
        terminal.show_json({**(verification.to_json() if verification else {}), "error": failure})
