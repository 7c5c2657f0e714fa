"""Takes, flips, stepped slices, reshapes, sorts and triangular solves, against NumPy at ragged sizes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cutile as ct
from cutile.lowering.analysis.ir import find
from cutile.lowering.pipeline import lower
from tests.lowering.test_topk import awkward
from tests.support.running import results
from tests.support.yardstick import random

A, B, J, K, M, N, T, U = ct.axes("A B J K M N T U")


@ct.kernel(x=ct.read(M, N), at=ct.read(M, N), out=ct.write(J, M, N))
def rearranged(x, at, out, *, tile, level=None):
    for block in ct.blocks({M: tile[0], N: tile[1]}):
        for part in getattr(block, level)({M: 1}) if level else [block]:
            row, halves = x[part], {A: tile[1] // 2, B: 2}
            pairs, ones = row.unflatten(N, halves), ct.full(part.shape(N), 1)
            found = [row.take(N, at[part]), row.take(N, at[part].max(N) - 3), row.flip(N)]
            found += [pairs.flatten((A, B), N).flip(N), pairs.flip(B).flatten((A, B), N)]
            found += [
                pairs.flatten((B, A), K).take(K, part.index(N) // 2),
                (ones.unflatten(N, halves)).sum(B).sum(A) > 9,
            ]
            found += [row.slice(N, 1, tile[1], step).take(N, part.index(N) // 2) for step in (2, 3)]
            for j, each in enumerate(found):
                out[part.at({J: j})] = each


@pytest.mark.parametrize(
    ("shape", "tile", "dtype", "level"),
    [
        ((9, 101), (8, 128), ct.float32, None),
        ((2, 1999), (1, 2048), ct.bfloat16, None),
        ((5, 7), (3, 12), ct.int64, None),
        ((5, 7), (4, 8), ct.bool, "threads"),
        ((3, 31), (4, 32), ct.float8_e4m3fn, "warps"),
        ((3, 301), (2, 384), ct.bool, None),
    ],
    ids=str,
)
def test_elements_move_within_a_tile(backend, shape, tile, dtype, level):
    numbers, (rows, width) = np.random.default_rng(0), shape
    x, at = (
        numbers.integers(0, 3 if dtype is ct.bool else 15, shape).astype(dtype.numpy),
        numbers.integers(-2, width + 2, shape),
    )
    (out,) = results(backend, rearranged, [x, at], [np.zeros((9, *shape), dtype.numpy)], tile=tile, level=level)
    x, places = x.astype(np.float64), np.arange(width)

    def taken(indices):
        indices = np.broadcast_to(indices, shape)
        return np.take_along_axis(x, indices % width, 1) * ((indices >= 0) & (indices < width))

    swapped = np.where(places == width - 1, places, places ^ 1)  # the last pair has one element
    expected = [
        taken(at),
        taken(at.max(1)[:, None] - 3),
        x[:, ::-1],
        x[:, ::-1],
        taken(swapped),
        taken(places // 2 * 2),
    ]
    expected += [np.full((rows, width), width > 9), *(taken(1 + places // 2 * step) for step in (2, 3))]
    assert_array_equal(out.astype(np.float64), expected)


def test_interleaved_pairs_stay_in_their_threads():
    @ct.kernel(x=ct.update(M, N))
    def rotate(x):
        for block in ct.blocks({M: 32}):
            even, odd = (x[block].slice(N, start, 128, 2) for start in (0, 1))
            x[block] = ct.stack([even - odd, even + odd], B).flatten((N, B), N)

    x = np.arange(40 * 128, dtype=np.float32).reshape(40, 128)
    report = rotate.check(x)
    assert not find(report.lowered, "hopper.shared", "hopper.take")
    assert_array_equal(report.outputs["x"][:, 1::2], x[:, ::2] + x[:, 1::2])


def test_a_stepped_slice_keeps_its_indices_and_its_overhang():
    @ct.kernel(x=ct.read(N), out=ct.write(J))
    def kernel(x, out):
        for block in ct.blocks({}):
            for step in block.walk({N: 32}, start=3):
                part = (x[step] + 1).slice(N, 1, 32, 2).slice(N, 2, 16, 3)
                out[block] = ct.stack([part.argmax(N), part.sum(N)], J)

    x = np.arange(26, dtype=np.int32)
    assert kernel.check(x, np.zeros(2, np.int32)).outputs["out"].tolist() == [20, (x[8::6] + 1).sum()]


@ct.kernel(x=ct.read(M, N), values=ct.write(M, N), places=ct.write(M, N))
def sort(x, values, places, *, tile, descending):
    for block in ct.blocks({M: tile[0], N: tile[1]}):
        values[block], places[block] = x[block].sort(N, descending=descending)


@pytest.mark.parametrize(
    ("dtype", "width", "tile", "descending"),
    [
        ("f32", 1000, (1, 1024), False),
        ("f32", 50, (4, 50), True),
        ("f64", 40, (2, 64), False),
        ("u64", 100, (2, 128), False),
        ("i32", 6, (32, 8), False),
        ("f32", 1, (4, 1), False),
        ("f16", 2000, (1, 2048), True),
        ("e5m2", 20, (64, 32), False),
        ("bf16", 200, (3, 256), False),
        ("bf16", 7, (64, 8), False),
    ],
    ids=str,
)
def test_a_sort_is_stable(backend, dtype, width, tile, descending):
    x = awkward(dtype, max(tile[0] * 2 - 1, 2), width)
    values, places = results(backend, sort, [x], [x * 0, np.zeros(x.shape, np.int32)], tile=tile, descending=descending)
    wide = x if x.dtype.kind in "iu" else x.astype(np.float64)
    order = width - 1 - np.argsort(wide[:, ::-1], 1, "stable")[:, ::-1] if descending else np.argsort(wide, 1, "stable")
    assert_array_equal(places, order)
    assert_array_equal(values.astype(wide.dtype), np.take_along_axis(wide, order, 1))


@pytest.mark.parametrize(("dtype", "descending"), [("f32", False), ("f64", True), ("u32", True), ("bf16", False)])
def test_a_sort_of_values_alone(backend, dtype, descending):
    @ct.kernel(x=ct.read(M, N), out=ct.write(M, N))
    def kernel(x, out):
        for block in ct.blocks({M: 8, N: 256}):
            out[block] = x[block].sort(N, descending)[0]

    x = awkward(dtype, 9, 200)
    out, x = (y.astype(np.float64) for y in (*results(backend, kernel, [x], [np.zeros_like(x)]), x))
    assert_array_equal(out, np.sort(x)[:, :: -1 if descending else 1])
    assert (np.signbit(out) & (out == 0)).sum() == (np.signbit(x) & (x == 0)).sum()


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 128), (np.int8, 32), (np.int64, 2048)])
def test_a_butterfly_stays_in_its_warp(backend, dtype, width):
    masks = 1, 2, 8, 19, width // 2, width - 1

    @ct.kernel(x=ct.read(M, N), out=ct.write(J, M, N))
    def kernel(x, out):
        for block in ct.blocks({M: 4096 // width}):
            for j, mask in enumerate(masks):
                out[block.at({J: j})] = x[block].take(N, ct.arange(N, width) ^ mask)

    x = np.arange(5 * width).reshape(5, width).astype(dtype)
    (out,) = results(backend, kernel, [x], [np.zeros((6, *x.shape), dtype)])
    assert_array_equal(out, [x[:, np.arange(width) ^ mask] for mask in masks])
    assert width > 128 or not find(lower(kernel.trace(x, out).ir), "stage.lookup")


@ct.kernel(a=ct.read(B, T, U), b=ct.read(B, T, N), x=ct.write(B, T, N))
def solve(a, b, x, *, size, options):
    for block in ct.blocks({B: 1, T: size, U: size}):
        x[block.at({T: block.index(T)})] = ct.solve_triangular(a[block], b[block], T, U, **dict(options))


@pytest.mark.parametrize(
    ("n", "size", "dtype", "options", "tolerance"),
    [
        (50, 64, np.float16, {"unit_diagonal": True}, 4e-3),
        (100, 128, np.float16, {"upper": True}, 4e-3),
        (64, 64, np.float32, {"precision": "tf32"}, 4e-3),
        (24, 24, np.float16, {"unit_diagonal": True, "upper": True}, 4e-3),
        (1, 1, np.float32, {}, 1e-6),
        (5, 8, np.float64, {"upper": True}, 1e-13),
        (37, 40, np.float32, {}, 1e-5),
    ],
    ids=str,
)
def test_a_triangular_solve(backend, n, size, dtype, options, tolerance):
    """The entries are all near 1, so the terms of a Neumann series would reach 2^n. The other triangle is NaN."""
    triangle = np.tri(n, dtype=bool).T if options.get("upper") else np.tri(n, dtype=bool)
    a, b = (0.9 + random(2, n, n, dtype=np.float64) / 50 + np.eye(n) / 4).astype(dtype), random(2, n, 16, dtype=dtype)
    inputs = [np.where(triangle, a, np.nan), b]
    (x,) = results(backend, solve, inputs, [b * 0], size=size, options=tuple(options.items()))
    matrix = np.where(np.eye(n) * options.get("unit_diagonal", 0), 1, triangle * a.astype(np.float64))
    expected = np.linalg.solve(matrix, b.astype(np.float64))
    assert_allclose(x, expected, atol=tolerance * abs(expected).max())


def test_the_inverse_of_a_product_is_blocked_on_the_tensor_cores():
    @ct.kernel(k=ct.read(T, N), out=ct.write(T, U))
    def kernel(k, out):
        for block in ct.blocks({}):
            gram = ct.dot(k[block], k[block].rename({T: U}), over=N).astype(ct.float16)
            out[block] = ct.invert_triangular(gram, T, U, unit_diagonal=True)

    lowered = lower(kernel.trace(np.zeros((64, 64), np.float16), np.zeros((64, 64), np.float32)).ir)
    assert len(find(lowered, "hopper.wgmma")) == 1 + 4
    assert len(find(lowered, "hopper.stmatrix")) == 3 and not find(lowered, "hopper.write", "hopper.read")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.take(N, 8), "no place 8 among the 8 of N"),
        (lambda x: x.take(N, x), "are float32, not integers"),
        (lambda x: x.flip(K), "along K, which it lacks"),
        (lambda x: x.slice(N, 7, 0, -1), "a slice's step is -1"),
        (lambda x: x.unflatten(N, {A: 3, B: 2}), "has 8 places, and cannot be cut"),
        (lambda x: x.unflatten(N, {M: 4, B: 2}), "has the axis M already"),
        (lambda x: x.unflatten(N, (4, 2)), "not a dict by axis"),
        (lambda x: x.flatten((N, N), A), "repeat a name"),
        (lambda x: x.sort(N, "down"), "descending is 'down'"),
        (lambda x: ct.invert_triangular(x, M, N), "not square"),
    ],
)
def test_mistakes(function, message):
    @ct.kernel(x=ct.read(M, N))
    def kernel(x):
        for block in ct.blocks({M: 4}):
            function(x[block])

    with pytest.raises(ct.TileError, match=message):
        kernel(np.zeros((4, 8), np.float32))


def test_each_column_takes_from_rows_of_its_own(backend):
    @ct.kernel(x=ct.read(M, N), rows=ct.read("J", N), out=ct.write("J", N))
    def kernel(x, rows, out):
        for block in ct.blocks({}):
            out[block] = x[block].take(M, rows[block])

    x, rows = (
        np.arange(4096, dtype=np.int32).reshape(64, 64),
        np.random.default_rng(0).integers(0, 64, (8, 64), np.int32),
    )
    (out,) = results(backend, kernel, [x, rows], [rows * 0])
    assert_array_equal(out, np.take_along_axis(x, rows, 0))
