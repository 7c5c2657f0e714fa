"""Where an array's elements lie, whatever library holds it."""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.grammar.dtypes import Array, DType
from cutile.grammar.errors import TileError

HOST = -1


class Shadow(np.ndarray[Any, Any]):
    """A NumPy view of addresses that may be a GPU's. It does address arithmetic, and is never read."""

    def __repr__(self) -> str:
        return f"Shadow(shape={self.shape}, strides={self.strides})"

    __str__ = __repr__


class ArrayInfo(NamedTuple):
    """An array. `strides` count elements, and `device` is a GPU's ordinal or `HOST`."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: int
    writable: bool = True

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def place(self) -> str:
        return "the CPU" if self.device == HOST else f"GPU {self.device}"

    def span(self) -> tuple[int, int]:
        """The offsets from `address` of the lowest byte, and of the byte after the highest."""
        if self.is_empty:
            return 0, 0
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        lowest, highest = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return lowest * self.dtype.size, (highest + 1) * self.dtype.size

    def shadow(self, owner: object = None) -> Shadow:
        """The same addresses as unsigned integers. The view keeps `owner` alive."""
        interface = {
            "version": 3,
            "typestr": f"u{self.dtype.size}",
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.size for stride in self.strides),
            "data": (self.address, False),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(Shadow)

    def on_host(self, owner: object) -> Array:
        """A NumPy view of an array that is on the CPU."""
        return self.shadow(owner).view(self.dtype.numpy, np.ndarray)


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a row-major array."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


@functools.lru_cache(maxsize=4096)
def compact_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a dense array whose dimensions lie in the same order. A broadcast one counts as outermost."""
    order = sorted(range(len(shape)), key=lambda dim: -abs(strides[dim]) or -math.inf)
    dense = dict(zip(order, dense_strides(tuple(shape[dim] for dim in order)), strict=True))
    return tuple(dense[dim] for dim in range(len(shape)))


def describe_numpy(array: Array) -> ArrayInfo:
    dtype = dtype_of(array.dtype)
    pairs = zip(array.shape, array.strides, strict=True)
    if array.size and any(stride % dtype.size for extent, stride in pairs if extent > 1):
        raise TileError(
            f"an array of {dtype} has strides of {array.strides} bytes, so its elements are misaligned",
            "pass a copy of it",
        )
    strides = tuple([stride // dtype.size for stride in array.strides])
    return ArrayInfo(dtype, array.shape, strides, array.ctypes.data, HOST, array.flags.writeable)
