"""Reports the frames and instructions that one thread runs, beside any debugger or coverage tool."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Container
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from cutile.grammar.errors import TileError
from cutile.language.context import is_ours

T = TypeVar("T")

# 3.10 copies a frame's variables before a trace function runs, and writes them back after it. That would undo another
# thread's change to a shared cell, unless the function's last act, with no call after it, is to renew the copy.
_WRITES_BACK = sys.version_info < (3, 11)
_SEEN_OF_OURS: set[str] = set()  # modules


class Observer(Protocol):
    @property
    def frames(self) -> Container[FrameType]:
        """Those whose instructions it wants."""

    def starts(self, frame: FrameType) -> bool:
        """Told of a frame that starts or resumes outside the tile language. Says whether it wants it."""

    def step(self, frame: FrameType, offset: int) -> None:
        """Told of an instruction before it runs."""


def observe(observer: Observer, function: Callable[[], T]) -> T:
    if sys.version_info >= (3, 15):
        raise TileError(f"cutile cannot trace on Python {sys.version.split()[0]}", "use Python 3.10 to 3.14")
    # At a debugger's prompt, Python reports nothing unless asked to, and the debugger must not be entered again.
    debugger = sys.gettrace()
    code = getattr(debugger, "__code__", None)
    at_prompt = code and any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))
    try:
        if at_prompt:
            sys.settrace(None)
        run = _MONITOR.run if sys.version_info >= (3, 12) else _TraceFunction().run
        result: T = sys.call_tracing(run, (observer, function))
        return result
    finally:
        if at_prompt:
            sys.settrace(debugger)


class _Monitor:
    """From 3.12. `sys.monitoring` reports on every thread at once, so it is on while any of them traces.

    CPython drops instructions in two ways if another tool is present: the first of a line whose last listener leaves,
    and all of a function that comes to have a second tool. So this listens to lines too, and begins as two tools.
    """

    def __init__(self) -> None:
        self.api: Any = getattr(sys, "monitoring", None)
        self.tool = self.idle_tool = 0
        self.users: set[Observer] = set()
        self.codes: list[CodeType] = []
        self.thread, self.lock = threading.local(), threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))

    def run(self, observer: Observer, function: Callable[[], T]) -> T:
        outer, self.thread.observer = getattr(self.thread, "observer", None), observer
        try:
            self._update(self.users.add, observer)
            return function()
        finally:
            self.thread.observer = outer
            self._update(self.users.discard, observer)

    def _update(self, change: Callable[[Observer], None], observer: Observer) -> None:
        api, events = self.api, self.api.events
        with self.lock:
            change(observer)
            if api.get_tool(self.tool) != "cutile":
                self.tool, self.idle_tool, *_ = (tool for tool in (4, 3, 5, 2, 1, 0) if api.get_tool(tool) is None)
                api.use_tool_id(self.idle_tool, "cutile (idle)")
                api.use_tool_id(self.tool, "cutile")
                api.register_callback(self.tool, events.PY_START, self._on_start)
                api.register_callback(self.tool, events.PY_RESUME, self._on_start)
                api.register_callback(self.tool, events.INSTRUCTION, self._on_instruction)
            for tool in (self.idle_tool, self.tool):
                api.set_events(tool, events.PY_START | events.PY_RESUME if self.users else 0)
            while self.codes and not self.users:
                api.set_local_events(self.tool, self.codes.pop(), 0)

    def _on_start(self, code: CodeType, offset: int) -> object:
        frame, observer = sys._getframe(1), getattr(self.thread, "observer", None)
        if is_ours(frame):
            return self.api.DISABLE
        if observer and observer.starts(frame) and not self.api.get_local_events(self.tool, code):
            self.codes.append(code)
            self.api.set_local_events(self.tool, code, self.api.events.INSTRUCTION | self.api.events.LINE)
        return None

    def _on_instruction(self, code: CodeType, offset: int) -> None:
        frame, observer = sys._getframe(1), getattr(self.thread, "observer", None)
        if observer and frame in observer.frames:
            observer.step(frame, offset)


_MONITOR = _Monitor()


class _TraceFunction:
    """Before 3.12. A thread has one trace function, so this one passes events on to the one that it displaces."""

    def run(self, observer: Observer, function: Callable[[], T]) -> T:
        def hook(frame: FrameType, event: str, argument: object) -> Any:  # this runs thousands of times
            if self.displaced is None and frame.f_globals.get("__name__") in _SEEN_OF_OURS:
                return None
            theirs = self.displaced and self._pass_on(self.displaced, frame, event, argument)
            frame.f_trace = self._local(frame, theirs) if self._wants(frame) else theirs
            if _WRITES_BACK and frame.f_code.co_freevars:
                _ = frame.f_locals
            return None

        self.observer, self.displaced, self.hook = observer, sys.gettrace(), hook
        sys.settrace(hook)
        try:
            result = function()
            if sys.gettrace() is not self.hook:
                raise TileError("Python's trace function was replaced during this trace", "set it outside the kernel")
            return result
        finally:
            sys.settrace(self.displaced)

    def _wants(self, frame: FrameType) -> bool:
        if is_ours(frame):
            _SEEN_OF_OURS.add(frame.f_globals["__name__"])
            return False
        if "settrace" in frame.f_code.co_names and sys.getprofile() is None:  # as `breakpoint()` does
            sys.setprofile(lambda _, event, called: self._after_settrace(frame, event, called))
        return self.observer.starts(frame)

    def _local(self, frame: FrameType, theirs: Any) -> Callable[[FrameType, str, object], Any]:
        def on_event(frame: FrameType, event: str, argument: object) -> None:
            if event == "opcode":
                self.observer.step(frame, frame.f_lasti)
            elif theirs:
                self._pass_on(theirs, frame, event, argument)
                return
            if _WRITES_BACK and frame.f_code.co_freevars:
                _ = frame.f_locals

        frame.f_trace_opcodes, frame.f_trace_lines = True, theirs is not None
        return on_event

    def _pass_on(self, theirs: Any, frame: FrameType, event: str, argument: object) -> Any:
        try:
            return theirs(frame, event, argument)
        finally:
            if sys.gettrace() is self.displaced:  # as coverage.py's puts itself back
                sys.settrace(self.hook)
            elif sys.gettrace() is not self.hook:
                self._take_back(frame)

    def _after_settrace(self, caller: FrameType, event: str, called: object) -> None:
        if event == "c_return" and called is sys.settrace and sys.gettrace() is not self.hook:
            self._take_back(caller)
        if event == "return" and sys._getframe(2) is caller:
            sys.setprofile(None)

    def _take_back(self, innermost: FrameType) -> None:
        self.displaced = sys.gettrace()
        sys.settrace(self.hook)
        for frame, _ in traceback.walk_stack(innermost):
            if frame in self.observer.frames and getattr(frame.f_trace, "__module__", None) != __name__:
                frame.f_trace = self._local(frame, frame.f_trace)
