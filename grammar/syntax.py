"""Turns text into a syntax tree by the grammar in `tile.lark`, and a syntax error into one short message.

A token is its number in the text, and a node is a tuple: its rule's name, then its children. An op's node is packed
into bytes until it is read. So the tree gives Python's collector nothing to sweep, which would cost more for each op
the longer the text is.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import marshal
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import resources
from typing import Any

from lark import Lark, Tree, UnexpectedToken

from cutile.grammar.errors import Location, TileError, shorten
from cutile.grammar.literals import quote
from cutile.grammar.verifier import check_format

LONGEST_TEXT = 2**23
DEEPEST_BRACKET = 64
_MOST_DIGITS = 20

Token = int
Node = tuple[Any, ...]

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


@dataclass(slots=True)
class _Lexeme:
    """A token on its way into Lark."""

    type: str
    token: Token


class _Tuples:
    """Builds the tree for Lark, which asks for a method by the name of each terminal and each rule."""

    def op(self, children: list[Any]) -> bytes:
        return marshal.dumps(children)

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        if name.isupper():
            return lambda lexeme: lexeme.token
        if name.startswith("_"):  # Lark splices this rule's children into their parent's
            return functools.partial(Tree, name)
        rule = str(name)
        return lambda children: (rule, *children)


def parts_of(op: bytes) -> list[Any]:
    """The children of an op's node."""
    children: list[Any] = marshal.loads(op)
    return children


@functools.cache
def _parser() -> Lark:
    grammar = resources.files("cutile.grammar").joinpath("tile.lark").read_text(encoding="utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", transformer=_Tuples())


@functools.cache
def _scanner() -> re.Pattern[str]:
    """Matches what is ignored and then one token, in a group that has its terminal's name."""
    terminals = sorted(_parser().terminals, key=lambda terminal: -terminal.priority)
    patterns = {terminal.name: terminal.pattern.to_regexp() for terminal in terminals}
    ignored = "|".join(patterns.pop(name) for name in _parser().ignore_tokens)
    tokens = "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items())
    return re.compile(rf"(?:{ignored})*(?:{tokens}|(?P<END>\Z)|(?P<STRAY>.))")


class Source:
    """A text and the name of its file. Once it is parsed, it has each token's terminal, word and offset."""

    def __init__(self, text: str, file: str) -> None:
        if len(text) > LONGEST_TEXT:
            raise TileError(
                f"{file} has {len(text)} characters, over the limit of {LONGEST_TEXT}",
                "check that this is a .tile file, and use walks in place of repeated ops",
            )
        self.text, self.file = re.sub("\r\n?", "\n", text.removeprefix("\ufeff")), file
        self.lines = self.text.split("\n")
        self.line_offsets = list(itertools.accumulate((len(line) + 1 for line in self.lines), initial=0))
        self.terminals: list[str] = []
        self.words: list[str] = []
        self.offsets: list[int] = []
        self.closers: dict[Token, Token] = {}  # of each opening bracket
        self.opened: list[Token] = []

    def at(self, token: Token, skipping: int = 0) -> Location:
        offset = self.offsets[token] + skipping
        line = bisect.bisect(self.line_offsets, offset)
        return Location(self.file, line, offset - self.line_offsets[line - 1] + 1, self.lines[line - 1])

    def after(self, token: Token) -> Location:
        return self.at(token, len(self.words[token]))

    def error(self, token: Token, message: str, fix: str) -> TileError:
        return TileError(message, fix, self.at(token))

    def number(self, token: Token) -> int | float:
        word = self.words[token]
        digits = word.removeprefix("-")
        if not digits.isdigit():
            return float(word)
        if len(digits) > _MOST_DIGITS:
            message = f"the integer {shorten(word, 30)} has more than 64 bits"
            raise self.error(token, message, "write it as a float, as in 1e30")
        return int(word)

    def record_text(self, name: Token) -> str:
        """The whole of the record that starts with this token."""
        if name + 1 not in self.closers or self.words[name + 1] != "<":
            return self.words[name]
        return self.text[self.offsets[name] : self.offsets[self.closers[name + 1]] + 1]

    def tree(self) -> Node:
        parser: Any = _parser().parse_interactive()
        feed = parser.parser_state.feed_token
        try:
            for lexeme in self._lexemes():
                feed(lexeme)
                self._watch(lexeme.token)
            tree: Node = parser.feed_eof()
        except UnexpectedToken:
            raise self._unexpected(parser.accepts()) from None
        return tree

    def _lexemes(self) -> Iterator[_Lexeme]:
        for token, match in enumerate(_scanner().finditer(self.text)):
            terminal = match.lastgroup or ""
            self.terminals.append(terminal)
            self.words.append(word := match[terminal])
            self.offsets.append(match.start(terminal))
            if terminal == "END":
                return
            if terminal == "STRAY":
                fix = _CHARACTER_FIXES.get(word, "remove it, or put the name that holds it in double quotes")
                fault = "this string has no end" if word == '"' else f"unexpected character {quote(word)}"
                raise self.error(token, fault, fix)
            yield _Lexeme(terminal, token)

    def _watch(self, token: Token) -> None:
        """Refuses deep nesting and a newer format as soon as they show, before any syntax that may follow."""
        words, opened = self.words, self.opened
        if words[token] in _CLOSING:
            opened.append(token)
            if len(opened) > DEEPEST_BRACKET:
                raise self.error(token, f"brackets are nested more than {DEEPEST_BRACKET} deep", "nest them less")
        elif opened and words[token] == _CLOSING[words[opened[-1]]]:
            self.closers[opened.pop()] = token
        elif self.terminals[token] == "NUMBER" and words[token - 2] == "format" and [words[t] for t in opened] == ["["]:
            try:
                check_format(self.number(token))
            except TileError as error:
                raise error.at(self.at(token)) from None

    def _unexpected(self, accepted: set[str]) -> TileError:
        """The error for the last token that was read."""
        token = len(self.words) - 1
        at_end = self.terminals[token] == "END"
        found = _WORDS["$END"] if at_end else f"`{shorten(self.words[token], 40)}`"
        if not token or (not self.opened and accepted >= {"EQUAL", "COMMA"}):
            place = self.at(max(token - 1, 0)) if token or not at_end else Location(self.file, 1, 1, self.lines[0])
            return TileError("expected a kernel here", "begin with tile.kernel @name {", place)
        if at_end and self.opened:
            bracket = self.words[self.opened[-1]]
            return self.error(self.opened[-1], f"this `{bracket}` is never closed", f"add its `{_CLOSING[bracket]}`")
        if self.terminals[token] in ("NAME", "STRING", "DOTTED") and "SEMICOLON" in accepted and self.opened:
            return TileError(f"expected `;` before {found}", "separate ops with `;`", self.after(token - 1))
        place = self.after(token - 1) if at_end else self.at(token)
        return TileError(f"expected {_in_words(accepted)}, but found {found}", self._fix(accepted), place)

    def _fix(self, accepted: set[str]) -> str:
        if not self.opened:
            return 'a file holds one kernel, then lines such as #0 = hopper.layout<...> and !0 = "file.py":12'
        if accepted == _STARTS_OF_TYPES:
            return "write a type such as f32 or tile.value<f32, [M: 64]>"
        word, bracket = self.words[-1], self.words[self.opened[-1]]
        if bracket == "{" and "NUMBER" not in accepted and accepted & {"SEMICOLON", "EQUAL", "DOTTED"}:
            return "write an op as: results = dialect.name (operands) [key: value] : types { body } !location"
        if word == ";" or (word in _CLOSING.values() and word != _CLOSING[bracket]):
            return f"close the `{bracket}` of line {self.at(self.opened[-1]).line} with `{_CLOSING[bracket]}`"
        return "separate items with `,`, and write a named one as key: value"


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
