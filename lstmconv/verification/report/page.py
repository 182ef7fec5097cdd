"""Write the report as one HTML page. Building it as a tree escapes the names from a model."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

import numpy as np

from lstmconv.formats.publishing import publish, staging
from lstmconv.ir import Array, Node
from lstmconv.ops import Recurrent, operands_of
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.comparator import Sample
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs.probes import InputGenerator
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.report.plot import COLORS, plot
from lstmconv.verification.result import Check, LayerCheck, Verification

_MEANINGS = {
    "equivalent": "The same function, up to floating-point rounding.",
    "within-bound": "The arithmetic changed, and the error is inside the stated bound.",
    "different": "The two models do not compute the same thing.",
    "inconclusive": "The graphs differ inside, and no input was found that shows it.",
}
_MAX_PLOTS = 12


def write_report(
    path: Path,
    verification: Verification,
    reference: ModelUnderTest,
    other: ModelUnderTest,
    results: Sequence[ComparisonResult],
    notes: Sequence[str],
) -> None:
    sections = {
        "Where it went wrong": _diagnosis(verification),
        "Notes": _notes([*notes, *verification.notes]),
        "Recurrent layers": _layers(reference, other),
        "Layer by layer": _layer_checks(verification),
        "Error against time": _plots(results[0].comparison) if results else [],
        "Checks": _checks(verification.checks),
    }
    body = _tag("body", *_heading(verification, reference, other))
    for title, section in sections.items():
        if elements := list(section):
            body.extend([_tag("h2", title), *elements])
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", f"{verification.verdict}: {reference.name} and {other.name}"),
        _tag("style", files(__package__).joinpath("report.css").read_text("utf-8")),
    )
    page = tostring(_tag("html", head, body, lang="en"), "utf-8", "html")
    with staging(path) as folder:
        (folder / path.name).write_bytes(b"<!doctype html>\n" + page)
        publish(folder / path.name, path)


def _tag(name: str, *contents: Element | str, kind: str = "", **attributes: str) -> Element:
    element = Element(name, attributes | ({"class": kind} if kind else {}))
    element.text = "".join(each for each in contents if isinstance(each, str))
    element.extend([each for each in contents if not isinstance(each, str)])
    return element


def _facts(facts: Mapping[str, object]) -> Element:
    rows = ((_tag("dt", k), _tag("dd", str(v))) for k, v in facts.items() if v is not None)
    return _tag("dl", *itertools.chain(*rows))


def _table(titles: Sequence[str], rows: Iterable[Sequence[Element | str]]) -> Element:
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", *(_tag("th", title) for title in titles)), *body)


def _heading(
    found: Verification, reference: ModelUnderTest, other: ModelUnderTest
) -> Iterator[Element]:
    def sized(name: str, size: int | None) -> str:
        return name if size is None else f"{name} ({size:,} bytes)"

    yield _tag("h1", found.verdict, kind=found.verdict)
    if not found.diagnosis or found.diagnosis.kind in ("differs", "inconclusive"):
        yield _tag("p", _MEANINGS[found.verdict])
    yield _facts(
        {
            "Reference": sized(reference.name, found.reference_bytes),
            "Other": sized(other.name, found.other_bytes),
            "Largest error": None if found.max_error is None else f"{found.max_error:.3g}",
            "Graphs": found.graph_summary,
            "Loses most": found.lossiest_layer if found.verdict != "equivalent" else None,
            "Micro arena": found.arena_bytes and f"{found.arena_bytes:,} bytes",
        }
    )


def _diagnosis(verification: Verification) -> Iterator[Element]:
    if found := verification.diagnosis:
        yield _facts({"What": found.summary, "Where": found.place or None, "Cause": found.cause})


def _notes(notes: Sequence[str]) -> Iterator[Element]:
    if notes:
        yield _tag("ul", *(_tag("li", note) for note in dict.fromkeys(notes)))


def _layers(reference: ModelUnderTest, other: ModelUnderTest) -> Iterator[Element]:
    rows = itertools.zip_longest(_layer_lines(reference), _layer_lines(other), fillvalue="none")
    if listed := list(rows):
        yield _table((reference.name, other.name), listed)


def _layer_checks(found: Verification) -> Iterator[Element]:
    titles = ("Layer", "Counterpart", "Parameters", "Largest error", "SNR", "Matched or tried")
    if found.layers:
        yield _table(titles, map(_layer_row, found.layers))


def _layer_row(layer: LayerCheck) -> list[str]:
    return [
        ", ".join(filter(None, (layer.name, layer.origin))),
        layer.counterpart or "none",
        layer.parameters,
        "" if layer.max_error is None else f"{layer.max_error:.3g}",
        _decibels(layer.snr_db),
        {True: "yes", False: "no", None: "not measured"}[layer.checked],
    ]


def _decibels(snr_db: float | None) -> str:
    return f"{snr_db:.1f} dB" if snr_db is not None and math.isfinite(snr_db) else ""


def _layer_lines(tested: ModelUnderTest) -> list[str]:
    """Describe each recurrent layer's features, and whether the file holds it decomposed."""
    fused = len(tested.model.graph.find(Recurrent))
    layers = tested.recovered.graph.find(Recurrent)
    form = "" if fused >= len(layers) else "; decomposed" if not fused else "; some decomposed"
    return [f"{node.place}: {_feature_list(node)}{form}" for node in layers]


def _feature_list(node: Node[Recurrent]) -> str:
    o, found = operands_of(node), features(node) - {Feature.BATCH_MAJOR}
    present = [feature.value for feature in Feature if feature in found]
    present += ["projection bias"] * o.has("projection_bias")
    present += ["initial state"] * (o.has("h") or o.has("c"))
    return ", ".join([f"{node.op.extents(o).units} units", *present])


def _plots(comparison: Comparison) -> Iterator[Element]:
    if not comparison.trials:
        return
    generator = InputGenerator(comparison.reference.recovered)
    colors = dict(zip((trial.probe.name for trial in comparison.trials), itertools.cycle(COLORS)))
    keys = (_tag("span", f"● {name}", style=f"color: {color}") for name, color in colors.items())
    yield _tag("div", *keys, kind="legend")
    figures = []
    for output, (ref, _) in enumerate(comparison.pairing.outputs[:_MAX_PLOTS]):
        axis = generator.output_time_axis(ref.type.shape)
        curves = {
            trial.probe.name: np.concatenate(
                [_by_step(Sample(trial, call, output), axis) for call in range(len(trial.expected))]
            )
            for trial in comparison.trials
        }
        caption = _tag("figcaption", f"{ref.port.name} {list(ref.type.shape)}")
        figures.append(
            _tag("figure", caption, plot(curves, colors, "call" if axis is None else "step"))
        )
    yield _tag("div", *figures, kind="plots")


def _by_step(sample: Sample, axis: int | None) -> Array:
    error = sample.error
    if axis is None or not error.size:
        return np.array([error.max(initial=0)])
    return np.asarray(np.moveaxis(error, axis, 0).reshape(error.shape[axis], -1).max(1))


def _checks(checks: Sequence[Check]) -> Iterator[Element]:
    titles = ("Output", "Result", "Largest error", "SNR", "Top class", "Calls", "Bound")
    for (ours, theirs, required), group in itertools.groupby(
        checks, lambda c: (c.reference, c.other, c.required)
    ):
        yield _tag("h3", f"{theirs} against {ours}", "" if required else " (for information)")
        yield _table(titles, map(_check_row, group))


def _check_row(check: Check) -> list[Element | str]:
    result = "passed" if check.passed else "failed" if check.required else "differs"
    agreement = check.top_class_agreement
    return [
        check.output,
        _tag("span", result, kind=result),
        f"{check.max_error:.3g}",
        _decibels(check.snr_db),
        "" if agreement is None else f"{agreement:.1%}",
        str(check.calls),
        check.bound,
    ]
