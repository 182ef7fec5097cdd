"""Slices, reversals and splits."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.loops import write_block
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, int32s, writes
from lstmconv.formats.writing import slice_bounds
from lstmconv.ir import Dim, Node, Value, dims
from lstmconv.ops import Slice
from lstmconv.ops.indexing import wrapped
from lstmconv.ops.slicing import written_slice
from lstmconv.passes.legalize.idioms import Pick, Split


@reads("SLICE")
def read_slice(node: SourceNode) -> Value:
    x, starts, counts = node.input(), node.sizes(1), node.sizes(2)
    require(len(starts) == len(counts) == x.rank, f"the slice does not fit {x.type}")
    counts = [
        dims.shortened(n + (dim - at + 1) * dims.is_negative(n))
        for dim, at, n in zip(x.shape, starts, counts)
    ]
    return Slice(tuple(starts), tuple(counts), (1,) * x.rank)(x)


@reads("STRIDED_SLICE")
def read_strided_slice(node: SourceNode) -> Value:
    x, starts, ends, steps = node.input(), node.sizes(1), node.sizes(2), node.integers_at(3)
    require(len(starts) == len(ends) == len(steps) < 32, "the slice's lists differ in length")

    def flags(name: str) -> list[bool]:
        return [bool(node.option(f"{name}Mask") >> bit & 1) for bit in range(len(starts))]

    begin, end, gap, new, shrink = map(flags, ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis"))
    skipped, axis = x.rank - (len(starts) - sum(new) - sum(gap)), 0
    for k, (start, stop, step) in enumerate(zip(starts, ends, steps)):
        if gap[k]:
            axis += skipped
        elif new[k]:
            x, axis = ops.unsqueeze(x, axis), axis + 1
        elif shrink[k]:
            index = wrapped(start, x.shape[ops.axis_of(axis, x.rank)])
            x = ops.pick(x, axis, 0 if begin[k] else index)
        else:
            if node.option("Offset"):
                start += x.shape[ops.axis_of(axis, x.rank)] * dims.is_negative(start)
                stop += 0 if begin[k] else start
            x = written_slice(x, axis, None if begin[k] else start, None if end[k] else stop, step)
            axis += 1
    return x


@reads("REVERSE_V2")
def read_reverse(node: SourceNode) -> Value:
    x = node.input()
    for axis in node.integers_at(1):
        x = ops.reverse(x, axis)
    return x


@writes(Slice)
def write_slice(node: Node[Slice], w: Writer) -> None:
    x, op = node.input, node.op
    axis, *others = op.core_axes(x.shape)
    is_plain = set(op.steps) == {1} and not op.symbols and x.type.is_static
    is_reversal = not others and op.steps[axis] == -1 and op.counts == x.shape
    if is_reversal and "REVERSE_V2" not in w.context.profile.without_ops:
        w.emit("REVERSE_V2", [x, int32s([axis])], node.outputs)
    elif not others and op.counts[axis] == 1 and _moves(op.starts[axis], x.shape[axis]):
        if x.dtype not in (w.context.profile.gathered_types or [x.dtype]):
            w.emit("SLICE", [x, w.vector(op.starts), w.vector(op.counts)], node.outputs)
        else:
            w.emit("GATHER", [x, w.vector([op.starts[axis]])], node.outputs, Axis=axis)
    elif is_plain and w.context.profile.prefers("SLICE"):
        w.emit("SLICE", [x, w.vector(op.starts), w.vector(op.counts)], node.outputs)
    else:
        _emit_strided_slice(w, node, op, ())


@writes(Pick)
def write_pick(node: Node[Pick], w: Writer) -> None:
    x, picked = node.input, dict(zip(node.op.axes, node.op.indices))
    (axis, index), *others = picked.items()
    if not others and _moves(index, x.shape[axis]):
        w.emit("GATHER", [x, w.scalar(index)], node.outputs, Axis=axis)
        return
    starts = tuple(picked.get(axis, 0) for axis in range(x.rank))
    counts = tuple(1 if axis in picked else dim for axis, dim in enumerate(x.shape))
    op = Slice(starts, counts, (1,) * x.rank)
    if node.output in w.uses or x.shape[axis] in w.filled or dims.at_least(x.shape[axis], 1):
        _emit_strided_slice(w, node, op, node.op.axes)
    else:
        # This is a layer's final state. With no steps, a slice that drops its axis would read
        # outside the tensor, whereas SQUEEZE fails.
        w.filled.add(x.shape[axis])
        w.emit("SQUEEZE", [op(x)], node.outputs, SqueezeDims=np.array(node.op.axes, np.int32))


def _moves(index: Dim, extent: Dim) -> bool:
    """GATHER keeps its output's shape fixed for such an index, which a slice would not."""
    return not isinstance(index, int) and not isinstance(index - extent, int)


def _emit_strided_slice(
    w: Writer, node: Node[Slice | Pick], op: Slice, dropped: tuple[int, ...]
) -> None:
    shape = node.input.shape
    starts, stops = zip(*(slice_bounds(op, shape, axis) for axis in range(len(shape))))
    ends = [
        start + 1 if a in dropped else stop or 0
        for a, (start, stop) in enumerate(zip(starts, stops))
    ]
    w.emit(
        "STRIDED_SLICE",
        [node.input, w.vector(starts), w.vector(ends), int32s(op.steps)],
        node.outputs,
        EndMask=sum(1 << a for a, stop in enumerate(stops) if stop is None and a not in dropped),
        ShrinkAxisMask=sum(1 << axis for axis in dropped),
    )


@reads("DYNAMIC_UPDATE_SLICE")
def read_update(node: SourceNode) -> Value:
    x, rows, starts = node.input(0), node.input(1), node.sizes(2)
    require(len(starts) == x.rank == rows.rank, f"{rows.type} does not fit into {x.type}")
    inside = [
        dims.minimum(dims.maximum(at, 0), dim - n) if dim != n else 0
        for at, dim, n in zip(starts, x.shape, rows.shape)
    ]
    return write_block(x, inside, rows)


@reads("SPLIT")
def read_split(node: SourceNode) -> list[Value]:
    return ops.split(node.input(1), node.integer_at(0), len(node.operator.outputs))


@reads("SPLIT_V")
def read_uneven_split(node: SourceNode) -> list[Value]:
    x, parts = node.input(), node.sizes(1)
    axis = ops.axis_of(node.integer_at(2), x.rank)
    return ops.split(x, axis, [x.shape[axis] - sum(parts) - 1 if n == -1 else n for n in parts])


@reads("UNPACK")
def read_unpack(node: SourceNode) -> list[Value]:
    axis = node.option("Axis")
    return [
        ops.squeeze(part, axis)
        for part in ops.split(node.input(), axis, [1] * len(node.operator.outputs))
    ]


@writes(Split)
def write_split(node: Node[Split], w: Writer) -> None:
    op = node.op
    if op.drops_axis:
        w.emit("UNPACK", node.inputs, node.outputs, Num=op.parts, Axis=op.axis)
    else:
        w.emit("SPLIT", [int32s(op.axis), node.input], node.outputs, NumSplits=op.parts)
