"""Gathers, ranges and sorting."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import CODES, dtype_of
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import I32, I64, Node, Value, constant
from lstmconv.ops import Gather, Iota, NonZero, TopK


def _indices(node: SourceNode) -> Value:
    require(node.input(1).dtype.kind == "i", "indices must be integers")
    return node.input(1)


@reads("Gather")
def read_gather(node: SourceNode) -> Value:
    return Gather(node.axis(node.input().rank, 0), wraps=True)(node.input(), _indices(node))


@reads("GatherElements")
def read_gather_elements(node: SourceNode) -> Value:
    x = node.input()
    axis = node.axis(x.rank, 0)
    return ops.gather_elements(x, ops.from_start(_indices(node), x.shape[axis]), axis)


@reads("GatherND", "com.microsoft.GatherND")
def read_gather_nd(node: SourceNode) -> Value:
    return ops.gather_nd(node.input(), _indices(node), node.integer("batch_dims", 0), wraps=True)


@writes(Gather)
def write_gather(node: Node[Gather], w: Writer) -> None:
    w.emit("Gather", node.inputs, node.outputs, axis=node.op.axis)


@reads("Range")
def read_range(node: SourceNode) -> Value:
    return ops.arange(*map(node.input, range(3)))


@writes(Iota)
def write_iota(node: Node[Iota], w: Writer) -> None:
    w.emit("Range", w.range_bounds(node.op), node.outputs)


@reads("TopK")
def read_top_k(node: SourceNode) -> list[Value]:
    x = node.input()
    counts = [node.integer("k")] if "k" in node.attributes else node.sizes(1)
    require(len(counts) == 1, "k must be one number")
    axis = node.axis(x.rank, -1)

    def ordered(v: Value) -> Value:
        """Reverse the order if needed. Integers are complemented, as negation may overflow."""
        if node.integer("largest", 1):
            return v
        return ops.neg(v) if v.type.is_float else ops.sub(constant(~np.zeros((), v.dtype)), v)

    values, indices = TopK(counts[0]).apply(ordered(ops.move_axis(x, axis, -1)))
    return [ops.move_axis(each, -1, axis) for each in (ordered(values), ops.cast(indices, I64))]


@writes(TopK)
def write_top_k(node: Node[TopK], w: Writer) -> None:
    values, indices = node.outputs
    wide = Value(indices.type)
    w.needs(11)
    w.emit("TopK", [node.input, w.vector([node.op.count])], [values, wide])
    w.emit("Cast", [wide], [indices], to=CODES[I32])


@reads("OneHot")
def read_one_hot(node: SourceNode) -> Value:
    indices, depth, values = node.input(), node.number(1), node.input(2)
    require(0 < depth < 2**31, f"{depth} is not a depth")
    if indices.dtype.itemsize == 8:  # an index beyond int32 gives no hot element
        indices = ops.maximum(ops.minimum(indices, depth), -depth - 1)
    indices = ops.cast(indices, I32)
    hot = ops.equal(ops.unsqueeze(ops.from_start(indices, int(depth)), -1), Iota(int(depth))())
    chosen = ops.where(hot, ops.pick(values, 0, 1), ops.pick(values, 0, 0))
    return ops.move_axis(chosen, -1, node.integer("axis", -1))


@reads("Trilu", "com.microsoft.Trilu")
def read_triangle(node: SourceNode) -> Value:
    x, offset = node.input(), ops.reshape(node.optional(1) or constant(0), ())
    require(x.rank >= 2, f"{x.type} is not a matrix")
    rows, columns = (ops.positions(x.shape[-2:], axis) for axis in (0, 1))
    sides = ops.cast(ops.maximum(ops.minimum(offset, 2**30), -(2**30)), I32), ops.sub(columns, rows)
    return ops.where(ops.less_equal(*sides[:: 1 if node.integer("upper", 1) else -1]), x, 0)


@reads("EyeLike")
def read_eye(node: SourceNode) -> Value:
    x, code = node.input(), node.integer("dtype", 0)
    require(x.rank == 2, f"{x.type} is not a matrix")
    rows, columns = (ops.positions(x.shape, axis) for axis in (0, 1))
    ones = ops.equal(ops.sub(columns, rows), int(np.clip(node.integer("k", 0), -(2**30), 2**30)))
    return ops.cast(ones, dtype_of(code) if code else x.dtype)


@reads("ReverseSequence")
def read_reverse_sequence(node: SourceNode) -> Value:
    axes = node.integer("time_axis", 0), node.integer("batch_axis", 1)
    return ops.reverse_sequence(node.input(), _indices(node), *axes)


@reads("NonZero")
def read_nonzero(node: SourceNode) -> Value:
    x = node.input()
    return ops.transpose(ops.nonzero(x if x.rank else ops.unsqueeze(x, 0)), (1, 0))


@writes(NonZero)
def write_nonzero(node: Node[NonZero], w: Writer) -> None:
    w.emit("Transpose", [w.emit("NonZero", node.inputs)], node.outputs, perm=(1, 0))


@reads("Compress")
def read_compress(node: SourceNode) -> Value:
    x = node.input() if "axis" in node.attributes else ops.reshape(node.input(), [-1])
    return ops.compress(x, node.input(1), node.axis(x.rank, 0))
