"""Runs ops on a tile that may lie past the end of the grid, where they must do no harm."""

from __future__ import annotations

from collections.abc import Callable, Collection

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import has_trait, made_by
from cutile.lowering.rewrite import Index, Replacement, Rewriter, check_bounds, rewrite


def silence(kernel: Op, block: Block, exists: Callable[[Rewriter], Index], harmless: Collection[Op]) -> None:
    """Has all accesses test their bounds, and all effects but the `harmless` ones test whether the tile `exists`.

    A loop that runs until a condition holds takes no steps otherwise, as a spare tile's zeros might never meet it.
    """

    def rule(b: Rewriter, op: Op) -> Replacement:
        check_bounds(op)
        if op.name == "stage.for" and op.get("until"):
            op.operands[1] = exists(b).where(op.operands[1], op.operands[0]).value
        parks = op.name == "stage.store" and made_by(op.operands[1], "stage.workspace")
        if not has_trait(op, "observable") or parks or op in harmless:
            return None

        def keep() -> list[Value]:
            b.block.ops.append(copy := op.clone())
            return copy.results

        return b.branch(exists(b), keep, lambda: [b.constant(0, result.tile) for result in op.results])

    rewrite(kernel, rule, block)
