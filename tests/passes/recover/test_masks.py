"""Keras masking: a loop that skips any steps of each row is still one layer."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import BOOL, F32
from lstmconv.ops import Gru, Lstm, Recurrent
from lstmconv.passes.recurrent.lower import CELLS, StepProducts
from tests.regressions.support import FILES, source_runtime
from tests.support import (
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    exported,
    fused_count,
    normal,
)
from tests.verification.models import BATCH, TIME, cell, model_of, read, tensor

UNITS = 4
# Gaps, padding on either side, and rows with nothing and with everything.
MASK = np.array([[1, 0, 1, 1, 0, 1], [0, 0, 1, 1, 0, 0], [0] * 6, [1] * 6], bool).T
FEEDS = normal(6, 4, 3), MASK, normal(4, UNITS, seed=1), normal(4, UNITS, seed=2)


def by_weights(keep, new, old):
    drop = ops.cast(ops.logical_not(keep), F32)
    return ops.add(ops.mul(new, ops.cast(keep, F32)), ops.mul(old, drop))


CHOICES = {
    "select": ops.where,
    "select, the other way round": lambda keep, new, old: ops.where(
        ops.logical_not(keep), old, new
    ),
    "weighted sum": by_weights,
}


def masked(op, choose, backwards, repeats, steps=TIME, batch=BATCH):
    """In a gap, the output `repeats` the last one, or else it is zero."""
    x, mask = tensor(steps, batch, 3), tensor(steps, batch, dtype=BOOL)
    starts = tensor(batch, UNITS), tensor(batch, UNITS)
    o, count = cell(x, UNITS), len(op.gates)
    o = ops.Operands(x, o.weights[:count], o.recurrent[:count], o.bias[:count])
    counter = ops.new_counter()
    time = steps - 1 - counter.dim if backwards else counter.dim

    def step(carried):
        last, *state = carried
        new = CELLS[type(op)](op, StepProducts(op, o, time, hoists=False), state)
        keep = ops.unsqueeze(ops.pick(mask, 0, time), 1)
        shown = choose(keep, new[0], last if repeats else ops.zeros(last.shape, F32))
        return shown, *(choose(keep, a, b) for a, b in zip(new, state)), shown

    initial = [ops.zeros((batch, UNITS), F32), *starts[: len(op.states)]]
    _, h, *rest = ops.loop(counter, steps, initial, step)
    inputs = {"x": x, "mask": mask, "h": starts[0], "c": starts[1]}
    return model_of(inputs, {"y": rest[-1], "hn": h} | ({"cn": rest[0]} if rest[1:] else {}))


@pytest.mark.parametrize("op", [Lstm(), Gru()], ids=["LSTM", "GRU"])
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.sampled
def test_any_mask_is_exact_on_the_operator(op, choice, backwards, repeats, tmp_path):
    source = tmp_path / "source.onnx"
    exported(masked(op, CHOICES[choice], backwards, repeats), source)
    graph = read(source).graph
    assert (len(graph.find(Recurrent)), graph.find(ops.Loop)) == (1, [])
    expected = OnnxRuntime(source)(*FEEDS)
    assert_same(OnnxRuntime(converted(source, tmp_path / "m.onnx", lstm="fused"))(*FEEDS), expected)
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(*FEEDS), expected)


def test_on_micro(tmp_path):
    source = tmp_path / "source.onnx"
    exported(masked(Lstm(), ops.where, False, True, 6, 4), source)
    target = converted(source, tmp_path / "m.tflite", profile="micro", keep_outputs=["y"])
    assert fused_count(target) == 1
    assert_same(Micro(target)(*FEEDS), OnnxRuntime(source)(*FEEDS)[:1])


def test_what_tf2onnx_writes(tmp_path):
    (target,) = lstmconv.convert(
        FILES / "keras_mask/m.onnx", tmp_path / "m.onnx", lstm="fused"
    ).files
    tokens = np.int32([[3, 0, 5, 0, 0, 7, 0], [0] * 7])
    assert fused_count(target) == 1
    assert_same(OnnxRuntime(target)(tokens), source_runtime("keras_mask")(tokens))


def test_in_an_opset_that_pads_no_integers(tmp_path):
    source = tmp_path / "source.onnx"
    exported(masked(Lstm(), ops.where, False, True, 6, 4), source)
    target = converted(source, tmp_path / "m.onnx", opset=10)
    assert_same(OnnxRuntime(target)(*FEEDS), OnnxRuntime(source)(*FEEDS))
