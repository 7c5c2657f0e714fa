"""Has a tile that is bound for shared memory wait there, and not in registers, if a step is short of those.

    p = f(s); mma; mma; sync (a); write p, a; sync; mma(a); sync (b); write rename(p), b; sync; mma(b)
    ->  p = f(s); sync (a); write p, a; mma; mma; sync; mma(a); mma(view of a)

The buffer lives longer, so this is done only while shared memory has the room, and for the largest tiles first.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import made_by, maker, within
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, consumer_registers, registers_in_layout
from cutile.lowering.analysis.products import is_crowded, products, waits_for_each
from cutile.lowering.analysis.shared_memory import spare_bytes
from cutile.lowering.analysis.uses import inputs, wait_for
from cutile.lowering.diagnostics import note
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.to_layout.algebra import layout_of
from cutile.lowering.transforms.dce import dce


class _Trip(NamedTuple):
    """The ops that take a tile to the tensor cores."""

    buffer: Op
    claim: Op
    write: Op
    publish: Op


def write_early(kernel: Op) -> Op:
    steps = [body for op in within(kernel) for body in op.bodies if is_crowded(body.ops) and waits_for_each(body.ops)]
    for step in steps:
        writes: dict[Op, Op] = {}
        for tile, trips in sorted(_trips(step.ops).items(), key=lambda entry: -registers_in_layout(entry[0])):
            place = _last_needed(step.ops, tile, trips) + 1
            if _is_short(kernel, tile, products(step.ops[place : step.ops.index(trips[-1].write)])):
                writes |= _write_at(kernel, step, place, tile, [x for x in trips if x.write in step.ops[place:]])
        _drop_syncs(step, writes)
    return dce(kernel) if steps else kernel


def _unrenamed(tile: Value) -> Value:
    return _unrenamed(op.operands[0]) if (op := made_by(tile, "tile.rename")) else tile


def _original_type(trip: _Trip) -> BufferType:
    """That of a trip's buffer, with the names that the tile's axes had at first."""
    tile, type = trip.write.operands[0], trip.buffer.result.buffer
    while op := made_by(tile, "tile.rename"):
        tile, names = op.operands[0], {new: old for old, new in op["axes"].items()}
        type = replace(type, shape=tuple((names.get(axis, axis), size) for axis, size in type.shape))
    return type


def _trips(ops: list[Op]) -> dict[Value, list[_Trip]]:
    """Those of each tile that is made among some ops, under any names for its axes."""
    events = [op for op in ops if op.name in ("stage.scratch", "stage.sync", "stage.write")]
    found: defaultdict[Value, list[_Trip]] = defaultdict(list)
    for trip in map(_Trip, events, events[1:], events[2:], events[3:]):
        if trip.write.name == "stage.write" and trip.publish.get("publish"):
            tile, buffer = _unrenamed(trip.write.operands[0]), trip.write.operands[1]
            if trip.buffer.results == trip.claim.operands == [buffer] and tile.source in ops:
                found[tile].append(trip)
    return found


def _last_needed(ops: list[Op], tile: Value, trips: list[_Trip]) -> int:
    """The place of the last op that needs a tile in registers, but for its trips."""
    writes = [trip.write for trip in trips]
    others = [op for op in ops if op.name != "tile.rename" and op not in writes and tile in map(_unrenamed, inputs(op))]
    return max(ops.index(wait_for(op, ops) if op.name == "stage.mma" else op) for op in [maker(tile), *others])


def _is_short(kernel: Op, tile: Value, mmas: list[Op]) -> bool:
    """Whether one of some products has so many tiles beside it that the work on its result may spill."""
    if not mmas:
        return False
    liveness, most = Liveness(kernel), consumer_registers(kernel) - 3 * SPARE_REGISTERS
    return any(liveness.pressure(mma, layout_of(tile).thread_count) > most for mma in mmas)


def _write_at(kernel: Op, step: Block, place: int, tile: Value, trips: list[_Trip]) -> dict[Op, Op]:
    """Gives the write that each trip's last sync now publishes, or nothing if shared memory has no room."""
    before, b, writes = step.ops, Rewriter.of(kernel, Block()), dict[BufferType, Op]()
    b.location, types = trips[0].write.location, [*map(_original_type, trips)]
    for type in dict.fromkeys(types):
        buffer = b.value("stage.scratch", type=type)
        b.op("stage.sync", buffer)
        writes[type] = b.op("stage.write", tile, buffer, *scratch.offsets(b, buffer))
    pairs = list(zip(trips, map(writes.__getitem__, types), strict=True))
    views = {
        trip.buffer: Op("stage.view", write.operands[1:2], results=trip.buffer.results, location=trip.buffer.location)
        for trip, write in pairs
    }
    gone = {op for trip in trips for op in (trip.claim, trip.write)}
    step.ops = [*before[:place], *b.block.ops, *(views.get(op, op) for op in before[place:] if op not in gone)]
    _own_results(views.values())
    if spare_bytes(kernel) < 0:
        step.ops = before
        _own_results(views)
        return {}
    note(kernel, f"{tile.name or 'a tile'} : {tile.tile} waits in shared memory, as registers are short")
    return {trip.publish: write for trip, write in pairs}


def _own_results(ops: Iterable[Op]) -> None:
    for op in ops:
        op.result.source = op


def _drop_syncs(step: Block, writes: dict[Op, Op]) -> None:
    """Drops each sync whose write an earlier one has published."""
    for sync in sorted(writes, key=step.ops.index):
        between = step.ops[step.ops.index(writes[sync]) : step.ops.index(sync)]
        if any(op.name == "stage.sync" and op.get("publish") for op in between):
            step.ops.remove(sync)
