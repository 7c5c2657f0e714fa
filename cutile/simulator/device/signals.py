"""The handlers of mbarriers, cursors, fences and meetings."""

from __future__ import annotations

from dataclasses import dataclass

from cutile.grammar.dtypes import U8, Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.target import HOPPER, WARP
from cutile.simulator.device import clocks, places
from cutile.simulator.device.barriers import Barrier, meet_cluster, meet_numbered
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.tiles import placed
from cutile.simulator.device.warps import WARPS_IN_GROUP, Block, Wait, Warp, index, on_device, part_of
from cutile.simulator.faults import Fault
from cutile.simulator.interpreter import Results, Running


@dataclass
class _Barriers:
    """An array of mbarriers, with the ticks at which the block's first warp initialised them and fenced that."""

    each: list[Barrier]
    made: int
    fenced: int = clocks.NEVER


@dataclass
class Cursor:
    depth: int
    parity: int
    slot: int = 0

    def advance(self, count: int = 1) -> tuple[int, int]:
        before = self.slot, self.parity
        laps, self.slot = divmod(self.slot + count, self.depth)
        self.parity ^= laps & 1
        return before


def _name(barriers: Op) -> str:
    return barriers.result.name or f"the mbarriers at byte {barriers['offset']:,}"


@on_device("hopper.barriers")
def _barriers(warp: Warp, op: Op) -> Results:
    if op["count"] < 1 or op["arrivals"] < 1:
        raise Fault("wrong count", f"{_name(op)} has a count below 1", "give it 1 or more mbarriers and arrivals")
    if warp.number == 0:
        type = BufferType(U8, (("byte", op["count"] * HOPPER.barrier_bytes),))
        buffer = Buffer(_name(op), type, op["offset"], 1, None, warp.launch.get("shared", 0))
        warp.touch(placed(buffer, HOPPER.barrier_bytes, type.bytes), places.whole(type), writes=True, means="mbarrier")
        each = [Barrier(warp.block, f"{_name(op)}[{slot}]", op["arrivals"]) for slot in range(op["count"])]
        warp.block.parts[op] = _Barriers(each, warp.tick)
    return [op]


def barrier_of(warp: Warp, barriers: Op, slot: Array, block: Block, by_tma: bool = False) -> Barrier:
    """An mbarrier that a warp is about to use. TMA and other blocks see its initialisation only through a fence."""
    found: _Barriers | None = block.parts.get(barriers)
    if found is None or not warp.follows(block.warps[0], found.made):
        message = f"{warp} uses {_name(barriers)}, which the first warp of block {block.rank} may not have initialised"
        raise Fault("race", message, "put a hopper.sync of the block, or of the cluster, after the mbarriers are made")
    needs_fence = by_tma or block is not warp.block
    if needs_fence and (found.fenced == clocks.NEVER or not warp.follows(block.warps[0], found.fenced)):
        user = f"TMA for {warp}" if by_tma else warp
        message = f"{user} uses {_name(barriers)}, and no fence has published its initialisation"
        raise Fault("missing fence", message, "put a hopper.fence of the barriers before the first sync")
    if not 0 <= slot < len(found.each):
        message = f"{warp} uses mbarrier {slot} of {_name(barriers)}, which has {len(found.each)}"
        raise Fault("out of bounds", message, "give the cursor and the mbarriers one depth")
    return found.each[int(slot)]


@on_device("hopper.cursor")
def _cursor(warp: Warp, op: Op) -> Results:
    if op["depth"] < 1 or op["parity"] not in (0, 1):
        message = f"this cursor has depth {op['depth']} and parity {op['parity']}"
        raise Fault("wrong count", message, "give it a depth of 1 or more, and a parity of 0 or 1")
    return [Cursor(op["depth"], op["parity"])]


@on_device("hopper.advance")
def _advance(warp: Warp, op: Op, cursor: Cursor, count: Array | int = 1) -> Results:
    return [index(number) for number in cursor.advance(int(count))]


@on_device("hopper.wait")
def _wait(warp: Warp, op: Op, barriers: Op, slot: Array, parity: Array) -> Running:
    return barrier_of(warp, barriers, slot, warp.block).wait(warp, int(parity) & 1)


def arrive(warp: Warp, barrier: Barrier, *, all_lanes: bool = False, bytes: int = 0) -> None:
    if barrier.block is not warp.block:
        barrier.block.visits[warp] = warp.tick, warp.op
    warp.note("signal", (barrier.name, barrier.phase))
    barrier.arrive(warp.op, warp, warp.publish(all_lanes), WARP if all_lanes else 1, bytes)


@on_device("hopper.arrive")
def _arrive(warp: Warp, op: Op, barriers: Op, slot: Array) -> Results:
    """As in the emitted code, `bytes` make it an arrival for each warp."""
    by = "warp" if "bytes" in op.attributes and op["by"] != "copies" else op["by"]
    if by == "warpgroup" and warp.number % WARPS_IN_GROUP:
        return ()
    for rank in range(op["blocks"]) if "blocks" in op.attributes else [warp.block.rank]:
        barrier = barrier_of(warp, barriers, slot, warp.visit(rank))
        if by == "copies":
            _arrive_after_copies(warp, op, barrier)
        else:
            arrive(warp, barrier, all_lanes=by == "thread", bytes=op.get("bytes", 0))
    return ()


def _arrive_after_copies(warp: Warp, op: Op, barrier: Barrier) -> None:
    issued = warp.copies.issued
    clock = clocks.raised(warp.publish(), {warp.agent + clocks.COPIES: issued})
    warp.note("signal", (barrier.name, barrier.phase))

    def land() -> None:
        warp.copies.land(issued)
        barrier.arrive(op, warp, clock, WARP)

    warp.cluster.in_flight.append(land)


@on_device("hopper.fence")
def _fence(warp: Warp, op: Op) -> Results:
    if op["of"] == "proxy":
        warp.fence()
    elif warp.number == 0:
        for part in warp.block.parts.values():
            if isinstance(part, _Barriers):
                part.fenced = min(part.fenced, warp.tick)
    return ()


@on_device("hopper.sync")
def _sync(warp: Warp, op: Op) -> Results | Running:
    if op["of"] == "warp":
        warp.converge()
        return ()
    if op.get("relaxed") and (touch := next(warp.block.data_accesses(), None)):
        raise Fault("race", f"a relaxed sync does not order {touch}", "make it an ordinary sync")
    return meet_cluster(warp) if op["of"] == "cluster" else meet_numbered(warp, 0, len(warp.block.warps) * WARP)


@on_device("hopper.meet")
def _meet(warp: Warp, op: Op, number: Array) -> Running:
    return meet_numbered(warp, int(number), op["threads"], op["wait"])


@on_device("hopper.registers")
def _registers(warp: Warp, op: Op) -> Running:
    """Each warp starts with an even share, and one that grows waits until others have given enough back."""
    count = len(warp.block.warps)
    share = min(HOPPER.processor_registers // (count * WARP), HOPPER.thread_registers) // 8 * 8
    shares = part_of(warp.block, "registers", lambda: [share] * count)

    def lack() -> int:
        return int(sum(shares) - shares[warp.number] + op["count"] - share * count)

    yield Wait(lambda: lack() <= 0, lambda: f"{op['count']} registers a thread, more than the block has spare")
    shares[warp.number] = op["count"]
    return ()


@on_device("hopper.depend")
def _depend(warp: Warp, op: Op) -> Results:
    warp.may_touch_global = True
    return ()
