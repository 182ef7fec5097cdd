"""The ONNX operators that exporters put in and around hand-written cells."""

import numpy as np
import onnx
import onnxruntime
import pytest

from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.formats.catalog import ONNX
from lstmconv.formats.files import Source
from lstmconv.formats.options import ReadOptions
from lstmconv.formats.reading import ImportContext
from lstmconv.passes.simplify import simplify
from tests.passes.recover.cells import MIXES, Cell, Style, layer, layers


def read_and_compare(shapes, body):
    feeds = {n: np.random.default_rng(0).random(s, np.float32) for n, s in zip("abc", shapes)}
    inputs = ", ".join(f"float{list(array.shape)} {name}" for name, array in feeds.items())
    header = '<ir_version: 8, opset_import: ["": 17]>'
    proto = onnx.parser.parse_model(f"{header} g ({inputs}) => (float[] y) {{ {body} }}")
    data = proto.SerializeToString()
    model = simplify(ONNX.read(Source(memoryview(data)), ImportContext(ReadOptions())))
    (expected,) = onnxruntime.InferenceSession(data).run(None, feeds)
    np.testing.assert_allclose(Executor(model)(feeds)["y"], expected, 1e-5)
    return model


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bi,giu->gbu", [(2, 3), (4, 3, 5)]),
        ("btd,bt->bd", [(2, 3, 4), (2, 3)]),
        ("...i,ui->...u", [(2, 3, 4), (5, 4)]),
        ("ji,jk", [(2, 3), (2, 4)]),
        ("abc->ca", [(2, 3, 4)]),
        ("bi,oij,bj->bo", [(2, 3), (5, 3, 4), (2, 4)]),
        ("i,j->ij", [(2,), (3,)]),
        ("bth,bth->b", [(2, 3, 4), (2, 3, 1)]),
        ("bth,bth->b", [(1, 1, 4), (2, 4, 1)]),
        ("bi,oij,bj->bo", [(2, 1), (5, 3, 4), (1, 1)]),
    ],
)
def test_einsum(equation, shapes):
    names = ", ".join("abc"[: len(shapes)])
    read_and_compare(shapes, f'y = Einsum <equation = "{equation}"> ({names})')


def scatter(kind, shape, indices, attributes=""):
    listed = ", ".join(map(str, indices))
    constant = f"i = Constant <value = int64{list(shape)} {{{listed}}}> ()"
    return f"{constant} y = {kind} {attributes} (a, i, b)"


@pytest.mark.parametrize(
    ("updates", "body"),
    [
        ((2, 1, 4), scatter("ScatterND", (2, 1, 2), [0, 1, 1, 1])),
        ((2, 4), scatter("ScatterND", (2, 2), [1, -2, 1, -1])),
        ((1, 3, 4), scatter("ScatterND", (1, 1), [-1])),
        ((2, 1, 4), scatter("ScatterElements", (2, 1, 4), [-1] * 8, "<axis = 1>")),
    ],
)
def test_block_assignment(updates, body):
    model = read_and_compare([(2, 3, 4), updates], body)
    assert all(isinstance(node.op, ops.Movement) for node in model.graph.nodes)


def test_reversal_of_whole_rows():
    body = "n = Constant <value = int64[3] {2, 2, 2}> () y = ReverseSequence (a, n)"
    (node,) = read_and_compare([(2, 3, 4)], body).graph.nodes
    assert node.op.steps == (-1, 1, 1)


def test_index_as_a_slice_with_a_huge_step():
    body = """
        trips = Constant <value = int64 {2}> ()
        go = Constant <value = bool {1}> ()
        y = Loop (trips, go) <body = step (int64 t, bool on) => (bool more, float[] row) {
            more = Identity (on)
            zero = Constant <value = int64[1] {0}> ()
            huge = Constant <value = int64[1] {1000000000}> ()
            never = Constant <value = bool[1] {0}> ()
            start = Unsqueeze (t, zero)
            far = Max (start, huge)
            reaches = Equal (far, huge)
            backwards = And (reaches, never)
            end = Where (backwards, zero, far)
            row = Slice (a, start, end, zero, huge)
        }>"""
    assert read_and_compare([(2, 3)], body).output_values[0].shape == (2, 1, 3)


def test_scattered_rows_stay_a_scatter():
    model = read_and_compare([(2, 3, 4), (2, 4)], scatter("ScatterND", (2, 2), [0, 0, 1, 1]))
    assert model.graph.find(ops.Scatter)


def test_lerp(bench, monkeypatch):
    def lerp(z, old, new):
        gap = ops.sub(new, old)
        near, far = ops.add(old, ops.mul(z, gap)), ops.sub(new, ops.mul(gap, ops.sub(1, z)))
        return ops.where(ops.less(z, 0.5), near, far)

    monkeypatch.setitem(MIXES, "lerp", lerp)
    assert layers(bench.recovered(layer(Cell(Style("gru", mix="lerp"))))) == [("GRU", 4)]
