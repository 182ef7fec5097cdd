"""Resizing."""

from lstmconv.errors import require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import Dim, Node, Value
from lstmconv.ops import Resize
from lstmconv.ops.sampling import nearest_by_product


def _space(node: SourceNode) -> list[Dim]:
    space = node.sizes(1)
    require(node.input().rank == 4 and len(space) == 2, f"cannot resize {node.input().type}")
    return space


@reads("RESIZE_BILINEAR")
def read_bilinear(node: SourceNode) -> Value:
    mapping = "half_pixel" if node.option("HalfPixelCenters") else "asymmetric"
    mapping = "align_corners" if node.option("AlignCorners") else mapping
    return Resize((1, 2), tuple(_space(node)), "linear", mapping)(node.input())


@writes(Resize)
def write_bilinear(node: Node[Resize], w: Writer) -> None:
    mapping = node.op.mapping
    options = {"AlignCorners": mapping == "align_corners", "HalfPixelCenters": "half" in mapping}
    w.emit("RESIZE_BILINEAR", [node.input, w.vector(node.op.sizes)], node.outputs, **options)


@reads("RESIZE_NEAREST_NEIGHBOR")
def read_nearest(node: SourceNode) -> Value:
    options = map(node.option, ("AlignCorners", "HalfPixelCenters"))
    return nearest_by_product(node.input(), _space(node), *options)
