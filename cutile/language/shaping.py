"""Making tiles of a given shape, and renaming and joining their axes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from cutile.grammar.dialects.regions import LARGEST_TILE
from cutile.grammar.dialects.shapes import joined
from cutile.grammar.dtypes import F32, DType, Number
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.language import reductions
from cutile.language.context import build, current
from cutile.language.overhang import (
    Condition,
    Count,
    Span,
    Spans,
    all_inside,
    iota,
    join_spans,
    masked,
    sizes_of,
    with_conditions,
)
from cutile.language.promotion import as_dtype, as_element, as_number
from cutile.language.specs import AxisLike, name_of
from cutile.language.tiles import Size, Tile, TileLike, add_methods, as_tile, dtype_for, operand

__all__ = ["arange", "concat", "full", "stack", "staged", "zeros"]


def as_size(size: object, what: str, least: int = 1) -> int:
    number = as_number(size)
    if type(number) is not int or not least <= number <= LARGEST_TILE:
        raise TileError(
            f"{what} is {size!r}",
            f"use a whole number from {least} to {LARGEST_TILE} that is known at compile time, "
            "such as a keyword-only parameter",
        )
    return number


def by_axis(mapping: object, what: str, example: str) -> Mapping[Any, Any]:
    if not isinstance(mapping, Mapping):
        raise TileError(f"{what} is {mapping!r}, not a dict by axis", f"write it as {example}")
    return mapping


def broadcast(value: Value, sizes: Mapping[str, int]) -> Value:
    type = ValueType.of(value.dtype, joined([value.tile.shape, ValueType.of(value.dtype, sizes).shape]))
    return value if type == value.type else build().value("tile.broadcast", value, type=type)


def full(shape: Mapping[Any, int], value: TileLike, dtype: DType | None = None) -> Tile:
    """A tile that holds a number, or a scalar or smaller tile, throughout."""
    spans: Spans = {}
    for axis, size in by_axis(shape, "a shape", "block.shape(M, N) or {M: 64}").items():
        span = size.span if isinstance(size, Size) else Span(as_size(size, f"the size of {axis}"))
        for limit in span.limits:
            limit.scope.require_open("this shape")
        spans[name_of(axis)] = span
    value = operand(value)
    own = dtype_for([value]) if dtype is None else as_dtype(dtype)
    if isinstance(value, Tile):
        tile = Tile(broadcast(as_tile(value, own).value, sizes_of(spans)), join_spans([spans, value.spans]))
    else:
        tile = Tile(build().constant(as_element(value, own), ValueType.of(own, sizes_of(spans))), spans)
    return tile if dtype is None else tile.astype(dtype)


def zeros(shape: Mapping[Any, int], dtype: DType = F32) -> Tile:
    return full(shape, 0, dtype)


def arange(axis: AxisLike, size: int) -> Tile:
    """0 to `size - 1` along an axis, which no operand need have. None of it overhangs."""
    name, size = name_of(axis), as_size(size, "the size of a range")
    return Tile(iota(name, size), {name: Span(size)})


def pad(x: Tile, value: Number) -> Tile:
    """`x` with `value` wherever it overhangs. Those places then count as data."""
    number = as_number(value)
    if number is None:
        raise TileError(f"a tile is padded with {value!r}", "pad with a Python number")
    spans = {axis: replace(span, limits=()) for axis, span in x.spans.items()}
    return Tile(masked(x.value, x.spans, x.spans, as_element(number, x.dtype)), spans)


def staged(x: Tile) -> Tile:
    """`x`, computed by the fill of a walk's stage, so that shared memory holds the finished values."""
    x = as_tile(x)
    return Tile(build().value("tile.staged", x.value), x.spans)


def rename(x: Tile, names: Mapping[AxisLike, AxisLike]) -> Tile:
    """`x` with new names for some of its axes."""
    new = {name_of(old): name_of(name) for old, name in by_axis(names, "a renaming", "{Q: S}").items()}
    reductions.require_axes(x, list(new), "rename")

    def renamed(value: Value) -> Value:
        changes = {old: name for old, name in new.items() if old != name and old in value.tile.sizes}
        return build().value("tile.rename", value, axes=changes) if changes else value

    value = renamed(x.value)
    spans = with_conditions(x.spans, new, renamed)
    return Tile(value, join_spans({new.get(axis, axis): span} for axis, span in spans.items()))


def stack(parts: Iterable[TileLike], axis: AxisLike) -> Tile:
    """The parts side by side along a new axis."""
    name, promoted = name_of(axis), _promoted(parts)
    for part in promoted:
        if name in part.value.tile.sizes:
            raise TileError(f"cannot stack {part.value.type} along {name}, which it has", "use ct.concat or a new axis")
    return _join([Tile(part.value, {name: Span(1)} | part.spans) for part in promoted], name)


def concat(parts: Iterable[Tile], axis: AxisLike) -> Tile:
    """The parts end to end along an axis that each of them has."""
    name, promoted = name_of(axis), _promoted(parts)
    for part in promoted:
        reductions.require_axes(part, [name], "concatenate")
    return _join(promoted, name)


def _promoted(parts: Iterable[TileLike]) -> list[Tile]:
    parts = list(parts)
    if not parts:
        raise TileError("there are no tiles to join", "give a list of one tile or more")
    dtype = dtype_for(parts)
    return [as_tile(part, dtype) for part in parts]


def _join(parts: list[Tile], axis: str) -> Tile:
    lengths = [part.spans[axis].size for part in parts]

    def end_to_end(values: list[Value]) -> Value:
        rest = joined(tuple(pair for pair in value.tile.shape if pair[0] != axis) for value in values)
        whole = [broadcast(value, rest | {axis: length}) for value, length in zip(values, lengths, strict=True)]
        return build().value("tile.concat", *whole, axis=axis) if len(whole) > 1 else whole[0]

    value = end_to_end([part.value for part in parts])
    spans = join_spans(part.spans for part in parts) | {axis: Span(sum(lengths))}
    for name, span in spans.items():
        own = [part.spans[name] for part in parts if name in part.spans]
        shared = name != axis and all(
            each.limits == own[0].limits and all(isinstance(limit, Count) for limit in each.limits) for each in own
        )
        if not shared and any(each.limits for each in own):
            inside = end_to_end([all_inside(name, part.spans.get(name, span)) for part in parts])
            spans[name] = replace(span, limits=(Condition(inside, current().scope),))
    return Tile(value, spans)


add_methods(rename, pad)
