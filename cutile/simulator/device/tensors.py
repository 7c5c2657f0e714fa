"""Global memory as the lower levels reach it: by an index for each dimension, and zero outside the array."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import Array, DType
from cutile.grammar.nodes import Op
from cutile.grammar.types import Shape
from cutile.simulator.faults import Fault
from cutile.simulator.memory import Tensor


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
        array, loaded = self.tensor.array.view(dtype.numpy), np.zeros([size for _, size in self.shape], dtype.numpy)
        if box := self._box(array):
            loaded[box[0]] = box[1]
        else:
            inside, indices = self._elements(np.arange(loaded.size))
            loaded.reshape(-1)[inside] = array[indices]
        return loaded

    def store(self, value: Array, places: Array | None = None) -> None:
        """Stores or adds a tile, or only some of its flat places."""
        array, adds = self.tensor.array.view(value.dtype), self.tensor.type.access == "accumulate"
        if places is None and not adds and (box := self._box(array)):
            box[1][...] = value[box[0]]
            return
        inside, indices = self._elements(np.arange(value.size) if places is None else places)
        values = value.flat[inside] if array.ndim else value.flat[inside].sum(dtype=value.dtype)
        if adds:
            np.add.at(array, indices, values)
        elif len(inside):
            array[indices] = values

    def _box(self, array: Array) -> tuple[tuple[slice, ...], Array] | None:
        """The part of the tile that lies in the array and a view of it there, if the tile is a rectangle that does."""
        sizes = dict(self.shape)
        along = [axis for axis in self.axes if axis in sizes]
        if sorted(along) != sorted(sizes) or any(index.ndim for index in self.indices):
            return None
        cuts: dict[str | None, slice] = {}
        where: list[slice | int] = []
        for start, axis, extent in zip(map(int, self.indices), self.axes, array.shape, strict=True):
            size = sizes.get(axis or "", 1)
            first, last = max(-start, 0), min(size, extent - start, self.counts.get(axis or "", size))
            if first >= last:
                return None
            cuts[axis] = slice(first, last)
            where.append(slice(start + first, start + last) if axis in sizes else start)
        view = array[(*where, ...)].transpose([along.index(axis) for axis in sizes])
        return (tuple(cuts[axis] for axis in sizes), view) if self.counts.keys() <= cuts.keys() else None

    def _elements(self, places: Array) -> tuple[Array, tuple[Array, ...]]:
        """Those of some flat places of the tile that lie in the array and within the limits, and their indices."""
        sizes = dict(self.shape)
        dimensions = list(sizes.values())
        at = dict(zip(sizes, np.unravel_index(places, dimensions) if sizes else (), strict=True))
        inside, indices = np.ones(len(places), bool), []
        for index, axis, extent in zip(self.indices, self.axes, self.tensor.array.shape, strict=True):
            start = np.broadcast_to(index, dimensions)[tuple(at.values())] if index.ndim else index
            indices.append(np.broadcast_to(start.astype(np.int64) + at.get(axis or "", 0), inside.shape))
            inside &= (indices[-1] >= 0) & (indices[-1] < extent)
        for axis, count in self.counts.items():
            inside &= at.get(axis, 0) < count
        return places[inside], tuple(index[inside] for index in indices)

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
