import math

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.ir import (
    F32,
    Environment,
    Graph,
    Symbol,
    TensorType,
    Value,
    constant,
    format_graph,
    rewrite,
    sizes,
)
from lstmconv.ir.interpret import interpret
from lstmconv.passes.simplify import RULES
from tests.support import FIXTURES, loaded, normal


def random_shape(rng, size):
    shape = [1] * rng.integers(2, 5)
    for prime in (2, 3, 5, 7):
        while size % prime == 0:
            shape[rng.integers(len(shape))] *= prime
            size //= prime
    return [*shape[:-1], shape[-1] * size]


def random_step(rng, x):
    axis = int(rng.integers(x.rank))
    start = int(rng.integers(x.shape[axis]))
    steps = [
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.transpose(x, rng.permutation(x.rank)),
        lambda: ops.reshape(x, random_shape(rng, math.prod(x.shape))),
        lambda: ops.unsqueeze(x, axis),
        lambda: ops.python_slice(x, axis, start, None, int(rng.choice([1, 2, -1]))),
        lambda: ops.concat([x, ops.tanh(x)], axis),
        lambda: ops.add(x, constant(normal(*x.shape[axis:]))),
        lambda: ops.reduce("max", x, [axis], keep=x.rank < 3),
        lambda: ops.Softmax(axis)(x),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(300))
def test_rewriting_random_rearrangements_changes_no_value(seed):
    rng = np.random.default_rng(seed)
    data = normal(*random_shape(rng, 24))
    y = x = Value(TensorType(F32, data.shape))
    for _ in range(7):
        y = random_step(rng, y)
    graph = Graph((x,), (y,))
    simpler = rewrite(graph, RULES)
    got, expected = (interpret(each, [data], Environment())[0] for each in (simpler, graph))
    assert rewrite(simpler, RULES).outputs == simpler.outputs
    np.testing.assert_allclose(got, expected, atol=1e-6, err_msg=format_graph(simpler))


def test_transposes_cancel_through_elementwise_ops_and_unit_axes():
    x = Value(TensorType(F32, (Symbol("batch").dim, 7, 6)))
    y = ops.tanh(ops.unsqueeze(ops.transpose(x, (1, 0, 2)), 1))
    y = ops.transpose(ops.squeeze(y, 1), (1, 0, 2))
    assert [node.op for node in rewrite(Graph((x,), (y,)), RULES).nodes] == [ops.tanh]


def test_shape_arithmetic_folds_on_symbols():
    batch = Symbol("batch").dim
    shape = ops.concat([ops.mul(ops.narrow(sizes([7, batch]), 0, 1, 1), 2), sizes([12])], 0)
    assert ops.where(ops.equal(shape, -1), 1, shape).contents.tolist() == [2 * batch, 12]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("pytorch_*.onnx")), ids=lambda path: path.stem
)
def test_the_rules_settle_and_do_not_undo_one_another(path):
    graph = loaded(path).graph
    assert rewrite(graph, RULES).outputs == graph.outputs
