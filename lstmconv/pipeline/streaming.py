"""The stage that makes a stream, and the note for those who may have meant to ask for one."""

from contextlib import suppress
from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UnsupportedError, UsageError
from lstmconv.hints import Option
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

_WITH_HISTORY = (ops.Window, ops.Frames, ops.OverlapAdd, ops.CumSum, ops.Pad)


def stream(job: Job) -> Model | None:
    options = job.options
    if not options.stream:
        return None
    try:
        streamed = _streamed(job, job.model, options.stream)
        model = simplify(streamed.model)
    except UnsupportedError as refusal:
        # A fused mask moves steps about, so its loop is streamed first, and fused afterwards.
        loops = job.after[loading.simplify]
        if not loops.graph.find(ops.Loop) or job.model is not job.after[loading.resize]:
            raise
        try:
            loops = simplify(resize(loops, job.pending_shapes, job.diagnostics))
            streamed = _streamed(job, loops, options.stream)
        except UnsupportedError:
            raise refusal from None
        model = recover(simplify(streamed.model), Diagnostics())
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
    name, shape = next(each for each in job.options.read.shapes.items() if TIME.name in each[1])
    with suppress(UnsupportedError):
        exported = loading.load_again(job, resizing.exported_options(job.options.read))
        length = exported.input_values[find_port(exported.inputs, name, "input")].shape[
            shape.index(TIME.name)
        ]
        if isinstance(length, int):
            settled = {node: node.op.bound({TIME: length}) for node in windows}
            graph = transform(
                model.graph, lambda n, x: settled[n].apply(*x) if n in settled else None
            )
            return model.with_graph(graph)
    text = "SAME padding is taken as it is for a length that the strides divide"
    job.diagnostics.note("size-assumed", text)
    return model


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
    if not job.options.read.shapes or not any(
        isinstance(n.op, _WITH_HISTORY) for n in job.model.graph.nodes
    ):
        return
    with suppress(Error):
        whole = modes.frozen(loading.load_again(job, loading.with_time_free(job)))
        pairs = modes.state_pairs(whole, job.options.state_pairs)
        streamed = streamer.finest_stream(whole, pairs)
        name, timeline = next(iter(streamed.inputs.items()))
        steps = advice.named_inputs(job.model)[name].shape[timeline.axis]
        has_history = any(s.name.startswith(("history", "sum")) for s in streamed.model.states)
        if has_history and isinstance(steps, int):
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
