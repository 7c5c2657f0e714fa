"""Gives the rings a producer of their own. Each role runs the kernel's loops, and works out the scalars that it needs.

    for ...: a, b = stage.take (ring, x, y); ...
    ->  stage.roles { for ...: a, b = stage.acquire (ring); ... } { for ...: stage.put (ring, x, y) }

Under ping-pong, a consumer does every other tile, and skips the slots of those between.
"""

from __future__ import annotations

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.nodes import Block, Op, resolved_of
from cutile.lowering.analysis.ir import constant_of, find
from cutile.lowering.analysis.uses import leading_to
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import WARP, WARPGROUP
from cutile.lowering.transforms.dce import dce


def warp_specialize(kernel: Op) -> Op:
    (launch,) = find(kernel, "stage.launch")
    rings = find(launch, "stage.ring")
    if not resolved_of(kernel).producer:
        return kernel
    consumer = Block(ops=[op for op in launch.body.ops if op not in rings])
    producer = _skeleton(kernel, consumer, "stage.put")
    if resolved_of(kernel).pingpong:
        _alternate(kernel, next(op for op in reversed(consumer.ops) if op.name == "stage.for"))
    for op in consumer.walk():
        if op.name == "stage.take":
            op.name, op.operands = "stage.acquire", op.operands[:1]
    b, producers = Rewriter.of(kernel, launch.body), WARPGROUP // WARP
    launch.body.ops, b.location = rings, launch.location
    b.op("stage.roles", bodies=[consumer, producer], consumers=launch["warps"] - producers, producers=producers)
    return dce(kernel)


def _skeleton(kernel: Op, body: Block, action: str) -> Block:
    """A copy of `body` whose only effect is to put or to skip a slot for each one that it takes."""
    b = Rewriter.of(kernel, Block())
    b.copy(body.ops, {})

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
    others = _skeleton(kernel, own, "stage.skip")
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
