import numpy as np
import pytest
import tflite

import lstmconv
from tests.support import (
    FIXTURES,
    LiteRt,
    assert_same,
    converted,
    fused_count,
    normal,
    onnx_file,
    operators,
    runtime,
)

BRANCH = """(float[n, 3] x, int64 rate) => (float[n, 3] y) {
    high = Equal(rate, expected)
    y = If(high) <
        then_branch = a () => (float[n, 3] t) { t = Tanh(x) },
        else_branch = b () => (float[n, 3] e) { s = Shape(x) v = Expand(one, s) e = Sub(v, x) }
    >
}"""
UNTIL_LARGE = """(float[2] x) => (float[2] y, int64 count) {
    y, count = Loop(most, yes, x, zero) <body = b (int64 i, bool go, float[2] v, int64 n)
        => (bool again, float[2] w, int64 m) {
            w = Add(v, v) m = Add(n, unit) top = ReduceMax<keepdims=0>(w) again = Less(top, bound)
        }>
}"""
SCAN = """(float[b, t, 3] x, float[b, 3] start) => (float[b, 3] total, float[b, t, 3] sums) {
    total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
        scan_output_axes = [1], scan_input_directions = [1],
        body = b (float[b, 3] s, float[b, 3] row) => (float[b, 3] r, float[b, 3] out) {
            r = Add(s, row) out = Tanh(r)
        }>
}"""


@pytest.fixture
def branching(tmp_path):
    return onnx_file(tmp_path / "if.onnx", BRANCH, expected=np.int64(16000), one=np.float32(1))


def agree(source, tmp_path, *calls):
    there = converted(source, tmp_path / "there.tflite")
    paths = [
        there,
        converted(there, tmp_path / "back.onnx"),
        converted(source, tmp_path / "same.onnx"),
    ]
    reference, model = runtime(source), lstmconv.load(source)
    for call in map(runtime, paths):
        for arrays in calls:
            expected = reference(*arrays)
            assert_same(call(*arrays), expected)
            feeds = {info.name: array for info, array in zip(model.inputs, arrays)}
            assert_same(lstmconv.run(model, feeds).values(), expected)
    return operators(there)


def test_a_branch_on_data_is_kept(branching, tmp_path):
    calls = [(normal(rows, 3), np.array(rate)) for rows in (2, 4) for rate in (8000, 16000)]
    assert "IF" in agree(branching, tmp_path, *calls)


def test_a_branch_that_set_decides_folds_away(branching, tmp_path):
    assert operators(converted(branching, tmp_path / "m.onnx", constants={"rate": 16000})) == [
        "Tanh"
    ]


def test_a_target_without_branches_gives_the_option_to_use(branching, tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match=r"constants={'rate': 16000}") as caught:
        converted(branching, tmp_path / "m.tflite", profile="ethos-u")
    assert "shapes={'x': (1, 3)}" in str(caught.value)


@pytest.fixture
def two_rates(tmp_path):
    """A network for each sample rate, as in Silero VAD."""

    def network(name):
        return f"""{name} () => (float[t, 1, b, 5] {name}y) {{
            {name}f = Conv<strides=[32]>(x, F) {name}s = Transpose<perm=[2,0,1]>({name}f)
            {name}y = LSTM<hidden_size=5>({name}s, W, R) }}"""

    graph = f"""(float[b, 1, n] x, int64 rate) => (float[t, 1, b, 5] y) {{
        high = Equal(rate, expected)
        y = If(high) <then_branch = {network("p")}, else_branch = {network("q")}>
    }}"""
    weights = {"F": normal(4, 1, 100, scale=0.1), "W": normal(1, 20, 4), "R": normal(1, 20, 5)}
    return onnx_file(tmp_path / "rates.onnx", graph, expected=np.int64(16000), **weights)


def test_probes_are_long_enough_for_the_windows_inside_branches(two_rates, tmp_path):
    verification = lstmconv.convert(two_rates, tmp_path / "m.tflite").verification
    assert (verification.verdict, verification.notes) == ("equivalent", ())


def test_state_inside_a_branch_is_not_ignored_in_silence(two_rates, tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match=r"constants={'rate': 16000}"):
        converted(two_rates, tmp_path / "m.tflite", state="explicit")


def test_a_loop_that_ends_on_its_data(tmp_path):
    numbers = {"most": np.int64(9), "zero": np.int64(0), "unit": np.int64(1)}
    source = onnx_file(
        tmp_path / "while.onnx", UNTIL_LARGE, yes=True, bound=np.float32(50), **numbers
    )
    assert "WHILE" in agree(source, tmp_path, [np.float32([1, 7])], [np.float32([-1, -2])])


def test_a_backward_scan_at_dynamic_sizes(tmp_path):
    calls = [
        (normal(batch, steps, 3), normal(batch, 3)) for batch, steps in [(2, 5), (1, 1), (3, 8)]
    ]
    assert "WHILE" in agree(onnx_file(tmp_path / "scan.onnx", SCAN), tmp_path, *calls)


@pytest.mark.parametrize("name", ["keras2_masked.onnx", "keras2_masked.tflite"])
def test_keras_masking(name, tmp_path):
    source = FIXTURES / name
    rows = [[3, 9, 0, 4, 1, 0, 0], [0, 0, 5, 5, 8, 2, 49], [0] * 7]
    dtype = lstmconv.load(source).inputs[0].dtype
    assert agree(source, tmp_path, *([np.array([row], dtype)] for row in rows))


def test_packed_sequences_stay_fused(tmp_path):
    calls = [(normal(len(n), max(n), 6), np.int64(n)) for n in ([3, 7, 1], [9, 9, 2, 4], [2])]
    names = agree(FIXTURES / "pytorch_packed.onnx", tmp_path, *calls)
    assert names.count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 2


def test_flex_tensor_lists_become_a_file_that_litert_runs(tmp_path):
    keras = np.load(FIXTURES / "keras3_dynamic_batch.npz")
    result = lstmconv.convert(FIXTURES / "keras3_dynamic_batch.tflite", tmp_path / "m.tflite")
    assert_same(LiteRt(result.files[0])(keras["x"]), [keras["y"]])
    assert fused_count(result.files[0]) == 1
    assert any("LiteRT" in note for note in result.verification.notes)


def test_unrolling_a_dynamic_length_is_refused_with_the_shape_to_give(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match=r"shapes={'image': \(1, 1, 16, 100\)}"):
        converted(FIXTURES / "pytorch_crnn.onnx", tmp_path / "m.onnx", lstm="unrolled")


def test_a_loop_does_not_grow_with_the_length(tmp_path):
    sizes = [
        converted(
            FIXTURES / "pytorch_crnn.onnx",
            tmp_path / "m.tflite",
            lstm="loop",
            shapes={"image": (1, 1, 16, width)},
        )
        .stat()
        .st_size
        for width in (4000, 40000)
    ]
    assert sizes[1] < 1.05 * sizes[0]


@pytest.mark.parametrize("width", [None, 3200, 3250])
def test_a_long_loop_stacks_in_blocks_and_still_comes_back_fused(width, tmp_path):
    source, shapes = FIXTURES / "pytorch_crnn.onnx", width and {"image": (1, 1, 16, width)}
    looped = converted(source, tmp_path / "loop.tflite", lstm="loop", shapes=shapes)
    assert tflite.Model.GetRootAs(looped.read_bytes()).SubgraphsLength() == 1 + 4 * 4
    back = converted(looped, tmp_path / "back.tflite")
    assert operators(back).count("BIDIRECTIONAL_SEQUENCE_LSTM") == 2
    for size in [width] if width else [4, 96, 98, 250]:
        x = normal(1, 1, 16, size)
        for path in (looped, back):
            assert_same(LiteRt(path)(x), runtime(source)(x))


@pytest.mark.parametrize("target", ["o.tflite", "o.onnx", "o.nnapi.json"])
def test_step_before_the_first_is_the_last(target, tmp_path):
    text = """(float[4, 2] x) => (float[4, 2] y) {
        y = Loop(trips, go) <body = body (int64 t, bool on) => (bool still, float[2] row) {
            still = Identity(on)  before = Sub(t, one)  row = Gather(x, before)
        }>
    }"""
    numbers = {"trips": np.array(4), "go": np.array(True), "one": np.array(1)}
    source, x = onnx_file(tmp_path / "m.onnx", text, **numbers), normal(4, 2)
    (path,) = lstmconv.convert(source, tmp_path / target).files[:1]
    assert_same(lstmconv.run(path, x).values(), [np.roll(x, 1, 0)])
