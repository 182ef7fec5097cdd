"""Writing a loaded or made model."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict, Unpack

from lstmconv.api.conversion import Conversion, convert
from lstmconv.api.model import Model
from lstmconv.formats.arrays import Arrays, PathLike
from lstmconv.formats.options import Profile, Shapes
from lstmconv.passes.quantize.precision import Precision
from lstmconv.passes.state.modes import StateMode
from lstmconv.passes.target import Form


class ConvertOptions(TypedDict, total=False):
    """The keywords of `convert`."""

    shapes: Shapes | None
    constants: Mapping[str, Any] | None
    state: StateMode
    state_pairs: Mapping[str, str] | None
    stream: int | None
    keep_outputs: Sequence[str]
    cut_inputs: Sequence[str]
    signature: str | None
    lstm: Form
    profile: Profile
    drop_cell_clip: bool
    quantize: Precision | None
    calibration: Arrays | None
    float_io: bool
    opset: int | None
    verify: bool
    inputs: Arrays | None
    atol: float | None
    rtol: float | None
    min_snr: float | None
    seed: int
    require_runtime: bool
    report: PathLike | None
    save_inputs: PathLike | None


def save(model: Model, target: PathLike, **options: Unpack[ConvertOptions]) -> Conversion:
    """Write a loaded or made model. This is `convert`, and takes its keywords."""
    return convert(model, target, **options)
