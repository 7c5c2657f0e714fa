"""An array that an op allocates holds no earlier data. Here each one starts as NaNs."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import cutile as ct
from cutile.ops import _plans
from tests.ops.running import run
from tests.support.yardstick import random, small_integers

G, M = ct.axes("G M")

ROWS = 300
ENDS = {
    "short": [10, 150],
    "on a tile's edge": [64, 128],
    "none": [],
    "all empty": [0, 0],
    "negative": [-7, -1],
    "past the rows": [20, 2**31 - 1],
    "one row left": [ROWS - 1],
    "256 groups": list(range(256)),
}
DECREASING = [[250, 40], [290, 0, 130, 20, 200], [300, 0], [5, 299, 70, 280, 3, 64, 63]]


@pytest.fixture
def backend(backend, monkeypatch):
    def dirty(shape, dtype, *device):
        return backend.array(np.full(shape, np.nan, dtype.numpy))

    monkeypatch.setattr(_plans, "device", SimpleNamespace(empty=dirty))
    monkeypatch.setattr(_plans, "empty_like", lambda like, shape, dtype: dirty(shape, dtype))
    return backend


def call(backend, op, *arrays, **options):
    results = run(backend, op, *arrays, **options)
    return [x.astype(np.float32) for x in (results if isinstance(results, tuple) else [results])]


def last_end(ends):
    return min(max(ends[-1], 0), ROWS) if ends else 0


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_grouped_rows_past_the_last_end_are_zero(backend, dtype):
    for ends in [*ENDS.values(), *DECREASING]:
        a, b, last = small_integers(ROWS, 24, dtype=dtype), small_integers(24, 40, dtype=dtype), last_end(ends)
        expected = np.pad(a[:last].astype(np.float32) @ b.astype(np.float32), [(0, ROWS - last), (0, 0)])
        a[last:] = np.nan
        (out,) = call(backend, ct.ops.grouped_matmul, a, b[None].repeat(len(ends), 0), np.int32(ends))
        assert_array_equal(out, expected, str(ends))


@pytest.mark.parametrize(("dtype", "options"), [(bfloat16, {"causal": True}), (np.float32, {"window": 9})])
def test_ragged_attention_past_the_last_end_is_zero(backend, dtype, options):
    for ends in [*ENDS.values(), *DECREASING]:
        q, last, given = random(ROWS, 2, 32, dtype=dtype), last_end(ends), np.int32(ends)
        q[max([0, *ends]) :] = np.nan
        out, lse = call(backend, ct.ops.attention, q, q, q, q_ends=given, k_ends=given, return_lse=True, **options)
        assert not out[last:].any() and not lse[last:].any(), ends
        assert np.isfinite(out).all() and not np.isnan(lse).any(), ends
        assert ends in DECREASING or out[:last].any(2).all(), ends


def test_ops_with_nothing_to_add_up_give_zeros(backend):
    def empty(*shape):
        return random(*shape, dtype=np.float16)

    weight = ct.ops.quantize(empty(0, 40))
    table, lengths = np.zeros((3, 2), np.int32), np.int32([0, -1, 0])
    for op, arrays in [
        (ct.ops.matmul, [empty(2, 70, 0), empty(0, 40)]),
        (ct.ops.gated_matmul, [empty(70, 0), empty(0, 40), empty(0, 40)]),
        (ct.ops.quantized_matmul, [empty(70, 0), weight.to_device() if backend.name == "gpu" else weight]),
        (ct.ops.grouped_matmul, [empty(70, 0), empty(2, 0, 40), np.int32([3, 9])]),
        (ct.ops.conv2d, [empty(2, 5, 5, 0), empty(8, 3, 3, 0)]),
        (ct.ops.attention, [empty(1, 2, 70, 32), empty(1, 2, 0, 32), empty(1, 2, 0, 32)]),
        (ct.ops.paged_attention, [empty(3, 2, 32), empty(2, 16, 2, 32), empty(2, 16, 2, 32), table, lengths]),
        (ct.ops.paged_attention, [empty(3, 2, 32), empty(0, 16, 2, 32), empty(0, 16, 2, 32), table[:, :0], lengths]),
    ]:
        (out,) = call(backend, op, *arrays)
        assert out.size and not out.any(), op.__name__


def test_the_rest_of_the_runs_is_one_more_group(backend):
    @ct.kernel(ends=ct.read(G), groups=ct.accumulate(M))
    def number(ends, groups):
        for block in ct.blocks({M: 4}, runs={M: ends}, rest=True):
            groups[block] += block.start(G) + 1 + 10 * ends[block]

    for ends, expected in [([2, 2, 7], [21] * 2 + [73] * 5 + [4] * 6), ([], [1] * 13), ([13], [131] * 13)]:
        number(backend.array(np.int32(ends)), groups := backend.array(np.zeros(13, np.int32)))
        assert backend.numpy(groups).tolist() == expected
        assert number.check(np.int32(ends), np.zeros(13, np.int32)).errors == {"groups": 0}


def test_a_rest_needs_runs():
    @ct.kernel(x=ct.write(M))
    def fill(x):
        for block in ct.blocks({M: 4}, rest=True):
            x[block] = 0

    with pytest.raises(ct.TileError, match="only a level over runs has a rest"):
        fill(np.zeros(4))
