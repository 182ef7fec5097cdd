"""Comparing two models that hold an operator which nothing here can run: the parts around it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lstmconv.formats.cuts import Wiring
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Option
from lstmconv.ops import Opaque
from lstmconv.pipeline import loading
from lstmconv.pipeline.job import Job

Pairs = Sequence[tuple[Opaque, Opaque]]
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
        sorted(
            (node.op for node in each.run([loading.read]).graph.find(Opaque)),
            key=lambda op: op.kind,
        )
        for each in (job, other)
    )
    if [op.settings for op in ours] != [op.settings for op in theirs]:
        loading.refuse_unread(job)
        loading.refuse_unread(other)
    return list(zip(ours, theirs))


def is_random(kept: Pairs) -> bool:
    return any(_RANDOM.search(op.kind) for op, _ in kept)


def around(job: Job, other: Job, kept: Pairs) -> Iterator[Parts]:
    """All but those operators. Then, in case made-up results will not do, what is before them."""
    assert job.reading and other.reading
    wirings = job.reading.wiring, other.reading.wiring
    results = [pair for a, b in kept for pair in zip(a.output_names, b.output_names)]
    arguments = [
        pair
        for a, b in kept
        for pair in zip(a.input_names, b.input_names)
        if all(name in wiring.producers for name, wiring in zip(pair, wirings))
    ]
    aliases = {
        _port_name(wirings[1], theirs): _port_name(wirings[0], ours)
        for ours, theirs in results + arguments
    }
    listed = ", ".join(dict.fromkeys(op.kind for op, _ in kept))
    ignored = f", and not on {Option('inputs')}" if job.options.inputs is not None else ""
    for goes_on, extent in ((True, "before and after"), (False, "before")):
        ours, theirs = (
            _part(each, wiring, [a[side] for a in arguments], [r[side] for r in results], goes_on)
            for side, (each, wiring) in enumerate(zip((job, other), wirings))
        )
        if ours and theirs:
            note = f"{listed} was not compared: only what comes {extent} it was{ignored}"
            yield Parts(ours, theirs, aliases, note)


def _port_name(wiring: Wiring, tensor: str) -> str:
    return next((port.name for port, name in wiring.outputs.items() if name == tensor), tensor)


def _part(
    job: Job, wiring: Wiring, arguments: list[str], results: list[str], goes_on: bool
) -> Job | None:
    later = {name for link in wiring.downstream(results) for name in link.outputs}
    left_out = {*results, *(() if goes_on else later)}
    outputs = [
        name
        for name in dict.fromkeys([*wiring.outputs.values(), *arguments])
        if name not in left_out
    ]
    read = {name for link in wiring.upstream(outputs, results) for name in link.inputs}
    cut = ReadOptions(
        signature=job.signature,
        keep_outputs=[_port_name(wiring, name) for name in outputs],
        cut_inputs=[_port_name(wiring, name) for name in results if name in read],
    )
    part = job.restarted(job.options.read | cut)
    part.options = replace(part.options, inputs=None)
    return part if outputs else None
