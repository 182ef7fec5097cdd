"""The report's section on the user's task: confusion matrices, or predictions against labels."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.report import plot
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import (
    Content,
    counted,
    figure,
    named,
    remark,
    scrolling,
    side_by_side,
    table,
    tag,
)
from lstmconv.verification.result import Answers

_MAX_COUNTED_CLASSES = 12
_MAX_CELLS = 100
_MAX_CHANGED_CLASSES = 8
_SHORT_NAMES = 24
"""So many letters fit in the heading of a narrow matrix."""
_SHADES = 4


def section(findings: Findings) -> Iterator[Element]:
    if task := findings.verification.task:
        yield remark(f"The output {task.output!r} is judged on {counted(task.samples, 'sample')}.")
        yield from (_classes if task.metric == "accuracy" else _regression)(task.answers)


def _regression(answers: Answers) -> Iterator[Element]:
    labels, before, after = (x.ravel() for x in (answers.labels, answers.reference, answers.other))
    drawn = plot.thinned(np.abs(after - labels), plot.MAX_POINTS // 2)
    labels, clouds = labels[drawn], {"before": before[drawn], "after": after[drawn]}
    misses = {kind: predicted - labels for kind, predicted in clouds.items()}
    predictions = plot.scatter(labels, clouds, "label", "prediction", slope=1)
    residuals = plot.scatter(labels, misses, "label", "prediction - label", slope=0)
    yield side_by_side(
        figure("Predictions", predictions, "A right one lies on the diagonal.", [*clouds]),
        figure("Misses", residuals, "A right one lies at zero.", [*clouds]),
    )


def _classes(answers: Answers) -> Iterator[Element]:
    labels, names = answers.labels, answers.classes
    was_right, is_right = answers.reference == labels, answers.other == labels
    changed = np.sum(answers.reference != answers.other)
    how = (
        f"{changed:,} changed: {np.sum(was_right & ~is_right):,} from right to wrong, and "
        f"{np.sum(~was_right & is_right):,} from wrong to right"
    )
    yield tag("p", f"Of {counted(len(labels), 'answer')}, {how if changed else 'none changed'}.")
    draw = _counts if len(names) <= _MAX_COUNTED_CLASSES else _heat_map
    models = {"Before": answers.reference, "After": answers.other}
    yield side_by_side(*(figure(title, draw(labels, x, names)) for title, x in models.items()))
    yield remark("Each row is a label, and each column an answer. Wrong answers are orange.")
    totals, before, after = (
        np.bincount(x, minlength=len(names)) for x in (labels, labels[was_right], labels[is_right])
    )
    worst = np.argsort((after - before) / np.maximum(totals, 1), kind="stable")
    rows: list[Sequence[Content]] = [
        (
            tag("b", _numbered(k, names), kind="prose"),
            f"{totals[k]:,}",
            *(f"{x[k] / totals[k]:.1%}" for x in (before, after)),
        )
        for k in worst[:_MAX_CHANGED_CLASSES]
        if after[k] < before[k]
    ]
    if rows:
        yield tag("h3", "The classes that lose most")
        yield table(("Class", "Answers", "Right before", "Right after"), rows)


def _numbered(number: int, names: Sequence[str]) -> str:
    return names[number] if names[number] == str(number) else f"{number} {names[number]}"


def _counts(labels: Array, answers: Array, names: Sequence[str]) -> Element:
    """An answer that is no class, as a broken model may give, has no column."""
    size = len(names)
    is_class = (answers >= 0) & (answers < size)
    counts = np.bincount((labels * size + answers)[is_class], minlength=size**2).reshape(size, size)
    are_short = sum(map(len, names)) <= _SHORT_NAMES
    titles = names if are_short else [*map(str, range(size))]
    rows = [tag("tr", tag("td"), *(tag("th", title) for title in titles))]
    for k, row in enumerate(counts.tolist()):
        cells = (_cell(count, sum(row), column == k) for column, count in enumerate(row))
        title = names[k] if are_short else _numbered(k, names)
        rows.append(tag("tr", tag("th", named(title, "")), *cells))
    return scrolling(tag("table", *rows, kind="matrix"))


def _cell(count: int, total: int, is_right: bool) -> Element:
    if not count:
        return tag("td", "0", kind="zero")
    shade = f"--shade:{0.12 + 0.43 * (count / total) ** 0.5:.0%}"
    return tag("td", f"{count:,}", kind="right" if is_right else "wrong", style=shade)


def _heat_map(labels: Array, answers: Array, names: Sequence[str]) -> Element:
    """Where the classes outnumber the cells, neighbours share one."""
    size = min(len(names), _MAX_CELLS)
    rows, columns = (np.clip(x * size // len(names), 0, size - 1) for x in (labels, answers))
    totals = np.maximum(np.bincount(rows, minlength=size), 1)[:, None]
    cells = tag("g", transform=f"translate(60 10) scale({600 / size:g}) translate(0 .5)")
    for kind, chosen in (("wrong", labels != answers), ("right", labels == answers)):
        counts = np.bincount((rows * size + columns)[chosen], minlength=size**2)
        shades = np.ceil(np.sqrt(counts.reshape(size, size) / totals) * _SHADES)
        for shade in range(1, _SHADES + 1):
            if marks := "".join(f"M{x} {y}h1" for y, x in np.argwhere(shades == shade).tolist()):
                cells.append(tag("path", d=marks, kind=kind, opacity=(shade + 1) / (_SHADES + 1)))
    ticks = {
        k: round(600 * (k + 0.5) / len(names)) for k in range(0, len(names), -(-len(names) // 5))
    }
    return tag(
        "svg",
        tag("title", f"The confusion matrix of {len(names):,} classes"),
        tag("path", d="M60 10h600v600H60z", kind="grid"),
        cells,
        *(tag("text", str(k), x=52, y=at + 17, kind="end") for k, at in ticks.items()),
        *(tag("text", str(k), x=at + 60, y=640) for k, at in ticks.items()),
        viewBox="0 0 680 650",
        role="img",
        kind="heat",
    )
