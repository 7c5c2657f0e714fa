"""Lets a step skip the masks of a product's size that peeling has left in its loop, if they cut nothing there.

    y = math.where (iota < count, x, 0)      ->      y = tile.if (count < 64) { math.where (iota < count, x, 0) } { x }

Such a mask may be the same in every step, or come round again and again, as in a walk over several axes.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import constant_of, find, is_tile, maker
from cutile.lowering.analysis.uses import leading_to, users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.to_stage.steady_steps import may_cut
from cutile.lowering.transforms.dce import dce


def guard_masks(kernel: Op) -> Op:
    kept = {op: side for loop in find(kernel, "stage.for") if not loop.get("edge") for op, side in _masks(loop).items()}
    if not kept:
        return kernel
    inner = _inner(kept, kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        """Masks on one another share a branch."""
        if op not in kept or op in inner:
            return None
        chain, step = [op], b.block.ops
        while (whole := chain[0].operands[kept[chain[0]]]).source in inner:
            chain.insert(0, maker(whole))
        with b.inside(Block()) as test:
            cuts = may_cut(b, [(mask.operands[0], kept[mask] == 1) for mask in chain])
        if cuts is None:
            return None

        def masked() -> list[Value]:
            tests = leading_to([mask.operands[0] for mask in chain], step)
            b.copy([*(op for op in tests if is_tile(op.results[0].type)), *chain], copies := dict[Value, Value]())
            return [copies[op.result]]

        b.block.ops += test.ops
        return b.branch(cuts, masked, lambda: [whole])

    return dce(rewrite(kernel, rule))


def masks_share_a_branch(loop: Op) -> bool:
    masks = _masks(loop)
    return len(masks.keys() - _inner(masks, loop)) == 1


def _inner(masks: dict[Op, int], root: Op) -> set[Op]:
    """Those of some masks that only another of them uses."""
    uses = users(root)
    return {maker(x) for op, side in masks.items() if (x := op.operands[side]).source in masks and uses[x] == [op]}


def _masks(loop: Op) -> dict[Op, int]:
    """A step's selects that put a constant in a tile of a product's shape, each with that tile's place in it."""
    shapes = {op.result.tile.shape for op in loop.body.ops if op.name == "stage.mma"}
    selects = [op for op in loop.body.ops if op.name == "math.where" and is_tile(op.operands[0].type)]
    return {
        op: side
        for op in selects
        for side in (1, 2)
        if op.result.tile.shape in shapes and op.operands[side].type == op.result.type
        if constant_of(op.operands[side]) is None and constant_of(op.operands[3 - side]) is not None
    }
