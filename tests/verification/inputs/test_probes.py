import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.errors import UsageError
from lstmconv.executor import Executor
from lstmconv.ir import I8, I32, I64, Quantization, TensorType, Value
from lstmconv.ops import Conv, Gather, Lstm, Pad
from lstmconv.passes.axes.roles import with_axis_roles
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from tests.passes.stream.stacks import Stack
from tests.support import onnx_file
from tests.verification.models import BATCH, TIME, cell, model_of, streamer, tagger, tensor, weights


def probes_of(model, **options):
    generator = InputGenerator(with_axis_roles(model), **options)
    return {spec.name: generator.make(spec) for spec in generator.specs(quantized=False)}


def inputs_of(probes, index=0):
    return [call[index] for probe in probes.values() for call in probe.calls]


def embedded(ids):
    x = Gather(0)(weights(1, 11, 3), ops.cast(ids, I32))
    return model_of({"ids": ids}, {"y": Lstm(time_major=False).on(cell(x))[0]})


@pytest.mark.parametrize("dtype", [I64, np.dtype("float32")])
def test_tokens_cover_the_table_and_stay_inside_it(dtype):
    probes = probes_of(embedded(tensor(BATCH, TIME, dtype=dtype)))
    assert set(np.concatenate([ids.ravel() for ids in inputs_of(probes)])) == set(range(11))
    assert not probes["ragged"].calls[0][0][:, -1].any()


def test_lengths_are_ragged_and_fit_the_sequence():
    x, lengths = tensor(TIME, BATCH, 3), tensor(BATCH, dtype=I64)
    y, *_ = Lstm().on(cell(x, lengths=ops.cast(lengths, I32)))
    probes = probes_of(model_of({"x": x, "lengths": lengths}, {"y": y}))
    for x, lengths in zip(inputs_of(probes), inputs_of(probes, 1)):
        assert lengths.shape == x.shape[1:2]
        assert 1 <= lengths.min() <= lengths.max() <= len(x)
    assert len(set(probes["ragged"].calls[0][1])) > 1


def test_padding_is_the_value_that_the_mask_looks_for():
    x = tensor(2, 9, 3)
    masked = ops.where(ops.not_equal(x, -1), x, 0)
    model = model_of({"x": x}, {"y": Lstm(time_major=False).on(cell(masked))[0]})
    assert (probes_of(model)["ragged"].calls[0][0][:, -1] == -1).all()


def test_each_dynamic_axis_takes_several_sizes():
    shapes = [x.shape for x in inputs_of(probes_of(tagger()))]
    assert {steps for steps, _, _ in shapes} >= {1, 7, 256}
    assert {batch for _, batch, _ in shapes} == {1, 2, 3}


def test_sizes_suit_pads_windows_and_reshapes():
    audio = tensor(1, TIME, 1)
    padded = Pad((0, 100, 0), (0, 100, 0), "reflect")(audio)
    frames = Conv((256,), (64,), (1,), (0,), (0,))(padded, weights(0, 3, 256, 1), None)
    y, *_ = Lstm(time_major=False).on(cell(frames))
    model = model_of({"audio": audio}, {"y": y, "z": ops.reshape(audio, (TIME // 5, 5))})
    probes = probes_of(model)
    assert all(x.shape[1] > 100 and x.shape[1] % 5 == 0 for x in inputs_of(probes))
    assert Executor(model)({"audio": probes["long"].calls[0][0]})["y"].shape[1] >= 256


def test_sustained_input_is_held_and_then_reversed():
    (x,) = probes_of(tagger())["sustained"].calls[0]
    assert (x[:20] == x[0]).all()
    assert (x[-10:] == -x[0]).all()


def test_state_is_random_except_in_streams():
    probes = probes_of(streamer(), state_inputs={1: np.zeros(()), 2: np.zeros(())})
    assert probes["typical"].calls[0][2].all()
    assert not probes["stream"].calls[0][2].any()
    assert len(probes["stream"].calls) == 96


def test_quantized_inputs_spread_over_their_range():
    x = Value(TensorType(I8, (1, 500), Quantization.of(0.001, -128)))
    (stored,) = InputGenerator(model_of({"x": x}, {"y": ops.dequantize(x)})).make(TYPICAL).calls[0]
    assert stored.dtype == I8
    assert len(set(stored.ravel())) > 50


def test_the_seed_decides_the_probes():
    first, again, other = (inputs_of(probes_of(tagger(), seed=s))[0] for s in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_costly_model_gets_shorter_probes():
    assert len(probes_of(tagger(units=1024))["long"].calls[0][0]) < 256


@pytest.mark.parametrize(("shape", "calls"), [((1, 5, 3), 2), ((6, 1, 5, 3), 6), ((6, 5, 3), 6)])
def test_given_arrays_are_one_call_or_a_stack(shape, calls):
    probe = replay.from_arrays(tagger(1, 5), {"x": np.ones(shape)}, {}, {})
    assert [(x.shape, x.dtype) for (x,) in probe.calls] == [((1, 5, 3), np.float32)] * calls


def test_stacks_of_different_lengths_are_refused():
    arrays = {"x": np.ones((2, 1, 1, 3)), "h": np.ones((3, 1, 4)), "c": np.ones((1, 4))}
    with pytest.raises(UsageError, match="2 and 3 calls"):
        replay.from_arrays(streamer(), arrays, {}, {})


@pytest.mark.parametrize(
    "front",
    [
        lambda s: s.node("Sub", "x", s.node("Slice", "x", [0], [1], [2])),
        lambda s: s.node("Pad", "x", [0, 0, 1, 0, 0, 0], np.float32("-inf")),
    ],
)
def test_levels_are_found_behind_a_broadcast_or_an_infinite_padding(front, tmp_path):
    stack = Stack()
    y = stack.cell(stack.node("Relu", front(stack)))
    source = stack.file(tmp_path / "m.onnx", y, (1, 3, 6))
    assert lstmconv.convert(source, tmp_path / "o.onnx").verification.verdict == "equivalent"


def test_a_quantized_input_whose_range_is_mostly_negative_gets_probes(tmp_path):
    graph = """(float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, scale, zero)  d = DequantizeLinear(q, scale, zero)  y = Tanh(d) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, scale=np.float32(0.03), zero=np.int8(100))
    assert lstmconv.convert(source, tmp_path / "m.tflite").verification.checks
