"""Operands that accumulate by other ops than addition, and atomics that give the old values."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.lowering.pipeline import lower
from tests.support.running import results

G, J, M, N, P = ct.axes("G J M N P")
UFUNCS = {"add": np.add, "max": np.maximum, "min": np.minimum}
UFUNCS |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
exhaustive = pytest.mark.exhaustive


def numbers(shape, dtype, low=-50, high=50):
    return np.random.default_rng(0).integers(0 if np.dtype(dtype).kind == "u" else low, high, shape).astype(dtype)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("max", np.float32),
        *(pytest.param(op, x, marks=exhaustive) for op in ("max", "min") for x in (np.float64, np.uint32, np.uint64)),
        pytest.param("min", np.float32, marks=exhaustive),
        pytest.param("max", np.int32, marks=exhaustive),
        ("min", np.int64),
    ],
)
def test_stores_combine(backend, op, dtype):
    @ct.kernel(x=ct.read(M, N), ids=ct.read(M), columns=ct.accumulate(N, op=op), groups=ct.accumulate(G, N, op=op))
    def kernel(x, ids, columns, groups):
        for block in ct.blocks({M: 8, N: 128}):
            columns[block] = getattr(x[block], op)(M)
            groups[block.at({G: ids[block]})] = x[block]

    x, ids = numbers((21, 200), dtype), numbers(21, np.int32, -1, 6)
    x[:, :100] = x[:, :100] + 60 if op == "min" else np.minimum(x[:, :100], 10) - (20 if x.min() < 0 else 0)
    if x.dtype.kind == "f":
        x[3, :4] = np.nan, -np.nan, np.inf, -np.inf
    columns, groups = x[5].copy(), np.tile(x[6], (5, 1))
    expected, inside = groups.copy(), (ids >= 0) & (ids < 5)
    with np.errstate(invalid="ignore"):
        UFUNCS[op].at(expected, ids[inside], x[inside])
    columns, groups = results(backend, kernel, [x, ids], [columns, groups])
    assert_array_equal(columns, UFUNCS[op].reduce(x))
    assert_array_equal(groups, expected)


@pytest.mark.parametrize(
    "tile",
    [(3, 2), pytest.param((1, 1), marks=exhaustive), pytest.param((100, 3), marks=exhaustive), (256, 4)],
    ids=str,
)
def test_a_counting_sort(backend, tile):
    @ct.kernel(which=ct.read(M, J), counts=ct.accumulate(G), ranks=ct.write(M, J))
    def kernel(which, counts, ranks):
        for block in ct.blocks({M: tile[0], J: tile[1]}):
            ranks[block] = counts.fetch_add(block.at({G: which[block]}), 1)

    which = numbers((70, 3), np.int32, -1, 8)
    counts, ranks = results(backend, kernel, [which], [np.full(7, 5, np.int32), np.full((70, 3), -1, np.int32)])
    for group in range(7):
        assert sorted(ranks[which == group]) == list(range(5, counts[group]))
    assert not ranks[(which < 0) | (which == 7)].any()


@pytest.mark.parametrize(
    ("op", "dtype", "bins"),
    [
        ("add", np.int32, 200),
        pytest.param("min", np.int32, 7, marks=exhaustive),
        pytest.param("xor", np.uint32, 30, marks=exhaustive),
        ("max", np.uint32, 1000),
    ],
)
def test_a_histogram_is_combined_in_shared_memory(backend, op, dtype, bins):
    @ct.kernel(which=ct.read(M, N), x=ct.read(M, N), out=ct.accumulate(G, op=op))
    def kernel(which, x, out):
        for block in ct.blocks({M: 3}):
            for step in block.walk({N: 500}):
                if op == "add":
                    out[step.at({G: which[step]})] += x[step]
                else:
                    out[step.at({G: which[step]})] = x[step]

    which, x, before = numbers((5, 1100), np.int64, -2, bins + 9), numbers((5, 1100), dtype)[::-1], numbers(bins, dtype)
    expected, inside = before.copy(), (which >= 0) & (which < bins)
    UFUNCS[op].at(expected, which[inside], x[inside])
    assert any("in shared memory first" in note for note in lower(kernel.trace(which, x, before).ir)["notes"])
    assert_array_equal(results(backend, kernel, [which, x], [before])[0], expected)


@pytest.mark.parametrize(
    "level", ["block", pytest.param("warpgroups", marks=exhaustive), pytest.param("threads", marks=exhaustive), "warps"]
)
def test_every_thread_gets_the_old_value_of_a_scalar(backend, level):
    @ct.kernel(x=ct.read(M, N), total=ct.accumulate(), kept=ct.write(P))
    def compact(x, total, kept):
        def append(region):
            keep = x[region] > 0
            place = total.fetch_add(..., keep.sum(N)) + keep.cumsum(N) - 1
            kept[region.at({P: ct.where(keep, place, -1)})] = x[region]

        for block in ct.blocks({M: 1 if level == "block" else 6}):
            for region in [block] if level == "block" else getattr(block, level)({M: 1}):
                append(region)

    x = numbers((9, 12 if level == "threads" else 300), np.int32)
    total, kept = results(backend, compact, [x], [np.zeros((), np.int32), np.zeros(x.size, np.int32)])
    assert total == (x > 0).sum()
    assert_array_equal(np.sort(kept[:total]), np.sort(x[x > 0]))


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("add", ml_dtypes.bfloat16),
        *(pytest.param("add", x, marks=exhaustive) for x in (np.float16, np.float32, np.float64, np.int64, np.uint32)),
        *(pytest.param("max", x, marks=exhaustive) for x in (np.float64, np.int32, np.uint64)),
        pytest.param("or", np.uint32, marks=exhaustive),
        pytest.param("xor", np.int64, marks=exhaustive),
        ("and", np.int32),
        ("min", np.float32),
    ],
)
def test_old_values_of_a_tile(backend, op, dtype):
    @ct.kernel(x=ct.read(M, N), held=ct.accumulate(M, N, op=op), old=ct.write(M, N))
    def kernel(x, held, old):
        for block in ct.blocks({M: 3}):
            for step in block.walk({N: 24}, stop=50):
                old[step] = getattr(held, f"fetch_{op}")(step, x[step])

    x = numbers((7, 60), dtype)
    before = x[::-1].copy()
    held, old = results(backend, kernel, [x], [before.copy(), np.zeros_like(x)])
    assert_array_equal(old[:, :50], before[:, :50])
    assert_array_equal(held, np.where(np.arange(60) < 50, UFUNCS[op](before, x), before))


def test_a_check_compares_only_what_no_order_changes():
    @ct.kernel(x=ct.read(M), count=ct.accumulate(), first=ct.write(M), twice=ct.write(M))
    def kernel(x, count, first, twice):
        for block in ct.blocks({M: 4}):
            twice[block] = x[block] * 2

            @ct.when(count.fetch_add(block, 1) == 0)
            def _(block=block):
                first[block] = 1

    report = kernel.check(np.ones(30, np.int32), np.zeros((), np.int32), *np.zeros((2, 30), np.int32))
    assert (report.unordered, list(report.errors)) == (("first",), ["count", "twice"])
    assert "not compared: first" in repr(report)


def add_into(out, block):
    out[block] += 1


@pytest.mark.parametrize(
    ("spec", "dtype", "body", "message"),
    [
        (ct.accumulate(M, op="max"), np.int32, add_into, "keeps the max of what all blocks store"),
        (ct.accumulate(M, op="max"), np.float16, lambda out, block: out.fetch_max(block, 1), "has no atomic max"),
        (ct.accumulate(M, op="min"), np.int32, lambda out, block: out.fetch_add(block, 1), "accumulates by add"),
        (ct.accumulate(M, op="or"), np.float32, lambda out, block: out.fetch_or(block, 1), "has no atomic or"),
        (ct.update(M), np.int32, lambda out, block: out.fetch_add(block, 1), "declare it ct.accumulate"),
        (ct.accumulate(M), np.int32, lambda out, block: out.fetch_add(3, 1), "not by a region"),
        (ct.accumulate(M), np.int32, lambda out, block: out.fetch_add(block, ct.arange(N, 4)), "reduce the extra axes"),
    ],
)
def test_refusals(spec, dtype, body, message):
    @ct.kernel(out=spec)
    def kernel(out):
        for block in ct.blocks({M: 4}):
            body(out, block)

    with pytest.raises(ct.TileError, match=message):
        kernel(np.zeros(9, dtype))


def test_an_unknown_op_is_refused():
    with pytest.raises(ct.TileError, match="use one of add, max, min"):
        ct.accumulate(M, op="mul")


def test_the_parts_of_a_sum_are_not_combined_by_a_maximum():
    @ct.kernel(x=ct.read(N), out=ct.accumulate(op="max"))
    def kernel(x, out):
        for block in ct.blocks({}):
            total = 0.0
            for step in block.walk({N: 32}):
                total += x[step].sum(N)
            out[block] = total

    with pytest.raises(ct.TileError, match="not just adding"):
        kernel.with_schedule(ct.Schedule(split=2, atomic=True)).check(
            np.ones(200, np.float32), np.zeros((), np.float32)
        )
