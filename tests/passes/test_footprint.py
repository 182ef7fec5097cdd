"""Each expected figure is worked out from the model's shapes."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import lstmconv
from lstmconv import Footprint, ops
from lstmconv.cli import app
from lstmconv.ir import F32, Graph, Model, Port, State, Symbol, TensorType, Value, constant
from lstmconv.ops.control import branch, loop, new_counter
from lstmconv.passes.footprint import footprint
from tests.support import FIXTURES, imported, normal, onnx_file

GESTURES = FIXTURES / "gestures.onnx"
GESTURES_MACS = 24 * 4 * 24 * (3 + 24) + 24 * 6
INT8 = {"quantize": "int8", "calibration": FIXTURES / "gestures_calibration.npz"}


def tensor(*shape, dtype=F32):
    return Value(TensorType(np.dtype(dtype), shape))


def dense(x, width):
    return ops.dense(x, constant(normal(width, x.shape[-1])))


def model(inputs, *outputs):
    ports = (tuple(Port(f"p{k}") for k in range(len(side))) for side in (inputs, outputs))
    return Model(Graph(tuple(inputs), outputs), *ports)


def test_a_tensor_lives_until_its_last_use():
    x = tensor(1, 10)
    y = dense(dense(dense(x, 100), 50), 10)
    assert footprint(model([x], y)) == Footprint(4 * 6500, 4 * (100 + 50), 6500)
    assert footprint(model([x], ops.add(x, y))).ram_bytes == 4 * (10 + 100 + 50)


def test_shared_weights_and_hidden_state_count_once():
    x, h, weights = tensor(1, 8), tensor(1, 8), constant(normal(8, 8))
    y = ops.dense(x, weights)
    graph = Graph((x, h), (y, ops.dense(h, weights)))
    stateful = Model(graph, (Port("x"),), (Port("y"),), (State("h", np.zeros(())),))
    assert footprint(stateful) == Footprint(4 * 64, 4 * 3 * 8, 2 * 64)


def test_a_dynamic_axis_counts_as_one_unless_its_size_is_given():
    steps = Symbol("T")
    x = tensor(steps.dim, 4)
    dynamic = model([x], dense(x, 2))
    assert footprint(dynamic) == Footprint(32, 24, 8)
    assert footprint(dynamic, {steps: 10}) == Footprint(32, 240, 80)


def test_a_loop_multiplies_the_work_and_not_the_memory():
    x = tensor(1, 4)
    (y,) = loop(new_counter(), 7, [x], lambda state: [dense(dense(state[0], 100), 4)])
    assert footprint(model([x], y)) == Footprint(4 * 800, 4 * (4 + 4 + 100 + 4), 7 * 800)


def test_the_costlier_branch_counts():
    x, flag = tensor(1, 4), tensor(dtype=bool)
    (y,) = branch(flag, lambda: [dense(x, 4)], lambda: [dense(dense(x, 100), 4)])
    assert footprint(model([x, flag], y)) == Footprint(4 * 816, 1 + 4 * (4 + 4 + 100), 800)


@pytest.mark.parametrize(
    ("call", "weights", "macs"),
    [
        ("Conv<group=2, strides=[2]>(x, w)", (6, 2, 3), 4 * 6 * 2 * 3),
        ("ConvTranspose<strides=[2]>(x, w)", (4, 5, 3), 10 * 4 * 5 * 3),
        ("MatMul(w, x)", (1, 7, 4), 7 * 4 * 10),
    ],
)
def test_each_kind_of_product_is_counted(call, weights, macs, tmp_path):
    text = f"(float[1, 4, 10] x) => (float[A, B, C] y) {{ y = {call} }}"
    source = onnx_file(tmp_path / "m.onnx", text, w=normal(*weights))
    assert lstmconv.convert(source, format="onnx", verify=False).footprint.macs == macs


@pytest.mark.parametrize("form", ["fused", "loop", "unrolled"])
def test_the_work_of_a_cell_does_not_depend_on_its_form(form, tmp_path):
    target = tmp_path / "m.tflite"
    found = lstmconv.convert(GESTURES, target, lstm=form, verify=False).footprint
    assert found.macs == GESTURES_MACS
    # An unrolled cell has no product with the zeros that it starts from.
    assert GESTURES_MACS - 4 * 24 * 24 <= footprint(imported(target)).macs <= GESTURES_MACS
    assert 4 * (4 * 24 * 28 + 6 * 25) <= found.weight_bytes < target.stat().st_size


def test_both_directions_count():
    source = FIXTURES / "keras2_bidirectional.tflite"
    cells = lstmconv.load(source).lstms
    in_cells = sum(c.steps * 4 * c.units * (c.input_size + c.units) for c in cells)
    found = lstmconv.convert(source, format="onnx", verify=False).footprint
    assert found.macs == footprint(imported(source)).macs == in_cells + 90  # with the dense head


def test_the_command_gives_the_footprint_in_json_and_with_quantize(tmp_path):
    def run(*options):
        arguments = ["convert", GESTURES, tmp_path / "m.tflite", "--no-verify", *options]
        return CliRunner().invoke(app, [*map(str, arguments)]).stdout

    found = json.loads(run("--json"))["footprint"]
    assert ([*found], found["macs"]) == (["weight_bytes", "ram_bytes", "macs"], GESTURES_MACS)
    assert "footprint" not in run()
    assert f"{GESTURES_MACS:,} multiply-accumulates" in run("--quantize", "dynamic")


def test_the_arena_is_the_ram_on_micro(tmp_path):
    pytest.importorskip("tflite_micro")
    result = lstmconv.convert(GESTURES, tmp_path / "m.tflite", profile="micro", **INT8)
    assert result.footprint.ram_bytes == result.verification.arena_bytes
    assert result.footprint.weight_bytes == 4 * 24 * (27 + 4) + 6 * (24 + 4)
