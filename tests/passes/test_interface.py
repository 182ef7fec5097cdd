"""State and axes are decided once, kept on the model, and recorded in the files that we write."""

import json
import re

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv.formats import recorded
from lstmconv.formats.tflite.decoder import decode
from lstmconv.ir import Axes
from tests.formats.tflite.graphs import Graph, save
from tests.passes.stream.stacks import WIDTH, Stack
from tests.regressions.support import FILES
from tests.support import (
    FIXTURES,
    LiteRt,
    assert_same,
    converted,
    loaded,
    normal,
    onnx_file,
    runtime,
)

DENOISER = FIXTURES / "denoiser.onnx"
CELL = {"W": normal(1, 16, 3), "R": normal(1, 16, 4), "one": np.float32(1)}
SUFFIXES = [".onnx", ".tflite", ".nnapi.json"]


def codes(result):
    return {note.code for note in result.diagnostics}


def pairs(source):
    return {each.name: each.output for each in lstmconv.load(source).state if each.output}


def fed_back(call, frames, state):
    results = []
    for frame in frames:
        y, *state = call(*frame, *state)
        results.append(y)
    return results


def zeros_for_state(path):
    return [np.zeros(each.shape, each.dtype) for each in lstmconv.load(path).state if each.output]


GATES = {
    "product": "keep = Sub(one, start) g = Mul(h, keep) d = Mul(keep, c)",
    "select": "s = Greater(start, half) g = Where(s, zero, h) d = Where(s, zero, c)",
    "learned": "keep = Sub(one, start) k = Mul(h, keep) f = Mul(first, start) g = Add(k, f) "
    "d = Mul(c, keep)",
}


def policy(path, gate):
    graph = f"""(float[1,1,3] x, float[1,1,1] start, float[1,1,4] h, float[1,1,4] c)
        => (float[1,1,1,4] y, float[1,1,4] hn, float[1,1,4] cn)
        {{ {gate} s0, hn, cn = LSTM<hidden_size=4>(x, W, R, , , g, d) y = Tanh(s0) }}"""
    numbers = {"half": np.float32(0.5), "zero": np.float32(0), "first": normal(1, 1, 4)}
    return onnx_file(path, graph, **CELL, **numbers)


@pytest.mark.parametrize("gate", GATES)
def test_state_behind_a_gate_is_carried_with_its_gate(gate, tmp_path):
    source = policy(tmp_path / "m.onnx", GATES[gate])
    assert pairs(source) == {"h": "hn", "c": "cn"}
    frames = [(normal(1, 1, 3, seed=k), np.float32([[[k == 2]]])) for k in range(5)]
    call = LiteRt(lstmconv.convert(source, tmp_path / "m.tflite", state="carry").files[0])
    expected = fed_back(runtime(source), frames, zeros_for_state(source))
    assert_same([call(*frame)[0] for frame in frames], expected)


@pytest.mark.parametrize(("output", "found"), [("hn", {}), ("h_out", {"h": "h_out"})])
def test_a_gate_that_chooses_between_two_inputs_leaves_it_to_the_names(output, found, tmp_path):
    graph = f"""(float[1,1,3] x, bool[1,1,1] start, float[1,1,4] z, float[1,1,4] h)
        => (float[1,1,1,4] y, float[1,1,4] {output}) {{
        g = Where(start, z, h) s, {output} = LSTM<hidden_size=4>(x, W, R, , , g) y = Tanh(s) }}"""
    assert pairs(onnx_file(tmp_path / "m.onnx", graph, **CELL)) == found


def test_a_masked_output_is_data_where_the_state_is_returned_too(tmp_path):
    graph = """(float[1,1,3] x, float[1,1,1] m, float[1,1,4] h) => (float[1,1,4] y, float[1,1,4] hn)
        { s, hn = LSTM<hidden_size=4>(x, W, R, , , h) y = Mul(hn, m) }"""
    assert pairs(onnx_file(tmp_path / "m.onnx", graph, **CELL)) == {"h": "hn"}


def test_a_buffer_of_past_inputs_may_come_first(tmp_path):
    graph = """(float[3] past, float[1] x) => (float[4] y, float[3] past_out)
        { all = Concat<axis=0>(past, x) y = Tanh(all) past_out = Slice(all, first, last) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, first=np.int64([1]), last=np.int64([4]))
    assert pairs(source) == {"past": "past_out"}


def test_a_scaled_input_that_starts_a_layer_is_no_state_and_the_option_says_so(tmp_path):
    source = policy(tmp_path / "m.onnx", "g = Mul(h, half) d = Mul(c, first)")
    result = lstmconv.convert(source, tmp_path / "m.tflite", state="carry")
    assert (len(result.inputs), "option-ignored" in codes(result)) == (4, True)
    samples = {"x": normal(4, 1, 1, 3), "start": normal(4, 1, 1, 1)}
    with pytest.raises(lstmconv.UsageError, match=re.escape("state_pairs={'h': 'hn'}")):
        lstmconv.convert(source, format="tflite", quantize="int8", calibration=samples)


@pytest.mark.parametrize(
    "options",
    [
        {"state": "reset"},
        {"drop_cell_clip": True},
        {"lstm": "loop"},
        {"quantize": "float32"},
        {"quantize": "dynamic"},
        {"state": "explicit"},
    ],
    ids=str,
)
def test_an_option_that_finds_nothing_to_act_on_says_so(options, tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[2,3] x) => (float[2,3] y) { y = Tanh(x) }")
    assert codes(lstmconv.convert(source, format="tflite", verify=False, **options)) == {
        "option-ignored"
    }


def test_a_seed_that_no_output_reads_is_no_state(tmp_path):
    data = np.load(FILES / "dropout_seed/data.npz")
    result = lstmconv.convert(FILES / "dropout_seed/m.tflite", tmp_path / "m.onnx")
    assert (len(result.inputs), len(result.outputs)) == (1, 1)
    assert "variable-frozen" in codes(result)
    assert_same([runtime(result.files[0])(x)[0] for x in data["x"]], data["expected"])


def test_a_stream_that_the_first_release_wrote_keeps_its_state(tmp_path):
    data = np.load(FILES / "released_stream/data.npz")
    path = lstmconv.convert(FILES / "released_stream/m.tflite", tmp_path / "m.onnx").files[0]
    frames = [(x,) for x in data["x"]]
    assert_same(fed_back(runtime(path), frames, zeros_for_state(path)), data["expected"])


@pytest.mark.parametrize("suffix", [".onnx", ".nnapi.json"])
def test_state_that_we_wrote_is_kept_and_an_accident_is_still_reset(suffix, tmp_path):
    meant = converted(FIXTURES / "gestures.onnx", tmp_path / "a.tflite", state="carry")
    accident = converted(FIXTURES / "keras2_bidirectional.tflite", tmp_path / "b.tflite")
    assert pairs(converted(meant, tmp_path / f"a{suffix}"))
    assert not pairs(converted(accident, tmp_path / f"b{suffix}"))


def test_a_stream_that_is_quantized_later_has_one_scale_for_each_pair(tmp_path):
    stream = converted(DENOISER, tmp_path / "live.onnx", stream=1)
    frames = normal(200, 1, 1, 16)
    result = lstmconv.convert(stream, tmp_path / "q.tflite", quantize="int8", calibration=frames)
    scales = {each.name: (each.scale, each.zero_point) for each in result.inputs + result.outputs}
    assert "history0" in pairs(stream)
    assert all(scales[name] == scales[output] for name, output in pairs(stream).items())


@pytest.mark.parametrize("recorded_too", [True, False])
def test_a_stream_that_is_carried_later_keeps_all_its_state_inside(recorded_too, tmp_path):
    stream = converted(DENOISER, tmp_path / "live.onnx", stream=1)
    if not recorded_too:
        proto = onnx.load(stream)
        del proto.metadata_props[:]
        onnx.save(proto, stream)
    call = LiteRt(lstmconv.convert(stream, tmp_path / "m.tflite", state="carry").files[0])
    frames = [(frame,) for frame in normal(6, 1, 1, 16)]
    expected = fed_back(runtime(stream), frames, zeros_for_state(stream))
    assert_same([call(*frame)[0] for frame in frames], expected)


@pytest.mark.parametrize("bands", ["Identity(x)", 'Einsum<equation="ab,bcd->acd">(bank, x)'])
def test_a_layer_across_frequency_gains_no_state(bands, tmp_path):
    graph = f"""(float[5,1,3] x, float[1,5,4] h) => (float[1,1,5,4] y, float[1,5,4] hn) {{
        b = {bands}
        f = GRU<hidden_size=4>(b, W, R)
        rows = Reshape(f, shape)
        s, hn = GRU<hidden_size=4>(rows, V, R, , , h)
        y = Tanh(s) }}"""
    weights = {"W": normal(1, 12, 3), "V": normal(1, 12, 4), "R": normal(1, 12, 4, seed=1)}
    weights["bank"] = normal(5, 5)
    source = onnx_file(tmp_path / "m.onnx", graph, **weights, shape=np.int64([1, 5, 4]))
    frames = [(frame,) for frame in normal(3, 5, 1, 3)]
    expected = fed_back(runtime(source), frames, zeros_for_state(source))
    carried = lstmconv.convert(source, tmp_path / "m.tflite", state="carry").files[0]
    call, back = LiteRt(carried), converted(carried, tmp_path / "back.onnx")
    assert_same([call(*frame)[0] for frame in frames], expected)
    assert_same(fed_back(runtime(back), frames, zeros_for_state(back)), expected)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_records_named_pairs_and_axes(suffix, tmp_path):
    graph = """(float[1,1,3] x, float[1,1,3] total) => (float[1,1,1,4] y, float[1,1,3] new)
        { new = Add(total, x) y = LSTM<hidden_size=4>(new, W, R) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, **CELL)
    path = converted(source, tmp_path / f"o{suffix}", state_pairs={"total": "new"})
    assert (pairs(source), pairs(path)) == ({}, {"total": "new"})
    stream = converted(FIXTURES / "pytorch_gru.onnx", tmp_path / f"t{suffix}")
    assert loaded(stream).interface.axes == {"x": Axes(time=1, batch=0)}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_learned_initial_state_travels_with_the_file(suffix, tmp_path):
    source, x = FIXTURES / "pytorch_learned_state.onnx", normal(2, 7, 6)
    path = converted(source, tmp_path / f"m{suffix}", state="explicit", shapes={"x": x.shape})
    reset = lstmconv.convert(path, tmp_path / "reset.onnx", state="reset").files[0]
    expected = runtime(source)(x)
    assert_same([lstmconv.Session(path)({"x": x})["y"]], expected)
    assert_same(runtime(reset)(x), expected)


def test_a_time_major_stream_of_one_frame_remembers_which_axis_is_the_batch(tmp_path):
    graph = "(float[9,1,3] x) => (float[9,1,1,4] y) { y = LSTM<hidden_size=4>(x, W, R) }"
    stream = converted(onnx_file(tmp_path / "m.onnx", graph, **CELL), tmp_path / "s.onnx", stream=1)
    (layer,) = lstmconv.load(stream, shapes={"x": (1, 5, 3)}).lstms
    assert (layer.steps, layer.batch) == (1, 5)


@pytest.mark.parametrize(
    "record",
    [
        "{",
        "[]",
        '{"state": [1]}',
        '{"axes": {"x": 3}}',
        '{"state": [{"input": "gone", "output": "y"}], "axes": {"x": {"time": 9}}}',
    ],
)
def test_a_record_that_does_not_fit_is_ignored(record, tmp_path):
    proto = onnx.load(DENOISER)
    onnx.helper.set_model_props(proto, {recorded.KEY: f'{{"serving_default": {record}}}'})
    onnx.save(proto, path := tmp_path / "m.onnx")
    assert loaded(path).interface == loaded(DENOISER).interface


def test_a_filter_from_x_to_x_out_has_no_state(tmp_path):
    graph = """(float[2] x, float[2] s) => (float[2] x_out, float[2] s_out)
        { s_out = Add(x, s) x_out = Tanh(s_out) }"""
    assert pairs(onnx_file(tmp_path / "m.onnx", graph)) == {"s": "s_out"}


@pytest.mark.parametrize("order", ["audio h c", "h c audio"])
def test_audio_is_no_state_beside_the_state_of_its_layer(order, tmp_path):
    ports = {"audio": "float[1,1,4] audio", "h": "float[1,1,4] h", "c": "float[1,1,4] c"}
    graph = f"""({", ".join(map(ports.get, order.split()))})
        => (float[1,1,4] audio_out, float[1,1,4] hn, float[1,1,4] cn, float[1,1,4] speech) {{
        y, hn, cn = LSTM<hidden_size=4>(audio, R, R, , , h, c)
        audio_out = Mul(audio, hn) speech = Sigmoid(hn) }}"""
    assert pairs(onnx_file(tmp_path / "m.onnx", graph, **CELL)) == {"h": "hn", "c": "cn"}


def test_a_layer_behind_a_stride_in_time_gains_state(tmp_path):
    graph = """(float[4,1,3] x, float[1,1,4] h) => (float[2,1,1,4] y, float[1,1,4] hn) {
        s, hn = GRU<hidden_size=4>(x, W, R, , , h)
        pairs = Reshape(s, shape)
        y = GRU<hidden_size=4>(pairs, V, R) }"""
    weights = {"W": normal(1, 12, 3), "V": normal(1, 12, 8), "R": normal(1, 12, 4)}
    source = onnx_file(tmp_path / "m.onnx", graph, **weights, shape=np.int64([2, 1, 8]))
    path = converted(source, tmp_path / "o.onnx", state="explicit")
    assert pairs(path) == {"h": "hn", "gru1_h": "gru1_h_out"}


def test_an_accident_is_meant_once_the_user_asks_to_carry_it(tmp_path):
    path = converted(FIXTURES / "keras2_long_memory.tflite", tmp_path / "m.tflite", state="carry")
    assert pairs(converted(path, tmp_path / "m.onnx"))


@pytest.mark.parametrize("options", [{"shapes": {"x": (4, 7, 6)}}, {"keep_outputs": ["y"]}])
def test_a_learned_initial_state_outlasts_another_batch_and_a_cut(options, tmp_path):
    source, x = FIXTURES / "pytorch_learned_state.onnx", normal(4, 7, 6)
    batch = 2 if "shapes" in options else 4
    path = converted(source, tmp_path / "m.onnx", state="explicit", shapes={"x": (batch, 7, 6)})
    reset = lstmconv.convert(path, tmp_path / "reset.onnx", state="reset", **options).files[0]
    assert_same(runtime(reset)(x), runtime(source)(x))


def test_time_is_followed_through_a_stride_to_a_length_that_the_features_have(tmp_path):
    stack = Stack()
    strided = stack.node("MaxPool <kernel_shape = [2], strides = [2]>", "x")
    source = stack.file(tmp_path / "m.onnx", stack.cell(strided), (1, WIDTH, 2 * WIDTH))
    assert loaded(source).interface.axes == {"x": Axes(time=2, batch=0)}


def test_a_signature_without_time_stays_beside_a_stream(tmp_path):
    main, head = Graph(), Graph("head")
    scaled = main.op("MUL", main.input(normal(1, 6, 2), "x"), np.float32([6]))
    main.op("CUMSUM", scaled, 1, called="y", Exclusive=False)
    product = head.op("FULLY_CONNECTED", head.input(normal(3, 4), "z"), normal(2, 4))
    head.op("TANH", product, called="p")
    source = save(tmp_path / "m.tflite", serving_default=main, head=head)
    result = lstmconv.convert(source, tmp_path / "o.tflite", stream=2)
    assert list(decode(memoryview(result.files[0].read_bytes())).signatures) == [
        "serving_default",
        "head",
    ]
    assert result.inputs[0].shape == (1, 2, 2)
    assert lstmconv.load(result.files[0], signature="head").inputs[0].shape == (3, 4)


def test_a_graph_file_is_version_2_only_if_it_has_metadata(tmp_path):
    made = lstmconv.make(tmp_path / "made.nnapi.json")[0].model
    again = converted(made, tmp_path / "again.nnapi.json")
    assert [json.loads(path.read_text())["version"] for path in (made, again)] == [1, 2]
