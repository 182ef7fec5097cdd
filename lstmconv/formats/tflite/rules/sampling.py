"""Resizing."""

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import F32, I32, Dim, Node, Value, sizes
from lstmconv.ops import Resize
from lstmconv.ops.sampling import clamped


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
    """The kernel multiplies where ONNX's divides, and in float32 that can pick another element."""
    x, aligned = node.input(), int(node.option("AlignCorners"))
    for axis, size in enumerate(_space(node), 1):
        corner = aligned if size != 1 else 0
        old, new = sizes(x.shape[axis] - corner, F32), sizes(size - corner, F32)
        centers = ops.add(ops.cast(ops.Iota(size)(), F32), node.option("HalfPixelCenters") / 2)
        at = ops.add(ops.mul(centers, ops.div(old, ops.maximum(new, 1))), aligned / 2)
        x = ops.Gather(axis)(x, ops.cast(clamped(at, x.shape[axis]), I32))
    return x
