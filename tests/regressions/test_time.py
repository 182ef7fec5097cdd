"""Faults in changing sizes and in streaming, each with its right result."""

import numpy as np

import lstmconv
from tests.passes.stream.stacks import streamed
from tests.regressions.support import FILES, source_runtime
from tests.support import LiteRt, OnnxRuntime, assert_same, converted, normal, operators


def test_the_last_step_of_a_longer_shape(tmp_path):
    source = FILES / "longer_shape" / "m.onnx"
    short = converted(source, tmp_path / "a.tflite")
    x = normal(1, 15, 6)
    lstmconv.convert(short, tmp_path / "b.tflite", shapes={"x": x.shape})
    steps = converted(source, tmp_path / "step.onnx", shapes={"x": (1, 1, 6)}, state="explicit")
    session, state = (
        OnnxRuntime(steps),
        [np.zeros(each.shape, "float32") for each in lstmconv.load(steps).inputs[1:]],
    )
    for step in np.split(x, 15, 1):
        y, *state = session(step, *state)
    assert_same(LiteRt(tmp_path / "b.tflite")(x), [y])


def test_a_convolution_keeps_its_history(tmp_path):
    source, target = FILES / "stream_convolution" / "m.onnx", tmp_path / "o.tflite"
    options = {"state": "carry", "shapes": {"x": (1, 1, 3)}}
    assert "stream=1" in " ".join(lstmconv.convert(source, target, **options).notes)
    result, x = lstmconv.convert(source, target, stream=1, **options), normal(1, 10, 3)
    answers = streamed(LiteRt(target), result, x, 1, axis=1)
    assert_same(answers[-1:], source_runtime("stream_convolution")(x))


def test_a_fixed_batch_becomes_dynamic(command, tmp_path):
    source, x = FILES / "fixed_batch" / "m.tflite", normal(3, 8, 3)
    assert command("convert", source, "o.tflite", "--shape", "x=-1,8,3").exit_code == 0
    rows = [LiteRt(source)(row[None])[0] for row in x]
    assert_same(LiteRt(tmp_path / "o.tflite")(x), [np.concatenate(rows)])


def test_a_masked_layer_is_fused_at_any_size(tmp_path):
    source, target = FILES / "keras_mask" / "m.onnx", tmp_path / "o.onnx"
    (port,) = lstmconv.load(source).inputs
    lstmconv.convert(source, target, lstm="fused", shapes={port.name: ("b", "t", *port.shape[2:])})
    assert "LSTM" in operators(target) and "Scan" not in operators(target)
