"""Shared memory: its bytes, and the accesses that later ones must be ordered after."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import BufferType
from cutile.lowering.target import footprint
from cutile.simulator.device.clocks import FENCED, Clock, knows
from cutile.simulator.device.places import Part
from cutile.simulator.faults import Fault, cited

POISON = 0xFF  # a NaN in every float type
RING_SUFFIX = "_slots"  # of the names that lowering gives a ring's buffers

Means = Literal["threads", "atomics", "cp.async", "TMA", "wgmma", "mbarrier"]
_GENERIC_PROXY = ("threads", "atomics", "cp.async")
_AWAITED_BY = {
    **dict.fromkeys(("threads", "atomics"), "have the two meet, at a barrier or an mbarrier, in between"),
    "cp.async": "wait for an mbarrier that the copies arrive on in between",
    "TMA": "wait for the copy in between: a load on its mbarrier, a store by store_commit, store_wait and a warp sync",
    "wgmma": "let a wgmma_wait cover the product, then signal, and wait for that signal in between",
}


class Buffer(NamedTuple):
    """The first of some copies of a buffer. Until allocation, each buffer has a `space` of its own in every block."""

    name: str
    type: BufferType
    start: int
    copies: int
    space: Hashable
    space_bytes: int
    slot: int | None = None

    def at(self, index: int) -> Buffer:
        if not 0 <= index < self.copies:
            raise Fault(
                "out of bounds",
                f"this takes slot {index} of {self.name}, which has {self.copies}",
                "give the cursor and the buffer one depth",
            )
        start, slot = self.start + index * footprint(self.type), (self.slot or 0) + index
        return Buffer(self.name, self.type, start, self.copies - index, self.space, self.space_bytes, slot)

    def __str__(self) -> str:
        return self.name if self.slot is None else f"{self.name}[{self.slot}]"


@dataclass(eq=False, slots=True)
class Touch:
    """An access. It is over for whoever knows that `agent` has reached `tick`. `mask` has the bytes not yet reused."""

    op: Op
    who: str
    means: Means
    writes: bool
    agent: int
    tick: int
    buffer: Buffer
    part: Part
    lane: int | None = None
    mask: int = 0

    def __str__(self) -> str:
        by = self.who if self.means == "threads" else f"{self.means} for {self.who}"
        return f"the {'write to' if self.writes else 'read of'} {self.buffer} by {by} ({cited(self.op)})"


class Memory:
    def __init__(self, size: int) -> None:
        self.bytes = np.full(size + -size % 8, POISON, np.uint8)
        self.touches: dict[tuple[int, int], list[Touch]] = {}  # by the span of their buffer

    def elements(self, buffer: Buffer) -> Array:
        return self.bytes[buffer.start : buffer.start + buffer.type.bytes].view(f"u{buffer.type.dtype.size}")

    def put(self, buffer: Buffer, part: Part, values: Array) -> None:
        elements = self.elements(buffer)
        elements[part.elements] = values.view(elements.dtype)

    def get(self, buffer: Buffer, elements: Array) -> Array:
        return np.asarray(self.elements(buffer)[elements]).view(buffer.type.dtype.numpy)

    def touch(self, new: Touch, known: Clock) -> None:
        """Checks an access against all that it overlaps, for one who knows `known`, and remembers it."""
        start, end = span = new.buffer.start, new.buffer.start + new.buffer.type.bytes
        new.mask = new.part.mask
        if new.mask.bit_length() > end - start:
            raise Fault("out of bounds", f"{new} passes the end of that buffer", "give the box the buffer's swizzle")
        for (first, last), touches in self.touches.items():
            if first < end and start < last:
                mask = new.mask << start - first if start >= first else new.mask >> first - start
                for old in touches:
                    if (new.writes or old.writes) and old.mask & mask and not old.means == new.means == "atomics":
                        _require_order(old, new, known)
                        if new.writes and new.means != "atomics":
                            old.mask &= ~mask
        earlier = self.touches.get(span, ())
        self.touches[span] = [old for old in earlier if old.mask and not _absorbs(new, old)] + [new]


def _absorbs(new: Touch, old: Touch) -> bool:
    """Whether one agent's read can stand for an earlier one, after taking on its bytes if they are of one moment."""
    if new.agent != old.agent or new.writes or old.writes or old.tick > new.tick:
        return False
    if old.tick == new.tick and old.op is new.op:
        new.mask |= old.mask
    return old.mask | new.mask == new.mask


def _require_order(old: Touch, new: Touch, known: Clock) -> None:
    if "mbarrier" in (old.means, new.means):
        raise Fault("out of bounds", f"{new.buffer} and {old.buffer} overlap", "give mbarriers bytes of their own")
    alike = old.part is new.part or old.writes == new.writes or (old.lane == new.lane and old.lane is not None)
    same_lanes = old.agent == new.agent and new.means == "threads" and alike
    if not same_lanes and not knows(known, old.agent, old.tick):
        fix = "put a hopper.sync of the warp in between" if (old.who, old.means) == (new.who, "threads") else None
        raise Fault("race", f"{new} is not ordered after\n  {old}", fix or _AWAITED_BY[old.means])
    crosses = old.means in _GENERIC_PROXY and new.means not in _GENERIC_PROXY and old.writes != new.writes
    if crosses and not knows(known, old.agent + FENCED, old.tick):
        raise Fault(
            "missing fence",
            f"no proxy fence separates {new} from\n  {old}",
            "put a hopper.fence of the proxy after the threads' access, and before they signal",
        )
