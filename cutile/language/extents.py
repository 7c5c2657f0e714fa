"""The extents, in values, that packed, tiled and paged arrays give their axes, and the shapes that those require."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cutile.grammar.dtypes import I32
from cutile.grammar.errors import TileError
from cutile.language.specs import TileSpec, as_quotient, own_axis

Shapes = Mapping[str, tuple[int, ...]]


class _Cover(NamedTuple):
    """A dimension of an array that has one element for every `each` places of an axis."""

    operand: str
    axis: str
    each: int
    length: int


def derived_extents(specs: Mapping[str, TileSpec], shapes: Shapes, given: Mapping[str, Any]) -> dict[str, int]:
    """The extent of each axis that no dimension binds and the call does not give: as much as the arrays hold."""
    lengths = _lengths(specs, shapes)
    covers = [cover for name, spec in specs.items() for cover in _covers(name, spec, lengths[name])]
    for name, spec in specs.items():
        if spec.paged is not None and shapes.get(spec.table or "") and (paged := as_quotient(spec.dims[spec.paged])):
            page = lengths[name][spec.paged]
            covers.append(_Cover(name, paged[0], page * paged[1], shapes[spec.table or ""][-1]))
    bound = {dim for name, spec in specs.items() for dim in spec.tensor_type(I32, name).dims}
    extents: dict[str, int] = {}
    for _, axis, each, length in covers:
        if axis not in bound and axis not in given:
            extents[axis] = min(extents.get(axis, each * length), each * length)
    return extents


def check_shapes(specs: Mapping[str, TileSpec], shapes: Shapes, extents: Mapping[str, int]) -> None:
    """Refuses words, stored tiles, scales and zero points that are too few or too many for their axes."""
    lengths = _lengths(specs, shapes)
    helpers = {helper for spec in specs.values() for helper in (spec.zero, *spec.scales)}
    for name, spec in specs.items():
        for _, axis, each, length in _covers(name, spec, lengths[name], every=name in helpers):
            if length != (needed := -(-extents[axis] // each)):
                raise TileError(
                    f"{name} has shape {shapes[name]}, with {length} where axis {axis} needs {needed}",
                    f"give it one element for every {each} of the {extents[axis]} places of {axis}",
                )
        if spec.tiled and shapes[name][-1] != (cells := math.prod(spec.stored_tile.values()) // spec.fields):
            raise TileError(
                f"{name} has shape {shapes[name]}, but one stored tile of it is {cells} elements",
                "make the array with ct.repack(array, spec)",
            )


def _lengths(specs: Mapping[str, TileSpec], shapes: Shapes) -> dict[str, list[int]]:
    """For each operand, the length of the array along each of the spec's dimensions."""
    lengths, theirs = {}, {axis for spec in specs.values() for axis in spec.axes}
    for name, spec in specs.items():
        dims, lengths[name] = spec.tensor_type(I32, name).dims, list(shapes[name])
        if spec.is_plain and len(dims) != len(shapes[name]):  # binding says so
            lengths[name] = []
            continue
        if len(dims) != len(shapes[name]):
            raise TileError(
                f"{name} has shape {shapes[name]}, but its spec stores it in {len(dims)} dimensions",
                "a paged dimension is stored as [page, row], and ct.repack(array, spec) makes a packed or tiled array",
            )
        own = [*spec.own_axes(name).values(), *(own_axis(name, part) for part in ("page", "cell", "field"))]
        for axis in () if spec.is_plain else theirs.intersection(map(str, own)):
            raise TileError(f"the array of {name} needs the axis name {axis} for itself", "rename that axis")
        if spec.paged is not None:
            del lengths[name][spec.paged]
    return lengths


def _covers(name: str, spec: TileSpec, lengths: list[int], every: bool = False) -> Iterator[_Cover]:
    """The dimensions that pieces cut, or `every` one that must span its axis."""
    for position, (dim, length) in enumerate(zip(spec.dims, lengths, strict=False)):
        spans_axis = every and position != spec.paged and position not in dict(spec.boundary)
        if (quotient := as_quotient(dim)) and (position in spec.stored_tile or spans_axis):
            yield _Cover(name, quotient[0], quotient[1] * spec.stored_tile.get(position, 1), length)
