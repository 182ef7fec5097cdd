"""What `convert` and `inspect` say of each runtime is what that runtime does."""

import json
import shlex
from functools import partial

import numpy as np
import pytest

import lstmconv
from lstmconv.ir.graph import next_serial
from tests.devices import Compiled, needs_browser, needs_gpu
from tests.support import (
    FIXTURES,
    LiteRt,
    Micro,
    converted,
    needs_micro,
    normal,
    onnx_file,
    operators,
)

INTERPRETER, COMPILED, GPU, WEB, MICRO = range(5)
GESTURES = FIXTURES / "gestures.onnx"


def model(folder, kind="LSTM", steps=3, batch=1, units=4, tokens=False):
    rows = {"LSTM": 4, "GRU": 3}[kind] * units
    given = f"int64[{steps},{batch}] x" if tokens else f"float[{steps},{batch},3] x"
    text = f"""({given}) => (float[?,?,?,?] y) {{ s = {"Gather(t, x)" if tokens else "Identity(x)"}
        y = {kind}<hidden_size={units}>(s, w, r) }}"""
    weights = {"w": normal(1, rows, 3), "r": normal(1, rows, units, scale=0.1), "t": normal(5, 3)}
    return onnx_file(folder / "m.onnx", text, **weights)


def convert(source, folder, **options):
    return lstmconv.convert(source, folder / "m.tflite", verify=False, **options)


def loads(start, *arguments):
    try:
        start(*arguments)
    except Exception:  # noqa: BLE001 (each runtime has errors of its own)
        return False
    return True


FILES = {
    "fused": ({}, {}),
    "a loop": ({"kind": "GRU"}, {}),
    "tokens": ({"kind": "GRU", "tokens": True}, {}),
    "int8 ports": ({}, {"profile": "compiled", "quantize": "int8"}),
    "16x8": ({}, {"profile": "micro", "quantize": "int16x8"}),
    "for the web": ({"tokens": True}, {"profile": "web"}),
}


@pytest.fixture(params=FILES)
def written(request, tmp_path):
    sizes, options = FILES[request.param]
    samples = normal(12, 3, 1, 3) if "quantize" in options else None
    return convert(model(tmp_path, **sizes), tmp_path, calibration=samples, **options)


@pytest.mark.parametrize(
    ("runtime", "start"),
    [
        (INTERPRETER, LiteRt),
        (COMPILED, Compiled),
        pytest.param(GPU, partial(Compiled, gpu=True), marks=needs_gpu),
        pytest.param(MICRO, Micro, marks=needs_micro),
    ],
)
def test_a_runtime_loads_what_it_is_said_to(runtime, start, written):
    said = written.runs_on[runtime].loads
    assert said is not None or runtime == MICRO
    assert said is None or said == loads(start, written.files[0])


@needs_browser
def test_a_browser_loads_what_it_is_said_to(written, browser):
    (port,) = written.inputs
    x = np.ones(port.shape, port.dtype)
    assert written.runs_on[WEB].loads == loads(browser.run, written.files[0], "wasm", x)


@pytest.mark.parametrize(
    ("batch", "given"),
    [
        ("B", "--lstm fused"),
        (1, "--state carry"),
        (1, "--quantize float16"),
        (1, "--quantize int8 --calibration samples.npy"),
    ],
)
def test_each_option_reaches_its_runtime_when_pasted(batch, given, command, tmp_path):
    np.save("samples.npy", normal(12, 3, 1, 3))
    line = ["convert", model(tmp_path, batch=batch), "m.tflite", "--no-verify", "--json"]
    line += given.split()
    first, *others = json.loads(command(*line).stdout)["runs_on"]
    assert (first["loads"], first["option"]) == (True, None)
    for runtime, each in enumerate(others, 1):
        result = command(*line, *shlex.split(each["option"]))
        reached = json.loads(result.stdout)["runs_on"][runtime]
        assert (reached["loads"], reached["option"]) == (True, None), each


def test_no_option_is_offered_where_a_size_depends_on_the_data(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[5] x) => (int64[1, ?] y) { y = NonZero(x) }")
    found = convert(source, tmp_path).runs_on[GPU:]
    assert not any(each.loads or each.option for each in found)


def test_convert_prints_it(command):
    printed = command("convert", GESTURES, "m.tflite", "--no-verify").stdout
    assert (
        "runs on LiteRT Interpreter\n  for LiteRT CompiledModel, use --profile compiled" in printed
    )


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_operators_have_their_formats_names(name, tmp_path):
    result = lstmconv.convert(GESTURES, tmp_path / name, verify=False)
    assert list(result.operators) == sorted(set(operators(result.files[0])))
    assert bool(result.runs_on) == name.endswith("tflite")


@pytest.mark.parametrize("name", ["m.c", "m.tflite.cc"])
def test_source_code_is_described_as_the_file_that_it_holds(name, tmp_path):
    found = lstmconv.convert(model(tmp_path), tmp_path / name, verify=False).operators
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in found


def test_inspect_says_it_of_the_source_and_of_each_profile(command, tmp_path):
    path = converted(model(tmp_path), tmp_path / "source.tflite")
    found = lstmconv.inspect(path)
    assert [each.loads for each in found.runs_on] == [True, False, False, False, None]
    (web,) = (each for each in found.targets if each.profile == "web")
    result = convert(path, tmp_path, profile="web")
    assert web.runs_on == result.runs_on
    assert "--profile compiled" in command("inspect", path).stdout


def test_inspect_does_not_write_out_every_unrolled_step(tmp_path):
    source, start = model(tmp_path, steps=60), next_serial()
    lstmconv.inspect(source)
    middle = next_serial()
    convert(source, tmp_path, profile="gpu")
    assert middle - start < next_serial() - middle


@pytest.mark.parametrize(
    ("sizes", "options", "form"),
    [
        ({"units": 128}, {}, "loop"),
        ({"units": 128, "steps": "T", "batch": "B"}, {}, "loop"),
        ({"units": 64, "batch": 8}, {}, "loop"),
        ({"units": 128, "steps": 1}, {}, "unrolled"),
        ({"units": 64}, {}, None),
        ({"units": 128}, {"lstm": "fused"}, None),
        ({"units": 128}, {"profile": "micro"}, None),
    ],
)
def test_a_large_layer_stays_fused_and_a_note_names_the_faster_form(sizes, options, form, tmp_path):
    result = convert(source := model(tmp_path, **sizes), tmp_path, **options)
    notes = [note.text for note in result.diagnostics if note.code == "faster-form"]
    assert result.plan[0].form == "fused" and len(notes) == bool(form)
    if form and "steps" not in sizes:
        assert f"lstm={form!r}" in notes[0] and notes[0] in lstmconv.inspect(source).notes


def test_the_option_for_fixed_sizes_gives_no_length_to_a_state(tmp_path):
    text = """(float[T, 1, 3] x, float[n, 1, 4] h) => (float[T, 1, 1, 4] y, float[1, 1, 4] h_out) {
        y, h_out = GRU<hidden_size = 4>(x, W, R, "", "", h)
    }"""
    source = onnx_file(tmp_path / "m.onnx", text, W=normal(1, 12, 3), R=normal(1, 12, 4))
    result = lstmconv.convert(source, format="tflite", verify=False)
    (option,) = (each.option for each in result.runs_on if each.runtime == "TFLite Micro")
    assert "'h': (100" not in option and "'x': (100, 1, 3)" in option
