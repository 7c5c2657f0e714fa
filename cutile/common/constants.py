"""Tells when two compile-time constants are the same to a trace, which `==` does not: 1, 1.0 and True are equal."""

from __future__ import annotations

import functools
import operator
import types
from typing import Any

import numpy as np

from cutile.grammar.dtypes import DType

MISSING = object()
PLAIN_TYPES = frozenset({type(None), bool, int, str, bytes, DType})

# The attributes that each kind of wrapper is made of.
WRAPPERS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
}

_MOST_ITEMS = 1024  # a larger container is known by its `id`, so that a call pays only for the items that are read


def constant_key(value: Any, depth: int = 6) -> object:
    """Equal for values that trace alike. An object known only by its `id` must be kept alive, and guarded."""
    kind = type(value)
    if kind in PLAIN_TYPES:
        return kind, value
    if kind is float or kind is complex:
        return kind, repr(value)  # tells 0.0 from -0.0, and finds NaN equal to itself
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    parts = _parts(value) if depth else None
    return id(value) if parts is None else (kind, *[constant_key(part, depth - 1) for part in parts])


def _parts(value: Any) -> Any:
    """What a value is made of, for the kinds that callers often make afresh for each call."""
    kind = type(value)
    if kind in (list, dict, tuple) and len(value) > _MOST_ITEMS:
        return None
    if kind is list or (isinstance(value, tuple) and not hasattr(value, "__dict__")):
        return value
    if kind is dict:
        return [*value, *value.values()]
    if kind is types.FunctionType and not vars(value):
        cells = [contents(cell) for cell in value.__closure__ or ()]
        return [value.__code__, id(value.__globals__), value.__defaults__, value.__kwdefaults__, *cells]
    if kind in WRAPPERS:
        return [getattr(value, name) for name in WRAPPERS[kind]]
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False) and hasattr(value, "__dict__"):
        return vars(value).values()
    return None


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def same(found: Any, before: Any) -> bool:
    """Whether two values trace alike. Methods and computed attributes are new objects at each access."""
    if type(found) is not type(before):
        return False
    if isinstance(found, types.MethodType | types.BuiltinMethodType):
        return bool(found == before)
    if type(found) is tuple and len(found) == len(before) and all(map(operator.is_, found, before)):
        return True
    return constant_key(found) == constant_key(before)
