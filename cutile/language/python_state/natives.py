"""What is known of native code, by name. A method's name has a dot before it, and `__getitem__` is `getitem`."""

from __future__ import annotations

import enum
import operator
import re
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from cutile.language.python_state.places import MEMBERS, NATIVE_FUNCTIONS, is_library

# Native code in these packages computes its results from its arguments alone, but for the names below.
_PURE_PACKAGES = {
    *("_abc", "_bisect", "_collections", "_functools", "_heapq", "_operator", "_struct", "builtins", "cmath"),
    *("collections", "functools", "itertools", "math", "ml_dtypes", "numpy", "operator", "types", "typing"),
}
_IMPURE = {"import", "breakpoint", "datetime64", "fromfile", "frame", "input", "open", "subclasses"}

# Their Python writes reports or loads code, and what it keeps meanwhile is not the kernel's state.
_UNWATCHED_PACKAGES = {"_warnings", "bdb", "cutile", "importlib", "logging", "pdb", "warnings"}

# Objects that never change, or keep all that can in attributes.
_INERT = (
    *(int, float, complex, str, bytes, np.dtype, np.number, np.bool_, np.character, types.ModuleType, BaseException),
    *(types.SimpleNamespace, types.GenericAlias, types.UnionType, *MEMBERS),
    *(operator.attrgetter, operator.itemgetter, operator.methodcaller),
)

ON_ATTRIBUTE = {"getattr", "getattribute", "hasattr", "setattr", "delattr"}
KEYED = {"getitem", "setitem", "delitem", "contains", ".get", ".pop", ".setdefault"}
OF_ONE_MEMBER = {"contains", ".add", ".discard"}
RESETTING = {".seed", ".seek"}
_ADDING = {".add", ".append", ".appendleft", ".extend", ".extendleft", ".insert", ".put", ".put_nowait", ".write"}
_CHANGING = {
    *("setitem", "delitem", "iadd", "isub", "imul", "ior", "iand", "ixor", "count_elements", "insort_left"),
    *("insort_right", "heapify", "heappop", "heappush", "heappushpop", "heapreplace", ".clear", ".discard", ".fill"),
    *(".move_to_end", ".pop", ".popitem", ".popleft", ".remove", ".resize", ".reverse", ".rotate", ".sort", *_ADDING),
}

_NO_FURTHER_THAN_TYPE = {
    *("is", "id", "type", "isinstance", "issubclass", "abc_instancecheck", "abc_subclasscheck", "callable", "super"),
    *("SimpleNamespace", "partial"),
}
_NO_FURTHER_THAN_ITEMS = {
    *("iter", "next", "enter", "bool", "len", "new", "enumerate", "zip", "reversed", "list", "tuple", "chain"),
    *(".keys", ".values", ".items", ".copy", ".pop", ".popleft", *_ADDING),
}
_OPERATORS = {"operator", "iadd", "getitem", "setitem"}
_REFLECTIVE = {"attrgetter", "methodcaller", "getattr", "hasattr", "setattr", "vars", "dir", ".format_map"}
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")


default_factory_of = operator.attrgetter("default_factory")


class Reach(enum.IntEnum):
    """How far into its arguments native code reads."""

    TYPE = 1
    ITEMS = 2
    NESTED_ITEMS = 3
    ATTRIBUTES = 4


def name_of(function: Any) -> str:
    if type(function) not in NATIVE_FUNCTIONS and not isinstance(function, type):
        return type(function).__name__
    name = function.__name__
    is_method = receiver_of(function) is not None or hasattr(function, "__objclass__")
    return name.strip("_") if name.startswith("_") else f".{name}" if is_method else str(name)


def receiver_of(function: object) -> Any:
    receiver = getattr(function, "__self__", None)
    return None if isinstance(receiver, types.ModuleType) and type(function) is types.BuiltinFunctionType else receiver


def is_pure(thing: Any) -> bool:
    """Whether a native function or class depends on nothing but its arguments, of which a method's object is one."""
    module = str(getattr(thing, "__module__", None) or "builtins")
    is_listed = module.partition(".")[0] in _PURE_PACKAGES and not module.startswith("numpy.random")
    return is_listed and thing.__name__.strip("_") not in _IMPURE


def is_unwatched(callee: object) -> bool:
    is_function = type(callee) in (types.FunctionType, types.BuiltinFunctionType)
    return callee is breakpoint or (is_function and is_unwatched_module(callee.__module__))


def is_unwatched_module(module: object) -> bool:
    return str(module).partition(".")[0] in _UNWATCHED_PACKAGES and is_library(module)


def is_inert(kind: type) -> bool:
    is_dtype = kind.__module__ == "ml_dtypes" or (kind.__module__, kind.__name__) == ("torch", "dtype")
    return kind is object or is_dtype or issubclass(kind, _INERT)


def is_consumed(kind: type) -> bool:
    """Whether using an object changes it: an iterator, a file or a random generator."""
    return hasattr(kind, "__next__") or "random" in str(kind.__module__) or kind.__name__ == "Generator"


def changes_first(name: str) -> bool:
    return name in _CHANGING or name.endswith(("_", "update"))  # the first as in PyTorch


def reach(name: str, arguments: Sequence[Any]) -> Reach:
    if name in _NO_FURTHER_THAN_TYPE:
        return Reach.TYPE
    has_array = any(issubclass(type(each), np.ndarray | np.generic) for each in arguments)
    copies_dict = name == "dict" and all(issubclass(type(each), dict) for each in arguments[:1])
    if name in _NO_FURTHER_THAN_ITEMS or copies_dict or (name in _OPERATORS and not has_array):
        return Reach.ITEMS
    formats_attribute = name == ".format" and _FIELD_WITH_ATTRIBUTE.search(str(arguments[0]))
    if formats_attribute or not _REFLECTIVE.isdisjoint([name, *map(name_of, filter(callable, arguments))]):
        return Reach.ATTRIBUTES
    return Reach.NESTED_ITEMS
