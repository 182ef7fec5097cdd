"""Changes what a model computes, as the options ask. The result is verification's reference."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lstmconv.choices import StateMode
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, located
from lstmconv.formats.dataset import Dataset, Request, is_recorded, read_dataset, read_expected
from lstmconv.formats.samples import Batch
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

    @cached_property
    def given(self) -> tuple[Dataset, Diagnostics]:
        notes = Diagnostics()
        return _read_inputs(self, notes), notes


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
    for keyword in ("columns", "hop"):
        data = options.inputs, options.calibration
        if getattr(options, keyword) is not None and not any(map(is_recorded, data)):
            text = f"{Option(keyword)} changes nothing, as the data is no table and no audio"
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
        is_exposed = mode == "auto" and not (target and target.hides_stream_state)
        changed = modes.apply_mode(model, "explicit" if is_exposed else mode, Diagnostics())
    elif mode != "auto":
        changed = modes.apply_mode(model, mode, diagnostics, nodes_along_time(model))
    else:
        changed = modes.like_source(model, target.hidden_state, diagnostics) if target else model
    return changed if changed.graph is model.graph else simplify(changed)


def data_request(reference: Reference, model: Model) -> Request:
    """Say how to read data for `model`, which is the reference in some precision."""
    options, streamed = reference.options, reference.streamed
    sampled, length = streamed.whole if streamed else model, None
    if streamed and streamed.answers:
        # An answer covers all calls so far, so a clip is as long as the source's own window.
        length = streaming.declared_length(reference.loaded)
    constants = reference.loaded.imported.options.constants
    return Request(
        model=sampled,
        state=sampled.state_pairs,
        known=constants,
        constants=constants,
        columns=options.columns,
        hop=options.hop,
        labels=options.labels,
        frames=streamed.frames if streamed else None,
        clip_length=length if isinstance(length, int) else None,
    )


def expected_outputs(reference: Reference, diagnostics: Diagnostics) -> Any:
    """Read `--expected`, unless it is the framework's model itself."""
    expected = reference.options.expected
    if expected is None or callable(expected):
        return expected
    inputs = given_data(reference, diagnostics)
    assert inputs
    with located(str(Option("expected"))):
        return read_expected(expected, reference.as_trained, inputs, diagnostics)


def given_data(reference: Reference, diagnostics: Diagnostics) -> Dataset | None:
    """Return `--inputs` with any labels. The files are read once for each reference."""
    if reference.options.inputs is None:
        return None
    data, notes = reference.given
    diagnostics.extend(notes)
    return data


def given_inputs(reference: Reference, diagnostics: Diagnostics) -> list[Batch] | None:
    data = given_data(reference, diagnostics)
    return data.batches if data else None


def _read_inputs(reference: Reference, diagnostics: Diagnostics) -> Dataset:
    """Arrays for inputs that options took away stay, for the source's own file."""
    options, request = reference.options, data_request(reference, reference.model)
    ports = (*reference.loaded.imported.model.inputs, *reference.model.inputs)
    has_outputs = options.expected is not None and not callable(options.expected)
    request = replace(
        request,
        known={*request.known, *(name for p in ports for name in (p.name, p.alias) if name)},
        state={*request.state, *state_inputs(request.model)},
        needs_labels=options.labels is not None,
        # The framework has run each recording whole.
        budget=replace(request.budget, longest=math.inf) if has_outputs else request.budget,
    )
    assert options.inputs is not None
    with located(str(Option("inputs"))):
        return read_dataset(options.inputs, request, diagnostics)
