"""A cell of a dynamic-range model is recovered with the very weights that it has."""

import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import I8, Quantization, constant
from lstmconv.ops.quantized import HybridCell, Rounded
from lstmconv.ops.recurrent import present
from lstmconv.passes import planner
from lstmconv.passes.quantize.weights import int8_weights
from tests.passes.recover.cells import UNITS, Cell, Style, layer, looped, unrolled
from tests.support import assert_same, fused_count, loaded, normal, operators, runtime


class HybridProducts(Cell):
    def __init__(self, style, per_channel, rounds=True):
        super().__init__(style)
        self.per_channel, self.rounds, self.stored = per_channel, rounds, {}

    def linear(self, name, x, count):
        matrix = self.weight(name, count * UNITS, x.shape[-1])
        matrix = self.stored.setdefault(name, int8_weights(matrix, self.per_channel))
        z = ops.dense(Rounded("asymmetric", 1)(x) if self.rounds else x, matrix)
        return self.gates(self.biased(name, z), count)


STYLES = [
    Style(),
    Style(products="joined", gate="keras2_hard"),
    Style("gru"),
    Style("gru_reset_before"),
    Style("rnn"),
]


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("walk", [looped, unrolled])
@pytest.mark.parametrize("style", STYLES)
def test_the_layer_keeps_int8_weights(style, walk, per_channel, bench):
    model = layer(HybridProducts(style, per_channel), walk, "given")
    (node,) = bench.recovered(model, "tflite", atol=0.04).graph.find(ops.Recurrent)
    o = ops.operands_of(node)
    assert {v.producer.input.dtype for v in present(o.weights + o.recurrent)} == {I8}
    assert isinstance(node.op, HybridCell)


@pytest.mark.parametrize("style", STYLES)
def test_a_large_layer_with_row_scales_keeps_its_hybrid_products(style, bench, monkeypatch):
    monkeypatch.setattr(planner, "_MANY_WEIGHTS", 1)
    source = bench.write(layer(HybridProducts(style, True), looped), "m.tflite")
    result = lstmconv.convert(source, source.with_name("o.tflite"))
    assert [(each.form, each.precision) for each in result.plan] == [("loop", "dynamic")]
    assert "DEQUANTIZE" not in operators(result.files[0])
    inputs = [normal(*each.shape) for each in lstmconv.load(source).inputs]
    assert_same(runtime(result.files[0])(*inputs), runtime(source)(*inputs), 5e-3)


@pytest.mark.parametrize(("form", "least"), [("auto", 1 << 15), ("fused", 1)])
def test_a_layer_with_row_scales_is_fused_if_small_or_asked(form, least, bench, monkeypatch):
    monkeypatch.setattr(planner, "_MANY_WEIGHTS", least)
    source = bench.write(layer(HybridProducts(Style(), True), looped), "m.tflite")
    result = lstmconv.convert(source, source.with_name("o.tflite"), lstm=form)
    assert fused_count(result.files[0]) == 1


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_no_weight_changes(style, per_channel, bench):
    model = layer(HybridProducts(style, per_channel, rounds=False), looped)
    (node,) = bench.recovered(model).graph.find(ops.Recurrent)
    assert not node.op.rounds


def test_one_step_keeps_its_hybrid_kernels(bench):
    model = layer(HybridProducts(Style(), False), unrolled, "given", steps=1)
    assert not loaded(bench.write(model, "m.tflite")).graph.find(ops.Recurrent)


def test_a_zero_point_is_named_as_the_cause_of_a_loop(bench):
    cell = HybridProducts(Style("rnn"), False, rounds=False)
    weights = constant(normal(UNITS, UNITS, scale=20), I8, Quantization.of(0.01, 3))
    cell.stored["all", "h"] = ops.dequantize(weights)
    assert not bench.recovered(layer(cell, looped)).graph.find(ops.Recurrent)
    assert "with a zero point" in " ".join(bench.notes)
