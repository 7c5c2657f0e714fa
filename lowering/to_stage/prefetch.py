"""With no producer, has the threads that compute fill each ring some steps ahead.

    for i: x = stage.take (ring, source(i)); ...
    ->  for j in the first L: stage.put (ring, source(j))
        for i: if i + L is a step: stage.put (ring, source(i + L)) else: stage.publish (ring);  x = stage.acquire (ring)

L is the depth less one, or less two where a slot is released a step late. To prefetch in registers, a step loads the
next one's tiles first and puts them last. A load that is staged in "lanes" is just carried from the step before,
and so is a product's scale, with or without a producer. A producer does the same with the indices of a gather.
"""

from __future__ import annotations

from functools import partial

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Block, Op, Value, resolved_of
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import enclosing, is_movable, is_tile, made_by, maker
from cutile.lowering.analysis.loads import is_known_early
from cutile.lowering.analysis.rings import least_depth, ring_of, sources_of
from cutile.lowering.analysis.teams import scope_threads
from cutile.lowering.analysis.uses import ancestry, inputs, leading_to
from cutile.lowering.diagnostics import note, refusal, walk_name
from cutile.lowering.rewrite import Index, Replacement, Rewriter, check_bounds, rewrite

_MOST_PREFETCHED = 128  # scalars in each thread


def prefetch(kernel: Op) -> Op:
    paths, producer = enclosing(kernel), resolved_of(kernel).producer

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "stage.take" and not producer and paths[op][-1].name != "stage.for":
            b.op("stage.put", *op.operands)
            b.op("stage.publish", op.operands[0])
            return b.op("stage.acquire", op.operands[0]).results
        if op.name != "stage.for":
            return None
        for load in _gather_indices(op) if producer else ():
            _carry_ahead(b, op, load)
        loads = [x for x in op.body.ops if _stays_in_registers(x, op) and is_known_early(x.operands, (op,))]
        ahead = ancestry(
            x for inner in op.body.ops if inner in loads or inner.name == "stage.take" for x in inner.operands
        )
        for load in loads:
            if load.result not in ahead:
                _carry_ahead(b, op, load)
        takes = [] if producer else [inner for inner in op.body.ops if inner.name == "stage.take"]
        if takes and _in_registers(kernel, op, takes, scope_threads(kernel, paths[op])):
            for take in takes:
                _through_registers(b, op, take)
        else:
            for take in takes:
                _through_slots(b, op, take)
        return None

    return rewrite(kernel, rule)


def _gather_indices(loop: Op) -> list[Op]:
    """The loads of the tiles of indices by which threads fill a step's slots, less those that other loads need."""
    sources = [x for take in loop.body.ops if take.name == "stage.take" for x in sources_of(take)]
    indices = [x for source in sources if source.get("delivery") == "async" for x in source.operands]
    loads = [op for op in leading_to(indices, loop.body.ops) if op.name == "stage.load"]
    loads = [load for load in loads if is_known_early(load.operands, (loop,))]
    needed = ancestry(x for load in loads for x in load.operands)
    return [load for load in loads if is_tile(load.result.type) and load.result not in needed]


def _stays_in_registers(op: Op, loop: Op) -> bool:
    """Whether an op is a load that asks to, or that gives a product's rows a value each, which takes few registers."""
    if op.name != "stage.load" or not is_movable(op):
        return False
    rows = [((), (mma["rows"],)) for mma in loop.body.ops if mma.name == "stage.mma"]
    return op.operands[0].tensor.staging == "lanes" or any(op.result.tile.axes in shapes for shapes in rows)


def _at_step(b: Rewriter, ops: list[Op], loop: Op, values: list[Value], counter: Index) -> list[Value]:
    """The values as another step would compute them. It may be no step of the walk, so its loads check bounds."""
    first, mapping = len(b.block.ops), {loop.body.arguments[0]: counter.value}
    b.copy(leading_to(values, ops), mapping)
    for op in b.block.ops[first:]:
        check_bounds(op)
    return [mapping.get(value, value) for value in values]


def _carry_ahead(b: Rewriter, loop: Op, load: Op) -> None:
    ops, results = loop.body.ops, len(loop.results)
    loop.operands += _at_step(b, ops, loop, load.results, b.index(loop.operands[0]))
    with b.inside(Block()) as ahead:
        following = _at_step(b, ops, loop, load.results, b.index(loop.body.arguments[0]) + 1)
    loop.add_result(load.result.type)
    loop.body.arguments.append(load.result)
    load.result.source = None
    ending = Op("tile.yield", loop.body.yielded + following, location=loop.location)
    loop.body.ops = [*ahead.ops, *(op for op in (ops[:-1] if results else ops) if op is not load), ending]


def _through_slots(b: Rewriter, loop: Op, take: Op) -> None:
    (ring, *sources), ops = take.operands, loop.body.ops
    ahead = least_depth(maker(ring)) - 1 - maker(ring).get("late", False)
    start, stop = b.index(loop.operands[0]), b.index(loop.operands[1])

    def put(counter: Index, free: bool | None = None) -> None:
        b.op("stage.put", ring, *_at_step(b, ops, loop, sources, counter), free=free)

    def publish() -> None:
        b.op("stage.publish", ring)

    if ahead:  # under a meeting by syncs, the last walk's last publish has freed these slots
        b.loop(start, (start + ahead).min(stop), [], partial(put, free=maker(ring)["meeting"] != "barrier" or None))
    with b.inside(Block()) as filling:
        wanted = b.index(loop.body.arguments[0]) + ahead
        if ahead:
            b.branch(wanted < stop, lambda: put(wanted), publish)
        else:
            put(wanted)
            publish()
    ops[ops.index(take) : ops.index(take)] = filling.ops
    take.name, take.operands = "stage.acquire", [ring]


def _in_registers(kernel: Op, loop: Op, takes: list[Op], threads: int) -> bool:
    if loop.get("prefetch", kernel.get("prefetch")) != "registers":
        return False
    sources = [source for take in takes for source in sources_of(take)]
    fixed = any(made_by(value, "stage.take", "stage.acquire") for value in inputs(loop))
    shapes = {len(source["buffer"].shape) for source in sources}
    if fixed or (len(shapes) > 1 and len(sources) > 2):
        why = "an operand is filled only once" if fixed else "scales are staged beside the values"
        note(kernel, f"{walk_name(loop)} prefetches in slots, not in registers, as {why}")
        return False
    scalars = sum(source["buffer"].bytes // source["buffer"].dtype.size for source in sources) // max(threads, 1)
    depth = max(least_depth(ring_of(take)) for take in takes)
    if depth > 2:
        reason, fix = f"the depth is {depth}", "use a depth of 1 or 2"
    elif any(op.get("delivery") != "sync" for op in sources):
        reason, fix = "an operand is not one that threads copy", "deliver all by sync"
    elif scalars > _MOST_PREFETCHED:
        reason, fix = f"each thread would hold {scalars} scalars, not {_MOST_PREFETCHED}", "use smaller tiles"
    else:
        return True
    raise refusal(kernel, "prefetch", reason, f"{fix}, or prefetch='slots'", loop)


def _through_registers(b: Rewriter, loop: Op, take: Op) -> None:
    (ring, *sources), ops = take.operands, list(loop.body.ops)
    start, stop, following = b.index(loop.operands[0]), b.index(loop.operands[1]), Block()

    def fetch(counter: Index) -> list[Value]:
        return [_in_hand(b, source) for source in _at_step(b, ops, loop, sources, counter)]

    with b.when(start < stop):
        b.op("stage.put", ring, *fetch(start))
        b.op("stage.publish", ring)
    with b.inside(following):
        wanted = b.index(loop.body.arguments[0]) + 1
        tiles = fetch(wanted)
    with b.inside(Block()) as putting, b.when(wanted < stop):
        b.op("stage.put", ring, *tiles, free=least_depth(maker(ring)) > 1 or None)
        b.op("stage.publish", ring)
    end = len(ops) - bool(loop.results)
    loop.body.ops = [*following.ops, *ops[:end], *putting.ops, *ops[end:]]
    take.name, take.operands = "stage.acquire", [ring]


def _in_hand(b: Rewriter, source: Value) -> Value:
    """A source whose tile is loaded into registers here."""
    access, buffer = Access.of(maker(source)), maker(source)["buffer"]
    tile = b.value(
        "stage.load", access.tensor, *access.indices, type=ValueType(buffer.dtype, buffer.shape), axes=access.axes
    )
    for axis, count in access.counts.items():
        tile = b.math("where", b.iota(axis, buffer.sizes[axis]) < count, tile, 0)
    computed = b.value("stage.computed", tile, buffer=buffer)
    computed.name = source.name
    return computed
