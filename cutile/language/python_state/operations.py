"""What a call, or any other work of native code, reads and changes.

Native code cannot be watched, so it is taken to read all that it is given, unless `natives` knows better. Where even
that may not be all, the trace is in doubt.
"""

from __future__ import annotations

import collections
import contextvars
import functools
import reprlib
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cutile.common.constants import MISSING, constant_key
from cutile.grammar.errors import TileError
from cutile.language.python_state import natives, places
from cutile.language.python_state.accesses import Step
from cutile.language.python_state.arrays import is_index, note_array, note_part_of_array
from cutile.language.python_state.attributes import note_all_attributes, note_attribute, note_function, note_methods
from cutile.language.python_state.natives import Reach
from cutile.language.python_state.places import ATOMS, CONTAINERS, MAPPINGS, SEQUENCES, native_base

_MOST_COMPARED_ITEMS = 4096
_ITERATORS = {type(iter(range(0))), type(iter([0])), type(iter((0,)))}
_CACHED = type(functools.cache(len))


def note_call(step: Step, callee: Any, arguments: list[Any], keywords: dict[str, Any]) -> None:
    kind = type(callee)
    if kind in places.NATIVE_FUNCTIONS and (receiver := natives.receiver_of(callee)) is not None:
        arguments = [receiver, *arguments]
    if kind is types.MethodType:
        note_call(step, callee.__func__, [callee.__self__, *arguments], keywords)
    elif kind in (types.FunctionType, type) and places.is_ours(callee):
        note_native(step, "call", arguments, keywords)
    elif kind is functools.partial:
        note_native(step, "iter", [callee.keywords])
        note_call(step, callee.func, [*callee.args, *arguments], callee.keywords | keywords)
    elif native_base(kind) is object and callable(callee):
        note_methods(step, callee)
        note_call(step, kind.__call__, [callee, *arguments], keywords)
    elif callee is print or any(each is sys.stdout or each is sys.stderr for each in arguments[:1]):
        step.is_unwatched = True
    elif natives.is_unwatched(callee):
        step.is_unwatched = True
        step.doubt(f"it calls {callee.__module__}.{callee.__name__}, which is not watched")
    elif kind is types.FunctionType:
        note_function(step, callee)
    elif kind is _CACHED and step.accesses.is_outside(callee):
        key, label = repr(constant_key([arguments, keywords])), f"the result of {step.accesses.label(callee)}"
        step.by_result(label, lambda _: places.computed(label, callee, key, lambda: callee(*arguments, **keywords)))
    elif kind in places.NATIVE_FUNCTIONS or issubclass(kind, type):
        _class_or_native_function(step, callee)
        if not issubclass(kind, type) or native_base(callee) is not object:
            note_native(step, natives.name_of(callee), arguments, keywords)
    else:
        note_native(step, natives.name_of(callee), [callee, *arguments], keywords)


def note_access(step: Step, owner: object, name: str, assigns: bool = False) -> None:
    """An attribute is about to be read or assigned."""
    for callee, arguments in note_attribute(step, owner, name, assigns):
        note_call(step, callee, arguments, {})


def _class_or_native_function(step: Step, callee: Any) -> None:
    note_methods(step, callee)
    if not natives.is_pure(native_base(callee) if isinstance(callee, type) else callee):
        step.doubt(f"it calls {callee.__name__}, whose result may change from call to call")
        if isinstance(callee, type):
            step.origin = None  # its result is new
        elif "rand" in callee.__name__ and natives.receiver_of(callee) is None:
            step.accesses.use(callee, changes=True)


def note_native(step: Step, name: str, arguments: Sequence[Any], keywords: dict[str, Any] | None = None) -> None:
    """Native code of this name is about to run."""
    first, *rest = arguments or [None]
    base, keywords = native_base(type(first)), keywords or {}
    if base in _ITERATORS and name == "next" and not step.accesses.is_outside(first):  # what follows, but quickly
        step.accesses.use(first, changes=True)
    elif name in natives.RESETTING:
        step.accesses.reset(first)
        step.doubt(f"it uses {step.accesses.label(first)}, whose state cannot be watched")
    elif name in natives.ON_ATTRIBUTE and rest and type(rest[0]) is str:
        note_access(step, first, rest[0], assigns=name in ("setattr", "delattr"))
    elif name in ("vars", "match"):
        for each in [*getattr(rest[0], "__match_args__", ()), *rest[1]] if rest else ["__dict__"]:
            note_access(step, first, each)
        note_native(step, "isinstance", arguments[:2])
    elif name in ("reduce_ex", "getstate"):
        note_all_attributes(step, first)
        note_native(step, "iter", [first])
    elif base is contextvars.ContextVar and name.startswith("."):
        (step.read if name == ".get" else step.assign)(places.context(first, step.accesses.label(first)))
    elif base is np.ndarray and name == "len":
        note_array(step, first, whole=False)
    elif base in CONTAINERS and _some_items(step, name, first, rest, keywords):
        note_methods(step, first)
    elif not (type(first) is np.ndarray and name == "getitem" and note_part_of_array(step, first, rest[0])):
        _read_all(step, name, [*arguments, *keywords.values()])
        for target in (first if natives.changes_first(name) else None, keywords.get("out")):
            _change(step, target)


def _change(step: Step, value: Any) -> None:
    base = native_base(type(value))
    is_in_snapshots = base in CONTAINERS and not step.accesses.follows(value)
    if not (base in ATOMS or is_in_snapshots or base in (tuple, frozenset) or natives.is_inert(base)):
        step.accesses.use(places.memory_of(value), changes=True)


def _some_items(step: Step, name: str, container: Any, rest: list[Any], keywords: dict[str, Any]) -> bool:
    """Notes a use of a container's length or of some of its items, if that is what this is."""
    base = native_base(type(container))
    keys, counts = _keys(name, container, rest, keywords), name in ("len", "bool")
    step.accesses.use(container)
    if counts or (keys is not None and base in SEQUENCES):
        step.read_aspect(container, base.__len__, whole=counts)
    for key in keys if keys and step.accesses.follows(container) else ():
        place = places.item(container, key, f"{step.accesses.label(container)}[{reprlib.repr(key)}]")
        is_absent = name not in ("setitem", ".update", ".add", ".discard") and step.read(place) is MISSING
        if is_absent and name == "getitem" and base is collections.defaultdict:
            note_native(step, "call", [step.read_aspect(container, natives.default_factory_of)])
            step.assign(place)
        elif natives.changes_first(name) or (is_absent and name == ".setdefault"):
            step.assign(place)
            removes = base in MAPPINGS and name in (".pop", "delitem") and not is_absent
            if removes and key != next(base.__reversed__(container)):
                step.accesses.changed.append(step.accesses.order_of(container))
    return counts or keys is not None


def _keys(name: str, container: Any, rest: list[Any], keywords: dict[str, Any]) -> Iterable[Any] | None:
    """The keys or indices that native code touches, if it leaves the rest of a container alone."""
    base = native_base(type(container))
    indices = range(base.__len__(container))
    try:
        if base in MAPPINGS and name == ".update" and all(type(each) is dict for each in rest):
            return [key for each in (*rest, keywords) for key in each]
        if (base in MAPPINGS and name in natives.KEYED) or (base is set and name in natives.OF_ONE_MEMBER):
            return {rest[0]}
        if base in SEQUENCES and name in ("getitem", "setitem") and is_index(rest[0]):
            return [indices[rest[0]]] if -len(indices) <= rest[0] < len(indices) else []
        if base is list and name in ("getitem", "setitem") and type(rest[0]) is slice:
            chosen = indices[rest[0]]
            keeps_size = name == "getitem" or len(rest[1]) == len(chosen)
            return chosen if keeps_size and len(chosen) <= _MOST_COMPARED_ITEMS else None
    except (TypeError, IndexError, ValueError, TileError):  # the kernel is about to meet the same
        return None
    return indices if base in SEQUENCES and name in (".reverse", ".rotate") else None


def _read_all(step: Step, name: str, arguments: Sequence[Any]) -> None:
    """Reads all that native code of this name can reach from its arguments."""
    reach, pending, seen = None, list(arguments), {}
    while pending:
        value = pending.pop()
        if type(value) in ATOMS or places.is_ours(type(value)):
            step.inspect(value, name, arguments)
        elif id(value) not in seen:
            seen[id(value)], reach = value, reach or natives.reach(name, arguments)
            step.reads_results |= reach >= Reach.NESTED_ITEMS
            step.read_type(value)
            inner = _read_one(step, name, value, reach) if reach > Reach.TYPE else None
            if inner and reach >= Reach.NESTED_ITEMS and not ATOMS.issuperset(map(type, inner)):
                if len(seen) + len(pending) + len(inner) > _MOST_COMPARED_ITEMS:
                    step.doubt(f"native code can reach too many objects to compare from {step.accesses.label(value)}")
                else:
                    pending += inner


def _read_one(step: Step, name: str, value: Any, reach: Reach) -> Sequence[Any] | None:
    """Reads a value, and gives those that it holds."""
    base, accesses = native_base(type(value)), step.accesses
    note_methods(step, value)
    if base in places.NATIVE_FUNCTIONS or base is type:
        _class_or_native_function(step, value)
        if base is not type and (receiver := natives.receiver_of(value)) is not None:
            note_native(step, natives.name_of(value), [receiver])
    elif base is types.FunctionType:
        note_function(step, value)
    elif base in (np.ndarray, np.flatiter):
        note_array(step, value if base is np.ndarray else value.base, whole=True, changes=name == "setitem")
    elif base in CONTAINERS and accesses.follows(value):
        accesses.use(value)
        accesses.use(accesses.order_of(value))
        items: Sequence[Any] = step.read_aspect(value, tuple if type(value) is list else places.items_of, whole=True)
        if len(items) > _MOST_COMPARED_ITEMS and accesses.is_outside(value):
            step.doubt(f"it reads all of {accesses.label(value)}, which has too many items to compare")
        return items
    elif base in (*CONTAINERS, tuple, frozenset):
        return places.items_of(value) if reach >= Reach.NESTED_ITEMS else None
    elif not natives.is_inert(base):
        return _read_native_object(step, name, value)
    elif base is types.SimpleNamespace and reach >= Reach.NESTED_ITEMS:
        note_all_attributes(step, value)
        return list(vars(value).values())
    elif reach is Reach.ATTRIBUTES and (accesses.follows(type(value)) or base is types.ModuleType):
        note_all_attributes(step, value)
        step.doubt(f"native code reads attributes of {accesses.label(value)}")
    return None


def _read_native_object(step: Step, name: str, value: Any) -> Sequence[Any] | None:
    base = native_base(type(value))
    step.accesses.use(value, changes=natives.is_consumed(base) and name != "bool")
    if base in places.WRAPPERS:
        parts = places.parts_of(value)
        note_native(step, "iter", [part for part in parts if type(part) in CONTAINERS])
        return parts
    if step.accesses.is_outside(value) or not natives.is_pure(base):
        step.doubt(f"it uses {step.accesses.label(value)}, a {base.__name__}, whose state cannot be watched")
        return None
    if step.accesses.follows(value) and not natives.is_consumed(base) and not step.origin:
        step.origin, step.source = f"a result of {step.accesses.label(value)}", value
    return None if base is types.GeneratorType else places.parts_of(value)
