"""Blocks that race through an `update` operand are refused where that is plain, and reported by `check` otherwise."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.simulator import Fault

G, J, M, N, V = ct.axes("G J M N V")


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


def in_blocks(body):
    @ct.kernel(x=ct.update(M))
    def kernel(x):
        for block in ct.blocks({M: 128}):
            body(x, block, block.index(M))

    return kernel


def stencil(x, block, index):
    x[block] = x[block.at({M: index - 1})] + x[block.at({M: index + 1})]


def reverse(x, block, index):
    x[block] = x[block.at({M: ct.extent(M) - 1 - index})]


def less_the_first(x, block, index):
    x[block] -= x[block.at({M: 0})]


def scatter(x, block, index):
    x[block.at({M: index + 1})] = x[block]


def taps(x, block, index):
    total = 0
    for step in block.walk({M: 32}):
        total += x[step.at({M: step.index(M) + 32})].sum(M)
    x[block] = total


def between_warps(x, block, index):
    for warp in block.warps({M: 32}):
        x[warp] = x[warp.at({M: warp.index(M) ^ 32})]


def whole_block_in_a_warp(x, block, index):
    for warp in block.warps({M: 32}):
        x[warp] = x[block].sum(M)


@pytest.mark.parametrize(
    "body", [stencil, reverse, less_the_first, scatter, taps, between_warps, whole_block_in_a_warp]
)
def test_a_plain_race_is_refused_before_anything_is_written(backend, body):
    kernel, x = in_blocks(body), backend.array(counting(5000))
    scope = "warp" if "warp" in body.__name__ else "block"
    for program in (kernel, ct.parse(str(kernel.trace(x)))):
        with pytest.raises(ct.TileError, match=rf"one {scope} loads x\[\d+\] here and another stores to it") as caught:
            program(x)
        assert caught.value.location.file == __file__
    assert_array_equal(backend.numpy(x), counting(5000))


def test_a_transpose_in_place_is_refused(backend):
    @ct.kernel(x=ct.update(M, N))
    def transpose(x):
        for block in ct.blocks({M: 16, N: 16}):
            x[block] = x[block.at({M: block.index(N), N: block.index(M)})]

    transpose(one_tile := backend.array(counting(16, 16)))
    assert_array_equal(backend.numpy(one_tile), counting(16, 16).T)
    with pytest.raises(ct.TileError, match="race"):
        transpose(backend.array(counting(400, 400)))


def within_the_tile(x, block, index):
    x[block] = x[block.at({M: index ^ 1})]


def masked(x, block, index):
    x[block] = ct.where(index % 128 > 0, x[block.at({M: index - 1})], 0)


def times_zero(x, block, index):
    x[block] = x[block.at({M: index - 1})] * (index % 128 > 0)


def never_stored(x, block, index):
    x[block.within(M, 1)] = x[block.within(M, 1)] + x[block.at({M: 0})]


def last_place_skipped(x, block, index):
    x[block.within(M, stop=block.end(M) - 1)] = x[block.at({M: index + 1})]


def one_level_after_another(x, block, index):
    x[block] = x[block.at({M: index ^ 64})]
    for warp in block.warps({M: 32}):
        x[warp] += 1000


INDEX = np.arange(384)
HARMLESS = {
    within_the_tile: (INDEX ^ 1) + 1,
    masked: INDEX * (INDEX % 128 > 0),
    times_zero: INDEX * (INDEX % 128 > 0),
    never_stored: INDEX + 1 + (INDEX > 0),
    last_place_skipped: INDEX + 1 + (INDEX % 128 < 127),
    one_level_after_another: (INDEX ^ 64) + 1001,
}


@pytest.mark.parametrize("body", HARMLESS)
def test_a_gather_that_cannot_change_the_result_runs_and_passes(backend, body):
    assert in_blocks(body).check(counting(384)).errors == {"x": 0}
    in_blocks(body)(x := backend.array(counting(384)))
    assert_array_equal(backend.numpy(x), HARMLESS[body])


@ct.kernel(ids=ct.read(M), counts=ct.update(V))
def histogram(ids, counts):
    for block in ct.blocks({M: 4}):
        counts[block.at({V: ids[block]})] += 1


def test_check_reports_a_race_that_depends_on_the_data():
    """The last block's overhang gathers element 0, to no effect."""
    assert histogram.check(np.int32([0, 3, 5, 1, 7, 2]), counting(8)).errors == {"counts": 0}
    with pytest.raises(Fault, match=r"race: one block loads counts\[5\] here and another stores to it at .*py:\d+"):
        histogram.check(np.int32([0, 3, 5, 1, 7, 5]), counting(8))


def test_check_reports_a_race_behind_a_scalar_a_branch_or_a_selection():
    @ct.kernel(x=ct.update(M))
    def shifted(x, by, wanted):
        for block in ct.blocks({M: 128}):

            @ct.when(wanted)
            def _(block=block):
                x[block] = ct.where(x[block] > 0, x[block.at({M: block.index(M) + by})], 0)

    for by, wanted in [(0, True), (1, False)]:
        assert shifted.check(counting(300), by, wanted).errors == {"x": 0}
    with pytest.raises(Fault, match=r"loads x\[128\]"):
        shifted.check(counting(300), 1, True)


def test_check_reports_runs_and_pages_that_overlap():
    @ct.kernel(x=ct.update(M), ends=ct.read(G))
    def by_runs(x, ends):
        for block in ct.blocks({M: 4}, runs={M: ends}):
            x[block] += 1

    @ct.kernel(x=ct.update(M, paged={M: "table"}), table=ct.read(J))
    def by_pages(x, table):
        for block in ct.blocks({M: 4}):
            x[block] += 1

    for kernel, x, apart, shared in [
        (by_runs, counting(12), [3, 6, 12], [6, 3, 12]),
        (by_pages, counting(3, 4), [2, 0, 1], [2, 0, 2]),
    ]:
        assert kernel.check(x, np.int32(apart)).errors == {"x": 0}
        with pytest.raises(Fault, match="race"):
            kernel.check(x, np.int32(shared))


def test_check_reports_a_scatter_maximum_whatever_the_size_of_its_values():
    @ct.kernel(ids=ct.read(M), values=ct.read(M), top=ct.update(V))
    def scatter_max(ids, values, top):
        for block in ct.blocks({M: 1}):
            place = block.at({V: ids[block]})
            top[place] = ct.maximum(top[place], values[block])

    for first in (0, 200, 10**6):
        with pytest.raises(Fault, match="race"):
            scatter_max.check(counting(16) % 4, counting(16) + first, np.zeros(4, np.int32))


def test_a_neighbour_that_an_infinity_masks_is_no_race(backend):
    @ct.kernel(x=ct.update(M))
    def relax(x):
        for block in ct.blocks({M: 128}):
            index = block.index(M)
            x[block] = ct.minimum(x[block], x[block.at({M: index + 1})] + ct.where(index % 128 < 127, 1, np.inf))

    first = np.float32(INDEX * 7 % 10)
    relax(x := backend.array(first.copy()))
    assert_array_equal(backend.numpy(x), np.minimum(first, np.roll(first, -1) + np.where(INDEX % 128 < 127, 1, np.inf)))
