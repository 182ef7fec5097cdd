"""The one lowering: any recurrent op as a loop of ordinary ops, and any loop unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

from lstmconv import limits, ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F16, F32, Inputs, Model, Node, Value, replay, sizes, transform
from lstmconv.ops import Gru, Loop, Lstm, Operands, Recurrent, Rnn
from lstmconv.ops.recurrent import CELL, FORGET, GATE_NORM, INPUT, OUTPUT, present

StepRule = Callable[[Any, Operands[Value], Value, Sequence[Value]], Sequence[Value]]
"""From the op, its operands, one step's input terms and the states, to the next states."""


def as_loop(op: Recurrent, o: Operands[Value]) -> list[Value]:
    if o.x.dtype == F16:  # the operators carry their state in float32, so the loop must too
        wide = o.map(lambda value: _widened(value) if value.dtype == F16 else value)
        return [ops.cast(result, F16) for result in as_loop(op, wide)]
    n = op.extents(o)
    terms = _input_terms(o)
    lengths = o.lengths and ops.unsqueeze(o.lengths, 1)
    initial = []
    for state, width in [(o.h, n.outputs), (o.c, n.units)][: len(op.states)]:
        if state and lengths:
            state = ops.where(ops.less(0, lengths), state, 0)
        initial.append(state or ops.zeros((n.batch, width), o.x.dtype))
    counter = ops.new_counter()
    time = n.steps - 1 - counter.dim if op.reverse else counter.dim

    def step(before: Sequence[Value]) -> Sequence[Value]:
        after = CELLS[type(op)](op, o, ops.pick(terms, op.time_axis, time), before)
        if not lengths:
            return *after, after[0]
        running = ops.less(sizes(time, lengths.dtype), lengths)
        held = (ops.where(running, new, old) for new, old in zip(after, before))
        return *held, ops.where(running, after[0], 0)

    *states, y = ops.loop(counter, n.steps, initial, step)
    y = ops.reverse(y, 0) if op.reverse else y
    return [ops.move_axis(y, 0, op.time_axis), *states]


def unrolled(op: Loop, inputs: Sequence[Value]) -> list[Value]:
    assert isinstance(op.trips, int)
    size = op.trips * sum(1 for _ in op.body.walk())
    limits.check(size, limits.UNROLLED_NODES, "the number of operators after unrolling")
    if op.trips < 1:
        raise UnsupportedError("a loop that never runs cannot be unrolled")
    state, outer = inputs[: op.carried], inputs[op.carried :]
    rows = []
    for trip in range(op.trips):
        results = replay(op.body, [*state, *outer], {op.counter: trip})
        state = results[: op.carried]
        rows.append(results[op.carried :])
    return [*state, *(ops.stack(column) for column in zip(*rows))]


def _widened(value: Value) -> Value:
    return ops.cast(value, F32) if value.data is None else ops.dequantize(value)


def _packed(gates: Sequence[Value | None]) -> Value:
    return ops.concat(present(tuple(gates)), 0)


def _input_terms(o: Operands[Value]) -> Value:
    """The products of all steps at once. Layer norm adds the bias later."""
    bias = _packed(o.bias) if o.has("bias") and not o.has("norm") else None
    terms = ops.dense(o.x, _packed(o.weights), bias)
    return ops.add(terms, ops.dense(o.aux, _packed(o.aux_weights))) if o.aux else terms


def _clip(x: Value, bound: float | None) -> Value:
    return x if bound is None else ops.Clip(-bound, bound)(x)


def _lstm(op: Lstm, o: Operands[Value], terms: Value, state: Sequence[Value]) -> Sequence[Value]:
    h, c = state
    active = [k for k in range(4) if o.weights[k]]
    recurrent = _packed(o.recurrent)
    if recurrent.rank == 2:
        fed = ops.dense(h, recurrent)
    else:
        fed = ops.mul(ops.concat([h] * len(active), 1), recurrent)
    arguments = dict(zip(active, ops.split(ops.add(terms, fed), 1, len(active))))

    def gate(k: int, c: Value) -> Value:
        z = arguments[k]
        z = ops.add(z, ops.mul(c, o.peephole[k])) if o.peephole[k] else z
        z = GATE_NORM(z, o.norm[k], o.bias[k]) if o.norm[k] else z
        return (op.candidate if k == CELL else op.gate)(_clip(z, op.gate_clip))

    opened = {k: gate(k, c) for k in active[:-1]}
    write = opened.get(INPUT) or ops.sub(1, opened[FORGET])
    keep = opened.get(FORGET) or ops.sub(1, write)
    c = _clip(ops.add(ops.mul(keep, c), ops.mul(write, opened[CELL])), op.cell_clip)
    h = ops.mul(gate(OUTPUT, c), op.output(c))
    if o.projection:
        h = _clip(ops.dense(h, o.projection, o.projection_bias), op.projection_clip)
    return h, c


def _gru(op: Gru, o: Operands[Value], terms: Value, state: Sequence[Value]) -> Sequence[Value]:
    (h,) = state
    *gate_terms, candidate_term = ops.split(terms, 1, 3)
    fed = ops.split(ops.dense(h, _packed(o.recurrent[: 2 + op.reset_after])), 1, 2 + op.reset_after)
    update, reset = (op.gate(_clip(ops.add(*pair), op.gate_clip)) for pair in zip(gate_terms, fed))
    if op.reset_after:
        memory = ops.mul(reset, ops.add(fed[2], o.reset_bias) if o.reset_bias else fed[2])
    else:
        memory = ops.dense(ops.mul(reset, h), _packed(o.recurrent[2:]))
    candidate = op.candidate(_clip(ops.add(candidate_term, memory), op.gate_clip))
    return (ops.add(ops.mul(update, h), ops.mul(ops.sub(1, update), candidate)),)


def _rnn(op: Rnn, o: Operands[Value], terms: Value, state: Sequence[Value]) -> Sequence[Value]:
    fed = ops.dense(state[0], _packed(o.recurrent))
    return (op.candidate(_clip(ops.add(terms, fed), op.gate_clip)),)


CELLS: dict[type[Recurrent], StepRule] = {Lstm: _lstm, Gru: _gru, Rnn: _rnn}


def unroll_counted(model: Model) -> Model:
    def has_fixed_trips(op: object) -> bool:
        return isinstance(op, Loop) and isinstance(op.trips, int)

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return unrolled(node.op, [v for v in inputs if v]) if has_fixed_trips(node.op) else None

    while any(
        has_fixed_trips(node.op) for node in model.graph.walk()
    ):  # once for each depth of nesting
        model = model.with_graph(transform(model.graph, visit))
    return model
