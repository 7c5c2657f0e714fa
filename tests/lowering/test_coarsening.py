"""A block that takes several tiles at once gives what a block for each does."""

import numpy as np
import pytest

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.pipelines import matmul_with
from tests.support.running import results
from tests.support.yardstick import small_integers

M, N, K = ct.axes("M N K")


def operands(rows=130, columns=328, depth=136):
    return [small_integers(rows, depth, dtype=np.float16), small_integers(depth, columns, dtype=np.float16)]


@pytest.mark.parametrize(
    "schedule",
    [{"coarsen": {N: 2}}, {"coarsen": {M: 2, N: 2}, "producer": False}, {"coarsen": {N: 2}, "cluster": {N: 2}}],
    ids=["a pair", "four", "in a cluster"],
)
def test_an_odd_count_of_tiles(backend, schedule):
    a, b = operands(columns=136)
    (c,) = results(backend, matmul_with(**schedule), [a, b], [np.zeros((130, 136), np.float16)], bm=64, bn=64)
    np.testing.assert_array_equal(c, np.float32(a) @ b)


def test_a_spare_tile_has_no_effect_and_uneven_walks_stay_apart(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), sums=ct.accumulate(M), tiles=ct.accumulate())
    def uneven(a, b, sums, tiles):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 64}, stop=block.end(N)):
                acc += ct.dot(a[step], b[step], over=K)
            sums[block] += acc.sum(N)
            tiles[block] += 1

    a, b = operands(columns=136)
    kernel = uneven.with_schedule(ct.Schedule(coarsen={N: 2}))
    sums, tiles = results(backend, kernel, [a, b], [np.zeros(130, np.float32), np.zeros((), np.int32)])
    seen = np.arange(136)[:, None] < (np.arange(136) // 64 + 1) * 64
    np.testing.assert_array_equal(sums, (np.float32(a) @ (b * seen)).sum(1))
    assert tiles == 9


def test_the_tiles_share_a_load():
    ir = matmul_with(coarsen={N: 2}).bind(*operands(), np.zeros((130, 328), np.float16), bn=128)[0]
    assert [op.operands[0].name for op in find(lower(ir, "buffers"), "stage.source")] == ["a", "b", "b"]


@pytest.mark.parametrize(
    ("schedule", "why"), [({"coarsen": {K: 2}}, "not K"), ({"coarsen": {N: 2}, "split": 2}, "split")]
)
def test_refusals(schedule, why):
    with pytest.raises(ct.TileError, match=f"coarsen.*{why}"):
        matmul_with(**schedule).check(*operands(), np.zeros((130, 328), np.float16))


@pytest.mark.parametrize(("step", "tiles"), [(64, {"M": 2}), (256, None), (384, None)])
def test_a_call_takes_a_pair_only_if_its_ring_is_still_deep(step, tiles):
    ir = matmul_with().bind(*np.empty((3, 4096, 4096), np.float16), bn=128, bk=step)[0]
    assert lower(ir).get("coarsen") == tiles


@pytest.mark.parametrize("schedule", [{"coarsen": {N: 2}}, {"cluster": {N: 2}}], ids=["a pair", "a cluster"])
def test_a_spare_tile_does_not_wait_for_a_condition_that_its_zeros_never_meet(backend, schedule):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), c=ct.write(M, N))
    def doubled(a, b, c):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 64}):
                acc += ct.dot(a[step], b[step], over=K)
            top = acc.max((M, N))
            for _ in ct.range(2**30, until=lambda: top >= 1000):  # noqa: B023
                top *= 2
            c[block] = top

    a, c = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32)
    assert (results(backend, doubled.with_schedule(ct.Schedule(**schedule)), [a, a], [c])[0] == 1024).all()
