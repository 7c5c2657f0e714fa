"""The places that Python reads or assigns to serve an attribute, an operator or a call."""

from __future__ import annotations

import collections
import functools
import keyword
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from cutile.common.constants import MISSING
from cutile.language.python_state import natives, places
from cutile.language.python_state.accesses import Step
from cutile.language.python_state.arrays import note_array
from cutile.language.python_state.places import Place

NativeCall = tuple[Any, list[Any]]

_FIELD = type(vars(collections.namedtuple("Record", "field"))["field"])


def note_attribute(step: Step, owner: Any, name: str, assigns: bool = False) -> list[NativeCall]:
    """Gives the calls that a class hands the work to, where those are not of Python functions, which are watched."""
    owner = super.__getattribute__(owner, "__self__") if type(owner) is super else owner
    kind, accesses = type(owner), step.accesses
    if name == "__class__":
        step.inspect(owner, "type", ())
    if kind in places.ATOMS or places.is_ours(kind) or owner is sys.modules["cutile"]:
        return []
    if issubclass(kind, np.ndarray):
        note_array(step, owner, whole=name in ("flat", "data", "ctypes"), changes=assigns)
    elif kind is types.ModuleType:
        accesses.follow(owner, owner.__name__)
    classes = (*owner.__mro__, *kind.__mro__) if issubclass(kind, type) else kind.__mro__
    found = next((vars(base)[name] for base in classes if name in vars(base)), None)
    label, attributes = f"{accesses.label(owner)}.{name}", places.attributes_of(owner)
    place = None if attributes is None or hasattr(type(found), "__set__") else places.item(attributes, name, label)
    if accesses.follows(owner) and (place or name == "__dict__"):
        inner = places.parts_of(vars(owner))[0] if issubclass(kind, type) else attributes
        accesses.follow_part(inner, f"vars({accesses.label(owner)})", owner)
    is_direct = type(kind.__getattribute__) is types.WrapperDescriptorType
    if place and is_direct and not assigns and place.get() is not MISSING:
        is_word = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        step.read(place._replace(quick=(f"{{}}.{name}", owner) if is_word else ("getattr({}, {})", owner, name)))
    elif type(found) is not _FIELD:
        _look_up(step, owner, classes, name, assigns)
        if accesses.follows(owner):
            _indirect(step, owner, name, found, place, assigns)
        return _native_hooks(owner, name, found, assigns)
    return []


def _native_hooks(owner: object, name: str, found: object, assigns: bool) -> list[NativeCall]:
    """As in `__getattr__ = dict.__getitem__`, or `property(operator.attrgetter("x"))`."""
    bases = list(filter(places.is_python_class, type(owner).__mro__))
    hooks = _hooks(assigns)[: 2 if assigns or found is None else 1]
    calls = [(vars(base)[hook], [owner, name, None]) for hook in hooks for base in bases if hook in vars(base)]
    calls = [call for call in calls if natives.name_of(call[0]) not in natives.ON_ATTRIBUTE]
    if type(found) is property:
        calls.append((found.fset if assigns else found.fget, [owner]))
    return [call for call in calls if call[0] is not None and type(call[0]) is not types.FunctionType]


def _hooks(assigns: bool) -> tuple[str, str]:
    return ("__setattr__", "__delattr__") if assigns else ("__getattribute__", "__getattr__")


def _look_up(step: Step, owner: object, classes: Iterable[type], name: str, assigns: bool) -> None:
    """Reads what the classes have to say of an attribute."""
    step.read_type(owner)
    hooks = _hooks(assigns)
    for base in filter(places.is_python_class, filter(step.accesses.follows, classes)):
        for key in (name, *(hook for hook in hooks if hook in vars(base))):
            value = step.read(places.class_attribute(base, key, f"{base.__name__}.{key}"))
            if key in hooks or type(value) is property:
                note_function(step, value)
            elif hasattr(type(value), "__get__"):
                note_methods(step, value)


def _indirect(step: Step, owner: Any, name: str, found: object, place: Place | None, assigns: bool) -> None:
    kind, label = type(owner), f"{step.accesses.label(owner)}.{name}"
    touch = step.assign if assigns else step.read
    if issubclass(kind, type) and assigns:
        step.assign(places.class_attribute(owner, name, label))
    elif type(found) in places.MEMBERS and not issubclass(kind, type | np.ndarray):
        touch(places.member(owner, found, label))
    elif place:
        step.read_aspect(owner, places.attributes_of)
        is_lazy = type(found) is functools.cached_property or (
            kind is types.ModuleType and "__getattr__" in place.owner
        )
        step.by_result(label, lambda _: place) if is_lazy and not assigns else touch(place)
    if found is None and not assigns and not natives.is_pure(places.native_base(kind)):
        step.doubt(f"it reads {label}, which native code serves")


def note_all_attributes(step: Step, owner: object, assigns: bool = False) -> None:
    attributes = places.attributes_of(owner) or {}
    for name in ("__dict__", *attributes, *places.members_of(type(owner))):
        note_attribute(step, owner, str(name), assigns and name != "__dict__")
    step.read_aspect(attributes, len, whole=True)


def note_methods(step: Step, value: Any) -> None:
    """Reads the special methods of the user's that Python may call for an object or a class."""
    step.read_type(value)
    for base in (*type(value).__mro__, *(value.__mro__ if issubclass(type(value), type) else ())):
        if step.accesses.follows(base) and places.is_python_class(base) and not places.is_library_class(base):
            step.read_aspect(base, _count_attributes)
            for name, method in list(vars(base).items()):
                if name.startswith("__") and type(method) in (types.FunctionType, staticmethod, classmethod):
                    note_function(step, step.read(places.class_attribute(base, name, f"{base.__name__}.{name}")))
                elif name.startswith("__") and name not in (*_hooks(False), *_hooks(True)) and callable(method):
                    _note_reflection(step, value, natives.name_of(method))


def _note_reflection(step: Step, value: object, name: str) -> None:
    """For an operator that native code serves from attributes, as in `__getitem__ = object.__getattribute__`."""
    if name in (*natives.ON_ATTRIBUTE, "attrgetter", "methodcaller") and not isinstance(value, type):
        note_all_attributes(step, value, assigns=name in ("setattr", "delattr"))
        step.doubt(f"native code reads attributes of {step.accesses.label(value)}")


def _count_attributes(kind: type) -> int:
    return len(vars(kind))


def note_function(step: Step, function: Any) -> None:
    """Reads the code and the defaults of a function of the user's, or of those in a property or the like."""
    if type(function) is not types.FunctionType:
        for part in places.parts_of(function) if type(function) in places.WRAPPERS else ():
            note_function(step, part)
    elif step.accesses.follows(function) and not places.is_library_code(function.__globals__):
        for name, what in (("__code__", "the code"), ("__defaults__", "a default")):
            if getattr(function, name):
                place = places.member(function, vars(types.FunctionType)[name], f"{what} of {function.__name__}")
                step.read(place._replace(quick=(f"{{}}.{name}", function)))
        for key in (defaults := function.__kwdefaults__ or {}):
            place = places.computed(f"the default of {key}", function, key, defaults.get, key)
            step.read(place._replace(quick=("{}.__kwdefaults__[{}]", function, key)))
