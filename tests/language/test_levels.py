"""Levels over warpgroups, warps and threads; walks that are limited, merged or staged."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.simulator import simulate

K, M, N = ct.axes("K M N")


def normal(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape).astype(np.float32)


def run(backend, kernel, *arrays, **keywords):
    """Gives back the last array."""
    placed = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arrays]
    kernel(*placed, **keywords)
    return backend.numpy(placed[-1])


@ct.kernel(x=ct.read(M, N), out=ct.write(M))
def row_sums(x, out, *, scopes, spread=None):
    def within(region, levels):
        if not levels:
            total = 0.0
            for step in region.walk({N: 32}):
                total += x[step].sum(N)
            out[region] = total + first
            return
        (scope, size), *rest = levels
        for part in getattr(region, scope)({M: size}, spread=spread):
            within(part, rest)

    for block in ct.blocks({M: 24}):
        first = block.start(M)
        within(block, scopes)


@pytest.mark.parametrize(
    ("scopes", "spread"),
    [
        ((("warps", 1),), "interleaved"),
        ((("threads", 1),), None),
        ((("warpgroups", 16), ("warps", 5), ("threads", 2)), "contiguous"),
    ],
)
def test_inner_levels_cover_each_place_once(backend, scopes, spread):
    x = normal(53, 70)
    found = run(backend, row_sums, x, np.zeros(53, np.float32), scopes=scopes, spread=spread)
    assert_allclose(found, x.sum(1) + np.arange(53) // 24 * 24, atol=1e-4)


def test_inner_levels_round_trip():
    text = str(row_sums.trace(normal(5, 7), normal(5), scopes=(("warps", 2),), spread="contiguous"))
    assert "scope: warp" in text
    assert str(ct.parse(text)) == text


def wider_scope(x, out, block):
    for warp in block.warps({M: 4}):
        for group in warp.warpgroups({M: 2}):
            out[group] = 1


def outer_tile(x, out, block):
    sums = x[block].sum(M)
    for warp in block.warps({M: 4}):
        out[warp] = (x[warp] * sums).sum(N)


def outer_gather(x, out, block):
    gathered = block.at({N: block.index(N) // 2})
    for warp in block.warps({M: 4}):
        out[warp] = x[gathered].sum((M, N))


def carrying(x, out, block):
    total = x[block].sum((M, N))
    for warp in block.warps({M: 4}):
        total = total + x[warp].sum((M, N))


def lacking_axis(x, out, block):
    for warp in block.warps({N: 2}):
        out[warp] = x[warp].sum(N)


def outer_region(x, out, block):
    for warp in block.warps({M: 4}):
        out[block] = warp.start(M)


def merging(merge):
    def body(x, out, block):
        total, count, last = ct.zeros(block.shape(M)), 0, ct.zeros(block.shape(M))
        for step in block.walk({N: 2}, merge=lambda a, b: merge(a, b, x, block)):
            last = x[step].sum(N)
            total, count = total + last, count + 1
        out[block] = total / count + last

    return body


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (wider_scope, "over warpgroups lies inside one over warps"),
        (outer_tile, "sums holds a tile that all warps share"),
        (outer_gather, "gathered holds a tile"),
        (carrying, "pass nothing on"),
        (lacking_axis, "out lacks N, so warps"),
        (outer_region, "all warps write one region"),
        (lambda x, out, block: block.warps({M: 1}, spread="odd"), "spread is 'odd'"),
        (lambda x, out, block: block.walk({N: 1}, split="all"), "split is 'all'"),
        (lambda x, out, block: block.walk({N: 1}, steps=3), "steps are 3"),
        (lambda x, out, block: block.walk({N: 1}, steps=(0, 1.5)), "not an integer"),
        (merging(lambda a, b, *_: a.total + b.total), "return a dict"),
        (merging(lambda a, b, *_: {"total": a.totl}), "does not carry totl"),
        (merging(lambda a, b, *_: {"total": a.total}), "gives no count"),
        (merging(lambda a, b, *_: {"total": b.last, "count": 1}), "gives no last, though it reads it"),
        (merging(lambda a, b, *_: {"total": a.total, "count": 1}), "gives no last"),
        (merging(lambda a, b, *_: {"total": a.total, "count": a.total}), "keep its form"),
        (merging(lambda a, b, x, block: {"total": x[block].sum(N), "count": 1, "last": b.last}), "holds tile.load"),
    ],
)
def test_refusals(body, message):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 8}):
            body(x, out, block)

    with pytest.raises(ct.TileError, match=message) as caught:
        kernel(normal(20, 6), normal(20))
    assert caught.value.location.file == __file__


@pytest.mark.parametrize(("first", "count", "steps"), [(3, 2, [3, 4]), (-1, 2, [0]), (7, 5, [7]), (2, -1, [])])
def test_a_walk_limited_to_some_steps_touches_only_those_tiles(backend, first, count, steps):
    @ct.kernel(out=ct.write(M, N))
    def kernel(first, count, out):
        for block in ct.blocks({}):
            for step in block.walk({M: 3, N: 5}, steps=(first, count)):
                out[step] = 1

    expected = np.isin(np.arange(8), steps).reshape(4, 2).repeat(3, 0).repeat(5, 1)
    assert_array_equal(run(backend, kernel, first, count, np.zeros((12, 10), np.int32)), expected)


def softmax_states(a, b):
    top = ct.maximum(a.top, b.top)
    return {"top": top, "total": a.total * ct.exp(a.top - top) + b.total * ct.exp(b.top - top)}


@ct.kernel(x=ct.read(M, N), out=ct.write(M))
def log_sum_exp(x, out):
    for block in ct.blocks({M: 4}):
        top, total = ct.full(block.shape(M), -3e38), ct.zeros(block.shape(M))
        for step in block.walk({N: 128}, merge=softmax_states, split=3):
            new_top = ct.maximum(top, x[step].max(N))
            total = total * ct.exp(top - new_top) + ct.exp(x[step] - new_top).sum(N)
            top = new_top
        out[block] = top + ct.log(total)


@pytest.mark.parametrize("width", [100, 1000])
def test_a_split_walk_merges_states_that_are_not_sums(backend, width):
    x = normal(7, width) * 9
    found = run(backend, log_sum_exp, x, np.zeros(7, np.float32))
    assert_allclose(found, np.logaddexp.reduce(x.astype(np.float64), axis=1), rtol=1e-5)


def test_a_merge_round_trips():
    x, out = normal(7, 300), normal(7)
    text = str(log_sum_exp.trace(x, out))
    assert "tile.merge" in text
    assert str(ct.parse(text)) == text
    simulate(ct.parse(text).ir, [x, out], {"M": 7, "N": 300})
    assert_allclose(out, np.logaddexp.reduce(x, axis=1), rtol=1e-5)


@pytest.mark.parametrize(("bounds", "steps"), [({"start": 4, "stop": 26}, 3), ({"stop": 9}, 2), ({"steps": (1, 4)}, 4)])
def test_a_walk_with_constant_bounds_can_be_unrolled(bounds, steps, backend):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 4}):
            total = ct.zeros(block.shape(M))
            for step in block.walk({N: 8}, unroll=True, **bounds):
                total += x[step].sum(N)
            out[block] = total

    taken = slice(8, 40) if "steps" in bounds else slice(bounds.get("start"), bounds["stop"])
    for x in (normal(5, 50).round(), normal(5, 10).round()):
        assert f"unroll={steps}" in kernel.trace(x, x[:, 0].copy()).emit()
        assert_array_equal(run(backend, kernel, x, np.zeros(5, np.float32)), x[:, taken].sum(1))


def test_a_staged_tile_in_an_unrolled_walk_has_the_same_values(backend):
    @ct.kernel(a=ct.read(M, K, delivery="sync", staging="swizzled"), b=ct.read(N, K), c=ct.write(M, N))
    def kernel(a, b, c):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for outer in block.walk({K: 128}):
                for step in outer.walk({K: 64}, unroll=True):
                    acc += ct.dot(a[step], ct.staged(b[step] * 2), over=K)
            c[block] = acc

    a, b = normal(70, 200).round().astype(np.float16), normal(60, 200).round().astype(np.float16)
    found = run(backend, kernel, a, b, np.zeros((70, 60), np.float32))
    assert_array_equal(found, 2 * a.astype(np.float32) @ b.astype(np.float32).T)
