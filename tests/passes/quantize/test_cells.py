"""LSTMs with each optional part keep their results in integers, and loops stay small."""

from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.formats.tflite.decoder import decode
from lstmconv.ir import I8, constant
from tests.passes.quantize.cells import integer_cell
from tests.passes.quantize.support import snr
from tests.support import LiteRt, Micro, assert_same, converted, fused_count, normal
from tests.verification.models import cell, model_of, tensor, weights, written

SAMPLES = normal(30, 5, 1, 3)
IN_INT8 = {"quantize": "int8", "calibration": SAMPLES, "float_io": True}
PARTS = {
    "a projection": {"width": 6, "projection": weights(5, 6, 4)},
    "a projection with a bias": {
        "width": 6,
        "projection": weights(5, 6, 4),
        "projection_bias": weights(6, 6),
    },
    "peepholes": {"peephole": (weights(7, 4), weights(8, 4), None, weights(9, 4))},
    "layer norm": {"norm": tuple(weights(k, 4) for k in range(4))},
}


def assert_near(source, target):
    found, expected = (np.array([LiteRt(m)(x) for x in SAMPLES[:8]]) for m in (target, source))
    assert snr(expected, found) > 28


@pytest.mark.parametrize("part", PARTS)
def test_each_optional_part_is_quantized_into_the_operator(part, tmp_path):
    x = tensor(5, 1, 3)
    y, *_ = ops.Lstm().on(cell(x, **PARTS[part]))
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "a.tflite")
    target = converted(source, tmp_path / "m.tflite", **IN_INT8)
    assert fused_count(target) == 1
    assert_near(source, target)


def test_a_layer_starts_from_the_state_that_another_ends_with(tmp_path):
    x = tensor(5, 1, 3)
    _, h, c = ops.Lstm().on(cell(x))
    y, *_ = ops.Lstm().on(cell(x, seed=1, h=h, c=c))
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "a.tflite")
    target = converted(source, tmp_path / "m.tflite", **IN_INT8)
    assert fused_count(target) == 2
    assert_near(source, target)


@pytest.mark.parametrize(("spread", "products"), [(1.2, 2), (1.3, 8)])
def test_gates_share_a_product_only_if_their_weights_are_alike(spread, products, tmp_path):
    def with_peaks(gates):
        peaks = [1, 1, 1, spread]
        return tuple(constant(g.data * (p / np.abs(g.data).max())) for g, p in zip(gates, peaks))

    o = cell(x := tensor(5, 1, 3))
    o = replace(o, weights=with_peaks(o.weights), recurrent=with_peaks(o.recurrent))
    source = written(model_of({"x": x}, {"c": ops.Lstm().on(o)[2]}), tmp_path / "a.onnx")
    target = converted(source, tmp_path / "m.tflite", profile="micro", **IN_INT8)
    graphs = decode(memoryview(target.read_bytes())).subgraphs
    counts = [sum(each.name == "FULLY_CONNECTED" for each in g.operators) for g in graphs]
    assert (counts[0], sum(counts)) == (0, products)


def test_a_loop_adds_a_large_peephole_before_its_gate_saturates(tmp_path):
    """The cell counts to 12, and the output gate takes that less 7."""
    x, samples = tensor(12, 1, 1), normal(10, 12, 1, 1, scale=0.1)
    small, one = (constant(np.full((1, 1), 0.01, "float32")),) * 4, constant(np.float32([1]))
    bias = tuple(constant(np.float32([b])) for b in (7, 7, 7, -7))
    y, *_ = ops.Lstm().on(ops.Operands(x, small, small, bias, (one, one, None, one)))
    source = written(model_of({"x": x}, {"y": y}), tmp_path / "a.tflite")
    fused = converted(source, tmp_path / "m.tflite", **IN_INT8 | {"calibration": samples})
    looped = converted(fused, tmp_path / "loop.tflite", profile="micro")
    assert (fused_count(fused), fused_count(looped)) == (1, 0)
    assert_same(Micro(looped)(samples[0]), LiteRt(fused)(samples[0]), 0.01)


def test_a_single_step_needs_no_loop(tmp_path):
    cells = (integer_cell(np.random.default_rng(seed), I8, False) for seed in range(99))
    model = next(each for each in cells if each.graph.nodes[0].op.single_step)
    targets = lstmconv.inspect(written(model, tmp_path / "m.tflite")).targets
    assert {each.profile: each.layers for each in targets}["micro"] == {"lstm0": "unrolled"}
