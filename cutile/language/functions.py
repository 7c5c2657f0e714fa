"""Pointwise functions. Each takes tiles and Python numbers, and those on floats turn integers into float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from cutile.grammar.dtypes import F32
from cutile.language.tiles import Tile, TileLike, as_tile, pointwise, where

__all__ = ["ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "round", "sin", "tanh"]
__all__ += ["abs", "clip", "fma", "isfinite", "isinf", "isnan", "maximum", "minimum", "rsqrt", "sqrt"]
__all__ += ["gelu", "relu", "sigmoid", "silu", "softplus"]

# Below this, silu and gelu are zero in every float type. Clamping there keeps -inf × 0 out of them.
_FAR_NEGATIVE = -1024.0


def _unary(name: str) -> Callable[[TileLike], Tile]:
    def function(x: TileLike) -> Tile:
        return pointwise(name, x)

    function.__name__, function.__doc__ = name, f"`{name}` of each element."
    return function


def _rounding(name: str) -> Callable[[TileLike], Tile]:
    @functools.wraps(_unary(name))
    def function(x: TileLike) -> Tile:
        x = as_tile(x)
        return pointwise(name, x) if x.dtype.is_float else x

    return function


exp, exp2, expm1, log, log2, log1p = map(_unary, ["exp", "exp2", "expm1", "log", "log2", "log1p"])
sqrt, rsqrt, sin, cos, tanh, erf, abs = map(_unary, ["sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "abs"])
floor, ceil, round = map(_rounding, ["floor", "ceil", "round"])


def maximum(x: TileLike, y: TileLike) -> Tile:
    """The greater of each pair, or NaN if either is."""
    return pointwise("max", x, y)


def minimum(x: TileLike, y: TileLike) -> Tile:
    """The lesser of each pair, or NaN if either is."""
    return pointwise("min", x, y)


def clip(x: TileLike, low: TileLike | None = None, high: TileLike | None = None) -> Tile:
    """`x`, limited to the bounds that are given."""
    x = as_tile(x) if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def fma(x: TileLike, y: TileLike, z: TileLike) -> Tile:
    """`x * y + z`, rounded once."""
    return pointwise("fma", x, y, z)


def relu(x: TileLike) -> Tile:
    return maximum(x, 0)


def isnan(x: TileLike) -> Tile:
    return pointwise("ne", x, x)


def isinf(x: TileLike) -> Tile:
    return abs(_widened(x)) == math.inf


def isfinite(x: TileLike) -> Tile:
    return abs(_widened(x)) < math.inf


def _widened(x: TileLike) -> Tile:
    x = as_tile(x)
    return as_tile(x, x.dtype.arithmetic if x.dtype.is_float else F32)


def _rounded_once(function: Callable[[Tile], Tile]) -> Callable[[TileLike], Tile]:
    """Computes a function of a narrow float in float32, and rounds only its result."""

    @functools.wraps(function)
    def wrapper(x: TileLike) -> Tile:
        x = as_tile(x)
        result = function(_widened(x))
        return as_tile(result, x.dtype) if x.dtype.is_float else result

    return wrapper


@_rounded_once
def sigmoid(x: Tile) -> Tile:
    return 1 / (1 + exp(-x))


@_rounded_once
def silu(x: Tile) -> Tile:
    """`x * sigmoid(x)`."""
    return maximum(x, _FAR_NEGATIVE) / (1 + exp(-x))


@_rounded_once
def gelu(x: Tile) -> Tile:
    """The exact GELU: `x` times the normal distribution function of `x`."""
    return maximum(x, _FAR_NEGATIVE) * fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


@_rounded_once
def softplus(x: Tile) -> Tile:
    """`log(1 + exp(x))`."""
    return maximum(x, 0) + log1p(exp(where(x > 0, -x, x)))  # not abs, whose gradient at 0 is 0
