"""Operations that move elements."""

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.nnapi.reader import Reader, reads, real
from lstmconv.formats.nnapi.writer import Writer, numbers, writes
from lstmconv.ir import Node, Value
from lstmconv.ops import Concat, Gather, Pad, Reshape, Slice, Tile, Transpose, axis_of


def _per_axis(r: Reader, name: str, entries: int = 1) -> list[int]:
    values, x = r.numbers(name), r.stored("input")
    why = f"{name} must have {entries} for each axis of {x.type}"
    require(len(values) == entries * x.rank, why)
    return values


@reads("RESHAPE")
def read_reshape(r: Reader) -> Value:
    shape = r.numbers("shape")
    require(all(size > 0 or size == -1 for size in shape), f"{shape} is not a shape")
    return ops.reshape(r.stored("input"), shape)


@reads("SQUEEZE")
def read_squeeze(r: Reader) -> Value:
    x = r.stored("input")
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    return ops.squeeze(x, *(r.numbers("axes") if r.call.has("axes") else ones))


@reads("EXPAND_DIMS")
def read_expand_dims(r: Reader) -> Value:
    return ops.unsqueeze(r.stored("input"), r.number("axis"))


@writes(Reshape)
def write_reshape(node: Node[Reshape], w: Writer) -> None:
    w.alias(node.output, node.input)


@reads("TRANSPOSE")
def read_transpose(r: Reader) -> Value:
    x = r.stored("input")
    return ops.transpose(x, r.numbers("perm") if r.call.has("perm") else range(x.rank)[::-1])


@writes(Transpose)
def write_transpose(node: Node[Transpose], w: Writer) -> None:
    if node.op.is_free(node.input.shape):
        w.alias(node.output, node.input)
    else:
        w.emit("TRANSPOSE", node.output, input=node.input, perm=node.op.perm)


@reads("CONCATENATION", "PACK")
def read_concatenation(r: Reader) -> Value:
    parts, axis = r.all("parts"), r.number("axis")
    if any(part.type.quantization != r.call["output"].quantization for part in parts):
        parts = list(map(real, parts))
    return ops.stack(parts, axis) if r.call.type == "PACK" else ops.concat(parts, axis)


@writes(Concat)
def write_concat(node: Node[Concat], w: Writer) -> None:
    parts = [w.tensor(part) for part in node.operands]
    w.emit("CONCATENATION", node.output, parts=parts, axis=node.op.axis)


@reads("SPLIT")
def read_split(r: Reader) -> list[Value]:
    count, outputs = r.number("count"), len(r.call.overload.outputs)
    require(count == outputs, f"{count} parts do not fit {outputs} outputs")
    return ops.split(r.stored("input"), r.number("axis"), count)


@reads("SLICE")
def read_slice(r: Reader) -> Value:
    x, begin, size = r.stored("input"), _per_axis(r, "begin"), _per_axis(r, "size")
    require(min(begin) >= 0 and min(size) > 0, "starts cannot be negative, and sizes are positive")
    return Slice(tuple(begin), tuple(size), (1,) * x.rank)(x)


@reads("STRIDED_SLICE")
def read_strided_slice(r: Reader) -> Value:
    x = r.stored("input")

    def flagged(mask: str) -> list[int]:
        return [axis for axis in range(x.rank) if r.number(mask) >> axis & 1]

    spans = zip(*(_per_axis(r, name) for name in ("begin", "end", "strides")))
    for axis, (begin, end, stride) in enumerate(spans):
        start = None if axis in flagged("begin_mask") else begin
        stop = None if axis in flagged("end_mask") else end
        if axis in flagged("shrink_mask"):  # the element at `begin`, wherever `end` is
            x, (start, stop, stride) = ops.python_slice(x, axis, start, None, 1), (0, 1, 1)
        x = ops.python_slice(x, axis, start, stop, stride)
    return ops.squeeze(x, *flagged("shrink_mask"))


@reads("REVERSE")
def read_reverse(r: Reader) -> Value:
    require(len(r.numbers("axis")) == 1, "REVERSE takes one axis")
    return ops.reverse(r.stored("input"), r.number("axis"))


@writes(Slice)
def write_slice(node: Node[Slice], w: Writer) -> None:
    op = node.op
    begin, size = numbers(op.starts), numbers(op.counts)
    if set(op.steps) == {1}:
        w.emit("SLICE", node.output, input=node.input, begin=begin, size=size)
        return
    end = np.add(begin, np.subtract(size, 1) * op.steps) + np.sign(op.steps)
    # An end of -1 would count from the back, so a mask says "down to the first element".
    to_the_first = sum(1 << axis for axis, stop in enumerate(end) if stop < 0)
    masks = {"begin_mask": 0, "end_mask": to_the_first, "shrink_mask": 0}
    spans = {"begin": begin, "end": np.maximum(end, 0), "strides": op.steps}
    w.emit("STRIDED_SLICE", node.output, input=node.input, **spans, **masks)


@reads("GATHER", "EMBEDDING_LOOKUP")
def read_gather(r: Reader) -> Value:
    x = r.stored("input")
    return Gather(axis_of(r.number("axis", 0), x.rank))(x, r["indices"])


@writes(Gather)
def write_gather(node: Node[Gather], w: Writer) -> None:
    (x, indices), axis = node.operands, node.op.axis
    is_known = indices.data is not None
    places = w.any_shape(ops.from_start(indices, x.shape[axis]) if is_known else indices)
    shape = (*x.shape[:axis], *places.dimensions, *x.shape[axis + 1 :])
    w.emit("GATHER", w.result(node.output, shape), input=x, axis=axis, indices=places)


@reads("TILE")
def read_tile(r: Reader) -> Value:
    return Tile(tuple(_per_axis(r, "multiples")))(r.stored("input"))


@writes(Tile)
def write_tile(node: Node[Tile], w: Writer) -> None:
    w.emit("TILE", node.output, input=node.input, multiples=numbers(node.op.repeats))


@writes(ops.Broadcast)
def write_broadcast(node: Node[ops.Broadcast], w: Writer) -> None:
    x, shape = node.input, numbers(node.op.shape)
    x = ops.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    w.alias(node.output, Tile(tuple(full // size for full, size in zip(shape, x.shape)))(x))


@reads("PAD", "PAD_V2", "MIRROR_PAD")
def read_pad(r: Reader) -> Value:
    x, pads = r.stored("input"), _per_axis(r, "paddings", 2)
    before, after = tuple(pads[::2]), tuple(pads[1::2])
    if r.call.type == "MIRROR_PAD":
        return Pad(before, after, "symmetric" if r.number("mode") else "reflect")(x)
    value = r.number("value", r.call["input"].zero_point)
    if not x.type.is_float:
        bounds = np.iinfo(x.dtype)
        require(bounds.min <= value <= bounds.max, f"the value {value} does not fit {x.dtype}")
    return Pad(before, after, value=value)(x)


@writes(Pad)
def write_pad(node: Node[Pad], w: Writer) -> None:
    """Write constant padding. Other modes have become gathers, which need a lower feature level."""
    op, x = node.op, w.tensor(node.input)
    paddings = np.transpose([numbers(op.before), numbers(op.after)])
    if op.value == x.zero_point:
        w.emit("PAD", node.output, input=x, paddings=paddings)
    else:
        w.emit("PAD_V2", node.output, input=x, paddings=paddings, value=op.value)
