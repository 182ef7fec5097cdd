"""A number that may stand for a length has one reading, or is refused until the user chooses."""

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv.cli.options import FLAGS
from lstmconv.errors import AmbiguousSizeError
from tests.passes.stream.stacks import LSTM, WIDTH, Stack, assert_streams
from tests.support import OnnxRuntime, assert_same, converted, normal, onnx_file, runtime

OLD, NEW, END = 12, 24, 2**63 - 1


def built(path, head, steps, number, is_baked=False, batch=1):
    """The head is written for a length of `number`. A reshape may build the sizes in."""
    stack, shape = Stack(), (batch, WIDTH, steps)
    y = stack.cell(stack.node("Reshape", "x", list(shape) if is_baked else [0, 0, 0]), LSTM)
    return stack.file(path, head(stack, y, number), shape)


def total(s, y):
    return s.node("ReduceSum", y, [2])


def conv(s, y, attributes="group = 1"):
    return s.node(f"Conv <{attributes}>", y, normal(WIDTH, WIDTH, 3))


def crop(s, y, start, stop):
    return s.node("Slice", y, [start], [stop], [2])


def skip(s, y, n, kernel):
    weights = normal(WIDTH, WIDTH, kernel)
    up = s.node(
        "ConvTranspose <strides = [2]>", conv(s, y, "strides = [2], pads = [2, 0]"), weights
    )
    return s.node("Mul", crop(s, up, 0, n), y)


def attention(s, y, n):
    scores = s.node("MatMul", s.node("Transpose <perm = [0, 2, 1]>", y), y)
    scores = s.node("Add", scores, np.triu(np.full((n, n), -np.inf, "float32")[None], 1))
    return s.node("MatMul", y, s.node("Softmax", scores))


def masked_mean(s, y, n):
    lengths = s.node("Add", s.node("ReduceMax", s.node("Abs", y), [1, 2]), np.float32(15))
    mask = s.node("Cast <to = 1>", s.node("Less", np.arange(n, dtype="float32"), lengths))
    return s.node("Div", total(s, s.node("Mul", mask, y)), total(s, mask))


TWO_READINGS = {
    "mean": lambda s, y, n: s.node("Div", total(s, y), np.float32(n)),
    "inverse": lambda s, y, n: total(s, s.node("Mul", y, np.float32(1 / n))),
    "root": lambda s, y, n: s.node("Div", total(s, y), np.float32(n**0.5)),
    "unbiased": lambda s, y, n: s.node("Div", total(s, y), np.float32(n - 1)),
    "twice the length": lambda s, y, n: s.node("Div", total(s, y), np.float32(2 * n)),
    "logarithm": lambda s, y, n: s.node(
        "Sub", s.node("ReduceLogSumExp", y, [2]), np.log(np.float32(n))
    ),
    "inner length": lambda s, y, n: s.node("Div", total(s, conv(s, y)), np.float32(n - 2)),
    "late slice": lambda s, y, n: crop(s, y, n - 3, END),
    "margins": lambda s, y, n: crop(s, y, 2, n - 1),
    "half": lambda s, y, n: crop(s, y, 0, n // 2),
    "third": lambda s, y, n: crop(s, y, 0, n // 3),
    "whole pool": lambda s, y, n: s.node(f"AveragePool <kernel_shape = [{n}]>", y),
    "resize": lambda s, y, n: s.node("Resize", y, '""', '""', [1, WIDTH, 2 * n]),
    "repeat": lambda s, y, n: s.node("Expand", s.node("ReduceMax", y, [2]), [1, 1, n]),
    "frames": lambda s, y, n: s.node("Reshape", y, [WIDTH, -1, n // 3]),
}
ONE_READING = {
    "sum": lambda s, y, n: total(s, y),
    "from the end": lambda s, y, n: crop(s, y, -10, END),
    "from before the start": lambda s, y, n: crop(s, y, -16, END),
    "up to past the end": lambda s, y, n: crop(s, y, 0, 20),
    "first steps": lambda s, y, n: crop(s, y, 0, 3),
    "differences": lambda s, y, n: s.node("Sub", crop(s, y, 1, n), crop(s, y, 0, n - 1)),
    "pool": lambda s, y, n: s.node("AveragePool <kernel_shape = [6], strides = [6]>", y),
    "cropped skip": lambda s, y, n: skip(s, y, n, 4),
    "crop of nothing": lambda s, y, n: skip(s, y, n, 2),
    "causal mask": attention,
    "positions": lambda s, y, n: s.node("Add", y, np.arange(n, dtype="float32")),
    "masked mean": masked_mean,
    "flattened pool": lambda s, y, n: s.node(
        "Unsqueeze",
        s.node(
            "Gemm", s.node("Flatten", s.node(f"MaxPool <kernel_shape = [{n}]>", y)), normal(3, 2)
        ),
        [2],
    ),
    "each step twice": lambda s, y, n: s.node(
        "Reshape", s.node("Tile", s.node("Unsqueeze", y, [3]), [1, 1, 1, 2]), [0, 0, 2 * n]
    ),
}


@pytest.mark.parametrize(
    ("name", "is_baked"),
    [*((k, True) for k in TWO_READINGS), *((k, False) for k in TWO_READINGS if k != "frames")],
)
def test_two_readings_are_refused_and_each_can_be_chosen(name, is_baked, tmp_path):
    head, x = TWO_READINGS[name], normal(1, WIDTH, NEW)
    source = built(tmp_path / "m.onnx", head, OLD, OLD, is_baked)
    with pytest.raises(AmbiguousSizeError) as caught:
        lstmconv.load(source, shapes={"x": x.shape})
    (key,), (problem,) = caught.value.nodes, caught.value.problems
    for reading, number in (("scales", NEW), ("fixed", OLD)):
        assert f"assume={ {key: reading} }" in problem.hint
        options = {"shapes": {"x": x.shape}, "assume": {key: reading}}
        (target,) = lstmconv.convert(source, tmp_path / "o.onnx", **options).files
        right = OnnxRuntime(built(tmp_path / "other.onnx", head, NEW, number))(x)
        assert_same(runtime(target)(x), right)


FRACTIONS = {
    "half of few": (5, lambda s, y, n: crop(s, y, 0, n // 2)),
    "half, rounded down": (7, lambda s, y, n: crop(s, y, 0, n // 2)),
    "fifth": (27, lambda s, y, n: crop(s, y, 0, n // 5)),
    "all but a quarter": (16, lambda s, y, n: crop(s, y, n // 4, END)),
    "from a quarter to the last": (17, lambda s, y, n: crop(s, y, n // 4, -1)),
    "one step": (30, lambda s, y, n: s.node("Gather <axis = 2>", y, [n // 5])),
}


@pytest.mark.parametrize("is_baked", [False, True])
@pytest.mark.parametrize("name", FRACTIONS)
def test_an_early_bound_may_be_a_fraction_of_the_length(name, is_baked, tmp_path):
    (old, head), x = FRACTIONS[name], normal(1, WIDTH, 41)
    source = built(tmp_path / "m.onnx", head, old, old, is_baked)
    with pytest.raises(AmbiguousSizeError, match="of the axis") as caught:
        lstmconv.load(source, shapes={"x": x.shape})
    for reading, number in (("scales", 41), ("fixed", old)):
        assume = dict.fromkeys(caught.value.nodes, reading)
        target = converted(source, tmp_path / "o.tflite", shapes={"x": x.shape}, assume=assume)
        right = OnnxRuntime(built(tmp_path / "other.onnx", head, 41, number))(x)
        assert_same(runtime(target)(x), right)


@pytest.mark.parametrize("is_baked", [False, True])
@pytest.mark.parametrize("shape", [(1, WIDTH, 23), ("batch", WIDTH, "time")])
@pytest.mark.parametrize("name", ONE_READING)
def test_one_reading_is_taken(name, shape, is_baked, tmp_path):
    source = built(tmp_path / "m.onnx", ONE_READING[name], OLD, OLD, is_baked, batch=2)
    session = runtime(converted(source, tmp_path / "o.tflite", shapes={"x": shape}))
    for steps in (23, 8) if "time" in shape else (23,):
        x, other = normal(1, WIDTH, steps), tmp_path / "other.onnx"
        assert_same(session(x), OnnxRuntime(built(other, ONE_READING[name], steps, steps))(x))


@pytest.mark.parametrize("name", sorted(TWO_READINGS.keys() - {"frames"}))
def test_nothing_is_asked_where_the_length_stays(name, tmp_path):
    source = built(tmp_path / "m.onnx", TWO_READINGS[name], OLD, OLD, is_baked=True)
    assert lstmconv.load(source, shapes={"x": (2, WIDTH, OLD)}).outputs[0].shape[0] == 2


def test_same_padding_in_numbers_is_asked_about_where_it_differs(tmp_path):
    def head(s, y, n):
        return conv(s, y, f"strides = [2], pads = [{n % 2}, 1]")

    source, x = built(tmp_path / "m.onnx", head, OLD, OLD), normal(1, WIDTH, 17)
    lstmconv.load(source, shapes={"x": (1, WIDTH, NEW)})
    with pytest.raises(AmbiguousSizeError) as caught:
        lstmconv.load(source, shapes={"x": x.shape})
    assume = dict.fromkeys(caught.value.nodes, "scales")
    target = converted(source, tmp_path / "o.onnx", shapes={"x": x.shape}, assume=assume)
    assert_same(runtime(target)(x), OnnxRuntime(built(tmp_path / "17.onnx", head, 17, 17))(x))


def test_all_questions_come_at_once_and_a_wrong_key_lists_them(tmp_path):
    def head(s, y, n):
        return s.node("Add", TWO_READINGS["mean"](s, y, n), crop(s, y, n - 3, END))

    source, shapes = built(tmp_path / "m.onnx", head, OLD, OLD), {"x": (1, WIDTH, NEW)}
    with pytest.raises(AmbiguousSizeError) as caught:
        lstmconv.load(source, shapes=shapes)
    assert sorted(caught.value.nodes) == ["node_6", "node_7"]
    with pytest.raises(lstmconv.UsageError, match="one of node_7, node_6"):
        lstmconv.load(
            source, shapes=shapes, assume={"node_6": "fixed", "node_7": "fixed", "node_8": "fixed"}
        )


@pytest.mark.parametrize("text", ["node_6 = Scales", "node_6=scales\r", "node 6 (ONNX Div)=scales"])
def test_an_assumption_may_be_typed_loosely(text, tmp_path):
    source, x = built(tmp_path / "m.onnx", TWO_READINGS["mean"], OLD, OLD), normal(1, WIDTH, NEW)
    assume = FLAGS["assume"].parse([text])
    target = converted(source, tmp_path / "o.onnx", shapes={"x": x.shape}, assume=assume)
    assert_same(runtime(target)(x), OnnxRuntime(built(source, TWO_READINGS["mean"], NEW, NEW))(x))


@pytest.mark.parametrize("form", ["loop", "unrolled"])
@pytest.mark.parametrize("start", [-10, -16])
def test_a_slice_from_the_end_behind_a_recovered_layer(form, start, tmp_path):
    plain = built(tmp_path / "plain.onnx", lambda s, y, n: y, OLD, OLD, is_baked=True)
    model = onnx.load(source := converted(plain, tmp_path / "m.onnx", lstm=form))
    bounds = {"start": [start], "stop": [END], "axis": [2]}
    arrays = (onnx.numpy_helper.from_array(np.array(v), k) for k, v in bounds.items())
    model.graph.initializer.extend(arrays)
    model.graph.node.append(onnx.helper.make_node("Slice", ["y", *bounds], ["last"]))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("last", 1, [None] * 3))
    del model.metadata_props[:]
    onnx.save(model, source)
    x, target = normal(1, WIDTH, NEW), tmp_path / "o.onnx"
    if start < -OLD and form == "unrolled":  # simplifying drops a slice that takes everything
        with pytest.raises(AmbiguousSizeError, match="from -16"):
            converted(source, target, shapes={"x": x.shape})
        return
    (whole,) = OnnxRuntime(built(plain, lambda s, y, n: y, NEW, NEW))(x)
    session = runtime(converted(source, target, shapes={"x": x.shape}))
    assert_same(session(x), [whole[..., start:]])


def test_a_bound_that_the_file_computes_is_not_taken_for_a_number(tmp_path):
    def head(s, y, n):
        quarter = s.node("Div", s.node("Gather", s.node("Shape", y), [2]), [4])
        return s.node("Slice", y, [0], quarter, [2])

    shapes = {"x": (1, WIDTH, NEW)}
    model = lstmconv.load(built(tmp_path / "m.onnx", head, OLD, OLD), shapes=shapes)
    assert model.outputs[0].shape == (1, WIDTH, NEW // 4)
    with pytest.raises(AmbiguousSizeError, match="computes its numbers"):
        lstmconv.load(built(tmp_path / "baked.onnx", head, OLD, OLD, True), shapes=shapes)


@pytest.mark.parametrize("form", ["Identity", "Sqrt"])
def test_a_divisor_that_the_file_reads_from_the_only_such_axis_follows_it(form, tmp_path):
    def head(s, y, n, axis=2):
        count = s.node("Cast <to = 1>", s.node("Gather", s.node("Shape", y), [axis]))
        return s.node("Div", total(s, y), s.node(form, count))

    x = normal(1, WIDTH, NEW)
    source = built(tmp_path / "m.onnx", head, OLD, OLD, is_baked=True)
    target = converted(source, tmp_path / "o.tflite", shapes={"x": x.shape})
    assert_same(runtime(target)(x), OnnxRuntime(built(source, head, NEW, NEW))(x))
    source = built(source, lambda s, y, n: head(s, y, n, 1), WIDTH, WIDTH, is_baked=True)
    with pytest.raises(AmbiguousSizeError):
        lstmconv.load(source, shapes={"x": x.shape})


def test_a_table_behind_a_stride_takes_no_dynamic_length(tmp_path):
    def head(s, y, n):
        return s.node("Add", conv(s, y, "strides = [2], pads = [1, 1]"), normal(WIDTH, n // 2))

    with pytest.raises(lstmconv.UnsupportedError, match="a value for each of the 6"):
        lstmconv.load(built(tmp_path / "m.onnx", head, OLD, OLD), shapes={"x": (1, WIDTH, "time")})


@pytest.mark.parametrize("kernel", [2, 4])
def test_a_cropped_skip_streams(kernel, tmp_path):
    def head(s, y, n):
        return skip(s, y, n, kernel)

    source = built(tmp_path / "m.onnx", head, OLD, OLD)
    assert_streams(source, tmp_path / "s.tflite", 2, normal(1, WIDTH, OLD), verify=True)


@pytest.mark.parametrize(("start", "says_so"), [(-1, True), (0, False)])
def test_a_stream_with_an_answer_for_the_clip_says_to_reset(start, says_so, tmp_path):
    source = built(tmp_path / "m.onnx", lambda s, y, n: crop(s, y, start, END), OLD, OLD)
    notes = lstmconv.convert(source, tmp_path / "s.onnx", stream=1, verify=False).notes
    assert ("reset the state between clips" in " ".join(notes)) == says_so


def test_a_stream_that_keeps_nothing_says_so(tmp_path):
    source = onnx_file(
        tmp_path / "m.onnx", "(float[1, t, 3] x) => (float[1, t, 3] y) { y = Sin(x) }"
    )
    options = {"shapes": {"x": (1, "time", 3)}, "stream": 1, "verify": False}
    notes = lstmconv.convert(source, tmp_path / "s.onnx", **options).notes
    assert "it needs no state" in " ".join(notes)
