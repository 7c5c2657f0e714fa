"""Deals the level's tiles to clusters of blocks, in an order that keeps operands in the L2 and the work even.

stage.level (ms, ns) { ^each(m, n): ... }
->  stage.launch (min(tiles, processors)) { stage.for (0, my share) { m, n = the place of my next tile; ... } }
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op
from cutile.lowering.grid import Grid
from cutile.lowering.hardware import PROCESSORS, WARP, WARPGROUP
from cutile.lowering.passes.choose import blocks_per_tile
from cutile.lowering.rewrite import Index, Rewriter, note

_WAVES_IN_STRIP = 4
_RESIDENT_THREADS = 512  # on a multiprocessor, whatever registers they use below 128


@dataclass
class _Strips:
    """Snaking strips: `rows`, taken as one axis, go `width` at a time along `column`."""

    rows: tuple[str, ...]
    column: str
    width: Index
    heavy_first: bool = False


def distribute(kernel: Op) -> Op:
    grid, cluster, spread = Grid(kernel), kernel["cluster"], blocks_per_tile(kernel)
    rings = [op for op in kernel.body.ops if op.name == "stage.ring"]
    kernel.body.ops = [op for op in kernel.body.ops if op is not grid.level and op not in rings]
    b = Rewriter.of(kernel)
    b.location = grid.level.location
    blocks, threads = spread * math.prod(cluster.values()), kernel["warpgroups"] * WARPGROUP
    counts = {
        axis: b.index(count).ceil_divide(cluster.get(axis, 1))
        for axis, count in zip(grid.axes, grid.level.operands, strict=True)
    }
    total = clusters = _product(b, list(counts.values())).named("tiles")
    if kernel["persistent"]:
        resident = 1 if rings else max(_RESIDENT_THREADS // threads, 1)
        clusters = total.min((b.index(b.value("stage.processors")) * resident // blocks).max(1)).named("clusters")
    strips = _strips(kernel, b, grid, counts)

    def run(tile: Index) -> None:
        places = _places(tile.named("tile"), counts, strips)
        for axis, size in cluster.items():
            places[axis] = places[axis] * size + rank_along(b, cluster, axis)
        mapping = {grid.positions[axis]: place.named(grid.positions[axis].name).value for axis, place in places.items()}
        b.copy(grid.level.body.ops, mapping)

    with b.inside(Block(ops=list(rings))) as device:
        me = b.position("cluster")
        if not kernel["persistent"]:
            run(me)
        elif strips and strips.heavy_first:
            waves = total // clusters
            share = waves + (_to_and_fro(waves, me, clusters) < total - waves * clusters).where(1, 0)
            b.loop(0, share, [], lambda wave: run(wave * clusters + _to_and_fro(wave, me, clusters)))
        else:
            b.loop(0, (total - me).ceil_divide(clusters), [], lambda wave: run(wave * clusters + me))
    if spread > 1:
        note(kernel, f"each tile is spread over the registers of a cluster of {spread} blocks")
    team = WARPGROUP if kernel["pingpong"] else threads * spread
    warps = (threads + (WARPGROUP if rings else 0)) // WARP
    b.op("stage.launch", clusters.value, bodies=[device], warps=warps, cluster=blocks, team=team)
    return kernel


def rank_along(b: Rewriter, cluster: dict[str, int], axis: str) -> Index:
    return b.position("block") // rank_stride(cluster, axis) % cluster[axis]


def rank_stride(cluster: dict[str, int], axis: str) -> int:
    return math.prod(list(cluster.values())[: list(cluster).index(axis)])


def _product(b: Rewriter, counts: list[Index]) -> Index:
    return counts[0] * _product(b, counts[1:]) if counts else b.index(1)


def _to_and_fro(lap: Index, position: Index, count: Index) -> Index:
    return (lap % 2).equals(0).where(position, count - 1 - position)


def _strips(kernel: Op, b: Rewriter, grid: Grid, counts: dict[str, Index]) -> _Strips | None:
    width, axes, uneven = kernel.get("strip"), grid.axes, grid.varying(grid.control)
    if width and len(axes) < 2:
        message = f"the schedule sets strip={width}, but the blocks are laid out along one axis"
        raise TileError(message, "leave strip unset", kernel.location)
    if len(uneven) == 1 and not grid.depends_on_data():
        note(kernel, f"the work grows along {uneven[0]}, so heavy tiles go first and are dealt to and fro")
        rows = tuple(axis for axis in axes if axis != uneven[0])
        height = _product(b, [counts[axis] for axis in rows])
        count = (height // ((_WAVES_IN_STRIP * PROCESSORS) // counts[uneven[0]].max(1)).max(1)).max(1)
        return _Strips(rows, uneven[0], b.index(width) if width else height.ceil_divide(count), heavy_first=True)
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
    lap = height.ceil_divide(width) - strip if strips.heavy_first else strip
    return places | _digits(row, rows) | {strips.column: _to_and_fro(lap, column, columns)}


def _digits(number: Index, counts: dict[str, Index]) -> dict[str, Index]:
    digits = {}
    for place, (axis, count) in reversed(list(enumerate(counts.items()))):
        digits[axis], number = (number % count, number // count) if place else (number, number)
    return digits
