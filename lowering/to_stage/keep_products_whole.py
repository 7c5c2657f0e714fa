"""Gives a deep, narrow product whole to one warpgroup, if a later one of the same step waits for it.

    s = stage.mma (q, k); acc = stage.mma (f(s), v, acc)      ->      s = stage.mma (q, k) [whole: true]; ...

With under 64 columns each, two warpgroups would take longer to read the left operand than one takes to multiply it.
They would also have to meet for each reduction along the columns. `elect_warpgroup` keeps the other from repeating it.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, resolved_of
from cutile.grammar.types import BufferType
from cutile.lowering.analysis.ir import find, made_by, maker
from cutile.lowering.analysis.products import is_straight, products, slot_of
from cutile.lowering.analysis.rings import ring_of
from cutile.lowering.analysis.teams import partition
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.diagnostics import note, walk_name
from cutile.lowering.target import HOPPER

_DEEP = 512  # bytes, from which the reads that are saved outweigh handing the results on


def keep_products_whole(kernel: Op) -> Op:
    resolved = resolved_of(kernel)
    if resolved.warpgroups != 2 or resolved.pingpong or len(find(kernel, "stage.level")) > 1:
        return kernel
    for loop in (loop for loop in find(kernel, "stage.for") if is_straight(loop) and not loop.get("edge")):
        mmas = products(loop.body.ops)
        chain, awaited = _chain(mmas), ancestry(mmas[-1].operands[:1])
        depth = sum(mma.operands[1].buffer.sizes[mma["over"]] * mma.operands[1].dtype.size for mma in chain)
        if chain == mmas[:-1] and depth >= _DEEP and all(_is_narrow(mma) and mma.result in awaited for mma in chain):
            note(kernel, f"in {walk_name(loop)}, one warpgroup does all of the narrow product and what follows it")
            for mma in chain:
                mma.attributes["whole"] = True
                for slot in filter(None, map(slot_of, mma.operands[:2])):
                    ring_of(slot).attributes["idle"] = True
    return kernel


def _chain(mmas: list[Op]) -> list[Op]:
    """The first product, and those after it that each add into the one before."""
    chain = mmas[:1]
    for mma in mmas[1:]:
        wait = made_by(mma.operands[-1], "stage.wait")
        if wait is None or maker(wait.operands[0]) is not chain[-1]:
            break
        chain.append(mma)
    return chain


def _is_narrow(mma: Op) -> bool:
    is_read = isinstance(mma.operands[0].type, BufferType)
    return is_read and partition(mma, 2) == (1, 2) and mma.result.tile.sizes[mma["columns"]] < 2 * HOPPER.mma_rows
