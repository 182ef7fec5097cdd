"""Android's arithmetic ends at the largest float, and its quantized kernels at some scales."""

import json

import numpy as np
import pytest

import lstmconv
from tests.formats.nnapi.graphs import (
    Android,
    document,
    floats,
    operations,
    read,
    saved,
    scalar,
    tensor,
)
from tests.support import OnnxRuntime, assert_same, converted, onnx_file, operators, runtime

LARGEST = np.finfo("f").max
ENDS = np.float32([[np.inf], [-np.inf]])
ONES, FUSE = tensor(1, 1, value=[1]), scalar(0)
LAST_AXIS = tensor(1, type="INT32", value=[1]), scalar(True, "BOOL")


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        *((name, [ONES, FUSE], [LARGEST, -LARGEST]) for name in ("ADD", "SUB", "MUL", "DIV")),
        (
            "FULLY_CONNECTED",
            [tensor(1, 1, value=[0.5]), tensor(1, value=[0]), FUSE],
            [LARGEST, -LARGEST],
        ),
        ("RELU", [], [LARGEST, 0]),
        ("REDUCE_MAX", LAST_AXIS, [np.inf, -LARGEST]),
        ("REDUCE_MIN", LAST_AXIS, [LARGEST, -np.inf]),
        ("PRELU", [ONES], [np.inf, -np.inf]),
        ("SOFTMAX", [scalar(0.5, "FLOAT32")], [np.nan, np.nan]),
    ],
)
def test_the_executor_clamps_what_androids_kernels_do(name, more, expected, tmp_path):
    count = len(more) + 1
    steps = [(name, list(range(count)), [count])]
    path = saved(document([tensor(2, 1), *more, tensor(2, 1)], steps, [0], [count]), tmp_path)
    np.testing.assert_array_equal(Android(path)(ENDS)[0].ravel(), np.float32(expected))


def test_float16_keeps_its_infinities(tmp_path):
    x = tensor(2, 1, type="FLOAT16")
    path = saved(document([x, FUSE, x], [("ADD", [0, 0, 1], [2])], [0], [2]), tmp_path)
    np.testing.assert_array_equal(Android(path)(ENDS)[0], ENDS)


@pytest.mark.parametrize(
    ("name", "expected"), [("REDUCE_MAX", [np.inf, -65504]), ("REDUCE_MIN", [65504, -np.inf])]
)
def test_a_float16_reduction_starts_at_the_largest_float16(name, expected, tmp_path):
    x = tensor(2, 1, type="FLOAT16")
    path = saved(document([x, *LAST_AXIS, x], [(name, [0, 1, 2], [3])], [0], [3]), tmp_path)
    np.testing.assert_array_equal(Android(path)(ENDS)[0].ravel(), expected)


@pytest.fixture
def masked(tmp_path):
    """A softmax of scores plus a mask, which is the logarithm of 0 or 1."""
    x = tensor(2, 4)
    operands = [x, x, FUSE, tensor(1, value=[0]), x, x, scalar(1, "FLOAT32"), x]
    steps = [("LOG", [1], [4]), ("ADD", [0, 4, 2], [5]), ("SOFTMAX", [5, 6], [7])]
    return saved(document(operands, steps, [0, 1], [7]), tmp_path)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_fully_masked_row_of_an_nnapi_source_stays_uniform(suffix, masked):
    feeds = np.zeros((2, 4), "f"), np.float32([[0, 0, 0, 0], [1, 1, 0, 0]])
    expected = [np.float32([[0.25] * 4, [0.5, 0.5, 0, 0]])]
    assert_same(Android(masked)(*feeds), expected)
    assert_same(runtime(converted(masked, masked.with_name(f"m{suffix}")))(*feeds), expected)


def test_nnapi_needs_no_operation_to_clamp(masked):
    assert operations(converted(masked, masked.with_name("m.nnapi.json"))) == operations(masked)


def test_a_model_without_infinities_gets_no_clip(tmp_path):
    x = tensor(2, 4)
    path = saved(document([x, FUSE, x], [("MUL", [0, 0, 1], [2])], [0], [2]), tmp_path)
    assert operators(converted(path, tmp_path / "m.onnx")) == ["Mul"]


def qdq_file(folder, kind, x_scale, y_scale):
    operands = "b, b" if kind in ("Add", "Mul") else "b, k" if kind == "Sub" else "b"
    text = f"""(float[4,6] x) => (float[4,6] y) {{
        a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) k = DequantizeLinear(n, s, z)
        c = {kind}({operands}) d = QuantizeLinear(c, t, w) y = DequantizeLinear(d, t, w) }}"""
    scales = {"s": np.float32(x_scale), "t": np.float32(y_scale)}
    lowest = np.int8(-128 * (kind in ("Sigmoid", "Softmax")))
    weights = {"z": np.int8(0), "w": lowest, "n": np.arange(6, dtype="i1"), **scales}
    return onnx_file(folder / "m.onnx", text, **weights)


# Each has an output's scale, the first input scale that Android fails on, and one that it takes.
LIMITS = {
    "MUL": ("Mul", 2**-4, 2**-2, 0.24),
    "ADD": ("Add", 2**-20, 0.5, 0.49),
    "SUB": ("Sub", 2**-20, 0.5, 0.49),
    "HARD_SWISH": ("HardSwish", 2**-8, 0.5, 0.49),
    "LOGISTIC": ("Sigmoid", 2**-8, 2**-27, 2**-26),
    "TANH": ("Tanh", 2**-7, 2**-27, 2**-26),
    "SOFTMAX": ("Softmax", 2**-8, 2**-26, 2**-25),
}


def result_type(path, name):
    graph = json.loads(path.read_text())["main"]
    (step,) = (each for each in graph["operations"] if each["type"] == name)
    return graph["operands"][step["outputs"][0]]["type"]


@pytest.mark.parametrize("name", LIMITS)
def test_only_an_operation_past_its_limit_on_scales_computes_in_floats(name, tmp_path):
    kind, result, past, within = LIMITS[name]
    for scale, type_ in [(past, "TENSOR_FLOAT32"), (within, "TENSOR_QUANT8_ASYMM_SIGNED")]:
        source = qdq_file(tmp_path, kind, scale, result)
        path, x = converted(source, tmp_path / "m.nnapi.json"), floats(4, 6) * np.float32(4 * scale)
        assert result_type(path, name) == type_
        expected = OnnxRuntime(source)(x)[0]
        np.testing.assert_allclose(Android(path)(x)[0], expected, atol=1.01 * result)


def test_a_stored_graph_past_a_limit_is_read_with_a_note_and_mended(tmp_path):
    x, notes = tensor(4, type="QUANT8_ASYMM", scale=1.0, zeroPoint=0), []
    source = saved(document([x, FUSE, x], [("MUL", [0, 0, 1], [2])], [0], [2]), tmp_path)
    read(source, notes)
    path = lstmconv.convert(source, tmp_path / "m.nnapi.json").files[0]
    assert "above the product" in notes[0] and result_type(path, "MUL") == "TENSOR_FLOAT32"
