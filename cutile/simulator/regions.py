"""A region at run time: a window on each axis, or the indices that the axis is routed to."""

from __future__ import annotations

import itertools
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

    def tiles(self, sizes: Mapping[str, int]) -> Iterator[Region]:
        """The tiles of this region, last axis fastest."""
        starts = [range(*self.windows[axis], size) for axis, size in sizes.items()]
        for corner in itertools.product(*starts) if all(starts) else ():
            cuts = {
                axis: Window(start, min(start + size, self.windows[axis].end))
                for (axis, size), start in zip(sizes.items(), corner, strict=True)
            }
            yield Region(self.windows | cuts, self.routes)
