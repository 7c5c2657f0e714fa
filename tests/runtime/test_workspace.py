"""The workspace of split walks: its growth, its streams, graph capture and failures."""

import threading
import time
import weakref

import numpy as np
import pytest

import cutile as ct
from cutile.runtime import driver
from cutile.runtime.launch import workspace
from cutile.runtime.launch.graphs import GraphMemory
from examples.matmul import matmul

pytestmark = pytest.mark.gpu

SPLIT = matmul.with_schedule(ct.Schedule(split=4))
FEW, MANY = 64, 1024  # rows whose parts fit the first workspace, and rows whose parts do not
KERNEL_NODE, NON_BLOCKING = 0, 1


@pytest.fixture(autouse=True)
def kept(monkeypatch):
    monkeypatch.setattr(workspace, "_by_stream", {})
    return workspace._by_stream


@pytest.fixture
def streams():
    with driver.on(0):
        made = [int(driver.call("cuStreamCreate", NON_BLOCKING)) for _ in range(3)]
    yield made
    with driver.on(0):
        for stream in made:
            driver.call("cuStreamDestroy", stream)


class Product:
    """A split product of small integers, so that every order of summing is exact."""

    def __init__(self, rows):
        random = np.random.default_rng(rows)
        a, b = (random.integers(-2, 3, shape).astype(np.float16) for shape in ((rows, 256), (256, 256)))
        self.expected = a.astype(np.float32) @ b.astype(np.float32)
        self.arrays = [ct.to_device(x) for x in (a, b, np.full((rows, 256), np.nan, np.float32))]

    def launch(self, stream):
        import tvm_ffi

        with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", 0), stream):
            SPLIT(*self.arrays, bn=128, bm=64)

    def check(self):
        """Spoils the result for the next check."""
        out = self.arrays[2]
        np.testing.assert_array_equal(out.numpy(), self.expected)
        with driver.on(0):
            driver.call("cuMemsetD8", out.address, 255, 4 * out.size)
            driver.call("cuCtxSynchronize")


def multiply(rows, stream=0):
    product = Product(rows)
    product.launch(stream)
    product.check()


def intercept(monkeypatch, function, stand_in):
    real = driver.call

    def call(name, *arguments):
        return stand_in(lambda: real(name, *arguments), *arguments) if name == function else real(name, *arguments)

    monkeypatch.setattr(driver, "call", call)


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


@pytest.fixture
def lent(monkeypatch, streams):
    """The address of each workspace that a graph is given, and a weak reference to its memory."""
    multiply(FEW, streams[0])
    multiply(MANY, streams[0])
    memory, found = GraphMemory(), []

    def lend(array, *rest):
        found.append((array.address, weakref.ref(array.owner)))
        GraphMemory.lend(memory, array, *rest)

    monkeypatch.setattr(memory, "lend", lend)
    monkeypatch.setattr(workspace, "_in_graphs", memory)
    with driver.on(0):
        yield found


def capture(stream, *steps):
    """An executable graph, whose template is gone, and the kinds of its nodes."""
    bindings = driver._bindings()
    driver.call("cuStreamBeginCapture", stream, bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    try:
        for step in steps:
            step(stream)
    finally:
        graph = driver.call("cuStreamEndCapture", stream)
    nodes = driver.call("cuGraphGetNodes", graph, bindings.cuGraphGetNodes(graph)[-1])
    kinds = [driver.call("cuGraphNodeGetType", node) for node in nodes]
    executable = driver.call("cuGraphInstantiate", graph, 0)
    driver.call("cuGraphDestroy", graph)
    return executable, kinds


def destroy(executable):
    """The driver lets go of a graph's objects on a thread of its own."""
    driver.call("cuGraphExecDestroy", executable)
    driver.call("cuCtxSynchronize")
    time.sleep(0.2)


def test_a_captured_call_is_one_kernel_node_even_as_the_workspace_grows(lent, streams):
    products = [Product(rows) for rows in (FEW, FEW, MANY, FEW)]
    graph, kinds = capture(streams[0], *[product.launch for product in products])
    assert kinds == [KERNEL_NODE] * 4 and len(lent) == 2
    for stream in streams:
        multiply(FEW)  # which frees whatever no graph holds
        driver.call("cuGraphLaunch", graph, stream)
        for product in products:
            product.check()
    destroy(graph)


def test_no_two_graphs_branches_or_streams_share_a_workspace(lent, streams, kept):
    products, event = [Product(FEW) for _ in range(4)], driver.call("cuEventCreate", 0)

    def follow(stream, leader):
        driver.call("cuEventRecord", event, leader)
        driver.call("cuStreamWaitEvent", stream, event, 0)

    def in_two_branches(stream):
        follow(streams[1], stream)
        products[0].launch(stream)
        products[1].launch(streams[1])
        follow(stream, streams[1])

    graphs = [capture(streams[0], step)[0] for step in (in_two_branches, products[2].launch)]
    for graph, stream in zip(graphs, streams[1:], strict=True):
        driver.call("cuGraphLaunch", graph, stream)
    products[3].launch(streams[0])
    for product in products:
        product.check()
    assert len({address for address, _ in lent} | {space.address for space in kept.values()}) == 4
    for graph in graphs:
        destroy(graph)


def test_a_destroyed_graph_s_workspace_serves_the_next_or_is_freed(lent, streams):
    product = Product(FEW)
    living, _ = capture(streams[0], product.launch)
    for _ in range(3):
        graph, _ = capture(streams[0], product.launch)
        driver.call("cuGraphLaunch", graph, streams[1])
        product.check()
        destroy(graph)
    assert lent[0][0] != lent[1][0] == lent[2][0] == lent[3][0]
    multiply(FEW)
    assert [memory() is not None for _, memory in lent] == [True, False, False, False]
    destroy(living)
    multiply(FEW)
    assert lent[0][1]() is None


def test_a_call_that_allocates_on_another_stream_spoils_no_capture(lent, streams):
    captured, eager = Product(FEW), Product(MANY)
    graph, kinds = capture(streams[0], captured.launch, lambda stream: eager.launch(streams[1]))
    assert kinds == [KERNEL_NODE]
    eager.check()
    destroy(graph)
