"""Deals the level's tiles to clusters of blocks, in an order that keeps operands in the L2 and the work even.

stage.level (ms, ns) { ^each(m, n): ... }
->  stage.launch (min(tiles, processors)) { stage.for (0, my share) { m, n = the place of my next tile; ... } }
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.grid import Grid
from cutile.lowering.hardware import PROCESSORS, WARP, WARPGROUP
from cutile.lowering.passes.choose import blocks_per_tile, resident_blocks
from cutile.lowering.rewrite import Index, Replacement, Rewriter, ancestry, enclosing, find, note, refusal, rewrite
from cutile.lowering.teams import SCOPE_THREADS, scope_threads

_WAVES_IN_STRIP = 4
_LEAST_STEPS = 4  # in a part of a walk that is split to fill the device


@dataclass
class _Strips:
    """Snaking strips: `rows`, taken as one axis, go `width` at a time along `column`."""

    rows: tuple[str, ...]
    column: str
    width: Index
    trend: int = 0  # of the work along the column; where there is one, the last strip ends with its lightest tiles


def distribute(kernel: Op) -> Op:
    _deal_inner_levels(kernel)
    return _Blocks(kernel).launch()


def _deal(b: Rewriter, spread: str, total: Index, workers: Index, me: Index, run: Callable[[Index], None]) -> None:
    """Has a worker run its tiles, of so many in all."""
    if spread == "one_each":
        with b.when(me < total):
            run(me)
    elif spread == "contiguous":
        each = total.ceil_divide(workers)
        b.loop(me * each, (me * each + each).min(total), [], run)
    else:
        b.loop(0, (total - me).max(0).ceil_divide(workers), [], lambda lap: run(lap * workers + me))


def _run_at(b: Rewriter, level: Op, places: dict[str, Index]) -> None:
    pairs = zip(level["axes"], level.body.arguments, strict=True)
    b.copy(level.body.ops, {position: places[axis].named(position.name).value for axis, position in pairs})


def _deal_inner_levels(kernel: Op) -> None:
    paths = enclosing(kernel)

    def rule(b: Rewriter, level: Op) -> Replacement:
        if level.name != "stage.level" or level["scope"] == "block":
            return None
        scope, spread = level["scope"], level.get("spread", "interleaved")
        workers = scope_threads(kernel, paths[level]) // SCOPE_THREADS[scope]
        if spread == "one_each" and level.get("most", workers + 1) > workers:
            message = (
                f"this level may have {level.get('most', 'more')} tiles for its {workers} {scope}s to take one each"
            )
            raise TileError(message, "use larger tiles, more warpgroups, or another spread", level.location)
        counts = {axis: b.index(count) for axis, count in zip(level["axes"], level.operands, strict=True)}
        total, me = _product(b, list(counts.values())), b.position(scope) % workers

        def run(tile: Index) -> None:
            _run_at(b, level, _digits(tile, counts))

        with b.inside(Block()) as body:
            if scope in kernel.get("sequential", ()):
                b.loop(0, me.equals(0).where(total, 0), [], run)
            else:
                _deal(b, spread, total, b.index(workers), me, run)
        return b.op("stage.team", bodies=[body], threads=SCOPE_THREADS[scope]).results

    rewrite(kernel, rule)


class _Blocks:
    """Builds the launch. A unit of work is a tile for each block of a cluster, or a part of their split walk."""

    def __init__(self, kernel: Op) -> None:
        self.kernel, self.grid, self.cluster = kernel, Grid(kernel), kernel["cluster"]
        self.span, self.resident = blocks_per_tile(kernel), resident_blocks(kernel)
        self.blocks = self.span * math.prod(self.cluster.values())
        self.share = next(iter(find(kernel, "stage.share")), None)
        self.rings, self.spaces = find(kernel, "stage.ring"), find(kernel, "stage.workspace")
        kernel.body.ops = [op for op in kernel.body.ops if op not in (self.grid.level, *self.rings, *self.spaces)]
        b = self.b = Rewriter.of(kernel)
        b.location = self.grid.level.location
        pairs = zip(self.grid.axes, self.grid.level.operands, strict=True)
        self.counts = {axis: b.index(count).ceil_divide(self.cluster.get(axis, 1)) for axis, count in pairs}
        self.tiles = _product(b, list(self.counts.values())).named("tiles")
        self.strips = _strips(kernel, b, self.grid, self.counts)
        for axis in kernel.get("reverse", ()):
            if axis not in self.counts:
                raise refusal(kernel, "reverse", f"the blocks are laid out along {', '.join(self.counts)}, not {axis}")

    def room(self) -> Index:
        """How many clusters run at once."""
        kernel, b = self.kernel, self.b
        if "blocks" in kernel.attributes:
            if kernel["blocks"] % self.blocks:
                raise refusal(kernel, "blocks", f"a cluster has {self.blocks}", f"use a multiple of {self.blocks}")
            return b.index(kernel["blocks"] // self.blocks)
        return (b.index(b.value("stage.processors")) * self.resident // self.blocks).max(1)

    def launch(self) -> Op:
        kernel, b, device = self.kernel, self.b, Block(ops=list(self.rings))
        clusters, slots = self.stream(device) if self.share and kernel["split"] == "stream" else self.deal(device)
        for space in self.spaces:
            space.operands = [(slots * self.blocks).named("slots").value]
            b.block.ops.append(space)
        if self.span > 1:
            note(kernel, f"each tile is spread over the registers of a cluster of {self.span} blocks")
        threads = kernel["warpgroups"] * WARPGROUP
        team, warps = (
            WARPGROUP if kernel["pingpong"] else threads * self.span,
            (threads + WARPGROUP * kernel["producer"]) // WARP,
        )
        b.op(
            "stage.launch",
            clusters.named("clusters").value,
            bodies=[device],
            warps=warps,
            cluster=self.blocks,
            team=team,
            resident=self.resident,
        )
        return kernel

    def steps_on_host(self) -> Index | None:
        """The steps of the split walk, if the extents and the scalar arguments settle them."""
        assert self.share is not None
        needed = ancestry(self.share.operands)
        ops = [op for op in self.grid.level.body.walk() if not needed.isdisjoint(op.results)]
        if self.grid.varying(needed) or not all(
            op.name.startswith(("math.", "tile.full", "tile.extent")) for op in ops
        ):
            return None
        mapping: dict[Value, Value] = {}
        self.b.copy(ops, mapping)
        return self.b.index(mapping.get(self.share.operands[0], self.share.operands[0]))

    def deal(self, device: Block) -> tuple[Index, Index]:
        """Deals out whole tiles, or equal parts of them. Returns the clusters, and the workspace slots."""
        kernel, b, ways = (
            self.kernel,
            self.b,
            self.b.index(self.kernel["split"] if self.share and self.kernel["split"] != "fill" else 1),
        )
        if self.share and kernel["split"] == "fill":
            ways, steps = self.room() // self.tiles.max(1), self.steps_on_host()
            ways = (ways.min(steps // _LEAST_STEPS) if steps else ways).max(1).named("ways")
        total = self.tiles * ways
        clusters = total.min(self.room()) if kernel["persistent"] else total

        def run(unit: Index) -> None:
            def part_of(steps: Index) -> list[Index]:
                each, part = steps.ceil_divide(ways).max(1), unit % ways
                return [part * each, (part * each + each).min(steps), part, steps.ceil_divide(each).max(1), unit - part]

            self.run(unit // ways, part_of)

        with b.inside(device):
            me = b.position("cluster")
            if not kernel["persistent"]:
                run(me)
            elif self.strips and self.strips.trend and kernel["spread"] == "interleaved":
                waves = total // clusters
                share = waves + (_to_and_fro(waves, me, clusters) < total - waves * clusters).where(1, 0)
                b.loop(0, share, [], lambda wave: run(wave * clusters + _to_and_fro(wave, me, clusters)))
            else:
                _deal(b, kernel["spread"], total, clusters, me, run)
        return clusters, (ways > 1).where(total, 0)

    def stream(self, device: Block) -> tuple[Index, Index]:
        """Gives each cluster an equal run of all the tiles' steps. Its part of tile t waits t slots past its own."""
        b, known = self.b, self.steps_on_host()
        if known is None:
            raise refusal(self.kernel, "split", "the walk's steps differ from tile to tile", "use split='fill'")
        each = known.max(1).named("tile_steps")
        total = self.tiles * each
        length = total.ceil_divide(self.room()).max(1).named("run")
        clusters = total.ceil_divide(length)
        with b.inside(device):
            me = b.position("cluster")
            start, stop = me * length, (me * length + length).min(total)

            def run(tile: Index) -> None:
                def part_of(steps: Index) -> list[Index]:
                    first, last = tile * each // length, (tile * each + each - 1) // length
                    bounds = (start - tile * each).max(0), (stop - tile * each).min(steps)
                    return [*bounds, me - first, last - first + 1, first + tile]

                self.run(tile, part_of)

            b.loop(start // each, stop.ceil_divide(each), [], run)
        return clusters, clusters + self.tiles

    def run(self, tile: Index, part_of: Callable[[Index], list[Index]]) -> None:
        b, places = self.b, _places(tile.named("tile"), self.counts, self.strips)
        for axis in self.kernel.get("reverse", ()):
            places[axis] = self.counts[axis] - 1 - places[axis]
        for axis, size in self.cluster.items():
            places[axis] = places[axis] * size + rank_along(b, self.cluster, axis)
        with b.inside(Block()) as body:
            _run_at(b, self.grid.level, places)

        def rule(inner: Rewriter, op: Op) -> Replacement:
            if op.name != "stage.share":
                return None
            with b.inside(inner.block):
                *numbers, slot = part_of(b.index(op.operands[0]))
                slot = slot * self.blocks + (b.position("block") if self.blocks > 1 else 0)
                return [number.value for number in (*numbers, slot, b.index(self.blocks))]

        rewrite(self.kernel, rule, body)
        b.block.ops += body.ops


def rank_along(b: Rewriter, cluster: dict[str, int], axis: str) -> Index:
    return b.position("block") // rank_stride(cluster, axis) % cluster[axis]


def rank_stride(cluster: dict[str, int], axis: str) -> int:
    return math.prod(list(cluster.values())[: list(cluster).index(axis)])


def _product(b: Rewriter, counts: list[Index]) -> Index:
    return counts[0] * _product(b, counts[1:]) if counts else b.index(1)


def _to_and_fro(lap: Index, position: Index, count: Index) -> Index:
    return (lap % 2).equals(0).where(position, count - 1 - position)


def _strips(kernel: Op, b: Rewriter, grid: Grid, counts: dict[str, Index]) -> _Strips | None:
    width, axes, uneven = kernel.get("strip"), grid.axes, [axis for axis in grid.axes if grid.trend(axis)]
    if width and len(axes) < 2:
        raise refusal(kernel, "strip", "the blocks are laid out along fewer than two axes")
    if len(uneven) == 1 and not grid.depends_on_data() and width is None and "reverse" not in kernel.attributes:
        note(kernel, f"the work changes along {uneven[0]}, so heavy tiles go first and are dealt to and fro")
        rows = tuple(axis for axis in axes if axis != uneven[0])
        height = _product(b, [counts[axis] for axis in rows])
        count = (height // ((_WAVES_IN_STRIP * PROCESSORS) // counts[uneven[0]].max(1)).max(1)).max(1)
        return _Strips(rows, uneven[0], height.ceil_divide(count), trend=grid.trend(uneven[0]))
    if width is None and len(axes) > 1:
        reused = [sum(n for s, n in grid.bytes.items() if axis not in grid.varying(s.operands)) for axis in axes[-2:]]
        if all(reused):
            tiles = 1 << round(math.log2(PROCESSORS * reused[0] / reused[1]) / 2)
            width = kernel.attributes["strip"] = max(tiles // kernel["cluster"].get(axes[-2], 1), 1)
            note(kernel, f"tiles go in strips of {width} along {axes[-2]}, so that a wave of them loads the least")
    return _Strips(axes[-2:-1], axes[-1], b.index(width)) if width and width > 1 else None


def _places(tile: Index, counts: dict[str, Index], strips: _Strips | None) -> dict[str, Index]:
    """The position along each axis of the tile that comes at this point in the order."""
    if strips is None:
        return _digits(tile, counts)
    b, columns = tile.builder, counts[strips.column]
    rows = {axis: counts[axis] for axis in strips.rows}
    outer = {axis: count for axis, count in counts.items() if axis not in rows and axis != strips.column}
    height = _product(b, list(rows.values()))
    places = _digits(tile // (height * columns), outer)
    tile = tile % (height * columns) if outer else tile
    width = strips.width.min(height)
    strip = (tile // (width * columns)).named("strip")
    tile, narrowed = tile - strip * (width * columns), width.min(height - strip * width)
    column = tile // narrowed
    row = strip * width + _to_and_fro(column, tile - column * narrowed, narrowed)
    lap = height.ceil_divide(width) - strip + int(strips.trend < 0) if strips.trend else strip
    return places | _digits(row, rows) | {strips.column: _to_and_fro(lap, column, columns)}


def _digits(number: Index, counts: dict[str, Index]) -> dict[str, Index]:
    digits = {}
    for place, (axis, count) in reversed(list(enumerate(counts.items()))):
        digits[axis], number = (number % count, number // count) if place else (number, number)
    return digits
