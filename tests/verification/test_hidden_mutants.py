"""Each kind of damage, behind each way of hiding it."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import F16, F32, Graph, constant, replay
from lstmconv.ops import Lstm
from lstmconv.passes.retype import retype
from tests.verification.models import cell, model_of, tensor, weights, written
from tests.verification.mutations import (
    attributes,
    gates_swapped,
    halved,
    one_changed,
    operand,
)

UNITS = 8
MEANS, SPREADS = constant([15, 101_325, 0], F32), constant([8, 300, 0.001], F32)


def source(head, front=lambda x: x):
    x = tensor(1, 12, 3)
    _, h, _ = Lstm(time_major=False, cell_clip=1.5).on(cell(front(x), UNITS, gain=0.3))
    return model_of({"x": x}, {"y": head(h)})


def scores(h, classes=4):
    return ops.dense(h, weights(7, classes, UNITS, scale=1), None)


def head_changed(model):
    old = model.graph.find(ops.Dense)[-1].operands[1]
    new = constant(old.data * np.float32([1, 1, 1, 0.5, 1, 1, 1, 1]))
    inputs = model.graph.inputs
    outputs = replay(model.graph, inputs, constants=lambda value: new if value is old else value)
    return model.with_graph(Graph(inputs, outputs))


def in_float16(model, path):
    return written(retype(model, F32, F16, Diagnostics(), ""), path)


def in_int8(model, path):
    samples = np.random.default_rng(0).normal(size=(100, 12, 3))
    return written(model, path, quantize="int8", calibration=samples, float_io=True)


DAMAGES = {
    "none": lambda model: model,
    "gates swapped": gates_swapped(1, 3),
    "bias half lost": operand("bias", halved),
    "bias dropped": operand("bias", lambda _: ()),
    "input weight off by 0.1": operand("weights", one_changed),
    "recurrent weight off by 0.1": operand("recurrent", one_changed),
    "direction reversed": attributes(reverse=True),
    "cell clip dropped": attributes(cell_clip=None),
    "a unit of the head halved": head_changed,
}
# The source, and how the other model is written.
HIDINGS = {
    "a saturated head": (source(lambda h: ops.sigmoid(ops.sub(scores(h, 1), 12))), written),
    "tiny outputs": (source(lambda h: ops.mul(scores(h), 1e-9)), written),
    "an offset": (source(lambda h: ops.add(scores(h, 1), 101_325.3)), written),
    "scaled inputs": (source(scores, lambda x: ops.div(ops.sub(x, MEANS), SPREADS)), written),
    "a wide softmax": (source(lambda h: ops.Softmax(1)(scores(h, 5000))), written),
    "an arg-max": (source(lambda h: ops.ArgReduce("max", 1)(scores(h))), written),
    "float16": (source(scores), in_float16),
    "int8": (source(scores), in_int8),
}


@pytest.mark.sampled
@pytest.mark.parametrize("hiding", HIDINGS)
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_caught_and_a_right_model_passes(damage, hiding, tmp_path):
    model, write = HIDINGS[hiding]
    suffix = ".onnx" if hiding == "float16" else ".tflite"
    other = write(DAMAGES[damage](model), tmp_path / f"other{suffix}")
    found = lstmconv.verify(written(model, tmp_path / "source.onnx"), other)
    assert (found.verdict == "different") == (damage != "none")
    assert found.parameters_match or damage != "none"


def with_scale_moved(factor, seed):
    x = tensor(1, 12, 3)
    front = ops.relu(ops.dense(x, constant(weights(seed, 24, 3).data * factor), None))
    o = cell(front, UNITS, seed, gain=0.3)
    o = replace(o, weights=tuple(constant(gate.data / factor / 2) for gate in o.weights))
    return model_of({"x": x}, {"y": scores(Lstm(time_major=False).on(o)[1])})


@pytest.mark.parametrize(
    ("seed", "precision"), [*enumerate(["float32", "float16", "dynamic", "int8"])]
)
def test_a_scale_that_moved_between_layers_is_only_a_difference_in_form(precision, seed, tmp_path):
    write = in_int8 if precision == "int8" else partial(written, quantize=precision)
    other = write(with_scale_moved(3, seed), tmp_path / "other.tflite")
    found = lstmconv.verify(written(with_scale_moved(1, seed), tmp_path / "source.onnx"), other)
    assert found.regions == 1 and not found.diagnosis and not found.parameters_match
    assert [each.parameters for each in found.layers][:2] == ["different", "different"]


FRONTS = {
    "squashed": lambda x, k: ops.tanh(ops.div(ops.sub(x, k), 300)),
    "subtracted from": lambda x, k: ops.div(ops.sub(k, x), 300),
    "in logarithms": lambda x, k: ops.div(ops.sub(ops.log(x), np.log(k)), 0.003),
    "clipped by feature": lambda x, k: ops.minimum(x, constant([40, 50, k / 2000], F32)),
}


@pytest.mark.parametrize("front", FRONTS)
def test_a_constant_before_the_layer_differs(front, tmp_path):
    a, b = (
        written(source(scores, partial(FRONTS[front], k=k)), tmp_path / f"{k}.onnx")
        for k in (101_325, 101_025)
    )
    assert lstmconv.verify(a, b).verdict == "different"


def test_a_clip_shows_behind_float16_weights(tmp_path):
    a = written(source(scores), tmp_path / "a.onnx")
    b = written(source(scores, ops.Clip(-40, 40)), tmp_path / "b.tflite", quantize="float16")
    assert lstmconv.verify(a, b).verdict == "different"


def test_a_large_column_does_not_hide_the_loss_of_a_small_one(tmp_path):
    model = source(lambda h: ops.mul(scores(h, 2), constant([300, 0.01], F32)))
    found = lstmconv.verify(
        written(model, tmp_path / "a.onnx"), in_int8(model, tmp_path / "b.tflite")
    )
    assert found.snr_db > 20
    assert (found.verdict, found.gates[0].bound) == (
        "different",
        "SNR at least 3 dB in each column",
    )


def test_layers_behind_a_head_that_never_opens_are_matched_all_the_same(tmp_path):
    model = source(lambda h: ops.sigmoid(ops.sub(scores(h, 1), 200)))
    path, report = written(model, tmp_path / "m.onnx"), tmp_path / "report.html"
    found = lstmconv.convert(path, tmp_path / "m.tflite", report=report).verification
    assert [(each["name"], each["checked"]) for each in found.to_json()["layers"]] == [
        ("lstm0", True),
        ("dense0", True),
    ]
    assert "the graphs match whole" in report.read_text("utf-8")
    damaged = written(DAMAGES["gates swapped"](model), tmp_path / "damaged.onnx")
    found = lstmconv.verify(path, damaged)
    assert (found.verdict, found.diagnosis.layer, found.regions) == ("inconclusive", "lstm0", None)
    assert lstmconv.verify(path, damaged, inputs=np.zeros((1, 12, 3))).verdict == "within-bound"
