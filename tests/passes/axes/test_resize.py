"""A model that was fixed at one size gives, at another, what its dynamic original gives."""

import numpy as np
import pytest

import lstmconv
from lstmconv import UnsupportedError, UsageError, ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import AmbiguousSizeError
from lstmconv.passes.axes.factors import Layouts
from lstmconv.passes.axes.resize import resize
from tests.passes.recover.cells import INPUTS, Cell, Style, layer, looped
from tests.passes.stream.stacks import WIDTH, Stack
from tests.support import (
    OnnxRuntime,
    assert_same,
    converted,
    exported,
    loaded,
    normal,
    onnx_file,
    runtime,
)

ANY = ("B", WIDTH, "T")
FREE = {"x": ("batch", WIDTH, "time")}


def fixed(stack, y, folder, shape, suffix="tflite", rank=3):
    """The dynamic original, and a file that has these sizes built in."""
    original = stack.file(folder / "m.onnx", y, ANY, rank)
    return OnnxRuntime(original), converted(
        original, folder / f"fixed.{suffix}", shapes={"x": shape}
    )


def assuming(reading, source, target, **options):
    """Convert, with this answer to each question."""
    try:
        return converted(source, target, **options)
    except AmbiguousSizeError as error:
        return converted(source, target, assume=dict.fromkeys(error.nodes, reading), **options)


@pytest.mark.parametrize("seed", range(24))
def test_random_stacks(seed, tmp_path):
    stack = Stack(seed)
    y, has_head = stack.random_layers("x"), seed % 3 == 0
    # TFLite's average pool takes no explicit padding, so such a file has a divisor for each step.
    is_portable = "AveragePool" not in "".join(stack.lines)
    y = stack.node("Gather <axis = 2>", y, -1) if has_head else y
    shape, suffix = (
        (1 + seed % 2, WIDTH, 24 * stack.stride),
        ["tflite", "onnx"][seed // 2 % 2 if is_portable else 1],
    )
    original, source = fixed(stack, y, tmp_path, shape, suffix, 3 - has_head)
    x = normal(3, WIDTH, 31 * stack.stride)
    for name, shapes in (("free.onnx", FREE), ("other.tflite", {"x": x.shape})):
        target = assuming("scales", source, tmp_path / name, shapes=shapes)
        assert_same(runtime(target)(x), original(x), 1e-4)


@pytest.mark.parametrize("shape", [(-1, 8, 3), (3, 8, 3), (1, 16, 3), ("b", "t", 3)])
@pytest.mark.parametrize("target", [[8, -1, 3], [8, 1, 3]])
def test_a_reshape_that_stands_for_a_transpose(target, shape, tmp_path):
    text = """(float[{}, 3] x) => (float[?, 4] y) {{
        steps = {}
        all, h = LSTM <hidden_size = 4> (steps, w, r)
        y = Squeeze(h, zero)
    }}"""
    arrays = {"w": normal(1, 16, 3), "r": normal(1, 16, 4), "zero": [0], "target": target}
    source = onnx_file(tmp_path / "m.onnx", text.format("1, 8", "Reshape(x, target)"), **arrays)
    general = text.format("B, T", "Transpose <perm = [1, 0, 2]> (x)")
    x = normal(*(size if size in (1, 3, 8, 16) else 5 for size in shape))
    expected = OnnxRuntime(onnx_file(tmp_path / "any.onnx", general, **arrays))(x)
    assert_same(runtime(converted(source, tmp_path / "o.onnx", shapes={"x": shape}))(x), expected)


def test_an_axis_that_is_declared_dynamic_and_works_at_one_size(tmp_path):
    stack = Stack()
    y = stack.cell(stack.node("Reshape", "x", [1, WIDTH, 8]))
    source = stack.file(tmp_path / "m.onnx", y, ("B", WIDTH, 8))
    x, target = (
        normal(2, WIDTH, 8),
        converted(source, tmp_path / "o.onnx", shapes={"x": (-1, WIDTH, 8)}),
    )
    rows = [OnnxRuntime(source)(row[None])[0] for row in x]
    assert_same(runtime(target)(x), [np.concatenate(rows)])


def test_state_takes_the_new_batch(tmp_path):
    stack = Stack()
    original, source = fixed(stack, stack.cell("x", ("LSTM", 4)), tmp_path, (1, WIDTH, 4))
    source = converted(source, tmp_path / "state.onnx", state="explicit")
    result = lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": (2, WIDTH, 4)})
    assert [each.shape for each in result.inputs[1:]] == [(2, WIDTH)] * 2
    x, zeros = normal(2, WIDTH, 4), np.zeros((2, WIDTH), "float32")
    assert_same(runtime(result.files[0])(x, zeros, zeros)[:1], original(x))


def test_one_step_becomes_many(tmp_path):
    stack = Stack()
    original, source = fixed(stack, stack.cell("x", ("LSTM", 4)), tmp_path, (1, WIDTH, 1))
    x = normal(1, WIDTH, 6)
    shapes = {"x": (1, WIDTH, "time")}
    with pytest.raises(AmbiguousSizeError, match="has one step"):
        lstmconv.load(source, shapes=shapes)
    result = lstmconv.convert(
        source, tmp_path / "o.onnx", shapes=shapes, assume={"input_x": "fixed"}
    )
    assert_same(runtime(result.files[0])(x), original(x))


def test_a_loop_that_is_no_layer_takes_the_new_sizes(tmp_path):
    cell = Cell(Style("rnn", squash=lambda x: ops.mul(x, ops.sigmoid(x))))
    for name, sizes in (("small", (1, 4)), ("large", (3, 7))):
        exported(layer(cell, looped, batch=sizes[0], steps=sizes[1]), tmp_path / f"{name}.onnx")
    (port,) = lstmconv.load(tmp_path / "large.onnx").inputs
    x, shapes = normal(*port.shape), {port.name: port.shape}
    result = lstmconv.convert(tmp_path / "small.onnx", tmp_path / "o.onnx", shapes=shapes)
    assert port.shape[-1] == INPUTS
    assert_same(runtime(result.files[0])(x), runtime(tmp_path / "large.onnx")(x))


def test_same_padding_follows_the_length(tmp_path):
    stack = Stack()
    y = stack.node(
        'Conv <auto_pad = "SAME_UPPER", strides = [2]>', "x", stack.weight(WIDTH, WIDTH, 3)
    )
    original, source = fixed(stack, stack.cell(y), tmp_path, (1, WIDTH, 9))
    x = normal(1, WIDTH, 12)
    assert_same(runtime(converted(source, tmp_path / "o.onnx", shapes=FREE))(x), original(x))


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda s, y: s.node("Add", y, s.weight(12)), "a value for each of the 12 positions"),
        (lambda s, y: s.node("MatMul", y, s.weight(12, 2)), "weights are for an axis of 12"),
        (lambda s, y: s.node("Slice", y, [7], [8], [2]), "at neither end"),
    ],
)
def test_what_is_made_for_the_old_size_is_refused(after, words, tmp_path):
    stack = Stack()
    source = stack.file(tmp_path / "m.onnx", after(stack, stack.cell("x")), (1, WIDTH, 12))
    with pytest.raises(UnsupportedError, match=words):
        lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": (1, WIDTH, 20)})


@pytest.mark.parametrize("shape", [(3, WIDTH, 8), (1, WIDTH, 5), ("b", WIDTH, "t")])
def test_rows_and_prefixes_are_compared_with_the_source(shape, tmp_path):
    stack = Stack()
    _, source = fixed(stack, stack.cell(stack.skip("x")), tmp_path, (1, WIDTH, 8))
    checks = lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": shape}).verification.gates
    assert {c.reference_runtime for c in checks if "at other sizes" in c.other} == {"LiteRT"}


def test_rows_that_are_mixed_up_do_not_pass(monkeypatch, tmp_path):
    def mixed(self, *arguments):
        y = reshaped(self, *arguments)
        return ops.reshape(ops.transpose(y, range(y.rank)[::-1]), y.shape)

    reshaped, stack = Layouts.reshaped, Stack()
    y = stack.node("Reshape", stack.node("Transpose <perm = [0, 2, 1]>", "x"), [8, WIDTH])
    weights = stack.weight(1, 4, WIDTH), stack.weight(1, 4, 1)
    y = stack.node("LSTM <hidden_size = 1>", stack.node("Unsqueeze", y, [1]), *weights)
    source = stack.file(tmp_path / "m.onnx", y, (1, WIDTH, 8), rank=4)
    monkeypatch.setattr(Layouts, "reshaped", mixed)
    with pytest.raises(lstmconv.VerificationError, match="others of its batch"):
        lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": (3, WIDTH, 8)})


@pytest.mark.parametrize("size", [0, -2, "2b", 1.5])
def test_what_is_no_size(size, tmp_path):
    stack = Stack()
    with pytest.raises(UsageError, match="names or -1"):
        lstmconv.load(stack.file(tmp_path / "m.onnx", "x"), shapes={"x": (size, WIDTH, 4)})


def baked(stack, shape):
    """The input behind a reshape to its own fixed shape, so that the graph takes no other."""
    return stack.node("Reshape", "x", list(shape))


@pytest.mark.parametrize(
    "window",
    [
        "MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1>",
        "AveragePool <kernel_shape = [3], strides = [2], ceil_mode = 1>",
        'Conv <strides = [2], auto_pad = "SAME_LOWER">',
        "Conv <strides = [2], pads = [0, 1]>",
    ],
)
def test_padding_keeps_the_meaning_that_the_file_gives_it(window, tmp_path):
    files = []
    for shape in ((1, WIDTH, 12), (1, WIDTH, 17)):
        stack = Stack()
        weights = [normal(WIDTH, WIDTH, 3)] if "Conv" in window else []
        y = stack.cell(stack.node(window, baked(stack, shape), *weights))
        files.append(stack.file(tmp_path / f"{shape[2]}.onnx", y, shape))
    x = normal(1, WIDTH, 17)
    target = assuming("fixed", files[0], tmp_path / "o.onnx", shapes={"x": x.shape})
    assert_same(runtime(target)(x), OnnxRuntime(files[1])(x))


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
@pytest.mark.parametrize(
    ("head", "rank"),
    [
        (lambda s, y: s.node("ReduceMean", y, [2]), 3),
        (lambda s, y: s.node("GlobalMaxPool", y), 3),
        (lambda s, y: s.node("Slice", y, [-1], [1 << 40], [2]), 3),
        (lambda s, y: s.node("Resize", y, '""', np.float32([1, 1, 2])), 3),
    ],
)
def test_an_output_has_its_batch_where_the_input_has(head, rank, suffix, tmp_path):
    stack = Stack()
    original, source = fixed(
        stack, head(stack, stack.cell("x")), tmp_path, (1, WIDTH, 12), suffix, rank
    )
    x = normal(2, WIDTH, 12)
    assert_same(
        runtime(converted(source, tmp_path / "o.onnx", shapes={"x": x.shape}))(x), original(x)
    )


def test_an_axis_that_strides_bring_down_to_1_is_no_batch(tmp_path):
    stack = Stack()
    y = stack.node("Conv <strides = [2]>", "x", stack.weight(WIDTH, WIDTH, 3))
    original, source = fixed(stack, stack.node("CumSum", y, 2), tmp_path, (1, WIDTH, 3), "onnx")
    x = normal(1, WIDTH, 9)
    model = loaded(source)
    target = tmp_path / "o.onnx"
    exported(resize(model, {"x": x.shape}, Diagnostics()), target)
    assert_same(runtime(target)(x), original(x))
