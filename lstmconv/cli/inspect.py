"""`lstmconv inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import lstmconv
from lstmconv.api.keywords import ReadKeywords
from lstmconv.cli import options, terminal
from lstmconv.formats.catalog import STANDALONE

if TYPE_CHECKING:
    from lstmconv.api.inspection import TargetSupport
    from lstmconv.api.summary import InnerTensorInfo, LayerInfo, StateInfo, TensorInfo
    from lstmconv.pipeline.reach import RuntimeSupport

_LOADS = {True: "yes", False: "no", None: "not known"}
_STATE_KINDS = {"hidden": "kept between calls", "reset": "reset on every call"}


@options.with_flags(ReadKeywords)
def inspect(
    model: Annotated[Path, Argument(help="An ONNX, TFLite or NNAPI model.")],
    tensors: Annotated[
        bool,
        Option("--tensors", help="List the tensors to cut at, also with unsupported operators."),
    ] = False,
    as_json: options.Json = False,
    **keywords: Any,
) -> None:
    """Show a model's inputs, outputs, state and layers, and each target's support."""
    found = lstmconv.inspect(model, tensors=tensors, **keywords)
    terminal.show_notes(found.notes)
    if as_json:
        terminal.show_json(vars(found))
        return
    cells = {each.name for each in found.lstms}
    tables: dict[tuple[str, ...], list[tuple[str, ...]]] = {
        ("", "Name", "Type", ""): [
            *(("input", each.name, describe_tensor(each), "") for each in found.inputs),
            *(("output", each.name, describe_tensor(each), "") for each in found.outputs),
            *(
                ("state", each.name, describe_tensor(each), _describe_state(each))
                for each in found.state
            ),
        ],
        ("Layer", "Sizes", "Optional inputs", "Options"): [*map(_layer_row, found.lstms)],
        ("Other layer", "From"): [each for each in found.layers.items() if each[0] not in cells],
        ("Runtime", "Loads this file", "Why", "Convert with"): [
            (each.runtime, _LOADS[each.loads], each.why, each.option or "")
            for each in found.runs_on
        ],
        ("Target", "Support", "Plan", "Runs on", "Why"): [*map(_target_row, found.targets)],
        ("Tensor", "Type", "From"): [
            (each.name, _known_type(each), each.origin) for each in found.tensors
        ],
    }
    for number, (headings, rows) in enumerate(each for each in tables.items() if each[1]):
        if number:
            terminal.echo()
        terminal.show_table(headings, rows)


def describe_tensor(tensor: "TensorInfo") -> str:
    text = f"{tensor.dtype}[{', '.join(map(str, tensor.shape))}]"
    if isinstance(tensor.scale, float):
        return f"{text}, scale {tensor.scale:.9g}, zero point {tensor.zero_point}"
    return f"{text}, a scale for each channel" if tensor.scale else text


def loading_runtimes(runs_on: "tuple[RuntimeSupport, ...]") -> str:
    """List those that load the file, unless another option would serve them better."""
    return ", ".join(each.runtime for each in runs_on if each.loads and not each.option)


def _known_type(tensor: "InnerTensorInfo") -> str:
    shape = "" if tensor.shape is None else f"[{', '.join(map(str, tensor.shape))}]"
    return (tensor.dtype or "?") + shape


def _describe_state(state: "StateInfo") -> str:
    start = (
        "its own values (see --json)" if isinstance(state.initial, list) else f"{state.initial:g}"
    )
    return f"{_STATE_KINDS.get(state.kind, f'fed from {state.output}')}; starts as {start}"


def _target_row(fit: "TargetSupport") -> tuple[str, ...]:
    layers: dict[str, list[str]] = {}
    for each in fit.plan:
        layers.setdefault(f"{each.form}, {each.precision}", []).append(each.layer)
    plan = "; ".join(f"{', '.join(names)}: {fate}" for fate, names in layers.items())
    target = " ".join(filter(None, (fit.format, fit.profile)))
    target = STANDALONE.title if target == STANDALONE.name else target
    return target, fit.result, plan, loading_runtimes(fit.runs_on), "; ".join(fit.reasons)


def _layer_row(layer: "LayerInfo") -> tuple[str, ...]:
    sizes = f"{layer.steps} steps, batch {layer.batch}, {layer.input_size} in, {layer.units} units"
    clips = {"cell": layer.cell_clip, "projection": layer.projection_clip, "gate": layer.gate_clip}
    settings = [
        layer.direction + (f" (with {layer.partner})" if layer.partner else ""),
        layer.dtype,
        "/".join(layer.activations),
        *(f"{name} clip {clip:g}" for name, clip in clips.items() if clip),
    ]
    return layer.name, sizes, ", ".join(sorted(layer.present)), ", ".join(settings)
