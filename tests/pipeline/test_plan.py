"""One plan says what becomes of each layer, and a conversion decides everything once."""

import json

import pytest

import lstmconv
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.catalog import TFLITE, Format
from lstmconv.ops import Loop
from lstmconv.pipeline import adapting, loading, lowering
from lstmconv.pipeline.options import Options
from tests.support import FIXTURES, converted, fused_count, normal, opened, operators

GESTURES, GRU = FIXTURES / "gestures.onnx", FIXTURES / "pytorch_gru.onnx"
DENOISER, STREAMING = FIXTURES / "denoiser.onnx", FIXTURES / "pytorch_streaming.onnx"
GESTURE_SAMPLES = {"calibration": FIXTURES / "gestures_calibration.npz"}
GRU_SAMPLES = {"calibration": normal(4, 2, 7, 6)}


@pytest.mark.parametrize(
    ("source", "options", "form", "precision"),
    [
        (GESTURES, {}, "fused", "float32"),
        (GESTURES, {"profile": "compiled"}, "unrolled", "float32"),
        (GESTURES, {"lstm": "unrolled"}, "unrolled", "float32"),
        (GESTURES, {"quantize": "float16"}, "fused", "float16"),
        (GESTURES, {"quantize": "dynamic"}, "fused", "dynamic"),
        (GESTURES, {"quantize": "int8", **GESTURE_SAMPLES}, "fused", "int8"),
        (GESTURES, {"quantize": "int8", "lstm": "loop", **GESTURE_SAMPLES}, "loop", "weight-only"),
        (GRU, {"quantize": "int8", **GRU_SAMPLES}, "unrolled", "int8"),
        (GRU, {"quantize": "int16x8", "profile": "micro", **GRU_SAMPLES}, "loop", "int16x8"),
    ],
)
def test_the_file_is_what_the_plan_says(source, options, form, precision, tmp_path):
    result = lstmconv.convert(source, tmp_path / "m.tflite", verify=False, **options)
    cells = [each for each in result.plan if each.form != "operator"]
    assert [each.layer for each in cells] == [each.name for each in lstmconv.load(source).lstms]
    assert {(each.form, each.precision) for each in cells} == {(form, precision)}
    assert all(each.why for each in result.plan)
    (path,) = result.files
    assert (bool(fused_count(path)), "WHILE" in operators(path)) == (
        form == "fused",
        form == "loop",
    )


def test_inspect_shows_the_plan_that_convert_follows(command):
    targets = json.loads(command("inspect", GRU, "--json").stdout)["targets"]
    (shown,) = (each["plan"] for each in targets if each["profile"] == "litert")
    assert shown == json.loads(command("convert", GRU, "m.tflite", "--json").stdout)["plan"]
    assert shown[0].items() >= {"layer": "gru0", "form": "loop", "precision": "float32"}.items()
    assert "gru3: loop, float32" in command("inspect", GRU).stdout


def test_every_node_of_an_integer_loop_keeps_its_layer_s_name():
    options = Options.of({"quantize": "int8", "profile": "micro", **GRU_SAMPLES})
    target, notes = TFLITE.profile(options.export), Diagnostics()
    reference = adapting.adapt(loading.load(opened(GRU)), options, target, notes)
    graph = lowering.lower(lowering.plan(reference, target, "auto", notes), notes).model.graph
    names = [{node.place for node in loop.op.body.walk()} for loop in graph.find(Loop)]
    assert names == [{"gru0"}, {"gru1"}, {"gru2"}, {"gru3"}]


def test_notes_and_errors_name_a_recovered_layer(tmp_path):
    source = converted(GRU, tmp_path / "loops.tflite")
    notes = lstmconv.convert(source, format="tflite", verify=False).diagnostics
    assert {note.places for note in notes} == {("gru0", "gru1", "gru2", "gru3")}
    with pytest.raises(lstmconv.UnsupportedError) as caught:
        lstmconv.convert(source, format="tflite", lstm="fused")
    assert caught.value.problems[0].at.startswith("gru0")


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (GESTURES, {"quantize": "int8", **GESTURE_SAMPLES}),
        (DENOISER, {"shapes": {"x": (1, 400, 16)}}),
        (DENOISER, {"shapes": {"x": (1, "time", 16)}}),
        (DENOISER, {"stream": 1, "state": "carry"}),
        (
            FIXTURES / "pytorch_learned_state.onnx",
            {"shapes": {"x": (3, 7, 6)}, "state": "explicit"},
        ),
    ],
)
def test_a_conversion_imports_its_source_once(source, options, monkeypatch):
    formats, read = [], Format.read
    monkeypatch.setattr(
        Format, "read", lambda self, *rest: formats.append(self.name) or read(self, *rest)
    )
    lstmconv.convert(source, format="tflite", **options)
    assert formats.count("onnx") == 1
