"""Checks of the arrays and options that ops are given."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import cutile as ct
from cutile.common.dtypes import dtype_of
from cutile.runtime.arrays.memory import ArrayInfo

FLOATS = (ct.bfloat16, ct.float16, ct.float32, ct.float64)
FP8 = (ct.float8_e4m3fn, ct.float8_e5m2)
INDICES = (ct.int32, ct.int64)


def require_dtype(name: str, info: ArrayInfo, allowed: Sequence[ct.DType]) -> None:
    if info.dtype not in allowed:
        raise ct.TileError(f"{name} holds {info.dtype}", f"convert it to one of {', '.join(map(str, allowed))}")


def require_number(name: str, value: Any, rule: str, holds: Callable[[float], bool]) -> float:
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and not isinstance(value, bool) and holds(float(value)):
            return float(value)
    raise ct.TileError(f"{name} is {value!r}", f"pass {rule}")


def require_count(name: str, value: Any) -> int:
    require_number(name, value, "a whole number, 1 or more", lambda number: number >= 1 and number.is_integer())
    return int(value)


def require_probability(name: str, value: Any) -> float:
    return require_number(name, value, "a probability, from 0 to 1", lambda number: 0 <= number <= 1)


def require_all(found: str, rules: Mapping[str, bool]) -> None:
    """`rules` says whether each holds, by its fix."""
    for fix in (fix for fix, holds in rules.items() if not holds):
        raise ct.TileError(found, fix)


def shapes_of(**arrays: ArrayInfo | None) -> str:
    return ", ".join(f"{name} has shape {info.shape}" for name, info in arrays.items() if info)


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(own in (1, wanted) for own, wanted in pairs)


def element_type(name: str, dtype: Any) -> ct.DType:
    try:
        return dtype_of(dtype)
    except TypeError:  # it cannot be hashed
        raise ct.TileError(f"{name} is {dtype!r}", "pass an element type, such as ct.bfloat16") from None


def default_dtype(dtype: ct.DType, terms: Iterable[ct.DType] = (), activation: str | None = None) -> ct.DType:
    """The type of a product's result, where the call gives none. `terms` are the types of its bias and scales."""
    if dtype.is_float:
        return ct.bfloat16 if dtype in FP8 else dtype
    return ct.float32 if activation in ("gelu", "silu") or any(term.is_float for term in terms) else ct.int32
