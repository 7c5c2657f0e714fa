"""The memory in which the parts of a split walk wait for each other. Each stream has its own.

A launcher that takes a workspace also takes a cell, where it puts 0 if it has launched, or else the MiB that it needs.
The first 64th of a workspace holds counters, which are zero between launches.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cutile.grammar.dtypes import U8
from cutile.runtime import device, driver
from cutile.runtime.arrays import current_stream, is_torch
from cutile.runtime.device import DeviceArray
from cutile.runtime.memory import ArrayInfo

_MIB = 2**20
_MOST_STREAMS = 64

_by_stream: dict[tuple[int, int], DeviceArray] = {}


class _Cell(threading.local):
    def __init__(self) -> None:
        import tvm_ffi

        self.array = np.zeros(1, np.int32)
        self.tensor, self.view = tvm_ffi.from_dlpack(self.array), memoryview(self.array)


def supplying(compiled: Callable[..., None]) -> Callable[..., None]:
    """The launcher as a function of the other arguments."""
    cell = _Cell()

    def launcher(*arguments: Any) -> int:
        compiled(*arguments, cell.tensor)
        return cell.view[0]

    def launch(*arguments: Any) -> None:
        first = next(argument for argument in arguments if hasattr(argument, "__dlpack__"))
        ordinal = first.get_device() if is_torch(first) else first.device.index
        stream = current_stream(arguments, ordinal)
        if stream and driver.call("cuStreamIsCapturing", stream):
            return _launch_in_graph(launcher, arguments, ordinal, stream)
        workspace = _by_stream.get((ordinal, stream)) or _replace(ordinal, stream, 1)
        while needed := launcher(*arguments, workspace.tensor):
            workspace = _replace(ordinal, stream, 1 << (needed - 1).bit_length())

    return launch


def _replace(ordinal: int, stream: int, mebibytes: int) -> DeviceArray:
    """Freeing the old one waits for the device, so no launch loses its memory."""
    if len(_by_stream) >= _MOST_STREAMS:
        del _by_stream[next(iter(_by_stream))]
    workspace = device.empty((mebibytes * _MIB,), U8, ordinal)
    with driver.on(ordinal):
        _zero_counters(workspace, stream)
    _by_stream[ordinal, stream] = workspace
    return workspace


def _zero_counters(workspace: DeviceArray, stream: int) -> None:
    driver.call("cuMemsetD8Async", workspace.address, 0, workspace.size // 64, stream)


def _launch_in_graph(launcher: Callable[..., int], arguments: tuple[Any, ...], ordinal: int, stream: int) -> None:
    """A graph may be replayed on any stream, so it allocates and frees a workspace of its own."""

    def at(address: int, size: int) -> DeviceArray:
        return DeviceArray(ArrayInfo(U8, (size,), (1,), address, ordinal), None)

    if size := launcher(*arguments, at(0, 0).tensor) * _MIB:
        with driver.on(ordinal):
            workspace = at(int(driver.call("cuMemAllocAsync", size, stream)), size)
            _zero_counters(workspace, stream)
            launcher(*arguments, workspace.tensor)
            driver.call("cuMemFreeAsync", workspace.address, stream)
