"""What is almost a recurrent layer keeps its meaning."""

import random

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import F32, I8, Quantization, constant, transform
from lstmconv.ops import add, mul, sigmoid, tanh
from lstmconv.passes.recover import recover
from tests.passes.recover.cells import (
    INPUTS,
    UNITS,
    Cell,
    Style,
    folded,
    layer,
    layers,
    looped,
    model_of,
    start,
    tensor,
    unrolled,
)


class Odd(Cell):
    """A cell whose states follow from the four gate arguments and c in some other way."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def __call__(self, x, state):
        return self.finish(*self.arguments("all", x, state[0], 4), state[1])


def update(i, f, g, c):
    return add(mul(sigmoid(f), c), mul(sigmoid(i), tanh(g)))


def show(o, c):
    return mul(sigmoid(o), tanh(c)), c


def normalized(z):
    return ops.LayerNorm(1e-5)(z, constant(np.ones(UNITS), F32), None)


NO_CELLS = {
    "another_output_gate": lambda i, f, g, o, c: (
        mul(ops.relu(o), tanh(c := update(i, f, g, c))),
        c,
    ),
    "subtracted": lambda i, f, g, o, c: show(
        o, ops.sub(mul(sigmoid(f), c), mul(sigmoid(i), tanh(g)))
    ),
    "no_forget_gate": lambda i, f, g, o, c: show(o, add(c, mul(sigmoid(i), tanh(g)))),
    "lopsided_clip": lambda i, f, g, o, c: show(o, ops.Clip(-0.2, 0.3)(update(i, f, g, c))),
    "one_gate_clipped": lambda i, f, g, o, c: show(o, update(ops.relu1(i), f, g, c)),
    "clip_that_is_not_kept": lambda i, f, g, o, c: (
        show(o, ops.Clip(-0.3, 0.3)(c := update(i, f, g, c)))[0],
        c,
    ),
    "normalized_cell": lambda i, f, g, o, c: (show(o, normalized(c := update(i, f, g, c)))[0], c),
    "bias_inside_the_norm": lambda *z: show(
        normalized(z[3]), update(*map(normalized, z[:3]), z[4])
    ),
    "gate_is_returned": lambda i, f, g, o, c: (
        add(show(o, c := update(i, f, g, c))[0], sigmoid(f)),
        c,
    ),
}
NO_LAYERS = {
    "decaying_cell": lambda i, f, g, o, c: show(o, update(i, f, g, mul(c, 0.9))),
    "swapped_states": lambda i, f, g, o, c: show(o, update(i, f, g, c))[::-1],
    "output_gate_sees_old_cell": lambda i, f, g, o, c: show(add(o, c), update(i, f, g, c)),
}


@pytest.mark.parametrize("walk", [unrolled, looped])
@pytest.mark.parametrize("name", NO_CELLS)
def test_other_equations_are_left_alone(bench, name, walk):
    assert not layers(
        bench.recovered(layer(Odd(NO_CELLS[name]), walk, "given", steps=2), atol=1e-4)
    )


@pytest.mark.parametrize("name", NO_LAYERS)
def test_true_steps_that_are_linked_otherwise(bench, name):
    cell = Odd(NO_LAYERS[name])
    assert not layers(bench.recovered(layer(cell, looped, "given", steps=3)))
    assert layers(bench.recovered(layer(cell, unrolled, "given", steps=3))) == [("LSTM", 1)] * 3


def decoder(steps, walk):
    cell, x = Cell(), tensor(2, steps, UNITS)
    state = start(cell, 2, "given")
    return model_of([x, *state], walk(lambda x, s: cell(mul(x, s[0]), s), x, state))


def test_input_that_depends_on_the_output(bench):
    assert not layers(bench.recovered(decoder(3, looped)))
    first, *others = bench.recovered(decoder(3, unrolled)).graph.find(ops.Lstm)
    assert [ops.operands_of(node).weights for node in others] == [
        ops.operands_of(first).weights
    ] * 2
    assert not layers(recover(decoder(33, unrolled), Diagnostics()))


def test_layers_that_feed_each_other(bench):
    a, b, x = Cell(), Cell(seed=1), tensor(2, 2, UNITS)
    state = [tensor(2, UNITS) for _ in range(4)]

    def step(x, s):
        return *a(mul(x, s[2]), s[:2]), *b(mul(x, s[0]), s[2:])

    model = bench.recovered(model_of([x, *state], unrolled(step, x, state)))
    assert layers(model) == [("LSTM", 1)] * 4


def test_weights_that_change_midway(bench):
    first, second, x = Cell(), Cell(), tensor(2, 5, INPUTS)
    _, *state = unrolled(first, ops.narrow(x, 1, 0, 2), start(first, 2, "zero"))
    second.weights = dict(first.weights)
    second.weights["all", "h"] = add(first.weights["all", "h"], 1e-4)
    outputs = unrolled(second, ops.narrow(x, 1, 2, 3), state)
    assert layers(bench.recovered(model_of([x], outputs))) == [("LSTM", 2), ("LSTM", 3)]


def test_first_bias_that_no_state_explains(bench):
    cell, x = Cell(), tensor(2, 4, INPUTS)
    i, f, g, o = cell.arguments("all", ops.pick(x, 1, 0), ops.zeros((2, UNITS), F32), 4)
    state = show(add(o, 1e-3), update(i, f, g, ops.zeros((2, UNITS), F32)))
    outputs = unrolled(cell, ops.narrow(x, 1, 1, 3), state)
    assert layers(bench.recovered(model_of([x], outputs))) == [("LSTM", 3)]


def test_first_forget_gate_that_only_multiplies_zero(bench):
    cell, x, zero = Cell(), tensor(2, 3, INPUTS), ops.zeros((2, UNITS), F32)
    i, f, g, o = cell.arguments("all", ops.pick(x, 1, 0), zero, 4)
    state = show(o, add(mul(ops.relu6(f), zero), mul(sigmoid(i), tanh(g))))
    _, *state = unrolled(cell, ops.narrow(x, 1, 1, 2), state)
    assert layers(bench.recovered(model_of([x], state))) == [("LSTM", 3)]


def test_every_cell_state_is_returned(bench):
    cell, x = Cell(), tensor(2, 3, INPUTS)
    outputs = looped(lambda x, s: cell(x, s[::-1])[::-1], x, start(cell, 2, "zero"))
    assert not layers(bench.recovered(model_of([x], outputs)))


def test_layer_norm_with_another_epsilon_is_rescaled(bench):
    cell = Odd(NO_CELLS["bias_inside_the_norm"])
    cell.biased = lambda name, z: z
    (node,) = bench.recovered(layer(cell, looped, "given"), atol=1e-4).graph.nodes
    assert ops.operands_of(node).has("norm")


MUTATIONS = [
    ops.neg,
    lambda x: mul(x, 2),
    lambda x: ops.sub(1, x),
    lambda x: ops.reverse(x, 0),
    lambda x: ops.reverse(x, -1),
    lambda x: ops.reshape(ops.move_axis(x, 0, -1), x.shape),
    ops.Clip(-0.3, 0.3),
]


@pytest.mark.parametrize("seed", range(28))
def test_one_changed_node_never_changes_the_numbers(bench, seed):
    choice = random.Random(seed).choice
    cell = Cell(Style(choice(["lstm", "coupled", "gru", "gru_reset_before", "rnn"])))
    model = layer(cell, choice([unrolled, looped]), choice(["zero", "given"]), steps=3)
    victim = choice([node for node in model.graph.walk() if not node.op.graphs])
    mutate = MUTATIONS[seed % len(MUTATIONS)]
    graph = transform(model.graph, lambda n, ins: [mutate(n.op(*ins))] if n is victim else None)
    assert len([*graph.walk()]) > len([*model.graph.walk()])
    bench.recovered(folded(model.with_graph(graph)))


def test_feed_forward_layers_are_not_cells():
    net, x, query = Cell(), tensor(2, UNITS), tensor(2, UNITS)

    def dense(name, x):
        return ops.dense(x, net.weight(name, UNITS, UNITS))

    attention = dense("score", tanh(add(dense("key", x), dense("query", query))))
    tied = tanh(dense("tied", tanh(dense("tied", tanh(dense("tied", x))))))
    gate = sigmoid(dense("gate", x))
    highway = add(mul(gate, tanh(dense("body", x))), mul(ops.sub(1, gate), x))
    model = model_of([x, query], [attention, tied, highway, mul(gate, tanh(dense("glu", x)))])
    assert recover(model, Diagnostics()) is model


def test_weights_with_a_zero_point_are_left_alone():
    cell = Cell()
    stored = constant(np.ones((4 * UNITS, UNITS)), I8, Quantization.of(0.01, 3))
    cell.weights["all", "h"] = ops.dequantize(stored)
    model = layer(cell, how="given")
    assert recover(model, Diagnostics()) is model
