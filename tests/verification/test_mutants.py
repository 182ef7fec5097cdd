"""The power of verification: converted models are damaged as converters really damage them."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ir import Graph, Quantization, Value, constant, replay
from lstmconv.ops import Lstm, Recurrent, operands_of
from tests.verification.models import cell, model_of, read, tagger, tensor, weights, written
from tests.verification.mutations import (
    attributes,
    directions_swapped,
    final_states_swapped,
    gates_swapped,
    halved,
    in_layer,
    one_changed,
    operand,
    output_reversed,
)

FORMATS = ("onnx", "tflite", "nnapi.json")


def bidirectional():
    """Two directions, each with peepholes, a projection with its bias, and both clips."""
    x = tensor(14, 2, 3)
    halves = []
    for seed, reverse in enumerate((False, True)):
        peepholes = tuple(None if k == 2 else weights((seed, 4, k), 5) for k in range(4))
        projection = {
            "projection": weights((seed, 5), 4, 5),
            "projection_bias": weights((seed, 6), 4),
        }
        operands = cell(x, 5, seed, width=4, peephole=peepholes, **projection)
        halves.append(Lstm(reverse=reverse, cell_clip=2, projection_clip=1).on(operands)[0])
    return model_of({"x": x}, {"y": ops.concat(halves, 2)})


def classifier():
    """Two layers, of which only the last step reaches the scores."""
    x = tensor(1, 20, 3)
    first, *_ = Lstm(time_major=False).on(cell(x, 8, gain=0.3))
    _, h, _ = Lstm(time_major=False).on(cell(first, 8, 1, gain=0.3))
    return model_of({"x": x}, {"scores": ops.Softmax(1)(ops.dense(h, weights(7, 4, 8), None))})


def streaming():
    """One step a call, with Keras's cell clip of 10, which only a large state reaches."""
    x, h, c = tensor(1, 1, 3), tensor(1, 6), tensor(1, 6)
    _, hn, cn = Lstm(cell_clip=10).on(cell(x, 6, h=h, c=c))
    return model_of({"x": x, "h": h, "c": c}, {"hn": hn, "cn": cn})


def long_memory():
    """Open forget gates, so that only a sustained input takes a cell to its clip of 10."""
    x = tensor(1, 60, 3)
    operands = cell(x, 8, gain=0.1)
    bias = tuple(constant(gate.data + lift) for gate, lift in zip(operands.bias, (2, 5, 0, 0)))
    _, h, _ = Lstm(time_major=False, cell_clip=10).on(replace(operands, bias=bias))
    return model_of({"x": x}, {"h": h})


SOURCES = {make.__name__: make for make in (bidirectional, classifier, streaming, long_memory)}
# The source, the damage, and what the diagnosis must say.
MUTANTS = {
    "gates i and f swapped": (
        "bidirectional",
        gates_swapped(0, 1),
        "input and forget gates swapped in lstm0",
    ),
    "gates f and o swapped": (
        "classifier",
        gates_swapped(1, 3, 1),
        "forget and output gates swapped in lstm1",
    ),
    "gates c and o swapped": ("streaming", gates_swapped(2, 3), "cell and output gates swapped"),
    "bias half lost": (
        "classifier",
        operand("bias", halved),
        "input gate's bias: scaled by 0.5",
    ),
    "peephole dropped": (
        "bidirectional",
        operand("peephole", lambda _: ()),
        "without the peephole",
    ),
    "projection bias dropped": (
        "bidirectional",
        operand("projection_bias", lambda _: None, 1),
        "without the projection bias in lstm1",
    ),
    "directions swapped": ("bidirectional", directions_swapped, "directions' weights swapped"),
    "backward run forward": (
        "bidirectional",
        in_layer(1, lambda op, o: replace(op, reverse=False).on(o)),
        "direction reversed in lstm1",
    ),
    "backward output reversed": (
        "bidirectional",
        in_layer(1, output_reversed),
        "reversed in time in lstm1",
    ),
    "cell clip dropped": ("bidirectional", attributes(cell_clip=None), "without the cell clip"),
    "cell clip of 10 dropped": ("streaming", attributes(cell_clip=None), "without the cell clip"),
    "hidden clip dropped": ("long_memory", attributes(cell_clip=None), "without the cell clip"),
    "projection clip dropped": (
        "bidirectional",
        attributes(projection_clip=None),
        "without the projection clip",
    ),
    "cell clip as gate clip": (
        "bidirectional",
        attributes(cell_clip=None, gate_clip=2),
        "cell clip used as a gate clip",
    ),
    "initial h and c swapped": (
        "streaming",
        in_layer(0, lambda op, o: op.on(replace(o, h=o.c, c=o.h))),
        "initial h and c swapped",
    ),
    "final h and c swapped": (
        "streaming",
        in_layer(0, final_states_swapped),
        "final h and c swapped",
    ),
    "input weight off by 0.1": (
        "classifier",
        operand("weights", one_changed),
        "forget gate's weights: 1 of 24 values off by up to 0.1",
    ),
    "recurrent weight off by 0.1": (
        "streaming",
        operand("recurrent", one_changed),
        "forget gate's recurrent weights: 1 of 36",
    ),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Gives a source, and its conversion to a format, which passed verification."""
    folder = tmp_path_factory.mktemp("sources")

    @cache
    def source(name):
        if name in SOURCES:
            return written(SOURCES[name](), folder / f"{name}.tflite")
        samples = np.random.default_rng(0).normal(size=(16, 6, 1, 3)) if name == "int8" else None
        path = folder / f"{name}.tflite"
        return written(tagger(6, 1, units=8), path, quantize=name, calibration=samples)

    @cache
    def both(name, format):
        converted = folder / f"{name}-converted.{format}"
        verdict = lstmconv.convert(source(name), converted).verification.verdict
        assert verdict == "equivalent" or name not in SOURCES
        return source(name), converted

    return both


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mutant", MUTANTS)
@pytest.mark.sampled
def test_a_mutant_is_caught_and_named(files, tmp_path, mutant, format):
    name, mutate, cause = MUTANTS[mutant]
    source, _ = files(name, format)
    found = lstmconv.verify(source, written(mutate(read(source)), tmp_path / f"mutant.{format}"))
    assert found.verdict == "different"
    assert cause in found.diagnosis.cause


@pytest.mark.parametrize("name", ["bidirectional", "classifier"])
def test_state_that_is_not_reset_is_caught_and_named(files, tmp_path, name):
    """Only TFLite can keep state between calls."""
    source, converted = files(name, "tflite")
    found = lstmconv.verify(source, written(read(converted), tmp_path / "m.tflite", state="carry"))
    assert (found.verdict, found.diagnosis.call) == ("different", 1)
    assert found.diagnosis.cause == "differs from the second call on: state is not reset"


def rescaled(model, shape):
    """The first quantized constant of this shape has its scale off by a half."""
    values = (value for node in model.graph.nodes for value in node.operands)
    victim = next(
        v for v in values if v.data is not None and v.type.quantization and v.shape == shape
    )
    q = victim.type.quantization
    wrong = replace(
        victim.type, quantization=Quantization.of(np.array(q.scales) / 2, q.zero_points, q.axis)
    )
    inputs = model.graph.inputs
    swap = {victim: Value(wrong, victim.data)}
    return model.with_graph(
        Graph(inputs, replay(model.graph, inputs, constants=lambda v: swap.get(v, v)))
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("operand", ["weights", "recurrent"])
@pytest.mark.parametrize("precision", ["int8", "dynamic"])
def test_a_wrong_scale_is_caught(files, tmp_path, precision, operand, format):
    source, _ = files(precision, format)
    model = read(source)
    shape = getattr(operands_of(model.graph.find(Recurrent)[0]), operand)[0].shape
    mutant = written(rescaled(model, shape), tmp_path / f"mutant.{format}")
    found = lstmconv.verify(source, mutant)
    assert found.verdict == "different"
    assert "scaled by 0.5" in found.diagnosis.cause
