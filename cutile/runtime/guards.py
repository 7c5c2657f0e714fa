"""Notices when anything that a kernel's function reads has changed since it was traced.

A guard follows the names in the function's bytecode to globals, closure cells and their attributes, and from there
into helpers, containers and objects. It compiles what it finds into one expression of identity tests. If it meets
something that it cannot watch, it never holds, and the kernel is traced at every call.
"""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import operator
import types
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from cutile.runtime.constants import MISSING, PLAIN_TYPES, WRAPPERS, contents, same

_MOST_VALUES = 4096
_LARGEST_ARRAY_BYTES = 2**20

_INERT = (
    *(float, complex, types.EllipsisType, types.NotImplementedType, types.CodeType, np.generic, np.dtype, np.ufunc),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(namedtuple("Record", "field"))["field"]),
)
_COLLECTIONS = (list, set, deque)
_TRANSPARENT = {object, tuple, frozenset, dict, OrderedDict, defaultdict, types.SimpleNamespace, *_COLLECTIONS}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Code in these packages is taken not to change, and to compute its results from its arguments alone.
_PURE_PACKAGES = {
    *("_abc", "_collections", "_functools", "_operator", "abc", "builtins", "cmath", "collections", "contextlib"),
    *("copy", "cutile", "dataclasses", "enum", "fractions", "functools", "itertools", "math", "ml_dtypes", "numbers"),
    *("numpy", "operator", "reprlib", "types", "typing"),
}
_IMPURE_NAMES = frozenset({"__import__", "eval", "exec", "fromfile", "globals", "input", "load", "loadtxt", "open"})
_BOOKKEEPING = {  # what Python keeps in a class for its own use
    *("__abstractmethods__", "__annotations__", "__dataclass_fields__", "__dataclass_params__", "__dict__"),
    *("__orig_bases__", "__repr__", "__weakref__", "_abc_impl"),
}


class _Unsure(Exception):
    pass


def _is_pure_module(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _PURE_PACKAGES and not name.startswith("numpy.random")


def _is_ours(value: object) -> bool:
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "cutile"


def _reads(code: types.CodeType, free: frozenset[str]) -> Iterator[tuple[str, ...]]:
    """Each ("global" | "cell" | "import", name, *attributes) that code reads. Only the cells in `free` count."""
    instructions = [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            yield "import", "." * instructions[position - 2].argval + instruction.argval
        is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        is_cell = instruction.opname.startswith("LOAD") and instruction.opname.endswith("DEREF")
        if is_global or (is_cell and instruction.argval in free):
            chain = itertools.takewhile(_loads_attribute, itertools.islice(instructions, position + 1, None))
            yield "global" if is_global else "cell", instruction.argval, *(link.argval for link in chain)
    for nested in code.co_consts:
        if isinstance(nested, types.CodeType):
            yield from _reads(nested, free.intersection(nested.co_freevars))


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target


@functools.lru_cache(maxsize=1024)
def _distinct_reads(code: types.CodeType) -> tuple[tuple[str, ...], ...]:
    return tuple(dict.fromkeys(_reads(code, frozenset(code.co_freevars))))


def _same_items(collection: Any, items: list[Any]) -> bool:
    return len(collection) == len(items) and all(map(operator.is_, collection, items))


class Guard:
    """Watches what some values can reach. `holds()` is true until any of it changes."""

    def __init__(self, function: Callable[..., Any], others: Mapping[str, Any]) -> None:
        self.unsure: str | None = None
        self._tests: dict[str, str] = {}  # the source of each test, and the name of what it watches
        self._scope: dict[str, Any] = {"same_items": _same_items, "same": same, "missing": MISSING}
        self._seen: dict[int, Any] = {}
        self._pending = deque((value, name) for name, value in others.items())
        try:
            if isinstance(function, types.FunctionType):
                self._function(function, function.__name__)
            else:
                self._pending.append((function, "the kernel"))
            while self._pending:
                self._visit(*self._pending.popleft())
        except _Unsure as reason:
            self.unsure, self._tests = str(reason), {"False": ""}
        self.holds = self._compile(" and ".join(self._tests) or "True")

    def reason(self) -> str:
        """Why the guard does not hold."""
        changed = (f"{name} changed" for test, name in self._tests.items() if not self._compile(test)())
        return self.unsure or next(changed, "something that it reads changed")

    def _compile(self, test: str) -> Callable[[], bool]:
        """Tests name objects through the scope. The only text in them that is not ours is checked identifiers."""
        exec(f"def holds():\n try: return {test}\n except Exception: return False", self._scope)
        return self._scope.pop("holds")  # type: ignore[no-any-return]

    def _name(self, value: Any) -> str:
        name = f"v{id(value)}"
        self._scope[name] = value
        return name

    def _watch(self, source: str, value: Any, name: str) -> None:
        """Adds the test that `source` still gives `value`, and goes on into the value."""
        before = self._name(value)
        self._tests.setdefault(f"({source} is {before} or same({source}, {before}))", name)
        self._pending.append((value, name))

    def _visit(self, value: Any, name: str) -> None:
        if type(value) in PLAIN_TYPES or value is MISSING or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_VALUES:
            raise _Unsure(f"it can reach more than {_MOST_VALUES} objects, through {name}")
        if isinstance(value, types.ModuleType):
            self._module(value, name)
        elif isinstance(value, type):
            self._class(value, name)
        elif isinstance(value, types.FunctionType | types.BuiltinFunctionType | type(np.sum)):
            self._callable(value, name)
        elif isinstance(value, np.ndarray):
            self._array(value, name)
        elif isinstance(value, Enum):
            self._pending += [(value.value, name), (type(value), name)]
        elif type(value) in WRAPPERS:
            self._pending += [(getattr(value, part), name) for part in WRAPPERS[type(value)]]
        elif not _is_inert(value):
            self._instance(value, name)

    def _module(self, module: types.ModuleType, name: str) -> None:
        if not _is_pure_module(module.__name__):
            self._namespace(vars(module), name, lambda key: not key.startswith("__"))

    def _class(self, kind: type, name: str) -> None:
        if _is_pure_module(kind.__module__):
            return
        if not _is_written_in_python(kind):
            raise _Unsure(f"it reads {name}, a {kind.__name__}, whose state cannot be watched")
        if issubclass(kind, Enum):  # its members are fixed, so only its methods matter
            self._pending += [(x, name) for x in vars(kind).values() if isinstance(x, types.FunctionType | property)]
            return
        self._namespace(vars(kind), name, lambda key: key not in _BOOKKEEPING)
        self._pending += [(base, name) for base in kind.__bases__]

    def _namespace(self, entries: Mapping[str, Any], name: str, matters: Callable[[str], bool]) -> None:
        self._same_items(entries.keys(), name)
        self._same_items(entries.values(), name)
        self._pending += [(value, f"{name}.{key}") for key, value in entries.items() if matters(key)]

    def _same_items(self, collection: Any, name: str) -> None:
        self._tests[f"same_items({self._name(collection)}, {self._name(list(collection))})"] = name

    def _callable(self, function: Any, name: str) -> None:
        owner = getattr(function, "__self__", None)
        is_python = isinstance(function, types.FunctionType)
        if owner is not None and not isinstance(owner, types.ModuleType):
            self._pending.append((owner, name))
        elif is_python and not _is_pure_module(function.__globals__.get("__name__")):
            self._function(function, name)
        elif is_python and function.__name__ not in _IMPURE_NAMES:
            self._pending += [(contents(cell), name) for cell in function.__closure__ or ()]
        elif not _is_pure_module(function.__module__) or function.__name__ in _IMPURE_NAMES:
            raise _Unsure(f"it calls {name}, whose result may change from call to call")

    def _function(self, function: types.FunctionType, name: str) -> None:
        code, this = function.__code__, self._name(function)
        self._tests[f"{this}.__code__ is {self._name(code)}"] = f"the code of {name}"
        if function.__defaults__:
            self._watch(f"{this}.__defaults__", function.__defaults__, f"a default of {name}")
        for key, default in (function.__kwdefaults__ or {}).items():
            self._watch(f"{this}.__kwdefaults__[{self._name(key)}]", default, f"the default of {key}")
        if vars(function):
            self._pending.append((vars(function), f"an attribute of {name}"))
        for place, root, *attributes in _distinct_reads(code):
            if place == "import":
                self._import(function, root)
            elif place == "cell":
                cell = (function.__closure__ or ())[code.co_freevars.index(root)]
                if (value := contents(cell)) is not MISSING:
                    self._chain(f"{self._name(cell)}.cell_contents", value, root, attributes)
            else:
                self._global(function, root, attributes)

    def _import(self, function: types.FunctionType, module: str) -> None:
        if not _is_pure_module(module):
            raise _Unsure(f"{function.__name__} imports {module} as it runs")

    def _global(self, function: types.FunctionType, name: str, attributes: list[str]) -> None:
        namespace, key = function.__globals__, self._name(name)
        if name in namespace:
            self._chain(f"{self._name(namespace)}[{key}]", namespace[name], name, attributes)
        else:
            self._tests[f"{key} not in {self._name(namespace)}"] = name
            self._pending.append((getattr(builtins, name, None), name))

    def _chain(self, source: str, value: Any, name: str, attributes: list[str]) -> None:
        """Watches what `name.a.b` gives, and nothing else of `name` or `name.a`."""
        for attribute in attributes:
            if _is_ours(value) or not attribute.isidentifier():
                break
            try:
                inner = getattr(value, attribute)
            except Exception:  # tracing will meet the same, if it gets there
                break
            if not same(inner, getattr(value, attribute)):  # made anew each time, like an array's transpose
                break
            source, value, name = f"{source}.{attribute}", inner, f"{name}.{attribute}"
        self._watch(source, value, name)

    def _array(self, array: Any, name: str) -> None:
        if type(array) is not np.ndarray or array.dtype.hasobject or array.nbytes > _LARGEST_ARRAY_BYTES:
            raise _Unsure(f"it reads {name}, an array that is too large or too general to compare")
        this, before = self._name(array), self._name((array.shape, array.dtype, array.tobytes()))
        self._tests[f"({this}.shape, {this}.dtype, {this}.tobytes()) == {before}"] = name

    def _instance(self, value: Any, name: str) -> None:
        kind = type(value)
        if not all(base in _TRANSPARENT or _is_written_in_python(base) for base in kind.__mro__):
            raise _Unsure(f"it reads {name}, a {kind.__name__}, whose state cannot be watched")
        self._watch(f"type({self._name(value)})", kind, name)
        if isinstance(value, dict):
            self._namespace(value, name, lambda key: True)
            self._pending += [(key, name) for key in value]
        elif isinstance(value, (tuple, frozenset, *_COLLECTIONS)):
            if isinstance(value, _COLLECTIONS):
                self._same_items(value, name)
            self._pending += [(item, f"an item of {name}") for item in value]
        if hasattr(value, "__dict__"):
            self._watch(f"{self._name(value)}.__dict__", vars(value), name)
        for base in kind.__mro__[:-1]:
            for slot, member in vars(base).items():
                if isinstance(member, types.MemberDescriptorType) and slot != "__dict__":
                    source = f"getattr({self._name(value)}, {self._name(slot)}, missing)"
                    self._watch(source, getattr(value, slot, MISSING), f"{name}.{slot}")


def _is_written_in_python(kind: type) -> bool:
    """Whether a class keeps all its state in attributes. Those from C have their own `__new__` or are immutable."""
    has_native_new = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not has_native_new


def _is_inert(value: Any) -> bool:
    """Whether a value never changes: a number, a descriptor, a dtype, or one of cutile's own records."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name.startswith(("cutile.language.specs.", "cutile.grammar.")) or name == "torch.dtype":
        return True
    return isinstance(value, _INERT) and not isinstance(value, np.void)  # a record is a view of its array
