"""Scans and reductions by any associative function. It has no identity, so what overhangs is left out by a mask."""

from __future__ import annotations

import operator
from typing import Any

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import BOOL
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.language import reductions
from cutile.language.combining import Combination, Combine, combined
from cutile.language.context import build
from cutile.language.overhang import Count, Span, Spans, join_spans, limits_along, masked, reduced, sizes_of
from cutile.language.promotion import as_flag
from cutile.language.rearranging import flatten
from cutile.language.shaping import arange, broadcast
from cutile.language.specs import AxisLike, name_of, names_of
from cutile.language.tiles import Tile, add_methods, as_tile, where

__all__ = ["cumprod", "cumsum", "reduce", "scan"]


def scan(combine: Combine, tiles: Any, axis: AxisLike, reverse: bool = False) -> Any:
    """Each place of a tuple of tiles, combined with all before it along an axis, or in `reverse` with all after it.

    `combine(a, b)` is associative, and makes a tuple of two. `a` is the one that the scan meets first. A lone tile may
    stand for a tuple throughout.
    """
    if isinstance(tiles, Tile):
        return scan(_on_tuples(combine), (tiles,), axis, reverse)[0]
    name, backwards = name_of(axis), as_flag(reverse, "a scan's reverse") or None
    combination = Combination.of(combine, _members(combine, tiles, (name,), "scan"), name)
    members, by, spans = combination.tiles, combination.combiner, join_spans(x.spans for x in combination.tiles)
    if by:
        value = masked(members[0].value, spans, [name], identity(by, members[0].dtype))
        if by == "add" and spans[name].size > 1:
            return (Tile(build().value("tile.cumsum", value, over=name, reverse=backwards), spans),)
        combination.tiles = [Tile(value, spans)]
    if spans[name].size == 1:
        return tuple(combination.tiles)
    comes_last = not backwards and all(isinstance(limit, Count) for _, limit in limits_along(spans, [name]))
    present = build().constant(True, BOOL) if by or comes_last else _present(spans, name)
    if combination.is_pointwise:
        values = combination.applied("tile.scan", present, over=name, reverse=backwards)
    else:
        values = _by_doubling(combine, members, present, name, -1 if backwards else 1)
    return tuple(Tile(value, x.spans) for value, x in zip(values, members, strict=True))


def reduce(combine: Combine, tiles: Any, over: reductions.Over) -> Any:
    """All the places of a tuple of tiles along one axis or several, combined in order, the last axis fastest.

    `combine(a, b)` is as for `scan`.
    """
    if isinstance(tiles, Tile):
        return reduce(_on_tuples(combine), (tiles,), over)[0]
    axes = names_of(over)
    members = _members(combine, tiles, axes, "reduce")
    if len(axes) != 1:
        return reduce(combine, [flatten(x, axes, axes[0]) for x in members], axes[0]) if axes else tuple(members)
    (name,), combination = axes, Combination.of(combine, members, axes[0])
    members, spans = combination.tiles, join_spans(x.spans for x in combination.tiles)
    if combination.combiner:
        return (reductions.reduce(members[0], name, combination.combiner),)
    if (size := spans[name].size) == 1:
        values = [masked(x.value, x.spans, [name], 0) for x in members]
    elif combination.is_pointwise:
        values = combination.applied("tile.fold", _present(spans, name), over=name)
    else:
        values = _by_doubling(combine, members, _present(spans, name), name, 1)
        values = [build().value("tile.slice", x, axis=name, start=size - 1, size=1) for x in values]
    return tuple(Tile(value, reduced(x.spans, axes)) for value, x in zip(values, members, strict=True))


def cumsum(x: Tile, axis: AxisLike, reverse: bool = False) -> Tile:
    """The sum of each element and all before it in the tile, or in `reverse` all after it."""
    result: Tile = scan(operator.add, reductions.widened(x), axis, reverse)
    return result


def cumprod(x: Tile, axis: AxisLike, reverse: bool = False) -> Tile:
    """The product of each element and all before it in the tile, or in `reverse` all after it."""
    result: Tile = scan(operator.mul, reductions.widened(x), axis, reverse)
    return result


def _on_tuples(combine: Combine) -> Combine:
    return (lambda a, b: (combine(a[0], b[0]),)) if callable(combine) else combine


def _members(combine: object, tiles: object, axes: tuple[str, ...], verb: str) -> list[Tile]:
    """The tiles in the types that they are combined in. All have the axes, and overhang along them alike."""
    if not callable(combine) or not isinstance(tiles, tuple | list) or not tiles:
        message = f"ct.{verb} is given {type(combine).__name__} and {type(tiles).__name__}"
        raise TileError(message, f"give a function and a tuple of tiles, as in ct.{verb}(combine, (x, y), N)")
    members = [x if x.dtype is BOOL else reductions.widened(x) for x in map(as_tile, tiles)]
    for axis in axes:
        reductions.require_axes(next((x for x in members if axis in x.spans), members[0]), [axis], verb)
    spans = join_spans(x.spans for x in members)
    tests = [limit.value for _, limit in limits_along(spans, axes) if not isinstance(limit, Count)]
    shared = {axis: span for axis, span in spans.items() if axis in axes or any(axis in x.tile.axes for x in tests)}
    return [Tile(broadcast(x.value, sizes_of(shared)), join_spans([x.spans, shared])) for x in members]


def _present(spans: Spans, axis: str) -> Value:
    return masked(build().constant(True, ValueType(BOOL, ((axis, spans[axis].size),))), spans, [axis], False)


def _by_doubling(combine: Combine, members: list[Tile], present: Value, axis: str, direction: int) -> list[Value]:
    """For a combine that mixes a tile's elements, as a product of matrices does. It runs with the axis as a batch."""
    size = members[0].spans[axis].size
    whole = {axis: Span(size)}
    has = Tile(broadcast(present, {axis: size}), {name: Span(n) for name, n in present.tile.shape} | whole)
    state = [where(has, Tile(x.value, x.spans | whole), False) for x in members]

    def behind(x: Tile, index: Tile) -> Tile:
        return Tile(build().value("tile.take", x.value, index.value, axes=(axis,)), x.spans)

    for bit in range((size - 1).bit_length()):
        index = arange(axis, size) - (direction << bit)
        had, *earlier = (behind(x, index) for x in (has, *state))
        triples = zip(earlier, state, combined(combine, earlier, state), strict=True)
        state, has = [where(had, where(has, both, a), b) for a, b, both in triples], has | had
    return [x.value for x in state]


add_methods(cumsum, cumprod)
