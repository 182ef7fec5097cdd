"""Finding a model's recurrent state, and the inputs and outputs that hold it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.ir import Array, Graph, Model, Node, Value, dims
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Concat, Loop, Recurrent, Reshape, Slice, Transpose, operands_of
from lstmconv.ops.elementwise import Cast
from lstmconv.ops.quantization import Dequantize, Quantize

_CONVERSIONS = (Cast, Quantize, Dequantize)
_WIRING = (Reshape, Transpose, Slice, Concat, *_CONVERSIONS)


@dataclass(frozen=True, eq=False)
class Slot:
    """One state of one cell: where it starts (None for zeros) and where it ends."""

    name: str
    node: Node[Any]
    operand: str | int
    initial: Value | None
    final: Value


def slots(graph: Graph) -> list[Slot]:
    """The states of the recurrent ops, and what any other loop feeds back to itself."""
    found, loops = [], 0
    for node in graph.nodes:
        if isinstance(node.op, Recurrent):
            o = operands_of(node)
            for key, final in zip(node.op.states, node.outputs[1:]):
                found.append(Slot(f"{node.origin.layer}_{key}", node, key, getattr(o, key), final))
        elif isinstance(node.op, Loop):
            for index, parameter in enumerate(node.op.body.inputs[: node.op.carried]):
                if (
                    parameter.type.is_float
                    and node.op.body.uses[parameter]
                    and not parameter.defines
                ):
                    ends = node.inputs[index], node.outputs[index]
                    found.append(Slot(f"loop{loops}_{index}", node, index, *ends))
            loops += 1
    return found


def sources(value: Value) -> set[Value]:
    """What `value` is made of by mere rearranging."""
    nodes = ancestors([value], _ends_wiring)
    return {v for v in [value, *(v for node in nodes for v in node.operands)] if _ends_wiring(v)}


def _ends_wiring(value: Value) -> bool:
    return not (value.producer and isinstance(value.producer.op, _WIRING))


def state_inputs(model: Model) -> dict[int, list[Slot]]:
    """The inputs that only start cells, by position, with the slots that each starts."""
    graph, every = model.graph, slots(model.graph)
    found = {}
    for index, value in enumerate(model.input_values):
        started = [slot for slot in every if slot.initial and value in sources(slot.initial)]
        if started and _uses_behind_wiring(graph, value) == len(started):
            found[index] = started
    return found


def _uses_behind_wiring(graph: Graph, value: Value) -> int:
    count, pending, seen = 0, [value], {value}
    while pending:
        value = pending.pop()
        count += graph.uses[value]
        for node in graph.users.get(value, []):
            if isinstance(node.op, _WIRING):
                count -= node.inputs.count(value)
                pending += {node.output} - seen
                seen.add(node.output)
    return count


def find_pairs(model: Model) -> dict[int, int]:
    """Input and output positions such that feeding the output back continues each cell.

    Every element of every final state gets a number. A pair holds if, on the way out and in
    again, each number arrives where it started, however states are stacked and sliced.
    """
    candidates = state_inputs(model)
    sizes = dict.fromkeys([*model.symbols, *model.graph.defined_symbols], 2)
    numbers: dict[Value, Array] = {}
    start = 0
    for slot in slots(model.graph) if candidates else ():
        shape = dims.static(dims.substitute(dim, sizes) for dim in slot.final.shape)
        numbers[slot.final] = np.arange(start, start := start + math.prod(shape)).reshape(shape)
        y = slot.node.output
        if slot.operand == "h" and y.type.size == slot.final.type.size:
            numbers[y] = np.expand_dims(numbers[slot.final], slot.node.op.time_axis)

    def follow(value: Value | None, known: dict[Value, Array]) -> Array | None:
        if not value or not sources(value) <= known.keys():
            return None
        arrays = dict(known)
        for node in ancestors([value], _ends_wiring):
            given = [arrays[operand] for operand in node.operands]
            keeps = isinstance(node.op, _CONVERSIONS)
            arrays[node.output] = given[0] if keeps else node.op.bound(sizes).evaluate(*given)
        return arrays[value]

    pairs: dict[int, int] = {}
    for index, started in candidates.items():
        value = model.input_values[index]
        for position, output in enumerate(model.output_values):
            fed = follow(output, numbers) if output.shape == value.shape else None
            if fed is not None and position not in pairs.values() and output.dtype == value.dtype:
                arrivals = ((follow(s.initial, {value: fed}), numbers[s.final]) for s in started)
                if all(got is not None and np.array_equal(got, sent) for got, sent in arrivals):
                    pairs.setdefault(index, position)
    return pairs
