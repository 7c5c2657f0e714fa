"""Puts the events of a simulated block on a time axis. Their order is the kernel's; their lengths are nominal."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.lowering.cost.demands import instructions_of
from cutile.lowering.target import HOPPER, WARPGROUP
from cutile.simulator.device.warps import WARPS_IN_GROUP, Event, Warp

_FROM_GLOBAL = ("hopper.load", "hopper.copy", "hopper.gather", "hopper.bulk", "hopper.tma_load")  # these have a latency


class Timed(NamedTuple):
    """An event, which has its unit from `start` to `stop` and takes effect at `end`."""

    warp: Warp
    event: Event
    start: float
    stop: float
    end: float


def replay(log: Mapping[Warp, Sequence[Event]]) -> list[Timed]:
    """The first warp of each warpgroup of the first block stands for the rest. Whichever is earliest goes next."""
    queues = {warp: deque(log[warp]) for warp in log if warp.block.rank == 0 and warp.number % WARPS_IN_GROUP == 0}
    awaited = Counter(event.key for queue in queues.values() for event in queue if event.kind != "await")
    now: dict[Warp, float] = dict.fromkeys(queues, 0)
    done: dict[Hashable, float] = defaultdict(float)  # for each key, each kind's unit, and each warp's cp.async
    timed = []
    while ready := [
        w for w, queue in queues.items() if queue and not (queue[0].kind == "await" and awaited[queue[0].key])
    ]:
        warp = min(ready, key=now.__getitem__)
        event = queues[warp].popleft()
        if event.kind == "await":
            now[warp] = max(now[warp], done[event.key])
            continue
        after_copies = done[warp] if event.op.get("by") == "copies" else 0
        start = max(now[warp], {"work": 0, "signal": after_copies}.get(event.kind, done[event.kind]))
        stop = done[event.kind] = start + _length(event)
        end = stop + HOPPER.load_cycles * (event.op.name in _FROM_GLOBAL)
        if event.kind == "work" or event.op.name == "hopper.write" or event.op.get("by") in ("sync", "transpose"):
            now[warp] = end
        elif event.kind == "multiply":
            now[warp] = start
        elif event.op.get("by") == "async" or event.op.name == "hopper.gather":
            done[warp] = end
        done[event.key] = max(done[event.key], end)
        awaited[event.key] -= 1
        timed.append(Timed(warp, event, start, stop, end))
    return timed


def _registers(*values: Value) -> int:
    types = [value.type for value in values if isinstance(value.type, ValueType)]
    return max((type.layout.register_count for type in types if type.layout), default=1)


def _length(event: Event) -> float:
    op = event.op
    if event.kind == "multiply":
        b = op.operands[1].buffer
        return _registers(op.result) * WARPGROUP * b.sizes[op["over"]] * b.dtype.size / HOPPER.mma_bytes_a_cycle
    if event.kind == "work":
        counts = [instructions_of(inner) for inner in op.body.ops] if op.bodies else [(op.name != "hopper.move", 0)]
        lanes = sum(ordinary / HOPPER.lanes + special / HOPPER.special_lanes for ordinary, special in counts)
        return _registers(*op.results, *op.operands) * WARPGROUP * lanes
    return event.bytes * (WARPS_IN_GROUP if event.kind == "drain" else 1) / HOPPER.block_l2_bytes_a_cycle
