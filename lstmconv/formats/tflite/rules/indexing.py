"""Gathers, scatters, ranges and sorting."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import I32, Node, Value, constant
from lstmconv.ops import Gather, Iota, NonZero, Scatter, TopK


@reads("GATHER")
def read_gather(node: SourceNode) -> Value:
    x, indices = node.input(0), node.input(1)
    axis, batches = ops.axis_of(node.option("Axis"), x.rank), node.option("BatchDims")
    if not batches:
        return Gather(axis)(x, indices)
    if batches != axis:
        raise UnsupportedError("a batched gather is supported only on the axis after the batch")
    return ops.gather_nd(x, ops.unsqueeze(indices, -1), batches)


@reads("GATHER_ND")
def read_gather_nd(node: SourceNode) -> Value:
    return ops.gather_nd(node.input(0), node.input(1))


@reads("EMBEDDING_LOOKUP")
def read_embedding(node: SourceNode) -> Value:
    return Gather(0)(node.input(1), node.input(0))


@writes(Gather)
def write_gather(node: Node[Gather], w: Writer) -> None:
    w.emit("GATHER", node.inputs, node.outputs, Axis=node.op.axis)


@reads("SCATTER_ND")
def read_scatter(node: SourceNode) -> Value:
    """Updates that share an index are summed, as they are by a product with one-hot rows."""
    indices, updates, shape = node.input(0), node.input(1), node.sizes(2)
    if len(shape) != 1 or indices.rank != 2 or updates.rank != 1:
        raise UnsupportedError("only a scatter into a vector is supported")
    hot = ops.equal(indices, ops.cast(Iota(shape[0])(), indices.dtype))
    return ops.reduce("sum", ops.where(hot, ops.unsqueeze(updates, 1), 0), [0])


@writes(Scatter)
def write_scatter(node: Node[Scatter], w: Writer) -> None:
    """The operator scatters into zeros, so any other start is kept where no index falls."""
    x, indices, updates = node.operands
    column = ops.unsqueeze(ops.cast(indices, I32), 1)

    def scattered(values: Value) -> Value:
        result = Value(values.type.with_shape(x.shape))
        w.emit("SCATTER_ND", [column, values, w.vector(x.shape)], [result])
        return result

    result = scattered(updates)
    if not ops.is_zero(x):
        hits = scattered(ops.broadcast(constant(1, I32), indices.shape))
        result = ops.where(ops.less(0, hits), result, x)
    w.refs[node.output] = w.ref(result)


@reads("RANGE")
def read_range(node: SourceNode) -> Value:
    return ops.arange(*map(node.input, range(3)))


@writes(Iota)
def write_iota(node: Node[Iota], w: Writer) -> None:
    w.emit("RANGE", w.range_bounds(node.op), node.outputs)


@reads("TOPK_V2")
def read_top_k(node: SourceNode) -> Sequence[Value]:
    require(len(node.sizes(1)) == 1, "k must be one number")
    values, indices = TopK(*node.sizes(1)).apply(node.input())
    return values, ops.cast(indices, node.output_type(1).dtype)


@writes(TopK)
def write_top_k(node: Node[TopK], w: Writer) -> None:
    w.emit("TOPK_V2", [node.input, w.scalar(node.op.count)], node.outputs)


@reads("ONE_HOT")
def read_one_hot(node: SourceNode) -> Value:
    indices = node.input()
    hot = ops.equal(ops.unsqueeze(indices, -1), Iota(node.integer_at(1), indices.dtype)())
    return ops.move_axis(ops.where(hot, node.input(2), node.input(3)), -1, node.option("Axis"))


@reads("REVERSE_SEQUENCE")
def read_reverse_sequence(node: SourceNode) -> Value:
    axes = node.option("SeqDim"), node.option("BatchDim")
    return ops.reverse_sequence(node.input(0), node.input(1), *axes)


@reads("WHERE")
def read_nonzero(node: SourceNode) -> Value:
    return ops.nonzero(node.input())


@writes(NonZero)
def write_nonzero(node: Node[NonZero], w: Writer) -> None:
    w.emit("WHERE", node.inputs, node.outputs)
