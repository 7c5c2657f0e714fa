"""Has threads read a product's operand from its ring, where they use it, and not load it a second time.

x = stage.load (t, ...); stage.mma (stage.hold (x), ...); ...; y = math.mul (x, z)
->  x = stage.load (t, ...); stage.mma (stage.hold (x), ...); ...; y = math.mul (stage.read (stage.hold (x)), z)
"""

from __future__ import annotations

from cutile.grammar.nodes import Op, Value
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import enclosing, find, is_pointwise
from cutile.lowering.analysis.loads import in_fills, is_known_early, loaded
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def reread_operands(kernel: Op) -> Op:
    paths, filled = enclosing(kernel), in_fills(kernel)
    holds: dict[tuple[Value, Op], Op] = {}
    for hold in find(kernel, "stage.hold"):
        access, path = loaded(hold.operands[0]), paths[hold]
        is_stepped = path[-1].name == "stage.for" and path == paths[hold.operands[0].source or hold]
        if access and access.is_box and is_stepped and is_known_early(hold.operands, path):
            holds.setdefault((hold.operands[0], path[-1]), hold)

    def rule(b: Rewriter, op: Op) -> Replacement:
        for place, x in enumerate(op.operands if is_pointwise(op) and op.result not in filled else ()):
            if hold := holds.get((x, paths[op][-1])):
                op.operands[place] = scratch.read(b, scratch.hold(b, x, hold.result.buffer), x.tile)
        return None

    return rewrite(kernel, rule)
