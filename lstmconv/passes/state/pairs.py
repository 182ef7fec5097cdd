"""Which inputs and outputs are state. This is decided here, and kept in the model's interface."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Bindings, Model, StatePair, TensorType, Value, dims
from lstmconv.ir.graph import ancestors
from lstmconv.ir.model import find_port
from lstmconv.passes.state.slots import (
    CONVERSIONS,
    Route,
    direct,
    slots,
    sources,
    state_inputs,
    through_gates,
)


def with_pairs_by_name(model: Model) -> Model:
    """Pair each input `NAME` with an output `NAME_out` of the same type."""
    outputs = {port.name: k for k, port in enumerate(model.outputs)}
    found = {
        index: position
        for index, port in enumerate(model.inputs)
        if (position := outputs.get(f"{port.name}_out")) is not None
        and model.input_values[index].type == model.output_values[position].type
    }
    if len(found) in (len(model.inputs), len(model.outputs)):
        found.pop(0, None)  # a model takes and gives data too, as a filter from x to x_out does
    return _with_pairs(model, [*model.interface.state, *_pairs_at(model, found)])


def with_pairs_by_graph(model: Model) -> Model:
    """Pair each input that starts a layer with the output that holds the layer's final state."""
    found = continuing_pairs(model, through_gates)
    return _with_pairs(model, [*model.interface.state, *_pairs_at(model, found)])


def with_given_pairs(model: Model, given: Mapping[str, str]) -> Model:
    """Add the pairs that the user names. They overrule any others for the same ports."""
    found = {}
    for source, sink in given.items():
        index = find_port(model.inputs, source, "input")
        found[index] = find_port(model.outputs, sink, "output")
        before, after = model.input_values[index].type, model.output_values[found[index]].type
        if not can_feed(after, before):
            why = (
                f"output {sink!r} is {after}, so it cannot feed input {source!r}, which is {before}"
            )
            raise UsageError(why, hint=Hint("check {}", Option("state_pairs")))
    new = dict(found.items() - model.state_pairs.items())
    return _with_pairs(model, [*_pairs_at(model, new), *model.interface.state]) if new else model


def can_feed(output: TensorType, input_: TensorType) -> bool:
    clash = any(a != b and dims.is_static((a, b)) for a, b in zip(output.shape, input_.shape))
    return not clash and (output.dtype, output.rank) == (input_.dtype, input_.rank)


def _pairs_at(model: Model, positions: Mapping[int, int]) -> list[StatePair]:
    return [StatePair(model.inputs[k].name, model.outputs[v].name) for k, v in positions.items()]


def _with_pairs(model: Model, pairs: Iterable[StatePair]) -> Model:
    """Where two pairs claim one port, the earlier one is kept."""
    kept: list[StatePair] = []
    for pair in pairs:
        if all(pair.input != each.input and pair.output != each.output for each in kept):
            kept.append(pair)
    return model.with_interface(state=tuple(kept))


def continuing_pairs(model: Model, route: Route = direct) -> dict[int, int]:
    """Find the input and output positions such that feeding the output back continues each layer.

    Every element of every final state gets a number. A pair holds if, on the way out and in
    again, each number arrives where it started, however states are stacked and sliced.
    """
    candidates = state_inputs(model, route)
    sizes = dict.fromkeys([*model.symbols, *model.graph.defined_symbols], 2)
    numbers: dict[Value, Array] = {}
    start = 0
    for slot in slots(model.graph) if candidates else ():
        shape = dims.static(dims.substitute(dim, sizes) for dim in slot.final.shape)
        numbers[slot.final] = np.arange(start, start := start + math.prod(shape)).reshape(shape)
        y = slot.node.output
        if slot.operand == "h" and y.type.size == slot.final.type.size:
            numbers[y] = np.expand_dims(numbers[slot.final], slot.node.op.time_axis)

    def follow(value: Value | None, known: dict[Value, Array], sizes: Bindings) -> Array | None:
        if not value or known.keys().isdisjoint(sources(value, route)):
            return None
        arrays = dict(known)
        for node in ancestors([value], lambda v: not (v.producer and route(v.producer))):
            given = [arrays[operand] for operand in route(node) if operand in arrays]
            if direct(node) and not isinstance(node.op, CONVERSIONS):
                if len(given) == len(node.operands):
                    arrays[node.output] = node.op.bound(sizes).evaluate(*given)
            elif given:
                arrays[node.output] = given[0]
        return arrays.get(value)

    pairs: dict[int, int] = {}
    for index, started in candidates.items():
        value = model.input_values[index]
        for position, output in enumerate(model.output_values):
            is_free = position not in pairs.values() and can_feed(output.type, value.type)
            if is_free and (fed := follow(output, numbers, sizes)) is not None:
                # An input may be declared dynamic, though the output that feeds it is fixed.
                own = sizes | {
                    s: n for d, n in zip(value.shape, fed.shape) if (s := dims.as_symbol(d))
                }
                arrivals = (
                    (follow(s.initial, {value: fed}, own), numbers[s.final]) for s in started
                )
                if all(got is not None and np.array_equal(got, sent) for got, sent in arrivals):
                    pairs.setdefault(index, position)
    return pairs
