"""The condition on which a walk stops. It becomes a branch around each step, which lowering turns into an exit."""

from __future__ import annotations

from collections.abc import Callable

from cutile.grammar.dtypes import BOOL
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Block, Op
from cutile.language.context import Scope, build, current
from cutile.language.tiles import TileLike, as_tile
from cutile.lowering.analysis.ir import is_plain

Until = Callable[[], TileLike]


def check_until(until: object, **others: object) -> None:
    """`others` are the walk's options that it cannot go with."""
    if until is not None and not callable(until):
        raise TileError(
            f"until is given {type(until).__name__}, which would be computed only once",
            "give a function of no arguments, as in until=lambda: error < 1e-6",
        )
    for name, value in others.items():
        if until is not None and value not in (None, 1):
            message = f"this walk has both until and {name}, but a part cannot know whether an earlier one has stopped"
            raise TileError(message, f"remove {name}")


def trace_test(until: Until, scope: Scope) -> Op:
    """Begins a step with the ops that say whether it runs, and gives the last of them."""
    stops = as_tile(until(), BOOL)
    current().require_innermost(scope)
    if stops.value.tile.shape:
        raise TileError(f"until gives {stops.value.type}, not one value", "reduce the condition with any or all")
    for op in scope.block.ops:
        if not is_plain(op):
            message = "until stores, prints or loads what the kernel writes, but may run any number of times"
            raise TileError(message, "do that in the walk's body, and test a variable that it sets", op.location)
    return build().op("math.not", stops.value)


def guard(body: Block, test: Op) -> None:
    """Puts the rest of a step in a branch on its test."""
    b, first = build(), body.ops.index(test) + 1
    arms, body.ops = [Block(ops=body.ops[first:]), Block()], body.ops[:first]
    b.location = test.location
    if carried := body.arguments[1:]:
        with b.inside(arms[1]):
            b.op("tile.yield", *carried)
    with b.inside(body):
        results = b.op("tile.if", test.result, bodies=arms).results
        for result, argument in zip(results, carried, strict=True):
            result.name = argument.name
        if results:
            b.op("tile.yield", *results)
