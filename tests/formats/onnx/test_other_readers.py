"""The forms that tract and OpenCV need. `scripts/other_runtimes.py` runs such files there."""

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import I8, I32, Quantization
from tests.support import (
    OnnxRuntime,
    assert_same,
    converted,
    exported,
    normal,
    onnx_file,
    operators,
)
from tests.verification.models import model_of, tensor

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def layer(folder, kind="LSTM", shape="5,2", attributes="", lengths=False, outputs="y, h"):
    given, used = (", int32[2] n", ", , n") if lengths else ("", "")
    ports = ", ".join(f"float[{'?,' * (name == 'y')}?,?,?] {name}" for name in outputs.split(", "))
    graph = f"""(float[{shape},3] x{given}) => ({ports}) {{
        y, h = {kind}<hidden_size=4{attributes}>(x, W, R{used}) }}"""
    rows = 4 * GATES[kind]
    return onnx_file(
        folder / "m.onnx", graph, W=normal(1, rows, 3), R=normal(1, rows, 4, scale=0.5)
    )


def node_of(path, kind):
    (node,) = (each for each in onnx.load(path).graph.node if each.op_type == kind)
    return node


@pytest.mark.parametrize(("shape", "batch"), [("5,2", 2), ("5,900", 900), ("time,batch", 3)])
@pytest.mark.parametrize("kind", GATES)
def test_zero_states_are_written_and_read_back_as_absent(kind, shape, batch, tmp_path):
    source, x = layer(tmp_path, kind, shape, outputs="h"), normal(5, batch, 3)
    target = converted(source, tmp_path / "out.onnx")
    node = node_of(target, kind)
    assert len(node.input) == 6 + (kind == "LSTM") and all([*node.input[5:], *node.output])
    assert target.stat().st_size < 2000
    assert lstmconv.load(target).lstms[0].present == lstmconv.load(source).lstms[0].present
    assert_same(OnnxRuntime(target)(x), OnnxRuntime(source)(x))


def test_a_test_model_keeps_its_inputs_absent_and_its_direction(tmp_path):
    (case,) = lstmconv.make(tmp_path / "m.onnx", features=["reverse"], verify=False)
    node = node_of(case.model, "LSTM")
    assert not any(node.input[5:]) and b"reverse" in [each.s for each in node.attribute]


def test_a_lone_backward_layer_is_written_forwards(tmp_path):
    source, x = layer(tmp_path, shape="time,2", attributes=', direction="reverse"'), normal(5, 2, 3)
    target = converted(source, tmp_path / "out.onnx")
    assert [each.name for each in node_of(target, "LSTM").attribute] == ["hidden_size"]
    assert lstmconv.load(target).lstms[0].direction == lstmconv.load(source).lstms[0].direction
    assert_same(OnnxRuntime(target)(x), OnnxRuntime(source)(x))


@pytest.mark.parametrize("lengths", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("shape", ["5,2", "time,2"])
@pytest.mark.parametrize("kind", GATES)
def test_a_counted_loop_is_a_scan_that_is_recovered(kind, shape, direction, lengths, tmp_path):
    source = layer(tmp_path, kind, shape, f', direction="{direction}"', lengths)
    target = converted(source, tmp_path / "out.onnx", lstm="loop")
    assert {"Scan", "Loop", kind} & set(operators(target)) == {"Scan"}
    feeds = [normal(5, 2, 3), np.int32([5, 3])][: 1 + lengths]
    assert_same(OnnxRuntime(target)(*feeds), OnnxRuntime(source)(*feeds))
    (before,), (after,) = (lstmconv.load(path).lstms for path in (source, target))
    assert (after.kind, after.direction) == (before.kind, before.direction)
    assert ("sequence_lengths" in after.present) == lengths


def test_a_narrow_step_has_a_product_for_each_gate(tmp_path):
    scan = node_of(converted(layer(tmp_path), tmp_path / "out.onnx", lstm="loop"), "Scan")
    kinds = [node.op_type for node in onnx.helper.get_node_attr_value(scan, "body").node]
    assert (kinds.count("Gemm"), kinds.count("Add"), "Split" in kinds) == (4, 1, False)


def test_an_opset_without_range_keeps_the_loop(tmp_path):
    source, x = layer(tmp_path), normal(5, 2, 3)
    target = converted(source, tmp_path / "out.onnx", lstm="loop", opset=10)
    assert "Loop" in operators(target)
    assert_same(OnnxRuntime(target)(x), OnnxRuntime(source)(x))


def test_a_loop_that_a_single_step_skips_is_no_scan(tmp_path):
    graph = """(float[2] a, float[time,2] x) => (float[2] y) {
        shape = Shape(x)  steps = Gather(shape, zero)  pairs = Sub(steps, one)
        y = Loop(pairs, "", a) <body = b (int64 i, bool go, float[2] p) => (bool m, float[2] q) {
            m = Identity(go)  row = Gather(x, i)  q = Mul(p, row)
        }>
    }"""
    source = onnx_file(tmp_path / "m.onnx", graph, zero=0, one=1)
    target = OnnxRuntime(converted(source, tmp_path / "out.onnx"))
    for x in (normal(1, 2), normal(3, 2)):
        assert_same(target(normal(2), x), OnnxRuntime(source)(normal(2), x))


@pytest.mark.parametrize(("opset", "notes"), [(9, 1), (10, 0)])
def test_a_backward_layer_that_cannot_be_turned_has_a_note(opset, notes, tmp_path):
    source = layer(tmp_path, attributes=', direction="reverse"')
    result = lstmconv.convert(source, tmp_path / "out.onnx", opset=opset, verify=False)
    assert ["tract runs" in note and "opset=10" in note for note in result.notes] == [True] * notes


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({"attributes": ", clip=0.5"}, ["tract and OpenCV"]),
        ({"lengths": True}, ["OpenCV"]),
        ({"lengths": True, "outputs": "y"}, []),
    ],
)
def test_a_layer_that_other_readers_get_wrong_has_a_note(options, warned, tmp_path):
    notes = lstmconv.convert(layer(tmp_path, **options), tmp_path / "out.onnx", verify=False).notes
    assert [note.partition("but ")[2].partition(" ignore")[0] for note in notes] == warned


def rounded(x):
    return ops.dequantize(ops.Quantize(I8, Quantization.of(1 / 128))(x))


@pytest.mark.parametrize(
    ("build", "warning"),
    [
        (lambda x: rounded(ops.Softmax(0)(rounded(x))), "tract miscomputes"),
        (lambda x: rounded(ops.sub(rounded(x), x)), "OpenCV miscomputes"),
        (lambda x: ops.reduce("mean", ops.cast(x, I32), [0]), "OpenCV rounds"),
        (lambda x: ops.cast(ops.add(ops.cast(x, I32), 1), I8), "OpenCV saturates"),
        (lambda x: ops.Softmax(0)(ops.sub(x, 1)), None),
    ],
)
def test_so_has_an_ordinary_operator(build, warning, tmp_path):
    x = tensor(4)
    notes = exported(model_of({"x": x}, {"y": build(x)}), tmp_path / "m.onnx")
    assert [warning in note for note in notes] == ([True] if warning else [])
