"""Has one sync do the work of several, where tiles pass through scratch buffers one after another.

    sync (a); write a; sync; sync (b); write b; sync; read a, b; sync (c); write c; sync; read c
    ->  sync (a, b); write a; write b; sync; read a, b; write c; sync; read c

Buffers that are filled together are published together. And a buffer whose memory is already its own at an earlier sync
has no readers to wait for. That lengthens its life, so it is done only while shared memory has the room.
"""

from __future__ import annotations

import itertools

from cutile.grammar.nodes import Block, Op
from cutile.lowering.analysis.ir import find, is_movable, made_by, maker, within
from cutile.lowering.analysis.shared_memory import spare_bytes


def merge_syncs(kernel: Op) -> Op:
    blocks = [body for op in within(kernel) for body in op.bodies]
    if len(find(kernel, "stage.scratch")) < 2 or any(map(_leaves_a_reader_in_flight, blocks)):
        return kernel
    for block in blocks:
        syncs = [op for op in block.ops if op.name == "stage.sync"]
        for earlier, reuse, later in zip(syncs, syncs[1:], syncs[2:], strict=False):
            if reuse.operands and not earlier.operands and _only_fills(block, earlier, reuse, later):
                later.attributes |= earlier.attributes
                block.ops.remove(earlier)
        before = [(op, list(op.operands)) for op in block.ops]
        _claim_early(block)
        if len(block.ops) < len(before) and spare_bytes(kernel) < 0:
            block.ops = [op for op, _ in before]
            for op, operands in before:
                op.operands = operands
    return kernel


def _leaves_a_reader_in_flight(block: Block) -> bool:
    """Whether a product may still be reading a scratch buffer at the next sync."""
    return any(
        op.name == "stage.mma" and any(made_by(x, "stage.scratch") for x in op.operands) and then.get("pending") != 0
        for op, then in itertools.pairwise([*block.ops, Op("tile.yield")])
    )


def _only_fills(block: Block, earlier: Op, reuse: Op, later: Op) -> bool:
    """Whether nothing between two syncs needs the first, as all that happens is that new buffers are written."""
    between = block.ops[block.ops.index(earlier) + 1 : block.ops.index(later)]
    fills = [op for op in between if op.name == "stage.write" and op.operands[1] in reuse.operands]
    return not later.operands and all(
        op is reuse or op in fills or op.name == "stage.scratch" or is_movable(op) for op in between
    )


def _claim_early(block: Block) -> None:
    last = None
    for sync in [op for op in block.ops if op.name == "stage.sync"]:
        buffers = [maker(x) for x in sync.operands]
        if last is None or not buffers or not all(buffer in block.ops for buffer in buffers):
            last = sync
            continue
        block.ops = [op for op in block.ops if op is not sync and op not in buffers]
        block.ops[block.ops.index(last) : block.ops.index(last)] = buffers
        last.operands = last.operands and last.operands + sync.operands
