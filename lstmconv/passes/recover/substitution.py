"""Puts recurrent ops in the place of the nodes that they compute."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError, TopologicalSorter

from lstmconv.diagnostics import Note
from lstmconv.ir import Dim, Graph, Symbol, Value, redefined, replay
from lstmconv.ir.graph import stamp


@dataclass(frozen=True, eq=False)
class Fusion:
    replaced: Mapping[Value, Value]
    """Maps old values to new ones, which are built on the old graph."""
    notes: Sequence[Note]
    inner: Collection[Value] = ()
    """These old values must fall out of use, or the cell would be computed twice."""


def recovered(place: str, text: str) -> Note:
    return Note("layer-recovered", f"{place}: {text}", (place,))


def substitute(graph: Graph, fusions: Sequence[Fusion]) -> Graph | list[Fusion]:
    """Return the new graph, or else the fusions that prevent it.

    A fusion prevents it if its input depends on its own output, or if another node reads one of its
    inner values.
    """
    replaced = {old: new for fusion in fusions for old, new in fusion.replaced.items()}
    needs = _dependencies(graph, replaced)
    if leaking := [f for f in fusions if any(value in needs for value in f.inner)]:
        return leaking
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1]
        return [fusion for fusion in fusions if not fusion.replaced.keys().isdisjoint(cycle)]
    made: dict[Value, Value] = {}
    sizes: dict[Symbol, Dim] = {}
    for value in order:
        node = value.producer
        if value in replaced:
            made[value] = made.get(replaced[value], replaced[value])
        elif node and value not in made and any(operand in made for operand in needs[value]):
            inputs = [v and made.get(v, v) for v in node.inputs]
            results = node.op.bound(sizes).retrace(inputs, partial(replay, sizes=sizes))
            stamp(results, node.origin)
            made.update(pair for pair in zip(node.outputs, results) if pair[0] not in replaced)
        sizes.update(redefined([value], [made.get(value, value)]))
    return Graph(graph.inputs, tuple(made.get(value, value) for value in graph.outputs))


def _dependencies(graph: Graph, replaced: Mapping[Value, Value]) -> dict[Value, list[Value]]:
    needs: dict[Value, list[Value]] = {value: [] for value in graph.inputs}
    pending = list(graph.outputs)
    while pending:
        value = pending.pop()
        if value not in needs:
            operands = value.producer.dependencies if value.producer else []
            needs[value] = [replaced[value]] if value in replaced else operands
            pending += needs[value]
    return needs
