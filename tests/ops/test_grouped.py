"""`ops.grouped_matmul` against float64."""

import ml_dtypes
import numpy as np
import pytest

import cutile as ct
from tests.support.yardstick import assert_rounded, random, wide


def check(backend, counts, k, n, dtype=ml_dtypes.bfloat16, transposed=True, accuracy=2**-19):
    """Rows past the last end, and the weights of empty groups, are NaN."""
    ends, groups = np.cumsum(counts, dtype=np.int32), np.repeat(np.arange(len(counts)), counts)
    a = random(len(groups) + 3, k, dtype=dtype)
    b = random(len(counts), n, k, dtype=dtype).swapaxes(1, 2) if transposed else random(len(counts), k, n, dtype=dtype)
    a[len(groups) :], b[np.equal(counts, 0)] = np.nan, np.nan
    out = backend.numpy(ct.ops.grouped_matmul(*map(backend.array, (a, b, ends))))
    assert out.shape == (len(a), n)
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        left, right = wide(a[rows]), wide(b[group])
        assert_rounded(out[rows], left @ right, accuracy * (abs(left) @ abs(right)))


@pytest.mark.parametrize(
    "counts", [[0, 300, 1, 0, 129, 128], [40, 0, 70, 3], [3, 0, 0, 40, 1] * 9, [0, 0]], ids=lambda x: str(sum(x))
)
def test_uneven_and_empty_groups(backend, counts):
    check(backend, counts, 200, 264)


def test_weights_that_are_contiguous_along_n(backend):
    check(backend, [200, 0, 77], 72, 136, np.float16, transposed=False)


def test_float32_of_odd_sizes(backend):
    check(backend, [65, 2], 33, 17, np.float32)


def test_fp8(backend):
    check(backend, [100, 150], 256, 128, ml_dtypes.float8_e4m3fn, accuracy=2**-11)


@pytest.mark.parametrize(("counts", "k", "n"), [([2, 1], 0, 4), ([2, 1], 4, 0)])
def test_empty_axes(backend, counts, k, n):
    check(backend, counts, k, n)


@pytest.mark.parametrize(
    ("b", "ends", "message"),
    [
        (random(2, 8, 4), np.int32([0, 2, 5]), "no leading 0"),
        (random(8, 4), np.int32([5]), "groups, K, N"),
        (random(2, 8, 4), np.float32([2, 5]), "ends holds float32"),
        (random(2, 8, 4, dtype=np.float16), np.int32([2, 5]), "b holds float16"),
    ],
)
def test_refusals(b, ends, message):
    with pytest.raises(ct.TileError, match=message):
        ct.ops.grouped_matmul(random(5, 8), b, ends)
