"""Shows a `TileError` at the user's line, with none of cutile's frames in its traceback."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

from cutile.grammar.errors import Location, TileError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _is_ours(frame: FrameType, *others: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("cutile", "contextlib", *others)


def callers_frame() -> FrameType | None:
    """The user's, which may have come here by way of PyTorch."""
    frame = sys._getframe().f_back  # a generator that is left unfinished would keep the frames past a collection
    while frame and _is_ours(frame, "torch"):
        frame = frame.f_back
    return frame


def present(error: TileError) -> None:
    """Readies an error that is being handled for a bare `raise`, which adds no frame of its own.

    Python 3.10 keeps the traceback apart from the error and re-raises with that, so there cutile's frames remain.
    """
    caller = callers_frame()
    if caller is not None and caller.f_globals.get("__package__") != "click":  # a command has no line to show
        error.at(Location(caller.f_code.co_filename, caller.f_lineno))
    entries, entry = [], error.__traceback__
    while entry is not None:
        if not _is_ours(entry.tb_frame):
            entries.append(entry)
        entry = entry.tb_next
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__, error.__suppress_context__ = kept, True


def user_facing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks a function that users call, so that its `TileError`s are presented."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except TileError as error:
            present(error)
            raise

    return call
