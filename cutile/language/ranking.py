"""Argmax, argmin, top-k and sorting. Ties go to the lower index."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BOOL
from cutile.grammar.errors import TileError
from cutile.language import reductions, shaping
from cutile.language.context import build, current
from cutile.language.overhang import Condition, Span, absolute_index, join_spans, limits_along, reduced, sizes_of
from cutile.language.promotion import as_flag
from cutile.language.specs import AxisLike, name_of
from cutile.language.tiles import Tile, add_methods, as_index, as_tile, shape_of, where


def argmax(x: Tile, over: AxisLike, *, indices: Tile | None = None) -> Tile:
    """The absolute index of the greatest element, or its entry in `indices`; -1 if there is no element."""
    return _best(x, name_of(over), indices, "max")[1]


def argmin(x: Tile, over: AxisLike, *, indices: Tile | None = None) -> Tile:
    """The absolute index of the least element, or its entry in `indices`; -1 if there is no element."""
    return _best(x, name_of(over), indices, "min")[1]


def topk(x: Tile, k: int, over: AxisLike, into: AxisLike, *, indices: Tile | None = None) -> tuple[Tile, Tile]:
    """The `k` greatest elements along `over` and their indices, in order along `into`, padded with -inf and -1.

    `indices` gives each element a distinct index in place of its absolute one. A negative index marks padding.
    """
    axis, k = name_of(over), shaping.as_size(k, "k")
    if k == 1:
        best, first = _best(x, axis, indices, "max")
        return shaping.stack([best], into), shaping.stack([first], into)
    return _in_order(*_ranked(x, axis, indices), indices is not None, over=axis, into=name_of(into), k=k)


def sort(x: Tile, axis: AxisLike, descending: bool = False, *, indices: Tile | None = None) -> tuple[Tile, Tile]:
    """The elements along an axis in order, and their absolute indices, or their entries in `indices`.

    Equal elements keep the order of their indices, and NaN counts as the greatest. What overhangs comes last.
    """
    name, ascending = name_of(axis), not as_flag(descending, "a sort's descending")
    x, index = _ranked(x, name, indices)
    spans = join_spans([x.spans, index.spans])
    span = spans[name]
    if span.size == 1:
        return shaping.full(shape_of(spans), x), shaping.full(shape_of(spans), index)
    attributes = {"over": name, "into": name, "k": span.size, "ascending": ascending or None}
    values, positions = _in_order(x, index, indices is not None, **attributes)
    if indices is not None or any(isinstance(limit, Condition) for _, limit in limits_along(spans, [name])):
        span = replace(span, limits=(Condition((positions >= 0).value, current().scope),))
    return Tile(values.value, values.spans | {name: span}), Tile(positions.value, values.spans | {name: span})


def _in_order(x: Tile, index: Tile, skips_negative: bool, **attributes: Any) -> tuple[Tile, Tile]:
    """The results of a `tile.topk` of the elements that do not overhang."""
    spans, axis = join_spans([x.spans, index.spans]), attributes["over"]
    present = (index >= 0).value if skips_negative else build().constant(True, BOOL)
    for name, limit in limits_along(spans, [axis]):
        present = build().value("math.and", present, limit.inside(name, spans[name].size))
    operands = (shaping.broadcast(value, sizes_of(spans)) for value in (x.value, index.value, present))
    values, positions = build().op("tile.topk", *operands, **attributes).results
    spans = reduced(spans, [axis]) | {attributes["into"]: Span(attributes["k"])}
    return Tile(values, spans), Tile(positions, spans)


def _ranked(x: Tile, axis: str, indices: Tile | None) -> tuple[Tile, Tile]:
    """The elements in the type that they are compared in, and the index of each."""
    x = reductions.widened(x)
    reductions.require_axes(x, [axis], "rank")
    return x, _own_index(x, axis) if indices is None else _given_index(indices, axis)


def _best(x: Tile, axis: str, indices: Tile | None, by: str) -> tuple[Tile, Tile]:
    x, index = _ranked(x, axis, indices)
    present, nowhere = None if indices is None else index >= 0, identity("min", index.dtype)
    best = reductions.reduce(x if present is None else where(present, x, identity(by, x.dtype)), axis, by)
    hits = (x == best) | (x != x) if x.dtype.is_float else x == best
    first = where(hits if present is None else hits & present, index, nowhere).min(axis)
    return best, where(first == nowhere, -1, first)


def _own_index(x: Tile, axis: str) -> Tile:
    span = x.spans[axis]
    if not span.origin.known:
        raise TileError(
            f"this tile mixes different windows of {axis}, so its places have no one absolute index",
            f"say which to report, as in indices=step.index({axis})",
        )
    return Tile(absolute_index(axis, span), {axis: span})


def _given_index(indices: Tile, axis: str) -> Tile:
    indices = as_tile(indices)
    reductions.require_axes(indices, [axis], "take indices from")
    if not indices.dtype.is_integer:
        raise TileError(f"the indices are {indices.dtype}, not integers", "cast them to int32")
    return as_index(indices)


add_methods(argmax, argmin, topk, sort)
