"""Gives each ring its depth and each scratch buffer its place, or says what does not fit in shared memory.

    ring = stage.ring [least: 2, most: 8]; s = stage.scratch
    ->  ring = stage.ring [depth: 4, ...]; s = hopper.shared [offset: 0]

Scratch buffers come first, and share memory where their lives do not overlap. Rings deepen into what is left.
"""

from __future__ import annotations

from cutile.grammar.errors import SharedMemoryError
from cutile.grammar.nodes import Op, resolved_of
from cutile.lowering.analysis.ir import find, maker, within
from cutile.lowering.analysis.rings import least_depth, ring_of, slot_bytes
from cutile.lowering.analysis.shared_memory import deepened, place_scratch, spare_bytes, team_counts
from cutile.lowering.analysis.teams import teams
from cutile.lowering.diagnostics import note
from cutile.lowering.positions import team_number
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARPGROUP

_HOLDING = ("stage.acquire", "stage.release")


def allocate_shared(kernel: Op) -> Op:
    rings, (offsets, end) = find(kernel, "stage.ring"), place_scratch(kernel)
    spare, sizes = spare_bytes(kernel), teams(kernel)
    for ring in sorted(_may_shrink(kernel), key=slot_bytes, reverse=True) if spare < 0 else ():
        if spare < 0:
            spare += (ring["least"] - 1) * slot_bytes(ring)
            ring.attributes["least"] = 1
    if spare < 0:
        raise _too_large(kernel, end, -spare)
    for ring, depth in deepened(kernel, spare)[0].items():
        ring.attributes["depth"] = depth
    for ring in rings:
        note(kernel, f"the ring of {ring.result.name} has {ring['depth']} slots of {slot_bytes(ring):,} bytes")
    find(kernel, "stage.launch")[0].attributes["shared"] = end

    needless, counts = _needless_sync(kernel), team_counts(kernel, sizes, offsets)
    spans_blocks = needless is not None and sizes[needless] > resolved_of(kernel).warpgroups * WARPGROUP

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op is needless:  # but no block may write to another before that has started
            return b.op("hopper.sync", of="cluster", relaxed=True).results if spans_blocks else []
        if op.name != "stage.scratch":
            return None
        copies, count = op.get("copies", 1), counts[op]
        buffer = b.value("hopper.shared", type=op.result.type, offset=offsets[op], copies=copies * count)
        return buffer if count == 1 else b.value("stage.slot", buffer, (team_number(b, sizes[op]) * copies).value)

    return rewrite(kernel, rule)


def _may_shrink(kernel: Op) -> list[Op]:
    """The rings that can do with one slot: their depth is free, and no step holds a slot into the next."""
    fixed = set()
    for body in (body for op in within(kernel) for body in op.bodies):
        acquired, released = ([ring_of(op) for op in body.ops if op.name == name] for name in _HOLDING)
        fixed |= set(acquired) ^ set(released)
    rings = [ring for ring in find(kernel, "stage.ring") if "depth" not in ring.attributes and ring not in fixed]
    return [ring for ring in rings if ring["least"] < ring["most"]]


def _needless_sync(kernel: Op) -> Op | None:
    """The sync that waits for the last readers of the first scratch buffer's memory, if it can have had none."""
    first = [op for op in find(kernel, "stage.scratch") if not (op.get("private") and "copies" in op.attributes)][:1]
    syncs = (op for op in kernel.body.ops[-1].body.ops if op.name == "stage.sync")
    return next((op for op in syncs if op.operands and [maker(op.operands[0])] == first), None)


def _too_large(kernel: Op, scratch: int, excess: int) -> SharedMemoryError:
    rings = find(kernel, "stage.ring")
    items = [f"{least_depth(ring)} slots of {slot_bytes(ring):,} for {ring.result.name}" for ring in rings]
    items += [f"{scratch:,} of scratch"] if scratch else []
    needed = HOPPER.shared_bytes + excess
    message = (
        f"this needs {needed:,} bytes of shared memory and a block has {HOPPER.shared_bytes:,}: {', '.join(items)}"
    )

    def saved(depth: int) -> int:
        return sum(max(least_depth(ring) - depth, 0) * slot_bytes(ring) for ring in rings)

    depth = next((n for n in range(max(map(least_depth, rings), default=0), 0, -1) if saved(n) >= excess), None)
    sizes = {ring: least_depth(ring) * slot_bytes(ring) for ring in rings}
    sizes |= {buffer: buffer.result.buffer.bytes for buffer in find(kernel, "stage.scratch")}
    largest = max(sizes, key=sizes.__getitem__)
    fixes = [f"depth={depth}"] * bool(depth) + ["pingpong=False"] * bool(scratch and resolved_of(kernel).pingpong)
    return SharedMemoryError(message, f"use {', or '.join([*fixes, 'smaller tiles'])}", largest.location)
