"""Overlaps the pointwise work between a loop's two products with the products themselves.

    for i: s = mma(q, k[i]); p = f(s); acc = mma(p, v[i], g(acc))

becomes

    s = mma(q, k[0])
    for the steady i:  p = f(s); wait for acc; s = mma(q, k[i + 1]); acc = mma(p, v[i], g(acc)); wait for s alone
    for the rest:      p = f(s); acc = mma(p, v[i], g(acc)); if there is a next step: s = mma(q, k[i + 1])

so that f runs while the last step's second product does. Warpgroups take turns to issue their products, so one's f also
runs under the other's. The last step, and the masked ones before it, go in the second loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from cutile.grammar.nodes import Op, Value, resolved_of, schedule_of
from cutile.lowering.analysis.ir import is_hollow, is_movable, is_pointwise, is_tile
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, alias_types, consumer_registers, registers_of
from cutile.lowering.analysis.rings import least_depth, ring_of
from cutile.lowering.analysis.uses import ancestry, following_from, leading_to, users, wait_for
from cutile.lowering.diagnostics import note, refusal, walk_name
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite
from cutile.lowering.target import WARPGROUP
from cutile.lowering.to_stage.steady_steps import Steady, steady_range

_ON_OTHER_RINGS = ("stage.take", "stage.read", "stage.lookup", "stage.release")


@dataclass
class _Product:
    """Products that add into one sum, with the ops that bracket them. Only the last one's wait is needed."""

    takes: list[Op]
    mmas: list[Op]
    waits: list[Op]
    releases: list[Op]

    @property
    def mma(self) -> Op:
        return self.mmas[-1]

    @property
    def wait(self) -> Op:
        return self.waits[-1]

    @property
    def operands(self) -> list[Value]:
        return [*self.mmas[0].operands, *(x for mma in self.mmas[1:] for x in mma.operands[:2])]

    @property
    def ops(self) -> list[Op]:
        return [*self.takes, *(op for pair in zip(self.mmas, self.waits, strict=True) for op in pair), *self.releases]

    def issue(self, b: Rewriter, mapping: dict[Value, Value]) -> None:
        for mma, wait in zip(self.mmas, self.waits, strict=True):
            b.copy([mma], mapping)
            mapping[wait.result] = mapping[mma.result]


@dataclass
class _Plan:
    loop: Op
    head: _Product
    tail: _Product
    feed: list[Op]  # what the head needs of the body
    early: list[Op]  # what may run while the last step's tail does
    operand: list[Op]  # what writes the tail's register operand, or reads it
    rescale: list[Op]  # what leads from the carried sum to the tail
    position: int  # of that sum among the carried values


def overlap_products(kernel: Op) -> Op:
    schedule, resolved, rotated = schedule_of(kernel), resolved_of(kernel), []
    warpgroups = 1 if resolved.pingpong else resolved.warpgroups

    def rule(b: Rewriter, loop: Op) -> Replacement:
        allowed = loop.name == "stage.for" and schedule.overlap is not False and resolved.producer
        if not allowed or (plan := _plan(loop)) is None:
            return None
        threads = warpgroups * WARPGROUP
        needed = Liveness(loop).pressure(plan.tail.mma, threads) + registers_of(plan.head.mma.results, threads)
        needed += SPARE_REGISTERS
        if not schedule.overlap and needed > consumer_registers(kernel):
            note(kernel, f"{walk_name(loop)} is not overlapped: that would take about {needed} registers")
            return None
        note(kernel, f"{walk_name(loop)} issues its first product a step early, to overlap pointwise work")
        rotated.append(loop)
        return _Rotation(b, plan, take_turns=warpgroups > 1).build()

    rewrite(kernel, rule)
    if schedule.overlap and not rotated and not is_hollow(kernel):
        reason = "no walk has two products of which the first feeds the second, with rings that a producer fills"
        raise refusal(kernel, "overlap", reason, "leave overlap unset, or give the rings a depth of at least 2")
    return kernel


def _sums(loop: Op) -> list[list[Op]]:
    """The loop's products, with each that only adds into the one before it in the same list as that."""
    uses, sums = users(loop), list[list[Op]]()
    for mma in (op for op in loop.body.ops if op.name == "stage.mma"):
        before = wait_for(sums[-1][-1], loop.body.ops).result if sums else None
        if before and mma.operands[2:] == [before] and uses[before] == [mma] and mma["rows"] == sums[-1][-1]["rows"]:
            sums[-1].append(mma)
        else:
            sums.append([mma])
    return sums


def _product(mmas: list[Op], loop: Op) -> _Product | None:
    ops, operands = loop.body.ops, {operand for mma in mmas for operand in mma.operands}
    takes = [op for op in ops if op.name == "stage.take" and not operands.isdisjoint(op.results)]
    rings = [take.operands[0] for take in takes]
    if any(least_depth(ring_of(take)) < 2 for take in takes):
        return None
    releases = [op for op in ops if op.name == "stage.release" and op.operands[0] in rings]
    return _Product(takes, mmas, [wait_for(mma, ops) for mma in mmas], releases)


def _plan(loop: Op) -> _Plan | None:
    ops, yielded = loop.body.ops, loop.body.yielded
    products = [_product(mmas, loop) for mmas in _sums(loop)]
    if any(op.name == "stage.view" for op in ops):
        return None
    if len(products) != 2 or products[0] is None or products[1] is None or products[1].mmas[1:]:
        return None
    head, tail = products[0], products[1]
    rest = [op for op in ops if op not in head.ops + tail.ops and op.name != "tile.yield"]
    fed, total = ancestry(head.operands), tail.wait.result
    feed, beside = leading_to(head.operands, rest), {op for op in rest if op.name in _ON_OTHER_RINGS}
    readers = following_from((buffer for take in head.takes + tail.takes for buffer in take.results), rest)
    if not beside.isdisjoint(feed + readers) or not all(is_movable(op) or op in beside for op in rest):
        return None
    if not fed.isdisjoint(loop.body.arguments[1:]) or set(head.takes) & set(tail.takes):
        return None
    if [op.name for op in users(loop)[total]] != ["tile.yield"] or head.wait.result not in ancestry(tail.mma.operands):
        return None
    position = yielded.index(total)
    rescale = following_from([loop.body.arguments[1 + position]], rest)
    scaled = {loop.body.arguments[1 + position], *(op.result for op in rescale)}
    if not all(map(is_pointwise, rescale)) or not scaled.isdisjoint(yielded + tail.mma.operands[:2]):
        return None
    types = alias_types(tail.mma.operands[0], loop)
    aliases = [value for value in (*loop.body.arguments, *(r for op in ops for r in op.results)) if value.type in types]
    if not all(value.source in rest and value.source not in beside for value in aliases):
        return None
    late = {*(value.source for value in aliases), *following_from(aliases, rest)}
    operand = [op for op in rest if op in late and op not in rescale]
    early = [op for op in rest if op not in rescale + operand]
    return _Plan(loop, head, tail, feed, early, operand, rescale, position)


class _Rotation:
    def __init__(self, builder: Rewriter, plan: _Plan, take_turns: bool) -> None:
        self.b, self.plan, self.take_turns = builder, plan, take_turns
        self.start, self.stop = (builder.index(bound) for bound in plan.loop.operands[:2])

    def build(self) -> list[Value]:
        b, plan = self.b, self.plan
        steady = steady_range(b, plan.loop, self.stop - 1)
        state = [*plan.loop.operands[2:], self.head_if_any(self.start)]
        if steady.start:
            state = b.loop(self.start, steady.start, state, partial(self.overlapped_step, None), edge=True)
        state = b.loop(steady.start or self.start, steady.stop, state, partial(self.overlapped_step, steady))
        state[plan.position] = b.value("stage.wait", state[plan.position], pending=0)
        with b.when(self.start < steady.stop):
            b.copy(plan.tail.releases, {})
        return b.loop(steady.stop, self.stop, state, self.last_step, edge=True)[:-1]

    def head_if_any(self, counter: Index) -> Value:
        b, plan = self.b, self.plan

        def head() -> list[Value]:
            mapping = {plan.loop.body.arguments[0]: counter.value}
            b.copy(plan.feed + plan.head.ops, mapping)
            return [mapping[plan.head.wait.result]]

        (result,) = b.branch(counter < self.stop, head, lambda: [b.constant(0, plan.head.wait.result.tile)])
        result.name = plan.head.wait.result.name or "ahead"
        return result

    def enter(self, counter: Index, state: tuple[Value, ...]) -> dict[Value, Value]:
        places = [*self.plan.loop.body.arguments, self.plan.head.wait.result]
        for old, new in zip(places, (counter.value, *state), strict=True):
            new.name = old.name or new.name
        return dict(zip(places, (counter.value, *state), strict=True))

    def carried(self, mapping: dict[Value, Value]) -> list[Value]:
        return [mapping.get(value, value) for value in self.plan.loop.body.yielded]

    def last_step(self, counter: Index, *state: Value) -> list[Value]:
        plan, mapping = self.plan, self.enter(counter, state)
        self.b.copy(plan.early + plan.operand + plan.rescale + plan.tail.ops, mapping)
        return [*self.carried(mapping), self.head_if_any(counter + 1)]

    def overlapped_step(self, steady: Steady | None, counter: Index, *state: Value) -> list[Value]:
        """Left to itself, ptxas would put the early work after the wait. An anchor, then the next take, hold it."""
        b, plan, head, tail = self.b, self.plan, self.plan.head, self.plan.tail
        now = self.enter(counter, state) | (steady.assumed(b) if steady else {})
        ahead = {plan.loop.body.arguments[0]: (counter + 1).value}
        total = plan.loop.body.arguments[1 + plan.position]
        b.copy(plan.early, now)
        later = {operand for op in plan.operand + plan.rescale for operand in op.operands}
        for value in (value for op in plan.early for value in op.results if value in later):
            if is_tile(value.type) and value.dtype.is_float and value.dtype.size == 4:
                b.op("stage.anchor", now[value])
        b.copy(plan.feed + head.takes, ahead)
        now[total] = b.value("stage.wait", now[total], pending=0)
        with b.when(self.start < counter):
            b.copy(tail.releases, {})
        b.copy(plan.operand, now)
        if tail.mma.operands[0].source in plan.operand:  # or the old result of the head would live on beside the new
            b.op("stage.anchor", now[tail.mma.operands[0]])
        self.turn("take")
        head.issue(b, ahead)
        b.copy([*plan.rescale, *tail.takes, tail.mma], now)
        self.turn("pass")
        now[tail.wait.result] = now[tail.mma.result]
        scores = b.value("stage.wait", ahead[head.mma.result], pending=1)
        b.copy(head.releases, {})
        return [*self.carried(now), scores]

    def turn(self, to: str) -> None:
        if self.take_turns:
            self.b.op("stage.turn", to=to)
