"""The library's keywords, listed once. The command makes its options from these lists too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from lstmconv.choices import Assumption, Form, LayerPrecision, Precision, ProfileName, StateMode
    from lstmconv.formats.arrays import Arrays, PathLike
    from lstmconv.formats.options import Shapes

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _InputKeywords(TypedDict, total=False):
    shapes: Shapes | None
    constants: Mapping[str, Any] | None
    assume: Mapping[str, Assumption] | None


class ReadKeywords(_InputKeywords, total=False):
    signature: str | None
    keep_outputs: Sequence[str]
    cut_inputs: Sequence[str]


class _CheckKeywords(_InputKeywords, total=False):
    state: StateMode
    state_pairs: Mapping[str, str] | None
    profile: ProfileName
    drop_cell_clip: bool
    atol: float | None
    rtol: float | None
    min_snr: float | None
    seed: int
    require_runtime: bool


class RoundtripKeywords(_CheckKeywords, total=False):
    without_ops: Sequence[str]


class RunKeywords(ReadKeywords, total=False):
    columns: str | Sequence[str | int] | None
    hop: int | None


class VerifyKeywords(RunKeywords, _CheckKeywords, total=False):
    stream: int | None
    inputs: Arrays | None
    expected: Arrays | Callable[..., Any] | None
    labels: str | ArrayLike | None
    max_drop: float | str | None
    report: PathLike | None
    junit: PathLike | None
    save_inputs: PathLike | None


class ConvertKeywords(VerifyKeywords, RoundtripKeywords, total=False):
    lstm: Form
    quantize: Precision | None
    precision: Mapping[str, LayerPrecision] | None
    calibration: Arrays | None
    float_io: bool
    opset: int | None
    verify: bool


DEFAULTS: Mapping[str, Any] = {
    **dict.fromkeys(ConvertKeywords.__annotations__),
    **dict.fromkeys(["keep_outputs", "cut_inputs", "without_ops"], ()),
    **dict.fromkeys(["drop_cell_clip", "require_runtime", "float_io"], False),
    "state": "auto",
    "lstm": "auto",
    "profile": "litert",
    "seed": 0,
    "verify": True,
}


def takes(
    keywords: Any,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Spell out a call's `**keywords` in its signature, for `help`, and reject any others."""

    def decorate(call: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(call)
        *own, _ = signature.parameters.values()
        shared = (
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name])
            for name in keywords.__annotations__
        )
        signature = signature.replace(parameters=[*own, *shared])

        @functools.wraps(call)
        def checked(*arguments: Parameters.args, **given: Parameters.kwargs) -> Result:
            signature.bind(*arguments, **given)
            return call(*arguments, **given)

        vars(checked)["__signature__"] = signature
        return checked

    return decorate
