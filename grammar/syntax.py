"""Turns text into a syntax tree by the grammar in `tile.lark`, and a syntax error into one short message."""

from __future__ import annotations

import functools
import re
from collections import deque
from importlib import resources

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from cutile.grammar.errors import Location, TileError
from cutile.grammar.literals import quote, shorten
from cutile.grammar.verifier import check_format

LONGEST_TEXT = 2**23
DEEPEST_BRACKET = 64
_MOST_DIGITS = 20

Node = Tree[Token]

_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}
_STARTS_OF_TYPES = {"NAME", "ALIAS", "DOTTED"}
_WORDS = {
    "NAME": "a name",
    "DOTTED": "a dotted name",
    "NUMBER": "a number",
    "STRING": "a string",
    "LABEL": "a ^label",
    "ALIAS": "an #alias",
    "PLACE": "a !location",
    "NEW_PLACE": "a !location",
    "$END": "the end of the text",
}
_CHARACTER_FIXES = {
    '"': "close the string on this line, writing a line break as \\n",
    "'": "put strings in double quotes",
    "#": "start a comment with //",
    "/": "start a comment with //",
    "%": "write a value's name without a sigil",
    ".": "write a digit before a decimal point, and ops in place of an ellipsis",
}


@functools.cache
def _parser() -> Lark:
    grammar = resources.files("cutile.grammar").joinpath("tile.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic")


def number(token: Token) -> int | float:
    digits = token.removeprefix("-")
    if not digits.isdigit():
        return float(token)
    if len(digits) > _MOST_DIGITS:
        raise TileError(f"the integer {shorten(token, 30)} has more than 64 bits", "write it as a float, as in 1e30")
    return int(token)


class Source:
    """A text and the name of its file."""

    def __init__(self, text: str, file: str) -> None:
        if len(text) > LONGEST_TEXT:
            raise TileError(
                f"{file} has {len(text)} characters, over the limit of {LONGEST_TEXT}",
                "check that this is a .tile file, and use walks in place of repeated ops",
            )
        self.text, self.file = re.sub("\r\n?", "\n", text.removeprefix("\ufeff")), file
        self.lines = self.text.split("\n")

    def location(self, line: int, column: int) -> Location:
        return Location(self.file, line, column, self.lines[line - 1])

    def at(self, token: Token) -> Location:
        return self.location(token.line or 1, token.column or 1)

    def after(self, token: Token) -> Location:
        return self.location(token.end_line or 1, token.end_column or 1)

    def tree(self) -> Node:
        parser = _parser().parse_interactive(self.text)
        opened: list[Token] = []
        recent: deque[Token] = deque(maxlen=3)
        try:
            for token in parser.lexer_thread.lex(parser.parser_state):  # type: ignore[no-untyped-call]
                parser.feed_token(token)
                recent.append(token)
                self._watch(recent, opened)
            tree: Node = parser.feed_eof()  # type: ignore[no-untyped-call]
        except UnexpectedCharacters as error:
            fix = _CHARACTER_FIXES.get(error.char, "remove it, or put the name that holds it in double quotes")
            fault = "this string has no end" if error.char == '"' else f"unexpected character {quote(error.char)}"
            raise TileError(fault, fix, self.location(error.line, error.column)) from None
        except UnexpectedToken as error:
            accepted = parser.accepts()  # type: ignore[no-untyped-call]
            raise self._unexpected(error.token, accepted, recent[-1] if recent else None, opened) from None
        return tree

    def _watch(self, recent: deque[Token], opened: list[Token]) -> None:
        """Refuses deep nesting and a newer format as soon as they show, before any syntax that may follow."""
        token = recent[-1]
        try:
            if token in _CLOSING:
                opened.append(token)
                if len(opened) > DEEPEST_BRACKET:
                    raise TileError(f"brackets are nested more than {DEEPEST_BRACKET} deep", "nest them less")
            elif opened and token == _CLOSING[opened[-1]]:
                opened.pop()
            elif token.type == "NUMBER" and opened == ["["] and recent[0] == "format":
                check_format(number(token))
        except TileError as error:
            raise error.at(self.at(token)) from None

    def _unexpected(self, token: Token, accepted: set[str], last: Token | None, opened: list[Token]) -> TileError:
        at_end = token.type == "$END"
        found = _WORDS["$END"] if at_end else f"`{shorten(token, 40)}`"
        if last is None or (not opened and accepted >= {"EQUAL", "COMMA"}):
            return TileError("expected a kernel here", "begin with tile.kernel @name {", self.at(last or token))
        if at_end and opened:
            bracket = opened[-1]
            return TileError(f"this `{bracket}` is never closed", f"add its `{_CLOSING[bracket]}`", self.at(bracket))
        starts_op = token.type in ("NAME", "STRING", "DOTTED")
        if starts_op and "SEMICOLON" in accepted and opened:
            return TileError(f"expected `;` before {found}", "separate ops with `;`", self.after(last))
        place = self.after(last) if at_end else self.at(token)
        return TileError(f"expected {_in_words(accepted)}, but found {found}", _fix(token, accepted, opened), place)


def _in_words(accepted: set[str]) -> str:
    if accepted >= {"NUMBER", "LSQB"}:
        words, accepted = ["a value"], accepted & {"RSQB", "MORETHAN"}
    elif accepted == _STARTS_OF_TYPES:
        words, accepted = ["a type"], set()
    elif accepted >= {"NAME", "DOTTED"}:
        words, accepted = ["an op"], accepted - {"NAME", "DOTTED", "STRING"}
    else:
        words, accepted = [], accepted - {"STRING"} if "NAME" in accepted else accepted
    words += sorted({_WORDS.get(name) or f"`{_parser().get_terminal(name).pattern.value}`" for name in accepted})
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def _fix(token: Token, accepted: set[str], opened: list[Token]) -> str:
    if not opened:
        return 'a file holds one kernel, then lines such as #0 = hopper.layout<...> and !0 = "file.py":12'
    if accepted == _STARTS_OF_TYPES:
        return "write a type such as f32 or tile.value<f32, [M: 64]>"
    if opened[-1] == "{" and "NUMBER" not in accepted and accepted & {"SEMICOLON", "EQUAL", "DOTTED"}:
        return "write an op as: results = dialect.name (operands) [key: value] : types { body } !location"
    if token == ";" or (token in _CLOSING.values() and token != _CLOSING[opened[-1]]):
        return f"close the `{opened[-1]}` of line {opened[-1].line} with `{_CLOSING[opened[-1]]}`"
    return "separate items with `,`, and write a named one as key: value"
