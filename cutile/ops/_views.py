"""Views that bring an op's arrays to the dimensions that its kernel has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import cutile as ct
from cutile.runtime.arrays.memory import ArrayInfo

Shape = tuple[int, ...]


class Dim(NamedTuple):
    """A dimension that several arrays share, with its stride in each."""

    extent: int
    strides: Shape


def merge(shape: Shape, strides: Sequence[Shape]) -> list[Dim]:
    """The fewest dimensions that step through several arrays as `shape` does. None has an extent of 1."""
    dims: list[Dim] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if dims and dims[-1].strides == tuple(step * extent for step in steps):
            extent *= dims.pop().extent
        dims.append(Dim(extent, tuple(steps)))
    return dims


def view(info: ArrayInfo, dims: Sequence[tuple[int, int]]) -> ArrayInfo:
    """An array under these extents and strides. It is the array itself if only strides that are never used differ."""
    shape = tuple(extent for extent, _ in dims)
    if shape == info.shape and all(n == 1 or new == old for (n, new), old in zip(dims, info.strides, strict=True)):
        return info
    return info._replace(shape=shape, strides=tuple(stride for _, stride in dims))


def dims_of(info: ArrayInfo) -> list[tuple[int, int]]:
    """The extent and the stride of each dimension."""
    return list(zip(info.shape, info.strides, strict=True))


def unsqueezed(info: ArrayInfo, place: int) -> ArrayInfo:
    """With a new dimension of 1, which has that place in the result, counted from its end."""
    dims = dims_of(info)
    dims.insert(len(dims) + 1 + place, (1, 1))
    return view(info, dims)


def moved_last(info: ArrayInfo, place: int) -> ArrayInfo:
    dims = dims_of(info)
    dims.append(dims.pop(place))
    return view(info, dims)


def split(info: ArrayInfo, place: int, count: int) -> ArrayInfo:
    """With a dimension as two, of which the first has `count` places."""
    dims = dims_of(info)
    extent, stride = dims[place]
    dims[place : place + 1] = (count, extent // count * stride), (extent // count, stride)
    return view(info, dims)


def broadcast_strides(info: ArrayInfo | None, rank: int) -> Shape:
    own = [0 if extent == 1 else stride for extent, stride in dims_of(info)] if info else []
    return (0,) * (rank - len(own)) + tuple(own)


def as_rows(dims: Sequence[Dim], *infos: ArrayInfo) -> list[ArrayInfo]:
    """The arrays with `dims` before their own last dimensions."""
    return [
        view(info, [*((dim.extent, dim.strides[place]) for dim in dims), (info.shape[-1], info.strides[-1])])
        for place, info in enumerate(infos)
    ]


def numbered_axes(prefix: str, count: int) -> list[ct.Axis]:
    return [axis for number in range(count) for axis in ct.axes(f"{prefix}{number}")]
