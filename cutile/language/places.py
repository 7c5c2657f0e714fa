"""Finds the places where the user's Python keeps values: locals, cells, globals, items and attributes."""

from __future__ import annotations

import collections
import ctypes
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cutile.grammar.nodes import Value
from cutile.language.context import OUR_MODULES, Scope
from cutile.language.promotion import as_number
from cutile.language.tiles import Tile, Unusable

Path = tuple[Hashable, ...]

# tile, number: can be carried. dead: any use of it is an error already. constant: cannot change in place.
# holder: has places of its own. alias: a holder that an earlier path leads to. opaque: may hide changing state.
Kind = Literal["tile", "number", "dead", "constant", "holder", "alias", "opaque"]

_DEEPEST = 16
_LARGEST_WATCHED_ARRAY = 4096
_UNBOUND = object()
_PLAIN = (str, bytes, range, slice, complex, frozenset, enum.Enum, np.dtype, types.NoneType, types.EllipsisType)
_CODE = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type, np.ufunc)


@dataclass(frozen=True)
class Place:
    """Somewhere that holds a value. `label` is how the user would write it."""

    label: str
    get: Callable[[], Any]
    set: Callable[[Any], object]

    @property
    def name(self) -> str:
        """The label as the name of an IR value."""
        return "_".join("".join(c if c.isascii() and c.isalnum() else " " for c in self.label).split())

    def put(self, value: object) -> None:
        if self.get() is not value:
            self.set(value)


@dataclass(frozen=True, eq=False)
class Entry:
    """What a place held. Two entries with equal forms look the same to Python, apart from the tiles in them."""

    place: Place
    value: Any
    kind: Kind
    form: object


Places = Iterable[tuple[Hashable, Place]]


class Survey:
    """Every place that some frames and functions can reach, by path, parents first.

    Given `like`, it holds only that survey's paths, and lists the variables that have been bound since as `new`.
    """

    def __init__(self, roots: Sequence[object], like: Survey | None = None) -> None:
        self.entries: dict[Path, Entry] = {}
        self.new: list[Place] = []
        self._like = like
        self._holders: dict[int, Path] = {}
        # Globals come first, so that a local name for a shared object is the alias, and the object is left alone.
        for position, root in enumerate(roots):
            if isinstance(root, types.FrameType):
                self._visit_all((position,), _global_places(root.f_code, root.f_globals))
        for position, root in enumerate(roots):
            places = _frame_places(root) if isinstance(root, types.FrameType) else _places_in(root, None)
            self._visit_all((position,), places or ())

    def forms(self) -> dict[Path, object]:
        return {path: entry.form for path, entry in self.entries.items()}

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.place.put(entry.value)

    def _visit_all(self, parent: Path, places: Places) -> None:
        for key, place in places:
            path, value = (*parent, key), place.get()
            if value is _UNBOUND:
                continue
            _give_name(value, place)
            if self._like and path not in self._like.entries:
                self.new.append(place)
            else:
                self._visit(path, place, value)

    def _visit(self, path: Path, place: Place, value: object) -> None:
        inner = _places_in(value, place) if len(path) < _DEEPEST else None
        if inner is None:
            self.entries[path] = Entry(place, value, *_describe(value))
            return
        if id(value) in self._holders:
            self.entries[path] = Entry(place, value, "alias", ("alias", self._holders[id(value)]))
            return
        inner = list(inner)
        form = value.__code__ if isinstance(value, types.FunctionType) else (type(value), [key for key, _ in inner])
        self.entries[path] = Entry(place, value, "holder", form)
        if not self._like or self._like.entries[path].form == form:
            if not isinstance(value, tuple | types.MethodType):
                self._holders[id(value)] = path
            self._visit_all(path, inner)


def _give_name(value: object, place: Place) -> None:
    if _is_ours(value) and not isinstance(value, Unusable):
        raw = getattr(value, "raw", None)
        if isinstance(raw, Value) and not raw.name:
            raw.name = place.name


def _is_ours(value: object) -> bool:
    return type(value).__module__.startswith(OUR_MODULES)


def _is_library(thing: object) -> bool:
    """Whether a module, class or function belongs to us, NumPy or Python, and so keeps none of the user's values."""
    name = str(getattr(thing, "__name__" if isinstance(thing, types.ModuleType) else "__module__", ""))
    package = name.partition(".")[0]
    ours = name == "cutile" or name.startswith((*OUR_MODULES, "cutile.kernels", "cutile.runtime.", "cutile.tuning."))
    return ours or package == "numpy" or package in sys.stdlib_module_names


def _describe(value: object) -> tuple[Kind, object]:
    if isinstance(value, Unusable):
        return "dead", "dead"
    if as_number(value) is not None:
        return "number", (type(value), repr(value))
    if _is_ours(value):
        scope = getattr(value, "scope", None)
        if isinstance(scope, Scope) and not scope.open:
            return "dead", "dead"
        return ("tile", "tile") if isinstance(value, Tile) else ("constant", value)
    if isinstance(value, _PLAIN + _CODE):
        return "constant", (type(value), value)
    if isinstance(value, np.ndarray):
        return "opaque", (value.shape, value.tobytes() if value.size <= _LARGEST_WATCHED_ARRAY else id(value))
    return "opaque", (type(value), frozenset(value) if isinstance(value, set) else operator.length_hint(value))


def _places_in(value: Any, place: Place | None) -> Places | None:
    """The places that a value holds, or None if it is not the kind of thing that does."""
    label = place.label if place else ""
    if _is_ours(value) or isinstance(value, enum.Enum):
        return None
    if isinstance(value, tuple) and place:
        return ((i, _tuple_item(place, i)) for i in range(len(value)))
    if isinstance(value, dict):
        return ((key, _item(value, key, f"{label}[{key!r}]")) for key in list(value))
    if isinstance(value, list | collections.deque):
        return ((i, _item(value, i, f"{label}[{i}]")) for i in range(len(value)))
    if isinstance(value, types.MethodType):
        return [(name, _attribute(value, name, label)) for name in ("__self__", "__func__")]
    if isinstance(value, types.FunctionType):
        return None if _is_library(value) else _function_places(value)
    if isinstance(value, types.ModuleType | type):
        return None if _is_library(value) else _namespace_places(value, label)
    if isinstance(value, types.SimpleNamespace) or not (_is_library(type(value)) or isinstance(value, int | float)):
        return _attribute_places(value, label)
    return None


def _frame_places(frame: types.FrameType) -> Iterator[tuple[Hashable, Place]]:
    def get(name: str) -> Any:
        return frame.f_locals.get(name, _UNBOUND)

    def set(name: str, value: object) -> None:
        frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    for name in dict.fromkeys([*frame.f_code.co_freevars, *frame.f_locals]):
        yield name, Place(name, functools.partial(get, name), functools.partial(set, name))


def _function_places(function: types.FunctionType) -> Iterator[tuple[Hashable, Place]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, _attribute(cell, "cell_contents", name)
    for name in ("__defaults__", "__kwdefaults__"):
        yield name, _attribute(function, name, f"{function.__name__}.{name}")
    yield from _global_places(function.__code__, function.__globals__)


def _global_places(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[Hashable, Place]]:
    for name in code.co_names:
        if name in namespace:
            yield ("global", name), _item(namespace, name, name)


def _namespace_places(namespace: type | types.ModuleType, label: str) -> Places:
    """A class or a module may lead to a whole library, so only its own tiles and numbers are watched."""
    names = [name for name, value in vars(namespace).items() if type(value) in (bool, int, float, Tile, Unusable)]
    return ((name, _attribute(namespace, name, f"{label}.{name}")) for name in names)


def _attribute_places(value: object, label: str) -> Places | None:
    members = (vars(base).items() for base in type(value).__mro__)
    slots = [name for items in members for name, member in items if isinstance(member, types.MemberDescriptorType)]
    attributes = getattr(value, "__dict__", None)
    if attributes is None and not slots:
        return None
    places = [(name, _item(attributes, name, f"{label}.{name}")) for name in attributes or ()]
    return places + [(name, _attribute(value, name, f"{label}.{name}")) for name in slots if name != "__dict__"]


def _item(container: Any, key: Any, label: str) -> Place:
    def get() -> Any:
        present = key in container if isinstance(container, dict) else key < len(container)
        return container[key] if present else _UNBOUND

    return Place(label, get, functools.partial(operator.setitem, container, key))


def _attribute(owner: object, name: str, label: str) -> Place:
    def get() -> Any:
        try:
            return getattr(owner, name)
        except (AttributeError, ValueError):  # an empty cell raises the second
            return _UNBOUND

    set = setattr if isinstance(owner, type) else object.__setattr__  # which also writes to frozen records
    return Place(label, get, functools.partial(set, owner, name))


def _tuple_item(parent: Place, index: int) -> Place:
    def get() -> Any:
        return parent.get()[index]

    def set(value: object) -> None:
        old = parent.get()
        parent.set(tuple.__new__(type(old), (*old[:index], value, *old[index + 1 :])))

    return Place(f"{parent.label}[{index}]", get, set)
