"""Streaming a whole graph: each sequence becomes a chunk, and each op is given what it needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.errors import InvalidModelError, LimitError, UnsupportedError, located
from lstmconv.hints import Option
from lstmconv.ir import Array, Graph, Inputs, Model, Node, Value, constant, dims, replay, transform
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes import advice
from lstmconv.passes.axes.framing import with_gathers_as_slices
from lstmconv.passes.axes.mapping import (
    TIME,
    axes_with,
    input_maps,
    rewrapped,
)
from lstmconv.passes.axes.resize import bound
from lstmconv.passes.state.slots import sources
from lstmconv.passes.stream.buffers import Buffers, Chunk
from lstmconv.passes.stream.context import (
    FrameRate,
    StreamContext,
    UnevenStrideError,
    needs_whole_sequence,
)
from lstmconv.passes.stream.layers import LAYER_RULES
from lstmconv.passes.stream.rules import RULES, Results, refusal, sliding


class Timeline(NamedTuple):
    """This describes an input or an output that is a sequence."""

    axis: int
    steps: int
    """Each call has this many."""
    delay: int = 0


@dataclass(frozen=True)
class Streamed:
    model: Model
    """All its state is hidden, apart from the pairs that the source had."""
    whole: Model
    """The calls together give what this does. It is the source, unless `lags`."""
    lags: bool
    """An output of the last step is for an earlier one, as the later ones need look-ahead."""
    has_history: bool
    """Other ops than the cells need state too."""
    inputs: Mapping[str, Timeline]
    outputs: Mapping[str, Timeline]
    delay: int
    """This counts steps of the first output that is a sequence, or else calls."""

    @property
    def frames(self) -> int:
        return next(iter(self.inputs.values())).steps

    @property
    def answers(self) -> list[str]:
        """Name the outputs that cover all calls so far, for which each clip needs fresh state."""
        state = self.whole.state_pairs.values()
        names = (port.name for k, port in enumerate(self.whole.outputs) if k not in state)
        return [name for name in names if name not in self.outputs]

    def length(self, clip: Mapping[str, Array]) -> int:
        return min(int(clip[name].shape[each.axis]) for name, each in self.inputs.items())

    def calls(self, clip: Mapping[str, Array]) -> list[dict[str, Array]]:
        """Cut whole sequences into the inputs of calls. Steps that fill no call are left out."""
        return [
            {**clip}
            | {
                name: np.take(clip[name], range(start, start + self.frames), each.axis)
                for name, each in self.inputs.items()
            }
            for start in range(0, self.length(clip) - self.frames + 1, self.frames)
        ]


def stream(model: Model, frames: int) -> Streamed:
    """Stream a model that has `TIME` in its inputs, and no hidden state."""
    model = _prepared(model)
    try:
        return _Streamer(model, frames).streamed()
    except UnevenStrideError as error:
        least = _finest(model).frames
        why = f"its strides need a multiple of {least} frames in each call"
        hint = Option("stream", -(-frames // least) * least)
        raise UnsupportedError(why, at=error.problems[0].at, hint=hint) from error


def finest_stream(model: Model) -> Streamed:
    """Stream a model with as few frames in a call as its strides allow."""
    return _finest(_prepared(model))


def _prepared(model: Model) -> Model:
    named = [each for each in model.symbols if TIME.name in (each.name, each.declared_as)]
    return with_gathers_as_slices(bound(model, dict.fromkeys(named, TIME.dim)))


def _finest(model: Model, frames: int = 1) -> Streamed:
    try:
        return _Streamer(model, frames).streamed()
    except UnevenStrideError as error:
        return _finest(model, frames * error.factor)


class _Streamer:
    def __init__(self, model: Model, frames: int) -> None:
        self.model, self.rate, self.buffers = model, FrameRate(frames), Buffers()
        self.paired = {model.input_values[index] for index in model.state_pairs}
        self.chunks: dict[Value, Chunk] = {}
        self.last_step_outputs: set[Value] = set()
        """These depend on the last steps, and so are new in each call."""
        self.lags: dict[Node[Any], int] = {}
        self.late_calls = self.cell_states = 0

    def streamed(self) -> Streamed:
        model, frames = self.model, self.rate.frames
        for node in model.graph.find(ops.Recurrent):  # before whatever follows from it
            if node.op.reverse and axes_with(TIME, (node.input.shape[node.op.time_axis],)):
                with located(node.place):
                    raise needs_whole_sequence(f"a backward {node.op.label} layer")
        inputs = []
        for value in model.input_values:
            shape = [dims.substitute(dim, {TIME: frames}) for dim in value.shape]
            inputs.append(Value(value.type.with_shape(shape)))
            for axis in axes_with(TIME, value.shape):
                self.chunks[value] = Chunk(inputs[-1], axis, frames, frames)
        results = replay(model.graph, inputs, visit=self._visit)
        delayed = self._in_step()
        outputs = [delayed[k].value if k in delayed else value for k, value in enumerate(results)]
        states = self.buffers.finished()
        graph = Graph((*inputs, *(s[1] for s in states)), (*outputs, *(s[2] for s in states)))
        ports = zip(model.inputs, model.input_values)
        timelines = {model.outputs[k].name: _timeline(chunk) for k, chunk in delayed.items()}
        hidden = tuple(state for state, _, _ in states)
        return Streamed(
            replace(model, graph=graph, states=hidden).with_interface(is_stream=True),
            model.with_graph(transform(model.graph, self._earlier)),
            bool(self.lags),
            len(states) > self.cell_states + self.buffers.counts_calls,
            {port.name: _timeline(self.chunks[v]) for port, v in ports if v in self.chunks},
            timelines,
            next((each.delay for each in timelines.values()), self.late_calls),
        )

    def _in_step(self) -> dict[int, Chunk]:
        """Delay all sequence outputs as much as the latest, with zeros until they begin."""
        outputs = enumerate(self.model.output_values)
        chunks = {k: self.chunks[value] for k, value in outputs if value in self.chunks}
        ticks = math.gcd(*(chunk.stride for chunk in chunks.values()))
        late = (math.ceil(Fraction(c.stride - c.end, c.stride) * ticks) for c in chunks.values())
        delay = max([0, *late])
        for k, chunk in chunks.items():
            if (chunk.outer, chunk.inner) != (1, 1):
                why = f"output {self.model.outputs[k].name!r} has time merged with another axis"
                raise UnsupportedError(why, hint="a batch of 1")
            first = -delay * chunk.stride // ticks
            fill = ops.zero_of(chunk.value) if first else None
            chunks[k] = self.buffers.window(chunk, first, chunk.stride, fill)
        return chunks

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        chunks = {k: self.chunks[v] for k, v in enumerate(node.inputs) if v in self.chunks}
        is_late = not self.last_step_outputs.isdisjoint(node.operands)
        if not chunks and TIME not in node.op.symbols:
            self.last_step_outputs.update(node.outputs if is_late else ())
            return None
        if is_late:
            raise needs_whole_sequence("using the last step's result on every step")
        context = StreamContext(
            node, list(inputs), chunks, self.buffers, self.rate, self._state_names(node)
        )
        self.cell_states += len([name for name in context.state_names if name])
        try:
            results = self._results(context) if chunks else [self._generated(context)]
        except LimitError:
            raise
        except InvalidModelError as error:
            raise UnsupportedError(f"it cannot stream: {error.problems[0].why}") from error
        for old, new in zip(node.outputs, results, strict=True):
            if isinstance(new, Chunk):
                self.chunks[old] = new
            else:
                self.last_step_outputs.add(old)
                if context.lag and self.model.graph.uses[old]:
                    self.lags[node] = context.lag
                    self.late_calls = max(self.late_calls, -(-context.lag // context.chunk.stride))
        return [new.value if isinstance(new, Chunk) else new for new in results]

    def _state_names(self, node: Node[Any]) -> list[str | None]:
        starts: dict[str, Value | None] = {}
        if isinstance(node.op, ops.Recurrent):
            o = ops.operands_of(node)
            starts = {f"{node.origin.layer}_{key}": getattr(o, key) for key in node.op.states}
        elif isinstance(node.op, ops.Loop):
            starts = {f"loop{{}}_{k}": node.inputs[k] for k in range(node.op.carried)}
        return [None if v and sources(v) <= self.paired else name for name, v in starts.items()]

    def _results(self, context: StreamContext) -> Results:
        node, op = context.node, unwrapped(context.node.op)
        if isinstance(op, ops.Reshape):
            return [_reshaped(context, op)]
        if isinstance(op, ops.If):
            hint = advice.deciding(node.input, advice.named_inputs(self.model))
            raise UnsupportedError("a branch that reads the sequence cannot stream", hint=hint)
        maps = input_maps(node)
        axes = {maps[k].get(chunk.axis) for k, chunk in context.chunks.items()}
        if None not in axes:
            if len(axes) > 1:
                raise needs_whole_sequence("comparing each step with every other, as in attention,")
            return _step_by_step(context, axes.pop() or 0)
        rule = RULES.find(op) or LAYER_RULES.find(op)
        if not rule:
            raise refusal(op)
        if any((chunk.outer, chunk.inner) != (1, 1) for chunk in context.chunks.values()):
            raise UnsupportedError("it works along an axis in which time is merged with another")
        results = rule(op, context)
        return [self._not_ahead(*each) for each in zip(results, node.outputs)]

    def _not_ahead(self, result: Chunk | Value, whole: Value) -> Chunk | Value:
        """A step that a sequence of the length so far would lack is held back."""
        if not isinstance(result, Chunk):
            return result
        end = self.rate.at_first_call(whole.shape[result.axis])
        if self.rate.growth(whole.shape[result.axis]) != result.stride:
            raise needs_whole_sequence("a result that does not grow evenly with the length")
        first = min(result.first, end - result.stride)
        return result if end >= result.end else self.buffers.window(result, first, end - first)

    def _generated(self, context: StreamContext) -> Chunk:
        """Stream a sequence that is made from the length alone: a count, or a repeat."""
        op, shape = context.node.op, context.node.output.shape
        axes = axes_with(TIME, shape)
        stride = self.rate.growth(shape[axes[0]]) if len(axes) == 1 else None
        if not isinstance(stride, int) or not isinstance(op, ops.Iota | ops.Broadcast | ops.Tile):
            raise needs_whole_sequence("a number that is computed from the length")
        if isinstance(op, ops.Iota):
            done = self.buffers.new("position{}", constant([0], op.dtype).type)
            self.buffers.keep(done, ops.add(done, stride))
            return Chunk(ops.add(done, ops.Iota(stride, op.dtype)()), 0, stride, stride)
        (x,), (axis,) = [value for value in context.inputs if value], axes
        if isinstance(op, ops.Tile):
            x = replace(op, repeats=dims.replace_at(op.repeats, axis, 1))(x)
        return Chunk(ops.broadcast(x, dims.replace_at(shape, axis, stride)), axis, stride, stride)

    def _earlier(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        """Make the whole model's last-step output that of the step which the stream has reached."""
        op, lag = node.op, self.lags.get(node)
        if not lag:
            return None
        if isinstance(op, ops.Slice):
            axis = self.chunks[node.input].axis
            return replace(
                op, starts=dims.replace_at(op.starts, axis, op.starts[axis] - lag)
            ).apply(*inputs)
        if isinstance(op, ops.Loop):
            finals = replace(op, trips=(op.trips or 0) - lag).retrace(inputs, replay)
            return *finals[: op.carried], *op.retrace(inputs, replay)[op.carried :]
        steps = node.input.shape[op.time_axis] - lag
        fewer = [
            ops.narrow(new, op.time_axis, 0, steps) if new and old in self.chunks else new
            for old, new in zip(node.inputs, inputs)
        ]
        return op(*inputs), *op.apply(*fewer)[1:]


def _timeline(chunk: Chunk) -> Timeline:
    return Timeline(chunk.axis, chunk.stride, -chunk.first)


def _step_by_step(context: StreamContext, axis: int) -> Results:
    """Stream an op that treats each step alone. Inputs that are early wait for the others."""
    chunks = context.chunks.values()
    if len({(chunk.stride, chunk.outer, chunk.inner) for chunk in chunks}) > 1:
        raise UnsupportedError("its inputs do not keep step with each other")
    end = min(chunk.end for chunk in chunks)
    first = min(max(chunk.first for chunk in chunks), end - context.chunk.stride)
    given = {k: context.buffers.window(c, first, end - first) for k, c in context.chunks.items()}
    inputs = [given[k].value if k in given else value for k, value in enumerate(context.inputs)]
    chunk, node = next(iter(given.values())), context.node
    op = unwrapped(node.op).with_extents({axis: chunk.value.shape[chunk.axis]})
    if TIME in op.symbols:
        raise needs_whole_sequence("comparing each step with every other, as in attention,")
    return [
        replace(chunk, value=value, axis=next(a for a, to in kept.items() if to == axis))
        for value, kept in zip(
            rewrapped(node.op, op).apply(*inputs), node.op.output_axes_mapping(node)
        )
    ]


def _reshaped(context: StreamContext, op: ops.Reshape) -> Chunk:
    """Time may take in the axis behind it, or be cut into frames."""
    chunk, axes = context.chunk, axes_with(TIME, op.shape)
    shape, axis = chunk.value.shape, axes[0] if len(axes) == 1 else 0
    was, now = (
        chunk.inner * dims.product(shape[chunk.axis + 1 :]),
        dims.product(op.shape[axis + 1 :]),
    )
    outer = dims.divide(
        chunk.outer * dims.product(shape[: chunk.axis]), dims.product(op.shape[:axis])
    )
    inner, frame = dims.divide(was, now), dims.divide(now, was)
    if len(axes) != 1 or not outer or not (inner or isinstance(frame, int)):
        raise needs_whole_sequence("a reshape that mixes time with other axes")
    if not inner and isinstance(frame, int):
        result, first, width = sliding(chunk, frame, frame)
        chunk = result.with_value(context.buffers.window(chunk, first, width).value)
    if isinstance(inner, int):
        stride, width, first = (inner * each for each in (chunk.stride, chunk.width, chunk.first))
        chunk, inner = replace(chunk, stride=stride, width=width, first=first), 1
    value = ops.reshape(
        chunk.value, dims.replace_at(op.shape, axis, outer * chunk.width * (inner or 1))
    )
    return replace(chunk, value=value, axis=axis, outer=outer, inner=inner or 1)
