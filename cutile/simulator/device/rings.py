"""Rings, turns and a team's meetings at the `stage` level. They run on the mbarriers or syncs that they will become."""

from __future__ import annotations

from typing import Any

import numpy as np

from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.target import WARP, footprint
from cutile.simulator.device import places
from cutile.simulator.device.barriers import Barrier, Meeting, meet_team
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.signals import Cursor, arrive
from cutile.simulator.device.warps import WARPS_IN_GROUP, Warp, on_device, part_of
from cutile.simulator.interpreter import Interpreter, Results, Running, handles
from cutile.simulator.memory import Reach

_Source = tuple[Op, Results]


class _Ring:
    """One owner's ring. Until allocation it has its least depth, at which it is likeliest to go wrong.

    Its first filling warp fills a slot whole, and for its own block alone: as TMA would if it meets at mbarriers.
    """

    def __init__(self, warp: Warp, op: Op, owner: object) -> None:
        name, self.depth = op.result.name or "ring", max(op.get("depth", op.get("least", 1)), 1)
        self.signals = op.get("meeting", "barrier") == "barrier"
        self.warps_in_arrival = 1 if "threads" in op["readers"] or op.get("idle") else WARPS_IN_GROUP
        readers = warp.team_size if "owners" in op.attributes else warp.launch["team"] // WARP
        arrivals = -(-readers // self.warps_in_arrival)
        self.full = [Barrier(warp.block, f"{name}_full[{slot}]", 1) for slot in range(self.depth)]
        self.empty = [Barrier(warp.block, f"{name}_empty[{slot}]", arrivals) for slot in range(self.depth)]
        self.buffers = [
            Buffer(f"buffer {i} of {name}", type, 0, self.depth, (op, i, owner), self.depth * footprint(type))
            for i, type in enumerate(op["buffers"])
        ]
        self.cursors: dict[tuple[Warp, str], Cursor] = {}

    @staticmethod
    def of(warp: Warp, op: Op) -> _Ring:
        owner = warp.team if "owners" in op.attributes else None
        return part_of(warp.block, (op, owner), lambda: _Ring(warp, op, owner))

    def advance(self, warp: Warp, cursor: str, count: int = 1) -> tuple[int, int]:
        return self.cursors.setdefault((warp, cursor), Cursor(self.depth, int(cursor == "write"))).advance(count)


@handles("stage.ring")
def _ring(interpreter: Interpreter, op: Op) -> Results:
    return [op]


@on_device("stage.source", "stage.computed")
def _source(warp: Warp, op: Op, *operands: Any) -> Results:
    return [(op, operands)]


def _in_order_of(buffer: BufferType, tile: ValueType, value: Array) -> Array:
    return np.broadcast_to(aligned(value, tile.axes, tuple(buffer.sizes)), buffer.dimensions)


def _contents(source: Op, operands: Results, type: BufferType) -> Array:
    if source.name == "stage.computed":
        return _in_order_of(type, source.operands[0].tile, operands[0])
    reach = Reach.of(source, operands, type.shape)
    boxes = reach.pieces(source["piece"]) if "piece" in source.attributes else None
    return np.concatenate([box.load(type.dtype) for box in boxes]) if boxes else reach.load(type.dtype)


@on_device("stage.hold")
def _hold(warp: Warp, op: Op, value: Array) -> Results:
    """How the tile gets there is not settled yet, so nothing can race with it."""
    type = op.result.buffer
    buffer = Buffer(op.result.name or "a held tile", type, 0, 1, (op, warp), footprint(type))
    warp.block.memory(buffer).put(buffer, places.whole(type), _in_order_of(type, op.operands[0].tile, value))
    return [buffer]


@on_device("stage.put")
def _put(warp: Warp, op: Op, handle: Op, *sources: _Source) -> Running:
    ring = _Ring.of(warp, handle)
    slot, parity = ring.advance(warp, "write")
    if not ring.signals and not op.get("free"):
        yield from meet_team(warp)
    if warp.in_team:
        return ()
    if ring.signals:
        yield from ring.empty[slot].wait(warp, parity)
        sizes = (places.tile_of(buffer.type).count * buffer.type.dtype.size for buffer in ring.buffers)
        arrive(warp, ring.full[slot], bytes=sum(sizes))
    for buffers, source in zip(ring.buffers, sources, strict=False):
        buffer, part, values = buffers.at(slot), places.whole(buffers.type), _contents(*source, buffers.type)
        if ring.signals:
            ring.full[slot].fill(warp, buffer, part, values)
        else:
            warp.write(buffer, part, values)
            warp.fence()
    return ()


@on_device("stage.publish")
def _publish(warp: Warp, op: Op, handle: Op) -> Results | Running:
    return () if _Ring.of(warp, handle).signals else meet_team(warp)


@on_device("stage.acquire")
def _acquire(warp: Warp, op: Op, handle: Op) -> Running:
    ring = _Ring.of(warp, handle)
    slot, parity = ring.advance(warp, "read")
    if ring.signals:
        yield from ring.full[slot].wait(warp, parity)
    return [buffer.at(slot) for buffer in ring.buffers]


@on_device("stage.reacquire")
def _reacquire(warp: Warp, op: Op, handle: Op) -> Results:
    ring = _Ring.of(warp, handle)
    slot, _ = ring.advance(warp, "reread")
    return [buffer.at(slot) for buffer in ring.buffers]


@on_device("stage.take")
def _take(warp: Warp, op: Op, handle: Op, *sources: _Source) -> Running:
    yield from _put(warp, op, handle, *sources)
    yield from _publish(warp, op, handle)
    return (yield from _acquire(warp, op, handle))


@on_device("stage.release")
def _release(warp: Warp, op: Op, handle: Op) -> Results:
    ring = _Ring.of(warp, handle)
    slot, _ = ring.advance(warp, "freed")
    if ring.signals and warp.number % ring.warps_in_arrival == 0:
        if "threads" in handle["readers"]:
            warp.fence()
            warp.converge()
        arrive(warp, ring.empty[slot])
    return ()


@on_device("stage.skip")
def _skip(warp: Warp, op: Op, handle: Op, count: Any) -> Results:
    for cursor in ("read", "reread", "freed"):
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
def _sync(warp: Warp, op: Op, *reused: Buffer) -> Running:
    if op.get("publish"):
        warp.fence()
    return meet_team(warp)
