"""Sizes that depend on the data: ONNX to TFLite and back, judged by the real runtimes."""

import numpy as np
import pytest

import lstmconv
from tests.regressions.support import FILES
from tests.support import OnnxRuntime, assert_same, converted, normal, onnx_file, operators, runtime

CONSTANTS = {
    "zero": np.float32(0),
    "limit": np.float32(40),
    "yes": np.bool_(True),
    "start": np.int64(0),
    "unit": np.int64(1),
    "most": np.int64(12),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "endless": np.int64([2**63 - 1]),
    "W": normal(1, 16, 3),
    "R": normal(1, 16, 4),
}
KEPT = "top = ReduceMax<keepdims=0>(x, second) keep = Greater(top, zero)"
COUNT = f"{KEPT} flags = Cast<to=7>(keep) count = ReduceSum<keepdims=0>(flags)"
GRAPHS = {
    "nonzero": "(int64[2, n] y) { a = Relu(x) y = NonZero(a) }",
    "size of nonzero": "(int64[2] y) { a = Relu(x) b = NonZero(a) y = Shape(b) }",
    "compress": f"(float[n, 3] y) {{ {KEPT} y = Compress<axis=0>(x, keep) }}",
    "compress, then more": f"""(float[n, 6] y) {{ {KEPT} a = Compress<axis=0>(x, keep) b = Tanh(a)
        s = Shape(a) c = Expand(limit, s) y = Concat<axis=1>(b, c) }}""",
    "range": f"(int64[n] y) {{ {COUNT} y = Range(start, count, unit) }}",
    "slice": f"""(float[n, 3] y) {{ {COUNT} end = Unsqueeze(count, first)
        y = Slice(x, first, end) }}""",
    "slice into a layer": f"""(float[n, 1, 1, 4] y) {{ {COUNT} a = Max(count, unit)
        end = Unsqueeze(a, first) b = Slice(x, first, end) c = Unsqueeze(b, second)
        y = LSTM<hidden_size=4>(c, W, R) }}""",
    "two masks that meet": f"""(float[n, 3] y) {{ {KEPT} a = Compress<axis=0>(x, keep) e = Sin(x)
        b = Compress<axis=0>(e, keep) c = Add(a, b) d = Mul(c, a) f = Add(d, b) y = Mul(f, c) }}""",
    "slices of slices": f"""(float[n, 3] y) {{ {COUNT} end = Unsqueeze(count, first) back = Neg(end)
        a = Slice(x, back, endless) b = Slice(a, first, end) c = Slice(b, second, end)
        d = Slice(c, back, end) y = Add(d, d) }}""",
    "slice to the largest end": f"""(float[n, 3] y) {{ {COUNT} c = Less(start, count)
        end = Where(c, endless, second) y = Slice(x, first, end) }}""",
    "layer on what may be nothing": f"""(float[1, 1, 4] y) {{ {KEPT} a = Compress<axis=0>(x, keep)
        c = Unsqueeze(a, second) "", y = LSTM<hidden_size=4>(c, W, R) }}""",
    "layer on a batch from the data": f"""(float[1, n, 4] y) {{ {COUNT} a = Max(count, unit)
        end = Unsqueeze(a, first) b = Slice(x, first, end) c = Unsqueeze(b, first)
        d = Concat<axis=0>(c, c) "", y = LSTM<hidden_size=4>(d, W, R) }}""",
    "loop that may stack nothing": f"""(float[n, 3] y) {{ {COUNT}
        y = Loop(count, yes) <body = b (int64 i, bool go) => (bool again, float[3] row) {{
            again = Identity(go) a = Gather(x, i) row = Tanh(a) }}> }}""",
    "branches": """(float[n, 3] y, int64[2] s) { sum = ReduceSum<keepdims=0>(x) c = Less(sum, zero)
        y = If(c) <then_branch = a () => (float[m, 3] p) { p = Tanh(x) },
            else_branch = b () => (float[k, 3] q) { q = Concat<axis=0>(x, x) }>
        s = Shape(y) }""",
    "growing loop": f"""(float[n, 3] y) {{ {COUNT}
        y = Loop(count, yes, x) <body = b (int64 i, bool go, float[m, 3] a)
            => (bool again, float[k, 3] c) {{
                again = Identity(go) t = Tanh(a) row = ReduceSum(t, first)
                c = Concat<axis=0>(a, row)
            }}> }}""",
    "loop that grows from nothing": f"""(float[n, 3] y) {{ {COUNT} none = Slice(x, first, first)
        y = Loop(count, yes, none) <body = b (int64 i, bool go, float[m, 3] a)
            => (bool again, float[k, 3] c) {{
                again = Identity(go) at = Unsqueeze(i, first) row = Gather(x, at)
                c = Concat<axis=0>(row, a)
            }}> }}""",
    "loop that stops on data": """(float[n, t, 3] y) {
        last, y = Loop(most, yes, x) <body = b (int64 i, bool go, float[t, 3] a)
            => (bool again, float[t, 3] c, float[t, 3] row) {
                c = Add(a, a) row = Sin(c) top = ReduceMax<keepdims=0>(c) again = Less(top, limit)
            }> }""",
}
INPUTS = [normal(5, 3), -abs(normal(4, 3)), abs(normal(7, 3)), normal(1, 3, scale=30)]


def build(tmp_path, name, length="t"):
    graph = f"(float[{length}, 3] x) => {GRAPHS[name]}".replace("[t,", f"[{length},")
    used = {key: array for key, array in CONSTANTS.items() if key in graph}
    return onnx_file(tmp_path / "source.onnx", graph, **used)


@pytest.mark.parametrize("name", GRAPHS)
def test_there_and_back(name, tmp_path):
    source = build(tmp_path, name)
    there = lstmconv.convert(source, tmp_path / "there.tflite")
    back = lstmconv.convert(there.files[0], tmp_path / "back.onnx")
    same = lstmconv.convert(source, tmp_path / "same.onnx")
    assert {each.verification.verdict for each in (there, back, same)} == {"equivalent"}
    calls = [runtime(each.files[0]) for each in (there, back, same)]
    for call in (*calls, lambda x: lstmconv.run(source, x).values()):
        for x in INPUTS:
            assert_same(call(x), OnnxRuntime(source)(x))


def test_tflite_finds_the_elements_with_its_own_operator(tmp_path):
    assert "WHERE" in operators(converted(build(tmp_path, "nonzero"), tmp_path / "m.tflite"))


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("target", ["m.nnapi.json", "micro.tflite"])
def test_a_target_of_fixed_sizes_gives_the_true_reason(name, target, tmp_path):
    options = {"profile": "micro"} if target.startswith("micro") else {}
    with pytest.raises(lstmconv.UnsupportedError, match="depends on the data") as caught:
        converted(build(tmp_path, name, 5), tmp_path / target, **options)
    assert "shapes=" not in str(caught.value)


@pytest.mark.parametrize("name", ["compress", "branches", "loop that stops on data"])
def test_compiled_model_takes_them_too(name, tmp_path):
    result = lstmconv.convert(build(tmp_path, name), tmp_path / "m.tflite", profile="compiled")
    assert result.verification.verdict == "equivalent"


def test_axes_of_one_name_keep_it_and_may_differ(tmp_path):
    graph = (
        "(float[b, 3] x, float[b, 3] z) => (float[b, 3] y, float[b, 3] w) { y = Sin(x) w = Cos(z) }"
    )
    result = lstmconv.convert(onnx_file(tmp_path / "source.onnx", graph), tmp_path / "m.onnx")
    assert {each.shape for each in (*result.inputs, *result.outputs)} == {("b", 3)}
    assert [each.shape[0] for each in OnnxRuntime(result.files[0])(normal(2, 3), normal(5, 3))] == [
        2,
        5,
    ]


@pytest.mark.parametrize(
    ("target", "profile"), [("m.nnapi.json", "litert"), ("m.tflite", "ethos-u")]
)
def test_a_value_that_grows_for_fixed_trips_has_fixed_sizes_once_unrolled(
    target, profile, tmp_path
):
    options = {"shapes": {"x": (2, 2)}, "profile": profile}
    result = lstmconv.convert(FILES / "growing_loop/m.onnx", tmp_path / target, **options)
    assert result.outputs[0].shape == (8, 2)


def test_an_empty_stack_is_filled_as_older_litert_cannot_broadcast_to_it(tmp_path):
    source = build(tmp_path, "loop that stops on data")
    written = operators(converted(source, tmp_path / "m.tflite"))
    assert "FILL" in written and "BROADCAST_TO" not in written
