"""Finds single steps of LSTMs, GRUs and plain RNNs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, F32, Array, Graph, Value
from lstmconv.ir.graph import ancestors
from lstmconv.passes.recover.activations import Activated, read_activation, read_symmetric_clip
from lstmconv.passes.recover.affine import Affine, IsLeaf, add_product, read_form
from lstmconv.passes.recover.gates import Gate, read_gate
from lstmconv.passes.recover.state_update import StateUpdate, read_gated, read_state_updates
from lstmconv.passes.recover.tracing import Tracer, View

RESET_TERM = "reset_term"
"""A GRU lists this among its gates: the term of its candidate that the reset gate multiplies."""


@dataclass(frozen=True, eq=False)
class StepMatch:
    """One application of a cell. Which of its sources is h is not settled yet."""

    op: ops.Recurrent
    gates: Mapping[str, Gate]
    """The keys are the op's gate names. A first step from zero state may lack some gates."""
    output: View
    """This is h, before any projection."""
    state: View
    """This is an LSTM's new c, and for other cells it is `output`."""
    before: View | None
    """This is the previous `state`, which only the equations of an LSTM or a GRU show."""
    inner: tuple[Value, ...]
    """These are the intermediate results, which a recurrent op would not return."""

    @cached_property
    def sources(self) -> list[View]:
        """Return the views that the gates read, apart from peepholes."""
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
    """Return the steps in execution order. It searches backwards, to meet a cell before a gate."""
    steps: list[StepMatch] = []
    taken: set[Value] = set()
    for node in reversed(graph.nodes):
        value = node.output
        may_end_step = isinstance(node.op, ops.Elementwise) and value.dtype in (F16, F32)
        if not may_end_step or value in taken:
            continue
        found = (s for view in tracer.whole_views(value) for r in _READERS for s in r(tracer, view))
        if step := next(found, None):
            steps.append(step)
            # A step that shows no old state may be an ordinary layer on top of a true one.
            taken.update(_interior(step) if step.before else ())
    return steps[::-1]


def _interior(step: StepMatch) -> Iterator[Value]:
    """Return the values between a step's products and its output."""
    read = {view.value for view in (*step.sources, step.before) if view}

    def is_outside(value: Value) -> bool:
        op = value.producer and value.producer.op
        passes = isinstance(op, ops.Elementwise | ops.Movement) and not isinstance(op, ops.Concat)
        return value in read or not passes

    return (node.output for node in ancestors([step.output.value], is_outside))


def _read_lstm(tracer: Tracer, view: View) -> Iterator[StepMatch]:
    for output_gate, activated_cell in read_gated(tracer, view):
        for activation in _activations(tracer, activated_cell):
            if activation.complement or (activation.scale, activation.shift) != (1, 0):
                continue
            unclipped, clip = read_symmetric_clip(tracer, activation.argument)
            op = ops.Lstm(gate=output_gate.function, output=activation.function, cell_clip=clip)
            for update in read_state_updates(tracer, unclipped):
                yield from _lstm_steps(tracer, op, view, activation.argument, output_gate, update)


def _lstm_steps(
    tracer: Tracer, op: ops.Lstm, view: View, c: View, output_gate: Activated, update: StateUpdate
) -> Iterator[StepMatch]:
    update_gates = {"input": update.write, "forget": update.keep}
    if update.is_coupled or not update.keep:
        write = update.write
        update_gates = {"forget": ~write} if write.complement else {"input": write}
    named = {name: gate for name, gate in {**update_gates, "output": output_gate}.items() if gate}
    if any(gate.function != op.gate for gate in named.values()):
        return
    for candidate in _activations(tracer, update.new):
        activated = {**named, "cell": candidate}
        gates = _read_gates(tracer, activated, (update.old, c).__contains__)
        if gates and _share_a_source(gates["cell"], gates["output"]):
            full = replace(op, candidate=candidate.function, gate_clip=gates["cell"].limit)
            inner = tuple(each.nonlinearity.value for each in activated.values())
            yield StepMatch(full, gates, view, c, update.old, inner)


def _read_gru(tracer: Tracer, view: View) -> Iterator[StepMatch]:
    for update in read_state_updates(tracer, view):
        if update.is_coupled or not update.keep:
            for candidate in _activations(tracer, update.new):
                yield from _gru_steps(tracer, view, ~update.write, candidate, update.old)


def _gru_steps(
    tracer: Tracer, view: View, z: Activated, candidate: Activated, old: View | None
) -> Iterator[StepMatch]:
    """Match a GRU whose update gate is `z`."""

    def resets(source: View) -> list[tuple[Activated, View]]:
        return [pair for pair in read_gated(tracer, source) if pair[0].function == z.function]

    def is_leaf(source: View) -> bool:
        return source == old or bool(resets(source))

    activated = {"update": z, "candidate": candidate}
    gates = _read_gates(tracer, activated, is_leaf)
    if not gates or not _share_a_source(*gates.values()) or gates["update"].scale is not None:
        return
    clip = gates["update"].limit
    op = ops.Gru(gate=z.function, candidate=candidate.function, gate_clip=clip)
    terms = gates["candidate"].form.terms
    reset_term: Affine | None = Affine(np.zeros((1, view.width)))
    gated = [source for source in terms if source not in gates["update"].form.terms]
    if source := next(filter(resets, gated), None):
        (activated["reset"], x), weights = resets(source)[0], terms.pop(source)
        reset = read_gate(tracer, activated["reset"], is_leaf)
        if not reset or reset.limit != op.gate_clip or reset.scale is not None:
            return
        gates["reset"], op = reset, replace(op, reset_after=weights.ndim == 1)
        reset_term = _reset_term_form(tracer, x, weights, is_leaf)
    # With no activation and no reset gate, it is a highway layer or a minGRU.
    if reset_term and (candidate.function != ops.IDENTITY or "reset" in gates):
        inner = tuple(each.nonlinearity.value for each in activated.values())
        yield StepMatch(op, {**gates, RESET_TERM: Gate(reset_term)}, view, view, old, inner)


def _reset_term_form(tracer: Tracer, x: View, weights: Array, is_leaf: IsLeaf) -> Affine | None:
    """Return the form of `weights` times x. The product comes before the reset gate or after."""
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
        inner = {candidate.nonlinearity.value} - {view.value}
        yield StepMatch(op, gates, view, view, None, tuple(inner))


_READERS = (_read_lstm, _read_gru, _read_rnn)


def _activations(tracer: Tracer, view: View) -> list[Activated]:
    """Return the ways to read a view as an activation, the last of which is the identity."""
    found = read_activation(tracer, view)
    return [*([found] if found else []), Activated(ops.IDENTITY, view, view)]


def _read_gates(
    tracer: Tracer, activated: Mapping[str, Activated], is_leaf: IsLeaf
) -> dict[str, Gate] | None:
    """Match all the gates, if they are clipped and normalized alike and each has a product."""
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
