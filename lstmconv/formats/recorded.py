"""Writes a model's interface into a file's metadata as JSON, and reads it back."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.options import VERBATIM
from lstmconv.ir import Axes, Model, StatePair
from lstmconv.passes.state.pairs import can_feed

KEY = "lstmconv.interface"


def with_record(models: Mapping[str, Model]) -> dict[str, Model]:
    """Record the interface of each signature. A file takes its metadata from the first."""
    (key, first), records = next(iter(models.items())), {k: _record(m) for k, m in models.items()}
    if VERBATIM in first.annotations or not any(records.values()):
        return dict(models)
    text = json.dumps(records, separators=(",", ":"))
    return {**models, key: replace(first, metadata={**first.metadata, KEY: text})}


def _record(model: Model) -> dict[str, Any]:
    names = {port.name for port in model.inputs}
    record = {
        "state": [
            {"input": pair.input, "output": pair.output}
            | ({} if pair.initial is None else {"initial": pair.initial.tolist()})
            for pair in model.interface.state
            if pair.input in names
        ],
        "axes": {
            port.name: {role: axis for role, axis in axes._asdict().items() if axis is not None}
            for port in model.inputs
            if (axes := model.interface.axes.get(port.name))
        },
        "stream": model.interface.is_stream,
        "accidental_state": bool(model.states) and not any(s.deliberate for s in model.states),
    }
    return {key: entry for key, entry in record.items() if entry}


def with_recorded_interface(model: Model, signature: str, diagnostics: Diagnostics) -> Model:
    """Take the record out of the metadata. What it says of ports that have changed is left out."""
    metadata = dict(model.metadata)
    if (text := metadata.pop(KEY, None)) is None:
        return model
    model = replace(model, metadata=metadata)
    try:
        return _applied(model, json.loads(text).get(signature, {}))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        diagnostics.note("metadata-dropped", f"the metadata {KEY!r} is unreadable, and is ignored")
        return model


def _applied(model: Model, record: Mapping[str, Any]) -> Model:
    inputs = {port.name: value.type for port, value in zip(model.inputs, model.input_values)}
    outputs = {port.name: value.type for port, value in zip(model.outputs, model.output_values)}
    pairs = []
    for entry in record.get("state", ()):
        before, after = inputs.get(entry["input"]), outputs.get(entry["output"])
        if before and (not after or can_feed(after, before)):  # a cut leaves it its initial value
            initial = np.array(entry["initial"], np.float64) if "initial" in entry else None
            if initial is not None:  # this raises an error if another tool has changed the shape
                sizes = zip(before.shape, (1,) * (before.rank - initial.ndim) + initial.shape)
                np.broadcast_to(initial, [dim if isinstance(dim, int) else n for dim, n in sizes])
            pairs.append(StatePair(entry["input"], entry["output"], initial))
    axes = {
        name: Axes(**roles)
        for name, roles in record.get("axes", {}).items()
        if name in inputs
        and all(type(axis) is int and 0 <= axis < inputs[name].rank for axis in roles.values())
    }
    if record.get("accidental_state"):
        model = replace(model, states=tuple(replace(s, deliberate=False) for s in model.states))
    return model.with_interface(state=tuple(pairs), axes=axes, is_stream=bool(record.get("stream")))
