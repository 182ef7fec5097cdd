"""The figures of a quantized model: each layer's loss, and what random inputs may decide."""

import numpy as np
import pytest

import lstmconv
from lstmconv import VerificationError
from tests.passes.quantize.networks import FEATURES, UNITS, WINDOW, around_lstm
from tests.support import normal, onnx_file

SAMPLES = normal(100, *WINDOW)


def losses(verification):
    return {layer.name: layer.snr_db for layer in verification.layers}


@pytest.mark.parametrize("form", ["fused", "unrolled"])
def test_the_losses_of_the_layers_add_up_to_the_model_s_with_a_relu_too(form, tmp_path):
    front = "d = MatMul(x, M) a = Relu(d)"
    source = around_lstm(tmp_path / "m.onnx", front, M=normal(FEATURES, FEATURES))
    options = {"quantize": "int8", "calibration": SAMPLES, "lstm": form}
    found = lstmconv.convert(source, tmp_path / "m.tflite", **options).verification
    assert list(losses(found)) == ["dense0", "lstm0", "dense1"]
    total = -10 * np.log10(sum(10 ** (-each / 10) for each in losses(found).values()))
    assert abs(total - found.snr_db) < 1.5
    assert losses(found)["dense0"] > 28


@pytest.mark.parametrize("rounded", ["dense0", "lstm0", "dense1"])
def test_verify_blames_the_one_layer_that_was_rounded(rounded, tmp_path):
    source = around_lstm(tmp_path / "m.onnx", "a = MatMul(x, M)", M=normal(FEATURES, FEATURES))
    chosen = {"*": "float32", rounded: "int8"}
    options = {"quantize": "int8", "calibration": SAMPLES, "precision": chosen, "verify": False}
    (target,) = lstmconv.convert(source, tmp_path / "m.tflite", **options).files
    found = lstmconv.verify(source, target, inputs=SAMPLES)
    assert found.lossiest_layer == rounded
    assert abs(losses(found)[rounded] - found.snr_db) < 1
    assert all(each > 90 for name, each in losses(found).items() if name != rounded)


@pytest.fixture
def picky(tmp_path):
    """Its second layer takes the small difference of two large numbers."""
    first = normal(FEATURES, 16)
    second = normal(16, FEATURES)
    front = "up = MatMul(x, first) both = Concat<axis = 2>(up, x) a = MatMul(both, second)"
    cancelling = np.concatenate([40 * second, np.eye(FEATURES) - 40 * first @ second])
    return around_lstm(tmp_path / "m.onnx", front, first=first, second=cancelling.astype("float32"))


def test_random_inputs_alone_do_not_fail_narrow_weights(picky, tmp_path):
    found = lstmconv.convert(picky, tmp_path / "m.tflite", quantize="dynamic").verification
    assert (found.verdict, found.parameters_match) == ("within-bound", True)
    assert f"the SNR on random inputs is only {found.snr_db:.1f} dB" in "".join(found.notes)
    assert any("inputs='data.npz' measures it" in note for note in found.notes)
    assert lstmconv.verify(picky, tmp_path / "m.tflite", inputs=SAMPLES).verdict == "different"
    assert lstmconv.verify(picky, tmp_path / "m.tflite", min_snr=15).verdict == "different"


def test_real_inputs_raise_the_layers_of_a_dynamic_model(picky, tmp_path):
    result = lstmconv.convert(picky, tmp_path / "m.tflite", quantize="dynamic", inputs=SAMPLES)
    floats = [each.layer for each in result.plan if each.precision == "float32"]
    assert floats == ["dense0", "dense1"]
    assert result.verification.snr_db > 20


@pytest.mark.parametrize("quantize", ["dynamic", "float16"])
def test_another_function_in_narrow_weights_still_fails_without_data(quantize, tmp_path):
    source = around_lstm(tmp_path / "m.onnx")
    other = around_lstm(tmp_path / "other.onnx", head=1.2 * normal(UNITS, 3))
    (target,) = lstmconv.convert(other, tmp_path / "m.tflite", quantize=quantize).files
    assert lstmconv.verify(source, target).verdict == "different"


def test_a_state_that_is_the_only_output_decides(tmp_path):
    text = f"""(float[1, 1, {FEATURES}] x, float[1, 1, {UNITS}] h)
        => (float[1, 1, {UNITS}] h_out) {{
        all, h_out = GRU<hidden_size = {UNITS}>(x, W, R, "", "", h)
    }}"""
    gates = {"W": normal(1, 3 * UNITS, FEATURES) / 2, "R": normal(1, 3 * UNITS, UNITS) / 5}
    source = onnx_file(tmp_path / "m.onnx", text, **gates)
    options = {"quantize": "int8", "calibration": normal(50, 1, 1, FEATURES), "min_snr": 80}
    with pytest.raises(VerificationError, match="h_out"):
        lstmconv.convert(source, tmp_path / "m.tflite", **options)
