"""What one trace has read, assigned and changed outside the kernel.

An object is outside if the kernel got it from a constant, a global, a closure, or a place in another outside object.
Any other is the kernel's own, which no other thread and no later call can reach.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

from cutile.common.constants import MISSING, same
from cutile.grammar.errors import Location, TileError
from cutile.language.python_state import places
from cutile.language.python_state.places import ATOMS, WRAPPERS, Place, is_ours, is_python_class
from cutile.language.tiles import Tile, Unusable

Identity = tuple[int, Hashable]

_OUTSIDE = 0
_TO_TEXT = {"ascii", "format", ".format", ".format_map", "repr", "str"}


class Access(NamedTuple):
    """What a place held when the kernel first touched it, and the frame that read it, if that was a read."""

    place: Place
    value: Any
    reader: FrameType | None


class _Known(NamedTuple):
    value: object  # kept, so that its `id` is not used again
    label: str
    since: int  # for one of the kernel's own, a time by which it had been made, and otherwise `_OUTSIDE`


class Accesses:
    """The record of one trace. An object is *followed* if what is done to it is noted here.

    Every outside object is. So are those of the kernel's own that snapshots do not search, but guards leave them out.
    A place or an object is *lost* once its state depends on how often a body ran, and a later use of it is refused.
    """

    def __init__(self) -> None:
        self.first: dict[Identity, Access] = {}
        self.assigned: dict[Identity, Place] = {}  # as loops see them
        self.assignments: list[tuple[Place, object]] = []  # each with the value that it replaced
        self.caches: set[Hashable] = set()  # places that a second step of a loop left as the first did
        self.changed: list[object] = []  # by native code, in ways that cannot be undone
        self.own_cells: dict[int, object] = {}
        self.unsure: str | None = None  # why the trace cannot be reused
        self.doubts = 0  # counts what could differ if it were done again
        self.refusal: TileError | None = None  # it waits, as the kernel's own code could catch it
        self._known: dict[int, _Known] = {}
        self._orders: dict[int, object] = {}
        self._stored: dict[int, object] = {}
        self._lost_places: dict[int, dict[Hashable, Unusable]] = {}
        self._lost_objects: dict[int, TileError] = {}

    def follows(self, value: object) -> bool:
        return id(value) in self._known

    def is_outside(self, value: object) -> bool:
        return self.existed(value, _OUTSIDE)

    def now(self) -> int:
        return len(self._known)

    def existed(self, value: object, time: int) -> bool:
        """Whether an object that is followed is known to have existed at some time."""
        return id(value) in self._known and self._known[id(value)].since <= time

    def label(self, value: object) -> str:
        return self._known[id(value)].label if self.follows(value) else f"a {type(value).__name__}"

    def follow(self, value: Any, label: str, since: int = _OUTSIDE) -> None:
        """From now on, what is done to this object is noted."""
        kind = type(value)
        if kind in ATOMS or id(value) in self._known or id(value) in self._stored or value is MISSING or is_ours(kind):
            return
        if kind is tuple and len(value) < 16 and ATOMS.issuperset(map(type, value)):
            return
        self._known[id(value)] = _Known(value, label, since)
        if issubclass(kind, tuple | frozenset) and not set(map(type, value)) <= ATOMS:
            for position, each in enumerate(value):
                self.follow(each, f"{label}[{position}]", since)
        for part in places.parts_of(value) if kind in WRAPPERS else [places.memory_of(value)]:
            self.follow(part, label, since)
        for base in (*kind.__mro__, *(value.__mro__ if issubclass(kind, type) else ())):
            if since == _OUTSIDE and is_python_class(base):
                self.follow(base, base.__name__)

    def follow_own(self, value: object, label: str) -> None:
        self._stored.pop(id(value), None)
        self.follow(value, label, self.now() + 1)

    def follow_part(self, value: object, label: str, owner: object) -> None:
        self.follow(value, label, self._known[id(owner)].since)

    def order_of(self, container: object) -> object:
        """Stands for the order of a container's keys, which a loop can lose while it carries every item."""
        order = self._orders.setdefault(id(container), object())
        self.follow_part(order, f"the order of {self.label(container)}", container)
        return order

    def doubt(self, reason: str) -> None:
        self.unsure, self.doubts = self.unsure or reason, self.doubts + 1

    def read(self, place: Place, reader: FrameType | None) -> Any:
        """Notes a read of a place in an object that is followed, and gives its value."""
        value = place.get()
        first = self.first.setdefault(place.identity, Access(place, value, reader))
        if place.identity not in self.assigned:
            is_same = value is first.value or same(value, first.value)
            if not is_same and self.is_outside(place.owner):
                self.doubt(f"{place.label} changed while it was traced")
            self.follow_part(first.value if is_same and type(value) is tuple else value, place.label, place.owner)
        return value

    def assign(self, place: Place) -> None:
        """Notes that a place in an object that is followed is about to be assigned."""
        if place.identity not in self.assigned:
            self.read(place, None)
            self.assigned[place.identity] = self._without_poison(place)
        seen = self.assigned[place.identity]
        self.assignments.append((seen, seen.get()))
        self._lost_places[id(place.owner)].pop(place.key, None)

    def stored(self, place: Place) -> None:
        """Notes what an assignment has put there. It stays the kernel's own, wherever it is found again."""
        value = place.get()
        if self._filler(place.identity):
            self.follow_part(value, place.label, place.owner)
        self._stored[id(value)] = value

    def _filler(self, identity: Identity) -> FrameType | None:
        """The frame that found a place empty before it was assigned, as a cache's lookup does."""
        first = self.first[identity]
        return first.reader if first.value is None or first.value is MISSING else None

    def _without_poison(self, place: Place) -> Place:
        """The place as a loop sees it. Marking it unusable writes nothing into the user's object."""
        lost = self._lost_places.setdefault(id(place.owner), {})

        def set(value: object) -> None:
            lost.pop(place.key, None)
            lost.setdefault(place.key, value) if isinstance(value, Unusable) else place.put(value)

        return place._replace(get=lambda: lost[place.key] if place.key in lost else place.get(), set=set)

    def reset(self, value: object) -> None:
        """Notes that an object's state is about to be set anew, as by `seek` or `seed`."""
        self._lost_objects.pop(id(value), None)
        self.use(value, changes=True)

    def lose_changed(self, since: int, what: str, location: Location | None) -> None:
        """At the end of a body: what it has changed is in a state that depends on how often it ran."""
        for value in self.changed[since:]:
            if not getattr(value, "gi_running", False):  # a generator that holds the loop itself
                self._lost_objects[id(value)] = TileError(
                    f"this {what} changes {self.label(value)} in a way that cannot be carried, so a second step would "
                    "differ from the first, and a later use would depend on how often it ran",
                    "do that beforehand, or keep the state as tiles and numbers in variables, items or attributes",
                    location,
                )
        self.require_no_refusal()

    def use(self, value: object, changes: bool = False) -> None:
        """Notes that native code depends on an object's own state, and perhaps changes it."""
        self.refusal = self.refusal or self._lost_objects.get(id(value))
        if changes:
            self.changed.append(value)
            self.doubts += self.follows(value)

    def check(self, owner: object, key: Hashable, reader: FrameType | None) -> None:
        """Refuses the read of a lost place. The key `MISSING` stands for all the places of the owner."""
        for lost_key, poison in self._lost_places.get(id(owner), {}).items():
            if (key is MISSING or key == lost_key) and not self._is_cache_of(reader, (id(owner), lost_key)):
                self.refuse(*poison.reason, reader)

    def _is_cache_of(self, reader: FrameType | None, identity: Identity) -> bool:
        """A function that fills an empty place may look there again, whether or not the body that filled it runs."""
        filler = self._filler(identity)
        if not filler or not reader or filler is reader or filler.f_code is not reader.f_code:
            return False
        return identity in self.caches or places.is_library_code(reader.f_globals)

    def refuse(self, message: str, fix: str, frame: FrameType | None) -> None:
        location = Location(frame.f_code.co_filename, frame.f_lineno) if frame else None
        self.refusal = self.refusal or TileError(message, fix, location)

    def require_no_refusal(self) -> None:
        if self.refusal:
            raise self.refusal

    def remove_tiles(self) -> None:
        """After a failed trace, puts back what the places that now hold tiles held before it."""
        for identity in self.assigned:
            if isinstance((first := self.first[identity]).place.get(), Tile):
                first.place.set(first.value)


RECORDING: ContextVar[Accesses] = ContextVar("accesses")  # those of the trace in progress


class Step:
    """One instruction of a frame, from before it runs until the frame's next."""

    is_unwatched = False  # the Python that it calls is not the kernel's
    reads_results = False  # what that Python returns goes to native code
    origin: str | None = None  # a label for its result, if that may come from outside by a way that is not seen
    source: object = None  # or from this object, which is followed

    def __init__(self, accesses: Accesses, frame: FrameType | None = None) -> None:
        self.accesses, self.frame = accesses, frame
        self.afterwards: list[Callable[[Any], object]] = []

    def finish(self, result: object) -> None:
        if self.origin and self.source is None:
            self.accesses.follow(result, self.origin)
        elif self.origin:
            self.accesses.follow_part(result, self.origin, self.source)
        for action in self.afterwards:
            action(result)

    def read(self, place: Place, whole: bool = False) -> Any:
        if not self.accesses.follows(place.owner):
            return place.get()
        self.accesses.check(place.owner, MISSING if whole else place.key, self.frame)
        self.afterwards.append(lambda _: self.accesses.read(place, self.frame))  # another thread may come between
        return self.accesses.read(place, self.frame)

    def read_aspect(self, owner: object, function: Callable[[Any], object], whole: bool = False) -> Any:
        """Reads something of an object, such as its length. That may depend on the `whole` of it."""
        get = functools.partial(function, owner)
        return self.read(Place(self.accesses.label(owner), owner, (MISSING, function), get), whole)

    def read_type(self, value: object) -> None:
        if self.accesses.follows(value) and is_python_class(type(value)):
            self.read_aspect(value, type)

    def assign(self, place: Place) -> None:
        if self.accesses.follows(place.owner):
            self.accesses.assign(place)
            self.afterwards.append(lambda _: self.accesses.stored(place))

    def doubt(self, reason: str) -> None:
        self.accesses.doubt(reason)
        self.origin, self.source = "a result of native code", None

    def by_result(self, label: str, place_for: Callable[[Any], Place]) -> None:
        """For Python that runs once and keeps its result, as an import or a cache does. Only that result is read."""

        def read(result: object) -> None:
            place = place_for(result)
            self.accesses.follow(place.owner, label)
            if self.accesses.read(place, None) is MISSING:
                self.accesses.doubt(f"it reads {label}, which is not kept")

        self.is_unwatched, self.origin = True, label
        self.afterwards.append(read)

    def inspect(self, value: object, name: str, arguments: Sequence[Any]) -> None:
        """Refuses native code of this name if it would take a stand-in for what plain Python would have."""
        if type(value) is Unusable and name in ("is", "isinstance", "type"):
            self.accesses.refuse(*value.reason, self.frame)
        if type(value) is not Tile or not (value.is_number or value.began_as_number):
            return
        if name == "isinstance" and len(arguments) == 2:
            number = {"bool": False, "float": 0.0}.get(value.raw.dtype.kind, 0)
            tells = any(isinstance(x, arguments[1]) != isinstance(value, arguments[1]) for x in (0, number))
        elif name == "is":
            tells = any(type(each) in (bool, int, float) for each in arguments)
        else:
            tells = value.is_number and (name in (*_TO_TEXT, "type") or (name == "mod" and type(arguments[0]) is str))
        if tells:
            self.accesses.refuse(
                "Python asks for the text or the type of a number that changes in a walk or a branch, and so is known "
                "only when the kernel runs",
                "choose by it with ct.where, show it with ct.print, or start from a tile, as in ct.zeros({})",
                self.frame,
            )
