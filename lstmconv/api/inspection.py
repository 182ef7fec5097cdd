"""What a model holds, and what each target would make of it."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from lstmconv import ir
from lstmconv.api.model import Model, ModelLike, open_model
from lstmconv.api.opening import LoadedModel, Shapes, make_request
from lstmconv.api.subjects import Changes
from lstmconv.api.summary import LayerInfo, StateInfo, TensorInfo
from lstmconv.errors import LimitError, UnsupportedError
from lstmconv.formats import registry
from lstmconv.formats.base import ExportOptions, Profile
from lstmconv.formats.sniff import FormatName
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import plan
from lstmconv.passes.state.modes import choose_mode
from lstmconv.passes.state.slots import cell_names

_TARGETS: list[tuple[FormatName, Profile | None]] = [
    ("onnx", None),
    *(("tflite", profile) for profile in get_args(Profile)),
    ("nnapi", None),
]
_TRIAL_NAMES = {"onnx": "trial.onnx", "tflite": "trial.tflite", "nnapi": "trial.nnapi.json"}


@dataclass(frozen=True, kw_only=True)
class TargetSupport:
    """What `convert` would do for one target, with default options."""

    format: str
    profile: str | None
    result: str
    """`native` if every layer stays one operator, otherwise `lowered` or `refused`."""
    layers: Mapping[str, str]
    """For each layer: `fused`, `loop`, `unrolled` or `refused`."""
    reasons: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format: str | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[StateInfo, ...]
    lstms: tuple[LayerInfo, ...]
    targets: tuple[TargetSupport, ...]
    notes: tuple[str, ...]


def inspect(
    source: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
) -> Inspection:
    """Describe a model, and try it against every target and profile."""
    opened = open_model(source, make_request(shapes, constants, signature))
    model = Model(opened)
    return Inspection(
        format=model.format,
        inputs=model.inputs,
        outputs=model.outputs,
        state=model.state,
        lstms=model.lstms,
        targets=tuple(_support(opened, *each) for each in _TARGETS),
        notes=tuple(opened.notes),
    )


def _support(opened: LoadedModel, format_: FormatName, profile: Profile | None) -> TargetSupport:
    options = ExportOptions(profile=profile or "litert")
    target = registry.package(format_).target(options)
    model = Changes(choose_mode(opened.model, target.hidden_state, [])).apply(opened)
    cells = expand_unsupported(model, target, "auto", [])
    plans = {
        name: plan(cells, node, target, "auto") for node, name in cell_names(cells.graph).items()
    }
    lowered = [
        _explained(f"{name}: {p.why}", p.hint) for name, p in plans.items() if p.form != "fused"
    ]
    refusals = _refusals(model, format_, options)
    return TargetSupport(
        format=format_,
        profile=profile,
        result="refused" if refusals else "lowered" if lowered else "native",
        layers={name: each.form for name, each in plans.items()},
        reasons=tuple(refusals or lowered),
    )


def _refusals(model: ir.Model, format_: FormatName, options: ExportOptions) -> list[str]:
    """The writers have the last word, so the model is really written."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            registry.write(model, format_, Path(folder, _TRIAL_NAMES[format_]), options, [])
    except (UnsupportedError, LimitError) as error:
        return list(dict.fromkeys(_explained(each.why, each.hint) for each in error.problems))
    return []


def _explained(why: str, hint: str) -> str:
    return f"{why} (try {hint})" if hint else why
