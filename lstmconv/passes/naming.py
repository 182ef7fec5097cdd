"""Each layer gets its name here, once. Every node that it is lowered to inherits it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Note
from lstmconv.ir import Graph, Node, Op, OpTable, Value
from lstmconv.ops import Recurrent
from lstmconv.ops.quantized.ordinary import unwrapped

INPUTS, OUTPUTS = "inputs", "outputs"
"""A model's ports have a precision as its layers do, under these names."""

_KINDS = OpTable[str].of(
    ([ops.Lstm], "lstm"),
    ([ops.Gru], "gru"),
    ([Recurrent], "rnn"),
    ([ops.Dense], "dense"),
    ([ops.Weighted], "conv"),
    ([ops.MatMul], "matmul"),
    ([ops.Gather], "embedding"),
    ([ops.LayerNorm], "norm"),
)


def kind_of(op: Op) -> str:
    """Return the stem of a layer's name, or nothing if the op makes no layer."""
    return _KINDS.find(unwrapped(op)) or ""


def parameters(node: Node[Any]) -> dict[int, Value]:
    """Return the learned constants of a layer, by their positions among its inputs."""
    given = enumerate(node.inputs if kind_of(node.op) else ())
    constants = ((k, value) for k, value in given if value and ops.is_constant(value))
    return {k: v for k, v in constants if v.type.size and (v.type.is_float or v.type.quantization)}


def is_layer(node: Node[Any]) -> bool:
    return isinstance(node.op, Recurrent) or bool(parameters(node))


def name_layers(graph: Graph) -> None:
    """Name the new layers lstm0, lstm1, conv0 and so on, in execution order.

    If a pass has split lstm0 into several recurrent ops, the later ones become lstm0.1, lstm0.2 and
    so on. Other nodes that share all their parameters are one layer.
    """
    nodes = [*filter(is_layer, dict.fromkeys(graph.walk()))]
    taken = {node.origin.layer for node in nodes}
    numbers = defaultdict[str, Iterator[int]](itertools.count)

    def fresh(stem: str) -> str:
        names = (f"{stem}{k + stem.endswith('.')}" for k in numbers[stem])
        return next(name for name in names if name not in taken)

    seen: set[str] = set()
    shared: dict[tuple[Value, ...], str] = {}
    for node in nodes:
        _, name, is_recurrent = node.origin
        if isinstance(node.op, Recurrent):
            if not is_recurrent or name in seen:
                name = fresh(f"{name}." if is_recurrent else kind_of(node.op))
            node.origin = node.origin._replace(layer=name, is_recurrent=True)
            seen.add(name)
        elif not name:
            key = (*parameters(node).values(),)
            shared[key] = shared.get(key) or fresh(kind_of(node.op))
            node.origin = node.origin._replace(layer=shared[key])


def layers_of(graph: Graph) -> dict[str, Node[Any]]:
    """Give the first node of each layer, in execution order."""
    name_layers(graph)
    layers: dict[str, Node[Any]] = {}
    for node in filter(is_layer, graph.walk()):
        layers.setdefault(node.origin.layer, node)
    return layers


def assign_layers(graph: Graph, first: str = INPUTS) -> dict[Node[Any], str]:
    """Give every node to a layer: the last one that it follows from, or else `first`.

    A loop or a branch goes to the first layer inside it.
    """
    layers: dict[Node[Any], str] = {}
    order = {first: 0}
    for node in graph.nodes:
        inside = (each for body in node.op.graphs for each in body.walk())
        own = (each.origin.layer for each in (node, *inside) if is_layer(each))
        before = (layers.get(v.producer, first) for v in node.operands if v.producer)
        layers[node] = next(own, "") or max(before, key=order.__getitem__, default=first)
        order.setdefault(layers[node], len(order))
        for body in node.op.graphs:
            layers |= assign_layers(body, layers[node])
    return layers


def with_layer_names(notes: Iterable[Note], graph: Graph) -> list[Note]:
    """Rewrite notes about nodes of the source so that they name the layers which those became."""
    names: dict[str, list[str]] = {}
    for node in graph.find(Recurrent):
        names.setdefault(node.origin.place, []).append(node.origin.layer)

    def renamed(note: Note) -> Note:
        if len(note.places) != 1 or not note.places[0] or note.places[0] not in names:
            return note
        name = " and ".join(names[note.places[0]])
        return replace(note, text=note.text.replace(note.places[0], name, 1), places=(name,))

    return [renamed(note) for note in notes]
