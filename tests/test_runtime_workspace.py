"""The workspace of split walks: its growth, its streams, graph capture and failures."""

import threading

import numpy as np
import pytest

import cutile as ct
from benchmarks.kernels import matmul
from cutile.runtime import driver, workspace

pytestmark = pytest.mark.gpu

SPLIT = matmul.with_schedule(ct.Schedule(split=4))
FEW, MANY = 64, 1024  # rows whose parts fit the first workspace, and rows whose parts do not


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(workspace, "_by_stream", {})
    return workspace._by_stream


@pytest.fixture
def streams():
    with driver.on(0):
        made = [int(driver.call("cuStreamCreate", 0)) for _ in range(3)]
    yield made
    with driver.on(0):
        for stream in made:
            driver.call("cuStreamDestroy", stream)


def multiply(rows, stream=0):
    """Small integers, so that every order of summing is exact."""
    import tvm_ffi

    random = np.random.default_rng(rows)
    a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((rows, 256), (256, 256)))
    arrays = [ct.to_device(x) for x in (a, b, np.full((rows, 256), np.nan, np.float32))]
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream):
        SPLIT(*arrays, bn=128, bm=64)
    np.testing.assert_array_equal(arrays[2].numpy(), a.astype(np.float32) @ b.astype(np.float32))


def intercept(monkeypatch, function, stand_in):
    real, calls = driver.call, []

    def call(name, *arguments):
        calls.append(name)
        return stand_in(lambda: real(name, *arguments), *arguments) if name == function else real(name, *arguments)

    monkeypatch.setattr(driver, "call", call)
    return calls


def test_it_grows_and_is_then_reused_with_its_counters_at_zero(kept):
    seen = []
    for rows in (FEW, FEW, MANY, FEW, MANY):
        multiply(rows)
        (space,) = kept.values()
        seen.append(space)
        assert not space[: space.size // 64].numpy().any()
    assert seen[0] is seen[1] and seen[1].size < seen[2].size and seen[2] is seen[3] is seen[4]


def test_each_stream_has_its_own_and_the_oldest_goes(kept, streams, monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_STREAMS", 2)
    for stream in streams[:2]:
        multiply(FEW, stream)
    first, second = kept.values()
    multiply(MANY, streams[1])
    assert first.address != second.address and any(space is first for space in kept.values())
    multiply(FEW, streams[2])
    assert len(kept) == 2 and not any(space is first for space in kept.values())
    multiply(FEW, streams[0])


def test_the_handle_of_per_thread_streams_names_one_for_each_thread(kept):
    multiply(FEW, 2)
    thread = threading.Thread(target=multiply, args=(FEW, 2))
    thread.start()
    thread.join()
    assert len(kept) == 2


def test_a_failure_to_grow_leaves_the_next_call_right(monkeypatch):
    def refuse_large(allocate, size):
        if size > 2**20:
            raise MemoryError
        return allocate()

    multiply(FEW)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        intercept(patch, "cuMemAlloc", refuse_large)
        multiply(MANY)
    multiply(FEW)
    multiply(MANY)


def test_a_capture_allocates_and_frees_in_the_stream(kept, streams, monkeypatch):
    calls = intercept(monkeypatch, "cuStreamIsCapturing", lambda ask, stream: True)
    multiply(MANY, streams[0])
    assert [name for name in calls if name.endswith("Async")] == [
        "cuMemAllocAsync",
        "cuMemsetD8Async",
        "cuMemFreeAsync",
    ]
    assert not kept
