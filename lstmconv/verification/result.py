"""What verification finds."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from lstmconv.diagnostics import Note, note_fields
from lstmconv.errors import VerificationError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array

Verdict = Literal["equivalent", "within-bound", "different", "inconclusive", "unchecked"]
Purpose = Literal["gate", "drift", "executor", "expected"]
Metric = Literal["accuracy", "mae"]
Failure = Literal[
    "task-worse",
    "differs",
    "inconclusive",
    "source-differs",
    "does-not-run",
    "runtime-too-old",
    "not-compared",
]
Agreement = Literal["equal", "rounded", "different", "unpaired"]

METRICS = {"accuracy": ("accuracy", ".2%"), "mae": ("mean absolute error", ".5g")}
_ROUNDING = 1e-6
"""A metric may move by this share of itself through float32's rounding alone."""
_TITLES: dict[Failure, str] = {
    "differs": "the models are different",
    "task-worse": "the task's metric gets worse than is allowed",
    "inconclusive": "the models could not be shown to be the same",
    "source-differs": "the source differs from its framework",
    "does-not-run": "the model does not run",
    "runtime-too-old": "the installed runtime is too old for the model",
    "not-compared": "the models could not be compared",
}
_HINTS: dict[Failure, Hint] = {
    "task-worse": Hint(
        "more bits with {} or {}, or a larger {}",
        Option("quantize"),
        Option("precision"),
        Option("max_drop"),
    ),
    "runtime-too-old": Hint(
        "a newer runtime, or {} to write it unchecked", Option("verify", False)
    ),
    "inconclusive": Hint("{}, to judge them on your own data alone", Option("inputs", "data.npz")),
}


@dataclass(frozen=True, kw_only=True)
class Check:
    """One output, computed in two ways and compared over `calls` calls."""

    purpose: Purpose
    """`gate` compares the two models, `drift` does so with the reference untouched by options,
    `executor` compares one file's real runtime with lstmconv's reading of it, and `expected`
    compares a model with the framework."""
    required: bool
    """A failure of this check makes the verdict `different`."""
    reference: str
    other: str
    output: str
    passed: bool
    bound: str
    """This describes the rule that was applied."""
    calls: int
    max_error: float
    """This is in real units, and is infinite for a NaN or a wrong shape."""
    snr_db: float
    top_class_agreement: float | None = None
    """For class scores, this share of the rows has its largest element in the same place."""
    reference_runtime: str = "executor"
    other_runtime: str = "executor"
    samples: int | None = None
    """The calls held so many of the user's samples. Generated inputs have None."""
    has_classes: bool = False
    """The labels, a softmax or the output's name shows that it holds class scores."""


@dataclass(frozen=True)
class Answers:
    """Each array has a class number for every answer, or for a regression a row of values."""

    labels: Array
    reference: Array
    other: Array
    classes: tuple[str, ...] = ()
    """These name the class numbers."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """How well each model does on the user's labelled samples."""

    metric: Metric
    """Accuracy is a share from 0 to 1. The mean absolute error is in the output's units."""
    reference: float
    other: float
    output: str
    samples: int
    max_drop: float | None = None
    """The metric may get worse by this much, in its own units."""
    answers: Answers = field(repr=False, compare=False)

    @property
    def drop(self) -> float:
        """Return how much worse the other model is."""
        return (self.reference - self.other) * (1 if self.metric == "accuracy" else -1)

    @property
    def shortfall(self) -> float:
        """Return by how much the drop exceeds `max_drop`. It is 0 where the task holds."""
        if self.max_drop is None or self.drop <= self.max_drop + _ROUNDING * abs(self.reference):
            return 0
        return math.inf if math.isnan(self.drop) else self.drop - self.max_drop

    def __str__(self) -> str:
        name, spec = METRICS[self.metric]
        allowed = ""
        if self.max_drop is not None:
            is_share = self.metric == "accuracy"
            amount = f"{self.max_drop:.2%}" if is_share else f"{self.max_drop:.4g}"
            side = "outside" if self.shortfall else "within"
            allowed = f" ({side} the bound: it may worsen by {amount})"
        return (
            f"{name} of {self.output!r} on {self.samples:,} sample{'s' * (self.samples != 1)}: "
            f"{self.reference:{spec}} before, {self.other:{spec}} after{allowed}"
        )


@dataclass(frozen=True, kw_only=True)
class LayerCheck:
    """One layer of the reference, beside the other model's. What was not measured is None."""

    name: str
    origin: str
    counterpart: str | None
    parameters: Agreement
    """Every element is compared. `rounded` means that they are as near as their types allow."""
    max_error: float | None
    """This and the SNR measure the layer's own effect on the model's outputs, on the executor."""
    snr_db: float | None
    checked: bool | None
    """It was matched with its counterpart, or tried alone with the region around it."""


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where two models first differ, and why. What could not be found is None."""

    summary: str
    kind: Failure = "differs"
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
    diagnostics: tuple[Note, ...] = ()
    """These are the notes, with their codes."""
    checks: tuple[Check, ...] = ()
    diagnosis: Diagnosis | None = None
    reference_bytes: int | None = None
    other_bytes: int | None = None
    arena_bytes: int | None = None
    """The other model allocates in a tensor arena of this size on TFLite Micro."""
    layers: tuple[LayerCheck, ...] = ()
    parameters_match: bool = False
    """Each layer of either model has a counterpart, whose parameters are equal or rounded."""
    regions: int | None = None
    """So many regions differ in form, and agree when tried alone. With 0 the graphs match whole.

    It is None if that is not known, or if a region does not agree.
    """
    task: Task | None = None
    """It is measured if there are labels."""
    failing_inputs: Mapping[str, Array] | None = field(default=None, repr=False, compare=False)
    """Pass these as `inputs` to see the failure again."""

    @property
    def gates(self) -> list[Check]:
        return [check for check in self.checks if check.purpose == "gate" and check.required]

    @property
    def max_error(self) -> float | None:
        """Return the largest error of any gate, or None if nothing was compared."""
        return max((check.max_error for check in self.gates), default=None)

    @property
    def snr_db(self) -> float | None:
        """Return the lowest signal-to-noise ratio of any gate."""
        return min((check.snr_db for check in self.gates), default=None)

    @property
    def lossiest_layer(self) -> str | None:
        """Name the layer whose own error changes the outputs most."""
        measured = {each.name: each.snr_db for each in self.layers if each.snr_db is not None}
        worst = min(measured, key=measured.__getitem__, default=None)
        return worst if worst and measured[worst] < math.inf else None

    @property
    def graph_summary(self) -> str | None:
        """Say in one line what matching the graphs has shown."""
        how = (
            ", with rounding left out"
            if any(each.parameters == "rounded" for each in self.layers)
            else ""
        )
        if self.regions == 1:
            return f"1 region differs in form, and agrees when tried alone{how}"
        if self.regions:
            return f"{self.regions} regions differ in form, and agree when tried alone{how}"
        return None if self.regions is None else f"the graphs match whole{how}"

    def __and__(self, other: "Verification") -> "Verification":
        """Combine the verifications of two signatures that have passed."""
        verdict = other.verdict if self.verdict == "equivalent" else self.verdict
        return replace(
            self,
            verdict=verdict,
            **note_fields(self.diagnostics + other.diagnostics),
            checks=self.checks + other.checks,
            task=self.task or other.task,
            layers=self.layers + other.layers,
            parameters_match=self.parameters_match and other.parameters_match,
            regions=None
            if self.regions is None or other.regions is None
            else self.regions + other.regions,
        )

    def raise_if_failed(self) -> None:
        if found := self.diagnosis:
            why = f"{found.summary}; {found.cause}" if found.cause else found.summary
            hint = Hint(
                "{} to see the error, {} to replay it",
                Option("report", "report.html"),
                Option("save_inputs", "inputs.npz"),
            )
            error = VerificationError(why, at=found.place, hint=_HINTS.get(found.kind, hint))
            error.title = _TITLES[found.kind]
            raise error

    def to_json(self) -> dict[str, Any]:
        """Return plain data for `json.dumps`. A figure that is not finite becomes None."""
        figures = ("verdict", "max_error", "snr_db", "lossiest_layer")
        document: dict[str, Any] = _plain(self)
        return {name: _plain(getattr(self, name)) for name in figures} | document


def with_notes_first(notes: Iterable[Note], found: Verification) -> Verification:
    return replace(found, **note_fields([*notes, *found.diagnostics]))


def _plain(item: Any) -> Any:
    if isinstance(item, Check | Diagnosis | LayerCheck | Note | Task | Verification):
        return {f.name: _plain(getattr(item, f.name)) for f in fields(item) if f.repr}
    if isinstance(item, tuple):
        return [_plain(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
