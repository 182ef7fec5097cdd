"""Cells in ordinary integer operators, on TFLite Micro."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.formats.tflite.decoder import decode
from lstmconv.ir import F32, I8, I16, I32, TensorType, Value, constant
from lstmconv.ops.quantization import real_values
from lstmconv.ops.recurrent.features import Feature, features
from tests.passes.quantize.cells import integer_cell, random_feeds
from tests.passes.quantize.support import micro, model_of, ort, real, snr, stored, written
from tests.support import FIXTURES, needs_micro, normal

GESTURES, CALIBRATION = FIXTURES / "gestures.onnx", FIXTURES / "gestures_calibration.npz"
WINDOWS = np.load(FIXTURES / "gestures_test.npz")["x"].astype(F32)[:30, None]


def subgraphs(path):
    return decode(memoryview(path.read_bytes())).subgraphs


def all_operators(path):
    return [operator.name for graph in subgraphs(path) for operator in graph.operators]


def tensor_types(path):
    return {t.type for graph in subgraphs(path) for t in graph.tensors if 0 not in t.shape}


def for_micro(source, path, calibration, **options):
    defaults = {"quantize": "int8", "profile": "micro", "verify": False}
    return lstmconv.convert(source, path, calibration=calibration, **defaults | options)


def layer(op, x, units, **operands):
    def gates(*shape, seed):
        drawn = (normal(*shape, seed=seed + k, scale=0.2) for k in range(len(op.gates)))
        return tuple(map(constant, drawn))

    sizes = (units, x.shape[-1]), (units, units), (units,)
    parameters = (gates(*shape, seed=10 * k) for k, shape in enumerate(sizes))
    return op.on(ops.Operands(x, *parameters, **operands))


def keyword_spotter(tmp_path):
    x = Value(TensorType(F32, (1, 49, 10)))
    _, h = layer(ops.Gru(time_major=False), x, 32, reset_bias=constant(normal(32, scale=0.2)))
    y = ops.dense(h, constant(normal(4, 32)))
    return written(model_of({"x": x}, {"y": y}), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("precision", "most_bytes", "most_arena", "least_snr"),
    [("int8", 14_000, 10_000, 28), ("int16x8", 14_000, 12_000, 35), (None, 22_000, 16_000, 100)],
)
@needs_micro
def test_gru_is_a_small_loop(precision, most_bytes, most_arena, least_snr, tmp_path):
    source, path = keyword_spotter(tmp_path), tmp_path / "m.tflite"
    options = {"float_io": True} if precision else {}
    samples = normal(40, 49, 10) if precision else None
    result = for_micro(source, path, samples, quantize=precision, verify=True, **options)
    assert path.stat().st_size <= most_bytes
    assert result.verification.arena_bytes <= most_arena
    assert "DYNAMIC_UPDATE_SLICE" not in all_operators(path)
    inside = {tensor.type for graph in subgraphs(path)[1:] for tensor in graph.tensors}
    assert ("FLOAT32" in inside) == (precision is None)
    ours, theirs = (
        np.array([run({"x": x})["y"] for x in normal(8, 1, 49, 10, seed=1)])
        for run in (micro(path), ort(source))
    )
    assert snr(theirs, ours) > least_snr


HARD = ops.Activation("hard_sigmoid", 0.2, 0.5)
CELLS = {
    "GRU": ops.Gru(reset_after=False),
    "backward GRU": ops.Gru(reverse=True),
    "RNN": ops.Rnn(candidate=ops.RELU),
    "hard LSTM": ops.Lstm(gate=HARD),
    "clipped LSTM": ops.Lstm(gate_clip=1.5),
}


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_other_cells_are_integer_loops(name, has_lengths, precision, tmp_path):
    inputs = {"x": Value(TensorType(F32, (6, 2, 5))), "h": Value(TensorType(F32, (2, 8)))}
    samples = {"x": normal(30, 6, 2, 5), "h": normal(30, 2, 8, scale=0.3)}
    if has_lengths:
        inputs["lengths"] = Value(TensorType(I32, (2,)))
        samples["lengths"] = np.random.default_rng(0).integers(1, 7, (30, 2), I32)
    results = layer(CELLS[name], units=8, **inputs)
    source = written(model_of(inputs, dict(zip(("y", "hn", "cn"), results))), tmp_path / "m.onnx")
    result = for_micro(source, path := tmp_path / "m.tflite", samples, quantize=precision)
    assert all_operators(path).count("WHILE") == 1
    assert "FLOAT32" not in tensor_types(path)
    feeds = {name: each[3] for name, each in samples.items()}
    given = {p.name: stored(p, feeds[p.name]) if p.scale else feeds[p.name] for p in result.inputs}
    got, expected = micro(path)(given), ort(source)(feeds)
    for port in result.outputs:
        assert snr(expected[port.name], real(port, got[port.name])) > 28, port.name


def test_loop_that_is_no_cell_computes_in_integers_too(tmp_path):
    x, counter = Value(TensorType(F32, (7, 1, 6))), ops.new_counter()

    def step(state):
        level = ops.add(ops.mul(state[0], 0.8), ops.pick(x, 0, counter.dim))
        return level, ops.tanh(ops.dense(level, constant(normal(3, 6, scale=0.3))))

    _, y = ops.loop(counter, 7, [ops.zeros((1, 6), F32)], step)
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "m.onnx")
    samples = normal(20, 7, 1, 6)
    result = for_micro(source, path := tmp_path / "m.tflite", samples)
    assert "FLOAT32" not in tensor_types(path)
    got = micro(path)({"x": stored(result.inputs[0], samples[0])})["y"]
    assert snr(ort(source)({"x": samples[0]})["y"], real(result.outputs[0], got)) > 28


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
@pytest.mark.parametrize("steps", [1, 6])
def test_stream_does_not_rest_on_the_operator_and_loses_under_3_db(steps, precision, tmp_path):
    source = ort(GESTURES)
    expected = np.array([source({"x": x})["logits"] for x in WINDOWS])
    decibels = {}
    for profile in ("micro", "ethos-u"):
        path = tmp_path / f"{profile}.tflite"
        options = {"stream": steps, "state": "carry", "float_io": True, "quantize": precision}
        calibration = np.load(CALIBRATION)["x"][:20]
        for_micro(GESTURES, path, calibration, profile=profile, **options)
        assert any("LSTM" in name for name in all_operators(path)) == (profile == "ethos-u")
        got, run = [], micro(path)
        for window in WINDOWS:
            run.reset()
            got += [run({"x": x})["logits"] for x in np.split(window, 24 // steps, 1)][-1:]
        decibels[profile] = snr(expected, np.array(got))
    assert decibels["micro"] > max(decibels["ethos-u"] - 3, 25)


def test_state_keeps_its_types_and_fused_is_refused(tmp_path):
    result = for_micro(GESTURES, tmp_path / "m.tflite", WINDOWS[:4], state="explicit")
    assert [port.dtype for port in result.inputs] == ["int8", "int8", "int16"]
    assert any("CMSIS-NN" in note for note in result.notes)
    with pytest.raises(lstmconv.UnsupportedError, match="CMSIS-NN"):
        for_micro(GESTURES, tmp_path / "m.tflite", WINDOWS[:4], state="explicit", lstm="fused")


@pytest.mark.parametrize("dtype", [I8, I16])
def test_integer_source_with_state_stays_in_integers(dtype, thorough, tmp_path):
    for seed in range(40 if thorough else 8):
        rng = np.random.default_rng(seed)
        model = integer_cell(rng, dtype)
        path = written(model, tmp_path / "m.tflite", profile="micro")
        assert not any("LSTM" in name for name in all_operators(path))
        has_norm = Feature.LAYER_NORM in features(model.graph.nodes[0])
        assert ("FLOAT32" in tensor_types(path)) == has_norm  # which has no integer loop
        if has_norm:
            continue
        feeds = random_feeds(rng, model)
        expected, got = Executor(model)(feeds), micro(path)(feeds)
        for port, value in zip(model.outputs, model.output_values):
            pair = (real_values(x[port.name], value.type.quantization) for x in (expected, got))
            assert snr(*pair) > 35, f"seed {seed}, {port.name}"


def test_inspect_shows_the_loop(tmp_path):
    source = written(integer_cell(np.random.default_rng(0), I8, False), tmp_path / "m.tflite")
    forms = {each.profile: each.layers for each in lstmconv.inspect(source).targets}
    assert (forms["micro"], forms["ethos-u"]) == ({"lstm0": "loop"}, {"lstm0": "fused"})


def test_result_is_not_requantized_for_a_join(tmp_path):
    x = Value(TensorType(F32, (4, 1, 5)))
    parts = [layer(ops.Gru(reverse=reverse), x, 6)[0] for reverse in (False, True)]
    joined = ops.concat([ops.dense(x, constant(normal(3, 5, scale=s))) for s in (1, 2)], 2)
    outputs = {"y": ops.concat(parts, 2), "z": joined}
    source = written(model_of({"x": x}, outputs), tmp_path / "m.onnx")
    for_micro(source, path := tmp_path / "m.tflite", normal(12, 4, 1, 5))
    assert "QUANTIZE" not in [operator.name for operator in subgraphs(path)[0].operators]


def test_padding_is_zeroed_in_integers(tmp_path):
    inputs = {"x": Value(TensorType(F32, (6, 1, 5))), "lengths": Value(TensorType(I32, (1,)))}
    y, h, _ = layer(ops.Lstm(), units=8, **inputs)
    source = written(model_of(inputs, {"y": y, "h": h}), tmp_path / "m.onnx")
    samples = {"x": normal(12, 6, 1, 5), "lengths": np.arange(12, dtype=I32)[:, None] % 6 + 1}
    for_micro(source, path := tmp_path / "m.tflite", samples, verify=True)
    assert "FLOAT32" not in tensor_types(path)


@pytest.mark.parametrize(("profile", "form"), [("micro", "loop"), ("litert", "unrolled")])
def test_cell_inside_a_loop_computes_in_integers(profile, form, tmp_path):
    x, counter = Value(TensorType(F32, (2, 3, 1, 4))), ops.new_counter()

    def step(state):
        level = ops.tanh(ops.add(state[0], ops.pick(x, 0, counter.dim)))
        return level, layer(ops.Gru(), level, 4)[1]

    _, y = ops.loop(counter, 2, [ops.zeros((3, 1, 4), F32)], step)
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "m.onnx")
    result = for_micro(source, tmp_path / "m.tflite", normal(4, 2, 3, 1, 4), profile=profile)
    assert [(each.layer, each.form, each.precision) for each in result.plan] == [
        ("gru0", form, "int8")
    ]
    assert "FLOAT32" not in tensor_types(result.files[0])
