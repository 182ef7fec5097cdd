"""`--expected` holds the source and the target to what the framework gave."""

import json

import numpy as np
import pytest

import lstmconv
from tests.support import FIXTURES, OnnxRuntime, normal, onnx_file

GESTURES, DENOISER = FIXTURES / "gestures.onnx", FIXTURES / "denoiser.onnx"
CLIPS = normal(12, 24, 3)


def network(path):
    """onnxruntime stands in for the framework, on a file that is known to be right."""
    call = OnnxRuntime(path)
    return lambda *arrays: call(*arrays)


def logits():
    return np.concatenate([network(GESTURES)(clip[None])[0] for clip in CLIPS])


def gru(path, attributes="linear_before_reset=1", bias=1):
    graph = f"""(float[6,1,3] x) => (float[6,1,1,4] y, float[1,1,4] h)
        {{ y, h = GRU<hidden_size=4, {attributes}>(x, W, R, B) }}"""
    return onnx_file(path, graph, W=normal(1, 12, 3), R=normal(1, 12, 4), B=bias * normal(1, 24))


def held(result):
    checks = result.verification.checks
    return [(each.other_runtime, each.calls) for each in checks if each.purpose == "expected"]


def failure(source, **options):
    with pytest.raises(lstmconv.VerificationError) as caught:
        lstmconv.convert(source, format="tflite", **options)
    return caught.value.verification.diagnosis


@pytest.mark.parametrize(
    "form", [np.asarray, list, lambda y: {"logits": y[:, None]}, lambda y: {"scores": y}]
)
def test_both_models_are_held_to_the_outputs_in_any_form(form):
    result = lstmconv.convert(GESTURES, format="tflite", inputs=CLIPS, expected=form(logits()))
    assert held(result) == [("onnxruntime", 12), ("LiteRT", 12)]
    assert result.verification.verdict == "equivalent"


def test_one_wrong_sample_fails_the_command_and_blames_the_source(command):
    wrong = logits()
    wrong[7, 2] += 0.01
    np.savez("x.npz", CLIPS), np.savez("y.npz", wrong)
    arguments = "--inputs", "x.npz", "--expected", "y.npz", "--json"
    result = command("convert", GESTURES, "m.tflite", *arguments)
    diagnosis = json.loads(result.stdout)["diagnosis"]
    assert (result.exit_code, diagnosis["kind"], diagnosis["call"]) == (1, "source-differs", 7)
    assert command("verify", GESTURES, GESTURES, *arguments).exit_code == 1


def test_one_call_has_one_result():
    result = lstmconv.convert(GESTURES, format="tflite", inputs=CLIPS[:1], expected=logits()[:1])
    assert held(result) == [("onnxruntime", 1), ("LiteRT", 1)]


def test_a_function_is_called_on_the_probes_too():
    calls, call = [], network(GESTURES)
    result = lstmconv.convert(
        GESTURES, format="tflite", inputs=CLIPS, expected=lambda x: calls.append(x) or call(x)
    )
    assert len(calls) > 2 * len(CLIPS) and result.verification.verdict == "equivalent"


@pytest.mark.parametrize("pick", [lambda y, h: y, lambda y, h: {"h": h}, lambda y, h: (y, (h,))])
def test_a_function_may_give_some_of_the_outputs(pick, tmp_path):
    call = network(source := gru(tmp_path / "m.onnx"))
    assert held(lstmconv.convert(source, format="tflite", expected=lambda x: pick(*call(x))))


@pytest.mark.parametrize(
    ("exported", "trained", "bias", "cause"),
    [
        ("linear_before_reset=0", "linear_before_reset=1", 1, "reset gate"),
        ("linear_before_reset=0", "linear_before_reset=1", 0, "reset gate after"),
        ("linear_before_reset=1", "linear_before_reset=0", 1, "reset gate before"),
        ("linear_before_reset=1", 'linear_before_reset=1, direction="reverse"', 1, "direction"),
        ("linear_before_reset=0", 'activations=["HardSigmoid", "Tanh"]', 1, "hard_sigmoid(0.2"),
    ],
)
def test_a_faulty_export_is_blamed_with_its_cause(exported, trained, bias, cause, tmp_path):
    right = network(gru(tmp_path / "right.onnx", trained, bias))
    found = failure(gru(tmp_path / "m.onnx", exported, bias), expected=right)
    assert (found.kind, found.layer, cause in found.cause) == ("source-differs", "gru0", True)


def test_a_quantized_target_is_held_to_its_own_bound():
    options = {"quantize": "dynamic", "inputs": CLIPS, "expected": logits()}
    result = lstmconv.convert(GESTURES, format="tflite", **options)
    assert (result.verification.verdict, len(held(result))) == ("within-bound", 2)


@pytest.mark.parametrize("options", [{"stream": 2}, {"state": "carry"}, {"state": "explicit"}])
def test_outputs_are_those_of_the_network_before_its_state_was_changed(options):
    x = normal(1, 100, 16)
    (y,) = network(DENOISER)(x)
    assert held(lstmconv.convert(DENOISER, format="tflite", inputs=x, expected=y, **options))
    assert failure(DENOISER, inputs=x, expected=y + 0.01, **options).kind == "source-differs"


def test_an_output_of_another_shape_is_a_difference():
    assert "has shape" in failure(GESTURES, inputs=CLIPS[:1], expected=normal(1, 7)).summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected": CLIPS}, "needs the inputs"),
        ({"inputs": CLIPS, "expected": normal(5, 6)}, "5 calls, and the inputs make 12"),
        ({"inputs": CLIPS, "expected": {"a": CLIPS, "b": CLIPS}}, "'logits'"),
        ({"expected": lambda x, state: x}, "TypeError"),
        ({"expected": lambda x: (x, x)}, "returns 2 arrays"),
        ({"expected": lambda x: object()}, "no array of real numbers"),
    ],
)
def test_what_does_not_fit_is_a_usage_error(options, message):
    with pytest.raises(lstmconv.UsageError, match=message):
        lstmconv.convert(GESTURES, format="tflite", **options)


def two_outputs(folder):
    text = "(float[2] x) => (float[2] a, float[2] b) { a = Neg(x) b = Abs(x) }"
    return onnx_file(folder / "m.onnx", text)


def test_an_output_that_only_some_samples_have_is_compared(tmp_path):
    x = normal(2)
    expected = [{"a": -x, "b": abs(x) + 1}, {"a": -x}]
    assert failure(two_outputs(tmp_path), inputs=[x, x], expected=expected).output == "b"


def test_a_name_that_no_output_has_is_noted(tmp_path):
    source = two_outputs(tmp_path)
    result = lstmconv.convert(source, format="tflite", expected=lambda x: {"a": -x, "bb": x})
    assert any("'bb'" in note for note in (*result.notes, *result.verification.notes))


def test_the_function_may_not_fail_on_the_given_inputs(tmp_path):
    def negated(x):
        assert x[0] != 77
        return -x

    x = np.array([77, 1], "f")
    with pytest.raises(lstmconv.UsageError, match="AssertionError"):
        lstmconv.convert(two_outputs(tmp_path), format="onnx", inputs=x, expected=negated)
