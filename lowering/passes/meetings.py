"""Turns rings into buffers, mbarriers and cursors, and the other meetings into numbered barriers.

    stage.put        ->   wait on empty[slot]; announce the bytes on full[slot]; start the copies
    stage.acquire    ->   wait on full[slot]
    stage.release    ->   arrive on empty[slot], in each block of the cluster if the ring is filled by multicast

A producer of a multicast ring ends by waiting for all its slots, so that no block leaves while another may signal it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.fills import Fill
from cutile.lowering.hardware import BARRIER_BYTES, WARP, WARPGROUP, alignment, footprint
from cutile.lowering.passes.allocate import RING_ALIGNMENT, rounded_up
from cutile.lowering.passes.choose import register_split
from cutile.lowering.passes.prune import prune
from cutile.lowering.rewrite import Replacement, Rewriter, find, rewrite, within

_TEAM_BARRIERS, _TURN_BARRIERS = 1, 4  # the first of the numbered barriers for each; 0 is the whole block's


@dataclass
class _Ring:
    op: Op
    sources: list[Op]
    buffers: dict[int, Value] = field(default_factory=dict)
    parts: dict[str, Value] = field(default_factory=dict)  # its barriers and cursors, by name

    @property
    def deliveries(self) -> set[str]:
        return {source["delivery"] for source in self.sources}

    @property
    def multicast(self) -> bool:
        return any("multicast" in source.attributes for source in self.sources)

    def add(self, b: Rewriter, part: str, name: str, **attributes: int) -> None:
        self.parts[part] = b.op(name, **attributes).result  # type: ignore[arg-type]
        self.parts[part].name = f"{self.op.result.name}_{part}"

    def advance(self, b: Rewriter, cursor: str) -> list[Value]:
        slot, parity = b.op("hopper.advance", self.parts[cursor]).results
        slot.name, parity.name = "slot", "parity"
        return [slot, parity]

    def at(self, b: Rewriter, slot: Value) -> list[Value]:
        return [b.value("stage.slot", self.buffers[i], slot) for i in range(len(self.buffers))]


def meetings(kernel: Op) -> Op:
    return prune(_Meetings(kernel).lower())


class _Meetings:
    def __init__(self, kernel: Op) -> None:
        self.kernel, (self.launch,) = kernel, find(kernel, "stage.launch")
        self.rings = {op.result: _Ring(op, []) for op in find(kernel, "stage.ring")}
        for put in find(kernel, "stage.put"):
            self.rings[put.operands[0]].sources += [source.source for source in put.operands[1:] if source.source]
        self.all_tma = all(ring.deliveries <= {"tma"} for ring in self.rings.values())
        self.takes_turns = bool(find(kernel, "stage.turn")) and (kernel["pingpong"] or not self.meets_in_turn())

    def meets_in_turn(self) -> bool:
        """A team cannot meet while one of its warpgroups keeps another waiting for its turn."""
        holding = False
        for op in within(self.kernel):
            holding = op["to"] == "take" if op.name == "stage.turn" else holding
            if holding and op.name == "stage.sync":
                return True
        return False

    def lower(self) -> Op:
        b = Rewriter.of(self.kernel, Block())
        b.location = self.launch.location
        self.set_up(b)
        for roles in find(self.kernel, "stage.roles"):
            self.frame(b, roles)
        self.launch.body.ops[:0] = b.block.ops
        return rewrite(self.kernel, self.rule)

    def set_up(self, b: Rewriter) -> None:
        """Lays the rings out after the scratch buffers, most aligned first, and their barriers after them."""
        offset = rounded_up(self.launch["shared"], RING_ALIGNMENT if self.rings else 1)
        buffers = [(ring, i, type) for ring in self.rings.values() for i, type in enumerate(ring.op["buffers"])]
        for ring, i, type in sorted(buffers, key=lambda entry: -alignment(entry[2])):
            ring.buffers[i] = b.value("hopper.shared", type=type, offset=offset, copies=ring.op["depth"])
            ring.buffers[i].name = f"{ring.sources[i].operands[0].name}_slots"
            offset += footprint(type) * ring.op["depth"]
        for ring in self.rings.values():
            readers = self.launch["team"] // WARPGROUP * (self.launch["cluster"] if ring.multicast else 1)
            writers = sum(1 if delivery == "tma" else WARPGROUP for delivery in ring.deliveries)
            barriers = {"full": (ring.op["depth"], writers), "empty": (ring.op["depth"], readers)}
            if any(source["delivery"] == "tma" and "limits" in source.attributes for source in ring.sources):
                barriers["landed"] = 1, 1
            for part, (count, arrivals) in barriers.items():
                ring.add(b, part, "hopper.barriers", offset=offset, count=count, arrivals=arrivals)
                offset += count * BARRIER_BYTES
        self.launch.attributes["shared"] = offset
        if self.rings:
            b.op("hopper.fence", of="barriers")
            b.op("hopper.sync", of="cluster" if self.launch["cluster"] > 1 else "block")
        b.op("hopper.depend")

    def frame(self, b: Rewriter, roles: Op) -> None:
        """Puts around each role's work what it does once."""
        consumer, producer = (Block(ops=body.ops) for body in roles.bodies)
        roles.bodies, split = [Block(), Block()], register_split(self.kernel)
        with b.inside(roles.bodies[0]):
            if split:
                b.op("hopper.registers", count=split[0], to="grow")
            for ring in self.rings.values():
                ring.add(b, "read", "hopper.cursor", depth=ring.op["depth"], parity=0)
                ring.add(b, "freed", "hopper.cursor", depth=ring.op["depth"], parity=0)
            if self.takes_turns:
                with b.when(b.position("warpgroup").equals(self.kernel["warpgroups"] - 1)):
                    b.op("stage.turn", to="pass")
            b.block.ops += consumer.ops
        with b.inside(roles.bodies[1]):
            if split:
                b.op("hopper.registers", count=split[1], to="shrink")
            with b.when(b.position("warp").equals(roles["consumers"]) if self.all_tma else b.math("le", 0, 0)):
                for ring in self.rings.values():
                    ring.add(b, "write", "hopper.cursor", depth=ring.op["depth"], parity=1)
                    ring.add(b, "patch", "hopper.cursor", depth=1, parity=0)
                b.block.ops += producer.ops
                for ring in self.rings.values():
                    if ring.multicast:
                        b.loop(0, ring.op["depth"], [], lambda _, ring=ring: self.await_slot(b, ring) and None)

    def rule(self, b: Rewriter, op: Op) -> Replacement:
        if op.name == "stage.turn":
            self.turn(b, op["to"])
        elif op.name == "stage.sync":
            self.sync(b, op.get("publish", False))
        elif op.name == "stage.put":
            self.put(b, self.rings[op.operands[0]], [source.source for source in op.operands[1:] if source.source])
        elif op.name == "stage.acquire":
            return self.acquire(b, self.rings[op.operands[0]])
        elif op.name == "stage.release":
            ring = self.rings[op.operands[0]]
            blocks = self.launch["cluster"] if ring.multicast else None
            b.op("hopper.arrive", ring.parts["empty"], ring.advance(b, "freed")[0], by="warpgroup", blocks=blocks)
        elif op.name == "stage.skip":
            for cursor in ("read", "freed"):
                b.op("hopper.advance", self.rings[op.operands[0]].parts[cursor], op.operands[1])
        else:
            return None
        return []

    def turn(self, b: Rewriter, to: str) -> None:
        if self.takes_turns:
            whose = (b.position("warpgroup") + int(to == "pass")) % self.kernel["warpgroups"]
            b.op("hopper.meet", (whose + _TURN_BARRIERS).value, threads=2 * WARPGROUP, wait=to == "take")

    def sync(self, b: Rewriter, publish: bool) -> None:
        team, threads = self.launch["team"], self.launch["warps"] * WARP
        if publish:
            b.op("hopper.fence", of="proxy")
        if team >= threads:
            b.op("hopper.sync", of="block" if team == threads else "cluster")
        else:
            number = b.position("warpgroup") if self.kernel["pingpong"] else b.index(0)
            b.op("hopper.meet", (number + _TEAM_BARRIERS).value, threads=team, wait=True)

    def acquire(self, b: Rewriter, ring: _Ring) -> list[Value]:
        slot, parity = ring.advance(b, "read")
        b.op("hopper.wait", ring.parts["full"], slot, parity)
        if "async" in ring.deliveries:
            b.op("hopper.fence", of="proxy")
        return ring.at(b, slot)

    def await_slot(self, b: Rewriter, ring: _Ring) -> Value:
        slot, parity = ring.advance(b, "write")
        b.op("hopper.wait", ring.parts["empty"], slot, parity)
        return slot

    def put(self, b: Rewriter, ring: _Ring, sources: list[Op]) -> None:
        slot, full = self.await_slot(b, ring), ring.parts["full"]
        fills = [Fill(source, buffer) for source, buffer in zip(sources, ring.at(b, slot), strict=True)]
        if boxes := [fill for fill in fills if fill.source["delivery"] == "tma"]:
            leads = b.position("warp").equals(self.launch["warps"] - WARPGROUP // WARP)
            with b.when(b.math("le", 0, 0) if self.all_tma else leads):
                self.put_boxes(b, ring, boxes, slot)
        for delivery in sorted(ring.deliveries - {"tma"}):
            for fill in fills:
                if fill.source["delivery"] == delivery:
                    fill.by_threads(b)
            if delivery == "sync":
                b.op("hopper.fence", of="proxy")
            b.op("hopper.arrive", full, slot, by="thread" if delivery == "sync" else "copies")

    def put_boxes(self, b: Rewriter, ring: _Ring, fills: list[Fill], slot: Value) -> None:
        """A box that overruns its limits lands on a barrier of the producer's, which then clears the excess."""
        full, cluster = ring.parts["full"], self.kernel["cluster"]
        limited = [fill for fill in fills if fill.access.counts]

        def start(fills: list[Fill], barriers: Value, slot: Value) -> None:
            b.op(
                "hopper.arrive",
                barriers,
                slot,
                by="warp",
                bytes=sum(fill.buffer.buffer.bytes for fill in fills) or None,
            )
            for fill in fills:
                fill.by_tma(b, cluster, barriers, slot)

        def patch() -> None:
            only, parity = ring.advance(b, "patch")
            start(limited, ring.parts["landed"], only)
            b.op("hopper.wait", ring.parts["landed"], only, parity)
            for fill in limited:
                for axis, count in fill.access.counts.items():
                    b.op("hopper.clear", fill.buffer, count, axis=axis, threads=WARP)
            b.op("hopper.fence", of="proxy")
            b.op("hopper.sync", of="warp")
            start([fill for fill in fills if fill not in limited], full, slot)

        if not limited:
            return start(fills, full, slot)
        overruns = limited[0].overruns(b)
        for fill in limited[1:]:
            overruns |= fill.overruns(b)
        b.branch(overruns, patch, lambda: start(fills, full, slot))
