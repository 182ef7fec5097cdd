"""The four ways in which a converted model can hold its state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.hints import Hint, Option
from lstmconv.ir import (
    Array,
    Graph,
    Inputs,
    Model,
    Node,
    Port,
    State,
    Value,
    constant,
    dims,
    replay,
)
from lstmconv.ir.model import find_port
from lstmconv.ops import Broadcast, If, Recurrent, operands_of
from lstmconv.passes import advice
from lstmconv.passes.state.slots import Slot, find_pairs, slots, sources, state_inputs

StateMode = Literal["auto", "reset", "carry", "explicit"]


def choose_mode(model: Model, keeps_state: bool, diagnostics: Diagnostics) -> StateMode:
    """What `auto` means for this model, in a target that can or cannot keep state."""
    if not model.states:
        return "auto"
    steps = [node.op.extents(operands_of(node)).steps for node in model.graph.find(Recurrent)]
    carry, reset, explicit = (Option("state", mode) for mode in ("carry", "reset", "explicit"))
    if keeps_state:
        why = f"the source keeps state between calls, and so does the target ({carry})"
        diagnostics.note("state-mode", f"{why}; {reset} starts every call afresh")
        return "auto"
    if any(state.streams for state in model.states) or set(steps) == {1}:
        diagnostics.note(
            "state-mode", f"the source streams, so its state became inputs and outputs ({explicit})"
        )
        return "explicit"
    diagnostics.note(
        "state-mode",
        "the source keeps state between calls but takes whole sequences, so every call now starts "
        f"afresh ({reset}); {explicit} keeps the state",
    )
    return "reset"


def apply_mode(
    model: Model, mode: StateMode, named_pairs: Mapping[str, str], is_stream: bool = False
) -> Model:
    """A stream has its state already. Its other cells, as across frequency, must start afresh."""
    named = _named_pairs(model, named_pairs)  # checked in every mode
    if mode == "auto":
        return model
    shown = find_pairs(model)
    pairs = _merged(named, shown)
    if not (named_pairs or model.states):
        _refuse_cells_in_branches(model, mode)
    if is_stream:
        return _expose(model, pairs) if mode == "explicit" else _hide_ports(model, pairs, {})
    if mode == "explicit":
        return _expose(_name_states(_open_slots(model)), pairs)
    model = _hide_ports(model, pairs, shown)
    return frozen(model) if mode == "reset" else _open_slots(model)


def _refuse_cells_in_branches(model: Model, mode: StateMode) -> None:
    for node in model.graph.find(If):
        if any(branch.find(Recurrent) for branch in node.op.graphs):
            why = f"{Option('state', mode)} cannot reach the cells inside this branch"
            hint = advice.deciding(node.input, advice.named_inputs(model))
            raise UnsupportedError(
                why,
                at=node.place,
                hint=Hint("naming the state with {}, or {}", Option("state_pairs"), hint),
            )


def state_pairs(model: Model, named: Mapping[str, str]) -> dict[int, int]:
    """Input and output positions: those that the user names, and those that the graph shows."""
    outputs = {port.name: index for index, port in enumerate(model.outputs)}
    exposed = {
        index: outputs[f"{port.name}_out"]
        for index, port in enumerate(model.inputs)
        if port.initial is not None and f"{port.name}_out" in outputs
    }
    return _merged(_named_pairs(model, named), find_pairs(model) | exposed)


def fed_back(model: Model, named: Mapping[str, str]) -> dict[int, int]:
    """As `state_pairs`, with those that an earlier conversion named so: a stream's history."""
    outputs = {port.name: index for index, port in enumerate(model.outputs)}
    by_name = {
        index: position
        for index, port in enumerate(model.inputs[1:], 1)
        if (position := outputs.get(f"{port.name}_out")) is not None
        and model.input_values[index].type == model.output_values[position].type
    }
    return _merged(state_pairs(model, named), by_name)


def _named_pairs(model: Model, named: Mapping[str, str]) -> dict[int, int]:
    pairs = {}
    for source, sink in named.items():
        index = find_port(model.inputs, source, "input")
        pairs[index] = find_port(model.outputs, sink, "output")
        before, after = model.input_values[index].type, model.output_values[pairs[index]].type
        clash = any(a != b and dims.is_static((a, b)) for a, b in zip(before.shape, after.shape))
        if clash or (before.dtype, before.rank) != (after.dtype, after.rank):
            why = (
                f"output {sink!r} is {after}, so it cannot feed input {source!r}, which is {before}"
            )
            raise UsageError(why, hint=Hint("check {}", Option("state_pairs")))
    return pairs


def _merged(named: dict[int, int], shown: dict[int, int]) -> dict[int, int]:
    unclaimed = {k: v for k, v in shown.items() if v not in named.values()}
    return dict(sorted((unclaimed | named).items()))


def initial_values(model: Model) -> dict[str, tuple[Value, Array]]:
    """The states that `explicit` would add: by name, each one's input and what it starts as."""
    opened = _name_states(_open_slots(model))
    return {s.name: (v, s.initial) for s, (v, _) in zip(opened.states, opened.state_values)}


def note_nonzero_starts(model: Model, diagnostics: Diagnostics) -> None:
    """No format holds an initial value for an input, and callers expect to start from zeros."""
    if names := [
        repr(port.name)
        for port, value in zip(model.inputs, model.input_values)
        if port.initial is not None and (port.initial != _zero(value)).any()
    ]:
        text = (
            f"the first call must not get zeros for {', '.join(names)}, but the initial values "
            "that inspecting the source gives"
        )
        diagnostics.note("state-mode", text)


def _zero(value: Value) -> Array:
    return np.array(ops.zero_of(value), value.dtype)


def _known_start(slot: Slot) -> Array | None:
    if slot.initial is None:
        return _zero(slot.final)
    spread = slot.initial.made_by(Broadcast)
    return ops.known_data(spread.input if spread else slot.initial)


def _started(node: Node[Any], inputs: Inputs, starts: Mapping[Any, Any]) -> Sequence[Value]:
    if isinstance(node.op, Recurrent):
        return node.op.on(replace(node.op.name(inputs), **starts))
    return node.op.retrace([starts.get(k, value) for k, value in enumerate(inputs)], replay)  # type: ignore[no-any-return]


def _open_slots(model: Model) -> Model:
    """Each cell that starts from a constant starts from a new hidden state instead."""
    graph = model.graph
    opened = [(s, start) for s in slots(graph) if (start := _known_start(s)) is not None]
    inputs = {slot: Value(slot.final.type) for slot, _ in opened}

    def visit(node: Node[Any], arguments: Inputs) -> Sequence[Value] | None:
        starts = {slot.operand: value for slot, value in inputs.items() if slot.node is node}
        return _started(node, arguments, starts) if starts else None

    wider = Graph(graph.inputs, (*graph.outputs, *(slot.final for slot in inputs)))
    outputs = replay(wider, graph.inputs, visit=visit)
    states = (*model.states, *(State(slot.name, start) for slot, start in opened))
    return replace(model, graph=Graph((*graph.inputs, *inputs.values()), outputs), states=states)


def _name_states(model: Model) -> Model:
    """Name and order the hidden states by the cells that they start."""
    every = slots(model.graph)
    rows = []
    for number, (state, (before, after)) in enumerate(zip(model.states, model.state_values)):
        started = [
            k for k, slot in enumerate(every) if slot.initial and before in sources(slot.initial)
        ]
        name = every[started[0]].name if len(started) == 1 else f"state{number}"
        rows.append((min(started, default=len(every)), replace(state, name=name), before, after))
    rows.sort(key=lambda row: row[0])
    graph = Graph(
        (*model.input_values, *(row[2] for row in rows)),
        (*model.output_values, *(row[3] for row in rows)),
    )
    return replace(model, graph=graph, states=tuple(row[1] for row in rows))


def _expose(model: Model, pairs: Mapping[int, int]) -> Model:
    taken = {port.name for port in model.inputs + model.outputs}

    def port(name: str, initial: Array | None = None) -> Port:
        while name in taken:
            name += "_"
        return Port(name, initial=initial)

    unreturned = [
        s for k, started in state_inputs(model).items() if k not in pairs for s in started
    ]
    names = [state.name for state in model.states]
    return replace(
        model,
        graph=Graph(model.graph.inputs, (*model.graph.outputs, *(s.final for s in unreturned))),
        inputs=(*model.inputs, *(port(state.name, state.initial) for state in model.states)),
        outputs=(*model.outputs, *(port(f"{n}_out") for n in names + [s.name for s in unreturned])),
        states=(),
    )


def _hide_ports(model: Model, pairs: Mapping[int, int], shown: Mapping[int, int]) -> Model:
    """State inputs and outputs go. Cells start from zeros; other pairs become hidden state."""
    inputs, outputs = model.input_values, model.output_values
    lone = set(state_inputs(model)) - set(pairs)
    kept_in = [k for k in range(len(inputs)) if k not in pairs and k not in lone]
    kept_out = [k for k in range(len(outputs)) if k not in pairs.values()]
    if all(model.outputs[k].scratch for k in kept_out):
        kept_out = list(range(len(outputs)))  # the state is all that this model returns
    lone |= {k for k, v in pairs.items() if shown.get(k) == v}
    pairs = {k: v for k, v in pairs.items() if k not in lone}
    hidden = [*model.state_values, *((inputs[k], outputs[v]) for k, v in pairs.items())]
    graph = Graph(
        (*(inputs[k] for k in kept_in), *(before for before, _ in hidden)),
        (*(outputs[k] for k in kept_out), *(after for _, after in hidden)),
    )
    states = (State(model.inputs[k].name, _zero(inputs[k]), streams=True) for k in pairs)
    model = replace(
        model,
        graph=_started_from(graph, {inputs[k]: _zero(inputs[k]) for k in sorted(lone)}),
        inputs=tuple(model.inputs[k] for k in kept_in),
        outputs=tuple(model.outputs[k] for k in kept_out),
        states=(*model.states, *states),
    )
    known = dims.symbols_in(dim for value in model.input_values for dim in value.shape)
    if any(symbol not in known for value in inputs for symbol in dims.symbols_in(value.shape)):
        raise UsageError("only a state input gives one of the dynamic sizes", hint=Option("shapes"))
    return model


def frozen(model: Model) -> Model:
    """Every call starts from the initial values of the hidden state."""
    starts = {value: state.initial for state, (value, _) in zip(model.states, model.state_values)}
    graph = _started_from(Graph(model.input_values, model.output_values), starts)
    return replace(model, graph=graph, states=())


def _started_from(graph: Graph, starts: Mapping[Value, Array]) -> Graph:
    filled = [
        ops.broadcast(constant(start, value.dtype, value.type.quantization), value.shape)
        for value, start in starts.items()
    ]
    whole = Graph((*graph.inputs, *starts), graph.outputs)
    return Graph(graph.inputs, replay(whole, [*graph.inputs, *filled]))
