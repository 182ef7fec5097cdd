"""Scales are chosen as docs/quantization.md says."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import F32, I8, I16, Quantization, TensorType, Value, constant
from lstmconv.passes.quantize.scales import Moments, Range, min_scale, symmetric_weights
from tests.passes.quantize.support import model_of, tflite_graph, written
from tests.support import normal


def quantized(layer, samples, folder, precision="int8", **options):
    x = Value(TensorType(F32, samples.shape[1:]))
    source = written(model_of({"x": x}, {"y": layer(x)}), folder / "m.onnx")
    options |= {"quantize": precision, "calibration": samples, "verify": False}
    return lstmconv.convert(source, folder / "m.tflite", **options)


def spanning(low, high):
    """Each sample has the same extremes, so no room is left for others."""
    return np.float32([[np.linspace(low, high, 4)]] * 8)


def scale_of(port):
    return pytest.approx(port.scale, rel=1e-5), port.zero_point


@pytest.mark.parametrize(
    ("low", "high", "precision", "expected"),
    [
        (-1, 4.1, "int8", (0.02, -78)),
        (1, 5.1, "int8", (0.02, -128)),
        (-5.1, -1, "int8", (0.02, 127)),
        (-3, 3, "int8", (3 / 127, 0)),
        (0, 0, "int8", (1 / 127, 0)),
        (-1, 5, "int16x8", (10 / 32767, 0)),
        (-5, 1, "int16x8", (10 / 32767, 0)),
    ],
)
def test_an_activation_spans_what_was_seen_and_zero(low, high, precision, expected, tmp_path):
    result = quantized(lambda x: ops.add(x, x), spanning(low, high), tmp_path, precision)
    assert scale_of(result.inputs[0]) == expected


@pytest.mark.parametrize(
    ("layer", "precision", "expected"),
    [
        (ops.sigmoid, "int8", (2**-8, -128)),
        (ops.tanh, "int8", (2**-7, 0)),
        (ops.Softmax(1), "int8", (2**-8, -128)),
        (ops.Softmax(1, log=True), "int8", (2**-4, 127)),
        (ops.sigmoid, "int16x8", (2**-15, 0)),
    ],
)
def test_a_bounded_function_has_its_kernels_scale(layer, precision, expected, tmp_path):
    result = quantized(layer, spanning(-1, 2), tmp_path, precision)
    assert scale_of(result.outputs[0]) == expected


@pytest.mark.parametrize(
    ("layer", "low", "high"),
    [
        (ops.sigmoid, -np.log(512), np.log(512)),
        (ops.tanh, -np.log(512) / 2, np.log(512) / 2),
        (ops.Softmax(1), 2 - np.log(512 * 4), 2),
        (ops.Softmax(1, log=True), -80, 2),
    ],
)
def test_its_input_spans_only_where_it_still_changes(layer, low, high, tmp_path):
    samples = spanning(-40, 1 if isinstance(layer, ops.Softmax) else 40)
    path = quantized(lambda x: layer(ops.add(x, x)), samples, tmp_path).files[0]
    graph = tflite_graph(path)
    q = graph.tensors[graph.operators[-1].inputs[0]].quantization
    assert 255 * q.scale == pytest.approx(high - low, rel=0.005)


@pytest.mark.parametrize(("samples", "deviations"), [(2000, 1), (139, 1), (60, 1.654), (8, 3.225)])
def test_fewer_samples_leave_more_room(samples, deviations):
    found = Range.expected([Range(-1, 2), Range(-3, 6)], samples)
    expected = -3 - deviations, 6 + 2 * deviations
    assert (found.low, found.high) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("low", "high", "fits"), [(-129, 128, True), (-129.1, 0, False), (0, 128.1, False)]
)
def test_a_range_fits_a_type_to_within_a_step(low, high, fits):
    assert Range(low, high).fits(ops.Quantize(I8, Quantization.of(1))) == fits


def test_a_range_holds_zero_and_no_infinity():
    assert Range.of(np.float32([-3, -2, np.inf])) == Range(-3, 0)
    assert Range.of(np.float32([3, 2, -np.inf])) == Range(0, 3)


def scales_of(weights, **options):
    return symmetric_weights(np.float32(weights), **options).type.quantization.scales


def test_no_scale_is_so_small_that_a_bias_overflows():
    assert scales_of([[127], [1], [0]], per_channel=True) == pytest.approx([1, 1 / 127, 2**-10])
    assert scales_of([[0]]) == pytest.approx([2**-10 / 127])
    assert scales_of([[1e-20]]) == (2**-30,)
    assert Range(0, 1e-20).quantizer(I8).quantization.scale == 2**-30
    assert (min_scale(-(2.0**40), 4, I8), min_scale(2.0**40, 4, I16)) == (2**8, 1)


def test_inputs_that_always_agree_make_up_for_each_others_rounding():
    """Each weight lies 0.4 of a step above a whole number, so the nearest would lose 12.4."""
    weights, seen = np.float32([[127] + [0.4] * 31]), np.repeat(normal(5000, 1), 32, 1)
    seen[:, 0] = normal(5000, seed=1, scale=30)  # a loud input does not drown the others
    stored = symmetric_weights(weights, moments=Moments.of(seen)).data
    assert stored.sum() == round(weights.sum())


def test_no_weight_makes_up_for_more_than_graph_matching_allows():
    """The last input is a tenth of the others' sum, so its weight would move by 4 steps."""
    weights, seen = np.float32([[127] + [0.4] * 30 + [0]]), normal(5000, 32)
    seen[:, 0], seen[:, -1] = 0, seen[:, 1:-1].sum(1) / 10
    assert symmetric_weights(weights, moments=Moments.of(seen)).data[0, -1] == 2


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(lstmconv.UnsupportedError):
        scales_of([[1, np.inf]])


@pytest.mark.parametrize(
    ("profile", "spread", "count"),
    [("litert", 1.5, 5), ("micro", 1.5, 1), ("micro", 30, 5), ("ethos-u", 30, 5)],
)
def test_dense_weights_have_a_scale_for_each_row_where_that_is_worth_its_bytes(
    profile, spread, count, tmp_path
):
    weights = constant(np.sign(normal(5, 4)) * np.geomspace(1, spread, 5, dtype=F32)[:, None])
    result = quantized(lambda x: ops.dense(x, weights), normal(8, 1, 4), tmp_path, profile=profile)
    (matrix,) = (each for each in tflite_graph(result.files[0]).tensors if each.shape == (5, 4))
    assert len(matrix.quantization.scales) == count


def counter(x, **attributes):
    """An LSTM whose gates are wide open, so that each step adds 1 to its cell."""
    zeros = (constant(np.zeros((1, 1), F32)),) * 4
    bias = (constant([20], F32),) * 4
    return ops.Lstm(**attributes).on(ops.Operands(x, zeros, zeros, bias))[2]


@pytest.mark.parametrize(
    ("steps", "clip", "limit"), [(3, None, 8), (5, None, 16), (40, None, 64), (5, 3.0, 4)]
)
def test_a_cell_holds_twice_its_peak_or_its_clip(steps, clip, limit, tmp_path):
    x = Value(TensorType(F32, (steps, 1, 1)))
    source = written(model_of({"x": x}, {"c": counter(x, cell_clip=clip)}), tmp_path / "a.tflite")
    options = {"quantize": "int8", "calibration": normal(8, steps, 1, 1), "profile": "ethos-u"}
    result = lstmconv.convert(source, tmp_path / "m.tflite", verify=False, **options)
    assert scale_of(result.outputs[0]) == (limit / 2**15, 0)


@pytest.mark.parametrize("count", [1, 9, 10])
def test_fewer_than_ten_samples_get_a_note(count, tmp_path):
    result = quantized(ops.tanh, normal(count, 1, 4), tmp_path)
    assert ("few-samples" in {note.code for note in result.diagnostics}) == (count < 10)


def test_integer_samples_for_a_quantized_input_are_its_stored_numbers(tmp_path):
    first = quantized(lambda x: ops.add(x, x), spanning(-1, 4.1), tmp_path)
    options = {"quantize": "int16x8", "calibration": {"x": np.int8(spanning(-128, 127))}}
    second = lstmconv.convert(first.files[0], tmp_path / "wide.tflite", verify=False, **options)
    assert scale_of(second.inputs[0]) == (2 * 4.1 / 32767, 0)
