"""Whatever the file, there is one clear message and the right exit code, and nothing is lost."""

import io
import pickle
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from lstmconv.formats.publishing import publish, staging
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.encoder import encode
from tests.support import FIXTURES, converted, needs_links, onnx_file

GESTURES = FIXTURES / "gestures.onnx"
KERAS = FIXTURES / "keras3_last_step.tflite"


def archive(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(name, "{}")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "check the path"),
        (b"", "is empty"),
        (b"just some words", "not an ONNX"),
        (GESTURES.read_bytes()[:5000], "cut short"),
        (KERAS.read_bytes()[:3000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\x89HDF\r\n\x1a\n", "Keras HDF5"),
        (archive("config.json"), "Keras (.keras)"),
        (archive("model/data.pkl"), "torch.onnx.export"),
        (pickle.dumps({}), "torch.onnx.export"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_exit_2(content, message, command):
    if content is not None:
        Path("source").write_bytes(content)
    Path("m.tflite").write_text("older")
    result = command("convert", "source", "m.tflite")
    assert (result.exit_code, Path("m.tflite").read_text()) == (2, "older")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.json"], ".nnapi.json"),
        (["nowhere/m.onnx"], "no such folder"),
        (["m.onnx", "--shape", "x=1,2.5"], "--shape x=1,50,8"),
        (["m.onnx", "--shape", "x=1,0,3"], "positive"),
        (["m.onnx", "--shape", "y=1"], "one of 'x'"),
        (["m.onnx", "--shape", "x=1,2"], "rank"),
        (["m.onnx", "--opset", "3"], "--opset 14, or another from 7 to"),
        (["m.onnx", "--profile", "micro"], "does not apply"),
        (["m.onnx", "--state-pair", "x=logits"], "cannot feed"),
    ],
)
def test_wrong_usage_is_exit_2(arguments, message, command):
    result = command("convert", GESTURES, *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_all_unsupported_operators_are_listed_at_once(command):
    onnx_file(
        Path("m.onnx"), "(float[2,2] x) => (float y) { a = Bernoulli(x) b = Tanh(a) y = Det(b) }"
    )
    result = command("convert", "m.onnx", "m.tflite")
    assert result.exit_code == 3
    assert "node 0 (ONNX Bernoulli)" in result.stderr
    assert "node 2 (ONNX Det)" in result.stderr


def doubling(count):
    return " ".join(f"v{k + 1} = Concat<axis=0>(v{k}, v{k})" for k in range(count))


def nested(depth):
    if not depth:
        return "g () => (float r) { r = Neg(x) }"
    branches = f"then_branch = {nested(depth - 1)}, else_branch = {nested(0)}"
    return f"g () => (float r{depth}) {{ r{depth} = If(c) <{branches}> }}"


LOOP = "y = Loop(n, , x) <body = b (int64 i, bool c, float v) => (bool c, float w) { w = Tanh(v) }>"
INNER = "w = Loop(n, , v) <body = b (int64 j, bool d, float u) => (bool d, float t) {t=Neg(u)}>"
MESSAGES = {
    "cycle": "before anything makes it",
    "endless loop": "never ends",
    "zero size": "by zero",
}
HOSTILE = {
    "tensor": ("y = Expand(x, n)", {"n": np.int64([1 << 20, 1 << 20])}),
    "fold": ("a = ConstantOfShape(n) y = Add(a, x)", {"n": np.int64([1 << 40])}),
    "doubling": (f"{doubling(60)} y = Add(v60, x)", {"v0": np.float32([1, 2])}),
    "many folds": (
        f"{doubling(24)} "
        + " ".join(f"w{k} = Exp(v24)" for k in range(99))
        + " y = Sum(x, "
        + ", ".join(f"w{k}" for k in range(99))
        + ")",
        {"v0": np.float32([1, 2, 3, 4, 5, 6, 7, 8, 9])},
    ),
    "loop": (LOOP, {"n": np.int64(1 << 30)}),
    "nested loops": (LOOP.replace("w = Tanh(v)", INNER), {"n": np.int64(900_000)}),
    "endless loop": (LOOP, {"n": np.int64(1 << 62)}),
    "unrolling": (LOOP, {"n": np.int64(900_000)}),
    "nesting": (
        f"c = IsNaN(x) y = If(c) <then_branch = {nested(12)}, else_branch = {nested(0)}>",
        {},
    ),
    "zero size": ("y = Reshape<allowzero=1>(x, n)", {"n": np.int64([0, -1])}),
    "cycle": ("a = Neg(y) y = Neg(a)", {}),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_small_file_cannot_ask_for_much(name, command):
    body, weights = HOSTILE[name]
    onnx_file(Path("m.onnx"), f"(float x) => (float y) {{ {body} }}", **weights)
    result = command("convert", "m.onnx", "m.tflite", "--lstm", "unrolled")
    assert result.exit_code == 2
    assert MESSAGES.get(name, "over the limit") in result.stderr


@pytest.mark.parametrize(
    "location", ["weights", "../secret", pytest.param("link", marks=needs_links), "{outside}"]
)
def test_external_data_stays_inside_the_models_folder(location, command, tmp_path):
    folder, model = tmp_path / "model", onnx.load(GESTURES)
    folder.mkdir()
    onnx.save(
        model, folder / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0
    )
    (tmp_path / "secret").write_bytes((folder / "weights").read_bytes())
    if location == "link":
        (folder / "link").symlink_to(tmp_path / "secret")
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = location.format(outside=tmp_path / "secret")
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    result = command("convert", folder / "m.onnx", "m.tflite")
    assert result.exit_code == (0 if location == "weights" else 2)
    assert location == "weights" or "outside the model's folder" in result.stderr


def test_arrays_are_never_unpickled(command):
    np.savez("x.npz", x=np.array([{}], object))
    result = command("run", GESTURES, "--inputs", "x.npz", "--output", "y.npz")
    assert result.exit_code == 2
    assert "holds Python objects" in result.stderr


def test_a_name_cannot_steer_the_terminal(command):
    model = onnx.load(onnx_file(Path("m.onnx"), "(float[2] x) => (float[2] y) { y = Neg(x) }"))
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2J[red]x"
    onnx.save(model, "m.onnx")
    assert "\\x1b[2J[red]x" in command("inspect", "m.onnx").stdout


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("name", ["m.tflite", "m.nnapi.json"])
def test_a_full_disk_is_exit_4_and_keeps_the_older_target(name, tmp_path):
    import resource

    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    (tmp_path / name).write_text("older")
    arguments = [sys.executable, "-B", "-m", "lstmconv", "convert", GESTURES, tmp_path / name]
    result = subprocess.run(arguments, preexec_fn=fill_disk, capture_output=True, text=True)
    assert (result.returncode, "free space" in result.stderr) == (4, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_an_interrupt_between_two_files_puts_the_older_ones_back(tmp_path, monkeypatch):
    target, replace = tmp_path / "model", Path.replace
    for name in ("model", "weights"):
        (tmp_path / name).write_text("older")
    old_files = [target, tmp_path / "weights"]

    def interrupted(path, place):
        if place == target and path.read_text() == "newer":
            raise KeyboardInterrupt
        return replace(path, place)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), staging(target) as folder:
        for name in ("model", "weights", "header"):
            (folder / name).write_text("newer")
        publish(folder / "model", target, replaced=old_files)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "model": "older",
        "weights": "older",
    }


def test_a_node_without_its_output_is_exit_2(command, tmp_path):
    graph = "(float[1, 2] x) => (float[2] y) { y = Squeeze(x) }"
    model = onnx.load(onnx_file(tmp_path / "m.onnx", graph))
    del model.graph.node[0].output[:]
    model.graph.node.add(op_type="Abs", input=["squeezed"], output=["y"])
    onnx.save(model, tmp_path / "m.onnx")
    assert command("inspect", "m.onnx").exit_code == 2


def test_an_output_that_its_operator_never_computes_is_refused(command, tmp_path):
    source = converted(GESTURES, tmp_path / "m.tflite")
    document = decode(memoryview(source.read_bytes()))
    (main,) = document.subgraphs
    lstm = next(each for each in main.operators if "LSTM" in each.name)
    main.tensors.append(replace(main.tensors[lstm.outputs[0]], name="spare"))
    lstm.outputs.insert(0, len(main.tensors) - 1)
    with source.open("wb") as file:
        encode(document, file)
    result = command("convert", source, "out.onnx")
    assert (result.exit_code, "never computed" in result.stderr) == (3, True)
