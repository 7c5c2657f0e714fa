"""Fills in the schedule's unset fields, and refuses a set one that cannot apply. Each choice leaves a note.

tile.kernel @matmul      ->      tile.kernel @matmul [warpgroups: 2, pingpong: false, cluster: {M: 2}, persistent: true]
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, axes_of, schedule_of
from cutile.lowering.analysis.grid import Grid
from cutile.lowering.analysis.liveness import (
    EXCHANGES,
    REGISTERS,
    blocks_per_tile,
    largest_tile,
    power_of_two,
    registers_of,
)
from cutile.lowering.analysis.rings import delivery_of, ring_of, slot_bytes, sources_of
from cutile.lowering.analysis.teams import SCOPE_THREADS
from cutile.lowering.rewrite import (
    Replacement,
    Rewriter,
    check_bounds,
    enclosing,
    find,
    inner_scope,
    is_hollow,
    made_by,
    note,
    refusal,
    rewrite,
)
from cutile.lowering.target import MMA_ROWS, MOST_THREADS, SHARED_BYTES, WARPGROUP, rounded_up
from cutile.lowering.to_stage.async_accumulate import only_accumulates


def resolve_schedule(kernel: Op) -> Op:
    grid = Grid(kernel)
    paths = enclosing(kernel)
    mmas = [mma for mma in find(kernel, "stage.mma") if inner_scope(paths[mma]) == "block"]
    _choose_spread(kernel)
    _choose_producer(kernel, mmas)
    if mmas:
        _choose_consumers(kernel, mmas)
    else:
        _choose_threads(kernel)
    _choose_meetings(kernel, paths)
    _choose_cluster(kernel, grid)
    if "spread" not in kernel.attributes:
        persistent = kernel["pingpong"] or (kernel["producer"] and not grid.depends_on_data())
        kernel.attributes["spread"] = "interleaved" if persistent else "one_each"
        if persistent:
            note(kernel, "the grid is persistent, so that one tile's loads overlap the last one's epilogue")
        else:
            why = (
                "their work depends on the data" if kernel["producer"] else "blocks that share a multiprocessor overlap"
            )
            note(kernel, f"each tile has its own block, which the hardware deals out: {why}")
    kernel.attributes["persistent"] = kernel["spread"] != "one_each"
    return kernel


def _choose_spread(kernel: Op) -> None:
    """Settles what the fields that speak of persistence imply."""
    scopes = [level["scope"] for level in find(kernel, "stage.level")]
    for scope in () if is_hollow(kernel) else kernel.get("sequential", ()):
        if scope not in scopes:
            raise refusal(kernel, "sequential", f"the kernel has no level over {scope}s")
    if "block" in kernel.get("sequential", ()):
        if kernel.get("cluster") or kernel.get("blocks", 1) > 1:
            raise refusal(kernel, "sequential", "the blocks must run side by side", "leave cluster and blocks unset")
        kernel.attributes |= {"blocks": 1, "cluster": {}}
    wishes = {
        "persistent": kernel.get("persistent"),
        "spread": kernel.get("spread") and kernel["spread"] != "one_each",
        "blocks": "blocks" in kernel.attributes or None,
        "split": kernel.get("split") == "stream" or None,
        "pingpong": kernel.get("pingpong") or None,
    }
    yes, no = ([field for field, wish in wishes.items() if wish is side] for side in (True, False))
    if yes and no:
        raise refusal(kernel, no[0], f"{yes[0]}={kernel[yes[0]]!r} needs a persistent grid")
    if yes or no:
        kernel.attributes.setdefault("spread", "interleaved" if yes else "one_each")


def _choose_producer(kernel: Op, mmas: list[Op]) -> None:
    owners = [op for op in (kernel, *find(kernel, "stage.for")) if "prefetch" in op.attributes]
    for reason, holds in (
        ("prefetch is for threads that fill their own rings", owners),
        ("the instances of an inner level fill their own rings", len(find(kernel, "stage.level")) > 1),
        ("a producer has room beside at most four warpgroups", kernel.get("warpgroups", 1) > 4),
    ):
        if holds and kernel.get("producer"):
            raise refusal(kernel, "producer", reason)
        if holds:
            kernel.attributes["producer"] = False
    kernel.attributes["producer"] = bool(find(kernel, "stage.ring")) and kernel.get("producer", bool(mmas))


def _choose_meetings(kernel: Op, paths: dict[Op, tuple[Op, ...]]) -> None:
    """With no producer, a ring's depth sets how far ahead its loop looks, so it is chosen here."""
    takes = find(kernel, "stage.take")
    for take in takes:
        ring, scope = ring_of(take), inner_scope(paths[take])
        waits = kernel["producer"] or set(map(delivery_of, sources_of(take))) != {"sync"}
        ring.attributes["meeting"] = "barrier" if waits else scope
        if scope != "block":
            ring.attributes["owners"] = kernel["warpgroups"] * WARPGROUP // SCOPE_THREADS[scope]
    rings = [] if kernel["producer"] else find(kernel, "stage.ring")
    walked = {ring_of(take) for take in takes if paths[take][-1].name == "stage.for"}
    room = SHARED_BYTES // 2 // max(sum(slot_bytes(ring) for ring in rings), 1)
    for ring in rings:
        deepest = 1 if ring not in walked else 4 if ring["meeting"] == "barrier" else 2
        ring.attributes.setdefault("depth", min(max(room, 3 if room > 1 else ring["least"]), deepest))


def _choose_threads(kernel: Op) -> None:
    if kernel.get("pingpong") and not is_hollow(kernel):
        raise refusal(kernel, "pingpong", "the kernel has no product that a whole block does on the tensor cores")
    elements = largest_tile(kernel) // blocks_per_tile(kernel)
    threads = max(WARPGROUP, min(power_of_two(elements / 32), 256), min(power_of_two(elements / 64), MOST_THREADS))
    while threads > WARPGROUP and elements % (threads * 8) and elements <= threads * 32:
        threads //= 2  # or some would repeat the work of others, as a thread's share comes in whole vectors
    for level in find(kernel, "stage.level")[1:2]:
        wanted = level.get("most", MOST_THREADS) * SCOPE_THREADS[level["scope"]]
        most = MOST_THREADS if level.get("spread") == "one_each" else 2 * WARPGROUP
        threads = max(threads, min(rounded_up(wanted, WARPGROUP), most))
    threads = min(threads, 4 * WARPGROUP) if kernel["producer"] else threads
    if "warpgroups" not in kernel.attributes:
        note(kernel, f"a block has {threads} threads" + f", which share {elements} elements" * (elements > 1))
    kernel.attributes.setdefault("warpgroups", threads // WARPGROUP)
    kernel.attributes["pingpong"] = False


def _choose_consumers(kernel: Op, mmas: list[Op]) -> None:
    schedule = schedule_of(kernel)
    rows = max(mma.result.tile.sizes[mma["rows"]] for mma in mmas)
    loops = find(kernel, "stage.for")
    carried = [sum(registers_of(value.tile, 1) for value in loop.results) for loop in loops]
    alone = max(carried + [registers_of(mma.result.tile, 1) for mma in mmas])
    if schedule.pingpong:
        if schedule.warpgroups not in (None, 2) or not schedule.producer:
            raise refusal(kernel, "pingpong", "that needs a producer and two warpgroups")
    elif schedule.pingpong is None:
        free = schedule.warpgroups is None and schedule.spread != "one_each" and schedule.split in (None, 1)
        free &= kernel["producer"] and not find(kernel, "stage.scratch", *EXCHANGES)  # each team would need its own
        kernel.attributes["pingpong"] = free and alone <= 128 and len(loops) == 1 and only_accumulates(loops[0], 2)
    if kernel["pingpong"]:
        note(kernel, "two warpgroups take alternate tiles, so that each epilogue runs under the other's products")
        kernel.attributes["warpgroups"] = 2
        return
    options = [n for n in (2, 3, 4) if rows // MMA_ROWS % n == 0] or [1]
    if schedule.warpgroups is None:
        count = next((n for n in options if n == 1 or alone // n + 24 <= REGISTERS[n][0][0]), options[0])
        kernel.attributes["warpgroups"] = count
        note(kernel, f"{count} warpgroup{'s' * (count > 1)} share{'s' * (count == 1)} each tile's {rows} rows")
    elif schedule.warpgroups not in (1, *options):
        fix = f"use warpgroups={options[0]}, or a tile of {MMA_ROWS * min(schedule.warpgroups, 4)} rows"
        raise refusal(kernel, "warpgroups", f"at most four can share the tile's {rows} rows, in 64s", fix)


def _choose_cluster(kernel: Op, grid: Grid) -> None:
    asked = kernel.get("cluster")
    if asked is None:
        savings = {
            axis: sum(grid.sources[source].bytes for source in grid.shared_along(axis, 2) if grid.is_walked(source))
            for axis in grid.axes
            if axes_of(kernel)[axis].size == "large"
            and "blocks" not in kernel.attributes
            and grid.why_no_cluster(axis) is None
        }
        best = max(savings, key=savings.__getitem__, default=None)
        asked = {best: 2} if best and savings[best] else {}
    cluster = kernel.attributes["cluster"] = {axis: count for axis, count in asked.items() if count > 1}
    for axis, count in cluster.items():
        reason = grid.why_no_cluster(axis)
        if reason is None and not grid.shared_along(axis, count):
            reason = f"no operand lacks {axis}, goes by TMA, divides among {count} and stops only at its array's edge"
        if reason and is_hollow(kernel):
            kernel.attributes["cluster"] = {}
            return
        if reason:
            raise refusal(kernel, "cluster", reason, "leave cluster unset, or give {} for none")
        for source in grid.shared_along(axis, count):
            source.attributes["multicast"] = (*source.get("multicast", ()), axis)
            note(kernel, f"{count} blocks along {axis} share {Access.of(source).tensor.name} by multicast")
        _silence_spare_blocks(kernel, grid, axis)


def _silence_spare_blocks(kernel: Op, grid: Grid, axis: str) -> None:
    """A cluster at the edge has spare blocks, which run like the others on tiles past the end, but to no effect."""

    def rule(b: Rewriter, op: Op) -> Replacement:
        check_bounds(op)
        parks = op.name == "stage.store" and made_by(op.operands[1], "stage.workspace")
        if op.name not in ("stage.store", "tile.print") or parks or grid.falls_outside(op, axis):
            return None
        with b.when(b.index(grid.positions[axis]) < grid.level.operands[grid.axes.index(axis)]):
            b.block.ops.append(op)
        return []

    rewrite(kernel, rule, grid.level.body)
