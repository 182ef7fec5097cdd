"""What older LiteRT needs of a file. `scripts/other_runtimes.py` runs such files there."""

import json
from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.formats.tflite import decoder, encoder
from lstmconv.formats.tflite.document import Operator
from lstmconv.formats.tflite.versions import min_runtime_version
from lstmconv.ir import I8, I16, Quantization, Variant
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import ELEMENT_TYPES
from tests.passes.legalize.test_kernels import example
from tests.support import (
    FIXTURES,
    LiteRt,
    OnnxRuntime,
    assert_same,
    converted,
    exported,
    normal,
    onnx_file,
)
from tests.verification.models import model_of, tensor


def document(path):
    return decoder.decode(memoryview(path.read_bytes()))


def versions(path):
    return {op.name: op.version for graph in document(path).subgraphs for op in graph.operators}


def recorded(path):
    return [
        each.data.tobytes()
        for each in document(path).metadata
        if each.name == "min_runtime_version"
    ]


def tagger(path, shape="6,1,3"):
    graph = f"""(float[{shape}] x) => (float[a,b,5] y) {{
        s = LSTM<hidden_size=16>(x, W, R)  h = Squeeze(s, one)
        p = MatMul(h, D)  y = Add(p, b) }}"""
    weights = {"W": normal(1, 64, 3), "R": normal(1, 64, 16, scale=0.3), "b": normal(5)}
    return onnx_file(
        path, graph, **weights, D=normal(16, 5) * np.float32([1, 2, 4, 0.1, 1]), one=[1]
    )


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_a_product_with_channel_scales_gives_a_matrix(precision, tmp_path):
    source, samples = tagger(tmp_path / "m.onnx"), normal(16, 6, 1, 3)
    target = converted(
        source, tmp_path / "m.tflite", quantize=precision, calibration=samples, float_io=True
    )
    (graph,) = document(target).subgraphs
    products = [op for op in graph.operators if op.name == "FULLY_CONNECTED"]
    assert graph.tensors[products[-1].inputs[1]].quantization.axis == 0
    assert {len(graph.tensors[op.outputs[0]].shape) for op in products} == {2}
    (ours,), (theirs,) = LiteRt(target)(samples[0]), OnnxRuntime(source)(samples[0])
    assert ours.shape == theirs.shape and np.std(ours - theirs) < 0.05 * np.std(theirs)


def test_dynamic_quantization_keeps_channel_scales_without_needing_2_17(tmp_path):
    source, x = tagger(tmp_path / "m.onnx"), normal(6, 1, 3)
    result = lstmconv.convert(source, tmp_path / "m.tflite", quantize="dynamic", verify=False)
    assert (versions(result.files[0])["FULLY_CONNECTED"], result.min_runtime_version) == (
        9,
        "2.3.0",
    )
    (ours,), (theirs,) = LiteRt(result.files[0])(x), OnnxRuntime(source)(x)
    assert (np.std(ours - theirs, (0, 1)) < 0.04 * np.std(theirs, (0, 1))).all()
    layers = lstmconv.verify(source, result.files[0]).layers
    assert {layer.parameters for layer in layers} == {"rounded"}


@pytest.mark.parametrize(
    ("key", "type_", "rank", "expected"),
    [
        (Variant(ops.Cast, "i8"), "f32", 2, {"CAST": 3}),
        (Variant(ops.Cast, "i32"), "u16", 2, {"CAST": 4}),
        (ops.Quantize, "qi16", 2, {"QUANTIZE": 2}),
        (ops.Transpose, "f32", 5, {"TRANSPOSE": 4}),
        (ops.Transpose, "f32", 6, {"TRANSPOSE": 6}),
        (Variant(ops.Binary, "maximum"), "f32", 5, {"MAXIMUM": 3}),
        (ops.Where, "f32", 5, {"SELECT_V2": 1}),
        (Variant(Quantized, "qi16"), "qi8", 2, {"DEQUANTIZE": 2, "QUANTIZE": 2}),
    ],
)
def test_operator_versions(key, type_, rank, expected, tmp_path):
    exported(example(key, ELEMENT_TYPES[type_], rank)[0], tmp_path / "m.tflite")
    assert versions(tmp_path / "m.tflite") == expected


@pytest.mark.parametrize(("dtype", "reach"), [(I8, 4), (I16, 4), (I16, 8)])
def test_a_sum_that_would_wrap_or_fail_is_in_floats(dtype, reach, tmp_path):
    def rounded(x, reach):
        return ops.dequantize(ops.Quantize(dtype, Quantization.of(reach / np.iinfo(dtype).max))(x))

    x = tensor(3)
    y = rounded(ops.reduce("sum", rounded(x, 4), [0]), reach)
    exported(model_of({"x": x}, {"y": y}), path := tmp_path / "m.tflite")
    (graph,) = document(path).subgraphs
    assert [graph.tensors[op.inputs[0]].type for op in graph.operators if op.name == "SUM"] == [
        "FLOAT32"
    ]
    assert_same(LiteRt(path)([3, 3, 3]), [reach])


@pytest.mark.parametrize("options", [{"lstm": "loop"}, {"quantize": "float16"}, {}])
@pytest.mark.parametrize("batch", ["2", "batch"])
def test_only_the_graphs_that_old_xnnpack_cannot_resize_are_guarded(batch, options, tmp_path):
    source, x = tagger(tmp_path / "m.onnx", f"6,{batch},3"), normal(6, 2, 3)
    target = converted(source, tmp_path / "m.tflite", **options)
    assert ("WHERE" in versions(target)) == bool(options and batch == "batch")
    assert_same(LiteRt(target)(x), OnnxRuntime(source)(x), 1e-2)


def test_the_runtime_version_is_that_which_googles_converter_writes(tmp_path):
    source = FIXTURES / "keras2_float16.tflite"
    assert recorded(converted(source, tmp_path / "m.tflite")) == recorded(source) != []


@pytest.mark.parametrize(
    ("name", "version", "release"), [("STABLEHLO_ADD", 1, "2.16.0"), ("PAD", 5, "2.20.0")]
)
def test_the_runtime_version_covers_operators_that_are_only_handed_on(name, version, release):
    source = document(FIXTURES / "keras2_float16.tflite")
    source.subgraphs[0].operators.append(Operator(name, [], [], version=version))
    assert min_runtime_version(source) == release


def test_the_runtime_version_is_reported_and_never_stale(command, tmp_path):
    stale = document(FIXTURES / "keras2_float16.tflite")
    stale.metadata = [
        replace(each, data=np.frombuffer(b"9.9.9", np.uint8)) for each in stale.metadata
    ]
    with (tmp_path / "stale.tflite").open("wb") as file:
        encoder.encode(stale, file)
    convert = ["convert", "stale.tflite", "--no-verify", "--lstm=loop"]
    assert "needs TFLite 2.9.0 or later" in command(*convert, "m.tflite").stdout
    assert recorded(tmp_path / "m.tflite") == [b"2.9.0".ljust(16, b"\0")]
    for name, version in [("m.tflite.cc", "2.9.0"), ("m.onnx", None)]:
        assert (
            json.loads(command(*convert, name, "--json").stdout)["min_runtime_version"] == version
        )


def test_integer_state_of_dynamic_size_is_set_before_its_layer_runs(tmp_path):
    """The RESHAPE behind the last product is unforeseeable, so each variable has two writers."""
    source, x = tagger(tmp_path / "m.onnx", "time,batch,3"), normal(8, 6, 2, 3)
    options = {"quantize": "int8", "calibration": x, "state": "explicit"}
    target = converted(source, tmp_path / "m.tflite", **options)
    assert {"SELECT_V2", "UNIDIRECTIONAL_SEQUENCE_LSTM"} <= versions(target).keys()
    feeds = [normal(*shape, scale=30).astype(I8) for shape in [(6, 2, 3), (2, 16), (2, 16)]]
    names = [port.name for port in lstmconv.load(target).inputs]
    expected = lstmconv.run(target, dict(zip(names, feeds))).values()
    assert_same(LiteRt(target)(*feeds), expected, 0)


def test_a_convolution_with_8_bit_weights_survives_a_resized_state(tmp_path):
    graph = """(float[batch,3,time] x) => (float[a,b,c,d] y) {
        v = Conv<strides=[2]>(x, K)  t = Transpose<perm=[2,0,1]>(v)
        y = LSTM<hidden_size=16>(t, W, R) }"""
    weights = {"K": normal(8, 3, 3) + 0.5, "W": normal(1, 64, 8), "R": normal(1, 64, 16, scale=0.3)}
    source = onnx_file(tmp_path / "m.onnx", graph, **weights)
    target = converted(source, tmp_path / "m.tflite", quantize="dynamic")
    resized = LiteRt(target, delegate=False)
    for x in (normal(batch, 3, 9) for batch in (2, 3, 40, 1)):
        assert_same(resized(x), LiteRt(target, delegate=False)(x))
