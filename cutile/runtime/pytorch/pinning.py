"""Carries Python objects out of code that Dynamo traces, to a function that it runs for real.

Such a function can be passed only literals. So `pinned` puts a number in place of each other object, under a guard that
makes Dynamo trace again for a different one, and `unpinned` puts the objects back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import UserDefinedObjectVariable
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cutile.common.constants import contents
from cutile.grammar.errors import TileError
from cutile.runtime.watchers import is_traced

Pin = tuple[str, Any]

_LITERALS = (type(None), bool, int, float, str)
_SYMBOLS = (torch.SymBool, torch.SymInt, torch.SymFloat)
_FROM_PARTS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "dict": lambda *items: dict(items),
    "record": lambda kind, items: kind(*items),
    "size": torch.Size,
    "range": range,
    "method": MethodType,
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
}

_objects: dict[int, Any] = {}
_latest: list[int | None] = [None]  # Dynamo traces in one thread at a time


class Unpinned(Exception):
    """An object that the traced code makes or changes is not real yet, and some kinds Dynamo does not keep whole."""


def _holds_only_literals(function: FunctionType) -> bool:
    held = [*map(contents, function.__closure__ or ()), *(function.__defaults__ or ())]
    return all(type(x) in _LITERALS for x in [*held, *(function.__kwdefaults__ or {}).values()])


def variable_of(context: Any, local: str) -> Any:
    return context.get_local(local)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def translator_of(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _take_value(context: Any) -> None:
    """Runs while Dynamo traces `pinned`."""
    variable, effects = variable_of(context, "value"), translator_of(context).output.side_effects
    is_object = variable.source and isinstance(variable, UserDefinedObjectVariable)
    _latest[0] = None
    if not (is_object or variable.is_python_constant()) or effects.has_pending_mutation(variable):
        return
    value = variable.value if is_object else variable.as_python_constant()
    if variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    elif isinstance(value, FunctionType) and not _holds_only_literals(value):
        return
    _objects[id(value)], _latest[0] = value, id(value)


def _taken() -> int | None:
    return _latest[0]


torch.compiler.assume_constant_result(_taken)


def _parts(value: Any) -> tuple[str, Any] | None:
    """What a value is made of, for the kinds that are often new objects at each call."""
    if type(value) is tuple or type(value) is list:
        return "tuple" if type(value) is tuple else "list", value
    if type(value) is dict:
        return "dict", list(value.items())
    if isinstance(value, torch.Size):
        return "size", [tuple(value)]
    if isinstance(value, tuple) and hasattr(type(value), "_fields"):
        return "record", [type(value), tuple(value)]
    if isinstance(value, range):
        return "range", [value.start, value.stop, value.step]
    if isinstance(value, MethodType):
        return "method", [value.__func__, value.__self__]
    return ("partial", [value.func, value.args, value.keywords]) if isinstance(value, functools.partial) else None


def pinned(value: Any) -> Pin:
    """A constant as nested tuples of literals."""
    if type(value) in _LITERALS or isinstance(value, _SYMBOLS):
        return "itself", value if value is None or type(value) is str else guard_scalar(value)
    if isinstance(value, torch.Tensor):
        raise TileError("a constant of a kernel is a tensor", "make it an operand, or pass a Python number")
    if (made := _parts(value)) is not None:
        return made[0], tuple([pinned(part) for part in made[1]])
    if not is_traced():
        return "itself", value
    comptime(_take_value)
    return "object", _taken()


def unpinned(pin: Pin) -> Any:
    kind, held = pin
    if kind in _FROM_PARTS:
        return _FROM_PARTS[kind](*map(unpinned, held))
    if kind == "object" and held is None:
        raise Unpinned
    return _objects[held] if kind == "object" else held
