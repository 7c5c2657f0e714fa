"""Where scratch buffers can lie in shared memory, and how much is then left."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import enclosing, find, together
from cutile.lowering.analysis.liveness import Liveness
from cutile.lowering.analysis.rings import least_depth, slot_bytes
from cutile.lowering.analysis.teams import teams
from cutile.lowering.target import HOPPER, WARPGROUP, alignment, footprint, rounded_up

RING_ALIGNMENT = 1024


class _Place(NamedTuple):
    start: int
    size: int
    life: range
    teams: Hashable  # if several teams have a copy each, what must be the same for their copies to line up

    def is_live_with(self, other: _Place) -> bool:
        return max(self.life.start, other.life.start) < min(self.life.stop, other.life.stop)

    def may_clash(self, other: _Place) -> bool:
        return bool(self.teams or other.teams) or self.is_live_with(other)

    def clashes(self, other: _Place) -> bool:
        """Teams that run side by side are out of step, so they can reuse only their own copies."""
        lined_up = self.teams == other.teams and (self.teams is None or self.start == other.start)
        overlap = self.start < other.start + other.size and other.start < self.start + self.size
        return overlap and (not lined_up or self.is_live_with(other))


def spare_bytes(kernel: Op) -> int:
    """What shared memory is left with every ring at its least depth. Each may need one barrier more than its slots'."""
    rings = sum(
        least_depth(ring) * slot_bytes(ring) + HOPPER.barrier_bytes * ring.get("owners", 1)
        for ring in find(kernel, "stage.ring")
    )
    return HOPPER.shared_bytes - rounded_up(place_scratch(kernel)[1], RING_ALIGNMENT) - rings


def team_counts(kernel: Op, sizes: Mapping[Op, int], ops: Iterable[Op]) -> dict[Op, int]:
    """How many teams of each op's size need buffers of their own. A producer's comes after the consumers'."""
    threads = resolved_of(kernel).warpgroups * WARPGROUP
    producer = any(find(together(roles.bodies[1].ops), "stage.scratch") for roles in find(kernel, "stage.roles"))
    return {op: max(threads // sizes[op] + (producer and sizes[op] == WARPGROUP), 1) for op in ops}


def place_scratch(kernel: Op) -> tuple[dict[Op, int], int]:
    """Offsets by first fit, and where they end."""
    buffers = find(kernel, "stage.scratch")
    if not buffers:
        return {}, 0
    paths, sizes = enclosing(kernel), teams(kernel)
    reused = {buffer.result for buffer in buffers if not buffer.get("private")}
    lives = Liveness(kernel, reused).lives if reused else {}
    counts, placed = team_counts(kernel, sizes, buffers), dict[Op, _Place]()
    for buffer in buffers:
        count, team = counts[buffer], [op for op in paths[buffer] if op.name == "stage.team"]
        size = footprint(buffer.result.buffer) * buffer.get("copies", 1) * count
        life = range(len(paths)) if buffer.get("private") else lives[buffer.result]
        new = _Place(0, size, life, (*team, sizes[buffer], size) if count > 1 or team else None)
        for old in sorted(filter(new.may_clash, placed.values()), key=lambda place: place.start):
            if new.clashes(old):
                new = new._replace(start=rounded_up(old.start + old.size, alignment(buffer.result.buffer)))
        placed[buffer] = new
    return {op: place.start for op, place in placed.items()}, max(place.start + place.size for place in placed.values())


def deepened(kernel: Op, spare: int) -> tuple[dict[Op, int], int]:
    """The depths of the rings that have none yet, if the shallowest take some spare bytes first, and what is left."""
    depths = {ring: ring["least"] for ring in find(kernel, "stage.ring") if "depth" not in ring.attributes}
    while growing := [ring for ring, depth in depths.items() if depth < ring["most"] and slot_bytes(ring) <= spare]:
        ring = min(growing, key=depths.__getitem__)
        depths[ring] += 1
        spare -= slot_bytes(ring)
    return depths, spare
