"""Rings, turns and a team's meetings at the `stage` level. They run on the mbarriers that they will become."""

from __future__ import annotations

from typing import Any

from cutile.grammar.nodes import Op
from cutile.lowering.hardware import WARPGROUP, footprint
from cutile.simulator.device import places
from cutile.simulator.device.barriers import Barrier, Meeting
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.signals import Cursor, arrive, meet_cluster
from cutile.simulator.device.tensors import Reach
from cutile.simulator.device.warps import WARPS_IN_GROUP, Warp, on_device, part_of
from cutile.simulator.interpreter import Interpreter, Results, Running, handles


class _Ring:
    """A block's ring. Until allocation it has its least depth, at which it is likeliest to go wrong."""

    def __init__(self, warp: Warp, op: Op) -> None:
        name, self.depth = op.result.name or "ring", max(op.get("depth", op["least"]), 1)
        readers = -(-warp.launch["team"] // WARPGROUP)
        self.full = [Barrier(warp.block, f"{name}_full[{slot}]", 1) for slot in range(self.depth)]
        self.empty = [Barrier(warp.block, f"{name}_empty[{slot}]", readers) for slot in range(self.depth)]
        self.buffers = [
            Buffer(f"buffer {i} of {name}", type, 0, self.depth, (op, i), self.depth * footprint(type))
            for i, type in enumerate(op["buffers"])
        ]
        self.cursors: dict[tuple[Warp, str], Cursor] = {}

    @staticmethod
    def of(warp: Warp, op: Op) -> _Ring:
        return part_of(warp.block, op, lambda: _Ring(warp, op))

    def advance(self, warp: Warp, cursor: str, count: int = 1) -> tuple[int, int]:
        return self.cursors.setdefault((warp, cursor), Cursor(self.depth, int(cursor == "write"))).advance(count)


@handles("stage.ring")
def _ring(interpreter: Interpreter, op: Op) -> Results:
    return [op]


@handles("stage.source")
def _source(interpreter: Interpreter, op: Op, *operands: Any) -> Results:
    return [(op, operands)]


@on_device("stage.put")
def _put(warp: Warp, op: Op, handle: Op, *sources: tuple[Op, Results]) -> Running:
    """The team's first warp fills the slot as TMA would, whatever the delivery, and for its own block alone."""
    if warp.in_team == 0:
        ring = _Ring.of(warp, handle)
        slot, parity = ring.advance(warp, "write")
        yield from ring.empty[slot].wait(warp, parity)
        arrive(warp, ring.full[slot], bytes=sum(buffer.type.bytes for buffer in ring.buffers))
        for buffer, (source, operands) in zip(ring.buffers, sources, strict=False):
            values = Reach.of(source, operands, buffer.type.shape).load(buffer.type.dtype)
            ring.full[slot].fill(warp, buffer.at(slot), places.whole(buffer.type), values)
    return ()


@on_device("stage.acquire")
def _acquire(warp: Warp, op: Op, handle: Op) -> Running:
    ring = _Ring.of(warp, handle)
    slot, parity = ring.advance(warp, "read")
    yield from ring.full[slot].wait(warp, parity)
    return [buffer.at(slot) for buffer in ring.buffers]


@on_device("stage.take")
def _take(warp: Warp, op: Op, handle: Op, *sources: tuple[Op, Results]) -> Running:
    yield from _put(warp, op, handle, *sources)
    return (yield from _acquire(warp, op, handle))


@on_device("stage.release")
def _release(warp: Warp, op: Op, handle: Op) -> Results:
    ring = _Ring.of(warp, handle)
    slot, _ = ring.advance(warp, "freed")
    if warp.number % WARPS_IN_GROUP == 0:
        arrive(warp, ring.empty[slot])
    return ()


@on_device("stage.skip")
def _skip(warp: Warp, op: Op, handle: Op, count: Any) -> Results:
    for cursor in ("read", "freed"):
        _Ring.of(warp, handle).advance(warp, cursor, int(count))
    return ()


@on_device("stage.turn")
def _turn(warp: Warp, op: Op) -> Running:
    """Turns order teams that share a ring. Within one team they are only for speed, and lowering may drop them."""
    teams = (len(warp.block.warps) - WARPS_IN_GROUP) // warp.team_size  # the last warpgroup is the producer
    if teams > 1:
        mine = warp.number // warp.team_size
        turns = part_of(warp.block, "turns", lambda: [Meeting(f"the turn of team {team}") for team in range(teams)])
        if op["to"] == "pass":
            yield from turns[(mine + 1) % teams].attend(warp, 2 * warp.team_size, waits=False)
        elif mine or warp.runs[op]:
            yield from turns[mine].attend(warp, 2 * warp.team_size)
        warp.runs[op] += 1
    return ()


@on_device("stage.sync")
def _sync(warp: Warp, op: Op) -> Running:
    if op.get("publish"):
        warp.fence()
    if warp.spans_blocks:
        return meet_cluster(warp)
    return part_of(warp.block, (Meeting, "team", warp.team), lambda: Meeting("its team")).attend(warp, warp.team_size)
