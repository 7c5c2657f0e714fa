"""Lets a thread skip a `math.rescale` that would change nothing, as it nearly always would.

    y = math.rescale (x, scale, z)
    ->  needed = hopper.any (z); y = hopper.map (x, needed) { tile.yield (math.rescale (x, scale, z)) }

Where `z` is NaN, so is the exponential that follows, with or without the rescale.
"""

from __future__ import annotations

from cutile.grammar.nodes import Block, Op
from cutile.lowering.analysis.ir import find, is_tile
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def guard_rescale(kernel: Op) -> Op:
    mapped = {op for map in find(kernel, "hopper.map") for op in map.body.ops}

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name != "math.rescale" or op in mapped or not is_tile(op.result.type):
            return None
        body = Block(ops=[copy := op.clone(), Op("tile.yield", [copy.result], location=op.location)])
        return b.op("hopper.map", op.operands[0], b.value("hopper.any", op.operands[2]), bodies=[body]).results

    return rewrite(kernel, rule)
