"""The operators around an LSTM: from ONNX to TFLite and back, at fixed and dynamic sizes."""

import numpy as np
import onnx
import pytest

import lstmconv
from tests.support import LiteRt, Micro, OnnxRuntime, assert_same, converted, normal, onnx_file

WEIGHTS = {
    "vector": normal(4),
    "positive": np.abs(normal(4, seed=1)) + 0.5,
    "column": normal(4, 1),
    "matrix": normal(4, 5),
    "filters": normal(6, 4, 3),
    "grouped": normal(6, 2, 3),
    "depthwise": normal(8, 1, 3),
    "planar": normal(3, 1, 2, 3),
    "spread": normal(4, 6, 3),
    "planar_spread": normal(4, 1, 2, 3),
    "six": normal(6),
    "cubic": normal(3, 1, 2, 2, 3),
    "cubic_spread": normal(1, 2, 2, 2, 3),
    "volume": np.int64([0, 1, 2, 2, -1]),
    "pairs": np.int64([0, 2, -1, 2]),
    "signal": np.int64([0, -1, 1]),
    "block": np.int64([1, 4]),
    "window": np.hanning(8).astype("float32"),
    "stride3": np.int64(3),
    "twelve": np.int64(12),
    "long": np.int64(128),
    "doubling": np.float32([1, 1, 2]),
    "uneven_scales": np.float32([1, 1, 0.7]),
    "planar_scales": np.float32([1, 1, 2, 3]),
    "infinite": np.float32(-np.inf),
    "half": np.float32(0.5),
    "ends": np.float32([0, 1]),
    "scalar": np.int64(2),
    "start": np.int64(0),
    "stride": np.int64(1),
    **{
        name: np.int64([n])
        for name, n in {"zero": 0, "one": 1, "two": 2, "last": -1, "back": -2, "far": 99}.items()
    },
    "first": np.int64([-(2**62)]),
    "ten": np.int64([10]),
    "picks": np.int64([3, -1, 0]),
    "widths": np.int64([0, 1, 2, 0, 0, 3]),
    "crop": np.int64([0, 0, -1, 0, 1, 0]),
    "repeats": np.int64([1, 2, 3]),
    "uneven": np.int64([1, 3]),
    "rows": np.int64([0, -1]),
}
UNARY = (
    "Abs Ceil Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Round Selu"
)
GRAPHS = [
    *(f"y = {name}(x)" for name in f"{UNARY} Sigmoid Sign Sin Softplus Softsign Tanh Celu".split()),
    *(f"a = Exp(x) y = {name}(a)" for name in ["Log", "Sqrt", "Reciprocal"]),
    *(
        f"y = {name}(x, column)"
        for name in ["Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu", "Mean"]
    ),
    *(
        f"a = {name}(x, column) y = Where(a, x, half)"
        for name in ["Less", "Greater", "GreaterOrEqual"]
    ),
    *(f"y = Reduce{name}(x, last)" for name in ["Sum", "Mean", "Max", "Min", "L2", "LogSumExp"]),
    *(f'y = Pad<mode="{mode}">(x, widths)' for mode in ["constant", "reflect", "edge", "wrap"]),
    'y = Gelu<approximate="tanh">(x)',
    "y = Mod<fmod=1>(x, half)",
    "y = Clip(x, , half)",
    "a = Abs(x) y = Pow(a, half)",
    "y = Pad(x, crop, half)",
    "y = ReduceMean<keepdims=0>(x, one)",
    "a = ArgMax<axis=2, keepdims=0>(x) y = Cast<to=1>(a)",
    "y = Softmax<axis=1>(x)",
    "y = LogSoftmax(x)",
    "y = CumSum<reverse=1, exclusive=1>(x, scalar)",
    "y = BatchNormalization(x, vector, vector, vector, positive)",
    "y = InstanceNormalization(x, vector, positive)",
    "a = Transpose<perm=[0,2,1]>(x) y = LayerNormalization(a, positive, vector)",
    "a = Transpose<perm=[0,2,1]>(x) b = MatMul(a, matrix) y = Relu(b)",
    "a = Transpose<perm=[0,2,1]>(x) y = MatMul(a, x)",
    "y = Conv<pads=[1,1]>(x, filters)",
    "y = Conv<pads=[4,0], dilations=[2]>(x, filters)",
    'y = Conv<strides=[2], auto_pad="SAME_UPPER">(x, filters)',
    'y = Conv<strides=[2], auto_pad="SAME_LOWER">(x, filters)',
    "y = Conv<group=2>(x, grouped)",
    "y = Conv<group=4, dilations=[2]>(x, depthwise)",
    "a = Unsqueeze(x, one) y = Conv<strides=[1,2], pads=[0,1,1,0]>(a, planar)",
    "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
    "y = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)",
    "y = MaxPool<kernel_shape=[2], dilations=[3]>(x)",
    "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
    "y = AveragePool<kernel_shape=[3], pads=[2,0], count_include_pad=1>(x)",
    "y = GlobalAveragePool(x)",
    "y = Slice(x, back, far, two)",
    "y = Slice(x, last, zero, two, back)",
    "y = Slice(x, one, last, two, two)",
    "a = Slice(x, zero, far, two) y = Slice(a, last, first, two, last)",
    "a = Shape<start=2>(x) b = Sub(a, ten) y = Slice(x, zero, b, two)",
    "y = Gather<axis=1>(x, picks)",
    "y = Gather<axis=2>(x, last)",
    "a = ArgMin<axis=2>(x) y = GatherElements<axis=2>(x, a)",
    "a, b = Split<axis=1>(x, uneven) y = Concat<axis=1>(b, a)",
    "y = Tile(x, repeats)",
    "y = Flatten<axis=2>(x)",
    "y = Reshape(x, rows)",
    "a = Shape(x) y = Expand(column, a)",
    "a = Shape(x) b = Gather(a, scalar) c = Range(start, b, stride) y = Cast<to=1>(c)",
    "y, i = TopK<axis=1>(x, two)",
    *(f"y = {name}(x)" for name in ["Atan", "Sinh", "Cosh", "Asinh", "LpNormalization", "Hardmax"]),
    *(f"a = Sin(x) b = Mul(a, half) y = {name}(b)" for name in ["Tan", "Asin", "Acos", "Atanh"]),
    "a = Cosh(x) b = Add(a, half) y = Acosh(b)",
    "a = Less(x, half) b = Where(a, infinite, x) c = IsInf(b) y = Where(c, half, x)",
    "a = Unsqueeze(x, one) b = Transpose<perm=[0,2,1,3]>(a) y = LRN<size=3, alpha=0.5>(b)",
    "y = LpPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
    "y = GlobalLpPool(x)",
    "y = MeanVarianceNormalization<axes=[0,2]>(x)",
    "y = Resize(x, , doubling)",
    """y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">
        (x, , uneven_scales)""",
    'y = Resize<mode="linear">(x, , uneven_scales)',
    'a = Unsqueeze(x, one) y = Resize<mode="linear">(a, , planar_scales)',
    """a = Unsqueeze(x, one)
        y = Resize<mode="linear", coordinate_transformation_mode="align_corners">
        (a, , planar_scales)""",
    'a = Unsqueeze(x, one) y = Resize<mode="cubic">(a, , planar_scales)',
    "a = Unsqueeze(x, two) y = DepthToSpace<blocksize=2>(a)",
    """a = Unsqueeze(x, two) b = DepthToSpace<blocksize=2, mode="CRD">(a)
        y = SpaceToDepth<blocksize=2>(b)""",
    "a = Reshape(x, volume) y = Conv<pads=[1,0,1,0,1,1], strides=[1,1,2]>(a, cubic)",
    "a = Reshape(x, volume) y = ConvTranspose<strides=[2,1,2]>(a, cubic_spread)",
    "a = Reshape(x, volume) y = AveragePool<kernel_shape=[2,2,3], pads=[1,0,1,0,1,1]>(a)",
    "a = Reshape(x, volume) y = MaxPool<kernel_shape=[2,1,2], strides=[1,1,2]>(a)",
    *(
        f"""a = Unsqueeze(x, one) b = Reshape(x, pairs) c = Slice(b, zero, two, two)
            y = GridSample<mode="{mode}", padding_mode="{padding}">(a, c)"""
        for mode, padding in [("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection")]
    ),
    "a = Reshape(x, signal) y = STFT(a, stride3, window)",
    "a = Reshape(x, signal) y = DFT<onesided=1>(a, long, stride)",
    "a = Reshape(x, signal) b = DFT(a, twelve, stride) y = DFT<inverse=1>(b, , stride)",
    """n = Shape<start=2>(x) m = Mul(n, two) k = Add(m, two) image = Concat<axis=0>(one, k)
        y = Col2Im<strides=[1,2]>(x, image, block)""",
    "a = ArgMax<axis=1>(x) b = Slice(x, zero, one, one) y = ScatterElements<axis=1>(x, a, b)",
    *(
        f"""a = Greater(x, half) b = Cast<to=7>(a) c = Neg(b) d = Tanh(x)
            y = ScatterElements<axis=1{reduction}>(x, c, d)"""
        for reduction in ["", ', reduction="add"', ', reduction="mul"', ', reduction="max"']
    ),
    "a = ArgMax<axis=1, keepdims=0>(x) b = Neg(a) y = Gather(matrix, b)",
    "y = Trilu(x)",
    "y = Trilu<upper=0>(x, scalar)",
    "y = ConvTranspose(x, spread, six)",
    "y = ConvTranspose<strides=[2], pads=[1,0], output_padding=[1]>(x, spread, six)",
    "y = ConvTranspose<strides=[5], pads=[0,2]>(x, spread, six)",
    "y = ConvTranspose<strides=[2], dilations=[3], group=2, pads=[4,1]>(x, spread)",
    'y = ConvTranspose<strides=[2], auto_pad="SAME_UPPER">(x, spread)',
    'y = ConvTranspose<strides=[2], auto_pad="SAME_LOWER">(x, spread)',
    "a = Unsqueeze(x, two) y = ConvTranspose<strides=[3,2], group=4>(a, planar_spread)",
]


def build(path, graph, shape):
    weights = {name: array for name, array in WEIGHTS.items() if name in graph}
    onnx_file(path, f"(float[{shape}] x) => (float y) {{ {graph} }}", opset=20, **weights)
    model = onnx.load(path)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def reference(path, x):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, {"x": x})


@pytest.mark.parametrize("graph", GRAPHS)
def test_at_dynamic_sizes_there_and_back(graph, tmp_path):
    source = build(tmp_path / "source.onnx", graph, "batch, 4, length")
    there = converted(source, tmp_path / "there.tflite")
    calls = [
        lambda x: lstmconv.run(source, x).values(),
        LiteRt(there),
        OnnxRuntime(converted(there, tmp_path / "back.onnx")),
        OnnxRuntime(converted(source, tmp_path / "same.onnx")),
    ]
    for x in (normal(2, 4, 9), normal(3, 4, 12)):
        for call in calls:
            assert_same(call(x), reference(source, x))


@pytest.mark.parametrize("graph", GRAPHS)
def test_on_micro_in_nnapi_and_in_an_old_opset(graph, tmp_path):
    source, x = build(tmp_path / "source.onnx", graph, "2, 4, 9"), normal(2, 4, 9)
    old = converted(source, tmp_path / "old.onnx", opset=18 if "reduction" in graph else 11)
    assert_same(OnnxRuntime(old)(x), reference(source, x))
    nnapi = converted(source, tmp_path / "m.nnapi.json")
    assert_same(OnnxRuntime(converted(nnapi, tmp_path / "back.onnx"))(x), reference(source, x))
    on_micro = Micro(converted(source, tmp_path / "m.tflite", profile="micro"))
    assert_same(on_micro(x), reference(source, x))
