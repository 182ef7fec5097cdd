"""Windows neither moves nor removes a file that is open or mapped. Linux shows the cause."""

import gc
import os
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

import lstmconv
from lstmconv.formats import mapping
from lstmconv.formats.onnx import exporter
from lstmconv.runtimes import processes
from lstmconv.verification.compare.comparator import Comparator
from tests.support import assert_same, converted, needs_links, normal, onnx_file, posix_only

GRAPH = "(float[3,1,3] x) => (float[3,1,1,8] y) { a = Tanh(x) y = LSTM<hidden_size=8>(a, W, R) }"
X = normal(3, 1, 3)


def small_model(path, seed=0):
    return onnx_file(path, GRAPH, W=normal(1, 32, 3, seed=seed), R=normal(1, 32, 8))


def with_weights_beside(path):
    model = onnx.load(small_model(path))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    return path


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def held(path):
    """What this process and the runtimes' have open, mapped or as their folder, under `path`."""
    children = [child.pid for idle in processes._idle.values() for child in idle]
    found = []
    for process in (Path("/proc", str(pid)) for pid in (os.getpid(), *children)):
        with suppress(OSError):
            found += [line.split()[-1] for line in (process / "maps").read_text().splitlines()]
        for link in (*process.glob("fd/*"), process / "cwd"):
            with suppress(OSError):
                found.append(str(link.readlink()))
    place = os.path.realpath(path)
    return [each for each in found if each == place or each.startswith(f"{place}/")]


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A folder where every file counts as large, and none that is held may be moved or removed."""
    faults = []

    def watched(call, count):
        def watching(*arguments, **keywords):
            faults.extend(each for path in arguments[:count] for each in held(path))
            return call(*arguments, **keywords)

        return watching

    for owner, name, count in ((os, "replace", 2), (os, "rename", 2), (shutil, "rmtree", 1)):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name), count))
    monkeypatch.setattr(mapping, "MAPPED_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.freeze()  # each collection then has little to look at
    gc.disable()
    yield tmp_path
    gc.enable()
    gc.unfreeze()
    assert not faults + held(tmp_path)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.onnx", {"keep_outputs": ["a"]}),
        ("m.tflite", {"lstm": "fastest"}),
        ("m.tflite", {"profile": "compiled"}),
        ("m.nnapi.json", {}),
    ],
)
def test_a_model_is_converted_in_place(name, options, work):
    path = small_model(work / "m.onnx")
    path = path if name == path.name else converted(path, work / name)
    result = lstmconv.convert(path, path, **options)
    assert result.verification.verdict == "equivalent"
    assert not held(work)


def test_no_call_holds_a_file_after_it_returns(work):
    source = with_weights_beside(work / "m.onnx")
    made = lstmconv.make(work / "made.tflite")[0].model
    calls = [
        lambda: lstmconv.convert(source, work / "m.tflite.cc"),
        lambda: lstmconv.verify(source, source),
        lambda: lstmconv.inspect(made),
        lambda: lstmconv.inspect(source),
        lambda: lstmconv.run(source, X),
        lambda: lstmconv.load(made).inputs,
        lambda: lstmconv.Session(source)({"x": X}),
    ]
    for call in calls:
        assert (call(), held(work))[1] == []


@pytest.mark.parametrize("failure", [KeyboardInterrupt, lstmconv.VerificationError])
def test_a_failure_holds_nothing_and_leaves_nothing(failure, work, monkeypatch):
    def fail(*arguments, **keywords):
        raise failure("stopped")

    source = small_model(work / "m.onnx")
    monkeypatch.setattr(Comparator, "__init__", fail)
    with pytest.raises(failure, match="stopped") as caught:
        lstmconv.convert(source, work / "m.tflite")
    assert (caught.type, held(work), names(work)) == (failure, [], ["m.onnx"])


def test_a_large_model_is_mapped_until_it_is_saved_over_its_file(work):
    path = converted(small_model(work / "m.onnx"), work / "m.tflite")
    model = lstmconv.load(path)
    before = lstmconv.run(model, X)
    assert mapping.is_mapped([path.resolve()])
    assert held(path) or sys.platform != "linux"
    lstmconv.save(model, path, lstm="unrolled")
    assert_same(lstmconv.run(model, X).values(), before.values(), 0)


def test_a_loaded_model_outlives_its_files(tmp_path):
    path = with_weights_beside(tmp_path / "m.onnx")
    model = lstmconv.load(path)
    (tmp_path / "weights").unlink()
    small_model(path, seed=1)
    saved = lstmconv.save(model, tmp_path / "m.tflite", require_runtime=True)
    assert saved.verification.verdict == "equivalent"
    assert lstmconv.verify(model, path).verdict == "different"


@pytest.mark.parametrize("format_", ["onnx", "tflite", "nnapi"])
def test_bytes_convert_to_bytes(format_, work):
    source = small_model(work / "m.onnx").read_bytes()
    result = lstmconv.convert(source, format=format_)
    assert (result.verification.verdict, result.files) == ("equivalent", ())
    assert (lstmconv.load(result.data).format, names(work)) == (format_, ["m.onnx"])
    assert_same(lstmconv.run(result.data, X).values(), lstmconv.run(source, X).values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "format='tflite'"),
        ({"format": "keras"}, "one of onnx"),
        ({"format": "onnx", "target": "m.tflite"}, "asks for TFLite"),
        ({"format": "onnx"}, "target='model.onnx'"),
    ],
)
def test_what_bytes_cannot_be_is_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "LARGEST_FILE", 100)
    with pytest.raises(lstmconv.Error, match=message):
        lstmconv.convert(small_model(tmp_path / "m.onnx"), **options)


def download_cache(folder, weights="blobs"):
    """Laid out as Hugging Face's is."""
    snapshot = folder / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    with_weights_beside(snapshot / "m.onnx")
    for name, blob in {"m.onnx": "blobs/1a", "weights": f"{weights}/2b"}.items():
        (folder / blob).parent.mkdir(exist_ok=True)
        (snapshot / name).rename(folder / blob)
        (snapshot / name).symlink_to(Path("../..", blob))
    return snapshot / "m.onnx"


@needs_links
@pytest.mark.parametrize("outputs", [[], ["y"]])
def test_a_model_in_a_download_cache_is_verified_on_its_runtime(outputs, tmp_path):
    result = lstmconv.convert(download_cache(tmp_path), format="tflite", keep_outputs=outputs)
    assert result.verification.verdict == "equivalent"
    assert result.verification.gates[0].reference_runtime == "onnxruntime"


@needs_links
def test_weights_that_are_linked_elsewhere_are_refused(tmp_path):
    with pytest.raises(lstmconv.InvalidModelError, match="outside the model's folder"):
        lstmconv.load(download_cache(tmp_path, weights="private"))


@posix_only
def test_a_target_keeps_its_mode_and_its_links(tmp_path):
    (store := tmp_path / "store").mkdir()
    modes = {"m.nnapi.json": 0o640, "m.nnapi.bin": 0o604}
    for name, mode in modes.items():
        (store / name).touch()
        (store / name).chmod(mode)
        (tmp_path / name).symlink_to(store / name)
    source = small_model(tmp_path / "m.onnx")
    files = lstmconv.convert(source, tmp_path / "m.nnapi.json").files
    assert [file.is_symlink() for file in files] == [True, True]
    assert {file.name: stat.S_IMODE(file.stat().st_mode) for file in store.iterdir()} == modes
    assert_same(lstmconv.run(files[0], X).values(), lstmconv.run(source, X).values())


@needs_links
def test_a_model_written_through_a_link_has_its_weights_in_both_folders(tmp_path):
    (tmp_path / "store").mkdir()
    real = converted(small_model(tmp_path / "old.onnx"), tmp_path / "store" / "m.nnapi.json")
    (link := tmp_path / real.name).symlink_to(real)
    converted(source := small_model(tmp_path / "new.onnx", seed=1), link)
    for path in (link, real):
        assert_same(lstmconv.run(path, X).values(), lstmconv.run(source, X).values())


def test_bytes_take_no_fixed_name_in_the_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "converted.onnx").mkdir()
    assert lstmconv.convert(small_model(tmp_path / "m.onnx"), format="onnx", verify=False).data


@needs_links
def test_a_link_that_the_user_did_not_name_is_neither_followed_nor_replaced(tmp_path):
    (folder := tmp_path / "out").mkdir()
    (tmp_path / "notes").write_text("older")
    (folder / "m.nnapi.bin").symlink_to(tmp_path / "notes")
    with pytest.raises(lstmconv.UsageError, match="did not write it"):
        converted(small_model(tmp_path / "m.onnx"), folder / "m.nnapi.json")
    assert ((folder / "m.nnapi.bin").read_text(), names(folder)) == ("older", ["m.nnapi.bin"])


@posix_only
def test_a_link_to_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.tflite").symlink_to("pipe")
    with pytest.raises(lstmconv.UsageError, match="not a file"):
        converted(small_model(tmp_path / "m.onnx"), tmp_path / "m.tflite")


def test_a_path_may_have_any_letters(tmp_path):
    (folder := tmp_path / "José 模型").mkdir()
    source = with_weights_beside(folder / "m.onnx")
    for profile in ("litert", "compiled"):
        result = lstmconv.convert(
            source, folder / "é.tflite", profile=profile, require_runtime=True
        )
        assert result.verification.verdict == "equivalent"
