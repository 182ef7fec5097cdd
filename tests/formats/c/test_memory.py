"""The memory plan never changes a result, and keeps little."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import F32, State, StatePair, TensorType, Value, constant
from tests.formats.c.support import (
    executed,
    model_with,
    needs_compiler,
    play,
    play_model,
)
from tests.support import FIXTURES, assert_same, exported, normal, onnx_file

pytestmark = needs_compiler
SIDE = 4


def drawn_values(rng, given, count, depth=0):
    """Add matrices that read earlier ones in all the ways which the plan must tell apart."""
    values = list(given)

    def some():
        return values[-1 - min(rng.geometric(0.35) - 1, len(values) - 1)]

    def axis():
        return int(rng.integers(2))

    def joined():
        along, cut = axis(), int(rng.integers(1, SIDE))
        sizes = cut, SIDE - cut
        parts = (ops.narrow(some(), along, int(rng.integers(SIDE - n + 1)), n) for n in sizes)
        return [ops.concat([ops.tanh(p) if axis() else p for p in parts], along)]

    def looped():
        counter, outer = ops.new_counter(), some()

        def step(state):
            row = ops.broadcast(ops.narrow(outer, 0, counter.dim, 1), outer.shape)
            made = drawn_values(rng, [row, *state], 3, depth + 1)
            return *(made[k] for k in rng.integers(1, len(made), 2)), ops.pick(made[-1], axis(), 1)

        return ops.loop(counter, SIDE, [some(), some()], step)

    def chosen():
        sides = [some(), some()]
        test = ops.less(ops.pick(ops.pick(some(), 0, 1), 0, 2), 0)
        branches = (lambda: drawn_values(rng, sides, int(rng.integers(3)), depth + 1)[-2:],) * 2
        return ops.branch(test, *branches)

    def through_vectors():
        """A vector is as large as the result of its product, and is read whole for each element."""
        vector = ops.tanh(ops.pick(some(), axis(), 2))
        return [ops.broadcast(ops.reduce("sum", ops.mul(some(), vector), [axis()]), (SIDE, SIDE))]

    makers = [
        lambda: [ops.tanh(some())],
        lambda: [ops.mul(ops.sub(some(), some()), 0.7)],
        lambda: [ops.transpose(some(), (1, 0))],
        lambda: [ops.reverse(some(), axis())],
        lambda: [ops.dense(some(), constant(rng.normal(0, 0.4, (SIDE, SIDE)), F32))],
        lambda: [
            ops.add(ops.dense(some(), constant(rng.normal(0, 0.4, (SIDE, SIDE)), F32)), some())
        ],
        lambda: [ops.sub(some(), ops.reduce("max", some(), [axis()], keep=True))],
        lambda: [ops.mul(ops.CumSum(axis())(some()), 0.3)],
        lambda: [ops.Gather(axis())(some(), constant(rng.integers(SIDE, size=SIDE)))],
        joined,
        joined,
        through_vectors,
        *[looped, chosen] * (depth < 2),
    ]
    for k in rng.integers(len(makers), size=count):
        values += makers[k]()
    return values


def drawn_graph(rng, states):
    inputs = [Value(TensorType(F32, (SIDE, SIDE))) for _ in range(1 + states)]
    values = drawn_values(rng, inputs, int(rng.integers(1, 9)))
    return inputs, [values[-1], *(values[k] for k in rng.integers(len(values), size=states))]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sampled
def test_drawn_graphs_with_state_in_place(seed, thorough, tmp_path):
    """Half of the graphs hide their state. The others get one array for its input and output."""
    rng, count = np.random.default_rng(seed), 60 if thorough else 12
    graphs = [drawn_graph(rng, 2) for _ in range(count)]
    ports, hidden = graphs[::2], graphs[1::2]
    inputs, outputs = (
        [*(g[side][0] for g in graphs), *(v for g in (*ports, *hidden) for v in g[side][1:])]
        for side in (0, 1)
    )
    states = [State(f"s{k}", normal(SIDE, SIDE, seed=k)) for k in range(count)]
    fed = range(count, 2 * count)
    model = model_with(inputs, outputs, states).with_interface(
        state=tuple(StatePair(f"x{k}", f"y{k}") for k in fed)
    )
    calls = [[normal(SIDE, SIDE, seed=100 * n + k) for k in range(2 * count)] for n in range(3)]
    exported(model, source := tmp_path / "m.standalone.c")
    arguments = [*(f"in[{k}]" for k in range(2 * count)), *(f"out[{k}]" for k in range(2 * count))]
    sharing = "".join(f"free(out[{k}]), out[{k}] = in[{k}]; " for k in fed)
    definitions = f"""#include "m.standalone.h"
        static m_context context;
        #define START {sharing} m_reset(&context)
        #define CALL m_run(&context, {", ".join(arguments)})"""
    found = play(source, model.output_values, calls, definitions=definitions)
    for ours, theirs in zip(found, executed(model, calls)):
        assert_same(ours, theirs, 1e-4)


def test_a_sum_is_not_computed_over_its_own_terms(tmp_path):
    x, matrix = Value(TensorType(F32, (4,))), Value(TensorType(F32, (4, 4)))
    model = model_with([x, matrix], [ops.matmul(matrix, ops.tanh(x))])
    ((y,),) = play_model(model, [[normal(4), normal(4, 4)]], tmp_path)
    assert_same([y], [normal(4, 4) @ np.tanh(normal(4))])


def ram_bytes(source, folder, **options):
    target = folder / "m.standalone.c"
    return lstmconv.convert(source, target, verify=False, **options).footprint.ram_bytes


@pytest.mark.parametrize(("kind", "gates", "floats"), [("LSTM", 4, 6), ("GRU", 3, 4)])
def test_a_layer_that_gives_its_last_step_holds_only_its_state_and_gates(
    kind, gates, floats, tmp_path
):
    graph = f"""(float[500, 1, 10] x) => (float[1, 1, 3] y) {{
        all, h = {kind}<hidden_size=64{", linear_before_reset=1" * (kind == "GRU")}>(x, w, r)
        y = MatMul(h, head) }}"""
    shapes = {"w": (1, gates * 64, 10), "r": (1, gates * 64, 64), "head": (64, 3)}
    source = onnx_file(tmp_path / "m.onnx", graph, **{k: normal(*s) for k, s in shapes.items()})
    assert ram_bytes(source, tmp_path) == 4 * 64 * floats
    assert ram_bytes(source, tmp_path, stream=1) == 4 * 64 * floats


def test_a_chain_of_layers_needs_two_buffers(tmp_path):
    x = y = Value(TensorType(F32, (1, 100)))
    for seed in range(8):
        y = ops.relu(ops.dense(y, constant(normal(100, 100, seed=seed, scale=0.1))))
    exported(model_with([x], [y]), tmp_path / "m.standalone.c")
    assert "float scratch_float32[200];" in (tmp_path / "m.standalone.h").read_text()


def test_the_reported_ram_is_the_size_of_the_context(tmp_path):
    samples = FIXTURES / "gestures_calibration.npz"
    options = {"quantize": "int8", "calibration": samples, "float_io": True, "stream": 1}
    found = lstmconv.convert(FIXTURES / "gestures.onnx", tmp_path / "m.standalone.c", **options)
    definitions = f"""#include "m.standalone.h"
        #define START
        #define CALL sizeof(m_context) != {found.footprint.ram_bytes}"""
    assert play(found.files[0], [], [[]], definitions=definitions) == [[]]


def test_a_stream_holds_only_the_windows_that_a_convolution_reads_and_writes(tmp_path):
    layers = " ".join(f"x{k + 1} = Conv<pads=[8, 0]>(x{k}, w{k})" for k in range(6))
    graph = f"(float[1, 16, 40] x0) => (float[1, 16, 40] x6) {{ {layers} }}"
    weights = {f"w{k}": normal(16, 16, 9, seed=k, scale=0.1) for k in range(6)}
    history, window = 4 * 16 * 8, 4 * 16 * 9
    used = ram_bytes(onnx_file(tmp_path / "m.onnx", graph, **weights), tmp_path, stream=1)
    assert used <= 6 * history + 2 * window
