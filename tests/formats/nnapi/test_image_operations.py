"""NNAPI's operations on images, judged by LiteRT's operators, whose kernels Android shares."""

import numpy as np
import pytest

from tests.formats.nnapi.graphs import document, saved, scalar, tensor
from tests.formats.tflite.graphs import Graph, save
from tests.support import LiteRt, OnnxRuntime, assert_same, converted, normal

IMAGE, FILTER, BIAS = normal(1, 4, 6, 4), normal(3, 3, 4, 4), normal(3)


def one(name, *others, **options):
    return lambda g: g.op(name, g.input(IMAGE), *others, **options)


def transposed(shape, padding):
    options = {"Padding": padding, "StrideH": 2, "StrideW": 3}
    return lambda g: g.op("TRANSPOSE_CONV", shape, FILTER, g.input(IMAGE), BIAS, **options)


# The operation, its inputs after the image, and the same in TFLite.
CASES = [
    ("RESIZE_BILINEAR", [14, 7], one("RESIZE_BILINEAR", [7, 14], AlignCorners=False)),
    ("RESIZE_BILINEAR", [1.5, 0.8, False, True], one("RESIZE_BILINEAR", [3, 9], AlignCorners=True)),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        [14, 7, False, False, True],
        one("RESIZE_NEAREST_NEIGHBOR", [7, 14], HalfPixelCenters=True),
    ),
    ("DEPTH_TO_SPACE", [2], one("DEPTH_TO_SPACE", BlockSize=2)),
    ("SPACE_TO_DEPTH", [2], one("SPACE_TO_DEPTH", BlockSize=2)),
    (
        "LOCAL_RESPONSE_NORMALIZATION",
        [1, 1.5, 0.3, 0.6],
        one("LOCAL_RESPONSE_NORMALIZATION", Radius=1, Bias=1.5, Alpha=0.3, Beta=0.6),
    ),
    (
        "TRANSPOSE_CONV_2D",
        [FILTER, BIAS, np.int32([1, 8, 17, 3]), 1, 3, 2, 0, False],
        transposed([1, 8, 17, 3], 0),
    ),
    ("TRANSPOSE_CONV_2D", [FILTER, BIAS, 0, 0, 0, 0, 3, 2, 0, False], transposed([1, 9, 19, 3], 1)),
]


def operand(given):
    if isinstance(given, np.ndarray):
        return tensor(*given.shape, type=given.dtype.name.upper(), value=given.ravel().tolist())
    return scalar(given, {bool: "BOOL", int: "INT32", float: "FLOAT32"}[type(given)])


def results(name, others, x, shape, folder):
    operands = [tensor(*x.shape), *map(operand, others), tensor(*shape)]
    *inputs, output = range(len(operands))
    source = saved(document(operands, [(name, inputs, [output])], [0], [output]), folder)
    return OnnxRuntime(converted(source, folder / "m.onnx"))(x)


@pytest.mark.parametrize(("name", "others", "twin"), CASES)
def test_operation(name, others, twin, tmp_path):
    twin(graph := Graph())
    expected = LiteRt(save(tmp_path / "twin.tflite", serving_default=graph))(IMAGE)
    assert_same(results(name, others, IMAGE, expected[0].shape, tmp_path), expected)


def test_instance_normalization_with_the_channels_first(tmp_path):
    mean, variance = IMAGE.mean((2, 3), keepdims=True), IMAGE.var((2, 3), keepdims=True)
    got = results("INSTANCE_NORMALIZATION", [2.0, 0.5, 0.1, True], IMAGE, IMAGE.shape, tmp_path)
    assert_same(got, [2 * (IMAGE - mean) / np.sqrt(variance + 0.1) + 0.5])
