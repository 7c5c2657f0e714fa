"""Checks of the arrays and options that ops are given."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cutile as ct
from cutile.common.dtypes import dtype_of
from cutile.runtime.arrays.memory import ArrayInfo

FLOATS = (ct.bfloat16, ct.float16, ct.float32, ct.float64)
FP8 = (ct.float8_e4m3fn, ct.float8_e5m2)


def require_dtype(name: str, info: ArrayInfo, allowed: Sequence[ct.DType]) -> None:
    if info.dtype not in allowed:
        raise ct.TileError(f"{name} holds {info.dtype}", f"convert it to one of {', '.join(map(str, allowed))}")


def require_number(name: str, value: Any, rule: str, holds: Callable[[float], bool]) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and holds(float(value)):
            return float(value)
    raise ct.TileError(f"{name} is {value!r}", f"pass {rule}")


def element_type(name: str, dtype: Any) -> ct.DType:
    try:
        return dtype_of(dtype)
    except TypeError:  # it cannot be hashed
        raise ct.TileError(f"{name} is {dtype!r}", "pass an element type, such as ct.bfloat16") from None


def default_dtype(dtype: ct.DType, bias: ct.DType | None, activation: str | None) -> ct.DType:
    """The type of a product's result, where the call gives none."""
    if dtype.is_float:
        return ct.bfloat16 if dtype in FP8 else dtype
    return ct.float32 if activation in ("gelu", "silu") or (bias and bias.is_float) else ct.int32
