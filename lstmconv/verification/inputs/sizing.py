"""Sizes for the dynamic axes that the graph can take, and what a call then costs."""

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from lstmconv.errors import LimitError
from lstmconv.executor import bind_sizes
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, Bindings, DataSymbol, Dim, Graph, Model, Node, Symbol, dims
from lstmconv.ops import Loop, Recurrent
from lstmconv.passes.axes.sizes import SizeSearch, candidate_sizes

# Rough costs in the executor. Estimates, and not timings, keep the probes reproducible.
_SECONDS_A_NODE = 2e-5
_SECONDS_AN_INTEGER_STEP = 2e-4
_SECONDS_AN_ELEMENT = 3e-9
_SECONDS_A_WEIGHT = 5e-10
_SECONDS_A_PRODUCT = 1e-10
_SECONDS_A_COMPARED_ELEMENT = 1e-7
_SECONDS_A_PROBE = 0.15
_MAX_SECONDS_A_CALL = 5
_SECONDS_A_WEIGHT_BYTE = 5e-6
_SECONDS_AN_INPUT = 5e-4
"""For each element, which may be a time step of a few cells."""
_MAX_EXECUTED_SECONDS = 20
_MAX_QUICK_SECONDS = 3
_ASSUMED_TRIPS = _ASSUMED_SIZE = 32


def step_counts(graph: Graph) -> list[Dim]:
    """List the number of steps of each recurrent op and loop."""
    counts = (_steps(node) for node in graph.walk())
    return [steps for steps in counts if steps is not None and not dims.depends_on_data(steps)]


def _steps(node: Node[Any]) -> Dim | None:
    if isinstance(node.op, Recurrent):
        return node.input.shape[node.op.time_axis]
    return node.op.trips if isinstance(node.op, Loop) else None


def number(dim: Dim, sizes: Bindings) -> int:
    """Evaluate `dim`, with a guess for each symbol that `sizes` leaves open."""
    if isinstance(dim, int):
        return dim
    symbols = dims.symbols_in([dim])
    guesses = {
        s: _ASSUMED_SIZE if isinstance(s, DataSymbol) else int(type(s) is Symbol) for s in symbols
    }
    return dims.estimate(dim, {s: sizes.get(s, guess) for s, guess in guesses.items()})


def work(graph: Graph, sizes: Bindings) -> float:
    """Estimate how many seconds the executor needs for one call."""
    size = cache(lambda shape: math.prod(number(dim, sizes) for dim in shape))
    seconds = _SECONDS_AN_ELEMENT * sum(size(value.shape) for value in graph.inputs)
    for node in graph.nodes:
        steps = _steps(node)
        trips = number(steps, sizes) if steps is not None else 1
        if isinstance(node.op, Loop) and steps is None:
            trips = _ASSUMED_TRIPS
        weights = sum(size(value.shape) for value in node.operands[1:] if value.rank > 1)
        rows = size(node.output.shape[:-1]) if len(node.inputs) > 2 else 1
        is_integer_cell = isinstance(node.op, Recurrent) and node.op.rounds
        overhead = _SECONDS_AN_INTEGER_STEP if is_integer_cell else _SECONDS_A_NODE
        seconds += trips * (overhead + sum(work(body, sizes) for body in node.op.graphs))
        seconds += _SECONDS_AN_ELEMENT * size(node.output.shape)
        if not node.op.graphs and not node.op.moves_only:
            seconds += weights * (trips * _SECONDS_A_WEIGHT + rows * _SECONDS_A_PRODUCT)
    return seconds


def affordable_calls(graph: Graph, sizes: Bindings) -> int:
    """Return how many calls one probe may make. It is 0 for a costly model."""
    compared = _SECONDS_A_COMPARED_ELEMENT * sum(number(v.type.size, sizes) for v in graph.outputs)
    return int(_SECONDS_A_PROBE / (work(graph, sizes) + compared or _SECONDS_A_NODE))


def cost(model: Model, call: Sequence[Array]) -> float:
    """Estimate how many seconds the executor needs for this call."""
    return work(model.graph, bind_sizes(model, call))


def is_executable(model: Model, call: Sequence[Array]) -> bool:
    """Say whether the executor is fast enough to explain a result."""
    return cost(model, call) < _MAX_EXECUTED_SECONDS


def is_quick(model: Model, call: Sequence[Array]) -> bool:
    """Say whether the executor is fast enough for work that the verdict can do without."""
    return cost(model, call) < _MAX_QUICK_SECONDS


def check_cost(graph: Graph, sizes: Bindings) -> None:
    """A small file must not ask for hours of work."""
    constants = {v for node in graph.walk() for v in node.operands if v.data is not None}
    weight_bytes = sum(value.type.min_bytes for value in constants)
    given = sum(number(value.type.size, sizes) for value in graph.inputs)
    most = _MAX_SECONDS_A_CALL + _SECONDS_A_WEIGHT_BYTE * weight_bytes + _SECONDS_AN_INPUT * given
    if (seconds := work(graph, sizes)) > most:
        why = f"one call would take about {seconds:,.0f} s, too long to verify a model of this size"
        raise LimitError(
            why, hint=Hint("a smaller {}, or {}", Option("shapes"), Option("verify", False))
        )


class Sizer:
    """Chooses sizes for a model's dynamic axes, apart from those that are `pinned`."""

    def __init__(self, model: Model, pinned: Bindings) -> None:
        self._search = SizeSearch(model, pinned)
        self._walks = list(dict.fromkeys(step_counts(model.graph)))
        inner_axes = (dim for value in model.input_values for dim in value.shape[1:])
        self.timed = dims.symbols_in(self._walks or inner_axes)
        """These symbols decide the number of steps."""
        self._start = self._search.uniform(2)

    def steps(self, sizes: Bindings) -> int:
        return max((number(walk, sizes) for walk in self._walks), default=1)

    def choose(self, steps: int, batch: int, apart: bool = False) -> dict[Symbol, Dim]:
        """Choose the smallest sizes that fit, with at least these steps and rows if possible.

        Axes that broadcast or have one name are equal, unless they are wanted `apart`.
        """
        sizes, search = dict(self._start), self._search
        timed, others = set(self.timed), []
        for group in search.groups():
            walks = [
                walk for walk in self._walks if not set(group).isdisjoint(dims.symbols_in([walk]))
            ]
            wanted = batch if timed.isdisjoint(group) else steps
            options: list[dict[Symbol, Dim]] = [
                dict.fromkeys(group, size) for size in candidate_sizes(wanted)
            ]
            long = (
                o for o in options if any(number(w, ChainMap(o, sizes)) >= steps for w in walks)
            )
            any(search.change(sizes, each) for each in chain(long, options))
            others += group if timed.isdisjoint(group) else []
        # Axes that only formulas tie together cannot change one group at a time.
        search.change(sizes, dict.fromkeys(others, batch))
        for symbol in (each for each in search.free if each.declared_as and apart):
            search.change(sizes, {symbol: sizes[symbol] + 1})
        return sizes

    def edges(self, sizes: Bindings) -> Iterator[dict[Symbol, Dim]]:
        """Yield variants of these sizes: an axis of 1 against a longer one, and short inputs."""
        search = self._search
        meetings = [axes for axes in search.broadcasts() if len(set(axes)) > 1]
        changes = [[{axes[side]: 1} for axes in meetings] for side in (0, -1)]
        for size in (0, 1, 3):
            changes.append([dict.fromkeys(group, size) for group in search.groups()])
        seen = [dict(sizes)]
        for each in changes:
            edge = dict(sizes)
            for new in each:
                # Other probes have short inputs, but none that leaves a tensor empty.
                if each in changes[:2] or not search.change(dict(edge), new):
                    search.change(edge, new, empty=True)
            if edge not in seen:
                seen.append(edge)
                yield edge
