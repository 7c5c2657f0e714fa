"""The index arithmetic that the compiler makes never overflows, and is done in 64 bits only where it has to be.

Arrays past 2^31 elements are allocated and barely touched, so they take little memory.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.grammar.nodes import axes_of
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from cutile.runtime.arrays import device
from cutile.simulator.interpreter import Interpreter
from tests.support.yardstick import small_integers

A, B, C, J, K, M, N, R = ct.axes("A B C J K M N R")
BIG = 2**20


def run(backend, kernel, *arguments, **keywords):
    """The last argument, after the call."""
    moved = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    kernel(*moved, **keywords)
    return backend.numpy(moved[-1])


def untouched(backend, *shape, dtype=ct.int8):
    return np.empty(shape, dtype.numpy) if backend.name == "simulator" else device.empty(shape, dtype)


def taken(x, index, outside=0):
    return np.where((index >= 0) & (index < len(x)), x[np.clip(index, 0, len(x) - 1)], outside)


def counting(count):
    return np.arange(1, count + 1, dtype=np.int32)


def copying(spec):
    @ct.kernel(x=spec, y=ct.write(M))
    def copy(x, y):
        for block in ct.blocks({M: 1024}):
            y[block] = x[block]

    return copy


def wide_ops(kernel):
    ops = lower(kernel.ir, "stage").body.walk()
    return [op for op in ops for x in op.results if isinstance(x.type, ValueType) and x.dtype is ct.int64]


PROJECTIONS = {
    "rational": lambda m: BIG * m // (BIG + 3),
    "a common factor": lambda m: (441_000 * m - 1234) // 480_000,
    "a stride that wraps to 0": lambda m: BIG * m,
    "a negative stride": lambda m: 7 - BIG * m,
    "an offset": lambda m: (m + (2**31 - 1000)) // 2**19,
    "the largest numbers": lambda m: ((2**31 - 2) * m - (2**31 - 1)) // (2**31 - 1),
}


@pytest.mark.parametrize("boundary", ["zero", "clamp", -5])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_a_projection_past_32_bits(backend, name, boundary):
    x, index = counting(9000), PROJECTIONS[name](np.arange(9500))
    expected = x[np.clip(index, 0, 8999)] if boundary == "clamp" else taken(x, index, boundary != "zero" and boundary)
    kernel = copying(ct.read(PROJECTIONS[name](M), boundary=boundary))
    assert_array_equal(run(backend, kernel, x, np.zeros(9500, np.int32)), expected)


@pytest.mark.parametrize("form", ["kernel", "module", "text"])
@pytest.mark.parametrize("boundary", ["zero", "clamp"])
def test_a_small_call_and_then_a_large_one(backend, boundary, form):
    kernel, x = copying(ct.read(44101 * M // 48000, boundary=boundary)), counting(60_000)
    traced = kernel.trace(x, counting(2000))
    assert not wide_ops(traced)
    kernel = {"kernel": kernel, "module": traced, "text": ct.parse(str(traced))}[form]
    for count in (2000, 60_000):
        assert_array_equal(run(backend, kernel, x, counting(count)), x[np.arange(count) * 44101 // 48000])


def test_a_lowered_kernel_refuses_the_extents_that_it_was_not_lowered_for():
    kernel, x = copying(ct.read(44101 * M // 48000)), counting(60_000)
    lowered = ct.Module(lower(kernel.trace(x, counting(2000)).ir))
    with pytest.raises(ct.TileError, match=r"from 1 to 32768 \(it is 60000\)"):
        lowered(x, counting(60_000))
    with pytest.raises(ct.TileError, match=r"32 bits index the projected dimension x\.0"):
        lowered(np.empty(2**31, np.int32), counting(2000))


def test_text_that_states_no_bound_is_lowered_for_any_extent():
    text = str(copying(ct.read(44101 * M // 48000)).trace(x := counting(60_000), counting(2000)))
    lowered = ct.Module(lower(ct.parse(text.replace(", most: 32768", "")).ir))
    lowered(x, y := counting(60_000))
    assert_array_equal(y, x[np.arange(60_000) * 44101 // 48000])


def test_a_procedural_operand_gets_exact_indices(backend):
    def digits(ratio, stride):
        assert (ratio.dtype, stride.dtype) == (ct.int32, ct.int64)
        return ratio + stride % 1001

    @ct.kernel(x=ct.procedural(digits, BIG * M // (BIG + 3), BIG * M, dtype=ct.int32), y=ct.write(M))
    def tabulate(x, y):
        for block in ct.blocks({M: 1024}):
            y[block] = x[block]

    m = np.arange(9000)
    assert_array_equal(run(backend, tabulate, counting(9000)), BIG * m // (BIG + 3) + BIG * m % 1001)


@pytest.mark.parametrize("layout", [{"field": "u4"}, {"storage": [(M, 16)]}, {"paged": {M: "table"}}], ids=str)
def test_packed_tiled_and_paged_dimensions(backend, layout):
    @ct.kernel(x=ct.read(BIG * M // (BIG + 3), **layout), table=ct.read(J), y=ct.write(M))
    def copy(x, table, y):
        for block in ct.blocks({M: 1024}):
            y[block] = x[block]

    x = counting(8000) % 13
    stored = x.reshape(-1, 16)[::-1].copy() if "paged" in layout else ct.repack(x, ct.read(M, **layout))
    y = run(backend, copy, stored, np.arange(499, -1, -1, dtype=np.uint16), counting(9000))
    assert_array_equal(y, taken(x, BIG * np.arange(9000) // (BIG + 3)))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("rows", [1, 8], ids=["scalar", "tile"])
def test_a_wild_index_does_not_wrap_into_a_split_axis(backend, dtype, rows):
    @ct.kernel(ids=ct.read(M), x=ct.read(32 * A + B), out=ct.write(M, B), y=ct.write(32 * A + B))
    def move(ids, x, out, y):
        for block in ct.blocks({M: rows}):
            there = block.at({A: ids[block]})
            out[block], y[there] = x[there], block.index(M) + 1

    bits = 8 * np.dtype(dtype).itemsize
    ids = np.array([2, 2**27, 2**27 + 1, 2 ** (bits - 5) + 3, np.iinfo(dtype).max, np.iinfo(dtype).min or 9], dtype)
    out, y = backend.array(np.ones((6, 32), np.int32)), np.zeros(128, np.int32)
    y = run(backend, move, ids, counting(128), out, y, A=4)
    assert_array_equal(y, np.repeat([0, 0, 1, 0], 32))
    assert_array_equal(backend.numpy(out), np.pad(counting(128)[None, 64:96], [(0, 5), (0, 0)]))


@pytest.mark.parametrize("length", [2**31 + 4096, 2**32 + 4096])
def test_a_split_axis_over_a_huge_flat_array(backend, length):
    @ct.kernel(x=ct.update(64 * A + B), w=ct.read(N, B), out=ct.write(N))
    def update(x, w, start, stop, out):
        for block in ct.blocks({}):
            for step in block.walk({A: 16}, start=start, stop=stop):
                x[step] = step.index(A) % 5 + step.index(B) + (start > 0) * 3
                out[block] = ct.dot(x[step], w[step], over=B).sum(A)

    @ct.kernel(x=ct.read(64 * A + B), w=ct.read(N, B), out=ct.write(N))
    def product(x, w, start, out):
        for block in ct.blocks({}):
            total = 0
            for step in block.walk({A: 64}, start=start):
                total += ct.dot(x[step], w[step], over=B).sum(A)
            out[block] = total

    x, w, rows = untouched(backend, length), small_integers(8, 64, dtype=np.int8), length // 64
    for start in (0, rows - 70):
        run(backend, update, x, w, start, start + 70, counting(8), A=rows)
    last = np.arange(rows - 70, rows)[:, None] % 5 + np.arange(64) + 3
    assert_array_equal(backend.numpy(x[: 70 * 64]).reshape(70, 64), np.arange(70)[:, None] % 5 + np.arange(64))
    assert_array_equal(backend.numpy(x[-70 * 64 :]).reshape(70, 64), last)
    small = ct.parse(str(product.trace(np.zeros(640, np.int8), w, 0, counting(8), A=10)))
    for kernel in (product, small, ct.parse(str(product.trace(x, w, 0, counting(8), A=rows)))):
        assert_array_equal(run(backend, kernel, x, w, rows - 70, counting(8), A=rows), w @ last.sum(0))


def test_narrow_indices_gather_from_a_huge_array(backend):
    @ct.kernel(x=ct.update(A, K))
    def fill(x):
        for block in ct.blocks({}):
            for step in block.walk({A: 64}, stop=128):
                x[step] = step.index(A) % 7 + step.index(K)

    @ct.kernel(x=ct.read(A, K), w=ct.read(N, K), out=ct.write(M, N))
    def product(x, w, out):
        for block in ct.blocks({M: 64}):
            out[block] = ct.dot(x[block.at({A: block.index(M)})], w[block], over=K)

    x, w = untouched(backend, 256, 32), small_integers(8, 32, dtype=np.int8)
    fill(x)
    endless = (
        np.broadcast_to(x[3], (2**32 + 5, 32)) if isinstance(x, np.ndarray) else x[3].broadcast_to((2**32 + 5, 32))
    )
    out = run(backend, product, endless, w, np.zeros((100, 8), np.int32))
    assert_array_equal(out, np.broadcast_to(w @ (3 + np.arange(32)), (100, 8)))


def test_a_packed_dimension_of_over_2_to_the_31_values(backend):
    @ct.kernel(words=ct.write(M))
    def fill(start, words):
        for block in ct.blocks({}):
            for step in block.walk({M: 128}, start=start):
                words[step] = 0x76543210

    @ct.kernel(x=ct.read(64 * A + B, field="u4", boundary=9), y=ct.write(B))
    def row(x, number, y):
        for block in ct.blocks({}):
            y[block] = x[block.at({A: number})]

    words = untouched(backend, 2**28 + 12, dtype=ct.int32)
    fill(2**28, words)
    y = run(backend, row, words, 2**25 + 1, counting(64), A=2**25 + 2)
    assert_array_equal(y, [*range(8)] * 4 + [9] * 32)


@pytest.mark.parametrize("layout", [{"storage": [(M, 16)]}, {"paged": {M: "table"}}], ids=str)
def test_tiled_and_paged_axes_of_over_2_to_the_32_values(backend, layout):
    @ct.kernel(x=ct.read(M, **layout, scales="s"), s=ct.read(M // 2**30), table=ct.read(J), y=ct.write())
    def total(x, s, table, start, y):
        for block in ct.blocks({}):
            sofar = 0.0
            for step in block.walk({M: 64}, start=start):
                sofar += (x[step] * (step.index(M) % 7)).sum(M)
            y[block] = sofar

    def repeated(row, count):
        row, shape = backend.array(row), (count, *row.shape[1:])
        return np.broadcast_to(row, shape) if isinstance(row, np.ndarray) else row.broadcast_to(shape)

    rows = 2**28 + 10
    x, table = repeated(counting(16)[None], 3 if "paged" in layout else rows), repeated(np.int32([1]), rows)
    y, m = np.zeros((), np.float32), np.arange(2**32 - 45, 16 * rows)
    y = run(backend, total, x, np.float32([1, 2, 3, 4, 5]), table, 2**32 - 45, y)
    assert y == ((m % 16 + 1) * (m // 2**30 + 1) * (m % 7)).sum()


def test_a_fused_axis_of_over_2_to_the_32_places(backend):
    @ct.kernel(x=ct.read(3 * A + 2 * B), y=ct.write())
    def total(x, start, y):
        for block in ct.blocks({}):
            sofar = 0
            for step in block.walk({ct.fuse(A, B): 64}, start=start, stop=start + 200):
                sofar += x[step].sum(ct.fuse(A, B))
            y[block] = sofar

    a, b = divmod(np.arange(200) + 69_999 * 70_000 - 100, 70_000)
    y = run(backend, total, counting(400_000), 69_999 * 70_000 - 100, np.zeros((), np.int32), A=70_000, B=70_000)
    assert y == (3 * a + 2 * b + 1).sum()


def test_a_fused_axis_under_a_projection(backend):
    @ct.kernel(x=ct.read((BIG * A + 2**29 * B) // 2**19), y=ct.write(A, B))
    def copy(x, y):
        for block in ct.blocks({ct.fuse(A, B): 512}):
            y[block] = x[block]

    a, b = np.indices((3000, 7))
    assert_array_equal(run(backend, copy, counting(9000), 0 * a), taken(counting(9000), 2 * a + 1024 * b))


@pytest.mark.parametrize("stride", [1, BIG])
def test_a_window_of_taps(backend, stride):
    @ct.kernel(x=ct.read(stride * M + stride * R), y=ct.write(M))
    def sums(x, y):
        for block in ct.blocks({}):
            for step in block.walk({M: 512}, steps=(0, 9)):
                y[step] = x[step].sum(R)

    x = counting(3 * BIG)
    y = run(backend, sums, x, np.zeros(4500, np.int32), R=3)
    assert_array_equal(y, taken(x, stride * (np.arange(4500)[:, None] + np.arange(3))).sum(1))


@pytest.mark.parametrize("split", [None, 3, "fill", "stream"])
def test_a_walk_of_over_2_to_the_31_steps(backend, split):
    @ct.kernel(firsts=ct.read(J), out=ct.write(J))
    def sums(firsts, count, out):
        for block in ct.blocks({J: 1}):
            total = ct.zeros({}, ct.int64)
            for step in block.walk({A: 1, B: 1}, steps=(firsts[block], count), split=split):
                total += step.start(A) * 3 + step.start(B)
            out[block] = total

    def expected(first, count):
        return sum(step // 70_000 * 3 + step % 70_000 for step in range(first, min(first + count, 4_900_000_000)))

    for firsts, count in [([5, 2**31 - 20, 2**32 + 7], 50), ([4_900_000_000 - 30, 2**63 - 1], sys.maxsize)]:
        out = run(backend, sums, np.int64(firsts), np.int64(count), np.int64(firsts), A=70_000, B=70_000)
        assert out.tolist() == [expected(first, count) for first in firsts]


def test_a_product_in_a_walk_of_over_2_to_the_31_steps(backend):
    @ct.kernel(a=ct.read(M, K), b=ct.read(N, K), c=ct.write(M, N))
    def product(a, b, first, c):
        for block in ct.blocks({M: 64, N: 32}):
            acc = 0
            for step in block.walk({R: 1, K: 32}, steps=(first, 12)):
                acc += ct.dot(a[step], b[step], over=K)
            c[block] = acc

    a, b = small_integers(70, 120, dtype=np.float16), small_integers(40, 120, dtype=np.float16)
    for schedule in (ct.Schedule(), ct.Schedule(producer=False), ct.Schedule(split="stream")):
        c = run(backend, product.with_schedule(schedule), a, b, 2**32 - 13, np.zeros((70, 40), np.float32), R=2**30)
        assert_array_equal(c, 3 * a.astype(np.float32) @ b.T)


def test_an_inner_level_that_may_have_over_2_to_the_31_tiles(backend):
    @ct.kernel(out=ct.accumulate())
    def sums(corner, out):
        for block in ct.blocks({}):
            for warp in block.within(A, corner).within(B, corner).warps({A: 1, B: 1}):
                out[warp] += warp.start(A) - 2 * warp.start(B)

    assert run(backend, sums, 69_990, np.zeros((), np.int32), A=70_000, B=70_000) == -10 * sum(range(69_990, 70_000))


def test_what_64_bits_or_a_launch_cannot_count_is_refused():
    @ct.kernel(x=ct.read(2**30 * A // 3), out=ct.accumulate())
    def sums(x, out, *, tiles, steps, split=None):
        for block in ct.blocks(tiles):
            total = 0
            for step in block.walk(steps, split=split):
                total += x[step.at({A: 0})] + step.start(B) + step.start(C)
            out[block] += total

    for message, extents, constants in [
        ("over 62 bits", (2**40, 1, 1), {"tiles": {}, "steps": {A: 1, B: 1, C: 1}}),
        (r"over 2\^62", (2**30, 2**30, 2**30), {"tiles": {}, "steps": {A: 1, B: 1, C: 1}}),
        ("in 1024 parts each", (2**22, 1, 1), {"tiles": {A: 1}, "steps": {B: 1, C: 1}, "split": 1024}),
    ]:
        with pytest.raises(ct.TileError, match=message):
            sums(counting(4), np.zeros((), np.int32), **dict(zip("ABC", extents, strict=True)), **constants)


@ct.kernel(x=lambda dim: ct.read(dim, C, delivery="tma"), w=ct.read(R, N, C), y=ct.write(M, N))
def convolve(x, w, y, *, dim):
    for block in ct.blocks({M: 64, N: 32}):
        acc = 0
        for step in block.walk({R: 1, C: 32}):
            acc += ct.dot(x[step], w[step], over=C)
        y[block] = acc.sum(R) if R in acc.shape else acc


def test_ordinary_windows_keep_to_32_bits_and_to_one_binary():
    w = np.zeros((3, 32, 2048), np.float16)
    traced = [
        convolve.trace(np.empty((n, 2048), np.float16), w, np.empty((n, 32), np.float16), dim=M + 2 * R - 2)
        for n in (2000, 100_000)
    ]
    assert str(traced[0]) == str(traced[1])
    assert not wide_ops(traced[0])
    assert [name for name, axis in axes_of(traced[0].ir).items() if axis.most] == ["C"]


def test_a_box_at_a_wide_index_still_goes_by_tma(backend):
    x, w = small_integers(100, 32, dtype=np.float16), small_integers(5, 32, 32, dtype=np.float16)
    assert wide_ops(convolve.trace(x, w, np.zeros((100, 32), np.float32), dim=M + 2**30 * R))
    y = run(backend, convolve, x, w, np.zeros((100, 32), np.float32), dim=M + 2**30 * R)
    assert_array_equal(y, x.astype(np.float32) @ w[0].T)


@pytest.mark.parametrize("seed", range(20))
def test_proved_ranges_and_divisors_hold_and_narrowing_changes_nothing(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    operations = [ct.minimum, ct.maximum, lambda x, y: ct.where(x < y, x, -y), lambda x, y: x.astype(ct.int32)]
    operations += [getattr(ct.Tile, f"__{name}__") for name in ("add", "sub", "mul", "floordiv", "mod", "and")]
    program = [(rng.choice(operations), *rng.integers(0, 7 + i, 2)) for i in range(30)]
    numbers = [int(rng.choice([-1, 1]) << rng.integers(0, 34)) for _ in range(4)]

    @ct.kernel(out=ct.write(J, M))
    def compute(out):
        for block in ct.blocks({M: 64}):
            starts = [block.index(M), ct.extent(M), block.start(M), *numbers]
            values = [ct.full({}, x, ct.int64) for x in starts]
            for operation, first, second in program:
                values.append(operation(values[first], values[second]))
            out[block] = ct.stack(values, J)

    def define(self, names, results):
        for name, result in zip(names, results := list(results), strict=True):
            if isinstance(name.type, ValueType) and name.dtype.is_integer and name.source:
                low, high, multiple = Integers(self.axes).of(name)
                assert low <= result.min() <= result.max() <= high, name.source.name
                assert not np.any(result.astype(object) % (multiple & -multiple or 2**64))
        real(self, names, results)

    real, out = Interpreter.define, np.zeros((37, 250), np.int64)
    monkeypatch.setattr(Interpreter, "define", define)
    compute(out)
    narrowed = lower(compute.trace(out).ir, passes=["narrow_indices"])
    assert any(op.result.dtype is ct.int32 for op in find(narrowed, "math.cast"))
    ct.Module(narrowed)(again := np.zeros_like(out))
    assert_array_equal(again, out)
