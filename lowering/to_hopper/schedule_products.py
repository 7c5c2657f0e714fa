"""Issues each product of a step as early as its operands and the registers allow, and waits as late as its first use.

    s = mma(k, q); wait; p = f(s); t = mma(v, o); wait; a = mma(p, o, a); wait; store(g(t))
    ->  s = mma(k, q); t = mma(v, o); wait for s; p = f(s); a = mma(p, o, a); wait for t; store(g(t)); wait for a

This is list scheduling of each stretch of straight code that has several products, on the graph of its dependences.
Products finish in the order of their issue, from which follows how many a wait may leave in flight.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from cutile.grammar.nodes import Op, Value, schedule_of
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import is_movable, made_by, maker, within
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, consumer_registers, registers_in_layout
from cutile.lowering.analysis.rings import unviewed
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.diagnostics import note, walk_name

_ON_MEMORY = ("stage.scratch", "stage.sync", "stage.write", "stage.read", "stage.lookup", "stage.load", "stage.store")
_ON_RINGS = ("stage.acquire", "stage.release")


def schedule_products(kernel: Op) -> Op:
    if schedule_of(kernel).overlap is False:
        return kernel
    blocks = [(op, body) for op in within(kernel) for body in op.bodies if _waits_for_each(body.ops)]
    if not blocks:
        return kernel
    liveness, budget = Liveness(kernel), consumer_registers(kernel) - SPARE_REGISTERS
    for owner, block in blocks:
        stretches, block.ops = [list(ops) for _, ops in itertools.groupby(block.ops, _can_move)], []
        for ops in stretches:
            schedule = _Schedule(ops, liveness, budget) if len(_products(ops)) > 1 else None
            block.ops += schedule.build() if schedule else ops
            if schedule and schedule.most > 1 and owner.name == "stage.for" and not owner.get("edge"):
                note(kernel, f"{walk_name(owner)} keeps up to {schedule.most} products in flight")
    return kernel


def _products(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if op.name == "stage.mma"]


def _waits_for_each(ops: list[Op]) -> bool:
    """Whether a block has several products and waits for each at once, unlike one that is pipelined across steps."""
    pairs = [(x, y) for x, y in itertools.pairwise(ops) if y.name == "stage.wait" and y["pending"] == 0]
    awaited = [x for x, y in pairs if x.results == y.operands]
    return len(awaited) > 1 and awaited == _products(ops) and len(pairs) == sum(op.name == "stage.wait" for op in ops)


def _can_move(op: Op) -> bool:
    if op.name == "tile.if":
        return all(is_movable(x) or x.name in ("tile.if", "tile.yield", "stage.store") for x in within(op))
    return op.name in ("stage.mma", "stage.wait", *_ON_MEMORY, *_ON_RINGS) or (
        is_movable(op) and op.name != "tile.yield"
    )


def _turns(op: Op) -> Iterator[tuple[Hashable, bool]]:
    """What an op must take its turn at, and whether it only reads that, which others may do beside it.

    Slots are acquired in the order in which they are filled. Scratch buffers may share their memory, so count as one.
    """
    if op.name in _ON_RINGS:
        yield op.operands[0], False
    if op.name == "stage.acquire":
        yield "slots", False
    acquires = [made_by(unviewed(x), "stage.acquire") for x in op.operands if isinstance(x.type, BufferType)]
    for acquire in acquires:
        yield (acquire.operands[0], True) if acquire else ("memory", op.name == "stage.mma")
    if not acquires and any(x.name in _ON_MEMORY and not is_movable(x) for x in within(op)):
        yield "memory", False


def _dependences(ops: list[Op]) -> dict[Op, set[Op]]:
    """For each op, those that must come before it. A product reads until its wait."""
    own, waits = set(ops), {op.operands[0]: op for op in ops if op.name == "stage.wait"}
    before: dict[Op, set[Op]] = {}
    queues: defaultdict[Hashable, list[Op | None]] = defaultdict(lambda: [None])  # the last writer, then its readers
    for op in ops:
        found = [x.source for x in inputs(op)]
        for resource, reads in _turns(op):
            found += queues[resource][:1] if reads else queues[resource]
            reader = waits[op.result] if op.name == "stage.mma" else op
            queues[resource] = [*queues[resource], reader] if reads else [op]
        before[op] = own.intersection(found) - {op}
    return before


class _Schedule:
    """Places the ops of a stretch one by one, and keeps count of the products in flight and the tiles that are live."""

    def __init__(self, ops: list[Op], liveness: Liveness, budget: int) -> None:
        self.ops, self.budget, self.before, self.most = ops, budget, _dependences(ops), 0
        self.waits = {maker(op.operands[0]): op for op in ops if op.name == "stage.wait"}
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in ops:
            for value in inputs(op):
                self.users[value].append(op)
        first, last = liveness.times[ops[0]], max(liveness.times[op] for op in within(ops[-1]))
        lives = {x: life for x, life in liveness.lives.items() if life.start <= last and life.stop > first}
        self.outliving = {x for x, life in lives.items() if life[-1] > last}
        self.registers = {x: count for x in lives if (count := registers_in_layout(x))}
        self.live = {x for x in self.registers if lives[x].start < first}
        self.chain_sums()
        self.needs: dict[Op, set[Op]] = {}  # all that must come before an op
        for op in ops:
            self.needs[op] = self.before[op].union(*(self.needs[earlier] for earlier in self.before[op]))
        self.unplaced, self.order, self.in_flight = dict.fromkeys(ops), list[Op](), list[Op]()

    def chain_sums(self) -> None:
        """A product that only adds into another's result needs no wait between them."""
        for mma in (mma for mma in self.waits if mma.operands[2:]):
            total, wait = mma.operands[2], mma.operands[2].source
            if wait and wait in self.waits.values() and self.users[total] == [mma] and total not in self.outliving:
                mma.operands[2] = wait.operands[0]
                self.users[wait.operands[0]], self.users[total] = [mma], []
                self.before[mma] = self.before[mma] - {wait} | {maker(wait.operands[0])}

    def build(self) -> list[Op]:
        while pending := _products(self.unplaced):
            self.reach(min((mma for mma in pending if self.needs[mma].isdisjoint(pending)), key=self.priority))
        while self.in_flight:
            self.reach(self.waits[self.in_flight[0]])
        return self.order + list(self.unplaced)

    def priority(self, mma: Op) -> tuple[int, bool]:
        """First the product that can start soonest, and of those one whose result leaves work to do under the rest."""
        awaited = [place for place, other in enumerate(self.in_flight) if self.waits[other] in self.needs[mma]]
        return max(awaited, default=-1), not self.leads_to_work(mma)

    def leads_to_work(self, mma: Op) -> bool:
        adding = _products(self.users[mma.result])
        return bool(self.users[self.waits[mma].result]) or any(map(self.leads_to_work, adding))

    def reach(self, goal: Op) -> None:
        """Places an op after all that it needs. A wait, and what is short of registers, give way to other work."""
        while goal in self.unplaced:
            op = next(op for op in self.unplaced if op in self.needs[goal] or op is goal)
            if op.name == "stage.wait" or self.is_too_large(op):
                spare = self.spare_work(op)
                op = spare or (self.waits[self.in_flight[0]] if self.in_flight else op)
            self.place(op)

    def is_ready(self, op: Op) -> bool:
        return self.unplaced.keys().isdisjoint(self.before[op])

    def spare_work(self, held: Op) -> Op | None:
        """A release of a slot that nothing reads, or else the next op toward a load or a use of a finished product."""
        blocked = {held, *(op for op in self.unplaced if op.name in ("stage.mma", "stage.wait"))}
        free = [op for op in self.unplaced if op not in blocked and blocked.isdisjoint(self.needs[op])]
        releases = (op for op in free if op.name == "stage.release" and self.is_ready(op))
        loads = (op for op in free if op.name == "stage.load" and not self.is_too_large(op))
        uses = (op for op in free if not self.needs[op].isdisjoint(self.waits.values()))
        goal = next(itertools.chain(releases, loads, uses), None)
        return goal and next(op for op in free if op in self.needs[goal] or op is goal)

    def is_too_large(self, op: Op) -> bool:
        """Whether an op would take the tiles' registers past the budget. A read's are taken only a few at a time."""
        gain = sum(self.registers.get(x, 0) for x in op.results) - sum(self.registers[x] for x in self.last_used(op))
        lent = {mma.operands[0] for mma in self.in_flight} & self.registers.keys()
        taken = sum(self.registers[x] for x in self.live | lent)
        return gain > 0 and op.name != "stage.read" and taken + gain > self.budget

    def last_used(self, op: Op) -> set[Value]:
        own = self.live.intersection(op.operands[2:] if op.name == "stage.mma" else inputs(op)) - self.outliving
        return {x for x in own if all(user is op or user not in self.unplaced for user in self.users[x])}

    def place(self, op: Op) -> None:
        del self.unplaced[op]
        self.live |= self.registers.keys() & op.results
        self.live = {x for x in self.live if x in self.outliving or not self.unplaced.keys().isdisjoint(self.users[x])}
        if op.name == "stage.mma":
            self.in_flight.append(op)
            self.most = max(self.most, len(self.in_flight))
        if op.name != "stage.wait":
            self.order.append(op)
            return
        product = self.in_flight.pop(0)
        if self.order[-1].name != "stage.wait":
            self.order.append(Op("stage.wait", location=op.location))
        wait = self.order[-1]
        wait.attributes["pending"] = len(self.in_flight)
        if op in self.users[product.result]:  # or else the product that adds into it hands it on
            wait.operands.append(product.result)
            wait.results.append(op.result)
            op.result.source = wait
