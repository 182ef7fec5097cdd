"""What cannot bear rounding is not rounded, with no search and no option."""

import numpy as np
import pytest

import lstmconv
from tests.passes.quantize.networks import (
    FEATURES,
    STEPS,
    UNITS,
    WINDOW,
    around_lstm,
    decibels,
    measured,
    played,
    precisions,
)
from tests.passes.quantize.support import litert, micro, tflite_graph
from tests.support import OnnxRuntime, normal, onnx_file

SAMPLES, OTHERS = normal(100, *WINDOW), normal(30, *WINDOW)
LOWEST = np.finfo("float32").min


def quantized(source, samples=SAMPLES, target="m.tflite", **options):
    options = {"quantize": "int8", "float_io": True, "verify": False} | options
    return lstmconv.convert(source, source.with_name(target), calibration=samples, **options)


def with_loudness(samples, seed):
    """The frames span 50 dB."""
    gains = 10 ** np.random.default_rng(seed).uniform(-2.5, 0, (*samples.shape[:2], 1, 1))
    return (samples * gains).astype("float32")


def test_raw_units_are_normalized_before_the_first_rounding(tmp_path):
    mean, spread = np.float32([15, 1013, 0.6, -3]), np.float32([9, 8, 0.1, 0.01])
    front = "c = Sub(x, mean) a = Div(c, spread)"
    source = around_lstm(tmp_path / "m.onnx", front, mean=mean, spread=spread)
    result = quantized(source, SAMPLES * spread + mean)
    assert measured(source, result, OTHERS * spread + mean) > 28
    assert precisions(result) == {"lstm0": "int8", "dense0": "int8"}


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_a_spectrogram_stays_in_floats_with_its_layers(precision, tmp_path):
    front = """re = MatMul(x, cos) im = MatMul(x, sin) p = Mul(re, re) q = Mul(im, im)
        power = Add(p, q) size = Sqrt(power) level = Log(size) a = Mul(level, gain)"""
    bases = {"cos": normal(FEATURES, FEATURES), "sin": normal(FEATURES, FEATURES, seed=1)}
    source = around_lstm(tmp_path / "m.onnx", front, gain=np.float32(0.3), **bases)
    result = quantized(source, with_loudness(SAMPLES, 0), quantize=precision)
    assert measured(source, result, with_loudness(OTHERS, 1)) > 27
    floats = {name for name, each in precisions(result).items() if each == "float32"}
    assert floats == {"dense0", "dense1"}
    assert all("logarithm" in each.why for each in result.plan if each.layer in floats)


def test_a_layer_before_a_layer_norm_is_no_spectrogram(tmp_path):
    front = """d = MatMul(x, M) p = Mul(d, d) v = ReduceMean(p, last) s = Sqrt(v) a = Div(d, s)"""
    weights = {"M": normal(FEATURES, FEATURES), "last": np.int64([-1])}
    result = quantized(around_lstm(tmp_path / "m.onnx", front, **weights))
    assert set(precisions(result).values()) == {"int8"}


def test_squares_are_not_rounded_on_their_way_to_a_logarithm(tmp_path):
    back = "d = MatMul(h, head) p = Mul(d, d) q = Add(p, floor) y = Log(q)"
    source = around_lstm(tmp_path / "m.onnx", back=back, floor=np.float32(1e-3))
    result = quantized(source, quantize="int16x8")
    (note,) = (each.text for each in result.diagnostics if each.code == "float-fallback")
    assert all(f"{kind} in node" in note for kind in ("mul", "add", "log"))
    assert measured(source, result, OTHERS) > 25
    assert set(precisions(result).values()) == {"int16x8"}


@pytest.mark.parametrize("float_io", [False, True])
def test_a_mask_s_value_is_compared_exactly(float_io, tmp_path):
    front = "pads = Equal(x, mask) a = Where(pads, zero, x)"
    source = around_lstm(tmp_path / "m.onnx", front, mask=np.float32(-9), zero=np.float32(0))
    result = quantized(source, profile="micro", float_io=float_io)
    padded = OTHERS.copy()
    padded[:, [0, 1, -2]] = -9
    assert measured(source, result, padded, micro) > 22
    assert result.inputs[0].dtype == "float32"
    assert float_io != any("compares it with -9" in note for note in result.notes)


def test_a_float_comparison_is_named_on_an_npu(tmp_path):
    front = "low = Less(x, zero) halved = Mul(x, half) a = Where(low, halved, x)"
    source = around_lstm(tmp_path / "m.onnx", front, zero=np.float32(0), half=np.float32(0.5))
    result = quantized(source, profile="ethos-u", float_io=False)
    assert result.inputs[0].dtype == "int8"
    assert any(
        n.code == "float-fallback" and "less in node 0" in n.text for n in result.diagnostics
    )


@pytest.mark.parametrize("masked", [-1e9, LOWEST, -np.inf])
@pytest.mark.parametrize("target", ["m.tflite", "m.nnapi.json"])
def test_an_attention_mask_sets_no_scale(masked, target, tmp_path):
    """The mask also holds a bias for each distance, which a scale from the mask would wipe out."""
    back = """rows = Reshape(all, shape) columns = Transpose<perm = [0, 2, 1]>(rows)
        scores = MatMul(rows, columns) causal = Add(scores, mask)
        shares = Softmax(causal) y = MatMul(shares, rows)"""
    distances = np.subtract.outer(np.arange(STEPS), np.arange(STEPS))
    mask = np.where(distances < 0, masked, -0.5 * distances).astype("float32")
    shape = np.int64([1, STEPS, UNITS])
    source = around_lstm(tmp_path / "m.onnx", back=back, mask=mask, shape=shape)
    result = quantized(source, target=target, verify=True)
    assert result.verification.snr_db > 24
    assert precisions(result) == {"lstm0": "int8"}


@pytest.mark.parametrize(("profile", "runtime"), [("litert", litert), ("micro", micro)])
def test_a_runaway_cell_does_not_set_the_scale_of_the_state(profile, runtime, tmp_path):
    """Two cells count up for ever, and h and c share one tensor."""
    text = f"""(float[1, 1, {FEATURES}] x, float[2, 1, {UNITS}] s)
        => (float[1, 1, 3] y, float[2, 1, {UNITS}] s_out) {{
        h0, c0 = Split<num_outputs = 2>(s)
        all, h, c = LSTM<hidden_size = {UNITS}>(x, W, R, B, "", h0, c0)
        y = MatMul(h, head) s_out = Concat<axis = 0>(h, c)
    }}"""
    bias = np.zeros((8, UNITS), "float32")
    bias[[0, 2, 3], :2] = 14
    gates = {"W": normal(1, 4 * UNITS, FEATURES, scale=0.4), "R": normal(1, 4 * UNITS, UNITS) / 5}
    weights = gates | {"B": bias.reshape(1, -1), "head": normal(UNITS, 3)}
    source = onnx_file(tmp_path / "m.onnx", text, **weights)
    options = {"quantize": "int16x8", "profile": profile, "verify": True}
    result = quantized(source, normal(600, 1, 1, FEATURES), **options)
    assert set(precisions(result).values()) == {"int16x8"}

    frames, run, state = normal(1500, 1, 1, FEATURES), OnnxRuntime(source), np.zeros((2, 1, UNITS))
    expected = []
    for frame in frames:
        y, state = run(frame, state.astype("float32"))
        expected.append(y)
    assert state.max() > 1000
    assert decibels(np.array(expected), played(result, frames, runtime)) > 35
    states = [check for check in result.verification.checks if check.output == "s_out"]
    assert not states[0].required
    assert states[0].snr_db < 20 < 35 < result.verification.snr_db


def test_a_cell_that_counts_and_comes_back_keeps_its_range(tmp_path):
    """The output changes its sign just when the count passes 0."""
    text = """(float[200, 1, 1] x) => (float[200, 1, 1, 1] y) {
        y = LSTM<hidden_size = 1>(x, W, R, B)
    }"""
    weights = {"W": np.float32([0, 0, 0, 5]).reshape(1, 4, 1), "R": np.zeros((1, 4, 1), "float32")}
    source = onnx_file(tmp_path / "m.onnx", text, B=np.float32([[15] * 3 + [0] * 5]), **weights)
    turns = np.random.default_rng(0).integers(70, 95, (20, 1))
    samples = np.where(np.arange(200) < turns, 1, -1).astype("float32").reshape(20, 200, 1, 1)
    result = quantized(source, samples, quantize="int16x8")
    assert [(each.form, each.precision) for each in result.plan] == [("loop", "int16x8")]
    assert measured(source, result, samples) > 25


def test_a_cell_that_a_layer_reads_is_not_saturated(tmp_path):
    text = f"""(float[40, 1, {FEATURES}] x) => (float[1, 1, 3] y) {{
        all, h, c = LSTM<hidden_size = {UNITS}>(x, W, R, B) y = MatMul(c, head)
    }}"""
    bias = np.zeros((8, UNITS), "float32")
    bias[[0, 2, 3]] = [[9], [9], [1.5]]
    gates = {"W": normal(1, 4 * UNITS, FEATURES) / 2, "R": normal(1, 4 * UNITS, UNITS) / 20}
    weights = gates | {"B": bias.reshape(1, -1), "head": normal(UNITS, 3)}
    source = onnx_file(tmp_path / "m.onnx", text, **weights)
    result = quantized(source, normal(60, 40, 1, FEATURES), quantize="int16x8", profile="micro")
    assert measured(source, result, normal(20, 40, 1, FEATURES), micro) > 25


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
@pytest.mark.parametrize(
    "masking",
    [
        "off = Sub(one, m) low = Mul(off, huge) causal = Add(scores, low)",
        "on = Greater(m, half) causal = Where(on, scores, endless)",
    ],
)
def test_a_mask_that_is_computed_from_an_input_sets_no_scale(masking, precision, tmp_path):
    text = f"""(float[{STEPS}, 1, {FEATURES}] x, float[1, {STEPS}] m) => (float[1, {UNITS}] y) {{
        all = LSTM<hidden_size = {UNITS}>(x, W, R) rows = Reshape(all, shape)
        column = MatMul(rows, query) scores = Transpose(column) {masking}
        shares = Softmax(causal) y = MatMul(shares, rows)
    }}"""
    numbers = {"one": 1, "half": 0.5, "huge": -1e9, "endless": -np.inf}
    weights = {name: np.float32(each) for name, each in numbers.items() if name in masking}
    weights |= {"W": normal(1, 4 * UNITS, FEATURES) / 2, "R": normal(1, 4 * UNITS, UNITS) / 5}
    weights |= {"shape": np.int64([STEPS, UNITS]), "query": normal(UNITS, 1)}
    source = onnx_file(tmp_path / "m.onnx", text, **weights)
    lengths = np.random.default_rng(0).integers(2, STEPS, (len(SAMPLES), 1, 1))
    samples = {"x": SAMPLES, "m": (np.arange(STEPS) < lengths).astype("float32")}
    result = quantized(source, samples, quantize=precision, float_io=False, verify=True)
    assert set(precisions(result).values()) == {precision}
    assert result.verification.snr_db > 24


@pytest.mark.parametrize(("loudness", "dtype"), [(1, "int8"), (1e-3, "float32")])
def test_a_mask_of_0_takes_floats_only_if_a_quiet_step_would_be_masked(loudness, dtype, tmp_path):
    front = "pads = Equal(x, zero) a = Where(pads, one, x)"
    source = around_lstm(tmp_path / "m.onnx", front, zero=np.float32(0), one=np.float32(1))
    samples = SAMPLES.copy()
    samples[:, 3] *= loudness
    assert quantized(source, samples, float_io=False).inputs[0].dtype == dtype


def test_dynamic_leaves_a_layer_on_raw_units_in_floats(tmp_path):
    spread = np.float32([10, 1000, 0.1, 1])
    weights = normal(1, 4 * UNITS, FEATURES, scale=0.4) / spread
    source = around_lstm(tmp_path / "m.onnx", W=weights)
    result = lstmconv.convert(source, tmp_path / "m.tflite", quantize="dynamic")
    assert precisions(result)["lstm0"] == "float32"
    assert measured(source, result, OTHERS * spread) > 35


@pytest.mark.parametrize(("profile", "precision"), [("litert", "dynamic"), ("micro", "float32")])
def test_a_divisor_is_not_rounded_to_0(profile, precision, tmp_path):
    back = "m = MatMul(h, head) d = Tanh(m) p = Mul(d, d) size = Sqrt(p) y = Div(p, size)"
    source = around_lstm(tmp_path / "m.onnx", back=back)
    result = quantized(source, profile=profile)
    assert precisions(result) == {"lstm0": "int8", "dense0": precision}
    assert measured(source, result, SAMPLES, micro if profile == "micro" else litert) > 25


def test_layers_that_share_their_weights_store_them_once(tmp_path):
    back = f"""b = MatMul(h, down) again, last = LSTM<hidden_size = {UNITS}>(b, W, R, "", "", h)
        y = MatMul(last, head)"""
    source = around_lstm(tmp_path / "m.onnx", back=back, down=normal(UNITS, FEATURES))
    result = quantized(source, quantize="int16x8")
    tensors = tflite_graph(result.files[0]).tensors
    matrices = [t.data for t in tensors if t.data is not None and t.shape == (4 * UNITS, UNITS)]
    assert len({each.tobytes() for each in matrices}) == 1
