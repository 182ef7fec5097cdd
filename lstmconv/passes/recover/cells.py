"""Sorts a step's sources into input and state, and its weights by operand and gate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Graph
from lstmconv.ops.quantized.hybrid import Rounding
from lstmconv.passes.recover.activations import read_symmetric_clip
from lstmconv.passes.recover.affine import as_matrix, read_form
from lstmconv.passes.recover.steps import RESET_TERM, StepMatch
from lstmconv.passes.recover.tracing import Tracer, View

Table: TypeAlias = Mapping[tuple[str, str, int], Array]
"""Maps (operand, gate, input index) to an array. A missing entry is zero."""

_MAX_PROJECTION_NODES = 6


@dataclass(frozen=True, eq=False)
class Output:
    """A candidate for a step's h, which is its output as it is or after a projection."""

    view: View
    table: Table
    clip: float | None = None
    roundings: frozenset[Rounding | None] = frozenset()

    def matches(self, other: Output) -> bool:
        return self.clip == other.clip and _same_tables(self.table, other.table)


@dataclass(frozen=True, eq=False)
class CellMatch:
    op: ops.Recurrent
    """This is the step's own op, except on a first step, which shows too little of the cell."""
    step: StepMatch
    inputs: Sequence[View]
    """Holds x, in pieces from left to right."""
    h: Sequence[View] | Array
    """Holds h in pieces, or as a constant. With no pieces, h is zero."""
    table: Table
    biases: Mapping[str, Array]
    """Holds each gate's bias as [rows or 1, units], before any normalization."""

    def matches(self, other: CellMatch) -> bool:
        return (
            self.op == other.op
            and _widths(self.inputs) == _widths(other.inputs)
            and _same_tables(self.table, other.table)
            and self.biases.keys() == other.biases.keys()
            and all(_same_array(bias, other.biases[gate]) for gate, bias in self.biases.items())
        )

    @property
    def is_complete(self) -> bool:
        """Return whether it has all that a recurrent op needs, and nothing that one lacks."""
        step = self.step
        normalized = [self.biases[name] for name, g in step.gates.items() if g.scale is not None]
        feedback = [array for key, array in self.table.items() if key[0] == "recurrent"]
        gates = self.biases.keys() - {RESET_TERM}
        return (
            (len(feedback) == len(gates) or any(array.ndim == 2 for array in feedback))
            and (step.before is not None or isinstance(step.op, ops.Rnn))
            and ("reset" in step.gates or not isinstance(step.op, ops.Gru))
            and all(len(bias) == 1 for bias in self.biases.values())
            and not any(bias.any() for bias in normalized)
        )


def bind(step: StepMatch, h: Sequence[View]) -> CellMatch | None:
    """Return the cell that the step computes if these sources are its h."""
    inputs = [source for source in step.sources if source not in h]
    table: dict[tuple[str, str, int], Array] = {}
    for name, gate in step.gates.items():
        terms = gate.form.terms
        for source, weights in terms.items():
            if step.is_peephole(name, source):
                table["peephole", name, 0] = weights
            elif source not in h:
                table["weights", name, inputs.index(source)] = weights
        if blocks := [terms[v] for v in h if v in terms and not step.is_peephole(name, v)]:
            if len(blocks) < len(h):
                return None
            joined = blocks[0] if len(h) == 1 else np.hstack([*map(as_matrix, blocks)])
            table["recurrent", name, 0] = joined
        if gate.scale is not None:
            table["norm", name, 0] = gate.scale
        if gate.shift is not None and gate.shift.any():
            table["bias", name, 0] = gate.shift
    misplaced = {("weights", RESET_TERM), ("recurrent", "candidate")}
    if not inputs or any(key[:2] in misplaced for key in table):
        return None
    biases = {name: gate.form.bias for name, gate in step.gates.items()}
    return CellMatch(step.op, step, inputs, h, table, biases)


def complete(step: StepMatch, h: Sequence[View]) -> CellMatch | None:
    cell = bind(step, h)
    return cell if cell and cell.is_complete else None


def states_of(step: StepMatch, tracer: Tracer, width: int) -> Iterator[Sequence[View]]:
    """Yield each sequence of the step's sources that could be an h of this width."""
    if isinstance(step.op, ops.Gru):
        if step.before and tracer.array(step.before) is None:
            yield tracer.pieces(step.before)
        return
    edges = {edge: k for k, edge in enumerate(accumulate(_widths(step.sources), initial=0))}
    for edge, start in edges.items():
        if edge + width in edges:
            yield step.sources[start : edges[edge + width]]


def outputs_of(step: StepMatch, graph: Graph, tracer: Tracer) -> Iterator[Output]:
    """Yield the plain output, and then each stage of a projection that is its only use."""
    yield Output(step.output, {})
    value = step.output.value
    for _ in range(_MAX_PROJECTION_NODES if isinstance(step.op, ops.Lstm) else 0):
        if graph.uses[value] != 1 or value not in graph.users:
            return
        node = graph.users[value][0]
        value = node.output
        if value.type.is_float and not isinstance(node.op, ops.Movement):
            for view in tracer.whole_views(value):
                yield from filter(None, [_projection(tracer, view, step.output)])


def _projection(tracer: Tracer, view: View, source: View) -> Output | None:
    inner, clip = read_symmetric_clip(tracer, view)
    form = read_form(tracer, inner, source.__eq__)
    if not form or list(form.terms) != [source] or not form.has_matrix or len(form.bias) > 1:
        return None
    table = {("projection", "", 0): form.terms[source]}
    if form.biased:
        table["projection_bias", "", 0] = form.bias[0]
    return Output(view, table, clip, frozenset(form.roundings))


def op_of(cell: CellMatch, output: Output) -> ops.Recurrent:
    op = cell.op
    return replace(op, projection_clip=output.clip) if isinstance(op, ops.Lstm) else op


def roundings_of(cell: CellMatch, output: Output) -> frozenset[Rounding | None]:
    """Return how the products with int8 weights round. It is empty if there are none."""
    return output.roundings.union(*(gate.form.roundings for gate in cell.step.gates.values()))


def _same_array(a: Array, b: Array) -> bool:
    """Steps mostly read the very same memory, which needs no comparing."""
    return a.__array_interface__ == b.__array_interface__ or np.array_equal(a, b)


def _same_tables(a: Table, b: Table) -> bool:
    return a.keys() == b.keys() and all(_same_array(a[key], b[key]) for key in a)


def _widths(views: Sequence[View]) -> list[int]:
    return [view.width for view in views]
