"""Where a region's values lie in an operand's array: past its boundaries, through its pages and in its pieces."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from cutile.grammar.dtypes import I64
from cutile.grammar.layout import Digit
from cutile.language.context import build
from cutile.language.functions import maximum, minimum
from cutile.language.overhang import Span, iota, join_spans
from cutile.language.regions import Region, extent
from cutile.language.specs import Axis, Dim, Piece, TileSpec, as_quotient, axes_in, own_axis
from cutile.language.tiles import Tile, as_tile


def total(terms: Iterable[Tile]) -> Tile:
    terms = list(terms)
    return functools.reduce(operator.add, terms) if terms else as_tile(0)


def _times(x: Tile, factor: int) -> Tile:
    return x if factor == 1 else x * factor


def _over(x: Tile, divisor: int) -> Tile:
    return x if divisor == 1 else x // divisor


def project(dim: Dim, index: Callable[[str], Tile]) -> Tile:
    """A dimension's index, given that of each axis. If it could be greater than those, it has 64 bits."""
    if quotient := as_quotient(dim):
        return _over(index(quotient[0]), quotient[1])
    indices = [index(axis) for axis in axes_in(dim)]
    value = build().value("tile.project", *(x.value for x in indices), map=dim)
    return Tile(value, join_spans(x.spans for x in indices))


def _counting(first: Tile, axis: Axis, count: int) -> Tile:
    return first + Tile(iota(axis.name, count), {axis.name: Span(count)}) if count > 1 else first


class Box(NamedTuple):
    """Whole elements of the array that hold a tile, and the digits that regroup their values into it."""

    routes: dict[Axis, Tile]
    source: tuple[Digit, ...]
    target: tuple[Digit, ...]


class Addresses:
    """The indices of one load or store. `region` is the caller's, with its clamped axes sent to their indices.

    `slots` is the axis of the page table that counts pages.
    """

    def __init__(self, name: str, spec: TileSpec, region: Region, slots: str | None) -> None:
        self.name, self.spec, self.region, self.slots = name, spec, region, slots
        self.own, self.boundary = spec.own_axes(name), dict(spec.boundary)
        self._unclamped, self._indices = region, dict[int, Tile]()
        for position, dim in enumerate(spec.dims):
            if isinstance(dim, str) and self._is_clamped(position):
                self.region = self.region.at({dim: self.index(position)})

    def index(self, position: int) -> Tile:
        """Each place's index in a dimension, counted in values."""
        if position not in self._indices:
            index = project(self.spec.dims[position], self._unclamped.index)
            if self._is_clamped(position):
                index = minimum(maximum(index, 0), self._length(position) - 1)
            self._indices[position] = index
        return self._indices[position]

    def inside(self, position: int) -> Tile:
        index = self.index(position)
        is_below = index < self._length(position)
        return is_below & (index >= 0) if self.escapes(position) else is_below

    def escapes(self, position: int) -> bool:
        """Whether a place that does not overhang can lie outside a dimension's values."""
        quotient = as_quotient(self.spec.dims[position])
        return quotient is None or quotient[0] in self.region.routes

    def is_checked(self, position: int) -> bool:
        """Whether the policy tests a dimension. The default leaves out those that no extent takes a tile outside."""
        dim = self.spec.dims[position]
        if self.spec.checks != "any":
            return self.spec.checks == "every"
        return not isinstance(dim, str) or self.escapes(position) or bool(self.region.spans(dim)[dim].limits)

    def _is_clamped(self, position: int) -> bool:
        return self.boundary.get(position) == "clamp" and self.is_checked(position)

    def _length(self, position: int) -> Tile:
        quotient, per_element = as_quotient(self.spec.dims[position]), self.spec.stored_tile.get(position)
        is_own_length = position in self.own and not per_element and position != self.spec.paged
        if quotient and not is_own_length:
            axis, divisor = quotient
            return extent(axis) if divisor == 1 else (extent(axis) - 1) // divisor + 1
        elements = extent(self.own[position])
        if self.slots and position == self.spec.paged:
            return elements.astype(I64) * extent(self.slots)
        return elements.astype(I64) * per_element if per_element else elements

    def projected(self) -> dict[Axis, Tile]:
        """The indices of the array's own axes that are neither paged nor cut into pieces."""
        special = {self.spec.paged, *self.spec.stored_tile}
        return {axis: self.index(position) for position, axis in self.own.items() if position not in special}

    def elements(self) -> tuple[dict[Axis, Tile], Tile | None]:
        """For each place, the element of the array that holds it, and its field there if the array is packed."""
        spec = self.spec
        indices = {position: self.index(position) for position in spec.stored_tile}
        routes = {self.own[position]: _over(indices[position], size) for position, size in spec.stored_tile.items()}
        if not spec.pieces:
            return routes, None
        place = self._place_in_tile(indices)
        if not spec.tiled:
            return routes, place
        routes[own_axis(self.name, "cell")] = _over(place, spec.fields)
        return routes, place % spec.fields if spec.field else None

    def _place_in_tile(self, indices: Mapping[int, Tile]) -> Tile:
        terms, step = [], 1
        for position, size, stride in self.spec.pieces:
            terms.append(_times(_over(indices[position], stride) % size, step))
            step *= size
        return total(terms)

    def box(self) -> Box | None:
        """The tile as whole words, in whole stored tiles or one run of a stored tile, if it is that."""
        spec, cuts = self.spec, self._aligned_cuts()
        if not cuts:
            return None
        bits = _bits(spec.pieces)
        held = [stride * cuts[position].divisor < cuts[position].size for position, stride in bits]
        run, field_bits = held.count(True), spec.fields.bit_length() - 1
        if not all(held[: max(run, field_bits)]):
            return None
        field, cell = own_axis(self.name, "field"), own_axis(self.name, "cell")
        pairs, routes = [], {}
        for number, (position, stride) in enumerate(bits[:run]):
            holder, place = (field, number) if number < field_bits else (cell, number - field_bits)
            pairs.append((Digit(2, holder.name, 1 << place), cuts[position].digit(2, stride)))
        for position, cut in cuts.items():
            own, span = self.own[position], spec.stored_tile[position] * cut.divisor
            routes[own] = _counting(_over(self.region.start(cut.axis), span), own, cut.size // span)
            if cut.size > span:
                pairs.append((Digit(cut.size // span, own.name, 1), Digit(cut.size // span, cut.axis, span)))
            if (repeats := min(cut.size, cut.divisor)) > 1:
                pairs.append((Digit(repeats, None, 0), Digit(repeats, cut.axis, 1)))
        if run < len(bits):
            starts = {position: project(spec.dims[position], self.region.start) for position in cuts}
            routes[cell] = _counting(_over(self._place_in_tile(starts), spec.fields), cell, 1 << run - field_bits)
        return Box(routes, *_joined(pairs))

    def _aligned_cuts(self) -> dict[int, _Cut] | None:
        """How the region cuts each dimension that has pieces, if all is in powers of two and begins on their edges."""
        spec, region, cuts = self.spec, self.region, {}
        gathered = {axis for _, spans in region.routes.values() for axis in spans}
        for position, size in spec.stored_tile.items():
            if self.escapes(position) or self._is_clamped(position):
                return None
            (axis,), quotient = axes_in(spec.dims[position]), as_quotient(spec.dims[position])
            cut = cuts[position] = _Cut(axis, region.spans(axis)[axis].size, quotient[1] if quotient else 1)
            if (cut.size * cut.divisor * size).bit_count() != 1 or axis in gathered:
                return None
            if region.multiple(axis) % min(cut.size, size * cut.divisor):
                return None
        return cuts


class _Cut(NamedTuple):
    """A tile's `size` along an axis, of which `divisor` places share one value."""

    axis: str
    size: int
    divisor: int

    def digit(self, size: int, stride: int) -> Digit:
        return Digit(size, self.axis, stride * self.divisor)


def _bits(pieces: Iterable[Piece]) -> list[tuple[int, int]]:
    """For each bit of a place in a stored tile, lowest first, the dimension that it steps along and by how much."""
    return [(position, stride << bit) for position, size, stride in pieces for bit in range(size.bit_length() - 1)]


def _joined(pairs: list[tuple[Digit, Digit]]) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
    """The source and the target digits, with those that continue one another on both sides made one."""
    joined: list[tuple[Digit, ...]] = []
    for pair in pairs:
        last = joined[-1] if joined else ()
        if last and all((a.axis, a.size * a.stride) == (b.axis, b.stride) for a, b in zip(last, pair, strict=True)):
            joined[-1] = tuple(digit._replace(size=digit.size * pair[0].size) for digit in last)
        else:
            joined.append(pair)
    return tuple(pair[0] for pair in joined), tuple(pair[1] for pair in joined)
