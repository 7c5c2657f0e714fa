"""Traces the function of a scan or a reduction, and makes the body of an op from it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cutile.grammar.dtypes import BOOL
from cutile.grammar.errors import TileError, counted, shorten
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import ValueType
from cutile.language.context import build, current
from cutile.language.overhang import Span, join_spans, sizes_of
from cutile.language.promotion import promote
from cutile.language.shaping import broadcast
from cutile.language.tiles import Tile, as_tile, dtype_for, operand
from cutile.lowering.analysis.ir import find_with, is_pointwise, together
from cutile.lowering.analysis.uses import following_from, inputs, leading_to

Combine = Callable[[Any, Any], Any]


def combined(combine: Combine, earlier: Sequence[Tile], later: Sequence[Tile]) -> list[Tile]:
    """What a user's function makes of two states, with any Python number in the type of its member."""
    if inspect.isfunction(combine) and combine.__code__.co_argcount - len(combine.__defaults__ or ()) > 2:
        message = f"the combine takes {combine.__code__.co_argcount} arguments, but is given two tuples"
        raise TileError(message, "write it as lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])")
    given = combine(tuple(earlier), tuple(later))
    if not isinstance(given, tuple | list) or len(given) != len(later):
        raise TileError(
            f"the combine returns {shorten(repr(given))}, but is given tuples of {counted(len(later), 'tile')}",
            "return a tuple with a value for each, as in lambda a, b: (a[0] + b[0],)",
        )
    return [as_tile(x, dtype_for([x, old])) for x, old in zip(map(operand, given), later, strict=True)]


@dataclass
class Combination:
    """The `ops` that make `results` of two states. Each of the `tiles` is wide enough to hold its result."""

    tiles: list[Tile]
    earlier: list[Value]
    later: list[Value]
    ops: list[Op]
    results: list[Value]

    @staticmethod
    def of(combine: Combine, tiles: list[Tile], axis: str) -> Combination:
        """Traces on one place of the axis. What does not depend on the states is computed once, beforehand."""
        trace = current()
        scope = trace.enter("combine function")
        earlier, later = ([_one_place(x, axis, name) for x in tiles] for name in ("earlier", "later"))
        results = combined(combine, earlier, later)
        values = [x.value for x in results]
        trace.require_innermost(scope)
        trace.leave()
        for effect in find_with(together(scope.block.ops), "observable"):
            message = "the combine stores or prints, but may run any number of times"
            raise TileError(message, "compute only from its two arguments, and from earlier values", effect.location)
        if any(axis in x.tile.axes for x in values):
            message = f"the combine uses a tile along {axis}, the axis that it combines"
            raise TileError(message, "pass that tile as one more member of the tuple")
        wider = [_holding(old, new) for old, new in zip(tiles, results, strict=True)]
        if any(new.raw.type != old.raw.type for old, new in zip(tiles, wider, strict=True)):
            return Combination.of(combine, wider, axis)
        first, second = [x.raw for x in earlier], [x.raw for x in later]
        ops = following_from(first + second, scope.block.ops)
        build().block.ops += [op for op in scope.block.ops if op not in ops]
        return Combination(wider, first, second, leading_to(values, ops), values)

    @property
    def combiner(self) -> str | None:
        """The name of the plain operator that it is, if it is one."""
        if len(self.tiles) > 1 or len(self.ops) != 1 or {*self.ops[0].operands} != {*self.earlier, *self.later}:
            return None
        name = self.ops[0].name.removeprefix("math.")
        return name if name in ("add", "mul", "max", "min") else None

    @property
    def is_pointwise(self) -> bool:
        return all(map(is_pointwise, self.ops))

    def applied(self, name: str, present: Value, **attributes: Any) -> list[Value]:
        """The results of a `tile.scan` or a `tile.fold`. There is an op for each shape, on the members it holds."""
        found: dict[int, Value] = {}
        shapes = [x.raw.tile.shape for x in self.tiles]
        for shape in dict.fromkeys(shapes):
            group = [i for i, other in enumerate(shapes) if set(other) <= set(shape)]
            body, captured = self.body(group)
            tiles = [broadcast(x, dict(shape)) for x in (*(self.tiles[i].value for i in group), *captured)]
            results = build().op(name, present, *tiles, bodies=[body], **attributes).results
            found |= {i: x for i, x in zip(group, results, strict=False) if shapes[i] == shape}
        return [found[i] for i in range(len(self.tiles))]

    def body(self, group: list[int]) -> tuple[Block, list[Value]]:
        """The combine of some members, on scalars. Each outer tile that it uses is one more, which it hands on."""
        results = [self.results[i] for i in group]
        ops, ending = leading_to(results, self.ops), Op("tile.yield", results)
        captured = [x for x in inputs(together([*ops, ending])) if x.tile.shape and x not in self.earlier + self.later]
        old = [x for state in (self.earlier, self.later) for x in (*(state[i] for i in group), *captured)]
        body = Block([Value(ValueType(x.dtype), x.name) for x in old])
        mapping = dict(zip(old, body.arguments, strict=True))
        for op in ops:
            if op.name == "tile.broadcast":
                mapping[op.result] = mapping[op.operands[0]]
            else:
                body.ops.append(op.clone(mapping))
                mapping[op.result].type = ValueType(op.result.dtype)
        with (b := build()).inside(body):
            b.op("tile.yield", *(mapping.get(x, x) for x in results + captured))
        return body, captured


def _one_place(x: Tile, axis: str, name: str) -> Tile:
    spans = {other: Span(span.size) for other, span in x.spans.items() if other != axis}
    return Tile(Value(ValueType.of(x.dtype, sizes_of(spans)), name), spans)


def _holding(old: Tile, new: Tile) -> Tile:
    """A member with the axes and the type that it needs for its result."""
    dtype = promote(old.dtype, new.raw.dtype)
    spans = join_spans([old.spans, new.spans])
    return Tile(
        broadcast(build().cast(old.value, dtype if dtype is BOOL else dtype.arithmetic), sizes_of(spans)), spans
    )
