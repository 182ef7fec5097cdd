"""The operators that lstmconv reads and does not write itself, judged by LiteRT."""

import numpy as np
import pytest

import lstmconv
from tests.formats.tflite.graphs import Graph, save
from tests.support import LiteRt, OnnxRuntime, assert_same, converted, normal

IMAGE, VOLUME, ROWS = normal(1, 4, 6, 4), normal(1, 3, 4, 5, 2), normal(5, 3)
IDS = np.int32([2, 0, 2, -1, 1])
ONES_3D = {
    f"{kind}{axis}{end}": 1
    for axis in "DHW"
    for kind, end in [("Stride", ""), ("Dilation", "Factor")]
}


def one(name, array, *others, **options):
    return lambda g: g.op(name, g.input(array), *others, **options)


def two(name, **options):
    return lambda g: g.op(name, g.input(ROWS), g.input(normal(5, 3, seed=1)), **options)


def flags(g):
    return g.op("GREATER", g.input(ROWS), np.float32(-0.5), dtype="bool")


def spectrum(g, lengths):
    return g.op("RFFT2D", g.input(normal(2, 3, 100)), lengths, dtype="complex64")


CASES = {
    **{
        f"{name} {option} {size}": one(name, IMAGE, size, **{option: True})
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for option in ("AlignCorners", "HalfPixelCenters")
        for size in ([7, 14], [3, 1])
    },
    "plain bilinear": one("RESIZE_BILINEAR", IMAGE, [9, 4], AlignCorners=False),
    "plain nearest": one("RESIZE_NEAREST_NEIGHBOR", IMAGE, [14, 21], AlignCorners=False),
    "depth to space": one("DEPTH_TO_SPACE", IMAGE, BlockSize=2),
    "space to depth": one("SPACE_TO_DEPTH", IMAGE, BlockSize=2),
    "space to batch": one("SPACE_TO_BATCH_ND", IMAGE, [2, 2], [[1, 1], [0, 2]]),
    "batch to space": one("BATCH_TO_SPACE_ND", normal(4, 2, 3, 1), [2, 2], [[1, 0], [0, 2]]),
    "3-D convolution": one(
        "CONV_3D", VOLUME, normal(2, 3, 2, 2, 4), normal(4), **ONES_3D | {"StrideW": 2}
    ),
    "3-D transposed": lambda g: g.op(
        "CONV_3D_TRANSPOSE",
        [1, 6, 4, 5, 3],
        normal(3, 2, 2, 3, 2),
        g.input(VOLUME),
        **ONES_3D | {"StrideD": 2},
    ),
    **{
        f"transposed, padding {padding}": lambda g, padding=padding, shape=shape: g.op(
            "TRANSPOSE_CONV",
            shape,
            normal(3, 3, 4, 4),
            g.input(IMAGE),
            normal(3),
            Padding=padding,
            StrideH=2,
            StrideW=3,
        )
        for padding, shape in enumerate([[1, 8, 17, 3], [1, 9, 19, 3]])
    },
    "L2 pool": one("L2_POOL_2D", IMAGE, StrideH=2, StrideW=1, FilterHeight=2, FilterWidth=3),
    "local response": one(
        "LOCAL_RESPONSE_NORMALIZATION", IMAGE, Radius=1, Bias=1.5, Alpha=0.3, Beta=0.6
    ),
    "L2 norm": one("L2_NORMALIZATION", ROWS, FusedActivationFunction=0),
    "magnitude": lambda g: g.op(
        "COMPLEX_ABS", g.op("RESHAPE", spectrum(g, [1, 128]), [2, 65], dtype="complex64")
    ),
    "real part": lambda g: g.op("REAL", spectrum(g, [4, 64])),
    "imaginary part": lambda g: g.op("IMAG", spectrum(g, [2, 256])),
    **{
        f"segment {kind}": lambda g, kind=kind: g.op(
            f"UNSORTED_SEGMENT_{kind}", g.input(ROWS), g.input(IDS), [3]
        )
        for kind in ("SUM", "PROD", "MAX", "MIN")
    },
    "scatter": lambda g: g.op("SCATTER_ND", g.input(abs(IDS)[:, None]), g.input(ROWS), [4, 3]),
    "sparse to dense": lambda g: g.op(
        "SPARSE_TO_DENSE",
        g.input(np.int32([[0, 1], [2, 0]])),
        [3, 2],
        g.input(normal(2)),
        np.float32(7),
    ),
    "update of a block": lambda g: g.op(
        "DYNAMIC_UPDATE_SLICE", g.input(ROWS), normal(2, 2), g.input(np.int32([4, 1]))
    ),
    "batched gather": lambda g: g.op(
        "GATHER", g.input(normal(2, 3, 4, 2)), [[3, 0], [1, 1]], Axis=2, BatchDims=1
    ),
    "gather of points": one("GATHER_ND", IMAGE, [[0, 3, 1], [0, 0, 5]]),
    "embedding": lambda g: g.op("EMBEDDING_LOOKUP", g.input(abs(IDS)), ROWS),
    "one hot": one("ONE_HOT", IDS, 3, np.float32(2), np.float32(-1), Axis=0),
    "reversed rows": lambda g: g.op(
        "REVERSE_SEQUENCE", g.input(ROWS), [3, 1, 2, 0, 3], SeqDim=1, BatchDim=0
    ),
    "fill": lambda g: g.op("FILL", [2, 3], g.input(np.float32(4)[...])),
    "zeros": lambda g: g.op("ADD_N", g.op("ZEROS_LIKE", x := g.input(ROWS)), x, x),
    "rank": one("RANK", ROWS, dtype="int32"),
    "broadcast shape": lambda g: g.op(
        "BROADCAST_ARGS",
        g.op("SHAPE", g.input(ROWS), dtype="int32", OutType=2),
        [2, 1, 1],
        dtype="int32",
    ),
    "uneven split": one("SPLIT_V", ROWS, [-1], 1, NumSplits=1),
    "select": lambda g: g.op("SELECT", g.input(IDS > 0), g.input(ROWS), -ROWS),
    **{
        name: lambda g, name=name: g.op(name, flags(g), [1], dtype="bool", KeepDims=False)
        for name in ("REDUCE_ANY", "REDUCE_ALL")
    },
    **{name: one(name, 3 * ROWS) for name in ("SQUARE", "RELU_0_TO_1", "RELU_N1_TO_1", "RELU6")},
    **{name: two(name) for name in ("ATAN2", "SQUARED_DIFFERENCE")},
    "at least": two("GREATER_EQUAL", dtype="bool"),
}


@pytest.mark.parametrize("name", CASES)
def test_every_target_gives_what_litert_does(name, tmp_path):
    graph = Graph()
    CASES[name](graph)
    source, arrays = save(tmp_path / "source.tflite", serving_default=graph), graph.arrays
    expected = LiteRt(source)(*arrays)
    feeds = {info.name: array for info, array in zip(lstmconv.load(source).inputs, arrays)}
    assert_same(lstmconv.run(source, feeds).values(), expected)
    assert_same(OnnxRuntime(converted(source, tmp_path / "m.onnx"))(*arrays), expected)
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(*arrays), expected)


def test_a_one_step_rnn_keeps_its_state(tmp_path):
    graph = Graph()
    state = graph.tensor("float32", (5, 4), is_variable=True)
    weights = normal(4, 3), normal(4, 4), normal(4)
    graph.op("RNN", graph.input(ROWS), *weights, state, shape=(5, 4), FusedActivationFunction=4)
    source = save(tmp_path / "source.tflite", serving_default=graph)
    theirs, ours = LiteRt(source), LiteRt(converted(source, tmp_path / "m.tflite"))
    for x in (ROWS, -ROWS):
        assert_same(ours(x), theirs(x))


def test_flex_lists_become_plain_tensors(tmp_path):
    graph = Graph()
    items = graph.op("CUSTOM:FlexTensorListFromTensor", graph.input(ROWS), [3])
    length = graph.op("CUSTOM:FlexTensorListLength", items, dtype="int32")
    last = graph.op("SUB", length, 1, dtype="int32")
    graph.op("CUSTOM:FlexTensorListGetItem", items, last, [3], shape=(3,))
    source = save(tmp_path / "source.tflite", serving_default=graph)
    assert_same(LiteRt(converted(source, tmp_path / "m.tflite"))(ROWS), [ROWS[-1]])
