"""Makes plain sums of those that decay by `exp(old - new)` of a running maximum, as an online softmax's do.

    new = max(top, max(s)); acc = acc * exp(top - new) + f(exp(s - new))      ->      acc = acc + f(exp(s - last))

The decays telescope, so each step may as well use the `last` maximum, which the walk as written has found. Its steps
are then independent. A maximum that cancels out of every result has no gradient, here or anywhere else.

If the sum is then divided by the sum of the weights, the weights are divided instead. The sum's gradient is then the
output's own, and that of the divisor is `-Σ gradient × output`, for which no sum need be saved.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from cutile.gradients.building import Copies, NestBuilder
from cutile.gradients.cotangents import mask_of
from cutile.gradients.flow import Stores, active_in
from cutile.gradients.online_sums import OnlineSum, ancestry_to, online_sums
from cutile.gradients.shifts import EXPONENTIALS, LEAST, SHIFT, Response, Responses, is_nonnegative
from cutile.gradients.space import Space
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, enclosing, find, made_by
from cutile.lowering.analysis.uses import ancestry, leading_to, reachable, users
from cutile.lowering.rewrite import Replacement

_MODEST = 1e4


def freeze_maxima(space: Space, nest: Op, sources: Collection[Value], results: Collection[Value]) -> Op:
    active, idle = active_in(nest, sources, results), dict[Value, Response | None]()
    totals = {x: most for online in online_sums(nest, active) for x, most in online.totals.items()}
    for op in reversed(find(nest, "math.max", "tile.reduce")):
        if op.get("by", "max") == "max" and op.result in active:
            shifted = Responses(nest.body.ops, idle | {op.result: SHIFT}, op.result.tile.axes, totals)
            idle |= {op.result: None} if active.isdisjoint(shifted.escaping) else {}
    b = NestBuilder(space)
    nest = b.copy_nest(
        nest, lambda op, copies: b.frozen(*b.copy_op(op, copies)) if op.results and op.result in idle else None
    )
    while online := next(online_sums(nest, active := active_in(nest, sources, results)), None):
        nest = _Freezer(space, nest, online, active).rewritten()
    return nest


class _Freezer:
    """`quotients` has, for each sum that is divided by the sum of the weights, the ops that scale it."""

    def __init__(self, space: Space, nest: Op, online: OnlineSum, active: set[Value]) -> None:
        self.b, self.nest, self.online, self.walk = NestBuilder(space), nest, online, online.walk
        self.uses, self.axes = users(nest), online.new.tile.axes
        self.block = next(x for x in enclosing(nest)[self.walk][-1].bodies if self.walk in x.ops)
        self.later = self.block.ops[self.block.ops.index(self.walk) + 1 :]
        seeds = {self.walk.results[i]: online.responses[decay] for i, (_, _, decay, _) in online.sums.items()}
        responses = Responses(self.later, seeds | {self.walk.results[online.top]: SHIFT}, self.axes, online.totals)
        self.is_idle = active.isdisjoint(responses.escaping)
        found = {place: chain for place in online.sums if self.is_idle and (chain := self.scaling(place))}
        first = next(iter(found.values()), [])
        self.quotients = {place: chain for place, chain in found.items() if _factors(chain) == _factors(first)}
        if not all(_is_positive(x, [*online.totals, *space.positive]) for _, x in _factors(first)) and self.is_shared():
            self.quotients = {}  # as in a row whose factor is 0, the other sums could not be divided by it again
        self.surrogates: dict[Value, Value] = {}
        self.alive: Value | None = None

    def is_shared(self) -> bool:
        """Whether the sums have some use other than in the quotients."""
        ends = {chain[-1][0] for chain in self.quotients.values()}
        sums = [self.walk.results[place] for place in self.online.sums]
        derived = reachable(sums, lambda x: [y for op in self.uses[x] if op not in ends for y in op.results])
        return any(op.bodies or not op.results for x in derived for op in self.uses[x])

    def scaling(self, place: int) -> list[tuple[Op, int]]:
        """The ops that scale a sum by factors for each row, with its position in each, up to the one that divides."""
        online, value, chain = self.online, self.walk.results[place], []
        weights, decays = online.weights, [online.responses[x[2]] for x in online.sums.values()]
        if (
            value in online.totals
            or len(weights) != 1
            or not all(map(online.responses[weights[0].result].is_like, decays))
        ):
            return []
        known = [*online.totals, *self.b.space.positive]
        while len(self.uses[value]) == 1 and (op := self.uses[value][0]) in self.later:
            own = op.operands.index(value)
            if op.name != "math.mul" and (op.name, own) != ("math.div", 0):
                break
            factor, behind = op.operands[1 - own], leading_to([op.operands[1 - own]], self.later)
            is_plain = not any(x.bodies or "origins" in x.attributes for x in behind)
            if not (is_plain and set(factor.tile.axes) <= set(self.axes) and is_nonnegative(factor, known)):
                break
            chain.append((op, own))
            divisors = [x.operands[1] for x in (*behind, op) if x.name == "math.div"]
            if not ancestry(divisors).isdisjoint(online.totals):
                return chain
            value = op.result
        return []

    def rewritten(self) -> Op:
        return self.b.copy_nest(self.nest, self.rule)

    def rule(self, op: Op, copies: Copies) -> Replacement:
        if op is self.walk:
            return self.sums(copies)
        for place, chain in self.quotients.items():
            if op is chain[-1][0]:
                return self.quotient(place, copies)
        return None

    def factor(self, copies: Copies) -> Value:
        """What a quotient's sum is multiplied by."""
        chain = next(iter(self.quotients.values()))
        self.b.copy_ops(leading_to([x for _, x in _factors(chain)], self.later), copies)
        value = self.b.constant(1, chain[0][0].result.dtype)
        for name, factor in _factors(chain):
            value = self.b.value(name, value, copies[factor])
        return value

    def sums(self, copies: Copies) -> list[Value]:
        b, online, walk = self.b, self.online, self.walk
        resumed = [walk.operands[1 + place] for place in (online.top, *online.sums)]
        still = {x: b.frozen(copies[x]) for x in resumed if self.is_idle and made_by(x, "tile.walk")}
        results = list(b.copy_op(walk, Copies(copies | still)))
        results_before = dict(zip(walk.results, results, strict=True))
        last, factor = b.frozen(results[online.top]) if self.is_idle else results[online.top], None
        if self.quotients:
            plain = Copies(copies | dict(zip(walk.results, map(b.frozen, results), strict=True)))
            factor = b.frozen(self.factor(plain))
            is_finite = b.math("and", b.math("lt", 0, factor), b.math("lt", factor, math.inf))
            self.alive = b.math("and", is_finite, b.math("ne", plain[next(iter(online.totals))], 0))
        firsts = Copies(copies | still).of(walk.operands[1:])
        firsts = [b.constant(0, x.tile) if place in online.sums else x for place, x in enumerate(firsts)]
        second = b.begin(walk.name, copies[walk.operands[0]], *firsts, **walk.attributes | {"origins": None})
        b.copy_bodies(walk, second, Copies(copies), lambda op, inner: self.step(op, inner, last, factor))
        sums = b.end(second)
        for place in online.sums:
            total, carried_in = sums[place], self.carried_in(place, copies, last)
            if factor and place in self.quotients:
                carried_in = carried_in and b.math("mul", carried_in, factor)
            elif factor and self.alive:
                total = self.guarded(self.alive, b.value("math.div", total, b.cast(factor, total.dtype), guarded=True))
            elif online.totals:  # so that no NaN comes back from the logarithm of an empty row's total
                total = self.guarded(b.math("ne", results_before[next(iter(online.totals))], 0), total)
            self.surrogates[walk.results[place]] = total = b.math("add", total, carried_in) if carried_in else total
            results[place] = b.frozen(results[place]) if place in self.quotients else b.follow(results[place], total)
        results[online.top] = last
        return results

    def guarded(self, alive: Value, total: Value) -> Value:
        """A sum that takes no gradient in an empty row, so that its terms need no guards of their own."""
        return self.b.value("math.where", alive, total, self.b.constant(0, total.dtype), guarded=True)

    def carried_in(self, place: int, copies: Copies, last: Value) -> Value | None:
        """What is left at the end of the value that a sum began with."""
        online, first, decay = self.online, self.walk.operands[1 + place], self.online.sums[place][2]
        if constant_of(first) == 0:
            return None
        inner = Copies(copies | {online.old: copies[self.walk.operands[1 + online.top]], online.new: last})
        behind = ancestry_to(decay, [online.old, online.new]) - {online.old, online.new}
        self.b.copy_ops((op for op in self.walk.body.walk() if not behind.isdisjoint(op.results)), inner)
        return self.b.math("mul", copies[first], inner[decay])

    def step(self, op: Op, copies: Copies, last: Value, factor: Value | None) -> Replacement:
        online = self.online
        if op.results == [online.new]:
            return last
        for own, product, *_ in online.sums.values():
            if op.results == [product]:
                return copies[own]
        return self.weight(op, copies, factor) if op.name in EXPONENTIALS and op in online.weights else None

    def weight(self, op: Op, copies: Copies, factor: Value | None) -> Value:
        """Scores that are masked by -inf become weights that are masked by 0, which later steps can see are zero."""
        b, (exponent,), masks = self.b, op.operands, []
        difference = made_by(exponent, "math.sub")
        if difference and difference.operands[0] not in self.online.responses:
            scores, top = difference.operands[0], copies[difference.operands[1]]
            while mask := mask_of(scores, -math.inf):
                masks.append(replace(mask[0], test=copies[mask[0].test]))
                scores = mask[1]
            if factor and self.alive and self.is_modest(scores):
                top, factor = b.math("sub", top, b.math(EXPONENTIALS[op.name], factor)), None
            top = b.math("where", self.alive, top, math.inf) if self.alive else top
            top.name = top.name or "log_total"
            value = (
                b.broadcast(b.math("sub", copies[scores], top), exponent.tile)
                if not masks
                else b.math("sub", copies[scores], top)
            )
        else:
            value = copies[exponent]
        if factor and self.alive:
            value = b.math("add", value, b.math("where", self.alive, b.math(EXPONENTIALS[op.name], factor), -math.inf))
        value = b.value(op.name, value, bounded=True)
        for guard in masks:
            value = guard.applied(b, value)
        return b.broadcast(value, op.result.tile)

    def is_modest(self, scores: Value) -> bool:
        """Whether the logarithm of the divisor can join the maximum, and be lost in no more than the scores' rounding.

        It would be beside a mask of -1e9, which might be a constant or be loaded.
        """
        behind = ancestry([scores], back_to="tile.dot")
        walked = {axis for op in find(self.walk, "tile.walk") for axis in op["tiles"]}
        loaded = [x for x in behind if made_by(x, "tile.load") and x.dtype.is_float and walked & set(x.tile.axes)]
        numbers = [abs(constant_of(x) or 0) for x in behind if made_by(x, "tile.full") and x.dtype.is_float]
        return self.online.precision <= 2 and not loaded and all(number <= _MODEST for number in numbers)

    def quotient(self, place: int, copies: Copies) -> Value:
        b, op = self.b, self.quotients[place][-1][0]
        assert self.alive is not None
        (value,) = b.copy_op(op, copies)
        known = b.frozen(self.stored(op.result) or value)
        change = b.math("mul", known, b.math("where", self.alive, b.math("log", self.factor(copies)), 0))
        return b.follow(value, b.math("add", self.surrogates[self.walk.results[place]], change))

    def stored(self, value: Value) -> Value | None:
        """A value as loaded from an output that holds it, no more coarsely than the products take their operands."""
        b, stores = self.b, Stores(self.nest, self.b.axes)
        while (
            len(uses := self.uses[value]) == 1 and uses[0].name == "math.where" and "follows" not in uses[0].attributes
        ):
            if uses[0].result.type != value.type:
                break
            value = uses[0].result  # which is the same wherever it has a gradient
        forms = [value, *(op.result for op in self.uses[value] if op.name == "math.cast")]
        for store in (op for x in forms for op in self.uses[x] if op.name == "tile.store" and op in self.nest.body.ops):
            tensor, region, stored = store.operands
            is_whole = (
                region is self.nest.body.arguments[0] and stores.of[tensor.name] == [store] and stores.is_once(store)
            )
            is_fine = all(x.dtype.is_float and x.dtype.size >= max(self.online.precision, 2) for x in (tensor, stored))
            if is_whole and is_fine and b.space.access[tensor] == "write":
                loaded = b.value("tile.load", tensor, b.root)
                return b.cast(loaded, value.dtype) if loaded.tile.shape == value.tile.shape else None
        return None


def _factors(chain: Sequence[tuple[Op, int]]) -> list[tuple[str, Value]]:
    return [(op.name, op.operands[1 - own]) for op, own in chain]


def _is_positive(value: Value, known: Collection[Value]) -> bool:
    """Whether it is made of positive numbers and `known` values alone."""
    op = made_by(value, "math.add", "math.mul", "math.div", "math.max", "math.where", "math.cast", "tile.broadcast")
    if value in known or op is None:
        return value in known or 0 < (constant_of(value) or 0) < -LEAST
    return all(_is_positive(x, known) for x in op.operands if x.dtype.is_float)
