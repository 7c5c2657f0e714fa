"""Prints a kernel as canonical text: parsing that text and printing it again changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.errors import Location
from cutile.grammar.literals import Aliases, quote, spell, spell_items, spell_name, spell_type
from cutile.grammar.nodes import FORMAT_VERSION, Block, LocalName, Op, Value
from cutile.grammar.phases import is_lowered

_WIDTH = 120


def to_text(kernel: Op, *, locations: bool = True) -> str:
    """The text of a kernel at any level. Without `locations` it has no `!n` and no table of them, which suits diffs."""
    printer = _Printer(locations)
    text = printer.op(kernel, "")
    layouts = [f"{alias} = {spell(layout)}" for layout, alias in printer.aliases.items()]
    places = [f"{number} = {_spell_location(location)}" for location, number in printer.places.items()]
    return "\n\n".join(filter(None, [text, "\n".join(layouts), "\n".join(places)])) + "\n"


def _spell_location(location: Location | None) -> str:
    if location is None:
        return "none"
    return f"{quote(location.file)}:{location.line}" + (f":{location.column}" if location.column else "")


def _wrapped(opening: str, items: Sequence[str], closing: str, indent: str) -> str:
    """Items between brackets: on one line if they fit, else on a line each."""
    line = f"{opening}{', '.join(items)}{closing}"
    if len(indent) + len(line) <= _WIDTH and "\n" not in line:
        return line
    lines = ",\n".join(f"{indent}  {item}" for item in items)
    return f"{opening}\n{lines}\n{indent}{closing}"


def _ordered_attributes(op: Op) -> dict[str, Any]:
    attributes = op.attributes
    if op.name == "tile.kernel":  # the first level is the same in every format, and tunings are kept by its text
        attributes = attributes | {"format": FORMAT_VERSION if is_lowered(op) else 1}
    declared = [name.removesuffix("?") for name in DECLARATIONS[op.name].attributes]
    return {name: attributes[name] for name in declared if name in attributes} | attributes


class _Printer:
    def __init__(self, locations: bool) -> None:
        self.locations = locations
        self.aliases: Aliases = {}
        self.places: dict[Location | None, str] = {}
        self.names: dict[Value, str] = {}
        self.suffixes: dict[str, int] = {}  # each name in use, with the last number put after it

    def name(self, value: Value) -> str:
        if value not in self.names:
            name = stem = "" if isinstance(value.name, LocalName) and not self.locations else value.name
            while not name or name in self.suffixes:
                number = self.suffixes[stem] = self.suffixes.get(stem, 0) + 1
                name = f"{stem}_{number}" if stem else f"v{number}"
            self.suffixes[name] = 0
            self.names[value] = spell_name(name)
        return self.names[value]

    def op(self, op: Op, indent: str) -> str:
        parts = [f"{', '.join(map(self.name, op.results))} ="] if op.results else []
        parts.append(op.name)
        if op.symbol is not None:
            parts.append(f"@{spell_name(op.symbol)}")
        if op.operands:
            parts.append(f"({', '.join(map(self.name, op.operands))})")
        attributes = _ordered_attributes(op)
        if op.name == "tile.kernel":
            parts = [self.header(" ".join(parts), attributes)]
        elif attributes:
            parts.append(f"[{', '.join(spell_items(attributes, self.aliases))}]")
        if op.results:
            parts.append(f": {', '.join(spell_type(result.type, self.aliases) for result in op.results)}")
        bodies = list(op.bodies)
        while len(bodies) > 1 and not bodies[-1].ops and not bodies[-1].arguments:
            bodies.pop()
        parts += [self.body(*pair, indent) for pair in zip(DECLARATIONS[op.name].bodies, bodies, strict=False)]
        if self.locations:
            parts.append(self.places.setdefault(op.location, f"!{len(self.places)}"))
        return " ".join(parts)

    def header(self, start: str, attributes: dict[str, Any]) -> str:
        """A kernel's first line. Its axes and notes are long, so they may take several."""
        items = []
        for key, value in attributes.items():
            if isinstance(value, dict | tuple):
                opening, closing = "{}" if isinstance(value, dict) else "[]"
                items.append(_wrapped(f"{key}: {opening}", spell_items(value, self.aliases), closing, "  "))
            else:
                items.append(f"{key}: {spell(value, self.aliases)}")
        return _wrapped(f"{start} [", items, "]", "")

    def body(self, label: str, block: Block, indent: str) -> str:
        arguments = [f"{self.name(value)}: {spell_type(value.type, self.aliases)}" for value in block.arguments]
        head = _wrapped(f"^{label}(", arguments, "):", indent + "  ") if arguments else f"^{label}:"
        inner = indent + "    "
        ops = ";".join(f"\n{inner}{self.op(op, inner)}" for op in block.ops)
        return f"{{\n{indent}  {head}{ops}\n{indent}}}"
