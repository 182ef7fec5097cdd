"""NaN and infinity reach the operators that test for them, on each real runtime."""

import numpy as np
import pytest

import lstmconv
from tests.formats.nnapi.graphs import Android
from tests.support import LiteRt, Micro, OnnxRuntime, converted, normal, onnx_file, operators

LARGEST = np.finfo("f").max
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, -2, 0.5, LARGEST, -LARGEST], "f")
X, Y = np.meshgrid(SPECIAL, SPECIAL)
CONSTANTS = {
    "low": np.float32(-5), "high": np.float32(5), "half": np.float32(0.5), "axes": [1],
    "diagonal": np.full((1, 3), 0.75, "f"), "bias": normal(3), "column": [64, 1],
    "cube": [8, 4, 2], "filters": np.full((4, 1, 2), 0.25, "f"), "lowest": -LARGEST,
    "mask": np.float32(-np.inf), "hundred": np.float32(100), "tiny": np.float32(-0.01),
}  # fmt: skip
STEPS = {
    **{kind: f"v = {kind}(x, y)" for kind in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{
        kind: f"v = {kind}(x)"
        for kind in ("Log", "Exp", "Sqrt", "Relu", "Sign", "Erf", "Softplus", "Reciprocal", "Tanh")
    },
    "Clip": "v = Clip(x, low, high)",
    "an upper bound": "v = Min(x, high)",
    "a chain": "a = Div(x, y) b = Mul(a, half) c = Add(b, low) d = Abs(c) v = Log(d)",
    "a difference of quotients": "a = Div(half, x) b = Div(high, y) v = Sub(a, b)",
    "a sum and its ReLU": "a = Add(x, y) v = Relu(a)",
    "a dense layer": "a = Reshape(x, column) b = Gemm(a, diagonal, bias) v = Relu(b)",
    "a pool": """a = Reshape(x, cube) b = AveragePool<kernel_shape=[2], strides=[2]>(a)
        v = Flatten(b)""",
    "a convolution": "a = Reshape(x, cube) b = Conv<group=4>(a, filters) v = Flatten(b)",
    "a sum": "a = Mul(x, half) v = ReduceSum(a, axes)",
    "a loop": """trips = Constant<value_int=2>() go = Less(low, high)
        v = Loop(trips, go, x) <body = step (int64 i, bool on, float[8,8] a)
            => (bool still, float[8,8] b) { still = Identity(on) b = Div(a, y) }>""",
}
RUNTIMES = {
    "onnxruntime": ("out.onnx", {}, OnnxRuntime),
    "XNNPACK": ("out.tflite", {}, LiteRt),
    "LiteRT's kernels": ("out.tflite", {}, lambda path: LiteRt(path, delegate=False)),
    "Micro": ("out.tflite", {"profile": "micro"}, Micro),
    "Android": ("out.nnapi.json", {}, Android),
}
each_runtime = pytest.mark.parametrize("runtime", RUNTIMES)


def model(folder, body, dtype="bool"):
    text = f"(float[8,8] x, float[8,8] y) => ({dtype}[?,?] z) {{ {body} }}"
    used = {name: value for name, value in CONSTANTS.items() if name in body}
    return onnx_file(folder / "m.onnx", text, **used)


def assert_agree(source, runtime, x=X, y=Y):
    name, options, start = RUNTIMES[runtime]
    (got,) = start(converted(source, source.with_name(name), **options))(x, y)
    np.testing.assert_allclose(got, OnnxRuntime(source)(x, y)[0], rtol=1e-5, atol=1e-6)


@each_runtime
@pytest.mark.parametrize("test", ["IsNaN", "IsInf"])
@pytest.mark.parametrize("name", STEPS)
def test_a_test_sees_what_it_sees_in_the_source(name, test, runtime, tmp_path):
    assert_agree(model(tmp_path, f"{STEPS[name]} z = {test}(v)"), runtime)


@each_runtime
def test_nan_fails_an_ordinary_comparison(runtime, tmp_path):
    assert_agree(model(tmp_path, "v = Log(x) z = Greater(v, low)"), runtime)


@each_runtime
@pytest.mark.parametrize("fill", [-np.inf, -LARGEST])
def test_a_row_that_is_wholly_masked_is_nan_only_if_the_mask_is_infinite(fill, runtime, tmp_path):
    text = """(float[8,8] x, float[8,8] y) => (float[8,8] z) {
        scores = MatMul(x, x) hidden = Less(y, zero) mask = Where(hidden, fill, zero)
        sum = Add(scores, mask) weights = Softmax(sum) lost = IsNaN(weights)
        z = Where(lost, zero, weights) }"""
    source = onnx_file(tmp_path / "m.onnx", text, fill=np.float32(fill), zero=np.float32(0))
    assert_agree(source, runtime, normal(8, 8), normal(8, 8) - np.arange(8, dtype="f")[:, None])


@each_runtime
def test_the_logarithm_of_infinity_does_not_pass_for_a_result(runtime, tmp_path):
    source = model(tmp_path, "a = Add(x, half) z = Log(a)", "float")
    assert_agree(source, runtime, np.where(np.abs(X) == LARGEST, 1, X))


UNTESTED = {
    "a mask that is an output": "hidden = Less(y, low) m = Where(hidden, mask, half) z = Add(m, y)",
    "the logarithm of a pole, before a layer": """a = Div(high, x) b = Abs(a) c = Log(b)
        d = Clip(c, low, hundred) z = MatMul(d, y)""",
    "a small power of a pole": "a = Div(high, x) b = Abs(a) z = Pow(b, tiny)",
    "a maximum of masks": """a = Less(y, half) b = Where(a, mask, y) c = Min(b, mask)
        z = ReduceMax(c, axes)""",
    "two masks of the lowest float": """a = Less(x, high) b = Less(y, half)
        c = Where(a, lowest, half) d = Where(b, lowest, half) e = Add(c, d) f = Add(e, y)
        z = Softmax(f)""",
}


@each_runtime
@pytest.mark.parametrize("name", UNTESTED)
def test_the_largest_float_does_not_stand_in_for_an_infinity(name, runtime, tmp_path):
    x, y = np.eye(8, dtype="f"), np.float32(np.arange(64).reshape(8, 8) % 5 * 8 - 16)
    assert_agree(model(tmp_path, UNTESTED[name], "float"), runtime, x, y)


@pytest.mark.parametrize("exponent", [0.3, -0.3, -0.5, 1.5, None])
def test_powers_are_those_of_c_on_micro(exponent, tmp_path):
    body = "z = Pow(x, p)" if exponent else "z = Pow(x, y)"
    text = f"(float[9,9] x, float[9,9] y) => (float[9,9] z) {{ {body} }}"
    source = onnx_file(tmp_path / "m.onnx", text, p=np.float32(exponent or 0))
    numbers = np.array([np.nan, np.inf, -np.inf, 0, -2, 0.5, 1, -1, 3], "f")
    assert_agree(source, "Micro", *np.meshgrid(numbers, numbers))


@each_runtime
@pytest.mark.parametrize(
    "body",
    [
        "a = Reshape(x, cube) b = MaxPool<kernel_shape=[2]>(a) v = Flatten(b)",
        "a = ReduceMin(x, axes) v = Abs(a)",
    ],
)
def test_a_test_of_a_maximum_for_nan_is_refused(body, runtime, tmp_path):
    """Whether onnxruntime or LiteRT keeps the NaN depends on its place among the numbers."""
    with pytest.raises(lstmconv.UnsupportedError, match="tested for NaN"):
        assert_agree(model(tmp_path, f"{body} z = IsNaN(v)"), runtime)


@each_runtime
def test_a_quotient_by_a_maximum_may_be_tested(runtime, tmp_path):
    source = model(tmp_path, "a = ReduceMax(x, axes) v = Div(x, a) z = IsNaN(v)")
    assert_agree(source, runtime, np.tri(8, k=-1, dtype="f"))


@pytest.mark.parametrize("runtime", ["XNNPACK", "Micro"])
def test_float16_overflows_where_it_is_computed_in_float32(runtime, tmp_path):
    source = model(tmp_path, "a = Cast<to=10>(x) b = Cast<to=1>(a) z = IsInf(b)")
    x = np.resize(np.array([65519, 65520, -7e4, 1, np.nan, np.inf], "f"), (8, 8))
    name, options, start = RUNTIMES[runtime]
    (got,) = start(converted(source, tmp_path / name, **options))(x, Y)
    np.testing.assert_array_equal(got, np.abs(x) >= 65520)


def test_only_what_may_lose_the_tested_value_is_changed(tmp_path):
    body = """a = Mul(x, y) b = Tanh(a) c = Add(b, half) bad = IsInf(c) d = Div(x, y)
        z = Where(bad, half, d)"""
    written = operators(converted(model(tmp_path, body, "float"), tmp_path / "m.tflite"))
    assert "LEAKY_RELU" not in written


def test_given_inputs_may_hold_nan_where_the_source_replaces_it(tmp_path):
    source = model(tmp_path, "v = Log(x) bad = IsNaN(v) z = Where(bad, half, v)", "float")
    inputs = {"x": np.where(np.eye(8), np.nan, 2), "y": np.ones((8, 8))}
    found = lstmconv.convert(source, tmp_path / "m.tflite", inputs=inputs).verification
    assert found.verdict == "equivalent"


def test_given_inputs_may_not_hold_nan_that_reaches_the_outputs(tmp_path):
    source, inputs = model(tmp_path, "z = Add(x, y)", "float"), {"x": X, "y": Y}
    with pytest.raises(lstmconv.UsageError, match="NaN"):
        lstmconv.convert(source, tmp_path / "m.tflite", inputs=inputs)
