"""The options that several commands share, and their parsing."""

import json
import shlex
from collections.abc import Callable, Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from lstmconv import hints
from lstmconv.errors import UsageError

T = TypeVar("T")


class StateMode(StrEnum):
    AUTO = "auto"
    RESET = "reset"
    CARRY = "carry"
    EXPLICIT = "explicit"


class RuntimeProfile(StrEnum):
    LITERT = "litert"
    COMPILED = "compiled"
    MICRO = "micro"
    ETHOS_U = "ethos-u"


def _repeated(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{help} Repeatable.")


def _file(flag: str, suffix: str, help: str) -> Any:
    return Option(flag, metavar=f"FILE{suffix}", help=help)


Texts = list[str] | None
Shapes = Annotated[
    Texts,
    _repeated(
        "--shape",
        "NAME=1,50,8",
        "Fix or change an input's shape. A name or -1 makes an axis dynamic.",
    ),
]
Constants = Annotated[Texts, _repeated("--set", "NAME=VALUE", "Replace an input by a constant.")]
StatePairs = Annotated[
    Texts, _repeated("--state-pair", "INPUT=OUTPUT", "This input is state, fed from that output.")
]
KeptOutputs = Annotated[
    Texts, _repeated("--keep-output", "NAME", "Keep only what this output or inner tensor needs.")
]
CutInputs = Annotated[Texts, _repeated("--cut-input", "NAME", "Make this inner tensor an input.")]
Signature = Annotated[
    str | None, Option(metavar="NAME", help="Which of a TFLite file's signatures to read.")
]
State = Annotated[
    StateMode,
    Option(
        case_sensitive=False,
        help="reset: start every call afresh. carry: keep state inside. "
        "explicit: pass it in and out. auto: as the source does.",
    ),
]
Stream = Annotated[
    int | None,
    Option(
        metavar="FRAMES",
        help="Take this many steps of time in each call, and keep the history as state.",
    ),
]
Profile = Annotated[
    RuntimeProfile, Option(case_sensitive=False, help="The TFLite runtime that the file is for.")
]
DropCellClip = Annotated[
    bool,
    Option(
        "--drop-cell-clip",
        help="Leave the cell clip out, so that a Keras LSTM stays fused in ONNX.",
    ),
]
Inputs = Annotated[
    Path | None,
    Option("--inputs", metavar="PATH", help="Verify on this NumPy file, or folder of them."),
]
Atol = Annotated[
    float | None, Option(help="Absolute tolerance. By default it follows the precision.")
]
Rtol = Annotated[
    float | None, Option(help="Relative tolerance. By default it follows the precision.")
]
MinSnr = Annotated[
    float | None,
    Option(
        metavar="DB", help="The lowest signal-to-noise ratio allowed where the arithmetic changes."
    ),
]
Seed = Annotated[int, Option(help="The seed of the generated inputs.")]
RequireRuntime = Annotated[
    bool,
    Option("--require-runtime", help="Exit 3 if the executor would stand in for a real runtime."),
]
Report = Annotated[Path | None, _file("--report", ".html", "Write the verification as one page.")]
SaveInputs = Annotated[
    Path | None,
    _file("--save-inputs", ".npz", "If the models differ, save the inputs that show it."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


def _assignments(flag: str, texts: Texts, example: str, parse: Callable[[str], T]) -> dict[str, T]:
    parsed = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        try:
            if not (name and equals):
                raise ValueError
            parsed[name] = parse(value)
        except ValueError:
            raise UsageError(
                f"cannot understand {text!r}", at=flag, hint=f"{flag} {example}"
            ) from None
    return parsed


def _numbers(text: str) -> Any:
    numbers = [
        json.loads(item) if item in ("true", "false") else _number(item)
        for item in text.strip("[](), ").lower().split(",")
    ]
    return numbers[0] if len(numbers) == 1 else numbers


def _number(text: str) -> float:
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def _sizes(text: str) -> tuple[int | str, ...]:
    """An x separates numbers, as in 1x50x8, and may also be part of a name."""
    items = (item.strip() for item in text.strip("[](), ").split(","))
    return tuple(
        size
        for item in items
        for size in ([item] if item.isidentifier() else [*map(int, item.lower().split("x"))])
    )


def parse_shapes(texts: Texts) -> dict[str, tuple[int | str, ...]]:
    return _assignments("--shape", texts, "x=1,50,8", _sizes)


def parse_constants(texts: Texts) -> dict[str, Any]:
    return _assignments("--set", texts, "sr=16000", _numbers)


def parse_state_pairs(texts: Texts) -> dict[str, str]:
    return _assignments("--state-pair", texts, "h0=hn", str)


_FLAGS = {
    "shapes": "--shape",
    "constants": "--set",
    "state_pairs": "--state-pair",
    "keep_outputs": "--keep-output",
    "cut_inputs": "--cut-input",
}


def as_flags(option: hints.Option) -> str:
    """One of the library's keywords as a shell user types it."""
    flag, value = _FLAGS.get(option.keyword, f"--{option.keyword.replace('_', '-')}"), option.value
    if value is None or isinstance(value, bool):
        return flag.replace("--", "--no-") if value is False else flag
    if isinstance(value, Mapping):
        value = [f"{name}={_listed(each)}" for name, each in value.items()]
    arguments = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in arguments)


def _listed(value: object) -> str:
    return ",".join(map(str, value if isinstance(value, tuple) else [value]))
