"""Cuts two models around an operator that nothing here can run, so the parts can be compared."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lstmconv.formats.cuts import NameGraph
from lstmconv.formats.options import ReadOptions
from lstmconv.ir import Model, Node, Value
from lstmconv.ops import Opaque
from lstmconv.pipeline.importing import Imported, import_model, refuse_unread

Pairs = Sequence[tuple[Node[Opaque], Node[Opaque]]]
_RANDOM = re.compile("random|multinomial|bernoulli", re.IGNORECASE)


class Parts(NamedTuple):
    ours: Imported
    theirs: Imported
    aliases: dict[str, str]
    """This gives our name for each of their tensors at the cuts."""
    note: str


def kept_operators(ours: Imported, theirs: Imported) -> Pairs:
    """Pair the operators that neither model's importer knows. Both must have the same ones."""
    first, second = (
        sorted(each.model.graph.find(Opaque), key=lambda node: node.op.kind)
        for each in (ours, theirs)
    )
    if [node.op.settings for node in first] != [node.op.settings for node in second]:
        refuse_unread(ours)
        refuse_unread(theirs)
    return list(zip(first, second))


def _are_fed_alike(ours: Model, theirs: Model, kept: Pairs) -> bool:
    """No part computes the constants and the inputs that go straight into those operators."""

    def source(model: Model, value: Value) -> object:
        if value in model.input_values:
            return model.inputs[model.input_values.index(value)].name
        return None if value.data is None else value.data.tobytes()

    operands = (pair for a, b in kept for pair in zip(a.operands, b.operands))
    sources = ((source(ours, a), source(theirs, b)) for a, b in operands)
    return all(a is None or b is None or a == b for a, b in sources)


def is_random(kept: Pairs) -> bool:
    return any(_RANDOM.search(node.op.kind) for node, _ in kept)


def around(first: Imported, second: Imported, kept: Pairs) -> Iterator[Parts]:
    """Yield all but those operators. Then, if made-up results will not do, what is before them."""
    assert first.context and second.context
    if not _are_fed_alike(first.model, second.model, kept):
        refuse_unread(first)
    name_graphs = first.context.name_graph, second.context.name_graph
    results = [pair for a, b in kept for pair in zip(a.op.output_names, b.op.output_names)]
    arguments = [
        pair
        for a, b in kept
        for pair in zip(a.op.input_names, b.op.input_names)
        if all(name in name_graph.producers for name, name_graph in zip(pair, name_graphs))
    ]
    aliases = {
        _port_name(name_graphs[1], theirs): _port_name(name_graphs[0], ours)
        for ours, theirs in results + arguments
    }
    listed = ", ".join(dict.fromkeys(node.op.kind for node, _ in kept))
    for goes_on, extent in ((True, "before and after"), (False, "before")):
        ours, theirs = (
            _part(
                each, name_graph, [a[side] for a in arguments], [r[side] for r in results], goes_on
            )
            for side, (each, name_graph) in enumerate(zip((first, second), name_graphs))
        )
        if ours and theirs:
            note = f"only what comes {extent} {listed} was compared"
            yield Parts(ours, theirs, aliases, note)


def _port_name(name_graph: NameGraph, tensor: str) -> str:
    return next((port.name for port, name in name_graph.outputs.items() if name == tensor), tensor)


def _part(
    whole: Imported, name_graph: NameGraph, arguments: list[str], results: list[str], goes_on: bool
) -> Imported | None:
    later = {name for ref in name_graph.downstream(results) for name in ref.outputs}
    left_out = {*results, *(() if goes_on else later)}
    outputs = [
        name
        for name in dict.fromkeys([*name_graph.outputs.values(), *arguments])
        if name not in left_out
    ]
    read = {name for ref in name_graph.upstream(outputs, results) for name in ref.inputs}
    cut = ReadOptions(
        signature=whole.signature,
        keep_outputs=[_port_name(name_graph, name) for name in outputs],
        cut_inputs=[_port_name(name_graph, name) for name in results if name in read],
    )
    return import_model(whole.source, whole.options | cut) if outputs else None
