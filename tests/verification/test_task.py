"""`--labels` and `--max-drop`."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

import lstmconv
from tests.formats.test_recordings import saved, text, wav
from tests.support import FIXTURES, normal, onnx_file

X = normal(40, 3)
CLASSES = X.argmax(1)
THREE_WRONG = (CLASSES + (np.arange(40) < 3)) % 3
STEPS = X.reshape(8, 5, 3)
LOGIT = X[:, :1]
BINARY = (LOGIT > 0) ^ (np.arange(40) < 3)[:, None]


def plain(folder, shape, op="Identity"):
    return onnx_file(
        folder / "m.onnx", f"(float[{shape}] x) => (float[{shape}] y) {{ y = {op}(x) }}"
    )


KINDS = {
    "integers": ("1, 3", "Identity", X, THREE_WRONG, "accuracy", 37 / 40),
    "a dynamic batch": ("B, 3", "Softmax", X, THREE_WRONG, "accuracy", 37 / 40),
    "a fixed batch": ("5, 3", "Identity", STEPS, THREE_WRONG, "accuracy", 37 / 40),
    "one-hot": ("1, 3", "Identity", X, np.eye(3)[THREE_WRONG], "accuracy", 37 / 40),
    "names": ("1, 3", "Identity", X, np.array([*"abc"])[THREE_WRONG], "accuracy", 37 / 40),
    "a logit": ("1, 1", "Identity", LOGIT, BINARY, "accuracy", 37 / 40),
    "a sigmoid": ("B, 1", "Sigmoid", LOGIT, BINARY[:, 0], "accuracy", 37 / 40),
    "each step": ("1, 5, 3", "Identity", STEPS, THREE_WRONG.reshape(8, 5), "accuracy", 37 / 40),
    "the last step": ("1, 5, 3", "Identity", STEPS, CLASSES[4::5], "accuracy", 1),
    "one target": ("1, 1", "Identity", LOGIT, LOGIT[:, 0] + 0.5, "mae", 0.5),
    "several targets": ("B, 3", "Identity", X, X - [0, 0, 3], "mae", 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_label_gives_its_metric(kind, tmp_path):
    shape, op, x, labels, metric, value = KINDS[kind]
    source = plain(tmp_path, shape, op)
    task = lstmconv.verify(source, source, inputs={"x": x, "right": labels}, labels="right").task
    assert (task.metric, task.reference, task.other) == (metric, *[pytest.approx(value)] * 2)
    assert lstmconv.verify(source, source, inputs=x, labels=labels).task == task


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"labels": CLASSES + 1}, "classes are 0 to 2, and they go from 1 to 3"),
        ({"labels": CLASSES[1:]}, "39 labels for 40 samples"),
        ({"labels": np.array([*"aab"])[CLASSES]}, "3 classes, and they name 2"),
        ({"labels": X[:, 0]}, "3 values in an answer, and a label 1"),
        ({"labels": "y"}, "no array of labels named 'y'"),
        ({"labels": CLASSES, "max_drop": 1}, "max_drop='1%'"),
        ({"labels": CLASSES, "max_drop": "-1"}, "no number from 0 up"),
        ({"max_drop": 0.1}, "needs `labels`"),
    ],
)
def test_labels_that_do_not_fit_are_refused(options, why, tmp_path):
    source = plain(tmp_path, "1, 3")
    with pytest.raises(lstmconv.UsageError, match=why):
        lstmconv.verify(source, source, inputs=X, **options)


@pytest.fixture
def coarse(tmp_path):
    """The second model rounds so that 20 dB is missed, and some classes change."""
    graph = """(float[1, 3] x) => (float[1, 3] y) {
        q = QuantizeLinear(x, step, zero)  y = DequantizeLinear(q, step, zero) }"""
    other = onnx_file(tmp_path / "q.onnx", graph, step=np.float32(1), zero=np.int8(0))
    np.savez(tmp_path / "data.npz", x=X, right=CLASSES)
    return "verify", plain(tmp_path, "1, 3"), other, "--inputs", "data.npz", "--labels", "right"


AFTER = np.mean(X.round().argmax(1) == CLASSES)


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ([], 1),
        (["--max-drop", f"{100 - 100 * AFTER:g}%"], 0),
        (["--max-drop", 0.99 - AFTER], 1),
        (["--max-drop", "50%", "--min-snr", 20], 1),
        (["--max-drop", 0, "--min-snr", 1], 1),
        (["--max-drop", "50%", "--min-snr", 1], 0),
    ],
)
def test_the_task_replaces_only_the_default_bound(options, code, coarse, command):
    assert command(*coarse, *options).exit_code == code


def test_a_drop_shows_in_the_terminal_json_and_junit(coarse, command):
    result = command(*coarse, "--max-drop", "1%", "--junit", "r.xml", "--report", "r.html")
    line = f"accuracy of 'y' on 40 samples: 100.00% before, {AFTER:.2%} after (outside"
    assert line in result.stdout and "over 40 samples" in result.stdout
    assert line in ElementTree.parse("r.xml").find(".//testcase[@name='accuracy']/failure").text
    task = json.loads(command(*coarse, "--json").stdout)["task"]
    assert (task["metric"], task["reference"], task["other"]) == ("accuracy", 1, AFTER)


def test_a_wrong_function_fails_though_the_task_holds(tmp_path):
    source = plain(tmp_path, "1, 3")
    graph = """(float[1, 3] x) => (float[1, 3] y) { twice = Add(x, x)
        q = QuantizeLinear(twice, step, zero)  y = DequantizeLinear(q, step, zero) }"""
    other = onnx_file(tmp_path / "q.onnx", graph, step=np.float32(0.05), zero=np.int8(0))
    found = lstmconv.verify(source, other, inputs=X, labels=CLASSES, max_drop="50%")
    assert (found.diagnosis.kind, found.task.shortfall) == ("differs", 0)


def test_a_label_column_is_no_feature_and_a_regression_has_no_top_class(command, tmp_path):
    graph = "(float[1, 3] x) => (float[1, 2] y) { y = MatMul(x, w) }"
    source = onnx_file(tmp_path / "m.onnx", graph, w=np.eye(3, 2, dtype="float32"))
    saved(tmp_path / "t.csv", text(np.c_[X[:, :2] + 2, X], "p,q,a,b,c", "{:.7f}"))
    options = "--quantize", "int8", "--calibration", "t.csv", "--labels", "p,q", "--junit", "r.xml"
    result = command("convert", source, "m.tflite", *options, "--max-drop", "5%")
    assert "mean absolute error of 'y' on 8 samples: 2 before" in result.stdout
    assert result.exit_code == 0 and "top class" not in result.stdout
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == "0"


def test_a_running_sum_is_judged_at_the_end_of_each_file(tmp_path):
    graph = """(float[1, 1] x, float[1, 1] sum) => (float[1, 1] y, float[1, 1] sum_out) {
        sum_out = Add(x, sum)  y = Sigmoid(sum_out) }"""
    source, clip = onnx_file(tmp_path / "m.onnx", graph), np.float32([-0.25, -0.25, 0.75])
    for k in range(5):
        wav(tmp_path / "data" / "up" / f"{k}.wav", clip)
        wav(tmp_path / "data" / "down" / f"{k}.wav", -clip)
    task = lstmconv.verify(source, source, inputs=tmp_path / "data", labels="folder").task
    assert (task.reference, task.samples, task.answers.classes) == (1, 10, ("down", "up"))
    options = {"quantize": "int8", "calibration": tmp_path / "data", "labels": "folder"}
    task = lstmconv.convert(source, format="tflite", **options).verification.task
    assert (task.other, task.samples) == (1, 2)


@pytest.mark.parametrize("options", [{}, {"stream": 4}, {"shapes": {"x": ("batch", 24, 3)}}])
def test_a_trained_classifier_keeps_its_accuracy(options):
    source = FIXTURES / "gestures.onnx"
    with np.load(FIXTURES / "gestures_test.npz") as data:
        x, labels = (array[:12] for array in data.values())
    right = np.equal([lstmconv.run(source, each)["logits"].argmax() for each in x], labels)
    result = lstmconv.convert(
        source, format="tflite", inputs=x, labels=labels, max_drop=0, **options
    )
    task = result.verification.task
    assert (task.reference, task.other, task.samples) == (right.mean(), right.mean(), 12)


def test_a_stream_is_judged_on_each_row_of_a_table(tmp_path):
    graph = """(float[T, 1, 3] x) => (float[T, 1, 1, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(1, 8, 3), r=normal(1, 8, 2))
    labels = lstmconv.run(source, X)["y"].argmax(-1).ravel() ^ (np.arange(40) < 9)
    table = saved(tmp_path / "t.csv", text(np.c_[X, labels], "a,b,c,right", "{:.7f}"))
    result = lstmconv.convert(source, format="onnx", stream=3, inputs=table, labels="right")
    assert result.verification.task.other == 30 / 39


def test_a_time_major_batch_is_judged_sample_by_sample(tmp_path):
    graph = "(float[T, B, 3] x) => (float[T, 1, B, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(1, 8, 3), r=normal(1, 8, 2))
    labels = lstmconv.run(source, STEPS)["y"].argmax(-1)[:, 0].T
    for each in (labels, labels[:, -1]):
        task = lstmconv.verify(source, source, inputs=STEPS, labels=each).task
        assert (task.reference, task.samples) == (1, 5)


def test_leftover_state_of_a_fused_layer_does_not_reach_the_next_sample():
    source = FIXTURES / "keras2_long_memory.tflite"
    (port,) = lstmconv.load(source).inputs
    x = normal(4, *port.shape)
    labels = np.concatenate([next(iter(lstmconv.run(source, each).values())) for each in x])
    assert lstmconv.verify(source, source, inputs=x, labels=labels).task.reference < 1e-5


def test_a_quantized_stream_is_gated_on_its_held_out_clips():
    with np.load(FIXTURES / "gestures_test.npz") as data:
        samples = {name: array[:30] for name, array in data.items()}
    options = {"quantize": "int8", "calibration": samples, "labels": "label", "max_drop": "20%"}
    result = lstmconv.convert(FIXTURES / "gestures.onnx", format="tflite", stream=12, **options)
    assert result.verification.task.samples == 6
    assert {check.bound for check in result.verification.gates} == {"the task's metric"}
