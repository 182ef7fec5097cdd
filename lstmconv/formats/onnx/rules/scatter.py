"""Scatters. One that replaces a block, as in `y[:, t] = h`, is read as a concatenation."""

from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.loops import write_block, write_row
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import I32, I64, Dim, Node, Shape, Value, constant, dims, sizes
from lstmconv.ops import Scatter, ScatterReduce


class _Ramp(NamedTuple):
    """Integers that begin at `start`, and rise by `slopes` along the axes that are not 1 long."""

    start: Dim
    slopes: Shape


_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}
_OPSETS = {"none": 9, "add": 16, "mul": 16, "max": 18, "min": 18}


def _reduction(node: SourceNode) -> str | None:
    name = node.choice("reduction", *_REDUCTIONS, "mean")
    return _REDUCTIONS.get(name, name)


def _scattered(x: Value, coordinates: list[Value], updates: Value, kind: str | None) -> Value:
    if kind != "mean":
        return ops.scatter_at(x, coordinates, updates, kind)
    own, each = (ops.broadcast(constant(1, x.dtype), value.shape) for value in (x, updates))
    counts = ops.scatter_at(own, coordinates, each, "sum")
    divide = ops.div if x.type.is_float else ops.floor_divide
    return divide(ops.scatter_at(x, coordinates, updates, "sum"), counts)


@reads("ScatterND")
def read_scatter_nd(node: SourceNode) -> Value:
    x, indices, updates = map(node.input, range(3))
    coordinates, kind = ops.coordinates_of(x, indices, wraps=True), _reduction(node)
    if not kind and (spans := _block(indices)):
        starts = [at + n * dims.at_least(-count, at) for (at, count), n in zip(spans, x.shape)]
        is_inside = all(dims.at_least_if_filled(start, 0, *x.shape) for start in starts)
        if is_inside and not dims.depends_on_data(*starts):
            shape = (*(count for _, count in spans), *x.shape[len(spans) :])
            return write_block(x, starts, ops.reshape(updates, shape))
    return _scattered(x, coordinates, updates, kind)


@reads("Scatter", "ScatterElements")
def read_scatter_elements(node: SourceNode) -> Value:
    x, indices, updates = map(node.input, range(3))
    require(indices.dtype.kind == "i", "indices must be integers")
    axis, kind, ramp = node.axis(x.rank, 0), _reduction(node), _ramp(indices)
    is_row = updates.shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    if is_row and not kind and ramp and not any(ramp.slopes):
        start = ramp.start + x.shape[axis] * dims.is_negative(ramp.start)
        return write_row(x, axis, start, updates)
    coordinates = ops.along_axis(x, ops.from_start(indices, x.shape[axis]), axis)
    return _scattered(x, coordinates, updates, kind)


@reads("TensorScatter")
def read_cache_update(node: SourceNode) -> Value:
    x, updates, starts = node.input(0), node.input(1), node.optional(2)
    axis = node.axis(x.rank, -2)
    *outer, steps = (ops.positions(updates.shape[: axis + 1], k) for k in range(axis + 1))
    if starts:
        steps = ops.add(steps, ops.reshape(ops.cast(starts, I32), (-1, *[1] * axis)))
    if node.choice("mode", "linear", "circular") == "circular":
        steps = ops.mod(steps, sizes(x.shape[axis], I32))
    return ops.scatter_at(x, [*outer, steps], updates, None)


@writes(Scatter, ScatterReduce)
def write_scatter(node: Node[Scatter | ScatterReduce], w: Writer) -> None:
    kind = node.op.kind if isinstance(node.op, ScatterReduce) else None
    name = next(name for name, each in _REDUCTIONS.items() if each == kind)
    w.needs(_OPSETS[name])
    operator = "ScatterElements" if w.opset >= 11 else "Scatter"
    w.emit(operator, node.inputs, node.outputs, reduction=kind and name)


def _block(indices: Value) -> list[tuple[Dim, Dim]] | None:
    """Return the start and the count on each axis, if the indices cover a block in order."""
    joined, depth = indices.made_by(ops.Concat), dims.static(indices.shape[-1:])[0]
    if joined and joined.op.axis == indices.rank - 1 and len(joined.inputs) == depth:
        columns = joined.operands
    else:
        columns = ops.split(indices, -1, depth)
    counts = _squeezed(indices.shape[:-1])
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


def _squeezed(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _ramp(value: Value) -> _Ramp | None:
    known = value.contents if value.data is None else value.data
    if known is not None and known.size:
        known = known.squeeze().astype(object)
        start = known.flat[0]
        slopes = [known.take([1], axis).flat[0] - start for axis in range(known.ndim)]
        places = np.indices(known.shape).astype(object)
        expected = sum(place * slope for place, slope in zip(places, slopes))
        return _Ramp(start, tuple(slopes)) if np.all(known - start == expected) else None
    node = value.producer
    if node is None:
        return None
    if isinstance(node.op, ops.Iota):
        return _Ramp(0, (1,) * len(_squeezed(value.shape)))
    ramp = _ramp(node.input) if node.operands and node.input.dtype.kind == "i" else None
    return ramp and _ramp_after(node, ramp)


def _ramp_after(node: Node[Any], ramp: _Ramp) -> _Ramp | None:
    """Return the ramp that a node computes, given the ramp that is its first input."""
    op, before, after = node.op, node.input.shape, node.output.shape
    if isinstance(op, ops.Broadcast):
        own, pairs = iter(ramp.slopes), zip((1,) * (len(after) - len(before)) + before, after)
        return _Ramp(ramp.start, tuple(0 if a == 1 else next(own) for a, b in pairs if b != 1))
    if _squeezed(before) != _squeezed(after):
        return None
    if isinstance(op, ops.Reshape) or op == ops.Cast(I64):
        return ramp
    number = ops.uniform_value(node.operands[-1])
    if op == ops.add and number is not None:
        return _Ramp(ramp.start + int(number), ramp.slopes)
    return ramp if op == ops.mul and number == 1 else None
