"""Traces the function that combines two states of a walk, so that blocks can share its steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.language.context import build, current
from cutile.language.loop_carried import Form
from cutile.language.tiles import Tile, TileLike


class State:
    """What a walk has carried over some of its steps. Each carried variable is an attribute."""

    def __init__(self, tiles: Mapping[str, Tile]) -> None:
        vars(self).update(tiles)

    def __getattr__(self, name: str) -> Tile:
        if name.startswith("__"):
            raise AttributeError(name)
        raise TileError(f"this walk does not carry {name}", f"use one of {', '.join(vars(self))}")


Merge = Callable[[State, State], Mapping[str, TileLike]]


class Carried(NamedTuple):
    """A result of a walk. It is `recurrent` if a step reads what the step before left there."""

    result: Value
    form: Form
    recurrent: bool


def merged(merge: Merge, carried: list[Carried]) -> dict[Value, Value]:
    """Appends a `tile.merge` on the walk's results that `merge` gives, and maps each of those to its merged value."""
    by_name = {each.result.name: each for each in carried}
    if not carried or len(by_name) < len(carried):
        problem = "two variables of one name" if carried else "nothing"
        raise TileError(f"this walk has a merge, but carries {problem}", "give each part of its state its own name")
    trace = current()
    scope = trace.enter("merge function")
    states = [{name: Tile(Value(x.form.type, name), x.form.spans) for name, x in by_name.items()} for _ in range(2)]
    given = merge(*map(State, states))
    trace.require_innermost(scope)
    _check_names(given, by_name)
    for name, value in given.items():
        form = by_name[name].form
        if (held := form.holding(value, scope)) is None or held.type.shape != form.type.shape:
            raise TileError(f"the merge gives {name} as {value!r}, but the walk carries {form.type}", "keep its form")
    names = [name for name in by_name if name in given]
    scope.block.arguments.extend(state[name].raw for state in states for name in names)
    build().op("tile.yield", *(by_name[name].form.convert(given[name]) for name in names))
    _require_all_given(states, given, {operand for op in scope.block.walk() for operand in op.operands})
    trace.leave()
    results = [by_name[name].result for name in names]
    return dict(zip(results, build().op("tile.merge", *results, bodies=[scope.block]).results, strict=True))


def _check_names(given: Any, carried: Mapping[str, Carried]) -> None:
    if not isinstance(given, Mapping) or not given or not given.keys() <= carried.keys():
        found = f"the names {', '.join(map(str, given))}" if isinstance(given, Mapping) and given else repr(given)
        raise TileError(f"the merge returns {found}", f"return a dict by the names carried: {', '.join(carried)}")
    for name, each in carried.items():
        if each.recurrent and name not in given:
            raise _missing(name, "each step reads it")


def _require_all_given(states: list[dict[str, Tile]], given: Mapping[str, TileLike], read: set[Value]) -> None:
    for state in states:
        for name, tile in state.items():
            if tile.raw in read and name not in given:
                raise _missing(name, "it reads it")


def _missing(name: str, why: str) -> TileError:
    return TileError(f"the merge gives no {name}, though {why}", f'add "{name}" to the dict that it returns')
