"""`--quantize`, as a user meets it."""

import re
import subprocess
import sys

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import F32, I32, Symbol, TensorType, Value, constant
from lstmconv.passes.quantize.scales import Moments, symmetric_weights
from tests.passes.quantize.support import (
    litert,
    micro,
    model_of,
    operators,
    ort,
    real,
    snr,
    stored,
    tflite_graph,
    written,
)
from tests.support import FIXTURES, normal, onnx_file

GESTURES, CALIBRATION = FIXTURES / "gestures.onnx", FIXTURES / "gestures_calibration.npz"
TEST = dict(np.load(FIXTURES / "gestures_test.npz"))
SAMPLES = TEST["x"].astype(F32)[:, None]


def quantize(path, precision="int8", source=GESTURES, **options):
    defaults = {"calibration": CALIBRATION} if "int" in precision else {}
    return lstmconv.convert(
        source, path, quantize=precision, **{"verify": False} | defaults | options
    )


def logits(run, samples, result=None):
    if result is None:
        return np.concatenate([run({"x": x})["logits"] for x in samples])
    (given,), (returned,) = result.inputs, result.outputs
    return real(returned, logits(run, stored(given, samples)))


def bidirectional(tmp_path, shape):
    rng = np.random.default_rng(0)
    x = Value(TensorType(F32, shape))
    gates = [
        tuple(constant(rng.normal(0, 0.3, s), F32) for _ in range(4)) for s in ((8, 8), (8, 8), 8)
    ]
    ahead, behind = (
        ops.Lstm(time_major=False, reverse=r).on(ops.Operands(x, *gates))[0] for r in (False, True)
    )
    return written(model_of({"x": x}, {"y": ops.concat([ahead, behind], 2)}), tmp_path / "m.onnx")


def assert_all_on_npu(tmp_path):
    pytest.importorskip("ethosu", reason="Vela is in the embedded extra")
    command = [
        sys.executable,
        "-m",
        "ethosu.vela",
        "m.tflite",
        "--accelerator-config=ethos-u55-128",
    ]
    summary = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout
    assert "CPU operators = 0 " in summary
    assert re.search(r"NPU operators = \d+ \(100.0%\)", summary)


@pytest.fixture(scope="module")
def expected():
    return logits(ort(GESTURES), SAMPLES)


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_trained_model_keeps_its_accuracy_on_micro(precision, expected, tmp_path):
    result = quantize(path := tmp_path / "m.tflite", precision, profile="micro")
    got = logits(micro(path), SAMPLES, result)
    before, after = (np.mean(each.argmax(1) == TEST["label"]) for each in (expected, got))
    assert after >= before - 0.01 > 0.95
    assert snr(expected, got) > 30
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in operators(path)
    assert all(t.type != "FLOAT32" for t in tflite_graph(path).tensors if 0 not in t.shape)


@pytest.mark.parametrize(
    ("precision", "state"), [("int8", "auto"), ("int16x8", "auto"), ("int8", "explicit")]
)
def test_vela_puts_everything_on_the_npu(precision, state, tmp_path):
    quantize(tmp_path / "m.tflite", precision, profile="ethos-u", state=state)
    assert_all_on_npu(tmp_path)


def test_backward_lstm_stays_on_the_npu(tmp_path):
    source = bidirectional(tmp_path, (1, 3, 8))
    samples = np.random.default_rng(0).normal(size=(9, 3, 8))
    quantize(tmp_path / "m.tflite", source=source, calibration=samples, profile="ethos-u")
    assert_all_on_npu(tmp_path)


@pytest.mark.parametrize(
    ("precision", "file", "runtime", "least_snr", "most_size"),
    [
        ("float16", "m.tflite", litert, 60, 0.85),
        ("float16", "m.onnx", ort, 60, 0.6),
        ("dynamic", "m.tflite", litert, 30, 0.5),
        ("dynamic", "m.onnx", ort, 30, 0.45),
        ("int8", "m.tflite", litert, 30, 0.6),
        ("int8", "m.onnx", ort, 30, 0.45),
        ("int16x8", "m.onnx", ort, 35, 0.45),
    ],
)
def test_float_inputs_and_outputs(
    precision, file, runtime, least_snr, most_size, expected, tmp_path
):
    quantize(path := tmp_path / file, precision, float_io="int" in precision)
    assert snr(expected[:60], logits(runtime(path), SAMPLES[:60])) > least_snr
    assert path.stat().st_size < most_size * GESTURES.stat().st_size


def test_16x8_is_unrolled_for_litert(expected, tmp_path):
    result = quantize(path := tmp_path / "m.tflite", "int16x8", calibration=SAMPLES[30:50])
    assert any("profile='micro'" in note for note in result.notes)
    assert snr(expected[:30], logits(litert(path), SAMPLES[:30], result)) > 35
    with pytest.raises(lstmconv.UnsupportedError, match="no 16x8 LSTM"):
        quantize(path, "int16x8", lstm="fused")


def test_float32_undoes_quantization(expected, tmp_path):
    quantize(tmp_path / "m.tflite")
    result = quantize(path := tmp_path / "m.onnx", "float32", tmp_path / "m.tflite")
    assert {port.dtype for port in result.inputs + result.outputs} == {"float32"}
    assert snr(expected[:60], logits(ort(path), SAMPLES[:60])) > 35


def test_verdict_states_the_loss_and_holds_to_its_bound(tmp_path):
    few = {"x": SAMPLES[:30]}
    verification = quantize(tmp_path / "m.tflite", calibration=few, verify=True).verification
    against_source, against_executor = (check for check in verification.checks if check.required)
    assert verification.verdict == "within-bound"
    assert 30 < against_source.snr_db < 60
    assert 0.01 < against_source.max_error < 1
    assert against_source.top_class_agreement == 1
    assert against_executor.snr_db > against_source.snr_db
    assert verification.other_bytes < verification.reference_bytes
    with pytest.raises(lstmconv.VerificationError):
        quantize(tmp_path / "strict.tflite", calibration=few, verify=True, min_snr=60)
    assert not (tmp_path / "strict.tflite").exists()


@pytest.mark.parametrize(("profile", "runtime"), [("litert", litert), ("micro", micro)])
def test_streaming_model_is_calibrated_with_its_state_carried(profile, runtime, tmp_path):
    """Each step adds about 0.5 to the cell, so only a carried state shows its range."""
    x, h, c = (Value(TensorType(F32, shape)) for shape in ((1, 1, 2), (1, 3), (1, 3)))
    rng = np.random.default_rng(0)
    weights, recurrent = (
        tuple(constant(rng.normal(0, 0.1, (3, n)), F32) for _ in range(4)) for n in (2, 3)
    )
    bias = tuple(constant([b] * 3, F32) for b in (0, 3, 3, 0))
    outputs = ops.Lstm().on(ops.Operands(x, weights, recurrent, bias, h=h, c=c))
    model = model_of({"x": x, "h": h, "c": c}, dict(zip(("y", "hn", "cn"), outputs)))
    source, steps = written(model, tmp_path / "m.onnx"), rng.normal(size=(40, 1, 1, 2)).astype(F32)
    result = quantize(
        path := tmp_path / "m.tflite", "int8", source, calibration=steps, profile=profile
    )

    def stream(run, steps, state):
        for step in steps:
            returned = run({"x": step, **state})
            state = {"h": returned["hn"], "c": returned["cn"]}
        return state["c"]

    x_port, *states = result.inputs
    assert [(p.dtype, p.scale, p.zero_point) for p in states] == [
        (p.dtype, p.scale, p.zero_point) for p in result.outputs[1:]
    ]
    zeros = np.zeros((1, 3), F32)
    wanted = stream(ort(source), steps, {"h": zeros, "c": zeros})
    got = stream(runtime(path), stored(x_port, steps), {p.name: stored(p, zeros) for p in states})
    assert wanted.min() > 5
    np.testing.assert_allclose(real(states[1], got), wanted, atol=0.1)


@pytest.mark.parametrize("precision", ["float16", "dynamic", "int8"])
def test_batch_and_length_stay_dynamic(precision, tmp_path):
    rng = np.random.default_rng(0)
    source = bidirectional(tmp_path, (Symbol("batch").dim, Symbol("steps").dim, 8))
    options = (
        {"calibration": rng.normal(size=(20, 9, 8)), "float_io": True}
        if precision == "int8"
        else {}
    )
    quantize(tmp_path / "m.tflite", precision, source, **options)
    run = litert(tmp_path / "m.tflite")
    for shape in ((1, 3, 8), (5, 7, 8), (40, 2, 8)):
        feeds = {"x": rng.normal(size=shape).astype(F32)}
        assert snr(ort(source)(feeds)["y"], run(feeds)["y"]) > 25


@pytest.mark.parametrize(
    ("calibration", "why"),
    [
        (None, "needs samples"),
        ({}, "no array named 'x'"),
        ({"input": SAMPLES[:2], "more": SAMPLES[:2]}, "found 'input'"),
        ({"x": SAMPLES[:0]}, "no samples"),
        ({"x": SAMPLES[:2] * np.nan}, "not finite"),
        ({"x": np.full((2, 24, 3), 1e300)}, "too large"),
        ({"x": np.full((2, 24, 3), "a")}, "not finite numbers"),
        ({"x": SAMPLES[:2, :, :5]}, "has shape [2, 1, 5, 3]"),
        ({"x": SAMPLES[0, 0, :5]}, "has shape [5, 3]"),
        ("missing.npz", "missing.npz"),
    ],
)
def test_bad_calibration_shows_the_layout(calibration, why, tmp_path):
    with pytest.raises((lstmconv.UsageError, lstmconv.InvalidModelError)) as caught:
        quantize(tmp_path / "m.tflite", calibration=calibration)
    assert why in str(caught.value)
    assert "'x' of shape [N, 1, 24, 3]" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_indices_that_arrive_as_floats_are_not_rounded(tmp_path):
    rng = np.random.default_rng(0)
    x, table = Value(TensorType(F32, (1, 5))), rng.normal(size=(1000, 4)).astype(F32)
    y = ops.tanh(ops.Gather(0)(constant(table), ops.cast(x, I32)))
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "m.onnx")
    tokens = rng.integers(1000, size=(9, 1, 5))
    result = quantize(path := tmp_path / "m.tflite", source=source, calibration=tokens[1:])
    got = litert(path)({"x": tokens[0].astype(F32)})["y"]
    assert snr(np.tanh(table[tokens[0]]), real(result.outputs[0], got)) > 30


def test_loop_on_micro_keeps_8_bit_weights(expected, tmp_path):
    quantize(path := tmp_path / "m.tflite", "dynamic", profile="micro", lstm="loop")
    assert path.stat().st_size < 0.6 * GESTURES.stat().st_size
    assert snr(expected[:20], logits(micro(path), SAMPLES[:20])) > 30


def test_float16_is_refused_for_micro(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="reads no float16"):
        quantize(tmp_path / "m.tflite", "float16", profile="micro")


def test_calibration_is_refused_where_it_has_no_use(tmp_path):
    with pytest.raises(lstmconv.UsageError, match="needs quantize='int8'"):
        quantize(tmp_path / "m.tflite", "dynamic", calibration=CALIBRATION)


def test_compensated_rounding_beats_the_nearest_on_unseen_inputs():
    rng = np.random.default_rng(0)
    mixing, weights = rng.normal(size=(6, 32)), rng.normal(size=(16, 32))
    seen, unseen = rng.normal(size=(2, 500, 6)) @ mixing + rng.normal(0, 0.2, (2, 500, 32))

    def error(moments):
        rounded = ops.known_data(ops.dequantize(symmetric_weights(weights, moments=moments)))
        return np.linalg.norm(unseen @ (rounded - weights).T)

    assert error(Moments.of(seen)) < 0.7 * error(None)


def test_unrolled_gru_does_not_saturate_on_new_samples(tmp_path):
    text = "(float[6, 1, 8] x) => (float[6, 1, 1, 8] y) { y = GRU<hidden_size = 8>(x, w, r, b) }"
    weights = {"w": normal(1, 24, 8, scale=0.3), "r": normal(1, 24, 8, seed=1, scale=0.25)}
    source = onnx_file(tmp_path / "m.onnx", text, b=normal(1, 48, seed=2, scale=0.2), **weights)
    options = {"quantize": "int8", "calibration": normal(30, 6, 1, 8)}
    assert lstmconv.convert(source, tmp_path / "m.tflite", **options).verification.snr_db > 26
