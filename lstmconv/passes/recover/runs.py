"""Chains unrolled steps into runs of one cell, and decides whether a lone step is a cell."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.ir import Graph, Value
from lstmconv.ir.graph import ancestors
from lstmconv.passes.recover.cells import CellMatch, Output, complete, outputs_of, states_of
from lstmconv.passes.recover.initial_state import first_step
from lstmconv.passes.recover.steps import StepMatch
from lstmconv.passes.recover.tracing import Tracer, View


@dataclass(frozen=True, eq=False)
class Run:
    """Uses of one cell, each continuing from the state that the last one left."""

    cells: list[CellMatch]
    outputs: list[Output]

    def singles(self) -> list[Run]:
        return [Run([cell], [output]) for cell, output in zip(self.cells, self.outputs)]


class RunFinder:
    def __init__(self, graph: Graph, tracer: Tracer) -> None:
        self._graph = graph
        self._tracer = tracer
        self._ports = {value: index for index, value in enumerate(graph.inputs)}
        moves = ancestors(graph.outputs, lambda value: not value.made_by(ops.Movement))
        self._returned = {*graph.outputs, *(value for node in moves for value in node.operands)}
        self._by_state: dict[View, StepMatch] = {}

    def runs(self, steps: Sequence[StepMatch]) -> list[Run]:
        """Return the runs in the order of their first steps."""
        self._by_state = {step.state: step for step in steps}
        started: list[tuple[StepMatch, Run]] = []
        tails: dict[View, tuple[StepMatch, Run]] = {}
        for step in steps:
            for link in [step.before] if step.before else step.sources:
                if link in tails and self._extend(*tails[link], step):
                    run = tails.pop(link)[1]
                    break
            else:
                run = Run([], [])
                started.append((step, run))
            tails[step.state] = step, run
        found = (
            self._close(run) if run.cells else self._single_step_run(step) for step, run in started
        )
        return [run for run in found if run]

    def _outputs(self, step: StepMatch) -> Iterator[Output]:
        return outputs_of(step, self._graph, self._tracer)

    def _extend(self, last: StepMatch, run: Run, step: StepMatch) -> bool:
        output = next((each for each in self._outputs(last) if each.view in step.sources), None)
        cell = output and complete(step, [output.view])
        if not output or not cell:
            return False
        if run.cells:
            if not cell.matches(run.cells[-1]) or not output.matches(run.outputs[-1]):
                return False
        elif first := first_step(last, cell, output.view.width, self._tracer):
            run.cells.append(first)
        else:
            return False
        run.outputs.append(output)
        run.cells.append(cell)
        return True

    def _close(self, run: Run) -> Run:
        """Find the last step's h. If that step lacks the run's projection, leave it out."""
        last = next(filter(run.outputs[0].matches, self._outputs(run.cells[-1].step)), None)
        return Run(run.cells, [*run.outputs, last]) if last else Run(run.cells[:-1], run.outputs)

    def _single_step_run(self, step: StepMatch) -> Run | None:
        """Match a lone step. Any source of the right width works as h, so take the likeliest."""
        plain, *projected = self._outputs(step)
        streams = step.state.value in self._returned
        projected = [each for each in reversed(projected) if each.view.value in self._returned]
        for output in [*projected, plain] if streams else [plain, *projected]:
            states = states_of(step, self._tracer, output.view.width)
            for h in sorted(states, key=lambda h: self._h_likelihood(step, h), reverse=True):
                # Without state going in and out, a plain RNN's step is just a dense layer.
                is_cell = step.before or (streams and h[0].value in self._ports)
                if is_cell and (cell := complete(step, h)):
                    return Run([cell], [output])
        return None

    def _h_likelihood(self, step: StepMatch, pieces: Sequence[View]) -> tuple[object, ...]:
        """Return a sort key for how likely these pieces are to be the step's h."""
        h: Value = pieces[0].value
        c = (step.before or step.state).value
        earlier = step.before and self._by_state.get(step.before)
        return (
            bool(earlier and earlier.output == pieces[0]),
            h is c or (h.producer is not None and h.producer is c.producer),
            -len(pieces),
            (h in self._ports) == (c in self._ports or not step.before),
            any(h.shape == value.shape for value in self._graph.outputs),
            bool(step.before) and h.shape == c.shape,
            self._ports.get(h, -1),
        )
