"""Quantized models, from one format to another."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import lstmconv
from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.ir import F32, I8, U8, TensorType, Value, constant
from lstmconv.ops.quantized import HybridLstm, IntegerLstm, Rounded
from tests.passes.quantize.cells import integer_cell, random_feeds
from tests.passes.quantize.support import (
    litert,
    model_of,
    operators,
    ort,
    read,
    real,
    snr,
    stored,
    tflite_graph,
    written,
)
from tests.support import FIXTURES

GESTURES, CALIBRATION = FIXTURES / "gestures.onnx", FIXTURES / "gestures_calibration.npz"
SAMPLES = np.load(CALIBRATION)["x"].astype(F32)[:20, None]


def convert(source, target, **options):
    return lstmconv.convert(source, target, verify=False, **options)


def quantized(folder, precision, **options):
    options |= {"calibration": CALIBRATION} if "int" in precision else {}
    return convert(GESTURES, folder / "source.tflite", quantize=precision, **options)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("dynamic", {}),
        ("int8", {}),
        ("int8", {"state": "explicit"}),
        ("int8", {"state": "carry"}),
        ("int16x8", {"profile": "micro"}),
    ],
)
def test_tflite_keeps_weights_and_scales_bit_for_bit(precision, options, tmp_path):
    def contents(path):
        tensors = (t for t in tflite_graph(path).tensors if t.quantization)
        return operators(path), {(t.quantization, t.data is None or bytes(t.data)) for t in tensors}

    (source,) = quantized(tmp_path, precision, **options).files
    convert(source, tmp_path / "m.tflite", profile=options.get("profile", "litert"))
    assert contents(tmp_path / "m.tflite") == contents(source)


@pytest.mark.parametrize("state", ["auto", "explicit"])
def test_onnx_keeps_quantized_ports_and_small_weights(state, tmp_path):
    first = quantized(tmp_path, "int8", state=state)
    convert(first.files[0], path := tmp_path / "m.onnx")
    back = lstmconv.load(path)
    assert (back.inputs, back.outputs) == (first.inputs, first.outputs)
    weights = (numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer)
    assert {array.itemsize for array in weights if array.size > 200} == {1}
    rng = np.random.default_rng(0)
    feeds = {port.name: stored(port, rng.uniform(-0.9, 0.9, port.shape)) for port in first.inputs}
    wanted, got = litert(first.files[0])(feeds), ort(path)(feeds)
    for port in first.outputs:
        assert snr(real(port, wanted[port.name]), real(port, got[port.name])) > 25


def nnapi_operations(path):
    return [operation["type"] for operation in json.loads(path.read_text())["main"]["operations"]]


def test_nnapi_gets_integer_lstms_only_where_android_computes_them_rightly(tmp_path):
    kept = set()
    for seed in range(60):
        rng = np.random.default_rng(seed)
        model = integer_cell(rng, U8 if seed < 5 else I8)
        (node,) = model.graph.find(IntegerLstm)
        o = ops.operands_of(node)
        plain = o.has("projection") and not o.has("peephole") and not node.op.projection_clip
        path = tmp_path / f"{seed}.nnapi.json"
        if o.x.dtype == U8 or (o.has("norm") and plain):
            feeds = random_feeds(rng, model)
            np.testing.assert_equal(
                Executor(read(written(model, path)))(feeds), Executor(model)(feeds)
            )
            kept.update(name for name in nnapi_operations(path) if "LSTM" in name)
        elif not o.has("norm"):
            with pytest.raises(lstmconv.UnsupportedError, match="16-bit tensor"):
                written(model, path)
    assert kept == {"QUANTIZED_LSTM", "QUANTIZED_16BIT_LSTM"}


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_nnapi_otherwise_computes_the_lstm_in_floats(precision, tmp_path):
    (source,) = quantized(tmp_path, precision, float_io=True, profile="micro").files
    result = convert(source, path := tmp_path / "m.nnapi.json")
    assert any("computes in floats" in note for note in result.notes)
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in nnapi_operations(path)
    wanted, got = (lstmconv.run(each, SAMPLES[0])["logits"] for each in (source, path))
    assert snr(wanted, got) > 30


@pytest.fixture(scope="module")
def convolutional(tmp_path_factory):
    """Convolution, ReLU, LSTM, dense and softmax, in float ONNX, with samples."""
    rng = np.random.default_rng(0)

    def weights(*shape):
        return constant(rng.normal(0, 0.3, shape), F32)

    x = Value(TensorType(F32, (1, 9, 4)))
    features = ops.relu(ops.Conv((3,), (1,), (1,), (1,), (1,))(x, weights(6, 3, 4), weights(6)))
    gates = (tuple(weights(*shape) for _ in range(4)) for shape in ((8, 6), (8, 8), (8,)))
    _, h, _ = ops.Lstm(time_major=False).on(ops.Operands(features, *gates))
    y = ops.Softmax(1)(ops.dense(h, weights(5, 8), weights(5)))
    path = written(model_of({"x": x}, {"y": y}), tmp_path_factory.mktemp("float") / "m.onnx")
    return path, [{"x": each} for each in rng.normal(size=(12, 1, 9, 4)).astype(F32)]


def agreement(first, second, feeds):
    return snr(*(np.array([run(feed)["y"] for feed in feeds]) for run in (first, second)))


@pytest.mark.parametrize("activations", ["QInt8", "QUInt8", "QInt16"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_qdq_becomes_integer_operators(convolutional, activations, per_channel, tmp_path):
    source, feeds = convolutional

    class Samples(quantization.CalibrationDataReader):
        rest = iter(feeds)

        def get_next(self):
            return next(self.rest, None)

    quantization.quantize_static(
        source,
        qdq := tmp_path / "qdq.onnx",
        Samples(),
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
        reduce_range=True,  # or onnxruntime's own products saturate on some processors
        extra_options={"ActivationSymmetric": activations == "QInt16"},
    )
    convert(qdq, path := tmp_path / "m.tflite")
    graph = tflite_graph(path)
    types = {op.name: graph.tensors[op.inputs[0]].type for op in graph.operators}
    wanted = "INT16" if activations == "QInt16" else "INT8"
    assert [types[name] for name in ("CONV_2D", "FULLY_CONNECTED", "SOFTMAX")] == [wanted] * 3
    assert agreement(ort(qdq), Executor(read(qdq)), feeds) > 35
    assert agreement(ort(qdq), litert(path), feeds) > 30


@pytest.mark.parametrize("per_channel", [False, True])
def test_quantize_dynamic_is_read_as_hybrid_ops(convolutional, per_channel, tmp_path):
    source, feeds = convolutional
    dynamic = tmp_path / "dynamic.onnx"
    options = {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    quantization.quantize_dynamic(source, dynamic, **options)
    model = read(dynamic)
    assert (len(model.graph.find(HybridLstm)), len(model.graph.find(Rounded))) == (1, 2)
    assert agreement(ort(dynamic), Executor(model), feeds) > 55
    for name, runtime in (("m.tflite", litert), ("m.onnx", ort)):
        convert(dynamic, tmp_path / name)
        assert agreement(ort(dynamic), runtime(tmp_path / name), feeds) > 35


def test_integer_product_that_is_not_scaled_back_is_exact(tmp_path):
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("DynamicQuantizeLinear", ["x"], ["bytes", "scale", "zero"]),
        helper.make_node("MatMulInteger", ["bytes", "w", "zero", "w_zero"], ["y"]),
    ]
    weights = {"w": rng.integers(0, 256, (7, 4), U8), "w_zero": np.array(120, U8)}
    graph = helper.make_graph(
        nodes,
        "main",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (3, 7))],
        [helper.make_tensor_value_info("y", TensorProto.INT32, (3, 4))],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    onnx.save(proto, path := tmp_path / "m.onnx")
    feeds = {"x": rng.normal(size=(3, 7)).astype(F32)}
    np.testing.assert_equal(lstmconv.run(path, feeds), ort(path)(feeds))
