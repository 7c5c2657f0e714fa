"""Which elements of a tile a warp holds, and which bytes of a buffer they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cutile.grammar.dialects.shapes import aligned
from cutile.grammar.dtypes import Array
from cutile.grammar.layout import Digit
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.target import HOPPER, WARP, WARPGROUP
from cutile.simulator.faults import Fault

_cached = functools.lru_cache(maxsize=4096)


@dataclass(frozen=True, eq=False)
class Part:
    """Some elements of a buffer: where each is, counted in elements, and a bit for each byte that they cover."""

    elements: Array
    mask: int

    @staticmethod
    def of(elements: Array, size: int) -> Part:
        covered = np.zeros((int(elements.max(initial=0)) + 1, size), bool)
        covered[elements] = True
        return Part(elements, int.from_bytes(np.packbits(covered, bitorder="little").tobytes(), "little"))


def tile_of(type: BufferType) -> ValueType:
    return ValueType(type.dtype, type.shape)


def steps(digits: Iterable[Digit], weights: dict[str | None, int]) -> Array:
    """For each index that the digits spell, the weighted sum of the coordinates that it leads to."""
    found = np.zeros(1, np.intp)
    for size, axis, stride in digits:
        found = (np.arange(size)[:, None] * stride * weights.get(axis, 0) + found).ravel()
    return found


def _dealt(count: int, run: int, warp: int, warps: int) -> Array:
    return np.flatnonzero(np.arange(count) // run % warps == warp)


@_cached
def held(tile: ValueType, warp: int, warps: int, writing: bool) -> Array:
    """The flat places of a tile that one of a team's warps reads or writes. Of an element's replicas, the first writes.

    A tile that has no layout yet is read whole by every warp, and written in shares.
    """
    if tile.layout is None:
        return _dealt(tile.count, WARP, warp, warps) if writing else np.arange(tile.count)
    sizes = tile.dimensions
    weights: dict[str | None, int] = {axis: math.prod(sizes[i + 1 :]) for i, axis in enumerate(tile.axes)}
    lanes = np.arange(warp * WARP, (warp + 1) * WARP) % tile.layout.thread_count
    if writing:
        spare = [Digit(digit.size, digit.axis, 1) for digit in tile.layout.threads]
        lanes = lanes[steps(spare, {None: 1})[lanes] == 0]
    firsts = np.unique(steps(tile.layout.threads, weights)[lanes])
    return np.sort(firsts[:, None] + np.unique(steps(tile.layout.registers, weights)), axis=None)


def _unswizzled(type: BufferType) -> Array:
    *outer, width = type.dimensions or (1,)
    rows, columns = np.arange(math.prod(outer))[:, None], np.arange(width)
    stride = type.panel + HOPPER.vector_bytes // type.dtype.size * type.padded
    elements = columns // type.panel * (len(rows) * stride) + rows * stride + columns % type.panel
    return elements.reshape(type.dimensions)


@_cached
def whole(type: BufferType, start: int = 0) -> Part:
    """A buffer, in its own order of axes. A swizzle follows the address, so a box in a larger one has a `start`."""
    size = type.dtype.size
    places = _unswizzled(type) * size + start
    if type.swizzle > HOPPER.vector_bytes:
        places ^= places >> 3 & (type.swizzle - HOPPER.vector_bytes)
    return Part.of(np.asarray(places // size), size)


@_cached
def box(type: BufferType, within: BufferType, offsets: tuple[int, ...]) -> Part:
    """Where TMA puts a box whose corner is at some offsets in a buffer."""
    _require_inside(within, type.sizes, offsets)
    start = int(_unswizzled(within)[offsets]) * within.dtype.size
    if start % 128:
        raise Fault("out of bounds", f"this box starts {start} bytes into its buffer", "start it at a multiple of 128")
    return whole(type, start)


def _require_inside(type: BufferType, sizes: dict[str, int], offsets: tuple[int, ...]) -> None:
    for (axis, size), offset in zip(type.shape, offsets, strict=True):
        if not 0 <= offset <= size - sizes.get(axis, 1):
            raise Fault(
                "out of bounds",
                f"this reaches places {offset} to {offset + sizes.get(axis, 1) - 1} along {axis} of a buffer of {size}",
                "correct the offset, or enlarge the buffer",
            )


@_cached
def window(type: BufferType, tile: ValueType, offsets: tuple[int, ...]) -> Array:
    """Where each element of a tile is, if it lies at some offsets in a buffer."""
    _require_inside(type, tile.sizes, offsets)
    cuts = [
        slice(at, at + tile.sizes[axis]) if axis in tile.sizes else at
        for axis, at in zip(type.sizes, offsets, strict=True)
    ]
    axes = tuple(axis for axis in type.sizes if axis in tile.sizes)
    return np.broadcast_to(aligned(whole(type).elements[(*cuts, ...)], axes, tile.axes), tile.dimensions).copy()


@_cached
def share(type: BufferType, tile: ValueType, offsets: tuple[int, ...], warp: int, warps: int, writing: bool) -> Part:
    """The `held` elements of a `window`."""
    return Part.of(window(type, tile, offsets).ravel()[held(tile, warp, warps, writing)], type.dtype.size)


@_cached
def copied(type: BufferType, vector: int, warp: int, warps: int) -> tuple[Array, Part]:
    """The flat places of a buffer that one of some warps fills, and where they are."""
    places = _dealt(tile_of(type).count, WARP * vector, warp, warps)
    return places, Part.of(whole(type).elements.ravel()[places], type.dtype.size)


@_cached
def tail(type: BufferType, axis: str, first: int, warp: int, warps: int) -> Part:
    """One warp's share of the places from `first` on along an axis."""
    elements = whole(type).elements.take(range(first, type.sizes[axis]), list(type.sizes).index(axis)).ravel()
    return Part.of(elements[_dealt(len(elements), WARP, warp, warps)], type.dtype.size)


@_cached
def rows(type: BufferType, product: ValueType, axis: str, warpgroup: int) -> Part:
    """The rows of a product's left operand that a warpgroup reads."""
    if product.layout is None:
        return whole(type)
    threads = np.arange(warpgroup * WARPGROUP, (warpgroup + 1) * WARPGROUP) % product.layout.thread_count
    mine = np.unique(
        steps(product.layout.threads, {axis: 1})[threads, None] + steps(product.layout.registers, {axis: 1})
    )
    return Part.of(whole(type).elements.take(mine, list(type.sizes).index(axis)), type.dtype.size)
