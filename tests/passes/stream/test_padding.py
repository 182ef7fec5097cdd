"""Padding before the first step streams as NumPy pads, and as early as it can."""

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.ops import Lstm
from tests.passes.stream.stacks import streamed
from tests.support import LiteRt, assert_same, normal
from tests.verification.models import cell, model_of, tensor, written

STEPS = 24


def layer(path, steps, front=lambda x: x):
    x = tensor(steps, 1, 3)
    return written(model_of({"x": x}, {"y": Lstm().on(cell(front(x)))[0]}), path)


@pytest.mark.parametrize("frames", [1, 2, 4])
@pytest.mark.parametrize("before", [1, 3])
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_each_way_to_pad(mode, before, frames, tmp_path):
    pad, x = ops.Pad((before, 0, 0), (0, 0, 0), mode), normal(STEPS, 1, 3)
    source = layer(tmp_path / ("m.tflite" if mode == "symmetric" else "m.onnx"), STEPS, pad)
    result = lstmconv.convert(source, tmp_path / "s.tflite", stream=frames, verify=False)
    found = np.concatenate(streamed(LiteRt(result.files[0]), result, x, frames, 0))
    plain = LiteRt(layer(tmp_path / "plain.tflite", STEPS + before))
    (expected,) = plain(np.pad(x, [(before, 0), (0, 0), (0, 0)], mode))
    assert_same([found[result.delay :]], [expected[: STEPS - result.delay]])
    first_repeats = {"reflect": before, "symmetric": before - 1}.get(mode, 0)
    assert result.delay == first_repeats // frames * frames
