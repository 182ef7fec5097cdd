"""Gathers, scatters, ranges and sorting."""

from collections.abc import Sequence

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import BOOL, I32, Node, Value, constant
from lstmconv.ops import Gather, Iota, NonZero, Scatter, ScatterReduce, TopK
from lstmconv.ops.reduction import identity
from lstmconv.passes.legalize.decompositions.reduction import COMBINE

_SEGMENTS = {f"UNSORTED_SEGMENT_{kind.upper()}": kind for kind in COMBINE}


@reads("GATHER")
def read_gather(node: SourceNode) -> Value:
    x, indices = node.input(0), node.input(1)
    axis, batches = ops.axis_of(node.option("Axis"), x.rank), node.option("BatchDims")
    batches += indices.rank * (batches < 0)
    require(0 <= batches <= min(axis, indices.rank), f"{batches} batch axes do not fit {x.type}")
    if not batches:
        return Gather(axis)(x, indices)
    picked = ops.gather_nd(ops.move_axis(x, axis, batches), ops.unsqueeze(indices, -1), batches)
    for k in range(axis - batches):
        picked = ops.move_axis(picked, indices.rank + k, batches + k)
    return picked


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
    """Updates that share an index are summed."""
    updates = node.input(1)
    x = ops.zeros(node.sizes(2), updates.dtype)
    kind = None if updates.dtype == BOOL else "sum"
    return ops.scatter_at(x, ops.coordinates_of(x, node.input()), updates, kind)


@reads("SPARSE_TO_DENSE")
def read_sparse_to_dense(node: SourceNode) -> Value:
    x, indices = ops.broadcast(node.input(3), node.sizes(1)), node.input()
    indices = indices if indices.rank == 2 else ops.reshape(indices, (indices.type.size, 1))
    values = ops.broadcast(node.input(2), indices.shape[:1])
    return ops.scatter_at(x, ops.coordinates_of(x, indices), values, None)


@reads(*_SEGMENTS)
def read_segments(node: SourceNode) -> Value:
    """Read a segment reduction. Rows with a negative id go to an extra segment that is dropped."""
    rows, ids, kind, count = node.input(), node.input(1), _SEGMENTS[node.kind], node.sizes(2)
    require(len(count) == 1 and rows.dtype.kind in "fi", f"cannot put {rows.type} in segments")
    start = constant(np.nan_to_num(np.array(identity(kind, rows.dtype), rows.dtype)))
    x = ops.broadcast(start, (count[0] + 1, *rows.shape[ids.rank :]))
    reduced = ops.scatter_at(x, [ops.add(ops.maximum(ids, -1), 1)], rows, kind)
    return ops.narrow(reduced, 0, 1, count[0])


@writes(Scatter, ScatterReduce)
def write_scatter(node: Node[Scatter | ScatterReduce], w: Writer) -> None:
    """Write a scatter. TFLite's take no initial tensor, so x is selected where no index falls."""
    x, indices, updates = node.operands
    kind = node.op.kind if isinstance(node.op, ScatterReduce) else ""
    indices = ops.cast(indices, I32)

    def scattered(values: Value, kind: str = "sum") -> Value:
        result = Value(values.type.with_shape(x.shape))
        if kind in ("", "sum"):
            w.emit("SCATTER_ND", [ops.unsqueeze(indices, 1), values, w.vector(x.shape)], [result])
        else:
            name = f"UNSORTED_SEGMENT_{kind.upper()}"
            w.emit(name, [values, indices, w.vector(x.shape)], [result])
        return result

    result = scattered(updates, kind)
    if kind not in ("", "sum") or not ops.is_zero(x):
        hits = scattered(ops.broadcast(constant(1, I32), indices.shape))
        if kind:  # the GPU accelerator misreads a constant vector that meets another vector
            rows = (ops.with_rank(each, 1 + w.context.is_compiled) for each in (x, result))
            result = ops.reshape(COMBINE[kind](*rows), x.shape)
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
