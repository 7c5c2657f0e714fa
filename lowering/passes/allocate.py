"""Gives each ring its depth and each scratch buffer its place, or says what does not fit in shared memory.

    ring = stage.ring [least: 2, most: 8]; s = stage.scratch
    ->  ring = stage.ring [depth: 4, ...]; s = hopper.shared [offset: 0]

Scratch buffers come first, and share memory where their lives do not overlap. Rings deepen into what is left.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Op
from cutile.lowering.hardware import BARRIER_BYTES, SHARED_BYTES, WARPGROUP, alignment, footprint, rounded_up
from cutile.lowering.rewrite import Replacement, Rewriter, enclosing, find, note, rewrite, together, users, within
from cutile.lowering.slots import least_depth, slot_bytes
from cutile.lowering.teams import team_number, teams

RING_ALIGNMENT = 1024


class _Place(NamedTuple):
    start: int
    size: int
    life: range
    teams: Hashable  # if several teams have a copy each, what must be the same for their copies to line up

    def clashes(self, other: _Place) -> bool:
        """Teams that run side by side are out of step, so they can reuse only their own copies."""
        lined_up = self.teams == other.teams and (self.teams is None or self.start == other.start)
        at_once = max(self.life.start, other.life.start) < min(self.life.stop, other.life.stop)
        overlap = self.start < other.start + other.size and other.start < self.start + self.size
        return overlap and (at_once or not lined_up)


def allocate(kernel: Op) -> Op:
    rings, (offsets, end) = find(kernel, "stage.ring"), _place_scratch(kernel)
    spare, sizes = spare_bytes(kernel), teams(kernel)
    if spare < 0:
        raise _too_large(kernel, end, -spare)
    growing = [ring for ring in rings if "depth" not in ring.attributes]
    for ring in rings:
        ring.attributes["depth"] = least_depth(ring)
    while growing := [ring for ring in growing if ring["depth"] < ring["most"] and slot_bytes(ring) <= spare]:
        ring = min(growing, key=lambda ring: ring["depth"])
        ring.attributes["depth"] += 1
        spare -= slot_bytes(ring)
    for ring in rings:
        note(kernel, f"the ring of {ring.result.name} has {ring['depth']} slots of {slot_bytes(ring):,} bytes")
    find(kernel, "stage.launch")[0].attributes["shared"] = end

    needless, counts = _first_sync(kernel), {op: _team_count(kernel, sizes[op]) for op in offsets}
    spans_blocks = needless is not None and sizes[needless] > kernel["warpgroups"] * WARPGROUP

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op is needless:  # but no block may write to another before that has started
            return b.op("hopper.sync", of="cluster", relaxed=True).results if spans_blocks else []
        if op.name != "stage.scratch":
            return None
        copies, count = op.get("copies", 1), counts[op]
        buffer = b.value("hopper.shared", type=op.result.type, offset=offsets[op], copies=copies * count)
        return buffer if count == 1 else b.value("stage.slot", buffer, (team_number(b, sizes[op]) * copies).value)

    return rewrite(kernel, rule)


def _first_sync(kernel: Op) -> Op | None:
    """The sync that waits for the last readers of the first scratch buffer's memory, if it can have had none."""
    first, (launch,) = next(iter(find(kernel, "stage.scratch")), None), find(kernel, "stage.launch")
    if first is None or first not in launch.body.ops:
        return None
    following = launch.body.ops[launch.body.ops.index(first) + 1]
    return following if following.name == "stage.sync" else None


def spare_bytes(kernel: Op) -> int:
    """What shared memory is left with every ring at its least depth. Each may need one barrier more than its slots'."""
    rings = sum(
        least_depth(ring) * slot_bytes(ring) + BARRIER_BYTES * ring.get("owners", 1)
        for ring in find(kernel, "stage.ring")
    )
    return SHARED_BYTES - rounded_up(_place_scratch(kernel)[1], RING_ALIGNMENT) - rings


def _team_count(kernel: Op, team: int) -> int:
    """How many teams of that size need buffers of their own. A producer's comes after the consumers'."""
    threads = kernel["warpgroups"] * WARPGROUP
    if any(find(together(roles.bodies[1].ops), "stage.scratch") for roles in find(kernel, "stage.roles")):
        threads += WARPGROUP * (team == WARPGROUP)
    return max(int(threads) // team, 1)


def _place_scratch(kernel: Op) -> tuple[dict[Op, int], int]:
    """Offsets by first fit, and where they end."""
    buffers = find(kernel, "stage.scratch")
    if not buffers:
        return {}, 0
    times = {op: time for time, op in enumerate(within(kernel))}
    paths, uses, sizes = enclosing(kernel), users(kernel), teams(kernel)
    placed: dict[Op, _Place] = {}
    for buffer in buffers:
        outermost = [(*paths[use], use)[len(paths[buffer])] for use in uses[buffer.result]]
        last = max(times[inner] for op in outermost for inner in within(op))
        count, team = _team_count(kernel, sizes[buffer]), [op for op in paths[buffer] if op.name == "stage.team"]
        size = footprint(buffer.result.buffer) * buffer.get("copies", 1) * count
        life = range(len(times)) if buffer.get("private") else range(times[buffer], last + 1)
        new = _Place(0, size, life, (*team, sizes[buffer], size) if count > 1 or team else None)
        for old in sorted(placed.values(), key=lambda place: place.start):
            if new.clashes(old):
                new = new._replace(start=rounded_up(old.start + old.size, alignment(buffer.result.buffer)))
        placed[buffer] = new
    return {op: place.start for op, place in placed.items()}, max(place.start + place.size for place in placed.values())


def _too_large(kernel: Op, scratch: int, excess: int) -> TileError:
    rings = find(kernel, "stage.ring")
    items = [f"{least_depth(ring)} slots of {slot_bytes(ring):,} for {ring.result.name}" for ring in rings]
    items += [f"{scratch:,} of scratch"] if scratch else []
    needed = SHARED_BYTES + excess
    message = f"this needs {needed:,} bytes of shared memory and a block has {SHARED_BYTES:,}: {', '.join(items)}"

    def saved(depth: int) -> int:
        return sum(max(least_depth(ring) - depth, 0) * slot_bytes(ring) for ring in rings)

    depth = next((n for n in range(max(map(least_depth, rings), default=0), 0, -1) if saved(n) >= excess), None)
    sizes = {ring: least_depth(ring) * slot_bytes(ring) for ring in rings}
    sizes |= {buffer: buffer.result.buffer.bytes for buffer in find(kernel, "stage.scratch")}
    largest = max(sizes, key=sizes.__getitem__)
    fixes = [f"depth={depth}"] * bool(depth) + ["pingpong=False"] * bool(scratch and kernel["pingpong"])
    return TileError(message, f"use {', or '.join([*fixes, 'smaller tiles'])}", largest.location)
