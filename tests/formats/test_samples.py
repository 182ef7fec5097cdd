"""Data as users have it, for `--inputs` and `--calibration` alike."""

import json
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv import limits
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.samples import read_samples
from tests.cli.test_habits import paste
from tests.support import loaded, normal, onnx_file

SAMPLES = normal(12, 5, 1, 3)
RAGGED = [normal(3 + k % 4, 1, 3, seed=k) for k in range(12)]
WEIGHTS = {"w": normal(1, 8, 3), "r": normal(1, 8, 2)}


@pytest.fixture
def model(tmp_path):
    text = "(float[T, 1, 3] x) => (float[T, 1, 1, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"
    return onnx_file(tmp_path / "m.onnx", text, **WEIGHTS)


@pytest.fixture
def two_inputs(tmp_path):
    text = """(float[T, 1, 3] x, float[1] gain) => (float[T, 1, 1, 2] y) {
        scaled = Mul(x, gain)  y = LSTM<hidden_size = 2>(scaled, w, r)
    }"""
    return onnx_file(tmp_path / "two.onnx", text, **WEIGHTS)


def archive(*listed, **named):
    def write(folder):
        np.savez(folder / "data.npz", *listed, **named)
        return folder / "data.npz"

    return write


def files(suffix, save):
    def write(folder):
        (folder / "data").mkdir()
        (folder / "data" / ".DS_Store").write_text("")
        for k, sample in enumerate(RAGGED):
            save(folder / "data" / f"frame_{k}{suffix}", sample)
        return folder / "data"

    return write


def data_sets(name):
    def write(folder):
        for k, sample in enumerate(RAGGED):
            (part := folder / f"test_data_set_{k}").mkdir()
            onnx.save_tensor(onnx.numpy_helper.from_array(sample, name), part / "input_0.pb")
            onnx.save_tensor(onnx.numpy_helper.from_array(sample[0], "y"), part / "output_0.pb")
        return folder

    return write


def reusing_one_buffer():
    buffer = np.empty_like(SAMPLES[0])
    for buffer[:] in SAMPLES:
        yield [buffer]


class Tensor:
    """As a framework's."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array


FILES = {
    "no key": (archive(SAMPLES), SAMPLES),
    "another key": (archive(windows=SAMPLES), SAMPLES),
    "extra keys": (archive(x=SAMPLES, labels=np.arange(12)), SAMPLES),
    "labels beside samples": (archive(SAMPLES, np.arange(12)), SAMPLES),
    "labels and another key": (archive(X=SAMPLES, y=np.arange(12)), SAMPLES),
    "text and objects": (archive(x=SAMPLES, names=["a"], about={"rate": 1}), SAMPLES),
    "one sample without its batch axis": (archive(SAMPLES[0, :, 0]), SAMPLES[:1]),
    "no batch axis": (archive(SAMPLES[:, :, 0]), SAMPLES),
    "big-endian columns": (archive(np.asfortranarray(SAMPLES, ">f4")), SAMPLES),
    "an array for each sample": (archive(*RAGGED), RAGGED),
    "a folder of .npy": (files(".npy", np.save), RAGGED),
    "a folder without batch axes": (files(".npy", lambda p, x: np.save(p, x[:, 0])), RAGGED),
    "a folder of .npz": (files(".npz", lambda p, x: np.savez(p, x=x, label=1)), RAGGED),
    "ONNX's test data": (data_sets("x"), RAGGED),
    "ONNX's test data without names": (data_sets(None), RAGGED),
}
OBJECTS = {
    "a list": (lambda: list(RAGGED), RAGGED),
    "nested lists": (SAMPLES.tolist, SAMPLES),
    "a list of lists": (lambda: [[x] for x in SAMPLES], SAMPLES),
    "a list of dicts": (lambda: [{"x": x} for x in RAGGED], RAGGED),
    "an array of objects": (lambda: np.array(RAGGED, object), RAGGED),
    "a generator": (lambda: (x for x in RAGGED), RAGGED),
    "TensorFlow's generator function": (lambda: reusing_one_buffer, SAMPLES),
    "a function that gives a dict": (lambda: lambda: {"x": SAMPLES}, SAMPLES),
    "with ragged labels": (lambda: ({"x": x, "words": [[1], [2, 3]]} for x in RAGGED), RAGGED),
    "with a signature": (lambda: (("serving_default", {"x": x}) for x in RAGGED), RAGGED),
    "a framework's tensor": (lambda: Tensor(SAMPLES), SAMPLES),
    "a framework's tensors": (lambda: ((Tensor(x),) for x in RAGGED), RAGGED),
}


def assert_holds(given, model, expected):
    batches = read_samples(given, loaded(model), (), Diagnostics())
    np.testing.assert_equal([call for batch in batches for call in batch["x"]], list(expected))


@pytest.mark.parametrize("form", FILES)
def test_files_give_their_samples_in_order(form, model, tmp_path):
    write, expected = FILES[form]
    assert_holds(write(tmp_path), model, expected)


@pytest.mark.parametrize("form", OBJECTS)
def test_objects_give_their_samples_in_order(form, model):
    make, expected = OBJECTS[form]
    assert_holds(make(), model, expected)


@pytest.mark.parametrize(
    "form", ["no batch axis", "extra keys", "a folder of .npz", "ONNX's test data"]
)
def test_command_calibrates_and_verifies_on_files(form, model, command, tmp_path):
    data = FILES[form][0](tmp_path)
    options = "--quantize", "int8", "--calibration", data, "--inputs", data, "--json"
    result = command("convert", model, "m.tflite", *options)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (0, "within-bound")
    assert max(check["calls"] for check in report["checks"]) >= 12
    ignored = [note["text"] for note in report["diagnostics"] if note["code"] == "data-ignored"]
    assert len(ignored) == (form in ("extra keys", "a folder of .npz"))


def test_generator_serves_a_whole_conversion(model, tmp_path):
    result = lstmconv.convert(
        model, tmp_path / "m.tflite", quantize="int8", calibration=(x for x in RAGGED * 2)
    )
    assert result.verification.verdict == "within-bound"
    assert lstmconv.verify(model, model, inputs=reusing_one_buffer).gates[0].calls == 12


def test_stream_calibrates_on_clips_of_different_lengths(model, tmp_path):
    options = {"stream": 1, "quantize": "int8", "calibration": RAGGED * 2, "inputs": RAGGED[:3]}
    result = lstmconv.convert(model, tmp_path / "m.tflite", **options)
    assert result.verification.verdict == "within-bound"


def test_lists_follow_the_order_of_the_inputs(two_inputs):
    samples = ([x, np.float32([k])] for k, x in enumerate(SAMPLES))
    (batch,) = read_samples(samples, loaded(two_inputs), (), Diagnostics())
    np.testing.assert_equal(batch, {"x": SAMPLES, "gain": np.arange(12.0)[:, None]})


@pytest.mark.parametrize("form", [list, iter])
def test_a_missing_axis_is_the_batch_and_not_time(form, tmp_path):
    text = "(float[T, B, 3] x) => (float[T, 1, B, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"
    model = onnx_file(tmp_path / "m.onnx", text, **WEIGHTS)
    assert_holds(form(SAMPLES[:, :, 0]), model, SAMPLES)


def test_ragged_lists_by_name_come_with_the_line_that_converts_them(model):
    with pytest.raises(lstmconv.UsageError, match="different shapes") as raised:
        lstmconv.verify(model, model, inputs={"x": RAGGED})
    line = raised.value.problems[0].hint.partition(": ")[2]
    assert_holds(eval(line, {"data": {"x": RAGGED}}), model, RAGGED)


def test_run_is_told_of_one_call(model):
    for several in (SAMPLES, RAGGED):
        with pytest.raises(lstmconv.UsageError, match=r"several calls.*\n.*'x' as float32\[T,"):
            lstmconv.run(model, several)


def test_run_takes_any_key_and_notes_extra_ones(model, command, tmp_path):
    expected = lstmconv.run(model, SAMPLES[0])
    for arrays, note in [({"frames": SAMPLES[0]}, ""), ({"x": SAMPLES[0], "y": 1}, "ignoring 'y'")]:
        result = command("run", model, "--inputs", archive(**arrays)(tmp_path), "--output", "o.npz")
        assert note in result.stderr
        with np.load("o.npz") as written:
            np.testing.assert_equal(dict(written), expected)


BAD = {
    "two strange keys": (archive(a=SAMPLES, b=SAMPLES), "there is no array named 'x'"),
    "a narrow sample": (files(".npy", lambda p, x: np.save(p, x[..., :2])), "frame_0.npy"),
    "a narrow stack": (archive(SAMPLES[..., :2]), "'x' has shape [12, 5, 1, 2]"),
    "text": (archive(SAMPLES.astype(str)), "not finite numbers"),
    "a file for a folder": (lambda f: (f / "test_data_set_0").touch() or f, "test_data_set_0"),
    "no file": (lambda folder: folder / "absent.npz", "absent.npz"),
    "an empty folder": (files(".npy", lambda p, x: None), "holds no samples"),
}


@pytest.mark.parametrize("option", ["--inputs", "--calibration"])
@pytest.mark.parametrize("fault", BAD)
def test_bad_data_gets_the_expected_layout(fault, option, model, command, tmp_path):
    write, why = BAD[fault]
    options = ["--quantize", "int8"] * (option == "--calibration")
    result = command("convert", model, "m.tflite", option, write(tmp_path), *options)
    assert result.exit_code == 2
    assert why in result.stderr
    assert "an .npz file of N samples, with 'x' of shape [N, T, 1, 3]" in result.stderr


def torch_archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("samples/data.pkl", b"")


@pytest.mark.parametrize(
    ("name", "write", "what"),
    [
        ("a b.txt", lambda path: path.write_text("1 2 3\n"), "text"),
        ("a.pt", torch_archive, "PyTorch's tensors"),
    ],
)
def test_other_forms_are_named(name, write, what, model, tmp_path):
    write(tmp_path / name)
    with pytest.raises(lstmconv.UsageError, match=f"this is {what}") as raised:
        lstmconv.run(model, tmp_path / name)
    assert raised.value.problems[0].hint.startswith("pass ")


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("Jo's $5 data.json", lambda path: path.write_text(json.dumps(SAMPLES.tolist())), SAMPLES),
        ("data.pkl", lambda path: path.write_bytes(pickle.dumps(SAMPLES)), SAMPLES),
        ("x.pb", lambda p: onnx.save_tensor(onnx.numpy_helper.from_array(SAMPLES), p), SAMPLES),
        ("data.npy", lambda path: np.save(path, np.array(RAGGED, object)), RAGGED),
        ("data.npz", lambda path: np.savez(path, x=np.array(RAGGED, object)), RAGGED),
    ],
)
def test_converting_line_works_when_pasted(name, write, expected, model, command, tmp_path):
    write(tmp_path / name)
    result = command("verify", model, model, "--inputs", name)
    assert result.exit_code == 2
    paste(result.stderr[result.stderr.index("python -c") :].strip())
    assert_holds(tmp_path / f"{name}.npz", model, expected)


def test_endless_generator_is_stopped(model, monkeypatch):
    monkeypatch.setattr(limits, "SAMPLES", 50)
    with pytest.raises(lstmconv.LimitError, match="number of samples"):
        lstmconv.verify(model, model, inputs=iter(lambda: [SAMPLES[0]], None))


def test_library_is_told_of_a_dict_and_not_of_a_file(model, tmp_path):
    with pytest.raises(lstmconv.UsageError, match="`calibration` with a dict of N samples"):
        lstmconv.convert(model, tmp_path / "m.tflite", quantize="int8")


def test_a_stack_of_sequences_calibrates_as_batches_of_one_where_time_comes_first(tmp_path):
    text = "(float[T, B, 3] x) => (float[T, 1, B, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"
    source = onnx_file(tmp_path / "m.onnx", text, **WEIGHTS)
    options = {"format": "onnx", "quantize": "int8", "verify": False}
    plain = lstmconv.convert(source, calibration=SAMPLES[:, :, 0], **options)
    assert plain.data == lstmconv.convert(source, calibration=SAMPLES, **options).data


def test_a_stack_of_one_channel_keeps_its_time_axis(tmp_path):
    text = """(float[B, T, 1] x) => (float[B, 2, U] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  y = Conv(t, k)
    }"""
    source, stack = onnx_file(tmp_path / "m.onnx", text, k=normal(2, 1, 3)), normal(10, 20, 1)
    options = {"format": "onnx", "quantize": "int8", "verify": False}
    plain = lstmconv.convert(source, calibration=stack, **options)
    assert plain.data == lstmconv.convert(source, calibration=stack[:, None], **options).data
