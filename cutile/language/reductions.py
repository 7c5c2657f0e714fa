"""Reductions and contractions. Each sees its own identity wherever its operands overhang."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BOOL, F32, I32
from cutile.grammar.errors import TileError
from cutile.language.context import build
from cutile.language.overhang import join_spans, masked, reduced, valid_count
from cutile.language.specs import AxisLike, names_of
from cutile.language.tiles import Tile, add_methods, as_tile, pointwise

__all__ = ["all", "any", "dot", "max", "mean", "min", "prod", "softmax", "sum"]

Over = AxisLike | Sequence[AxisLike]

_SEMIRINGS = {None: "add", "min_plus": "min", "max_plus": "max"}


def require_axes(x: Tile, axes: Sequence[str], verb: str) -> None:
    type = x.value.type
    for axis in axes:
        if axis not in x.spans:
            raise TileError(f"cannot {verb} {type} along {axis}, which it lacks", "name one of the tile's own axes")


def widened(x: object) -> Tile:
    """`x` in the type that it is reduced in."""
    tile = as_tile(x)
    return as_tile(tile, I32 if tile.dtype is BOOL else tile.dtype.arithmetic)


def reduce(x: Tile, over: Over, by: str) -> Tile:
    axes = names_of(over)
    require_axes(as_tile(x), axes, "reduce")
    x = widened(x)
    value = masked(x.value, x.spans, axes, identity(by, x.dtype))
    for axis in axes:
        if x.spans[axis].size > 1:
            value = build().value("tile.reduce", value, over=axis, by=by)
    return Tile(value, reduced(x.spans, axes))


def sum(x: Tile, over: Over) -> Tile:
    """The sum along one axis or several. Like every reduction, it widens narrow types to 32 bits."""
    return reduce(x, over, "add")


def prod(x: Tile, over: Over) -> Tile:
    return reduce(x, over, "mul")


def max(x: Tile, over: Over) -> Tile:
    """The greatest element, or NaN if any is."""
    return reduce(x, over, "max")


def min(x: Tile, over: Over) -> Tile:
    """The least element, or NaN if any is."""
    return reduce(x, over, "min")


def any(x: Tile, over: Over) -> Tile:
    return max(as_tile(x, BOOL), over) > 0


def all(x: Tile, over: Over) -> Tile:
    return min(as_tile(x, BOOL), over) > 0


def mean(x: Tile, over: Over) -> Tile:
    """The mean of the elements that do not overhang, as a float. It is NaN if there are none."""
    x, axes = widened(x), names_of(over)
    x = x if x.dtype.is_float else as_tile(x, F32)
    total, counts = sum(x, axes), [valid_count(x.spans, axis) for axis in axes]
    if None in counts:
        return total / sum(Tile(build().constant(1, x.value.tile.with_dtype(I32)), x.spans), axes)
    return total / math.prod(Tile(count, {}) for count in counts if count)


def softmax(x: Tile, over: Over) -> Tile:
    """`exp(x)`, divided by its sum. Like a reduction, it widens narrow types."""
    x = widened(x)
    weights = pointwise("exp", x - max(x, over))
    return weights / sum(weights, over)


def dot(
    a: Tile,
    b: Tile,
    over: Over,
    *,
    semiring: Literal["min_plus", "max_plus"] | None = None,
    precision: Literal["tf32", "fast"] | None = None,
) -> Tile:
    """Contracts two tiles `over` one axis or several. Other axes that they share are batch axes."""
    if semiring not in tuple(_SEMIRINGS):
        raise TileError(f"there is no semiring {semiring!r}", 'use "min_plus" or "max_plus", or leave it unset')
    if precision not in (None, "tf32", "fast"):
        raise TileError(f"there is no precision {precision!r}", 'use "tf32" or "fast", or leave it unset')
    a, b, axes = as_tile(a), as_tile(b), names_of(over)
    require_axes(a, axes, "contract")
    require_axes(b, axes, "contract")
    spans = join_spans([a.spans, b.spans])
    long_axes = tuple(axis for axis in axes if spans[axis].size > 1)
    if not long_axes:
        a, b = widened(a), widened(b)
        return reduce(a + b if semiring else a * b, axes, _SEMIRINGS[semiring])
    if semiring and (a.dtype.is_integer or a.dtype.size == 1):  # these types cannot hold the result's identity
        a, b = widened(a), widened(b)
    left = masked(a.value, spans, axes, identity(_SEMIRINGS[semiring], a.dtype))
    right = masked(b.value, spans, axes, 0)
    product = build().value("tile.dot", left, right, over=long_axes, semiring=semiring, precision=precision)
    return Tile(product, reduced(spans, axes))


add_methods(sum, prod, max, min, any, all, mean, softmax)
