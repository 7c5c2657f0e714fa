"""Lets an op overwrite an operand's registers where that tile is dead afterwards, and gives it a copy elsewhere.

    y = hopper.wgmma (a, b, x); z = math.add (x, y)
    ->  copy = hopper.move (x); y = hopper.wgmma (a, b, copy); z = math.add (x, y)

Some ops have tied operands, whose registers become those of their results. Nothing records which tiles are dead, so
no edit can leave a stale claim: this pass runs again on a kernel that is already in the phase `hopper`.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import enclosing, find, has_trait, is_tile
from cutile.lowering.analysis.liveness import Liveness
from cutile.lowering.analysis.uses import users, using
from cutile.lowering.rewrite import Rewriter, rewrite

# The first operand that is tied, and the one after the last.
_TIED = {"stage.for": (2, None), "hopper.wgmma": (2, 3), "hopper.wgmma_wait": (0, None), "hopper.map": (0, 1)}


def _overwrite_dead_products(kernel: Op) -> None:
    """Gives a step's product that starts from nothing the registers of an earlier one.

    ptxas takes it to read its own, and would keep those free of everything else all through the loop.
    """
    for loop in find(kernel, "stage.for"):
        ops, dead = loop.body.ops, list[Value]()
        fresh = [op for op in ops if op.name == "hopper.wgmma" and len(op.operands) == 2]
        if len(fresh) < 2 or any(op.get("overwrites") for op in ops):
            continue
        uses, results = users(loop), [x for op in ops if op.name == "hopper.wgmma_wait" for x in op.results]
        last = {x: using(x, ops)[-1] for x in results if uses[x] and not any(_may_keep(op, x) for op in uses[x])}
        for op in ops:
            if op in fresh and (own := next((x for x in reversed(dead) if x.type == op.result.type), None)):
                dead.remove(own)
                op.operands.append(own)
                op.attributes["overwrites"] = True
            dead += [x for x, user in last.items() if user is op]


def _may_keep(op: Op, x: Value) -> bool:
    """Whether a tile's registers may go on holding something after an op that uses it."""
    tied = op.operands[slice(*_TIED.get(op.name, (0, 0)))]
    return x in tied or op.name in ("hopper.wgmma", "hopper.move", "tile.yield") or has_trait(op, "may_alias")


def reuse_registers(kernel: Op) -> Op:
    _overwrite_dead_products(kernel)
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
