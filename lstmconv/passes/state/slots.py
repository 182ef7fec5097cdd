"""The states of a graph's layers and loops, and the inputs that start them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lstmconv import ops
from lstmconv.ir import Graph, Model, Node, Value

_CONVERSIONS = (ops.Cast, ops.Quantize, ops.Dequantize)
_REARRANGING = (ops.Reshape, ops.Transpose, ops.Slice, ops.Concat, *_CONVERSIONS)

Route = Callable[[Node[Any]], list[Value]]
"""A route says which operands of a node may hand a state on to its result."""


@dataclass(frozen=True, eq=False)
class Slot:
    """One state of one layer or loop."""

    name: str
    node: Node[Any]
    operand: str | int
    initial: Value | None
    """None stands for zeros."""
    final: Value


def slots(graph: Graph) -> list[Slot]:
    """List the states of the recurrent ops, and what any other loop feeds back to itself."""
    found, loops = [], 0
    for node in graph.nodes:
        if isinstance(op := node.op, ops.Recurrent):
            o = ops.operands_of(node)
            for key, final in zip(op.states, node.outputs[1:]):
                found.append(Slot(f"{node.place}_{key}", node, key, getattr(o, key), final))
        elif isinstance(op, ops.Loop):
            for k, carried in enumerate(op.body.inputs[: op.carried]):
                if carried.type.is_float and op.body.uses[carried] and not carried.defines:
                    ends = node.inputs[k], node.outputs[k]
                    found.append(Slot(f"loop{loops}_{k}", node, k, *ends))
            loops += 1
    return found


def direct(node: Node[Any]) -> list[Value]:
    """Follow the ops that only rearrange a state or change its type."""
    return node.operands if isinstance(node.op, _REARRANGING) else []


def through_gates(node: Node[Any]) -> list[Value]:
    """Also follow a gate that clears or replaces whole rows, as `h * (1 - start)` does."""
    if node.op != ops.add and not _is_gated(node.output):
        return direct(node)
    states = (v for v in node.data_operands if node.op != ops.add or _is_gated(v))
    return [
        v for v in states if v.shape == node.output.shape and not (_is_per_row(v) or _is_fixed(v))
    ]


def _is_gated(value: Value) -> bool:
    node = value.producer
    if node and node.op == ops.mul:
        return any(_is_per_row(each) and not ops.is_constant(each) for each in node.operands)
    return bool(node and isinstance(node.op, ops.Where) and _is_per_row(node.input))


def _is_per_row(value: Value) -> bool:
    node = value.producer
    spread = node.input if node and isinstance(node.op, ops.Broadcast | ops.Tile) else value
    return spread.shape[-1:] in ((), (1,))


def _is_fixed(value: Value) -> bool:
    """Say whether this is a constant, perhaps gated, such as a learned initial state."""
    node = value.producer
    if node and (_is_gated(value) or isinstance(node.op, ops.Broadcast)):
        return all(_is_fixed(each) or _is_per_row(each) for each in node.data_operands)
    return ops.is_constant(value)


def sources(value: Value, route: Route = direct) -> set[Value]:
    """Return the values that `value` is made of along a route."""
    found: set[Value] = set()
    pending, seen = [value], {value}
    for each in pending:
        operands = route(each.producer) if each.producer else []
        found.update(() if operands else [each])
        pending += set(operands) - seen
        seen.update(operands)
    return found


def state_inputs(model: Model, route: Route = direct) -> dict[int, list[Slot]]:
    """Map the position of each input that only starts layers to the slots that it starts."""
    starts = [(slot, sources(slot.initial, route)) for slot in slots(model.graph) if slot.initial]
    found = {}
    for index, value in enumerate(model.input_values):
        started = [slot for slot, origins in starts if value in origins]
        if started and _uses_at_end(model.graph, value, route) == len(started):
            found[index] = started
    return found


def _uses_at_end(graph: Graph, value: Value, route: Route) -> int:
    count, pending, seen = 0, [value], {value}
    for each in pending:
        count += graph.uses[each]
        for node in graph.users.get(each, []):
            if each in route(node):
                count -= node.inputs.count(each)
                pending += {node.output} - seen
                seen.add(node.output)
    return count
