"""The top of the report: whether to ship, and the figures that decide it."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import counted, decibels, facts, remark, tag
from lstmconv.verification.result import METRICS, Task, Verification

_ANSWERS = {
    "equivalent": ("good", "Yes. It computes the same function, up to floating-point rounding."),
    "task-holds": ("good", "Yes. The task's metric stays within the limit that was set."),
    "task-measured": ("fair", "Yes, if this result on the task will do. The error is in bounds."),
    "within-bound": ("fair", "The error is in bounds, but the task itself was not measured."),
    "generated": ("fair", "No fault was found, but only generated inputs were tried."),
    "task-worse": ("bad", "No. The task's metric gets worse than is allowed."),
    "differs": ("bad", "No. The outputs differ by more than the bound allows."),
    "source-differs": ("bad", "No. The source differs from its framework."),
    "does-not-run": ("bad", "No. The model does not run."),
    "inconclusive": ("bad", "Not yet. The graphs differ inside, though no input has shown it."),
    "runtime-too-old": ("bad", "Not yet. The installed runtime is too old to check the model."),
    "not-compared": ("bad", "Not yet. The two models could not be compared."),
}
"""The keys are kinds of failure, and the ways to pass."""


def heading(findings: Findings) -> Element:
    found = findings.verification
    tone, answer = _ANSWERS[_outcome(found)]
    banner = tag(
        "div",
        tag("p", "Can I ship this?", tag("span", found.verdict, kind="badge"), kind="question"),
        tag("h1", answer),
        facts({"Before": findings.reference.name, "After": findings.other.name}),
        kind=f"verdict {tone}",
    )
    tiles = (
        tag("div", tag("span", title), tag("b", figure), tag("small", detail))
        for title, figure, detail in _figures(found)
    )
    return tag("header", banner, tag("div", *tiles, kind="tiles"), *map(remark, _caveats(found)))


def diagnosis(findings: Findings) -> Iterator[Element]:
    if found := findings.verification.diagnosis:
        yield facts({"What": found.summary, "Where": found.place, "Cause": found.cause})
        if found.kind == "differs" and found.probe:
            yield remark("This is one place that shows the difference. It may be larger elsewhere.")


def _outcome(found: Verification) -> str:
    if found.diagnosis:
        return found.diagnosis.kind
    if found.verdict != "within-bound":
        return found.verdict
    if found.task:
        return "task-measured" if found.task.max_drop is None else "task-holds"
    return found.verdict if any(check.samples for check in found.gates) else "generated"


def _figures(found: Verification) -> Iterator[tuple[str, str, str]]:
    if found.task:
        yield _task_figure(found.task)
    if gates := found.gates:
        worst = max(gates, key=lambda check: check.max_error)
        is_finite = math.isfinite(worst.max_error)
        why = "" if is_finite else ": a NaN, an infinity or a wrong shape"
        error = f"{worst.max_error:.3g}" if is_finite else "not finite"
        yield "Largest error", error, f"in {worst.output}, over all calls{why}"
        noisiest = min(gates, key=lambda check: check.snr_db)
        if math.isfinite(noisiest.snr_db):
            yield "Lowest SNR", decibels(noisiest.snr_db), f"in {noisiest.output}"
    shares = [c.top_class_agreement for c in gates if c.has_classes]
    if not found.task and (known := [share for share in shares if share is not None]):
        yield "Same top class", f"{min(known):.1%}", "as the reference"
    if (before := found.reference_bytes) and (after := found.other_bytes):
        yield "File size", f"{after / before:.0%}", f"{after:,} bytes, from {before:,}"


def _task_figure(task: Task) -> tuple[str, str, str]:
    name, spec = METRICS[task.metric]
    title = name.capitalize()
    limit = "" if task.max_drop is None else f"; it may worsen by {task.max_drop:{spec}}"
    before = f"from {task.reference:{spec}}, on {counted(task.samples, 'sample')}"
    return title, f"{task.other:{spec}}", before + limit


def _caveats(found: Verification) -> Iterator[str]:
    """Say what a passing verdict has not shown."""
    if found.diagnosis:
        return
    if found.verdict == "within-bound" and not found.task:
        yield "To measure accuracy or mean absolute error, give --inputs and --labels."
    if any(check.other_runtime == "executor" for check in found.gates):
        yield "No real runtime ran this file. The figures come from lstmconv's executor."
