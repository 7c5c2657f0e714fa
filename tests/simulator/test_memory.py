"""The simulator's loads and stores: overhang, projections, routes, ranges, runs and accumulation."""

import numpy as np
import pytest

from cutile.grammar.dtypes import DTYPES
from tests.support.handwritten import X_AND_Y, kernel_text, run

pytestmark = pytest.mark.filterwarnings("error")
COPY = "t = tile.load (x, block); tile.store (y, block, t)"
ONE = "one = tile.full [value: 1] : f32;"

# A tile size of 1 drops the axis from values, which takes other paths than a wider tile.
each_tile_size = pytest.mark.parametrize("tile", [1, 4])


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)


def test_a_load_is_zero_outside_the_array():
    ops = "t = tile.load (x, block); whole = tile.rename (t) [axes: {M: R}]; tile.store (y, block, whole)"
    arguments = "x: tile.tensor<f32, [M]>, y: tile.tensor<f32, [R], access: write>"
    y = np.full(4, 9, np.float32)
    run(kernel_text(ops, arguments, axes="M: tile.axis<extent: 3>, R: tile.axis<extent: 4>"), counting(3), y, M=3, R=4)
    assert y.tolist() == [1, 2, 3, 0]


@each_tile_size
@pytest.mark.parametrize(
    ("projection", "expected"),
    [
        ("{M: 1}, divisor: 4", [1, 1, 1, 1, 2, 2]),
        ("{M: 2}, offset: -3, divisor: 4", [0, 0, 1, 1, 2, 2]),
        ("{M: -1}, offset: 4", [5, 4, 3, 2, 1, 0]),
        ("{M: 2}", [1, 3, 5, 0, 0, 0]),
        ("{}, offset: 2", [3] * 6),
    ],
)
def test_projections_floor_and_are_zero_outside(projection, expected, tile):
    y = np.full(6, 9, np.float32)
    run(kernel_text(COPY, X_AND_Y.replace("[M]>", f"[tile.map<{projection}>]>"), f"M: {tile}"), counting(5), y, M=6)
    assert y.tolist() == expected


def test_an_overlapping_projection_is_a_padded_window():
    arguments = "x: tile.tensor<f32, [tile.map<{M: 2, R: 1}, offset: -1>]>, y: tile.tensor<f32, [R, M], access: write>"
    y = np.full((3, 3), 9, np.float32)
    run(kernel_text(COPY, arguments, "M: 2", "R: tile.axis<extent: 3>"), counting(5), y, M=3, R=3)
    assert y.T.tolist() == [[0, 1, 2], [2, 3, 4], [4, 5, 0]]


@each_tile_size
def test_a_store_through_a_split_stops_at_each_axis_and_at_the_array(tile):
    arguments = "x: tile.tensor<f32, [M, I]>, y: tile.tensor<f32, [tile.map<{M: 3, I: 1}>], access: write>"
    text = kernel_text(COPY, arguments, f"M: {tile}", "I: tile.axis<extent: 2>")
    for length in (4, 9):
        y = np.full(length, 9, np.float32)
        run(text, counting(2, 2), y, M=2, I=2)
        assert y.tolist() == [1, 2, 9, 3, 4, 9, 9, 9, 9][:length]


@each_tile_size
@pytest.mark.parametrize("dim", ["V", "tile.map<{V: 4}, divisor: 4>"])
def test_a_gather_is_zero_out_of_range(tile, dim):
    ops = "i = tile.load (rows, block); sent = tile.route (block, i) [axis: V]; t = tile.load (x, sent);"
    arguments = (
        f"rows: tile.tensor<i64, [M]>, x: tile.tensor<f32, [{dim}, D]>, y: tile.tensor<f32, [M, D], access: write>"
    )
    text = kernel_text(ops + "tile.store (y, block, t)", arguments, f"M: {tile}", "D: tile.axis<extent: 2>")
    y = np.full((5, 2), 9, np.float32)
    run(text, np.array([2, -1, 0, 3, 2**62]), counting(3, 2), y, M=5, V=3, D=2)
    assert y.tolist() == [[5, 6], [0, 0], [1, 2], [0, 0], [0, 0]]


@each_tile_size
@pytest.mark.parametrize(
    ("access", "dtype", "rows", "expected"),
    [
        ("write", "f32", [2, -1, 0, 3], [3, 10, 1]),
        *[("accumulate", dtype, [2, 2, -1, 2], [10, 10, 17]) for dtype in ("f32", "bf16", "i32")],
    ],
)
def test_a_scatter_skips_what_is_out_of_range(access, dtype, rows, expected, tile):
    ops = "i = tile.load (rows, block); sent = tile.route (block, i) [axis: V]; t = tile.load (x, block);"
    arguments = f"rows: tile.tensor<i32, [M]>, x: tile.tensor<f32, [M]>, y: tile.tensor<{dtype}, [V], access: {access}>"
    y = np.full(3, 10, DTYPES[dtype].numpy)
    run(kernel_text(ops + "tile.store (y, sent, t)", arguments, f"M: {tile}"), np.int32(rows), counting(4), y, M=4, V=3)
    assert y.tolist() == expected


@each_tile_size
@pytest.mark.parametrize(("start", "stop"), [(1, 6), (-5, 2), (5, 99), (4, 2), (2**40, 2**41)])
@pytest.mark.parametrize("walked", [False, True])
def test_a_range_bounds_a_store(start, stop, walked, tile):
    ops = "part = tile.range (block, start, stop) [axis: M];"
    copy = COPY.replace("block", "step" if walked else "part")
    ops += f"tile.walk (part) [tiles: {{M: 3}}] {{ ^step(step): {copy} }}" if walked else copy
    x, y = counting(7), np.zeros(7, np.float32)
    run(kernel_text(ops, X_AND_Y + ", start: i64, stop: i64", f"M: {tile}"), x, y, start, stop, M=7)
    assert y.tolist() == [value if start <= index < stop else 0 for index, value in enumerate(x)]


def test_a_load_past_its_window_holds_the_arrays_data():
    ops = """one = tile.full [value: 1] : i32; two = math.add (one, one);
        part = tile.range (block, one, two) [axis: M]; t = tile.load (x, part); tile.store (y, block, t)"""
    y = np.full(4, 9, np.float32)
    run(kernel_text(ops), counting(4), y, M=4)
    assert y.tolist() == [2, 3, 4, 0]


@pytest.mark.parametrize(("ends", "sums"), [([2, 2, 7, 10], [10, 0, 200, 240]), ([-1, 3, 99, 5], [0, 30, 420, 0])])
def test_a_level_over_runs(ends, sums):
    ops = """t = tile.load (x, block); count = tile.valid (block) [axis: M]; masked = tile.mask (t, count) [axis: M];
        total = tile.reduce (masked) [over: M, by: add]; tile.store (y, block, total)"""
    arguments = "ends: tile.tensor<i32, [G]>, x: tile.tensor<f32, [M]>, y: tile.tensor<f32, [G], access: accumulate>"
    y = np.zeros(4, np.float32)
    run(kernel_text(ops, arguments, ends="ends", runs="M"), np.int32(ends), 10 * (counting(10) - 1), y, G=4, M=10)
    assert y.tolist() == sums


def test_an_empty_axis_taken_whole_loads_zeros_and_stores_nothing():
    ops = """t = tile.load (x, block); tile.store (x, block, t);
        total = tile.reduce (t) [over: N, by: add]; tile.store (y, block, total)"""
    arguments = "x: tile.tensor<f32, [M, N], access: update>, y: tile.tensor<f32, [M], access: write>"
    y = np.ones(3, np.float32)
    run(kernel_text(ops, arguments, axes="N: tile.axis<extent: 0>"), np.empty((3, 0), np.float32), y, M=3, N=0)
    assert y.tolist() == [0, 0, 0]


def test_an_empty_axis_means_no_tiles_however_long_the_others():
    y = np.ones(1, np.float32)
    axes = "N: tile.axis<extent: 0>, L: tile.axis<size: huge>"
    arguments = "y: tile.tensor<f32, [M], access: accumulate>"
    run(kernel_text(ONE + "tile.store (y, block, one)", arguments, "M: 1, L: 1, N: 1", axes), y, M=1, L=2**50, N=0)
    assert y.tolist() == [1]


def test_a_loaded_tile_keeps_its_value_when_the_array_changes():
    ops = (
        ONE
        + "t = tile.load (x, block); tile.store (y, block, one); sum = math.add (t, one); tile.store (y, block, sum)"
    )
    both = counting(4)
    run(kernel_text(ops), both, both, M=4)
    assert both.tolist() == [2, 3, 4, 5]
