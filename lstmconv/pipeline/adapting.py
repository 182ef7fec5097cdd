"""Changes what a model computes, as the options ask. The result is verification's reference."""

from dataclasses import dataclass
from typing import Any

from lstmconv.choices import StateMode
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, located
from lstmconv.formats.samples import Batch, read_outputs, read_samples
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.passes import prepare
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.roles import nodes_along_time
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state import modes
from lstmconv.passes.state.pairs import with_given_pairs
from lstmconv.passes.state.slots import state_inputs
from lstmconv.passes.stream.driver import Streamed
from lstmconv.passes.target import Target
from lstmconv.pipeline import streaming
from lstmconv.pipeline.loading import Loaded
from lstmconv.pipeline.options import Options


@dataclass(frozen=True, kw_only=True)
class Reference:
    """The converted file must compute what this `model` does."""

    loaded: Loaded
    options: Options
    target: Target | None
    model: Model
    as_trained: Model
    """The framework should compute this, which is the model before any stream or state mode."""
    streamed: Streamed | None
    drops_clip: bool


def adapt(
    loaded: Loaded, options: Options, target: Target | None, diagnostics: Diagnostics
) -> Reference:
    """Without a target, as in `verify`, `auto` leaves the state as it is."""
    model, streamed = with_given_pairs(loaded.model, options.state_pairs), None
    if drops_clip := options.drop_cell_clip and prepare.has_cell_clip(model):
        text = "the cell clip is left out, so results differ where a cell would reach it"
        diagnostics.note("cell-clip-dropped", text)
        model = simplify(prepare.drop_cell_clip(model))
    elif options.drop_cell_clip:
        text = f"{Option('drop_cell_clip')} changes nothing, as no layer has a cell clip"
        diagnostics.note("option-ignored", text)
    as_trained = model
    if options.stream and any(TIME.name in (s.name, s.declared_as) for s in model.symbols):
        model, streamed = streaming.stream(loaded, model, options.stream, diagnostics)
    elif options.stream:
        text = f"{Option('stream')} changes nothing, as the model takes no sequence of steps"
        diagnostics.note("option-ignored", text)
    model = _with_state_mode(model, options.state, bool(streamed), target, diagnostics)
    modes.note_nonzero_starts(model, diagnostics)
    if options.read.shapes and not streamed and (model.states or model.state_pairs):
        streaming.note_lost_history(loaded, diagnostics)
    return Reference(
        loaded=loaded,
        options=options,
        target=target,
        model=model,
        as_trained=as_trained,
        streamed=streamed,
        drops_clip=drops_clip,
    )


def _with_state_mode(
    model: Model,
    mode: StateMode,
    is_new_stream: bool,
    target: Target | None,
    diagnostics: Diagnostics,
) -> Model:
    if mode == "carry" and target and not target.hidden_state:
        why = f"{target.name} keeps no state between calls"
        raise UnsupportedError(why, hint=Option("state", "explicit"))
    if is_new_stream:  # it has the state that it needs, so no mode is without effect
        changed = modes.apply_mode(model, "explicit" if mode == "auto" else mode, Diagnostics())
    elif mode != "auto":
        changed = modes.apply_mode(model, mode, diagnostics, nodes_along_time(model))
    else:
        changed = modes.like_source(model, target.hidden_state, diagnostics) if target else model
    return changed if changed.graph is model.graph else simplify(changed)


def expected_outputs(reference: Reference, diagnostics: Diagnostics) -> Any:
    """Read `--expected`, unless it is the framework's model itself."""
    expected = reference.options.expected
    if expected is None or callable(expected):
        return expected
    with located(str(Option("expected"))):
        return read_outputs(expected, reference.as_trained, diagnostics)


def given_inputs(reference: Reference, diagnostics: Diagnostics) -> list[Batch] | None:
    """Read `--inputs`. Arrays for inputs that options took away stay, for the source's own file."""
    options, imported = reference.options, reference.loaded.imported
    if options.inputs is None:
        return None
    model = reference.streamed.whole if reference.streamed else reference.model
    ports = (*imported.model.inputs, *reference.model.inputs)
    known = {*imported.options.constants, *(n for p in ports for n in (p.name, p.alias) if n)}
    state = {*model.state_pairs, *state_inputs(model)}
    with located(str(Option("inputs"))):
        return read_samples(options.inputs, model, state, diagnostics, known)
