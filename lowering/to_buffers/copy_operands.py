"""With no rings, gives each product copies of its own, so that shared memory need hold only one product's operands.

    p = stage.mma (stage.hold (x), stage.hold (y))
    ->  xs = stage.scratch; stage.write (x, xs); ...; p = stage.mma (xs, ys)

Left as they are, equal holds would be merged and moved out of loops, and would all be live at once.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering import scratch
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def copy_operands(kernel: Op) -> Op:
    if kernel.get("rings", True):
        return kernel
    uses = users(kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        return scratch.copy_for(b, op, uses[op.result]) if op.name == "stage.hold" else None

    return rewrite(kernel, rule)
