"""Lets an op overwrite an operand's registers where that tile is dead afterwards, and gives it a copy elsewhere.

    y = hopper.wgmma (a, b, x); z = math.add (x, y)
    ->  copy = hopper.move (x); y = hopper.wgmma (a, b, copy); z = math.add (x, y)

Some ops have tied operands, whose registers become those of their results. Nothing records which tiles are dead, so
no edit can leave a stale claim: this pass runs again on a kernel that is already in the phase `hopper`.
"""

from __future__ import annotations

from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import is_tile
from cutile.lowering.analysis.liveness import Liveness
from cutile.lowering.rewrite import Rewriter, rewrite

# The first operand that is tied, and the one after the last.
_TIED = {"stage.for": (2, None), "hopper.wgmma": (2, 3), "hopper.wgmma_wait": (0, None), "hopper.map": (0, 1)}


def reuse_registers(kernel: Op) -> Op:
    liveness = Liveness(kernel)

    def rule(b: Rewriter, op: Op) -> None:
        # A map reads each register before it writes it. A loop's body may read any of them in every step.
        last = liveness.times[op.body.ops[-1] if op.name == "hopper.map" else op]
        for i, x in list(enumerate(op.operands))[slice(*_TIED.get(op.name, (0, 0)))]:
            is_local = x in b.block.arguments or x.source in b.block.ops
            if is_tile(x.type) and not (is_local and liveness.lives[x][-1] <= last and op.operands.count(x) == 1):
                op.operands[i] = b.value("hopper.move", x, type=x.type)

    return rewrite(kernel, rule)
