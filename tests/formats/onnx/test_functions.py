"""A model's own functions, and the sequences that scripted code leaves behind."""

import numpy as np
import pytest

import lstmconv
from tests.support import OnnxRuntime, assert_same, fused_count, normal, onnx_file, runtime

HEADER = '<domain: "local", opset_import: ["" : 18, "local" : 1]>'
FUNCTIONS = f"""(float[t, 1, 3] x) => (float[t, 1, 1, 4] y) {{
        a = local.Leaky<slope=0.5>(x, bound) b = local.Twice(a) y = local.Layer<units=4>(b, W, R)
    }}
    {HEADER} Leaky <slope: float = 0.1> (x, top) => (y) {{
        a = LeakyRelu<alpha: float = @slope>(x) y = Clip(a, , top) }}
    {HEADER} Twice (x) => (y) {{ a = local.Leaky(x) y = Add(a, x) }}
    {HEADER} Layer <units> (x, W, R) => (y) {{ y = LSTM<hidden_size: int = @units>(x, W, R) }}
"""
CONSTANTS = {
    "W": normal(1, 16, 3),
    "R": normal(1, 16, 4),
    "bound": np.float32(1),
    "yes": np.bool_(True),
    "zero": np.int64(0),
    "two": np.int64(2),
    "last": np.int64(-1),
    "first": np.int64([0]),
    "counts": np.int64([1, 3]),
    "three": np.int64([3]),
}
SEQUENCES = {
    "uneven parts": "s = SplitToSequence(x, counts) y = SequenceAt(s, last)",
    "chunks": """s = SplitToSequence<axis=1>(x, two) a = SequenceAt(s, zero) b = SequenceAt(s, last)
        y = Mul(a, b)""",
    "edited": """s = SplitToSequence(x, counts) a = Tanh(x) t = SequenceInsert(s, a, zero)
        u = SequenceErase(t) y = ConcatFromSequence<axis=0>(u)""",
    "appended in a loop": """s = SequenceConstruct(x, x) n = SequenceLength(s)
        t = Loop(n, yes, s) <body = b (int64 i, bool go, seq(float[4, 3]) l)
            => (bool again, seq(float[4, 3]) m) {
                again = Identity(go) f = Cast<to=1>(i) a = Add(x, f) m = SequenceInsert(l, a) }>
        y = ConcatFromSequence<axis=1>(t)""",
    "rows repeated as the data says": """s = SequenceEmpty() n = ArgMax<axis=1>(x)
        t = Loop(two, yes, s) <body = b (int64 i, bool go, seq(float[k, 3]) l)
            => (bool again, seq(float[k, 3]) m) {
                again = Identity(go) row = Gather(x, i) times = Gather(n, i)
                shape = Concat<axis=0>(times, three) a = Expand(row, shape)
                m = SequenceInsert(l, a) }>
        y = ConcatFromSequence<axis=0>(t)""",
}


def build(path, text):
    return onnx_file(
        path, text, **{name: array for name, array in CONSTANTS.items() if name in text}
    )


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_functions_are_inlined_with_their_attributes_and_defaults(suffix, tmp_path):
    source, x = build(tmp_path / "source.onnx", FUNCTIONS), normal(5, 1, 3, scale=2)
    (target,) = lstmconv.convert(source, tmp_path / f"m{suffix}").files
    assert_same(runtime(target)(x), OnnxRuntime(source, checked=False)(x))
    assert fused_count(target) == 1


def test_a_function_that_calls_itself_is_over_a_limit(tmp_path):
    text = (
        f"(float[2] x) => (float[2] y) {{ y = local.F(x) }} {HEADER} F (x) => (y) "
        f"{{ y = local.F(x) }}"
    )
    with pytest.raises(lstmconv.LimitError, match="nesting"):
        lstmconv.load(build(tmp_path / "m.onnx", text))


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_sequences(name, suffix, tmp_path):
    source = build(
        tmp_path / "source.onnx", f"(float[4, 3] x) => (float[] y) {{ {SEQUENCES[name]} }}"
    )
    call = runtime(lstmconv.convert(source, tmp_path / f"m{suffix}").files[0])
    for x in (normal(4, 3, seed=seed) for seed in range(4)):
        assert_same(call(x), OnnxRuntime(source, checked=False)(x))
