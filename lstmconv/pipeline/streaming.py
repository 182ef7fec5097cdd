"""Makes a stream, and warns those who may have meant to ask for one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, Problem, UnsupportedError, UsageError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Dim, Model, Shape, dims, transform
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.resize import resize
from lstmconv.passes.naming import name_layers
from lstmconv.passes.quantize.calibration import Feed
from lstmconv.passes.recover import recover
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state.modes import stateless
from lstmconv.passes.stream import driver as streamer
from lstmconv.passes.stream.driver import Streamed
from lstmconv.pipeline.loading import Loaded, load_with_time_axis


def stream(
    loaded: Loaded, model: Model, frames: int, diagnostics: Diagnostics
) -> tuple[Model, Streamed]:
    """Stream `model`, which is the loaded one as other options have left it."""
    # A fused mask moves steps about, so its loop is streamed first, and fused afterwards.
    loops = loaded.base.simplified
    is_masked = bool(model.graph.find(ops.Scatter)) and loops.graph.find(ops.Loop)
    by_loops = is_masked and model.graph is loaded.model.graph
    try:
        if by_loops:
            file, assumptions = loaded.imported.model, loaded.assumptions
            loops = simplify(resize(loops, loaded.shapes, diagnostics, assumptions, file))
            name_layers(loops.graph)
            model = replace(loops, interface=model.interface)
        model = _with_settled_padding(stateless(model), declared_length(loaded), diagnostics)
        streamed = streamer.stream(model, frames)
    except UnsupportedError as error:
        hint = Hint("leave {} out, and give it whole sequences", Option("stream"))
        raise UnsupportedError.of(
            Problem(p.why, p.at, p.hint or hint) for p in error.problems
        ) from error
    diagnostics.note("streamed", _described(streamed))
    model = simplify(streamed.model)
    model = recover(model, Diagnostics()) if by_loops else model
    name_layers(model.graph)
    return model, streamed


def _with_settled_padding(model: Model, length: Dim, diagnostics: Diagnostics) -> Model:
    """With a stride, SAME padding depends on the length, which a stream does not know."""
    windows = [node for node in model.graph.find(ops.Window) if axes_with(TIME, node.op.before)]
    if not windows:
        return model
    if isinstance(length, int):
        settled = {node: node.op.bound({TIME: length}) for node in windows}
        graph = transform(model.graph, lambda n, x: settled[n].apply(*x) if n in settled else None)
        return model.with_graph(graph)
    text = "SAME padding is that of a clip of whole calls, whose length the strides divide"
    diagnostics.note("streamed", text)
    return model


def _length(model: Model, shapes: Mapping[str, Shape] = {}) -> Dim:
    """Return the size of the time axis: in these shapes of the inputs, or else in the model's."""
    for index, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        if (axis := model.axes(index).time) is not None:
            return shapes.get(port.name, value.shape)[axis]
    return TIME.dim


def declared_length(loaded: Loaded) -> Dim:
    imported = loaded.imported
    own = {p.name: v.shape for p, v in zip(imported.model.inputs, imported.model.input_values)}
    return _length(loaded.model, imported.context.declared_shapes if imported.context else own)


def _described(streamed: Streamed) -> str:
    taken = ", ".join(f"axis {each.axis} of {name!r}" for name, each in streamed.inputs.items())
    parts = [f"each call takes {_steps(streamed.frames)} on {taken}"]
    late = [f"{name!r} by {_steps(t.delay)}" for name, t in streamed.outputs.items() if t.delay]
    if late:
        parts += [f"look-ahead delays {', '.join(late)}, with zeros until then"]
    if streamed.lags:
        parts += ["an answer on the last step is for the last one whose look-ahead has arrived"]
    if not late and not streamed.lags:
        parts += ["there is no delay"]
    size = sum(value.type.size for value, _ in streamed.model.state_values)
    numbers = f"{size:,}" if isinstance(size, int) else dims.as_declared(size)
    kind = "further state" if streamed.whole.state_pairs else "state"
    amount = f"the {kind} is {numbers} number{'s' * (size != 1)}, and starts as zeros"
    parts += [amount if size != 0 else f"it needs no {kind}"]
    if answers := [*map(repr, streamed.answers)]:
        parts += [
            f"the answer in {', '.join(answers)} covers all calls so far, so reset the state "
            "between clips"
        ]
    return "; ".join(parts)


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def note_lost_history(loaded: Loaded, diagnostics: Diagnostics) -> None:
    """Keeping only the cells' state is no stream, if other ops look at neighbouring steps."""
    steps, whole = _length(loaded.model), declared_length(loaded)
    if not isinstance(steps, int) or (isinstance(whole, int) and steps >= whole):
        return
    windowed = ops.Window | ops.Frames | ops.CumSum
    if steps == 1 and not any(
        isinstance(unwrapped(n.op), windowed) for n in loaded.model.graph.walk()
    ):
        return
    with suppress(Error):
        streamed = streamer.finest_stream(stateless(load_with_time_axis(loaded.imported).model))
        if streamed.has_history:
            option = Option("stream", -(-steps // streamed.frames) * streamed.frames)
            text = (
                "only the cells keep state, so the convolutions or other operators along time "
                f"lose their history between calls; {option} keeps it"
            )
            diagnostics.note("history-lost", text)


def calls_of(streamed: Streamed, clip: Feed, model: Model) -> list[Feed]:
    """Cut a clip into calls of the stream, without the state, which is fed back."""
    if streamed.length(clip) < streamed.frames:
        why = f"a calibration clip has {_steps(streamed.length(clip))}, less than one call"
        raise UsageError(why, hint="whole clips")
    state = {model.inputs[index].name for index in model.state_pairs}
    fed = {port.name for port in model.inputs} - state
    return [{name: call[name] for name in fed & call.keys()} for call in streamed.calls(clip)]
