"""Finds the state from which the later parts of a split walk start, by running its merge on sample states.

A state `t` is neutral if merging it in changes nothing: merge(merge(x, t), y) = merge(x, y), where `x` has come from
the walk's first values. No algebra could prove that of a top-k, so it is tested, with each op's NumPy meaning. What is
known only at run time is drawn at random, so the answer depends on the IR alone.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cutile.grammar.dialects import DECLARATIONS
from cutile.grammar.dialects.tiles import constant
from cutile.grammar.dtypes import BOOL, F64, Array, DType, Number, convert
from cutile.grammar.nodes import Block, Op, Value
from cutile.lowering.analysis.ir import constant_of, find, made_by
from cutile.lowering.analysis.uses import ancestry, inputs

_ELEMENTS = 64  # at least so many samples of each part of the state, with mixed signs
_LEAST_TRIALS = 3
# In further trials all samples have the sign and size of a scale. Only negatives show that 0 spoils a maximum.
_SCALES = (1, -1, 1e6, -1e6, 1e-6, -1e-6, math.inf, -math.inf)
_TIES = 0.25  # the share of samples that repeat the first value
_TOLERANCE = {8: 1e-11, 4: 1e-5, 2: 2e-2, 1: 0.3}  # some roundings, by the bytes of a float

State = list[Array]
Choice = list[Number | None]  # for each part of the state a number, or None for its first value


class _Trial(NamedTuple):
    outside: dict[Value, Array]  # what the merge uses besides the two states
    first: State
    before: State
    after: State
    expected: State


class Merging:
    """A `tile.merge`, and the first values of the state that it merges."""

    def __init__(self, merge: Op, first: Sequence[Value]) -> None:
        self.body, self.first = merge.body, first
        self.outer = [*inputs(merge)[len(first) :], *(op.result for op in find(merge, "tile.extent"))]
        self.random = np.random.default_rng(0)
        named = map(constant_of, [*first, *self.outer, *(op.result for op in find(merge, "tile.full"))])
        self.numbers = sorted({-2, -1, 0, 1, 2, 3} | {x for x in named if x is not None and abs(x) < 2**31})  # to tie

    def neutral_state(self) -> Choice | None:
        """If no state is neutral for samples of either sign, one part may be a count, or else all of them are."""
        parts = range(len(self.first))
        with np.errstate(all="ignore"):
            found = (self._search(self._trials(counts)) for counts in ((), *([part] for part in parts), parts))
            return next(filter(None, found), None)

    def surely_counts(self) -> bool:
        """Whether the first values are known, and change when they are merged with themselves."""
        if not all(map(_is_constant, [*self.first, *self.outer])):
            return False
        with np.errstate(all="ignore"):
            outside, first = self._draw_inputs([None] * len(self.first), None)
            return any(map(_differs, first, self._merged(outside, first, first)))

    def _search(self, trials: list[_Trial]) -> Choice | None:
        """Changes the first values for as long as that leaves fewer parts of the state wrong."""
        best: Choice = [None] * len(self.first)
        wrong = self._wrong(best, trials, len(best))
        while wrong:
            for choice in self._neighbours(best):
                if (fewer := self._wrong(choice, trials, wrong)) < wrong:
                    best, wrong = choice, fewer
                    break
            else:
                return None
        return best

    def _neighbours(self, choice: Choice) -> Iterator[Choice]:
        """The choices that differ in one part, and then in two. The mildest numbers come first."""
        ranks = zip(*(_candidates(value.dtype) for value in self.first), strict=True)
        changes = [change for numbers in ranks for change in enumerate(numbers)]
        for changed in map(dict, [*itertools.combinations(changes, 1), *itertools.combinations(changes, 2)]):
            yield [changed.get(i, number) for i, number in enumerate(choice)]

    def _wrong(self, choice: Choice, trials: list[_Trial], most: int) -> int:
        """How many parts of the state some trial shows to change, or no trial shows anything of, up to `most`."""
        changed, tested = set(), set()
        for outside, first, before, after, expected in trials:
            state = [
                x if number is None else np.broadcast_to(constant(number, value.dtype), x.shape)
                for x, number, value in zip(first, choice, self.first, strict=True)
            ]
            found = self._merged(outside, self._merged(outside, before, state), after)
            changed |= {i for i, pair in enumerate(zip(expected, found, strict=True)) if _differs(*pair)}
            tested |= {i for i, x in enumerate(expected) if (x == x).any()}
            if len(changed) >= most:
                return most
        return len(choice) - len(tested - changed)

    def _trials(self, counts: Collection[int]) -> list[_Trial]:
        """In the first, the samples are the first values, which shows their effect however small they are."""
        trials, mixed = [], max(_ELEMENTS // min(x.tile.count for x in self.first), _LEAST_TRIALS)
        for number, scale in enumerate([*[None] * mixed, *_SCALES]):
            scales = [1 if part in counts else scale for part in range(len(self.first))]
            outside, first = self._draw_inputs(scales, 1 if counts else None)
            steps, after = ([*map(self._draw, self.first, scales)] if number else first for _ in range(2))
            steps = [
                np.where(self.random.random(x.shape) < _TIES, x, step) for x, step in zip(first, steps, strict=True)
            ]
            before = self._merged(outside, first, steps)
            trials.append(_Trial(outside, first, before, after, self._merged(outside, before, after)))
        return trials

    def _draw_inputs(self, scales: Sequence[float | None], other: float | None) -> tuple[dict[Value, Array], State]:
        values: dict[Value, Array] = {}

        def value_of(value: Value, scale: float | None) -> Array:
            if value not in values:
                op = value.source if _is_constant(value) else made_by(value, "tile.broadcast")
                values.update(
                    _meaning(op, [value_of(x, scale) for x in op.operands]) if op else {value: self._draw(value, scale)}
                )
            return values[value]

        first = [*map(value_of, self.first, scales)]
        return {value: value_of(value, other) for value in self.outer}, first

    def _draw(self, value: Value, scale: float | None) -> Array:
        drawn = np.asarray(self.random.choice(self.numbers, value.tile.dimensions), np.float64)
        if scale is not None:
            drawn = np.maximum(abs(drawn), 1) * (scale if value.dtype.is_float else np.clip(scale, -1e6, 1e6))
        return convert(np.asarray(drawn), F64, value.dtype)

    def _merged(self, outside: dict[Value, Array], earlier: State, later: State) -> State:
        return _run(self.body, outside | dict(zip(self.body.arguments, earlier + later, strict=True)))


def _candidates(dtype: DType) -> list[Number]:
    """The usual identities. Infinities come last, as a step may make NaN of their difference."""
    least, greatest = dtype.limits
    has_infinities = dtype.is_float and dtype.size > 1
    numbers = [0, 1, max(-1, least), least, greatest, *((-math.inf, math.inf) if has_infinities else (least, greatest))]
    return [*map(bool, numbers)] if dtype is BOOL else numbers


def _is_constant(value: Value) -> bool:
    return all(x.source and DECLARATIONS[x.source.name].meaning for x in ancestry([value]))


def _meaning(op: Op, operands: State) -> dict[Value, Array]:
    return dict(zip(op.results, map(np.asarray, DECLARATIONS[op.name].evaluate(op, *operands)), strict=True))


def _run(block: Block, values: dict[Value, Array]) -> State:
    for op in block.ops:
        if op.name == "tile.if":
            values.update(zip(op.results, _run(op.bodies[not values[op.operands[0]]], values), strict=True))
        elif op.name not in ("tile.yield", "tile.extent"):
            values |= _meaning(op, [values[operand] for operand in op.operands])
    return [values[value] for value in block.yielded]


def _differs(expected: Array, found: Array) -> bool:
    """Where NaN is expected, the sample is no state that the merge was written for."""
    if expected.dtype.kind in "biu":
        return bool((expected != found).any())
    wanted, got = expected.astype(np.float64), found.astype(np.float64)
    close = abs(got - wanted) <= _TOLERANCE[expected.itemsize] * np.minimum(abs(wanted), abs(got))
    return not (close | (got == wanted) | (wanted != wanted)).all()
