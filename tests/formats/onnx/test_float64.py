"""onnxruntime runs what is written for a float64 model, to the digits of float64."""

import math

import numpy as np
import pytest

import lstmconv
from tests.support import LiteRt, OnnxRuntime, converted, normal, onnx_file, operators

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FORMS = {
    "a grouped convolution": "y = Conv<group=2, strides=[2], dilations=[2], pads=[3,1]>(x, w, b)",
    "a transposed convolution": "y = ConvTranspose<strides=[2]>(x, w)",
    "an average pool": "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
    "a swish": "s = Sigmoid(x) y = Mul(x, s)",
    "a dense layer and its ReLU": "f = Flatten(x) g = Gemm(f, m) y = Relu(g)",
}


def layer(folder, kind):
    rows = 4 * GATES[kind]
    text = f"(double[T,2,3] x) => (double[T,1,2,4] y) {{ y = {kind}<hidden_size=4>(x, w, r) }}"
    weights = {"w": normal(1, rows, 3).astype("d"), "r": normal(1, rows, 4).astype("d")}
    return onnx_file(folder / "m.onnx", text, **weights)


def assert_runs_exactly(source, path, x):
    (got,) = OnnxRuntime(path)(x)
    np.testing.assert_allclose(got, lstmconv.run(source, {"x": x})["y"], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("kind", GATES)
def test_a_recurrent_layer_becomes_a_loop(kind, tmp_path):
    source = layer(tmp_path, kind)
    result = lstmconv.convert(source, tmp_path / "out.onnx")
    assert [(each.form, each.precision) for each in result.plan] == [("loop", "float64")]
    assert_runs_exactly(source, result.files[0], normal(5, 2, 3).astype("d"))


def test_the_standard_operator_is_written_when_asked_for(tmp_path):
    result = lstmconv.convert(layer(tmp_path, "LSTM"), tmp_path / "out.onnx", lstm="fused")
    assert "LSTM" in operators(result.files[0])
    assert "runtime-needed" in {note.code for note in result.diagnostics}


@pytest.mark.parametrize("name", FORMS)
def test_other_layers_run(name, tmp_path):
    shape = "?,?" if "Gemm" in FORMS[name] else "?,?,?"
    length = 9 if "Gemm" in FORMS[name] else "T"
    text = f"(double[2,4,{length}] x) => (double[{shape}] y) {{ {FORMS[name]} }}"
    shapes = {"w": (4, 2, 3), "b": (4,), "m": (36, 2)}
    source = onnx_file(
        tmp_path / "m.onnx", text, **{k: normal(*v).astype("d") for k, v in shapes.items()}
    )
    assert_runs_exactly(
        source, converted(source, tmp_path / "out.onnx"), normal(2, 4, 9).astype("d")
    )


@pytest.mark.parametrize("kind", ["Erf", "Gelu", "Atan", "Asin"])
def test_functions_keep_their_digits(kind, tmp_path):
    text = f"(double[400] x) => (double[400] y) {{ y = {kind}(x) }}"
    source = onnx_file(tmp_path / "m.onnx", text, opset=20)
    x = np.linspace(-1, 1, 400) ** 3 * (1 if kind == "Asin" else 9)
    assert_runs_exactly(source, converted(source, tmp_path / "out.onnx", opset=20), x)


@pytest.mark.parametrize("delegate", [True, False])
def test_erf_keeps_the_digits_of_a_small_float32(delegate, tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[400] x) => (float[400] y) { y = Erf(x) }")
    x = np.geomspace(1e-20, 1e20, 400, dtype="f") * np.resize([1, -1], 400)
    (got,) = LiteRt(converted(source, tmp_path / "m.tflite"), delegate)(x)
    np.testing.assert_allclose(got, [*map(math.erf, x)], rtol=1e-6)


def test_nnapi_computes_float64_in_float32_only_when_asked(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(double[4] x) => (double[4] y) { y = Tanh(x) }")
    with pytest.raises(lstmconv.UnsupportedError, match="quantize='float32'"):
        converted(source, tmp_path / "m.nnapi.json")
    converted(source, tmp_path / "m.nnapi.json", quantize="float32")
