"""Recovers cells that are unrolled, or decomposed for the one step of a streaming model."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Graph, Origin, Value, constant
from lstmconv.ir.graph import stamp
from lstmconv.passes.recover.access_patterns import estimate, evenly_spaced, extract
from lstmconv.passes.recover.building import LayerBuilder, as_state_matrix, joined
from lstmconv.passes.recover.cells import roundings_of
from lstmconv.passes.recover.runs import Run, RunFinder
from lstmconv.passes.recover.steps import find_steps
from lstmconv.passes.recover.substitution import Fusion, recovered, substitute
from lstmconv.passes.recover.tracing import Tracer, View

_MAX_SINGLE_USES = 32
"""Runtimes repack the weights for each op, so a cell used more often than this stays decomposed."""


def fuse_unrolled(graph: Graph, diagnostics: Diagnostics, singles: bool) -> Graph:
    """Fuse each run. One that cannot be one op is split into steps, which fuse if `singles`."""
    tracer, builder = Tracer(graph.inputs), LayerBuilder()
    runs = RunFinder(graph, tracer).runs(find_steps(graph, tracer))
    while runs := _worth_fusing(runs, singles):
        replaced: dict[Value, Value] = {}
        fusions = {run: _fuse(run, tracer, builder, replaced) for run in runs}
        result = substitute(graph, [fusion for fusion in fusions.values() if fusion])
        if isinstance(result, Graph) and all(fusions.values()):
            diagnostics.extend(note for each in fusions.values() if each for note in each.notes)
            return result
        failed = {None} if isinstance(result, Graph) else {None, *result}
        runs = [part for run in runs for part in (_split(run) if fusions[run] in failed else [run])]
    return graph


def _split(run: Run) -> list[Run]:
    return run.singles() if len(run.cells) > 1 else []


def _worth_fusing(runs: Sequence[Run], singles: bool) -> list[Run]:
    def fingerprint(run: Run) -> bytes:
        return b"".join(array[0].tobytes() for array in run.cells[0].table.values())

    uses = Counter(fingerprint(run) for run in runs if len(run.cells) == 1)
    most = _MAX_SINGLE_USES if singles else 0

    def gains(step: Run) -> bool:
        """One step with int8 weights is best left to the kernels that it has."""
        return uses[fingerprint(step)] <= most and not roundings_of(step.cells[0], step.outputs[0])

    return [run for run in runs if len(run.cells) > 1 or gains(run)]


def _fuse(
    run: Run, tracer: Tracer, builder: LayerBuilder, replaced: dict[Value, Value]
) -> Fusion | None:
    """`replaced` holds the results of earlier runs, so that a stacked layer reads a sequence."""

    def current(view: View) -> View:
        return tracer.origin(View(replaced.get(view.value, view.value), view.pattern))

    first, last, count = run.cells[0], run.cells[-1].step, len(run.cells)
    pieces = [[*map(current, views)] for views in zip(*(cell.inputs for cell in run.cells))]
    reverse = _goes_backwards(pieces)
    x = joined(_sequence(views[::-1] if reverse else views) for views in pieces)
    states = x and _initial_states(run, x)
    if not x or not states or not last.state.is_whole:
        return None
    y, *finals = builder.layer(first, run.outputs[0], x, states, reverse)
    origin = last.output.value.producer.origin if last.output.value.producer else Origin()
    stamp([y], origin)
    times = range(count)[:: -1 if reverse else 1]
    new = {h.view.value: h.view.filled(ops.pick(y, 0, t)) for h, t in zip(run.outputs, times)}
    if isinstance(last.op, ops.Lstm):
        new[last.state.value] = last.state.filled(finals[1])
    replaced.update(new)
    what = "one step" if count == 1 else f"{count} unrolled steps"
    inner = [value for cell in run.cells for value in cell.step.inner]
    return Fusion(new, [recovered(origin.place, f"{last.op.label} recovered from {what}")], inner)


def _goes_backwards(pieces: Sequence[Sequence[View]]) -> bool:
    for first, second, *_ in (views for views in pieces if len(views) > 1):
        if first.value is second.value and first != second:
            return estimate(second.pattern.offset - first.pattern.offset) < 0
    return False


def _sequence(views: Sequence[View]) -> Value | None:
    """Join views into [steps, rows, columns], by slicing one tensor if possible, or by stacking."""
    value = views[0].value
    if all(view.value is value for view in views):
        pattern = evenly_spaced([view.pattern for view in views])
        if pattern and (whole := extract(value, pattern)):
            return whole
    rows = [extract(view.value, view.pattern) for view in views]
    return None if None in rows else ops.concat([row for row in rows if row], 0)


def _initial_states(run: Run, x: Value) -> list[Value] | None:
    cell = run.cells[0]
    step, batch = cell.step, x.shape[1]
    states: list[Value | None]
    if isinstance(cell.h, np.ndarray):
        states = [ops.broadcast(constant(cell.h, x.dtype), (batch, cell.h.shape[1]))]
    else:
        states = [as_state_matrix(cell.h)]
    if isinstance(step.op, ops.Lstm) and step.before:
        states.append(as_state_matrix([step.before]))
    return None if None in states else [state for state in states if state]
