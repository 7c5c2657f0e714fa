"""Draws a timeline as an SVG picture, sized for a slide."""

from __future__ import annotations

import itertools
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cutile.explain.terminal import plain
from cutile.explain.timeline import CAVEAT, MEANINGS, Kind, Row, Timeline

_WIDTH, _MARGIN, _LEFT, _TOP = 1280, 32, 270, 96
_ROW, _BAR, _GAP, _DIGIT = 26, 20, 14, 7
_LONGEST_GROUP = 18
_INK, _FAINT, _BAND = "#1c2430", "#5d6775", "#f3f5f8"
_COLOURS: dict[Kind, tuple[str, str]] = {  # of a span and its label; they differ to colour-blind eyes too
    "load": ("#8ecae6", _INK),
    "full": ("#d5dae1", _INK),
    "product": ("#1d4e89", "#ffffff"),
    "work": ("#f2a03d", _INK),
    "store": ("#2a9d8f", "#ffffff"),
}


def _add(parent: Element, tag: str, text: str = "", **attributes: str | float) -> Element:
    spelled = {name.replace("_", "-"): x if isinstance(x, str) else f"{x:.6g}" for name, x in attributes.items()}
    element = ElementTree.SubElement(parent, tag, spelled)
    element.text = plain(text)
    return element


def draw(timeline: Timeline) -> str:
    groups = [(name, list(rows)) for name, rows in itertools.groupby(timeline.rows, lambda row: row.group)]
    bottom = _TOP + len(timeline.rows) * _ROW + len(groups) * _GAP
    height = bottom + 76
    size = {"width": str(_WIDTH), "height": str(height), "viewBox": f"0 0 {_WIDTH} {height}"}
    root = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "Helvetica, Arial, sans-serif", **size}
    )
    _add(root, "rect", width=_WIDTH, height=height, fill="#ffffff")
    _add(
        root, "text", f"The pipeline of {timeline.kernel}", x=_MARGIN, y=44, font_size=26, font_weight="bold", fill=_INK
    )
    _add(root, "text", timeline.caption, x=_MARGIN, y=70, font_size=15, fill=_FAINT)
    top = _TOP
    for name, rows in groups:
        _add(root, "rect", x=_MARGIN, y=top - 3, width=_WIDTH - 2 * _MARGIN, height=len(rows) * _ROW + 6, fill=_BAND)
        shown = name if len(name) <= _LONGEST_GROUP else f"{name[: _LONGEST_GROUP - 1]}…"
        _add(root, "text", shown, x=_MARGIN + 10, y=top + 18, font_size=15, font_weight="bold", fill=_INK)
        for number, row in enumerate(rows):
            _row(root, row, top + number * _ROW, timeline.end)
        top += len(rows) * _ROW + _GAP
    _legend(root, timeline, bottom)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"


def _row(root: Element, row: Row, top: int, end: float) -> None:
    _add(root, "text", row.name, x=_LEFT - 10, y=top + 18, font_size=13, text_anchor="end", fill=_FAINT)
    scale = (_WIDTH - _MARGIN - 8 - _LEFT) / end
    for span in row.spans:
        x, width = _LEFT + span.start * scale, max((span.end - span.start) * scale - 1, 1)
        (colour, ink), height = _COLOURS[span.kind], _BAR // 2 if span.kind == "full" else _BAR
        _add(root, "rect", x=x, y=top + (_ROW - height) / 2, width=width, height=height, rx=2, fill=colour)
        if span.label and width > _DIGIT * len(span.label):
            _add(root, "text", span.label, x=x + width / 2, y=top + 17, font_size=12, text_anchor="middle", fill=ink)


def _legend(root: Element, timeline: Timeline, top: int) -> None:
    for number, kind in enumerate(timeline.kinds):
        x = _LEFT + number * 175
        _add(root, "rect", x=x, y=top + 6, width=22, height=14, rx=2, fill=_COLOURS[kind][0])
        _add(root, "text", MEANINGS[kind], x=x + 29, y=top + 18, font_size=14, fill=_INK)
    _add(root, "text", "time →", x=_WIDTH - _MARGIN, y=top + 18, font_size=14, text_anchor="end", fill=_FAINT)
    _add(root, "text", CAVEAT, x=_MARGIN, y=top + 54, font_size=14, fill=_FAINT)
