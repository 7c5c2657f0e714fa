"""Gives a step of products two copies of a scratch buffer, so that it need not wait for the last step's readers.

    for i: s = stage.scratch; sync (s); write s; sync; read s
    ->  both = stage.scratch [copies: 2]; sync (both); for i: s = stage.slot (both, i % 2); write s; sync; read s

Whoever writes a copy has passed the sync of the step between, so all have finished with that copy. A loop whose
products trail is left alone, as they may run on from the loop before it, past the first sync.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op
from cutile.lowering.analysis.ir import maker, within
from cutile.lowering.analysis.products import ends_with_none_in_flight
from cutile.lowering.analysis.shared_memory import spare_bytes
from cutile.lowering.rewrite import Rewriter


def alternate_scratch(kernel: Op) -> Op:
    for block in [body for op in within(kernel) for body in op.bodies]:
        for loop in [op for op in block.ops if op.name == "stage.for" and not op.get("edge")]:
            if not ends_with_none_in_flight(loop.body.ops):
                continue
            syncs = [op for op in loop.body.ops if op.name == "stage.sync"]
            if syncs[1:] and syncs[0].operands and all(maker(x) in loop.body.ops for x in syncs[0].operands):
                _alternate(kernel, block, loop, syncs[0])
    return kernel


def _alternate(kernel: Op, block: Block, loop: Op, sync: Op) -> None:
    """Leaves the loop as it is if shared memory has no room."""
    b, buffers, before = Rewriter.of(kernel, Block()), [*map(maker, sync.operands)], (block.ops, loop.body.ops)
    b.location, place = sync.location, block.ops.index(loop)
    pairs = [b.value("stage.scratch", type=x.type, copies=2) for x in sync.operands]
    for pair, x in zip(pairs, sync.operands, strict=True):
        pair.name = x.name or "scratch"
    b.op("stage.sync", *pairs)
    with b.inside(Block()) as head:
        parity = (b.index(loop.body.arguments[0]) % 2).narrowed().value
        slots = [b.op("stage.slot", pair, parity) for pair in pairs]
    block.ops = [*block.ops[:place], *b.block.ops, *block.ops[place:]]
    loop.body.ops = [*head.ops, *(op for op in loop.body.ops if op is not sync and op not in buffers)]
    if spare_bytes(kernel) < 0:
        block.ops, loop.body.ops = before
        return
    for slot, buffer in zip(slots, sync.operands, strict=True):
        slot.results, buffer.source = [buffer], slot
