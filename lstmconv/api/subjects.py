"""A source as the options change it, and as verification is to see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from lstmconv import ir
from lstmconv.api.opening import LoadedModel
from lstmconv.errors import UsageError
from lstmconv.passes import prepare
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state.modes import StateMode, apply_mode
from lstmconv.verification.models import ModelUnderTest


def check_choice(option: str, value: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if value not in get_args(choices):
        raise UsageError(
            f"there is no {option} {value!r}", hint=f"one of {', '.join(get_args(choices))}"
        )


@dataclass(frozen=True)
class Changes:
    """The options that change what a model computes, or how it is called."""

    state: StateMode = "auto"
    state_pairs: Mapping[str, str] = field(default_factory=dict)
    drop_cell_clip: bool = False

    def __post_init__(self) -> None:
        check_choice("state", self.state, StateMode)

    def drops_a_clip(self, opened: LoadedModel) -> bool:
        return self.drop_cell_clip and prepare.has_cell_clip(opened.model)

    def apply(self, opened: LoadedModel) -> ir.Model:
        model = prepare.drop_cell_clip(opened.model) if self.drops_a_clip(opened) else opened.model
        model = apply_mode(model, self.state, self.state_pairs)
        return model if model is opened.model else simplify(model)


def subject(opened: LoadedModel, scratch: Path, **fields: Any) -> ModelUnderTest:
    """Runtimes need a file, so a source that came as bytes is written into `scratch`."""
    path = opened.source.path if opened.source else None
    if opened.source and not path:
        path = scratch / f"source{id(opened)}.{opened.format}"
        path.write_bytes(opened.source.data)
    request = opened.request
    described: dict[str, Any] = {
        "name": opened.name,
        "format": opened.format or "nnapi",
        "path": path,
        "model": opened.raw,
        "size": opened.source.size() if opened.source else None,
    }
    return ModelUnderTest(
        **described | fields, signature=request.signature, constants=request.constants
    )


def reference(
    opened: LoadedModel, changes: Changes, changed: ir.Model, scratch: Path
) -> ModelUnderTest:
    exported = opened.as_exported()
    return subject(
        exported,
        scratch,
        prepared=exported.recovered,
        changed=None if changed is exported.recovered else changed,
        state_pairs=changes.state_pairs,
        approximated_by="--drop-cell-clip" if changes.drops_a_clip(opened) else "",
    )
