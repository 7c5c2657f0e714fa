"""Orders each stretch of straight code that has products, and derives its waits and turns from that order.

    s = mma(k, q); wait; p = f(s); t = mma(v, o); wait; a = mma(p, o, a); wait; store(g(t)); release
    ->  s = mma(k, q); t = mma(v, o); wait for s; p = f(s); a = mma(p, o, a); wait for t; store(g(t)); wait; release

Products finish in the order of their issue, from which follows how many a wait may leave in flight. Those that end a
step, add into carried sums and read `late` rings *trail*: the next step waits for them, and releases their slots.

    for i: acc = mma(a, b, acc); wait; release
    ->  for i: acc = mma(a, b, acc); wait for all but that; if i > 0: release
        wait; if there was a step: release
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from cutile.grammar.dtypes import F32
from cutile.grammar.nodes import Block, Op, Value, resolved_of, schedule_of
from cutile.lowering.analysis.ir import enclosing, find, is_plain, is_tile, maker, together, within
from cutile.lowering.analysis.liveness import SPARE_REGISTERS, Liveness, consumer_registers
from cutile.lowering.analysis.products import (
    is_crowded,
    is_long,
    is_straight,
    products,
    rings_read,
    running_sums,
    slot_of,
    waits_for_each,
)
from cutile.lowering.analysis.rings import least_depth, ring_of, slot_bytes
from cutile.lowering.analysis.shared_memory import spare_bytes
from cutile.lowering.analysis.uses import following_from, inputs, wait_for
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.to_hopper.list_scheduler import Graph, ListScheduler, aliases, resources, schedule

_MUCH_WORK = 4  # tiles of a product's size that are made from it
_IN_TILE = 4  # ops around a walk: the kernel, its launch, the roles and the loop over tiles


class _Trail(NamedTuple):
    """What a loop leaves in flight from step to step."""

    products: list[Op]
    places: list[int]  # of their sums among the carried values
    releases: list[Op]


def schedule_products(kernel: Op) -> Op:
    blocks = [(op, body) for op in within(kernel) for body in op.bodies if waits_for_each(body.ops)]
    if not blocks:
        return kernel
    scheduler = _Scheduler(kernel)
    trails = {loop: trail for loop, _ in blocks if (trail := scheduler.trail_of(loop))}
    firsts = _handovers(kernel, trails)
    for owner, block in blocks:
        if owner in trails:
            scheduler.pipeline(owner, trails[owner], firsts[owner])
        elif schedule_of(kernel).overlap is not False:
            scheduler.reorder(owner, block)
    lasts = {last: first for first, last in {first: loop for loop, first in firsts.items()}.items()}
    for block in [body for op in within(kernel) for body in op.bodies]:
        for loop in [op for op in block.ops if op in lasts]:
            _drain(kernel, block, loop, trails[loop], lasts[loop])
    return kernel


def _drain(kernel: Op, block: Block, loop: Op, trail: _Trail, first: Op) -> None:
    """Waits for the last step's products, once the turn at the tensor cores has been passed on."""
    place = block.ops.index(loop) + 1
    place += any(op.name == "stage.turn" and op["to"] == "pass" for op in block.ops[place : place + 1])
    b, after = Rewriter.of(kernel, Block(ops=block.ops[:place])), block.ops[place:]
    b.location, sums = loop.location, [loop.results[i] for i in trail.places]
    if _has_long_epilogue(kernel, loop, after):
        note(kernel, "warpgroups take turns at the epilogue, so that the first is back at the tensor cores sooner")
        b.op("stage.turn", to="take")
        end = len(after) - (after[-1].name == "tile.yield")
        after.insert(end, Op("stage.turn", attributes={"to": "pass"}, location=loop.location))
    _await(b, sums, after)
    with b.when(b.index(first.operands[0]) < loop.operands[1]):
        b.copy(trail.releases, {})
    block.ops = b.block.ops + after


def _has_long_epilogue(kernel: Op, loop: Op, after: list[Op]) -> bool:
    """Whether the warpgroups of a persistent block, which never meet, end each tile with much work on its sums."""
    resolved = resolved_of(kernel)
    if not (resolved.producer and resolved.persistent) or resolved.pingpong or resolved.warpgroups == 1:
        return False
    if find(kernel, "stage.turn", "stage.sync", "stage.arrive") or find(together(after), "stage.mma"):
        return False
    return len(enclosing(kernel)[loop]) == _IN_TILE and _has_much_work(loop.results, after)


def _handovers(kernel: Op, trails: dict[Op, _Trail]) -> dict[Op, Op]:
    """For each loop that trails, the first of the run of peeled loops that hand their products in flight on to it."""
    firsts = {loop: loop for loop in trails}
    for body in (body for op in within(kernel) for body in op.bodies):
        for old, new in itertools.pairwise(op for op in body.ops if not is_plain(op)):
            if old not in trails or new not in trails or old.get("edge") == new.get("edge"):
                continue
            marks = [(trails[x].places, [*map(ring_of, trails[x].releases)]) for x in (old, new)]
            users = [op for op in body.ops if not set(old.results).isdisjoint(inputs(op))]
            goes_on = new.operands[0] is old.operands[1] and new.operands[2:] == old.results
            if goes_on and marks[0] == marks[1] and users == [new]:
                firsts[new] = firsts[old]
    return firsts


def _is_fixed(op: Op) -> bool:
    """Whether nothing may move past an op."""
    return op.name in ("tile.yield", "stage.turn") or bool(op.bodies and find(op, "stage.mma", "stage.wait"))


class _Scheduler:
    def __init__(self, kernel: Op) -> None:
        self.kernel, self.liveness = kernel, Liveness(kernel)
        self.budget, self.spare = consumer_registers(kernel) - SPARE_REGISTERS, spare_bytes(kernel)

    def lives(self, ops: list[Op]) -> tuple[set[Value], set[Value]]:
        """The values that are live where a stretch starts, and those that are where it ends."""
        times, lives = self.liveness.times, self.liveness.lives
        first, last = times[ops[0]], max(times[op] for op in within(ops[-1]))
        return (
            {x for x, life in lives.items() if life.start < first < life.stop},
            {x for x, life in lives.items() if life.start <= last < life[-1]},
        )

    def reorder(self, owner: Op, block: Block) -> None:
        is_lone = is_straight(owner) and len(products(block.ops)) == 1
        stretches, block.ops = [list(ops) for _, ops in itertools.groupby(block.ops, _is_fixed)], []
        for ops in stretches:
            if len(products(ops)) > 1:
                order = schedule(graph := Graph(ops, *self.lives(ops)), self.budget)
                ops = self.with_waits(owner, graph, order)
                ops = _refreshing(ops) if is_crowded(ops) else ops
            block.ops += ops
        if is_lone and not owner.get("edge") and _has_much_work(products(block.ops)[0].results, block.ops):
            block.ops = self.with_turns(block.ops, 1)
        elif resolved_of(self.kernel).producer and _follows_whole_products(block.ops):
            _in_turn(block.ops, products(block.ops))

    def trail_of(self, loop: Op) -> _Trail | None:
        """The products that may trail, if they are the last to be issued: a later one's wait would cover them."""
        ops = loop.body.ops[:-1] if is_straight(loop) and loop.results else []
        if not ops or any(map(_is_fixed, ops)):
            return None
        able = [mma for mma in running_sums(loop) if self.may_trail(mma, loop)]
        if able and len(able) < len(products(ops)):
            order = products(ListScheduler(Graph(ops, *self.lives(ops)), self.budget).finish())
            able = list(itertools.takewhile(able.__contains__, reversed(order)))
            able = able if schedule_of(self.kernel).overlap is not False else []
        rings = rings_read(able, loop)
        if not able or not self.reserve(rings, loop):
            return None
        sums = [wait_for(mma, ops).result for mma in able]
        places = [i for i, value in enumerate(loop.body.yielded) if value in sums]
        return _Trail(able, places, [op for op in ops if op.name == "stage.release" and ring_of(op) in rings])

    def may_trail(self, mma: Op, loop: Op) -> bool:
        rings, read = rings_read([mma], loop), set(aliases(mma.operands[0], loop.body.ops))
        return bool(rings) and all(ring.get("late") for ring in rings) and read.isdisjoint(loop.body.arguments)

    def reserve(self, rings: list[Op], loop: Op) -> bool:
        """Gives rings the slots that they need to hold one a step longer, if shared memory has room."""
        reacquired = [ring_of(op) for op in find(loop, "stage.reacquire")]
        short = [ring for ring in rings if ring in reacquired and least_depth(ring) < 3]
        if (extra := sum(map(slot_bytes, short))) > self.spare or any(ring["most"] < 3 for ring in short):
            return False
        self.spare -= extra
        for ring in short:
            ring.attributes["least"] = 3
        return True

    def pipeline(self, loop: Op, trail: _Trail, first: Op) -> None:
        """Schedules a step that begins with the last one's trailing products in flight."""
        *ops, ending = loop.body.ops
        lives, untouched = self.lives(ops), running_sums(loop)
        totals = {wait_for(mma, ops).result for mma in trail.products if not untouched[mma]}
        read = [x for x, total in zip(loop.body.arguments[1:], ending.operands, strict=True) if total in totals]
        b = Rewriter.of(self.kernel, Block())
        b.location = loop.location
        entry = _await(b, read, loop.body.ops)
        with b.when(b.index(first.operands[0]) < loop.body.arguments[0]):
            b.copy(trail.releases, {})
        graph = Graph([entry, *(op for op in ops if op not in trail.releases)], *lives)
        for op in _held_back(graph, loop, trail):
            graph.before[op].add(entry)
        scheduler = ListScheduler(graph, self.budget, {entry: trail.products})
        if read or any(is_tile(mma.operands[0].type) for mma in trail.products):
            _work_under(scheduler, trail)
        order = scheduler.finish(trail.products)
        order[order.index(entry) + 1 : order.index(entry) + 1] = b.block.ops[1:]
        _replace([ending], {wait.result: mma.result for mma, wait in graph.waits.items() if wait not in order})
        loop.body.ops = [*self.with_waits(loop, graph, order), ending]
        note(self.kernel, f"{walk_name(loop)} keeps a step's products in flight, and frees each slot a step late")

    def with_waits(self, owner: Op, graph: Graph, order: list[Op]) -> list[Op]:
        """Counts the products that each wait may leave in flight, and merges neighbouring waits."""
        issued, ops, most = list[Op](), list[Op](), 0
        for later, earlier in graph.chained.items():
            later.operands[2] = earlier.result
        for op in order:
            if op.name == "stage.mma":
                issued.append(graph.waits[op])
            if op.name != "stage.wait":
                ops.append(op)
                continue
            most, issued = max(most, len(issued)), issued[op in issued :]
            if not ops or ops[-1].name != "stage.wait":
                ops.append(Op("stage.wait", location=op.location))
            ops[-1].attributes["pending"] = len(issued)
            for product, result in zip(op.operands, op.results, strict=True):
                if product.source not in graph.chained.values():  # or else the product that adds into it hands it on
                    ops[-1].operands.append(product)
                    ops[-1].results.append(result)
                    result.source = ops[-1]
        if owner.name != "stage.for":
            return ops
        if most > 1 and not owner.get("edge"):
            note(self.kernel, f"{walk_name(owner)} keeps up to {most} products in flight")
        return self.with_turns(ops, 2) if any(op.name == "stage.wait" and op.results for op in ops) else ops

    def with_turns(self, ops: list[Op], least: int) -> list[Op]:
        """Has warpgroups issue a burst of so many products in turn, so that one's work runs under the next's burst.

        They then stay out of step until they meet. So it is once a step, or else after each meeting, unless they meet
        again before the next product.
        """
        resolved = resolved_of(self.kernel)
        if not resolved.producer or resolved.warpgroups == 1 or resolved.pingpong:
            return ops
        meetings = [op for op in ops if find(op, "stage.sync", "stage.arrive")]
        events = [op for op in ops if op.name == "stage.mma" or op in meetings]
        runs = itertools.groupby(ops, lambda op: op in meetings or bool(find(op, "stage.wait")))
        bursts = [burst for _, run in runs if len(burst := products(run)) >= least]
        if meetings:
            places = {op: place for place, op in enumerate(events)}
            bursts = [x for x in bursts if events[places[x[0]] - 1] in meetings]
            bursts = [x for x in bursts if events[(places[x[-1]] + 1) % len(events)] not in meetings]
        for burst in bursts if meetings else bursts[:1]:
            _in_turn(ops, burst)
        return ops


def _refreshing(ops: list[Op]) -> list[Op]:
    """Saves the registers of addresses by working them out again at the first wait or, in a long step, at each."""
    waits = [op for op in ops if op.name == "stage.wait"]
    for wait in waits if is_long(ops) else waits[:1]:
        ops.insert(ops.index(wait), Op("hopper.refresh", location=wait.location))
    return ops


def _in_turn(ops: list[Op], burst: list[Op]) -> None:
    for to, mma, offset in (("take", burst[0], 0), ("pass", burst[-1], 1)):
        ops.insert(ops.index(mma) + offset, Op("stage.turn", attributes={"to": to}, location=mma.location))


def _follows_whole_products(ops: list[Op]) -> bool:
    """Whether the first warpgroup has more to do in a step than the other, and so should multiply first."""
    return len(products(ops)) == 1 and any(mma.get("whole") for op in ops if op.bodies for mma in find(op, "stage.mma"))


def _has_much_work(results: list[Value], ops: list[Op]) -> bool:
    """Whether threads take about as long over the results of a step's products as the tensor cores may."""
    made = [x for op in following_from(results, ops) for x in op.results if is_tile(x.type)]
    return sum(x.tile.count >= results[0].tile.count for x in made) >= _MUCH_WORK


def _await(b: Rewriter, sums: list[Value], users: list[Op]) -> Op:
    """A wait for all products, whose results some ops then use in place of the sums."""
    wait = b.op("stage.wait", *sums, pending=0)
    for total, result in zip(sums, wait.results, strict=True):
        result.name = total.name
    _replace(users, dict(zip(sums, wait.results, strict=True)))
    return wait


def _replace(ops: list[Op], mapping: dict[Value, Value]) -> None:
    for op in (inner for outer in ops for inner in within(outer)):
        op.operands = [mapping.get(x, x) for x in op.operands]


def _held_back(graph: Graph, loop: Op, trail: _Trail) -> list[Op]:
    """The ops that must follow the wait for the last step's products: those that overwrite what they read.

    So must all products, if threads read a sum. Or else ptxas serialises the loop.
    """
    sources = {x.source for mma in trail.products for x in aliases(mma.operands[0], loop.body.ops)}
    held = [op for op in graph.ops if op in sources]
    read = {x for mma in trail.products for x, _ in resources(mma) if not isinstance(x, Value)}  # slots are kept apart
    held += [op for op in graph.ops if any(x in read and not reads for x, reads in resources(op))]
    return held + (products(graph.ops) if graph.ops[0].results else [])


def _work_under(scheduler: ListScheduler, trail: _Trail) -> None:
    """Starts a step with all that can run under the last one's products, and then waits for those.

    Left to itself, ptxas would put that work after the wait. Anchors, and then the next slot's acquire, hold it.
    """
    entry, *ops = scheduler.graph.ops
    slots = {slot for mma in products(ops) for x in mma.operands if (slot := slot_of(x))}
    free = scheduler.free_of({op for op in slots if op.name == "stage.acquire"})
    work = [op for op in free if not is_plain(op) or any(is_tile(x.type) for x in op.results)]
    early = [op for op in free if op in work or any(op in scheduler.needs[later] for later in work)]
    for op in early:
        scheduler.place(op)
    later = {x for op in scheduler.unplaced for x in inputs(op)}
    _anchor(scheduler, [x for op in early for x in op.results if x in later and is_tile(x.type) and x.dtype is F32])
    for op in scheduler.free_of(set()):
        if op in scheduler.needs[products(ops)[0]]:
            scheduler.place(op)
    scheduler.place(entry)
    for operand in (mma.operands[0] for mma in trail.products if is_tile(mma.operands[0].type)):
        if operand.source in scheduler.free_of(set()):  # or the tile that it is made of would live on beside the next
            scheduler.reach(operand.source)
            _anchor(scheduler, [operand])


def _anchor(scheduler: ListScheduler, tiles: list[Value]) -> None:
    tiles = sorted(tiles, key=lambda x: x.tile.count)
    scheduler.order += [Op("stage.anchor", [x], location=maker(x).location) for x in tiles]
