"""Lets each thread keep its own part of a running sum, so that lanes and warps add theirs up once, after the loop.

for i: total = total * decay + tile.reduce (x)
->  for i: parts = parts * decay + hopper.fold (x)
    total = tile.reduce (parts)
"""

from __future__ import annotations

import math

from cutile.grammar.dtypes import BOOL, I32
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of, made_by
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.to_layout.algebra import folded, laid_out, layout_of
from cutile.lowering.transforms.dce import dce


def sink_reductions(kernel: Op) -> Op:
    def rule(b: Rewriter, loop: Op) -> Replacement:
        if loop.name != "stage.for" or not any(_running_sum(loop, i) for i in range(len(loop.results))):
            return None
        loop, totals = loop.clone(), {}
        for i in range(len(loop.results)):
            if found := _running_sum(loop, i):
                totals[i] = loop.results[i].type, found[0]["over"]
                _carry_parts(b, loop, i, *found)
        b.block.ops.append(loop)
        return [
            b.value("tile.reduce", result, type=totals[i][0], over=totals[i][1], by="add") if i in totals else result
            for i, result in enumerate(loop.results)
        ]

    return dce(rewrite(kernel, rule))


def _running_sum(loop: Op, position: int) -> tuple[Op, list[Value]] | None:
    """The reduction that is added to a carried value, and the values that lead from the one to the next step's."""
    path, last = [loop.body.arguments[1 + position]], loop.body.yielded[position]
    total = made_by(last, "math.add")
    reduction = next(filter(None, (made_by(x, "tile.reduce") for x in (total.operands if total else ()))), None)
    if reduction is None or reduction["by"] != "add" or reduction.result.type != last.type:
        return None
    uses, axis = users(loop), reduction["over"]
    while (
        len(uses[path[-1]]) == 1
        and (op := uses[path[-1]][0]) in loop.body.ops
        and (_decays(op, path[-1]) or op is total)
    ):
        path.append(op.result)
    spread = axis in folded(layout_of(reduction.operands[0]), axis).shape
    alone = len(uses[last]) == len(uses[reduction.result]) == 1 and reduction in loop.body.ops
    return (reduction, path) if path[-1] is last and spread and alone else None


def _decays(op: Op, total: Value) -> bool:
    """Whether an op multiplies a sum by what cannot be infinite, which would turn the zero parts into NaN."""
    if op.name != "math.mul":
        return False
    factor = op.operands[op.operands[0] is total]
    power = made_by(factor, "math.exp2")
    return _is_never_positive(power.operands[0]) if power else math.isfinite(constant_of(factor) or math.nan)


def _is_never_positive(value: Value) -> bool:
    """Whether a value is `x - max(x, y)`, times positive constants."""
    if product := made_by(value, "math.mul", "math.mul_rn"):
        return (constant_of(product.operands[1]) or 0) > 0 and _is_never_positive(product.operands[0])
    difference = made_by(value, "math.sub")
    top = difference and made_by(difference.operands[1], "math.max")
    return bool(difference and top and difference.operands[0] in top.operands)


def _carry_parts(b: Rewriter, loop: Op, position: int, reduction: Op, path: list[Value]) -> None:
    axis, initial = reduction["over"], loop.operands[2 + position]
    layout = folded(layout_of(reduction.operands[0]), axis)
    type, earlier = laid_out(initial, layout), made_by(initial, "tile.reduce")
    reduction.name = "hopper.fold"
    for value in (*path, reduction.result, loop.results[position]):
        value.type = type
    if earlier and earlier.attributes == reduction.attributes and earlier.operands[0].type == type:
        parts = earlier.operands[0]
    elif constant_of(initial) == 0:
        parts = b.constant(0, type)
    else:
        line = ValueType(I32, ((axis, layout.shape[axis]),), layout.project([axis]))
        first = b.value("math.eq", b.value("tile.iota", type=line), b.constant(0, I32), type=line.with_dtype(BOOL))
        parts = b.value("math.where", first, initial, b.constant(0, type.dtype), type=type)
    loop.operands[2 + position] = parts
