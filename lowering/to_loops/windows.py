"""A region as the scalars that describe it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Value
from cutile.lowering.analysis.integers import GREATEST_INDEX
from cutile.lowering.analysis.ir import constant_of
from cutile.lowering.rewrite import Index, Rewriter


@dataclass(frozen=True)
class Window:
    """Where a region lies along one axis: from `start` to `limit`, or to the end of its tile if that comes first."""

    start: Index
    limit: Index
    size: int | None = None  # of the tile, if the axis is cut
    tiled: bool = False  # whether the end of the tile can come first
    multiple: int = 1  # divides the window's length
    steps: tuple[Value, ...] = ()  # the counters of the walks whose steps it lies in
    longest: int | None = None  # that constant bounds let it be
    even: bool = False  # whether its bounds are a constant apart, before they are clipped
    grain: int = 1  # a tile whose size divides this is cut short by nothing but the `outer` limit
    outer: Index | None = None

    @property
    def full(self) -> bool:
        return self.tiled and self.size == self.multiple

    def length(self) -> Index:
        if self.full and self.size:
            return self.start.builder.index(self.size)
        return (self.limit - self.start).min(self.size) if self.tiled and self.size else self.limit - self.start

    def count(self, size: int) -> Index:
        """How many tiles cover the window. The spare block of a cluster lies past the end, and has none."""
        return (self.length().max(0) if self.tiled else self.length()).ceil_divide(size)

    def cut(self, position: Index, size: int) -> Window:
        """The window of one of this window's tiles."""
        position = position.builder.index(position.builder.cast(position.value, self.start.value.dtype))
        overruns = self.tiled and self.size is not None and self.size % size != 0
        limit = self.start + self.length() if overruns else self.limit
        limit = self.outer if self.outer and self.grain % size == 0 else limit
        multiple = size if self.multiple % size == 0 else 1
        return Window(self.start + position * size, limit, size, True, multiple, self.steps)


Region = dict[str, Window | Value]  # a value is the index that an axis is routed to


def whole(b: Rewriter, axis: str) -> Window:
    facts, extent = b.axes[axis], b.extent(axis)
    zero = b.index(b.constant(0, facts.index_dtype))
    return Window(zero, extent, multiple=facts.extent or facts.multiple)


def clipped(bound: Value, low: Index, high: Index) -> Index:
    """A user's bound of any integer type, brought between two indices and into their type."""
    if constant_of(bound) == 0:
        return low
    b, index = low.builder, low.builder.index(bound).signed()
    if index.value.dtype is I64 and high.value.dtype is I32:  # or ptxas keeps the loop's scalars in vector registers
        index = b.index(b.cast(index.min(GREATEST_INDEX).max(-GREATEST_INDEX).value, I32))
    return b.index(b.cast(index.min(high).max(low).value, high.value.dtype))


def named(window: Window, axis: str) -> Window:
    return replace(window, start=window.start.named(f"{axis.lower()}_start"))
