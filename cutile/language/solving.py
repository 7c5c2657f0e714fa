"""Triangular matrices within a tile: their inverses, and the systems of equations that they make."""

from __future__ import annotations

from typing import Literal

from cutile.grammar.dtypes import F32
from cutile.grammar.errors import TileError
from cutile.language.context import build
from cutile.language.overhang import masked
from cutile.language.promotion import as_flag
from cutile.language.reductions import dot, require_axes, widened
from cutile.language.shaping import arange, full, rename
from cutile.language.specs import AxisLike, names_of
from cutile.language.tiles import Tile, as_tile, dtype_for, where

__all__ = ["invert_triangular", "solve_triangular"]


def invert_triangular(
    a: Tile,
    rows: AxisLike,
    columns: AxisLike,
    *,
    upper: bool = False,
    unit_diagonal: bool = False,
    precision: Literal["tf32"] | None = None,
) -> Tile:
    """The inverse of the lower triangle of `a`, or of the `upper` one. Other axes are batch axes.

    With `unit_diagonal`, the diagonal counts as ones. As in `dot`, products are taken in the type of `a`, at some
    `precision`, and a narrow type gives float32.
    """
    a, (row, column) = as_tile(a), names_of((columns, rows) if as_flag(upper, "upper") else (rows, columns))
    require_axes(a, [row, column], "invert")
    size = a.spans[row].size
    if size != a.spans[column].size:
        raise TileError(f"cannot invert {a.value.type}, which is not square", f"give {row} and {column} one size")
    if precision not in (None, "tf32"):
        raise TileError(f"there is no precision {precision!r} for an inverse", 'use "tf32", or leave it unset')
    a = a if a.dtype.is_float and a.dtype.size > 1 else as_tile(a, F32)
    if as_flag(unit_diagonal, "unit_diagonal"):
        return _unit_inverse(a, row, column, precision)
    diagonal = where(arange(row, size) == arange(column, size), a, 0).sum(row)
    return _unit_inverse(as_tile(a / diagonal, a.dtype), row, column, precision) / rename(diagonal, {column: row})


def _unit_inverse(a: Tile, rows: str, columns: str, precision: str | None) -> Tile:
    if a.spans[rows].size == 1:
        return full(a.shape, 1, a.dtype.arithmetic)
    inside = masked(a.value, a.spans, [rows, columns], 0)
    return Tile(build().value("tile.invert", inside, rows=rows, columns=columns, precision=precision), a.spans)


def solve_triangular(
    a: Tile,
    b: Tile,
    rows: AxisLike,
    columns: AxisLike,
    *,
    upper: bool = False,
    unit_diagonal: bool = False,
    precision: Literal["tf32"] | None = None,
) -> Tile:
    """The `x` for which the triangle of `a` times `x` is `b`. Both `b` and `x` lie along `rows`.

    The options are those of `invert_triangular`. The last product is taken in the type of `b`, if that has 16 bits.
    """
    inverse = invert_triangular(a, rows, columns, upper=upper, unit_diagonal=unit_diagonal, precision=precision)
    b, (row, column) = as_tile(b), names_of((rows, columns))
    require_axes(b, [row], "solve for")
    depth = f"{column}_solved"  # as b may have the columns' axis too
    dtype = b.dtype if b.dtype.is_float and b.dtype.size == 2 else dtype_for([inverse, widened(b)])
    left, right = rename(as_tile(inverse, dtype), {column: depth}), rename(as_tile(b, dtype), {row: depth})
    return dot(left, right, depth, precision=precision)
