"""Chooses the order in which a model's nodes are written."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lstmconv.ir import Graph, Node, Value
from lstmconv.ir.graph import ancestors
from lstmconv.passes.quantize.states import readers


def with_early_updates(graph: Graph, updates: Mapping[Value, Value]) -> list[Node[Any]]:
    """Compute each new state once the old one has been read. `updates` maps the new to the old.

    At the end of the call, the window of every convolution of a stream would still be in RAM.
    """
    main = ancestors((v for v in graph.outputs if v not in updates), lambda value: False)
    positions = {node: k for k, node in enumerate(main)}
    due = defaultdict[int, list[Value]](list)
    for new, old in updates.items():
        own = ancestors([new], lambda value: value.producer in positions)
        sources = (value.producer for node in own for value in node.dependencies)
        awaited = (positions[n] for n in (*sources, *readers(graph, [old])) if n in positions)
        if own:
            due[max(awaited, default=len(main))].append(new)
    roots = (value for k, node in enumerate(main) for value in (node.output, *due[k]))
    return ancestors([*roots, *graph.outputs], lambda value: False)
