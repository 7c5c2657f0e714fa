"""Draws a timeline in characters."""

from __future__ import annotations

from cutile.explain.timeline import CAVEAT, MEANINGS, Kind, Row, Timeline

_GLYPHS: dict[Kind, str] = {"load": "░", "full": "·", "product": "█", "work": "▒", "store": "▄"}
_FEWEST_COLUMNS = 40


def plain(text: str) -> str:
    """Text on one line, with no character that a terminal or an XML reader would act on."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def draw(timeline: Timeline, width: int) -> list[str]:
    lines = [timeline.caption]
    groups = max((len(row.group) for row in timeline.rows), default=0)
    names = max((len(row.name) for row in timeline.rows), default=0)
    columns, group = max(width - groups - names - 5, _FEWEST_COLUMNS), None
    for row in timeline.rows:
        title, group = "" if row.group == group else row.group, row.group
        lines.append(f"{title:{groups}}  {row.name:{names}} │{_cells(row, columns, timeline.end)}│")
    return [*lines, "   ".join(f"{_GLYPHS[kind]} {MEANINGS[kind]}" for kind in timeline.kinds), CAVEAT]


def _cells(row: Row, columns: int, end: float) -> str:
    cells = [" "] * columns
    for span in row.spans:
        first = min(round(span.start / end * columns), columns - 1)
        count = max(round(span.end / end * columns) - first, span.kind != "full")
        label = span.label if len(span.label) < count else ""
        cells[first : first + count] = label.ljust(count, _GLYPHS[span.kind])
    return "".join(cells)
