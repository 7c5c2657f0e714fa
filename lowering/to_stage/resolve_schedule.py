"""Chooses what the schedule leaves unset, and refuses a set field that cannot apply. Each choice leaves a note.

    tile.kernel @matmul [depth: 3]
    ->  tile.kernel @matmul [depth: 3, resolved: stage.schedule<warpgroups: 2, producer: true, cluster: [M: 2], ...>]

Rings learn how their fills and reads meet, and sources which blocks share them.
"""

from __future__ import annotations

import itertools
import math

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32
from cutile.grammar.nodes import Op, axes_of, schedule_of
from cutile.grammar.schedule import ResolvedSchedule, Split, Spread
from cutile.grammar.types import TensorType
from cutile.lowering.analysis.grid import Grid, fixed_blocks
from cutile.lowering.analysis.ir import enclosing, find, find_with, inner_scope, is_hollow, made_by
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, held_across_reductions, largest_tile
from cutile.lowering.analysis.products import is_crowded, only_accumulates
from cutile.lowering.analysis.rings import delivery_of, ring_of, sources_of
from cutile.lowering.analysis.teams import SCOPE_THREADS, partition
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.diagnostics import note, refusal
from cutile.lowering.spare_tiles import silence
from cutile.lowering.target import HOPPER, WARP, WARPGROUP, rounded_up

_ONE_BLOCK_TILE = 16384  # the most elements that are reduced without a cluster
_PINGPONG_REGISTERS = 128
_MOST_PACKED_GROUPS = 256
_MOST_HELD = 112  # of 128 registers. Some of what is counted is put off until after the reduction.


def resolve_schedule(kernel: Op) -> Op:
    grid, paths, liveness = Grid(kernel), enclosing(kernel), Liveness(kernel)
    mmas = [mma for mma in find(kernel, "stage.mma") if inner_scope(paths[mma]) == "block"]
    spread, producer = _asked_spread(kernel), _choose_producer(kernel, bool(mmas))
    held = held_across_reductions(kernel, liveness)
    span = _blocks_per_tile(kernel, spread, held)
    if mmas:
        pressure = max(liveness.pressure(mma, WARPGROUP) for mma in mmas)
        pingpong = _choose_pingpong(kernel, producer, spread, pressure)
        warpgroups = 2 if pingpong else _choose_consumers(kernel, mmas, pressure)
    else:
        pingpong, warpgroups = False, _choose_warpgroups(kernel, producer, largest_tile(kernel) // span, held // span)
    _choose_meetings(kernel, producer, warpgroups)
    if (run := grid.run) and producer and spread in (None, "interleaved") and _pack_runs(kernel, grid, run):
        _silence_spare_blocks(kernel, grid := Grid(kernel), run["axis"])
    cluster = _choose_cluster(kernel, grid)
    spread = spread or _choose_spread(kernel, grid, producer, pingpong)
    heavy = _heavy_axis(kernel, grid)
    strip = 1 if heavy else _choose_strip(kernel, grid, cluster)
    resident = _resident(kernel, producer, warpgroups, span, held)
    kernel.attributes["resolved"] = ResolvedSchedule(
        warpgroups, producer, pingpong, tuple(cluster.items()), spread, strip, heavy, span, resident
    )
    return kernel


def _split(kernel: Op) -> Split | None:
    return next((share["split"] for share in find(kernel, "stage.share")), None)


def _asked_spread(kernel: Op) -> Spread | None:
    """What the fields that speak of persistence imply."""
    scopes = [level["scope"] for level in find(kernel, "stage.level")]
    for scope in () if is_hollow(kernel) else kernel.get("sequential", ()):
        if scope not in scopes:
            raise refusal(kernel, "sequential", f"the kernel has no level over {scope}s")
    if "block" in kernel.get("sequential", ()) and (kernel.get("cluster") or kernel.get("blocks", 1) > 1):
        raise refusal(kernel, "sequential", "the blocks must run side by side", "leave cluster and blocks unset")
    given = kernel.attributes | {"split": _split(kernel), "blocks": fixed_blocks(kernel)}
    wishes = {
        "persistent": given.get("persistent"),
        "spread": given.get("spread") and given["spread"] != "one_each",
        "blocks": given["blocks"] and True,
        "split": given["split"] == "stream" or None,
        "pingpong": given.get("pingpong") or None,
    }
    yes, no = ([field for field, wish in wishes.items() if wish is side] for side in (True, False))
    if yes and no:
        raise refusal(kernel, no[0], f"{yes[0]}={given[yes[0]]!r} needs a persistent grid")
    return schedule_of(kernel).spread or ("interleaved" if yes else "one_each" if no else None)


def _pack_runs(kernel: Op, grid: Grid, run: Op) -> bool:
    """Drops the branch that skips a level's idle positions, if the tiles of its runs are alike and can be packed."""
    guard = grid.level.body.ops[-1]
    if guard.name != "tile.if" or _split(kernel) or run.results[1].dtype is not I32:
        return False
    if any(made_by(x, "stage.load") for x in ancestry(grid.work)):
        return False
    if axes_of(kernel)[run.operands[0].tensor.axes[0]].greatest > _MOST_PACKED_GROUPS:
        return False
    note(kernel, f"each warp adds up the tiles of the runs of {run['axis']}, so that blocks get equal shares")
    grid.level.body.ops[-1:], run.attributes["packed"] = guard.body.ops, True
    return True


def _choose_spread(kernel: Op, grid: Grid, producer: bool, pingpong: bool) -> Spread:
    """Work that depends on the data is still dealt evenly if it is the same all over each matrix of tiles."""
    matrix = [axis for axis in grid.axes[-2:] if grid.reused_bytes(axis) and axis not in grid.varying(grid.control)]
    if pingpong or (producer and (len(matrix) == 2 or not grid.depends_on_data())):
        note(kernel, "the grid is persistent, so that one tile's loads overlap the last one's epilogue")
        return "interleaved"
    why = "their work depends on the data" if producer else "blocks that share a multiprocessor overlap"
    note(kernel, f"each tile has its own block, which the hardware deals out: {why}")
    return "one_each"


def _choose_producer(kernel: Op, has_products: bool) -> bool:
    owners = [kernel, *find(kernel, "stage.for")]
    for owner, field in itertools.product([] if is_hollow(kernel) else owners, ("depth", "prefetch", "producer")):
        if owner.get(field) and not find(owner, "stage.take"):
            raise refusal(kernel, field, "no operand here can pass through a ring", at=owner)
    for x in () if kernel.get("rings", True) else kernel.body.arguments:
        if isinstance(x.type, TensorType) and x.type.access == "read" and x.type.delivery not in (None, "sync"):
            raise refusal(kernel, "rings", f"{x.name} asks for a delivery by {x.type.delivery}, which fills a ring")
    obstacles = {
        "prefetch is for threads that fill their own rings": any("prefetch" in op.attributes for op in owners),
        "the instances of an inner level fill their own rings": len(find(kernel, "stage.level")) > 1,
        "a producer has room beside at most four warpgroups": kernel.get("warpgroups", 1) > 4,
    }
    reason = next((reason for reason, holds in obstacles.items() if holds), None)
    if reason and kernel.get("producer"):
        raise refusal(kernel, "producer", reason)
    return not reason and bool(find(kernel, "stage.ring") and kernel.get("producer", has_products))


def _choose_meetings(kernel: Op, producer: bool, warpgroups: int) -> None:
    paths = enclosing(kernel)
    for take in find(kernel, "stage.take"):
        ring, scope = ring_of(take), inner_scope(paths[take])
        waits = producer or set(map(delivery_of, sources_of(take))) != {"sync"}
        ring.attributes["meeting"] = "barrier" if waits else scope
        if scope != "block":
            ring.attributes["owners"] = warpgroups * WARPGROUP // SCOPE_THREADS[scope]


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def _blocks_per_tile(kernel: Op, spread: Spread | None, held: int) -> int:
    """A tile too large for one block's registers, whose threads only meet to reduce it, is spread over a cluster."""
    busy = find(kernel, "stage.mma", "stage.ring", "stage.scratch", "stage.share", "tile.print")
    plain = len(find(kernel, "stage.level")) == 1 and spread in (None, "one_each")
    if busy or find_with(kernel, "crosses_threads") or not plain or not find(kernel, "tile.reduce"):
        return 1
    return min(HOPPER.cluster_blocks, _power_of_two(max(largest_tile(kernel), held / 2) / _ONE_BLOCK_TILE))


def _resident(kernel: Op, producer: bool, warpgroups: int, span: int, held: int) -> int:
    """How many blocks to leave room for on a multiprocessor, at 128 registers a thread if their tiles are small."""
    threads = warpgroups * WARPGROUP
    walked = any(find(loop, "stage.take") for loop in find(kernel, "stage.for"))
    if walked or producer or find(kernel, "stage.mma") or largest_tile(kernel) > 64 * threads * span:
        return 1
    sharers = math.gcd(threads * span, max(largest_tile(kernel) // 8, WARP))  # as a thread's share comes in vectors
    holds_much = held > 2 * largest_tile(kernel) and held > _MOST_HELD * sharers
    return max(HOPPER.processor_registers // (256 if holds_much else 128) // threads, 1)


def _choose_warpgroups(kernel: Op, producer: bool, elements: int, held: int) -> int:
    """For a kernel with no product, whose threads share a tile of so many elements."""
    if kernel.get("pingpong") and not is_hollow(kernel):
        raise refusal(kernel, "pingpong", "the kernel has no product that a whole block does on the tensor cores")
    if asked := schedule_of(kernel).warpgroups:
        return asked
    most = HOPPER.block_threads
    threads = max(
        WARPGROUP,
        min(_power_of_two(elements / 32), 256),
        min(_power_of_two(max(elements / 64, held / _MOST_HELD)), most),
    )
    while threads > WARPGROUP and elements % (threads * 8) and elements <= threads * 32:
        threads //= 2  # or some would repeat the work of others, as a thread's share comes in whole vectors
    for level in find(kernel, "stage.level")[1:2]:
        wanted = rounded_up(level.get("most", most) * SCOPE_THREADS[level["scope"]], WARPGROUP)
        threads = max(threads, min(wanted, most if level.get("spread") == "one_each" else 2 * WARPGROUP))
    threads = min(threads, 4 * WARPGROUP) if producer else threads
    note(kernel, f"a block has {threads} threads" + f", which share {elements} elements" * (elements > 1))
    return threads // WARPGROUP


def _choose_pingpong(kernel: Op, producer: bool, spread: Spread | None, pressure: int) -> bool:
    schedule, loops = schedule_of(kernel), find(kernel, "stage.for")
    if schedule.pingpong and (schedule.warpgroups not in (None, 2) or not producer):
        raise refusal(kernel, "pingpong", "that needs a producer and two warpgroups")
    free = producer and schedule.warpgroups is None and spread != "one_each" and not _split(kernel)
    free &= not find(kernel, "stage.scratch") and not find_with(
        kernel, "crosses_threads"
    )  # each team would need its own
    pays = pressure <= _PINGPONG_REGISTERS and len(loops) == 1 and only_accumulates(loops[0])
    if chosen := free and pays if schedule.pingpong is None else schedule.pingpong:
        note(kernel, "two warpgroups take alternate tiles, so that each epilogue runs under the other's products")
    return chosen


def _choose_consumers(kernel: Op, mmas: list[Op], pressure: int) -> int:
    """The fewest warpgroups that can share the products' rows, or else columns, and have registers for their tiles."""
    rows, asked = max(mma.result.tile.sizes[mma["rows"]] for mma in mmas), schedule_of(kernel).warpgroups
    budgets = {n: splits[0][0] for n, splits in HOPPER.register_splits.items() if rows // HOPPER.mma_rows % n == 0}
    usual, largest = min(budgets, default=1), max(mmas, key=lambda mma: mma.result.tile.count)
    by_columns = not budgets and partition(largest, 2) == (1, 2)
    if by_columns and (asked == 2 or (asked is None and pressure + SPARE_REGISTERS > HOPPER.thread_registers)):
        note(kernel, f"2 warpgroups share each tile's {largest.result.tile.sizes[largest['columns']]} columns")
        return 2
    if asked is None:
        count = next((n for n, budget in budgets.items() if pressure // n + SPARE_REGISTERS <= budget), usual)
        note(kernel, f"{count} warpgroup{'s' * (count > 1)} share{'s' * (count == 1)} each tile's {rows} rows")
        return count
    if asked not in (1, *budgets):
        fix = f"use warpgroups={usual}, or a tile of {HOPPER.mma_rows * min(asked, 4)} rows"
        raise refusal(kernel, "warpgroups", f"at most four can share the tile's {rows} rows, in 64s", fix)
    return asked


def _choose_cluster(kernel: Op, grid: Grid) -> dict[str, int]:
    asked = kernel.get("cluster")
    if asked is None:
        savings = {
            axis: sum(
                grid.sources[source].bytes for source in grid.shared_along(axis, {axis: 2}) if grid.is_walked(source)
            )
            for axis in grid.axes
            if axes_of(kernel)[axis].size == "large" and not fixed_blocks(kernel) and not grid.why_no_cluster(axis)
        }
        best = max(savings, key=savings.__getitem__, default=None)
        is_reused = any(is_crowded(loop.body.ops) for loop in find(kernel, "stage.for"))  # so the L2 has little to do
        asked = {best: 2} if best and savings[best] and not is_reused else {}
    cluster = {axis: count for axis, count in asked.items() if count > 1}
    for axis, count in cluster.items():
        reason = grid.why_no_cluster(axis)
        if reason is None and not grid.shared_along(axis, cluster):
            reason = f"no operand lacks {axis}, goes by TMA and divides among {count}"
        if reason and is_hollow(kernel):
            return {}
        if reason:
            raise refusal(kernel, "cluster", reason, "leave cluster unset, or give {} for none")
        for source in grid.shared_along(axis, cluster):
            source.attributes["multicast"] = (*source.get("multicast", ()), axis)
            note(kernel, f"{count} blocks along {axis} share {Access.of(source).tensor.name} by multicast")
        if not grid.packed or axis != grid.packed["axis"]:
            _silence_spare_blocks(kernel, grid, axis)
    return cluster


def _silence_spare_blocks(kernel: Op, grid: Grid, axis: str) -> None:
    """A cluster at the edge has spare blocks, which run like the others on tiles past the end, but to no effect."""
    place, end = grid.positions[axis], grid.level.operands[grid.axes.index(axis)]
    if grid.packed and axis == grid.packed["axis"]:
        _, place, end = grid.packed.results
    harmless = [op for op in find(grid.level, "stage.store") if grid.falls_outside(op, axis)]
    silence(kernel, grid.level.body, lambda b: b.index(place) < end, harmless)


def _heavy_axis(kernel: Op, grid: Grid) -> tuple[str, bool] | None:
    """The one axis along which the work is known to change, if the schedule leaves the order of tiles free."""
    uneven = [axis for axis in grid.axes if grid.trend(axis)]
    free = not kernel.attributes.keys() & {"strip", "reverse"} and _split(kernel) != "stream"
    if len(uneven) != 1 or not free or grid.depends_on_data():
        return None
    note(kernel, f"the work changes along {uneven[0]}, so heavy tiles go first and are dealt to and fro")
    return uneven[0], grid.trend(uneven[0]) > 0


def _choose_strip(kernel: Op, grid: Grid, cluster: dict[str, int]) -> int:
    if asked := schedule_of(kernel).strip:
        if len(grid.axes) < 2:
            raise refusal(kernel, "strip", "the blocks are laid out along fewer than two axes")
        return asked
    reused = [grid.reused_bytes(axis) for axis in grid.axes[-2:]]
    if len(reused) < 2 or not all(reused):
        return 1
    tiles = 1 << max(round(math.log2(HOPPER.processors * reused[0] / reused[1]) / 2), 0)
    width = max(tiles // cluster.get(grid.axes[-2], 1), 1)
    note(kernel, f"tiles go in strips of {width} along {grid.axes[-2]}, so that a wave of them loads the least")
    return width
