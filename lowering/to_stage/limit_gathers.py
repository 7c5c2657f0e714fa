"""Stops a gather at the end of a run, if no row of a tile has any bearing on another.

    x = stage.source (t, rows) [delivery: async]; ...; stage.store (y) [limits: [M]] with count n
    ->  x = stage.source (t, rows, n) [delivery: async, limits: [M], unread: M]

The rows past the end belong to other groups. They do no harm, but each would be fetched from a place of its own.
"""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering.analysis.ir import find, find_with, has_trait, is_movable, is_pointwise, is_tile, within
from cutile.lowering.analysis.uses import ancestry
from cutile.lowering.rewrite import Rewriter, rewrite

_ROW_BY_ROW = ("stage.load", "stage.store", "stage.source", "stage.take", "stage.wait", "stage.read", "tile.yield")


def limit_gathers(kernel: Op) -> Op:
    for run in find(kernel, "stage.run"):
        if count := _stored_rows(kernel, run["axis"]):
            _limit(kernel, run, count)
    return kernel


def _stored_rows(kernel: Op, axis: str) -> Value | None:
    """How many rows of a tile matter, if that is the same for all its effects."""
    effects = find_with(kernel, "observable")
    counts = {Access.of(op).counts.get(axis) if op.name == "stage.store" else None for op in effects}
    return counts.pop() if len(counts) == 1 and all(_keeps_rows_apart(op, axis) for op in within(kernel)) else None


def _keeps_rows_apart(op: Op, axis: str) -> bool:
    if not any(isinstance(x.type, ValueType | BufferType) and axis in x.type.sizes for x in op.operands):
        return True
    if op.name in ("stage.mma", "tile.reduce"):
        return bool(op["over"] != axis)
    return is_pointwise(op) or has_trait(op, "generator") or op.name in (*_ROW_BY_ROW, "stage.for", "tile.if")


def _limit(kernel: Op, run: Op, count: Value) -> None:
    axis, steps = run["axis"], {x for loop in find(kernel, "stage.for") for x in loop.body.arguments}
    sources = ancestry([count], "stage.run")
    ops = [op for op in within(kernel) if op is not run and not sources.isdisjoint(op.results)]
    if not steps.isdisjoint(sources) or any(
        x.source and (is_tile(x.type) or not is_movable(x.source)) for x in sources
    ):
        return

    def rule(b: Rewriter, op: Op) -> None:
        if op.name != "stage.source" or op["delivery"] != "async" or axis not in op["buffer"].sizes:
            return
        if not (access := Access.of(op)).is_box and axis not in access.counts:
            b.copy(ops, mapping := dict[Value, Value]())
            access = access._replace(counts=access.counts | {axis: mapping.get(count, count)})
            op.operands, op.attributes = access.operands, op.attributes | access.attributes | {"unread": axis}

    rewrite(kernel, rule)
