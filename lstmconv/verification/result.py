"""What verification finds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from lstmconv.errors import VerificationError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array

Verdict = Literal["equivalent", "within-bound", "different", "unchecked"]
Purpose = Literal["gate", "drift", "executor"]


@dataclass(frozen=True, kw_only=True)
class Check:
    """One output, computed in two ways and compared over `calls` calls."""

    purpose: Purpose
    """`gate` compares the two models, `drift` does so with the reference untouched by options,
    and `executor` compares one file's real runtime with lstmconv's reading of it."""
    required: bool
    """Whether a failure makes the verdict `different`."""
    reference: str
    other: str
    output: str
    passed: bool
    bound: str
    """The rule that was applied, in words."""
    calls: int
    max_error: float
    """In real units. Infinite for a NaN or a wrong shape."""
    snr_db: float
    top_class_agreement: float | None = None
    """The share of rows whose largest element is in the same place, for class scores."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where two models first differ, and why. What could not be found is None."""

    summary: str
    probe: str | None = None
    call: int | None = None
    output: str | None = None
    layer: str | None = None
    step: int | None = None
    cause: str | None = None

    @property
    def place(self) -> str:
        parts = {"": self.layer, "step ": self.step, "call ": self.call, "probe: ": self.probe}
        return ", ".join(f"{label}{part}" for label, part in parts.items() if part is not None)


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The outcome of comparing two models."""

    verdict: Verdict = "unchecked"
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    diagnosis: Diagnosis | None = None
    reference_bytes: int | None = None
    other_bytes: int | None = None
    arena_bytes: int | None = None
    """The tensor arena that TFLite Micro used for the other model."""
    failing_inputs: Mapping[str, Array] | None = field(default=None, repr=False, compare=False)
    """Pass these as `inputs` to see the failure again."""

    @property
    def gates(self) -> list[Check]:
        return [check for check in self.checks if check.purpose == "gate"]

    @property
    def max_error(self) -> float | None:
        """The largest error of any gate, or None if nothing was compared."""
        return max((check.max_error for check in self.gates), default=None)

    @property
    def snr_db(self) -> float | None:
        """The lowest signal-to-noise ratio of any gate."""
        return min((check.snr_db for check in self.gates), default=None)

    @property
    def failure(self) -> str:
        """What kind of failure this is, in words."""
        if not self.checks:
            return "the models could not be compared"
        return "the converted model differs from its source"

    def __and__(self, other: "Verification") -> "Verification":
        """Of two signatures that have passed."""
        verdict = other.verdict if self.verdict == "equivalent" else self.verdict
        notes = tuple(dict.fromkeys(self.notes + other.notes))
        return replace(self, verdict=verdict, notes=notes, checks=self.checks + other.checks)

    def raise_if_failed(self) -> None:
        if found := self.diagnosis:
            why = f"{found.summary}; {found.cause}" if found.cause else found.summary
            hint = Hint(
                "{} to see the error, {} to replay it",
                Option("report", "report.html"),
                Option("save_inputs", "inputs.npz"),
            )
            error = VerificationError(why, at=found.place, hint=hint)
            error.title = "the models are different"
            raise error

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`. A figure that is not finite becomes None."""
        figures = {"verdict": self.verdict, "max_error": self.max_error, "snr_db": self.snr_db}
        document: dict[str, Any] = _plain(self)
        del document["failing_inputs"]
        return {name: _plain(value) for name, value in figures.items()} | document


def _plain(item: Any) -> Any:
    if isinstance(item, Check | Diagnosis | Verification):
        return {each.name: _plain(getattr(item, each.name)) for each in fields(item)}
    if isinstance(item, tuple):
        return [_plain(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
