"""Scatters that replace a block, which is how exporters write `y[:, t] = h`."""

from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.loops import write_row
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.ir import I64, Dim, Node, Shape, Value, dims


class _Ramp(NamedTuple):
    """Integers that begin at `start`, and rise by `slopes` along the axes that are not 1 long."""

    start: Dim
    slopes: Shape


@reads("ScatterND")
def read_block_update(node: SourceNode) -> Value:
    x, indices = node.input(), node.input(1)
    depth = indices.shape[-1] if indices.rank else 0
    fits = indices.dtype.kind == "i" and isinstance(depth, int) and 0 < depth <= x.rank
    require(fits, f"{indices.type} cannot index {x.type}")
    spans = _block(indices)
    if spans is None or node.choice("reduction", "none", "add", "mul", "max", "min") != "none":
        raise UnsupportedError("ScatterND is supported only where it replaces one block")
    block = ops.reshape(node.input(2), (*(count for _, count in spans), *x.shape[len(spans) :]))

    def written(part: Value, axis: int) -> Value:
        if axis == len(spans):
            return block
        start, count = spans[axis]
        start += x.shape[axis] if dims.at_least(-count, start) else 0
        if dims.at_least(-1, start):
            raise UnsupportedError("these indices of ScatterND wrap around")
        return write_row(part, axis, start, written(ops.narrow(part, axis, start, count), axis + 1))

    return written(x, 0)


def row_update(node: SourceNode) -> Value | None:
    """A ScatterElements whose indices all name one row, which it replaces whole."""
    x, indices, row = node.input(), node.input(1), node.input(2)
    axis, ramp = node.axis(x.rank, 0), _ramp(indices) if indices.dtype.kind == "i" else None
    if not ramp or any(ramp.slopes) or row.shape != (*x.shape[:axis], 1, *x.shape[axis + 1 :]):
        return None
    return write_row(x, axis, ramp.start + x.shape[axis] * dims.at_least(-1, ramp.start), row)


def _block(indices: Value) -> list[tuple[Dim, Dim]] | None:
    """The start and the count on each axis, if the indices walk through a block in order."""
    joined, depth = indices.made_by(ops.Concat), dims.static(indices.shape[-1:])[0]
    if joined and joined.op.axis == indices.rank - 1 and len(joined.inputs) == depth:
        columns = joined.operands
    else:
        columns = ops.split(indices, -1, depth)
    counts = _long(indices.shape[:-1])
    spans: list[tuple[Dim, Dim]] = []
    walked = 0
    for ramp in map(_ramp, columns):
        if ramp and not any(ramp.slopes):
            spans.append((ramp.start, 1))
        elif ramp and ramp.slopes == tuple(int(axis == walked) for axis in range(len(counts))):
            spans.append((ramp.start, counts[walked]))
            walked += 1
        else:
            return None
    return spans if walked == len(counts) else None


def _long(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _ramp(value: Value) -> _Ramp | None:
    known = value.contents if value.data is None else value.data
    if known is not None and known.size:
        known = known.squeeze().astype(object)
        start = known.flat[0]
        slopes = [known.take([1], axis).flat[0] - start for axis in range(known.ndim)]
        expected = sum(
            place.astype(object) * s for place, s in zip(np.indices(known.shape), slopes)
        )
        return _Ramp(start, tuple(slopes)) if np.all(known - start == expected) else None
    node = value.producer
    if node is None:
        return None
    if isinstance(node.op, ops.Iota):
        return _Ramp(0, (1,) * len(_long(value.shape)))
    ramp = _ramp(node.input) if node.operands and node.input.dtype.kind == "i" else None
    return ramp and _after(node, ramp)


def _after(node: Node[Any], ramp: _Ramp) -> _Ramp | None:
    """What a node makes of the ramp that is its first input."""
    op, before, after = node.op, node.input.shape, node.output.shape
    if isinstance(op, ops.Broadcast):
        own, pairs = iter(ramp.slopes), zip((1,) * (len(after) - len(before)) + before, after)
        return _Ramp(ramp.start, tuple(0 if a == 1 else next(own) for a, b in pairs if b != 1))
    if _long(before) != _long(after):
        return None
    if isinstance(op, ops.Reshape) or op == ops.Cast(I64):
        return ramp
    number = ops.uniform_value(node.operands[-1])
    if op == ops.add and number is not None:
        return _Ramp(ramp.start + int(number), ramp.slopes)
    return ramp if op == ops.mul and number == 1 else None
