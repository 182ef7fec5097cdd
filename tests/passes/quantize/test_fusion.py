"""What has an integer kernel becomes that operator alone, and computes what its source does."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import lstmconv
from tests.passes.quantize.support import operators, snr, tflite_graph
from tests.support import LiteRt, converted, normal, onnx_file

SAMPLES = normal(20, 2, 8)
WEIGHTS = {
    "w": normal(8, 8, scale=0.3),
    "row": normal(8, scale=9),
    "half": np.float32(0.5),
    "image": np.int64([1, 1, 2, 8]),
}
POOL = "i = Reshape(x, image) p = MaxPool <kernel_shape = [1, 1], strides = [1, 2]> (i)"


def model(path, body, output="float[?, ?]", **weights):
    return onnx_file(path, f"(float[2, 8] x) => ({output} y) {{ {body} }}", 21, **WEIGHTS | weights)


def computing(path):
    return [name for name in operators(path) if name not in ("RESHAPE", "TRANSPOSE")]


def assert_near(source, target, least_db=25):
    """onnxruntime is no reference here, as its fused Gemm ignores the scale of a bias."""
    (expected,) = ReferenceEvaluator(str(source)).run(None, {"x": SAMPLES[0]})
    assert snr(expected, LiteRt(target)(SAMPLES[0])[0]) > least_db


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = MatMul(x, w) y = Relu(a)", ["FULLY_CONNECTED"]),
        ("a = MatMul(x, w) b = Relu(a) y = Sub(b, a)", ["FULLY_CONNECTED", "RELU", "SUB"]),
        (f"{POOL} r = Relu(p) y = Flatten(r)", ["MAX_POOL_2D"]),
        ("y = Add(x, row)", ["ADD"]),
        ("y = Sub(row, x)", ["SUB"]),
    ],
)
def test_a_calibrated_layer_is_as_few_operators_as_can_be(body, expected, tmp_path):
    source = model(tmp_path / "m.onnx", body)
    target = converted(source, tmp_path / "m.tflite", quantize="int8", calibration=SAMPLES)
    assert [name for name in computing(target) if name != "QUANTIZE"] == expected
    assert lstmconv.verify(source, target, inputs=SAMPLES, min_snr=25).verdict == "within-bound"


def between_pairs(path, body, dtype="int8", zero_point=3, **weights):
    """`body` computes `b` from `a`, which are both quantized."""
    text = f"""xq = QuantizeLinear(x, s, z) a = DequantizeLinear(xq, s, z) {body}
        yq = QuantizeLinear(b, s, z) y = DequantizeLinear(yq, s, z)"""
    step = np.float32(12 / 2 ** np.iinfo(dtype).bits)
    return model(path, text, s=step, z=np.array(zero_point, dtype), **weights)


def test_a_single_number_needs_no_scale_of_its_own(tmp_path):
    source = between_pairs(tmp_path / "m.onnx", "b = Mul(a, half)")
    target = converted(source, tmp_path / "m.tflite")
    assert computing(target) == ["QUANTIZE", "MUL", "DEQUANTIZE"]
    assert_near(source, target)


def test_16_bits_with_a_zero_point_have_no_kernel(tmp_path):
    source = between_pairs(tmp_path / "m.onnx", "b = Tanh(a)", "int16", 900)
    assert_near(source, converted(source, tmp_path / "m.tflite"), 60)


def dense(path, activations, weights, bias_scale=1, per_row=False):
    body = """v = DequantizeLinear <axis = 0> (vq, sv, zv) c = DequantizeLinear(cq, sc)
        b = Gemm <transB = 1> (a, v, c)"""
    middle = {"int8": 0, "uint8": 128}
    scales = np.linspace(0.007, 0.009, 8, dtype="float32") if per_row else np.float32(0.008)
    sc = np.float32(bias_scale * 0.008 * 12 / 256)
    arrays = {
        "vq": (np.round(WEIGHTS["w"] / 0.008).clip(-63, 63) + middle[weights]).astype(weights),
        "sv": scales,
        "zv": np.full(scales.shape, middle[weights], weights),
        "cq": np.round(normal(8) / sc).astype("int32"),
        "sc": sc,
    }
    return between_pairs(path, body, activations, middle[activations] + 3, **arrays)


@pytest.mark.parametrize("bias_scale", [1, 3])
@pytest.mark.parametrize("weights", ["int8", "uint8"])
@pytest.mark.parametrize("activations", ["int8", "uint8"])
def test_a_dense_layer_is_in_integers_with_any_signs(activations, weights, bias_scale, tmp_path):
    source = dense(tmp_path / "m.onnx", activations, weights, bias_scale)
    target = converted(source, tmp_path / "m.tflite")
    assert computing(target) == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert_near(source, target, 35)


def test_uint8_is_fused_for_nnapi(tmp_path):
    target = converted(dense(tmp_path / "m.onnx", "uint8", "uint8"), tmp_path / "m.nnapi.json")
    assert target.read_text().count('"DEQUANTIZE"') == 1


@pytest.mark.parametrize(("profile", "count"), [("litert", 8), ("micro", 1)])
def test_trained_scales_for_rows_stay_only_where_the_kernel_takes_them(profile, count, tmp_path):
    source = dense(tmp_path / "m.onnx", "int8", "int8", per_row=True)
    options = {"quantize": "int8", "calibration": SAMPLES, "profile": profile}
    target = converted(source, tmp_path / "m.tflite", **options)
    (matrix,) = (each for each in tflite_graph(target).tensors if each.shape == (8, 8))
    assert (len(matrix.quantization.scales), computing(target)) == (count, ["FULLY_CONNECTED"])


def test_trained_scales_of_another_width_are_replaced(tmp_path):
    source = between_pairs(tmp_path / "m.onnx", "b = Mul(a, a)", zero_point=0)
    target = converted(source, tmp_path / "m.tflite", quantize="int16x8", calibration=SAMPLES)
    assert {each.type for each in tflite_graph(target).tensors} == {"INT16"}


def test_the_largest_is_found_among_stored_numbers(tmp_path):
    source = model(tmp_path / "m.onnx", "y = ArgMax <axis = 1> (x)", "int64[2, 1]")
    target = converted(source, tmp_path / "m.tflite", quantize="int8", calibration=SAMPLES)
    assert computing(target) == ["ARG_MAX"]


@pytest.mark.parametrize("precision", ["int8", "dynamic"])
def test_a_table_has_8_bits_and_its_moved_indices_stay_floats(precision, tmp_path):
    body = "both = Concat <axis = 1> (x, x) k = Cast <to = 6> (both) y = Gather(table, k)"
    source = model(tmp_path / "m.onnx", body, "float[2, 16, 4]", table=normal(500, 4))
    tokens = np.float32(np.arange(160).reshape(10, 2, 8) * 3)
    options = {"calibration": tokens} if precision == "int8" else {}
    result = lstmconv.convert(source, tmp_path / "m.tflite", quantize=precision, **options)
    (table,) = (each for each in tflite_graph(result.files[0]).tensors if each.shape == (500, 4))
    assert (table.type, len(table.quantization.scales)) == ("INT8", 1)
    assert result.inputs[0].dtype == "float32" and result.verification.snr_db > 35


@pytest.mark.parametrize(
    ("precision", "shape", "peak", "expected"),
    [
        ("float16", (8, 8), 1, "FLOAT16"),
        ("float16", (9, 7), 1, "FLOAT32"),
        ("float16", (8, 8), 70_000, "FLOAT32"),
        ("dynamic", (8, 8), 1, "INT8"),
        ("dynamic", (9, 7), 1, "FLOAT32"),
    ],
)
def test_weights_are_narrowed_from_64_elements_on(precision, shape, peak, expected, tmp_path):
    text = f"(float[1, {shape[1]}] x) => (float[1, ?] y) {{ y = Gemm <transB = 1> (x, w) }}"
    source = onnx_file(tmp_path / "m.onnx", text, w=np.full(shape, peak, "float32"))
    graph = tflite_graph(converted(source, tmp_path / "m.tflite", quantize=precision))
    types = {each.type for each in graph.tensors if each.shape == shape}
    assert types | {"FLOAT32"} == {expected, "FLOAT32"}


def test_a_convolution_with_computed_weights_is_still_right(tmp_path):
    body = "i = Reshape(x, image) k = Tanh(i) c = Conv <pads = [1, 1, 1, 1]> (i, k) y = Flatten(c)"
    source = model(tmp_path / "m.onnx", body)
    options = {"quantize": "int8", "calibration": SAMPLES, "float_io": True}
    assert_near(source, converted(source, tmp_path / "m.tflite", **options))
