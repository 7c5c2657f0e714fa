"""Reads attribute values, types and the tables at the end of a text from its syntax tree."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any

from lark import Token

from cutile.grammar.dtypes import DTYPES
from cutile.grammar.errors import Location, TileError
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.literals import KEYWORDS, RECORDS, default_unit, shorten, spell_name, unquote
from cutile.grammar.syntax import Source, number
from cutile.grammar.types import RegionType, TensorType, Type, ValueType
from cutile.grammar.validity import check_fields, check_value
from cutile.grammar.verifier import suggestion

_CLASSES = {record.name: cls for cls, record in RECORDS.items()}


class Reader:
    """Its methods take nodes of the syntax tree, and place each error at the token at fault."""

    def __init__(self, source: Source, tables: Iterable[Any]) -> None:
        self.source = source
        self.tables: dict[str, Any] = {}
        for entry in tables:
            key, *rest = entry.children
            if key.value in self.tables:
                raise self.error(key, f"{key} is defined twice", "remove or rename one")
            self.tables[key.value] = self.value(rest[0]) if entry.data == "alias" else self._location(*rest)

    def error(self, token: Token, message: str, fix: str) -> TileError:
        return TileError(message, fix, self.source.at(token))

    def entry(self, key: Token) -> Any:
        """What an `#alias` or a `!location` stands for."""
        if key.value not in self.tables:
            example = '"file.py":12' if key.type == "PLACE" else "tile.value<...>, above any alias that uses it"
            raise self.error(key, f"{shorten(key)} is not defined", f"after the kernel, add {shorten(key)} = {example}")
        return self.tables[key.value]

    def _location(self, file: Token, *numbers: Token) -> Location | None:
        if file == "none":
            return None
        values = [self.value(token) for token in numbers]
        if not values or not all(type(value) is int and value >= 0 for value in values):
            raise self.error(file, "this is not a location", 'write "file":line, "file":line:column or none')
        return Location(self.name(file), *values)

    def name(self, token: Token) -> str:
        try:
            return unquote(token)
        except TileError as error:
            raise error.at(self.source.at(token)) from None

    def value(self, node: Any) -> Any:
        if isinstance(node, Token):
            return self._atom(node)
        if node.data == "pair":
            return self.name(node.children[0]), self.value(node.children[1])
        if node.data == "list":
            return tuple(map(self.value, node.children))
        return self._record(*node.children) if node.data == "record" else self.mapping(node.children)

    def _atom(self, token: Token) -> Any:
        if token.type == "ALIAS":
            return self.entry(token)
        if token.type != "NUMBER":
            return KEYWORDS[token] if token in KEYWORDS else self.name(token)
        try:
            return number(token)
        except TileError as error:
            raise error.at(self.source.at(token)) from None

    def mapping(self, pairs: Iterable[Any]) -> dict[str, Any]:
        items: dict[str, Any] = {}
        for pair in pairs:
            key, value = self.value(pair)
            if key in items:
                raise self.error(pair.children[0], f"{shorten(spell_name(key))} is given twice", "remove one")
            items[key] = value
        return items

    def type(self, node: Any) -> Type | None:
        """The type of a value, or None for a bare `tile.region`, which its place implies."""
        token = node if isinstance(node, Token) else node.children[0]
        if token == RECORDS[RegionType].name and len(node.children) == 1:
            return None
        if token in DTYPES:
            return ValueType(DTYPES[token])
        found = self.value(node)
        if not isinstance(found, Type):
            otherwise = f"write a scalar type ({', '.join(DTYPES)}) or one such as tile.value<f32, [M: 64]>"
            names = {dtype.long_name: name for name, dtype in DTYPES.items()}
            fix = f"write {names[token]}" if token in names else otherwise
            raise self.error(token, f"{shorten(token)} is not the type of a value", fix)
        return found

    def _record(self, name: Token, *items: Any) -> Any:
        if name not in _CLASSES:
            fix = suggestion(name, _CLASSES, f"use one of {', '.join(_CLASSES)}")
            raise self.error(name, f"there is no type or record {shorten(name)}", fix)
        named = [item for item in items if not isinstance(item, Token) and item.data == "pair"]
        positional = [self.value(item) for item in items if isinstance(item, Token) or item.data != "pair"]
        try:
            return _build(_CLASSES[name], positional, self.mapping(named))
        except TileError as error:
            raise error.at(self.source.at(name)) from None


def _build(cls: type, positional: list[Any], named: dict[str, Any]) -> Any:
    record, names = RECORDS[cls], [field.name for field in fields(cls)]
    form = f"{record.name}<{', '.join(n if i < record.positional else f'{n}: ...' for i, n in enumerate(names))}>"
    given = dict(zip(names[: record.positional], positional, strict=False))
    if len(positional) > record.positional or given.keys() & named.keys():
        raise TileError(f"this {record.name} has too many unnamed fields", f"write {form}")
    given |= named
    for name in given:
        if name not in names:
            raise TileError(f"a {record.name} has no field {shorten(name)}", suggestion(name, names, f"write {form}"))
    for field in fields(cls):
        if field.default is MISSING and field.name not in given:
            raise TileError(f"this {record.name} lacks its {field.name}", f"write {form}")
    for name, value in given.items():
        if name in record.mappings and isinstance(value, dict):
            given[name] = tuple(value.items())
        elif cls is Layout and isinstance(value, tuple):
            given[name] = tuple(Digit(*d) if isinstance(d, tuple) and len(d) in (1, 3) else d for d in value)
    check_fields(cls, given)
    if cls is TensorType:
        given.setdefault("unit", default_unit(given["dims"]))
    built = cls(**given)
    check_value(built)
    return built
