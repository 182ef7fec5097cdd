"""A layer that was applied to each step in turn becomes one operator."""

import numpy as np
import pytest

import lstmconv
from tests.support import LiteRt, OnnxRuntime, assert_same, normal, onnx_file, operators

STEPS = 6
LAYERS = {
    "dense": ("2, 6, 8", "m# = MatMul(x#, W) y# = Relu(m#)", {"FULLY_CONNECTED": 1}),
    "convolution": (
        "2, 6, 3, 8, 8",
        """c# = Conv<pads=[1,1,1,1]>(x#, F) r# = Relu(c#) p# = MaxPool<kernel_shape=[2,2]>(r#)
            d# = Conv(p#, G) g# = GlobalAveragePool(d#) f# = Flatten(g#) y# = MatMul(f#, W)""",
        {"CONV_2D": 2, "MAX_POOL_2D": 1, "FULLY_CONNECTED": 1},
    ),
}
WEIGHTS = {
    "W": normal(8, 5),
    "F": normal(4, 3, 3, 3),
    "G": normal(8, 4, 2, 2, scale=0.1),
    "time": np.int64([1]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_operator_for_all_steps(name, tmp_path):
    shape, layer, counts = LAYERS[name]
    step = f"x# = Gather<axis=1>(x, at#) {layer} u# = Unsqueeze(y#, time)"
    steps = " ".join(step.replace("#", str(k)) for k in range(STEPS))
    joined = ", ".join(f"u{k}" for k in range(STEPS))
    graph = f"(float[{shape}] x) => (float[] y) {{ {steps} y = Concat<axis=1>({joined}) }}"
    source = onnx_file(
        tmp_path / "source.onnx", graph, **WEIGHTS, **{f"at{k}": np.int64(k) for k in range(STEPS)}
    )
    (target,) = lstmconv.convert(source, tmp_path / "m.tflite").files
    assert {kind: operators(target).count(kind) for kind in counts} == counts
    x = normal(*map(int, shape.split(",")))
    assert_same(LiteRt(target)(x), OnnxRuntime(source, checked=False)(x))
