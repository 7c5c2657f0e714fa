"""Loads and stores of tiles: by slicing where a tile is a box of its array, and by indexing each element otherwise."""

from __future__ import annotations

import numpy as np

from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dialects.tiles import projected
from cutile.grammar.dtypes import Array
from cutile.grammar.types import Projection, TensorType, ValueType
from cutile.simulator.regions import Region


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(map(slice, shape))


def _coordinates(region: Region, axis: str, tile: ValueType) -> Array:
    """Where each place of a tile lies along an axis, as an array that broadcasts against the tile."""
    if axis in region.routes:
        indices, axes = region.routes[axis]
        return aligned(indices, axes, tile.axes).astype(np.int64)
    start = region.windows[axis].start
    if axis not in tile.sizes:
        return np.asarray(start, np.int64)
    return aligned(np.arange(start, start + tile.sizes[axis]), (axis,), tile.axes)


def _single_place(projection: Projection, region: Region, sizes: dict[str, int], within_windows: bool) -> int | None:
    """A dimension's index, if the whole tile has the same one."""
    total = projection.offset
    for axis, coefficient in projection.terms:
        route, window = region.routes.get(axis), region.windows[axis]
        if route is not None and not route.axes:
            total += coefficient * int(route.indices)
        elif route is None and axis not in sizes and (window.length or not within_windows):
            total += coefficient * window.start
        else:
            return None
    return total // projection.divisor


class Tensor:
    """An array in global memory. If the kernel `changes` it, under any name, loaded tiles are copies and not views."""

    def __init__(self, array: Array, type: TensorType, changes: bool) -> None:
        self.array, self.type, self.changes = array, type, changes
        self.axes, self.projections = type.axes, type.projections

    def load(self, region: Region, tile: ValueType) -> Array:
        shape = tile.dimensions
        box = self._box(region, tile, within_windows=False)
        if box is not None and box.shape == shape:
            return box.copy(order="K") if self.changes else box
        loaded = np.zeros(shape, self.array.dtype)
        if box is None:
            inside, indices = self._elements(region, tile, within_windows=False)
            loaded[inside] = self.array[indices]
        else:
            loaded[_corner(box.shape)] = box
        return loaded

    def store(self, region: Region, tile: ValueType, value: Array) -> None:
        value = np.broadcast_to(value, tile.dimensions)
        adds = self.type.access == "accumulate"
        box = self._box(region, tile, within_windows=True)
        if box is not None:
            box[...] = box + value[_corner(box.shape)] if adds else value[_corner(box.shape)]
            return
        inside, indices = self._elements(region, tile, within_windows=True)
        if adds:
            np.add.at(self.array, indices, value[inside])
        else:
            self.array[indices] = value[inside]

    def flat_indices(self, region: Region, tile: ValueType) -> Array:
        """The row-major index of the element at each place of a tile, or -1 where that overhangs or lies outside."""
        inside, indices = self._elements(region, tile, within_windows=True)
        flat = np.full(tile.dimensions, -1, np.int64)
        flat[inside] = np.ravel_multi_index(indices, self.array.shape) if inside.any() and indices else 0
        return flat

    def _box(self, region: Region, tile: ValueType, within_windows: bool) -> Array | None:
        """A view of the tile's leading places that lie in the array, in the tile's order of axes, if that is a box."""
        sizes, kept = tile.sizes, []
        index: list[slice | int] = []
        for dim, projection, extent in zip(self.type.dims, self.projections, self.array.shape, strict=True):
            if isinstance(dim, str) and dim in sizes and dim not in region.routes:
                start, end = region.windows[dim]
                index.append(slice(start, min(start + sizes[dim], end if within_windows else extent)))
                kept.append(dim)
                continue
            place = _single_place(projection, region, sizes, within_windows)
            if place is None or not 0 <= place < extent:
                return None
            index.append(place)
        return self.array[(*index, ...)].transpose([kept.index(axis) for axis in sizes])

    def _elements(self, region: Region, tile: ValueType, within_windows: bool) -> tuple[Array, tuple[Array, ...]]:
        """Which places of the tile lie in the array, and the index of each of those in every dimension."""
        coordinates = {axis: _coordinates(region, axis, tile) for axis in self.axes}
        indices = [projected(dim, (coordinates[axis] for axis, _ in dim.terms)) for dim in self.projections]
        inside = np.ones(tile.dimensions, bool)
        for index, extent in zip(indices, self.array.shape, strict=True):
            inside &= (index >= 0) & (index < extent)
        for axis in self.axes:
            if within_windows and axis not in region.routes:
                inside &= coordinates[axis] < region.windows[axis].end
        return inside, tuple(np.broadcast_to(index, inside.shape)[inside] for index in indices)
