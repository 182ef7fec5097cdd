"""A stream's calls, put together, give what onnxruntime gives for the whole sequence."""

import numpy as np
import pytest

import lstmconv
from lstmconv import UnsupportedError, UsageError
from tests.passes.stream.stacks import LSTM, WIDTH, Stack, assert_streams, streamed
from tests.support import (
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    fused_count,
    normal,
    onnx_file,
)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled
def test_random_stacks(seed, tmp_path):
    stack = Stack(seed)
    y = stack.random_layers("x")
    x = normal(1, WIDTH, 60 * stack.stride)
    source = stack.file(tmp_path / "m.onnx", y, x.shape if seed % 2 else (1, WIDTH, "T"))
    routes = [(LiteRt, "litert"), (Micro, "micro")]
    for k, calls in enumerate([1, 2, 5]):
        session, profile = routes[(seed // 2 + k) % 2]
        state = ["explicit", "carry"][(seed // 4 + k) % 2]
        frames = calls * stack.stride
        assert_streams(
            source, tmp_path / "s.tflite", frames, x, session, profile=profile, state=state
        )


def convolved(path, pads, shape=(1, WIDTH, "T"), head=False):
    stack = Stack()
    y = stack.cell(stack.node(f"Conv <pads = {pads}>", "x", stack.weight(WIDTH, WIDTH, 3)), LSTM)
    y = stack.node("Gather <axis = 2>", y, -1) if head else y
    return stack.file(path, y, shape, rank=3 - head)


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize(("pads", "delay"), [([2, 0], 0), ([1, 1], 1), ([0, 0], 2)])
def test_the_delay_is_the_look_ahead(pads, delay, frames, tmp_path):
    source = convolved(tmp_path / "m.onnx", pads)
    result = assert_streams(source, tmp_path / "s.onnx", frames, normal(1, WIDTH, 24), verify=True)
    assert (result.delay, result.verification.verdict) == (delay, "equivalent")
    joined = [check for check in result.verification.gates if "put together" in check.other]
    assert {check.reference_runtime for check in joined} == {"onnxruntime"}


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize("length", ["T", 12])
def test_a_head_answers_on_every_call(length, frames, tmp_path):
    x, target = normal(1, WIDTH, 12), tmp_path / "s.tflite"
    source = convolved(tmp_path / "m.onnx", [0, 0], (1, WIDTH, length), head=True)
    result = lstmconv.convert(source, target, stream=frames, state="carry")
    whole = OnnxRuntime(convolved(tmp_path / "any.onnx", [0, 0], head=True))
    answers = streamed(LiteRt(target), result, x, frames)
    for steps in range(4, 13, frames):
        assert_same([answers[steps // frames - 1]], whole(x[..., :steps]))
    assert result.delay == 0 and fused_count(target)


def test_a_head_behind_look_ahead_answers_late(tmp_path):
    source, x = convolved(tmp_path / "m.onnx", [1, 1], head=True), normal(1, WIDTH, 9)
    result = lstmconv.convert(source, tmp_path / "s.tflite", stream=1)
    flushed = np.pad(x, [(0, 0), (0, 0), (0, result.delay)])
    assert_same(streamed(LiteRt(result.files[0]), result, flushed, 1)[-1:], OnnxRuntime(source)(x))
    assert result.delay == 1 and "compared with the executor" in " ".join(result.verification.notes)


@pytest.mark.parametrize("length", ["T", 256])
@pytest.mark.parametrize("centred", [False, True])
def test_an_stft(centred, length, tmp_path):
    stack = Stack()
    x = stack.node('Pad <mode = "reflect">', "x", [0, 8, 0, 0, 8, 0]) if centred else "x"
    spectrum = stack.node("STFT", x, 4, np.hanning(16).astype("float32"))
    power = stack.node("ReduceSumSquare <keepdims = 0>", spectrum, [3])
    bands = stack.node("MatMul", stack.node("Log", power), stack.weight(9, WIDTH) / 4)
    y = stack.cell(stack.node("Transpose <perm = [0, 2, 1]>", bands), LSTM)
    source = stack.file(
        tmp_path / "m.onnx", stack.node("Transpose <perm = [0, 2, 1]>", y), (1, length, 1)
    )
    assert_streams(source, tmp_path / "s.tflite", 8, normal(1, 256, 1), axis=1)


def test_layers_across_frequency_keep_no_state(tmp_path):
    stack = Stack()
    rows = stack.node("Reshape", "x", [-1, WIDTH, 5])
    across = stack.cell(rows, LSTM, ', direction = "reverse"')
    y = stack.cell(stack.node("Transpose <perm = [2, 1, 0]>", stack.cell(across, LSTM)), LSTM)
    y = stack.node("Reshape", stack.node("Transpose <perm = [2, 1, 0]>", y), [1, -1, 5 * WIDTH])
    source = stack.file(tmp_path / "m.onnx", y, (1, 12, 5 * WIDTH))
    result = assert_streams(source, tmp_path / "s.tflite", 2, normal(1, 12, 5 * WIDTH), axis=1)
    assert [each.name for each in result.inputs] == ["x", "lstm2_h", "lstm2_c"]


def test_upsampling_and_a_running_mean(tmp_path):
    stack = Stack()
    resize = 'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
    y = stack.node(resize, stack.cell("x"), '""', np.float32([1, 1, 2]))
    counts = np.arange(1, 25, dtype="float32")
    y = stack.node("Div", stack.node("CumSum", y, 2), counts)
    source = stack.file(tmp_path / "m.onnx", y, (1, WIDTH, 12))
    assert_streams(source, tmp_path / "s.tflite", 3, normal(1, WIDTH, 12))


def test_state_ports_and_a_learned_start_are_kept_through_a_delay(tmp_path):
    source = onnx_file(
        tmp_path / "m.onnx",
        """(float[T, 1, 3] x, float[1, 1, 4] h0) => (float[?, 1, 1, 4] y, float[1, 1, 4] hn) {
            later = Slice(x, one, end, zero)
            y, hn = LSTM <hidden_size = 4> (later, w, r, "", "", h0, c0)
        }""",
        w=normal(1, 16, 3),
        r=normal(1, 16, 4),
        c0=normal(1, 1, 4),
        one=[1],
        end=[1 << 40],
        zero=[0],
    )
    result = lstmconv.convert(source, tmp_path / "s.onnx", stream=2)
    assert [each.name for each in result.inputs][:2] == ["x", "h0"] and result.delay == 1
    x = normal(8, 1, 3)
    found = np.concatenate(streamed(OnnxRuntime(result.files[0]), result, x, 2, 0))
    assert_same([found[1:]], OnnxRuntime(source)(x, np.zeros((1, 1, 4), "float32"))[:1])


def test_for_nnapi(tmp_path):
    source = convolved(tmp_path / "m.onnx", [1, 1])
    result = lstmconv.convert(source, tmp_path / "s.nnapi.json", stream=2)
    assert result.verification.verdict == "equivalent"


@pytest.mark.parametrize("state", ["explicit", "carry"])
@pytest.mark.parametrize(("precision", "profile"), [("int8", "micro"), ("int8", "litert")])
def test_calibration_takes_whole_clips(precision, profile, state, tmp_path):
    source, clips = convolved(tmp_path / "m.onnx", [1, 1], (1, WIDTH, 20)), normal(20, WIDTH, 20)
    options = {"quantize": precision, "profile": profile, "state": state, "float_io": True}
    result = lstmconv.convert(
        source, tmp_path / "s.tflite", stream=2, calibration={"x": clips}, **options
    )
    session, x = (Micro if profile == "micro" else LiteRt)(result.files[0]), normal(1, WIDTH, 20)
    found = np.concatenate(streamed(session, result, x, 2), 2)[..., 1:]
    expected = OnnxRuntime(source)(x)[0][..., :-1]
    assert np.std(found - expected) < np.std(expected) / 10
    assert result.verification.verdict == "within-bound"


@pytest.mark.parametrize("length", ["T", 12])
@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda s, x: s.cell(x, LSTM, ', direction = "reverse"'), "a backward LSTM layer"),
        (lambda s, x: s.node("ReduceMean", x, [2]), "a mean over all time"),
        (lambda s, x: s.node("Softmax <axis = 2>", x), "attention"),
        (lambda s, x: s.node("MatMul", s.node("Transpose <perm = [0, 2, 1]>", x), x), "attention"),
    ],
)
def test_what_needs_the_whole_sequence_is_refused_by_name(layer, words, length, tmp_path):
    stack = Stack()
    source = stack.file(tmp_path / "m.onnx", layer(stack, stack.cell("x")), (1, WIDTH, length))
    with pytest.raises(UnsupportedError, match=f"{words},? needs the whole sequence"):
        lstmconv.convert(source, tmp_path / "s.tflite", stream=1)


def test_the_hint_for_a_stride_works(command, tmp_path):
    stack = Stack()
    y = stack.node("MaxPool <kernel_shape = [2], strides = [2]>", "x")
    y = stack.node("Conv <strides = [3]>", y, stack.weight(WIDTH, WIDTH, 3))
    source = stack.file(tmp_path / "m.onnx", stack.cell(y))
    refused = command("convert", source, "s.tflite", "--stream", "8")
    assert refused.exit_code == 3 and "try   --stream 12" in refused.stderr
    assert command("convert", source, "s.tflite", "--stream", "12").exit_code == 0
    assert command("verify", source, "s.tflite", "--stream", "12").exit_code == 0


@pytest.mark.parametrize("options", [{"stream": 0}, {"stream": 1, "state": "reset"}])
def test_options_that_make_no_stream(options, tmp_path):
    with pytest.raises(UsageError):
        lstmconv.convert(convolved(tmp_path / "m.onnx", [1, 1]), tmp_path / "s.onnx", **options)


def test_a_stream_that_loses_its_history_does_not_pass(monkeypatch, tmp_path):
    from lstmconv.passes.stream.buffers import Buffers

    def keep(self, before, after):
        self._next[before] = before if after.rank == 3 else after

    monkeypatch.setattr(Buffers, "keep", keep)
    with pytest.raises(lstmconv.VerificationError, match="put together"):
        lstmconv.convert(convolved(tmp_path / "m.onnx", [2, 0]), tmp_path / "s.onnx", stream=1)


@pytest.mark.parametrize("precision", ["int8", "int16x8"])
def test_integer_history_in_onnx(precision, tmp_path):
    source, clips = convolved(tmp_path / "m.onnx", [1, 1]), normal(20, WIDTH, 12)
    options = {"stream": 2, "quantize": precision, "calibration": {"x": clips}}
    result = lstmconv.convert(source, tmp_path / "s.onnx", **options)
    assert result.verification.verdict == "within-bound"


def test_a_hint_names_no_input_that_the_stream_added(tmp_path):
    source = convolved(tmp_path / "m.onnx", [2, 0], ("B", WIDTH, "T"))
    with pytest.raises(UnsupportedError) as refusal:
        lstmconv.convert(source, tmp_path / "s.nnapi.json", stream=2)
    shapes = {"x": (1, WIDTH, 2)}
    assert f"shapes={shapes}," in refusal.value.problems[0].hint
    assert lstmconv.convert(source, tmp_path / "s.nnapi.json", stream=2, shapes=shapes).delay == 0


@pytest.mark.parametrize(("shape", "is_noted"), [((1, WIDTH, 2), True), ((2, WIDTH, 12), False)])
def test_fewer_steps_with_state_get_a_note(shape, is_noted, tmp_path):
    stack = Stack()
    rises = stack.node("Sub", *(stack.node("Slice", "x", [k], [11 + k], [2]) for k in (1, 0)))
    source = stack.file(tmp_path / "m.onnx", stack.cell(rises), (1, WIDTH, 12))
    result = lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": shape}, state="explicit")
    assert any("stream=2" in note for note in result.notes) == is_noted
