"""Draws lines and points as SVG images, whose size does not grow with the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.report.markup import tag

MAX_POINTS = 800
_WIDTH, _HEIGHT = 800, 460
_LEFT, _RIGHT, _TOP, _BOTTOM = 124, 770, 16, 384
_MAX_TICKS = 5
_LARGEST = 1e300


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: int
    end: int

    @classmethod
    def over(cls, numbers: Array, start: int, end: int) -> "_Axis":
        finite = np.clip(numbers[np.isfinite(numbers)].astype(float), -_LARGEST, _LARGEST)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
        if high - low <= max(1e-9 * abs(high), 1 / _LARGEST):
            low, high = low - abs(low) / 10, high + (abs(high) / 10 or 1)
        return cls(low, high, start, end)

    def place(self, numbers: Array | float) -> Array:
        """Whatever is not finite goes to an edge."""
        inside = np.clip(np.nan_to_num(np.asarray(numbers, float), nan=np.inf), self.low, self.high)
        share = (inside - self.low) / (self.high - self.low)
        return np.asarray(np.round(self.start + share * (self.end - self.start)), int)

    def ticks(self, least_step: float = 0) -> dict[int, str]:
        rough = max((self.high - self.low) / _MAX_TICKS, least_step)
        decade = 10.0 ** math.floor(math.log10(rough))
        step = next(decade * k for k in (1, 2, 5, 10) if decade * k >= rough)
        values = [k * step for k in range(math.ceil(self.low / step), int(self.high // step) + 1)]
        return {int(self.place(value)): _label(value) for value in values}


def _label(value: float) -> str:
    if not value or 1e-3 <= abs(value) < 1e6:
        return f"{value:,.6g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def lines(steps: Array, curves: Mapping[str, Array], unit: str, y_title: str) -> Element:
    """The keys of `curves` are their styles."""
    x = _Axis.over(steps, _LEFT, _RIGHT)
    y = _Axis.over(np.concatenate([*curves.values()]), _BOTTOM, _TOP)
    svg = _frame(x.ticks(least_step=1), y.ticks(), unit, y_title)
    for kind, curve in curves.items():
        svg.append(
            tag("path", kind=f"line {kind}", d=f"M{_points(x.place(steps), y.place(curve))}")
        )
    return svg


def peaks(curve: Array, unit: str, y_title: str) -> Element:
    """Fill the area under a curve. Where many steps share a column, the highest one shows."""
    x = _Axis.over(np.array([0, len(curve) - 1]), _LEFT, _RIGHT)
    y = _Axis.over(np.append(curve, 0), _BOTTOM, _TOP)
    starts = np.unique(np.linspace(0, len(curve) - 1, MAX_POINTS // 2).astype(int))
    outline = _points(x.place(starts), y.place(np.maximum.reduceat(curve, starts)))
    svg = _frame(x.ticks(least_step=1), y.ticks(), unit, y_title)
    svg.append(tag("path", kind="area after", d=f"M{_LEFT} {_BOTTOM} {outline}V{_BOTTOM}"))
    svg.append(tag("path", kind="line thin after", d=f"M{outline}"))
    return svg


def scatter(
    xs: Array, clouds: Mapping[str, Array], x_title: str, y_title: str, slope: int
) -> Element:
    """The points belong on a line through zero with this slope, which is drawn too."""
    x = _Axis.over(xs, _LEFT, _RIGHT)
    ends = np.array([x.low, x.high])
    y = _Axis.over(np.concatenate([*clouds.values(), slope * ends]), _BOTTOM, _TOP)
    svg = _frame(x.ticks(), y.ticks(), x_title, y_title)
    svg.append(tag("path", kind="ideal", d=f"M{_points(x.place(ends), y.place(slope * ends))}"))
    for kind, ys in clouds.items():
        dots = dict.fromkeys(zip(x.place(xs).tolist(), y.place(ys).tolist()))
        svg.append(tag("path", kind=f"dots {kind}", d="".join(f"M{a} {b}h0" for a, b in dots)))
    return svg


def thinned(errors: Array, count: int = MAX_POINTS) -> Array:
    """Return the positions of about `count` points: the worst few, and a fair draw of the rest."""
    if len(errors) <= count:
        return np.arange(len(errors))
    worst = np.argpartition(errors, -count // 40)[-count // 40 :]
    return np.union1d(worst, np.random.default_rng(0).choice(len(errors), count, replace=False))


def _points(xs: Array, ys: Array) -> str:
    return " ".join(f"{x} {y}" for x, y in zip(xs.tolist(), ys.tolist()))


def _frame(xs: Mapping[int, str], ys: Mapping[int, str], x_title: str, y_title: str) -> Element:
    grid = [f"M{_LEFT} {y}H{_RIGHT}" for y in ys] + [f"M{x} {_TOP}V{_BOTTOM}" for x in xs]
    middle = (_TOP + _BOTTOM) // 2
    return tag(
        "svg",
        tag("title", f"{y_title} against {x_title}"),
        tag("path", kind="grid", d="".join(grid)),
        *(tag("text", text, x=_LEFT - 12, y=y + 8, kind="end") for y, text in ys.items()),
        *(tag("text", text, x=x, y=_BOTTOM + 34) for x, text in xs.items()),
        tag("text", x_title, x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 8),
        tag("text", y_title, transform=f"translate(20 {middle}) rotate(-90)"),
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
        role="img",
        kind="plot",
    )
