"""What a tile knows of each of its axes: where it starts, and which of its places do not overhang."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from cutile.grammar.dtypes import BOOL, I32, Number
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.language.context import Scope, build, current


@dataclass(frozen=True, eq=False)
class Window:
    """An axis in the region that last cut or narrowed it. Unless the window is empty, `multiple` divides its start."""

    region: Value
    axis: str
    scope: Scope
    overhangs: bool
    multiple: int

    def start(self) -> Value:
        return self._scalar("tile.start")

    def valid(self) -> Value:
        return self._scalar("tile.valid")

    def _scalar(self, name: str) -> Value:
        return current().once((name, self), lambda: build().value(name, self.region, axis=self.axis))


@dataclass(frozen=True)
class Count:
    """The valid places come first: those of `window`, less `skipped` that were sliced off its front.

    Of the rest, a slice may have kept one in every `step`.
    """

    window: Window
    skipped: int = 0
    single: bool = False  # it concerns one place, and holds for all the places that this is broadcast to
    step: int = 1

    @property
    def scope(self) -> Scope:
        return self.window.scope

    def count(self) -> Value:
        valid, b = self.window.valid(), build()
        if less := self.skipped - self.step + 1:
            valid = b.value("math.sub", valid, b.constant(less, valid.dtype))
        return b.value("math.floordiv", valid, b.constant(self.step, valid.dtype)) if self.step > 1 else valid

    def inside(self, axis: str, size: int) -> Value:
        count, b = self.count(), build()
        return b.value("math.lt", b.cast(iota(axis, 1 if self.single else size), count.dtype), count)


@dataclass(frozen=True)
class Condition:
    """The valid places are those where a tile of bools holds. Joining tiles leaves such gaps."""

    value: Value
    scope: Scope

    def inside(self, axis: str, size: int) -> Value:
        return self.value


Limit = Count | Condition


@dataclass(frozen=True)
class Origin:
    """The absolute index of a tile's first place: the start of `window`, if there is one, plus `offset`.

    Each place's is `step` more than the last.
    """

    window: Window | None = None
    offset: int = 0
    known: bool = True
    step: int = 1


ZERO, UNKNOWN = Origin(), Origin(known=False)


@dataclass(frozen=True)
class Span:
    """One axis of a tile. A place is valid if it is inside every limit. Size 1 is kept here, unlike in IR types."""

    size: int
    limits: tuple[Limit, ...] = ()
    origin: Origin = ZERO

    def join(self, other: Span) -> Span:
        """This axis in the result of a pointwise operation."""
        if self is other:
            return self
        origins = {span.origin for span in (self, other) if span.size >= max(self.size, other.size)} - {ZERO}
        origin = UNKNOWN if len(origins) > 1 else origins.pop() if origins else ZERO
        return Span(max(self.size, other.size), tuple(dict.fromkeys(self.limits + other.limits)), origin)


Spans = dict[str, Span]


def join_spans(all_spans: Iterable[Spans]) -> Spans:
    result: Spans = {}
    for spans in all_spans:
        for axis, span in spans.items():
            result[axis] = result[axis].join(span) if axis in result else span
    return result


def sizes_of(spans: Spans) -> dict[str, int]:
    return {axis: span.size for axis, span in spans.items()}


def iota(axis: str, size: int) -> Value:
    return build().value("tile.iota", type=ValueType(I32, ((axis, size),))) if size > 1 else build().constant(0, I32)


def absolute_index(axis: str, span: Span) -> Value:
    """The index of each place along an axis whose origin is known."""
    b, window = build(), span.origin.window
    terms = [window.start()] if window else []
    if span.size > 1 or not terms:
        places, step = iota(axis, span.size), span.origin.step
        places = b.value("math.mul", places, b.constant(step, I32)) if step > 1 else places
        terms.append(b.cast(places, terms[0].dtype if terms else I32))
    if span.origin.offset:
        terms.append(b.constant(span.origin.offset, terms[0].dtype))
    return functools.reduce(functools.partial(b.value, "math.add"), terms)


def all_inside(axis: str, span: Span) -> Value:
    """A tile of bools that holds at the valid places of an axis."""
    tests = [limit.inside(axis, span.size) for limit in span.limits] or [build().constant(True, BOOL)]
    return functools.reduce(functools.partial(build().value, "math.and"), tests)


def valid_count(spans: Spans, axis: str) -> Value | None:
    """How many places along an axis do not overhang, if those are known to be the first."""
    b, size = build(), spans[axis].size
    total = b.constant(size, I32)
    for _, limit in limits_along(spans, [axis]):
        if isinstance(limit, Condition):
            return None
        count = b.value("math.max", b.cast(limit.count(), I32), b.constant(0, I32))
        if limit.single:
            count = b.value("math.mul", b.value("math.min", count, b.constant(1, I32)), total)
        total = b.value("math.min", count, total)
    return total


def masked(value: Value, spans: Spans, axes: Collection[str], fill: Number) -> Value:
    """`value`, with `fill` in the places that overhang along any of `axes`."""
    b = build()
    for axis, limit in limits_along(spans, axes):
        if isinstance(limit, Count) and not limit.single and axis in value.tile.sizes:
            value = b.value("tile.mask", value, limit.count(), axis=axis, fill=fill or None)
        else:
            value = b.value("math.where", limit.inside(axis, spans[axis].size), value, b.constant(fill, value.dtype))
    return value


def limits_along(spans: Spans, axes: Collection[str]) -> list[tuple[str, Limit]]:
    """The limits that say which places overhang along any of `axes`, each with its own axis."""
    return [(axis, x) for axis, span in spans.items() for x in span.limits if axis in axes or _varies(x, axes)]


def _varies(limit: Limit, axes: Collection[str]) -> bool:
    return isinstance(limit, Condition) and any(axis in axes for axis in limit.value.tile.axes)


def with_conditions(spans: Spans, axes: Collection[str], change: Callable[[Value], Value]) -> Spans:
    """`spans`, with `change` applied to each condition that varies along one of `axes`."""

    def changed(limit: Limit) -> Limit:
        if isinstance(limit, Condition) and _varies(limit, axes):
            return Condition(change(limit.value), current().scope)
        return limit

    return {axis: replace(span, limits=tuple(map(changed, span.limits))) for axis, span in spans.items()}


def reduced(spans: Spans, axes: Collection[str]) -> Spans:
    """What is left of `spans` after a reduction along `axes`."""

    def anywhere(condition: Value) -> Value:
        b = build()
        hits = b.cast(condition, I32)
        for axis in condition.tile.axes:
            hits = b.value("tile.reduce", hits, over=axis, by="max") if axis in axes else hits
        return b.cast(hits, BOOL)

    return with_conditions({axis: span for axis, span in spans.items() if axis not in axes}, axes, anywhere)
