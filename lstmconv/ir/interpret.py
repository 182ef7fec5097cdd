"""Evaluates a graph with NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmconv.errors import Error, InvalidModelError, LimitError, located
from lstmconv.ir.graph import Environment, Graph, Node, Observer, Saturation, Value
from lstmconv.ir.types import Array


def interpret(
    graph: Graph, inputs: Sequence[Array], env: Environment, observe: Observer | None = None
) -> list[Array]:
    live = dict(zip(graph.inputs, inputs))
    remaining = dict(graph.uses)
    env = _with_defined_sizes(env, graph.inputs, inputs)

    def take(value: Value) -> Array:
        if value not in live:
            assert value.data is not None
            return value.data
        remaining[value] -= 1
        return live[value] if remaining[value] else live.pop(value)

    for node in graph.nodes:
        arguments = [None if value is None else take(value) for value in node.inputs]
        try:
            results = _run(node, arguments, env)
        except Error:  # entering `located` for every node would slow small ones by a tenth
            with located(node.place):
                raise
        if env.saturation and (ends := saturation_of(node, env.saturation)):
            results = [np.asarray(np.clip(result, *ends)) for result in results]
        if observe:
            observe(node, arguments, results)
        live.update(zip(node.outputs, results))
        env = _with_defined_sizes(env, node.outputs, results)
    return [take(value) for value in graph.outputs]


def saturation_of(node: Node[Any], saturation: Saturation) -> tuple[float, float] | None:
    """Return the range that a node's result is clamped to. A move before it shares its place."""
    computes = not node.op.moves_only and len(node.outputs) == 1 and node.output.type.is_float
    return saturation.get(node.origin.place) if computes else None


def _with_defined_sizes(
    env: Environment, values: Sequence[Value], arrays: Sequence[Array]
) -> Environment:
    for value, array in zip(values, arrays):
        for symbol in value.defines:
            axis = symbol.definition.axis
            env = env.with_sizes({symbol: int(array) if axis is None else array.shape[axis]})
    return env


def _run(node: Node[Any], arguments: Sequence[Array | None], env: Environment) -> list[Array]:
    try:
        return node.op.run(node, arguments, env)  # type: ignore[no-any-return]
    except MemoryError as error:
        raise LimitError("this needs more memory than there is", hint="smaller inputs") from error
    except ValueError as error:
        if all(value.type.is_static for value in node.operands) and not node.op.symbols:
            raise
        # Type inference trusts formulas that it cannot compare, and here they turned out to differ.
        shapes = ", ".join(str(list(array.shape)) for array in arguments if array is not None)
        why = f"at these input sizes, the shapes {shapes} do not fit together"
        hint = "inputs of the sizes that the model was made for"
        raise InvalidModelError(why, hint=hint) from error
