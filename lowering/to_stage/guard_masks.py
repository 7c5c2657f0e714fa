"""Lets a step skip the masks of a product's size that peeling has left in its loop, if they cut nothing there.

    y = math.where (iota < count, x, 0)      ->      y = tile.if (count < 64) { math.where (iota < count, x, 0) } { x }

Such a mask may be the same in every step, or come round again and again, as in a walk over several axes.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import constant_of, find, is_tile, maker
from cutile.lowering.analysis.uses import following_from, leading_to, users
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
        chain, step = _chain(op, kept, inner), b.block.ops
        whole = chain[0].operands[kept[chain[0]]]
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
    """Whether one branch can hold all the masks of a product's size that change from step to step."""
    changing, masks = set(following_from(loop.body.arguments, loop.body.ops)), _masks(loop)
    inner = _inner(masks, loop)
    chains = [_chain(op, masks, inner) for op in masks if op not in inner]
    return sum(any(mask.operands[0].source in changing for mask in chain) for chain in chains) <= 1


def _chain(last: Op, masks: dict[Op, int], inner: set[Op]) -> list[Op]:
    """A mask, after those that are only there for it."""
    whole = last.operands[masks[last]]
    return [*_chain(maker(whole), masks, inner), last] if whole.source in inner else [last]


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
