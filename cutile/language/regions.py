"""Regions, and the loops that make them: levels and walks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import I32, U64, DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, Value
from cutile.grammar.schedule import Prefetch, Split, Spread, checked_field
from cutile.grammar.types import TensorType
from cutile.language.context import Scope, build, current
from cutile.language.loops import Loop, Steps
from cutile.language.merging import Merge
from cutile.language.overhang import Count, Origin, Span, Spans, Window, absolute_index, join_spans
from cutile.language.promotion import as_flag, as_number, promote
from cutile.language.shaping import as_size, by_axis
from cutile.language.specs import Axis, AxisLike
from cutile.language.stopping import Until, check_until
from cutile.language.tiles import Tile, TileLike, as_index, as_tile, dtype_for, shape_of
from cutile.language.unknown import Guiding

Bound = TileLike | Mapping[Any, TileLike] | None


class Ends(Protocol):
    """An operand that holds the cumulative end of each group."""

    value: Value

    def __getitem__(self, key: Region) -> Tile: ...


@dataclass(frozen=True, eq=False, repr=False)
class Region(Guiding):
    """A window on each axis, which indexes operands. An axis that nothing has cut or narrowed is taken whole."""

    raw: Value
    scope: Scope
    windows: dict[str, Window]
    routes: dict[str, tuple[Value, Spans]]

    @property
    def value(self) -> Value:
        self.scope.require_open(self.raw.name or "this region")
        return self.raw

    def __repr__(self) -> str:
        return f"<region {dict(self.raw.region.cuts)}>"

    def shape(self, *axes: AxisLike) -> dict[Axis, int]:
        """The tile size along each of `axes`, for `ct.zeros` and `ct.full`."""
        return shape_of(join_spans(self.spans(current().axis(axis)) for axis in axes))

    def index(self, axis: AxisLike) -> Tile:
        """The absolute index of each place along an axis."""
        name = current().axis(axis)
        if name in self.routes:
            self.scope.require_open("this region")
            return Tile(*self.routes[name])
        if fused := self.fused_over(name):
            return self._unfused(name, fused)
        spans = self.spans(name)
        return Tile(absolute_index(name, spans[name]), spans)

    def start(self, axis: AxisLike) -> Tile:
        """The first index of the window on an axis."""
        return Tile(self._window(current().axis(axis)).start(), {})

    def end(self, axis: AxisLike) -> Tile:
        """One past the last index of the window on an axis, which never passes the extent."""
        window = self._window(current().axis(axis))
        return Tile(window.start(), {}) + Tile(window.valid(), {})

    def within(self, axis: AxisLike, start: TileLike | None = None, stop: TileLike | None = None) -> Region:
        """This region with its window on an axis narrowed to the absolute indices from `start` up to `stop`."""
        name = current().axis(axis)
        self._require_separate(name)
        dtype = current().axes[name].index_dtype
        bounds = [0 if start is None else start, extent(name) if stop is None else stop]
        operands = [_bound(bound, dtype) for bound in bounds]
        value, scope = build().value("tile.range", self.value, *operands, axis=name), current().scope
        first = as_number(bounds[0])
        window = Window(value, name, scope, True, math.gcd(self.multiple(name), first) if type(first) is int else 1)
        return replace(self, raw=value, scope=scope, windows=self.windows | {name: window})

    def run(self, axis: AxisLike, ends: Ends) -> Region:
        """This region with an axis narrowed to its group's run, given the cumulative end of each group."""
        group = _group_axis(ends)
        index = self.index(group) if self.touches(group) else None
        if index is None or index.value.tile.shape:
            raise TileError(f"this region is not in one group of {group}", f"cut {group} to 1, or deal blocks by runs=")
        return self.within(axis, ends[self.at({group: index - 1})], ends[self])

    def at(self, indices: Mapping[Any, TileLike]) -> Region:
        """This region with some axes sent to integer scalars or tiles of absolute indices."""
        region = self
        for axis, given in by_axis(indices, "an index", "{V: ids}").items():
            name, index = current().axis(axis), as_tile(given)
            index = as_index(index) if index.dtype.is_integer else index
            value = build().value("tile.route", region.value, index.value, axis=name)
            windows = {other: window for other, window in region.windows.items() if other != name}
            routes = region.routes | {name: (index.value, index.spans)}
            region = replace(region, raw=value, scope=current().scope, windows=windows, routes=routes)
        return region

    def walk(
        self,
        tiles: Mapping[Any, int],
        *,
        start: Bound = None,
        stop: Bound = None,
        steps: tuple[TileLike, TileLike] | None = None,
        reverse: bool = False,
        until: Until | None = None,
        merge: Merge | None = None,
        unroll: bool = False,
        depth: int | None = None,
        prefetch: Prefetch | None = None,
        split: Split | None = None,
    ) -> Steps[Region]:
        """The tiles of this region in order, last axis fastest, for a `for` statement.

        `start` and `stop` are absolute element bounds, by axis if there are several. `steps=(first, count)` takes only
        some of the tiles, and `reverse` takes the same steps, last first. `until()` is tested before each step, and
        ends the walk if it holds. `merge` combines the states that two stretches of steps leave, so that the walk can
        be split. `depth`, `prefetch` and `split` override the schedule's.
        """
        sizes = _tile_sizes(tiles)
        starts, stops, region = _bounds(start, sizes), _bounds(stop, sizes), self
        for axis in sizes:
            if axis in starts or axis in stops:
                region = region.within(axis, starts.get(axis), stops.get(axis))
        if merge is not None and not callable(merge):
            raise TileError(f"a walk's merge is {merge!r}", "give a function of two states that returns a dict")
        check_until(until, merge=merge, split=split)
        fields = _given(depth=depth, prefetch=prefetch, split=split)
        flags = {"reverse": as_flag(reverse, "a walk's reverse"), "unroll": unroll}
        attributes = {"tiles": sizes} | {name: True for name, flag in flags.items() if flag} | fields
        walked = region.value if steps is None else _limited(region.value, steps)
        return Steps(lambda: _loop(Op("tile.walk", [walked], attributes), region, merge, until))

    def warpgroups(self, tiles: Mapping[Any, int], *, spread: Spread | None = None) -> Steps[Region]:
        """The tiles of this region that the block's warpgroups take in parallel, for a `for` statement."""
        return self._level("warpgroup", tiles, spread)

    def warps(self, tiles: Mapping[Any, int], *, spread: Spread | None = None) -> Steps[Region]:
        """The tiles of this region that warps take in parallel, for a `for` statement."""
        return self._level("warp", tiles, spread)

    def threads(self, tiles: Mapping[Any, int], *, spread: Spread | None = None) -> Steps[Region]:
        """The tiles of this region that single threads take in parallel, for a `for` statement."""
        return self._level("thread", tiles, spread)

    def _level(self, scope: str, tiles: Mapping[Any, int], spread: Spread | None) -> Steps[Region]:
        attributes = {"scope": scope, "tiles": _tile_sizes(tiles)} | _given(spread=spread)
        return Steps(lambda: _loop(Op("tile.level", [self.value], attributes), self))

    def multiple(self, axis: str) -> int:
        """A number known to divide the start of the window on an axis. It is 0 if that start is."""
        return self.windows[axis].multiple if axis in self.windows else 0

    def spans(self, axis: str) -> Spans:
        """The axes that `axis` gives a tile loaded from this region."""
        if axis in self.routes:
            return self.routes[axis][1]
        if fused := self.fused_over(axis):
            return self.spans(fused)
        size = dict(self.value.region.cuts).get(axis)
        size = current().fix_extent(axis) if size is None else size
        if size and axis not in self.windows:
            return {axis: Span(size)}
        window, size = self._window(axis), size or 2
        limits = (Count(window, single=size == 1),) if window.overhangs else ()
        return {axis: Span(size, limits, Origin(window))}

    def fused_over(self, axis: str) -> str | None:
        """The fused axis through which this region indexes `axis`, if there is one."""
        facts = current().axes
        return next((name for name in (*self.windows, *self.routes) if axis in facts[name].fuses), None)

    def touches(self, axis: str) -> bool:
        """Whether this region does anything but take `axis` whole."""
        return axis in self.windows or axis in self.routes or bool(self.fused_over(axis))

    def _unfused(self, axis: str, fused: str) -> Tile:
        members, index = current().axes[fused].fuses, self.index(fused)
        for faster in reversed(members[members.index(axis) + 1 :]):
            index = index // extent(faster)
        return index if axis == members[0] else index % extent(axis)

    def _window(self, axis: str) -> Window:
        self._require_separate(axis)
        return self.windows.get(axis) or Window(self.value, axis, self.scope, True, 0)

    def _require_separate(self, axis: str) -> None:
        self.scope.require_open(self.raw.name or "this region")
        facts = current().axes
        for other in (*self.windows, *self.routes):
            if other != axis and {axis, *facts[axis].fuses} & {other, *facts[other].fuses}:
                raise TileError(
                    f"this region tiles {other}, which overlaps {axis}, so it has no window on {axis}",
                    "tile either a fused axis or its members; region.index works on both",
                )


def extent(axis: AxisLike) -> Tile:
    """The extent of an axis, as a run-time scalar."""
    name = current().axis(axis)
    return Tile(current().once(("extent", name), lambda: build().value("tile.extent", axis=name)), {})


def blocks(tiles: Mapping[Any, int], *, runs: Mapping[Any, Ends] | None = None, rest: bool = False) -> Steps[Region]:
    """The tiles that blocks take, in parallel, for the one `for` statement that holds a kernel's work.

    With `runs={M: ends}`, `M` is tiled afresh in each group's run, and each block knows its group. With
    `rest` too, what lies past the last end is the run of one more group, whose number is `len(ends)`.
    """
    level = Op("tile.level", [], {"scope": "block", "tiles": _tile_sizes(tiles)} | ({"rest": True} if rest else {}))
    if runs is not None:
        if len(by_axis(runs, "runs", "{M: ends}")) != 1:
            raise TileError(f"blocks are dealt over the runs of one axis, not {len(runs)}", "use region.run for others")
        ((axis, ends),) = runs.items()
        _group_axis(ends)
        level.operands.append(ends.value)
        level.attributes["runs"] = current().axis(axis)

    def steps() -> Iterator[Region]:
        if current().level or current().scope.parent:
            raise TileError(
                "a kernel has one ct.blocks loop, outside all other loops and branches",
                "walk the block's region for inner loops, or write a second kernel",
            )
        return _loop(level, None)

    return Steps(steps)


def _loop(op: Op, parent: Region | None, merge: Merge | None = None, until: Until | None = None) -> Iterator[Region]:
    """Traces the body of a level or a walk, and appends the op."""
    trace = current()
    type = DECLARATIONS[op.name].arguments(op, trace.axes)[0]
    loop = Loop(op, merge, until)
    for scope in loop.rounds():
        value = Value(type)
        scope.block.arguments.append(value)
        region = replace(parent, raw=value, scope=scope) if parent else Region(value, scope, {}, {})
        for axis, size in (op["tiles"] if parent else dict(value.region.cuts)).items():
            region._require_separate(axis)
            multiple = 1 if axis == op.get("runs") else math.gcd(region.multiple(axis), size)
            region = replace(region, windows=region.windows | {axis: Window(value, axis, scope, size > 1, multiple)})
        if loop.carries:
            loop.walked = {axis: region.spans(axis)[axis] for axis in op["tiles"]}
        else:
            scope.level = op
        if not parent:
            trace.level = region
        yield region


def _given(**fields: object) -> dict[str, Any]:
    """Those of a loop's schedule fields that are set."""
    return {name: checked_field(name, value) for name, value in fields.items() if value is not None}


def _limited(region: Value, steps: object) -> Value:
    if not isinstance(steps, tuple | list) or len(steps) != 2:
        raise TileError(f"a walk's steps are {steps!r}", "give the first step and their count, as in steps=(3, 2)")
    return build().value("tile.steps", region, *(_bound(bound, I32) for bound in steps))


def _bound(bound: TileLike, least: DType) -> Value:
    """A bound on indices or steps, in a type that is no narrower than `least`."""
    bound = as_index(bound) if dtype_for([bound]) is U64 else bound
    return as_tile(bound, promote(least, dtype_for([bound]))).value


def _tile_sizes(tiles: object) -> dict[str, int]:
    sizes = by_axis(tiles, "the tiling", "{M: 128, N: 64}")
    return {current().axis(axis): as_size(size, f"the tile size of {axis}") for axis, size in sizes.items()}


def _bounds(bound: Bound, sizes: Mapping[str, int]) -> dict[str, TileLike]:
    if bound is None:
        return {}
    if isinstance(bound, Mapping):
        bounds = {current().axis(axis): value for axis, value in bound.items()}
        if bounds.keys() <= sizes.keys():
            return bounds
    elif len(sizes) == 1:
        return dict.fromkeys(sizes, bound)
    raise TileError(
        f"a walk over {', '.join(sizes)} needs to know which of those axes each bound is on",
        "give the bounds by axis, as in stop={K: n}",
    )


def _group_axis(ends: Ends) -> str:
    type = ends.value.type if getattr(ends, "is_array", False) else None
    if not (isinstance(type, TensorType) and type.dtype.is_integer and type.dims == type.axes[:1] and type.dims):
        raise TileError("the ends of runs must be a plain operand of integers over one axis", "declare it ct.read(G)")
    return type.axes[0]
