"""Unrolls a reduction over the few taps of a stencil, so that each thread sums its own outputs in registers.

    x = stage.lookup (window, iota(O) + iota(R)); y = tile.reduce (x * w) [over: R]
    ->  y = stage.lookup (window, iota(O)) * w[0] + stage.lookup (window, iota(O) + 1) * w[1] + ...

No tile then has the taps as an axis, which would multiply its registers and spread each sum over threads.
"""

from __future__ import annotations

from functools import partial, reduce

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import constant_of, find, has_trait, is_movable, is_pointwise, is_tile, made_by, maker
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite

_MOST_TAPS = 8  # along one axis
_MOST_LOOKUPS = 64


def unroll_taps(kernel: Op) -> Op:
    rewrite(kernel, _rule)
    places, integers = {x for op in find(kernel, "stage.lookup") for x in op.operands}, Integers(axes_of(kernel))

    def unclamped(b: Rewriter, op: Op) -> Replacement:
        """A real tap stays within the window, so that its places are a constant away from those of the others."""
        if op.name != "math.min" or op.result not in places:
            return None
        place, last = map(integers.of, op.operands)
        return b.broadcast(op.operands[0], op.result.tile) if place.high <= last.low else None

    return rewrite(kernel, unclamped) if places else kernel


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name != "tile.reduce":
        return None
    x, axis = op.operands[0], op["over"]
    taps, ops = x.tile.sizes[axis], _along(x, axis)
    lookups = sum(inner.name == "stage.lookup" for inner in ops or ())
    if taps > _MOST_TAPS or not 0 < lookups * taps <= _MOST_LOOKUPS:
        return None
    while (mask := made_by(x, "tile.mask")) and mask["axis"] == axis and constant_of(mask.operands[1]) is not None:
        if mask.get("fill", 0) != identity(op["by"], x.dtype):
            break
        x, taps = mask.operands[0], max(min(taps, int(constant_of(mask.operands[1]) or 0)), 1)
    terms = (_at(b, op.operands[0], axis, tap, {}) for tap in range(taps))
    return b.broadcast(reduce(partial(b.math, op["by"]), terms), op.result.tile)


def _along(value: Value, axis: str) -> set[Op] | None:
    """The ops that give a value its places along an axis, if each of them can be redone for one place."""
    found, pending = set[Op](), [value]
    while pending:
        x = pending.pop()
        if not is_tile(x.type) or axis not in x.tile.axes or x.source in found:
            continue
        op = x.source
        plain = op and (is_pointwise(op) or has_trait(op, "generator") or op.name in ("tile.mask", "stage.lookup"))
        if op is None or not (plain or (op.name == "stage.load" and is_movable(op))):
            return None
        if op.name == "stage.lookup" and axis in op.operands[0].buffer.sizes:
            return None
        found.add(op)
        pending += op.operands
    return found


def _at(b: Rewriter, value: Value, axis: str, place: int, made: dict[Value, Value]) -> Value:
    """One place of a value along an axis."""
    if not is_tile(value.type) or axis not in value.tile.axes:
        return value
    if value not in made:
        op, type = maker(value), ValueType.of(value.dtype, value.tile.sizes | {axis: 1})
        operands, attributes = [_at(b, x, axis, place, made) for x in op.operands], dict(op.attributes)
        if op.name == "stage.load":
            operands[1:] = [
                b.math("add", i, place) if a == axis else i for i, a in zip(operands[1:], op["axes"], strict=True)
            ]
            attributes = {"axes": tuple(None if along == axis else along for along in op["axes"])}
        if op.name == "tile.iota":
            made[value] = b.index(place).value
        elif op.name == "tile.mask" and op["axis"] == axis:
            made[value] = b.math("where", b.index(operands[1]) > place, operands[0], op.get("fill", 0))
        else:
            made[value] = b.value(op.name, *operands, type=type, **attributes)
    return made[value]
