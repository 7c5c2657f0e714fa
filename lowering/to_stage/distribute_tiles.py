"""Deals the level's tiles to clusters of blocks, in an order that keeps operands in the L2 and the work even.

stage.level (ms, ns) { ^each(m, n): ... }
->  stage.launch (min(tiles, processors)) { stage.for (0, my share) { m, n = the place of my next tile; ... } }
"""

from __future__ import annotations

import math
from collections.abc import Callable

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op, Value, resolved_of
from cutile.lowering.analysis.grid import Grid, fixed_blocks
from cutile.lowering.analysis.ir import enclosing, find
from cutile.lowering.analysis.teams import SCOPE_THREADS, scope_threads
from cutile.lowering.diagnostics import note, refusal
from cutile.lowering.positions import rank_along
from cutile.lowering.rewrite import Index, Places, Replacement, Rewriter, digits, product, rewrite
from cutile.lowering.target import HOPPER, WARP, WARPGROUP
from cutile.lowering.to_stage.rasterization import Order, to_and_fro
from cutile.lowering.to_stage.runs import Packing, Stretch, searched
from cutile.lowering.to_stage.stream_k import (
    LEAST_STEPS,
    TILE_STEPS,
    Steps,
    even_stretch,
    idle_steps,
    own_steps,
    surveyed_stretch,
)

# From a walk's steps, a part's first step, its stop and its number, how many parts there are, and the slot of part 0.
PartOf = Callable[[Index], list[Index]]
# What gives the results of the ops that depend on how tiles are dealt, by their names.
Answers = dict[str, Callable[[Op], list[Index]]]


def distribute_tiles(kernel: Op) -> Op:
    _deal_inner_levels(kernel)
    return _Blocks(kernel).launch()


def _deal(b: Rewriter, spread: str, total: Index, workers: Index, me: Index, run: Callable[[Index], None]) -> None:
    """Has a worker run its tiles, of so many in all."""
    if spread == "one_each":
        with b.when(me < total):
            run(me)
    elif spread == "contiguous":
        each = total.ceil_divide(workers)
        b.loop(me * each, (me * each + each).min(total), [], lambda tile: run(tile.named("tile")))
    else:
        b.loop(0, (total - me).max(0).ceil_divide(workers), [], lambda wave: run(wave.named("wave") * workers + me))


def _run_at(b: Rewriter, level: Op, places: Places) -> None:
    """Moves the level's ops here, which can be done only once."""
    pairs = zip(level["axes"], level.body.arguments, strict=True)
    placed = {position: places[axis].named(position.name).value for axis, position in pairs}
    for op in level.body.walk():
        op.operands = [placed.get(operand, operand) for operand in op.operands]
    b.block.ops += level.body.ops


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
        total, me = product(b, counts), b.position(scope) % workers

        def run(tile: Index) -> None:
            _run_at(b, level, digits(tile.named("tile"), counts))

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
        self.kernel, self.grid, self.resolved = kernel, Grid(kernel), resolved_of(kernel)
        self.cluster = dict(self.resolved.cluster)
        self.blocks = self.resolved.span * math.prod(self.cluster.values())
        self.steps = next((Steps(self.grid, share) for share in find(kernel, "stage.share")), None)
        self.split = self.steps.share["split"] if self.steps else 1
        self.rings, self.spaces = find(kernel, "stage.ring"), find(kernel, "stage.workspace")
        kernel.body.ops = [op for op in kernel.body.ops if op not in (self.grid.level, *self.rings, *self.spaces)]
        b = self.b = Rewriter.of(kernel)
        b.location = self.grid.level.location
        pairs = zip(self.grid.axes, self.grid.level.operands, strict=True)
        whole = self.cluster | ({self.grid.packed["axis"]: 1} if self.grid.packed else {})  # each run may leave a spare
        self.counts = {axis: b.index(count).ceil_divide(whole.get(axis, 1)) for axis, count in pairs}
        self.tiles = product(b, self.counts).named("tiles")
        self.order = Order(kernel, b, self.counts)

    def room(self) -> Index:
        """How many clusters run at once."""
        kernel, b = self.kernel, self.b
        if blocks := fixed_blocks(kernel):
            if blocks % self.blocks:
                raise refusal(kernel, "blocks", f"a cluster has {self.blocks}", f"use a multiple of {self.blocks}")
            return b.index(blocks // self.blocks)
        return (b.index(b.value("stage.processors")) * self.resolved.resident // self.blocks).max(1)

    def launch(self) -> Op:
        kernel, b, device = self.kernel, self.b, Block(ops=list(self.rings))
        steps = self.steps
        if self.grid.packed:
            clusters, slots = self.deal_runs(device, self.grid.packed), b.index(0)
        else:
            clusters, slots = self.stream(device, steps) if steps and self.split == "stream" else self.deal(device)
        for space in self.spaces:
            space.operands = [(slots * self.blocks).named("slots").value]
            b.block.ops.append(space)
        if self.resolved.span > 1:
            note(kernel, f"each tile is spread over the registers of a cluster of {self.resolved.span} blocks")
        threads = self.resolved.warpgroups * WARPGROUP
        b.op(
            "stage.launch",
            clusters.named("clusters").value,
            bodies=[device],
            warps=(threads + WARPGROUP * self.resolved.producer) // WARP,
            cluster=self.blocks,
            team=WARPGROUP if self.resolved.pingpong else threads * self.resolved.span,
            resident=self.resolved.resident,
        )
        return kernel

    def ways(self) -> Index:
        """Into how many parts each tile's walk is split."""
        if self.steps is None or self.split != "fill":
            return self.b.index(self.split)
        ways = self.room() // self.tiles.max(1)
        if self.steps.is_even:
            ways = ways.min(self.steps.at(self.b, {}) // LEAST_STEPS).narrowed()
        return ways.max(1).named("ways")

    def deal(self, device: Block) -> tuple[Index, Index]:
        """Deals out whole tiles, or equal parts of them. Returns the clusters, and the workspace slots."""
        b, ways = self.b, self.ways()
        total = self.tiles * ways
        clusters = total.min(self.room()) if self.resolved.persistent else total

        def run(unit: Index) -> None:
            def part_of(steps: Index) -> list[Index]:
                each, part = steps.ceil_divide(ways).max(LEAST_STEPS if self.split == "fill" else 1), unit % ways
                return [part * each, (part * each + each).min(steps), part, steps.ceil_divide(each).max(1), unit - part]

            self.run(self.order.places((unit // ways).named("tile"), self.counts), self.sharing(part_of))

        with b.inside(device):
            me = b.position("cluster")
            if not self.resolved.persistent:
                run(me)
            elif self.order.has_trend and self.resolved.spread == "interleaved":
                waves = (total // clusters).named("waves")
                share = waves + (to_and_fro(waves, me, clusters) < total - waves * clusters).where(1, 0)
                b.loop(0, share, [], lambda wave: run(wave.named("wave") * clusters + to_and_fro(wave, me, clusters)))
            else:
                _deal(b, self.resolved.spread, total, clusters, me, run)
        return clusters, (ways > 1).where(total, 0)

    def deal_runs(self, device: Block, run: Op) -> Index:
        """Packs the tiles of the runs. Those in which some warpgroup has no rows are light."""
        b, axis, clusters, resolved = self.b, run["axis"], self.tiles.min(self.room()), self.resolved
        by_rows = not resolved.pingpong and run["size"] == resolved.warpgroups * HOPPER.mma_rows
        rows, few = run["size"] * self.cluster.get(axis, 1), run["size"] - HOPPER.mma_rows if by_rows else 0
        across = product(b, {other: count for other, count in self.counts.items() if other != axis})

        def each(stretch: Stretch) -> None:
            counts = self.counts | {axis: stretch.stretches}
            places = Order(self.kernel, b, counts).places(stretch.number, counts)
            rank = rank_along(b, self.cluster, axis) if axis in self.cluster else 0
            start = stretch.start + places[axis] * rows + rank * run["size"]
            self.run(places, {"stage.run": lambda op: [stretch.group, start, stretch.end]})

        with b.inside(device):
            Packing(b, run, rows, few, across).deal(b.position("cluster"), clusters, each)
        return clusters

    def stream(self, device: Block, steps: Steps) -> tuple[Index, Index]:
        """Gives each cluster an equal stretch of all the tiles' steps.

        The next tile that is cut starts at least a cluster later, so parts can wait from twice the first's position on.
        """
        b = self.b
        if steps.is_even:
            each, room = steps.at(b, {}).max(1).widened(), self.room()
            share = (self.tiles * each).ceil_divide(room).max(1)
            idle = idle_steps(each, share)
            each += idle
            total = self.tiles * each
            clusters = (idle > 0).where(room, total.ceil_divide(share).narrowed())  # more would end no sooner
            with b.inside(device):
                stretch = even_stretch(each, total, clusters)
        elif steps.is_plain:
            note(self.kernel, "the steps differ from tile to tile, so each warp first adds them up to find its stretch")
            idle, clusters = b.index(TILE_STEPS), (self.tiles > 0).where(self.room(), 0)
            with b.inside(device):
                stretch = surveyed_stretch(b, steps, self.order, clusters)
        else:
            reason = "the walk's steps come from tiles or from runs, so no block can count those of the others"
            raise refusal(
                self.kernel, "split", reason, "work its bounds out from scalars alone, or use split='fill'", steps.share
            )

        def run(tile: Index, before: Value) -> list[Value]:
            places = self.order.places(tile.named("tile"), self.counts)
            after = steps.at(b, places).max(1) + before

            def part_of(count: Index) -> list[Index]:
                first, last = stretch.taker(b.index(before)), stretch.taker(after - 1)
                own = (start - before).max(0), (stop - before).min(count)
                return [*own, b.position("cluster") - first, last - first + 1, first * 2]

            self.run(places, self.sharing(part_of))
            return [(after + idle).value]

        with b.inside(device):
            start, stop = own_steps(stretch.total, stretch.clusters)
            b.loop(stretch.first, stretch.end, [stretch.before.named("steps_before").value], run)
        return clusters, clusters * 2

    def sharing(self, part_of: PartOf) -> Answers:
        b = self.b

        def share(op: Op) -> list[Index]:
            *numbers, slot = part_of(b.index(op.operands[0]))
            return [
                *numbers,
                slot * self.blocks + (b.position("block") if self.blocks > 1 else 0),
                b.index(self.blocks),
            ]

        return {"stage.share": share, "stage.run": lambda op: searched(b, op)}

    def run(self, places: Places, answers: Answers) -> None:
        b, cluster = self.b, self.cluster
        own = {axis: places[axis] * size + rank_along(b, cluster, axis) for axis, size in cluster.items()}
        with b.inside(Block()) as body:
            _run_at(b, self.grid.level, places | own)

        def rule(inner: Rewriter, op: Op) -> Replacement:
            if op.name not in answers:
                return None
            with b.inside(inner.block):
                pairs = zip(answers[op.name](op), op.results, strict=True)
                return [b.cast(number.value, result.dtype) for number, result in pairs]

        rewrite(self.kernel, rule, body)
        b.block.ops += body.ops
