"""Specs, levels, walks, runs, gathers, scatters and fused axes."""

# ruff: noqa: B023 (a function under ct.when runs at once)

import math

import numpy as np
import pytest

import cutile as ct
from cutile.grammar.types import Projection

B, C, G, H, K, M, N, Q, S, V, W = ct.axes("B C G H K M N Q S V W")


def normal(*shape):
    return np.random.default_rng(math.prod(shape)).standard_normal(shape).astype(np.float32)


def test_projections():
    spec = ct.read(M, H // 4, 32 * K + N, 2 * M + N - 1, (3 * M + 1) // 2 + N, 0, 1 * K + 0, delivery="sync")
    assert spec.dims == (
        "M",
        Projection((("H", 1),), 0, 4),
        Projection((("K", 32), ("N", 1))),
        Projection((("M", 2), ("N", 1)), -1),
        Projection((("M", 3), ("N", 2)), 1, 2),
        Projection(()),
        "K",
    )
    assert spec.axes == ("M", "H", "K", "N")
    assert spec.tensor_type(ct.int8).delivery == "sync"
    assert len({ct.read(M, H // 2), ct.read(M, H // 2), ct.write(M, H // 2)}) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: M * N,
        lambda: M % 2,
        lambda: M / 2,
        lambda: M // 0,
        lambda: 2 * (M // 2),
        lambda: M // 2 + N // 2,
        lambda: ct.read(1.5),
        lambda: ct.read(ct.fuse(M, N)),
        lambda: ct.read(M, delivery="post"),
        lambda: ct.axes("M M"),
        lambda: ct.axes("M;"),
        lambda: ct.zeros({M: 2}),
    ],
)
def test_mistakes_outside_a_kernel(make):
    with pytest.raises(ct.TileError):
        make()


@pytest.mark.parametrize("width", [0, 1, 7])
def test_a_whole_axis_needs_no_mask_unless_it_is_empty(width):
    @ct.kernel(x=ct.read(M, N), bias=ct.read(N), out=ct.write(M))
    def kernel(x, bias, out):
        for block in ct.blocks({M: 4}):
            out[block] = (x[block] + bias[...] + 1).sum(N)

    x, bias, out = normal(6, width), normal(width), normal(6)
    kernel(x, bias, out)
    np.testing.assert_allclose(out, (x + bias + 1).sum(1), atol=1e-5)
    assert ("tile.mask" in str(kernel.trace(x, bias, out))) == (width == 0)


@ct.kernel(x=ct.read(M, N), out=ct.write(M))
def ranged_sum(x, out, start, stop):
    for block in ct.blocks({M: 4}):
        lanes = ct.zeros(block.shape(M) | {N: 4})
        for outer in block.walk({N: 6}, start=start, stop=stop):
            for step in outer.walk({N: 4}):
                lanes += x[step] + 1
        out[block] = lanes.sum(N)


@pytest.mark.parametrize(("start", "stop"), [(0, 99), (3, 14), (-5, 2), (9, 4)])
def test_carried_lanes_keep_their_contents_where_a_step_overhangs(backend, start, stop):
    x, out = normal(5, 17), backend.array(normal(5))
    ranged_sum(backend.array(x), out, start, stop)
    np.testing.assert_allclose(backend.numpy(out), (x + 1)[:, max(start, 0) : stop].sum(1), atol=1e-5)


def test_a_walk_over_two_axes_takes_bounds_by_axis():
    @ct.kernel(out=ct.write(M, N))
    def kernel(out):
        for block in ct.blocks({}):
            order = 1
            for step in block.walk({M: 2, N: 2}, start={N: 1}, stop={M: ct.extent(M) - 1}):
                out[step] = order * 100 + step.end(M) * 10 + step.start(N)
                order += 1

    out = np.zeros((4, 4), np.int32)
    kernel(out)
    assert out.tolist() == [[0, 121, 121, 223], [0, 121, 121, 223], [0, 331, 331, 433], [0, 0, 0, 0]]


def test_runs(backend):
    @ct.kernel(x=ct.read(M), ends=ct.read(G), sums=ct.accumulate(G))
    def kernel(x, ends, sums):
        for block in ct.blocks({M: 4}, runs={M: ends}):
            sums[block] += x[block].sum(M)

    sums = backend.array(np.zeros(4, "f"))
    kernel(backend.array(10 * np.arange(10, dtype="f")), backend.array(np.array([2, 2, 7, 10], np.int32)), sums)
    assert backend.numpy(sums).tolist() == [10, 0, 200, 240]


def test_ragged_keys_beside_ragged_queries():
    @ct.kernel(q=ct.read(Q), k=ct.read(S), q_ends=ct.read(G), k_ends=ct.read(G), out=ct.write(Q))
    def kernel(q, k, q_ends, k_ends, out):
        for block in ct.blocks({Q: 2}, runs={Q: q_ends}):
            total = ct.zeros(block.shape(Q))
            for step in block.run(S, k_ends).walk({S: 2}):
                total += ct.dot(q[step] + ct.zeros(step.shape(S)), k[step], over=S)
            out[block] = total

    out, k = np.zeros(5, "f"), np.array([1, 2, 4, 8, 16, math.nan], "f")
    kernel(np.arange(1, 6, dtype="f"), k, np.array([3, 4, 5], np.int32), np.array([3, 3, 5], np.int64), out)
    assert out.tolist() == [7, 14, 21, 0, 120]


def test_gather_gives_zero_out_of_range_and_inherits_overhang():
    @ct.kernel(table=ct.read(V, C), ids=ct.read(M), rows=ct.write(M, C), total=ct.accumulate(C))
    def kernel(table, ids, rows, total):
        for block in ct.blocks({M: 4}):
            rows[block] = found = table[block.at({V: ids[block]})]
            total[block] -= found.sum(M)

    table, rows, total = normal(3, 2), normal(5, 2), np.zeros(2, "f")
    kernel(table, np.array([2, -1, 0, 3, 1], np.int32), rows, total)
    np.testing.assert_array_equal(rows, table[[2, 0, 0, 0, 1]] * [[1], [0], [1], [0], [1]])
    np.testing.assert_allclose(total, -table.sum(0), atol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32])
def test_scatter_skips_what_overhangs(dtype):
    @ct.kernel(ids=ct.read(M), last=ct.write(V), counts=ct.accumulate(V), shifted=ct.accumulate(V + 1))
    def kernel(ids, last, counts, shifted):
        for block in ct.blocks({M: 4}):
            there = block.at({V: ids[block]})
            last[there] = block.index(M) + 1
            counts[there] += 1
            shifted[there] += 1

    last, counts, shifted = np.zeros((3, 4), np.int32)
    kernel(np.array([3, 9, 1, 9, 9], dtype), last, counts, shifted)
    assert (last.tolist(), counts.tolist(), shifted.tolist()) == ([0, 3, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0])


@pytest.mark.parametrize("batch", [0, 2])
def test_convolution_over_fused_axes(backend, batch):
    pixels, taps = ct.fuse(B, H, W), ct.fuse(Q, S, C)

    @ct.kernel(x=ct.read(B, H + Q - 1, W + S - 1, C), w=ct.read(N, Q, S, C), out=ct.write(B, H, W, N))
    def kernel(x, w, out):
        for block in ct.blocks({pixels: 16, N: 4}):
            acc = ct.zeros(block.shape(pixels, N))
            for step in block.walk({taps: 8}):
                acc += ct.dot(x[step], w[step], over=taps)
            out[block] = acc + block.index(H)

    x, w, out = normal(batch, 4, 5, 3), normal(6, 3, 3, 3), backend.array(normal(batch, 4, 5, 6))
    kernel(backend.array(x), backend.array(w), out)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    expected = np.einsum("bhwcqs,nqsc->bhwn", windows, w) + np.arange(4)[:, None, None]
    np.testing.assert_allclose(backend.numpy(out), expected, atol=1e-5)


def test_scatter_through_a_shifted_projection_is_refused():
    @ct.kernel(ids=ct.read(M), out=ct.write(V + 1))
    def kernel(ids, out):
        for block in ct.blocks({M: 4}):
            out[block.at({V: ids[block]})] = 1

    with pytest.raises(ct.TileError, match="cannot skip them"):
        kernel(np.zeros(3, np.int32), normal(4), V=3)


def test_a_split_dimension_is_stored_only_where_it_cannot_overlap():
    @ct.kernel(x=ct.read(K, N), out=ct.write(3 * K + N))
    def kernel(x, out):
        for block in ct.blocks({K: 2, N: 2}):
            out[block] = x[block]

    x, out = normal(5, 3), normal(15)
    kernel(x, out)
    np.testing.assert_array_equal(out, x.ravel())
    with pytest.raises(ct.TileError, match="several places to one"):
        kernel(normal(5, 4), out)


def test_update_branch_and_print(capsys):
    @ct.kernel(x=ct.update(M))
    def kernel(x):
        for block in ct.blocks({M: 2}):

            @ct.when(block.start(M) > 0)
            def _():
                x[block] += 1
                ct.print("end", block.end(M))

    x = np.zeros(3, "f")
    kernel(x)
    assert x.tolist() == [0, 0, 1]
    assert capsys.readouterr().out == "end = 3\n"


def store(target, region, value):
    target[region] = value


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda block, x, row, sums: store(row, block, 1), "race: row lacks N"),
        (lambda block, x, row, sums: store(sums, block, 1), "can only be added to"),
        (lambda block, x, row, sums: ct.maximum(sums[block], 1), "can only be added to"),
        (lambda block, x, row, sums: store(x, block, 1), "x is a read operand"),
        (lambda block, x, row, sums: row[block], "cannot be read"),
        (lambda block, x, row, sums: x[0, 1], "not by a region"),
        (lambda block, x, row, sums: x[...], "not by a region"),
        (lambda block, x, row, sums: block.walk({K: 4}), "no operand has the axis K"),
        (lambda block, x, row, sums: block.walk({M: ct.extent(M)}), "known at compile time"),
        (lambda block, x, row, sums: block.walk({M: 2, N: 2}, stop=1), "bounds by axis"),
        (lambda block, x, row, sums: block.walk({M: 2}, stop=1.5), "not an integer scalar"),
        (lambda block, x, row, sums: block.within(ct.fuse(M, N)), "tile either a fused axis or its members"),
        (lambda block, x, row, sums: block.at({M: 0.5}), "not an integer"),
        (lambda block, x, row, sums: block.run(M, x), "integers over one axis"),
    ],
)
def test_mistakes(mistake, message):
    @ct.kernel(x=ct.read(M, N), row=ct.write(M), sums=ct.accumulate(M))
    def kernel(x, row, sums):
        for block in ct.blocks({M: 4, N: 4}):
            mistake(block, x, row, sums)

    with pytest.raises(ct.TileError, match=message) as caught:
        kernel(normal(8, 8), normal(8), normal(8))
    assert caught.value.location.file == __file__


def test_a_bool_prints_as_a_word(backend, capfd):
    @ct.kernel(x=ct.read(M), out=ct.write(M))
    def kernel(x, out):
        for block in ct.blocks({M: 2}):
            ct.print("positive", x[block] > 0)
            out[block] = x[block]

    x, out = (backend.array(np.float32([1, -1])) for _ in range(2))
    kernel(x, out)
    backend.numpy(out)
    assert sorted(capfd.readouterr().out.splitlines()) == ["positive[M=0] = True", "positive[M=1] = False"]
