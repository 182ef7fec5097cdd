"""The operations that lstmconv reads and does not write itself, judged by NumPy."""

import numpy as np
import pytest

from tests.formats.nnapi.graphs import assert_same, document, floats, saved, scalar, tensor
from tests.support import OnnxRuntime, converted

X, Y, IMAGE = floats(4, 3), floats(4, 3, seed=1), floats(1, 2, 2, 3)
W, R, BIAS, STATE = floats(2, 3), floats(2, 2), floats(2), floats(4, 2)
STEP = np.tanh(X @ W.T + STATE @ R.T + BIAS)
TYPES = {"f": "FLOAT32", "i": "INT32", "b": "BOOL8"}
# The operands, and the results. An array is an input, and a list a constant.
CASES = {
    "EMBEDDING_LOOKUP": ([np.int32([3, 0]), X], [X[[3, 0]]]),
    "FILL": ([[2, 3], np.array(1.5, np.float32)], [np.full((2, 3), 1.5)]),
    "GREATER": ([X, Y], [X > Y]),
    "GREATER_EQUAL": ([X, np.maximum(X, Y)], [X >= Y]),
    "L2_NORMALIZATION": ([X, 0], [X / np.linalg.norm(X, axis=0)]),
    "L2_POOL_2D": ([IMAGE, 2, 1, 1, 2, 1, 0], [np.sqrt((IMAGE**2).mean(2, keepdims=True))]),
    "MIRROR_PAD": ([X, [[1, 2], [0, 1]], 0], [np.pad(X, [(1, 2), (0, 1)], "reflect")]),
    "PACK": ([1, X, Y], [np.stack([X, Y], 1)]),
    "REDUCE_ALL": ([X > -1, [1], False], [(X > -1).all(1)]),
    "REDUCE_ANY": ([X > 1, [1], True], [(X > 1).any(1, keepdims=True)]),
    "REVERSE": ([X, [1]], [X[:, ::-1]]),
    "RNN": ([X, W, R, BIAS, STATE, 4], [STEP, STEP]),
    "SPLIT": ([X, 0, 2], np.split(X, 2)),
    "SQUEEZE": ([IMAGE, [0]], [IMAGE[0]]),
}


def operand(given):
    if isinstance(given, int):
        return scalar(given, "BOOL" if isinstance(given, bool) else "INT32")
    if isinstance(given, list):
        return tensor(*np.shape(given), type="INT32", value=np.ravel(given).tolist())
    kind = TYPES[given.dtype.kind]
    return tensor(*given.shape, type=kind) if given.ndim else {"type": kind}


@pytest.mark.parametrize("name", CASES)
def test_operation(name, tmp_path):
    given, expected = CASES[name]
    fed = [k for k, each in enumerate(given) if isinstance(each, np.ndarray)]
    inputs, outputs = list(range(len(given))), [len(given) + k for k in range(len(expected))]
    content = document([*map(operand, given + expected)], [(name, inputs, outputs)], fed, outputs)
    target = converted(saved(content, tmp_path), tmp_path / "m.onnx")
    assert_same(OnnxRuntime(target)(*(given[k] for k in fed)), expected)
