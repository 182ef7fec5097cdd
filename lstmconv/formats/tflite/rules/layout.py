"""Shapes, and operators that rearrange a tensor."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.writer import Writer, int32s, writes
from lstmconv.formats.writing import ShapeOf, added_axes
from lstmconv.ir import AsSize, Node, Shape, Sizes, Value, constant, dims, sizes
from lstmconv.ir.types import BOOL, F32, I8, I16, I32, I64
from lstmconv.ops import Broadcast, Concat, Pad, Reshape, Tile, Transpose
from lstmconv.ops.layout import PadMode
from lstmconv.passes.legalize.idioms import Stack

_MIRROR_MODES: tuple[PadMode, ...] = ("reflect", "symmetric")
INT32_CODE = 2
FILLED = (F32, I8, I16, I32, I64, BOOL)


@reads("SHAPE", "RANK")
def read_shape(node: SourceNode) -> Value:
    x = node.input()
    return sizes(x.shape if node.kind == "SHAPE" else x.rank, node.output_type().dtype)


@reads("BROADCAST_ARGS")
def read_broadcast_args(node: SourceNode) -> Value:
    return sizes(dims.broadcast(tuple(node.sizes(0)), tuple(node.sizes(1))), node.input().dtype)


@writes(ShapeOf)
def write_shape(node: Node[ShapeOf], w: Writer) -> None:
    w.emit("SHAPE", node.inputs, node.outputs, OutType=INT32_CODE)


@writes(AsSize)
def write_as_size(node: Node[AsSize], w: Writer) -> None:
    w.refs[node.output] = w.ref(node.input)


@writes(Sizes)
def write_sizes(node: Node[Sizes], w: Writer) -> None:
    w.refs[node.output] = w.ref(w.computed(node.op))


@reads("RESHAPE")
def read_reshape(node: SourceNode) -> Value:
    given = node.optional(1)
    is_shape = given and given.rank == 1 and given.dtype == I32  # the kernel ignores any other
    shape = node.sizes(1) if is_shape else node.option("NewShape", [])
    is_old_scalar = shape == [0] and node.input().type.size == 1
    return ops.reshape_to(node.input(), [] if is_old_scalar else shape)


@reads("SQUEEZE")
def read_squeeze(node: SourceNode) -> Value:
    axes = list(node.option("SqueezeDims", []))
    return ops.squeeze(node.input(), *axes) if axes else node.without_singletons()


@reads("EXPAND_DIMS")
def read_expand_dims(node: SourceNode) -> Value:
    return ops.unsqueeze(node.input(), node.integer_at(1))


@writes(Reshape)
def write_reshape(node: Node[Reshape | Transpose], w: Writer) -> None:
    """Adding or dropping axes of size 1 needs no shape computed at run time."""
    x, shape = node.input, node.output.shape
    target = w.reshape_target(shape)
    is_constant = target.data is not None and (shape or w.context.profile.empty_constants)
    if not is_constant and (dropped := added_axes(shape, x.shape)):
        w.emit("SQUEEZE", [x], node.outputs, SqueezeDims=np.array(dropped, np.int32))
    elif not is_constant and (added := added_axes(x.shape, shape)):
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


@reads("CONCATENATION")
def read_concat(node: SourceNode) -> Value:
    if node.option("FusedActivationFunction"):
        text = "as on LiteRT, the activation that is fused into a CONCATENATION is ignored"
        node.context.diagnostics.note("kernel-quirk", text)
    return ops.concat(node.inputs, node.option("Axis"))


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
    x, shape = node.input, w.vector(node.op.shape)
    can_fill = x.type.size == 1 and x.dtype in FILLED and w.context.profile.has_fill
    if w.context.profile.prefers("TILE") and node.output.type.is_static and x.dtype in (F32, I32):
        _write_as_tile(node, w)
    elif can_fill and dims.may_be_zero(*node.op.shape):  # an empty BROADCAST_TO crashes LiteRT 2.1
        w.emit("FILL", [shape, ops.reshape(x, ())], node.outputs)
    else:
        w.emit("BROADCAST_TO", [x, shape], node.outputs)


def _write_as_tile(node: Node[Broadcast], w: Writer) -> None:
    """A GPU tiles no constant, so that is stored whole."""
    x, shape = ops.with_rank(node.input, node.output.rank), node.output.type.static_shape
    if (data := ops.known_data(x)) is not None:
        w.refs[node.output] = w.ref(constant(np.broadcast_to(data, shape), q=x.type.quantization))
    else:
        repeats = (1 if own == size else size for own, size in zip(x.shape, shape))
        w.emit("TILE", [x, w.vector(repeats)], node.outputs)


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


@reads("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def read_pixel_shuffle(node: SourceNode) -> Value:
    move = ops.depth_to_space if node.kind == "DEPTH_TO_SPACE" else ops.space_to_depth
    return move(node.input(), [node.option("BlockSize")] * 2)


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
