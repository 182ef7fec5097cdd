"""A verification in a few lines."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lstmconv.cli import terminal

if TYPE_CHECKING:
    from lstmconv import Check, Verification


def show_verdict(verification: "Verification") -> None:
    for line in _lines(verification):
        terminal.echo(line)


def _lines(found: "Verification") -> Iterator[str]:
    if diagnosis := found.diagnosis:
        word = (
            found.verdict if diagnosis.kind not in ("does-not-run", "runtime-too-old") else "failed"
        )
        yield f"{word}: {diagnosis.summary}"
        rows = {"at": diagnosis.place, "why": diagnosis.cause}
        yield from (f"  {label:<5} {text}" for label, text in rows.items() if text)
    elif found.gates:
        yield f"{found.verdict}: largest error {found.max_error:.2g}"
    else:
        yield found.verdict
    if found.task and not (diagnosis and diagnosis.kind == "task-worse"):
        yield f"  {found.task}"
    required = (check for check in found.checks if check.required)
    for (ours, theirs), group in itertools.groupby(
        required, lambda check: (check.reference, check.other)
    ):
        checks = list(group)
        samples = max(check.samples or 0 for check in checks)
        count, unit = (samples, "sample") if samples else (max(c.calls for c in checks), "call")
        yield f"  {theirs} against {ours}, over {count:,} {unit}{'s' * (count != 1)}"
        if found.verdict != "equivalent":
            yield from (f"    {check.output}: {_figures(check)}" for check in checks)
    yield from (f"  {line}" for line in _layer_lines(found))
    if found.verdict == "within-bound" and found.reference_bytes and found.other_bytes:
        yield f"  size: {found.reference_bytes:,} bytes before, {found.other_bytes:,} after"
    if found.arena_bytes:
        yield f"  arena: {found.arena_bytes:,} bytes on TFLite Micro"


def _layer_lines(found: "Verification") -> Iterator[str]:
    rounded = any(layer.parameters == "rounded" for layer in found.layers)
    if found.graph_summary:
        yield found.graph_summary
    if found.lossiest_layer and found.verdict != "equivalent" and rounded:
        yield f"the layer that loses most: {found.lossiest_layer}"


def _figures(check: "Check") -> str:
    figures = [f"error {check.max_error:.2g}"]
    if math.isfinite(check.snr_db):
        figures.append(f"SNR {check.snr_db:.1f} dB")
    if check.has_classes and check.top_class_agreement is not None:
        figures.append(f"same top class {check.top_class_agreement:.1%}")
    return (
        f"{', '.join(figures)} ({'within' if check.passed else 'outside'} the bound: {check.bound})"
    )
