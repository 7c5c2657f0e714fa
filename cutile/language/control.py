"""Run-time branches, and printing from a running kernel."""

from __future__ import annotations

from collections.abc import Callable

from cutile.grammar.dtypes import BOOL
from cutile.grammar.errors import TileError
from cutile.grammar.nodes import Value
from cutile.language.context import Scope, build, current
from cutile.language.loop_carried import Form, changes, form_for, poison, stand_in
from cutile.language.python_state.accesses import RECORDING
from cutile.language.python_state.snapshots import Entry, Snapshot
from cutile.language.tiles import Tile, TileLike, as_tile, operand


def when(condition: TileLike) -> Callable[[Callable[[], None]], None]:
    """Runs the decorated function at once, if a scalar condition holds.

    The tiles and numbers that it rebinds, through `nonlocal` names or containers, keep their old values otherwise.
    """
    test = operand(condition)
    if isinstance(test, Tile) and test.value.tile.shape:
        raise TileError(
            f"the condition of ct.when is {test.value.type}, not one value",
            "use ct.where for each element, or reduce the condition with any or all",
        )

    def decorator(body: Callable[[], None]) -> None:
        if isinstance(test, Tile):
            _branch(test.astype(BOOL).value, body)
        elif test:
            _call(body)

    return decorator


def _call(body: Callable[[], object]) -> None:
    if body() is not None:
        raise TileError("a function under ct.when returns a value", "assign to a nonlocal name instead")


def _branch(condition: Value, body: Callable[[], None]) -> None:
    trace, accesses = current(), RECORDING.get()
    roots = [*trace.frames(), body]
    before, unchanged = Snapshot(accesses, roots), len(accesses.changed)
    then = trace.enter("ct.when branch")
    _call(body)
    trace.require_innermost(then)
    accesses.lose_changed(unchanged, then.what, then.location)
    after = Snapshot(accesses, roots, before)
    merged: dict[tuple[int, int], tuple[Form, Entry, list[Entry]]] = {}
    lost = list(after.new)
    for _, old, new in changes(before, after, then):
        carriable = {old.kind, new.kind} <= {"tile", "number"}
        if form := form_for(old.value, new.value, then) if carriable else None:
            merged.setdefault((id(old.value), id(new.value)), (form, old, []))[2].append(new)
        else:
            lost.append(new.place)
    _yield([form.settle(news[0].value, form.convert(old.value), then, {}) for form, old, news in merged.values()])
    trace.leave()
    otherwise = _otherwise([(form, old.value) for form, old, _ in merged.values()])
    op = build().op("tile.if", condition, bodies=[then.block, otherwise.block])
    for (form, old, news), result in zip(merged.values(), op.results, strict=True):
        result.name = news[0].place.name
        for new in news:
            new.place.set(stand_in(result, form, old.value, new.value))
    for place in lost:
        poison(place, then)


def _otherwise(kept: list[tuple[Form, TileLike]]) -> Scope:
    scope = current().enter("ct.when branch")
    _yield([form.convert(value) for form, value in kept])
    current().leave()
    return scope


def _yield(values: list[Value]) -> None:
    if values:
        build().op("tile.yield", *values)


def print(label: str, value: TileLike) -> None:
    """Prints each element of a value when the kernel runs, as `label[M=0, N=1] = 2.5`."""
    if not isinstance(label, str):
        raise TileError("ct.print takes a label and then a value", 'write ct.print("x", x)')
    build().op("tile.print", as_tile(value).value, label=label)
