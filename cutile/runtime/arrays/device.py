"""A small array on the GPU, so that cutile needs no other array library."""

from __future__ import annotations

import functools
import math
import operator
from types import EllipsisType
from typing import Any

import numpy as np

from cutile.common.dtypes import dtype_of
from cutile.common.shelter import imported
from cutile.common.tracebacks import user_facing
from cutile.grammar.dtypes import U8, Array, DType
from cutile.grammar.errors import TileError
from cutile.runtime import driver
from cutile.runtime.arrays import dlpack, pool
from cutile.runtime.arrays.memory import ArrayInfo, Shadow, dense_strides, describe_numpy

WIDEST_ALIGNMENT = 16


@functools.lru_cache(maxsize=4096)
def _forms(*fields: Any) -> tuple[ArrayInfo, str, Any]:
    """An array's description, its key, and the tensor that a kernel takes for it.

    The key is all that a launch depends on but the address, as a string, which remembers its hash. The tensor owns
    nothing, so it serves whichever array lies there next.
    """
    info = ArrayInfo(*fields)
    key = str((*info[:3], info.address % WIDEST_ALIGNMENT, *info[4:]))
    return info, key, imported("tvm_ffi").from_dlpack(dlpack.export(info, None))


class DeviceArray:
    """A strided view of GPU memory that speaks DLPack. Its attributes and views are those of a NumPy array."""

    torch_view: Any = None

    def __init__(self, info: ArrayInfo | tuple[Any, ...], owner: object) -> None:
        """`info` may be a plain tuple of its fields, which is quicker to make."""
        self.info, self.key, self.tensor = _forms(*info)
        self.owner, self.address = owner, self.info.address

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.info.dtype.numpy

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.info.dtype.size for stride in self.info.strides)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> DeviceArray:
        """Every byte of the allocation that this is a view of."""
        block = self.owner.block if isinstance(self.owner, pool.Lease) else self.owner
        if not isinstance(block, driver.Allocation):
            raise TileError("this array's memory belongs to another library", "ask that library for it")
        return DeviceArray(ArrayInfo(U8, (block.size,), (1,), block.address, self.info.device), self.owner)

    def __repr__(self) -> str:
        return f"DeviceArray({self.info.dtype}, shape={self.shape}, strides={self.strides}, on {self.info.place})"

    def __len__(self) -> int:
        return len(self._shadow())

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.numpy(), self.info.device)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        raise TypeError("a DeviceArray is on the GPU: call .numpy() for a copy on the CPU")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.info.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place: call .numpy() for a copy")
        if stream not in (None, -1):  # the consumer will use it on that stream
            self._call_driver("cuCtxSynchronize")
        return dlpack.export(self.info, self.owner, max_version)

    def _call_driver(self, function: str, *arguments: int) -> None:
        with driver.on(self.info.device):
            driver.call(function, *arguments)

    def numpy(self) -> Array:
        """A copy on the CPU with the same strides, taken once the device's work has finished."""
        low, high = self.info.span()
        host = np.empty(high - low, np.uint8)
        self._call_driver("cuCtxSynchronize")
        if high > low:
            self._call_driver("cuMemcpyDtoH", host.ctypes.data, self.address + low, high - low)
        return self.info._replace(address=host.ctypes.data - low).on_host(host)

    def _shadow(self) -> Shadow:
        return self.info.shadow()

    def _like(self, shadow: Array, dtype: DType | None = None) -> DeviceArray:
        seen = describe_numpy(shadow.view(f"i{shadow.itemsize}"))
        info = ArrayInfo(dtype or self.info.dtype, seen.shape, seen.strides, seen.address, *self.info[4:])
        return DeviceArray(info, self.owner)

    def __getitem__(self, index: Any) -> DeviceArray:
        parts = [
            part if part is None or isinstance(part, slice | EllipsisType) else _integer(part)
            for part in (index if isinstance(index, tuple) else (index,))
        ]
        return self._like(self._shadow()[tuple(parts if Ellipsis in parts else [*parts, ...])])

    def transpose(self, *axes: Any) -> DeviceArray:
        return self._like(self._shadow().transpose(*axes))

    def swapaxes(self, first: int, second: int) -> DeviceArray:
        return self._like(self._shadow().swapaxes(first, second))

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    @property
    def mT(self) -> DeviceArray:
        return self.swapaxes(-1, -2)

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view of another shape. Where NumPy would copy, this raises `ValueError`."""
        return self._like(self._shadow().reshape(*shape, copy=False))

    def broadcast_to(self, shape: tuple[int, ...]) -> DeviceArray:
        return self._like(np.broadcast_to(self._shadow(), shape, subok=True))

    def view(self, dtype: Any) -> DeviceArray:
        """The same bytes as another element type."""
        target = dtype_of(dtype)
        return self._like(self._shadow().view(f"u{target.size}"), target)


def _integer(index: Any) -> int:
    if isinstance(index, bool) or not isinstance(index, int | np.integer):
        raise IndexError(f"a DeviceArray takes integers, slices, None and ..., not {type(index).__name__}")
    return operator.index(index)


def empty(shape: tuple[int, ...], dtype: DType, device: int = 0) -> DeviceArray:
    """A row-major array, whose memory is used again once it has been dropped."""
    lease = pool.of(device).lease(math.prod(shape) * dtype.size)
    return DeviceArray((dtype, shape, dense_strides(shape), lease.block.address, device), lease)


def like(info: ArrayInfo) -> DeviceArray:
    """An array in new memory, with the same strides and misalignment."""
    low, high = info.span()
    lead = (info.address + low) % WIDEST_ALIGNMENT
    allocation = pool.of(info.device).allocate(lead + high - low)
    return DeviceArray(info._replace(address=allocation.address + lead - low, writable=True), allocation)


@user_facing
def to_device(array: Any, device: int = 0) -> DeviceArray:
    """Copies a NumPy array to a GPU. A view keeps its strides, its misalignment and the bytes between its elements."""
    host = np.asarray(array)
    info = describe_numpy(host)
    copy, (low, high) = like(info._replace(device=device)), info.span()
    if high > low:
        copy._call_driver("cuMemcpyHtoD", copy.address + low, info.address + low, high - low)
        copy._call_driver("cuCtxSynchronize")  # a copy from pageable memory may return before it has landed
    return copy
