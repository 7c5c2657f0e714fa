"""Reads attribute values, types and the tables at the end of a text from its syntax tree."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any

from cutile.grammar.dtypes import DTYPES
from cutile.grammar.errors import Location, TileError, shorten
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.literals import KEYWORDS, RECORDS, default_unit, spell_name, unquote
from cutile.grammar.syntax import Node, Source, Token
from cutile.grammar.types import RegionType, TensorType, Type, ValueType
from cutile.grammar.validity import check_fields, check_value
from cutile.grammar.verifier import suggestion

_CLASSES = {record.name: cls for cls, record in RECORDS.items()}
_SCALARS = {name: ValueType(dtype) for name, dtype in DTYPES.items()}


class Reader:
    """Its methods take nodes of the syntax tree, and place each error at the token at fault."""

    def __init__(self, source: Source, tables: Iterable[Node]) -> None:
        self.source, self.words = source, source.words
        self.tables: dict[str, Any] = {}
        self.records: dict[str, Any] = {}  # by their text: most are types, which recur
        for rule, key, *rest in tables:
            if self.words[key] in self.tables:
                raise source.error(key, f"{self.words[key]} is defined twice", "remove or rename one")
            self.tables[self.words[key]] = self.value(rest[0]) if rule == "alias" else self._location(*rest)

    def shown(self, token: Token) -> str:
        return shorten(self.words[token])

    def entry(self, key: Token) -> Any:
        """What an `#alias` or a `!location` stands for."""
        if self.words[key] not in self.tables:
            name = self.shown(key)
            example = '"file.py":12' if name[0] == "!" else "tile.value<...>, above any alias that uses it"
            raise self.source.error(key, f"{name} is not defined", f"after the kernel, add {name} = {example}")
        return self.tables[self.words[key]]

    def _location(self, file: Token, *numbers: Token) -> Location | None:
        if self.words[file] == "none":
            return None
        values = [self.value(token) for token in numbers]
        if not values or not all(type(value) is int and value >= 0 for value in values):
            raise self.source.error(file, "this is not a location", 'write "file":line, "file":line:column or none')
        return Location(self.name(file), *values)

    def name(self, token: Token) -> str:
        try:
            return unquote(self.words[token])
        except TileError as error:
            raise error.at(self.source.at(token)) from None

    def value(self, node: Node | Token) -> Any:
        if isinstance(node, Token):
            return self._atom(node)
        rule, *children = node
        if rule == "pair":
            return self.name(children[0]), self.value(children[1])
        if rule == "list":
            return tuple(map(self.value, children))
        if rule == "dict":
            return self.mapping(children)
        if (text := self.source.record_text(children[0])) not in self.records:
            self.records[text] = self._record(*children)
        return self.records[text]

    def _atom(self, token: Token) -> Any:
        terminal, word = self.source.terminals[token], self.words[token]
        if terminal == "ALIAS":
            return self.entry(token)
        if terminal == "NUMBER":
            return self.source.number(token)
        return KEYWORDS[word] if word in KEYWORDS else self.name(token)

    def mapping(self, pairs: Iterable[Node]) -> dict[str, Any]:
        items: dict[str, Any] = {}
        for pair in pairs:
            key, value = self.value(pair)
            if key in items:
                raise self.source.error(pair[1], f"{shorten(spell_name(key))} is given twice", "remove one")
            items[key] = value
        return items

    def type(self, node: Node | Token) -> Type | None:
        """The type of a value, or None for a bare `tile.region`, which its place implies."""
        token, *items = (node,) if isinstance(node, Token) else node[1:]
        word = self.words[token]
        if word == RECORDS[RegionType].name and not items:
            return None
        if word in _SCALARS:
            return _SCALARS[word]
        found = self.value(node)
        if not isinstance(found, Type):
            otherwise = f"write a scalar type ({', '.join(DTYPES)}) or one such as tile.value<f32, [M: 64]>"
            names = {dtype.long_name: name for name, dtype in DTYPES.items()}
            fix = f"write {names[word]}" if word in names else otherwise
            raise self.source.error(token, f"{shorten(word)} is not the type of a value", fix)
        return found

    def _record(self, token: Token, *items: Any) -> Any:
        name = self.words[token]
        if name not in _CLASSES:
            fix = suggestion(name, _CLASSES, f"use one of {', '.join(_CLASSES)}")
            raise self.source.error(token, f"there is no type or record {shorten(name)}", fix)
        named = [item for item in items if not isinstance(item, Token) and item[0] == "pair"]
        positional = [self.value(item) for item in items if isinstance(item, Token) or item[0] != "pair"]
        try:
            return _build(_CLASSES[name], positional, self.mapping(named))
        except TileError as error:
            raise error.at(self.source.at(token)) from None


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
