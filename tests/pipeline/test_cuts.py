"""Ways on when an operator is unknown: cutting the model, or keeping the operator as it is."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import Operator
from lstmconv.formats.tflite.encoder import encode
from tests.formats.tflite.graphs import Graph, save
from tests.support import (
    FIXTURES,
    LiteRt,
    OnnxRuntime,
    assert_same,
    fused_count,
    normal,
    onnx_file,
    operators,
)

WEIGHTS = {"W": normal(1, 16, 3), "R": normal(1, 16, 4), "square": np.int64([2, 2])}
X = normal(5, 1, 3)


def model(path, before="Identity", after="Identity", extra=""):
    """An LSTM between two operators."""
    graph = f"""(float[5, 1, 3] x) => (float[] y) <float[5, 1, 3] features{extra}> {{
        scaled = Tanh(x) features = {before}(scaled) , h = LSTM<hidden_size=4>(features, W, R)
        matrix = Reshape(h, square) y = {after}(matrix) }}""".replace(" , h", ' "", h')
    return onnx_file(path, graph, **WEIGHTS)


def test_an_inner_tensor_is_checked_against_the_source_on_its_runtime(tmp_path):
    source = model(tmp_path / "source.onnx", after="Det")
    result = lstmconv.convert(source, tmp_path / "m.tflite", keep_outputs=["matrix", "scaled"])
    assert [each.name for each in result.outputs] == ["matrix", "scaled"]
    assert {check.reference_runtime for check in result.verification.gates} == {"onnxruntime"}
    matrix, scaled = LiteRt(result.files[0])(X)
    assert_same(
        [np.linalg.det(matrix), scaled], [*OnnxRuntime(source, checked=False)(X), np.tanh(X)]
    )


def test_an_inner_tensor_becomes_an_input_and_what_only_it_needed_goes(tmp_path):
    source = model(tmp_path / "source.onnx", before="vendor.Filter")
    result = lstmconv.convert(source, tmp_path / "m.tflite", cut_inputs=["features"])
    assert [(each.name, each.shape) for each in result.inputs] == [("features", (5, 1, 3))]
    assert result.verification.notes == ()
    whole = OnnxRuntime(model(tmp_path / "plain.onnx"), checked=False)
    assert_same(LiteRt(result.files[0])(np.tanh(X)), whole(X))
    assert lstmconv.verify(source, result.files[0], cut_inputs=["features"]).verdict == "equivalent"


def test_a_part_finds_weights_that_lie_beside_the_model(tmp_path):
    proto = onnx.load(model(tmp_path / "inline.onnx", after="Det"))
    onnx.save(proto, tmp_path / "source.onnx", save_as_external_data=True, size_threshold=100)
    result = lstmconv.convert(tmp_path / "source.onnx", tmp_path / "m.onnx", keep_outputs="h")
    assert result.verification.notes == ()


@pytest.mark.parametrize(
    "name", ["keras2_bidirectional.tflite", "keras2_stateful.tflite", "gestures.onnx"]
)
def test_the_two_halves_of_a_model_make_the_whole(name, tmp_path):
    tensors = lstmconv.inspect(FIXTURES / name, tensors=True).tensors
    middle = [each for each in tensors if each.dtype == "float32"][-2].name
    head = lstmconv.convert(FIXTURES / name, tmp_path / "head.tflite", keep_outputs=[middle])
    tail = lstmconv.convert(FIXTURES / name, tmp_path / "tail.tflite", cut_inputs=[middle])
    for half in (head, tail):
        assert {"executor" in check.reference for check in half.verification.gates} == {False}
    x = normal(*(size if isinstance(size, int) else 2 for size in head.inputs[0].shape))
    whole = lstmconv.run(FIXTURES / name, x).values()
    assert_same(LiteRt(tail.files[0])(*LiteRt(head.files[0])(x)), whole)


def test_an_nnapi_graph_is_cut_too(tmp_path):
    (source,) = lstmconv.convert(model(tmp_path / "plain.onnx"), tmp_path / "m.nnapi.json").files
    first = next(
        each for each in lstmconv.inspect(source, tensors=True).tensors if "TANH" in each.origin
    )
    assert_same(lstmconv.run(source, X, keep_outputs=[first.name]).values(), [np.tanh(X)])


def test_inspect_lists_the_tensors_of_a_model_that_is_refused(command, tmp_path):
    source = model(tmp_path / "source.onnx", before="vendor.Filter", after="Det")
    assert command("inspect", source).exit_code == 3
    listed = json.loads(command("inspect", source, "--tensors", "--json").stdout)["tensors"]
    shapes = {each["name"]: each["shape"] for each in listed}
    assert shapes == {
        "x": [5, 1, 3],
        "scaled": [5, 1, 3],
        "features": [5, 1, 3],
        "h": [1, 1, 4],
        "matrix": [2, 2],
        "y": [],
    }


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"keep_outputs": ["matrik"]}, "no tensor named 'matrik'.*\n.*one of 'matrix'"),
        ({"cut_inputs": ["x"]}, "is an input already"),
        ({"keep_outputs": ["scaled"], "cut_inputs": ["h"]}, "not needed by any output"),
    ],
)
def test_a_wrong_cut_says_why(options, why, tmp_path):
    with pytest.raises(lstmconv.UsageError, match=why):
        lstmconv.convert(model(tmp_path / "source.onnx"), tmp_path / "m.onnx", **options)


def test_a_standard_operator_is_kept_and_the_whole_is_compared(tmp_path):
    source = model(tmp_path / "source.onnx", after="Det")
    result = lstmconv.convert(source, tmp_path / "m.onnx")
    assert result.notes == ("Det is unknown to lstmconv, and is kept as it is",)
    assert (result.verification.verdict, result.verification.notes) == ("equivalent", ())
    assert_same(OnnxRuntime(result.files[0])(X), OnnxRuntime(source, checked=False)(X))


@pytest.mark.parametrize("operator", ["vendor.Filter<gain=2.0>", "RandomNormalLike"])
def test_what_cannot_be_compared_is_kept_and_the_parts_around_it_are(operator, tmp_path):
    result = lstmconv.convert(model(tmp_path / "source.onnx", before=operator), tmp_path / "m.onnx")
    nodes = {node.op_type: node for node in onnx.load(result.files[0]).graph.node}
    assert {"LSTM", operator.removeprefix("vendor.").partition("<")[0]} <= nodes.keys()
    assert "only what comes before and after" in result.verification.notes[0]
    assert {check.output for check in result.verification.gates} == {"y", "scaled"}


def test_a_difference_behind_a_kept_operator_is_found(tmp_path):
    source, other = (
        model(tmp_path / f"{name}.onnx", "vendor.Filter", name) for name in ("Neg", "Abs")
    )
    assert lstmconv.verify(source, other).verdict == "different"


def test_an_unknown_operator_does_not_stop_a_cell_from_being_fused(tmp_path):
    document = decode(memoryview((FIXTURES / "keras3_last_step.tflite").read_bytes()))
    graph = document.subgraphs[0]
    graph.tensors.append(replace(graph.tensors[graph.outputs[0]], name="bucket", type="INT32"))
    options = {"Boundaries": np.float32([-1e3, 1e3])}
    graph.operators.append(
        Operator(
            "BUCKETIZE", graph.outputs[:1], [len(graph.tensors) - 1], "BucketizeOptions", options
        )
    )
    graph.outputs.append(len(graph.tensors) - 1)
    with (source := tmp_path / "source.tflite").open("wb") as file:
        encode(replace(document, signatures={}), file)
    result = lstmconv.convert(source, tmp_path / "m.tflite")
    assert result.verification.verdict == "equivalent"
    assert fused_count(result.files[0]) == 1 and "BUCKETIZE" in operators(result.files[0])


def test_a_custom_operator_keeps_its_options(tmp_path):
    graph = Graph()
    graph.op("TANH", graph.op("CUSTOM:Frontend", graph.op("NEG", graph.input(X)), shape=(5, 4)))
    graph.graph.operators[1].custom_options = np.frombuffer(b"settings", np.uint8)
    result = lstmconv.convert(
        save(tmp_path / "source.tflite", serving_default=graph), tmp_path / "m.tflite"
    )
    kept = decode(memoryview(result.files[0].read_bytes())).subgraphs[0].operators[1]
    assert (kept.name, kept.custom_options.tobytes()) == ("CUSTOM:Frontend", b"settings")
    assert len(result.verification.gates) == 2


def test_an_nnapi_operation_is_kept(tmp_path):
    (source,) = lstmconv.convert(
        model(tmp_path / "plain.onnx"), tmp_path / "source.nnapi.json"
    ).files
    source.write_text(source.read_text().replace('"TANH"', '"CHANNEL_SHUFFLE"'))
    result = lstmconv.convert(source, tmp_path / "m.nnapi.json")
    assert "CHANNEL_SHUFFLE" in result.files[0].read_text()
    assert result.verification.gates


def test_a_kept_operator_before_a_dynamic_batch_whose_declared_size_is_stale(tmp_path):
    graph = """(float[5, n, 3] x) => (float[] h) <float[5, 1, 3] a> {
        a = vendor.Filter(x) "", h = LSTM<hidden_size=4>(a, W, R) }"""
    source = onnx_file(tmp_path / "source.onnx", graph, **WEIGHTS)
    assert lstmconv.convert(source, tmp_path / "m.onnx").outputs[0].shape == (1, "?", 4)


def test_a_kept_operator_with_other_weights_is_not_taken_for_the_same(tmp_path):
    graph = "(float[3] x) => (float[3] y) <float[3] a> { a = vendor.Filter(x, w) y = Tanh(a) }"
    a, b = (onnx_file(tmp_path / f"{k}.onnx", graph, w=normal(3, seed=k)) for k in (0, 1))
    with pytest.raises(lstmconv.UnsupportedError, match=r"vendor\.Filter"):
        lstmconv.verify(a, b)


def test_with_a_kept_operator_nothing_is_timed(tmp_path):
    source = model(tmp_path / "source.onnx", before="vendor.Filter")
    assert (
        "nothing to time" in lstmconv.convert(source, tmp_path / "m.onnx", lstm="fastest").notes[0]
    )
