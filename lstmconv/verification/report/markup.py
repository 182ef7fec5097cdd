"""Builds HTML as a tree, which escapes the names from a model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from xml.etree.ElementTree import Element

Content = Element | str


def tag(name: str, *contents: Content, kind: str = "", **attributes: object) -> Element:
    """`kind` is the class. An underscore in an attribute's name stands for a hyphen."""
    named = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, named | ({"class": kind} if kind else {}))
    for each in contents:
        if not isinstance(each, str):
            element.append(each)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + each
        else:
            element.text = (element.text or "") + each
    return element


def remark(text: str) -> Element:
    return tag("p", text, kind="remark")


def facts(known: Mapping[str, str | None]) -> Element:
    pairs = ((tag("dt", term), tag("dd", text)) for term, text in known.items() if text)
    return tag("dl", *(each for pair in pairs for each in pair))


def table(titles: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    """Leave out empty columns. Each cell has its title, for screens too narrow for columns."""
    rows = list(rows)
    used = [k for k in range(len(titles)) if any(row[k] != "" for row in rows)]
    head = tag("thead", tag("tr", *(tag("th", titles[k]) for k in used)))
    body = (tag("tr", *(tag("td", row[k], data_title=titles[k]) for k in used)) for row in rows)
    return scrolling(tag("table", head, tag("tbody", *body), kind="list"))


def scrolling(wide: Element) -> Element:
    return tag("div", wide, kind="scroll")


def named(name: str, detail: str) -> Element:
    """Show a name above a detail. Either is cut short where it is too long for its cell."""
    lines = (
        tag(style, text, title=text) for style, text in (("b", name), ("small", detail)) if text
    )
    return tag("div", *lines, kind="name")


def bar(start: float, end: float, kind: str, label: str) -> Element:
    """Fill a track between two shares of its length."""
    start, end = (min(max(share, 0), 1) for share in (start, end))
    fill = tag("i", kind=kind, style=f"left:{start:.1%};width:{end - start:.1%}")
    return tag("div", tag("div", fill, kind="track"), tag("span", label), kind="bar")


def figure(title: str, picture: Element, caption: str = "", keys: Sequence[str] = ()) -> Element:
    """`keys` name the reference's colour, and then the other model's."""
    legend = (tag("span", key, kind=f"key {kind}") for key, kind in zip(keys, ("before", "after")))
    heading = tag("figcaption", tag("b", title), *legend)
    return tag("figure", heading, picture, *([remark(caption)] if caption else []))


def side_by_side(*figures: Element) -> Element:
    return tag("div", *figures, kind="figures")


def decibels(snr_db: float | None) -> str:
    if snr_db is None or math.isnan(snr_db):
        return ""
    return (
        f"{snr_db:.1f} dB" if math.isfinite(snr_db) else "no error" if snr_db > 0 else "no signal"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
