"""What verification is given."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lstmconv.choices import ProfileName
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.formats.catalog import Format
from lstmconv.formats.labels import Labels
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.samples import Batch
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.passes.canonical import canonicalize
from lstmconv.passes.footprint import Footprint
from lstmconv.passes.plan import LayerPlan
from lstmconv.passes.stream.driver import Streamed
from lstmconv.runtimes.catalog import Runtime


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    """One of the two models to compare."""

    name: str
    format: Format | None = None
    path: Path | None = None
    """The real runtime runs this file. Without one, the executor stands alone."""
    folder: Path | None = None
    """The files that it names are here, if not beside `path`."""
    model: Model
    """This is the file as it reads, with `constants` folded in and dynamic axes perhaps pinned."""
    size: int | None = None
    """This counts its bytes, with any weights beside the file."""
    footprint: Footprint | None = None
    """A file that plans its own memory takes exactly this."""
    profile: ProfileName = "litert"
    signature: str | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    prepared: Model | None = None
    """The caller may give the canonical form of `model`, if it has that already."""
    changed: Model | None = None
    """The options made this of a reference, before any quantization."""
    as_trained: Model | None = None
    """The framework should compute this: `model` at the options' sizes, without a dropped clip."""
    streamed: Streamed | None = None
    """This says how `changed` takes a sequence in several calls, if it does."""
    symbolic_model: Model | None = None
    """This has a symbol for each fixed axis that the options changed."""
    approximated_by: str = ""
    """This option made `changed` compute something else, so drift is expected."""
    written: Model | None = None
    """A conversion wrote the file from this model, by this `plan`."""
    plan: Sequence[LayerPlan] = ()

    @cached_property
    def recovered(self) -> Model:
        """Return `model` with a recurrent op for each cell, whatever form the file has it in."""
        return self.prepared or canonicalize(self.model, Diagnostics()).recovered

    @cached_property
    def runtime(self) -> Runtime | None:
        if not (self.format and self.path):
            return None
        return self.format.profile(ExportOptions(profile=self.profile)).runtime_for(self.model)


class MaxDrop(NamedTuple):
    amount: float
    is_percent: bool

    @classmethod
    def of(cls, given: float | str) -> "MaxDrop":
        text = str(given).strip()
        with suppress(ValueError):
            if 0 <= (amount := float(text.removesuffix("%"))) < math.inf:
                return cls(amount, text.endswith("%"))
        why = f"{given!r} is no number from 0 up, and no percentage"
        raise UsageError(why, at=str(Option("max_drop")), hint=Option("max_drop", "1%"))


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """The user's choices. A tolerance of None follows the models' precision."""

    inputs: Sequence[Batch] | None = None
    """These replace the generated probes. State starts afresh with each batch."""
    expected: Sequence[Batch] | Callable[..., Any] | None = None
    """These are the framework's outputs for `inputs`, or else this is the framework's model."""
    labels: Labels | None = None
    """These are the right answers for `inputs`."""
    judged_output: str | None = None
    """The task has been measured on this output, for comparisons that lack the labels."""
    graphs_differ: bool = False
    """Matching has found another function, so the task does not replace the usual bound."""
    only_weights_rounded: bool = False
    """Matching has confirmed the function and the weights, and no activation has a fixed scale."""
    are_held_out: bool = False
    """`inputs` are samples that calibration left over, which the user did not ask to judge by."""
    background: Sequence[Batch] = ()
    """These further samples show how much the reference's outputs vary, and lengthen a stream."""
    atol: float | None = None
    rtol: float | None = None
    min_snr: float | None = None
    """This bound in decibels holds where the arithmetic changed."""
    max_drop: float | str | None = None
    """The task's metric may get worse by this much."""
    seed: int = 0
    require_runtime: bool = False
    report: Path | None = None
    junit: Path | None = None
    save_inputs: Path | None = None
    """The inputs on which the models differ are written here."""

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "min_snr", "seed"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{value} is negative or not finite", at=str(Option(name)))
        for name in ("report", "junit", "save_inputs"):
            vars(self)[name] = Path(path) if (path := getattr(self, name)) else None
        check_suffix("report", self.report, ".html", ".htm")
        check_suffix("save_inputs", self.save_inputs, ".npz")
        check_suffix("junit", self.junit, ".xml")
        if self.max_drop is not None:
            MaxDrop.of(self.max_drop)

    @property
    def drop(self) -> MaxDrop | None:
        return None if self.max_drop is None else MaxDrop.of(self.max_drop)

    @property
    def states_bound(self) -> bool:
        return (self.atol, self.rtol, self.min_snr) != (None, None, None)

    @property
    def has_own_inputs(self) -> bool:
        return self.inputs is not None and not self.are_held_out

    @property
    def files(self) -> list[Path | None]:
        """List the files that a verification may write."""
        return [self.report, self.junit, self.save_inputs]


def check_suffix(keyword: str, path: Path | None, *suffixes: str) -> None:
    """A slip on the command line must not write over a model."""
    if path and path.suffix.lower() not in suffixes:
        hint = f"a name that ends in {suffixes[0]}"
        raise UsageError(
            f"{path} is not named as this kind of file", at=str(Option(keyword)), hint=hint
        )
