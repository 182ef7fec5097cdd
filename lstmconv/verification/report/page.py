"""Writes the report as one HTML page, in the order in which a reader decides."""

from collections.abc import Callable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from lstmconv.formats.publishing import publish, staging
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.report import checks, costs, layers, outputs, ranges, task, verdict
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import tag
from lstmconv.verification.result import Verification

_SECTIONS: dict[str, Callable[[Findings], Iterator[Element]]] = {
    "Where it went wrong": verdict.diagnosis,
    "The task": task.section,
    "Outputs against the reference": outputs.section,
    "Size and work": costs.section,
    "Layers": layers.section,
    "Tensor ranges": ranges.section,
    "Notes": checks.notes,
    "Checks": checks.section,
}


def write_report(
    path: Path,
    verification: Verification,
    reference: ModelUnderTest,
    other: ModelUnderTest,
    results: Sequence[ComparisonResult],
    notes: Sequence[str],
) -> None:
    findings = Findings(verification, reference, other, results, notes)
    body = tag("body", verdict.heading(findings))
    for title, section in _SECTIONS.items():
        if elements := [*section(findings)]:
            body.append(tag("section", tag("h2", title), *elements))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{verification.verdict}: {reference.name} and {other.name}"),
        tag("style", files(__package__).joinpath("report.css").read_text("utf-8")),
    )
    page = tostring(tag("html", head, body, lang="en"), "utf-8", "html")
    with staging(path) as folder:
        (folder / path.name).write_bytes(b"<!doctype html>\n" + page)
        publish(folder / path.name, path)
