"""int64 arithmetic is exact or refused, where a target or a kernel has only int32."""

import itertools

import numpy as np
import pytest

import lstmconv
from tests.support import (
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    normal,
    onnx_file,
    operators,
)

TOP = 2**31 - 1
X = np.array([TOP, -TOP - 1, TOP - 1, 2**30 + 1, -(2**24) - 1, 19999, 7, 3, 2, 1, 0, -1, -3, -8])
Y = np.array([-TOP, TOP, TOP, 2**30, 2**24, 20000, 7, -4, 0, -TOP - 1, TOP, 1, 2, -9])
REALS = np.array([3e9, -3e9, 2**32 + 512, 1e15, 2**31, 0.7, -0.7, 5.9, -5.9, 0, 1, 2, 3, 9], "f")
CONSTANTS = {
    "zero": 0, "one": 1, "two": 2, "nine": 9, "thousand": 1000, "prime": 1021, "power": 4096,
    "factor": 2654435, "golden": 2654435761, "epoch": 3_000_000_000, "largest": 2**63 - 1,
    "steps": np.arange(14),
}  # fmt: skip
EXACT = {
    "a hash": ("int64", "a = Mul(x, factor) z = Mod(a, prime)"),
    "a hash of two": ("int64", "a = Mul(x, thousand) b = Add(a, y) z = Mod(b, prime)"),
    "the low bits of a hash": ("int64", "a = Mul(x, golden) z = Mod(a, power)"),
    "a cast that wraps": ("int32", "a = Mul(x, golden) z = Cast<to=6>(a)"),
    "a mean": ("int64", "a = Add(x, y) z = Div(a, nine)"),
    "a share": ("int64", "a = Mul(x, thousand) z = Div(a, prime)"),
    "a length behind a stride": ("int64", "a = Add(x, one) z = Div(a, two)"),
    "its mask": ("bool", "a = Add(x, one) b = Div(a, two) z = Less(steps, b)"),
    "a gap in time": ("float", "a = Sub(x, y) z = Cast<to=1>(a)"),
    "a time since an epoch": ("float", "a = Sub(x, epoch) z = Cast<to=1>(a)"),
    "a running sum": ("float", "a = CumSum(x, zero) z = Cast<to=1>(a)"),
    "a comparison": ("bool", "a = Add(x, one) z = Greater(a, y)"),
    "an equality": ("bool", "a = Mul(x, power) z = Equal(a, zero)"),
    "a clamp": ("int64", "a = Mul(x, thousand) b = Max(a, zero) z = Min(b, prime)"),
    "a clamp by data": ("int64", "a = Add(x, y) b = Max(a, zero) z = Min(b, y)"),
    "a distance": ("bool", "a = Sub(x, y) b = Abs(a) z = Less(b, nine)"),
    "a negation": ("float", "a = Neg(x) z = Cast<to=1>(a)"),
    "a mask from floats": ("bool", "a = Cast<to=7>(r) z = Less(steps, a)"),
    "a bucket of floats": ("int64", "a = Cast<to=7>(r) b = Max(a, zero) z = Min(b, nine)"),
    "the low bits of floats": ("int64", "a = Cast<to=7>(r) z = Mod(a, power)"),
}
REFUSED = {
    "a product": ("int64", "z = Mul(x, thousand)"),
    "a wide hash": ("int64", "a = Mul(x, golden) z = Mod(a, prime)"),
    "a square": ("bool", "a = Mul(x, x) z = Less(a, y)"),
    "a power": ("int64", "z = Pow(x, y)"),
    "a rest of floats": ("int64", "a = Cast<to=7>(r) z = Mod(a, prime)"),
    "a sentinel": ("int64", "a = Less(x, y) z = Where(a, x, largest)"),
}
ORDINARY = {
    "a shifted index": ("float", "a = Add(x, one) z = Gather(table, a)"),
    "a pair of tokens": ("float", "a = Mul(x, nine) b = Add(a, y) z = Gather(table, b)"),
    "a length mask": ("bool", "z = Less(steps, x)"),
    "positions": ("int64", "a = Less(x, y) b = Cast<to=7>(a) z = CumSum(b, zero)"),
}


def model(folder, dtype, body):
    text = f"(int64[14] x, int64[14] y, float[14] r) => ({dtype}[14] z) {{ {body} }}"
    used = {name: np.int64(value) for name, value in CONSTANTS.items() if name in body}
    return onnx_file(folder / "m.onnx", text, table=normal(99), **used)


def on_micro(source):
    return Micro(converted(source, source.with_suffix(".tflite"), profile="micro"))


def on_nnapi(source):
    path = converted(source, source.with_suffix(".nnapi.json"))
    return lambda *arrays: list(lstmconv.run(path, dict(zip("xyr", arrays))).values())


narrow_targets = pytest.mark.parametrize("target", [on_micro, on_nnapi])


@narrow_targets
@pytest.mark.parametrize("name", EXACT)
def test_numbers_beyond_int32_are_computed_exactly(name, target, tmp_path):
    source = model(tmp_path, *EXACT[name])
    (got,), (expected,) = target(source)(X, Y, REALS), OnnxRuntime(source)(X, Y, REALS)
    np.testing.assert_allclose(got, expected, rtol=2**-22 * (expected.dtype.kind == "f"))


@narrow_targets
@pytest.mark.parametrize("name", REFUSED)
def test_what_may_not_fit_is_refused(name, target, tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match=r"may reach -?\d{10}"):
        target(model(tmp_path, *REFUSED[name]))


@narrow_targets
def test_a_refusal_names_the_value_of_a_pad(target, tmp_path):
    text = "(int64[4] x) => (int64[6] y) { y = Pad(x, pads, value) }"
    source = onnx_file(tmp_path / "m.onnx", text, pads=[0, 2], value=np.int64(-(2**63)))
    with pytest.raises(lstmconv.UnsupportedError, match=str(-(2**63))):
        target(source)


@pytest.mark.parametrize("name", ORDINARY)
def test_indices_and_masks_need_no_high_bits(name, tmp_path):
    source = model(tmp_path, *ORDINARY[name])
    assert "FLOOR" not in operators(converted(source, tmp_path / "m.tflite", profile="micro"))


@narrow_targets
@pytest.mark.parametrize(
    "body", ["z = Add(x, one)", "z = CumSum(x, zero)", "z = Mul(x, two)", "z = Cast<to=7>(r)"]
)
def test_a_count_that_outgrows_its_port_fails_the_call(body, target, tmp_path):
    source = model(tmp_path, "int64", body)
    run, small, reals = target(source), X.clip(-(2**27), 2**27), REALS.clip(-2e9, 2e9)
    np.testing.assert_array_equal(run(small, Y, reals), OnnxRuntime(source)(small, Y, reals))
    with pytest.raises((RuntimeError, lstmconv.Error)):
        run(np.full(14, TOP), Y, REALS)


@narrow_targets
@pytest.mark.parametrize(("step", "fits"), [("Add(n, one)", True), ("Mul(n, thousand)", False)])
def test_a_loop_may_count_but_not_multiply(step, fits, target, tmp_path):
    body = f"""d = Less(x, y) start = Cast<to=7>(d) go = Less(zero, one)
        total = Loop(nine, go, start) <body = step (int64 i, bool on, int64[14] n)
            => (bool still, int64[14] m) {{ still = Identity(on) m = {step} }}>
        z = Cast<to=1>(total)"""
    source = model(tmp_path, "float", body)
    if fits:
        np.testing.assert_array_equal(target(source)(X, Y, REALS), OnnxRuntime(source)(X, Y, REALS))
    else:
        with pytest.raises(lstmconv.UnsupportedError, match="does not fit int32"):
            target(source)


def test_powers_of_int64_are_exact_on_litert(tmp_path):
    source = model(tmp_path, "int64", "z = Pow(x, y)")
    x = np.array([2, 3, -3, 10, 0, 0, 1, -1, -1, 5, -1, 7, 2**31, 2])
    y = np.array([62, 33, 33, 15, 0, 99, 2**40, 2**40 + 1, -2, -1, -3, 0, 2, 31])
    (got,) = LiteRt(converted(source, tmp_path / "m.tflite"))(x, y, REALS)
    np.testing.assert_array_equal(got, OnnxRuntime(source)(x, y, REALS)[0])


def test_quotients_of_int64_are_exact_on_litert(tmp_path):
    source = model(tmp_path, "int64", "z = Div(x, y)")
    x, y = np.resize([2**63 - 1, -(2**63), 2**62 + 12345], 14), np.resize([3, -7, 1, 2**40], 14)
    (got,) = LiteRt(converted(source, tmp_path / "m.tflite"))(x, y, REALS)
    np.testing.assert_array_equal(got, OnnxRuntime(source)(x, y, REALS)[0])


@narrow_targets
def test_one_input_may_divide_another(target, tmp_path):
    source, y = model(tmp_path, "int64", "z = Div(x, y)"), np.where(Y, Y, 5)
    np.testing.assert_array_equal(target(source)(X, y, REALS), OnnxRuntime(source)(X, y, REALS))


def test_a_length_that_a_layer_takes_is_known_to_fit(tmp_path):
    text = """(float[5,2,3] x, int64[2] n) => (float[5,1,2,4] y, int64[2] m) {
        a = Add(n, one) m = Div(a, two) lengths = Cast<to=6>(m)
        y = LSTM<hidden_size=4>(x, w, r, , lengths) }"""
    weights = {"w": normal(1, 16, 3), "r": normal(1, 16, 4), "one": 1, "two": 2}
    source = onnx_file(tmp_path / "m.onnx", text, **weights)
    path = converted(source, tmp_path / "m.tflite", profile="micro")
    assert "FLOOR" not in operators(path)
    arrays = normal(5, 2, 3), np.array([10, 3])
    assert_same(Micro(path)(*arrays), OnnxRuntime(source)(*arrays))


BOUNDS = {
    "a product": "a = Mul(n, scale) b = Identity(m)",
    "a sum": "a = Identity(m) b = Add(n, n)",
    "a float": "a = Identity(m) f = Cast<to=1>(n) g = Mul(f, real) b = Cast<to=7>(g)",
    "two inputs": "a = Identity(n) b = Identity(m)",
}


def sliced(folder, bounds, step=1):
    text = f"""(float[8] x, int64[1] n, int64[1] m) => (int64[1] z) {{
        {bounds} part = Slice(x, a, b, axes, steps) z = Shape(part) }}"""
    constants = {"scale": [2**16], "real": np.float32(3), "axes": [0], "steps": [step]}
    return onnx_file(folder / "m.onnx", text, **{k: v for k, v in constants.items() if k in text})


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("name", BOUNDS)
@pytest.mark.sampled
def test_a_bound_of_a_slice_may_lie_beyond_int32(name, step, tmp_path):
    source = sliced(tmp_path, BOUNDS[name], step)
    nnapi = converted(source, tmp_path / "m.nnapi.json")
    calls = (
        LiteRt(converted(source, tmp_path / "litert.tflite")),
        lambda *arrays: lstmconv.run(nnapi, dict(zip("xnm", arrays))).values(),
        on_micro(source),
    )
    reference, numbers = OnnxRuntime(source), [0, 1, -2, 6, 2**16, -(2**16), TOP - 1, -TOP]
    for n, m in itertools.product(numbers, numbers):
        arrays = normal(8), np.array([n]), np.array([m])
        for call in calls:
            assert_same(call(*arrays), reference(*arrays))


@narrow_targets
def test_a_bound_whose_size_cannot_be_told_is_refused(target, tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="does not fit int32"):
        target(sliced(tmp_path, "c = Mul(n, n) d = Mul(m, m) a = Sub(c, d) b = Identity(m)"))


@pytest.mark.parametrize(("step", "span"), [(1, 3), (-1, -3), (10**9, 4 * 10**9)])
def test_a_range_may_lie_beyond_int32(step, span, tmp_path):
    text = "(int64 a, int64 b) => (int64[?] z) { z = Range(a, b, step) }"
    source, ends = onnx_file(tmp_path / "m.onnx", text, step=step), (2**40, 2**40 + span)
    (got,) = LiteRt(converted(source, tmp_path / "m.tflite"))(*ends)
    assert got.tolist() == list(range(*ends, step))


def test_an_index_beyond_int32_is_not_hot(tmp_path):
    graph = "(int64[4] x) => (float[4,3] y) { y = OneHot(x, depth, values) }"
    source = onnx_file(tmp_path / "m.onnx", graph, depth=3, values=np.float32([0, 1]))
    (found,) = LiteRt(converted(source, tmp_path / "m.tflite"))(
        np.array([2**32 + 1, 1, -1, -(2**32)])
    )
    assert found.tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
