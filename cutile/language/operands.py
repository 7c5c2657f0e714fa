"""A kernel's tensor parameters: loads, stores and atomics."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import NoReturn

from cutile.grammar.dtypes import DType
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.grammar.types import Projection, TensorType
from cutile.language.context import build, current
from cutile.language.overhang import Span, Spans, join_spans, masked
from cutile.language.promotion import fits
from cutile.language.regions import Region
from cutile.language.tiles import Tile, TileLike, Unusable, as_tile, operand
from cutile.language.unknown import Guiding
from cutile.lowering.analysis.reductions import neutral


def _fetching(op: str) -> Callable[[Operand, Region | EllipsisType, TileLike], Tile]:
    def method(self: Operand, region: Region | EllipsisType, value: TileLike) -> Tile:
        """Combines a value in atomically, and gives what each element held just before, or zero where it skips."""
        return self._fetch(op, region, value)

    return method


class Operand(Guiding):
    """An array in the kernel's arguments. Indexing it by a region loads or stores a tile."""

    is_array = True  # its values are those of its array, as they lie

    def __init__(self, value: Value) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"<operand {self.value.name}>"

    @property
    def type(self) -> TensorType:
        return self.value.tensor

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __getitem__(self, key: Region | EllipsisType) -> Tile:
        if self.type.access == "accumulate":
            return _Sum(self, key) if self.type.op == "add" else Unusable(*_only_combined(self))
        return self._load(self._unfused(self._region(key)))

    def _load(self, region: Region) -> Tile:
        spans = self._spans(region)
        return Tile(build().value("tile.load", self.value, region.value), spans)

    def __setitem__(self, key: Region | EllipsisType, stored: TileLike | _Addition) -> None:
        region = self._region(key)
        if isinstance(stored, _Addition) and stored.target is self and stored.key is key:
            stored = stored.addend
        elif self.type.access == "accumulate" and self.type.op == "add":
            raise TileError(*_only_combined(self))
        self._store(self._unfused(region), self._stored(stored))

    def __add__(self, offsets: object) -> NoReturn:
        name = self.value.name
        raise TileError(
            f"{name} is an operand, not a pointer or a tile",
            f"load with {name}[block], or gather with {name}[block.at({{axis: indices}})]",
        )

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __add__

    fetch_add, fetch_max, fetch_min = _fetching("add"), _fetching("max"), _fetching("min")
    fetch_and, fetch_or, fetch_xor = _fetching("and"), _fetching("or"), _fetching("xor")

    def _fetch(self, op: str, key: object, value: TileLike) -> Tile:
        if (self.type.access, self.type.op) != ("accumulate", op):
            message = f"fetch_{op} needs an operand that accumulates by {op}, which {self.value.name} does not"
            raise TileError(message, f'declare it ct.accumulate(..., op="{op}")')
        region, tile = self._unfused(self._region(key)), self._stored(value)
        (old,) = self._store(region, tile, "tile.atomic")
        return Tile(old, join_spans([self._spans(region), tile.spans]))

    def _stored(self, value: object) -> Tile:
        given = operand(value)
        return as_tile(given, self.dtype if not isinstance(given, Tile) and fits(given, self.dtype) else None)

    def _store(self, region: Region, tile: Tile, op: str = "tile.store") -> list[Value]:
        spans = self._spans(region)
        value = tile.value
        if self.type.access == "accumulate":
            value = self._contribution(tile, region, spans)
        self._fix_finer_extents()
        return build().op(op, self.value, self._skipping_overhang(region).value, value).results

    def _region(self, key: object) -> Region:
        block = current().level if key is ... else None
        if isinstance(block, Region) and block.scope.open and not any(map(block.touches, self.type.axes)):
            return block
        if isinstance(key, Unusable):
            raise TileError(*key.reason)
        if not isinstance(key, Region):
            name = self.value.name
            raise TileError(
                f"{name} is indexed by {'...' if key is ... else repr(key)}, not by a region",
                f"write {name}[block], or {name}[block.at({{axis: index}})] to gather; inside ct.blocks, {name}[...] "
                "is the whole of an operand none of whose axes the blocks cut",
            )
        return key

    def _unfused(self, region: Region) -> Region:
        """The region with each axis that it indexes through a fused one sent to its own indices."""
        axes = [axis for axis in self.type.axes if axis not in region.routes and region.fused_over(axis)]
        return region.at({axis: region.index(axis) for axis in axes})

    def _spans(self, region: Region) -> Spans:
        return join_spans([region.spans(axis) for axis in self.type.axes])

    def _contribution(self, tile: Tile, region: Region, target: Spans) -> Value:
        """The tile, with a value that changes nothing wherever it overhangs and the store would not skip it anyway."""
        escapes = self._escaping_axes()
        skipped = join_spans(
            region.spans(axis) for axis in self.type.axes if axis in escapes or axis not in region.routes
        )
        spans = join_spans([target, tile.spans])
        for axis, span in skipped.items():
            spans[axis] = Span(span.size, tuple(limit for limit in spans[axis].limits if limit not in span.limits))
        if self.type.op == "add":
            return masked(tile.value, spans, target, 0)
        return masked(as_tile(tile, self.dtype).value, spans, target, neutral(self.type.op, self.dtype))

    def _skipping_overhang(self, region: Region) -> Region:
        """The region with its scatter indices out of range wherever they overhang."""
        routes = {axis: route for axis, route in region.routes.items() if axis in self.type.axes}
        skipped = [routes[axis][1] for axis in self._escaping_axes() if axis in routes]
        for axis, (index, spans) in routes.items():
            if not any(span.limits for span in spans.values()):
                continue
            if not self.type.checked:
                raise TileError(
                    f"the indices of {axis} can overhang, and {self.value.name} is unchecked, so it cannot skip them",
                    "remove checks= from its spec",
                )
            if spans in skipped:
                region = region.at({axis: Tile(masked(index, spans, spans, -1), spans)})
            elif self.type.access != "accumulate":
                raise TileError(
                    f"the indices of {axis} can overhang, and the projection of {self.value.name} cannot skip them",
                    "scatter along a dimension that is one plain axis, and do the arithmetic on the indices",
                )
        return region

    def _escaping_axes(self) -> set[str]:
        """The axes along which index -1 lies outside the array, whatever the other axes' indices are."""
        axes = set()
        for dim in self.type.projections:
            for _, coefficient, axis in _finest_first(dim)[-1:]:
                if coefficient > 0 and dim.offset <= 0:
                    axes.add(axis)
        return axes

    def _fix_finer_extents(self) -> None:
        """A stored dimension such as `32*KB + KI` is free of overlap only for some extents of `KI`."""
        for dim in self.type.projections:
            for _, _, axis in _finest_first(dim)[:-1]:
                current().fix_extent(axis)


def _finest_first(dim: Projection) -> list[tuple[int, int, str]]:
    return sorted((abs(coefficient), coefficient, axis) for axis, coefficient in dim.terms)


def _only_combined(target: Operand) -> tuple[str, str]:
    name, op = target.value.name, target.type.op
    if op != "add":
        return (
            f"{name} keeps the {op} of what all blocks store to it, so it cannot be loaded or added to",
            f"write {name}[region] = value, or {name}.fetch_{op}(region, value) for the old values",
        )
    return (
        f"{name} is an accumulate operand, which other blocks add into, so it can only be added to",
        f"write {name}[region] += value, or {name}.fetch_add(region, value) for the old values, or use ct.update",
    )


@dataclass(frozen=True, eq=False)
class _Addition:
    target: Operand
    key: object
    addend: TileLike


class _Sum(Unusable):
    """`c[region]` of an accumulate operand, whose one use is on the left of `+=` or `-=`."""

    def __init__(self, target: Operand, key: object) -> None:
        super().__init__(*_only_combined(target))
        self.target, self.key = target, key

    def __iadd__(self, addend: TileLike) -> _Addition:  # type: ignore[override]
        return _Addition(self.target, self.key, addend)

    def __isub__(self, addend: TileLike) -> _Addition:  # type: ignore[override]
        return _Addition(self.target, self.key, -operand(addend))
