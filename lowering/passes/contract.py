"""Brings each contraction that suits the tensor cores into the form that they take.

    d = tile.dot (a, b); sum = math.add (acc, d)      ->      sum = tile.dot (a, b, acc)

That form has one axis each of rows, columns and depth, the operand with the rows first, at most 256 columns, and for
fp8 at most 128 of depth, after which the partial sum is promoted to f32. Anything more is cut into slices.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.tiles import Contraction
from cutile.grammar.nodes import Op, Value
from cutile.lowering.hardware import MMA_COLUMNS, MMA_ROWS, suits_tensor_cores, sums_coarsely
from cutile.lowering.rewrite import Replacement, Rewriter, ancestry, constant_of, find, made_by, rewrite, users

_MOST_SLICES = 16
_PROMOTED_DEPTH = 128
_PROMOTED_COLUMNS = 192  # beyond this, the sum and the partial sum do not both fit in registers


def contract(kernel: Op) -> Op:
    uses = users(kernel)
    lone = {dot.result for dot in find(kernel, "tile.dot") if len(uses[dot.result]) == 1}

    def fuse(b: Rewriter, op: Op) -> Replacement:
        for product, addend in (op.operands[::-1], op.operands) if op.name == "math.add" else ():
            dot = made_by(product, "tile.dot")
            if dot and product in lone and len(dot.operands) == 2 and "semiring" not in dot.attributes:
                if addend.type == product.type:
                    b.location = dot.location
                    return b.value("tile.dot", *dot.operands, addend, **dot.attributes)
        return None

    dots = find(rewrite(kernel, fuse), "tile.dot")
    swapped = {dot for dot in dots if _is_better_swapped(dot, dots)}

    def shape(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.dot" or not suits_tensor_cores(op):
            return None
        batch, left, right, over = Contraction.of(op)
        sizes = op.operands[0].tile.sizes | op.operands[1].tile.sizes
        kept = [max(group, key=sizes.__getitem__) for group in (left, right, over) if group]
        if len(kept) < 3 or math.prod(sizes[a] for a in batch + left + right + over if a not in kept) > _MOST_SLICES:
            return None
        operands = op.operands[1::-1] if op in swapped else op.operands[:2]
        addend = [value for value in op.operands[2:] if constant_of(value) != 0]
        limits = dict.fromkeys(sizes, 1) | {axis: sizes[axis] for axis in kept}
        columns = kept[0 if op in swapped else 1]
        limits[columns] = _even_piece(sizes[columns], _PROMOTED_COLUMNS if sums_coarsely(op) else MMA_COLUMNS)
        limits[kept[2]] = _PROMOTED_DEPTH if sums_coarsely(op) else sizes[kept[2]]
        return _sliced(b, op, operands + addend, limits)

    return rewrite(kernel, shape)


def _even_piece(size: int, most: int) -> int:
    return -(-size // -(-size // most) // 16) * 16 if size > most else size


def is_loaded(value: Value) -> bool:
    op = made_by(value, "tile.mask", "tile.rename", "tile.slice")
    return is_loaded(op.operands[0]) if op else made_by(value, "stage.load") is not None


def _is_better_swapped(dot: Op, dots: list[Op]) -> bool:
    """Only the operand with the rows can come from registers, and rows come in 64s where columns come in 8s."""
    a, b = dot.operands[:2]
    _, left, right, _ = Contraction.of(dot)
    if is_loaded(a) != is_loaded(b):
        return is_loaded(a)
    for later in dots:
        if dot.result in ancestry(later.operands[:2]):
            return not set(later["over"]).isdisjoint(left)
    rows, columns = math.prod(a.tile.sizes[axis] for axis in left), math.prod(b.tile.sizes[axis] for axis in right)
    return rows % MMA_ROWS != 0 and -columns % MMA_ROWS * rows < -rows % MMA_ROWS * columns


def _sliced(b: Rewriter, dot: Op, operands: list[Value], limits: dict[str, int]) -> Value:
    """The product, from products of slices that are within `limits`."""
    sizes = operands[0].tile.sizes | operands[1].tile.sizes
    over = tuple(axis for axis in dot["over"] if axis in sizes)
    axis = next((axis for axis in sorted(sizes, key=over.__contains__) if sizes[axis] > limits[axis]), None)
    if axis is None and over:
        return b.value("tile.dot", *operands, over=over, precision=dot.get("precision"))
    if axis is None:  # a last slice of depth 1
        product = b.math("mul", *(b.cast(value, dot.result.dtype) for value in operands[:2]))
        return b.math("add", product, operands[2]) if operands[2:] else product
    parts = []
    for start in range(0, sizes[axis], limits[axis]):
        cut = {"axis": axis, "start": start, "size": min(limits[axis], sizes[axis] - start)}
        pieces = [b.value("tile.slice", value, **cut) if axis in value.tile.axes else value for value in operands]
        parts.append(_sliced(b, dot, pieces[:2] + parts[-1:] if axis in over and parts else pieces, limits))
    return parts[-1] if axis in over else b.value("tile.concat", *parts, axis=axis)
