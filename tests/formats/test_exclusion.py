"""An operator that the runtime lacks is written in others or refused, and is never in the file."""

import numpy as np
import pytest

import lstmconv
from lstmconv.formats.catalog import FORMATS, target_format
from lstmconv.formats.files import Source
from tests.support import (
    FIXTURES,
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    needs_micro,
    normal,
    onnx_file,
    runtime,
)

PROFILES = ["litert", pytest.param("micro", marks=needs_micro)]
RUNTIMES = {"litert": LiteRt, "micro": Micro}


def held(path):
    return set(target_format(path)[0].operator_names.in_file(Source.open(path)))


def layer(folder, kind="GRU", steps=5, direction="forward"):
    gates, sides = {"GRU": 9, "LSTM": 12}[kind], 1 + (direction == "bidirectional")
    text = f"""(float[{steps},2,4] x) => (float[{steps},{sides},2,3] y) {{
        y = {kind}<hidden_size=3, direction="{direction}">(x, W, R) }}"""
    weights = {"W": normal(sides, gates, 4), "R": normal(sides, gates, 3, scale=0.5)}
    return onnx_file(folder / "layer.onnx", text, **weights)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    ("name", "kind", "direction"),
    [
        ("REVERSE_V2", "LSTM", "reverse"),
        ("DYNAMIC_UPDATE_SLICE", "GRU", "bidirectional"),
        ("WHILE", "GRU", "forward"),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "LSTM", "forward"),
        ("FULLY_CONNECTED", "GRU", "forward"),
    ],
)
def test_a_layer_is_written_in_other_operators(tmp_path, profile, name, kind, direction):
    source, x = layer(tmp_path, kind, direction=direction), normal(5, 2, 4)
    assert name in held(converted(source, tmp_path / "with.tflite", profile=profile))
    path = converted(source, tmp_path / "m.tflite", profile=profile, without_ops=[name])
    assert name not in held(path)
    assert_same(RUNTIMES[profile](path)(x), OnnxRuntime(source)(x))


@needs_micro
@pytest.mark.parametrize("name", ["REVERSE_V2", "DYNAMIC_UPDATE_SLICE", "WHILE"])
def test_an_integer_layer_stays_in_integers(tmp_path, name):
    source, samples = layer(tmp_path, "GRU", direction="reverse"), normal(8, 5, 2, 4)
    options = {"profile": "micro", "quantize": "int8", "calibration": samples, "float_io": True}
    made = lstmconv.convert(source, tmp_path / "m.tflite", without_ops=name, **options)
    assert name not in held(made.files[0])
    assert [each.precision for each in made.plan] == ["int8"]
    assert_same(Micro(made.files[0])(samples[0]), OnnxRuntime(source)(samples[0]), 0.1)


def test_rows_are_stacked_at_any_length(tmp_path):
    source = layer(tmp_path, steps="T")
    run = LiteRt(converted(source, tmp_path / "m.tflite", without_ops="DYNAMIC_UPDATE_SLICE"))
    for x in (normal(7, 2, 4), normal(1, 2, 4), normal(40, 2, 4)):
        assert_same(run(x), OnnxRuntime(source)(x))


@pytest.mark.parametrize("profile", PROFILES)
def test_a_choice_keeps_what_is_not_finite_apart(tmp_path, profile):
    text = """(bool[2,1,4] c, float[2,3,4] a, float[3,1] b) => (float[2,3,4] y, float[2,3,4] z) {
        y = Where(c, a, b) z = Where(c, low, a) }"""
    source = onnx_file(tmp_path / "m.onnx", text, low=np.float32(-np.inf))
    path = converted(source, tmp_path / "m.tflite", profile=profile, without_ops=["SELECT_V2"])
    arrays = normal(2, 1, 4) > 0, normal(2, 3, 4), np.float32([[np.nan], [np.inf], [1]])
    assert "SELECT_V2" not in held(path)
    np.testing.assert_array_equal(RUNTIMES[profile](path)(*arrays), OnnxRuntime(source)(*arrays))


@pytest.mark.parametrize(
    ("target", "name"),
    [("m.onnx", "LSTM"), ("m.tflite", "BIDIRECTIONAL_SEQUENCE_LSTM")],
)
def test_each_format_has_its_own_names(tmp_path, target, name):
    source, x = layer(tmp_path, "LSTM", direction="bidirectional"), normal(5, 2, 4)
    path = converted(source, tmp_path / target, without_ops=[name])
    assert name not in held(path)
    assert_same(runtime(path)(x), OnnxRuntime(source)(x))


def test_nnapi_runs_two_directions_apart(tmp_path):
    source = layer(tmp_path, "LSTM", direction="bidirectional")
    name = "BIDIRECTIONAL_SEQUENCE_LSTM"
    made = lstmconv.convert(source, tmp_path / "m.nnapi.json", without_ops=[name])
    assert {each for each in held(made.files[0]) if "LSTM" in each} == {name.replace("BI", "UNI")}


@pytest.mark.parametrize(
    ("target", "name"),
    [("m.tflite", "TANH"), ("m.tflite", "LESS"), ("m.tflite.cc", "RESHAPE")],
)
def test_an_operator_with_no_other_form_is_refused(tmp_path, target, name):
    """The last two are operators that a writer adds on its own."""
    with pytest.raises(lstmconv.UnsupportedError, match=f"does not need {name}"):
        converted(layer(tmp_path), tmp_path / target, without_ops=[name])
    assert [each.name for each in tmp_path.iterdir()] == ["layer.onnx"]


def test_a_dynamic_length_needs_a_loop(tmp_path):
    with pytest.raises(lstmconv.UnsupportedError, match="shapes="):
        converted(layer(tmp_path, steps="T"), tmp_path / "m.tflite", without_ops=["WHILE"])


def test_an_unknown_name_gets_the_nearest(tmp_path):
    with pytest.raises(lstmconv.UsageError, match=r"try +without_ops=\['REVERSE_V2'\]"):
        converted(layer(tmp_path), tmp_path / "m.tflite", without_ops=["ReverseV2"])
    with pytest.raises(lstmconv.UsageError, match="WHILE"):
        lstmconv.roundtrip(FIXTURES / "gestures.onnx", without_ops=["WILE"])


def test_a_round_trip_gives_a_name_to_the_formats_that_have_it(tmp_path):
    trips = lstmconv.roundtrip(layer(tmp_path), without_ops=["SPLIT_V", "FLOOR_MOD", "Tanh"])
    assert [each.outcome for each in trips] == ["equivalent"] * 2
    trips = lstmconv.roundtrip(layer(tmp_path), via="tflite", without_ops=["GRU", "Tanh"])
    assert [each.outcome for each in trips] == ["refused"]


@pytest.mark.parametrize("name", FORMATS)
def test_the_tables_hold_only_real_names(name):
    names = FORMATS[name].operator_names
    assert {*names.ops, *names.only_if, *names.pairs, *names.fields} <= set(names.known)
