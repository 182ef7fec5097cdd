"""Which axes an op treats position by position, and where those are in its results."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from lstmconv import ops
from lstmconv.ir import Dim, Graph, Node, Op, OpTable, Shape, Symbol, Value, dims
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.quantized.hybrid import Rounded
from lstmconv.ops.quantized.ordinary import unwrapped

AxisMap: TypeAlias = dict[int, int]
"""From the axes of a tensor to those of the op's first output. The op works along the others."""

TIME = Symbol("time")
"""The user may name an axis so, which settles what it is."""

_MAPS: OpTable[Callable[[Any, Node[Any]], list[AxisMap]]] = OpTable()


def input_maps(node: Node[Any]) -> list[AxisMap]:
    op = unwrapped(node.op)
    maps = rule(op, node) if (rule := _MAPS.find(op)) else []
    return maps + [{}] * (len(node.inputs) - len(maps))


def output_maps(node: Node[Any]) -> list[AxisMap]:
    maps = [_all_but(value) for value in node.outputs]
    if isinstance(node.op, ops.Recurrent):
        maps[1:] = [{0: 1 - node.op.time_axis} for _ in maps[1:]]
    return maps


def with_extents(op: Op, extents: Mapping[int, Dim]) -> Op:
    """For an op whose attributes repeat the sizes of the output's axes that it only hands on."""

    def updated(shape: Shape) -> Shape:
        return tuple(extents.get(axis, dim) for axis, dim in enumerate(shape))

    if isinstance(op, ops.Slice):
        return replace(op, counts=updated(op.counts))
    return replace(op, shape=updated(op.shape)) if isinstance(op, ops.Broadcast) else op


def rewrapped(op: Op, inner: Op) -> Op:
    """The inverse of `unwrapped`."""
    return inner if unwrapped(op) is op else replace(op, inner=inner)  # type: ignore[call-arg]


def axes_with(symbol: Symbol, shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if symbol in dims.symbols_in([dim])]


def is_independent(graph: Graph, symbol: Symbol) -> bool:
    """Whether the positions on this dynamic axis never meet, as with the rows of a batch."""
    return all(
        isinstance(node.op, ops.Reshape) or set(axes_with(symbol, value.shape)) <= kept.keys()
        for node in graph.nodes
        for value, kept in zip(node.inputs, input_maps(node))
        if value
    ) and not any(axes_with(symbol, (node.op.count,)) for node in graph.find(ops.Iota))


def _all_but(x: Value, *axes: int) -> AxisMap:
    return _only(set(range(x.rank)) - {axis % x.rank for axis in axes})


def _only(axes: Iterable[int]) -> AxisMap:
    return {axis: axis for axis in sorted(axes)}


def _broadcasting(x: Value, result: Value) -> AxisMap:
    shift = result.rank - x.rank
    kept = (a for a, dim in enumerate(x.shape) if dim != 1 or result.shape[a + shift] == 1)
    return {axis: axis + shift for axis in kept}


@_MAPS.register(ops.Elementwise, ops.Broadcast, ops.Quantize, ops.Dequantize, Quantized)
def _elementwise(op: Op, node: Node[Any]) -> list[AxisMap]:
    return [_broadcasting(value, node.output) for value in node.operands]


@_MAPS.register(ops.Transpose)
def _transpose(op: ops.Transpose, node: Node[Any]) -> list[AxisMap]:
    return [dict(enumerate(op.inverse.perm))]


@_MAPS.register(ops.Concat, ops.Softmax, ops.CumSum)
def _along_one_axis(op: ops.Concat, node: Node[Any]) -> list[AxisMap]:
    return [_all_but(value, op.axis) for value in node.operands]


@_MAPS.register(ops.Dense, ops.LayerNorm, ops.TopK, ops.Frames, Rounded)
def _along_last_axis(op: Op, node: Node[Any]) -> list[AxisMap]:
    return [_all_but(node.input, -1)]


@_MAPS.register(ops.Dft, ops.OverlapAdd)
def _along_last_two_axes(op: Op, node: Node[Any]) -> list[AxisMap]:
    return [_all_but(node.input, -2, -1)]


@_MAPS.register(ops.Slice)
def _slice(op: ops.Slice, node: Node[Any]) -> list[AxisMap]:
    return [_all_but(node.input, *op.axes(node.input.shape))]


@_MAPS.register(ops.Pad)
def _pad(op: ops.Pad, node: Node[Any]) -> list[AxisMap]:
    return [_only(a for a, sides in enumerate(zip(op.before, op.after)) if sides == (0, 0))]


@_MAPS.register(ops.Tile)
def _tile(op: ops.Tile, node: Node[Any]) -> list[AxisMap]:
    return [_only(axis for axis, repeats in enumerate(op.repeats) if repeats == 1)]


@_MAPS.register(ops.Resize)
def _resize(op: ops.Resize, node: Node[Any]) -> list[AxisMap]:
    return [_all_but(node.input, *op.axes)]


@_MAPS.register(ops.Window)
def _window(op: ops.Window, node: Node[Any]) -> list[AxisMap]:
    space = enumerate(zip(op.kernel, op.strides, op.before, op.after), 1)
    return [_only([0, *(axis for axis, each in space if each == (1, 1, 0, 0))])]


@_MAPS.register(ops.Reduce, ops.ArgReduce)
def _reduce(op: ops.Reduce | ops.ArgReduce, node: Node[Any]) -> list[AxisMap]:
    kept = _all_but(node.input, *(op.axes if isinstance(op, ops.Reduce) else [op.axis]))
    return [kept if node.output.rank == node.input.rank else {a: k for k, a in enumerate(kept)}]


@_MAPS.register(ops.Gather)
def _gather(op: ops.Gather, node: Node[Any]) -> list[AxisMap]:
    x, indices = node.operands
    kept = {a: a + (indices.rank - 1) * (a > op.axis) for a in _all_but(x, op.axis)}
    return [kept, {axis: op.axis + axis for axis in range(indices.rank)}]


@_MAPS.register(ops.MatMul)
def _matmul(op: Op, node: Node[Any]) -> list[AxisMap]:
    return [
        {a: to for a, to in _broadcasting(x, node.output).items() if a != x.rank + summed}
        for x, summed in zip(node.operands, (-1, -2))
    ]


@_MAPS.register(ops.Recurrent)
def _recurrent(op: ops.Recurrent, node: Node[Any]) -> list[AxisMap]:
    batch, maps = 1 - op.time_axis, [dict[int, int]() for _ in node.inputs]
    at = op.name(range(len(maps)))
    for places, axis in (((at.x, at.aux), batch), ((at.h, at.c, at.lengths), 0)):
        for place in places:
            maps[place or 0] = {axis: batch}
    return maps
