"""Turns rings into buffers, cursors and mbarriers or syncs, and the other meetings into numbered barriers.

                         at mbarriers                                          by syncs of a scope
    stage.put        ->  wait on empty[slot]; fill; arrive on full[slot]       sync; fill
    stage.publish    ->  nothing                                               sync
    stage.acquire    ->  wait on full[slot]                                    nothing
    stage.release    ->  arrive on empty[slot], across the cluster if shared   nothing

Whoever fills a ring by multicast ends by waiting for all its slots, lest it leave while others may signal it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Block, Op, Value, resolved_of
from cutile.lowering.analysis.ir import find, within
from cutile.lowering.analysis.liveness import register_split
from cutile.lowering.analysis.rings import delivery_of, sources_of
from cutile.lowering.analysis.shared_memory import RING_ALIGNMENT
from cutile.lowering.analysis.teams import teams
from cutile.lowering.positions import team_number
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARP, WARPGROUP, alignment, footprint, rounded_up
from cutile.lowering.to_hopper.copies import Fill
from cutile.lowering.transforms.dce import dce

# Numbered barriers. 0 is the whole block's, and each warpgroup has one from 1.
_CONSUMERS_BARRIER, _TURN_BARRIERS = 9, 10
_BY_ENGINE = {"tma", "bulk"}
_READS = ("stage.read", "stage.lookup")


@dataclass
class _Ring:
    op: Op
    readers: int  # the threads of the team that reads it
    fillers: int = WARP  # and of the one that fills it
    sources: list[Op] = field(default_factory=list)  # of all its puts
    cursors: tuple[str, ...] = ("read", "freed")  # of a reader
    held: Value = field(init=False)  # the slot that was last acquired
    buffers: dict[int, Value] = field(default_factory=dict)
    parts: dict[str, Value] = field(default_factory=dict)  # its barriers and cursors, by name

    @property
    def deliveries(self) -> list[str]:
        return [delivery_of(source) for source in self.sources[: len(self.op["buffers"])]]

    @property
    def multicast(self) -> bool:
        return any("multicast" in source.attributes for source in self.sources)

    @property
    def arrives_by(self) -> str:
        """One thread can speak for a warpgroup only once a wgmma has shown that all its warps have come this far."""
        return "warp" if "threads" in self.op["readers"] or self.op.get("idle") else "warpgroup"

    def add(self, b: Rewriter, part: str, name: str, **attributes: Any) -> None:
        self.parts[part] = b.value(name, **attributes)
        self.parts[part].name = f"{self.op.result.name}_{part}"

    def owned(self, b: Rewriter, slot: Value, depth: int) -> Value:
        """A slot's position among those of all the ring's owners."""
        return slot if self.op.get("owners", 1) == 1 else (team_number(b, self.readers) * depth + slot).value

    def advance(self, b: Rewriter, cursor: str) -> tuple[Value, Value]:
        slot, parity = b.op("hopper.advance", self.parts[cursor]).results
        slot.name, parity.name = "slot", "parity"
        return self.owned(b, slot, 1 if cursor == "patch" else self.op["depth"]), parity

    def at(self, b: Rewriter, slot: Value) -> list[Value]:
        return [b.value("stage.slot", self.buffers[i], slot) for i in range(len(self.buffers))]


def _has_published(block: Block) -> bool:
    """Whether the threads have fenced and then met since they last read any buffer."""
    names = [op.name for op in block.ops if op.name == "hopper.fence" or op.get("wait") or find(op, *_READS)]
    before = [name for name in names if name != "hopper.meet"]
    return names[-1:] == ["hopper.meet"] and before[-1:] == ["hopper.fence"]


def _frees_each_before_the_next(kernel: Op, ring: Op) -> bool:
    """Whether each slot is released in the block that acquires it, with no other use of a cursor between."""
    names = ("stage.acquire", "stage.release", "stage.reacquire")
    own = [op for op in find(kernel, *names) if op.operands[0] is ring.result]
    homes = {op: body for outer in within(kernel) for body in outer.bodies for op in body.ops if op.name in names}
    pairs = zip(own[::2], own[1::2], strict=False)
    return len(own) % 2 == 0 and all((x.name, y.name) == names[:2] and homes[x] is homes[y] for x, y in pairs)


def lower_barriers(kernel: Op) -> Op:
    return dce(_Meetings(kernel).lower())


class _Meetings:
    def __init__(self, kernel: Op) -> None:
        self.kernel, (self.launch,), self.teams = kernel, find(kernel, "stage.launch"), teams(kernel)
        self.resolved = resolved_of(kernel)
        self.rings = {op.result: _Ring(op, self.launch["team"]) for op in find(kernel, "stage.ring")}
        for op in find(kernel, "stage.put", "stage.acquire"):
            ring = self.rings[op.operands[0]]
            if op.name == "stage.put":
                ring.sources, ring.fillers = ring.sources + sources_of(op), self.teams[op]
            else:
                ring.readers = self.teams[op]
        for op in find(kernel, "stage.reacquire"):
            self.rings[op.operands[0]].cursors = ("read", "reread", "freed")
        for ring in self.rings.values():
            if _frees_each_before_the_next(kernel, ring.op):
                ring.cursors = ("read",)
        self.rings = {handle: ring for handle, ring in self.rings.items() if ring.sources}
        self.one_warp_fills = self.resolved.producer and all(
            set(r.deliveries) <= _BY_ENGINE for r in self.rings.values()
        )
        self.takes_turns = bool(find(kernel, "stage.turn")) and (self.resolved.pingpong or not self.meets_in_turn())

    def meets_in_turn(self) -> bool:
        """A team cannot meet while one of its warpgroups keeps another waiting for its turn."""
        holding = False
        for op in within(self.kernel):
            holding = op["to"] == "take" if op.name == "stage.turn" else holding
            if holding and op.name == "stage.sync" and self.teams[op] > WARPGROUP:
                return True
        return False

    def lower(self) -> Op:
        b, body = Rewriter.of(self.kernel, Block()), self.launch.body
        b.location = self.launch.location
        self.set_up(b)
        if roles := find(self.kernel, "stage.roles"):
            self.frame_roles(b, roles[0])
            b.block.ops += body.ops
        else:
            self.read_with(b, [])
            self.fill_with(b, body.ops)
        body.ops = b.block.ops
        return rewrite(self.kernel, self.rule)

    def set_up(self, b: Rewriter) -> None:
        """Lays the rings out after the scratch buffers, most aligned first, and their barriers after them."""
        offset = rounded_up(self.launch["shared"], RING_ALIGNMENT if self.rings else 1)
        buffers = [(ring, i, type) for ring in self.rings.values() for i, type in enumerate(ring.op["buffers"])]
        for ring, i, type in sorted(buffers, key=lambda entry: -alignment(entry[2])):
            copies = ring.op["depth"] * ring.op.get("owners", 1)
            ring.buffers[i] = b.value("hopper.shared", type=type, offset=offset, copies=copies)
            ring.buffers[i].name = f"{ring.sources[i].result.name}_slots"
            offset += footprint(type) * copies
        for ring in (ring for ring in self.rings.values() if ring.op["meeting"] == "barrier"):
            for part, (count, arrivals) in self.barriers_of(ring).items():
                count *= ring.op.get("owners", 1)
                ring.add(b, part, "hopper.barriers", offset=offset, count=count, arrivals=arrivals)
                offset += count * HOPPER.barrier_bytes
        self.launch.attributes["shared"] = offset
        if any(ring.parts for ring in self.rings.values()):
            b.op("hopper.fence", of="barriers")
            multicast = any(ring.multicast for ring in self.rings.values())
            b.op("hopper.sync", of="cluster" if multicast else "block", relaxed=multicast or None)
        b.op("hopper.depend")

    def barriers_of(self, ring: _Ring) -> dict[str, tuple[int, int]]:
        """How many of each kind of barrier a ring has, and the arrivals that each expects."""
        blocks = self.launch["cluster"] if ring.multicast else 1
        readers = ring.readers // (WARP if ring.arrives_by == "warp" else WARPGROUP) * blocks
        writers = (
            ring.deliveries.count("bulk")
            + ("tma" in ring.deliveries)
            + ring.fillers * len(set(ring.deliveries) - _BY_ENGINE)
        )
        barriers = {"full": (ring.op["depth"], writers), "empty": (ring.op["depth"], readers)}
        patched = any(delivery_of(source) == "tma" and "limits" in source.attributes for source in ring.sources)
        return barriers | ({"landed": (1, 1)} if patched else {})

    def frame_roles(self, b: Rewriter, roles: Op) -> None:
        (consumer, producer), split = roles.bodies, register_split(self.kernel)
        roles.bodies = [Block(), Block()]
        with b.inside(roles.bodies[0]):
            if split:
                b.op("hopper.registers", count=split[0], to="grow")
            if self.takes_turns:
                with b.when(b.position("warpgroup").equals(self.resolved.warpgroups - 1)):
                    b.op("stage.turn", to="pass")
            self.read_with(b, consumer.ops)
        with b.inside(roles.bodies[1]):
            if split:
                b.op("hopper.registers", count=split[1], to="shrink")
            with b.when(
                b.position("warp").equals(roles["consumers"]) if self.one_warp_fills else b.constant(True, BOOL)
            ):
                self.fill_with(b, producer.ops)

    def read_with(self, b: Rewriter, ops: list[Op]) -> None:
        for ring in self.rings.values():
            for cursor in ring.cursors:
                ring.add(b, cursor, "hopper.cursor", depth=ring.op["depth"], parity=0)
        b.block.ops += ops

    def fill_with(self, b: Rewriter, ops: list[Op]) -> None:
        for ring in self.rings.values():
            ring.add(b, "write", "hopper.cursor", depth=ring.op["depth"], parity=1)
            ring.add(b, "patch", "hopper.cursor", depth=1, parity=0)
        b.block.ops += ops
        for ring in (ring for ring in self.rings.values() if ring.multicast):

            def drain(_: Index, ring: _Ring = ring) -> None:
                b.op("hopper.wait", ring.parts["empty"], *ring.advance(b, "write"))

            with self.leading(b, ring):
                b.loop(0, ring.op["depth"], [], drain)

    def leading(self, b: Rewriter, ring: _Ring) -> AbstractContextManager[None]:
        """What is built within runs in the first warp of those that fill a ring."""
        return b.when(
            b.constant(True, BOOL) if self.one_warp_fills else (b.position("warp") % (ring.fillers // WARP)).equals(0)
        )

    def rule(self, b: Rewriter, op: Op) -> Replacement:
        ring = self.rings.get(op.operands[0]) if op.operands else None
        if op.name == "stage.turn":
            self.turn(b, op["to"])
        elif op.name == "stage.sync":
            self.sync(b, self.teams[op], op.get("publish", False))
        elif op.name == "stage.arrive":
            self.sync(b, self.teams[op])
            return b.value("hopper.count", self.barrier_for(b, self.teams[op]), *op.operands, threads=self.teams[op])
        elif ring is None:
            return None
        elif op.name == "stage.acquire":
            return self.acquire(b, ring)
        elif op.name == "stage.reacquire":
            return ring.at(b, ring.advance(b, "reread")[0])
        elif op.name == "stage.put":
            self.put(b, ring, op)
        elif op.name == "stage.skip":
            for cursor in ring.cursors:
                b.op("hopper.advance", ring.parts[cursor], op.operands[1])
        elif op.name == "stage.release" and ring.op["meeting"] == "barrier":
            self.release(b, ring)
        elif op.name == "stage.publish" and ring.op["meeting"] != "barrier":
            self.sync(b, ring.readers)
        return []

    def turn(self, b: Rewriter, to: str) -> None:
        if self.takes_turns:
            whose = (b.position("warpgroup") + int(to == "pass")) % self.resolved.warpgroups
            b.op("hopper.meet", (whose + _TURN_BARRIERS).value, threads=2 * WARPGROUP, wait=to == "take")

    def barrier_for(self, b: Rewriter, team: int) -> Value:
        return (b.position("warpgroup") + 1 if team == WARPGROUP else b.index(_CONSUMERS_BARRIER)).value

    def sync(self, b: Rewriter, team: int, publish: bool = False) -> None:
        threads = self.launch["warps"] * WARP
        if publish:
            b.op("hopper.fence", of="proxy")
        if team >= threads or team == WARP:
            b.op("hopper.sync", of="warp" if team == WARP else "block" if team == threads else "cluster")
        elif team > WARP:
            b.op("hopper.meet", self.barrier_for(b, team), threads=team, wait=True)

    def acquire(self, b: Rewriter, ring: _Ring) -> list[Value]:
        slot, parity = ring.advance(b, "read")
        ring.held = slot
        if ring.op["meeting"] == "barrier":
            b.op("hopper.wait", ring.parts["full"], slot, parity)
        if "async" in ring.deliveries and "tensor_cores" in ring.op["readers"]:
            b.op("hopper.fence", of="proxy")
        return ring.at(b, slot)

    def release(self, b: Rewriter, ring: _Ring) -> None:
        if "threads" in ring.op["readers"] and not _has_published(b.block):
            if not _BY_ENGINE.isdisjoint(ring.deliveries):
                b.op("hopper.fence", of="proxy")
            b.op("hopper.sync", of="warp")
        blocks = self.launch["cluster"] if ring.multicast else None
        slot = ring.advance(b, "freed")[0] if "freed" in ring.cursors else ring.held
        b.op("hopper.arrive", ring.parts["empty"], slot, by=ring.arrives_by, blocks=blocks)

    def put(self, b: Rewriter, ring: _Ring, op: Op) -> None:
        """A thread waits on a barrier only if the barrier waits for it in turn, or it could fall two phases behind."""
        (slot, parity), signals = ring.advance(b, "write"), ring.op["meeting"] == "barrier"
        sources = sources_of(op)
        fills = [Fill(source, buffer) for source, buffer in zip(sources, ring.at(b, slot), strict=True)]
        by_threads = sorted({delivery_of(source) for source in sources} - _BY_ENGINE)
        if not signals and not op.get("free"):
            self.sync(b, ring.fillers)
        if signals and by_threads:
            b.op("hopper.wait", ring.parts["empty"], slot, parity)
        with self.leading(b, ring):
            if not by_threads:
                b.op("hopper.wait", ring.parts["empty"], slot, parity)
            self.put_boxes(b, ring, [fill for fill in fills if delivery_of(fill.source) == "tma"], slot)
            for fill in (fill for fill in fills if delivery_of(fill.source) == "bulk"):
                self.put_bulk(b, ring, fill, slot)
        for delivery in by_threads:
            for fill in (fill for fill in fills if delivery_of(fill.source) == delivery):
                fill.by_threads(b, ring.fillers)
            if delivery == "sync" and "tensor_cores" in ring.op["readers"]:
                b.op("hopper.fence", of="proxy")
            if signals:
                b.op("hopper.arrive", ring.parts["full"], slot, by="thread" if delivery == "sync" else "copies")

    def put_bulk(self, b: Rewriter, ring: _Ring, fill: Fill, slot: Value) -> None:
        """A bulk copy knows nothing of edges, so the warp copies a box that crosses one."""
        full, access = ring.parts["full"], fill.access

        def inside() -> None:
            b.op("hopper.arrive", full, slot, by="warp", bytes=fill.bytes)
            b.op("hopper.bulk", fill.buffer, full, slot, access.tensor, *access.indices, axes=access.axes)

        def across() -> None:
            fill.by_threads(b, WARP)
            self.sync(b, WARP)
            b.op("hopper.arrive", full, slot, by="warp")

        b.branch(fill.is_inside(b), inside, across)

    def put_boxes(self, b: Rewriter, ring: _Ring, fills: list[Fill], slot: Value) -> None:
        """A box that overruns its limits lands, unshared, on a barrier of the filler's, which clears the excess.

        A cluster's blocks must agree on that if they share such a box, which `Grid.shared_along` sees to.
        """
        full, limited = ring.parts.get("full"), [fill for fill in fills if fill.access.counts]
        if not fills or full is None:
            return

        def start(fills: list[Fill], barriers: Value, slot: Value, shares: bool = True) -> None:
            b.op("hopper.arrive", barriers, slot, by="warp", bytes=sum(fill.bytes for fill in fills) or None)
            for fill in fills:
                fill.by_tma(b, dict(self.resolved.cluster) if shares else {}, barriers, slot)

        def patch() -> None:
            own, parity = ring.advance(b, "patch")
            start(limited, ring.parts["landed"], own, shares=False)
            b.op("hopper.wait", ring.parts["landed"], own, parity)
            for fill in limited:
                for axis, count in fill.access.counts.items():
                    b.op("hopper.clear", fill.buffer, count, axis=axis, threads=WARP)
            self.sync(b, WARP, publish=True)
            start([fill for fill in fills if fill not in limited], full, slot)

        overruns = b.index(b.constant(False, BOOL))
        for fill in limited:
            overruns |= fill.overruns(b)
        b.branch(overruns, patch if limited else lambda: None, lambda: start(fills, full, slot))
