"""Whether a loop may end early."""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import is_plain
from cutile.lowering.analysis.uses import ancestry


def loop_condition(loop: Op) -> Value | None:
    """The condition of a walk or a loop that is a `while`: if it fails, a step does nothing, so it fails ever after."""
    if all(op.name != "tile.if" for op in loop.body.ops):
        return None
    (step, *carried), branch = loop.body.arguments, next(op for op in reversed(loop.body.ops) if op.name == "tile.if")
    otherwise = branch.bodies[1]
    idle = dict(zip(branch.results, otherwise.yielded, strict=True))
    if [idle.get(x, x) for x in loop.body.yielded] != carried or step in ancestry(branch.operands):
        return None
    return branch.operands[0] if all(is_plain(op) for op in loop.body.ops + otherwise.ops if op is not branch) else None
