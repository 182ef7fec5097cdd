"""At every size that the source computes, the target gives the same result or its call fails."""

import itertools

import numpy as np
import pytest

import lstmconv
from lstmconv.formats.writing import slice_bounds
from lstmconv.ir import dims
from lstmconv.ops.slicing import Slice, slice_range
from lstmconv.verification.inputs.probes import InputGenerator
from tests.formats.tflite.graphs import Graph, save
from tests.support import (
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    fused_count,
    loaded,
    needs_micro,
    normal,
    onnx_file,
    operators,
    runtime,
)

END = 2**63 - 1
CONSTANTS = {
    **{f"v{name}": np.int64([n]) for name, n in {"end": END, "m1": -1, "m2": -2}.items()},
    **{f"v{n}": np.int64([n]) for n in range(5)},
    **{f"s{n}": np.int64(n) for n in range(5)},
    "shift": np.int64([1, 0, -1, 0]),
    "yes": np.bool_(True),
    "GW": normal(1, 12, 3),
    "GR": normal(1, 12, 4),
    "LW": normal(1, 16, 3),
    "LR": normal(1, 16, 4),
    "square": normal(3, 3),
    "row": normal(1, 3),
}
TARGETS = pytest.mark.parametrize("target", ["m.tflite", "m.onnx"])
WIDE = "p = Unsqueeze(x, v1) q = Unsqueeze(z, v1)"
LAYER = '"", y = GRU<hidden_size=4>(u, GW, GR)'
GRU = f"u = Unsqueeze(a, v1) {LAYER}"
LENGTH = "shape = Shape(x) n = Gather(shape, s0)"


def build(tmp_path, graph):
    used = {key: array for key, array in CONSTANTS.items() if key in graph}
    return onnx_file(tmp_path / "source.onnx", graph, **used)


def loop(trips, body):
    """Return a loop that adds the `part` of each trip to its state."""
    return f"""y = Loop({trips}, yes, row) <body = b (int64 i, bool go, float[1, 3] h)
        => (bool again, float[1, 3] g) {{
            again = Identity(go) at = Unsqueeze(i, v0) {body}
            sum = Add(h, part) g = Tanh(sum) }}>"""


def window(step, width):
    return f"""from = Mul(at, v{step}) to = Add(from, v{width}) w = Slice(x, from, to)
        part = ReduceMean(w, v0)"""


DIVIDES = """later = Greater(i, s0) part = If(later) <
    then_branch = a () => (float[1, 3] p) {
        k = Div(v4, at) w = Slice(x, v0, k) p = ReduceSum(w, v0) },
    else_branch = c () => (float[1, 3] q) { q = Identity(row) }>"""
CELL = """r = Gather(e, i) a = MatMul(r, square) m = MatMul(h, square) c = Add(a, m)
    part = Sub(c, h)"""
PAIRS = [(1, 5), (5, 1), (4, 4), (1, 1)]
EXACT = {
    "one against many": (f"{WIDE} u = Add(p, q) {LAYER}", PAIRS),
    "expansion": (f"{WIDE} to = Shape(q) u = Expand(p, to) {LAYER}", PAIRS),
    "expansion that is added to itself": (
        f"{WIDE} to = Shape(q) e = Expand(p, to) u = Add(e, e) {LAYER}",
        PAIRS,
    ),
    "crop of a short input": (
        f"c = Slice(x, v2, vm2) a = Concat<axis=0>(c, z) {GRU}",
        [(n, 2) for n in range(7)],
    ),
    "empty prefix": (f"c = Slice(x, v1, vend) a = Concat<axis=0>(c, z) {GRU}", [(0, 3), (2, 3)]),
    "first of a join": ("c = Concat<axis=0>(x, z) y = Slice(c, v0, v1)", [(0, 3), (2, 3)]),
    "test for an empty axis": (
        f"""{LENGTH} some = Greater(n, s0) y = If(some) <
            then_branch = a () => (float[k, 3] p) {{ p = Sin(z) }},
            else_branch = b () => (float[k, 3] q) {{ q = Cos(z) }}>""",
        [(0, 3), (2, 3)],
    ),
    "slice of one step": (f"c = Slice(x, vm2, vm1) a = Sub(c, x) {GRU}", [(2, 1), (9, 1)]),
    "range that may be empty": (
        f"""{LENGTH} m = Sub(n, s3) r = Range(s0, m, s1) c = Gather(x, r)
            a = Concat<axis=0>(c, z) {GRU}""",
        [(n, 2) for n in (1, 3, 5)],
    ),
    "shift of an empty axis": (
        f"c = Pad(x, shift) a = Concat<axis=0>(c, z) {GRU}",
        [(0, 2), (1, 2), (3, 2)],
    ),
    "cell that reads an expansion": (
        f"{WIDE} to = Shape(q) e = Expand(p, to) n = Gather(to, s0) {loop('n', CELL)}",
        PAIRS,
    ),
    "short last chunk": (
        f"{LENGTH} m = Add(n, s3) trips = Div(m, s4) {loop('trips', window(4, 4))}",
        [(n, 1) for n in range(1, 10)],
    ),
    "window past the end": (f"{LENGTH} {loop('n', window(1, 3))}", [(1, 1), (6, 1)]),
    "index that wraps in a loop": (
        f"{LENGTH} {loop('n', 'k = Sub(v1, at) part = Gather(z, k)')}",
        [(2, 4), (5, 4)],
    ),
    "division by the counter behind a branch": (f"{LENGTH} {loop('n', DIVIDES)}", [(1, 1), (4, 1)]),
}


@TARGETS
@pytest.mark.parametrize("name", EXACT)
def test_sizes_at_the_edges_are_exact(name, target, tmp_path):
    body, lengths = EXACT[name]
    output = "float[1, 1, 4]" if LAYER in body else "float[r, 3]"
    source = build(tmp_path, f"(float[t, 3] x, float[k, 3] z) => ({output} y) {{ {body} }}")
    result = lstmconv.convert(source, tmp_path / target)
    assert result.verification.verdict == "equivalent"
    for sizes in lengths:
        x, z = (normal(n, 3, seed=k) for k, n in enumerate(sizes))
        expected = OnnxRuntime(source)(x, z)
        assert_same(runtime(result.files[0])(x, z), expected)
        assert_same(lstmconv.run(source, {"x": x, "z": z}).values(), expected)


T = dims.Symbol("t")
BOUNDS = [None, -3, -1, 0, 2, T.dim - 1, T.dim - 3, 2 - T.dim]


@pytest.mark.parametrize("extent", [T.dim, T.dim - 2, (T.dim + 3) // 4 * 4, 3], ids=str)
@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.sampled
def test_a_slice_is_clamped_as_in_python(extent, step):
    for start, stop in itertools.product(BOUNDS, BOUNDS):
        first, count = slice_range(extent, start, stop, step)
        op = Slice((first,), (count,), (step,))
        formulas = extent, start, stop, first, count, *slice_bounds(op, (extent,), 0)
        for t in range(7):
            n, a, b, at, many, *written = (f and dims.substitute(f, {T: t}) for f in formulas)
            if n >= 0:
                expected = range(n)[a:b:step]
                assert (many, range(at, at + many * step, step)) == (len(expected), expected)
                assert range(n)[slice(*written, step)] == expected


TIED = {
    "rows": "y = Add(x, z)",
    "only a shape": "to = Shape(z) y = Expand(x, to)",
    "state of a loop": loop("s2", "part = Sin(z)").replace("row", "x").replace("[1, 3]", "[t, 3]"),
}


@TARGETS
@pytest.mark.parametrize("name", TIED)
def test_axes_that_are_taken_to_be_equal_fail_the_call_where_they_differ(name, target, tmp_path):
    graph = f"(float[t, 3] x, float[k, 3] z) => (float[r, 3] y) {{ {TIED[name]} }}"
    source = build(tmp_path, graph)
    (path,) = lstmconv.convert(source, tmp_path / target).files
    x, z = normal(4, 3), normal(4, 3, seed=1)
    assert_same(runtime(path)(x, z), OnnxRuntime(source)(x, z))
    for pair in ((x[:1], z), (x, z[:1])):
        with pytest.raises(Exception, match=r"SPLIT_V|Reshape"):
            runtime(path)(*pair)


def branches(then, otherwise, condition="ties", names="ypq"):
    y, p, q = names
    return f""" {y} = If({condition}) <then_branch = a{y} () => (float[] {p}) {{ {then} }},
        else_branch = b{y} () => (float[] {q}) {{ {otherwise} }}>"""


OTHER = "n = Shape(z) q = Expand(row, n)"
STARTED = """u = Unsqueeze(x, v0) wide = Concat<axis=1>(z, z) part = Slice(wide, v0, v4, v1)
    h = Unsqueeze(part, v0) "", f = LSTM<hidden_size=4>(u, LW, LR, "", "", h) p = Squeeze(f, v0)"""
IN_A_BRANCH = {
    "join": branches("p = Concat<axis=1>(x, z)", OTHER),
    "rows": branches("p = Add(x, z)", OTHER),
    "only a shape": branches("to = Shape(z) p = Expand(x, to)", "q = Sin(z)"),
    "formulas": "c = Concat<axis=0>(x, x) d = Concat<axis=0>(z, z)"
    + branches("p = Concat<axis=1>(c, d)", OTHER),
    "state of a layer": branches(STARTED, "q = Concat<axis=0>(x, z)"),
    "state of a loop": branches(TIED["state of a loop"].replace("y =", "p =", 1), "q = Sin(z)"),
    "nested": "total = ReduceSum<keepdims=0>(x) some = Equal(total, total)"
    + branches(branches("e = Add(x, z)", "f = Sub(x, z)", "some", "pef"), OTHER),
}


@TARGETS
@pytest.mark.parametrize("name", IN_A_BRANCH)
def test_axes_that_only_a_branch_ties_are_checked_only_there(name, target, tmp_path):
    ports = "(float[t, 3] x, float[k, 3] z, bool ties) => (float[r, c] y)"
    source = build(tmp_path, f"{ports} {{ {IN_A_BRANCH[name]} }}")
    (path,) = lstmconv.convert(source, tmp_path / target).files
    call, original = runtime(path), OnnxRuntime(source, checked=False)
    for t, k, ties in [(2, 5, False), (4, 4, True), (1, 4, False), (3, 3, True), (4, 1, False)]:
        inputs = normal(t, 3), normal(k, 3, seed=1), np.array(ties)
        assert_same(call(*inputs), original(*inputs))
    for t, k in [(1, 4), (4, 1)]:
        with pytest.raises(Exception, match=r"RESHAPE|Reshape"):
            runtime(path)(normal(t, 3), normal(k, 3), np.array(True))


@TARGETS
def test_axes_that_both_branches_tie_need_no_check(target, tmp_path):
    body = branches("p = Concat<axis=1>(x, z)", "q = Concat<axis=1>(z, x)")
    ports = "(float[t, 3] x, float[k, 3] z, bool ties) => (float[r, c] y)"
    path = converted(build(tmp_path, f"{ports} {{ {body} }}"), tmp_path / target)
    assert not {"RESHAPE", "SPLIT_V", "Reshape"} & set(operators(path))


SUMS = {
    "bt,btd->bd": ("float[b, t] w, float[b, t, 3] x", 3),
    "tk,tkd->d": ("float[t, k] w, float[t, k, 3] x", 30),
}


@TARGETS
@pytest.mark.parametrize("equation", SUMS)
def test_an_einsum_over_dynamic_axes_is_small_and_never_wrong(equation, target, tmp_path):
    inputs, most = SUMS[equation]
    graph = f'({inputs}) => (float[] y) {{ y = Einsum<equation="{equation}">(w, x) }}'
    source = build(tmp_path, graph)
    (path,) = lstmconv.convert(source, tmp_path / target).files
    assert len(operators(path)) <= most
    for a, b in itertools.product([(4, 4), (1, 4), (4, 1)], repeat=2):
        w, x = normal(*a), normal(*b, 3, seed=1)
        if most == 3 and a[1] != b[1]:
            with pytest.raises(Exception, match=r"MatMul|failed to|XNNPACK"):
                runtime(path)(w, x)
        else:
            assert_same(runtime(path)(w, x), [np.einsum(equation, w, x)])


@TARGETS
def test_a_divisor_for_each_row_needs_no_check(target, tmp_path):
    source = build(tmp_path, "(float[t, 3] x, float[k, 1] z) => (float[r, 3] y) { y = Div(x, z) }")
    path = converted(source, tmp_path / target)
    assert len(operators(path)) == 1
    for t, k in PAIRS:
        x, z = normal(t, 3), normal(k, 1, seed=1)
        assert_same(runtime(path)(x, z), [x / z])


def test_a_final_state_after_no_steps_is_never_read_from_outside_the_sequence(tmp_path):
    graph = '(float[t, 1, 3] x) => (float[1, 1, 4] y) { "", y = LSTM<hidden_size=4>(x, LW, LR) }'
    path = converted(build(tmp_path, graph), tmp_path / "m.tflite")
    assert fused_count(path) == 1
    with pytest.raises((RuntimeError, ValueError)):
        LiteRt(path)(normal(0, 1, 3))


def test_the_state_of_a_loop_is_not_lost_after_no_steps(tmp_path):
    graph = """(float[t, 1, 3] x, float[1, 1, 4] h) => (float[1, 1, 4] y) {
        "", y = LSTM<hidden_size=4>(x, LW, LR, "", "", h) }"""
    operator, h = build(tmp_path, graph), normal(1, 1, 4)
    assert operators(converted(operator, tmp_path / "same.onnx")) == ["LSTM"]
    source = converted(operator, tmp_path / "loop.tflite", lstm="loop")
    assert_same(LiteRt(source)(normal(0, 1, 3), h), [h])
    assert_same(lstmconv.run(source, {"x": normal(0, 1, 3), "h": h}).values(), [h])
    path = converted(source, tmp_path / "m.onnx")
    assert operators(path) == ["Reshape", "LSTM"]
    assert_same(OnnxRuntime(path)(normal(2, 1, 3), h), LiteRt(source)(normal(2, 1, 3), h))
    with pytest.raises(Exception, match="Reshape"):
        OnnxRuntime(path)(normal(0, 1, 3), h)


def assert_same_means(source, target, inputs):
    (expected,) = runtime(source)(*inputs.values())
    called = runtime(converted(source, source.with_name(target)))(*inputs.values())
    for (got,) in (called, lstmconv.run(source, inputs).values()):
        np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("n", [2, 5])
@pytest.mark.parametrize("part", ["Slice(x, v2, vend)", "Compress<axis=0>(x, kept)"])
def test_the_mean_of_what_a_crop_or_a_mask_leaves_empty_is_zero_from_onnx(part, n, tmp_path):
    graph = f"""(float[t, 3] x, bool[t] kept) => (float[1, 3] y) {{
        c = {part} y = ReduceMean(c, v0) }}"""
    inputs = {"x": normal(n, 3), "kept": np.arange(n) > 1}
    assert_same_means(build(tmp_path, graph), "m.tflite", inputs)


@pytest.mark.parametrize("n", [2, 5])
def test_the_mean_of_what_a_mask_leaves_empty_is_nan_from_tflite(n, tmp_path):
    graph, inputs = Graph(), {"x": normal(n), "kept": np.arange(n) > 1}
    x, kept = (graph.input(array, name) for name, array in inputs.items())
    places = graph.op("WHERE", kept, dtype="int64")
    graph.op("MEAN", graph.op("GATHER", x, places), [0], KeepDims=False)
    assert_same_means(save(tmp_path / "source.tflite", main=graph), "m.onnx", inputs)


@TARGETS
def test_the_operator_clamps_a_slice_itself(target, tmp_path):
    source = build(tmp_path, "(float[t, 3] x) => (float[k, 3] y) { y = Slice(x, vm2, vm1) }")
    assert len(operators(converted(source, tmp_path / target))) == 1


@TARGETS
def test_a_size_that_is_a_broadcast_is_read_from_its_tensor(target, tmp_path):
    graph = """(float[t, b, 3] x, float[t, b, 1] mask) => (float[t, 1, b, 4] y) {
        a = Mul(x, mask) y = LSTM<hidden_size=4>(a, LW, LR) }"""
    source = build(tmp_path, graph)
    path = converted(source, tmp_path / target)
    assert not {"MAXIMUM", "Max"} & set(operators(path))
    call = runtime(path)
    for inputs in ((normal(4, 1, 3), normal(1, 5, 1)), (normal(2, 9, 3), normal(2, 1, 1))):
        assert_same(call(*inputs), OnnxRuntime(source)(*inputs))


def test_an_output_that_the_data_leaves_empty_can_be_read_from_litert(tmp_path):
    source = build(tmp_path, "(int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }")
    call = LiteRt(converted(source, tmp_path / "m.tflite"))
    call(np.int64([0]))
    assert call.interpreter.get_tensor(call.interpreter.get_output_details()[0]["index"]).size == 0


@needs_micro
def test_on_micro_a_counted_slice_needs_a_fixed_size(tmp_path):
    def source(body):
        graph = f"(float[10, 3] x, int64 n) => (float[1, 3] y) {{ {loop('n', body)} }}"
        return build(tmp_path, graph)

    with pytest.raises(lstmconv.UnsupportedError):
        converted(source(window(4, 4)), tmp_path / "m.tflite", profile="micro")
    step = source("to = Add(at, v1) w = Slice(x, at, to) part = Squeeze(w, v0)")
    inputs = normal(10, 3), np.array(7)
    path = converted(step, tmp_path / "m.tflite", profile="micro")
    assert_same(Micro(path)(*inputs), OnnxRuntime(step)(*inputs))


@TARGETS
def test_a_score_that_is_squeezed_without_axes_takes_every_batch(target, tmp_path):
    source = build(tmp_path, "(float[b, 1] x) => (float[b] y) { q = Squeeze(x) y = Sigmoid(q) }")
    (path,) = lstmconv.convert(source, tmp_path / target).files
    for x in (normal(1, 1), normal(3, 1)):
        assert_same(runtime(path)(x), [OnnxRuntime(source, checked=False)(x)[0].ravel()])


@TARGETS
def test_a_squeeze_whose_rank_matters_fails_the_call_on_an_axis_of_one(target, tmp_path):
    graph = "(float[b, 1, 3] x) => (float[b, 3] y) { q = Squeeze(x) y = Softmax<axis=0>(q) }"
    source = build(tmp_path, graph)
    (path,) = lstmconv.convert(source, tmp_path / target).files
    x = normal(2, 1, 3)
    assert_same(runtime(path)(x), OnnxRuntime(source, checked=False)(x))
    with pytest.raises(Exception, match=r"(?i)gather"):
        runtime(path)(x[:1])


@TARGETS
@pytest.mark.parametrize("kind", ["AveragePool", "MaxPool"])
def test_a_pool_over_seconds_of_audio_is_a_reduction(kind, target, tmp_path):
    graph = f"""(float[1, 1, 140003] x) => (float[1, 1, 2] y) {{
        y = {kind}<kernel_shape=[70000], strides=[70000]>(x) }}"""
    source, x = build(tmp_path, graph), normal(1, 1, 140003)
    assert_same(runtime(converted(source, tmp_path / target))(x), OnnxRuntime(source)(x))


def test_same_padding_leaves_ceil_mode_nothing_to_round(tmp_path):
    graph = """(float[1, 2, t] x) => (float[1, 2, k] y) {
        y = MaxPool<auto_pad="SAME_LOWER", ceil_mode=1, kernel_shape=[3], strides=[2]>(x) }"""
    result = lstmconv.convert(build(tmp_path, graph), tmp_path / "m.tflite")
    assert result.verification.verdict == "equivalent"
    with pytest.raises(lstmconv.UnsupportedError, match="dilated pool"):
        converted(
            build(tmp_path, graph.replace("ceil_mode=1", "dilations=[2]")), tmp_path / "m.onnx"
        )


def test_a_size_whose_formula_keeps_doubling_is_computed_step_by_step(tmp_path):
    steps = " ".join(
        f"h{k} = Div(n{k}, v2) m{k} = Min(h{k}, v3) n{k + 1} = Sub(n{k}, m{k})" for k in range(14)
    )
    source = build(
        tmp_path, f"(float[t] x) => (float[k] y) {{ n0 = Shape(x) {steps} y = Slice(x, v0, n14) }}"
    )
    (path,) = lstmconv.convert(source, tmp_path / "m.tflite").files
    assert_same(LiteRt(path)(normal(60)), OnnxRuntime(source)(normal(60)))


def test_probes_reach_the_edges(tmp_path):
    def shapes(name):
        body = EXACT[name][0]
        graph = f"(float[t, 3] x, float[k, 3] z) => (float[1, 1, 4] y) {{ {body} }}"
        generator = InputGenerator(loaded(build(tmp_path, graph)))
        probes = map(generator.make, generator.specs(quantized=False))
        return {tuple(map(len, probe.calls[0])) for probe in probes}

    assert {(1, 7), (7, 1), (7, 7)} <= shapes("one against many")
    assert {0, 1} <= {x for x, _ in shapes("empty prefix")}
