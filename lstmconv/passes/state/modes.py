"""`--state`: the ways in which a converted model can hold its state."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.choices import StateMode
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.executor import real, stored
from lstmconv.hints import Hint, Option
from lstmconv.ir import Graph, Inputs, Model, Node, Port, State, StatePair, Value, constant, dims
from lstmconv.ir.graph import needed_by
from lstmconv.ir.rewrite import replay
from lstmconv.ir.types import Array
from lstmconv.passes import advice
from lstmconv.passes.state.pairs import continuing_pairs, with_found_pairs
from lstmconv.passes.state.slots import Slot, slots, sources, state_inputs, through_gates


def like_source(model: Model, keeps_state: bool, diagnostics: Diagnostics) -> Model:
    """Carry out `auto`, for a target that can or cannot keep state inside."""
    if not model.states:
        return model
    steps = {node.input.shape[node.op.time_axis] for node in model.graph.find(ops.Recurrent)}
    carry, reset, explicit = (Option("state", mode) for mode in ("carry", "reset", "explicit"))
    if keeps_state:
        text = (
            f"the source keeps state between calls, and so does the target ({carry}); "
            f"{reset} starts every call afresh"
        )
    elif any(state.deliberate for state in model.states) or steps == {1}:
        text = f"the source streams, so its state became inputs and outputs ({explicit})"
        model = _exposed(model)
    else:
        text = (
            "the source keeps state between calls but takes whole sequences, so every call now "
            f"starts afresh ({reset}); {explicit} keeps the state"
        )
        model = stateless(model)
    diagnostics.note("state-mode", text)
    return model


def apply_mode(
    model: Model, mode: StateMode, diagnostics: Diagnostics, along_time: Collection[Node[Any]] = ()
) -> Model:
    """Carry out a mode. The nodes `along_time` walk time.

    `auto` is for a new stream: it keeps the source's state ports, and hides the other state.
    """
    if not (model.state_pairs or model.states):
        _refuse_layers_in_branches(model, mode)
    if mode == "reset":
        changed = stateless(_without_state_ports(model))
    else:
        lasting = _lasting_slots(model, along_time, diagnostics)
        changed = _with_slots_opened(
            _without_state_ports(model) if mode == "carry" else model, lasting
        )
        if mode == "explicit":
            changed = _exposed(changed if model.interface.is_stream else _in_layer_order(changed))
    before, after = ((each.inputs, each.outputs, each.states) for each in (model, changed))
    if before == after:
        _note_no_change(model, mode, diagnostics)
        changed = model
    states = tuple(replace(state, deliberate=True) for state in changed.states)
    changed = replace(changed, states=states)
    return changed.with_interface(is_stream=mode != "reset")


def _note_no_change(model: Model, mode: StateMode, diagnostics: Diagnostics) -> None:
    if not (model.states or model.state_pairs):
        text = (
            f"{Option('state', mode)} changes nothing, as no state was found; "
            f"{Option('state_pairs')} names an input and the output that feeds it"
        )
    else:
        text = f"{Option('state', mode)} changes nothing, as the model already holds its state so"
    diagnostics.note("option-ignored", text)


def _refuse_layers_in_branches(model: Model, mode: StateMode) -> None:
    for node in model.graph.find(ops.If):
        if any(branch.find(ops.Recurrent) for branch in node.op.graphs):
            why = f"{Option('state', mode)} cannot reach the cells inside this branch"
            hint = advice.deciding(node.input, advice.named_inputs(model))
            raise UnsupportedError(
                why,
                at=node.place,
                hint=Hint("naming the state with {}, or {}", Option("state_pairs"), hint),
            )


def _lasting_slots(
    model: Model, along_time: Collection[Node[Any]], diagnostics: Diagnostics
) -> set[str]:
    """Name the slots whose state is to last between calls.

    Where some layers have state already, one that walks another axis than time, such as
    frequency, was meant to start afresh.
    """
    every = slots(model.graph)
    inputs = {*model.state_pairs, *state_inputs(model)}
    held = {*(model.input_values[k] for k in inputs), *(v for v, _ in model.state_values)}
    stateful = [s for s in every if s.initial and held & sources(s.initial, through_gates)]
    if model.interface.is_stream:
        return {slot.name for slot in stateful}
    fresh = [s for s in every if stateful and s not in stateful and s.node not in along_time]
    for slot in (slot for slot in every if slot not in stateful):
        name = slot.node.place
        if _known_start(slot) is None:
            why = f"its first state is computed; {Option('state_pairs')} names state ports"
        elif slot in fresh:
            why = "it walks another axis than time"
        else:
            continue
        diagnostics.note("state-mode", f"{name} gains no state, as {why}", name)
    return {slot.name for slot in every if slot not in fresh}


def with_all_state_hidden(model: Model) -> Model:
    """Give every layer that starts from a constant a hidden state, named as `explicit` would."""
    names = {slot.name for slot in slots(model.graph)}
    return _in_layer_order(_with_slots_opened(model, names))


def note_nonzero_starts(model: Model, diagnostics: Diagnostics) -> None:
    """No runtime gives an input an initial value, and callers expect to start from zeros."""
    inputs = [model.inputs[k] for k in model.state_pairs if model.initial_input(k).any()]
    if names := ", ".join(repr(port.name) for port in inputs):
        text = (
            f"the first call must not get zeros for {names}, but the initial values that "
            "inspecting the file gives"
        )
        diagnostics.note("state-mode", text)


def _known_start(slot: Slot) -> Array | None:
    if slot.initial is None:
        return np.array(ops.zero_of(slot.final), slot.final.dtype)
    spread = slot.initial.made_by(ops.Broadcast)
    return ops.known_data(spread.input if spread else slot.initial)


def _started(node: Node[Any], inputs: Inputs, starts: Mapping[Any, Any]) -> Sequence[Value]:
    if isinstance(node.op, ops.Recurrent):
        return node.op.on(replace(node.op.name(inputs), **starts))
    return node.op.retrace([starts.get(k, value) for k, value in enumerate(inputs)], replay)  # type: ignore[no-any-return]


def _with_slots_opened(model: Model, names: Collection[str]) -> Model:
    """Start these slots from new hidden states, if they start from constants now."""
    graph = model.graph
    named = (slot for slot in slots(graph) if slot.name in names)
    opened = [(slot, start) for slot in named if (start := _known_start(slot)) is not None]
    inputs = {slot: Value(slot.final.type) for slot, _ in opened}

    def visit(node: Node[Any], arguments: Inputs) -> Sequence[Value] | None:
        starts = {slot.operand: value for slot, value in inputs.items() if slot.node is node}
        return _started(node, arguments, starts) if starts else None

    wider = Graph(graph.inputs, (*graph.outputs, *(slot.final for slot in inputs)))
    outputs = replay(wider, graph.inputs, visit=visit)
    states = (*model.states, *(State(slot.name, start, deliberate=True) for slot, start in opened))
    return replace(model, graph=Graph((*graph.inputs, *inputs.values()), outputs), states=states)


def with_states_named(model: Model) -> Model:
    """Name each hidden state of a source after the layer that it starts, or else by its number."""
    every = slots(model.graph)
    states = (
        replace(state, name=every[started[0]].name if len(started) == 1 else f"state{number}")
        for number, (state, started) in enumerate(zip(model.states, _started_slots(model, every)))
    )
    return _in_layer_order(replace(model, states=tuple(states)))


def _in_layer_order(model: Model) -> Model:
    every = slots(model.graph)
    firsts = [min(started, default=len(every)) for started in _started_slots(model, every)]
    order = sorted(range(len(firsts)), key=firsts.__getitem__)
    return _with_only_states(model, [model.states[k] for k in order])


def _started_slots(model: Model, every: Sequence[Slot]) -> list[list[int]]:
    """Give, for each hidden state, the positions of the slots that start from it."""
    origins = [sources(slot.initial) if slot.initial else set() for slot in every]
    return [[k for k, each in enumerate(origins) if v in each] for v, _ in model.state_values]


def _exposed(model: Model) -> Model:
    """Make each hidden state a pair of ports, and return the state of any input that lacks one."""
    taken = {port.name for port in model.inputs + model.outputs}

    def port(name: str) -> Port:
        while name in taken:
            name += "_"
        taken.add(name)
        return Port(name, added=True)

    lone = (each for k, each in state_inputs(model).items() if k not in model.state_pairs)
    unreturned = [slot for started in lone for slot in started]
    names = [state.name for state in model.states]
    inputs = list(map(port, names))
    outputs = [port(f"{name}_out") for name in (*names, *(slot.name for slot in unreturned))]
    starts = (real(s.initial, v.type) for s, (v, _) in zip(model.states, model.state_values))
    pairs = (
        StatePair(before.name, after.name, _compact(start) if start.any() else None)
        for before, after, start in zip(inputs, outputs, starts)
    )
    model = replace(
        model,
        graph=Graph(model.graph.inputs, (*model.graph.outputs, *(s.final for s in unreturned))),
        inputs=(*model.inputs, *inputs),
        outputs=(*model.outputs, *outputs),
        states=(),
    ).with_interface(state=(*model.interface.state, *pairs))
    return with_found_pairs(model) if unreturned else model


def _compact(start: Array) -> Array:
    """Keep one slice of each axis whose slices are equal, so that it fits another batch too."""
    for axis in range(start.ndim):
        start = first if (start == (first := start.take([0], axis))).all() else start
    return start


def _without_state_ports(model: Model) -> Model:
    """Start layers from constants in place of state inputs, and hide any other pairs."""
    inputs, outputs, pairs = model.input_values, model.output_values, model.state_pairs
    lone = set(state_inputs(model)) - set(pairs)
    kept_in = [k for k in range(len(inputs)) if k not in pairs and k not in lone]
    kept_out = [k for k in range(len(outputs)) if k not in pairs.values()]
    if all(model.outputs[k].scratch for k in kept_out):
        kept_out = list(range(len(outputs)))  # the state is all that this model returns
    # A layer that takes its state directly can keep it in its own operator.
    lone |= {k for k, _ in pairs.items() & continuing_pairs(model).items()}
    starts = {k: stored(model.initial_input(k), inputs[k].type) for k in sorted({*pairs, *lone})}
    others = [k for k in pairs if k not in lone]
    hidden = [*model.state_values, *((inputs[k], outputs[pairs[k]]) for k in others)]
    graph = Graph(
        (*(inputs[k] for k in kept_in), *(before for before, _ in hidden)),
        (*(outputs[k] for k in kept_out), *(after for _, after in hidden)),
    )
    states = (State(model.inputs[k].name, starts[k], deliberate=True) for k in others)
    model = replace(
        model,
        graph=_started_from(graph, {inputs[k]: starts[k] for k in sorted(lone)}),
        inputs=tuple(model.inputs[k] for k in kept_in),
        outputs=tuple(model.outputs[k] for k in kept_out),
        states=(*model.states, *states),
    )
    known = dims.symbols_in(dim for value in model.input_values for dim in value.shape)
    if any(symbol not in known for value in inputs for symbol in dims.symbols_in(value.shape)):
        raise UsageError("only a state input gives one of the dynamic sizes", hint=Option("shapes"))
    return model.with_interface(state=())


def stateless(model: Model) -> Model:
    """Start every call from the initial values of the hidden state."""
    return _with_only_states(model, ())


def with_live_states(model: Model) -> Model:
    """Keep only the hidden state that calls change and that an output depends on.

    A variable that no call changes is a weight, and one that no output reads, such as the seed of
    a dropout layer, does nothing.
    """
    ends = dict(zip(model.states, model.state_values))
    live: list[State] = []
    while len(live) < len(ends):
        read = set(needed_by([*model.output_values, *(ends[s][1] for s in live)], lambda _: False))
        found = [s for s, (before, after) in ends.items() if before in read and before is not after]
        if found == live:
            return _with_only_states(model, live)
        live = found
    return model


def _with_only_states(model: Model, kept: Collection[State]) -> Model:
    """Replace each other hidden state by its initial value."""
    ends = dict(zip(model.states, model.state_values))
    graph = Graph(
        (*model.input_values, *(ends[state][0] for state in kept)),
        (*model.output_values, *(ends[state][1] for state in kept)),
    )
    starts = {ends[state][0]: state.initial for state in ends if state not in kept}
    return replace(model, graph=_started_from(graph, starts), states=tuple(kept))


def _started_from(graph: Graph, starts: Mapping[Value, Array]) -> Graph:
    if not starts:
        return graph
    filled = [
        ops.broadcast(constant(start, value.dtype, value.type.quantization), value.shape)
        for value, start in starts.items()
    ]
    whole = Graph((*graph.inputs, *starts), graph.outputs)
    return Graph(graph.inputs, replay(whole, [*graph.inputs, *filled]))
