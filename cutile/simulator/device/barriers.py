"""The two ways in which warps wait for each other: mbarriers, which count in phases, and meetings."""

from __future__ import annotations

from collections import deque

from cutile.grammar.dtypes import Array
from cutile.grammar.errors import counted
from cutile.grammar.nodes import Op
from cutile.lowering.target import WARP
from cutile.simulator.device import clocks
from cutile.simulator.device.clocks import Clock
from cutile.simulator.device.places import Part
from cutile.simulator.device.shared import Buffer
from cutile.simulator.device.warps import Block, Wait, Warp, part_of
from cutile.simulator.faults import Fault, cited
from cutile.simulator.interpreter import Running

_NUMBERED_BARRIERS = 16


class Barrier:
    """An mbarrier. A phase ends when it has had its arrivals, and as many bytes have landed as were announced.

    A wait names only a parity, so it must be certain to fall between the phases before and after its own.
    """

    def __init__(self, block: Block, name: str, arrivals: int) -> None:
        self.block, self.name, self.arrivals, self.agent = block, name, arrivals, block.cluster.new_agent()
        self.phase, self.lacking = 0, arrivals
        self.announced = self.landed = self.copies = 0
        self.gathered = self.completed = clocks.START
        self.waiters: list[tuple[Warp, int, Op]] = []  # those that have seen the last phase end
        # For the last two phases and this one, the agents and ticks that imply its end to one who knows them all.
        self.causes: deque[list[tuple[int, int]]] = deque([[]], maxlen=3)

    def __str__(self) -> str:
        return f"{self.name} of block {self.block.rank}" if len(self.block.cluster.blocks) > 1 else self.name

    def arrive(self, op: Op, who: Warp, clock: Clock, count: int = 1, bytes: int = 0) -> None:
        if count > self.lacking:
            raise Fault(
                "wrong count",
                f"{who} brings {counted(count, 'arrival')} to {self}, whose phase {self.phase} lacks {self._lack()}",
                f"give each phase exactly its {counted(self.arrivals, 'arrival')}, and wait before starting the next",
                op.location,
            )
        self.lacking -= count
        self.announced += bytes
        at_once = who.block is self.block and not bytes and op.get("by") != "copies"
        agent = who.agent + clocks.PROGRESS
        self.causes[-1].append((agent, int(clock[agent])) if at_once else (self.agent, self.phase + 1))
        self.gathered = clocks.joined(self.gathered, clock)
        self._settle(op)

    def fill(self, warp: Warp, buffer: Buffer, part: Part, values: Array) -> None:
        """Starts a copy by TMA into this barrier's block, whose bytes count toward the barrier when it lands."""
        op, size = warp.op, part.elements.size * buffer.type.dtype.size
        touch = warp.touch(buffer, part, writes=True, means="TMA", until=(self.agent, clocks.NEVER), block=self.block)
        self.copies += 1
        warp.note("fill", (self.name, self.phase), (buffer,), size)

        def land() -> None:
            self.block.memory(buffer).put(buffer, part, values)
            touch.tick = self.phase + 1
            self.copies -= 1
            self.landed += size
            self._settle(op)

        warp.cluster.in_flight.append(land)

    def _settle(self, op: Op) -> None:
        if self.lacking or self.landed < self.announced:
            return
        if self.landed > self.announced or self.copies:
            raise Fault(
                "wrong count",
                f"phase {self.phase} of {self} expects {self.announced:,} bytes, and its copies bring more",
                "announce the bytes of all the copies that signal it, multicast ones included, once in each phase",
                op.location,
            )
        for warp, tick, wait in self.waiters:
            if not clocks.knows(self.gathered, warp.agent + clocks.PROGRESS, tick):
                raise Fault(
                    "race",
                    f"phase {self.phase} of {self} may end ({cited(op)}) before {warp} has seen the one before end, "
                    "which would leave it waiting",
                    "hold the next phase back until every warp that waits has passed",
                    wait.location,
                )
        self.phase += 1
        self.causes.append([])
        self.completed = self.gathered = clocks.raised(self.gathered, {self.agent: self.phase})
        self.lacking, self.announced, self.landed, self.waiters = self.arrivals, 0, 0, []

    def _lack(self) -> str:
        arrivals = f"{self.lacking} of its {counted(self.arrivals, 'arrival')}"
        missing = self.announced - self.landed
        if missing > 0:
            bytes = f"{missing:,} of its {self.announced:,} bytes"
            return f"{arrivals} and {bytes}" if self.lacking else f"only {bytes}"
        return f"{arrivals}, and has {-missing:,} bytes that nobody announced" if missing else arrivals

    def wait(self, warp: Warp, parity: int) -> Running:
        if self.phase & 1 == parity:
            yield Wait(
                lambda: self.phase & 1 != parity, lambda: f"phase {self.phase} of {self}, which lacks {self._lack()}"
            )
        if self.phase > 1 and not all(clocks.knows(warp.known, *cause) for cause in self.causes[0]):
            raise Fault(
                "race",
                f"{warp} waits for phase {self.phase - 1} of {self} without knowing that phase {self.phase - 2} has "
                "ended, so an earlier phase of the same parity could let it pass",
                "wait for every phase, or take turns with those who wait for the phases between",
            )
        warp.learn(self.completed)
        warp.note("await", (self.name, self.phase - 1))
        self.waiters.append((warp, warp.tick, warp.op))
        return ()


class Meeting:
    """A barrier that lets its warps go on once so many have come."""

    def __init__(self, name: str) -> None:
        self.name, self.expected = name, 0
        self.present: set[Warp] = set()
        self.gathered = clocks.START
        self.outcome: list[Clock] = []  # gets this round's clock when all have come
        self.round = 0

    def attend(self, warp: Warp, warps: int, waits: bool = True) -> Running:
        if warp in self.present or (self.present and warps != self.expected):
            problem = "for the second time" if warp in self.present else f"expecting {warps * WARP} threads"
            raise Fault(
                "wrong count",
                f"{warp} comes to {self.name} {problem}, while it {self._state()}",
                "let each warp come once in each round, and all with one count",
            )
        outcome, key, self.expected = self.outcome, (self, self.round), warps
        self.present.add(warp)
        self.gathered = clocks.joined(self.gathered, warp.publish())
        warp.note("signal", key)
        if len(self.present) == warps:
            outcome.append(self.gathered)
            self.present, self.gathered, self.outcome, self.round = set(), clocks.START, [], self.round + 1
        if waits:
            yield Wait(lambda: bool(outcome), lambda: f"{self.name}, which {self._state()}")
            warp.learn(outcome[0])
            warp.note("await", key)
        return ()

    def _state(self) -> str:
        return f"has {len(self.present) * WARP} of its {self.expected * WARP} threads"


def meet_cluster(warp: Warp) -> Running:
    meeting = part_of(warp.cluster, Meeting, lambda: Meeting("the cluster's barrier"))
    return meeting.attend(warp, warp.cluster.warp_count)


def meet_team(warp: Warp) -> Running:
    if warp.spans_blocks:
        return meet_cluster(warp)
    return part_of(warp.block, (Meeting, "team", warp.team), lambda: Meeting("its team")).attend(warp, warp.team_size)


def meet_numbered(warp: Warp, number: int, threads: int, waits: bool = True) -> Running:
    if not 0 <= number < _NUMBERED_BARRIERS or threads % WARP or threads < WARP:
        message = f"{warp} comes to barrier {number} expecting {threads} threads"
        raise Fault("wrong count", message, f"use one of {_NUMBERED_BARRIERS} barriers, and a whole number of warps")
    meeting = part_of(warp.block, (Meeting, number), lambda: Meeting(f"barrier {number}"))
    return meeting.attend(warp, threads // WARP, waits)
