"""All that a loop or a branch could carry: the kernel's own variables and objects, and what it has assigned outside."""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cutile.common.constants import MISSING
from cutile.grammar.nodes import Value
from cutile.language.context import Scope
from cutile.language.promotion import as_number
from cutile.language.python_state import places
from cutile.language.python_state.accesses import Accesses
from cutile.language.python_state.bytecode import variables
from cutile.language.python_state.places import Place
from cutile.language.tiles import Tile, Unusable

Path = tuple[Hashable, ...]
Places = Sequence[tuple[Hashable, Place]]

# tile, number: can be carried. dead: any use of it is an error already. constant: has no places of the kernel's own.
# holder: has some. alias: a holder that an earlier path leads to. array: the kernel's own, known by its contents.
Kind = Literal["tile", "number", "dead", "constant", "holder", "alias", "array"]

_DEEPEST = 16
_MOST_ITEMS = 1024  # a larger container is cheaper to watch than to search
_SEARCHED = (*places.CONTAINERS, *places.WRAPPERS, frozenset, object, type, types.SimpleNamespace, types.FunctionType)


@dataclass(frozen=True, eq=False)
class Entry:
    """What a place held. Two entries with equal forms look the same to Python, apart from the tiles in them."""

    place: Place
    value: Any
    kind: Kind
    form: object


class Snapshot:
    """The places of some frames and functions, and those assigned outside, by path, parents first.

    `start` is the snapshot from before a body that has run since. With `alike`, this one holds only the paths of that,
    and lists the variables that have been bound since as `new`.
    """

    def __init__(
        self, accesses: Accesses, roots: Sequence[object], start: Snapshot | None = None, alike: bool = True
    ) -> None:
        self.entries: dict[Path, Entry] = {}
        self.new: list[Place] = []
        self._accesses, self._like = accesses, start if alike else None
        self._holders: dict[int, Path] = {}
        self._assigned: list[Place] = start._add_assignments() if start else list(self._with_own_values())
        for place in self._assigned:
            self._visit((place.identity,), place, place.get())
        for position, root in enumerate(roots):
            inner = list(self._variables(root)) if type(root) is types.FrameType else self._places_in(root, None)
            self._visit_all((position,), inner or ())
        self._time, self._assignments = accesses.now(), len(accesses.assignments)

    def differences(self, start: Snapshot) -> dict[Path, object]:
        """How this looks to Python, where that is not as at the start."""
        earlier = start.entries
        return {path: x.form for path, x in self.entries.items() if path not in earlier or earlier[path].form != x.form}

    def restore(self) -> None:
        for entry in self.entries.values():
            entry.place.put(entry.value)

    def _with_own_values(self) -> Iterator[Place]:
        """Any other place outside counts only once the body assigns it, as another thread may change it."""
        for place in self._accesses.assigned.values():
            value = place.get()
            if not (type(value) in places.ATOMS or _is_number(value) or self._accesses.is_outside(value)):
                yield place

    def _add_assignments(self) -> list[Place]:
        """Adds the places that have been assigned since, with what they held before, and gives all from outside."""
        for place, old in self._accesses.assignments[self._assignments :]:
            if (place.identity,) not in self.entries and self._accesses.existed(place.owner, self._time):
                self._assigned.append(place)
                self._visit((place.identity,), place, old)
        return self._assigned

    def _visit_all(self, parent: Path, inner: Places) -> None:
        for key, place in inner:
            path, value = (*parent, key), place.get()
            if value is not MISSING and self._like and path not in self._like.entries:
                _give_name(value, place)
                self.new.append(place)
            elif value is not MISSING:
                self._visit(path, place, value)

    def _visit(self, path: Path, place: Place, value: Any) -> None:
        _give_name(value, place)
        earlier = self._like.entries.get(path) if self._like else None
        was_searched = earlier is not None and earlier.value is value and earlier.kind in ("holder", "alias")
        inner = self._places_in(value, place, was_searched) if len(path) < _DEEPEST else None
        if inner is None:
            self.entries[path] = Entry(place, value, *self._describe(value, place.label))
            return
        if id(value) in self._holders:
            self.entries[path] = Entry(place, value, "alias", ("alias", self._holders[id(value)]))
            return
        form = value.__code__ if type(value) is types.FunctionType else (type(value), [key for key, _ in inner])
        self.entries[path] = Entry(place, value, "holder", form)
        if self._like and self._like.entries[path].form != form:
            return
        if issubclass(type(value), tuple):
            for (key, each), item in zip(inner, value, strict=True):
                self._visit((*path, key), each, item)
        else:
            if type(value) not in (*places.WRAPPERS, frozenset):
                self._holders[id(value)] = path
            self._visit_all(path, inner)

    def _describe(self, value: Any, label: str) -> tuple[Kind, object]:
        kind, accesses = type(value), self._accesses
        if issubclass(kind, Unusable):
            return "dead", "dead"
        if _is_number(value):
            return "number", (kind, repr(value))
        if places.is_ours(kind):
            scope = _own(value, "scope")
            if isinstance(scope, Scope) and not scope.open:
                return "dead", "dead"
            return ("tile", "tile") if kind is Tile else ("constant", value)
        if kind in places.ATOMS or issubclass(kind, np.dtype):
            return "constant", (kind, value)
        if kind is np.ndarray and not value.dtype.hasobject and not accesses.follows(places.memory_of(value)):
            return "array", (value.shape, value.dtype, value.tobytes())
        if not accesses.follows(value):
            accesses.follow_own(value, label)  # what is not searched is watched
        return "constant", id(value)

    def _variables(self, frame: types.FrameType) -> Iterator[tuple[Hashable, Place]]:
        code = frame.f_code
        for index, name in enumerate(variables(code)):
            place = places.local(frame, index, name)
            if name in (*code.co_cellvars, *code.co_freevars) and type(cell := place.get()) is types.CellType:
                if name in code.co_cellvars or id(cell) in self._accesses.own_cells:
                    yield index, places.cell(cell, name)
            elif name:
                yield index, place

    def _places_in(self, value: Any, place: Place | None, was_searched: bool = False) -> Places | None:
        """The places that one of the kernel's own objects holds, or None if it is not to be searched."""
        kind, label = type(value), place.label if place else ""
        if kind in places.ATOMS or places.is_ours(kind):
            return None
        base = places.native_base(kind)
        if base in (*places.CONTAINERS, tuple, frozenset) and base.__len__(value) > _MOST_ITEMS:
            return None
        if base is tuple and place:
            return [(index, _tuple_item(place, index)) for index in range(len(value))]
        if (self._accesses.follows(value) and not was_searched) or base not in _SEARCHED:
            return None
        if base in (type, types.FunctionType) and places.is_ours(value):
            return None
        if base in (object, type) and places.is_library_class(value if base is type else kind):  # it may keep caches
            return None
        return [*self._assignable(value, base, label), *_fixed(value, base, label)]

    def _assignable(self, value: Any, base: Any, label: str) -> Iterator[tuple[Hashable, Place]]:
        count = base.__len__(value) if base in places.SEQUENCES else 0
        for key in list(base.keys(value)) if base in places.MAPPINGS else range(count):
            yield ("item", key), places.item(value, key, f"{label}[{key!r}]")
        for name, held in vars(value).items() if base is type else ():
            if not name.startswith("__") or type(held) is types.FunctionType:
                yield name, places.class_attribute(value, name, f"{label}.{name}")
        attributes, members = places.attributes_of(value) or {}, places.members_of(type(value))
        if base is types.FunctionType:
            members = {name: vars(base)[name] for name in ("__defaults__", "__kwdefaults__")}
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                if id(cell) in self._accesses.own_cells:
                    yield ("cell", name), places.cell(cell, name)
        yield from ((name, places.item(attributes, name, f"{label}.{name}")) for name in attributes)
        yield from ((name, places.member(value, each, f"{label}.{name}")) for name, each in members.items())


def _fixed(value: Any, base: Any, label: str) -> Iterator[tuple[Hashable, Place]]:
    """What an object leads to that cannot be assigned, such as its class and its keys. A number there is only a key."""
    parts = places.parts_of(value) if base in places.WRAPPERS else []
    parts += places.opened(base.__iter__(value)) if base in (*places.MAPPINGS, set, frozenset) else []
    parts += filter(places.is_python_class, (*type(value).__mro__, *(value.__bases__ if base is type else ())))
    for position, part in enumerate(parts):
        if type(part) is not Tile:
            held = None if _is_number(part) else part
            yield (position, repr(part) if held is None else ""), places.computed(label, value, None, lambda x: x, held)


def _is_number(value: object) -> bool:
    return issubclass(type(value), int | float | np.generic) and as_number(value) is not None


def _own(value: object, name: str) -> object:
    """An attribute or None, with no search for a name to suggest instead."""
    try:
        return object.__getattribute__(value, name)
    except AttributeError:
        return None


def _give_name(value: object, place: Place) -> None:
    if places.is_ours(type(value)) and not isinstance(value, Unusable):
        raw = _own(value, "raw")
        if isinstance(raw, Value) and not raw.name:
            raw.name = place.name


def _tuple_item(parent: Place, index: int) -> Place:
    def set(value: object) -> None:
        old = parent.get()
        parent.set(tuple.__new__(type(old), (*old[:index], value, *old[index + 1 :])))

    return Place(f"{parent.label}[{index}]", None, index, lambda: parent.get()[index], set)
