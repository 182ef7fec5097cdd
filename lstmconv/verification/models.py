"""What verification is given."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.formats.catalog import Format
from lstmconv.formats.options import Profile
from lstmconv.formats.samples import Batch
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.passes.recover import recover
from lstmconv.passes.simplify import simplify
from lstmconv.passes.stream.driver import Streamed


@dataclass(frozen=True, kw_only=True)
class ModelUnderTest:
    """One of the two models to compare."""

    name: str
    """What messages call it."""
    format: Format | None = None
    path: Path | None = None
    """The file for the real runtime. Without one, the executor stands alone."""
    folder: Path | None = None
    """Where the files are that it names, if not beside `path`."""
    model: Model
    """As the file reads, with `constants` folded in and dynamic axes perhaps pinned."""
    size: int | None = None
    """In bytes, with any weights beside the file."""
    profile: Profile = "litert"
    signature: str | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    state_pairs: Mapping[str, str] = field(default_factory=dict)
    prepared: Model | None = None
    """`model` simplified and with its cells recovered, if the caller has that already."""
    changed: Model | None = None
    """As the options changed it, quantization apart. Only a reference has this."""
    streamed: Streamed | None = None
    """How `changed` takes a sequence in several calls, if it does."""
    symbolic_model: Model | None = None
    """With a symbol for each fixed axis that the options changed."""
    approximated_by: str = ""
    """The option that made `changed` compute something else, so that drift is expected."""

    @cached_property
    def recovered(self) -> Model:
        """`model` with a recurrent op for each cell, whatever form the file has it in."""
        return self.prepared or recover(simplify(self.model), Diagnostics())


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """The user's choices. A tolerance of None follows the models' precision."""

    inputs: Sequence[Batch] | None = None
    """Arrays to use in place of the generated probes. State starts afresh with each batch."""
    background: Sequence[Batch] = ()
    """Further samples, which only show how much the reference's outputs vary."""
    atol: float | None = None
    rtol: float | None = None
    min_snr: float | None = None
    """In decibels, where the arithmetic changed."""
    seed: int = 0
    require_runtime: bool = False
    report: Path | None = None
    save_inputs: Path | None = None
    """Where to write the inputs on which the models differ."""

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "min_snr", "seed"):
            value = getattr(self, name)
            if value is not None and not 0 <= value < math.inf:
                raise UsageError(f"{value} is negative or not finite", at=str(Option(name)))
        check_suffix("report", self.report, ".html", ".htm")
        check_suffix("save_inputs", self.save_inputs, ".npz")


def check_suffix(keyword: str, path: Path | None, *suffixes: str) -> None:
    """A slip on the command line must not write over a model."""
    if path and path.suffix.lower() not in suffixes:
        hint = f"a name that ends in {suffixes[0]}"
        raise UsageError(
            f"{path} is not named as this kind of file", at=str(Option(keyword)), hint=hint
        )
