"""What the lowering decomposes comes back with the same operands and attributes."""

from dataclasses import replace

import pytest

from lstmconv import ops
from lstmconv.ir import F32, I32, constant, sizes
from lstmconv.ops import Activation, Gru, Lstm, Rnn
from tests.passes.recover.cells import (
    DYNAMIC_BATCH,
    DYNAMIC_STEPS,
    INPUTS,
    UNITS,
    Cell,
    layers,
    model_of,
    tensor,
)
from tests.passes.recover.fused import fused_model
from tests.support import operators

HARD = Activation("hard_sigmoid", 0.25, 0.5)
CELLS = {
    "plain": (Lstm(), "bias"),
    "everything": (
        Lstm(cell_clip=0.5, projection_clip=0.25, reverse=True),
        "bias h c peephole norm projection projection_bias",
    ),
    "cifg": (Lstm(time_major=False), "bias cifg peephole"),
    "coupled_forget": (Lstm(gate_clip=1.5), "coupled_forget h"),
    "diagonal": (Lstm(), "bias diagonal"),
    "relu": (Lstm(candidate=ops.RELU, output=ops.RELU, cell_clip=0.5), "bias projection"),
    "hard": (Lstm(gate=HARD, gate_clip=1.5, output=ops.IDENTITY), "bias c"),
    "gru": (Gru(reverse=True), "bias reset_bias h"),
    "gru_reset_before": (Gru(reset_after=False, gate_clip=1.5), "bias"),
    "rnn": (Rnn(candidate=ops.RELU6), "bias"),
}


def signature(model):
    (node,) = model.graph.find(ops.Recurrent)
    return replace(node.op, time_major=True, partner=None), [
        value and value.rank for value in node.inputs
    ]


@pytest.mark.parametrize(
    ("via", "form"), [("onnx", "loop"), ("tflite", "loop"), ("tflite", "unrolled")]
)
@pytest.mark.parametrize("name", CELLS)
def test_round_trip(bench, name, via, form):
    op, features = CELLS[name]
    model = fused_model(op, *features.split(), steps=3)
    assert signature(bench.recovered(model, via, form, atol=1e-4)) == signature(model)


def test_zero_projection_bias_stays(bench):
    (node,) = fused_model(Lstm(), "projection").graph.nodes
    o = replace(ops.operands_of(node), projection_bias=constant([0, 0], F32))
    model = model_of([o.x], node.op.on(o))
    assert signature(bench.recovered(model)) == signature(model)


def test_one_step_that_the_target_lacks_is_written_without_a_loop(bench):
    path = bench.write(fused_model(Gru(), "h", steps=1), "step.tflite")
    assert "WHILE" not in operators(path)


def test_cifg_comes_back_from_four_gates(bench):
    model = fused_model(Lstm(), "bias", "cifg", "peephole")
    assert signature(bench.recovered(model)) == signature(model)


@pytest.mark.parametrize("via", ["onnx", "tflite"])
@pytest.mark.parametrize("op", [Lstm(), Lstm(reverse=True, time_major=False), Gru()])
def test_lengths(bench, op, via):
    model = fused_model(op, "bias", "h", "lengths", batch=DYNAMIC_BATCH, steps=DYNAMIC_STEPS)
    assert signature(bench.recovered(model, via, "loop", lengths=(2, 0, 3))) == signature(model)


TESTS = {
    "less": lambda t, lengths, new, old: ops.where(ops.less(t, lengths), new, old),
    "finished": lambda t, lengths, new, old: ops.where(ops.less_equal(lengths, t), old, new),
    "one_step_more": lambda t, lengths, new, old: ops.where(ops.less_equal(t, lengths), new, old),
    "from_the_end": lambda t, lengths, new, old: ops.where(ops.less(t, lengths), old, new),
}


@pytest.mark.parametrize("clock", ["counter", "table"])
@pytest.mark.parametrize("test", TESTS)
def test_masked_loop_with_empty_and_overlong_rows(bench, test, clock):
    cell, counter = Cell(), ops.new_counter()
    x, lengths = tensor(4, 3, INPUTS), tensor(4, 1, dtype=I32)
    state = [tensor(4, UNITS), tensor(4, UNITS)]
    t = (
        sizes(counter.dim, I32)
        if clock == "counter"
        else ops.pick(constant(range(3), I32), 0, counter.dim)
    )

    def step(before):
        after = cell(ops.pick(x, 1, counter.dim), before)
        pairs = [*zip(after, before), (after[0], constant(0, F32))]
        return [TESTS[test](t, lengths, new, old) for new, old in pairs]

    model = bench.recovered(model_of([x, lengths, *state], ops.loop(counter, 3, state, step)))
    assert layers(model) == ([] if test == "from_the_end" else [("LSTM", 3)])
