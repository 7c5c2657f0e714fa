"""Fills in the schedule's unset fields, and refuses a set one that cannot apply. Each choice leaves a note.

tile.kernel @matmul      ->      tile.kernel @matmul [warpgroups: 2, pingpong: false, cluster: {M: 2}, persistent: true]
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.stage import Access
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op, axes_of, schedule_of
from cutile.grammar.types import ValueType
from cutile.lowering.grid import Grid
from cutile.lowering.hardware import MMA_ROWS, MOST_THREADS, WARPGROUP
from cutile.lowering.passes.chain import only_accumulates
from cutile.lowering.rewrite import find, is_tile, note, within

# By the number of consumers, the registers of a consumer and a producer thread: one that only issues TMA, one that copies.
_REGISTERS = {2: ((240, 24), (216, 72)), 3: ((160, 32), (152, 56)), 4: ((112, 32), (104, 64))}
_MOST_REGISTERS = 255
_ONE_BLOCK_TILE = 16384


def choose(kernel: Op) -> Op:
    grid = Grid(kernel)
    if find(kernel, "stage.mma"):
        _choose_consumers(kernel)
    else:
        _choose_threads(kernel)
    _choose_cluster(kernel, grid)
    if "persistent" not in kernel.attributes:
        uneven = grid.depends_on_data()
        staged = kernel.attributes["persistent"] = bool(kernel["pingpong"] or (grid.sources and not uneven))
        if staged:
            note(kernel, "the grid is persistent, so that one tile's loads overlap the last one's epilogue")
        else:
            why = "their work depends on the data" if uneven else "blocks that share a multiprocessor overlap"
            note(kernel, f"each tile has its own block, which the hardware deals out: {why}")
    return kernel


def register_split(kernel: Op) -> tuple[int, int] | None:
    """What `setmaxnreg` gives each consumer and each producer thread, if the even share is too little."""
    sources = find(kernel, "stage.source")
    splits = _REGISTERS.get(kernel["warpgroups"]) if sources else None
    return splits and splits[any(source["delivery"] != "tma" for source in sources)]


def consumer_registers(kernel: Op) -> int:
    split = register_split(kernel)
    return split[0] if split else min(_MOST_REGISTERS, 65536 // (WARPGROUP * int(kernel["warpgroups"])))


def registers_of(type: ValueType, warpgroups: int) -> int:
    return type.count * type.dtype.size // (4 * WARPGROUP * warpgroups)


def largest_tile(kernel: Op) -> int:
    return max((value.tile.count for op in within(kernel) for value in op.results if is_tile(value.type)), default=1)


def blocks_per_tile(kernel: Op) -> int:
    """A tile too large for one block's registers, whose threads only meet to reduce it, is spread over a cluster."""
    if not find(kernel, "tile.reduce") or find(kernel, "stage.mma", "stage.scratch", "stage.window", "tile.print"):
        return 1
    return 1 if kernel.get("persistent") else min(16, _power_of_two(largest_tile(kernel) / _ONE_BLOCK_TILE))


def _power_of_two(least: float) -> int:
    return 1 << (math.ceil(least) - 1).bit_length()


def _refuse(kernel: Op, field: str, reason: str, fix: str) -> TileError:
    return TileError(f"the schedule sets {field}={kernel[field]}, but {reason}", fix, kernel.location)


def _choose_threads(kernel: Op) -> None:
    if kernel.get("pingpong"):
        raise _refuse(kernel, "pingpong", "the kernel has no product on the tensor cores", "leave pingpong unset")
    elements = largest_tile(kernel) // blocks_per_tile(kernel)
    threads = max(WARPGROUP, min(_power_of_two(elements / 32), 256), min(_power_of_two(elements / 64), MOST_THREADS))
    if "warpgroups" not in kernel.attributes:
        note(kernel, f"{threads} threads share a block's {elements} elements")
    kernel.attributes.setdefault("warpgroups", threads // WARPGROUP)
    kernel.attributes["pingpong"] = False


def _choose_consumers(kernel: Op) -> None:
    schedule, mmas = schedule_of(kernel), find(kernel, "stage.mma")
    rows = max(mma.result.tile.sizes[mma["rows"]] for mma in mmas)
    loops = find(kernel, "stage.for")
    sums = [value.tile for loop in loops for value in loop.results] or [mma.result.tile for mma in mmas]
    alone = sum(registers_of(type, 1) for type in sums)
    if schedule.pingpong:
        if schedule.warpgroups not in (None, 2) or schedule.persistent is False or not find(kernel, "stage.source"):
            needs = "that needs staged operands, two warpgroups and a persistent grid"
            raise _refuse(kernel, "pingpong", needs, "leave warpgroups and persistent unset")
    elif schedule.pingpong is None:
        free = schedule.warpgroups is None and schedule.persistent is not False
        kernel.attributes["pingpong"] = free and alone <= 128 and len(loops) == 1 and only_accumulates(loops[0])
    if kernel["pingpong"]:
        note(kernel, "two warpgroups take alternate tiles, so that each epilogue runs under the other's products")
        kernel.attributes["warpgroups"] = 2
        return
    options = [n for n in (2, 3, 4) if rows // MMA_ROWS % n == 0] or [1]
    if schedule.warpgroups is None:
        count = next((n for n in options if n == 1 or alone // n + 24 <= _REGISTERS[n][0][0]), options[0])
        kernel.attributes["warpgroups"] = count
        note(kernel, f"{count} warpgroup{'s' * (count > 1)} share{'s' * (count == 1)} each tile's {rows} rows")
    elif schedule.warpgroups not in (1, *options):
        fix = f"use warpgroups={options[0]}, or a tile of {MMA_ROWS * min(schedule.warpgroups, 4)} rows"
        raise _refuse(kernel, "warpgroups", f"at most four can share the tile's {rows} rows, in 64s", fix)


def _choose_cluster(kernel: Op, grid: Grid) -> None:
    asked = kernel.get("cluster")
    if asked is None:
        savings = {
            axis: sum(grid.bytes[source] for source in grid.shared_along(axis, 2) if grid.is_walked(source))
            for axis in grid.axes
            if axes_of(kernel)[axis].size == "large" and grid.why_no_cluster(axis) is None
        }
        best = max(savings, key=savings.__getitem__, default=None)
        asked = {best: 2} if best and savings[best] else {}
    cluster = kernel.attributes["cluster"] = {axis: count for axis, count in asked.items() if count > 1}
    for axis, count in cluster.items():
        reason = grid.why_no_cluster(axis)
        if reason is None and not grid.shared_along(axis, count):
            reason = f"no operand that TMA delivers is the same along {axis} and divides among {count} blocks"
        if reason:
            raise _refuse(kernel, "cluster", reason, "leave cluster unset, or give {} for none")
        for source in grid.shared_along(axis, count):
            source.attributes["multicast"] = (*source.get("multicast", ()), axis)
            note(kernel, f"{count} blocks along {axis} share {Access.of(source).tensor.name} by multicast")
