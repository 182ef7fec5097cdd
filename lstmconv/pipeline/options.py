"""Everything that the user asks of one job. It is checked once, and frozen."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

import numpy as np

from lstmconv.errors import UsageError, located
from lstmconv.formats.arrays import Arrays, PathLike
from lstmconv.formats.catalog import FORMATS, Format
from lstmconv.formats.options import ExportOptions, Profile, ReadOptions, Shapes
from lstmconv.formats.samples import drawn
from lstmconv.hints import Hint, Option
from lstmconv.passes.quantize.precision import INTEGERS, Precision
from lstmconv.passes.state.modes import StateMode
from lstmconv.passes.target import Form
from lstmconv.verification.models import VerifyOptions


@dataclass(frozen=True, kw_only=True)
class Options:
    read: ReadOptions = field(default_factory=ReadOptions)
    state: StateMode = "auto"
    state_pairs: Mapping[str, str] = field(default_factory=dict)
    drop_cell_clip: bool = False
    stream: int | None = None
    """The frames that each call takes."""
    quantize: Precision | None = None
    calibration: Arrays | None = None
    float_io: bool = False
    export: ExportOptions = field(default_factory=ExportOptions)
    verify: VerifyOptions | None = None
    inputs: Arrays | None = None
    """To verify on."""

    def __post_init__(self) -> None:
        for keyword in ("calibration", "inputs"):
            with located(str(Option(keyword))):
                object.__setattr__(self, keyword, drawn(getattr(self, keyword)))
        check_choice("lstm form", self.export.lstm, Form)
        check_choice("profile", self.export.profile, Profile)
        check_choice("state", self.state, StateMode)
        if self.stream is not None:
            self._check_stream()
        if self.quantize is not None:
            check_choice("precision", self.quantize, Precision)
        given = {"calibration": self.calibration is not None, "float_io": self.float_io}
        for keyword in filter(given.get, given):
            if self.quantize not in INTEGERS:
                choices = (Option("quantize", each) for each in INTEGERS)
                why = f"{Option(keyword)} needs {' or '.join(map(str, choices))}"
                hint = Hint("leave it out; {} gives arrays to verify on", Option("inputs"))
                raise UsageError(why, hint=hint)

    def _check_stream(self) -> None:
        if not isinstance(self.stream, int) or self.stream < 1:
            why = f"a call cannot take {self.stream!r} frames"
            raise UsageError(why, at=str(Option("stream")), hint=Option("stream", 1))
        if self.state == "reset":
            why = f"a stream needs state, which {Option('state', 'reset')} takes away"
            raise UsageError(why, hint=Option("state", "explicit"))

    def check_for(self, format_: Format) -> None:
        """An option of another format must be left as it is."""
        foreign = {
            name for each in FORMATS.values() if each is not format_ for name in each.options
        }
        for each in fields(self.export):
            if each.name in foreign and getattr(self.export, each.name) != each.default:
                why = f"{Option(each.name)} does not apply to {format_.title}"
                raise UsageError(why, hint="leave it out")


def check_choice(option: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        hint = f"one of {', '.join(get_args(choices))}"
        raise UsageError(f"there is no {option} {value!r}", hint=hint)


def _is_size(size: object) -> bool:
    if isinstance(size, str):
        return size.isidentifier()
    return isinstance(size, int | np.integer) and bool(size > 0 or size == -1)


def read_options(
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
) -> ReadOptions:
    for name, shape in (shapes or {}).items():
        if not all(map(_is_size, shape)):
            why = f"the sizes {list(shape)} are not all positive integers, names or -1"
            raise UsageError(why, at=name)
    sizes = {
        name: tuple(size if isinstance(size, str) else int(size) for size in shape)
        for name, shape in (shapes or {}).items()
    }
    kept, cut = (
        (names,) if isinstance(names, str) else tuple(names) for names in (keep_outputs, cut_inputs)
    )
    return ReadOptions(sizes, dict(constants or {}), signature, kept, cut)


def verify_options(
    atol: float | None,
    rtol: float | None,
    min_snr: float | None,
    seed: int,
    require_runtime: bool = False,
    report: PathLike | None = None,
    save_inputs: PathLike | None = None,
) -> VerifyOptions:
    return VerifyOptions(
        atol=atol,
        rtol=rtol,
        min_snr=min_snr,
        seed=seed,
        require_runtime=require_runtime,
        report=Path(report) if report else None,
        save_inputs=Path(save_inputs) if save_inputs else None,
    )
