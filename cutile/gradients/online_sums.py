"""Finds the walks that carry a running maximum, and sums that decay by `exp(old - new)` as it grows."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cutile.gradients.cotangents import Guard, mask_of
from cutile.gradients.shifts import EXPONENTIALS, LEAST, SHIFT, TINY, Responses, addends
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import constant_of, enclosing, find, is_tile, made_by, maker, together, within
from cutile.lowering.analysis.uses import ancestry, inputs, reachable


@dataclass
class OnlineSum:
    """A `walk` that carries a maximum at the position `top`, which some step takes from `old` to `new`.

    For each sum, by position: its value there, its product with the decay, that decay, and the terms that are added.
    """

    walk: Op
    top: int
    old: Value
    new: Value
    responses: Responses  # to `new`
    sums: dict[int, tuple[Value, Value, Value, list[Value]]]

    @property
    def weights(self) -> list[Op]:
        terms = ancestry(term for *_, each in self.sums.values() for term in each)
        return [op for op in find(self.walk, *EXPONENTIALS) if op.result in terms and op.result in self.responses]

    @functools.cached_property
    def totals(self) -> dict[Value, float]:
        """The results that add up the bare weights, and are zero only if all the sums are.

        Each comes with the most that can be added to it to no effect, which is 0 unless it is otherwise at least 1.
        """
        found = {}
        firsts = {place: constant_of(self.walk.operands[1 + place]) for place in (*self.sums, self.top)}
        for place, (*_, terms) in self.sums.items():
            weights, first = _bare(terms[0]) if len(terms) == 1 else None, firsts[place] or 0
            before = self._earlier_totals.get(self.walk.operands[1 + place])
            if weights is None or not (before is not None or first >= 1 or all(firsts[i] == 0 for i in self.sums)):
                continue
            others = {x for *_, each in self.sums.values() for term in each for x in ancestry_to(term, [weights])}
            if all(op.result is weights or op.result not in others for op in self.weights):
                is_whole = self._reaches_one(weights) and bool(before or first >= 1 or (firsts[self.top] or 0) <= LEAST)
                exact = float(np.finfo(weights.dtype.arithmetic.numpy).eps) / 2
                found[self.walk.results[place]] = is_whole * (TINY if self.precision <= 2 else exact)
        return found

    @functools.cached_property
    def _earlier_totals(self) -> dict[Value, float]:
        """Those of the walk whose maximum and sums this one goes on from."""
        top, *sums = (self.walk.operands[1 + place] for place in (self.top, *self.sums))
        walk = made_by(top, "tile.walk")
        online = walk and _online_sum(walk, *_updating(walk.body, walk.body.arguments[1:]), walk.results.index(top))
        return online.totals if walk and online and {*sums} <= {walk.results[place] for place in online.sums} else {}

    @property
    def precision(self) -> int:
        """The bytes in an operand of the walk's products."""
        return max((op.operands[0].dtype.size for op in find(self.walk, "tile.dot")), default=self.new.dtype.size)

    def _reaches_one(self, weights: Value) -> bool:
        """Whether they are the exponentials of the very scores whose maximum is taken, with no new mask."""
        maxima = [x.source for x in ancestry_to(self.new, [self.old]) if made_by(x, "tile.reduce")]
        scores = [op.operands[0] for op in maxima if op and op["by"] == "max"]
        scores = [maker(x).operands[0] if made_by(x, "tile.mask") else x for x in scores]
        if (mask := mask_of(weights, 0)) and any(_keeps_finite(*mask, x) for x in scores):
            weights = mask[1]
        between = ancestry_to(weights, [self.new, *scores]) - {self.new, *scores}
        is_pointwise = all(not is_tile(x.type) or (x.source and x.source.name.startswith("math.")) for x in between)
        return len(scores) == 1 and is_pointwise and made_by(weights, *EXPONENTIALS) is not None


def _keeps_finite(guard: Guard, weights: Value, scores: Value) -> bool:
    """Whether a guard on some weights fails only where their scores are -inf."""
    op, mask = made_by(guard.test, "math.ne" if guard.outcome else "math.eq"), mask_of(scores, -math.inf)
    is_tested = op is not None and op.operands[0] is scores and constant_of(op.operands[1]) == -math.inf
    same = made_by(guard.test, "math.eq" if guard.outcome else "math.ne")
    is_number = same is not None and same.operands[0] is same.operands[1] is weights
    return is_tested or is_number or (mask is not None and mask[0] == guard)


def _bare(term: Value) -> Value | None:
    """The weights, which may be masked, that a term only adds up."""
    op = made_by(term, "tile.reduce", "tile.mask", "math.cast", "math.where", *EXPONENTIALS)
    if op and op.name == "math.where":
        return term if (mask := mask_of(term, 0)) and made_by(mask[1], *EXPONENTIALS) else None
    return None if op is None else term if op.name in EXPONENTIALS else _bare(op.operands[0])


def online_sums(nest: Op, active: set[Value]) -> Iterator[OnlineSum]:
    """Last first, as what one walk leaves may be where the next begins."""
    paths = enclosing(nest)
    walks = [walk for walk in reversed(find(nest, "tile.walk")) if not find(walk, "tile.store")]
    for walk in sorted(walks, key=lambda walk: len(paths[walk])):
        block, state = _updating(walk.body, walk.body.arguments[1:])
        for top in range(len(state)):
            online = _online_sum(walk, block, state, top)
            if online and any(walk.results[place] in active for place in online.sums):
                yield online


def _updating(block: Block, state: Sequence[Value]) -> tuple[Block, Sequence[Value]]:
    """The body that changes a state, within walks and branches that only pass it through, and the state in there."""
    op = block.yielded[0].source if state else None
    if op not in block.ops or op is None or op.results != block.yielded:
        return block, state
    if any(x in state for other in block.ops if other is not op for x in inputs(other)):
        return block, state
    if (
        op.name == "tile.walk"
        and op.operands[1:] == state
        and all(x not in state for x in inputs(together(op.body.ops)))
    ):
        return _updating(op.body, op.body.arguments[1:])
    if op.name == "tile.if" and op.bodies[1].yielded == state:
        return _updating(op.body, state)
    return block, state


def _online_sum(walk: Op, block: Block, state: Sequence[Value], top: int) -> OnlineSum | None:
    old, new = state[top], block.yielded[top]
    behind = ancestry([new])
    if not any(old in op.operands and op.result in behind for op in block.ops if _is_extreme(op)):
        return None
    to_new = Responses(block.ops, {new: SHIFT}, new.tile.axes, exact=True)
    tests = {x: response for x, response in to_new.items() if response.kind in ("empty", "occupied")}
    to_old = Responses(block.ops, {old: SHIFT, new: None, **tests}, new.tile.axes, exact=True)
    decaying = {state[i]: i for i, x in enumerate(block.yielded) if i != top and (x in to_new or x in to_old)}
    others = [x for x, own in zip(block.yielded, state, strict=True) if own not in decaying]
    sums = {}
    for own, place in decaying.items():
        parts = addends(block.yielded[place])
        product = next((x for x in parts if made_by(x, "math.mul") and own in maker(x).operands), None)
        if product is None:
            return None
        decay, terms = (
            maker(product).operands[maker(product).operands[0] is own],
            [x for x in parts if x is not product],
        )
        response = to_new.get(decay)
        fits = response and response.kind == "scale" and response.times(-1).is_like(to_old.get(decay))
        if not (response and fits and _is_decay(decay, old, new, walk) and len(terms) + 1 == len(parts)):
            return None
        if any(x in to_old or not response.is_like(to_new.get(x)) for x in terms):
            return None
        sums[place], others = (own, product, decay, terms), others + terms
    return OnlineSum(walk, top, old, new, to_new, sums) if ancestry(others).isdisjoint(decaying) else None


def _is_extreme(op: Op) -> bool:
    """Whether it takes the greater or the less of two values."""
    test = made_by(op.operands[0], "math.lt", "math.le") if op.name == "math.where" else None
    return {*test.operands} == {*op.operands[1:]} if test else op.name in ("math.max", "math.min")


def ancestry_to(value: Value, ends: Collection[Value]) -> set[Value]:
    """What a value is computed from, back to some others."""
    return reachable([value], lambda x: inputs(x.source) if x.source and x not in ends else ())


def _is_decay(decay: Value, old: Value, new: Value, walk: Op) -> bool:
    """Whether it owes nothing else to the step, and is 1 if the maximum has not moved."""
    inner = {x for op in within(walk) for body in op.bodies for x in body.arguments}
    behind = ancestry_to(decay, [old, new])
    tied = {x for x in behind if not ancestry_to(x, [old, new]).isdisjoint([old, new])}
    for op in (x.source for x in tied - {old, new} if x.source):
        is_scaled = op.name in ("math.mul", "math.div") and any(
            made_by(x, *EXPONENTIALS) for x in ancestry_to(op.result, [old, new]) & tied - {old, new}
        )
        if is_scaled or (op.name in ("math.add", "math.sub") and not tied.issuperset(op.operands)):
            return False
    return inner.isdisjoint(behind - {old, new})
