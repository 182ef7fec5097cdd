"""However a cell is written, it ends as one recurrent op and nothing else."""

import pytest

from lstmconv import ops
from lstmconv.ir import F16, dims
from tests.passes.recover.cells import (
    DYNAMIC_BATCH,
    DYNAMIC_STEPS,
    GATE_FUNCTIONS,
    INPUTS,
    MIXES,
    UNITS,
    Cell,
    Stack,
    Style,
    folded,
    layer,
    layers,
    leftovers,
    looped,
    model_of,
    start,
    tensor,
    unrolled,
)
from tests.support import assert_same, converted, fused_count, normal, runtime

LABELS = {"lstm": "LSTM", "coupled": "LSTM", "gru": "GRU", "gru_reset_before": "GRU", "rnn": "RNN"}
STYLES = [
    *(Style(products=how) for how in ("joined", "per_gate", "batched", "columns", "conv")),
    *(Style(cut=cut, order=(2, 0, 3, 1)) for cut in ("blocks", "axis", "interleaved")),
    *(Style(gate=gate, forget_bias=1) for gate in GATE_FUNCTIONS),
    *(Style(kind, mix=mix) for kind in ("coupled", "gru", "gru_reset_before") for mix in MIXES),
    *(Style(kind, products="joined", squash=ops.RELU, bias=False) for kind in LABELS),
    Style(peepholes=True),
    Style("coupled", peepholes=True),
    Style("gru", gate="keras3_hard"),
]
each_walk = pytest.mark.parametrize("walk", [unrolled, looped])


def style_name(style):
    usual = vars(Style())
    return "-".join(f"{key}={item}" for key, item in vars(style).items() if item != usual[key])


@pytest.mark.parametrize("style", STYLES, ids=style_name)
def test_spelling(bench, style):
    model = bench.recovered(layer(Cell(style), steps=3))
    assert layers(model) == [(LABELS[style.kind], 3)]
    assert not leftovers(model)


@pytest.mark.parametrize("gate", ["sigmoid", "keras2_hard", "keras3_hard"])
@pytest.mark.parametrize("kind", LABELS)
def test_first_step_that_lost_its_gates(bench, kind, gate):
    cell = Cell(Style(kind, "per_gate", gate=gate, bias=kind != "gru"))
    model = bench.recovered(folded(layer(cell, batch=1, steps=3)))
    assert layers(model) == [(LABELS[kind], 3)]
    assert not leftovers(model)


@pytest.mark.parametrize("kind", ["gru", "gru_reset_before"])
@each_walk
def test_a_gru_with_a_linear_candidate(bench, walk, kind):
    model = bench.recovered(layer(Cell(Style(kind, squash=lambda x: x)), walk, steps=3))
    assert layers(model) == [("GRU", 3)]
    assert not leftovers(model)


@pytest.mark.parametrize("how", ["given", "learned"])
@pytest.mark.parametrize("kind", LABELS)
@each_walk
def test_initial_state(bench, walk, kind, how):
    cell = Cell(Style(kind, peepholes=True))
    model = bench.recovered(layer(cell, walk, how, DYNAMIC_BATCH, steps=3))
    assert layers(model) == [(LABELS[kind], 3)]
    assert not leftovers(model)


@each_walk
def test_absent_inputs_stay_absent(bench, walk):
    (node,) = bench.recovered(layer(Cell(Style("coupled", bias=False)), walk)).graph.nodes
    o = ops.operands_of(node)
    assert [name for name in vars(o) if o.has(name)] == ["x", "weights", "recurrent"]
    assert o.weights[0] is None


def test_dynamic_length_backwards(bench):
    model = layer(Cell(), looped, batch=DYNAMIC_BATCH, steps=DYNAMIC_STEPS, backwards=True)
    (node,) = bench.recovered(model).graph.nodes
    assert node.op.reverse


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn"])
@each_walk
def test_interleaved_layers(bench, walk, kind):
    stack = Stack(*(Cell(Style(kind), seed) for seed in range(3)))
    model = bench.recovered(layer(stack, walk, steps=3))
    assert layers(model) == [(LABELS[kind], 3)] * 3
    assert len(model.graph.nodes) == 3


@each_walk
def test_two_bidirectional_layers_share_their_inputs(bench, walk):
    x = y = tensor(2, 3, INPUTS)
    for depth in range(2):
        cells = [Cell(seed=2 * depth + side) for side in range(2)]
        halves = [walk(cell, y, start(cell, 2, "zero"), side)[0] for side, cell in enumerate(cells)]
        y = ops.concat(halves, 2)
    found = bench.recovered(model_of([x], [y])).graph.find(ops.Lstm)
    assert [node.op.reverse for node in found] == [False, True] * 2
    assert [node.input for node in found[::2]] == [node.input for node in found[1::2]]


@pytest.mark.parametrize("kind", LABELS)
def test_streaming_step_knows_its_state(bench, kind):
    cell = Cell(Style(kind))
    x, packed = tensor(1, UNITS), tensor(2, 1, UNITS)
    after = cell(x, [ops.pick(packed, 0, k) for k in range(cell.state_count)])
    model = bench.recovered(model_of([x, packed], [ops.stack(after)]))
    (node,) = model.graph.find(ops.Recurrent)
    assert node.input.producer.input is model.input_values[0]
    assert not leftovers(model)


@each_walk
def test_work_around_the_cell_is_done_for_all_steps_at_once(bench, walk):
    cell, other = Cell(), Cell(seed=1)

    def step(x, state):
        h, c = cell(ops.relu(ops.dense(x, other.weight("in", 5, INPUTS))), state[1:])
        return ops.Softmax(1)(ops.dense(h, other.weight("out", UNITS, UNITS))), h, c

    x = tensor(2, 4, INPUTS)
    y, *_ = walk(step, x, [ops.zeros((2, UNITS), x.dtype)] * 3)
    model = bench.recovered(model_of([x], [y]))
    assert layers(model) == [("LSTM", 4)]
    assert leftovers(model) == ["Dense", "Clip", "Dense", "Softmax"]


def test_length_that_a_convolution_gives(bench):
    cell, x = Cell(), tensor(DYNAMIC_BATCH, DYNAMIC_STEPS, INPUTS)
    frames = ops.Conv((3,), (2,), (1,), (0,), (0,))(x, cell.weight("conv", 5, 3, INPUTS), None)
    _, *state = looped(cell, frames, start(cell, DYNAMIC_BATCH, "zero"))
    last = Cell(seed=1)(ops.pick(frames, 1, 0), state)
    assert leftovers(bench.recovered(model_of([x], last))) == ["Conv"]


@pytest.mark.parametrize("backwards", [False, True])
def test_clamped_step_index(bench, backwards):
    cell, x, counter = Cell(), tensor(4, 2, INPUTS), ops.new_counter()
    t = dims.minimum(dims.maximum(3 - counter.dim if backwards else counter.dim, 0), 3)
    states = ops.loop(counter, 4, start(cell, 2, "zero"), lambda s: cell(ops.pick(x, 0, t), s))
    (node,) = bench.recovered(model_of([x], states)).graph.nodes
    assert node.op.reverse == backwards


@pytest.mark.parametrize("kind", ["gru", "rnn"])
def test_gates_and_residuals_on_top_do_not_hide_a_cell(bench, kind):
    cell, x = Cell(Style(kind)), tensor(2, 3, INPUTS)

    def step(x, state):
        (h,) = cell(x, state[1:])
        skip = ops.dense(x, cell.weight("skip", UNITS, INPUTS))
        return ops.mul(ops.sigmoid(skip), h) if kind == "rnn" else ops.relu(ops.add(skip, h)), h

    model = model_of([x], unrolled(step, x, start(cell, 2, "zero") * 2))
    assert layers(bench.recovered(model)) == [(LABELS[kind], 3)]


def test_inputs_from_separate_tensors_are_stacked(bench):
    cell, xs = Cell(), [tensor(2, INPUTS) for _ in range(3)]
    state = start(cell, 2, "zero")
    for x in xs:
        state = cell(x, state)
    assert layers(bench.recovered(model_of(xs, state))) == [("LSTM", 3)]


@each_walk
def test_context_that_every_step_reads(bench, walk):
    cell, x, context = Cell(), tensor(2, 3, INPUTS), tensor(2, 2)
    outputs = walk(lambda x, s: cell(ops.concat([context, x], 1), s), x, start(cell, 2, "zero"))
    model = bench.recovered(model_of([x, context], outputs))
    assert layers(model) == [("LSTM", 3)]
    assert not leftovers(model)


def test_loop_with_packed_state(bench):
    cell, x, packed = Cell(), tensor(2, 3, INPUTS), tensor(2, 2 * UNITS)
    counter = ops.new_counter()

    def step(before):
        after = cell(ops.pick(x, 1, counter.dim), ops.split(before[0], 1, 2)[::-1])
        return [ops.concat(after[::-1], 1)]

    model = bench.recovered(model_of([x, packed], ops.loop(counter, 3, [packed], step)))
    assert layers(model) == [("LSTM", 3)]
    assert not leftovers(model)


def test_other_carried_values_keep_a_loop_of_their_own(bench):
    cell, x = Cell(), tensor(2, 3, INPUTS)

    def step(x, state):
        h, c = cell(x, state[:2])
        return h, c, ops.maximum(state[2], h)

    outputs = looped(step, x, [ops.zeros((2, UNITS), x.dtype)] * 3)
    model = bench.recovered(model_of([x], outputs))
    assert layers(model) == [("LSTM", 3)]
    assert leftovers(model) == ["Loop", "maximum"]


def test_cells_inside_branches(bench):
    x, flag = tensor(2, 3, INPUTS), tensor()

    def through(walk, cell):
        return lambda: walk(cell, x, start(cell, 2, "zero"))[:1]

    ys = ops.branch(ops.less(0, flag), through(looped, Cell()), through(unrolled, Cell(seed=1)))
    assert layers(bench.recovered(model_of([x, flag], ys))) == [("LSTM", 3)] * 2


@each_walk
def test_float16_weights_stay_float16(bench, walk):
    model = layer(Cell(Style(half=True, products="joined")), walk)
    (node,) = bench.recovered(model, via="tflite").graph.find(ops.Lstm)
    o = ops.operands_of(node)
    assert {value.producer.input.dtype for value in (*o.weights, *o.recurrent)} == {F16}


def test_streaming_cells_match_over_a_thousand_frames(bench):
    stack, x, state = Stack(Cell(), Cell(seed=1)), tensor(1, INPUTS), tensor(1, 4, UNITS)
    after = stack(x, [ops.pick(state, 1, k) for k in range(4)])
    source = bench.write(model_of([x, state], [after[0], ops.stack(after, 1)]), "cells.onnx")
    target = converted(source, source.with_suffix(".tflite"))
    assert (fused_count(source), fused_count(target)) == (0, 2)
    theirs, ours = runtime(source), runtime(target)
    expected = found = [normal(1, 4, UNITS)]
    for frame in normal(1000, 1, INPUTS):
        expected, found = theirs(frame, expected[-1]), ours(frame, found[-1])
        assert_same(found, expected)


def test_note(bench):
    bench.recovered(layer(Cell()))
    (note,) = bench.notes
    assert note.endswith(": LSTM recovered from 4 unrolled steps")
