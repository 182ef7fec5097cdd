"""`--quantize dynamic` to ONNX, on onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import lstmconv
from tests.support import OnnxRuntime, converted, normal, onnx_file, operators, runtime

HYBRID, UNITS = "DynamicQuantizeLSTM", 64


def lstm(folder, attributes="", more="", directions=1, units=UNITS, spread=1, steps=10):
    """`spread` makes one row of each matrix that much larger."""
    weights = {
        name: normal(directions, 4 * units, width, scale=0.1, seed=seed)
        for seed, (name, width) in enumerate({"w": 51, "r": units}.items())
    }
    for matrix in weights.values():
        matrix[:, 3] *= spread
    weights |= {"b": normal(directions, 8 * units), "p": normal(directions, 3 * units)}
    weights |= {"n": np.int32([10, 4]), "s": normal(directions, 2, units, scale=0.5)}
    text = f"""(float[{steps},2,51] x) => (float[?,?,?,?] y, float[?,?,?] h, float[?,?,?] c) {{
        y, h, c = LSTM<hidden_size={units} {attributes}>(x, w, r {more}) }}"""
    return onnx_file(folder / "m.onnx", text, **weights)


def dense(folder, weights, shape="8,?", times=1):
    steps = " ".join(f"p{k} = MatMul(x{k}, w) x{k + 1} = Add(p{k}, b)" for k in range(times))
    text = f"(float[{shape}] x0) => (float[{shape}] x{times}) {{ {steps} }}"
    text = text.replace("?", str(len(weights)), 1)
    return onnx_file(folder / "m.onnx", text, w=weights, b=normal(weights.shape[1]))


def dynamic(source, **options):
    return converted(source, source.with_name("dynamic.onnx"), quantize="dynamic", **options)


def snr(source, path, x):
    pairs = zip(OnnxRuntime(source)(x), runtime(path)(x), strict=True)
    return min(10 * np.log10(np.square(a).sum() / np.square(a - b).sum()) for a, b in pairs)


def after_loading(path):
    """The operators that onnxruntime runs on each call."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized := path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(str(path), options)
    return operators(optimized)


def stored_types(path):
    tensors = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return {array.dtype.name for array in tensors if array.size > 2000}


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"spread": 6},
        {"attributes": ', direction="reverse", clip=2.0', "more": ", b"},
        {"attributes": ', direction="bidirectional"', "more": ", b, n, s, s, p", "directions": 2},
        {"attributes": ', direction="bidirectional"', "directions": 2, "spread": 6},
        {"attributes": ', activations=["HardSigmoid", "Tanh", "Relu"]'},
    ],
    ids=["plain", "a scale for each row", "reverse", "every input", "pair by rows", "activations"],
)
def test_a_large_lstm_is_onnxruntimes_hybrid_operator(variant, tmp_path):
    path = dynamic(source := lstm(tmp_path, **variant))
    assert operators(path).count(HYBRID) == 1 and stored_types(path) == {"int8"}
    assert snr(source, path, normal(10, 2, 51)) > 33
    again = converted(path, tmp_path / "again.onnx")
    assert operators(again).count(HYBRID) == 1 and stored_types(again) == {"int8"}


def test_an_lstm_does_not_saturate_and_loads_with_the_precise_kernels_too(tmp_path):
    options, x = onnxruntime.SessionOptions(), normal(10, 2, 51) + 9
    options.add_session_config_entry("session.x64quantprecision", "1")
    path = dynamic(lstm(tmp_path))
    precise = onnxruntime.InferenceSession(str(path), options).run(None, {"x": x})
    np.testing.assert_allclose(
        OnnxRuntime(path)(x)[0], lstmconv.run(path, {"x": x})["y"], atol=1e-5
    )
    np.testing.assert_allclose(OnnxRuntime(path)(x)[0], precise[0], atol=0.01)


def test_it_is_verified_and_the_note_gives_the_standard_form(tmp_path):
    result = lstmconv.convert(lstm(tmp_path), tmp_path / "out.onnx", quantize="dynamic")
    assert result.verification.verdict == "within-bound"
    assert any(f"without_ops=['{HYBRID}']" in note for note in result.notes)


@pytest.mark.parametrize(
    ("units", "options"), [(32, {}), (UNITS, {"without_ops": [HYBRID]}), (UNITS, {"opset": 10})]
)
def test_the_standard_form_expands_its_weights_only_once(units, options, tmp_path):
    path = dynamic(source := lstm(tmp_path, units=units), **options)
    assert after_loading(path) == ["LSTM"] and path.stat().st_size < source.stat().st_size / 2
    assert snr(source, path, normal(10, 2, 51)) > 35
    for name in ("again.onnx", "again.tflite"):
        assert converted(path, tmp_path / name).stat().st_size < source.stat().st_size / 2


@pytest.mark.parametrize(
    ("shape", "size", "options", "expected"),
    [
        ("8,?", 128, {}, ["DynamicQuantizeMatMul"]),
        ("2,4,?", 200, {}, ["DynamicQuantizeMatMul"]),
        ("1,?", 128, {}, ["Gemm"]),
        ("8,?", 128, {"without_ops": ["MatMulInteger"]}, ["Gemm"]),
    ],
)
def test_a_dense_layer_is_one_kernel(shape, size, options, expected, tmp_path):
    path = dynamic(source := dense(tmp_path, normal(size, size), shape), **options)
    assert after_loading(path) == expected and stored_types(path) == {"int8"}
    assert not any(node.domain for node in onnx.load(path).graph.node)
    assert snr(source, path, normal(*map(int, shape.replace("?", str(size)).split(",")))) > 35


def test_shared_weights_are_stored_once(tmp_path):
    path = dynamic(source := dense(tmp_path, normal(128, 128), times=4))
    assert operators(path).count("MatMulInteger") == 4
    assert path.stat().st_size < source.stat().st_size / 3


def test_the_largest_products_do_not_saturate(tmp_path):
    """Without VNNI, weights of 127 would give half of these sums."""
    weights = np.repeat(np.sign(normal(1, 200)), 201, 0)
    path = dynamic(source := dense(tmp_path, weights))
    assert stored_types(path) == {"int8"} and snr(source, path, np.ones((8, 201), "f")) > 35


@pytest.mark.parametrize("per_channel", [False, True])
def test_weights_of_a_source_that_could_saturate_become_unsigned(per_channel, tmp_path):
    source, theirs = lstm(tmp_path), tmp_path / "theirs.onnx"
    quantization.quantize_dynamic(source, theirs, per_channel=per_channel)
    path = converted(theirs, tmp_path / "ours.onnx")
    assert HYBRID in operators(path) and stored_types(path) == {"uint8"}
    assert snr(source, path, normal(10, 2, 51)) > 33


def test_no_rows_and_no_steps(tmp_path):
    path = dynamic(dense(tmp_path, normal(200, 200), "N,?"))
    assert OnnxRuntime(path)(normal(0, 200))[0].shape == (0, 200)
    session = OnnxRuntime(path := dynamic(lstm(tmp_path, units=80, steps="T")))
    assert HYBRID in operators(path) and session(normal(3, 2, 51))[2].any()
    assert not any(each.any() for each in session(normal(0, 2, 51))[:2])


@pytest.mark.parametrize("factors", [[2, 3], [[2], [3]], [[1, 2], [3, 4]], [-1, 2], 0])
def test_int8_that_is_cast_and_multiplied_keeps_its_values(factors, tmp_path):
    text = "(float[2,2] x) => (float[2,2] y) { a = Cast<to=1>(w) b = Mul(k, a) y = Add(x, b) }"
    weights = {"w": np.int8([[1, -2], [127, -128]]), "k": np.float32(factors)}
    source, x = onnx_file(tmp_path / "m.onnx", text, **weights), normal(2, 2)
    for name in ("out.onnx", "out.tflite"):
        got = runtime(converted(source, tmp_path / name))(x)
        np.testing.assert_allclose(got, OnnxRuntime(source)(x), 1e-6)
