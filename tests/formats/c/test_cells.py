"""Every cell with every optional input, in floats and as one integer kernel."""

from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.executor import stored
from lstmconv.formats.c.target import STANDALONE
from lstmconv.ir import F32, I8, I16, I32, Quantization, TensorType, Value, constant
from lstmconv.ops import Activation, Gru, Lstm, Operands, Rnn
from lstmconv.passes.quantize.cells import cell_16x8
from tests.formats.c.support import (
    HERE_AND_ON_BOARD,
    assert_identical,
    executed,
    executed_as_c,
    model_with,
    needs_compiler,
    play_model,
)
from tests.passes.quantize.cells import integer_cell
from tests.passes.quantize.support import written
from tests.support import FIXTURES, assert_same, legalized, normal, onnx_file

pytestmark = needs_compiler
HARD = Activation("hard_sigmoid", 0.2, 0.5)
UNBOUNDED = [
    ops.RELU,
    Activation("elu", 0.5),
    Activation("softplus"),
    Activation("leaky_relu", 0.1),
]
LAYERS = 12


def drawn_layer(rng, kind, for_integers):
    """Return a float op, its operands, and an array for each operand that is an input."""
    steps, batch, width, units = rng.integers(1, [6, 4, 12, 12]).tolist()
    units += 2  # the norm of fewer numbers is a step function
    arrays = {}

    def maybe(share=0.4):
        return rng.random() < share

    def given(array):
        arrays[value := Value(TensorType(array.dtype, array.shape))] = array
        return value

    def uniform(*shape):
        return given(rng.uniform(-1, 1, shape).astype(F32))

    def learned(*shape):
        return constant(rng.normal(0, 0.5, shape), F32)

    absent = int(rng.integers(2)) if kind is Lstm and maybe() else None

    def gates(*shape, but=None):
        return tuple(
            None if k in (absent, but) else learned(*shape) for k in range(len(kind.gates))
        )

    op = kind(reverse=maybe(), time_major=maybe(), gate_clip=1.5 if maybe(0.2) else None)
    op = replace(op, gate=HARD) if kind is not Rnn and maybe(0.25) else op
    if maybe(0.3):
        op = replace(op, candidate=ops.SIGMOID if for_integers else rng.choice(UNBOUNDED))
    outputs = int(rng.integers(1, 9)) if kind is Lstm and maybe() else None
    outer, fed_back = (steps, batch) if op.time_major else (batch, steps), outputs or units
    is_diagonal = kind is Lstm and not outputs and not for_integers and maybe(0.3)
    o = Operands(
        uniform(*outer, width),
        gates(units, width),
        gates(units) if is_diagonal else gates(units, fed_back),
        gates(units) if for_integers or maybe(0.8) else (),
        h=uniform(batch, fed_back) if maybe() else None,
        lengths=given(rng.integers(steps + 1, size=batch, dtype=I32)) if maybe() else None,
    )
    if kind is not Gru and not for_integers and maybe():
        o = replace(o, aux=uniform(*outer, 3), aux_weights=gates(units, 3))
    if kind is Gru:
        op = replace(op, reset_after=maybe(0.6))
        o = replace(o, reset_bias=learned(units) if op.reset_after and maybe(0.7) else None)
    if kind is Lstm:
        op = replace(
            op, cell_clip=0.8 if maybe() else None, projection_clip=0.5 if maybe() else None
        )
        o = replace(
            o,
            c=uniform(batch, units) if maybe() else None,
            peephole=gates(units, but=2) if maybe() else (),
            norm=gates(units) if o.has("bias") and maybe() else (),
            projection=outputs and learned(outputs, units),
            projection_bias=learned(outputs) if outputs and maybe() else None,
        )
    return op, o, arrays


@pytest.mark.parametrize(("kind", "seed"), [(Lstm, 0), (Lstm, 1), (Gru, 0), (Rnn, 0)])
def test_float_cells(kind, seed, tmp_path):
    rng = np.random.default_rng(seed)
    layers = [drawn_layer(rng, kind, for_integers=False) for _ in range(LAYERS)]
    arrays = {value: array for *_, own in layers for value, array in own.items()}
    model = model_with([*arrays], [y for op, o, _ in layers for y in op.on(o)])
    calls = [[*arrays.values()]]
    assert len(legalized(model, STANDALONE).graph.find(ops.Recurrent)) == LAYERS
    assert_same(play_model(model, calls, tmp_path)[0], executed(model, calls)[0], 1e-4)


@pytest.mark.parametrize("compiler", HERE_AND_ON_BOARD)
@pytest.mark.parametrize("kind", [Lstm, Gru, Rnn])
def test_integer_cells_are_as_good_as_rounding_only_the_state(kind, compiler, request, tmp_path):
    rng, arrays, results = np.random.default_rng(list(request.node.name.encode())), {}, []
    narrow, wide = (
        ops.Quantize(I8, Quantization.of(0.01, 7)),
        ops.Quantize(I16, Quantization.of(2**-12)),
    )
    for number in range(LAYERS * (1 + (kind is Lstm))):
        op, o, own = drawn_layer(rng, kind, for_integers=True)
        port = narrow if number % 2 else wide
        typed = {v: Value(q.infer(v.type)) for v, q in ((o.x, port), (o.h, wide), (o.c, wide)) if v}
        arrays |= {typed.get(v, v): stored(x, typed.get(v, v).type) for v, x in own.items()}
        h, c = (state and ops.dequantize(typed[state]) for state in (o.h, o.c))
        o = replace(o, x=typed[o.x], h=h, c=c)
        results += cell_16x8(op, o, [wide] * len(op.states), port)
    model, calls = model_with([*arrays], results), [[*arrays.values()]]
    found = play_model(model, calls, tmp_path, compiler)
    assert_identical(found, executed_as_c(model, calls))
    for value, ours, ideal in zip(results, found[0], executed(model, calls)[0]):
        assert np.abs(ours.astype(int) - ideal).max() <= (1 if value.dtype == I8 else 8)


@pytest.mark.parametrize(
    ("units", "has_norm", "bias"), [(100, True, 0), (20, False, -1e9), (20, True, 1e9)]
)
def test_neither_a_wide_norm_nor_a_huge_bias_costs_precision(units, has_norm, bias, tmp_path):
    def gates(*shape, scale):
        return tuple(constant(normal(*shape, seed=k, scale=scale)) for k in range(4))

    port = ops.Quantize(I16, Quantization.of(2**-13))
    x = Value(port.infer(TensorType(F32, (3, 1, 8))))
    biases = constant(np.float32([bias, *[0] * (units - 1)])), *gates(units, scale=0.3)[1:]
    o = Operands(x, gates(units, 8, scale=0.4), gates(units, units, scale=0.1), biases)
    o = replace(o, norm=gates(units, scale=1)) if has_norm else o
    model = model_with([x], cell_16x8(Lstm(), o, [port, port], port))
    calls = [[stored(normal(*x.shape), x.type)]]
    for ours, ideal in zip(play_model(model, calls, tmp_path)[0], executed(model, calls)[0]):
        assert np.abs(ours.astype(int) - ideal).max() <= 3


def test_a_reset_bias_that_would_drown_the_other_rows_is_refused(tmp_path):
    port = ops.Quantize(I16, Quantization.of(2**-13))
    x, matrices = Value(port.infer(TensorType(F32, (3, 1, 2)))), (constant(normal(2, 2)),) * 3
    o = Operands(
        x, matrices, matrices, (constant(normal(2)),) * 3, reset_bias=constant([1e9, 0], F32)
    )
    with pytest.raises(lstmconv.UnsupportedError, match="one bias is so large"):
        play_model(model_with([x], cell_16x8(Gru(), o, [port], port)), [], tmp_path)


def test_an_integer_lstm_of_a_source_stays_one_kernel(tmp_path):
    rng = np.random.default_rng(3)
    for _ in range(4):
        source = written(integer_cell(rng, I8), tmp_path / "m.tflite")
        found = lstmconv.convert(source, tmp_path / "m.standalone.c", require_runtime=True)
        assert [(each.form, each.precision) for each in found.plan] == [("fused", "int8")]
        assert "math.h" not in found.files[0].read_text()


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
@pytest.mark.parametrize(
    "name",
    [
        "pytorch_gru.onnx",
        "pytorch_streaming.onnx",
        "keras2_bidirectional.tflite",
        "keras2_masked.tflite",
    ],
)
@pytest.mark.sampled
def test_exported_layers_are_quantized_whole(name, precision, tmp_path):
    model, rng = lstmconv.load(FIXTURES / name), np.random.default_rng(0)
    shapes = {p.name: [n if isinstance(n, int) else 3 for n in p.shape] for p in model.inputs}
    port = model.inputs[0]
    size = (60, *shapes[port.name])
    samples = rng.normal(size=size) if port.dtype == "float32" else rng.integers(9, size=size)
    found = lstmconv.convert(
        FIXTURES / name,
        tmp_path / "m.standalone.c",
        shapes=shapes,
        quantize=precision,
        calibration={port.name: samples},
        require_runtime=True,
    )
    assert {each.precision for each in found.plan} == {precision}
    assert {each.form for each in found.plan} <= {"fused", "operator"}
    assert found.verification.snr_db > 25


def test_a_relu_cell_becomes_an_integer_loop_and_says_so(tmp_path):
    graph = """(float[6, 1, 4] x) => (float[6, 1, 1, 5] y) {
        y = RNN<hidden_size=5, activations=["Relu"]>(x, w, r) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(1, 5, 4), r=normal(1, 5, 5, scale=0.2))
    options = {"quantize": "int8", "calibration": normal(50, 6, 1, 4)}
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", **options)
    assert (found.plan[0].form, found.plan[0].precision) == ("loop", "int8")
    assert "has no relu activation" in " ".join(found.notes)
    assert "math.h" not in found.files[0].read_text()
