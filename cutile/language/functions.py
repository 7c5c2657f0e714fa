"""Pointwise functions. Each takes tiles and Python numbers, and those on floats turn integers into float32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from cutile.grammar.dtypes import DTYPES, F32, I32, U32
from cutile.grammar.errors import TileError
from cutile.language.tiles import Tile, TileLike, as_tile, dtype_for, operand, pointwise, where

__all__ = ["ceil", "cos", "erf", "exp", "exp2", "expm1", "floor", "log", "log1p", "log2", "round", "sin", "tanh"]
__all__ += ["abs", "clip", "fma", "isfinite", "isinf", "isnan", "maximum", "minimum", "rsqrt", "sqrt"]
__all__ += ["gelu", "relu", "sigmoid", "silu", "softplus"]
__all__ += ["acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cosh", "hypot", "sinh", "tan"]
__all__ += ["cbrt", "copysign", "erfc", "erfinv", "fmod", "lgamma", "log10", "ndtri", "pow", "sign", "signbit", "trunc"]
__all__ += ["bit_reverse", "cdiv", "clz", "mulhi", "popcount"]

# Below this, silu and gelu are zero in every float type. Clamping there keeps -inf × 0 out of them.
_FAR_NEGATIVE = -1024.0


def _unary(name: str) -> Callable[[TileLike], Tile]:
    def function(x: TileLike) -> Tile:
        return pointwise(name, x)

    function.__name__, function.__qualname__, function.__doc__ = name, name, f"`{name}` of each element."
    return function


def _rounding(name: str) -> Callable[[TileLike], Tile]:
    @functools.wraps(_unary(name))
    def function(x: TileLike) -> Tile:
        x = as_tile(x)
        return pointwise(name, x) if x.dtype.is_float else x

    return function


exp, exp2, expm1, log, log2, log1p = map(_unary, ["exp", "exp2", "expm1", "log", "log2", "log1p"])
sqrt, rsqrt, sin, cos, tanh, erf, abs = map(_unary, ["sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "abs"])
tan, asin, acos, atan, sinh, cosh = map(_unary, ["tan", "asin", "acos", "atan", "sinh", "cosh"])
asinh, acosh, atanh, log10, cbrt = map(_unary, ["asinh", "acosh", "atanh", "log10", "cbrt"])
erfc, erfinv, ndtri, lgamma = map(_unary, ["erfc", "erfinv", "ndtri", "lgamma"])
floor, ceil, round, trunc = map(_rounding, ["floor", "ceil", "round", "trunc"])


def atan2(y: TileLike, x: TileLike) -> Tile:
    """The angle of the point (x, y), from -π to π."""
    return pointwise("atan2", y, x)


def hypot(x: TileLike, y: TileLike) -> Tile:
    """`sqrt(x * x + y * y)`, with no overflow on the way."""
    return pointwise("hypot", x, y)


def copysign(x: TileLike, y: TileLike) -> Tile:
    """The size of `x` with the sign of `y`."""
    return pointwise("copysign", x, y)


def pow(x: TileLike, y: TileLike) -> Tile:
    return x**y if isinstance(y, Tile) else as_tile(x) ** y


def fmod(x: TileLike, y: TileLike) -> Tile:
    """The remainder that has the sign of `x`, as in C."""
    if dtype_for([x, y]).is_float:
        return pointwise("fmod", x, y)
    x, rest = as_tile(x, dtype_for([x, y])), pointwise("mod", x, y)
    return where((rest != 0) & ((rest < 0) != (x < 0)), rest - y, rest)


def cdiv(x: TileLike, y: TileLike) -> TileLike:
    """The quotient, rounded up. Of two Python numbers it is a Python number."""
    x, y = operand(x), operand(y)
    return x // y + (x % y != 0)


def sign(x: TileLike) -> Tile:
    """-1, 0 or 1 in the type of `x`, or NaN."""
    x = as_tile(x)
    return where(x > 0, 1, where(x < 0, -1, x) if x.dtype.kind in ("int", "float") else x)


def signbit(x: TileLike) -> Tile:
    """Whether `x` is negative, or is -0.0."""
    x = as_tile(x)
    return (x.bitcast(DTYPES[f"i{8 * x.dtype.size}"]) if x.dtype.is_float else x) < 0


def _bits(name: str, x: TileLike) -> tuple[Tile, int]:
    """An op on the bits of an integer, done in 32 bits or more, and how many zeros were put before those for it."""
    x = as_tile(x)
    if not x.dtype.is_integer:
        raise TileError(f"{name} takes integers, not {x.dtype}", "use astype or bitcast first")
    wide = as_tile(x.bitcast(DTYPES[f"u{8 * x.dtype.size}"]), U32) if x.dtype.size < 4 else x
    return pointwise(name, wide), 8 * (wide.dtype.size - x.dtype.size)


def popcount(x: TileLike) -> Tile:
    """How many bits are set, as an int32."""
    return as_tile(_bits("popcount", x)[0], I32)


def clz(x: TileLike) -> Tile:
    """How many zeros lie above the highest set bit, as an int32."""
    zeros, added = _bits("clz", x)
    return as_tile(zeros, I32) - added


def bit_reverse(x: TileLike) -> Tile:
    bits, added = _bits("bit_reverse", x)
    return as_tile(bits >> added, as_tile(x).dtype)


def mulhi(x: TileLike, y: TileLike) -> Tile:
    """The high half of the whole product of two integers, of which `x * y` is the low half."""
    dtype = dtype_for([x, y])
    if dtype.is_integer and dtype.size < 4:
        return as_tile(as_tile(as_tile(x, dtype), I32) * y >> 8 * dtype.size, dtype)
    return pointwise("mulhi", x, y)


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
