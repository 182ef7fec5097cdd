"""Every ordinary op survives the way to NNAPI, at ranks and in types that NNAPI lacks too."""

import json

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.publishing import END_MARK
from lstmconv.ir import BOOL, F16, F32, I8, I32, I64, U8, Quantization, constant
from lstmconv.ops.elementwise import UNARY
from tests.formats.nnapi.graphs import (
    assert_same,
    floats,
    integers,
    operations,
    read,
    run,
    traced,
    write,
)

X, Y, IMAGE = floats(2, 3, 4), floats(2, 3, 4, seed=1), floats(2, 6, 7, 4)
N, SMALL = integers(2, 3, 4), integers(2, 3, 5, high=9)
TIES = np.array([[3, 1, 3, 0, 1, 3], [2, 2, 2, 5, 2, 0]], np.int32)
WIDE = floats(4, 6, 6)


def high(function):
    """`function` at rank 6, between a model input and an output of low rank."""
    return lambda x: ops.reshape(function(ops.reshape(x, (2, 2, 3, 2, 2, 3))), [-1])


def window(op, kernel=(2, 3), strides=(1, 2), dilations=(1, 1), **options):
    return op(kernel, strides, dilations, (1, 0)[: len(kernel)], (0, 2)[-len(kernel) :], **options)


def conv(groups=1, outputs=8, **options):
    weights = constant(floats(outputs, 2, 3, 4 // groups))
    return lambda x: window(ops.Conv, groups=groups, **options)(x, weights, None)


def flags(x):
    return ops.less(x, 0)


def branch_on_outer_values(x, y):
    scaled, swapped = ops.mul(x, 3), ops.transpose(y, (0, 2, 1))
    return ops.branch(
        flags(ops.reduce("sum", ops.matmul(scaled, swapped), range(3))),
        lambda: [ops.matmul(ops.Softmax(2)(scaled), swapped)],
        lambda: [ops.matmul(x, swapped)],
    )


CASES = {
    **{k: (lambda x, k=k: ops.Unary(k)(ops.absolute(x)), X) for k in UNARY if k != "not"},
    **{
        k: (ops.Binary(k), X, Y[0, :, :1])
        for k in ("add", "sub", "mul", "div", "mod", "maximum", "prelu", "less", "less_equal")
    },
    **{f"integer {k}": (ops.Binary(k), N, SMALL[0, :, :1] * 2 + 1) for k in ("div", "mod")},
    "clip": (ops.Clip(-0.5, 0.25), X),
    "integer clip": (ops.relu6, SMALL),
    "where": (lambda x, y: ops.where(flags(ops.narrow(x, 1, 0, 1)), y, 2.0), X, Y),
    "casts": (lambda x: [ops.cast(ops.cast(x, BOOL), I32), ops.cast(x, F16), ops.cast(x, I32)], X),
    "wrapping bytes": (lambda n: ops.mul(ops.cast(n, U8), ops.cast(n, U8)), N),
    "moved flags": (lambda x: ops.concat([ops.reverse(flags(x), 1), flags(ops.sub(x, 1))], 0), X),
    "reshaped flags": (lambda x: (flags(x), ops.reshape(flags(x), (4, 6))), X),
    "chosen flags": (lambda x, y: ops.where(flags(x), flags(y), flags(ops.add(x, y))), X, Y),
    "moved integers": (
        lambda n: [ops.transpose(n, (2, 0, 1)), ops.concat([n, n], 1), ops.reverse(n, 2)],
        N,
    ),
    "padded integers": (ops.Pad((0, 1, 0), (0, 0, 2), value=-70_001), N),
    **{f"integer {k}": (ops.Reduce(k, (1, 2)), N // 16) for k in ("sum", "max", "mean")},
    **{k: (ops.Reduce(k, (0, 2), keep=k < "n"), X) for k in ("sum", "mean", "max", "min", "prod")},
    "rank 0": (lambda x, s: ops.mul(ops.reduce("sum", x, range(3)), s), X, floats()),
    "rank 0 index": (ops.Gather(1), X, np.array(2, np.int32)),
    "int64": (lambda x, n: ops.ArgReduce("max", 1, I64)(ops.Gather(0)(x, n)), X, np.array([1, 0])),
    "strided": (ops.Slice((1, 2, 0), (2, 2, 2), (-1, -2, 3)), X),
    "backwards to the second": (ops.Slice((0, 0, 3), (2, 3, 3), (1, 1, -1)), X),
    **{
        mode: (ops.Pad((0, 2, 1), (1, 0, 3), mode), X)
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    },
    "broadcast": (lambda x: ops.broadcast(ops.narrow(x, 1, 0, 1), (3, 2, 5, 4)), X),
    "cumsum": (lambda x, n: [ops.CumSum(1)(x), ops.CumSum(2)(n)], X, SMALL),
    "softmax": (lambda x: [ops.Softmax(1)(ops.mul(x, 3)), ops.Softmax(2, log=True)(x)], X),
    "layer norm": (lambda x: ops.LayerNorm(1e-5)(x, constant(floats(4)), None), X),
    "top values": (lambda x: ops.TopK(2)(x), X),
    "top with ties": (ops.TopK(4).apply, TIES),
    "scatter": (ops.Scatter(), floats(6), np.array([4, 0, 2], np.int32), floats(3)),
    "fixed scatter": (lambda x, u: ops.Scatter()(x, constant([3, 0]), u), floats(6), floats(2)),
    "dense": (lambda x: ops.relu(ops.dense(x, constant(floats(5, 4)))), X),
    "integer dense": (lambda n: ops.dense(n, constant(integers(2, 5, high=9))), SMALL),
    "matmul": (lambda x, y: ops.matmul(x, ops.transpose(y, (0, 2, 1))), X, Y),
    "broadcast matmul": (ops.matmul, floats(3, 1, 2, 4), floats(2, 4, 5)),
    "conv": (conv(dilations=(2, 1)), IMAGE),
    "depthwise": (conv(groups=4), IMAGE),
    "grouped": (conv(groups=2), IMAGE),
    "dilated grouped": (conv(groups=2, dilations=(2, 2)), IMAGE),
    "conv1d": (lambda x, w: window(ops.Conv, (2,), (2,), (1,))(x, w, None), X, floats(5, 2, 4)),
    **{f"{k} pool": (window(ops.Pool, kind=k), IMAGE) for k in ("max", "average")},
    "dilated pool": (window(ops.Pool, dilations=(2, 1)), IMAGE),
    "quantize": (lambda x: ops.dequantize(ops.Quantize(I8, Quantization.of(0.02, -3))(x)), X),
    "repeated outputs": (lambda x: [x, ops.tanh(x), ops.tanh(x), constant([1, 2], I32)], X),
    "high transpose": (high(ops.Transpose((5, 3, 1, 4, 2, 0))), WIDE),
    "high binary": (high(lambda x: ops.add(x, constant(floats(2, 1, 3, 1, 2, 1)))), WIDE),
    "high slice": (
        high(ops.Slice((0, 1, 2, 0, 0, 1), (2, 1, 2, 2, 1, 2), (1, 1, -2, 1, 1, 1))),
        WIDE,
    ),
    "high concat": (high(lambda x: ops.concat([x, ops.tanh(x)], 3)), WIDE),
    "high reduce": (high(ops.Reduce("mean", (0, 2, 5))), WIDE),
    "high softmax": (high(ops.Softmax(2)), WIDE),
    "high pad": (high(ops.Pad((0, 1, 0, 0, 2, 0), (1, 0, 0, 0, 0, 1), value=2)), WIDE),
    "high tile": (high(ops.Tile((1, 2, 1, 1, 3, 1))), WIDE),
    "high gather": (high(lambda x: ops.Gather(2)(x, constant([[2, 0]], I32))), WIDE),
    "high matmul": (high(lambda x: ops.matmul(x, ops.move_axis(x, -1, -2))), WIDE),
    "high output": (lambda x: ops.transpose(ops.reshape(x, (2, 2, 6, 2, 3)), range(5)[::-1]), WIDE),
    "high input": (ops.exp, floats(2, 1, 2, 3, 2)),
    "branch on outer values": (branch_on_outer_values, X, Y),
    "branch": (
        lambda x, y: ops.branch(
            flags(ops.reduce("sum", x, range(3))), lambda: [ops.tanh(y), x], lambda: [y, ops.neg(x)]
        ),
        X,
        Y,
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.nnapi.json"


@pytest.mark.parametrize("name", CASES)
def test_op_keeps_its_meaning(name, path):
    model, feeds = traced(*CASES[name])
    write(model, path)
    assert_same(run(read(path), feeds), run(model, feeds))


@pytest.mark.parametrize(
    ("name", "expected", "level"),
    [
        ("dense", ["FULLY_CONNECTED", "RESHAPE"], 1),
        ("strided", ["STRIDED_SLICE"], 2),
        ("softmax", ["SOFTMAX", "LOG_SOFTMAX"], 3),
        ("depthwise", ["DEPTHWISE_CONV_2D"], 1),
        ("branch", ["REDUCE_SUM", "LESS", "IF"], 4),
        ("matmul", ["BATCH_MATMUL"], 6),
    ],
)
def test_graph_is_short_and_its_level_is_reported(name, expected, level, path):
    notes = write(traced(*CASES[name])[0], path)
    assert operations(path) == expected
    assert f"feature level {level} " in notes[-1]


def test_changes_to_inputs_and_outputs_are_noted(path):
    assert "NNAPI has no int64" in write(traced(*CASES["int64"])[0], path)[0]
    assert "no tensors of rank 0" in write(traced(*CASES["rank 0"])[0], path)[0]


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ((ops.tanh, floats(2, 2, 2, 2, 2)), "input of TANH, expected rank 4 at most"),
        ((ops.TopK(2).apply, floats(3000)), "9,000,000 comparisons"),
        ((lambda x: ops.cast(x, I8), X), "Cast from float32 to int8"),
        ((lambda x: ops.narrow(x, 0, 0, 0), X), "empty tensor"),
        ((lambda: constant(1, F32),), "needs an input"),
    ],
)
def test_refusal_says_why(case, why, path):
    with pytest.raises(UnsupportedError, match=why):
        write(traced(*case)[0], path)


def test_large_constants_are_aligned_in_the_pool(path):
    model, _ = traced(lambda x: ops.dense(x, constant(floats(33, 4)), constant(floats(33))), X)
    write(model, path)
    operands = json.loads(path.read_text())["main"]["operands"]
    assert [each["location"]["offset"] for each in operands if "location" in each] == [0, 576]
    assert path.with_suffix(".bin").stat().st_size == 576 + 33 * 4 + len(END_MARK)
