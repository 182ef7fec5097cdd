"""Shapes, and operators that rearrange a tensor."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.loops import write_row
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.rules.elementwise import activated
from lstmconv.formats.tflite.writer import Writer, int32s, writes
from lstmconv.formats.writing import ShapeOf, added_axes, slice_bounds
from lstmconv.ir import Dim, Node, Shape, Sizes, Value, constant, dims, sizes
from lstmconv.ops import Broadcast, Concat, Pad, Reshape, Slice, Tile, Transpose
from lstmconv.ops.layout import PadMode
from lstmconv.passes.fit.idioms import Pick, Split, Stack

_MIRROR_MODES: tuple[PadMode, ...] = ("reflect", "symmetric")
_INT32_CODE = 2


@reads("SHAPE", "RANK")
def read_shape(node: SourceNode) -> Value:
    x = node.input()
    return sizes(x.shape if node.kind == "SHAPE" else x.rank, node.output_type().dtype)


@reads("BROADCAST_ARGS")
def read_broadcast_args(node: SourceNode) -> Value:
    return sizes(dims.broadcast(tuple(node.sizes(0)), tuple(node.sizes(1))), node.input().dtype)


@writes(ShapeOf)
def write_shape(node: Node[ShapeOf], w: Writer) -> None:
    w.emit("SHAPE", node.inputs, node.outputs, OutType=_INT32_CODE)


@writes(Sizes)
def write_sizes(node: Node[Sizes], w: Writer) -> None:
    w.refs[node.output] = w.ref(w.computed(node.op))


@reads("RESHAPE")
def read_reshape(node: SourceNode) -> Value:
    given = node.optional(1)
    shape = node.sizes(1) if given and given.rank == 1 else node.option("NewShape", [])
    is_old_scalar = shape == [0] and node.input().type.size == 1
    return ops.reshape(node.input(), [] if is_old_scalar else shape)


@reads("SQUEEZE")
def read_squeeze(node: SourceNode) -> Value:
    units = [axis for axis, dim in enumerate(node.input().shape) if dim == 1]
    return ops.squeeze(node.input(), *node.option("SqueezeDims") or units)


@reads("EXPAND_DIMS")
def read_expand_dims(node: SourceNode) -> Value:
    return ops.unsqueeze(node.input(), node.integer_at(1))


@writes(Reshape)
def write_reshape(node: Node[Reshape | Transpose], w: Writer) -> None:
    """Adding or dropping axes of size 1 needs no shape computed at run time."""
    x, shape = node.input, node.output.shape
    target = w.reshape_target(shape)
    if target.data is None and (dropped := added_axes(shape, x.shape)):
        w.emit("SQUEEZE", [x], node.outputs, SqueezeDims=np.array(dropped, np.int32))
    elif target.data is None and (added := added_axes(x.shape, shape)):
        for axis in added:
            wider = Value(ops.unsqueeze(x, axis).type) if axis != added[-1] else node.output
            w.emit("EXPAND_DIMS", [x, int32s(axis)], [wider])
            x = wider
    else:
        w.emit("RESHAPE", [x, target], node.outputs)


@reads("TRANSPOSE")
def read_transpose(node: SourceNode) -> Value:
    return ops.transpose(node.input(), node.integers_at(1))


@writes(Transpose)
def write_transpose(node: Node[Transpose], w: Writer) -> None:
    if node.op.is_free(node.input.shape) and w.reshape_target(node.output.shape).data is not None:
        write_reshape(node, w)
    else:
        w.emit("TRANSPOSE", [node.input, int32s(node.op.perm)], node.outputs)


@reads("SLICE")
def read_slice(node: SourceNode) -> Value:
    x, starts, counts = node.input(), node.sizes(1), node.sizes(2)
    require(len(starts) == len(counts) == x.rank, f"the slice does not fit {x.type}")
    counts = [dim - at if n == -1 else n for dim, at, n in zip(x.shape, starts, counts)]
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
            wraps = x.shape[ops.axis_of(axis, x.rank)] if dims.at_least(-1, start) else 0
            x = ops.pick(x, axis, 0 if begin[k] else start + wraps)
        else:
            stop = start + stop if node.option("Offset") else stop
            x = ops.python_slice(
                x, axis, None if begin[k] else start, None if end[k] else stop, step
            )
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
    axis, *others = op.axes(x.shape)
    if not others and op.steps[axis] == -1 and op.counts == x.shape:
        w.emit("REVERSE_V2", [x, int32s([axis])], node.outputs)
    elif not others and op.counts[axis] == 1 and _moves(op.starts[axis], x.shape[axis]):
        w.emit("GATHER", [x, w.vector([op.starts[axis]])], node.outputs, Axis=axis)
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
    _emit_strided_slice(w, node, Slice(starts, counts, (1,) * x.rank), node.op.axes)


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
    axes = [axis for axis in range(x.rank) if x.shape[axis] != rows.shape[axis]]
    if len(axes) > 1:
        raise UnsupportedError("an update is supported only along one axis")
    if not axes:
        return rows
    start, room = starts[axes[0]], x.shape[axes[0]] - rows.shape[axes[0]]
    return write_row(
        x, axes[0], dims.least(max(start, 0), room) if isinstance(start, int) else start, rows
    )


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


@reads("CONCATENATION")
def read_concat(node: SourceNode) -> Value:
    return activated(node, ops.concat(node.inputs, node.option("Axis")))


@writes(Concat)
def write_concat(node: Node[Concat], w: Writer) -> None:
    w.emit("CONCATENATION", node.inputs, node.outputs, Axis=node.op.axis)


@reads("PACK")
def read_pack(node: SourceNode) -> Value:
    return ops.stack(node.inputs, node.option("Axis"))


@writes(Stack)
def write_pack(node: Node[Stack], w: Writer) -> None:
    w.emit("PACK", node.inputs, node.outputs, ValuesCount=len(node.inputs), Axis=node.op.axis)


@reads("BROADCAST_TO")
def read_broadcast(node: SourceNode) -> Value:
    return ops.broadcast(node.input(), node.sizes(1))


@reads("FILL")
def read_fill(node: SourceNode) -> Value:
    return ops.broadcast(node.input(1), node.sizes(0))


@reads("ZEROS_LIKE")
def read_zeros_like(node: SourceNode) -> Value:
    return ops.zeros(node.input().shape, node.input().dtype)


@writes(Broadcast)
def write_broadcast(node: Node[Broadcast], w: Writer) -> None:
    w.emit("BROADCAST_TO", [node.input, w.vector(node.op.shape)], node.outputs)


@reads("TILE")
def read_tile(node: SourceNode) -> Value:
    return Tile(tuple(node.sizes(1)))(node.input())


@writes(Tile)
def write_tile(node: Node[Tile], w: Writer) -> None:
    w.emit("TILE", [node.input, w.vector(node.op.repeats)], node.outputs)


def _pairs(node: SourceNode, position: int) -> tuple[Shape, Shape]:
    widths = tuple(node.sizes(position))
    return widths[::2], widths[1::2]


@reads("PAD", "PADV2")
def read_pad(node: SourceNode) -> Value:
    return Pad(*_pairs(node, 1), value=node.number(2, 0))(node.input())


@reads("MIRROR_PAD")
def read_mirror_pad(node: SourceNode) -> Value:
    return Pad(*_pairs(node, 1), _MIRROR_MODES[node.option("Mode") != 0])(node.input())


@writes(Pad)
def write_pad(node: Node[Pad], w: Writer) -> None:
    x, op, q = node.input, node.op, node.input.type.quantization
    widths = ops.reshape(
        w.vector(n for pair in zip(op.before, op.after) for n in pair), (x.rank, 2)
    )
    if op.mode != "constant":
        w.emit("MIRROR_PAD", [x, widths], node.outputs, Mode=_MIRROR_MODES.index(op.mode))
    elif op.value == (q.zero_point if q else 0):
        w.emit("PAD", [x, widths], node.outputs)
    else:
        w.emit("PADV2", [x, widths, constant(op.value, x.dtype, q)], node.outputs)


def _blocks(node: SourceNode) -> tuple[Value, tuple[int, ...], Shape, Shape]:
    x, block, (before, after) = node.input(), node.integers_at(1), _pairs(node, 2)
    fits = len(block) == len(before) == len(after) == x.rank - 2 and min(block, default=0) > 0
    require(fits, f"blocks of {list(block)} do not fit {x.type}")
    return x, block, before, after


@reads("SPACE_TO_BATCH_ND")
def read_space_to_batch(node: SourceNode) -> Value:
    x, block, before, after = _blocks(node)
    x, count = Pad((0, *before, 0), (0, *after, 0))(x), len(block)
    space = [dim // size for dim, size in zip(x.shape[1:], block)]
    x = ops.reshape(x, (x.shape[0], *(n for pair in zip(space, block) for n in pair), x.shape[-1]))
    x = ops.transpose(x, (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), -1))
    return ops.reshape(x, (-1, *space, x.shape[-1]))


@reads("BATCH_TO_SPACE_ND")
def read_batch_to_space(node: SourceNode) -> Value:
    x, block, before, after = _blocks(node)
    count, space = len(block), [dim * size for dim, size in zip(x.shape[1:], block)]
    x = ops.reshape(x, (*block, -1, *x.shape[1:]))
    x = ops.transpose(x, (count, *(a for k in range(count) for a in (count + 1 + k, k)), -1))
    x = ops.reshape(x, (x.shape[0], *space, x.shape[-1]))
    for axis, (head, tail) in enumerate(zip(before, after), 1):
        x = ops.narrow(x, axis, head, x.shape[axis] - head - tail)
    return x
