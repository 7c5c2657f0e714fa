"""How an op is declared. Building, checking and simulating it follow from the declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from cutile.grammar.dtypes import Array
from cutile.grammar.nodes import Op
from cutile.grammar.types import Axis, Type

Axes = Mapping[str, Axis]
Rule = Callable[[Op, Axes], Sequence[Type]]
Meaning = Callable[..., Array]

# pure: depends on its operands alone. read: also on memory, but may go if unused. write: must stay, in order.
# body: has the effects of the ops inside it.
Effect = Literal["pure", "read", "write", "body"]

Phase = Literal["tile", "loops", "buffers", "stage", "layout", "hopper"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_FIRST_PHASES: dict[str, Phase] = {"tile": "tile", "math": "tile", "stage": "loops", "hopper": "hopper"}  # by dialect

# What passes may ask of an op, so that none needs a list of names.
TRAITS = {
    "pointwise": "each element of the result comes from the operands' elements at the same place",
    "generator": "it makes a tile from nothing, so can be made again in any layout at no cost",
    "fillable": "the threads that fill shared memory can compute it, as it combines no elements of a tile",
    "observable": "the caller can see that it ran",
    "commutative": "its two operands can be swapped",
    "associative": "a chain of it can be grouped in any way, apart from rounding",
    "linear": "it is linear in all its operands together",
    "keeps_zero": "it gives zero if every operand is zero",
    "any_width": "on integers, it gives the same result in any width that holds the operands and that result",
    "paired": "the hardware does it on two 16-bit floats at once",
    "may_alias": "its result may end up in the registers of an operand",
    "crosses_threads": "it may move elements between threads through shared memory",
    "combines": "its body combines two states, each of which has a value for each of its results and last operands",
    "in_registers": "it touches only the thread's own registers",
}


@dataclass
class Declaration:
    """An op. `operands` names them: `x?` may be left out and `xs*` takes the rest.

    `attributes` gives each one's Python type as an annotation; a name that ends in `?` is optional. `rule` checks the
    op and returns its result types, raising `TileError`; an op that is `typed` states its result type itself. `bodies`
    labels its blocks, and `arguments` gives the argument types that they must have. `meaning(op, *arrays)` computes a
    pure op in NumPy. `traits` are some of `TRAITS`. The op may appear on the way to the phase `since`, and must be gone
    on reaching the phase `until`.
    """

    name: str
    operands: tuple[str, ...]
    attributes: Mapping[str, Any]
    effect: Effect
    typed: bool
    bodies: tuple[str, ...]
    arguments: Rule
    rule: Rule
    doc: str
    traits: frozenset[str]
    since: Phase
    until: Phase | None
    meaning: Meaning | None = None

    def means(self, meaning: Callable[..., Any]) -> Meaning:
        self.meaning = meaning
        return meaning

    def evaluate(self, op: Op, *arrays: Array) -> Sequence[Array]:
        """All of a pure op's results. The meaning of one with several gives a tuple of them."""
        assert self.meaning is not None
        found: Any = self.meaning(op, *arrays)
        return list(found) if len(op.results) > 1 else [found]


DECLARATIONS: dict[str, Declaration] = {}


def declare(
    name: str,
    operands: str = "",
    attributes: Mapping[str, Any] | None = None,
    *,
    effect: Effect | None = None,
    typed: bool = False,
    bodies: str = "",
    arguments: Rule = lambda op, axes: [],
    traits: str = "",
    since: Phase | None = None,
    until: Phase | None = None,
) -> Callable[[Callable[[Op, Axes], Sequence[Type] | None]], Declaration]:
    """Declares the op whose rule is the decorated function, and whose documentation is that function's.

    The rule of an op with no results returns nothing. Unless given, the effect is that of its bodies, if it has any.
    """
    assert TRAITS.keys() >= set(traits.split()), traits

    def register(rule: Callable[[Op, Axes], Sequence[Type] | None]) -> Declaration:
        DECLARATIONS[name] = Declaration(
            name,
            tuple(operands.split()),
            attributes or {},
            effect or ("body" if bodies else "pure"),
            typed,
            tuple(bodies.split()),
            arguments,
            lambda op, axes: rule(op, axes) or [],
            rule.__doc__ or "",
            frozenset(traits.split()),
            since or _FIRST_PHASES[name.partition(".")[0]],
            until,
        )
        return DECLARATIONS[name]

    return register
