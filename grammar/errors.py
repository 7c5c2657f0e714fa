"""Source locations, the one error that a user's mistake raises, and the wording that messages share."""

from __future__ import annotations

import linecache
import os
from contextlib import suppress
from dataclasses import dataclass, field

_LARGEST_SOURCE = 2**24


def _source_line(file: str, line: int) -> str:
    """A `.tile` text can name any file as its source, so this opens only a regular file of a sane size."""
    with suppress(OSError, LookupError, SyntaxError, ValueError):
        if file in linecache.cache or (os.path.isfile(file) and 0 < os.path.getsize(file) <= _LARGEST_SOURCE):
            return linecache.getline(file, line)
    return ""


@dataclass(frozen=True, slots=True)
class Location:
    """A place in the user's source. Lines and columns count from 1; column 0 means the whole line."""

    file: str
    line: int
    column: int = 0
    text: str | None = field(default=None, compare=False)  # the line itself, where no file holds it

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The source line with a caret under it, or nothing if the source is not at hand."""
        text = (_source_line(self.file, self.line) if self.text is None else self.text).rstrip()
        code = text.lstrip()
        if not code:
            return ""
        caret = max(self.column - 1 - (len(text) - len(code)), 0)
        first = max(caret - 80, 0)
        return f"\n    {code[first : first + 160].expandtabs(1)}\n    {' ' * (caret - first)}^"


class TileError(Exception):
    """A mistake in a kernel, its arguments or its schedule: where, what, and how to fix it."""

    def __init__(self, message: str, fix: str = "", location: Location | None = None) -> None:
        super().__init__(message, fix, location)
        self.message, self.fix, self.location = message, fix, location

    def at(self, location: Location | None) -> TileError:
        """This error, placed at `location` unless it has a place already."""
        self.location = self.location or location
        return self

    def __str__(self) -> str:
        text = f"{self.location}: {self.message}{self.location.excerpt()}" if self.location else self.message
        return f"{text}\nfix: {self.fix}" if self.fix else text


class SharedMemoryError(TileError):
    """A kernel needs more shared memory than a block has."""


def shorten(text: str, most: int = 160) -> str:
    """`text`, cut to fit in a message."""
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
