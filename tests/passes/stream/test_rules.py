"""Each op that works along time streams exactly, no later than it must, or is refused."""

import numpy as np
import pytest

import lstmconv
from lstmconv import UnsupportedError
from tests.passes.stream.stacks import LSTM, WIDTH, Stack, assert_streams, streamed
from tests.support import OnnxRuntime, assert_same, normal, onnx_file

END = 1 << 40
REPEAT = 'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'


def conv(s, x, before, after, kernel=3):
    return s.node(f"Conv <pads = [{before}, {after}]>", x, s.weight(WIDTH, WIDTH, kernel))


def transposed(s, x, kernel, stride, pads=(0, 0)):
    op = f"ConvTranspose <strides = [{stride}], pads = {list(pads)}>"
    return s.node(op, x, s.weight(WIDTH, WIDTH, kernel), s.weight(WIDTH))


def pool(kind, pads, stride=1, gap=1):
    window = f"kernel_shape = [3], pads = {pads}, strides = [{stride}]"
    window += f", dilations = [{gap}]" * (gap > 1)
    return lambda s, x: s.node(f"{kind}Pool <{window}>", x)


def length(s, x):
    return s.node("Shape <start = 2>", x)


def position(s, x):
    counts = s.node("Range", 0, s.node("Squeeze", length(s, x)), 1)
    return s.node("Sin", s.node("Cast <to = 1>", counts))


def stretched(s, x, op):
    """The same numbers on each step, beside those of x."""
    sizes = s.node("Concat <axis = 0>", [1, 1], length(s, x))
    return s.node("Concat <axis = 1>", x, s.node(op, s.weight(1, 2, 1), sizes))


def overlap_added(s, x, step):
    samples = s.node("Add", s.node("Mul", length(s, x), step), WIDTH - step)
    return s.node(f"Col2Im <strides = [{step}]>", x, samples, [WIDTH])


def framed(s, x):
    return s.node("ReduceMax <keepdims = 0>", s.node("Reshape", x, [1, WIDTH, -1, 2]), [3])


def scanned(s, x):
    body = """body (float[1, 3] s, float[1, 3] v) => (float[1, 3] t, float[1, 3] u) {
        sum = Add(s, v) t = Sin(sum) u = Mul(t, v)
    }"""
    axes = "num_scan_inputs = 1, scan_input_axes = [2], scan_output_axes = [2]"
    final = s.node(f"Scan <body = {body}, {axes}>", s.weight(1, WIDTH), x, outputs=2)
    return final, f"{final}_1"


def looped(s, x, step):
    """`step` makes a `part` on trip `i`, from all of `x`."""
    body = f"""b (int64 i, bool on, float[1, 3] s) => (bool still, float[1, 3] t, float[1, 3] u) {{
        still = Identity(on) {step.format(x=x)} sum = Add(s, part) t = Sin(sum) u = Cos(sum)
    }}"""
    trips = s.node("Squeeze", length(s, x))
    final = s.node(f"Loop <body = {body}>", trips, '""', s.weight(1, WIDTH), outputs=2)
    return s.node("Transpose <perm = [1, 2, 0]>", f"{final}_1")


STEP = "here = Gather <axis = 2> ({x}, i)"

# The layers, the fewest frames of a call, and the delay in steps of the output.
LAYERS = {
    "a padded max pool": (pool("Max", [2, 0]), 1, 0),
    "a dilated max pool": (pool("Max", [2, 2], gap=2), 1, 2),
    "a padded average": (pool("Average", [2, 0]), 1, 0),
    "a strided average": (pool("Average", [2, 0], stride=2), 2, 0),
    "a late average": (lambda s, x: pool("Average", [1, 1])(s, conv(s, x, 0, 2)), 1, 3),
    "a late max pool": (lambda s, x: pool("Max", [1, 1])(s, conv(s, x, 0, 2)), 1, 3),
    "a transposed convolution": (lambda s, x: transposed(s, x, 5, 2), 1, 0),
    "a cropped transposed convolution": (lambda s, x: transposed(s, x, 4, 2, (1, 1)), 1, 1),
    "a transposed convolution with gaps": (lambda s, x: transposed(s, x, 2, 3), 1, 1),
    "a late transposed convolution": (lambda s, x: transposed(s, conv(s, x, 1, 1), 3, 2), 1, 2),
    "frames that are added up": (lambda s, x: overlap_added(s, x, 2), 1, 0),
    "late repeats": (
        lambda s, x: s.node(REPEAT, conv(s, x, 1, 1), '""', np.float32([1, 1, 3])),
        1,
        3,
    ),
    "a constant in front": (
        lambda s, x: s.node("Concat <axis = 2>", np.full((1, WIDTH, 2), 0.5, "float32"), x),
        1,
        0,
    ),
    "a constant behind": (lambda s, x: s.node("Concat <axis = 2>", x, s.weight(1, WIDTH, 2)), 1, 0),
    "padding of every axis": (lambda s, x: s.node("Pad", x, [0, 1, 2, 0, 1, 1]), 1, 0),
    "padding of a late step": (
        lambda s, x: s.node('Pad <mode = "edge">', conv(s, x, 0, 2), [0, 0, 1, 0, 0, 0]),
        1,
        None,
    ),
    "all but the first steps": (lambda s, x: s.node("Slice", x, [2], [END], [2]), 1, 2),
    "all but the last steps": (lambda s, x: s.node("Slice", x, [0], [-2], [2]), 1, 2),
    "every third step": (lambda s, x: s.node("Slice", x, [1], [END], [2], [3]), 3, 0),
    "a late running sum": (lambda s, x: s.node("CumSum", conv(s, x, 0, 2), 2), 1, 2),
    "a count of the steps": (lambda s, x: s.node("Add", x, position(s, x)), 1, 0),
    "a broadcast to the length": (lambda s, x: stretched(s, x, "Expand"), 1, 0),
    "a tiling to the length": (lambda s, x: stretched(s, x, "Tile"), 1, 0),
    "a reshape into frames": (framed, 2, 0),
    "a path that waits": (lambda s, x: s.node("Add", conv(s, x, 2, 0), conv(s, x, 0, 2)), 1, 2),
    "a loop": (lambda s, x: scanned(s, x)[1], 1, 0),
    "a counted loop": (lambda s, x: looped(s, x, f"{STEP} part = Neg(here)"), 1, 0),
    "a late cell": (lambda s, x: s.cell(conv(s, x, 1, 1)), 1, 1),
    "a late loop": (lambda s, x: scanned(s, conv(s, x, 1, 1))[1], 1, 1),
}


def behind_a_cell(layer, folder, rank=3):
    stack = Stack()
    return stack.file(folder / "m.onnx", layer(stack, stack.cell("x", LSTM)), rank=rank)


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
def test_the_calls_give_the_whole_sequence(name, calls, tmp_path):
    layer, frames, delay = LAYERS[name]
    source, x = behind_a_cell(layer, tmp_path), normal(1, WIDTH, 36)
    result = assert_streams(source, tmp_path / "s.onnx", calls * frames, x)
    assert delay in (result.delay, None)


@pytest.mark.parametrize("frames", [1, 4])
@pytest.mark.parametrize(("start", "step"), [(-3, 1), (-5, 2)])
def test_the_last_steps_are_those_so_far(start, step, frames, tmp_path):
    source = behind_a_cell(lambda s, x: s.node("Slice", x, [start], [END], [2], [step]), tmp_path)
    result = lstmconv.convert(source, tmp_path / "s.onnx", stream=frames, verify=False)
    x = normal(1, WIDTH, 12)
    answers = streamed(OnnxRuntime(result.files[0]), result, x, frames)
    for steps in (8, 12):
        assert_same([answers[steps // frames - 1]], OnnxRuntime(source)(x[..., :steps]))
    assert result.delay == 0


@pytest.mark.parametrize(("frames", "delay"), [(1, 3), (2, 2), (4, 1)])
@pytest.mark.parametrize(
    "last",
    [lambda s, x: scanned(s, x)[0], lambda s, x: s.node("Gather <axis = 2>", x, -1)],
    ids=["a loop's state", "a slice"],
)
def test_the_delay_of_an_answer_counts_calls(last, frames, delay, tmp_path):
    source = behind_a_cell(lambda s, x: last(s, conv(s, x, 0, 3, kernel=4)), tmp_path, rank=2)
    result = lstmconv.convert(source, tmp_path / "s.onnx", stream=frames)
    assert (result.delay, result.verification.verdict) == (delay, "equivalent")


@pytest.mark.parametrize("frames", [2, 6])
def test_outputs_of_two_rates_are_equally_late(frames, tmp_path):
    text = """(float[T, 1, 3] x) => (float[?, 1, 1, 4] y, float[?, 1, 1, 4] z) {
        y = LSTM <hidden_size = 4> (x, w, r)
        z = Slice(y, four, end, zero, two)
    }"""
    numbers = {"zero": [0], "two": [2], "four": [4], "end": [END]}
    source = onnx_file(tmp_path / "m.onnx", text, w=normal(1, 16, 3), r=normal(1, 16, 4), **numbers)
    result = lstmconv.convert(source, tmp_path / "s.onnx", stream=frames)
    assert (result.delay, result.verification.verdict) == (4, "equivalent")
    assert [each.shape[0] for each in result.outputs[:2]] == [frames, frames // 2]


def merged(s, x):
    return s.node("Reshape", x, [1, 1, -1])


def test_time_that_is_merged_with_another_axis_can_wait(tmp_path):
    def layer(s, x):
        both = s.node("Add", merged(s, x), merged(s, conv(s, x, 0, 2)))
        return s.node("Reshape", both, [1, WIDTH, -1])

    source = behind_a_cell(layer, tmp_path)
    assert assert_streams(source, tmp_path / "s.onnx", 2, normal(1, WIDTH, 12)).delay == 2


def test_the_state_is_named_and_no_larger_than_it_must_be(tmp_path):
    def layers(s, x):
        x = s.node("CumSum", conv(s, conv(s, x, 2, 0), 4, 0, kernel=5), 2)
        return transposed(s, scanned(s, s.node("Add", x, position(s, x)))[1], 5, 2)

    source = behind_a_cell(layers, tmp_path)
    result = lstmconv.convert(source, tmp_path / "s.onnx", stream=2, verify=False)
    sizes = {each.name: np.prod(each.shape) for each in result.inputs[1:]}
    steps = dict.fromkeys(["lstm0_h", "lstm0_c", "sum0", "loop0_0"], 1)
    steps |= {"history0": 2, "history1": 4, "history2": 2}
    assert sizes == {name: WIDTH * n for name, n in steps.items()} | {"position0": 1, "calls": 1}


NEED_THE_WHOLE = {
    "the first steps": lambda s, x: s.node("Slice", x, [0], [3], [2]),
    "the second half": lambda s, x: s.node("Slice", x, s.node("Div", length(s, x), 2), [END], [2]),
    "a reversal": lambda s, x: s.node("Slice", x, [-1], [-END], [2], [-1]),
    "padding that wraps": lambda s, x: s.node('Pad <mode = "wrap">', x, [0, 0, 1, 0, 0, 0]),
    "two sequences end to end": lambda s, x: s.node("Concat <axis = 2>", x, s.node("Tanh", x)),
    "learned steps in front": lambda s, x: s.node("Concat <axis = 2>", s.weight(1, WIDTH, 2), x),
    "an interpolation": lambda s, x: s.node(
        'Resize <mode = "linear">', x, '""', np.float32([1, 1, 2])
    ),
    "the length as a number": lambda s, x: s.node("Div", x, s.node("Cast <to = 1>", length(s, x))),
    "the last step on every step": lambda s, x: s.node(
        "Add", x, s.node("Tanh", s.node("Slice", x, [-1], [END], [2]))
    ),
    "a loop that reads every step on each trip": lambda s, x: looped(
        s,
        x,
        f"{STEP} m = MatMul(s, {{x}}) top = ReduceMax <keepdims = 0> (m) part = Add(here, top)",
    ),
    "a loop that walks backwards": lambda s, x: looped(
        s, x, f"k = Sub({s.constant(-1)}, i) part = Gather <axis = 2> ({{x}}, k)"
    ),
    "a loop that computes with its count": lambda s, x: looped(
        s, x, f"{STEP} count = Cast <to = 1> (i) part = Mul(here, count)"
    ),
    "an output with time merged": merged,
    "a sum along merged time": lambda s, x: s.node("CumSum", merged(s, x), 2),
}


@pytest.mark.parametrize("name", NEED_THE_WHOLE)
def test_what_a_stream_cannot_give_is_refused(name, tmp_path):
    source = behind_a_cell(NEED_THE_WHOLE[name], tmp_path)
    lstmconv.convert(source, tmp_path / "whole.onnx", verify=False)
    with pytest.raises(UnsupportedError):
        lstmconv.convert(source, tmp_path / "s.onnx", stream=2, verify=False)
