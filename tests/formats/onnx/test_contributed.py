"""What onnxruntime's optimizer and quantizers write, judged by onnxruntime."""

import numpy as np
import pytest

import lstmconv
from tests.passes.quantize.support import snr
from tests.support import LiteRt, OnnxRuntime, assert_same, converted, normal, onnx_file, operators

RNG = np.random.default_rng(0)
WEIGHTS = {
    "vector": normal(6),
    "other": normal(6, seed=1),
    "matrix": normal(6, 5),
    "five": normal(5),
    "filters": normal(4, 4, 3),
    "four": normal(4),
    "rows": np.int64([-1, 6]),
    "where": np.int64([[1, 2], [0, -1]]),
    "grid": normal(2, 3, 3, 2),
    "one": np.int64([1]),
    "unit": np.float32(0.03),
    "wide": np.float32(0.2),
    "mid": np.uint8(120),
    "fine": np.float32(0.01),
    "scales": np.float32([0.01, 0.02, 0.005, 0.012, 0.008]),
    "bytes": RNG.integers(0, 256, (6, 5), np.uint8),
    "byte_filters": RNG.integers(0, 256, (4, 4, 3), np.uint8),
    "middles": np.full(5, 128, np.uint8),
    "center": np.uint8(128),
    "sums": RNG.integers(-2000, 2000, 5, np.int32),
    "filter_sums": RNG.integers(-2000, 2000, 4, np.int32),
}
FUSED = [
    'y = ms.FusedConv<activation="Relu", pads=[1,1]>(x, filters, four, x)',
    'y = ms.FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, filters)',
    'y = ms.FusedConv<activation="LeakyRelu", activation_params=[0.3]>(x, filters)',
    'y = ms.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, filters)',
    'a = Reshape(x, rows) y = ms.FusedGemm<activation="Tanh", alpha=0.5>(a, matrix, five)',
    'a = Reshape(x, rows) y = ms.FusedGemm<activation="Elu", activation_alpha=0.7>(a, matrix)',
    """a = Reshape(x, rows)
        y = ms.FusedGemm<activation="Selu", activation_alpha=1.5, activation_gamma=1.1>
        (a, matrix)""",
    "y = ms.FusedMatMul<alpha=0.25, transB=1>(x, x)",
    "y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transA=1>(x, x)",
    "y = ms.TransposeMatMul<transA=1>(x, x)",
    *(f"y = ms.{name}(x)" for name in ["Gelu", "FastGelu", "QuickGelu"]),
    *(f"y = ms.{name}(x, vector)" for name in ["BiasGelu", "FastGelu"]),
    "y = SimplifiedLayerNormalization(x, vector)",
    "a = Sin(x) b, , , c = ms.SkipLayerNormalization(x, a, vector, other, vector) y = Mul(b, c)",
    "a = Sin(x) y = ms.SkipSimplifiedLayerNormalization<epsilon=0.01>(x, a, vector, other)",
    "y = ms.GatherND(x, where)",
    "y = ms.Trilu(x)",
    "a = Unsqueeze(x, one) y = ms.GridSample(a, grid)",
]
QUANTIZED = [
    "b = QLinearConv(a, unit, mid, byte_filters, fine, center, wide, mid, filter_sums)",
    "b = QLinearMatMul(a, unit, mid, bytes, scales, middles, wide, mid)",
    "r = Reshape(a, rows) b = ms.QGemm(r, unit, mid, bytes, scales, middles, sums, wide, mid)",
    """t = Transpose<perm=[0,2,1]>(a)
        b = ms.QLinearConv<channels_last=1>(t, unit, mid, byte_filters, fine, center, wide, mid)""",
    *(f"b = ms.QLinear{name}(a, unit, mid, a, unit, mid, wide, mid)" for name in ["Add", "Mul"]),
    "b = ms.QLinearLeakyRelu<alpha=0.3>(a, unit, mid, wide, mid)",
    "b = ms.QLinearSigmoid(a, unit, mid, wide, mid)",
    "b = ms.QLinearSoftmax<axis=1, opset=13>(a, unit, mid, wide, mid)",
    "b = ms.QLinearAveragePool<kernel_shape=[2]>(a, unit, mid, wide, mid)",
    "b = ms.QLinearGlobalAveragePool(a, unit, mid, wide, mid)",
    "b = ms.QLinearConcat<axis=1>(wide, mid, a, unit, mid, a, unit, mid)",
    "c = Less(x, fine) b = ms.QLinearWhere(c, a, unit, mid, a, fine, mid, wide, mid)",
]
DYNAMIC = [
    "y = ms.DynamicQuantizeMatMul(x, bytes, scales, middles, five)",
    "a, s, z = DynamicQuantizeLinear(x) y = ms.MatMulIntegerToFloat(a, bytes, s, fine, z, center)",
]
X = normal(2, 4, 6)


def build(graph, folder):
    used = {name: array for name, array in WEIGHTS.items() if name in graph}
    text = f"(float[2, 4, 6] x) => (float[] y) {{ {graph} }}".replace("ms.", "com.microsoft.")
    source = onnx_file(folder / "source.onnx", text, **used)
    return source, OnnxRuntime(source, checked=False)(X)


def results(source, folder):
    yield lstmconv.run(source, X).values()
    yield OnnxRuntime(converted(source, folder / "m.onnx"))(X)
    yield LiteRt(converted(source, folder / "m.tflite"))(X)
    yield lstmconv.run(converted(source, folder / "m.nnapi.json"), X).values()


@pytest.mark.parametrize(
    ("operator", "formula"),
    [("Affine", lambda x: 2 * x + 0.5), ("ScaledTanh", lambda x: 2 * np.tanh(0.5 * x))],
)
def test_an_operator_that_the_standard_withdrew(operator, formula, tmp_path):
    graph = f"(float[4] x) => (float[4] y) {{ y = {operator}<alpha=2.0, beta=0.5>(x) }}"
    target = converted(onnx_file(tmp_path / "source.onnx", graph), tmp_path / "m.tflite")
    assert_same(LiteRt(target)(normal(4)), [formula(normal(4))])


@pytest.mark.parametrize("graph", FUSED)
def test_a_fused_operator(graph, tmp_path):
    source, expected = build(graph, tmp_path)
    for got in results(source, tmp_path):
        assert_same(got, expected)


@pytest.mark.parametrize("graph", QUANTIZED)
def test_a_quantized_operator_is_right_to_a_step(graph, tmp_path):
    graph = f"a = ms.QuantizeLinear(x, unit, mid) {graph} y = ms.DequantizeLinear(b, wide, mid)"
    source, (expected,) = build(graph, tmp_path)
    for (got,) in results(source, tmp_path):
        steps = np.abs(got - expected) / WEIGHTS["wide"]
        # The mean of two is often a tie, which may round either way.
        assert steps.max() < 1.01 and (steps.mean() < 0.1 or "Average" in graph)


def test_a_quantized_mean_is_the_mean(tmp_path):
    """onnxruntime defines this operator, and has no kernel for it."""
    graph = """(uint8[2, 4] x) => (uint8[2] y) {
        y = com.microsoft.QLinearReduceMean<axes=[1], keepdims=0>(x, unit, mid, unit, mid) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, unit=WEIGHTS["unit"], mid=WEIGHTS["mid"])
    x = np.uint8([[0, 10, 20, 50], [200, 200, 210, 210]])
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(x), [[20, 205]])


@pytest.mark.parametrize("graph", DYNAMIC)
def test_a_dynamically_quantized_product_keeps_its_bytes(graph, tmp_path):
    source, (expected,) = build(graph, tmp_path)
    assert all(snr(expected, got) > 35 for (got,) in results(source, tmp_path))
    assert "FULLY_CONNECTED" in operators(tmp_path / "m.tflite")
    assert (tmp_path / "m.onnx").read_bytes().count(b"DequantizeLinear")
