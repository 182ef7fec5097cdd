"""Each recurrent layer gets its name here, once. Every node that it is lowered to inherits it."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from lstmconv.diagnostics import Note
from lstmconv.ir import Graph, Op
from lstmconv.ops import Gru, Lstm, Recurrent


def kind_of(op: Op) -> str:
    return "lstm" if isinstance(op, Lstm) else "gru" if isinstance(op, Gru) else "rnn"


def name_layers(graph: Graph) -> None:
    """Name the new layers lstm0, lstm1, gru0 and so on, in execution order.

    If a pass has split lstm0 into several ops, the later ones become lstm0.1, lstm0.2 and so on.
    """
    layers = list(dict.fromkeys(graph.find(Recurrent)))
    taken, seen = {node.origin.layer for node in layers}, set()
    for node in layers:
        name = node.origin.layer
        if not name or name in seen:
            stem, first = (f"{name}.", 1) if name else (kind_of(node.op), 0)
            name = next(f"{stem}{k}" for k in itertools.count(first) if f"{stem}{k}" not in taken)
            node.origin = node.origin._replace(layer=name)
        taken.add(name)
        seen.add(name)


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
