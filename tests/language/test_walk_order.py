"""Walks that run backwards, and walks that stop on a computed condition."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.support.running import results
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


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_walk_stops_once_its_condition_holds(backend, reverse):
    @ct.kernel(x=ct.read(M, N), limits=ct.read(M), totals=ct.write(M), seen=ct.write(M, N))
    def kernel(x, limits, totals, seen):
        for block in ct.blocks({M: 1}):
            lanes = ct.zeros({N: 200}, ct.int32)
            for step in block.walk({N: 200}, reverse=reverse, until=lambda: lanes.sum(N) >= limits[block]):  # noqa: B023
                lanes += x[step]
                seen[step] = 1
            totals[block] = lanes.sum(N)

    x, limits = np.ones((5, 700), np.int32), np.int32([0, 1, 200, 450, 9999])
    totals, seen = results(backend, kernel, [x, limits], [np.zeros(5, np.int32), np.zeros_like(x)])
    assert totals.tolist() == ([0, 100, 300, 500, 700] if reverse else [0, 200, 200, 600, 700])
    assert_array_equal(seen[:, :: -1 if reverse else 1], np.arange(700) < totals[:, None])


@pytest.mark.parametrize("level", ["warps", "threads"])
def test_each_instance_stops_by_itself(backend, level):
    @ct.kernel(x=ct.read(M), out=ct.write(M))
    def collatz(x, out):
        def steps_from(n):
            count = 0
            for _ in ct.range(2**30, until=lambda: n <= 1):  # noqa: B023
                n, count = ct.where(n % 2 == 0, n // 2, 3 * n + 1), count + 1
            return count

        for block in ct.blocks({M: 8}):
            for one in getattr(block, level)({M: 1}):
                out[one] = steps_from(x[one])

    (out,) = results(backend, collatz, [np.arange(1, 11, dtype=np.int32)], [np.zeros(10, np.int32)])
    assert out.tolist() == [0, 1, 7, 2, 5, 8, 16, 3, 19, 6]


def test_a_walk_of_products_stops_beside_one_that_is_pipelined(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(K, N), out=ct.write(M, N))
    def kernel(a, b, limit, out):
        for block in ct.blocks({M: 64, N: 64}):
            acc, done = ct.zeros(block.shape(M, N)), False
            for step in block.walk({K: 32}, until=lambda: done):  # noqa: B023
                acc += ct.dot(a[step], b[step], over=K)
                done = acc.max((M, N)) > limit
            for step in block.walk({K: 32}):
                acc += ct.dot(a[step], b[step], over=K)
            out[block] = acc

    a, b = np.ones((70, 200), np.float16), np.ones((200, 72), np.float16)
    a[64:] = 2
    (out,) = results(backend, kernel, [a, b, 100.0], [np.zeros((70, 72), np.float32)])
    assert (out[:64] == 128 + 200).all()
    assert (out[64:] == 2 * (64 + 200)).all()


def test_a_branch_on_what_is_carried_ends_a_walk_too():
    @ct.kernel(x=ct.read(N), out=ct.write())
    def kernel(x, out, *, counts_on):
        for block in ct.blocks({}):
            total, steps = 0, 0
            for step in block.walk({N: 32}):

                @ct.when(total + steps < 70)
                def _(step=step):
                    nonlocal total
                    total += x[step].sum(N)

                steps += counts_on
            out[block] = total + steps

    for counts_on, expected in (0, 96), (-20, 64):
        arguments = np.ones(256, np.int32), np.zeros((), np.int32)
        loops = find(lower(kernel.trace(*arguments, counts_on=counts_on).ir), "stage.for")
        assert any(loop.get("until") for loop in loops) == (not counts_on)
        assert kernel.check(*arguments, counts_on=counts_on).outputs["out"] == expected


@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.int64, marks=pytest.mark.exhaustive)])
def test_a_range_counts_as_pythons_does(backend, dtype):
    @ct.kernel(bounds=ct.read(M, K), out=ct.write(M))
    def kernel(bounds, out):
        for block in ct.blocks({M: 1}):
            seen = ct.full({}, 0, bounds.dtype)
            for i in ct.range(*(bounds[block.at({K: k})] for k in range(3))):
                for j in ct.range(2, unroll=True):
                    seen = (seen * 3 + i % PRIME + j) % PRIME
            out[block] = seen

    far = np.iinfo(dtype).max // (1 if dtype is np.int32 else 4)
    bounds = [(0, 5, 1), (3, 3, 1), (4, 1, 2), (-5, 6, 4), (9, -2, -3), (1, 4, -1), (-far, far, far // 2), (0, 5, 0)]
    (out,) = results(backend, kernel, [np.array(bounds, dtype)], [np.zeros(8, dtype)])
    assert out.tolist() == [folded(i + j for i in range(*x) for j in (0, 1)) for x in bounds[:-1]] + [0]


def test_a_binary_search(backend):
    @ct.kernel(table=ct.read(K), x=ct.read(N), out=ct.write(N))
    def kernel(table, x, out):
        for block in ct.blocks({N: 256}):
            low, high = 0, ct.extent(K)
            for _ in ct.range(32 - ct.clz(ct.extent(K))):
                middle = (low + high) // 2
                is_above = (table[block.at({K: middle})] < x[block]) & (low < high)
                low, high = ct.where(is_above, middle + 1, low), ct.where(is_above, high, middle)
            out[block] = low

    table, x = np.arange(0, 300, 3, np.int32), np.arange(-5, 400, dtype=np.int32)
    assert_array_equal(results(backend, kernel, [table, x], [x * 0])[0], np.searchsorted(table, x))


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (lambda block, x: block.walk({N: 4}, until=ct.extent(N) > 1), "computed only once"),
        (lambda block, x: block.walk({N: 4}, until=lambda: block.index(N) > 1), "not one value"),
        (lambda block, x: block.walk({N: 4}, until=lambda: x[block].any(N)), "loads what the kernel writes"),
        (lambda block, x: block.walk({N: 4}, until=lambda: True, split=2), "both until and split"),
        (lambda block, x: block.walk({N: 4}, until=lambda: None), "a tile or a number is needed"),
        (lambda block, x: ct.range(2.5), "not one integer"),
        (lambda block, x: ct.range(block.index(N)), "not one integer"),
        (lambda block, x: ct.range(0, 4, 0), "step of ct.range is 0"),
    ],
)
def test_refusals(loop, message):
    @ct.kernel(x=ct.update(N))
    def kernel(x):
        for block in ct.blocks({}):
            for _ in loop(block, x):
                x[block] = 1

    with pytest.raises(ct.TileError, match=message):
        kernel(np.zeros(9, np.int32))


@pytest.mark.parametrize(
    ("place", "is_apart"),
    [
        (lambda step, seen: step.start(N) // 32 + step.start(M) * 9, True),
        (lambda step, seen: step.start(N) // 64, False),
        (lambda step, seen: step.start(N) // 32 + ct.arange(K, 2), False),
        (lambda step, seen: step.start(N) // 32 - seen, False),
        (lambda step, seen: step.within(N, 40).start(N) // 32, False),
    ],
)
def test_stores_at_a_steps_number_need_no_order(place, is_apart):
    @ct.kernel(x=ct.read(M, N), out=ct.write(K))
    def kernel(x, out):
        for block in ct.blocks({M: 1}):
            seen = 0
            for step in block.walk({N: 32}):
                out[step.at({K: place(step, seen)})] = x[step].sum(N)
                seen = seen + 1

    ir = lower(kernel.trace(np.zeros((2, 200), np.float32), np.zeros(20, np.float32)).ir, "loops")
    assert [store.get("again", False) for store in find(ir, "stage.store")] == [not is_apart]
