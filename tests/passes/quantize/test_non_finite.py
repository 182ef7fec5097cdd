"""A test for NaN or infinity sees what it sees in the source, or quantizing is refused."""

import numpy as np
import pytest

import lstmconv
from tests.support import LiteRt, Micro, OnnxRuntime, converted, normal, onnx_file

CONSTANTS = {
    "zero": np.float32(0), "half": np.float32(0.5), "mask": np.float32(-np.inf),
    "weights": normal(8, 8, scale=0.3), "hidden": np.tri(8, dtype=bool),
}  # fmt: skip
READINGS = normal(8, 8)
READINGS[0, :3], READINGS[5, 1] = (np.nan, np.inf, -np.inf), 0
TARGETS = {
    "onnxruntime": ("m.onnx", {}, OnnxRuntime),
    "LiteRT": ("m.tflite", {}, LiteRt),
    "Micro": ("m.tflite", {"profile": "micro"}, Micro),
}
each_target = pytest.mark.parametrize("target", TARGETS)
each_precision = pytest.mark.parametrize("precision", ["int8", "int16x8"])
CLEANED = """nan = IsNaN(v) inf = IsInf(v) bad = Or(nan, inf) clean = Where(bad, zero, v)
    bounded = Tanh(clean) y = MatMul(bounded, weights)"""
LOOP = """trips = Constant<value_int=2>() go = Less(zero, half)
    v = Loop(trips, go, x) <body = step (int64 i, bool on, float[8,8] a)
        => (bool still, float[8,8] b) { still = Identity(on) b = Mul(a, half) }>"""


def model(folder, body):
    text = f"(float[8,8] x) => (bool[8,8] bad, float[8,8] y) {{ {body} }}"
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return onnx_file(folder / "source.onnx", text, **used)


def assert_same_test(source, target, x, **options):
    name, profile, start = TARGETS[target]
    if options["quantize"] != "dynamic":
        options["calibration"] = [{"x": normal(8, 8, seed=k)} for k in range(8)]
    path = converted(source, source.with_name(name), **profile, **options)
    (bad, y), (expected, reals) = start(path)(x), OnnxRuntime(source)(x)
    assert expected.any()
    np.testing.assert_array_equal(bad, expected)
    if y.dtype.kind == "f":
        np.testing.assert_allclose(y, reals, atol=0.1)


@each_target
@each_precision
@pytest.mark.parametrize("float_io", [False, True])
@pytest.mark.parametrize(
    "body",
    ["v = Identity(x)", "a = Mul(x, half) v = Add(a, half)", "a = Add(x, x) v = Log(a)", LOOP],
)
def test_what_leads_to_a_test_stays_in_floats(body, float_io, precision, target, tmp_path):
    source = model(tmp_path, f"{body} {CLEANED}")
    assert_same_test(source, target, READINGS, quantize=precision, float_io=float_io)


@each_target
@each_precision
def test_a_row_that_is_wholly_masked_is_still_found(precision, target, tmp_path):
    body = """scores = MatMul(x, weights) m = Where(hidden, mask, zero) sum = Add(scores, m)
        v = Softmax(sum) bad = IsNaN(v) y = Where(bad, zero, v)"""
    assert_same_test(model(tmp_path, body), target, normal(8, 8), quantize=precision, float_io=True)


@each_target
@each_precision
def test_a_layer_before_a_test_is_refused_and_the_hint_works(precision, target, tmp_path):
    source = model(tmp_path, f"v = MatMul(x, weights) {CLEANED}")
    with pytest.raises(lstmconv.UnsupportedError, match=r"(?s)holds no NaN.*dynamic"):
        assert_same_test(source, target, READINGS, quantize=precision, float_io=True)
    assert_same_test(source, target, READINGS, quantize="dynamic")


def test_a_state_that_is_tested_is_a_float_on_both_sides(tmp_path):
    text = """(float[3,1,8] x, float[1,1,2] h) => (float[1,1,2] h_out) {
        bad = IsNaN(h) start = Where(bad, zero, h)
        "", h_out = GRU<hidden_size=2>(x, w, r, "", "", start) }"""
    weights = {"w": normal(1, 6, 8), "r": normal(1, 6, 2), "zero": np.float32(0)}
    source = onnx_file(tmp_path / "source.onnx", text, **weights)
    samples = [{"x": normal(3, 1, 8, seed=k), "h": normal(1, 1, 2)} for k in range(4)]
    options = {"quantize": "int8", "calibration": samples, "state_pairs": {"h": "h_out"}}
    result = lstmconv.convert(source, tmp_path / "m.tflite", verify=False, **options)
    assert result.inputs[1].dtype == result.outputs[0].dtype == "float32"


@pytest.mark.parametrize(("body", "is_safe"), [("a = Tanh(x)", True), ("a = Sqrt(x)", False)])
def test_behind_integer_inputs_only_a_nan_that_the_model_makes_matters(body, is_safe, tmp_path):
    source = model(tmp_path, f"{body} v = MatMul(a, weights) {CLEANED}")
    options = {"quantize": "int8", "calibration": [{"x": np.abs(normal(8, 8))}]}
    if is_safe:
        converted(source, tmp_path / "m.tflite", **options)
    else:
        with pytest.raises(lstmconv.UnsupportedError, match="holds no NaN"):
            converted(source, tmp_path / "m.tflite", **options)
