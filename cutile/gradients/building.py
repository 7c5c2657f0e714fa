"""Builds nests. Each value is made once, and outside every loop that it does not depend on.

So two values that are computed alike are one, and a tile that a walk does not change has one gradient, which the walk
sums in registers. A tile leaves a branch only to leave a loop, so that what the kernel skips, its gradient skips.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutile.gradients.space import Space
from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import Type, ValueType
from cutile.lowering.analysis.ir import is_tile, made_by
from cutile.lowering.rewrite import Index, Replacement, Rewriter
from cutile.lowering.to_loops.windows import clipped

LOOPS = ("tile.level", "tile.walk")


class Copies(dict[Value, Value]):
    """The new value for each old one. A tensor or a scalar argument stands for itself."""

    def __missing__(self, value: Value) -> Value:
        return value

    def of(self, values: Iterable[Value]) -> list[Value]:
        return [self[value] for value in values]


Rule = Callable[[Op, Copies], Replacement]  # what replaces an op's results in a copy, or None to copy the op


class _Scope(NamedTuple):
    op: Op
    block: Block
    made: dict[Hashable, Op]


def cut_axes(loop: Op) -> dict[str, int]:
    """What a level or a walk cuts, the axis that numbers a level's groups included."""
    return dict.fromkeys(loop.operands[0].tensor.axes if "runs" in loop.attributes else (), 1) | dict(loop["tiles"])


def followed(value: Value) -> Op | None:
    """The op that makes a value, if `follow` made it."""
    op = made_by(value, "math.where")
    return op if op and "follows" in op.attributes else None


class NestBuilder(Rewriter):
    def __init__(self, space: Space) -> None:
        super().__init__(Block(), space.axes, space.kernel.location)
        self.space = space
        self.scopes: list[_Scope] = []
        self._depths: dict[Value, int] = {}
        self._cutters: dict[Value, Op] = {}

    @property
    def loops(self) -> list[Op]:
        """The levels and the walks that are open, outermost first."""
        return [scope.op for scope in self.scopes if scope.op.name in LOOPS]

    @property
    def root(self) -> Value:
        """The block's region."""
        return self.scopes[0].block.arguments[0]

    def op(
        self,
        name: str,
        /,
        *operands: Value,
        types: Sequence[Type] = (),
        bodies: Sequence[Block] = (),
        **attributes: Any,
    ) -> Op:
        if name == "tile.load":
            operands = operands[0], self.origin(operands[1], operands[0].tensor.axes)
        op = super().op(name, *operands, types=types, bodies=bodies, **attributes)
        depth = len(self.scopes) - 1
        is_fixed = name == "tile.load" and operands[0] not in self.space.mutable
        if is_fixed or (DECLARATIONS[name].effect == "pure" and not bodies):
            self.block.ops.pop()
            depth = max([self._floor(), *map(self.depth, operands)])
            key = name, *operands, *types, repr(op.attributes)
            while operands and is_tile(op.results[0].type) and self._is_branch(depth + 1):
                if key in self.scopes[depth].made:
                    break
                depth += 1
            if (twin := self.scopes[depth].made.setdefault(key, op)) is not op:
                return twin
            self.scopes[depth].block.ops.append(op)
        self._depths.update(dict.fromkeys(op.results, depth))
        return op

    def _is_branch(self, depth: int) -> bool:
        return depth < len(self.scopes) and self.scopes[depth].op.name == "tile.if"

    def _floor(self) -> int:
        """Nothing leaves a level, or a function that combines elements."""
        return max(i for i, scope in enumerate(self.scopes) if scope.op.name not in ("tile.walk", "tile.if"))

    def depth(self, value: Value) -> int:
        return self._depths.get(value, 0)

    def is_outside(self, *values: Value) -> bool:
        """Whether values are made before the innermost body."""
        return all(self.depth(value) < len(self.scopes) - 1 for value in values)

    def begin(self, name: str, /, *operands: Value, **attributes: Any) -> Op:
        """An op with empty bodies, to `enter` and then `end`."""
        given = {key: value for key, value in attributes.items() if value is not None}
        op, declaration = Op(name, list(operands), given, location=self.location), DECLARATIONS[name]
        op.bodies = [Block([Value(x) for x in declaration.arguments(op, self.axes)]) for _ in declaration.bodies]
        if name in LOOPS:
            self._cutters[op.body.arguments[0]] = op
        return op

    @contextmanager
    def enter(self, op: Op, body: int = 0) -> Iterator[list[Value]]:
        block = op.bodies[body]
        self._depths.update(dict.fromkeys(block.arguments, len(self.scopes)))
        self.scopes.append(_Scope(op, block, {}))
        with self.inside(block):
            yield block.arguments
        self.scopes.pop()

    def end(self, op: Op) -> list[Value]:
        for type in DECLARATIONS[op.name].rule(op, self.axes):
            self._depths[op.add_result(type)] = len(self.scopes) - 1
        self.block.ops.append(op)
        return op.results

    def carry(self, walk: Op, first: Value, name: str = "") -> Value:
        """Gives the walk that is innermost one more carried value."""
        walk.operands.append(first)
        walk.body.arguments.append(argument := Value(first.type, name))
        self._depths[argument] = len(self.scopes) - 1
        return argument

    @contextmanager
    def walk(self, region: Value, tiles: Mapping[str, int]) -> Iterator[Value]:
        """The step of a walk that carries nothing, or the region itself if there are no axes to walk."""
        if not tiles:
            yield region
            return
        with self.enter(walk := self.begin("tile.walk", region, tiles=dict(tiles))) as (step,):
            step.name = "step"
            yield step
        self.end(walk)

    def copy_ops(self, ops: Iterable[Op], copies: Copies, rule: Rule | None = None) -> None:
        for op in ops:
            self.location = op.location
            new = rule(op, copies) if rule else None
            new = self.copy_op(op, copies, rule) if new is None else [new] if isinstance(new, Value) else new
            for old, value in zip(op.results, new, strict=True):
                copies[old], value.name = value, value.name or old.name

    def copy_op(self, op: Op, copies: Copies, rule: Rule | None = None, **changes: Any) -> list[Value]:
        """The results of an op's copy, which has some `changes` to its attributes. Its bodies are offered to `rule`."""
        operands, attributes = copies.of(op.operands), op.attributes | changes
        if op.name in ("tile.start", "tile.valid"):
            return [(self.start if op.name == "tile.start" else self.valid)(operands[0], op["axis"])]
        if not op.bodies:
            types = [x.type for x in op.results] if DECLARATIONS[op.name].typed else []
            return self.op(op.name, *operands, types=types, **attributes).results
        copy = self.begin(op.name, *operands, **attributes)
        self.copy_bodies(op, copy, copies, rule)
        return self.end(copy)

    def copy_bodies(self, op: Op, copy: Op, copies: Copies, rule: Rule | None = None) -> None:
        for number, body in enumerate(op.bodies):
            with self.enter(copy, number) as arguments:
                for old, new in zip(body.arguments, arguments, strict=True):
                    copies[old], new.name = new, old.name
                self.copy_ops(body.ops, copies, rule)

    def copy_nest(self, nest: Op, rule: Rule | None = None) -> Op:
        self.location = nest.location
        copy = self.begin(nest.name, *nest.operands, **nest.attributes)
        self.copy_bodies(nest, copy, Copies(), rule)
        return copy

    def follow(self, value: Value, surrogate: Value, when: str = "always") -> Value:
        """`value`, whose gradient goes to `surrogate`. As IR, it is a choice that always takes the first."""
        surrogate = self.broadcast(self.cast(surrogate, value.dtype), value.tile)
        return self.value("math.where", self.constant(True, BOOL), value, surrogate, follows=when)

    def frozen(self, value: Value) -> Value:
        """`value`, with no gradient."""
        return self.follow(value, self.constant(0, value.tile))

    def origin(self, region: Value, axes: Collection[str]) -> Value:
        """The region that last changed any of some axes, or else the block's."""
        while region is not self.root:
            op = region.source or self._cutters[region]
            if any(axis in axes for axis in op.get("tiles", [op.get("axis")])):
                break
            region = op.operands[0]
        return region

    def route_of(self, region: Value, axis: str) -> Value | None:
        route = made_by(self.origin(region, [axis]), "tile.route")
        return route.operands[1] if route else None

    def start(self, region: Value, axis: str) -> Value:
        if axis in dict(region.region.cuts):
            return self.value("tile.start", self.origin(region, [axis]), axis=axis)
        return self._window(region, axis)[0].value

    def valid(self, region: Value, axis: str) -> Value:
        if axis in dict(region.region.cuts):
            return self.value("tile.valid", self.origin(region, [axis]), axis=axis)
        start, end = self._window(region, axis)
        return self.constant(1, start.value.dtype) if self.route_of(region, axis) else (end - start).value

    def _window(self, region: Value, axis: str) -> tuple[Index, Index]:
        """The bounds of an axis that is not cut, as arithmetic, which holds in a nest that does cut it."""
        op = self.origin(region, [axis]).source
        if op is None:
            return self.index(self.constant(0, self.axes[axis].index_dtype)), self.extent(axis)
        if op.name == "tile.route":
            return self.index(op.operands[1]), self.index(op.operands[1]) + 1
        low, high = self._window(op.operands[0], axis)
        start = clipped(op.operands[1], low, high)
        return start, clipped(op.operands[2], start, high)

    def indices(self, region: Value, axis: str, size: int) -> Value:
        """The absolute index of each place of a tile along an axis."""
        return self.route_of(region, axis) or (self.index(self.start(region, axis)) + self.iota(axis, size)).value

    def narrowed(self, region: Value, axis: str, start: Index | None, stop: Index | None) -> Value:
        if start is None and stop is None:
            return region
        bounds = start or self.index(0), stop or self.extent(axis)
        return self.value("tile.range", region, *(x.value for x in bounds), axis=axis)

    def routed(self, region: Value, indices: Mapping[str, Value]) -> Value:
        for axis, index in indices.items():
            region = self.value("tile.route", region, index, axis=axis)
        return region

    def run(self, region: Value, ends: Value) -> tuple[Index, Index]:
        """Where the run of a region's group starts and stops."""
        (group,) = ends.tensor.axes
        before = self.routed(region, {group: (self.index(self.start(region, group)) - 1).value})
        return self.index(self.value("tile.load", ends, before)), self.index(self.value("tile.load", ends, region))

    def widened(self, value: Value) -> Value:
        return self.cast(value, value.dtype.arithmetic)

    def spread(self, value: Value, sizes: Mapping[str, int]) -> Value:
        """`value`, repeated along those of some axes that it lacks."""
        return self.broadcast(value, ValueType.of(value.dtype, value.tile.sizes | dict(sizes)))

    def reduced(self, value: Value, axes: Iterable[str], by: str = "add") -> Value:
        for axis in axes:
            value = self.value("tile.reduce", value, over=axis, by=by) if axis in value.tile.axes else value
        return value

    def renamed(self, value: Value, names: Mapping[str, str]) -> Value:
        changes = {old: new for old, new in names.items() if old in value.tile.axes and old != new}
        return self.value("tile.rename", value, axes=changes) if changes else value
