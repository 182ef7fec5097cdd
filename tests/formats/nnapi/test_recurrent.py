"""Recurrent layers: Android's own results, and the forms that are written."""

import json
from dataclasses import replace

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.executor import Executor
from lstmconv.ir import constant
from lstmconv.ops import Gru, Lstm, Operands, Rnn
from tests.formats.nnapi.graphs import (
    KERNEL_CASES,
    assert_same,
    document,
    floats,
    kernel_case,
    operations,
    read,
    run,
    saved,
    tensor,
    traced,
    write,
)
from tests.support import converted, runtime

NAMES = sorted(folder.name for folder in KERNEL_CASES.iterdir() if folder.is_dir())
ONE, TWO = "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"
X = floats(4, 2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nnapi.json"


def presence(path):
    main = json.loads(path.read_text())["main"]
    (operation,) = main["operations"]
    lifetimes = [main["operands"][index]["lifetime"] for index in operation["inputs"]]
    return operation["type"], [each == "NO_VALUE" for each in lifetimes], len(operation["outputs"])


@pytest.mark.parametrize("name", NAMES)
def test_executor_matches_androids_kernel(name):
    source, feeds, expected = kernel_case(name)
    got = Executor(read(source))(feeds)
    tolerance = 1e-3 if "float16" in name else 1e-5
    assert_same([got[key] for key in expected], expected.values(), tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_round_trip_keeps_the_operation_and_then_the_bytes(name, path, tmp_path):
    source, feeds, _ = kernel_case(name)
    write(read(source), path)
    assert presence(path) == presence(source)
    assert read(path).outputs == read(source).outputs
    assert_same(run(read(path), feeds), run(read(source), feeds), 0)
    (tmp_path / "again").mkdir()
    write(read(path), tmp_path / "again" / path.name)
    for file in (tmp_path / "again").iterdir():
        assert file.read_bytes() == (tmp_path / file.name).read_bytes()


def cell(op, x, seed=0, cifg=False, peephole=False, aux=None, **operands):
    def gates(*shape, skip=()):
        return tuple(
            None
            if (cifg and not k) or k in skip
            else constant(floats(*shape, seed=seed + 9 * k) / 2)
            for k in range(len(op.gates))
        )

    extra = {"peephole": gates(5, skip=[2])} if peephole else {}
    extra |= {"aux": aux, "aux_weights": gates(5, aux.shape[-1])} if aux else {}
    return op.on(Operands(x, gates(5, x.shape[-1]), gates(5, 5), gates(5), **extra, **operands))


def both(x, first=None, second=None, op=None, backward=None, **shared):
    op = op or Lstm(partner=1)
    ahead = cell(op, x, **shared, **first or {})[0]
    behind = cell(replace(op, reverse=True, **backward or {}), x, 1, **shared, **second or {})[0]
    return ops.concat([ahead, behind], 2)


LENGTHS = np.array([2, 4], np.int32)
FORMS = {
    "alike": ((both, X), [TWO], 3),
    "cross linked": ((lambda x, a: both(x, aux=a), X, -X), [TWO], 3),
    "unlike peepholes": ((lambda x: both(x, {"peephole": True}), X), [ONE, ONE], 3),
    "unlike CIFG": ((lambda x: both(x, None, {"cifg": True}), X), [ONE, ONE], 3),
    "unlike clips": ((lambda x: both(x, backward={"cell_clip": 0.5}), X), [ONE, ONE], 3),
    "cross linked CIFG": ((lambda x, a: both(x, aux=a, cifg=True), X, -X), [ONE, ONE], 3),
    "wider aux": ((lambda x, a: both(x, aux=a), X, floats(4, 2, 6)), [ONE, ONE], 3),
    "final h": ((lambda x: cell(Lstm(), x)[1], X), [ONE], 3),
    "final c": ((lambda x: cell(Lstm(), x)[2], X), [ONE], 4),
    "one step": ((lambda x: cell(Lstm(single_step=True), x), X[:1]), ["LSTM"], 1),
    "lengths": ((lambda x, n: cell(Lstm(reverse=True), x, lengths=n)[:2], X, LENGTHS), [ONE], 4),
    "lengths and c": ((lambda x, n: cell(Lstm(), x, lengths=n), X, LENGTHS), [], 3),
    "gate clip": ((lambda x: cell(Lstm(gate_clip=0.5), x), X), [], 3),
    "GRU": ((lambda x: cell(Gru(), x), X), [], 3),
    "RNN": ((lambda x: cell(Rnn(time_major=False), x), X), ["UNIDIRECTIONAL_SEQUENCE_RNN"], 4),
    "two RNNs": ((lambda x: both(x, op=Rnn()), X), ["BIDIRECTIONAL_SEQUENCE_RNN"], 3),
}


@pytest.mark.parametrize("name", FORMS)
def test_form_is_one_that_android_computes_rightly(name, path):
    case, recurrent, level = FORMS[name]
    model, feeds = traced(*case)
    notes, faults = write(model, path), []
    assert [each for each in operations(path) if each.endswith(("LSTM", "RNN"))] == recurrent
    assert_same(run(read(path, faults), feeds), run(model, feeds))
    assert not faults
    assert f"feature level {level} " in notes[-1]


def test_dynamic_sizes_are_refused_with_the_option(path, tmp_path):
    content = document([tensor(0, 3, name="x"), tensor()], [("TANH", [0], [1])], [0], [1])
    with pytest.raises(UnsupportedError, match=r"shapes={'x': \(1, 3"):
        write(read(saved(content, tmp_path)), path)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("name", NAMES)
def test_real_runtimes_match_androids_kernel(name, suffix, tmp_path):
    source, feeds, expected = kernel_case(name)
    target = converted(source, tmp_path / f"model{suffix}")
    got = dict(zip([port.name for port in read(source).outputs], runtime(target)(*feeds.values())))
    tolerance = 5e-3 if "float16" in name else 2e-5
    assert_same([got[key] for key in expected], expected.values(), tolerance)
