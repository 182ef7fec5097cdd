"""The report's section on each layer's precision, and on what its rounding loses."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from lstmconv.ir import Node, TensorType, Value
from lstmconv.ops import Dequantize, Recurrent, operands_of
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.naming import parameters
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import Content, bar, decibels, named, remark, table, tag
from lstmconv.verification.result import LayerCheck

_MATCHED = {True: "yes", False: "no", None: "not measured"}
_TITLES = ("Layer", "Precision", "Share of the loss", "SNR alone", "Parameters", "Matched or tried")


def section(findings: Findings) -> Iterator[Element]:
    found, other = findings.verification, findings.other
    if found.layers:
        precisions, shares = _precisions(other, found.layers), _shares(found.layers)
        if any(shares):
            yield remark(
                "A layer's loss is its own effect on the outputs, with all other layers exact. "
                f"{found.lossiest_layer} loses most."
            )
        yield table(_TITLES, map(_row, found.layers, precisions, shares))
    if unusual := [each for each in other.plan if each.extra_bytes]:
        yield tag("h3", "Layers in another precision")
        rows: Iterator[Sequence[Content]] = (
            (
                named(e.layer, ""),
                e.precision,
                f"{e.extra_bytes:+,}",
                tag("span", e.why, kind="prose"),
            )
            for e in unusual
        )
        yield table(("Layer", "Precision", "Bytes", "Why"), rows)
    cells = itertools.zip_longest(_cells(findings.reference), _cells(other), fillvalue="none")
    if listed := [[tag("span", text, kind="prose") for text in pair] for pair in cells]:
        yield tag("h3", "Recurrent layers")
        yield table(("Before", "After"), listed)
    if found.graph_summary:
        yield remark(f"Matching has shown that {found.graph_summary}.")


def _row(layer: LayerCheck, precision: str, share: float | None) -> list[Content]:
    is_faulty = layer.parameters in ("different", "unpaired")
    return [
        named(layer.name, layer.origin),
        precision and tag("span", precision, kind=f"key {precision}"),
        "" if share is None else bar(0, share, precision, f"{share:.0%}"),
        "" if share is None else decibels(layer.snr_db),
        tag("span", layer.parameters, kind="badge bad") if is_faulty else layer.parameters,
        _MATCHED[layer.checked],
    ]


def _shares(layers: Sequence[LayerCheck]) -> list[float | None]:
    """Divide the noise power among the layers that were measured, if any of them has some."""
    ratios = [None if e.snr_db is None or math.isnan(e.snr_db) else e.snr_db for e in layers]
    worst = min((db for db in ratios if db is not None), default=math.inf)
    if worst == math.inf:
        return [None] * len(layers)
    powers = [
        None if db is None else 1 if db == worst else 10 ** ((worst - db) / 10) for db in ratios
    ]
    total = sum(filter(None, powers))
    return [None if power is None else power / total for power in powers]


def _precisions(other: ModelUnderTest, layers: Sequence[LayerCheck]) -> list[str]:
    """A conversion's plan states them. Otherwise the counterpart's types show them."""
    planned = {each.layer: each.precision for each in other.plan}
    nodes = (node for node in other.recovered.graph.walk() if parameters(node))
    shown = {node.origin.place or node.origin.layer: _precision(node) for node in nodes}
    return [planned.get(each.name) or shown.get(each.counterpart or "", "") for each in layers]


def _precision(node: Node[Any]) -> str:
    weights = _as_stored(max(parameters(node).values(), key=lambda value: value.rank))
    x = _as_stored(node.input)
    if not weights.quantization:
        return weights.dtype.name
    if not x.quantization:
        return "dynamic"
    return "int16x8" if x.dtype.itemsize == 2 else x.dtype.name


def _as_stored(value: Value) -> TensorType:
    while value.producer and value.producer.op.moves_only and value.producer.operands:
        value = value.producer.input
    node = value.made_by(Dequantize)
    return (node.input if node else value).type


def _cells(tested: ModelUnderTest) -> list[str]:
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
