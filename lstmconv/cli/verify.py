"""`lstmconv verify`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import lstmconv
from lstmconv.api.keywords import VerifyKeywords
from lstmconv.cli import options, terminal
from lstmconv.cli.failures import DIFFERENT
from lstmconv.cli.verdict import show_verdict


@options.with_flags(VerifyKeywords)
def verify(
    reference: Annotated[Path, Argument(help="The model that is taken to be right.")],
    other: Annotated[Path, Argument(help="The model to check, from any converter.")],
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Compare two models on their real runtimes, and say where they differ."""
    verification = lstmconv.verify(reference, other, **keywords)
    terminal.show_notes(verification.notes)
    if as_json:
        terminal.show_json(verification.to_json())
    else:
        show_verdict(verification)
    if verification.diagnosis:
        raise Exit(DIFFERENT)
