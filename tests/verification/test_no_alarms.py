"""No right conversion fails, whatever its scales, and however unstable its cells."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import F32, constant
from lstmconv.ops import Lstm
from tests.regressions.support import FILES
from tests.support import normal, onnx_file
from tests.verification.models import BATCH, TIME, cell, model_of, tagger, tensor, weights, written


def number(rng, low, high):
    return float(rng.choice([-1, 1]) * 10 ** rng.uniform(low, high))


def dense(x, rng):
    units = int(rng.integers(1, 40))
    bias = constant(rng.normal(size=units) * number(rng, -2, 1), F32)
    return ops.dense(x, weights(rng.integers(99), units, x.shape[-1]), bias)


def lstm(x, rng, gain=0.4):
    operands = cell(x, int(rng.integers(2, 24)), rng.integers(99), gain)
    return Lstm(reverse=bool(rng.integers(2))).on(operands)[0]


STEPS = [
    dense,
    dense,
    lstm,
    lambda x, rng: ops.add(x, number(rng, -2, 5)),
    lambda x, rng: ops.mul(x, number(rng, -6, 3)),
    lambda x, rng: ops.Unary(str(rng.choice(["sigmoid", "tanh", "gelu", "elu", "softplus"])))(x),
    lambda x, rng: ops.Clip(-abs(number(rng, -1, 2)), abs(number(rng, -1, 2)))(x),
    lambda x, rng: ops.relu(x),
    lambda x, rng: ops.Softmax(2)(x),
    lambda x, rng: ops.sub(x, ops.reduce("mean", x, [2], keep=True)),
    lambda x, rng: ops.mul(x, ops.sigmoid(x)),
]


def random_graph(rng):
    x = y = tensor(TIME, BATCH, 3) if rng.integers(2) else tensor(10, 2, 3)
    for index in rng.integers(len(STEPS), size=rng.integers(2, 7)):
        y = STEPS[index](y, rng)
    return model_of({"x": x}, {"y": y})


def unstable_layer(rng):
    x = tensor(TIME, BATCH, 3)
    y = lstm(x, rng, gain=rng.uniform(1, 4))
    return model_of({"x": x}, {"y": dense(y, rng) if rng.integers(2) else y})


@pytest.mark.parametrize("make", [random_graph, unstable_layer])
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled
def test_a_right_conversion_passes(make, seed, tmp_path):
    rng = np.random.default_rng(seed)
    source = written(make(rng), tmp_path / "source.onnx")
    form = str(rng.choice(["auto", "loop"]))
    result = lstmconv.convert(source, tmp_path / "m.tflite", lstm=form, seed=seed)
    assert result.verification.verdict == "equivalent"


def test_a_fourier_transform_that_onnxruntime_computes_inexactly(tmp_path):
    graph = """(float[1, 3200, 1] x) => (float[1, 18, 201, 2] y) {
        y = STFT(x, step, window, length) }"""
    window = np.hanning(400).astype(np.float32)
    source = onnx_file(tmp_path / "m.onnx", graph, step=160, window=window, length=400)
    found = lstmconv.convert(source, tmp_path / "m.tflite").verification
    assert found.verdict == "equivalent"
    assert "reference-noisy" in {note.code for note in found.diagnostics}
    wrong = onnx_file(tmp_path / "w.onnx", graph, step=160, window=window * 1.001, length=400)
    lstmconv.convert(wrong, tmp_path / "w.tflite", verify=False)
    assert lstmconv.verify(source, tmp_path / "w.tflite").verdict == "different"


@pytest.mark.parametrize("seed", range(4))
def test_a_phase_that_lands_exactly_on_pi(seed, tmp_path):
    found = lstmconv.convert(FILES / "phase_wrap/m.onnx", tmp_path / "m.tflite", seed=seed)
    assert found.verification.verdict == "equivalent"


@pytest.mark.parametrize("form", ["auto", "loop"])
def test_a_cell_that_saturates_before_its_clip_is_only_rounded(form, tmp_path):
    source = written(tagger(40, 1, gain=0.2, cell_clip=10), tmp_path / "source.tflite")
    options = {"quantize": "int8", "calibration": normal(50, 40, 1, 3), "lstm": form}
    found = lstmconv.convert(source, tmp_path / "m.tflite", **options).verification
    assert found.verdict == "within-bound" and found.regions is not None


def test_an_integer_lstm_that_stores_its_product_in_another_scale(tmp_path):
    source = FILES / "int8_product_scale/m.tflite"
    found = lstmconv.convert(source, tmp_path / "m.onnx", state="reset").verification
    assert found.snr_db > 25
