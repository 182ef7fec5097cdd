"""The stage that makes a stream, and the note for those who may have meant to ask for one."""

import math
from contextlib import suppress
from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, Problem, UnsupportedError, UsageError
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model, dims, transform
from lstmconv.ir.model import find_port
from lstmconv.passes import advice
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.resize import resize
from lstmconv.passes.quantize.calibration import Feed
from lstmconv.passes.recover import recover
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state import modes
from lstmconv.passes.stream import driver as streamer
from lstmconv.passes.stream.driver import Streamed
from lstmconv.pipeline import loading, resizing
from lstmconv.pipeline.job import Job


def stream(job: Job) -> Model | None:
    options = job.options
    if not options.stream:
        return None
    # A fused mask moves steps about, so its loop is streamed first, and fused afterwards.
    loops = job.after[loading.simplify]
    is_masked = bool(job.model.graph.find(ops.Scatter)) and loops.graph.find(ops.Loop)
    try:
        if is_masked and job.model is job.after[loading.resize]:
            loops = simplify(resize(loops, job.pending_shapes, job.diagnostics))
            streamed = _streamed(job, loops, options.stream)
            model = recover(simplify(streamed.model), Diagnostics())
        else:
            streamed = _streamed(job, job.model, options.stream)
            model = simplify(streamed.model)
    except UnsupportedError as error:
        hint = Hint("leave {} out, and give it whole sequences", Option("stream"))
        raise UnsupportedError.of(
            Problem(p.why, p.at, p.hint or hint) for p in error.problems
        ) from error
    job.streamed, whole = streamed, streamed.whole
    named = {whole.inputs[k].name: whole.outputs[v].name for k, v in streamed.pairs.items()}
    mode = "explicit" if options.state == "auto" else options.state
    job.options = replace(options, state=mode, state_pairs=named)
    job.diagnostics.note("streamed", _described(streamed))
    return model


def _streamed(job: Job, model: Model, frames: int) -> Streamed:
    model = _with_settled_padding(job, modes.frozen(model))
    return streamer.stream(model, frames, modes.state_pairs(model, job.options.state_pairs))


def _with_settled_padding(job: Job, model: Model) -> Model:
    """With a stride, SAME padding depends on the length, which a stream does not know."""
    windows = [node for node in model.graph.find(ops.Window) if axes_with(TIME, node.op.before)]
    if not windows:
        return model
    if length := _exported_length(job, job.options.read):
        settled = {node: node.op.bound({TIME: length}) for node in windows}
        graph = transform(model.graph, lambda n, x: settled[n].apply(*x) if n in settled else None)
        return model.with_graph(graph)
    text = "SAME padding is taken as it is for a length that the strides divide"
    job.diagnostics.note("size-assumed", text)
    return model


def _exported_length(job: Job, options: ReadOptions) -> int | None:
    """Of the axis that the options name time, if the file fixes it."""
    name, shape = next(each for each in options.shapes.items() if TIME.name in each[1])
    try:
        model = loading.load_again(job, resizing.exported_options(options))
    except UnsupportedError:
        return None
    length = model.input_values[find_port(model.inputs, name, "input")].shape[
        shape.index(TIME.name)
    ]
    return length if isinstance(length, int) else None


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
    kind = "further state" if streamed.pairs else "state"
    return "; ".join([*parts, f"the {kind} is {numbers} numbers, and starts as zeros"])


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count != 1)}"


def note_lost_history(job: Job) -> None:
    """Keeping only the cells' state is no stream, if other ops look at neighbouring steps."""
    with suppress(Error):
        options = loading.with_time_free(job)
        whole = modes.frozen(loading.load_again(job, options))
        streamed = streamer.finest_stream(whole, modes.state_pairs(whole, job.options.state_pairs))
        name, timeline = next(iter(streamed.inputs.items()))
        steps = advice.named_inputs(job.model)[name].shape[timeline.axis]
        if (
            streamed.has_history
            and isinstance(steps, int)
            and steps < (_exported_length(job, options) or math.inf)
        ):
            option = Option("stream", -(-steps // streamed.frames) * streamed.frames)
            text = (
                "only the cells keep state, so the convolutions or other operators along time "
                f"lose their history between calls; {option} keeps it"
            )
            job.diagnostics.note("history-lost", text)


def calls_of(streamed: Streamed, clip: Feed, model: Model) -> list[Feed]:
    """A calibration sample as calls of the stream, whose state is fed back."""
    if streamed.length(clip) < streamed.frames:
        why = f"a calibration clip has {_steps(streamed.length(clip))}, less than one call"
        raise UsageError(why, hint="whole clips")
    state = {model.inputs[index].name for index in modes.state_pairs(model, {})}
    fed = {port.name for port in model.inputs} - state
    return [{name: call[name] for name in fed & call.keys()} for call in streamed.calls(clip)]
