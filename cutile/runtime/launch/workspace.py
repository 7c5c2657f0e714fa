"""The memory in which the parts of a split walk wait for each other. Each stream and each graph has its own.

A launcher that takes a workspace also takes a cell, where it puts 0 if it has launched, or else the MiB that it needs.
The first 64th of a workspace holds counters, which are zero between launches.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cutile.common.shelter import imported
from cutile.grammar.dtypes import U8
from cutile.runtime import driver
from cutile.runtime.arrays import device, torch_stream
from cutile.runtime.arrays.device import DeviceArray
from cutile.runtime.arrays.memory import ArrayInfo
from cutile.runtime.launch.graphs import GraphMemory
from cutile.runtime.watchers import TORCH_TYPES

_MIB = 2**20
_MOST_STREAMS = 64
_NON_BLOCKING = 1  # a flag of streams
_PER_THREAD = 2  # the handle that names a different stream in each thread

_Key = tuple[int, int, int]  # a device, a stream, and a thread if that matters

_by_stream: dict[_Key, DeviceArray] = {}
_in_graphs = GraphMemory()


class _Cell(threading.local):
    def __init__(self) -> None:
        self.array = np.zeros(1, np.int32)
        self.tensor, self.view = imported("tvm_ffi").from_dlpack(self.array), self.array.data


def supplying(compiled: Callable[..., None]) -> Callable[..., None]:
    """The launcher as a function of the other arguments."""
    tvm_ffi, cell = imported("tvm_ffi"), _Cell()

    def launcher(arguments: tuple[Any, ...], workspace: DeviceArray) -> int:
        compiled(*arguments, workspace.tensor, cell.tensor)
        return cell.view[0]

    def stream_of(arguments: tuple[Any, ...]) -> tuple[int, int]:
        """The device and the stream that TVM FFI will launch on. The arrays are PyTorch's or its own."""
        for argument in arguments if TORCH_TYPES else ():
            if type(argument) in TORCH_TYPES:
                return (ordinal := argument.get_device()), torch_stream(ordinal)
        for argument in arguments:
            if type(argument) is tvm_ffi.Tensor:
                break
        return (place := argument.device).index, tvm_ffi.get_raw_stream(place)

    def launch(*arguments: Any) -> None:
        ordinal, stream = stream_of(arguments)
        key = ordinal, stream, threading.get_ident() if stream == _PER_THREAD else 0
        if driver.is_capturing(stream, ordinal):
            return _launch_in_graph(launcher, arguments, key)
        _in_graphs.free()
        if (workspace := _by_stream.get(key)) is None:
            workspace = _replace(key, 1)
        while needed := launcher(arguments, workspace):
            workspace = _replace(key, 1 << (needed - 1).bit_length())

    return launch


def _bytes(size: int, ordinal: int) -> ArrayInfo:
    return ArrayInfo(U8, (size,), (1,), 0, ordinal)


def _allocate(size: int, ordinal: int, stream: int) -> DeviceArray:
    workspace = device.like(_bytes(size, ordinal))
    driver.call("cuMemsetD8Async", workspace.address, 0, size // 64, stream)
    return workspace


def _replace(key: _Key, mebibytes: int) -> DeviceArray:
    """Freeing an old one waits for the device, so no launch loses its memory."""
    ordinal, stream, _ = key
    with driver.on(ordinal):
        workspace = _by_stream[key] = _allocate(mebibytes * _MIB, ordinal, stream)
    for oldest in list(_by_stream)[:-_MOST_STREAMS]:
        _by_stream.pop(oldest, None)
    return workspace


def _allocate_now(size: int, ordinal: int) -> DeviceArray:
    """A workspace that is ready at once, so that a graph needs no node to make it."""
    with driver.beside_captures():
        stream = driver.call("cuStreamCreate", _NON_BLOCKING)
        try:
            workspace = _allocate(size, ordinal, stream)
            driver.call("cuStreamSynchronize", stream)
        finally:
            driver.call("cuStreamDestroy", stream)
    return workspace


def _launch_in_graph(launcher: Callable[..., int], arguments: tuple[Any, ...], key: _Key) -> None:
    """Graphs may be replayed at once, and so may a graph's branches. Only calls on one stream take turns."""
    ordinal, stream, _ = key
    with driver.on(ordinal):
        capture, graph = driver.capture_of(stream)
        workspace = _in_graphs.latest.get((capture, key), DeviceArray(_bytes(0, ordinal), None))
        while needed := launcher(arguments, workspace):
            size = max(needed * _MIB, 2 * workspace.size)  # the graph's earlier calls keep the old one
            workspace = _in_graphs.reuse(size, ordinal) or _allocate_now(size, ordinal)
            _in_graphs.lend(workspace, graph, (capture, key))
