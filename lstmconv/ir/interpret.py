"""Evaluating a graph with NumPy."""

from collections.abc import Callable, Sequence
from typing import Any

from lstmconv.errors import located
from lstmconv.ir.dims import Bindings
from lstmconv.ir.graph import Graph, Node, Value
from lstmconv.ir.types import Array

Observer = Callable[[Node[Any], Sequence[Array | None], Sequence[Array]], None]
"""Sees a node with its input and output arrays."""


def interpret(
    graph: Graph, inputs: Sequence[Array], sizes: Bindings, observe: Observer | None = None
) -> list[Array]:
    live = dict(zip(graph.inputs, inputs))
    remaining = dict(graph.uses)

    def take(value: Value) -> Array:
        if value not in live:
            assert value.data is not None
            return value.data
        remaining[value] -= 1
        return live[value] if remaining[value] else live.pop(value)

    for node in graph.nodes:
        arguments = [None if value is None else take(value) for value in node.inputs]
        with located(node.place):
            results = node.op.run(node, arguments, sizes)
        live.update(zip(node.outputs, results))
        if observe:
            observe(node, arguments, results)
    return [take(value) for value in graph.outputs]
