"""Argmax, argmin and top-k, composed from reductions. NaN ranks first, then the value, then the lower index."""

from __future__ import annotations

from cutile.grammar.dialects.tiles import identity
from cutile.grammar.dtypes import I32
from cutile.grammar.errors import TileError
from cutile.language import reductions, shaping
from cutile.language.overhang import absolute_index
from cutile.language.promotion import promote
from cutile.language.specs import AxisLike, name_of
from cutile.language.tiles import Tile, add_methods, as_tile, where


def argmax(x: Tile, over: AxisLike, *, indices: Tile | None = None) -> Tile:
    """The absolute index of the greatest element, or its entry in `indices`; -1 if there is no element."""
    return _rank(x, name_of(over), indices, "max", 1)[0][1]


def argmin(x: Tile, over: AxisLike, *, indices: Tile | None = None) -> Tile:
    """The absolute index of the least element, or its entry in `indices`; -1 if there is no element."""
    return _rank(x, name_of(over), indices, "min", 1)[0][1]


def topk(x: Tile, k: int, over: AxisLike, into: AxisLike, *, indices: Tile | None = None) -> tuple[Tile, Tile]:
    """The `k` greatest elements along `over` and their indices, in order along `into`, padded with -inf and -1.

    `indices` gives each element a distinct index in place of its absolute one. A negative index marks padding.
    """
    values, positions = zip(*_rank(x, name_of(over), indices, "max", shaping.as_size(k, "k")), strict=True)
    return shaping.stack(values, into), shaping.stack(positions, into)


def _rank(x: Tile, axis: str, indices: Tile | None, by: str, count: int) -> list[tuple[Tile, Tile]]:
    x = reductions.widened(x)
    reductions.require_axes(x, [axis], "rank")
    index = _own_index(x, axis) if indices is None else _given_index(indices, axis)
    left = None if indices is None else index >= 0
    nowhere = identity("min", index.dtype)
    ranks: list[tuple[Tile, Tile]] = []
    for _ in range(count):
        if ranks:
            others = index != ranks[-1][1]
            left = others if left is None else left & others
        best = reductions.reduce(x if left is None else where(left, x, identity(by, x.dtype)), axis, by)
        hits = (x == best) | (x != x) if x.dtype.is_float else x == best
        first = where(hits if left is None else hits & left, index, nowhere).min(axis)
        ranks.append((best, where(first == nowhere, -1, first)))
    return ranks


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
    return indices.astype(promote(indices.dtype, I32))


add_methods(argmax, argmin, topk)
