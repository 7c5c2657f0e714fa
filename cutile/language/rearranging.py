"""Moving elements within a tile: slices, takes, flips, and cutting an axis into several or joining them into one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from cutile.grammar.dtypes import I32
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Digit
from cutile.grammar.nodes import Value
from cutile.language.context import build, current
from cutile.language.functions import clip
from cutile.language.overhang import (
    Condition,
    Count,
    Span,
    join_spans,
    limits_along,
    masked,
    reduced,
    valid_count,
    with_conditions,
)
from cutile.language.promotion import as_number
from cutile.language.reductions import require_axes
from cutile.language.shaping import arange, as_size, broadcast, by_axis, full, rename
from cutile.language.specs import AxisLike, name_of, names_of
from cutile.language.tiles import Tile, TileLike, add_methods, as_index, as_tile, where

__all__ = ["flatten", "flip", "take", "unflatten"]


def slice(x: Tile, axis: AxisLike, start: int, stop: int, step: int = 1) -> Tile:
    """Every `step`th place of `x` from `start` up to `stop` along an axis, counted from the tile's own first place."""
    name, start, stop = name_of(axis), as_size(start, "a slice's start", 0), as_size(stop, "a slice's stop", 0)
    require_axes(x, [name], "slice")
    places, span = range(start, stop, as_size(step, "a slice's step")), x.spans[name]
    if not places or stop > span.size:
        raise TileError(
            f"the slice {start}:{stop} of {name} is empty or leaves its {span.size} places", "keep it inside the tile"
        )
    if len(places) == span.size:
        return x
    sliced = partial(_sliced, axis=name, places=places)
    spans = with_conditions(x.spans, [name], sliced)
    limits = tuple(
        Count(limit.window, limit.skipped + start * limit.step, len(places) == 1, limit.step * places.step)
        if isinstance(limit, Count) and not limit.single
        else limit
        for limit in spans[name].limits
    )
    origin = replace(span.origin, offset=span.origin.offset + start * span.origin.step, step=span.origin.step * step)
    return Tile(sliced(x.value), spans | {name: Span(len(places), limits, origin)})


def _sliced(x: Value, axis: str, places: range) -> Value:
    """A step that is a digit of the axis is cut off it, so that elements can stay in their threads."""
    b, size, step, count = build(), x.tile.sizes[axis], places.step, len(places)
    if step == 1 or count == 1:
        return b.value("tile.slice", x, axis=axis, start=places.start, size=count)
    if size.bit_count() > 1 or size % step:
        return b.value("tile.take", x, (arange(axis, count) * step + places.start).value, axes=(axis,))
    (first, phase), phases = divmod(places.start, step), f"{axis}.phase"
    x = _regrouped(x, {axis: size}, {axis: size // step, phases: step})
    x = b.value("tile.slice", x, axis=phases, start=phase, size=1)
    return x if count == size // step else b.value("tile.slice", x, axis=axis, start=first, size=count)


def take(x: Tile, axis: AxisLike, indices: TileLike) -> Tile:
    """The elements at some places along an axis, counted from the tile's own first place.

    The indices broadcast against the tile's other axes. One that is outside the tile, or in its overhang, gives zero.
    """
    x, name, index = as_tile(x), name_of(axis), as_tile(indices)
    require_axes(x, [name], "take from")
    size, number = x.spans[name].size, as_number(indices)
    if not index.dtype.is_integer:
        raise TileError(f"the indices of a take are {index.dtype}, not integers", "cast them to int32")
    if number is not None and not 0 <= number < size:
        raise TileError(f"there is no place {number} among the {size} of {name}", f"take one from 0 to {size - 1}")
    index = as_index(index)
    index = index if index.dtype is I32 else as_tile(clip(index, -1, size), I32)
    inside, rest = masked(x.value, x.spans, [name], 0), reduced(x.spans, [name])
    if size == 1:
        return where(index == 0, Tile(inside, rest), as_tile(0, x.dtype))
    return Tile(build().value("tile.take", inside, index.value, axes=(name,)), join_spans([rest, index.spans]))


def flip(x: Tile, axis: AxisLike) -> Tile:
    """The elements along an axis, last first. What overhangs stays where it is."""
    x, name = as_tile(x), name_of(axis)
    require_axes(x, [name], "flip")
    span, count = x.spans[name], valid_count(x.spans, name)
    if span.size == 1:
        return x
    if count is None:  # there are gaps, so the n-th place that is in bounds takes from the n-th last
        places = full(x.shape, arange(name, span.size))
        backwards, _ = places.sort(name, descending=True, indices=places)
        index = backwards.take(name, full(x.shape, 1).cumsum(name) - 1)
    else:
        index = Tile(count, {}) - 1 - arange(name, span.size)
    return Tile(build().value("tile.take", x.value, index.value, axes=(name,)), x.spans)


def unflatten(x: Tile, axis: AxisLike, sizes: Mapping[Any, int]) -> Tile:
    """`x` with an axis cut into several, of which the last is the fastest."""
    x, name, given = as_tile(x), name_of(axis), by_axis(sizes, "the new shape", "{A: 64, B: 2}")
    require_axes(x, [name], "unflatten")
    new = {name_of(part): as_size(size, f"the size of {part}") for part, size in given.items()}
    if not new or math.prod(new.values()) != x.spans[name].size:
        message = f"{name} has {x.spans[name].size} places, and cannot be cut into {new}"
        raise TileError(message, "give sizes whose product is the tile's size")
    return _reshaped(x, {name: x.spans[name].size}, new)


def flatten(x: Tile, axes: Sequence[AxisLike], into: AxisLike) -> Tile:
    """`x` with some axes joined into one, along which the last of them is the fastest."""
    x, names = as_tile(x), names_of(axes)
    require_axes(x, names, "flatten")
    old = {name: x.spans[name].size for name in names}
    return _reshaped(x, old, {name_of(into): math.prod(old.values())})


def _reshaped(x: Tile, old: dict[str, int], new: dict[str, int]) -> Tile:
    for name in new:
        if name in x.spans and name not in old:
            raise TileError(f"{x.value.type} has the axis {name} already", "use a new axis, or one that is replaced")
    if len(old) == len(new) == 1:
        return rename(x, dict(zip(old, new, strict=True)))

    def regrouped(value: Value) -> Value:
        return _regrouped(broadcast(value, old), old, new)

    tests = [limit.inside(axis, x.spans[axis].size) for axis, limit in limits_along(x.spans, old)]
    inside = [regrouped(reduce(partial(build().value, "math.and"), tests))] if tests else []
    limits = tuple(Condition(value, current().scope) for value in inside)
    spans = with_conditions({axis: span for axis, span in x.spans.items() if axis not in old}, old, regrouped)
    return Tile(regrouped(x.value), spans | {axis: Span(size, limits) for axis, size in new.items()})


def _regrouped(x: Value, old: Mapping[str, int], new: Mapping[str, int]) -> Value:
    """One of the two shapes has a single axis, which is cut into the digits of the other."""
    (whole,), parts = (old, new) if len(old) == 1 else (new, old)
    apart = [Digit(size, axis, 1) for axis, size in reversed(list(parts.items())) if size > 1]
    together = [Digit(d.size, whole, math.prod(finer.size for finer in apart[:i])) for i, d in enumerate(apart)]
    source, target = (together, apart) if parts is new else (apart, together)
    if len(apart) > 1:
        return build().value("tile.regroup", x, source=tuple(source), target=tuple(target))
    return build().value("tile.rename", x, axes={source[0].axis: target[0].axis}) if apart else x


add_methods(slice, take, flip, flatten, unflatten)
