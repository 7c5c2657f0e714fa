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


def as_rows(dims: Sequence[Dim], *infos: ArrayInfo) -> list[ArrayInfo]:
    """The arrays with `dims` before their own last dimensions."""
    return [
        view(info, [*((dim.extent, dim.strides[place]) for dim in dims), (info.shape[-1], info.strides[-1])])
        for place, info in enumerate(infos)
    ]


def numbered_axes(prefix: str, count: int) -> list[ct.Axis]:
    return [axis for number in range(count) for axis in ct.axes(f"{prefix}{number}")]
