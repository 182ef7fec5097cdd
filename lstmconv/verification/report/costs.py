"""The report's section on bytes, RAM and multiply-accumulates."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from lstmconv.passes.footprint import footprint
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import Content, bar, remark, table, tag


def section(findings: Findings) -> Iterator[Element]:
    found, reference, other = findings.verification, findings.reference, findings.other
    pinned = findings.first.pairing.pinned if findings.first else {}
    source = reference.changed or reference.recovered
    before = footprint(source, pinned)
    after = other.footprint or (
        footprint(other.written, pinned, source) if other.written else footprint(other.recovered)
    )
    # An arena also holds the runtime's own records, so it has no counterpart before.
    arena = {"RAM (the arena), bytes": (None, found.arena_bytes)} if found.arena_bytes else {}
    tensors = "Tensors and state" if arena else "RAM"
    amounts: dict[str, tuple[int | None, int | None]] = {
        "File, bytes": (found.reference_bytes, found.other_bytes),
        "Weights, bytes": (before.weight_bytes, after.weight_bytes),
        **arena,
        f"{tensors}, bytes": (before.ram_bytes, after.ram_bytes),
        "Multiply-accumulates": (before.macs, after.macs),
    }
    rows = (_row(title, *pair) for title, pair in amounts.items())
    yield table(("For one call", "Before", "After", "Change"), rows)
    text = "RAM is the peak of the live tensors and the state, without a runtime's own memory."
    if arena:
        text = "The arena on TFLite Micro holds the tensors, the state and the runtime's records."
    if other.footprint:
        text += " Afterwards it is the size of the context, without the inputs and outputs."
    if other.model.symbols or {*source.symbols} - {*pinned}:
        text += " A dynamic axis counts as 1."
    yield remark(text)


def _row(title: str, before: int | None, after: int | None) -> list[Content]:
    most = max(before or 0, after or 0, 1)
    bars = (
        "" if amount is None else bar(0, amount / most, kind, f"{amount:,}")
        for amount, kind in ((before, "before"), (after, "after"))
    )
    if not before or after is None:
        return [tag("b", title), *bars, ""]
    return [tag("b", title), *bars, "none" if after == before else f"{after / before - 1:+.1%}"]
