"""The result of one round trip."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lstmconv.choices import FormatName
from lstmconv.diagnostics import Note

Outcome = Literal["equivalent", "within-bound", "different", "invalid", "refused", "error"]


@dataclass(frozen=True, kw_only=True)
class Trip:
    """One model, to one format and back."""

    model: Path
    via: FormatName | None = None
    """This is None if the model could not be read."""
    outcome: Outcome
    max_error: float | None = None
    message: str = ""
    """This says what went wrong, if anything did."""
    notes: tuple[str, ...] = ()
    diagnostics: tuple[Note, ...] = ()
    """These are the notes, with their codes."""
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return self.outcome in ("equivalent", "within-bound")
