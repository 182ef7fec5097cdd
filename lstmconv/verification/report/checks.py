"""The end of the report: the notes, and every check that was made."""

import itertools
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import (
    Content,
    counted,
    decibels,
    named,
    remark,
    table,
    tag,
)
from lstmconv.verification.result import Check

_MAX_PROBES = 40


def notes(findings: Findings) -> Iterator[Element]:
    if texts := dict.fromkeys([*findings.notes, *findings.verification.notes]):
        yield tag("ul", *(tag("li", text) for text in texts))


def section(findings: Findings) -> Iterator[Element]:
    titles = ("Output", "Result", "SNR", "Same top class", "Over", "Bound")
    for (ours, theirs), group in itertools.groupby(
        findings.verification.checks, lambda check: (check.reference, check.other)
    ):
        yield tag("h3", f"{theirs} against {ours}")
        yield table(titles, map(_row, group))
    trials = findings.first.trials if findings.first else []
    if names := [*dict.fromkeys(trial.probe.name for trial in trials)]:
        more = ["and more"] * (len(names) > _MAX_PROBES)
        yield remark(f"These probes were run: {'; '.join(names[:_MAX_PROBES] + more)}.")


def _row(check: Check) -> list[Content]:
    result, tone = ("passed", "good") if check.passed else ("failed", "bad")
    if not check.required:
        result, tone = ("for information", "") if check.passed else ("differs", "fair")
    agreement = check.top_class_agreement if check.has_classes else None
    return [
        named(check.output, ""),
        tag("span", result, kind=f"badge {tone}"),
        decibels(check.snr_db),
        "" if agreement is None else f"{agreement:.1%}",
        counted(check.samples, "sample") if check.samples else counted(check.calls, "call"),
        tag("span", check.bound, kind="prose"),
    ]
