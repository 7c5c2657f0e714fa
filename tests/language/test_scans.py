"""Scans and reductions by any associative combine give what a loop over the elements gives."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.grammar.parser import parse
from cutile.grammar.printer import to_text
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.running import results
from tests.support.yardstick import random, small_integers

I, J, K, M, N = ct.axes("I J K M N")  # noqa: E741


def affine(a, b):
    """Of two maps x -> m * x + c. It does not commute, and zeros are no identity for it."""
    return a[0] * b[0], a[1] * b[0] + b[1]


def looped(combine, *arrays, axis=1, reverse=False):
    step = -1 if reverse else 1
    places = zip(*(np.moveaxis(x, axis, 0)[::step] for x in np.broadcast_arrays(*arrays)), strict=True)
    return [np.moveaxis(np.array(x)[::step], 0, axis) for x in zip(*itertools.accumulate(places, combine), strict=True)]


@ct.kernel(m=ct.read(M, N), c=ct.read(M, N), out=ct.write(J, M, N))
def recurrences(m, c, out, *, tile, axis):
    for block in ct.blocks({M: tile[0], N: tile[1]}):
        pair = m[block], c[block]
        found = [ct.scan(affine, pair, axis)[1], ct.scan(affine, pair, axis, reverse=True)[1]]
        found += [ct.reduce(affine, pair, axis)[1], c[block].cumsum(axis, reverse=True), m[block].cumprod(axis, True)]
        for j, x in enumerate(found):
            out[block.at({J: j})] = x


@pytest.mark.parametrize(
    ("shape", "tile", "axis", "dtype"),
    [
        ((2, 3001), (1, 4096), N, np.int32),
        ((9, 100), (8, 128), N, np.int64),
        ((2, 50), (1, 77), N, np.int32),
        ((3, 1), (2, 1), N, np.int32),
        ((2, 2600), (2, 3072), N, np.uint32),
        ((3, 5), (5, 3), M, np.int32),
        ((50, 200), (64, 128), M, np.int32),
    ],
    ids=str,
)
def test_a_recurrence_in_both_directions(backend, shape, tile, axis, dtype):
    m, c = small_integers(*shape, dtype=dtype) * 2 + 1, np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    (out,) = results(backend, recurrences, [m, c], [np.zeros((5, *shape), dtype)], tile=tile, axis=axis)
    along = int(axis is N)
    forward, backward = (looped(affine, m, c, axis=along, reverse=reverse) for reverse in (False, True))
    sums = np.flip(np.flip(c, along).cumsum(along, dtype), along)
    expected = forward[1], backward[1], forward[1].take([-1], along), sums, backward[0]
    assert_array_equal(out, np.broadcast_arrays(*expected))


def welford(a, b):
    count, step = a[0] + b[0], b[1] - a[1]
    return count, a[1] + step * b[0] / count, a[2] + b[2] + step * step * a[0] * b[0] / count


def test_members_of_other_types_and_shapes(backend):
    @ct.kernel(x=ct.read(M, N), starts=ct.read(N), out=ct.write(J, M, N), seen=ct.write(N))
    def kernel(x, starts, cap, out, seen):
        def segments(a, b):
            return a[0] | b[0], ct.where(b[0], b[1], a[1] + b[1])

        for block in ct.blocks({M: 4, N: 128}):
            tile, limit = x[block], block.index(M) + cap
            flags, sums = ct.scan(segments, (starts[block], tile), N)
            capped = ct.scan(lambda a, b, limit=limit: ct.minimum(a + b, limit), abs(tile), N)
            _, mean, squares = ct.reduce(welford, (1, tile, 0), (M, N))
            for j, found in enumerate([sums, capped, mean, squares, tile.mean(N), tile.mean((M, N)), tile.softmax(N)]):
                out[block.at({J: j})] = found
            seen[block.at({N: block.index(N)})] = flags

    x, starts = random(3, 100) - ct.bfloat16.numpy.type(2), np.arange(100) % 7 == 3
    out, seen = results(backend, kernel, [x, starts, 20], [np.zeros((7, 3, 100), np.float32), np.zeros(100, bool)])
    x = x.astype(np.float64)
    sums = looped(lambda a, b: (a[0] | b[0], np.where(b[0], b[1], a[1] + b[1])), starts, x)[1]
    capped = np.minimum(abs(x).cumsum(1), 20 + np.arange(3)[:, None])
    softmax = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    expected = sums, capped, x.mean(), x.var() * x.size, x.mean(1, keepdims=True), x.mean(), softmax
    assert_allclose(out, np.broadcast_arrays(*expected), 1e-5)
    assert_array_equal(seen, np.arange(100) >= 3)


def test_gaps_are_left_out_and_matrices_multiply(backend):
    def product(a, b):
        return ct.dot(a.rename({J: K}), b.rename({I: K}), over=K)

    @ct.kernel(x=ct.read(N, I, J), out=ct.write(N, I, J), twice=ct.write(I, J), mean=ct.write(I, J))
    def kernel(x, out, twice, mean):
        for block in ct.blocks({}):
            for step in block.walk({N: 8}):
                joined = ct.concat([x[step] + 1, x[step]], N)
                out[step] = ct.scan(product, x[step], N, reverse=True)
                twice[block], mean[block] = ct.reduce(affine, (3, joined), N)[1], joined.mean(N)

    x = small_integers(5, 2, 2, dtype=np.int32)
    out, twice, mean = results(backend, kernel, [x], [x * 0, x[0] * 0, np.zeros((2, 2), np.float32)])
    assert_array_equal(out, looped(lambda a, b: (a[0] @ b[0],), x, axis=0, reverse=True)[0])
    assert_array_equal(twice, looped(affine, 3, np.concatenate([x + 1, x]), axis=0)[1][-1])
    assert_allclose(mean, x.mean(0) + 0.5, 1e-6)


def test_a_walk_carries_a_scan_on_through_every_dump():
    @ct.kernel(m=ct.read(M, N), c=ct.read(M, N), out=ct.write(M, N))
    def kernel(m, c, out):
        for block in ct.blocks({M: 1}):
            state = 0.0
            for step in block.walk({N: 512}, reverse=True):
                factor, term = ct.scan(affine, (m[step], c[step]), N, reverse=True)
                out[step] = found = factor * state + term
                state = found.take(N, 0)

    m, c, texts = np.sign(random(1, 700, dtype=np.float64)), small_integers(1, 700, dtype=np.float64), []
    lower(kernel.trace(m, c, c * 0).ir, after=lambda _, ir: texts.append(to_text(ir)))
    for text in texts[::3] + texts[-1:]:
        ct.Module(parse(text))(m, c, out := c * 0)
        assert_array_equal(out, looped(affine, m, c, reverse=True)[1])


def traced(function):
    @ct.kernel(x=ct.update(M, N))
    def kernel(x):
        for block in ct.blocks({M: 4}):
            x[block] = function(x[block])

    return kernel.trace(np.zeros((4, 8), np.float32)).ir


def test_a_scan_by_addition_is_a_cumulative_sum():
    assert find(traced(lambda x: ct.scan(lambda a, b: (b[0] + a[0],), (x,), N)[0]), "tile.cumsum")
    assert find(traced(lambda x: ct.reduce(ct.maximum, x, N)), "tile.reduce")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ct.scan(lambda a, b: a[0] + b[0], (x,), N), "is given tuples of 1 tile"),
        (lambda x: ct.scan(lambda a, b: a + b, (x, x), N), "is given tuples of 2 tiles"),
        (lambda x: ct.scan(x, affine, N), "give a function and a tuple"),
        (lambda x: ct.scan(affine, (x, x), K), "along K, which it lacks"),
        (lambda x: ct.reduce(lambda a, b: a + b + x, x, N), "the axis that it combines"),
        (lambda x: ct.reduce(lambda a, b: ct.print("a", a) or a, x, N), "stores or prints"),
        (lambda x: x.cumsum(N, reverse=M), "a scan's reverse is M"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(ct.TileError, match=message):
        traced(function)
