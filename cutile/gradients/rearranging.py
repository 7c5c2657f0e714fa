"""The gradients of the ops that move elements within a tile. Each sends them back where they came from."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutile.gradients.building import NestBuilder
from cutile.gradients.cotangents import Cotangent, Guard
from cutile.gradients.rules import Shares, Site, rule
from cutile.grammar.dialects.packing import regrouping
from cutile.grammar.dialects.shapes import joined
from cutile.grammar.dtypes import F32, I32
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.integers import strides

_FEW_RANKS = 8
_MOST_COMPARED = 2**14  # elements of a tile in which every place meets every index


@rule("tile.rename")
def _rename(site: Site, g: Cotangent) -> Shares:
    b, back = site.b, {new: old for old, new in site.op["axes"].items()}

    def renamed(guards: Sequence[Guard]) -> tuple[Guard, ...]:
        return tuple(replace(x, test=b.renamed(x.test, back), axis=x.axis and back.get(x.axis, x.axis)) for x in guards)

    yield 0, Cotangent(b.renamed(g.value, back), renamed(g.guards), renamed(g.pending))


@rule("tile.slice")
def _slice(site: Site, g: Cotangent) -> Shares:
    b, axis, start, size = site.b, site.op["axis"], site.op["start"], site.op["size"]
    whole = site.operands[0].tile.sizes[axis]

    def padded(x: Value) -> Value:
        before, after = (
            [b.constant(0, ValueType.of(x.dtype, x.tile.sizes | {axis: length}))] if length else []
            for length in (start, whole - start - size)
        )
        return b.value("tile.concat", *before, x, *after, axis=axis) if before or after else x

    found, place = g.moved(b, {axis: size}, padded), b.iota(axis, whole)
    yield 0, _only_where(found, ((place >= start) & (place < start + size)).value)


@rule("tile.concat")
def _concat(site: Site, g: Cotangent) -> Shares:
    axis = site.op["axis"]
    sizes = [x.tile.sizes.get(axis, 1) for x in site.operands]
    for place in site.wanted:
        cut = functools.partial(site.b.value, "tile.slice", axis=axis, start=sum(sizes[:place]), size=sizes[place])
        yield place, g.moved(site.b, {axis: sum(sizes)}, cut)


@rule("tile.regroup")
def _regroup(site: Site, g: Cotangent) -> Shares:
    b, (source, target) = site.b, regrouping(site.op)
    back = [x if x.axis else x._replace(axis=b.space.name("repeat"), stride=1) for x in source]
    repeats = [str(new.axis) for new, old in zip(back, source, strict=True) if not old.axis]

    def regrouped(x: Value) -> Value:
        return b.reduced(b.value("tile.regroup", b.widened(x), source=tuple(target), target=tuple(back)), repeats)

    yield 0, g.moved(b, {str(x.axis): site.out.tile.sizes[str(x.axis)] for x in target}, regrouped)


def _only_where(found: Cotangent, reached: Value) -> Cotangent:
    """A gradient that is zero where no element has come from."""
    return replace(found, guards=(*found.guards, Guard(reached)))


@rule("tile.take")
def _take(site: Site, g: Cotangent) -> Shares:
    b, (x, *indices), taken = site.b, site.operands, site.op["axes"]
    sizes = {axis: x.tile.sizes[axis] for axis in taken}
    summed = {axis: size for axis, size in site.out.tile.shape if axis in taken or axis not in x.tile.axes}
    steps = strides(indices[0]) if len(indices) == 1 else None
    if steps and [*steps] == [*summed] == [*indices[0].tile.axes] and len(steps) == 1 and all(steps.values()):
        move = functools.partial(_taken_back, b, indices[0], steps, sizes)
    else:
        move = functools.partial(_scattered, b, dict(zip(taken, indices, strict=True)), summed, sizes)
    found = g.moved(b, summed, lambda value: move(b.widened(value)))
    yield 0, _only_where(found, b.math("lt", 0, move(b.spread(b.constant(1, F32), summed))))


def _taken_back(b: NestBuilder, index: Value, steps: Mapping[str, int], sizes: Mapping[str, int], g: Value) -> Value:
    """For an index that moves by equal steps, as that of a flip, a shift or a slice does."""
    ((along, step),), ((axis, size),) = steps.items(), sizes.items()
    first = b.reduced(index, [along], "min" if step > 0 else "max")
    distance = b.iota(axis, size) - first
    place = distance.floor_divide(step)
    return b.value("tile.take", g, (place * step).equals(distance).where(place, -1).value, axes=(along,))


def _scattered(
    b: NestBuilder, indices: Mapping[str, Value], summed: Mapping[str, int], sizes: Mapping[str, int], g: Value
) -> Value:
    """Each place adds up what has its index. If that would make too large a tile, a walk takes a part at a time."""
    names = {axis: b.space.places(axis, size) for axis, size in summed.items()}
    g, *places = (b.renamed(x, names) for x in (g, *indices.values()))
    shape = joined([g.tile.shape, *(x.tile.shape for x in places), tuple(sizes.items())])

    def total(g: Value, *places: Value) -> Value:
        hits = [b.iota(axis, sizes[axis]).equals(x).value for axis, x in zip(indices, places, strict=True)]
        return b.reduced(
            b.math("where", functools.reduce(functools.partial(b.math, "and"), hits), g, 0), names.values()
        )

    if math.prod(shape.values()) <= _MOST_COMPARED or not names:
        return total(g, *places)
    axis = max(names.values(), key=shape.__getitem__)
    size = max(_MOST_COMPARED * shape[axis] // math.prod(shape.values()), 1)
    zero = b.constant(0, ValueType.of(g.dtype, {x: n for x, n in shape.items() if x not in names.values()}))
    with b.enter(walk := b.begin("tile.walk", b.root, zero, tiles={axis: size})) as (step, known):
        own = b.indices(step, axis, size)
        parts = [b.value("tile.take", x, own, axes=(axis,)) if axis in x.tile.axes else x for x in (g, *places)]
        b.finish([b.math("add", known, total(*parts))])
    return b.end(walk)[0]


@rule("tile.topk")
def _topk(site: Site, g: Cotangent) -> Shares:
    """Each element gets the gradient of the rank, if any, that has its index."""
    b, (_, indices, present), into, k = site.b, site.operands, site.op["into"], site.op["k"]
    axis = b.space.places(into, k)
    positions = b.renamed(site.results[1], {into: axis})
    if k <= _FEW_RANKS:
        rank = b.reduced(b.math("where", b.math("eq", positions, indices), b.iota(axis, k), -1), [axis], "max")
    else:
        rank = _rank_by_search(b, positions, indices, axis)
    rank = b.math("where", present, rank, -1)

    def placed(x: Value) -> Value:
        x = b.renamed(b.widened(x), {into: axis})
        if k > _FEW_RANKS:
            return b.value("tile.take", x, rank, axes=(axis,))
        return b.reduced(b.math("where", b.iota(axis, k).equals(rank), x, 0), [axis])

    yield 0, _only_where(g.moved(b, {into: k}, placed), b.math("le", 0, rank))


def _rank_by_search(b: NestBuilder, positions: Value, indices: Value, axis: str) -> Value:
    """Where each index stands among `positions`, or -1, by a binary search of them in order."""
    k = positions.tile.sizes[axis]
    ranks, present = b.broadcast(b.iota(axis, k).value, positions.tile.with_dtype(I32)), b.math("le", 0, positions)
    ordered, ranks = b.op("tile.topk", positions, ranks, present, over=axis, into=axis, k=k, ascending=True).results
    found = b.index(0)
    for bit in reversed(range((k - 1).bit_length())):
        guess = (found + (1 << bit)).min(k - 1)
        found = (b.index(b.value("tile.take", ordered, guess.value, axes=(axis,))) <= indices).where(guess, found)
    position, rank = (b.value("tile.take", x, found.value, axes=(axis,)) for x in (ordered, ranks))
    return b.math("where", b.math("eq", position, indices), rank, -1)
