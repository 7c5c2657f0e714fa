"""Data for tests, and their measure of error: the rounding of the result's own type."""

import ml_dtypes
import numpy as np


def random(*shape, dtype=ml_dtypes.bfloat16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def small_integers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def rounding(dtype):
    """The greatest relative error of rounding to a float type."""
    return float(ml_dtypes.finfo(dtype).eps) / 2


def assert_rounded(result, expected, slack=0.0):
    """Each element is what rounding gives of a number within `slack` of the expected one. Infinities and NaNs agree."""
    assert result.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(wide(result)[~finite], expected[~finite])
    size = np.maximum(abs(expected) + slack, float(ml_dtypes.finfo(result.dtype).smallest_normal))
    allowed = (rounding(result.dtype) * size + slack)[finite]
    ratios = abs(wide(result)[finite] - expected[finite]) / allowed
    assert (ratios <= 1).all(), f"{(~(ratios <= 1)).sum()} elements are off by up to {ratios.max()} times the allowance"
