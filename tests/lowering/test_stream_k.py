"""Stream-K over walks whose lengths differ from tile to tile, and the spare blocks of clusters."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.yardstick import small_integers

B, M, N, K, Q = ct.axes("B M N K Q")


def sums(order, **fields):
    @ct.kernel(x=ct.read(B, M, K), lengths=ct.read(B), out=ct.write(B, M))
    def kernel(x, lengths, out):
        for block in ct.blocks(order):
            total = ct.full(block.shape(M), 7.0)
            for step in block.walk({K: 8}, stop=lengths[block]):
                total += x[step].sum(K)
            out[block] = total

    return kernel.with_schedule(ct.Schedule(split="stream", **fields))


def ragged(lengths):
    x = small_integers(len(lengths), 9, 400)
    inside = np.arange(400) < np.array(lengths)[:, None, None]
    return np.where(inside, x, np.nan), np.int32(lengths), 7 + (x * inside).sum(2)


LENGTHS = {
    "one long": [3, 400, 0, 9],
    "all empty": [0, -5, 0],
    "past the end": [2**31 - 1],
    "several surveys": [i * 37 % 60 for i in range(270)],
}


@pytest.mark.parametrize("name", LENGTHS)
def test_each_step_is_taken_once(backend, name):
    x, lengths, expected = ragged(LENGTHS[name])
    out = backend.array(np.zeros(expected.shape, np.float32))
    sums({B: 1, M: 4})(backend.array(x), backend.array(lengths), out)
    assert_array_equal(backend.numpy(out), expected)


@pytest.mark.parametrize("blocks", [1, 7, 61])
@pytest.mark.parametrize(
    ("order", "fields"),
    [({B: 1, M: 4}, {}), ({M: 4, B: 1}, {"reverse": [B]}), ({B: 1, M: 4}, {"strip": 2, "depth": 2, "producer": True})],
)
def test_any_order_and_number_of_blocks(order, fields, blocks):
    x, lengths, expected = ragged(LENGTHS["one long"])
    report = sums(order, blocks=blocks, **fields).check(x, lengths, np.zeros(expected.shape, np.float32))
    assert_array_equal(report.outputs["out"], expected)


@pytest.mark.parametrize("fields", [{"pingpong": True}, {"cluster": {N: 2}}], ids=str)
def test_a_triangle_of_products(backend, fields):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def triangle(a, b, c):
        for block in ct.blocks({M: 64, N: 32}):
            acc = 0
            for step in block.walk({K: 32}, steps=(0, block.end(M) // 32)):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = acc

    a, b = small_integers(320, 320, dtype=np.float16), small_integers(320, 96, dtype=np.float16)
    c = backend.array(np.zeros((320, 96), np.float32))
    triangle.with_schedule(ct.Schedule(split="stream", blocks=6, **fields))(backend.array(a), backend.array(b), c)
    assert_array_equal(backend.numpy(c), (a * np.kron(np.tri(5), np.ones((64, 64)))) @ b)


def test_steps_that_come_from_a_reduction_are_refused():
    @ct.kernel(x=ct.read(B, K), counts=ct.read(B, M), out=ct.write(B))
    def kernel(x, counts, out):
        for block in ct.blocks({B: 1}):
            total = 0.0
            for step in block.walk({K: 8}, stop=counts[block].sum(M), split="stream"):
                total += x[step].sum(K)
            out[block] = total

    with pytest.raises(ct.TileError, match="no block can count those of the others"):
        lower(kernel.trace(small_integers(3, 50), np.ones((3, 4), np.int32), small_integers(3)).ir)


@pytest.mark.parametrize("width", [24, 64, 96, 100])
def test_a_merge_is_not_padded_for_the_products_before_it(width):
    @ct.kernel(q=ct.read(Q, K), k=ct.read(M, K), v=ct.read(M, N), out=ct.write(Q, N))
    def layers(q, k, v, out):
        for block in ct.blocks({Q: 4}):
            acc = 0
            for step in block.walk({M: 64}, split=3):
                acc += ct.dot(ct.dot(q[step], k[step], over=K).astype(ct.float16), v[step], over=M)
            out[block] = acc

    q, k, v = (small_integers(*shape, dtype=np.float16) for shape in [(7, 64), (400, 64), (400, width)])
    report = layers.check(q, k, v, np.zeros((7, width), np.float32))
    assert str(ct.parse(text := str(ct.Module(report.lowered)))) == text
    assert_array_equal(report.outputs["out"], q.astype(float) @ k.T @ v)
    assert {op.result.tile.sizes["Q"] for op in find(report.lowered, "hopper.wgmma")} == {64}
    assert {op.result.tile.sizes["Q"] for op in find(report.lowered, "hopper.load")} == {4}


def test_a_spare_block_stores_nothing(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), counts=ct.accumulate(N))
    def count(a, b, counts):
        for block in ct.blocks({M: 64, N: 32}):
            acc = 0
            for step in block.walk({K: 32}):
                acc += ct.dot(a[step], b[step], over=K)
            counts[block] += acc.sum(M) + 1

    a, b = small_integers(192, 64, dtype=np.float16), small_integers(64, 32, dtype=np.float16)
    counts = backend.array(np.zeros(32, np.float32))
    kernel = count.with_schedule(ct.Schedule(cluster={M: 2}))
    kernel(backend.array(a), backend.array(b), counts)
    assert_array_equal(backend.numpy(counts), (a.astype(float) @ b).sum(0) + 3)
    assert kernel.check(a, b, np.zeros(32, np.float32)).errors == {"counts": 0}


@pytest.mark.parametrize(("rows", "blocks"), [(5, 8), (3, 13), (7, 3), (2, 9), (4, 8)])
def test_equal_tiles_whose_stretches_cross_from_one_into_the_next(backend, rows, blocks):
    @ct.kernel(x=ct.read(M, K), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 1}):
            total = ct.full(block.shape(M), 7.0)
            for step in block.walk({K: 8}):
                total += x[step].sum(K)
            out[block] = total

    x, streamed = small_integers(rows, 330), kernel.with_schedule(ct.Schedule(split="stream", blocks=blocks))
    if backend.name == "simulator":
        assert_array_equal(streamed.check(x, np.zeros(rows, np.float32)).outputs["out"], 7 + x.sum(1))
    streamed(backend.array(x), out := backend.array(np.zeros(rows, np.float32)))
    assert_array_equal(backend.numpy(out), 7 + x.sum(1))
