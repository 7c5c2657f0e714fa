"""The reuse of dropped results."""

import functools
import gc
import weakref

import pytest

import cutile as ct
from cutile.runtime import driver
from cutile.runtime.arrays import device, pool
from tests.support.pretend import ORDINAL

MIB = 2**20


@pytest.fixture
def calls(pretend, monkeypatch):
    """The names of the driver's functions, as a new pool calls them."""
    made, call = [], driver.call
    monkeypatch.setattr(pool, "of", functools.cache(pool.Pool))
    monkeypatch.setattr(driver, "call", lambda name, *arguments: made.append(name) or call(name, *arguments))
    return made


def empty(size):
    return device.empty((size,), ct.uint8, ORDINAL)


def test_memory_is_reused_only_after_a_wait_for_the_device(calls):
    waits_when_dropped = {}
    for _ in range(10 * pool.BATCH):
        address, waits = empty(256).address, calls.count("cuCtxSynchronize")
        assert waits_when_dropped.get(address, -1) < waits
        waits_when_dropped[address] = waits
    assert calls.count("cuMemAlloc") == pool.BATCH and waits == 9


def test_a_view_or_a_capsule_keeps_memory_from_being_reused(calls):
    view, exported = empty(256)[16:], empty(256)
    busy, capsule = {view.base.address, exported.address}, exported.__dlpack__()
    del exported
    assert busy.isdisjoint(empty(256).address for _ in range(4 * pool.BATCH)) and capsule


def test_a_result_dropped_in_a_cycle_is_not_freed_as_well(calls):
    cycle = [empty(256)]
    address = cycle[0].address
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert address in driver._bindings().buffers
    assert address in {empty(256).address for _ in range(2 * pool.BATCH)}


@pytest.mark.parametrize(("size", "count", "most"), [(1, 5000, 1600), (MIB, 600, 256), (100 * MIB, 3, 0)])
def test_few_blocks_are_held_when_no_size_comes_twice(size, count, most, calls):
    blocks = weakref.WeakSet()
    for extra in range(count):
        blocks.add(empty(size + extra).owner.block)
        assert len(blocks) <= most


def test_a_full_gpu_gets_the_pool_s_memory_back(calls, monkeypatch):
    dropped, call = weakref.ref(empty(256).owner.block), driver.call

    def call_when_full(name, *arguments):
        if name == "cuMemAlloc" and dropped():
            raise MemoryError
        return call(name, *arguments)

    monkeypatch.setattr(driver, "call", call_when_full)
    assert dropped() is not None
    assert empty(512).size == 512
