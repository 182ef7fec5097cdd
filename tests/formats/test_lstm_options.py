"""Seeded draws over every optional input, judged by onnxruntime and LiteRT."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_tests

import lstmconv
from lstmconv.ir import F32, Graph, Model, Port, TensorType, Value, constant
from lstmconv.ops import RELU, RELU1, RELU6, TANH, Lstm, Operands
from tests.support import (
    LiteRt,
    OnnxRuntime,
    assert_same,
    converted,
    exported,
    fused_count,
    normal,
    operators,
)

STEPS, BATCH, WIDTH, UNITS = 6, 3, 4, 5
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def draw_onnx(seed, kind, path):
    """A model with a dynamic batch, and a function from a batch size to its inputs."""
    rng = np.random.default_rng(seed)

    def maybe(share=0.5):
        return rng.random() < share

    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    count, rows, is_lstm = 1 + (direction == "bidirectional"), GATES[kind] * UNITS, kind == "LSTM"
    options = {
        "clip": maybe(0.2) and 1.5,
        "input_forget": int(is_lstm and maybe(0.3)),
        "linear_before_reset": int(kind == "GRU" and maybe()),
        "activations": is_lstm and maybe(0.2) and ["HardSigmoid", "Softsign", "Tanh"] * count,
    }
    shapes = {"W": (count, rows, WIDTH), "R": (count, rows, UNITS)}
    shapes |= {"B": (count, 2 * rows)} if maybe(0.8) else {}
    shapes |= {"P": (count, 3 * UNITS)} if is_lstm and maybe() else {}
    inputs = {"X": (1, [STEPS, "batch", WIDTH])}
    inputs |= {"lengths": (6, ["batch"])} if maybe(0.3) else {}
    inputs |= {name: (1, [count, "batch", UNITS]) for name in "hc"[: 1 + is_lstm] if maybe()}
    order = ["X", "W", "R", "B", "lengths", "h", "c", "P"][: 6 + 2 * is_lstm]
    outputs = {"Y": [STEPS, count, "batch", UNITS]}
    outputs |= {
        name: [count, "batch", UNITS] for name in ["Y_h", "Y_c"][: rng.integers(2 + is_lstm)]
    }
    node = onnx.helper.make_node(
        kind,
        [name if name in shapes or name in inputs else "" for name in order],
        list(outputs),
        hidden_size=UNITS,
        direction=direction,
        **{name: value for name, value in options.items() if value},
    )
    info = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [node],
        "drawn",
        [info(name, *declared) for name, declared in inputs.items()],
        [info(name, 1, shape) for name, shape in outputs.items()],
        [
            onnx.numpy_helper.from_array(normal(*s, seed=seed, scale=0.6), n)
            for n, s in shapes.items()
        ],
    )
    opsets = [onnx.helper.make_opsetid("", int(rng.choice([7, 14, 22])))]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), path)

    def feeds(batch):
        return {
            name: rng.integers(0, STEPS + 1, batch, "int32")
            if name == "lengths"
            else rng.standard_normal([batch if n == "batch" else n for n in shape], "float32")
            for name, (_, shape) in inputs.items()
        }

    fusable = not (
        options["clip"] or options["activations"] or {"lengths", "Y_c"} <= {*inputs, *outputs}
    )
    return feeds, fusable


@pytest.mark.parametrize(
    ("kind", "seed"),
    [(kind, seed) for kind, n in {"LSTM": 40, "GRU": 8, "RNN": 8}.items() for seed in range(n)],
)
def test_any_onnx_layer_is_exact_in_every_form(kind, seed, tmp_path):
    source = tmp_path / "source.onnx"
    feeds, fusable = draw_onnx(seed, kind, source)
    form = ["loop", "unrolled"][seed % 2]
    fused = converted(source, tmp_path / "auto.tflite")
    runtimes = [
        LiteRt(fused),
        LiteRt(converted(source, tmp_path / "lowered.tflite", lstm=form)),
        OnnxRuntime(converted(source, tmp_path / "same.onnx")),
        OnnxRuntime(converted(source, tmp_path / "lowered.onnx", lstm=form)),
        OnnxRuntime(converted(fused, tmp_path / "back.onnx")),
    ]
    assert operators(tmp_path / "same.onnx").count(kind) == 1
    assert kind != "LSTM" or bool(fused_count(fused)) == fusable
    reference, model = OnnxRuntime(source), lstmconv.load(source)
    for batch in (BATCH, BATCH, 1, 5):
        given = feeds(batch)
        expected = reference(*given.values())
        assert_same(lstmconv.run(model, given).values(), expected)
        for call in runtimes:
            assert_same(call(*given.values()), expected)


def draw_tflite(seed, path):
    rng = np.random.default_rng(seed)
    cifg, peephole, projects, shifts, norm, clips, time_major, both = rng.random(8) < 0.5
    outputs = 3 if projects else UNITS
    activation = [TANH, TANH, RELU, RELU6, RELU1][rng.integers(5)]
    x = Value(TensorType(F32, (STEPS, BATCH, WIDTH) if time_major else (BATCH, STEPS, WIDTH)))

    def array(*shape):
        return constant(0.5 * rng.standard_normal(shape), F32)

    def gates(*shape, skipped=None):
        return tuple(None if k == skipped or (cifg and k == 0) else array(*shape) for k in range(4))

    def direction(reverse):
        operands = Operands(
            x,
            gates(UNITS, WIDTH),
            gates(UNITS, outputs),
            gates(UNITS),
            peephole=gates(UNITS, skipped=2) if peephole else (),
            norm=gates(UNITS) if norm else (),
            projection=array(outputs, UNITS) if projects else None,
            projection_bias=array(outputs) if projects and shifts else None,
        )
        bounds = {"cell_clip": 0.8, "projection_clip": 0.4 if projects else None} if clips else {}
        op = Lstm(
            reverse=reverse,
            time_major=bool(time_major),
            candidate=activation,
            output=activation,
            **bounds,
        )
        return op.on(operands)

    results = direction(False) + (direction(True) if both else ())
    ports = tuple(Port(f"y{k}") for k in range(len(results)))
    exported(Model(Graph((x,), results), (Port("x"),), ports), path)
    return normal(*x.shape, seed=seed, scale=2)


@pytest.mark.parametrize("seed", range(40))
def test_any_tflite_lstm_goes_to_onnx_and_comes_back_fused_as_it_was(seed, tmp_path):
    source = tmp_path / "source.tflite"
    x = draw_tflite(seed, source)
    there = converted(source, tmp_path / "there.onnx")
    back = converted(there, tmp_path / "back.tflite")
    expected = LiteRt(source)(x)
    assert_same(lstmconv.run(source, x).values(), expected, 1e-4)
    assert_same(OnnxRuntime(there)(x), expected, 1e-4)
    returned = LiteRt(back)
    for _ in range(2):
        assert_same(returned(x), expected, 1e-4)
    assert fused_count(back) == fused_count(source) > 0
    before, after = ([layer.present for layer in lstmconv.load(p).lstms] for p in (source, back))
    assert before == after


def onnx_node_tests():
    import onnx.backend.test.case.node.lstm  # noqa: F401 (importing it registers its cases)

    return [case for case in node_tests._NodeTestCases if case.name.startswith("test_lstm")]


@pytest.mark.parametrize("case", onnx_node_tests(), ids=lambda case: case.name)
def test_onnx_own_node_tests(case, tmp_path):
    ((inputs, expected),) = case.data_sets
    names = [info.name for info in case.model.graph.input]
    assert_same(lstmconv.run(case.model, dict(zip(names, inputs))).values(), expected)
    assert_same(LiteRt(converted(case.model, tmp_path / "m.tflite"))(*inputs), expected)
    assert_same(OnnxRuntime(converted(case.model, tmp_path / "m.onnx"))(*inputs), expected)
