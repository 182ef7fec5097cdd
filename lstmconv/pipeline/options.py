"""Everything that the user asks of one call. It is checked once, and never changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, get_args

from lstmconv.choices import Assumption, Form, LayerPrecision, Precision, ProfileName, StateMode
from lstmconv.errors import UsageError, located
from lstmconv.formats.arrays import Arrays
from lstmconv.formats.catalog import FORMATS, Format
from lstmconv.formats.options import ExportOptions, ReadOptions
from lstmconv.formats.samples import drawn
from lstmconv.hints import Hint, Option
from lstmconv.passes.plan import INTEGERS
from lstmconv.verification.models import VerifyOptions

_NEEDS = {"max_drop": ("labels",), "labels": ("inputs", "calibration")}


@dataclass(frozen=True, kw_only=True)
class Options:
    read: ReadOptions = field(default_factory=ReadOptions)
    state: StateMode = "auto"
    state_pairs: Mapping[str, str] = field(default_factory=dict)
    drop_cell_clip: bool = False
    stream: int | None = None
    """Each call takes this many frames."""
    quantize: Precision | None = None
    precision: Mapping[str, LayerPrecision] = field(default_factory=dict)
    """The keys are layers' names or patterns, in the order given."""
    calibration: Arrays | None = None
    float_io: bool = False
    export: ExportOptions = field(default_factory=ExportOptions)
    verify: bool = True
    checks: VerifyOptions = field(default_factory=VerifyOptions)
    inputs: Arrays | None = None
    """Verification runs on these."""
    expected: Arrays | Callable[..., Any] | None = None
    columns: str | Sequence[str | int] | None = None
    hop: int | None = None
    labels: Any = None
    """This names an array or a column of the data, or is the array itself."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        """Sort the library's keywords into their records. None stands for the default."""
        given = {name: value for name, value in keywords.items() if value is not None}

        def taken(record: Any) -> dict[str, Any]:
            return {
                each.name: given.pop(each.name) for each in fields(record) if each.name in given
            }

        own = taken(cls)
        _check_needs(keywords)
        return cls(
            read=ReadOptions(**taken(ReadOptions)),
            export=ExportOptions(**taken(ExportOptions)),
            checks=VerifyOptions(**taken(VerifyOptions)),
            **own,
        )

    def __post_init__(self) -> None:
        is_data = self.expected is not None and not callable(self.expected)
        if is_data and self.inputs is None:
            why = f"{Option('expected')} needs the inputs that gave those outputs"
            raise UsageError(why, hint=Option("inputs"))
        for keyword in ("calibration", "inputs", *["expected"] * is_data):
            with located(str(Option(keyword))):
                object.__setattr__(self, keyword, drawn(getattr(self, keyword)))
        check_choice("lstm form", self.export.lstm, Form)
        check_choice("profile", self.export.profile, ProfileName)
        for choice in self.read.assume.values():
            check_choice("assumption", choice, Assumption)
        check_choice("state", self.state, StateMode)
        check_hop(self.hop)
        if self.stream is not None:
            self._check_stream()
        if self.quantize is not None:
            check_choice("precision", self.quantize, Precision)
        for precision in self.precision.values():
            check_choice("layer precision", precision, LayerPrecision)
        if self.precision and self.quantize is None:
            why = f"{Option('precision')} needs {Option('quantize')}, for the other layers"
            raise UsageError(why, hint=Option("quantize", "int8"))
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
        foreign = {name for each in FORMATS.values() for name in each.options} - {*format_.options}
        for each in fields(self.export):
            if each.name in foreign and getattr(self.export, each.name) != each.default:
                why = f"{Option(each.name)} does not apply to {format_.title}"
                raise UsageError(why, hint="leave it out")


def _check_needs(keywords: Mapping[str, Any]) -> None:
    for keyword, needed in _NEEDS.items():
        if keywords.get(keyword) is not None and all(keywords.get(k) is None for k in needed):
            why = f"{Option(keyword)} needs {' or '.join(str(Option(k)) for k in needed)}"
            raise UsageError(why, hint=Option(needed[0]))


def check_hop(hop: object) -> None:
    if hop is not None and not (isinstance(hop, Integral) and int(hop) > 0):
        why = f"windows cannot be {hop!r} rows apart"
        raise UsageError(why, at=str(Option("hop")), hint=Option("hop", 1))


def check_choice(option: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        hint = f"one of {', '.join(get_args(choices))}"
        raise UsageError(f"there is no {option} {value!r}", hint=hint)
