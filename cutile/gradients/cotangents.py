"""A value's gradient, with what is known of where it is zero.

The gradient of overhang, or of the arm that a `where` did not take, is zero. Multiplying that zero by a derivative
would give NaN wherever the derivative is not finite, as that of `log(x)` is not in the overhang of `x`. So it is kept
as a *guard*, which is applied by a select only where elements are summed or stored.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from cutile.gradients.building import NestBuilder
from cutile.grammar.dtypes import F32
from cutile.grammar.nodes import Value
from cutile.lowering.analysis.ir import constant_of, made_by
from cutile.lowering.analysis.uses import ancestry


@dataclass(frozen=True)
class Guard:
    """The places where a tile of bools is `outcome` or, if there is an `axis`, the first `test` of its `size` places.

    One that is `lasting` may describe overhang, so it is still of use after a sum along one of its axes.
    """

    test: Value
    outcome: bool = True
    axis: str | None = None
    size: int = 1
    lasting: bool = False

    @property
    def axes(self) -> tuple[str, ...]:
        return (self.axis,) if self.axis else self.test.tile.axes

    def touches(self, axes: Collection[str]) -> bool:
        return any(axis in axes for axis in self.axes)

    def holds(self, b: NestBuilder) -> Value:
        if self.axis:
            return (b.iota(self.axis, self.size) < self.test).value
        return self.test if self.outcome else b.math("not", self.test)

    def anywhere(self, b: NestBuilder, axes: Iterable[str]) -> Guard:
        """The places at which it holds somewhere along some axes."""
        return Guard(b.math("lt", 0, b.reduced(b.cast(self.holds(b), F32), axes, "max")), lasting=True)

    def applied(self, b: NestBuilder, value: Value) -> Value:
        if self.axis:
            return b.value("tile.mask", b.spread(value, {self.axis: self.size}), self.test, axis=self.axis)
        return b.math("where", self.test, *((value, 0) if self.outcome else (0, value)))


def guards_of(test: Value, outcome: bool = True) -> list[Guard]:
    """A condition as guards, in as many parts as it has."""
    if op := made_by(test, "math.and" if outcome else "math.or"):
        return [guard for part in op.operands for guard in guards_of(part, outcome)]
    if op := made_by(test, "math.not", "tile.broadcast"):
        return guards_of(op.operands[0], outcome != (op.name == "math.not"))
    less = made_by(test, "math.lt")
    if outcome and less and made_by(less.operands[0], "tile.iota") and not less.operands[1].tile.shape:
        ((axis, size),) = test.tile.shape
        return [Guard(less.operands[1], axis=axis, size=size)]
    return [
        Guard(
            test,
            outcome,
            lasting=any(made_by(x, "tile.concat", "tile.regroup", "tile.take") for x in ancestry([test], "tile.load")),
        )
    ]


def mask_of(value: Value, fill: float) -> tuple[Guard, Value] | None:
    """If a `where` puts a number in some places of a tile: the other places, and the tile."""
    op = made_by(value, "math.where")
    if op is None or "follows" in op.attributes or fill not in (fills := [*map(constant_of, op.operands[1:])]):
        return None
    return Guard(op.operands[0], fills[0] != fill), op.operands[1 + (fills[0] == fill)]


def _all_hold(b: NestBuilder, guards: Iterable[Guard]) -> Value:
    return functools.reduce(functools.partial(b.math, "and"), (guard.holds(b) for guard in guards))


@dataclass(frozen=True)
class Cotangent:
    """It is `value` where all its `guards` hold, and else zero. Outside those `pending`, `value` may be anything.

    `value` may lack axes that it is constant along, and keeps the type that it was loaded in until it is computed with.
    A scalar `factor` is yet to multiply it, which is cheaper after a product or a sum.
    """

    value: Value
    guards: tuple[Guard, ...] = ()
    pending: tuple[Guard, ...] = ()
    factor: Value | None = None

    def times(self, b: NestBuilder, factor: Value | None) -> Cotangent:
        if factor and self.factor:
            dtype = max(factor.dtype, self.factor.dtype, key=lambda x: x.size)
            factor = b.math("mul", b.cast(self.factor, dtype), b.cast(factor, dtype))
        return replace(self, factor=factor or self.factor)

    def multiplied(self, b: NestBuilder) -> Cotangent:
        """With no factor left."""
        if not self.factor:
            return self
        dtype = max(self.factor.dtype, self.value.dtype, key=lambda x: x.size)
        return replace(self, value=b.math("mul", b.cast(self.value, dtype), b.cast(self.factor, dtype)), factor=None)

    def guarded(self, guards: Iterable[Guard]) -> Cotangent:
        new = tuple(dict.fromkeys(guard for guard in guards if guard not in self.guards))
        return replace(self, guards=self.guards + new, pending=self.pending + new)

    def becoming(self, value: Value) -> Cotangent:
        """With another value, which need not be zero where this one is."""
        return replace(self, value=value, pending=self.guards)

    def settled(self, b: NestBuilder, chosen: Callable[[Guard], bool] = lambda guard: True) -> Cotangent:
        """With some of its guards applied."""
        value = self.value
        for guard in sorted(filter(chosen, self.pending), key=lambda guard: guard.axis is not None):
            value = guard.applied(b, value)
        return replace(self, value=value, pending=tuple(guard for guard in self.pending if not chosen(guard)))

    def without(self, b: NestBuilder, chosen: Callable[[Guard], bool]) -> Cotangent:
        """With some of its guards applied, and then forgotten."""
        return replace(self.settled(b, chosen), guards=tuple(guard for guard in self.guards if not chosen(guard)))

    def across(self, b: NestBuilder, axes: Collection[str]) -> Cotangent:
        """Ready to be summed along some axes, with the guards that the sum will have."""
        kept = [x for x in self.guards if x.lasting and x.touches(axes) and not set(x.axes) <= set(axes)]
        ready = self.without(b, lambda guard: guard.touches(axes))
        return replace(ready, guards=(*ready.guards, *(guard.anywhere(b, axes) for guard in kept)))

    def summed(self, b: NestBuilder, sizes: Mapping[str, int]) -> Cotangent:
        """The sum along some axes, which is the transpose of a broadcast."""
        if not sizes:
            return self
        ready = self.across(b, sizes)
        return replace(ready, value=b.reduced(b.spread(b.widened(ready.value), sizes), sizes))

    def moved(self, b: NestBuilder, sizes: Mapping[str, int], move: Callable[[Value], Value]) -> Cotangent:
        """Under a function that moves or adds up elements along some axes. The guards along those move too."""
        ready = self.without(b, lambda guard: guard.touches(sizes))
        guards = ready.guards
        if along := [guard for guard in self.guards if guard.touches(sizes)]:
            reached = move(b.spread(b.cast(_all_hold(b, along), F32), sizes))
            guards += (Guard(b.math("lt", 0, reached), lasting=True),)
        return replace(ready, value=move(b.spread(ready.value, sizes)), guards=guards)

    def plus(self, b: NestBuilder, other: Cotangent | None) -> Cotangent:
        if other is None:
            return self
        if self.factor is not other.factor:
            return self.multiplied(b).plus(b, other.multiplied(b))
        guards = tuple(guard for guard in self.guards if guard in other.guards)
        parts = [part.settled(b, lambda guard: guard not in guards) for part in (other, self)]
        pending = tuple(guard for guard in guards if any(guard in part.pending for part in parts))
        own = [[guard for guard in part.guards if guard not in guards] for part in parts]
        if all(own):
            lasting = any(guard.lasting or guard.axis for guard in own[0] + own[1])
            guards += (Guard(b.math("or", *(_all_hold(b, each) for each in own)), lasting=lasting),)
        return Cotangent(b.math("add", *(b.widened(part.value) for part in parts)), guards, pending, self.factor)
