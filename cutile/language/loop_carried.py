"""What loops and branches share: one IR value that stands for a place whose contents depend on the path taken."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.language.context import Scope, build
from cutile.language.overhang import UNKNOWN, Span, Spans, all_inside, join_spans, sizes_of
from cutile.language.promotion import as_element, as_number, fits, own_dtype, promote
from cutile.language.python_state.places import Place
from cutile.language.python_state.snapshots import Entry, Path, Snapshot
from cutile.language.shaping import broadcast
from cutile.language.tiles import Tile, TileLike, Unusable


@dataclass(frozen=True)
class Form:
    """The type of a carried value, and what is known of its axes on every path."""

    dtype: DType
    spans: Spans

    @staticmethod
    def of(tile: Tile) -> Form:
        return Form(tile.raw.dtype, tile.spans)

    @property
    def type(self) -> ValueType:
        return ValueType.of(self.dtype, sizes_of(self.spans))

    def behaves_like(self, other: Form) -> bool:
        """Whether the two differ only in axes of size 1 that cannot overhang."""
        ours, theirs = (
            {axis: span for axis, span in form.spans.items() if span.size > 1 or span.limits} for form in (self, other)
        )
        return self.dtype is other.dtype and ours == theirs

    def holding(self, new: object, scope: Scope) -> Form | None:
        """The form that holds both this and a value made in `scope`, if there is one."""
        if not isinstance(new, Tile):
            number = as_number(new)
            return self if number is not None and fits(number, self.dtype) else None
        other = Form(new.dtype, {axis: _outside(span, scope) for axis, span in new.spans.items()})
        ours, theirs = set(self.type.shape), set(other.type.shape)
        dtypes_agree = self.dtype is other.dtype or (self.dtype.is_float and other.dtype.is_float)
        if not dtypes_agree or not (ours <= theirs or theirs <= ours):
            return None
        return Form(promote(self.dtype, other.dtype), join_spans([self.spans, other.spans]))

    def convert(self, x: TileLike) -> Value:
        if isinstance(x, Tile):
            return broadcast(build().cast(x.raw, self.dtype), sizes_of(self.spans))
        number = as_number(x)
        assert number is not None
        return build().constant(as_element(number, self.dtype), self.type)

    def settle(self, new: TileLike, old: Value, scope: Scope, walked: Spans) -> Value:
        """`new` as a result of `scope`, with the `old` contents wherever it overhangs a region made in there."""
        value = self.convert(new)
        for axis, span in self.spans.items():
            limits = list(walked[axis].limits if axis in walked and walked[axis].size == span.size else ())
            if isinstance(new, Tile) and axis in new.spans:
                limits += [limit for limit in new.spans[axis].limits if limit.scope is scope and limit not in limits]
            if limits:
                value = build().value("math.where", all_inside(axis, Span(span.size, tuple(limits))), value, old)
        return value


def _outside(span: Span, scope: Scope) -> Span:
    """What remains known of an axis once `scope` has closed."""
    lost = span.origin.window is not None and span.origin.window.scope is scope
    limits = tuple(limit for limit in span.limits if limit.scope is not scope)
    return replace(span, limits=limits, origin=UNKNOWN if lost else span.origin)


def form_for(old: object, new: object, scope: Scope) -> Form | None:
    """The form of a place that held a tile or a Python number, and holds `new` at the end of `scope`."""
    if isinstance(old, Tile):
        return Form.of(old).holding(new, scope)
    first, second = as_number(old), as_number(new)
    if first is None or isinstance(new, Unusable):
        return None
    if isinstance(new, Tile):
        return Form(new.dtype, {}).holding(new, scope) if fits(first, new.dtype) else None
    if second is None:
        return None
    dtype = promote(own_dtype(first), own_dtype(second))
    return Form(dtype, {}) if fits(first, dtype) and fits(second, dtype) else None


def stand_in(value: Value, form: Form, old: object, new: object) -> Tile:
    """The tile for a place that held `old` before a body, and `new` after it."""
    tile = Tile(value, form.spans)
    tile.is_number = all(x.is_number if type(x) is Tile else as_number(x) is not None for x in (old, new))
    return tile


def changes(before: Snapshot, after: Snapshot, scope: Scope) -> Iterator[tuple[Path, Entry, Entry]]:
    """The places that hold something else now. A container that has itself changed size is refused."""
    for path, new in after.entries.items():
        old = before.entries[path]
        if old.value is new.value and old.kind == new.kind and old.kind in ("holder", "array") and old.form != new.form:
            raise TileError(
                f"{old.place.label} is resized or changed in place in this {scope.what}, "
                "whose body Python runs only while tracing",
                "give a container all its items beforehand, and only replace them in the body",
                scope.location,
            )
        if old.form != new.form or (old.kind in ("tile", "dead") and old.value is not new.value):
            yield path, old, new


def poison(place: Place, scope: Scope) -> None:
    """Makes any later use of a place an error, as what it holds depends on whether the body ran."""
    place.put(
        Unusable(
            f"{place.label} is set in the {scope.what} at {scope.location}, and is not carried out of it",
            "before a walk or a branch, give it a tile or a number of the type and shape that it gets there",
        )
    )
