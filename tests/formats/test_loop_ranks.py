"""A loop's state may gain axes on its first trip."""

import pytest

import lstmconv
from tests.support import OnnxRuntime, assert_same, converted, normal, onnx_file, runtime

RNN = "r = MatMul(h, R) s = Add(a, r) h2 = Tanh(s)"
SLICED = "p = MatMul(h, wide) r = Slice(p, one, five, last) s = Mul(a, r) h2 = Tanh(s)"


def loop_file(path, start, body, steps="7", trips="Gather(shape, zero)"):
    graph = f"""(float[{steps}, 2, 3] x) => (float[] y, float[] rows) {{
        shape = Shape(x) n = {trips}
        y, rows = Loop(n, yes, h0) <body = body (int64 i, bool c, float[] h) => (c2, h2, row) {{
            c2 = Identity(c) at = Unsqueeze(i, first) xt = Gather(x, at) a = MatMul(xt, W)
            {body} row = Identity(h2) }}> }}"""
    numbers = {"first": [0], "one": [1], "five": [5], "last": [-1], "zero": 0, "yes": True}
    weights = {"W": normal(3, 4), "R": normal(4, 4), "wide": normal(4, 8), "h0": normal(*start)}
    return onnx_file(path, graph, **weights, **numbers)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize(
    ("start", "body", "steps"),
    [((2, 4), RNN, "7"), ((1, 4), RNN, "t"), ((4,), RNN, "7"), ((2, 4), SLICED, "t")],
)
def test_the_start_is_broadcast(start, body, steps, suffix, tmp_path):
    source = loop_file(tmp_path / "m.onnx", start, body, steps)
    target, x = converted(source, tmp_path / f"o{suffix}"), normal(7, 2, 3)
    assert_same(runtime(target)(x), OnnxRuntime(source, checked=False)(x))
    assert len(lstmconv.load(source).lstms) == (body == RNN)


@pytest.mark.parametrize(
    "use", ["ReduceSum(h, first)", "Softmax<axis=0>(h)", "CumSum(h, zero)", "Size(h)"]
)
def test_a_body_that_can_tell_the_two_shapes_apart_is_refused(use, tmp_path):
    body = f"u = {use} r = Cast<to=1>(u) s = Add(a, r) h2 = Tanh(s)"
    source = loop_file(tmp_path / "m.onnx", (4,), body)
    with pytest.raises(lstmconv.UnsupportedError, match="keep their ranks"):
        converted(source, tmp_path / "o.tflite")
