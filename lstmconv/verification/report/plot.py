"""Plot error against time step, as an SVG image."""

import math
from collections.abc import Iterator, Mapping
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from lstmconv.ir import Array

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7f7f7f")
_WIDTH, _HEIGHT = 460, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 444, 12, 192
_MAX_POINTS = 400
_MAX_DECADES = 12
_MAX_MARKERS = 16


def plot(curves: Mapping[str, Array], colors: Mapping[str, str], unit: str) -> Element:
    """Draw the curves on logarithmic axes, with zero at the bottom and infinity at the top."""
    errors = np.concatenate(list(curves.values()))
    decades = np.log10(errors[(errors > 0) & np.isfinite(errors)])
    high: int = math.ceil(decades.max(initial=-6))
    low: int = max(math.floor(decades.min(initial=high - 1)) - 1, high - _MAX_DECADES)
    longest = max(2, *map(len, curves.values()))

    def x_of(count: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(count, longest), 1)

    def y_of(error: float) -> float:
        decade: float = min(max(math.log10(error), low), high) if error else low
        return round(_BOTTOM + (_TOP - _BOTTOM) * (decade - low) / (high - low), 1)

    svg = Element("svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img")
    SubElement(svg, "title").text = f"The largest error at each {unit}"
    for decade in range(low, high + 1, 1 + (high - low) // 8):
        y = y_of(10.0**decade)
        _shape(svg, "path", d=f"M{_LEFT} {y}H{_RIGHT}")
        label = f"1e{decade}" if decade > low else "0"
        _shape(svg, "text", x=_LEFT - 6, y=y + 4, text_anchor="end").text = label
    for count in (1 << k for k in range(0, longest.bit_length(), 1 + longest.bit_length() // 11)):
        _shape(svg, "text", x=x_of(count), y=_BOTTOM + 16, text_anchor="middle").text = str(count)
    middle = (_LEFT + _RIGHT) / 2
    _shape(svg, "text", x=middle, y=_HEIGHT - 4, text_anchor="middle").text = f"{unit}s taken"
    for name, curve in curves.items():
        points = [(x_of(count), y_of(error)) for count, error in _downsampled(curve)]
        line = " ".join(f"{x},{y}" for x, y in points)
        SubElement(_shape(svg, "polyline", points=line, stroke=colors[name]), "title").text = name
        for x, y in points if len(points) <= _MAX_MARKERS else ():
            _shape(svg, "circle", cx=x, cy=y, r=2.2, fill=colors[name])
    return svg


def _shape(svg: Element, tag: str, **attributes: object) -> Element:
    return SubElement(svg, tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})


def _downsampled(curve: Array) -> Iterator[tuple[int, float]]:
    """Downsample a long curve, keeping the peak of each interval."""
    starts = np.unique(np.geomspace(1, len(curve), _MAX_POINTS).round().astype(int))
    return zip(starts.tolist(), np.maximum.reduceat(curve, starts - 1).tolist())
