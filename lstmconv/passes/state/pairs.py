"""Which inputs and outputs are state. This is decided here, and kept in the model's interface."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Bindings, Model, StatePair, TensorType, Value, dims
from lstmconv.ir.graph import ancestors
from lstmconv.ir.model import find_port
from lstmconv.passes.state.slots import Route, direct, slots, sources, state_inputs, through_gates


def with_found_pairs(model: Model) -> Model:
    """Add the pairs that the graph shows, and then those that the names do."""
    for routes in ((direct, direct), (through_gates, direct), (through_gates, through_gates)):
        model = _with_further_pairs(model, continuing_pairs(model, *routes))
    pairs = model.state_pairs
    inputs = [k for k in range(len(model.inputs)) if k not in pairs]
    outputs = {p.name: k for k, p in enumerate(model.outputs) if k not in pairs.values()}
    # The first input and one output are data whatever their names, as from audio to audio_out.
    named = [
        (index, position)
        for index in inputs
        if (position := outputs.get(f"{model.inputs[index].name}_out")) is not None
        and model.input_values[index].type == model.output_values[position].type
        and (index != inputs[0] or _is_shift_register(model, index, position))
    ]
    return _with_further_pairs(model, dict(named[len(named) == len(outputs) :]))


def _is_shift_register(model: Model, index: int, position: int) -> bool:
    """Say whether an output is only a part of this input, joined to other inputs."""
    return (
        {model.input_values[index]}
        < sources(model.output_values[position])
        <= {*model.input_values}
    )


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
    return _with_further_pairs(model, found, overrule=True)


def can_feed(output: TensorType, input_: TensorType) -> bool:
    clash = any(a != b and dims.is_static((a, b)) for a, b in zip(output.shape, input_.shape))
    return not clash and (output.dtype, output.rank) == (input_.dtype, input_.rank)


def _with_further_pairs(model: Model, new: Mapping[int, int], overrule: bool = False) -> Model:
    """Add pairs by their positions. An input keeps its initial value, whichever output feeds it."""
    old = model.state_pairs
    if not overrule:
        new = {k: v for k, v in new.items() if k not in old and v not in old.values()}
    starts = {pair.input: pair.initial for pair in model.interface.state}
    names = {model.inputs[k].name: model.outputs[v].name for k, v in new.items()}
    kept = (
        p for p in model.interface.state if p.input not in names and p.output not in names.values()
    )
    added = (StatePair(name, output, starts.get(name)) for name, output in names.items())
    return model.with_interface(state=(*kept, *added)) if new else model


def continuing_pairs(
    model: Model, way_in: Route = direct, way_out: Route = direct
) -> dict[int, int]:
    """Find the input and output positions such that feeding the output back continues each layer.

    Every element of every final state gets a number. A pair holds if, on the way out and in
    again, each number arrives where it started, however states are stacked and sliced.
    """
    candidates = state_inputs(model, way_in)
    # Where a gate chooses between two inputs, the graph does not show which is the state.
    starters = Counter(slot.name for started in candidates.values() for slot in started)
    is_gated = way_in is not direct
    candidates = {
        index: started
        for index, started in candidates.items()
        if not (is_gated and any(starters[slot.name] > 1 for slot in started))
    }
    sizes = dict.fromkeys([*model.symbols, *model.graph.defined_symbols], 2)
    numbers: dict[Value, Array] = {}
    start = 0
    for slot in slots(model.graph) if candidates else ():
        shape = dims.static(dims.substitute(dim, sizes) for dim in slot.final.shape)
        numbers[slot.final] = np.arange(start, start := start + math.prod(shape)).reshape(shape)
        y = slot.node.output
        if slot.operand == "h" and y.type.size == slot.final.type.size:
            numbers[y] = np.expand_dims(numbers[slot.final], slot.node.op.time_axis)

    def follow(
        value: Value | None, known: dict[Value, Array], route: Route, sizes: Bindings
    ) -> Array | None:
        if not value or known.keys().isdisjoint(sources(value, route)):
            return None
        arrays = dict(known)
        for node in ancestors([value], lambda v: not (v.producer and route(v.producer))):
            given = [arrays[operand] for operand in route(node) if operand in arrays]
            if direct(node) and node.op.moves_only:
                if len(given) == len(node.operands):
                    arrays[node.output] = node.op.bound(sizes).evaluate(*given)
            elif given:
                arrays[node.output] = given[0]
        return arrays.get(value)

    pairs: dict[int, int] = {}
    for index, started in candidates.items():
        value = model.input_values[index]
        named = f"{model.inputs[index].name}_out"
        for position in sorted(
            range(len(model.outputs)), key=lambda k: model.outputs[k].name != named
        ):
            output = model.output_values[position]
            is_free = position not in pairs.values() and can_feed(output.type, value.type)
            if is_free and (fed := follow(output, numbers, way_out, sizes)) is not None:
                # An input may be declared dynamic, though the output that feeds it is fixed.
                own = sizes | {
                    s: n for d, n in zip(value.shape, fed.shape) if (s := dims.as_symbol(d))
                }
                arrivals = (
                    (follow(s.initial, {value: fed}, way_in, own), numbers[s.final])
                    for s in started
                )
                if all(got is not None and np.array_equal(got, sent) for got, sent in arrivals):
                    pairs.setdefault(index, position)
    return pairs
