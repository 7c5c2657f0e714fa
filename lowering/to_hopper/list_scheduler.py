"""Orders straight code on the graph of its dependences, under a budget of registers.

Each product is issued as early as its operands and the registers allow, and each wait gives way to any other work.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import find, has_trait, is_plain, is_tile, within
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, registers_in_layout
from cutile.lowering.analysis.products import products, slot_of
from cutile.lowering.analysis.uses import inputs, wait_for

_ON_RINGS = ("stage.acquire", "stage.reacquire", "stage.release", "stage.put", "stage.publish", "stage.skip")
_FETCHES = ("stage.read", "hopper.permute")


def resources(op: Op) -> Iterator[tuple[Hashable, bool]]:
    """What an op must take its turn at, and whether it only reads that, which others may do beside it.

    Slots are acquired in the order in which they are filled. Scratch buffers may share their memory, so they count as
    one with all other memory. A loop or a branch may make its results in the registers of any tile with elements of
    their size, which a product could be reading.
    """
    for tile in op.operands[:1] if op.name == "stage.mma" else op.results if op.bodies else ():
        if is_tile(tile.type):
            yield ("registers", tile.dtype.size), op.name == "stage.mma"
    for inner in within(op):
        slots = [slot_of(x) for x in inner.operands if isinstance(x.type, BufferType) and inner.name != "stage.view"]
        for slot in slots:
            yield (slot.operands[0], True) if slot else ("memory", inner.name == "stage.mma")
        if inner.name in _ON_RINGS:
            yield inner.operands[0], False
            if inner.name not in ("stage.reacquire", "stage.release"):
                yield "slots", False
        elif not slots and not inner.bodies and inner.name != "stage.wait" and not is_plain(inner):
            yield "memory", False


def aliases(value: Value, ops: Collection[Op]) -> Iterator[Value]:
    """The values that may share a tile's registers, as far back as those that come into some ops."""
    op = value.source
    if is_tile(value.type):
        yield value
        if op and op in ops and (op.bodies or has_trait(op, "may_alias") or op.name == "hopper.move"):
            for x in inputs(op):
                if is_tile(x.type) and x.dtype.size == value.dtype.size and x.dtype is not BOOL:
                    yield from aliases(x, ops)


def _replacements(ops: set[Op], outlive: set[Value]) -> defaultdict[Op, set[tuple[Hashable, bool]]]:
    """More `resources`: a tile that outlives a stretch may be made in the registers of a like one that came into it."""
    found: defaultdict[Op, set[tuple[Hashable, bool]]] = defaultdict(set)
    for mma in products(ops):
        read = (x for x in aliases(mma.operands[0], ops) if x.source not in ops)
        found[mma].update(((x.dtype.size, x.tile.count), True) for x in read)
    wanted = {form for forms in found.values() for form, _ in forms}
    for x in (x for value in outlive for x in aliases(value, ops)):
        op, form = x.source, (x.dtype.size, x.tile.count)
        if op and op in ops and op.name not in ("stage.mma", "stage.wait") and form in wanted:
            found[op].add((form, False))
    return found


class Graph:
    """For each op of a stretch, those that must come `before` it. Some values are `live` into it, some `outlive` it.

    A product reads until its wait. One that only adds into another's result is `chained` to it, with no wait between.
    """

    def __init__(self, ops: list[Op], live: set[Value], outlive: set[Value]) -> None:
        self.ops, self.live, self.outlive = ops, live, outlive
        self.waits = {mma: wait_for(mma, ops) for mma in products(ops)}
        self.loads = {op for op in ops if find(op, "stage.load") and is_plain(op)}
        self.users: defaultdict[Value, list[Op]] = defaultdict(list)
        self.before: dict[Op, set[Op]] = {}
        self.chained: dict[Op, Op] = {}
        own, queues = set(ops), defaultdict[Hashable, list[Op | None]](lambda: [None])  # the last writer, then readers
        replacements = _replacements(own, outlive)
        for op in ops:
            found = [x.source for x in inputs(op)]
            for resource, reads in (*resources(op), *replacements[op]):
                found += queues[resource][:1] if reads else queues[resource]
                queues[resource] = [*queues[resource], self.waits.get(op, op)] if reads else [op]
            self.before[op] = own.intersection(found) - {op}
            for value in inputs(op):
                self.users[value].append(op)
        for mma, wait in self.waits.items():
            later = products(users := self.users[wait.result])
            if later and len(users) == 1 and later[0].operands[2:] == wait.results and wait.result not in outlive:
                self.chained[later[0]] = mma
                self.users[mma.result], self.users[wait.result] = later, []
                self.before[later[0]] = self.before[later[0]] - {wait} | {mma}


def schedule(graph: Graph, budget: int) -> list[Op]:
    """An order of the ops. It is a frugal one if early products would leave too few."""
    eager = ListScheduler(graph, budget)
    if eager.stays_within(budget + SPARE_REGISTERS // 2):
        return eager.order
    frugal = _most_frugal(graph, budget)
    return eager.order if eager.stays_within(frugal.peak) else _anchored(frugal)


def _most_frugal(graph: Graph, budget: int) -> ListScheduler:
    """A product that fits when it is issued may crowd the work that runs under it, so less budget may do better.

    So may the order in which the products were written.
    """
    tried: list[ListScheduler] = []
    for less, as_written in ((1, False), (2, False), (3, True)):
        tried.append(ListScheduler(graph, budget - less * SPARE_REGISTERS, frugal=True))
        for mma in graph.waits if as_written else ():
            tried[-1].reach(mma)
        tried[-1].finish()
        if tried[-1].peak <= budget:
            break
    return min(tried, key=lambda scheduler: scheduler.peak)


def _anchored(scheduler: ListScheduler) -> list[Op]:
    """Holds in place each narrowed tile that waits long for its use. ptxas would put it off, and keep the wide one."""
    order, issued = list[Op](), list(itertools.accumulate(op.name == "stage.mma" for op in scheduler.order))
    times = dict(zip(scheduler.order, issued, strict=True))
    for op in scheduler.order:
        order.append(op)
        if op.name == "math.cast" and op.result.dtype.size < op.operands[0].dtype.size:
            idle = min((times[user] for user in scheduler.users[op.result]), default=0) - times[op]
            if idle > 2 and scheduler.registers.get(op.result, 0) > 1:
                order.append(Op("stage.anchor", [op.result], location=op.location))
    return order


class ListScheduler:
    """Places ops one by one, and keeps count of the tiles that are live and of the waits `due` for products.

    A `frugal` one issues a product ahead of the longest chain only if that makes room, and fetches a tile only just
    before its use.
    """

    def __init__(self, graph: Graph, budget: int, due: dict[Op, list[Op]] | None = None, frugal: bool = False) -> None:
        self.frugal, self.peak = frugal, 0
        self.graph, self.budget, self.waits, self.users = graph, budget, graph.waits, graph.users
        values = graph.live.union(*(op.results for op in graph.ops))
        self.registers = {x: count for x in values if (count := registers_in_layout(x))}
        self.live = graph.live & self.registers.keys()
        self.needs: dict[Op, set[Op]] = {}  # all that must come before an op
        for op in graph.ops:
            self.needs[op] = graph.before[op].union(*(self.needs[earlier] for earlier in graph.before[op]))
        self.unplaced, self.order, self.due = dict.fromkeys(graph.ops), list[Op](), due or {}

    def finish(self, trailing: Collection[Op] = ()) -> list[Op]:
        """The order of all the ops, but for the waits for `trailing` products where nothing needs them."""
        while self.issue():
            pass
        late = {self.waits[mma] for mma in trailing}
        for op in [*self.due, *self.unplaced]:
            if op not in late:
                self.reach(op)
        return self.order

    def stays_within(self, most: int) -> bool:
        """Goes on to the end, unless it takes more than so many registers."""
        while self.peak <= most and self.issue():
            pass
        if self.peak <= most:
            self.finish()
        return self.peak <= most

    def issue(self) -> bool:
        """Places the next product, if there is one."""
        pending = products(self.unplaced)
        if ready := [mma for mma in pending if self.needs[mma].isdisjoint(pending)]:
            self.reach(max(ready, key=self.urgency) if self.frugal else min(ready, key=self.priority))
        return bool(ready)

    def priority(self, mma: Op) -> tuple[int, bool]:
        """First the product that can start soonest, and of those one whose result leaves work to do under the rest."""
        awaited = [place for place, wait in enumerate(self.due) if wait in self.needs[mma]]
        return max(awaited, default=-1), not self.leads_to_work(mma)

    def urgency(self, mma: Op) -> tuple[bool, int, int]:
        """First a product that makes room, then the one that most others wait for, and then the smallest."""
        return self.makes_room(mma), sum(mma in self.needs[other] for other in self.waits), -self.registers[mma.result]

    def makes_room(self, mma: Op) -> bool:
        """Whether a product and the work on its result are the last to need as many registers as that result takes."""
        others = set(products(self.unplaced)) - {mma}
        ops = {op for op in self.unplaced if mma in self.needs[op] and others.isdisjoint(self.needs[op])} - others
        left = {x: self.unplaced.keys() & self.users[x] for x in self.live - self.graph.outlive}
        return sum(self.registers[x] for x in left if left[x] <= ops | {mma}) >= self.registers[mma.result]

    def leads_to_work(self, mma: Op) -> bool:
        adding = products(self.users[mma.result])
        return bool(self.users[self.waits[mma].result]) or any(map(self.leads_to_work, adding))

    def reach(self, goal: Op) -> None:
        """Places an op after all that it needs. A wait, and what is short of registers, give way to other work."""
        while goal in self.unplaced:
            op = self.next_toward(goal)
            if op.name == "stage.wait" or self.is_too_large(op):
                op = self.spare_work(op) or next(iter(self.due), op)
            self.place(op)
            if op.name == "stage.wait":
                self.release_slots(op)

    def release_slots(self, wait: Op) -> None:
        """Frees at once the slots of which a product was the last reader."""
        for op in [op for op in self.unplaced if op.name == "stage.release" and wait in self.graph.before[op]]:
            if self.unplaced.keys().isdisjoint(self.needs[op]):
                self.place(op)

    def next_toward(self, goal: Op) -> Op:
        needed = filter(self.needs[goal].__contains__, self.unplaced)
        if self.frugal:
            goal = next((op for op in needed if op.name not in _FETCHES), goal)
            needed = filter(self.needs[goal].__contains__, self.unplaced)
        return next(needed, goal)

    def free_of(self, held: set[Op]) -> list[Op]:
        """The unplaced ops that need no further product or wait, nor any of some others."""
        blocked = held | self.unplaced.keys() & (*self.waits, *self.waits.values(), *self.due)
        return [op for op in self.unplaced if op not in blocked and blocked.isdisjoint(self.needs[op])]

    def spare_work(self, held: Op) -> Op | None:
        """A release of a slot that nothing reads, or else the next op toward a load or a use of a finished product."""
        free = self.free_of({held})
        releases = (op for op in free if op.name == "stage.release" and self.unplaced.keys().isdisjoint(self.needs[op]))
        loads = (op for op in free if op in self.graph.loads and not self.is_too_large(op))
        uses = (op for op in free if not self.needs[op].isdisjoint(self.waits.values()))
        goal = next(itertools.chain(releases, loads, uses), None)
        return goal and self.next_toward(goal)

    def is_too_large(self, op: Op) -> bool:
        """Whether an op would take the tiles' registers past the budget.

        A read's are taken only a few at a time, unless its users must first wait for a product.
        """
        if op.name == "stage.read" and all(self.needs[x].isdisjoint(self.due) for x in self.users[op.result]):
            return False
        gain = sum(self.registers.get(x, 0) for x in op.results) - sum(self.registers[x] for x in self.last_used(op))
        return gain > 0 and self.taken() + gain > self.budget

    def taken(self) -> int:
        lent = {mma.operands[0] for mmas in self.due.values() for mma in mmas} & self.registers.keys()
        return sum(self.registers[x] for x in self.live | lent)

    def last_used(self, op: Op) -> set[Value]:
        read = op.operands[2:] if op.name == "stage.mma" else inputs(op)
        read = self.graph.chained[op].results if op in self.graph.chained else read
        own = self.live.intersection(read) - self.graph.outlive
        return {x for x in own if all(user is op or user not in self.unplaced for user in self.users[x])}

    def place(self, op: Op) -> None:
        del self.unplaced[op]
        self.order.append(op)
        self.live |= self.registers.keys() & op.results
        waiting, outlive = self.unplaced.keys(), self.graph.outlive
        self.live = {x for x in self.live if x in outlive or not waiting.isdisjoint(self.users[x])}
        if op.name == "stage.mma":
            self.due[self.waits[op]] = [op]
        elif op.name == "stage.wait":
            del self.due[op]
        self.peak = max(self.peak, self.taken())
