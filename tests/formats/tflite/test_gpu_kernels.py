"""The forms that the GPU accelerator or LiteRT.js miscomputes, or leaves, are written in others."""

from functools import partial

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.ir import F32, I8, I32, Graph, Model, Port, Quantization, constant
from lstmconv.passes.kernels import ELEMENT_TYPES
from tests.devices import Compiled, needs_browser, needs_gpu
from tests.passes.legalize.examples import Tensors
from tests.support import assert_same, exported

WINDOW = (2, 2), (1, 1), (1, 1), (0, 0), (0, 0)


def stacked(x):
    counter = ops.new_counter()
    return ops.loop(counter, 3, [], lambda state: [ops.add(ops.pick(x, 0, counter.dim), 1)])[0]


def flags(t, *shape):
    return ops.less(t.new(*shape), 0)


def compact(t, *shape):
    return ops.dequantize(constant(t.rng.integers(-99, 99, shape), I8, Quantization.of(0.01, 0)))


def ints(t, *shape):
    return t.given(t.rng.integers(0, 3, shape, I32))


def halves(t, axis):
    return ops.split(t.new(2, 4, 6), axis, 2)


def twice(op, x, *more):
    return op(x, x, *more)


def gated(gate, x):
    return ops.mul(ops.sigmoid(gate), x)


MISCOMPUTED = {
    "stack of rank 2": lambda t: stacked(t.new(3, 5)),
    "stack of rank 3": lambda t: stacked(t.new(3, 2, 5)),
    "stack of integers": lambda t: stacked(ints(t, 3, 2, 5)),
    "constant vector": lambda t: ops.sub(t.new(5), t.weights(5)),
    "constant matrix": lambda t: ops.sub(t.weights(3, 5), t.new(3, 5)),
    "constant of rank 3": lambda t: ops.mul(t.new(2, 3, 5), t.weights(2, 1, 5)),
    "constant that broadcasts": lambda t: ops.sub(t.new(1, 3, 1, 1), t.weights(2, 3, 6, 5)),
    "constant integers": lambda t: ops.add(ints(t, 3, 5), constant(np.arange(5), I32)),
    "constant integers first": lambda t: ops.sub(constant([[4, 0, 7]], I32), ints(t, 1, 3)),
    "large integer": lambda t: ops.add(ints(t, 2), 2**24 + 1),
    "short condition": lambda t: ops.where(flags(t, 3, 5), t.new(2, 3, 5), t.new(2, 3, 5)),
    "pad of rank 3": lambda t: ops.pad_axis(t.new(2, 3, 5), 1, 1, 2),
    "pad of integers": lambda t: ops.Pad((0, 1, 0, 0), (0, 0, 2, 0), value=3)(ints(t, 2, 3, 2, 5)),
    "cumsum": lambda t: ops.CumSum(0)(t.new(3, 5)),
    "softmax of a vector": lambda t: ops.Softmax(0, False)(t.new(5)),
    "dense of a vector": lambda t: ops.dense(t.new(5), t.weights(7, 5), t.weights(7)),
    "computed weights": lambda t: ops.dense(t.new(3, 5), t.new(7, 5), t.weights(7)),
    "8-bit weights": lambda t: ops.dense(t.new(3, 5), compact(t, 7, 5), t.weights(7)),
    "computed bias": lambda t: ops.Conv(*WINDOW)(
        t.new(2, 4, 5, 3), t.weights(5, 2, 2, 3), t.new(5)
    ),
    "difference of halves": lambda t: ops.sub(*halves(t, 0)),
    "gate of halves": lambda t: gated(*halves(t, 2)),
    "sum of two rows": lambda t: ops.add(*(ops.squeeze(x, 0) for x in halves(t, 0))),
    "halves joined anew": lambda t: ops.concat(halves(t, 2)[::-1], 1),
    "product with itself": lambda t: twice(ops.dense, t.new(3, 5)),
    "filter of itself": lambda t: twice(ops.Conv(*WINDOW), t.new(3, 2, 2, 4), None),
    "one choice twice": lambda t: twice(partial(ops.where, flags(t, 2, 3, 5)), t.new(2, 3, 5)),
    "reversed channels": lambda t: ops.reverse(t.new(3, 5), 1),
    "steep slope": lambda t: ops.prelu(t.new(2, 3, 5), 3),
    "negative slope": lambda t: ops.prelu(t.new(2, 3, 5), -0.5),
    "negative base": lambda t: ops.Binary("pow")(t.new(3, 4), ops.cast(ints(t, 4), F32)),
    "top k": lambda t: ops.TopK(2)(t.new(3, 5)),
    "scatter": lambda t: ops.Scatter()(t.new(5), ints(t, 4), t.new(4)),
    "groups": lambda t: ops.Conv(*WINDOW, groups=2)(t.new(2, 4, 5, 6), t.weights(8, 2, 2, 3), None),
    "groups of few outputs": lambda t: ops.Conv(*WINDOW, groups=2)(
        t.new(2, 4, 5, 8), t.weights(6, 2, 2, 4), None
    ),
    "broadcast product": lambda t: ops.matmul(t.new(2, 3, 5), t.new(5, 7)),
}
LEFT = {
    "pick": lambda t: ops.pick(t.new(3, 5), 0, 1),
    "stack": lambda t: ops.stack([t.new(3, 5), t.new(3, 5)], 1),
    "backward steps": lambda t: ops.narrow(t.new(2, 7, 5), 1, 6, 3, -2),
    "broadcast": lambda t: ops.concat([ops.broadcast(t.new(1, 5), (3, 5)), t.new(3, 5)], 1),
    "choice in a matrix": lambda t: ops.where(flags(t, 3, 1), t.new(3, 5), t.new(5)),
    "embedding": lambda t: ops.Gather(0)(t.weights(3, 5), ints(t, 2, 4)),
    "fixed indices": lambda t: ops.Gather(1)(t.new(2, 5, 3), constant([4, 0, 1, 1], I32)),
    "many fixed indices": lambda t: ops.Gather(1)(t.new(2, 5), constant([4, 0] * 20, I32)),
    "cumsum of integers": lambda t: ops.CumSum(1)(ints(t, 3, 5)),
    "log softmax": lambda t: ops.Softmax(1, True)(t.new(3, 5)),
    "arg min": lambda t: ops.ArgReduce("min", 1, I32)(t.new(3, 5)),
    "symmetric pad": lambda t: ops.Pad((0, 1), (0, 2), "symmetric")(t.new(3, 5)),
    "flags as integers": lambda t: ops.cast(flags(t, 3, 5), I32),
    "rank 5": lambda t: ops.reshape(
        ops.transpose(ops.reshape(t.new(6, 20), (2, 3, 2, 2, 5)), (1, 0, 4, 3, 2)), (6, 20)
    ),
}
FORMS = MISCOMPUTED | LEFT


def written(name, path, **options):
    """Return the file's inputs, and the outputs that it should give."""
    tensors = Tensors(ELEMENT_TYPES["f32"], 2)
    result = FORMS[name](tensors)
    inputs = tuple(Port(f"x{k}") for k in range(len(tensors.arrays)))
    model = Model(Graph(tuple(tensors.arrays), (result,)), inputs, (Port("y"),))
    exported(model, path, **options)
    arrays = list(tensors.arrays.values())
    return arrays, list(Executor(model)({p.name: x for p, x in zip(inputs, arrays)}).values())


def assert_right(got, expected):
    assert_same(got, expected, 1e-3 if expected[0].dtype == F32 else 0)


@needs_gpu
@pytest.mark.parametrize("name", MISCOMPUTED)
def test_a_default_file_is_right_on_the_gpu(name, tmp_path):
    arrays, expected = written(name, tmp_path / "m.tflite")
    assert_right(Compiled(tmp_path / "m.tflite", gpu=True)(*arrays), expected)


@needs_gpu
@pytest.mark.parametrize("name", FORMS)
def test_a_file_for_the_gpu_stays_there(name, tmp_path):
    arrays, expected = written(name, tmp_path / "m.tflite", profile="gpu")
    model = Compiled(tmp_path / "m.tflite", gpu=True)
    assert_right(model(*arrays), expected)
    assert model.is_accelerated == (name != "top k")


@needs_browser
def test_a_file_for_the_web_is_right_on_webgpu(browser, tmp_path):
    for name in FORMS:
        print(name)
        arrays, expected = written(name, tmp_path / "m.tflite", profile="web")
        assert_right(browser.run(tmp_path / "m.tflite", "webgpu", *arrays), expected)
