"""The runners that run in child processes."""

import os
import signal
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.formats.catalog import FORMATS
from lstmconv.runtimes import processes
from lstmconv.verification.check import check
from lstmconv.verification.models import ModelUnderTest, VerifyOptions
from lstmconv.verification.runner import time_call
from tests.support import FIXTURES, needs_micro, normal, onnx_file
from tests.verification.models import model_of, read, streamer, tagger, tensor, written


def under_test(path, **fields):
    return ModelUnderTest(
        name=path.name, format=FORMATS[path.suffix[1:]], path=path, **{"model": read(path)} | fields
    )


@pytest.fixture
def source(tmp_path):
    return written(streamer(), tmp_path / "source.onnx")


@pytest.mark.parametrize(
    ("profile", "runtime"),
    [
        ("litert", "LiteRT"),
        ("compiled", "LiteRT CompiledModel"),
        pytest.param("micro", "TFLite Micro", marks=needs_micro),
    ],
)
def test_each_profile_runs_on_its_own_runtime(source, tmp_path, profile, runtime):
    target = tmp_path / "target.tflite"
    found = lstmconv.convert(source, target, profile=profile).verification
    assert found.verdict == "equivalent"
    assert {(c.reference, c.other) for c in found.gates} == {
        (f"{source} on onnxruntime", f"{target} on {runtime}")
    }
    assert (found.arena_bytes is not None) == (profile == "micro")
    assert 100 < (found.arena_bytes or 101) < 20_000


def test_compiled_model_takes_dynamic_sizes(tmp_path):
    source = written(tagger(), tmp_path / "source.onnx")
    found = lstmconv.convert(source, tmp_path / "target.tflite", profile="compiled").verification
    assert found.verdict == "equivalent"


def test_compiled_model_takes_16_bit_inputs_and_outputs(tmp_path):
    calibration = np.random.default_rng(0).normal(size=(8, 2, 1, 3))
    options = {"quantize": "int16x8", "calibration": calibration, "profile": "compiled"}
    result = lstmconv.convert(
        written(tagger(2, 1), tmp_path / "m.onnx"), tmp_path / "m.tflite", **options
    )
    assert (result.inputs[0].dtype, result.verification.verdict) == ("int16", "within-bound")


def test_a_file_that_its_profile_cannot_load_is_different(source, tmp_path):
    fused = written(streamer(), tmp_path / "fused.tflite")
    found = lstmconv.verify(source, fused, profile="compiled")
    assert found.verdict == "different"
    assert "on LiteRT CompiledModel does not load" in found.diagnosis.summary


@needs_micro
def test_16x8_runs_on_micro_and_reports_its_error(tmp_path):
    found = lstmconv.convert(
        FIXTURES / "gestures.onnx",
        tmp_path / "m.tflite",
        quantize="int16x8",
        calibration=FIXTURES / "gestures_calibration.npz",
        profile="micro",
    ).verification
    gate, own = found.checks[:2]
    assert (found.verdict, gate.bound, gate.calls) == ("within-bound", "SNR at least 20 dB", 24)
    assert gate.other.endswith("TFLite Micro")
    assert gate.top_class_agreement > 0.95
    assert (own.purpose, own.required, own.passed) == ("executor", True, True)
    assert found.other_bytes < found.reference_bytes


def test_the_executor_stands_in_where_onnxruntime_has_a_gap(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 14]>
        g (float[2, 5, 3] x, float[1, 16, 3] w, float[1, 16, 4] r) => (float[2, 5, 1, 4] y) {
            y = LSTM <hidden_size = 4, layout = 1> (x, w, r)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    found = lstmconv.verify(tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert found.verdict == "equivalent"
    assert "the executor stood in for it: it has no batch-major LSTM" in found.notes[0]


def test_a_float64_lstm_is_left_to_the_executor(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 14]>
        g (double[5, 2, 3] x, double[1, 16, 3] w, double[1, 16, 4] r) => (double[5, 1, 2, 4] y) {
            y = LSTM <hidden_size = 4> (x, w, r)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    found = lstmconv.verify(tmp_path / "m.onnx", tmp_path / "m.onnx")
    assert found.verdict == "equivalent"
    assert "no float64 kernel" in found.notes[0]


def test_nnapi_says_that_it_has_no_runtime(source, tmp_path):
    found = lstmconv.convert(source, tmp_path / "m.nnapi.json").verification
    assert found.gates[0].other.endswith("on the executor")
    assert "NNAPI has no runtime off Android" in found.notes[0]


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_constant_is_fed_to_the_source_file(tmp_path, suffix):
    gain, x = tensor(1), tensor(2, 3)
    source = written(
        model_of({"gain": gain, "x": x}, {"y": ops.mul(x, gain)}), tmp_path / f"m.{suffix}"
    )
    found = lstmconv.convert(source, tmp_path / "set.onnx", constants={"gain": 3}).verification
    assert (found.verdict, found.notes) == ("equivalent", ())
    assert lstmconv.verify(source, source, constants={"gain": 3}).verdict == "equivalent"
    assert (
        lstmconv.verify(source, tmp_path / "set.onnx", constants={"gain": 2}).verdict == "different"
    )


def test_a_resized_source_is_checked_at_its_own_size(tmp_path):
    source = written(tagger(9, 1), tmp_path / "source.tflite")
    found = lstmconv.convert(source, tmp_path / "m.onnx", shapes={"x": (4, 1, 3)}).verification
    assert (found.verdict, found.notes) == ("equivalent", ())
    assert f"{source} on LiteRT" in {check.reference for check in found.checks if check.required}


@pytest.mark.parametrize("activation", [ops.RELU, ops.RELU6], ids=str)
def test_runtimes_may_drift_apart_on_a_long_unstable_model(tmp_path, activation):
    model = tagger(300, 1, gain=3, units=8, candidate=activation, output=activation, cell_clip=10)
    source = written(model, tmp_path / "m.tflite")
    assert lstmconv.convert(source, tmp_path / "m.onnx").verification.verdict == "equivalent"


def test_a_misreading_shared_by_both_models_is_caught(tmp_path):
    misread = tagger(gain=0.6)
    source = under_test(written(tagger(), tmp_path / "source.onnx"), model=misread)
    found = check(source, under_test(written(misread, tmp_path / "target.tflite")), VerifyOptions())
    assert found.diagnosis.cause == "onnxruntime and the executor disagree on the reference"


def test_a_runtime_that_dies_is_an_error_and_the_next_call_works(source, monkeypatch):
    take = processes._take

    def doomed(runtime):
        child = take(runtime)
        os.kill(child.pid, signal.SIGSEGV)
        return child

    with monkeypatch.context() as patch:
        patch.setattr(processes, "_take", doomed)
        with pytest.raises(
            lstmconv.RuntimeCrashError, match=r"onnxruntime (crashed \(Segm|stopped with status 11)"
        ):
            lstmconv.verify(source, source)
    assert lstmconv.verify(source, source).verdict == "equivalent"


def test_a_fork_has_children_of_its_own(source):
    assert lstmconv.verify(source, source).verdict == "equivalent"
    with ProcessPoolExecutor(1) as pool:
        assert pool.submit(lstmconv.verify, source, source).result().verdict == "equivalent"
    assert lstmconv.verify(source, source).verdict == "equivalent"


def test_a_call_can_be_timed(tmp_path):
    timed = under_test(written(tagger(), tmp_path / "m.tflite"))
    assert time_call(timed, [np.zeros((2, 1, 3))]) > 0


def test_a_source_that_saturates_on_onnxruntime_raises_no_alarm(tmp_path):
    """Large int8 weights times large uint8 inputs overflow 16 bits, on x86 without VNNI."""
    source = onnx_file(
        tmp_path / "m.onnx",
        """(float[4, 32] x) => (float[4, 8] y) {
            y = com.microsoft.DynamicQuantizeMatMul(x, weights, scale)
        }""",
        weights=(np.sign(normal(32, 8)) * 127).astype("int8"),
        scale=np.float32(0.01),
    )
    verification = lstmconv.convert(source, tmp_path / "m.tflite").verification
    assert verification.snr_db > 20
    assert {check.reference_runtime for check in verification.gates} == {"onnxruntime"}
