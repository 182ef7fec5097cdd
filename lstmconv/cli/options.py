"""The command's option for each of the library's keywords, and its parsing."""

import functools
import inspect
import json
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from typer import Option

from lstmconv import hints
from lstmconv.api.keywords import DEFAULTS
from lstmconv.choices import Form, Precision, ProfileName, StateMode
from lstmconv.errors import UsageError

T = TypeVar("T")
Command = Callable[..., None]
Texts = list[str] | None
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]


class Flag(NamedTuple):
    name: str
    type: Any
    help: str
    metavar: str | None = None
    parse: Callable[[Any], Any] = lambda given: given


def _assignments(flag: str, texts: Texts, example: str, parse: Callable[[str], T]) -> dict[str, T]:
    parsed: dict[str, T] = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        try:
            if not (name and equals):
                raise ValueError
            parsed.pop(name, None)  # the order is that of the last mention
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


def _names(texts: Texts) -> list[str]:
    return texts or []


def _repeated(name: str, metavar: str, help: str, parse: Callable[[Texts], Any]) -> Flag:
    return Flag(name, Texts, f"{help} Repeatable.", metavar, parse)


def _assigning(name: str, metavar: str, help: str, example: str, parse: Any) -> Flag:
    return _repeated(name, metavar, help, lambda texts: _assignments(name, texts, example, parse))


FLAGS = {
    "shapes": _assigning(
        "--shape",
        "NAME=1,50,8",
        "Fix or change an input's shape. A name or -1 makes an axis dynamic.",
        "x=1,50,8",
        _sizes,
    ),
    "constants": _assigning(
        "--set", "NAME=VALUE", "Replace an input by a constant.", "sr=16000", _numbers
    ),
    "assume": _assigning(
        "--assume",
        "NODE=scales|fixed",
        "Whether a number at this node changes with the size that --shape changes.",
        "Div_7=scales",
        lambda text: text.strip().lower(),
    ),
    "state": Flag(
        "--state",
        StateMode,
        "reset: start every call afresh. carry: keep state inside. "
        "explicit: pass it in and out. auto: as the source does.",
    ),
    "state_pairs": _assigning(
        "--state-pair", "INPUT=OUTPUT", "This input is state, fed from that output.", "h0=hn", str
    ),
    "stream": Flag(
        "--stream",
        int | None,
        "Take this many steps of time in each call, and keep the history as state.",
        "FRAMES",
    ),
    "keep_outputs": _repeated(
        "--keep-output", "NAME", "Keep only what this output or inner tensor needs.", _names
    ),
    "cut_inputs": _repeated("--cut-input", "NAME", "Make this inner tensor an input.", _names),
    "signature": Flag(
        "--signature", str | None, "Which of a TFLite file's signatures to read.", "NAME"
    ),
    "lstm": Flag(
        "--lstm", Form, "auto: fused where exact. fused: refuse otherwise. fastest: time each form."
    ),
    "profile": Flag("--profile", ProfileName, "The TFLite runtime that the file is for."),
    "without_ops": _repeated(
        "--without-op", "NAME", "The runtime lacks this operator, so write it in others.", _names
    ),
    "drop_cell_clip": Flag(
        "--drop-cell-clip",
        bool,
        "Leave the cell clip out, so that a Keras LSTM stays fused in ONNX.",
    ),
    "quantize": Flag(
        "--quantize", Precision | None, "Change the precision. By default it is the source's."
    ),
    "precision": _assigning(
        "--precision",
        "LAYER=float32|int8|int16x8",
        "With --quantize, give this layer, or all that match a pattern, another precision.",
        "lstm0=float32",
        lambda text: text.strip().lower(),
    ),
    "calibration": Flag(
        "--calibration",
        Path | None,
        "Samples for int8 and int16x8: a NumPy, CSV, TSV or WAV file, or a folder.",
        "PATH",
    ),
    "float_io": Flag("--float-io", bool, "Keep float inputs and outputs with int8 and int16x8."),
    "opset": Flag("--opset", int | None, "The ONNX opset. By default 14, or what the model needs."),
    "verify": Flag("--no-verify", bool, "Write the target unchecked.", parse=lambda skip: not skip),
    "inputs": Flag(
        "--inputs", Path | None, "Verify on this NumPy, CSV, TSV or WAV file, or a folder.", "PATH"
    ),
    "expected": Flag(
        "--expected", Path | None, "The framework's own outputs for --inputs.", "PATH"
    ),
    "columns": Flag(
        "--columns", str | None, "The columns of a table that are the features, in order.", "A,B"
    ),
    "hop": Flag("--hop", int | None, "The rows or audio samples from one window to the next.", "N"),
    "labels": Flag(
        "--labels",
        str | None,
        "The array or column with the right answers, or `folder` for a folder of each class.",
        "NAME",
    ),
    "max_drop": Flag(
        "--max-drop",
        str | None,
        "Fail if accuracy falls or the mean absolute error rises by more than this, such as 1%.",
        "X",
    ),
    "atol": Flag(
        "--atol", float | None, "Absolute tolerance. By default it follows the precision."
    ),
    "rtol": Flag(
        "--rtol", float | None, "Relative tolerance. By default it follows the precision."
    ),
    "min_snr": Flag(
        "--min-snr",
        float | None,
        "The lowest signal-to-noise ratio allowed where the arithmetic changes.",
        "DB",
    ),
    "seed": Flag("--seed", int, "The seed of the generated inputs."),
    "require_runtime": Flag(
        "--require-runtime", bool, "Exit 3 if the executor would stand in for a real runtime."
    ),
    "report": Flag("--report", Path | None, "Write the verification as one page.", "FILE.html"),
    "junit": Flag("--junit", Path | None, "Write the verification as JUnit XML.", "FILE.xml"),
    "save_inputs": Flag(
        "--save-inputs",
        Path | None,
        "If the models differ, save the inputs that show it.",
        "FILE.npz",
    ),
}


def with_flags(keywords: Any) -> Callable[[Command], Command]:
    """Give a command the option for each of these keywords. Its `**keywords` get them parsed."""
    flags = {name: flag for name, flag in FLAGS.items() if name in keywords.__annotations__}

    def parameter(name: str, flag: Flag) -> inspect.Parameter:
        option = Option(flag.name, help=flag.help, metavar=flag.metavar, case_sensitive=False)
        return inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default={bool: False, Texts: None}.get(flag.type, DEFAULTS[name]),
            annotation=Annotated[flag.type, option],
        )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def parsing(**given: Any) -> None:
            command(**given | {name: flag.parse(given[name]) for name, flag in flags.items()})

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *(parameter(*each) for each in flags.items())]
        vars(parsing)["__signature__"] = inspect.Signature(parameters)
        parsing.__annotations__ = {each.name: each.annotation for each in parameters}
        return parsing

    return decorate


def as_flags(option: hints.Option) -> str:
    """Spell one of the library's keywords as a shell user types it."""
    known, value = FLAGS.get(option.keyword), option.value
    flag = known.name if known else f"--{option.keyword.replace('_', '-')}"
    if value is None or isinstance(value, bool):
        return flag
    if isinstance(value, Mapping):
        value = [f"{name}={_listed(each)}" for name, each in value.items()]
    arguments = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in arguments)


def _listed(value: object) -> str:
    return ",".join(map(str, value if isinstance(value, tuple) else [value]))
