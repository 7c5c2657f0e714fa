"""The places where Python keeps values, and the kinds of object that have them. Nothing here runs a user's code."""

from __future__ import annotations

import builtins
import collections
import contextvars
import ctypes
import functools
import gc
import os
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from cutile.common.constants import MISSING, PLAIN_TYPES
from cutile.language.context import OUR_MODULES
from cutile.language.python_state.bytecode import slots

NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.ClassMethodDescriptorType, np.ufunc, type(np.sum)),
)
ATOMS = PLAIN_TYPES | {float, complex, range, types.EllipsisType, types.NotImplementedType, types.CodeType}
MEMBERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
SEQUENCES = (list, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
CONTAINERS = (*SEQUENCES, *MAPPINGS, set)

# Objects that have no state but the others that they refer to.
WRAPPERS: tuple[type, ...] = (
    *(functools.partial, types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(staticmethod, classmethod, property, slice, type({}.keys()), type({}.values()), type({}.items())),
)

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Place(NamedTuple):
    """Somewhere in `owner` that holds a value, or `MISSING`. `label` is how the user would write it.

    `quick` may give an expression that is faster than `get`, as a format string and the objects to put in it.
    """

    label: str
    owner: Any
    key: Hashable
    get: Callable[[], Any]
    set: Callable[[Any], object] = lambda value: None
    quick: tuple[Any, ...] = ()

    @property
    def identity(self) -> tuple[int, Hashable]:
        return id(self.owner), self.key

    @property
    def name(self) -> str:
        """The label as the name of an IR value."""
        return "_".join("".join(c if c.isascii() and c.isalnum() else " " for c in self.label).split())

    def put(self, value: object) -> None:
        if self.get() is not value:
            self.set(value)


def item(container: Any, key: Any, label: str) -> Place:
    """An item of a dict, a list, a deque or a set, as it is stored, whatever a subclass makes of it."""
    base = native_base(type(container))
    if base is builtins.set:
        has = functools.partial(base.__contains__, container, key)
        return Place(
            label,
            container,
            key,
            lambda: "in" if has() else None,
            lambda x: (base.add if x else base.discard)(container, key),
        )

    def get_item() -> Any:
        return base.__getitem__(container, key) if key < base.__len__(container) else MISSING

    def set(value: object) -> None:
        base.__delitem__(container, key) if value is MISSING else base.__setitem__(container, key, value)

    get = get_item if base in SEQUENCES else functools.partial(dict.get, container, key, MISSING)
    quick = ("{}[{}]", container, key) if type(container) in (dict, list) else ()
    return Place(label, container, key, get, set, quick)


def class_attribute(owner: type, name: str, label: str) -> Place:
    def set(value: object) -> None:
        type.__delattr__(owner, name) if value is MISSING else type.__setattr__(owner, name, value)

    return Place(label, owner, name, functools.partial(vars(owner).get, name, MISSING), set)


def member(owner: object, descriptor: Any, label: str) -> Place:
    """An attribute that a native descriptor serves, as `__slots__` makes."""

    def set(value: object) -> None:
        descriptor.__delete__(owner) if value is MISSING else descriptor.__set__(owner, value)

    return computed(label, owner, descriptor, descriptor.__get__, owner)._replace(set=set)


def cell(owner: types.CellType, name: str) -> Place:
    return member(owner, vars(types.CellType)["cell_contents"], name)._replace(quick=("{}.cell_contents", owner))


def context(variable: contextvars.ContextVar[Any], label: str) -> Place:
    def set(value: object) -> object:
        return value is MISSING or variable.set(value)

    return Place(label, variable, None, functools.partial(variable.get, MISSING), set)


def local(frame: types.FrameType, index: int, name: str) -> Place:
    def set(value: object) -> None:
        if sys.version_info >= (3, 13):
            frame.f_locals[name] = value
        else:  # no call comes between the copy and its writing back, so no other thread can change a cell there
            write_back, this = ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame)
            frame.f_locals[name] = value
            write_back(this, 0)

    return Place(name, frame, index, lambda: slots(frame, (index,))[0], set)


def computed(label: str, owner: object, key: Hashable, function: Callable[..., object], *arguments: object) -> Place:
    """What a function gives of an object."""

    def get() -> object:
        try:
            return function(*arguments)
        except Exception:  # the kernel is about to meet the same
            return MISSING

    return Place(label, owner, key, get)


def items_of(container: Any) -> tuple[Any, ...]:
    """A dict's keys and then its values, or any other container's items."""
    base = native_base(type(container))
    return (*base.keys(container), *base.values(container)) if base in MAPPINGS else tuple(base.__iter__(container))


def attributes_of(owner: object) -> dict[str, Any] | None:
    """The `__dict__` of anything but a class."""
    try:
        found = native_base(type(owner)).__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return found if issubclass(type(found), dict) else None


def members_of(kind: type) -> dict[str, Any]:
    """The descriptors of a class's `__slots__`."""
    entries = (entry for base in kind.__mro__ if is_python_class(base) for entry in vars(base).items())
    return {name: each for name, each in entries if type(each) is types.MemberDescriptorType}


def parts_of(wrapper: object) -> list[Any]:
    """What a native object refers to, with tuples opened."""
    return opened(gc.get_referents(wrapper))


def opened(values: Iterable[Any]) -> list[Any]:
    return [part for each in values for part in (opened(each) if type(each) is tuple else [each])]


def memory_of(value: Any) -> Any:
    """The array that a view is of, and any other object itself."""
    while issubclass(type(value), np.ndarray) and issubclass(type(value.base), np.ndarray):
        value = value.base
    return value


def is_python_class(kind: type) -> bool:
    """Whether a class keeps all its state in attributes. Those from C have their own `__new__` or are immutable."""
    has_native_new = type(vars(kind).get("__new__")) is types.BuiltinFunctionType
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not has_native_new


def _native_base(kind: type) -> type:
    """Native kinds of tuple, such as `torch.Size`, are no more than tuples."""
    return tuple if issubclass(kind, tuple) else next(base for base in kind.__mro__ if not is_python_class(base))


native_base: Callable[[type], Any] = functools.lru_cache(maxsize=1024)(_native_base)


def is_ours(thing: object) -> bool:
    """Whether a class or a function is part of the tile language."""
    return str(getattr(thing, "__module__", "")).startswith(OUR_MODULES)


@functools.lru_cache(maxsize=1024)
def is_library(module: object) -> bool:
    """Whether the module of this name is part of Python, NumPy or cutile's runtime, whose code does not change."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:  # unless a file of the user's has taken the name
        file = getattr(sys.modules.get(package), "__file__", None) or os.__file__
        return file.startswith(os.path.dirname(os.__file__))
    return package in ("cutile", "ml_dtypes", "numpy") and not str(module).startswith(("cutile.cli", "cutile.ops"))


def is_library_code(namespace: dict[str, Any]) -> bool:
    """Whether the functions that have these globals are a library's, as a named tuple's are."""
    module = str(namespace.get("__name__"))
    is_imported = getattr(sys.modules.get(module), "__dict__", None) is namespace
    return is_library(module) if is_imported else module.startswith("namedtuple_")


def is_library_class(kind: type) -> bool:
    """A class that is made as a program runs may name any module, such as `builtins` or `types`."""
    module = getattr(kind, "__module__", "")
    return is_library(module) and getattr(sys.modules.get(module), "__dict__", {}).get(kind.__name__) is kind
