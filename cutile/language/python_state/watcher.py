"""Works out, from the instructions that a kernel's Python runs, which places it reads and assigns.

Python code is watched instruction by instruction, whoever wrote it. What it asks of native code goes to `operations`.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FrameType
from typing import Any, TypeVar

from cutile.common.constants import MISSING
from cutile.grammar.nodes import LocalName, Value
from cutile.language.python_state import hooks, natives, places
from cutile.language.python_state.accesses import Accesses, Step
from cutile.language.python_state.bytecode import Instruction, decode, slots, variables
from cutile.language.python_state.operations import note_access, note_call, note_native
from cutile.language.tiles import Tile

T = TypeVar("T")


def note_entry(accesses: Accesses, function: Callable[..., object]) -> None:
    """Reads what a function from outside brings to a call that no watched frame makes."""
    for each in (function, inspect.unwrap(function)):
        accesses.follow(each, "self")
        note_call(Step(accesses), each, [], {})


def _is_stateless(value: Any) -> bool:
    return type(value) in places.ATOMS or (type(value) is Tile and not (value.is_number or value.began_as_number))


def _interrupts(frame: FrameType) -> bool:
    """Whether a frame runs of its own accord: a finaliser, or a callback of a signal, a collection or a dead object."""
    return frame.f_code.co_name == "__del__" or any(
        each is frame.f_back
        or (type(each) is dict and "uncollectable" in each)
        or (issubclass(type(each), weakref.ref) and weakref.ref.__call__(each) is None)
        for each in slots(frame, range(frame.f_code.co_argcount))
    )


class Watcher:
    """Calls functions, and notes in `accesses` what they do."""

    def __init__(self, accesses: Accesses) -> None:
        self.accesses = accesses
        self.frames: dict[FrameType, dict[int, Instruction]] = {}
        self._running: dict[FrameType, Step] = {}  # the instruction that each frame is in the middle of
        self._ignored: set[FrameType] = set()
        self._paused = False
        self.local_names: dict[Value, str] = {}  # of the tiles that functions held as they returned

    def call(self, function: Callable[..., T], arguments: Sequence[object], constants: Mapping[str, object]) -> T:
        for name, value in constants.items():
            self.accesses.follow(value, name)
        note_entry(self.accesses, function)
        result = hooks.observe(self, lambda: function(*arguments, **constants))
        self.accesses.require_no_refusal()
        if any(step.origin for step in self._running.values()):
            self.accesses.doubt("code that is not watched raises an exception")
        return result

    def starts(self, frame: FrameType) -> bool:
        caller, module = frame.f_back, frame.f_globals.get("__name__")
        if self._paused:
            return False
        if frame in self.frames:  # a generator resumes
            return True
        is_for_us = caller not in self.frames and places.is_library_code(frame.f_globals)  # the language uses some too
        if caller in self._ignored or (natives.is_unwatched_module(module) if is_for_us else _interrupts(frame)):
            self._ignored.add(frame)
        if is_for_us or frame in self._ignored:
            return False
        self.accesses.follow(frame.f_globals, "globals()")
        self.frames[frame] = decode(frame.f_code)
        return True

    def step(self, frame: FrameType, offset: int) -> None:
        instruction = self.frames[frame].get(offset)
        if instruction is None:
            return
        self._paused = False
        if previous := self._running.pop(frame, None):
            previous.finish(slots(frame, instruction.top)[0] if previous.origin and instruction.top else MISSING)
        if not instruction.action:
            return
        if instruction.action == "return" and not frame.f_code.co_name.endswith("comp>"):  # 3.12 has no such frames
            held = zip(slots(frame, range(len(names := variables(frame.f_code)))), names, strict=True)
            self.local_names |= {x.raw: LocalName(name) for x, name in held if type(x) is Tile}
        operands = slots(frame, instruction.operands)
        if operands and instruction.action != "return" and all(map(_is_stateless, operands)):  # as most are
            return
        self._running[frame] = step = Step(self.accesses, frame)
        self._perform(step, frame, instruction, operands)
        self._paused = step.is_unwatched

    def _perform(self, step: Step, frame: FrameType, instruction: Instruction, operands: list[Any]) -> None:
        name = instruction.name
        match instruction.action:
            case "getattr" | "setattr" as action:
                note_access(step, operands[0], name, assigns=action == "setattr")
            case "call":
                values = [each for each in operands if each is not MISSING]
                names = values.pop() if name is None else name
                first = len(values) - len(names)
                note_call(step, values[0], values[1:first], dict(zip(names, values[first:], strict=True)))
            case "call_unpacking":
                callee, positional, *named = (each for each in operands if each is not MISSING)
                is_listed = type(positional) in (tuple, list)
                note_native(step, "iter" if is_listed else "call", [positional, *named])
                note_call(step, callee, [*positional] if is_listed else [], named[0] if named else {})
            case "return" | "yield" as action:
                caller = self._running.get(frame.f_back or frame)
                if caller is None or caller.reads_results:
                    note_native(caller or step, "call", operands)
                if action == "return":
                    del self.frames[frame], self._running[frame]
            case "import":
                step.by_result(
                    name or ".", lambda module: places.item(sys.modules, getattr(module, "__name__", ""), name)
                )
            case "getslice" | "setslice" as action:
                note_native(step, f"{action[:3]}item", [operands[0], slice(*operands[1:3]), *operands[3:]])
            case action if action.endswith(("_name", "_global", "_cell", "_function")):
                self._variable(step, frame, action, name, operands)
            case action:
                note_native(step, action, operands)

    def _variable(self, step: Step, frame: FrameType, action: str, name: str, operands: list[Any]) -> None:
        accesses, code = self.accesses, frame.f_code
        touch = step.read if action.startswith("load") else step.assign
        if action == "make_function":
            held = slots(frame, range(len(variables(code)) - len(code.co_freevars)))
            accesses.own_cells.update((id(x), x) for x in held if type(x) is CellType and not accesses.follows(x))
        elif action.endswith("_cell"):
            if name in code.co_freevars and id(operands[0]) not in accesses.own_cells:
                accesses.follow(operands[0], name)
            touch(places.cell(operands[0], name))
        elif action.endswith("_name") and not code.co_flags & inspect.CO_OPTIMIZED and type(frame.f_locals) is dict:
            touch(places.item(frame.f_locals, name, name))
        if action == "store_global":
            step.assign(places.item(frame.f_globals, name, name))
        elif action == "load_name":
            _load_global(step, frame, name)


def _load_global(step: Step, frame: FrameType, name: str) -> None:
    """Python's builtins, and the functions and classes that a library's code names, are taken not to change."""
    place = places.item(frame.f_globals, name, name)
    if callable(value := place.get()) and places.is_library_code(frame.f_globals):
        step.accesses.follow(value, name)
    elif step.read(place) is MISSING and getattr(frame.f_builtins.get(name), "__module__", None) != "builtins":
        step.accesses.follow(frame.f_builtins, "builtins")
        step.read(places.item(frame.f_builtins, name, name))
