"""How an op is declared. Building, checking and simulating it follow from the declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import Axis, Type

Axes = Mapping[str, Axis]
Rule = Callable[[Op, Axes], Sequence[Type]]
Meaning = Callable[..., Array]

# pure: depends on its operands alone. read: also on memory, but may go if unused. write: must stay, in order.
# body: has the effects of the ops inside it.
Effect = Literal["pure", "read", "write", "body"]


@dataclass
class Declaration:
    """An op. `operands` names them: `x?` may be left out and `xs*` takes the rest.

    `attributes` gives each one's Python type as an annotation; a name that ends in `?` is optional. `rule` checks the
    op and returns its result types, raising `TileError`; an op that is `typed` states its result type itself. `bodies`
    labels its blocks, and `arguments` gives the argument types that they must have. `meaning(op, *arrays)` computes a
    pure op in NumPy.
    """

    name: str
    operands: tuple[str, ...]
    attributes: Mapping[str, Any]
    effect: Effect
    typed: bool
    bodies: tuple[str, ...]
    arguments: Rule | None
    rule: Rule
    doc: str
    meaning: Meaning | None = None

    def means(self, meaning: Meaning) -> Meaning:
        self.meaning = meaning
        return meaning


DECLARATIONS: dict[str, Declaration] = {}


def declare(
    name: str,
    operands: str = "",
    attributes: Mapping[str, Any] | None = None,
    *,
    effect: Effect = "pure",
    typed: bool = False,
    bodies: str = "",
    arguments: Rule | None = None,
) -> Callable[[Rule], Declaration]:
    """Declares the op whose rule is the decorated function, and whose documentation is that function's."""

    def register(rule: Rule) -> Declaration:
        DECLARATIONS[name] = Declaration(
            name,
            tuple(operands.split()),
            attributes or {},
            effect,
            typed,
            tuple(bodies.split()),
            arguments,
            rule,
            rule.__doc__ or "",
        )
        return DECLARATIONS[name]

    return register
