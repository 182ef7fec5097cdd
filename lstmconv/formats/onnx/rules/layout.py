"""Constants, shapes, and operators that rearrange a tensor."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.writer import Writer, int64s, writes
from lstmconv.formats.writing import ShapeOf, added_axes, slice_bounds
from lstmconv.ir import F32, I64, AsSize, Dim, Node, Sizes, Value, constant, dims, sizes
from lstmconv.ops import Broadcast, Concat, Pad, Reshape, Slice, Tile, Transpose
from lstmconv.ops.slicing import written_slice
from lstmconv.passes.legalize.idioms import Pick, Split

_OPEN_ENDS = (-(2**63) + 1, 2**63 - 1)
"""These are the stops of a slice that runs to the end, backwards and forwards."""


@reads("Constant")
def read_constant(node: SourceNode) -> Value:
    match list(node.attributes):
        case ["value"]:
            return constant(node.tensor("value"))
        case ["value_float"]:
            return constant(node.real("value_float"), F32)
        case ["value_floats"]:
            return constant(node.reals("value_floats"), F32)
        case ["value_int"]:
            return constant(node.integer("value_int"), I64)
        case ["value_ints"]:
            return constant(node.integers("value_ints"), I64)
    require(len(node.attributes) == 1, "a constant needs one value")
    raise UnsupportedError("string and sparse constants are not supported")


@reads("Shape")
def read_shape(node: SourceNode) -> Value:
    shape = node.input().shape
    return sizes(shape[node.integer("start", 0) : node.integer("end", len(shape))])


@reads("Size")
def read_size(node: SourceNode) -> Value:
    return sizes(node.input().type.size)


@writes(ShapeOf)
def write_shape(node: Node[ShapeOf], w: Writer) -> None:
    w.emit("Shape", node.inputs, node.outputs)


@writes(AsSize)
def write_as_size(node: Node[AsSize], w: Writer) -> None:
    w.refs[node.output] = w.ref(node.input)


@writes(Sizes)
def write_sizes(node: Node[Sizes], w: Writer) -> None:
    w.refs[node.output] = w.ref(w.computed(node.op))


@reads("Reshape")
def read_reshape(node: SourceNode) -> Value:
    return ops.reshape_to(node.input(), node.sizes(1), not node.integer("allowzero", 0))


@reads("Flatten")
def read_flatten(node: SourceNode) -> Value:
    x, axis = node.input(), node.integer("axis", 1)
    return ops.reshape(x, [dims.product(x.shape[:axis]), dims.product(x.shape[axis:])])


@reads("Squeeze")
def read_squeeze(node: SourceNode) -> Value:
    axes = node.moved_integers("axes", 1)
    return ops.squeeze(node.input(), *axes) if axes else node.without_singletons(node.readers)


@reads("Unsqueeze")
def read_unsqueeze(node: SourceNode) -> Value:
    return ops.unsqueeze(node.input(), *node.moved_integers("axes", 1) or ())


@writes(Reshape)
def write_reshape(node: Node[Reshape], w: Writer) -> None:
    before, after = node.input.shape, node.output.shape
    for kind, short, long in (("Squeeze", after, before), ("Unsqueeze", before, after)):
        if axes := added_axes(short, long):
            w.emit_moved(kind, node, 13, {"axes": int64s(*axes)})
            return
    if dims.may_be_zero(*after):
        w.needs(14)
        w.emit("Reshape", [node.input, w.vector(after)], node.outputs, allowzero=1)
        return
    copied = {a for a, (old, new) in enumerate(zip(before, after)) if old == new}
    shape = [0 if a in copied and not isinstance(d, int) else d for a, d in enumerate(after)]
    if sum(not isinstance(dim, int) for dim in shape) == 1:
        shape = [dim if isinstance(dim, int) else -1 for dim in shape]
    w.emit("Reshape", [node.input, w.vector(shape)], node.outputs)


@reads("DepthToSpace", "SpaceToDepth")
def read_pixel_shuffle(node: SourceNode) -> Value:
    move = ops.depth_to_space if node.kind == "DepthToSpace" else ops.space_to_depth
    x, block = ops.move_axis(node.input(), 1, -1), [node.integer("blocksize")] * 2
    return ops.move_axis(move(x, block, node.choice("mode", "DCR", "CRD") == "CRD"), -1, 1)


@reads("Transpose")
def read_transpose(node: SourceNode) -> Value:
    return ops.transpose(node.input(), node.integers("perm", range(node.input().rank)[::-1]))


@writes(Transpose)
def write_transpose(node: Node[Transpose], w: Writer) -> None:
    w.emit("Transpose", node.inputs, node.outputs, perm=node.op.perm)


@reads("Slice")
def read_slice(node: SourceNode) -> Value:
    x, starts, ends = node.input(), node.moved_sizes("starts", 1), node.moved_sizes("ends", 2)
    require(starts is not None and ends is not None, "a slice needs starts and ends")
    count = len(starts or ())
    axes = node.moved_integers("axes", 3) or range(count)
    steps = node.moved_integers("steps", 4) or [1] * count
    same_length = len(ends or ()) == len(axes) == len(steps) == count
    require(same_length, "the slice's lists differ in length")
    for axis, start, end, step in zip(axes, starts or (), ends or (), steps):
        # Backwards, a start before the axis is its first element, and the largest end is no end.
        if step < 0 and not dims.at_least(start, -1):
            start = dims.maximum(start, -x.shape[ops.axis_of(axis, x.rank)])
        x = written_slice(x, axis, start, None if end in (2**31 - 1, 2**63 - 1) else end, step)
    return x


@writes(Slice)
def write_slice(node: Node[Slice], w: Writer) -> None:
    axes = node.op.core_axes(node.input.shape)
    starts, stops = zip(*(slice_bounds(node.op, node.input.shape, axis) for axis in axes))
    steps = [node.op.steps[axis] for axis in axes]
    ends = [_OPEN_ENDS[step > 0] if stop is None else stop for stop, step in zip(stops, steps)]
    strided = set(steps) != {1}
    w.needs(10 if strided else 0)
    bounds = {"starts": w.vector(starts), "ends": w.vector(ends), "axes": int64s(*axes)}
    w.emit_moved("Slice", node, 10, {**bounds, "steps": int64s(*steps) if strided else None})


@writes(Pick)
def write_pick(node: Node[Pick], w: Writer) -> None:
    x: Value | str = node.input
    for axis, index in reversed(list(zip(node.op.axes, node.op.indices))):
        from_end = index - node.input.shape[axis]
        index = from_end if isinstance(from_end, int) and not isinstance(index, int) else index
        outputs = node.outputs if axis == node.op.axes[0] else ()
        x = w.emit("Gather", [x, w.scalar(index)], outputs, axis=axis)


@reads("Split")
def read_split(node: SourceNode) -> list[Value]:
    x, count = node.input(), len(node.proto.output)
    axis, parts = node.axis(x.rank, 0), node.moved_sizes("split", 1)
    require(count, "a split needs outputs")
    if not parts and isinstance(extent := x.shape[axis], int):
        size = -(-extent // count)
        parts = [*[size] * (count - 1), extent - size * (count - 1)]
    return ops.split(x, axis, parts or count)


@writes(Split)
def write_split(node: Node[Split], w: Writer) -> None:
    count = node.op.parts if w.opset >= 18 else None
    w.emit("Split", node.inputs, node.outputs, axis=node.op.axis, num_outputs=count)


@reads("Concat")
def read_concat(node: SourceNode) -> Value:
    return ops.concat(ops.alike(node.inputs), node.integer("axis"))


@writes(Concat)
def write_concat(node: Node[Concat], w: Writer) -> None:
    w.emit("Concat", node.inputs, node.outputs, axis=node.op.axis)


@reads("Expand")
def read_expand(node: SourceNode) -> Value:
    return ops.broadcast(node.input(), dims.broadcast(tuple(node.sizes(1)), node.input().shape))


@reads("ConstantOfShape")
def read_constant_of_shape(node: SourceNode) -> Value:
    fill = node.tensor("value") if "value" in node.attributes else np.zeros(1, F32)
    return ops.broadcast(ops.reshape(constant(fill), ()), node.sizes(0))


@writes(Broadcast)
def write_broadcast(node: Node[Broadcast], w: Writer) -> None:
    w.emit("Expand", [node.input, w.vector(node.op.shape)], node.outputs)


@reads("Tile")
def read_tile(node: SourceNode) -> Value:
    return Tile(tuple(node.sizes(1)))(node.input())


@writes(Tile)
def write_tile(node: Node[Tile], w: Writer) -> None:
    w.emit("Tile", [node.input, w.vector(node.op.repeats)], node.outputs)


@reads("Pad")
def read_pad(node: SourceNode) -> Value:
    x, pads = node.input(), node.moved_sizes("pads", 1) or []
    axes = node.moved_integers("axes", 3) or range(x.rank)
    require(len(pads) == 2 * len(axes), f"{len(pads)} pads do not fit {x.type}")
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    before: list[Dim] = [0] * x.rank
    after, late = before.copy(), []
    for axis, first, last in zip(axes, pads, pads[len(axes) :]):
        head, tail = map(_cropped, (first, last))
        extent = x.shape[ops.axis_of(axis, x.rank)]
        before[axis], after[axis] = first + head, last + tail
        if mode == "constant" and not dims.at_least(extent, head + tail):
            late.append((axis, head, extent + first + last))  # the crop may reach the padding
        else:
            x = ops.narrow(x, axis, head, extent - head - tail)
    x = Pad(tuple(before), tuple(after), mode, node.number(2, node.real("value", 0)))(x)  # type: ignore[arg-type]
    for crop in late:
        x = ops.narrow(x, *crop)
    return x


def _cropped(pad: Dim) -> Dim:
    """Return how many elements a negative padding removes."""
    return dims.maximum(-pad, 0) if dims.at_least(-1, pad) or dims.depends_on_data(pad) else 0


@writes(Pad)
def write_pad(node: Node[Pad], w: Writer) -> None:
    op = node.op
    fill = constant(op.value, node.input.dtype) if op.value else None
    moved = {"pads": w.vector(op.before + op.after), "value": fill}
    w.emit_moved("Pad", node, 11, moved, mode=op.mode)
