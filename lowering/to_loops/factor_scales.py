"""Moves scales out of products, so that those can read narrow tiles as they are stored, and add into one another.

    tile.dot (f32(a) * s, f32(b) * t)          ->      tile.dot (a, b) * (s * t), if s and t do not vary along its depth
    tile.dot (a, b) * s + tile.dot (c, d) * s  ->      (tile.dot (a, b) + tile.dot (c, d)) * s

The first is how block-scaled fp8 stays in fp8, whether an operand's `scales=` or the kernel multiplies.
"""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from cutile.grammar.dtypes import BOOL, F32
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.floats import is_scale
from cutile.lowering.analysis.ir import made_by
from cutile.lowering.analysis.loads import is_loaded, unmasked
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.transforms.dce import dce


class _Scaled(NamedTuple):
    """An operand as a stored tile, the scales that multiply it, and the counts of its masks."""

    stored: Value
    scales: list[Value]
    counts: dict[str, Value]


def factor_scales(kernel: Op) -> Op:
    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "math.add":
            return _out_of_sum(b, op, kernel)
        return _out_of_product(b, op) if op.name == "tile.dot" and "semiring" not in op.attributes else None

    return dce(rewrite(kernel, rule))


def _out_of_sum(b: Rewriter, add: Op, kernel: Op) -> Value | None:
    first, second = (made_by(x, "math.mul", "math.div") for x in add.operands)
    if first is None or second is None or first.name != second.name:
        return None
    (x, scale), (y, other) = (
        op.operands[::-1] if op.name == "math.mul" and op.operands[1].tile.shape else op.operands
        for op in (first, second)
    )
    if scale is not other or not is_scale(scale, kernel) or not all(map(_is_sum_of_products, (x, y))):
        return None
    return b.value(first.name, b.math("add", x, y), scale)


def _is_sum_of_products(value: Value) -> bool:
    add = made_by(value, "math.add")
    return all(map(_is_sum_of_products, add.operands)) if add else made_by(value, "tile.dot") is not None


def _out_of_product(b: Rewriter, dot: Op) -> Value | None:
    """Only 8-bit tiles qualify, as their products cannot overflow without the scales."""
    if dot.result.dtype is not F32 or dot.operands[2:]:
        return None
    left, right = sides = [_scaled(b, x, dot["over"]) for x in dot.operands]
    are_narrow = all(x.stored.dtype.size == 1 and x.stored.dtype is not BOOL and is_loaded(x.stored) for x in sides)
    if not are_narrow or left.stored.dtype.is_float != right.stored.dtype.is_float or not left.scales + right.scales:
        return None
    if not {*left.counts, *right.counts} <= {*dot["over"]}:  # padded rows stay zero, whatever their scales are
        return None
    factor = reduce(partial(b.math, "mul"), (b.cast(scale, F32) for scale in left.scales + right.scales))
    for count in dict.fromkeys([*left.counts.values(), *right.counts.values()]):
        factor = b.math("where", b.index(count) > 0, factor, 0.0)  # the scale of mere overhang may be anything
    product = b.value("tile.dot", *(_masked(b, side) for side in sides), over=dot["over"])
    return b.math("mul", b.cast(product, F32), factor)


def _masked(b: Rewriter, operand: _Scaled) -> Value:
    tile = operand.stored
    for axis, count in operand.counts.items():
        tile = b.value("tile.mask", tile, count, axis=axis)
    return tile


def _scaled(b: Rewriter, operand: Value, over: tuple[str, ...]) -> _Scaled:
    (value, counts), scales = unmasked(operand), list[Value]()
    while (product := made_by(value, "math.mul")) and value.dtype.size > 1:
        x, scale = sorted((_unspread(b, x) for x in product.operands), key=lambda x: -x.tile.count)
        if x.type != value.type or not set(over).isdisjoint(scale.tile.axes):
            break
        value, scales = x, [*scales, scale]
    cast = made_by(value, "math.cast")
    return _Scaled(cast.operands[0] if cast and value.dtype.size > 1 else value, scales, counts)


def _unspread(b: Rewriter, value: Value) -> Value:
    """A tile without the broadcast that made it, or that it is a cast of."""
    cast = made_by(value, "math.cast")
    spread = made_by(cast.operands[0] if cast else value, "tile.broadcast")
    return b.cast(spread.operands[0], value.dtype) if spread else value
