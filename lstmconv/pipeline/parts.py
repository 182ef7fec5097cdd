"""Comparing two models that hold an operator which nothing here can run: the parts around it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lstmconv.formats.cuts import NameGraph
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Option
from lstmconv.ir import Node, Value
from lstmconv.ops import Opaque
from lstmconv.pipeline import loading
from lstmconv.pipeline.job import Job

Pairs = Sequence[tuple[Node[Opaque], Node[Opaque]]]
_RANDOM = re.compile("random|multinomial|bernoulli", re.IGNORECASE)


class Parts(NamedTuple):
    ours: Job
    theirs: Job
    aliases: dict[str, str]
    """Our name for each of their tensors at the cuts."""
    note: str


def kept_operators(job: Job, other: Job) -> Pairs:
    """The operators that neither model's importer knows. Both must have the same ones."""
    ours, theirs = (
        sorted(each.run([loading.read]).graph.find(Opaque), key=lambda node: node.op.kind)
        for each in (job, other)
    )
    if [node.op.settings for node in ours] != [node.op.settings for node in theirs]:
        loading.refuse_unread(job)
        loading.refuse_unread(other)
    return list(zip(ours, theirs))


def _are_fed_alike(job: Job, other: Job, kept: Pairs) -> bool:
    """No part computes the constants and the inputs that go straight into those operators."""

    def source(each: Job, value: Value) -> object:
        model = each.run([loading.read])
        if value in model.input_values:
            return model.inputs[model.input_values.index(value)].name
        return None if value.data is None else value.data.tobytes()

    operands = (pair for a, b in kept for pair in zip(a.operands, b.operands))
    sources = ((source(job, a), source(other, b)) for a, b in operands)
    return all(a is None or b is None or a == b for a, b in sources)


def is_random(kept: Pairs) -> bool:
    return any(_RANDOM.search(node.op.kind) for node, _ in kept)


def around(job: Job, other: Job, kept: Pairs) -> Iterator[Parts]:
    """All but those operators. Then, in case made-up results will not do, what is before them."""
    assert job.context and other.context
    if not _are_fed_alike(job, other, kept):
        loading.refuse_unread(job)
    name_graphs = job.context.name_graph, other.context.name_graph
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
    ignored = f", and not on {Option('inputs')}" if job.options.inputs is not None else ""
    for goes_on, extent in ((True, "before and after"), (False, "before")):
        ours, theirs = (
            _part(
                each, name_graph, [a[side] for a in arguments], [r[side] for r in results], goes_on
            )
            for side, (each, name_graph) in enumerate(zip((job, other), name_graphs))
        )
        if ours and theirs:
            note = f"only what comes {extent} {listed} was compared{ignored}"
            yield Parts(ours, theirs, aliases, note)


def _port_name(name_graph: NameGraph, tensor: str) -> str:
    return next((port.name for port, name in name_graph.outputs.items() if name == tensor), tensor)


def _part(
    job: Job, name_graph: NameGraph, arguments: list[str], results: list[str], goes_on: bool
) -> Job | None:
    later = {name for ref in name_graph.downstream(results) for name in ref.outputs}
    left_out = {*results, *(() if goes_on else later)}
    outputs = [
        name
        for name in dict.fromkeys([*name_graph.outputs.values(), *arguments])
        if name not in left_out
    ]
    read = {name for ref in name_graph.upstream(outputs, results) for name in ref.inputs}
    cut = ReadOptions(
        signature=job.signature,
        keep_outputs=[_port_name(name_graph, name) for name in outputs],
        cut_inputs=[_port_name(name_graph, name) for name in results if name in read],
    )
    part = job.restarted(job.options.read | cut)
    part.options = replace(part.options, inputs=None)
    return part if outputs else None
