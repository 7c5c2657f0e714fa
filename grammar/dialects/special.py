"""The NumPy meanings of the pointwise ops that NumPy itself lacks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cutile.grammar.dtypes import Array


def for_each(function: Callable[..., Any]) -> Callable[..., Array]:
    """A function of Python numbers as one of arrays, whose type its result keeps."""
    return lambda *arrays: np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), arrays[0].dtype)


def fma(x: Array, y: Array, z: Array) -> Array:
    return np.asarray(x.astype(np.longdouble if x.itemsize == 8 else np.float64) * y + z, x.dtype)


def ndtri(p: Array) -> Array:
    """The quantile function of the standard normal distribution."""
    from statistics import NormalDist

    inside = (p > 0) & (p < 1)
    quantiles = for_each(NormalDist().inv_cdf)(np.where(inside, p, 0.5))
    return np.select([inside, p == 0, p == 1], [quantiles, -np.inf, np.inf], np.nan)


def erfinv(x: Array) -> Array:
    """Near 0, where `1 - x` has lost digits, a step of Newton's method brings them back."""
    size = abs(x).astype(np.float64)
    root = -ndtri(np.asarray((1 - size) / 2)) * math.sqrt(0.5)
    step = (for_each(math.erf)(np.asarray(root)) - size) * np.exp(root * root) * math.sqrt(math.pi) / 2
    return np.asarray(np.copysign(np.where(size < 0.5, root - step, root), x), x.dtype)


def lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # at a pole, or beyond the greatest float
        return math.inf


def _unsigned(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.itemsize}")


def popcount(x: Array) -> Array:
    return np.asarray(np.bitwise_count(_unsigned(x)), x.dtype)


def clz(x: Array) -> Array:
    return np.asarray(8 * x.itemsize - for_each(int.bit_length)(_unsigned(x)), x.dtype)


def bit_reverse(x: Array) -> Array:
    return for_each(lambda n: int(f"{n:0{8 * x.itemsize}b}"[::-1], 2))(_unsigned(x)).view(x.dtype)


def mulhi(x: Array, y: Array) -> Array:
    return for_each(lambda m, n: m * n >> 8 * x.itemsize)(x, y)
