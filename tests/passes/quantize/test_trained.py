"""Quantizing a source that already has scales."""

import numpy as np
import pytest

import lstmconv
from lstmconv.ir import F32
from tests.passes.quantize.support import litert, ort, snr, tflite_graph
from tests.support import FIXTURES, normal, onnx_file


@pytest.mark.parametrize(("dtype", "offset"), [("int8", 0), ("uint8", 128)])
def test_trained_scales_are_kept(dtype, offset, tmp_path):
    text = """(float[6, 1, 4] x) => (float[1, 3] y) {
        xq = QuantizeLinear(x, sx, zx)  xr = DequantizeLinear(xq, sx, zx)
        all, h = LSTM<hidden_size = 8>(xr, w, r)
        hq = QuantizeLinear(all, sh, zh)  hr = DequantizeLinear(hq, sh, zh)
        last = Gather(hr, five)  row = Squeeze(last, zero)
        vq = QuantizeLinear(v, sv, zv)  vr = DequantizeLinear(vq, sv, zv)
        logits = Gemm<transB = 1>(row, vr)
        yq = QuantizeLinear(logits, sy, zy)  y = DequantizeLinear(yq, sy, zy)
    }"""
    trained = {"x": (0.04, -5), "h": (0.009, 2), "v": (0.031, 0), "y": (0.05, 37)}
    weights = {
        "w": normal(1, 32, 4, scale=0.4),
        "r": normal(1, 32, 8, scale=0.4),
        "v": normal(3, 8),
    }
    for name, (scale, zero_point) in trained.items():
        weights |= {f"s{name}": F32.type(scale), f"z{name}": np.array(zero_point + offset, dtype)}
    source = onnx_file(tmp_path / "m.onnx", text, five=np.array(5), zero=np.array([0]), **weights)
    options = {"quantize": "int8", "calibration": normal(20, 6, 1, 4), "profile": "micro"}
    result = lstmconv.convert(source, path := tmp_path / "m.tflite", **options)
    found = [(t.type, t.quantization) for t in tflite_graph(path).tensors if t.quantization]
    activations = {(q.scale, q.zero_point) for kind, q in found if kind == "INT8" and q.zero_point}
    assert activations == {(F32.type(s), z) for s, z in trained.values() if z}
    assert F32.type(0.031) in {q.scale for _, q in found}
    assert any("scales are kept" in note for note in result.notes)


@pytest.mark.parametrize(
    ("precision", "scale", "zero_point"),
    [
        ("float32", 0.04, 0),
        ("float32", 6 / 255, 0),
        ("int16x8", 0.04, 0),
        ("int8", 0.04, 0),
        ("int8", 0.005, 100),
    ],
)
def test_range_that_acts_as_an_activation_still_does(precision, scale, zero_point, tmp_path):
    text = """(float[8, 4] x) => (float[8, 6] y) {
        a = MatMul(x, m)  aq = QuantizeLinear(a, s, z)  ar = DequantizeLinear(aq, s, z)
        joined = Concat<axis = 1>(ar, x)
        yq = QuantizeLinear(joined, sy, zy)  y = DequantizeLinear(yq, sy, zy)
    }"""
    scales = {"s": F32.type(scale), "z": np.uint8(zero_point)}
    scales |= {"sy": F32.type(0.08), "zy": np.uint8(128)}
    source = onnx_file(tmp_path / "m.onnx", text, m=normal(4, 2, scale=2), **scales)
    samples = {"calibration": normal(20, 8, 4), "float_io": True} if "int" in precision else {}
    path = tmp_path / "m.tflite"
    lstmconv.convert(source, path, quantize=precision, verify=False, **samples)
    feeds = {"x": normal(8, 4)}
    assert snr(ort(source)(feeds)["y"], litert(path)(feeds)["y"]) > 25


def test_replaced_scales_get_a_note(tmp_path):
    options = {"quantize": "int8", "calibration": normal(4, 24, 3), "verify": False}
    first = lstmconv.convert(FIXTURES / "gestures.onnx", tmp_path / "m.tflite", **options)
    second = lstmconv.convert(first.files[0], tmp_path / "again.tflite", **options)
    assert not any("scales" in note for note in first.notes)
    assert any("scales are replaced" in note for note in second.notes)
