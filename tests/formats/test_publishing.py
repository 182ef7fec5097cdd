"""No command replaces a file that it reads, or a side file that lstmconv did not write."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import lstmconv
from tests.support import assert_same, needs_links, normal, onnx_file

GRAPH = "(float[3,1,3] x) => (float[3,1,1,8] y) { y = LSTM<hidden_size=8>(x, W, R) }"
X = normal(3, 1, 3)


def model(name, seed=0, weights=None):
    path = onnx_file(Path(name), GRAPH, W=normal(1, 32, 3, seed=seed), R=normal(1, 32, 8))
    if weights:
        beside = {"save_as_external_data": True, "location": weights, "size_threshold": 0}
        onnx.save(onnx.load(path), path, **beside)
    return path


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "convert net.onnx net.c",
        "convert net.onnx net.c --report new.html",
        "convert m.onnx app.c",
        "convert m.onnx app.tflite.cc",
        "convert m.onnx app.nnapi.json",
        "convert holder.onnx held.onnx",
        "convert m.onnx data.onnx --inputs data.onnx",
        "convert m.onnx o.tflite --inputs x.npz --save-inputs x.npz",
        "convert m.onnx o.tflite --quantize int8 --calibration x.npz --save-inputs x.npz",
        "convert m.onnx o.tflite --inputs clips --save-inputs clips/../clips/x.npz",
        "convert m.html o.tflite --report m.html",
        "verify m.onnx other.onnx --inputs x.npz --save-inputs x.npz",
        "verify m.onnx m.html --report m.html",
        "run m.onnx --inputs x.npz --output m.onnx",
        "run m.onnx --inputs x.npz --output x.npz",
        "run net.onnx --inputs x.npz --output net.weights.bin",
        "roundtrip m.xml --junit m.xml",
        "make mine.onnx",
        "make app.c",
        "make app.onnx --all",
        "recorder .",
    ],
)
def test_nothing_is_written_if_a_file_would_be_lost(line, command):
    model("m.onnx"), model("other.onnx", seed=1)
    model("net.onnx", weights="net.weights.bin"), model("holder.onnx", weights="held.onnx")
    Path("clips").mkdir()
    np.savez("x.npz", x=X)
    for name in ("clips/x.npz", "mine.inputs.npz", "data.onnx"):
        shutil.copy("x.npz", name)
    for name in ("m.html", "m.xml"):
        shutil.copy("m.onnx", name)
    for name in ("app.h", "app.tflite.h", "app.nnapi.bin", "app.index.json", "Makefile"):
        Path(name).write_text("// This wraps a model that was written by lstmconv.\n")
    before = contents()
    result = command(*line.split())
    assert result.exit_code == 2
    assert "read too" in result.stderr or "did not write it" in result.stderr
    assert contents() == before


@needs_links
def test_a_link_is_no_way_around_the_rule(command):
    np.savez("x.npz", x=X)
    Path("y.npz").symlink_to("x.npz")
    assert command("run", model("m.onnx"), "--inputs", "x.npz", "--output", "y.npz").exit_code == 2
    Path("clips").mkdir()
    Path("clips/a.npz").symlink_to("../x.npz")
    assert command("run", "m.onnx", "--inputs", "clips", "--output", "x.npz").exit_code == 2


def test_a_target_may_lie_among_the_samples(command):
    np.savez("x.npz", x=X)
    line = "convert", model("m.onnx"), "m.tflite", "--inputs", "."
    assert [command(*line).exit_code for _ in range(2)] == [0, 0]


def test_weights_are_ours_even_without_their_model(command):
    assert command("convert", model("a.onnx"), "m.nnapi.json").exit_code == 0
    Path("m.nnapi.json").unlink()
    assert command("convert", model("a.onnx", seed=1), "m.nnapi.json").exit_code == 0


@pytest.mark.parametrize("name", ["m.c", "m.tflite.cc", "m.nnapi.json", "é 1.nnapi.json", "é.c"])
def test_a_conversion_replaces_the_files_of_an_earlier_one(name, command):
    assert command("convert", model("a.onnx"), name, "--no-verify").exit_code == 0
    before = contents()
    assert command("convert", model("a.onnx", seed=1), name, "--no-verify").exit_code == 0
    after = contents()
    assert after.keys() == before.keys() and after != before


@pytest.mark.parametrize("line", ["make m.onnx", "make m.c", "make m.tflite --all --no-verify"])
def test_make_replaces_what_it_made(line, command):
    assert [command(*line.split(), "--seed", seed).exit_code for seed in (0, 1)] == [0, 0]


def test_a_conversion_in_place_replaces_its_own_weights(command):
    path = lstmconv.convert(model("m.onnx"), "m.nnapi.json", verify=False).files[0]
    path.write_text("\n" + path.read_text())  # as an editor might leave it
    assert command("convert", path, path, "--lstm", "unrolled").exit_code == 0
    assert_same(lstmconv.run(path, X).values(), lstmconv.run("m.onnx", X).values())


def test_at_no_moment_does_a_graph_stand_beside_other_weights(command, monkeypatch):
    """A killed process rolls nothing back, so each state on the way must be safe."""
    sources, target = [model("a.onnx"), model("b.onnx", seed=1)], Path("m.nnapi.json")
    lstmconv.convert(sources[0], target, verify=False)
    rename, seen = Path.replace, []

    def watched(path, place):
        rename(path, place)
        seen.append(lstmconv.run(target, X)["y"] if target.exists() else None)

    monkeypatch.setattr(Path, "replace", watched)
    lstmconv.convert(sources[1], target, verify=False)
    assert len(seen) > 2 and all(each is None for each in seen[:-1])
    assert_same(seen[-1:], lstmconv.run(sources[1], X).values())
