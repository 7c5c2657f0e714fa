"""Memory that belongs to a CUDA graph, and is given back once the graph and all its executable copies are gone.

The driver reports that from a thread of its own, which may neither call CUDA nor wait for the interpreter. So all that
it does there is to post a semaphore.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Hashable
from typing import Any

from cutile.runtime import driver
from cutile.runtime.arrays.device import DeviceArray

_SEMAPHORE_BYTES = 32
_NO_DESTRUCTOR_SYNC, _MOVE = 1, 1  # flags of user objects

_libc = ctypes.PyDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_libc.free.argtypes = _libc.sem_trywait.argtypes = [ctypes.c_void_p]


def _semaphore() -> int:
    """It is not in Python's memory, since a graph may outlive the interpreter."""
    semaphore: int = _libc.malloc(_SEMAPHORE_BYTES)
    _libc.sem_init(ctypes.c_void_p(semaphore), 0, 0)
    return semaphore


def _take(semaphore: int) -> bool:
    return not _libc.sem_trywait(semaphore)


class GraphMemory:
    """Arrays that graphs hold. `latest` has the last that was lent under each key."""

    def __init__(self) -> None:
        self.latest: dict[Hashable, DeviceArray] = {}
        self._spare: list[DeviceArray] = []
        self._lent: dict[int, tuple[Hashable, DeviceArray]] = {}  # by the semaphore that says when it is given back
        self._lock = threading.Lock()
        self._any_returned = _semaphore()

    def lend(self, array: DeviceArray, graph: Any, key: Hashable) -> None:
        returned, post = _semaphore(), ctypes.cast(_libc.sem_post, ctypes.c_void_p).value
        self._lent[returned] = key, array
        for semaphore in (returned, self._any_returned):
            held = driver.call("cuUserObjectCreate", semaphore, post, 1, _NO_DESTRUCTOR_SYNC)
            driver.call("cuGraphRetainUserObject", graph, held, 1, _MOVE)
        self.latest[key] = array

    def reuse(self, size: int, ordinal: int) -> DeviceArray | None:
        """The smallest array that has been given back and is large enough."""
        self._collect()
        with self._lock:
            fits = [array for array in self._spare if array.size >= size and array.info.device == ordinal]
            if not fits:
                return None
            self._spare.remove(best := min(fits, key=lambda array: array.size))
            return best

    def free(self) -> None:
        """Frees what has been given back, which waits for the device. If there is nothing, this is quick."""
        self._collect()
        if self._spare:
            with self._lock:
                self._spare.clear()

    def _collect(self) -> None:
        if not (self._lent and _take(self._any_returned)):
            return
        while _take(self._any_returned):
            pass
        with self._lock:
            for returned in filter(_take, list(self._lent)):
                key, array = self._lent.pop(returned)
                _libc.free(returned)
                self.latest.pop(key, None)
                self._spare.append(array)
