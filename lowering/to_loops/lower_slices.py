"""Folds slices and renames into the loads that they are of, and says the other changes of shape with windows.

x = stage.load (t, i) [axes: [D]]; y = tile.slice (x) [start: 64]   ->   y = stage.load (t, i + 64) [axes: [D]]
z = tile.concat (x, y)      ->      z = math.where (iota < 64, stage.window (x), stage.window (y) [offset: -64])
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import constant_of, is_movable, made_by
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def lower_slices(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name == "tile.slice":
        return _slice(b, op.operands[0], op["axis"], op["start"], op["size"])
    if op.name == "tile.rename" and (load := _box_load(op.operands[0])):
        axes = tuple(op["axes"].get(axis, axis) for axis in load["axes"])
        return b.value("stage.load", *load.operands, type=op.result.type, axes=axes)
    return _concat(b, op) if op.name == "tile.concat" else None


def _box_load(value: Value) -> Op | None:
    load = made_by(value, "stage.load")
    return load if load and is_movable(load) and Access.of(load).is_box else None


def _window(b: Rewriter, x: Value, axis: str, offset: int, size: int) -> Value:
    if axis not in x.tile.axes:
        return x
    return b.value("stage.window", x, type=ValueType.of(x.dtype, x.tile.sizes | {axis: size}), axis=axis, offset=offset)


def _slice(b: Rewriter, x: Value, axis: str, start: int, size: int) -> Value:
    type = ValueType.of(x.dtype, x.tile.sizes | {axis: size})
    if type == x.type:
        return x
    if (number := constant_of(x)) is not None:
        return b.constant(number, type)
    if mask := made_by(x, "tile.mask"):
        part, count = _slice(b, mask.operands[0], axis, start, size), b.index(mask.operands[1])
        count = count - start if mask["axis"] == axis else count
        if mask["axis"] in type.axes:
            return b.value("tile.mask", part, count.value, **mask.attributes)
        return b.math("where", count > 0, part, mask.get("fill", 0))
    if load := _box_load(x):
        tensor, indices, axes, _ = Access.of(load)
        moved = [b.math("add", index, start * (along == axis)) for index, along in zip(indices, axes, strict=True)]
        return b.value("stage.load", tensor, *moved, type=type, axes=tuple(a if a in type.axes else None for a in axes))
    return _window(b, x, axis, start, size)


def _concat(b: Rewriter, op: Op) -> Value:
    axis, size = op["axis"], op.result.tile.sizes[op["axis"]]
    joined, start = None, 0
    for part in op.operands:
        placed = _window(b, part, axis, -start, size)
        joined = b.math("where", b.iota(axis, size) < start, joined, placed) if joined else placed
        start += part.tile.sizes.get(axis, 1)
    assert joined is not None
    return joined
