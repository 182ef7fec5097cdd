"""Pairs and conversions on which the verdict was once wrong."""

import numpy as np
import onnx
import onnxruntime
import pytest

import lstmconv
from lstmconv.runtimes import protocol
from tests.regressions.support import FILES
from tests.support import OnnxRuntime, assert_same, converted, normal, onnx_file

PAIRS = ["float16_unrelated", "saturated_head", "large_offset", "input_mean", "input_clip"]
LAYER = {"W": normal(1, 16, 4), "R": normal(1, 16, 4, seed=1)}


@pytest.mark.parametrize("name", PAIRS)
def test_a_hidden_difference_is_shown_and_replayed(name, tmp_path):
    a, b = FILES / name / "a.onnx", FILES / name / "b.onnx"
    found = lstmconv.verify(a, b)
    assert (found.verdict, found.diagnosis.kind) == ("different", "differs")
    x = found.failing_inputs["x"][-1]
    assert not np.array_equal(*(OnnxRuntime(each, checked=False)(x) for each in (a, b)))
    for source in (a, b):
        right = lstmconv.convert(source, tmp_path / "m.tflite").verification
        assert right.verdict == "equivalent" and right.parameters_match


def embedder(path, table):
    graph = """(int64[20, 1] x) => (float[1, 1, 4] h) {
        a = Gather(table, x) "", h = LSTM<hidden_size=4>(a, W, R) }"""
    return onnx_file(path, graph, table=table, **LAYER)


@pytest.mark.parametrize("damage", ["rows are zero", "rows are NaN", "the last row is missing"])
def test_every_row_of_an_embedding_counts(damage, tmp_path):
    table = normal(30_000, 4)
    wrong = table[:-1] if "missing" in damage else table.copy()
    wrong[[1, 99, 12_345, 20_000, 29_000] if "rows" in damage else []] = (
        0 if "zero" in damage else np.nan
    )
    found = lstmconv.verify(
        embedder(tmp_path / "a.onnx", table), embedder(tmp_path / "b.onnx", wrong)
    )
    assert found.verdict == "different" and "Gather" in found.diagnosis.probe


@pytest.mark.parametrize(
    "graph",
    [
        "a = ReduceMean<keepdims=0>(x) b = Greater(a, k) c = Neg(x) y = Where(b, c, x)",
        "a = Mul(x, x) m = ReduceMax<keepdims=0>(a) b = Less(m, k) c = Neg(x) y = Where(b, c, x)",
        "a = Sum(x, x) y = Min(a, k)",
    ],
)
def test_a_threshold_that_is_far_out_and_a_little_off(graph, tmp_path):
    a, b = (
        onnx_file(tmp_path / f"{k}.onnx", f"(float[6, 3] x) => (float[6, 3] y) {{ {graph} }}", k=k)
        for k in np.float32([500, 550])
    )
    assert lstmconv.verify(a, b).verdict == "different"


def test_an_output_that_is_mostly_empty(tmp_path):
    graph = """(float[6] x) => (float[n] y) {
        a = Mul(x, k) b = Greater(x, far) y = Compress(a, b) }"""
    a, b = (
        onnx_file(tmp_path / f"{k}.onnx", graph, k=k, far=np.float32(100))
        for k in np.float32([1, -5])
    )
    assert lstmconv.verify(a, b).verdict == "different"
    assert "was empty on every call" in lstmconv.verify(a, b, inputs=normal(6)).notes[0]


def in_int8(source, target, data, **options):
    return lstmconv.convert(
        FILES / source, target, quantize="int8", calibration=FILES / data, **options
    )


@pytest.mark.parametrize("unit", ["kelvin", "celsius"])
def test_the_mean_is_not_signal(unit, tmp_path):
    with pytest.raises(lstmconv.VerificationError) as caught:
        source, data = f"int8_offset/{unit}.onnx", "int8_offset/cal.npz"
        in_int8(source, tmp_path / "m.tflite", data, precision={"*": "int8"})
    assert caught.value.verification.snr_db < 5


def test_the_figure_is_from_unseen_samples_and_the_ranges_hold(tmp_path):
    source, target = "int8_held_out/m.tflite", tmp_path / "m.tflite"
    found = in_int8(source, target, "int8_held_out/cal.npy").verification
    assert found.gates[0].calls == 20 and found.lossiest_layer == "lstm0"
    later = lstmconv.verify(FILES / source, target, inputs=FILES / "int8_held_out/inputs.npz")
    assert later.snr_db > 29 and found.snr_db - later.snr_db < 5


def test_the_text_names_the_rule_that_passed(tmp_path):
    found = lstmconv.convert(FILES / "bound_text/m.tflite", tmp_path / "m.nnapi.json").verification
    assert found.snr_db < 40
    assert found.gates[0].bound == "at most 2 steps of the output's rounding"


def test_onnxruntime_leaves_float_weights_between_roundings_alone(tmp_path):
    graph = """(float[8, 4] x) => (float[8, 4] y) {
        q = QuantizeLinear(x, fine) a = DequantizeLinear(q, fine) b = Gemm(a, w)
        r = QuantizeLinear(b, fine) y = DequantizeLinear(r, fine) }"""
    weights = normal(4, 4, scale=0.2) * np.float32([1, 1, 1, 300])
    source = onnx_file(tmp_path / "source.onnx", graph, w=weights, fine=np.float32(0.01))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    x = abs(normal(8, 4))
    expected = onnxruntime.InferenceSession(source, options).run(None, {"x": x})
    target = converted(source, tmp_path / "m.onnx")
    assert_same(onnxruntime.InferenceSession(target).run(None, {"x": x}), expected)


def test_a_target_loads_where_its_source_does(tmp_path):
    source = FILES / "target_never_ran/m.onnx"
    result = lstmconv.convert(source, tmp_path / "m.onnx", require_runtime=True)
    x = normal(2, 4).astype(float)
    assert_same(OnnxRuntime(result.files[0])(x), [np.where(x < 0, np.expm1(x), x)], 1e-12)


def test_a_gap_that_only_the_other_model_has_is_a_failure(tmp_path):
    a, b = (
        onnx_file(tmp_path / f"{k}.onnx", f"(double[4] x) => (double[4] y) {{ {body} }}")
        for k, body in enumerate(["s = Sin(x) c = Cos(x) y = Div(s, c)", "y = Tan(x)"])
    )
    found = lstmconv.verify(a, b)
    assert (found.verdict, found.diagnosis.kind) == ("different", "does-not-run")
    assert "does not load" in found.diagnosis.summary
    assert lstmconv.verify(b, b).verdict == "equivalent"


def test_an_integer_input_that_is_read_twice_keeps_its_scale(tmp_path):
    source, data = "int8_input_read_twice/m.onnx", "int8_input_read_twice/cal.npz"
    assert in_int8(source, tmp_path / "m.onnx", data).verification.snr_db > 25


def test_an_opset_of_the_future_is_refused(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="opset 99"):
        lstmconv.convert(FILES / "future_opset/m.onnx", tmp_path / "m.tflite")


def test_a_runtime_that_is_too_old_is_called_that(tmp_path):
    opset = onnx.defs.onnx_opset_version()
    source = onnx_file(tmp_path / "a.onnx", "(float[4] x) => (float[4] y) { y = Tanh(x) }")
    newer = onnx.load(converted(source, tmp_path / "b.onnx", opset=opset))
    newer.ir_version = 99
    assert lstmconv.verify(source, newer).diagnosis.kind == "runtime-too-old"


def test_ten_minutes_of_audio_convert(tmp_path):
    shapes = {"x": (26_460_000, 1, 1)}
    for form in ("fused", "loop"):
        source, target = FILES / "long_audio/m.onnx", tmp_path / "m.tflite"
        result = lstmconv.convert(source, target, shapes=shapes, lstm=form, verify=False)
        assert result.outputs[0].shape == (26_460_000, 1, 1, 20)


def test_a_long_recording_is_verified_on_a_sample_of_its_output(tmp_path):
    steps = protocol.MAX_RESULT_SIZE // 20 + 1
    source, target = FILES / "long_audio/m.onnx", tmp_path / "m.tflite"
    found = lstmconv.convert(
        source, target, shapes={"x": (steps, 1, 1)}, inputs=normal(steps, 1, 1)
    )
    assert (found.verification.verdict, found.verification.gates[0].other_runtime) == (
        "equivalent",
        "LiteRT",
    )
    assert any("an even sample" in note for note in found.verification.notes)


def test_a_layer_whose_length_depends_on_the_data_can_be_diagnosed(tmp_path):
    graph = """(float[12, 1, 4] x) => (float[1, 1, 4] y) {
        m = ReduceMax<keepdims=0>(x, rest) keep = Greater(m, k) a = Compress<axis=0>(x, keep)
        "", h = LSTM<hidden_size=4>(a, W, R) y = Max(h, k) }"""
    a, b = (
        onnx_file(tmp_path / f"{k}.onnx", graph, k=k, rest=np.int64([1, 2]), **LAYER)
        for k in np.float32([0.5, 0.6])
    )
    calls = np.stack([np.full((12, 1, 4), 0.55), *normal(3, 12, 1, 4)])
    calls[0, 0] = 9
    assert lstmconv.verify(a, b, inputs=calls[::-1]).verdict == "different"
