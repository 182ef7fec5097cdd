"""State between calls, which is where converters fail in silence."""

import numpy as np
import pytest

import lstmconv
from tests.support import (
    FIXTURES,
    LiteRt,
    OnnxRuntime,
    assert_same,
    converted,
    fused_count,
    normal,
    onnx_file,
    operators,
    runtime,
)

CLASSIFIER = FIXTURES / "pytorch_last_step.onnx"
STREAMING = FIXTURES / "pytorch_streaming.onnx"
KERAS_FUSED = FIXTURES / "keras2_bidirectional.tflite"


def inputs_for(path, seed=0, size=2):
    shapes = (
        [size if isinstance(n, str) else n for n in i.shape] for i in lstmconv.load(path).inputs
    )
    return [normal(*shape, seed=seed + k) for k, shape in enumerate(shapes)]


def streamed(call, frames, state):
    """The first output of each call, with all the others fed back."""
    results = []
    for frame in frames:
        y, *state = call(frame, *state)
        results.append(y)
    return results


def test_a_classifier_is_a_handful_of_operators(tmp_path):
    assert operators(converted(CLASSIFIER, tmp_path / "m.tflite")) == [
        "CAST", "CAST", "UNIDIRECTIONAL_SEQUENCE_LSTM", "STRIDED_SLICE", "FULLY_CONNECTED",
    ]  # fmt: skip


@pytest.mark.parametrize("delegate", [True, False])
@pytest.mark.parametrize(
    "name", ["last_step", "streaming", "bidirectional_dynamic", "learned_state"]
)
def test_a_stateless_source_is_fused_and_right_on_every_call_and_size(name, delegate, tmp_path):
    source = FIXTURES / f"pytorch_{name}.onnx"
    target = converted(source, tmp_path / "m.tflite")
    assert fused_count(target)
    ours, theirs = LiteRt(target, delegate), OnnxRuntime(source)
    for seed, size in enumerate([2, 2, 5, 1, 9, 9]):
        arrays = inputs_for(source, seed, size)
        assert_same(ours(*arrays), theirs(*arrays))


@pytest.mark.parametrize("delegate", [True, False])
def test_variables_grow_safely_behind_a_shape_computed_at_run_time(delegate, tmp_path):
    graph = """(float[t, b, 4] x) => (float[u, 1, b, 5] y, float[1, b, 5] c) {
        s = Shape(x) halved = Div(s, by) shape = Mul(halved, times) frames = Reshape(x, shape)
        _, h0, c0 = LSTM<hidden_size=5>(frames, W, R)
        h1 = Tanh(h0) c1 = Tanh(c0)
        y, , c = LSTM<hidden_size=5>(frames, W, R, , , h1, c1)
    }"""
    weights = {"W": normal(1, 20, 8), "R": normal(1, 20, 5)}
    sizes = {"by": np.int64([2, 1, 1]), "times": np.int64([1, 1, 2])}
    source = onnx_file(tmp_path / "source.onnx", graph, **weights, **sizes)
    ours, theirs = LiteRt(converted(source, tmp_path / "m.tflite"), delegate), OnnxRuntime(source)
    for x in (normal(4, 1, 4), normal(6, 300, 4), normal(6, 300, 4, seed=1), normal(2, 2, 4)):
        assert_same(ours(x), theirs(x), 1e-4)


def test_variables_grow_safely_behind_a_size_used_as_a_number(tmp_path):
    graph = """(float[t, b, 4] x) => (float[t, 1, b, 5] y) {
        n = Size(x) count = Cast<to=1>(n) scaled = Div(x, count)
        y = LSTM<hidden_size=5>(scaled, W, R, B)
    }"""
    source = onnx_file(
        tmp_path / "m.onnx", graph, W=normal(1, 20, 4), R=normal(1, 20, 5), B=normal(1, 40)
    )
    x = normal(6, 30, 4, scale=500)
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(x), OnnxRuntime(source)(x))


def test_carry_turns_a_streaming_model_into_googles_plain_form(tmp_path):
    target = converted(STREAMING, tmp_path / "m.tflite", state="carry")
    assert not {"CAST", "VAR_HANDLE"} & set(operators(target))
    x, *state = inputs_for(STREAMING)
    frames, call = [normal(*x.shape, seed=k) for k in range(5)], LiteRt(target)
    expected = streamed(OnnxRuntime(STREAMING), frames, map(np.zeros_like, state))
    assert_same([call(frame)[0] for frame in frames], expected)


def test_reset_takes_the_state_inputs_and_outputs_away(tmp_path):
    x, *state = inputs_for(STREAMING)
    call = LiteRt(converted(STREAMING, tmp_path / "m.tflite", state="reset"))
    for _ in range(2):
        assert_same(call(x), OnnxRuntime(STREAMING)(x, *map(np.zeros_like, state))[:1])


def test_a_learned_initial_state_is_carried_from_its_own_values(tmp_path):
    source, x = FIXTURES / "pytorch_learned_state.onnx", normal(2, 7, 6)
    options = {"shapes": {"x": x.shape}}
    carrying = LiteRt(converted(source, tmp_path / "m.tflite", state="carry", **options))
    explicit = OnnxRuntime(converted(source, tmp_path / "m.onnx", state="explicit", **options))
    starts = [np.broadcast_to(np.float32(s.initial), (2, 12)) for s in lstmconv.load(source).state]
    expected = streamed(explicit, [x, x], starts)
    assert_same(expected[:1], OnnxRuntime(source)(x))
    assert_same([carrying(x)[0], carrying(x)[0]], expected)


@pytest.mark.parametrize(("name", "is_noted"), [("learned_state", True), ("last_step", False)])
def test_explicit_state_that_is_not_zeros_at_first_gets_a_note(name, is_noted, tmp_path):
    source = FIXTURES / f"pytorch_{name}.onnx"
    result = lstmconv.convert(source, tmp_path / "m.onnx", state="explicit", verify=False)
    assert ("must not get zeros for 'lstm0_h', 'lstm0_c'" in " ".join(result.notes)) == is_noted


@pytest.mark.parametrize("source", [KERAS_FUSED, FIXTURES / "keras2_stateful.tflite"])
@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_hidden_state_made_explicit_continues_as_the_source_does(source, name, tmp_path):
    result = lstmconv.convert(source, tmp_path / name, state="explicit", verify=False)
    assert [each.name for each in result.inputs[1:3]] == ["lstm0_h", "lstm0_c"]
    assert [each.name for each in result.outputs[1:]] == [
        f"{i.name}_out" for i in result.inputs[1:]
    ]
    frames, call = [inputs_for(source, seed)[0] for seed in range(3)], LiteRt(source)
    zeros = [np.zeros(each.shape, "float32") for each in result.inputs[1:]]
    assert_same(streamed(runtime(result.files[0]), frames, zeros), [call(x)[0] for x in frames])


@pytest.mark.parametrize(
    ("source", "name", "mode"),
    [
        (KERAS_FUSED, "m.tflite", "carry"),
        (KERAS_FUSED, "m.onnx", "reset"),
        (FIXTURES / "keras2_stateful.tflite", "m.onnx", "explicit"),
    ],
)
def test_auto_says_which_mode_it_chose(source, name, mode, tmp_path):
    result = lstmconv.convert(source, tmp_path / name)
    assert any(f"(state='{mode}')" in note for note in result.notes)
    assert result.verification.verdict == "equivalent"


@pytest.mark.parametrize(
    "source", [FIXTURES / "gestures.onnx", FIXTURES / "keras3_last_step.tflite"]
)
def test_one_step_and_explicit_state_make_a_streaming_model(source, tmp_path):
    (x,) = inputs_for(source)
    shapes = {lstmconv.load(source).inputs[0].name: (1, 1, x.shape[2])}
    result = lstmconv.convert(source, tmp_path / "m.tflite", state="explicit", shapes=shapes)
    zeros = [np.zeros(each.shape, "float32") for each in result.inputs[1:]]
    steps = streamed(LiteRt(result.files[0]), np.split(x, x.shape[1], 1), zeros)
    assert_same(steps[-1:], runtime(source)(x))


def test_a_named_pair_is_carried_in_a_resource_variable(tmp_path):
    graph = "(float[2] x, float[2] sum) => (float[2] y, float[2] new) {new=Add(x, sum) y=Neg(new)}"
    source = onnx_file(tmp_path / "source.onnx", graph)
    result = lstmconv.convert(
        source, tmp_path / "m.tflite", state="carry", state_pairs={"sum": "new"}
    )
    call = LiteRt(result.files[0])
    assert [call([1, 2])[0].tolist() for _ in range(3)] == [[-1, -2], [-2, -4], [-3, -6]]


def test_a_carried_state_can_be_both_inputs_of_an_operator(tmp_path):
    graph = "(float[2] x, float[2] s) => (float[2] y, float[2] new) { new = Neg(x) y = Mul(s, s) }"
    source = onnx_file(tmp_path / "source.onnx", graph)
    call = LiteRt(converted(source, tmp_path / "m.tflite", state="carry", state_pairs={"s": "new"}))
    assert [call([n, 2])[0].tolist() for n in (3, 5)] == [[0, 0], [9, 4]]


def test_carry_is_refused_where_a_format_keeps_no_state(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="state='explicit'"):
        converted(STREAMING, tmp_path / "m.onnx", state="carry")
