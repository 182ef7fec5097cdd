"""Mixed precision: the search for the layers to raise, and `precision` to choose them."""

import json
import shlex

import numpy as np
import pytest

import lstmconv
from lstmconv import UnsupportedError, UsageError, VerificationError
from tests.passes.quantize.networks import (
    FEATURES,
    UNITS,
    WINDOW,
    around_lstm,
    decibels,
    measured,
    played,
    precisions,
)
from tests.passes.quantize.support import litert, micro, operators, ort, tflite_graph
from tests.support import OnnxRuntime, normal, onnx_file

SAMPLES, OTHERS = normal(100, *WINDOW), normal(30, *WINDOW)
INT8 = {"quantize": "int8", "calibration": SAMPLES}
TARGETS = {
    "litert": ("m.tflite", {}, litert),
    "micro": ("m.tflite", {"profile": "micro"}, micro),
    "onnx": ("m2.onnx", {}, ort),
}


@pytest.fixture
def plain(tmp_path):
    return around_lstm(tmp_path / "m.onnx")


@pytest.fixture
def lopsided(tmp_path):
    """One channel between two dense layers is huge, and the second layer ignores it."""
    first, second = normal(UNITS, 8), normal(8, 3)
    first[:, 0] *= 150
    second[0] = 0
    back = "wide = MatMul(h, first) cut = Relu(wide) y = MatMul(cut, second)"
    return around_lstm(tmp_path / "m.onnx", back=back, first=first, second=second)


def test_a_model_that_meets_its_bound_stays_all_integers(plain, tmp_path):
    result = lstmconv.convert(plain, tmp_path / "m.tflite", **INT8)
    assert precisions(result) == {"lstm0": "int8", "dense0": "int8"}
    assert [port.dtype for port in (*result.inputs, *result.outputs)] == ["int8", "int8"]
    assert "DEQUANTIZE" not in operators(result.files[0])


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_layers_around_a_costly_tensor_are_raised(lopsided, target, tmp_path):
    name, options, runtime = TARGETS[target]
    plainly = lstmconv.convert(lopsided, tmp_path / name, verify=False, **INT8, **options)
    assert measured(lopsided, plainly, OTHERS, runtime) < 15

    result = lstmconv.convert(lopsided, tmp_path / name, **INT8, **options)
    cell = "weight-only" if target == "onnx" else "int8"
    assert precisions(result) == {"lstm0": cell, "dense0": "int16x8", "dense1": "int16x8"}
    assert [port.dtype for port in (*result.inputs, *result.outputs)] == ["int8", "int8"]
    assert measured(lopsided, result, OTHERS, runtime) > max(20, result.verification.snr_db - 3)
    raised = [each for each in result.plan if each.precision == "int16x8"]
    assert [each.extra_bytes for each in raised] == [8, 3]
    assert all("it alone gives an SNR" in each.why for each in raised)
    assert "these are in int16x8 and not int8, which takes 11 more bytes: dense0, dense1" in (
        result.notes
    )


def test_a_target_without_16_bits_raises_to_floats(lopsided, tmp_path):
    result = lstmconv.convert(lopsided, tmp_path / "m.nnapi.json", **INT8)
    assert precisions(result) == {"lstm0": "int8", "dense0": "float32", "dense1": "float32"}


def test_min_snr_sets_the_goal_and_a_fused_layer_stays_fused(plain, tmp_path):
    plainly = lstmconv.convert(plain, tmp_path / "m.tflite", float_io=True, **INT8)
    goal = plainly.verification.snr_db + 2
    result = lstmconv.convert(plain, tmp_path / "m.tflite", float_io=True, min_snr=goal, **INT8)
    assert result.verification.snr_db >= goal
    assert (result.plan[0].form, result.plan[0].precision) != ("fused", "int8")
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in operators(result.files[0])
    pinned = {"precision": precisions(result), "verify": False, "float_io": True}
    assert (
        lstmconv.convert(plain, format="tflite", **INT8, **pinned).data
        == result.files[0].read_bytes()
    )


@pytest.mark.parametrize("profile", ["litert", "ethos-u"])
def test_a_goal_that_only_a_float_model_meets_fails(plain, profile, tmp_path):
    with pytest.raises(VerificationError) as failure:
        lstmconv.convert(plain, tmp_path / "m.tflite", min_snr=90, profile=profile, **INT8)
    found = failure.value.verification
    assert 25 < found.snr_db < 45
    assert any("missed the bound too" in note for note in found.notes)
    assert not (tmp_path / "m.tflite").exists()


def test_max_drop_sets_the_goal(lopsided, tmp_path):
    run = OnnxRuntime(lopsided, checked=False)
    samples = normal(300, *WINDOW)
    labels = np.array([run(x)[0].argmax() for x in samples])
    options = {"inputs": samples, "labels": labels, "max_drop": "4%"}
    result = lstmconv.convert(lopsided, tmp_path / "m.tflite", **INT8, **options)
    assert result.verification.task.other >= 0.96
    assert precisions(result)["dense1"] == "int16x8"


def test_integer_inputs_in_raw_units_are_widened_and_the_layers_are_not(tmp_path):
    mean, spread = np.float32([15, 1013, 3, -3]), np.float32([9, 8, 2, 1])
    front = "c = Sub(x, mean) a = Div(c, spread)"
    source = around_lstm(tmp_path / "m.onnx", front, mean=mean, spread=spread)
    options = INT8 | {"calibration": SAMPLES * spread + mean}
    result = lstmconv.convert(source, tmp_path / "m.tflite", **options)
    assert precisions(result) == {"lstm0": "int8", "dense0": "int8", "inputs": "int16x8"}
    assert result.inputs[0].dtype == "int16"
    assert measured(source, result, OTHERS * spread + mean) > 25


def test_a_stream_that_drifts_is_judged_and_raised_over_thousands_of_frames(tmp_path):
    """The GRU's state moves so slowly that 8 bits lose its steps."""
    text = f"""(float[T, 1, {FEATURES}] x) => (float[T, 1, 1, 2] y) {{
        all = GRU<hidden_size = {UNITS}, linear_before_reset = 1>(x, W, R, B) y = MatMul(all, head)
    }}"""
    bias = np.zeros((1, 6 * UNITS), "float32")
    bias[0, :UNITS] = 5
    gates = {"W": normal(1, 3 * UNITS, FEATURES) / 2, "R": normal(1, 3 * UNITS, UNITS) / 5}
    source = onnx_file(tmp_path / "m.onnx", text, B=bias, head=normal(UNITS, 2), **gates)
    options = {"stream": 1, "state": "carry", "profile": "micro", "float_io": True}
    clips = {"calibration": normal(30, 40, 1, FEATURES)}
    result = lstmconv.convert(source, tmp_path / "m.tflite", **INT8 | clips, **options)
    assert max(check.calls for check in result.verification.gates) == 4000

    frames = normal(3000, 1, FEATURES)
    (expected,) = OnnxRuntime(source)(frames)
    found = decibels(expected, played(result, frames[:, None], micro)[:, 0])
    assert found > max(20, min(result.verification.snr_db - 3, 30))


@pytest.mark.parametrize("quantize", ["int8", "int16x8", "dynamic", "float16"])
def test_precision_keeps_a_layer_in_floats(lopsided, quantize, tmp_path):
    options = {"calibration": SAMPLES} if "int" in quantize else {}
    options |= {"quantize": quantize, "precision": {"lstm0": "float32"}, "verify": False}
    result = lstmconv.convert(lopsided, tmp_path / "m.tflite", **options)
    assert precisions(result) == {"lstm0": "float32", "dense0": quantize, "dense1": quantize}
    types = {t.shape: t.type for t in tflite_graph(result.files[0]).tensors if t.data is not None}
    assert types[UNITS, UNITS] == "FLOAT32" != types[8, UNITS]
    assert result.plan[0].form == "fused"


def test_a_later_pattern_overrides_an_earlier_one_and_the_search_leaves_both(lopsided, tmp_path):
    chosen = {"precision": {"*": "float32", "dense?": "int16x8"}}
    result = lstmconv.convert(lopsided, tmp_path / "m.tflite", **INT8, **chosen)
    floats = dict.fromkeys(["lstm0", "inputs", "outputs"], "float32")
    assert precisions(result) == floats | {"dense0": "int16x8", "dense1": "int16x8"}
    with pytest.raises(VerificationError) as failure:
        lstmconv.convert(lopsided, tmp_path / "m.tflite", precision={"dense*": "int8"}, **INT8)
    assert any("but dense0, dense1, which" in note for note in failure.value.verification.notes)


def test_a_precision_that_cannot_be_had_is_explained(plain, tmp_path):
    with pytest.raises(UsageError, match=r"(?s)no layer named 'conv0'.*lstm0, dense0"):
        lstmconv.convert(plain, tmp_path / "m.tflite", precision={"conv0": "float32"}, **INT8)
    with pytest.raises(UsageError, match="keeps the inputs in float32"):
        lstmconv.convert(
            plain, format="tflite", precision={"inputs": "int8"}, float_io=True, **INT8
        )
    with pytest.raises(UnsupportedError, match="no 16-bit operators"):
        lstmconv.convert(plain, tmp_path / "m.nnapi.json", precision={"dense0": "int16x8"}, **INT8)


def test_inspect_shows_the_names_and_the_hint_for_one_integer_layer_works(plain, command, tmp_path):
    assert list(json.loads(command("inspect", plain, "--json").stdout)["layers"]) == [
        "lstm0",
        "dense0",
    ]
    assert "dense0" in command("inspect", plain).stdout
    asked = ["convert", plain, "m.tflite", "--json"]
    refused = command(*asked, "--quantize", "dynamic", "--precision", "lstm0=int8")
    hint = json.loads(refused.stdout)["error"]["problems"][0]["hint"]
    np.save(tmp_path / "x.npy", SAMPLES)
    words = shlex.split(hint.partition(", with")[0])
    done = command(*asked, *words, "--calibration", tmp_path / "x.npy")
    assert [each["precision"] for each in json.loads(done.stdout)["plan"][:2]] == [
        "int8",
        "float32",
    ]
