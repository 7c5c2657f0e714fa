"""The order in which blocks come to the tiles of a grid."""

from __future__ import annotations

from dataclasses import dataclass

from cutile.grammar.nodes import Op, resolved_of
from cutile.grammar.schedule import ResolvedSchedule
from cutile.lowering.diagnostics import refusal
from cutile.lowering.rewrite import Index, Places, Rewriter, digits, product
from cutile.lowering.target import HOPPER

_WAVES_IN_STRIP = 2  # one of heavy tiles and one of light, which then find their operands in the L2


@dataclass
class _Strips:
    """Snaking strips: `rows`, taken as one axis, go `width` at a time along `column`."""

    rows: tuple[str, ...]
    column: str
    width: Index
    trend: int = 0  # of the work along the column; where there is one, the last strip ends with its lightest tiles


class Order:
    """Numbers the tiles of a grid that has `counts` along its axes: row by row, or else in strips."""

    def __init__(self, kernel: Op, b: Rewriter, counts: Places) -> None:
        self.counts, self.reversed = counts, kernel.get("reverse", ())
        self.strips = _strips(b, resolved_of(kernel), counts)
        for axis in self.reversed:
            if axis not in counts:
                raise refusal(kernel, "reverse", f"the blocks are laid out along {', '.join(counts)}, not {axis}")

    @property
    def has_trend(self) -> bool:
        return bool(self.strips and self.strips.trend)

    def leading(self, axes: list[str]) -> Places:
        """The counts of the slowest axes, as few as settle the place along `axes`."""
        last = len(self.counts) if self.strips else 1 + max(map(list(self.counts).index, axes), default=-1)
        return dict(list(self.counts.items())[:last])

    def places(self, number: Index, counts: Places) -> Places:
        """Where the tile of that number lies, in the grid or in its `leading` axes."""
        places = _in_strips(number, counts, self.strips) if self.strips else digits(number, counts)
        return {axis: counts[axis] - 1 - at if axis in self.reversed else at for axis, at in places.items()}


def to_and_fro(lap: Index, position: Index, count: Index) -> Index:
    return (lap % 2).equals(0).where(position, count - 1 - position)


def _strips(b: Rewriter, resolved: ResolvedSchedule, counts: Places) -> _Strips | None:
    if resolved.heavy:
        column, grows = resolved.heavy
        rows = {axis: count for axis, count in counts.items() if axis != column}
        height = product(b, rows).named("rows")
        count = (height // ((_WAVES_IN_STRIP * HOPPER.processors) // counts[column].max(1)).max(1)).max(1)
        return _Strips(tuple(rows), column, height.ceil_divide(count).named("strip_rows"), trend=1 if grows else -1)
    axes = tuple(counts)
    return _Strips(axes[-2:-1], axes[-1], b.index(resolved.strip)) if resolved.strip > 1 else None


def _in_strips(tile: Index, counts: Places, strips: _Strips) -> Places:
    columns, rows = counts[strips.column], {axis: counts[axis] for axis in strips.rows}
    outer = {axis: count for axis, count in counts.items() if axis not in rows and axis != strips.column}
    height = product(tile.builder, rows)
    places = digits(tile // (height * columns), outer)
    tile = tile % (height * columns) if outer else tile
    width = strips.width.min(height).named("width")
    strip = (tile // (width * columns)).named("strip")
    tile, narrowed = (tile - strip * (width * columns)).named("in_strip"), width.min(height - strip * width)
    column = (tile // narrowed.named("own_width")).named("column")
    row = (strip * width + to_and_fro(column, tile - column * narrowed, narrowed)).named("row")
    lap = height.ceil_divide(width) - strip + int(strips.trend < 0) if strips.trend else strip
    return places | digits(row, rows) | {strips.column: to_and_fro(lap, column, columns)}
