"""How names, strings, numbers, types and other attribute values are spelled in the IR's text."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

from cutile.grammar.dtypes import DTYPES, DType
from cutile.grammar.errors import TileError
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.schedule import ResolvedSchedule
from cutile.grammar.types import Axis, BufferType, HandleType, Projection, RegionType, TensorType, Type, ValueType


class Record(NamedTuple):
    """A dataclass, written `name<first, second, field: value>`. The fields in `mappings` are pairs shown in braces."""

    name: str
    positional: int
    mappings: tuple[str, ...] = ()


RECORDS: dict[type, Record] = {
    Axis: Record("tile.axis", 0),
    Projection: Record("tile.map", 1, ("terms",)),
    TensorType: Record("tile.tensor", 2),
    ValueType: Record("tile.value", 2),
    RegionType: Record("tile.region", 1, ("routes",)),
    BufferType: Record("stage.buffer", 2),
    HandleType: Record("stage.handle", 1),
    ResolvedSchedule: Record("stage.schedule", 0),
    Layout: Record("hopper.layout", 0),
}

KEYWORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan, **DTYPES}

Aliases = dict[Layout, str]

_BARE = re.compile(r"[^\W\d]\w*")
_ESCAPES = {"\\": "\\", '"': '"', "\n": "n", "\r": "r", "\t": "t"}
_UNESCAPES = {letter: character for character, letter in _ESCAPES.items()}
_ESCAPE = re.compile(r"\\(?:u\{([0-9a-fA-F]{1,6})\}|(.))")


def quote(text: str) -> str:
    def escaped(character: str) -> str:
        if character in _ESCAPES:
            return "\\" + _ESCAPES[character]
        return character if character.isprintable() else f"\\u{{{ord(character):x}}}"

    return f'"{"".join(map(escaped, text))}"'


def unquote(token: str) -> str:
    """The text that a bare or quoted name stands for."""

    def unescaped(match: re.Match[str]) -> str:
        code, letter = match.groups()
        if code and int(code, 16) <= sys.maxunicode:
            return chr(int(code, 16))
        if letter not in _UNESCAPES:
            raise TileError(f"{match[0]} is not an escape", r"use \\, \", \n, \r, \t, or a code point as in \u{1f600}")
        return _UNESCAPES[letter]

    return _ESCAPE.sub(unescaped, token[1:-1]) if token.startswith('"') else token


def spell_name(name: str) -> str:
    """A key, or the name of a value or a kernel. Keywords mean nothing in those places."""
    return name if _BARE.fullmatch(name) else quote(name)


def default_unit(dims: tuple[Any, ...]) -> int | None:
    """The `unit` of a tensor whose text gives none."""
    return len(dims) - 1 if dims else None


def spell(value: Any, aliases: Aliases | None = None) -> str:
    """An attribute value. Given `aliases`, layouts are entered there and spelled by number."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return quote(value) if value in KEYWORDS else spell_name(value)
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, DType):
        return value.name
    if isinstance(value, Digit) and value.axis is None:
        return f"[{value.size}]"
    if isinstance(value, tuple):
        return f"[{', '.join(spell_items(value, aliases))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(spell_items(value, aliases))}}}"
    if isinstance(value, Layout) and aliases is not None:
        return aliases.setdefault(value, f"#{len(aliases)}")
    return _spell_record(value, aliases) if type(value) in RECORDS else repr(value)


def spell_items(value: tuple[Any, ...] | dict[str, Any], aliases: Aliases | None) -> list[str]:
    """What stands between the commas of a list or a dict. A list of pairs, such as a shape, is spelled with colons."""
    if isinstance(value, dict):
        return _spell_pairs(value.items(), aliases)
    if all(type(item) is tuple and len(item) == 2 and isinstance(item[0], str) for item in value):
        return _spell_pairs(value, aliases)
    return [spell(item, aliases) for item in value]


def _spell_pairs(pairs: Iterable[tuple[str, Any]], aliases: Aliases | None) -> list[str]:
    return [f"{spell_name(str(key))}: {spell(item, aliases)}" for key, item in pairs]


def _spell_record(value: Any, aliases: Aliases | None) -> str:
    record, parts = RECORDS[type(value)], []
    for position, field in enumerate(fields(value)):
        content = getattr(value, field.name)
        shown = dict(content) if field.name in record.mappings else content
        if position < record.positional:
            parts.append(spell(shown, aliases))
        elif content != (default_unit(value.dims) if field.name == "unit" else field.default):
            parts.append(f"{field.name}: {spell(shown, aliases)}")
    return f"{record.name}<{', '.join(parts)}>" if parts else record.name


def spell_type(type: Type, aliases: Aliases | None = None) -> str:
    """The type of a value, where a bare element type stands for a scalar."""
    if isinstance(type, ValueType) and not type.shape and type.layout is None:
        return type.dtype.name
    return spell(type, aliases)
