"""Reverse-mode differentiation of a nest, into a nest with the same loops.

    x = tile.load (a, step); y = math.exp (x); tile.store (out, step, y)
    ->  y = math.exp (tile.load (a, step)); g = tile.load (d_out, step); tile.store (d_a, step, math.mul (g, y)) [adds]

Each body is computed again, and then its ops are taken last first. What turns out not to be needed is removed. A walk's
state cannot be computed again, so the nest must have been through `taped`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cutile.gradients import rearranging, recurrences  # noqa: F401  (they add to the rules)
from cutile.gradients.building import Copies, NestBuilder, Rule
from cutile.gradients.cotangents import Cotangent, Guard
from cutile.gradients.flow import axis_of
from cutile.gradients.rules import Site, refusal, shares
from cutile.gradients.singularities import Singularities
from cutile.gradients.space import Space
from cutile.grammar.dialects.regions import tile_size
from cutile.grammar.dtypes import BOOL
from cutile.grammar.nodes import Block, Op, Value
from cutile.grammar.types import Projection
from cutile.lowering.analysis.ir import find, together
from cutile.lowering.analysis.uses import inputs
from cutile.lowering.rewrite import Replacement
from cutile.lowering.transforms.dce import dce

Gradients = dict[Value, Cotangent]
_HINTS = dict.fromkeys(["bounded", "guarded", "origins", "depth", "prefetch", "split"])


def reverse(
    space: Space, nest: Op, active: set[Value], gradients: Mapping[Value, Value], singular: Singularities
) -> Op:
    """`gradients` has the tensor that holds the gradient of each output, and of each input that needs one.

    That of an output is only read, unless it is `mutable`. A store then leaves zeros in it, as the elements that it
    overwrote have no effect.
    """
    reverser = _Reverser(space, active, gradients, singular)
    level = reverser.b.begin(nest.name, *nest.operands, **nest.attributes)
    with reverser.b.enter(level) as (block,):
        block.name = "block"
        reverser.body(nest.body, Copies({nest.body.arguments[0]: block}), [])
    dce(together([level]))
    return level


def values_only(b: NestBuilder, op: Op, copies: Copies, rule: Rule | None = None) -> Replacement:
    """The rule that copies what a nest computes, without its stores and the marks that the derivation has made."""
    if op.name == "tile.store":
        return []
    if op.name == "tile.atomic":  # whose result has been saved
        return b.constant(0, op.result.tile)
    if "follows" in op.attributes:
        return copies[op.operands[1 if op["follows"] == "always" else 2]]
    return b.copy_op(op, copies, rule or functools.partial(values_only, b), **_HINTS)


class _Reverser:
    def __init__(
        self, space: Space, active: set[Value], gradients: Mapping[Value, Value], singular: Singularities
    ) -> None:
        self.b, self.active, self.gradients, self.singular = NestBuilder(space), active, gradients, singular

    def body(self, block: Block, copies: Copies, seeds: Sequence[Cotangent | None]) -> Gradients:
        """From the gradients of what a body yields, those of its arguments and of the values from outside it."""
        self.b.copy_ops((op for op in block.ops if op.name != "tile.yield"), copies, self.recomputed)
        found: Gradients = {}
        for value, seed in zip(block.yielded, seeds, strict=True):
            self.add(found, value, seed)
        handlers: dict[str, Callable[[Op, Copies, list[Cotangent | None], Gradients], None]] = {
            "tile.level": self.level,
            "tile.walk": self.walk,
            "tile.if": self.branch,
            "tile.load": self.load,
            "tile.store": self.store,
        }
        for op in reversed(block.ops):
            given = [found.pop(result, None) for result in op.results]
            if any(given) or any(store.operands[0] in self.gradients for store in find(op, "tile.store")):
                self.b.location = op.location
                handlers.get(op.name, self.pure)(op, copies, given, found)
        return found

    def recomputed(self, op: Op, copies: Copies) -> Replacement:
        if op.get("keeps"):
            return self.b.copy_op(op, copies, keeps=None)
        return copies[op.operands[1]] if "follows" in op.attributes else values_only(self.b, op, copies)

    def add(self, found: Gradients, value: Value, g: Cotangent | None) -> None:
        if g and value in self.active:
            found[value] = total = g.plus(self.b, found.get(value))
            total.value.name = total.value.name or (value.name and f"d_{value.name}")

    def pure(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        if any(x in self.active and x not in op.operands for x in inputs(op)):
            raise refusal(op, "its function uses a tile from outside that needs one too")
        wanted = [place for place, x in enumerate(op.operands) if x in self.active]
        for place, g in shares(Site(self.b, op, copies, wanted, self.singular), given):
            self.add(found, op.operands[place], g)

    def windows(self, tensor: Value, region: Value) -> list[Guard]:
        """Where a tile of a tensor does not overhang its region."""
        b, guards = self.b, []
        for axis in (axis for axis in tensor.tensor.axes if axis not in dict(region.region.routes)):
            size, is_narrowed = tile_size(region.region, axis, b.axes), b.origin(region, [axis]).source is not None
            if size == 1 and is_narrowed:
                guards.append(Guard(b.math("lt", 0, b.valid(region, axis))))
            elif size > 1 and (is_narrowed or axis in dict(region.region.cuts) or b.axes[axis].extent == 0):
                guards.append(Guard(b.valid(region, axis), axis=axis, size=size))
        return guards

    def store(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        b, (tensor, _, value) = self.b, op.operands
        target, region = self.gradients[tensor], copies[op.operands[1]]
        g = Cotangent(b.value("tile.load", target, region), tuple(self.inside(target, region)))
        if target in b.space.mutable:
            b.op("tile.store", target, region, b.constant(0, target.dtype))
        lacking = {axis: size for axis, size in g.value.tile.shape if axis not in value.tile.axes}
        self.add(found, value, g.guarded(self.windows(target, region)).summed(b, lacking))

    def inside(self, tensor: Value, region: Value) -> list[Guard]:
        """Where the indices of a scatter lie in the array."""
        b, tests = self.b, []
        for axis in tensor.tensor.axes:
            if (index := b.route_of(region, axis)) and axis in tensor.tensor.dims:
                tests.append((b.index(index).signed() >= 0) & (b.index(index).signed() < b.extent(axis)))
            elif index and all(dim.offset <= 0 and min(n for _, n in dim.terms) > 0 for dim in _with(tensor, axis)):
                tests.append(b.index(index).signed() >= 0)
        return [Guard(test.value, lasting=True) for test in tests]

    def load(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        """The gradient's tensor has an axis of its own for a projection that reaches an element more than once."""
        b, (g,), tensor = self.b, given, op.operands[0]
        assert g is not None
        target, region, routes = self.gradients[tensor], copies[op.operands[1]], {}
        for dim, own in zip(tensor.tensor.projections, target.tensor.dims, strict=True):
            if axis_of(dim) != axis_of(own):
                sizes = op.result.tile.sizes
                indices = [b.indices(region, axis, sizes.get(axis, 1)) for axis, _ in dim.terms]
                routes[str(own)] = b.value("tile.project", *indices, map=replace(dim, length=None))
        skipped = self.windows(target, region := b.routed(region, routes))
        value = g.settled(b, lambda guard: guard not in skipped).multiplied(b).value
        b.op("tile.store", target, region, value, adds=True)

    def level(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        level = self.b.begin(op.name, *copies.of(op.operands), **op.attributes)
        with self.b.enter(level) as (region,):
            left = self.body(op.body, Copies(copies | {op.body.arguments[0]: region}), [])
        assert not left, "a level that uses an active scalar has been made a walk"
        self.b.end(level)

    def whole(self, g: Cotangent | None, like: Value) -> Value:
        """A gradient's value in the type in which it is carried, without its factor."""
        type = like.tile.with_dtype(like.dtype.arithmetic)
        return self.b.broadcast(self.b.cast(g.value, type.dtype), type) if g else self.b.constant(0, type)

    def leaving(self, g: Cotangent) -> Cotangent:
        """With only such guards as can be seen outside the innermost body."""
        return g.without(self.b, lambda guard: not self.b.is_outside(guard.test))

    def branch(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        """Each side yields the gradients and the tests of guards that it makes, and zeros for the other's."""
        b, condition = self.b, copies[op.operands[0]]
        branch, sides, yields = b.begin("tile.if", condition), list[Gradients](), dict[Value, int]()
        for side, body in enumerate(op.bodies):
            with b.enter(branch, side):
                sides.append({x: self.made_whole(g, x) for x, g in self.body(body, Copies(copies), given).items()})
                made = [x for g in sides[side].values() for x in (g.value, *(guard.test for guard in g.guards))]
                yields |= {x: side for x in made if not b.is_outside(x)}
        for side, body in enumerate(branch.bodies):
            values = [x if own == side else b.constant(0, x.tile) for x, own in yields.items()]
            body.ops += [Op("tile.yield", values, location=op.location)] if values else []
        results = Copies(zip(yields, b.end(branch), strict=True))
        for x in [x for x, g in sides[0].items() if g == sides[1].get(x)]:  # as for a sum that one side adds to
            self.add(found, x, sides[0].pop(x))
            del sides[1][x]
        for side, each in enumerate(sides):
            for x, g in each.items():
                guards = tuple(replace(guard, test=results[guard.test]) for guard in g.guards)
                self.add(
                    found, x, replace(g, value=results[g.value], guards=guards).guarded([Guard(condition, not side)])
                )

    def made_whole(self, g: Cotangent, like: Value) -> Cotangent:
        """Ready to leave a branch, with the guards applied that were made in it."""
        g = g.settled(self.b, lambda guard: not self.b.is_outside(guard.test))
        return g if self.b.is_outside(g.value) else replace(g, value=self.whole(g, like))

    def walk(self, op: Op, copies: Copies, given: list[Cotangent | None], found: Gradients) -> None:
        """The gradient of a sum is the same in every step. Any other is carried, with the guards that every step keeps.

        Which is which is found by building the step until it comes out as it was assumed to.
        """
        carried: dict[int, tuple[Guard, ...]] = {}
        while not self.try_walk(op, copies, given, found, carried):
            pass

    def try_walk(
        self,
        op: Op,
        copies: Copies,
        given: list[Cotangent | None],
        found: Gradients,
        carried: dict[int, tuple[Guard, ...]],
    ) -> bool:
        b, (region, *state), assumed = self.b, op.body.arguments, dict(carried)
        walk = b.begin(op.name, copies[op.operands[0]], **op.attributes | _HINTS)
        firsts = {i: self.whole(_within(b, given[i], guards), state[i]) for i, guards in assumed.items()}
        with b.enter(walk) as (step,):
            step.name, seeds = "step", list(given)
            for i, guards in assumed.items():
                seeds[i] = Cotangent(b.carry(walk, firsts[i], f"d_{op.results[i].name}"), guards, guards)
            unknown = {x: b.constant(0, x.tile) for x in state}  # which is read only through its tape
            parts = self.body(op.body, Copies(copies | unknown | {region: step}), seeds)
            before = [parts.pop(x, None) for x in state]
            for i, (seed, g) in enumerate(zip(seeds, before, strict=True)):
                if i in assumed or g != seed:
                    sets = [x.guards for x in (seed, g) if x]
                    carried[i] = tuple(x for x in sets[0] if x in sets[-1] and b.is_outside(x.test))
            if carried != assumed:
                return False
            lasts = [self.whole(_within(b, before[i], guards), state[i]) for i, guards in assumed.items()]
            parts = {x: self.leaving(g) for x, g in parts.items()}
            lasts += [b.math("add", b.carry(walk, self.whole(None, x)), self.whole(g, x)) for x, g in parts.items()]
            b.carry(walk, b.constant(False, BOOL), "ran")
            b.finish([*lasts, b.constant(True, BOOL)])
        if assumed or any(self.gradients.get(x) in b.space.mutable for x in inputs(op)):
            walk.attributes["reverse"] = not walk.attributes.pop("reverse", False)
        *results, ran = b.end(walk)
        totals = dict(zip([*assumed, *parts], results, strict=True))
        for i, first in enumerate(op.operands[1:]):
            self.add(found, first, Cotangent(totals[i], assumed[i], assumed[i]) if i in assumed else given[i])
        for x, g in parts.items():
            self.add(found, x, replace(g, value=totals[x], guards=(*g.guards, Guard(ran))))
        return True


def _within(b: NestBuilder, g: Cotangent | None, guards: Sequence[Guard]) -> Cotangent | None:
    return g and g.settled(b, lambda guard: guard not in guards).multiplied(b)


def _with(tensor: Value, axis: str) -> list[Projection]:
    return [dim for dim in tensor.tensor.projections if axis in dict(dim.terms)]
