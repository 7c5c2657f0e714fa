"""Reuses the memory of dropped results, as the driver takes long to allocate and waits for the device to free.

Nothing here knows which streams have used a block. So a dropped block *cools* until the whole device has been waited
for, which is done once for many of them, and only then is it *ready* to be used again. The driver's
stream-ordered allocator would not do: `cuMemFreeAsync` must be given a stream that follows every use of the block.
"""

from __future__ import annotations

import functools
from collections import deque

from cutile.common.tables import taken
from cutile.runtime import driver
from cutile.runtime.driver import Allocation

BATCH, BATCH_BYTES = 64, 32 << 20  # either much cooling memory is worth a wait for the device
_MOST_COOLING, _MOST_COOLING_BYTES = 4 * BATCH, 2 * BATCH_BYTES
_MOST_READY, _MOST_READY_BYTES = 16 * BATCH, 4 * BATCH_BYTES


class Lease:
    """The use of a block, which goes back to its pool with this object."""

    __slots__ = ("__weakref__", "block", "pool")

    def __init__(self, block: Allocation, pool: Pool) -> None:
        self.block, self.pool = block, pool
        pool.leased.add(block)

    def __del__(self) -> None:
        self.pool.cool(self.block)


class Pool:
    """One GPU's blocks. A lease can end in any thread at any time, so each change is one atomic step, with no lock."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.leased: set[Allocation] = set()  # or a block in a cycle of garbage would be freed as well as given back
        self._cooling: deque[Allocation] = deque()
        self._cooling_bytes = 0
        self._limits = _MOST_COOLING, _MOST_COOLING_BYTES  # a lease may end at exit, when globals are gone
        self._ready: dict[int, list[Allocation]] = {}  # by size

    def lease(self, size: int) -> Lease:
        try:
            return Lease(self._ready[size].pop(), self)
        except LookupError:
            pass
        if len(self._cooling) < BATCH and self._cooling_bytes < BATCH_BYTES:
            return Lease(self.allocate(size), self)
        self._wait()
        return self.lease(size)

    def allocate(self, size: int) -> Allocation:
        """New memory, for which the pool gives up its own if the GPU is full."""
        try:
            return Allocation(size, self.device)
        except MemoryError:
            self._cooling.clear()
            self._ready, self._cooling_bytes = {}, 0
            return Allocation(size, self.device)

    def cool(self, block: Allocation) -> None:
        self.leased.discard(block)
        most, most_bytes = self._limits
        if len(self._cooling) < most and self._cooling_bytes + block.size <= most_bytes:
            self._cooling_bytes += block.size
            self._cooling.append(block)

    def _wait(self) -> None:
        """Makes ready the blocks that were dropped before the wait began."""
        cooled, self._cooling_bytes = list(taken(self._cooling)), 0
        with driver.on(self.device):
            driver.call("cuCtxSynchronize")
        ready = {size: blocks for size, blocks in list(self._ready.items()) if blocks}
        counts = {size: len(blocks) for size, blocks in ready.items()}
        if sum(counts.values()) > _MOST_READY or sum(size * n for size, n in counts.items()) > _MOST_READY_BYTES:
            ready = {}
        for block in cooled:
            ready.setdefault(block.size, []).append(block)
        self._ready = ready


@functools.cache
def of(device: int) -> Pool:
    return Pool(device)
