"""litert-torch computes a projection once for the next step, and again for the layer's result."""

import pytest

from lstmconv import ops
from tests.passes.recover.cells import INPUTS, UNITS, Cell, layers, leftovers, model_of, tensor

STEPS, WIDTH = 4, 2


@pytest.mark.parametrize("via", ["onnx", "tflite"])
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_repeated_projection_joins_the_layer(batch, together, via, bench):
    cell, x = Cell(), tensor(batch, STEPS, INPUTS)
    first = h, c = tensor(batch, WIDTH), tensor(batch, UNITS)
    projection, rows = cell.weight("projection", WIDTH, UNITS), []
    for t in range(STEPS):
        m, c = cell(ops.pick(x, 1, t), (h, c))
        h, row = ops.dense(m, projection), ops.unsqueeze(m, 0)
        rows.append(row if together else ops.dense(row, projection))
    y = ops.dense(ops.concat(rows, 0), projection) if together else ops.concat(rows, 0)
    model = bench.recovered(model_of([x, *first], [y, c]), via)
    assert (layers(model), leftovers(model)) == ([("LSTM", STEPS)], [])
    assert ops.operands_of(model.graph.find(ops.Lstm)[0]).projection
