"""The one lowering: any recurrent op as a loop of ordinary ops, and any loop unrolled."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lstmconv import limits, ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F16, F32, Dim, Inputs, Model, Node, Value, replay, sizes, transform
from lstmconv.ops import Gru, Loop, Lstm, Operands, Recurrent, Rnn
from lstmconv.ops.quantized import HYBRIDS, HybridCell, Rounded
from lstmconv.ops.recurrent import CELL, FORGET, GATE_NORM, INPUT, OUTPUT, present
from lstmconv.ops.recurrent.base import Gates


@dataclass(frozen=True)
class StepProducts:
    """The matrix products of one step."""

    op: Recurrent
    o: Operands[Value]
    time: Dim
    hoists: bool = True
    """Multiply the inputs of all steps before the loop, which is faster and takes more memory."""
    packs: bool = True
    """One matrix serves several gates, which then share a scale if it is quantized."""
    in_8_bits: bool = False
    """Each product's range is tight, and one with rare large values would saturate."""

    def dense(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        x = Rounded(self.op.rounding, x.rank - 1)(x) if isinstance(self.op, HybridCell) else x
        return ops.dense(x, weights, bias)

    def of_input(self, gates: Sequence[int]) -> Value:
        """Multiply the step's input, and add the bias unless layer norm does that later."""
        o = self.o
        bias = _packed(o.bias, gates) if o.has("bias") and not o.has("norm") else None

        def terms(x: Value, aux: Value | None) -> Value:
            own = self.dense(x, _packed(o.weights, gates), bias)
            return ops.add(own, self.dense(aux, _packed(o.aux_weights, gates))) if aux else own

        def now(sequence: Value) -> Value:
            return ops.pick(sequence, self.op.time_axis, self.time)

        return now(terms(o.x, o.aux)) if self.hoists else terms(now(o.x), o.aux and now(o.aux))

    def of_state(self, h: Value, gates: Sequence[int], bias: Value | None = None) -> Value:
        recurrent = _packed(self.o.recurrent, gates)
        if recurrent.rank == 1:
            return ops.mul(ops.concat([h] * len(gates), 1), recurrent)
        return self.dense(h, recurrent, bias)

    def sums(
        self, h: Value, gates: Sequence[int], then: Callable[[Value], Value] = lambda z: z
    ) -> list[Value]:
        """Add the two products of each of these gates, and apply `then` to the sum."""
        if not self.packs and len(gates) > 1:
            return [self.sums(h, [k], then)[0] for k in gates]
        return ops.split(
            then(ops.add(self.of_input(gates), self.of_state(h, gates))), 1, len(gates)
        )


StepRule = Callable[[Any, StepProducts, Sequence[Value]], Sequence[Value]]
"""From the op, one step's products and the states, to the next states."""


def as_loop(
    op: Recurrent,
    o: Operands[Value],
    unrolls: bool = False,
    most: int = sys.maxsize,
    **choices: bool,
) -> list[Value]:
    """`most` is as in `over_time`, and `choices` are those of `StepProducts`."""
    if o.x.dtype == F16:  # the operators carry their state in float32, so the loop must too
        wide = o.map(lambda value: _widened(value) if value.dtype == F16 else value)
        return [ops.cast(result, F16) for result in as_loop(op, wide, unrolls, most, **choices)]

    def step(time: Dim, before: Sequence[Value]) -> Sequence[Value]:
        return CELLS[type(op)](op, StepProducts(op, o, time, **choices), before)

    return within_lengths(op, o, step, unrolls=unrolls, most=most)


def within_lengths(
    op: Recurrent,
    o: Operands[Value],
    cell: Callable[[Dim, Sequence[Value]], Sequence[Value]],
    row: Callable[[Value], Value] = lambda h: h,
    **unrolling: Any,
) -> list[Value]:
    """Loop over the steps of each row. `cell` gives the next states, and `row` an output from h."""
    lengths = o.lengths and ops.unsqueeze(o.lengths, 1)

    def step(time: Dim, before: Sequence[Value]) -> Sequence[Value]:
        after = cell(time, before)
        if not lengths:
            return *after, row(after[0])
        running = ops.less(sizes(time, lengths.dtype), lengths)
        held = (ops.where(running, new, old) for new, old in zip(after, before))
        return *held, _zero_unless(running, row(after[0]))

    return over_time(op, op.extents(o).steps, _initial_states(op, o), step, **unrolling)


def _zero_unless(condition: Value, x: Value) -> Value:
    return ops.where(condition, x, ops.zeros((), x.dtype, x.type.quantization))


def in_blocks(op: Recurrent, o: Operands[Value], size: int) -> list[Value]:
    """Loop over blocks of `size` unrolled steps, as a trip costs more than a narrow step."""
    n, inner = op.extents(o), replace(op, time_major=True)
    x = ops.reshape(ops.move_axis(o.x, op.time_axis, 0), (n.steps // size, size, n.batch, n.inputs))

    def step(time: Dim, before: Sequence[Value]) -> Sequence[Value]:
        block = replace(o, x=ops.pick(x, 0, time), h=before[0], c=next(iter(before[1:]), None))
        rows, *after = as_loop(inner, block, unrolls=True)
        return *after, rows

    y, *finals = over_time(inner, x.shape[0], _initial_states(op, o), step)
    return [ops.move_axis(ops.reshape(y, (n.steps, n.batch, n.outputs)), 0, op.time_axis), *finals]


def _initial_states(op: Recurrent, o: Operands[Value]) -> list[Value]:
    _, *types = op.infer(*o.map(lambda value: value.type).flat())
    initial = []
    for state, type_ in zip((o.h, o.c), types):
        if state and o.lengths:
            state = _zero_unless(ops.less(0, ops.unsqueeze(o.lengths, 1)), state)
        initial.append(state or ops.zeros(type_.shape, type_.dtype, type_.quantization))
    return initial


def over_time(
    op: Recurrent,
    steps: Dim,
    initial: Sequence[Value],
    step: Callable[[Dim, Sequence[Value]], Sequence[Value]],
    unrolls: bool = False,
    most: int = sys.maxsize,
) -> list[Value]:
    """Loop over the op's steps. `step` maps a time and the states to new states and a row.

    A trial may unroll only `most` steps. The later ones then repeat the last row.
    """
    counter = ops.new_counter()
    time = steps - 1 - counter.dim if op.reverse else counter.dim
    *states, y = ops.loop(counter, steps, initial, lambda state: step(time, state))
    if unrolls and (loop := y.made_by(Loop)):
        states, (rows,) = _trips(loop.op, loop.operands, most)
        return [ops.stack(rows[:: -1 if op.reverse else 1], op.time_axis), *states]
    y = ops.reverse(y, 0) if op.reverse else y
    return [ops.move_axis(y, 0, op.time_axis), *states]


def unrolled(op: Loop, inputs: Sequence[Value]) -> list[Value]:
    state, columns = _trips(op, inputs, sys.maxsize)
    return [*state, *map(ops.stack, columns)]


def _trips(
    op: Loop, inputs: Sequence[Value], most: int
) -> tuple[list[Value], list[Sequence[Value]]]:
    """Return the final state, and the rows of each stack."""
    assert isinstance(op.trips, int)
    size = op.trips * sum(1 for _ in op.body.walk())
    limits.check(size, limits.UNROLLED_NODES, "the number of operators after unrolling")
    if op.trips < 1:
        raise UnsupportedError("a loop that never runs cannot be unrolled")
    state, outer = inputs[: op.carried], inputs[op.carried :]
    rows = []
    for trip in range(min(op.trips, most)):
        results = replay(op.body, [*state, *outer], {op.counter: trip})
        state = results[: op.carried]
        rows.append(results[op.carried :])
    return [*state], [*zip(*rows, *rows[-1:] * (op.trips - len(rows)))]


def step_bytes(o: Operands[Value]) -> int:
    """Return the size of the weights that each step multiplies by."""
    return sum(weights.type.min_bytes for weights in present((*o.recurrent, o.projection)))


def _widened(value: Value) -> Value:
    return ops.cast(value, F32) if value.data is None else ops.dequantize(value)


def _packed(operand: Gates[Value], gates: Sequence[int]) -> Value:
    return ops.concat(present(tuple(operand[k] for k in gates)), 0)


def _clip(x: Value, bound: float | None) -> Value:
    return x if bound is None else ops.Clip(-bound, bound)(x)


def _lstm(op: Lstm, products: StepProducts, state: Sequence[Value]) -> Sequence[Value]:
    (h, c), o = state, products.o
    active = [k for k in range(4) if o.weights[k]]
    arguments = dict(zip(active, products.sums(h, active)))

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
        h = _clip(products.dense(h, o.projection, o.projection_bias), op.projection_clip)
    return h, c


def _gru(op: Gru, products: StepProducts, state: Sequence[Value]) -> Sequence[Value]:
    (h,) = state
    update, reset = products.sums(h, [0, 1], lambda z: op.gate(_clip(z, op.gate_clip)))
    if op.reset_after:
        memory = ops.mul(reset, products.of_state(h, [2], products.o.reset_bias))
    else:
        memory = products.of_state(ops.mul(reset, h), [2])
    candidate = op.candidate(_clip(ops.add(products.of_input([2]), memory), op.gate_clip))
    if products.in_8_bits:
        return (ops.add(ops.mul(update, h), ops.mul(ops.sub(1, update), candidate)),)
    return (ops.add(candidate, ops.mul(update, ops.sub(h, candidate))),)


def _rnn(op: Rnn, products: StepProducts, state: Sequence[Value]) -> Sequence[Value]:
    return products.sums(state[0], [0], lambda z: op.candidate(_clip(z, op.gate_clip)))


CELLS: dict[type[Recurrent], StepRule] = {Lstm: _lstm, Gru: _gru, Rnn: _rnn}
CELLS |= {HYBRIDS[plain]: step for plain, step in CELLS.items()}


def unroll_counted(model: Model, chooses: Callable[[Loop], bool] = lambda op: True) -> Model:
    def has_fixed_trips(op: object) -> bool:
        return isinstance(op, Loop) and isinstance(op.trips, int) and chooses(op)

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return unrolled(node.op, [v for v in inputs if v]) if has_fixed_trips(node.op) else None

    while any(
        has_fixed_trips(node.op) for node in model.graph.walk()
    ):  # once for each depth of nesting
        model = model.with_graph(transform(model.graph, visit))
    return model
