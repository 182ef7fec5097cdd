"""Small models that once gave wrong numbers, or files that their runtime rejected."""

import numpy as np
import pytest

import lstmconv
from tests.regressions.support import FILES, source_runtime
from tests.support import LiteRt, Micro, assert_same, normal, runtime


def verified(name, target, file="m.onnx", **options):
    return lstmconv.convert(FILES / name / file, target, **options).files[0]


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_each_branch_gives_its_own_size(suffix, tmp_path):
    call = runtime(verified("branch_sizes", tmp_path / f"m{suffix}"))
    for threshold in (200, 0):
        assert_same(call(np.float32([1, 1, 1]), np.float32([threshold])), [[1.0]])


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_loop_grows_its_value(suffix, tmp_path):
    call = runtime(verified("growing_loop", tmp_path / f"m{suffix}"))
    for x in (normal(1, 2), normal(5, 2)):
        assert_same(call(x), [np.tile(x, (4, 1))])


@pytest.mark.parametrize(("steps", "quotient"), [(3, -2), (9, 0), (14, 1)])
def test_sizes_divide_towards_zero(steps, quotient, tmp_path):
    x = normal(steps)
    assert lstmconv.run(FILES / "size_division/m.onnx", x)["y"] == [quotient]
    for suffix in (".onnx", ".tflite"):
        assert_same(runtime(verified("size_division", tmp_path / f"m{suffix}"))(x), [[quotient]])


@pytest.mark.parametrize("name", ["same_axis_name", "int64_division"])
def test_litert_gives_what_onnxruntime_does(name, tmp_path):
    arrays = np.load(FILES / name / "inputs.npz").values()
    got, expected = (
        LiteRt(verified(name, tmp_path / "m.tflite"))(*arrays),
        source_runtime(name)(*arrays),
    )
    assert_same(got, expected)
    assert all(np.array_equal(a, b) for a, b in zip(got, expected) if b.dtype.kind == "i")


def test_a_loop_takes_a_batch_that_no_input_has(tmp_path):
    call = LiteRt(verified("derived_batch", tmp_path / "m.tflite", lstm="loop"))
    arrays = normal(5, 2, 3), normal(5, 2, 3, seed=1)
    assert_same(call(*arrays), source_runtime("derived_batch")(*arrays))


def test_micro_joins_more_than_ten_steps(tmp_path):
    call, x = (
        Micro(verified("micro_concat", tmp_path / "m.tflite", profile="ethos-u")),
        normal(11, 1, 3),
    )
    assert_same(call(x), source_runtime("micro_concat")(x))


def test_micro_reverses_more_than_ten_integer_steps(tmp_path):
    samples = FILES / "micro_concat/cal.npz"
    options = {"profile": "ethos-u", "quantize": "int8", "calibration": samples, "float_io": True}
    call = Micro(verified("micro_concat", tmp_path / "m.tflite", "bilstm.onnx", **options))
    x = np.load(samples)["x"][0].reshape(12, 1, 3)
    assert_same(call(x), source_runtime("micro_concat", "bilstm.onnx")(x), 0.05)


def test_micro_sums_integers(tmp_path):
    call = Micro(verified("micro_int32", tmp_path / "m.tflite", profile="micro"))
    ids = np.int64([[3], [9], [1], [0], [0]])
    assert_same(call(ids), source_runtime("micro_int32")(ids))


def test_a_mask_of_bytes(tmp_path):
    arrays = normal(5, 1, 3), np.uint8([1, 0, 200, 0, 1]).reshape(5, 1, 1)
    call = LiteRt(verified("uint8_mask", tmp_path / "m.tflite"))
    assert_same(call(*arrays), source_runtime("uint8_mask")(*arrays))


def test_a_product_of_bytes_wraps_round(tmp_path):
    call = LiteRt(verified("uint8_product", tmp_path / "m.tflite"))
    assert_same(call(np.uint8([[0, 1, 100, 128, 200, 255]])), [[[0, 2, 200, 0, 144, 254]]])
