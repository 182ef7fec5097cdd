"""Streams the ops that iterate over time: recurrent layers, and loops with one step a trip."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeAlias

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Inputs, Node, OpTable, Value, replay
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.stream.buffers import Chunk
from lstmconv.passes.stream.context import StreamContext, needs_whole_sequence
from lstmconv.passes.stream.rules import Results

RunSteps: TypeAlias = Callable[
    [Inputs, Sequence[Value], int], tuple[Sequence[Value], Sequence[Value]]
]
"""Maps the node's inputs, its states and a step count to its sequences and final states."""

LAYER_RULES: OpTable[Callable[[Any, StreamContext], Results]] = OpTable()


@LAYER_RULES.register(ops.Recurrent)
def _recurrent(op: ops.Recurrent, context: StreamContext) -> Results:
    o = op.name(context.inputs)
    if o.lengths:
        raise needs_whole_sequence("a layer that is given the lengths of its rows")

    def run_steps(inputs: Inputs, states: Sequence[Value], steps: int) -> Any:
        starts: dict[str, Any] = dict(zip(op.states, states))
        y, *finals = op.on(replace(op.name(inputs), **starts))
        return [y], finals

    initial, outputs = [getattr(o, state) for state in op.states], context.node.outputs[1:]
    steps = context.node.input.shape[op.time_axis]
    (y,), finals = _scan(context, run_steps, initial, outputs, op.time_axis, steps)
    return y, *finals


@LAYER_RULES.register(ops.Loop)
def _loop(op: ops.Loop, context: StreamContext) -> Results:
    if not op.trips or op.varying or not _takes_one_step(context.node, context.chunks):
        raise needs_whole_sequence("a loop that does not walk time step by step")

    def run_steps(inputs: Inputs, states: Sequence[Value], steps: int) -> Any:
        results = replace(op, trips=steps).retrace([*states, *inputs[op.carried :]], replay)
        return results[op.carried :], results[: op.carried]

    initial, outputs = context.inputs[: op.carried], context.node.outputs[: op.carried]
    stacks, finals = _scan(context, run_steps, initial, outputs, 0, op.trips)
    return *finals, *stacks


def _takes_one_step(node: Node[ops.Loop], chunks: dict[int, Chunk]) -> bool:
    op = node.op
    readers = {
        user: chunk.axis
        for k, chunk in chunks.items()
        for user in op.body.users.get(op.body.inputs[k], ())
    }
    return (
        min(chunks) >= op.carried
        and TIME not in op.body.free_symbols
        and all(each in readers for each in op.body.nodes if op.counter in each.op.symbols)
        and all(
            isinstance(user.op, ops.Slice)
            and (user.op.starts[axis], user.op.counts[axis]) == (op.counter.dim, 1)
            for user, axis in readers.items()
        )
    )


def _scan(
    context: StreamContext,
    run_steps: RunSteps,
    initial: Inputs,
    finals: Sequence[Value],
    axis: int,
    steps: Any,
) -> tuple[list[Chunk], Sequence[Value]]:
    """Run one chunk. It is split at step 0, because earlier steps must not change the state."""
    buffers, stride = context.buffers, context.chunk.stride
    if any(chunk.stride != context.rate.growth(steps) for chunk in context.chunks.values()):
        raise UnsupportedError("it does not take each step of its input once")
    length = context.rate.at_first_call(steps)
    end = min(length, stride, *(chunk.end for chunk in context.chunks.values()))
    first, context.lag = end - stride, length - end
    windows = {k: buffers.window(chunk, first, stride) for k, chunk in context.chunks.items()}
    state_inputs, states = {}, []
    for k, (name, start, final) in enumerate(zip(context.state_names, initial, finals)):
        state = state_inputs[k] = buffers.new(name, final.type) if name else start
        assert state
        if name and start and not ops.is_zero(start):
            state = buffers.select_if_started(-1, 1, state, start)
        states.append(state)
    parts = []
    cuts = sorted({first, first + -first % stride, end})
    for step, stop in pairwise(cuts):
        given = {k: window.narrowed(step, stop - step).value for k, window in windows.items()}
        inputs = [given.get(k, value) for k, value in enumerate(context.inputs)]
        sequences, after = run_steps(inputs, states, stop - step)
        states = [buffers.select_if_started(step, stride, *each) for each in zip(after, states)]
        parts.append(sequences)
    for k, name in enumerate(context.state_names):
        if name and (before := state_inputs[k]):
            buffers.keep(before, states[k])
    chunks = [Chunk(ops.concat(each, axis), axis, stride, stride, first) for each in zip(*parts)]
    return chunks, states
