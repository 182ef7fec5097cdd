"""Finding single steps of LSTMs, GRUs and plain RNNs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, F32, Array, Graph, Value
from lstmconv.ir.graph import ancestors
from lstmconv.passes.recover.activations import Activated, read_activation, read_limit
from lstmconv.passes.recover.affine import Affine, Leaves, add_product, read_form
from lstmconv.passes.recover.gates import Gate, read_gate
from lstmconv.passes.recover.state_update import StateUpdate, read_gated, read_state_updates
from lstmconv.passes.recover.tracing import Tracer, View

HELD = "held"
"""Listed among a GRU's gates: the part of its candidate that the reset gate multiplies."""


@dataclass(frozen=True, eq=False)
class StepMatch:
    """One application of a cell. Which of its sources is h is not settled yet."""

    op: ops.Recurrent
    gates: Mapping[str, Gate]
    """By the op's names for them. A first step may have lost some to zero state."""
    output: View
    """h, before any projection."""
    state: View
    """An LSTM's new c, or else `output`."""
    before: View | None
    """What `state` was, where the equations show it: for an LSTM or a GRU."""
    inner: tuple[Value, ...]
    """Results that a recurrent op would not return."""

    @cached_property
    def sources(self) -> list[View]:
        """What the gates read, peepholes aside."""
        read = (
            source
            for name, gate in self.gates.items()
            for source in gate.form.terms
            if not self.is_peephole(name, source)
        )
        return list(dict.fromkeys(read))

    def is_peephole(self, gate: str, source: View) -> bool:
        cell = {"input": self.before, "forget": self.before, "output": self.state}.get(gate)
        return source == cell and self.gates[gate].form.terms[source].ndim == 1


def find_steps(graph: Graph, tracer: Tracer) -> list[StepMatch]:
    """In execution order. The search goes backwards, so it meets a cell before its gates."""
    steps: list[StepMatch] = []
    taken: set[Value] = set()
    for node in reversed(graph.nodes):
        value = node.output
        if (
            not isinstance(node.op, ops.Elementwise)
            or value.dtype not in (F16, F32)
            or value in taken
        ):
            continue
        found = (s for view in tracer.wholes(value) for r in _READERS for s in r(tracer, view))
        if step := next(found, None):
            steps.append(step)
            # A step that shows no old state may be an ordinary layer on top of a true one.
            taken.update(_interior(step) if step.before else ())
    return steps[::-1]


def _interior(step: StepMatch) -> Iterator[Value]:
    """The values between a step's products and its output."""
    read = {view.value for view in (*step.sources, step.before) if view}

    def is_outside(value: Value) -> bool:
        op = value.producer and value.producer.op
        passes = isinstance(op, ops.Elementwise | ops.Movement) and not isinstance(op, ops.Concat)
        return value in read or not passes

    return (node.output for node in ancestors([step.output.value], is_outside))


def _read_lstm(tracer: Tracer, view: View) -> Iterator[StepMatch]:
    for show, shown in read_gated(tracer, view):
        for squash in _activations(tracer, shown):
            if squash.complement or (squash.scale, squash.shift) != (1, 0):
                continue
            update, cell_clip = read_limit(tracer, squash.argument)
            for state_update in read_state_updates(tracer, update):
                op = ops.Lstm(gate=show.function, output=squash.function, cell_clip=cell_clip)
                yield from _lstm_steps(tracer, op, view, squash.argument, show, state_update)


def _lstm_steps(
    tracer: Tracer, op: ops.Lstm, view: View, cell: View, show: Activated, state_update: StateUpdate
) -> Iterator[StepMatch]:
    opened = {"input": state_update.write, "forget": state_update.keep}
    if state_update.is_coupled or not state_update.keep:
        opened = (
            {"forget": ~state_update.write}
            if state_update.write.complement
            else {"input": state_update.write}
        )
    named = {name: gate for name, gate in {**opened, "output": show}.items() if gate}
    if any(gate.function != op.gate for gate in named.values()):
        return
    for candidate in _activations(tracer, state_update.new):
        activated = {**named, "cell": candidate}
        gates = _read_gates(tracer, activated, (state_update.old, cell).__contains__)
        if gates and _share_a_source(gates["cell"], gates["output"]):
            full = replace(op, candidate=candidate.function, gate_clip=gates["cell"].limit)
            inner = tuple(each.core.value for each in activated.values())
            yield StepMatch(full, gates, view, cell, state_update.old, inner)


def _read_gru(tracer: Tracer, view: View) -> Iterator[StepMatch]:
    for state_update in read_state_updates(tracer, view):
        if state_update.is_coupled or not state_update.keep:
            for candidate in _activations(tracer, state_update.new):
                yield from _gru_steps(
                    tracer, view, ~state_update.write, candidate, state_update.old
                )


def _gru_steps(
    tracer: Tracer, view: View, update: Activated, candidate: Activated, old: View | None
) -> Iterator[StepMatch]:
    def resets(source: View) -> list[tuple[Activated, View]]:
        return [pair for pair in read_gated(tracer, source) if pair[0].function == update.function]

    def is_leaf(source: View) -> bool:
        return source == old or bool(resets(source))

    activated = {"update": update, "candidate": candidate}
    gates = _read_gates(tracer, activated, is_leaf)
    if not gates or not _share_a_source(*gates.values()) or gates["update"].scale is not None:
        return
    op = ops.Gru(
        gate=update.function, candidate=candidate.function, gate_clip=gates["update"].limit
    )
    terms = gates["candidate"].form.terms
    held: Affine | None = Affine(np.zeros((1, view.width)))
    gated = [source for source in terms if source not in gates["update"].form.terms]
    if source := next(filter(resets, gated), None):
        (activated["reset"], x), weights = resets(source)[0], terms.pop(source)
        reset = read_gate(tracer, activated["reset"], is_leaf)
        if not reset or reset.limit != op.gate_clip or reset.scale is not None:
            return
        gates["reset"], op = reset, replace(op, reset_after=weights.ndim == 1)
        held = _held_form(tracer, x, weights, is_leaf)
    # With no activation and no reset gate, it is a highway layer or a minGRU.
    if held and (candidate.function != ops.IDENTITY or "reset" in gates):
        inner = tuple(each.core.value for each in activated.values())
        yield StepMatch(op, {**gates, HELD: Gate(held)}, view, view, old, inner)


def _held_form(tracer: Tracer, x: View, weights: Array, is_leaf: Leaves) -> Affine | None:
    """`weights` times the x that a reset gate multiplies: a product before the gate, or after."""
    if weights.ndim == 1:
        form = read_form(tracer, x, is_leaf)
        return form and form.scaled(weights)
    if len(weights) != x.width:
        return None
    form = Affine(np.zeros((1, x.width)))
    add_product(tracer, form, x, weights)
    return form


def _read_rnn(tracer: Tracer, view: View) -> Iterator[StepMatch]:
    candidate = read_activation(tracer, view)
    gates = candidate and _read_gates(tracer, {"only": candidate}, lambda source: False)
    if candidate and gates and gates["only"].scale is None:
        op = ops.Rnn(candidate=candidate.function, gate_clip=gates["only"].limit)
        inner = {candidate.core.value} - {view.value}
        yield StepMatch(op, gates, view, view, None, tuple(inner))


_READERS = (_read_lstm, _read_gru, _read_rnn)


def _activations(tracer: Tracer, view: View) -> list[Activated]:
    """A candidate, or an LSTM's cell, may also have no activation."""
    found = read_activation(tracer, view)
    return [*([found] if found else []), Activated(ops.IDENTITY, view, view)]


def _read_gates(
    tracer: Tracer, activated: Mapping[str, Activated], is_leaf: Leaves
) -> dict[str, Gate] | None:
    """All of them, if they are clipped and normalized alike and each has a product."""
    gates = {}
    for name, each in activated.items():
        gate = read_gate(tracer, each, is_leaf)
        if gate is None or not gate.form.has_matrix or gate.form.has_quantized_product:
            return None
        gates[name] = gate
    alike = len({(gate.limit, gate.scale is None) for gate in gates.values()}) == 1
    return gates if alike else None


def _share_a_source(a: Gate, b: Gate) -> bool:
    return not a.form.terms.keys().isdisjoint(b.form.terms)
