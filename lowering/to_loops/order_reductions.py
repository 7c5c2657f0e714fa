"""Reduces along the contiguous axis first where one reduction follows another, whichever way they were written.

    y = tile.reduce (tile.reduce (x) [over: ROW]) [over: COLUMN]
    ->  y = tile.reduce (tile.reduce (x) [over: COLUMN]) [over: ROW]

That axis lies in registers and lanes, so the fewest values are then left to cross between warps.
"""

from __future__ import annotations

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.nodes import Op
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.analysis.loads import nearest_unit_axis
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def order_reductions(kernel: Op) -> Op:
    uses = users(kernel)

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.reduce":
            return None
        mask = made_by(op.operands[0], "tile.mask")
        if mask and (mask["axis"] != op["over"] or mask.get("fill", 0) != identity(op["by"], op.result.dtype)):
            return None
        inner = made_by((mask or op).operands[0], "tile.reduce")
        if inner is None or inner["by"] != op["by"] or len(uses[inner.result]) > 1:
            return None
        x = inner.operands[0]
        if nearest_unit_axis(x) != op["over"]:
            return None
        x = b.value("tile.mask", x, mask.operands[1], **mask.attributes) if mask else x
        return b.value("tile.reduce", b.value("tile.reduce", x, **op.attributes), **inner.attributes)

    return rewrite(kernel, rule)
