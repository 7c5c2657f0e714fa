"""Finds the steps of a loop in which its masks have nothing to do."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from cutile.grammar.dtypes import BOOL, F32, I32, I64
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.integers import Form, bounds
from cutile.lowering.analysis.ir import constant_of, find, is_tile, made_by, maker, within
from cutile.lowering.rewrite import Index, Rewriter

# How a bound on the size of an op's result follows from those of its operands.
_MAGNITUDES = {"math.add": "add", "math.sub": "add", "math.mul": "mul"}
_MAGNITUDES |= dict.fromkeys(["math.min", "math.max", "math.cast", "tile.broadcast"], "max")


@dataclass
class Steady:
    """In the steps from `start` to `stop`, each of the `settled` comparisons has its one outcome throughout the tile.

    `start` is None if that range begins with the loop's first step.
    """

    start: Index | None
    stop: Index
    settled: dict[Value, bool]
    guards_fill: bool  # whether the first of those is the test for a later step, whose slot the loop fills

    def assumed(self, b: Rewriter) -> dict[Value, Value]:
        """What to put for the comparisons, and for the counts that they show to cover their tiles."""
        known = {test: b.constant(outcome, test.tile) for test, outcome in self.settled.items()}
        for test in (test for test, outcome in self.settled.items() if outcome and made_by(test, "math.lt")):
            place, count = maker(test).operands
            least = made_by(count, "math.min")
            if made_by(place, "tile.iota") and least and constant_of(least.operands[1]) == place.tile.count:
                known[count] = b.index(place.tile.count).value
        return known

    def denied(self, b: Rewriter) -> dict[Value, Value]:
        """What is known of the other steps: if only the test for a step ahead set the range, there is none."""
        test, *others = self.settled
        return {} if others or not self.guards_fill else {test: b.constant(False, test.tile)}


def steady_range(b: Rewriter, loop: Op, stop: Index) -> Steady:
    """Builds the bounds of the steady steps that come before `stop`, by interval analysis. No step is negative."""
    counter, start = loop.body.arguments[0], b.index(loop.operands[0])
    inside = {value for op in within(loop) for value in op.results} | set(loop.body.arguments[1:])
    guards = [op.operands[0] for op in loop.body.ops if op.name == "tile.if" and find(op, "stage.put")]
    settled: dict[Value, bool] = {}
    forms: list[Form] = []
    for test, outcome in _wished_outcomes(loop):
        excess = _excess(test, outcome, inside)
        terms = {term for form in excess for term in form.terms if isinstance(term, Value)}
        if test not in settled and counter in terms and not any(x in inside or is_tile(x.type) for x in terms):
            settled[test] = outcome
            forms += [form for form in excess if form.terms or form.constant > 0]
    first, last = start, _may_wrap(b, [test for test in settled if test not in guards], loop, inside).where(start, stop)
    for form in forms:
        slope = form.terms.get(counter, 0)
        rest = form.plus(Form(0, {counter: slope}), -1)
        if slope < 0:
            first = first.max(_evaluated(b, rest.plus(Form(-slope - 1))).max(0) // -slope).min(stop.max(start))
        elif slope > 0:
            last = last.min(_evaluated(b, Form(slope).plus(rest, -1)).max(0) // slope)
        else:
            last = (_evaluated(b, rest) <= 0).where(last, start)
    begins, ends = (b.index(b.cast(bound.value, counter.dtype)) for bound in (first, last.max(first)))
    late_start = None if first is start else begins.named("steady_start")
    return Steady(late_start, ends.named("steady_stop"), settled, next(iter(settled), None) in guards)


def may_cut(b: Rewriter, conditions: list[tuple[Value, bool]]) -> Index | None:
    """Builds a test, within a step, that holds unless each condition has its outcome throughout its tile."""
    tests, forms = list[Value](), list[Form]()
    pending = list(conditions)
    for condition, outcome in pending:
        if op := made_by(condition, "math.and", "math.or", "math.not", "tile.broadcast"):
            pending += [(operand, outcome != (op.name == "math.not")) for operand in op.operands]
        elif (op := made_by(condition, "math.lt", "math.le")) and op.operands[0].dtype in (I32, I64):
            tests.append(condition)
            forms += _excess(condition, outcome, set())
        elif constant_of(condition) is not outcome:
            return None
    if any(isinstance(term, Value) and is_tile(term.type) for form in forms for term in form.terms):
        return None
    cuts = _may_wrap(b, tests, None, set())
    for form in forms:
        cuts |= _evaluated(b, form) > 0
    return cuts.named("cuts")


def _wished_outcomes(loop: Op) -> Iterator[tuple[Value, bool]]:
    """The comparisons of integer tiles behind the loop's `where`s, with the outcome that would keep the data.

    Also those on which a fill of a later step's slot hangs.
    """

    def tests(condition: Value, outcome: bool) -> Iterator[tuple[Value, bool]]:
        op = condition.source
        if op is None or op not in own:
            return
        if op.name in ("math.lt", "math.le") and op.operands[0].dtype in (I32, I64):
            yield condition, outcome
        elif op.name in ("math.and", "math.or", "math.not", "tile.broadcast"):
            for operand in op.operands:
                yield from tests(operand, outcome != (op.name == "math.not"))

    own = set(loop.body.ops)
    for op in loop.body.ops:
        if op.name == "tile.if" and find(op, "stage.put"):
            yield from tests(op.operands[0], True)
        if op.name == "math.where" and is_tile(op.result.type):
            fills = [constant_of(arm) for arm in op.operands[1:]]
            keeps_first = fills[0] is None or fills[0] is True or (fills[0] == 0 and fills[1] is not None)
            yield from tests(op.operands[0], keeps_first)


def _is_outer_scalar(inside: set[Value], value: Value) -> bool:
    return value not in inside and not is_tile(value.type)


def _may_wrap(b: Rewriter, tests: list[Value], loop: Op | None, inside: set[Value]) -> Index:
    """Whether the arithmetic behind some comparisons might overflow in a step, which their forms know nothing of."""
    sums: dict[Value, Index] = {}

    @cache
    def magnitude(value: Value) -> Index:
        op, number = value.source, value.tile.count if made_by(value, "tile.iota") else constant_of(value)
        if loop and value is loop.body.arguments[0]:
            return magnitude(loop.operands[1])
        if number is None and _is_outer_scalar(inside, value):
            return b.index(b.math("abs", b.cast(value, F32)))
        if number is not None or op is None or op.name not in _MAGNITUDES:
            return b.index(b.constant(math.inf if number is None else abs(number), F32))
        bound = b.index(b.math(_MAGNITUDES[op.name], magnitude(op.operands[0]), magnitude(op.operands[-1])))
        for part in op.operands if _MAGNITUDES[op.name] == "add" else ():
            sums.pop(part, None)  # as the sum is no smaller
        sums.update({value: bound} if _MAGNITUDES[op.name] != "max" else {})
        return bound

    for side in (side for test in tests for side in maker(test).operands):
        magnitude(side)
    risk = b.index(b.constant(False, BOOL))
    for value, bound in sums.items():
        risk |= bound > 0.99 * value.dtype.limits[1]
    return risk.named("may_wrap")


def _excess(test: Value, outcome: bool, inside: set[Value]) -> list[Form]:
    """Forms that are all at most 0 only if the comparison has that outcome everywhere."""
    op, opaque = maker(test), partial(_is_outer_scalar, inside)
    small, large = op.operands if outcome else op.operands[::-1]
    gap = Form(int((op.name == "math.lt") == outcome))
    return [
        high.plus(low, -1).plus(gap) for high in bounds(small, True, opaque) for low in bounds(large, False, opaque)
    ]


def _evaluated(b: Rewriter, form: Form) -> Index:
    total = b.index(b.constant(form.constant, I64))
    for term, factor in form.terms.items():
        multiple = (b.extent(term) if isinstance(term, str) else b.index(term)).widened() * abs(factor)
        total = total + multiple if factor > 0 else total - multiple
    return total
