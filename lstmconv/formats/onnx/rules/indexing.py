"""Gathers, scatters, ranges and sorting."""

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.scatter import row_update
from lstmconv.formats.onnx.tensors import CODES
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import I32, I64, Dim, Node, Shape, Value, constant, dims, sizes
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Gather, Iota, Movement, NonZero, Scatter, TopK

_CAN_GO_NEGATIVE = (ops.add, ops.sub, ops.mul, ops.neg)


def _may_be_negative(indices: Value) -> bool:
    """Ids that come straight from an input do not count: a runtime stops on a negative one."""

    def stops(value: Value) -> bool:
        return not value.producer or not isinstance(value.producer.op, Movement | ops.Cast)

    read = [indices, *(value for node in ancestors([indices], stops) for value in node.operands)]
    computed = any(v.producer and v.producer.op in _CAN_GO_NEGATIVE for v in read)
    return computed or any(v.data is not None and (v.data < 0).any() for v in read)


def _from_start(indices: Value, extent: Dim | Shape) -> Value:
    """ONNX's indices may count from the end, and other formats' may not."""
    if indices.contents is not None and all(dims.at_least(n, 0) for n in indices.contents.flat):
        return indices
    return ops.where(ops.less(indices, 0), ops.add(indices, sizes(extent, indices.dtype)), indices)


def _stopping_or_from_start(indices: Value, extent: Dim) -> Value:
    return _from_start(indices, extent) if _may_be_negative(indices) else indices


def _indices(node: SourceNode) -> Value:
    require(node.input(1).dtype.kind == "i", "indices must be integers")
    return node.input(1)


@reads("Gather")
def read_gather(node: SourceNode) -> Value:
    x = node.input()
    axis = node.axis(x.rank, 0)
    return Gather(axis)(x, _stopping_or_from_start(_indices(node), x.shape[axis]))


@reads("GatherElements")
def read_gather_elements(node: SourceNode) -> Value:
    x = node.input()
    axis = node.axis(x.rank, 0)
    return ops.gather_elements(x, _from_start(_indices(node), x.shape[axis]), axis)


@reads("GatherND")
def read_gather_nd(node: SourceNode) -> Value:
    x, indices, batches = node.input(), _indices(node), node.integer("batch_dims", 0)
    depth = indices.shape[-1] if indices.rank else 0
    extents = x.shape[batches:][: depth if isinstance(depth, int) else 0]
    return ops.gather_nd(x, _from_start(indices, extents), batches)


@writes(Gather)
def write_gather(node: Node[Gather], w: Writer) -> None:
    w.emit("Gather", node.inputs, node.outputs, axis=node.op.axis)


def _replaces(node: SourceNode) -> bool:
    return node.choice("reduction", "none", "add", "mul", "max", "min") == "none"


@reads("Scatter", "ScatterElements")
def read_scatter(node: SourceNode) -> Value:
    x = node.input()
    if _replaces(node) and (updated := row_update(node)):
        return updated
    if x.rank != 1 or not _replaces(node):
        raise UnsupportedError("a scatter is supported only into a vector, or to replace one row")
    return Scatter()(x, _stopping_or_from_start(_indices(node), x.shape[0]), node.input(2))


@writes(Scatter)
def write_scatter(node: Node[Scatter], w: Writer) -> None:
    w.emit("ScatterElements" if w.opset >= 11 else "Scatter", node.inputs, node.outputs)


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
    axis, sign = node.axis(x.rank, -1), (lambda v: v) if node.integer("largest", 1) else ops.neg
    values, indices = TopK(counts[0]).apply(sign(ops.move_axis(x, axis, -1)))
    return [ops.move_axis(each, -1, axis) for each in (sign(values), ops.cast(indices, I64))]


@writes(TopK)
def write_top_k(node: Node[TopK], w: Writer) -> None:
    values, indices = node.outputs
    wide = Value(indices.type)
    w.needs(11)
    w.emit("TopK", [node.input, w.vector([node.op.count])], [values, wide])
    w.emit("Cast", [wide], [indices], to=CODES[I32])


@reads("OneHot")
def read_one_hot(node: SourceNode) -> Value:
    indices, depth, values = ops.cast(node.input(), I64), node.number(1), node.input(2)
    require(0 < depth < 2**31, f"{depth} is not a depth")
    hot = ops.equal(ops.unsqueeze(_from_start(indices, int(depth)), -1), Iota(int(depth), I64)())
    chosen = ops.where(hot, ops.pick(values, 0, 1), ops.pick(values, 0, 0))
    return ops.move_axis(chosen, -1, node.integer("axis", -1))


@reads("Trilu")
def read_triangle(node: SourceNode) -> Value:
    x, offset = node.input(), ops.cast(node.optional(1) or constant(0), I32)
    require(x.rank >= 2, f"{x.type} is not a matrix")
    rows, columns = (ops.positions(x.shape[-2:], axis) for axis in (0, 1))
    sides = ops.add(rows, ops.reshape(offset, ())), columns
    return ops.where(ops.less_equal(*sides[:: 1 if node.integer("upper", 1) else -1]), x, 0)


@reads("ReverseSequence")
def read_reverse_sequence(node: SourceNode) -> Value:
    return ops.reverse_sequence(
        node.input(), _indices(node), node.integer("time_axis", 0), node.integer("batch_axis", 1)
    )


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
