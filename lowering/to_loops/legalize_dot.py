"""Brings each contraction that suits the tensor cores into the form that they take.

    d = tile.dot (a, b); sum = math.add (acc, d)      ->      sum = tile.dot (a, b, acc)

That form has one axis each of rows, columns and depth, the operand with the rows first, at most 256 columns (512 if
there are only 64 rows, as two warpgroups can then take half each), and for fp8 at most 128 of depth, after which the
partial sum is promoted to f32. Anything more is cut into slices.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from cutile.grammar.dialects.tiles import Contraction
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, enclosing, find, inner_scope, is_pointwise, is_tile, made_by
from cutile.lowering.analysis.loads import is_loaded
from cutile.lowering.analysis.uses import ancestry, reachable, users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import HOPPER, suits_tensor_cores, sums_coarsely

_MOST_SLICES = 16
_SMALL_PRODUCT = 2**14
_PROMOTED_DEPTH = 128
_PROMOTED_COLUMNS = 192  # beyond this, the sum and the partial sum do not both fit in registers


def legalize_dot(kernel: Op) -> Op:
    uses = users(kernel)
    lone = {dot.result for dot in find(kernel, "tile.dot") if len(uses[dot.result]) == 1}

    def fuse(b: Rewriter, op: Op) -> Replacement:
        for product, addend in (op.operands[::-1], op.operands) if op.name == "math.add" else ():
            dot = made_by(product, "tile.dot")
            plain = dot and product in lone and len(dot.operands) == 2 and "semiring" not in dot.attributes
            if dot and plain and addend.type == product.type and dot in b.block.ops:
                b.location = dot.location
                return b.value("tile.dot", *dot.operands, addend, **dot.attributes)
        return None

    dots = find(rewrite(kernel, fuse), "tile.dot")
    uses, swapped = users(kernel), dict[Op, bool]()
    for dot in dots:
        swapped[dot] = _is_better_swapped(dot, dots, _rows_of_partner(dot, swapped, uses))
    paths = enclosing(kernel)
    deep = [value.tile for op in paths for value in op.results if is_tile(value.type) and len(value.tile.shape) > 2]
    crowded = {side for type in deep for side in type.shape if side[1] < HOPPER.mma_rows // 2}

    def shape(b: Rewriter, op: Op) -> Replacement:
        if op.name != "tile.dot" or not suits_tensor_cores(op) or inner_scope(paths[op]) in ("warp", "thread"):
            return None
        batch, left, right, over = Contraction.of(op)
        sizes = op.operands[0].tile.sizes | op.operands[1].tile.sizes
        kept = [max(group, key=sizes.__getitem__) for group in (left, right, over) if group]
        slices = math.prod(sizes[axis] for axis in batch + left + right + over if axis not in kept)
        if len(kept) < 3 or slices > _MOST_SLICES:
            return None
        rows, columns = kept[1::-1] if swapped[op] else kept[:2]
        if not _is_worth_padding(sizes[rows], sizes[columns], sizes[kept[2]] * op.operands[0].dtype.size, slices):
            return None
        if (rows, sizes[rows]) in crowded and len(sizes) == 3:  # padding the rows would swell some larger tile
            return None
        operands = op.operands[1::-1] if swapped[op] else op.operands[:2]
        addend = [value for value in op.operands[2:] if constant_of(value) != 0]
        limits = dict.fromkeys(sizes, 1) | {axis: sizes[axis] for axis in kept}
        limits[columns] = _even_piece(sizes[columns], _most_columns(op, sizes[rows], sizes[columns]))
        limits[kept[2]] = _PROMOTED_DEPTH if sums_coarsely(op) else sizes[kept[2]]
        return _sliced(b, op, operands + addend, limits)

    return rewrite(kernel, shape)


def _is_worth_padding(rows: int, columns: int, depth_bytes: int, slices: int) -> bool:
    """A small product that is mostly padding costs less, in time and in memory, on the ordinary units."""
    work, padded = (
        rows * columns * depth_bytes,
        max(rows, HOPPER.mma_rows) * max(columns, 8) * max(depth_bytes, HOPPER.mma_depth_bytes),
    )
    return work >= _SMALL_PRODUCT or padded <= work * (8 if slices == 1 else 2)


def _most_columns(dot: Op, rows: int, columns: int) -> int:
    if sums_coarsely(dot):
        return _PROMOTED_COLUMNS
    halves = rows <= HOPPER.mma_rows and _even_piece(columns, 2 * HOPPER.mma_columns) % 128 == 0
    return HOPPER.mma_columns * (2 if halves else 1)


def _even_piece(size: int, most: int) -> int:
    return -(-size // -(-size // most) // 16) * 16 if size > most else size


def _rows_of_partner(dot: Op, swapped: dict[Op, bool], uses: dict[Value, list[Op]]) -> Sequence[str]:
    """The rows of an earlier product whose result meets this one's element by element, so should have its layout."""

    def neighbours(x: Value) -> Iterator[Value]:
        for op in (*filter(None, [x.source]), *uses[x]):
            tied = op.operands[2:] if op.name == "tile.dot" else op.operands if is_pointwise(op) else []
            if x in tied or x in op.results:
                yield from (y for y in (*tied, *op.results) if is_tile(y.type) and y.tile.shape == x.tile.shape)

    met = reachable([dot.result], neighbours)
    return next((Contraction.of(other)[1 + turned] for other, turned in swapped.items() if other.result in met), ())


def _is_better_swapped(dot: Op, dots: list[Op], partner: Sequence[str]) -> bool:
    """Only the operand with the rows can come from registers, and rows come in 64s where columns come in 8s."""
    operands, (_, left, right, _) = dot.operands[:2], Contraction.of(dot)
    sides = [math.prod(x.tile.sizes[axis] for axis in own) for x, own in zip(operands, (left, right), strict=True)]
    loaded = [is_loaded(x) for x in operands]
    chained = [not ancestry([x]).isdisjoint(other.result for other in dots) for x in operands]
    for i in (0, 1):  # a large decoded operand beside a thin one
        if (
            not loaded[i]
            and not chained[i]
            and sides[i] % HOPPER.mma_rows == 0
            and sides[1 - i] <= HOPPER.mma_rows // 2
        ):
            return i == 1
    if partner and {*partner} in ({*left}, {*right}):
        return {*partner} == {*right}
    for later in dots[dots.index(dot) + 1 :]:  # so that the result is laid out as the next products' left operand
        if dot.result in ancestry(later.operands[:2]):
            return not set(_usual_depth(dot.result, dots) or later["over"]).isdisjoint(left)
    padding = [-sides[i] % HOPPER.mma_rows * sides[1 - i] for i in (0, 1)]
    if chained[0] != chained[1]:  # unless it must change threads anyway, and then suits the columns as well
        turned = _usual_depth(operands[chained[1]], dots) != dot["over"]
        return padding[1] < padding[0] if turned and padding[0] != padding[1] else chained[1]
    return loaded[0] if loaded[0] != loaded[1] else padding[1] < padding[0]


def _usual_depth(value: Value, dots: list[Op]) -> tuple[str, ...] | None:
    """The axes that most of the products sum over which take a computed tile of this one's shape."""
    takers = [dot for dot in dots for x in dot.operands[:2] if x.tile.shape == value.tile.shape and not is_loaded(x)]
    return Counter(dot["over"] for dot in takers).most_common(1)[0][0] if takers else None


def _sliced(b: Rewriter, dot: Op, operands: list[Value], limits: dict[str, int]) -> Value:
    """The product, from products of slices that are within `limits`."""
    sizes = operands[0].tile.sizes | operands[1].tile.sizes
    over = tuple(axis for axis in dot["over"] if axis in sizes)
    axis = next((axis for axis in sorted(sizes, key=over.__contains__) if sizes[axis] > limits[axis]), None)
    if axis is None and over:
        whole = len(sizes) == 3 and len(operands[0].tile.shape) == len(operands[1].tile.shape) == 2
        return b.value("tile.dot", *operands, over=over, precision=dot.get("precision"), tensor_cores=whole or None)
    if axis is None:  # a last slice of depth 1
        product = b.math("mul", *(b.cast(value, dot.result.dtype) for value in operands[:2]))
        return b.math("add", product, operands[2]) if operands[2:] else product
    parts: list[Value] = []
    for start in range(0, sizes[axis], limits[axis]):
        cut: dict[str, Any] = {"axis": axis, "start": start, "size": min(limits[axis], sizes[axis] - start)}
        pieces = [b.value("tile.slice", value, **cut) if axis in value.tile.axes else value for value in operands]
        parts.append(_sliced(b, dot, pieces[:2] + parts[-1:] if axis in over and parts else pieces, limits))
    return parts[-1] if axis in over else b.value("tile.concat", *parts, axis=axis)
