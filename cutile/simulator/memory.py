"""Global memory, which is zero outside an array.

Tiles are loaded and stored by slicing where a tile is a box of its array, and by indexing each element otherwise.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dialects.tiles import projected
from cutile.grammar.dtypes import Array, DType
from cutile.grammar.nodes import Op
from cutile.grammar.types import Projection, Shape, TensorType, ValueType
from cutile.simulator.faults import Fault
from cutile.simulator.regions import Region


def _coordinates(region: Region, axis: str, tile: ValueType) -> Array:
    """Where each place of a tile lies along an axis, as an array that broadcasts against the tile."""
    if axis in region.routes:
        indices, axes = region.routes[axis]
        return aligned(indices, axes, tile.axes).astype(np.int64)
    start = region.windows[axis].start
    if axis not in tile.sizes:
        return np.asarray(start, np.int64)
    return aligned(np.arange(start, start + tile.sizes[axis]), (axis,), tile.axes)


def _index(dim: Projection, region: Region, tile: ValueType) -> Array:
    """A dimension's index at each place of a tile, as a scalar if that is the same for all."""
    index = np.asarray(projected(dim, (_coordinates(region, axis, tile) for axis, _ in dim.terms)))
    return index.reshape(()) if index.size == 1 else index


class Tensor:
    """An array in global memory. If the kernel `changes` it, under any name, loaded tiles are copies and not views."""

    def __init__(self, array: Array, type: TensorType, changes: bool) -> None:
        self.array, self.type, self.changes = array, type, changes
        self.axes, self.projections = type.axes, type.projections
        self._order = sorted(range(len(self.axes)), key=self.axes.__getitem__)  # a tile's axes are sorted

    def load(self, region: Region, tile: ValueType) -> Array:
        if self.axes == self.type.dims and not region.routes and not self.changes:  # most tiles are plain views
            windows, sizes = region.windows, tile.sizes
            cuts: Any = [slice(windows[axis].start, windows[axis].start + sizes.get(axis, 1)) for axis in self.axes]
            if (view := self.array[(*cuts, ...)]).size == tile.count:
                return view.transpose(self._order).reshape(tile.dimensions)
        return self.reach(region, tile, within_windows=False).load(tile.dtype)

    def reach(self, region: Region, tile: ValueType, within_windows: bool) -> Reach:
        """Where a tile of a region lies. Only a store must keep within the windows, since loads are masked."""
        windows, routes, sizes = region.windows, region.routes, tile.sizes
        axes = [dim if type(dim) is str and dim not in routes else None for dim in self.type.dims]
        indices = [
            np.asarray(windows[axis].start) if axis else _index(dim, region, tile)
            for axis, dim in zip(axes, self.projections, strict=True)
        ]
        limited = [axis for axis in self.axes if axis not in routes] if within_windows else ()
        counts = {axis: windows[axis].length for axis in limited if windows[axis].length < sizes.get(axis, 1)}
        return Reach(self, indices, axes, counts, tile.shape)


@dataclass
class Reach:
    """An `Access` at run time, for a tile of some shape. An index that is a tile broadcasts against that."""

    tensor: Tensor
    indices: Sequence[Array]
    axes: Sequence[str | None]
    counts: Mapping[str, int]
    shape: Shape

    @staticmethod
    def of(op: Op, operands: Sequence[Array | Tensor], shape: Shape) -> Reach:
        """`operands` are the values of the op's last ones, from the tensor on."""
        access, (tensor, *numbers) = Access.of(op), operands
        assert isinstance(tensor, Tensor)
        order, arrays = tuple(dict(shape)), [np.asarray(number) for number in numbers]
        indices = [
            aligned(array, index.tile.axes, order) if array.ndim else array
            for array, index in zip(arrays, access.indices, strict=False)
        ]
        counts = dict(zip(access.counts, map(int, arrays[len(indices) :]), strict=True))
        return Reach(tensor, indices, access.axes, counts, shape)

    def pieces(self, length: int) -> list[Reach]:
        """The boxes of so many rows that make up a tile whose index tiles have a place for each."""
        (rows, height), *rest = self.shape
        return [
            replace(
                self,
                indices=[np.asarray(index.ravel()[number]) if index.ndim else index for index in self.indices],
                counts={axis: count - number * length * (axis == rows) for axis, count in self.counts.items()},
                shape=((rows, length), *rest),
            )
            for number in range(height // length)
        ]

    def load(self, dtype: DType) -> Array:
        array, dimensions = self.tensor.array.view(dtype.numpy), tuple(size for _, size in self.shape)
        if (box := self._box(array)) and box[1].shape == dimensions:
            return box[1].copy(order="K") if self.tensor.changes else box[1]
        loaded = np.zeros(dimensions, dtype.numpy)
        if box:
            loaded[box[0]] = box[1]
        else:
            inside, indices = self._elements()
            loaded.reshape(-1)[inside] = array[indices]
        return loaded

    def store(self, value: Array, places: Array | None = None, adds: bool | None = None) -> None:
        """Stores a tile, or only some of its flat places. Unless told whether it `adds`, the tensor's type says."""
        array, type = self.tensor.array.view(value.dtype), self.tensor.type
        combines = type.access == "accumulate" if adds is None else adds
        combine: Any = POINTWISE["add" if adds else type.op].numpy
        if places is None and (box := self._box(array)):
            box[1][...] = combine(box[1], value[box[0]]) if combines else value[box[0]]
            return
        inside, indices = self._elements(places)
        if not len(inside):
            return
        values = value.flat[inside] if array.ndim else combine.reduce(value.flat[inside], dtype=value.dtype)
        if combines:
            combine.at(array, indices, values)
        else:
            array[indices] = values

    def fetch(self, value: Array, places: Array | None = None) -> Array:
        """A `store` that gives the old values, and zero elsewhere. Places that share an element take turns."""
        array, old = self.tensor.array.view(value.dtype)[None], np.zeros(value.shape, value.dtype)
        inside, indices = self._elements(places)
        indices = np.zeros_like(inside), *indices
        elements = np.ravel_multi_index(indices, array.shape) if len(inside) else inside
        order = np.argsort(elements, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(elements[order], elements[order])
        for turn in range(turns.max(initial=-1) + 1):
            now = order[turns == turn]
            at = tuple(index[now] for index in indices)
            old.flat[inside[now]] = array[at]
            array[at] = POINTWISE[self.tensor.type.op].numpy(array[at], value.flat[inside[now]])
        return old

    def flat_indices(self) -> Array:
        """The row-major index of the element at each place of the tile, or -1 where there is none."""
        flat = np.full([size for _, size in self.shape], -1, np.int64)
        inside, indices = self._elements()
        flat.flat[inside] = np.ravel_multi_index(indices, self.tensor.array.shape) if len(inside) and indices else 0
        return flat

    def _box(self, array: Array) -> tuple[tuple[slice, ...], Array] | None:
        """The part of the tile that lies in the array and a view of it there, if the tile is a rectangle that does."""
        sizes = dict(self.shape)
        cuts: dict[str | None, slice] = {}
        where: list[slice | int] = []
        for index, axis, extent in zip(self.indices, self.axes, array.shape, strict=True):
            if index.ndim or (axis and axis in cuts):
                return None
            start, size = int(index), sizes.get(axis or "", 1)
            first, last = max(-start, 0), min(size, extent - start, self.counts.get(axis or "", size))
            if first >= last:
                return None
            cuts[axis] = slice(first, last)
            where.append(slice(start + first, start + last) if axis in sizes else start)
        along = [axis for axis in cuts if axis in sizes]
        if len(along) < len(sizes) or not self.counts.keys() <= cuts.keys():
            return None
        return tuple([cuts[axis] for axis in sizes]), array[(*where, ...)].transpose([*map(along.index, sizes)])

    def _elements(self, places: Array | None = None) -> tuple[Array, tuple[Array, ...]]:
        """Those of the tile's flat places, or of some, that lie in the array and the limits, and their indices."""
        sizes = dict(self.shape)
        dimensions = tuple(sizes.values())
        steps = np.indices(dimensions, sparse=True)
        if places is not None and sizes:
            steps = np.unravel_index(places, dimensions)
        at = dict(zip(sizes, steps, strict=True))
        inside, indices = np.ones(dimensions if places is None else len(places), bool), []
        for index, axis, extent in zip(self.indices, self.axes, self.tensor.array.shape, strict=True):
            start = np.broadcast_to(index, dimensions)[steps] if index.ndim and places is not None else index
            indices.append(start.astype(np.int64) + at.get(axis or "", 0))
            inside &= (indices[-1] >= 0) & (indices[-1] < extent)
        for axis, count in self.counts.items():
            inside &= at.get(axis, 0) < count
        found = np.flatnonzero(inside) if places is None else places[inside]
        return found, tuple(np.broadcast_to(index, inside.shape)[inside] for index in indices)

    def require_inside(self, name: str, fix: str) -> None:
        """For an access with no guard but its limits."""
        sizes = {axis: min(size, self.counts.get(axis, size)) for axis, size in self.shape}
        if min([*sizes.values(), *self.counts.values()], default=1) < 1:
            return
        for number, (index, axis, extent) in enumerate(
            zip(self.indices, self.axes, self.tensor.array.shape, strict=True)
        ):
            starts = index[tuple(map(slice, sizes.values()))] if index.ndim else index
            steps = aligned(np.arange(sizes[axis]), (axis,), tuple(sizes)) if axis in sizes else 0
            places = starts.astype(np.int64) + steps
            if places.min() < 0 or places.max() >= extent:
                message = f"this reaches places {places.min()} to {places.max()} along dimension {number} of {name}"
                raise Fault("out of bounds", f"{message}, which has {extent}, and does not check", fix)

    def require_whole_vectors(self, name: str, vector: int) -> None:
        """Only a vector's first element is guarded, so neither the array's edge nor a limit may cut one."""
        unit = self.tensor.type.unit
        if vector == 1 or unit is None or (axis := self.axes[unit]) is None or self.indices[unit].ndim:
            return
        start, size = int(self.indices[unit]), dict(self.shape).get(axis, 1)
        room = min(self.tensor.array.shape[unit] - start, self.counts.get(axis, size))
        if 0 < room < size and room % vector:
            raise Fault(
                "out of bounds",
                f"this moves {vector} elements of {name} at a time from {start}, so it runs past {start + room} "
                f"along {axis}, where it must stop",
                "use narrower accesses for the tile at the edge",
            )
