"""Helpers for following a symbolic axis through the nodes of a graph."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import AxisMap, Graph, Node, Op, Shape, Symbol, Value, dims
from lstmconv.ops.quantized.ordinary import unwrapped

TIME = Symbol("time")
"""An axis that the user gives this name is the time axis."""


def input_maps(node: Node[Op]) -> list[AxisMap]:
    """Return the op's `axes_mapping`, padded so that every input has a map."""
    maps = node.op.axes_mapping(node)
    return maps + [{}] * (len(node.inputs) - len(maps))


def operands_with_steps(node: Node[Op]) -> list[Value]:
    """Return the operands that may hold something for each step, unlike weights and indices."""
    is_plain = isinstance(node.op, ops.Elementwise | ops.Concat | ops.MatMul | ops.Broadcast)
    return node.operands if is_plain else []


def rewrapped(op: Any, inner: Op) -> Op:
    """Return `inner` in the `Quantized` wrapper of `op`, if it has one. This undoes `unwrapped`."""
    return inner if unwrapped(op) is op else replace(op, inner=inner)


def axes_with(symbol: Symbol, shape: Shape) -> list[int]:
    return [axis for axis, dim in enumerate(shape) if symbol in dims.symbols_in([dim])]


def is_independent(graph: Graph, symbol: Symbol) -> bool:
    """Return whether no op mixes the positions on this dynamic axis, as is true of a batch."""
    return all(
        isinstance(node.op, ops.Reshape) or set(axes_with(symbol, value.shape)) <= kept.keys()
        for node in graph.nodes
        for value, kept in zip(node.inputs, input_maps(node))
        if value
    ) and not any(axes_with(symbol, (node.op.count,)) for node in graph.find(ops.Iota))
