"""A graph that reads at the new sizes may still have the old ones built in."""

import pytest

from tests.passes.stream.stacks import WIDTH, Stack
from tests.support import OnnxRuntime, assert_same, converted, normal


@pytest.mark.parametrize(
    ("columns", "written", "expected"),
    [
        (1, [1, -1], (5, 1)),
        (2, [1, 1, -1, 2], (5, 1, 1, 2)),
        (2, [1, -1, 2], (1, 5, 2)),  # as a layer's final state has it
    ],
)
def test_a_batch_does_not_go_to_a_minus_one_far_from_its_axis(columns, written, expected, tmp_path):
    stack = Stack()
    last = stack.node("Gather <axis = 2>", stack.cell("x", ("LSTM", 4)), -1)
    y = stack.node("Reshape", stack.node("MatMul", last, stack.weight(WIDTH, columns)), written)
    source = stack.file(tmp_path / "m.onnx", y, (1, WIDTH, 6), len(written))
    x = normal(5, WIDTH, 6)
    (found,) = OnnxRuntime(converted(source, tmp_path / "o.onnx", shapes={"x": x.shape}))(x)
    assert found.shape == expected
    assert_same(found.reshape(5, -1), [OnnxRuntime(source)(row[None])[0].ravel() for row in x])
