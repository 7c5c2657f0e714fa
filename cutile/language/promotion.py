"""Which element type an operation on mixed operands is done in."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import numpy as np

from cutile.grammar.dtypes import BOOL, DTYPES, F32, I16, I32, I64, U64, DType, Number
from cutile.grammar.errors import TileError


def as_number(value: object) -> Number | None:
    """`value` as a plain Python number, if it is any kind of number."""
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, int | np.integer):
        return int(value)
    return float(value) if isinstance(value, float | np.floating) else None


def as_flag(flag: object, what: str) -> bool:
    if as_number(flag) not in (False, True):
        raise TileError(f"{what} is {flag!r}", "give True or False, known at compile time")
    return bool(flag)


def as_dtype(dtype: object) -> DType:
    if isinstance(dtype, DType):
        return dtype
    names = ", ".join(f"ct.{known}" for known in DTYPES.values())
    raise TileError(f"{dtype!r} is not an element type", f"use one of {names}")


def fits(number: Number, dtype: DType) -> bool:
    if not dtype.is_integer:
        return dtype.is_float or isinstance(number, bool)
    return not isinstance(number, float) and dtype.limits[0] <= number <= dtype.limits[1]


def as_element(number: Number, dtype: DType) -> Number:
    """A number as the Python type that suits `dtype`, where that keeps its value."""
    if dtype is BOOL:
        return bool(number) if number in (0, 1) else number
    return int(number) if dtype.is_integer and number % 1 == 0 else number


def own_dtype(number: Number) -> DType:
    """The type of a Python number that meets no tile."""
    if isinstance(number, bool):
        return BOOL
    if isinstance(number, float):
        return F32
    return I32 if fits(number, I32) else U64 if number > I64.limits[1] else I64


def promote(a: DType, b: DType) -> DType:
    """The narrowest type that holds both, except that an integer never makes a float wider than float32.

    No integer type holds uint64 and a signed one, so they wrap in uint64.
    """
    if a is b or b is BOOL:
        return a
    if a is BOOL:
        return b
    narrow, wide = (a, b) if a.size < b.size else (b, a)
    if a.is_float != b.is_float:
        real, integer = (a, b) if a.is_float else (b, a)
        return real if real.size > integer.size or real.size >= 4 else F32
    if narrow.size < wide.size and (a.kind == b.kind or wide.kind == "int"):
        return wide
    return F32 if a.is_float else {1: I16, 2: I32, 4: I64, 8: U64}[wide.size]


def common_dtype(operands: Iterable[DType | Number]) -> DType:
    """The type for tiles of some types together with Python numbers, which count only by their kind."""
    operands = list(operands)
    dtype = functools.reduce(promote, (x for x in operands if isinstance(x, DType)), BOOL)
    weak = functools.reduce(promote, (own_dtype(x) for x in operands if not isinstance(x, DType)), BOOL)
    return weak if dtype is BOOL or (weak.is_float and not dtype.is_float) else dtype
