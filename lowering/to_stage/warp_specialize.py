"""Gives the rings a producer of their own. Each role runs the kernel's loops, and works out the scalars that it needs.

    for ...: a, b = stage.take (ring, x, y); ...
    ->  stage.roles { for ...: a, b = stage.acquire (ring); ... } { for ...: stage.put (ring, x, y) }

Under ping-pong, a consumer does every other tile, and skips the slots of those between. Otherwise, if finding a
tile takes a search, the producer alone does that, and hands the consumers its place through a ring.
"""

from __future__ import annotations

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import BOOL, I32
from cutile.grammar.nodes import Block, Op, Value, axes_of, resolved_of
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import constant_of, find, is_movable, maker
from cutile.lowering.analysis.uses import following_from, inputs, leading_to
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, WARPGROUP, rounded_up
from cutile.lowering.transforms.dce import dce

_NUMBERS = "place.numbers"


def warp_specialize(kernel: Op) -> Op:
    (launch,) = find(kernel, "stage.launch")
    rings = find(launch, "stage.ring")
    if not resolved_of(kernel).producer:
        return kernel
    consumer = Block(ops=[op for op in launch.body.ops if op not in rings])
    producer = _skeleton(kernel, consumer, "stage.put", twins := dict[Value, Value]())
    if resolved_of(kernel).pingpong:
        _alternate(kernel, next(op for op in reversed(consumer.ops) if op.name == "stage.for"))
    elif consumer.ops[-1].name == "stage.for" and (found := _found_together(kernel, consumer.ops[-1])):
        rings.append(_hand_over(kernel, consumer.ops[-1], producer.ops[-1], {x: twins[x] for x in found}))
    for op in consumer.walk():
        if op.name == "stage.take":
            op.name, op.operands = "stage.acquire", op.operands[:1]
    b, producers = Rewriter.of(kernel, launch.body), WARPGROUP // WARP
    launch.body.ops, b.location = rings, launch.location
    b.op("stage.roles", bodies=[consumer, producer], consumers=launch["warps"] - producers, producers=producers)
    return dce(kernel)


def _found_together(kernel: Op, tiles: Op) -> list[Value]:
    """The scalars that the work on a tile takes from a search for it, in which a warp's lanes work together.

    One that is wide, or is known to be a multiple, is worked out again from them, so that it still is.
    """
    ops, integers = tiles.body.ops, Integers(axes_of(kernel))
    found = {x for op in ops if op.name == "stage.team" for x in op.results}
    scalar = [op for op in ops if is_movable(op) and len(op.results) == 1 and _is_scalar(op.result)]
    found.update(op.result for op in following_from(found, scalar))
    used = {x for op in ops if found.isdisjoint(op.results) for x in inputs(op)}
    for op in reversed(scalar):
        if op.result in used & found and (op.result.dtype not in (I32, BOOL) or integers.of(op.result).multiple != 1):
            used = used - {op.result} | {*op.operands}
    return [x for op in ops for x in op.results if x in used and x in found]


def _is_scalar(value: Value) -> bool:
    return isinstance(value.type, ValueType) and not value.type.shape


def _hand_over(kernel: Op, reading: Op, filling: Op, twins: dict[Value, Value]) -> Op:
    """Has the producer, which runs ahead, pass some scalars of each tile to the consumers. Returns the ring."""
    b, size = Rewriter.of(kernel, Block()), rounded_up(len(twins), 4)
    b.location, type = reading.location, BufferType(I32, ((_NUMBERS, size),))
    ring = b.op("stage.ring", buffers=(type,), readers=("threads",), least=2, most=2, meeting="barrier")
    ring.result.name = "place"
    with b.inside(Block()) as putting:
        numbers = b.index(b.constant(0, ValueType(I32, type.shape)))
        for i, twin in enumerate(twins.values()):
            numbers = b.iota(_NUMBERS, size).equals(i).where(b.cast(twin, I32), numbers)
        b.op("stage.put", ring.result, b.value("stage.computed", numbers.value, buffer=type))
        putting.ops[-2].result.name = "place"
    ops = filling.body.ops
    last = max(ops.index(maker(twin)) for twin in twins.values())
    first = next(i for i, op in enumerate(ops) if find(op, "stage.put"))
    needed = leading_to(twins.values(), ops[first : last + 1])
    ops[first:] = [*needed, *putting.ops, *(op for op in ops[first:] if op not in needed)]
    with b.inside(Block()) as taking:
        slot = b.value("stage.acquire", ring.result)
        with b.inside(Block()) as each:
            b.finish([scratch.read(b, slot, ValueType(I32), {_NUMBERS: i}) for i in range(len(twins))])
        read = b.op("stage.team", bodies=[each], threads=WARP).results
        b.op("stage.release", ring.result)
        taken = {old: b.cast(new, old.dtype) for old, new in zip(twins, read, strict=True)}
    for old, new in taken.items():
        new.name = old.name
    for op in reading.body.walk():
        op.operands = [taken.get(x, x) for x in op.operands]
    reading.body.ops[:0] = taking.ops
    return ring


def _skeleton(kernel: Op, body: Block, action: str, twins: dict[Value, Value]) -> Block:
    """A copy of `body` whose only effect is to put or to skip a slot for each one that it takes."""
    b = Rewriter.of(kernel, Block())
    b.copy(body.ops, twins)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "stage.take":
            b.op(action, *(op.operands if action == "stage.put" else (op.operands[0], b.index(1).value)))
        elif op.name == "tile.yield" or DECLARATIONS[op.name].effect != "write":
            return None
        return op.results

    rewrite(kernel, rule, b.block)
    return b.block


def _alternate(kernel: Op, tiles: Op) -> None:
    """Both warpgroups work out what the loop over tiles carries."""
    ops = tiles.body.ops
    both = [*leading_to(tiles.body.yielded, ops), ops[-1]] if tiles.results else []
    own = Block(ops=[op for op in ops if op not in both])
    others = _skeleton(kernel, own, "stage.skip", {})
    rewrite(kernel, _skip_at_once, others)
    spots = [i for i, op in enumerate(own.ops) if find(op, "stage.take", "stage.mma")]
    own.ops.insert(spots[-1] + 1, Op("stage.turn", attributes={"to": "pass"}, location=tiles.location))
    own.ops.insert(spots[0], Op("stage.turn", attributes={"to": "take"}, location=tiles.location))
    b = Rewriter.of(kernel, tiles.body)
    tiles.body.ops, b.location = both[:-1], tiles.location
    mine = ((b.index(tiles.body.arguments[0]) - tiles.operands[0]) % 2).equals(b.position("warpgroup"))
    b.op("tile.if", mine.value, bodies=[own, others])
    tiles.body.ops += both[-1:]


def _skip_at_once(b: Rewriter, loop: Op) -> Replacement:
    skips = find(loop, "stage.skip") if loop.name == "stage.for" else []
    if not skips or not set(skips) <= set(loop.body.ops) or len(find(loop, "stage.for")) > 1:
        return None
    counts = [int(constant_of(skip.operands[1]) or 0) for skip in skips]
    if not all(counts):
        return None
    for skip, count in zip(skips, counts, strict=True):
        b.op("stage.skip", skip.operands[0], ((b.index(loop.operands[1]) - loop.operands[0]).narrowed() * count).value)
    return loop.results
