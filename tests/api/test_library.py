"""What a toolchain needs of the library."""

import dataclasses
import inspect
import json
import pickle
import typing

import numpy as np
import pytest

import lstmconv
from lstmconv.api.keywords import DEFAULTS
from lstmconv.passes.recover import driver
from lstmconv.pipeline.options import Options
from tests.support import FIXTURES, LiteRt, OnnxRuntime, assert_same, converted, normal, onnx_file

GESTURES = FIXTURES / "gestures.onnx"
CLIP = normal(1, 24, 3)


def conv_gru(tmp_path):
    text = """(float[1, 2, T] x) => (float[T, 1, 1, 4] y) {
        c = Conv<pads = [2, 0]>(x, k)  t = Transpose<perm = [2, 0, 1]>(c)
        y = GRU<hidden_size = 4, linear_before_reset = 1>(t, w, r, b)
    }"""
    weights = {"k": normal(3, 2, 3), "w": normal(1, 12, 3), "r": normal(1, 12, 4)}
    return onnx_file(tmp_path / "m.onnx", text, b=normal(1, 24), **weights)


@pytest.mark.parametrize(
    ("name", "state"), [("s.tflite", "carry"), ("s.tflite", "explicit"), ("s.onnx", "explicit")]
)
def test_session_runs_a_stream(name, state, tmp_path):
    source, clip = conv_gru(tmp_path), normal(1, 2, 6)
    session = lstmconv.Session(converted(source, tmp_path / name, stream=1, state=state))
    frame = np.empty((1, 2, 1), "float32")
    for _ in range(2):
        steps = [session({"x": frame})["y"] for frame[:] in np.split(clip, 6, 2)]
        assert_same([np.concatenate(steps)], OnnxRuntime(source)(clip))
        session.reset()


def test_session_takes_given_state_in_place_of_its_own(tmp_path):
    path = converted(GESTURES, tmp_path / "s.tflite", state="explicit")
    session, h = lstmconv.Session(path), normal(1, 24)
    _, _, c = session(CLIP).values()
    assert_same(session({"x": CLIP, "lstm0_h": h}).values(), LiteRt(path)(CLIP, h, c))


def test_session_does_not_pass_over_a_misnamed_state():
    session = lstmconv.Session(FIXTURES / "pytorch_streaming.onnx")
    with pytest.raises(lstmconv.UsageError, match="no input named 'h_0'"):
        session({"x": normal(1, 1, 6), "h_0": normal(2, 1, 12)})


def test_session_starts_integer_state_at_its_zero_point(tmp_path):
    options = {"quantize": "int8", "calibration": np.abs(normal(12, 24, 3)), "state": "explicit"}
    path = converted(GESTURES, tmp_path / "s.tflite", **options)
    session = lstmconv.Session(path)
    arrays = [
        np.full([1, 24, 3][: len(p.shape)], p.zero_point, p.dtype) for p in session.model.inputs
    ]
    assert_same(session(arrays[0]).values(), LiteRt(path)(*arrays), 1)


def test_parameters_are_those_of_the_file(tmp_path):
    parameters = lstmconv.load(conv_gru(tmp_path)).lstms[0].parameters
    np.testing.assert_equal(parameters.weights["reset"], normal(1, 12, 3)[0, 4:8])
    np.testing.assert_equal(parameters.reset_bias, normal(1, 24)[0, 20:])
    assert (dict(parameters.peephole), parameters.projection) == ({}, None)
    with pytest.raises(ValueError, match="read-only"):
        parameters.weights["reset"][0, 0] = 1


def test_parameters_are_named_as_in_a_cell():
    gates = ("forget", "cell", "output")
    cell = lstmconv.Cell(
        weights={gate: normal(4, 3, seed=k) for k, gate in enumerate(gates)},
        recurrent={gate: normal(4, 2, seed=k) for k, gate in enumerate(gates)},
        bias={gate: normal(4, seed=k) for k, gate in enumerate(gates)},
        projection=normal(2, 4),
    )
    found = lstmconv.build(lstmconv.Layer(forward=cell, steps=2)).lstms[0].parameters
    for name, given in vars(cell).items():
        ours = getattr(found, name)
        np.testing.assert_equal(dict(ours) if isinstance(given, dict) else ours, given)
    assert not lstmconv.build(lstmconv.Layer(forward=cell, weight_inputs=True)).lstms[0].parameters


def test_integer_parameters_are_real_numbers(tmp_path):
    path = converted(GESTURES, tmp_path / "m.tflite", quantize="int8", calibration=CLIP)
    before, after = (lstmconv.load(each).lstms[0].parameters for each in (GESTURES, path))
    for name in ("weights", "recurrent", "bias"):
        assert_same(getattr(after, name).values(), getattr(before, name).values(), 0.05)


def test_summaries_stay_plain_data():
    found = lstmconv.inspect(GESTURES)
    assert "parameters" not in json.dumps(dataclasses.asdict(found), default=sorted)
    parameters = pickle.loads(pickle.dumps(found)).lstms[0].parameters
    assert pickle.loads(pickle.dumps(parameters)).weights["forget"].shape == (24, 3)


@pytest.mark.parametrize(("count", "others"), [(2, "gru1"), (5, "4 more")])
def test_note_for_each_layer_is_said_once_and_has_a_code(count, others, command, tmp_path):
    layers = " ".join(f"y{k} = GRU<hidden_size = 2>(x, w{k}, r)" for k in range(count))
    outputs = ", ".join(f"float[4, 1, 1, 2] y{k}" for k in range(count))
    weights = {f"w{k}": normal(1, 6, 3, seed=k) for k in range(count)}
    text = f"(float[4, 1, 3] x) => ({outputs}) {{ {layers} }}"
    source = onnx_file(tmp_path / "m.onnx", text, r=normal(1, 6, 2), **weights)
    result = lstmconv.convert(source, tmp_path / "m.tflite", verify=False)
    (note,) = result.diagnostics
    assert (note.code, len(note.places), result.notes) == ("layer-lowered", count, (note.text,))
    assert f"no GRU operator; likewise for {others}" in note.text
    report = json.loads(command("convert", source, "m.tflite", "--json").stdout)
    assert [each["text"] for each in report["diagnostics"]] == report["notes"]
    assert report["diagnostics"][0]["code"] == "layer-lowered"


def classes_in(annotation):
    if inspect.isclass(annotation) and not typing.get_origin(annotation):
        yield annotation
    for part in typing.get_args(annotation):
        yield from classes_in(part)


def returned_by(public):
    if not inspect.isclass(public):
        return [typing.get_type_hints(public)["return"]]
    members = (m for name, m in vars(public).items() if name == "__call__" or name[0] != "_")
    methods = (getattr(m, "fget", m) for m in members)
    returned = [typing.get_type_hints(m)["return"] for m in methods if inspect.isfunction(m)]
    fields = (kind for name, kind in typing.get_type_hints(public).items() if name[0] != "_")
    return [*returned, *fields]


@pytest.mark.parametrize("name", lstmconv.__all__)
def test_every_returned_type_is_exported_and_documented(name):
    public = getattr(lstmconv, name)
    found = (kind for each in returned_by(public) for kind in classes_in(each))
    assert {kind.__name__ for kind in found if "lstmconv" in kind.__module__} <= {*lstmconv.__all__}
    assert public.__doc__
    assert f"`{name}" in (FIXTURES.parent / "docs" / "library.md").read_text("utf-8")


def test_the_keywords_are_spelled_out_and_checked():
    parameters = inspect.signature(lstmconv.convert).parameters
    assert (parameters["cut_inputs"].default, parameters["verify"].default) == ((), True)
    assert Options.of(DEFAULTS) == Options()
    with pytest.raises(TypeError, match="quantize"):
        lstmconv.verify(GESTURES, GESTURES, quantize="int8")


def test_inspect_recovers_the_layers_once_for_all_targets(monkeypatch):
    calls, recover = [], driver._recover
    monkeypatch.setattr(driver, "_recover", lambda *a, **k: calls.append(1) or recover(*a, **k))
    lstmconv.inspect(FIXTURES / "gestures.onnx")
    assert len(calls) == 1
