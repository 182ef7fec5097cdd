"""Loops, branches, and positions that depend on the data."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.formats.loops import write_row
from lstmconv.ir import F32, I32, I64, State, TensorType, Value, constant
from tests.formats import test_control_flow as graphs
from tests.formats.c.support import (
    assert_identical,
    executed,
    model_with,
    needs_compiler,
    play_converted,
    play_model,
)
from tests.support import FIXTURES, assert_same, normal, onnx_file, runtime

pytestmark = needs_compiler


def agree(source, folder, calls, **options):
    found = lstmconv.convert(source, folder / "m.standalone.c", require_runtime=True, **options)
    for call, results in zip(calls, play_converted(found, calls)):
        assert_same(results, runtime(source)(*call))


def test_a_branch(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", graphs.BRANCH, expected=np.int64(5), one=np.float32(1))
    calls = [(normal(2, 3), np.array(rate)) for rate in (4, 5)]
    agree(source, tmp_path, calls, shapes={"x": (2, 3)})


def test_a_loop_that_ends_on_its_data(tmp_path):
    numbers = {"most": np.int64(9), "zero": np.int64(0), "unit": np.int64(1), "yes": True}
    source = onnx_file(tmp_path / "m.onnx", graphs.UNTIL_LARGE, bound=np.float32(50), **numbers)
    agree(source, tmp_path, [[np.float32([1, 7])], [np.float32([-1, -2])]])


def test_a_loop_whose_trips_are_an_input(tmp_path):
    text = """(float[5, 2] x, int64 n) => (float[2] y) {
        y = Loop(n, yes, start) <body = b (int64 t, bool on, float[2] s) => (bool go, float[2] r) {
            go = Identity(on)  row = Gather(x, t)  r = Add(s, row) }> }"""
    source = onnx_file(tmp_path / "m.onnx", text, yes=True, start=np.float32([1, 2]))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", require_runtime=True)
    x = normal(5, 2)
    *inside, beyond = play_converted(found, [(x, np.array(n)) for n in (-1, 0, 3, 5, 6)])
    assert_same([y for (y,) in inside], [x[:n].sum(0) + np.float32([1, 2]) for n in (0, 0, 3, 5)])
    assert beyond is None


def test_lengths_in_both_directions(tmp_path):
    source = FIXTURES / "pytorch_packed.onnx"
    x, lengths = (port.name for port in lstmconv.load(source).inputs)
    calls = [(normal(3, 7, 6), np.int64(n)) for n in ([3, 7, 1], [7, 2, 7])]
    agree(source, tmp_path, calls, shapes={x: (3, 7, 6), lengths: (3,)})


def test_a_length_beyond_the_sequence_fails_the_call(tmp_path):
    graph = """(float[4, 1, 2] x, int32[1] n) => (float[1, 1, 3] y) {
        all, y = GRU<hidden_size=3>(x, w, r, , n) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(1, 9, 2), r=normal(1, 9, 3))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c")
    results = play_converted(found, [(normal(4, 1, 2), np.int32([n])) for n in (-1, 0, 4, 5)])
    assert [each is None for each in results] == [True, False, False, True]


def test_a_buffer_is_written_at_a_place_that_the_data_gives(tmp_path):
    cache, row, place = (Value(TensorType(*t)) for t in ((F32, (2, 5)), (F32, (2, 1)), (I32, ())))
    model = model_with([cache, row, place], [write_row(cache, 1, ops.as_sizes(place)[0], row)])
    calls = [(normal(2, 5), normal(2, 1), np.array(n, I32)) for n in (0, 2, 4)]
    assert_identical(play_model(model, calls, tmp_path), executed(model, calls))


@pytest.mark.parametrize("dtype", [I32, I64])
def test_an_index_outside_its_table_fails_the_call_and_leaves_the_state(dtype, tmp_path):
    """The lookup comes after the state has been computed, and is the last thing in the call."""
    token, total = Value(TensorType(dtype, (1,))), Value(TensorType(F32, (1, 4)))
    after = ops.add(total, 1)
    table = constant(np.arange(12).reshape(3, 4), F32)
    y = ops.add(ops.tanh(ops.CumSum(1)(after)), ops.Gather(0, wraps=True)(table, token))
    model = model_with([token, total], [y, after], [State("total", np.float32(-2.5))])
    limits = np.iinfo(dtype)
    calls = [[np.array([n], dtype)] for n in (2, 3, -4, limits.max, limits.min, -3)]
    first, *failed, last = play_model(model, calls, tmp_path)
    assert failed == [None] * 4
    assert_same([*first, *last], [y for (y,) in executed(model, [calls[0], calls[-1]])])
