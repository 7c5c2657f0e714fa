"""Takes a cumulative sum one digit of its axis at a time, so that only totals cross from lane to lane or warp to warp.

    y = tile.cumsum (x) [over: N]
    ->  x : [N.0 in registers, N.1 in lanes]; y = the sums along N.0 + the sums of its totals before each place of N.1

The sums along one digit add windows of the tile at offsets of 1, 2, 4 and so on.
"""

from __future__ import annotations

from cutile.grammar.dtypes import BOOL, I32
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.to_layout.algebra import by_warp, laid_out, layout_of, regrouped


def lower_scan(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name != "tile.cumsum":
        return None
    x, axis, layout = op.operands[0], op["over"], layout_of(op.operands[0])
    digits = [digit for part in (layout.registers, *by_warp(layout.threads)) for digit in part if digit.axis == axis]
    whole = tuple(digits if op.get("any_order") else sorted(digits, key=lambda digit: digit.stride))
    names = [f"{axis}.{place}" for place in range(len(whole))]
    apart = tuple(Digit(digit.size, name, 1) for digit, name in zip(whole, names, strict=True))
    x = b.value("tile.regroup", x, type=laid_out(x, regrouped(layout, whole, apart)), source=whole, target=apart)
    return b.value("tile.regroup", _sums(b, x, names, True), type=op.result.type, source=apart, target=whole)


def _sums(b: Rewriter, x: Value, axes: list[str], inclusive: bool) -> Value:
    """The sum of all before each place, with the place itself if `inclusive`, along axes given fastest first."""
    axis, *outer = axes
    sums = x if inclusive else _behind(b, x, axis, 1)
    for bit in range((x.tile.sizes[axis] - 1).bit_length()):
        sums = b.value("math.add", sums, _behind(b, sums, axis, 1 << bit), type=x.type)
    if not outer:
        return sums
    rest = laid_out(x, layout_of(x).project(set(x.tile.axes) - {axis}))
    totals = b.value("tile.reduce", x, type=rest, over=axis, by="add")
    return b.value("math.add", sums, _sums(b, totals, outer, False), type=x.type)


def _behind(b: Rewriter, x: Value, axis: str, distance: int) -> Value:
    """What lies so far before each place, or else -0, which changes no sum."""
    line = ValueType(I32, ((axis, x.tile.sizes[axis]),), layout_of(x).project([axis]))
    first = b.value("math.lt", b.value("tile.iota", type=line), b.constant(distance, I32), type=line.with_dtype(BOOL))
    window = b.value("stage.window", x, type=x.type, axis=axis, offset=-distance)
    return b.value("math.where", first, b.constant(-0.0 if x.dtype.is_float else 0, x.dtype), window, type=x.type)
