"""The files themselves: versions, alignment, precision, and the layouts for large weights."""

import numpy as np
import onnx
import pytest
import tflite

import lstmconv
from lstmconv.formats.onnx import exporter
from lstmconv.formats.tflite import decoder, encoder
from tests.passes.test_state import inputs_for
from tests.support import (
    FIXTURES,
    LiteRt,
    OnnxRuntime,
    assert_same,
    converted,
    normal,
    onnx_file,
    runtime,
)

GESTURES = FIXTURES / "gestures.onnx"


def edited(source, target, edit):
    document = decoder.decode(memoryview(source.read_bytes()))
    edit(next(op for op in document.subgraphs[0].operators if "LSTM" in op.name).options)
    with target.open("wb") as file:
        encoder.encode(document, file)
    return target


def test_tflite_buffers_are_aligned(tmp_path):
    data = np.frombuffer(converted(GESTURES, tmp_path / "m.tflite").read_bytes(), np.uint8)
    model = tflite.Model.GetRootAs(data.data)
    buffers = [model.Buffers(k).DataAsNumpy() for k in range(1, model.BuffersLength())]
    assert {(buffer.ctypes.data - data.ctypes.data) % 16 for buffer in buffers} == {0}


def test_op_versions_are_those_that_googles_converter_writes(tmp_path):
    source = FIXTURES / "keras2_float16.tflite"
    theirs, ours = (
        {
            op.name: op.version
            for op in decoder.decode(memoryview(path.read_bytes())).subgraphs[0].operators
        }
        for path in (source, converted(source, tmp_path / "m.tflite"))
    )
    assert ours == theirs


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_float16_weights_stay_float16(name, tmp_path):
    source = FIXTURES / "keras2_float16.tflite"
    target, (x,) = converted(source, tmp_path / name), inputs_for(source)
    if name == "m.onnx":
        types = [
            each.data_type
            for each in onnx.load(target).graph.initializer
            if np.prod(each.dims) > 64
        ]
        assert set(types) == {onnx.TensorProto.FLOAT16}
    else:
        tensors = decoder.decode(memoryview(target.read_bytes())).subgraphs[0].tensors
        assert {t.type for t in tensors if t.data is not None and t.data.size > 64} == {"FLOAT16"}
    assert_same(runtime(target)(x), LiteRt(source)(x))


def test_a_float16_lstm_runs_as_float32_in_tflite_with_a_note(tmp_path):
    graph = "(float16[5,2,3] x) => (float16[5,1,2,4] y) { y = LSTM<hidden_size=4>(x, W, R) }"
    weights = {"W": normal(1, 16, 3).astype("float16"), "R": normal(1, 16, 4).astype("float16")}
    result = lstmconv.convert(
        onnx_file(tmp_path / "m.onnx", graph, **weights), tmp_path / "m.tflite"
    )
    assert (result.outputs[0].dtype, result.verification.verdict) == ("float32", "equivalent")
    assert any("in place of float16" in note for note in result.notes)


@pytest.mark.parametrize(
    "edit",
    [
        {"FusedActivationFunction": 0},
        {"FusedActivationFunction": 6},
        {"TimeMajor": False, "MergeOutputs": True},
    ],
)
def test_a_form_that_litert_miscomputes_is_refused(edit, tmp_path):
    (case,) = lstmconv.make(
        tmp_path / "made.tflite", kind="bidirectional", steps=2, batch=2, verify=False
    )
    source = edited(case.model, tmp_path / "source.tflite", lambda options: options.update(edit))
    with pytest.raises(lstmconv.UnsupportedError, match="LiteRT miscomputes"):
        lstmconv.load(source)


@pytest.mark.parametrize("opset", [7, 9, 13, 18, 22])
def test_the_opset_is_the_one_asked_for(opset, tmp_path):
    target, (x,) = converted(GESTURES, tmp_path / "m.onnx", opset=opset), inputs_for(GESTURES)
    assert onnx.load(target).opset_import[0].version == opset
    assert_same(OnnxRuntime(target)(x), OnnxRuntime(GESTURES)(x))


def test_an_opset_that_is_too_old_is_refused(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="opset="):
        converted(FIXTURES / "pytorch_packed.onnx", tmp_path / "m.onnx", opset=8)


@pytest.mark.parametrize(("name", "files"), [("m.onnx", 2), ("m.tflite", 1)])
def test_the_layouts_for_models_over_2_gb(name, files, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "LARGEST_FILE", 1000)
    monkeypatch.setattr(encoder, "LARGEST_FLATBUFFER", 1000)
    result = lstmconv.convert(GESTURES, tmp_path / name)
    assert (result.verification.verdict, len(result.files)) == ("equivalent", files)
    assert (
        name == "m.onnx"
        or tflite.Model.GetRootAs(result.files[0].read_bytes()).Buffers(1).Offset() > 1
    )


def test_large_initializers_are_read_in_place(tmp_path):
    graph = "(float[1,700] x) => (float[1,1700] y) { y = MatMul(x, W) }"
    source = onnx_file(tmp_path / "m.onnx", graph, W=normal(700, 1700, scale=0.03))
    x = normal(1, 700)
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(x), OnnxRuntime(source)(x))


def test_names_survive_an_unused_input_a_repeated_output_and_a_clash(tmp_path):
    graph = """(float[2] x, float[2] idle) => (float[2] a, float[2] b, float[2] x) {
        a = Neg(x) b = Identity(a)
    }"""
    target = lstmconv.convert(onnx_file(tmp_path / "m.onnx", graph), tmp_path / "m.tflite").files[0]
    model = lstmconv.load(target)
    assert [each.name for each in model.inputs + model.outputs] == ["x", "idle", "a", "b", "x_out"]


@pytest.mark.parametrize(("batch", "time_major"), [(2, False), (8, True)])
def test_a_large_batch_is_run_time_major(batch, time_major, tmp_path):
    source, x = FIXTURES / "pytorch_learned_state.onnx", normal(batch, 7, 6)
    target = converted(source, tmp_path / "m.tflite", shapes={"x": x.shape})
    graph = decoder.decode(memoryview(target.read_bytes())).subgraphs[0]
    assert [op.options["TimeMajor"] for op in graph.operators if "LSTM" in op.name] == [time_major]
    assert_same(LiteRt(target)(x), OnnxRuntime(source)(x))
