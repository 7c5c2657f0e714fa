"""What the examples share. Each runs in the simulator, or on the GPU when it is given `--gpu`."""

import sys

import ml_dtypes
import numpy as np

import cutile as ct

bfloat16 = ml_dtypes.bfloat16


def random(*shape, dtype=bfloat16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def exact(*arrays):
    return [array.astype(np.float64) for array in arrays]


def place(*arrays):
    """The arrays where the kernels are to run."""
    return [ct.to_device(array) if "--gpu" in sys.argv else array for array in arrays]


def fetch(array):
    return array.numpy() if isinstance(array, ct.DeviceArray) else array


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def check(name, result, expected, roundings=1):
    """Requires an error within so many roundings, to the result's type, of the largest element. Integers are exact."""
    result = fetch(result)
    rounding = 0 if result.dtype.kind == "i" else float(ml_dtypes.finfo(result.dtype).eps) / 2
    error, allowed = np.abs(result.astype(np.float64) - expected).max(), roundings * rounding * np.abs(expected).max()
    assert result.shape == expected.shape and error <= allowed, f"{name} is off by {error}, and {allowed} is allowed"
    print(f"{name}: ok, {result.shape} of {result.dtype} within {error:.2g} of float64")
