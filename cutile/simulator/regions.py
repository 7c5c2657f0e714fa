"""A region at run time: a window on each axis, or the indices that the axis is routed to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cutile.grammar.dtypes import Array


class Window(NamedTuple):
    start: int
    end: int  # never before the start

    @property
    def length(self) -> int:
        return self.end - self.start

    def narrowed(self, start: int, stop: int) -> Window:
        start = min(max(start, self.start), self.end)
        return Window(start, min(max(stop, start), self.end))


class Route(NamedTuple):
    indices: Array
    axes: tuple[str, ...]


class Region(NamedTuple):
    windows: dict[str, Window]
    routes: dict[str, Route]
    steps: Window | None = None  # the only steps that a walk of it takes

    @staticmethod
    def whole(extents: Mapping[str, int]) -> Region:
        return Region({axis: Window(0, extent) for axis, extent in extents.items()}, {})

    def narrowed(self, axis: str, start: int, stop: int) -> Region:
        return Region(self.windows | {axis: self.windows[axis].narrowed(start, stop)}, self.routes)

    def routed(self, axis: str, route: Route) -> Region:
        return Region(self.windows, self.routes | {axis: route})

    def tiles(self, sizes: Mapping[str, int], steps: Window | None = None, reverse: bool = False) -> Iterator[Region]:
        """The tiles of this region, last axis fastest, or only those that have the numbers in `steps`."""
        starts = {axis: range(*self.windows[axis], size) for axis, size in sizes.items()}
        total = math.prod(map(len, starts.values()))
        numbers = range(*Window(0, total).narrowed(*steps)) if steps else range(total)
        for number in reversed(numbers) if reverse else numbers:
            cuts = {}
            for axis, along in reversed(starts.items()):
                number, place = divmod(number, len(along))
                cuts[axis] = self.windows[axis].narrowed(along[place], along[place] + along.step)
            yield Region(self.windows | cuts, self.routes)
