"""Moves out of each loop what does not change in it. Loads check their bounds, so those of read operands move too.

stage.for { q = stage.load (queries, m); ... }      ->      q = stage.load (queries, m); stage.for { ... }
"""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import is_movable
from cutile.lowering.rewrite import Rewriter, check_bounds, rewrite


def licm(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def _rule(b: Rewriter, loop: Op) -> None:
    if loop.name != "stage.for":
        return
    varying, kept = set(loop.body.arguments), []
    for op in loop.body.ops:
        if is_movable(op) and varying.isdisjoint(op.operands):
            check_bounds(op)  # the walk may have no steps
            b.block.ops.append(op)
        else:
            varying.update(op.results)
            kept.append(op)
    loop.body.ops = kept
