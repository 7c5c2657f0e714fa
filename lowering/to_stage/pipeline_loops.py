"""Gives each product of a loop its stage in a software pipeline, from what it depends on and what depends on it.

A product that needs nothing of earlier products, and feeds later ones, *leads*: it is issued a step early.

    for i: s = mma(q, k[i]); acc = mma(f(s), v[i], g(acc))

    ->  s = mma(q, k[0])
        for the steady i:  p = f(s); s = mma(q, k[i + 1]); acc = mma(p, v[i], g(acc))
        for the rest:      acc = mma(f(s), v[i], g(acc)); if there is a next step: s = mma(q, k[i + 1])

The last step, and the masked ones before it, go in the second loop. A slot that both stages read is reacquired.

A product that only adds into a carried sum may *trail*: be waited for in the next step. Its rings are marked `late`.
Every product is still waited for at once here. `schedule_products` orders each step, and derives the waits from that.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from cutile.grammar.nodes import Op, Value, resolved_of, schedule_of
from cutile.lowering.analysis.ir import find, is_hollow, is_plain, is_tile, made_by
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, consumer_registers, registers_of
from cutile.lowering.analysis.products import is_straight, products, rings_read, running_sums, slot_of
from cutile.lowering.analysis.rings import least_depth, ring_of, slot_bytes
from cutile.lowering.analysis.uses import ancestry, inputs, leading_to, users, wait_for
from cutile.lowering.diagnostics import note, refusal, walk_name
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, WARPGROUP, footprint
from cutile.lowering.to_stage.steady_steps import Steady, steady_range

_ON_SLOTS = ("stage.take", "stage.read", "stage.lookup")


@dataclass
class _Stages:
    """A step cut in two. Both parts have the plain ops that both need, and the takes of the slots that both read."""

    loop: Op
    lead: list[Op]
    rest: list[Op]
    results: list[Value]  # of the leading products, which the rest takes over
    carried: list[int]  # the places of the carried values that the lead needs

    @property
    def shared(self) -> list[Op]:
        return [op for op in self.lead if op.name == "stage.take" and op in self.rest]


def pipeline_loops(kernel: Op) -> Op:
    schedule, producer, rotated = schedule_of(kernel), resolved_of(kernel).producer, []
    uses, freed = users(kernel), list[Value]()

    def rule(b: Rewriter, loop: Op) -> Replacement:
        if not is_straight(loop):
            return [] if loop.name == "stage.release" and loop.operands[0] in freed else None
        sums, stages = running_sums(loop), _stages(loop) if producer and schedule.overlap is not False else None
        if stages and _fits(kernel, stages):
            _mark_late(kernel, loop, list(sums))
            note(kernel, f"{walk_name(loop)} issues its first product a step early, to overlap pointwise work")
            rotated.append(loop)
            freed.extend(rings := _only_led_from(b.block.ops, stages, uses))
            return _Rotation(b, stages, rings).build()
        in_place = [mma for mma, untouched in sums.items() if untouched and not is_tile(mma.operands[0].type)]
        _mark_late(kernel, loop, in_place)  # for the others, the next step would soon have to wait
        return None

    rewrite(kernel, rule)
    if schedule.overlap and not rotated and not is_hollow(kernel):
        reason = "no walk has two products of which the first feeds the second, with rings that a producer fills"
        raise refusal(kernel, "overlap", reason, "leave overlap unset, or give the rings more depth")
    return kernel


def _only_led_from(ops: list[Op], stages: _Stages, uses: dict[Value, list[Op]]) -> list[Value]:
    """The rings with one slot, taken before the loop, that only the lead reads. The last step need not hold them."""
    lead = set(stages.lead) - set(stages.rest)
    takes = [op for op in ops if op.name == "stage.take" and least_depth(ring_of(op)) == 1]
    return [take.operands[0] for take in takes if all(lead.issuperset(uses[x]) for x in take.results)]


def _mark_late(kernel: Op, loop: Op, mmas: list[Op]) -> None:
    """Threads that fill their own ring need a slot for that too."""
    rings, least = rings_read(mmas, loop), 2 if resolved_of(kernel).producer else 3
    if loop.get("prefetch", kernel.get("prefetch")) != "registers" and all(least_depth(x) >= least for x in rings):
        for ring in rings:
            ring.attributes["late"] = True


def _stages(loop: Op) -> _Stages | None:
    """The cut, if some products can lead, and all the others can trail them."""
    ops, sums = loop.body.ops, running_sums(loop)
    waits = {mma: wait_for(mma, ops) for mma in products(ops) if mma not in sums}
    results = [wait.result for wait in waits.values()]
    if not sums or not waits or not ancestry(x for mma in sums for x in mma.operands).issuperset(results):
        return None
    needs = [x for mma in waits for x in mma.operands if not (x in results and x in mma.operands[2:])]
    carried = _carried_into(needs, loop)
    feed, advance = leading_to(needs, ops), leading_to([loop.body.yielded[i] for i in carried], ops)
    if not all(is_plain(op) or op.name in _ON_SLOTS for op in feed) or not all(map(is_plain, advance)):
        return None
    if any(op.name in ("stage.read", "stage.lookup") and not slot_of(op.operands[0]) for op in feed):
        return None
    own, rest, wanted = {*waits, *waits.values()}, list[Op](), set(loop.body.yielded)
    for op in reversed(ops[:-1]):
        if op not in own and (op not in feed or not wanted.isdisjoint(op.results)):
            rest.insert(0, op)
            wanted.update(inputs(op))
    taken = [op.operands[0] for op in feed if op.name == "stage.take" and op not in rest]
    own.update(op for op in rest if op.name == "stage.release" and op.operands[0] in taken)
    lead = [op for op in ops if op in own or op in feed]
    return _Stages(loop, lead, [op for op in rest if op not in own], [x for x in results if x in wanted], carried)


def _carried_into(values: list[Value], loop: Op) -> list[int]:
    """The places of the carried values that some values depend on, through any number of steps."""
    found: list[int] = []
    while True:
        sources = ancestry([*values, *(loop.body.yielded[i] for i in found)])
        before, found = found, [i for i, x in enumerate(loop.body.arguments[1:]) if x in sources]
        if found == before:
            return found


def _fits(kernel: Op, stages: _Stages) -> bool:
    """Whether there are slots and registers for two steps at once. A slot that both stages read is held over three."""
    loop, resolved, shared = stages.loop, resolved_of(kernel), [ring_of(take) for take in stages.shared]
    if any(least_depth(ring) < 2 for ring in rings_read(products(loop.body.ops), loop) + shared):
        return False
    taken = sum(max(least_depth(ring), 3 * (ring in shared)) * slot_bytes(ring) for ring in find(kernel, "stage.ring"))
    taken += sum(map(footprint, (x.buffer for x in users(loop) if made_by(x, "stage.scratch"))))
    if shared and (taken > HOPPER.shared_bytes or any(ring["most"] < 3 for ring in shared)):
        note(kernel, f"{walk_name(loop)} is not overlapped: that would take three slots of {shared[0].result.name}")
        return False
    threads, liveness = WARPGROUP * (1 if resolved.pingpong else resolved.warpgroups), Liveness(loop)
    *others, last = products(stages.rest)
    in_flight = {*stages.results, *(mma.operands[0] for mma in others)} - {last.operands[0]}
    needed = liveness.pressure(last, threads) + registers_of(in_flight, threads) + SPARE_REGISTERS
    if not schedule_of(kernel).overlap and needed > consumer_registers(kernel):
        note(kernel, f"{walk_name(loop)} is not overlapped: that would take about {needed} registers")
        return False
    return True


class _Rotation:
    """Expands the two stages into a prologue, a steady loop and a drain. The lead's results are carried last."""

    def __init__(self, builder: Rewriter, stages: _Stages, freed: list[Value]) -> None:
        self.b, self.stages, self.loop, self.freed = builder, stages, stages.loop, freed
        self.start, self.stop = (builder.index(bound) for bound in self.loop.operands[:2])

    def build(self) -> list[Value]:
        b, initial = self.b, self.loop.operands[2:]
        steady = steady_range(b, self.loop, self.stop - 1)
        state = [*initial, *self.lead_if_any(self.start, initial)]
        self.free_unless(self.start)
        if steady.start:
            state = b.loop(self.start, steady.start, state, partial(self.overlapped_step, None), edge=True)
        state = b.loop(steady.start or self.start, steady.stop, state, partial(self.overlapped_step, steady))
        return b.loop(steady.stop, self.stop, state, self.last_step, edge=True)[: len(initial)]

    def lead(self, counter: Index, carried: list[Value]) -> list[Value]:
        mapping = dict(zip(self.loop.body.arguments, (counter.value, *carried), strict=True))
        self.b.copy(self.stages.lead, mapping)
        return [mapping[result] for result in self.stages.results]

    def lead_if_any(self, counter: Index, carried: list[Value]) -> list[Value]:
        b, olds = self.b, self.stages.results
        results = b.branch(
            counter < self.stop, partial(self.lead, counter, carried), lambda: [b.constant(0, x.tile) for x in olds]
        )
        for old, new in zip(olds, results, strict=True):
            new.name = old.name or "ahead"
        return results

    def free_unless(self, counter: Index) -> None:
        """Releases what only the lead reads, unless there is such a step for it."""
        for ring in self.freed:
            with self.b.when(counter >= self.stop):
                self.b.op("stage.release", ring)

    def enter(self, counter: Index, state: tuple[Value, ...]) -> dict[Value, Value]:
        places = [*self.loop.body.arguments, *self.stages.results]
        mapping = dict(zip(places, (counter.value, *state), strict=True))
        for take in self.stages.shared:
            mapping |= zip(take.results, self.b.op("stage.reacquire", take.operands[0]).results, strict=True)
        for old, new in mapping.items():
            new.name = old.name or new.name
        return mapping

    def carried(self, mapping: dict[Value, Value]) -> list[Value]:
        return [mapping.get(value, value) for value in self.loop.body.yielded]

    def last_step(self, counter: Index, *state: Value) -> list[Value]:
        """Even where no step can follow, it tests for one. Without that, ptxas spills block-sparse attention."""
        self.free_unless(counter + 1)
        self.b.copy(self.stages.rest, now := self.enter(counter, state))
        return [*self.carried(now), *self.lead_if_any(counter + 1, self.carried(now))]

    def overlapped_step(self, steady: Steady | None, counter: Index, *state: Value) -> list[Value]:
        """The lead goes just before the other products and their takes, so that slots are filled as they are needed."""
        b, rest = self.b, self.stages.rest
        now = self.enter(counter, state) | (steady.assumed(b) if steady else {})
        later = {op for mma in products(rest) for op in (mma, *map(slot_of, mma.operands))} - set(self.stages.shared)
        cut = next(place for place, op in enumerate(rest) if op in later)
        advance = leading_to([self.loop.body.yielded[i] for i in self.stages.carried], rest[cut:])
        b.copy(rest[:cut] + advance, now)
        results = self.lead(counter + 1, self.carried(now))
        b.copy(rest[cut:], now)
        return [*self.carried(now), *results]
