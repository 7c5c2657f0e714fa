"""Lets an op overwrite an operand's registers where that tile is dead afterwards, and gives it a copy elsewhere.

    y = hopper.wgmma (a, b, x); z = math.add (x, y)
    ->  copy = hopper.move (x); y = hopper.wgmma (a, b, copy); z = math.add (x, y)

Some ops have tied operands, whose registers become those of their results. Nothing records which tiles are dead, so
no edit can leave a stale claim: this pass runs again on a kernel that is already in the phase `hopper`.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import enclosing, is_tile
from cutile.lowering.analysis.liveness import Liveness
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Rewriter, rewrite

# The first operand that is tied, and the one after the last.
_TIED = {"stage.for": (2, None), "hopper.wgmma": (2, 3), "hopper.wgmma_wait": (0, None), "hopper.map": (0, 1)}


def reuse_registers(kernel: Op) -> Op:
    liveness, uses, paths = Liveness(kernel), users(kernel), enclosing(kernel)

    homes: dict[Value | Op, Block] = {}
    for block in (body for op in paths for body in op.bodies):
        homes |= dict.fromkeys([*block.arguments, *block.ops, *(x for op in block.ops for x in op.results)], block)

    def is_dead(x: Value, op: Op, block: Block) -> bool:
        """A map reads each register before it writes it. A loop's body may read any of them in every step.

        Within one arm of a branch, the other arm's uses do not count.
        """
        last = liveness.times[op.body.ops[-1] if op.name == "hopper.map" else op]
        if homes[x] is block:
            return liveness.lives[x][-1] <= last
        branch = paths[op][-1]
        if branch.name != "tile.if" or homes[x] is not homes[branch]:
            return False
        later = (user for user in uses[x] if user is not op and liveness.times[user] > liveness.times[op])
        other = {user for body in branch.bodies if body is not block for user in body.walk()}
        return other.issuperset(later)

    def rule(b: Rewriter, op: Op) -> None:
        for i, x in list(enumerate(op.operands))[slice(*_TIED.get(op.name, (0, 0)))]:
            if is_tile(x.type) and not (op.operands.count(x) == 1 and is_dead(x, op, b.block)):
                op.operands[i] = b.value("hopper.move", x, type=x.type)

    return rewrite(kernel, rule)
