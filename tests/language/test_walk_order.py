"""Walks that run backwards, and walks that stop on a computed condition."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from tests.support.yardstick import small_integers

K, M, N = ct.axes("K M N")
PRIME = 10007


def folded(numbers):
    """A hash that hangs on the order."""
    return functools.reduce(lambda seen, x: (seen * 3 + x) % PRIME, numbers, 0)


@ct.kernel(x=ct.read(M, N), out=ct.write())
def backwards(x, start, stop, first, count, out):
    for block in ct.blocks({}):
        seen = 0
        for step in block.walk({M: 3, N: 32}, start={N: start}, stop={N: stop}, steps=(first, count), reverse=True):
            seen = (seen * 3 + x[step].sum((M, N))) % PRIME
        out[block] = seen


def test_a_reverse_walk_takes_the_same_steps_last_first(backend):
    x = np.arange(700, dtype=np.int32).reshape(7, 100)
    for start, stop, first, count in (0, 100, 0, 99), (5, 77, 2, 5), (9, 9, 0, 9), (-4, 500, -1, 4), (1, 99, 11, 9):
        part, out = x[:, max(start, 0) : stop], backend.array(np.zeros((), np.int32))
        sums = [part[m : m + 3, n : n + 32].sum() for m in range(0, 7, 3) for n in range(0, part.shape[1], 32)]
        backwards(backend.array(x), start, stop, first, count, out)
        assert backend.numpy(out) == folded(sums[max(first, 0) : first + count][::-1])


@pytest.mark.parametrize("split", [None, 3, "stream"])
def test_a_split_reverse_walk_merges_in_the_order_of_its_steps(split):
    def merge(a, b):
        return {"seen": (a.seen * b.power + b.seen) % PRIME, "power": a.power * b.power % PRIME}

    @ct.kernel(x=ct.read(M, N), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 1}):
            seen, power = 0, 1
            for step in block.walk({N: 32}, reverse=True, merge=merge, split=split):
                seen, power = (seen * 3 + x[step].sum(N)) % PRIME, power * 3 % PRIME
            out[block] = seen

    x = np.arange(600, dtype=np.int32).reshape(2, 300)
    expected = [folded(np.add.reduceat(row, range(0, 300, 32))[::-1]) for row in x]
    assert_array_equal(kernel.check(x, np.zeros(2, np.int32)).outputs["out"], expected)


def test_a_reverse_walk_of_products(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), out=ct.write(M, N))
    def kernel(a, b, stop, out):
        for block in ct.blocks({M: 64, N: 64}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 32}, stop=stop, reverse=True):
                acc = acc * 2 + ct.dot(a[step], b[step], over=K)
            out[block] = acc

    a, b = small_integers(70, 200, dtype=np.float16), small_integers(200, 72, dtype=np.float16)
    out = backend.array(np.zeros((70, 72), np.float32))
    kernel(backend.array(a), backend.array(b), 150, out)
    assert_array_equal(backend.numpy(out), (a[:, :150] * 2.0 ** (np.arange(150) // 32)) @ b[:150])
