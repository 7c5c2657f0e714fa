"""What can be proved of an integer value.

`affine_form` gives it as a sum of multiples, from which follow its linear `bounds`, its `strides` and its `trend`.
`Integers` gives its range and a number that divides it, and `run_of` the runs in which it is constant or counts up.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cutile.grammar.declare import Axes
from cutile.grammar.dtypes import I32, I64, DType
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Projection
from cutile.lowering.analysis.ir import constant_of, is_movable, is_pointwise, made_by

_DEEPEST = 12
_MOST_FORMS = 16
# For the ops that are not affine but tend to grow with their first operands, how many of those.
_RISING = {"math.min": 2, "math.mul": 2, **{f"math.{name}": 1 for name in ("max", "quot", "floordiv", "cast")}}
_LONGEST_CHAIN = 48
GREATEST_INDEX = 2**31 - 2**23  # in 32 bits, which leaves room to pad a tile


@dataclass(frozen=True)
class Form:
    """A constant plus multiples of values. An axis's name stands for its extent."""

    constant: int = 0
    terms: dict[Value | str, int] = field(default_factory=dict)

    def plus(self, other: Form, times: int = 1) -> Form:
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor * times
        return Form(self.constant + other.constant * times, {term: n for term, n in terms.items() if n})

    def at_least(self, other: Form) -> bool:
        difference = self.plus(other, -1)
        return not difference.terms and difference.constant >= 0


def affine_form(value: Value, opaque: Callable[[Value], bool] = lambda _: False, depth: int = 0) -> Form:
    """A value as a sum of multiples. One that is `opaque`, or is no such sum, is a term of its own."""
    op, number, term = value.source, constant_of(value), Form(0, {value: 1})
    if value.dtype not in (I32, I64):
        return term
    if number is not None:
        return Form(int(number))
    if op is None or depth > _DEEPEST or opaque(value):
        return term

    def of(position: int) -> Form:
        return affine_form(op.operands[position], opaque, depth + 1)

    if op.name == "tile.extent":
        return Form(0, {op["axis"]: 1})
    if op.name == "tile.broadcast" or (op.name == "math.cast" and op.operands[0].dtype is I32):
        return of(0)
    if op.name in ("math.add", "math.sub"):
        return of(0).plus(of(1), 1 if op.name == "math.add" else -1)
    if op.name == "math.mul" and (factor := constant_of(op.operands[1])) is not None:
        return Form().plus(of(0), int(factor))
    return term


def bounds(value: Value, upper: bool, opaque: Callable[[Value], bool] = lambda _: False, depth: int = 0) -> list[Form]:
    """Forms such that no element of `value` is above the greatest of them (`upper`), or below the least.

    Multiples of tiles are never looked into, as a kernel may mean them to wrap.
    """
    whole = affine_form(value, lambda x: opaque(x) or bool(x.tile.shape and made_by(x, "math.mul")), depth)
    forms = [Form(whole.constant)]
    for term, factor in whole.terms.items():
        side, choices = upper == (factor > 0), [Form(0, {term: 1})]
        op = None if isinstance(term, str) or opaque(term) or term.dtype not in (I32, I64) else term.source
        if op and op.name == "tile.iota":
            choices = [Form(op.result.tile.count - 1 if side else 0)]
        elif op and op.name == "math.floordiv" and made_by(op.operands[0], "tile.iota"):
            if (divisor := int(constant_of(op.operands[1]) or 0)) > 0:
                choices = [Form((op.operands[0].tile.count - 1) // divisor if side else 0)]
        elif op and op.name in ("math.max", "math.min") and depth < _DEEPEST:
            either = op.operands if side == (op.name == "math.max") else op.operands[:1]
            choices = [form for operand in either for form in bounds(operand, side, opaque, depth + 1)]
        forms = [form.plus(choice, factor) for form in forms for choice in choices]
        if len(forms) > _MOST_FORMS:
            return [whole]
    return forms


def strides(index: Value) -> dict[str, int] | None:
    """How far a tile of indices moves for a step along each of its axes, if that is the same everywhere."""
    found: Counter[str] = Counter()
    for term, factor in affine_form(index, lambda x: not x.tile.shape).terms.items():
        if isinstance(term, Value) and term.tile.shape:
            if not made_by(term, "tile.iota"):
                return None
            found[term.tile.axes[0]] += factor
    return dict(found)


def trend(value: Value, position: Value, depth: int = 0) -> int:
    """A guess, for scheduling only: 1 if a count grows with a position, -1 if it shrinks, and else 0."""
    terms = affine_form(value).terms
    change = terms.pop(position, 0)
    for term, factor in terms.items():
        op = made_by(term, *_RISING) if isinstance(term, Value) and depth < _DEEPEST else None
        change += factor * sum(trend(x, position, depth + 1) for x in (op.operands[: _RISING[op.name]] if op else ()))
    return max(min(change, 1), -1)


def reaches_edge(count: Value | int, start: Value, size: int, dim: str | Projection, axes: Axes) -> bool:
    """Whether a tile's places from `count` on must all lie outside an array's dimension, if it has any."""
    clamps = {x for x in affine_form(start).terms if isinstance(x, Value) and made_by(x, "math.min", "math.max")}
    counts = [Form(count)] if isinstance(count, int) else bounds(count, False, clamps.__contains__)
    goals = [Form(size)]
    if isinstance(dim, str) and len(starts := bounds(start, False, clamps.__contains__)) == 1:
        fixed = axes[dim].extent
        goals.append((Form(0, {dim: 1}) if fixed is None else Form(fixed)).plus(starts[0], -1))
    return all(any(form.at_least(goal) for goal in goals) for form in counts)


class Known(NamedTuple):
    """Every element of a value lies from `low` to `high`, and is a multiple of `multiple`, which is 0 if it is 0."""

    low: int
    high: int
    multiple: int = 1

    @property
    def is_index(self) -> bool:
        """Whether 32 bits hold it."""
        return self.low >= -GREATEST_INDEX and self.high <= GREATEST_INDEX

    def corners(self, other: Known, combine: Callable[[int, int], int]) -> tuple[int, int]:
        """The range of a function that rises or falls with each of two values."""
        results = [combine(x, y) for x in (self.low, self.high) for y in (other.low, other.high)]
        return min(results), max(results)


def numerator(dim: Projection, indices: Iterable[Known]) -> Known:
    """What a projection in its lowest terms divides, given the index of each term."""
    pairs, common = zip(indices, dim.terms, strict=True), dim.common_factor
    terms = [index.corners(Known(factor, factor), operator.mul) for index, (_, factor) in pairs]
    low, high = (dim.offset + sum(ends[side] for ends in terms) for side in range(2))
    return Known(low // common, high // common)


_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "math.add": operator.add,
    "math.sub": operator.sub,
    "math.min": min,
    "math.max": max,
}


class Integers:
    """The range and the divisor of each integer value. One that may wrap has all the range of its type."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.known: dict[Value, Known] = {}

    def of(self, value: Value, depth: int = 0) -> Known:
        if value not in self.known:
            op = value.source if value.dtype.is_integer and depth < _LONGEST_CHAIN else None
            found = self._result(op, lambda position: self.of(op.operands[position], depth + 1)) if op else None
            self.known[value] = _in_type(found, value.dtype)
        return self.known[value]

    def _result(self, op: Op, of: Callable[[int], Known]) -> Known | None:
        if op.name == "tile.full":
            return Known(int(op["value"]), int(op["value"]), abs(int(op["value"])))
        if op.name == "tile.iota":
            return Known(0, op.result.tile.count - 1)
        if op.name == "tile.extent":
            axis = self.axes[op["axis"]]
            return Known(1 if axis.extent is None else axis.extent, axis.greatest, axis.multiple)
        if op.name in ("tile.start", "tile.valid"):
            return Known(0, self.axes[op["axis"]].greatest)
        if op.name == "tile.project":
            return _projected(op["map"], [*map(of, range(len(op.operands)))])
        if op.name in ("tile.broadcast", "math.cast"):
            return of(0) if op.operands[0].dtype.is_integer else None
        if op.name == "math.where":
            return Known(min(of(1).low, of(2).low), max(of(1).high, of(2).high), _shared(of(1), of(2)))
        return _binary(op.name, of(0), of(1)) if op.name.startswith("math.") and len(op.operands) == 2 else None


def _projected(dim: Projection, indices: list[Known]) -> Known | None:
    if any(max(-x.low, x.high) > dim.limit(factor) for x, (_, factor) in zip(indices, dim.terms, strict=True)):
        return None
    total, divisor = numerator(dim, indices), dim.divisor // dim.common_factor
    return Known(total.low // divisor, total.high // divisor)


def _binary(name: str, x: Known, y: Known) -> Known | None:
    if name in _MONOTONIC:
        return Known(*x.corners(y, _MONOTONIC[name]), _shared(x, y))
    if name == "math.mul":
        return Known(*x.corners(y, operator.mul), multiple if (multiple := x.multiple * y.multiple) < 2**64 else 1)
    if name == "math.floordiv" and y.low > 0:
        return Known(*x.corners(y, operator.floordiv))
    if name == "math.mod" and y.low > 0:
        return Known(0, y.high - 1)
    return Known(0, y.high) if name == "math.and" and y.low >= 0 else None


def _shared(x: Known, y: Known) -> int:
    return math.gcd(x.multiple, y.multiple)


def _in_type(found: Known | None, dtype: DType) -> Known:
    least, greatest = map(int, (dtype if dtype.is_integer else I64).limits)
    if found and least <= found.low and found.high <= greatest:
        return found
    return Known(least, greatest, found.multiple if found else 1)


def multiple_of(value: Value, axes: Axes) -> int:
    """A number that divides every element of `value`; 0 if the value is 0."""
    return Integers(axes).of(value).multiple


class Run(NamedTuple):
    """In each aligned run of `length` places, values are equal, or else count up from a multiple of `counts_from`."""

    length: int
    counts_from: int | None = None

    def within(self, length: int) -> Run:
        length = math.gcd(self.length, length)
        if self.counts_from is None or length == self.length:
            return Run(length, self.counts_from)
        return Run(length, math.gcd(self.counts_from, length))


def run_of(value: Value, axis: str, size: int, axes: Axes, depth: int = 0) -> Run:
    op = value.source
    if axis not in value.tile.axes or constant_of(value) is not None:
        return Run(size)
    if op is None or depth > _DEEPEST:
        return Run(1)
    if op.name == "tile.iota":
        return Run(size, 0)
    loaded = op.name == "stage.load" and is_movable(op) and axis not in op["axes"]
    if not loaded and not is_pointwise(op):
        return Run(1)
    runs = [run_of(operand, axis, size, axes, depth + 1) for operand in op.operands[loaded:]]
    length, counting = (
        math.gcd(*(run.length for run in runs)),
        [i for i, run in enumerate(runs) if run.counts_from is not None],
    )
    if not counting:
        return Run(length)
    if len(counting) > 1 or loaded:
        return Run(1)
    run, other = runs[counting[0]].within(length), op.operands[counting[0] - 1]
    start = run.counts_from or 0
    if op.name == "math.add" or (op.name == "math.sub" and counting == [0]):
        return Run(length, math.gcd(start, multiple_of(other, axes)))
    if op.name == "tile.broadcast" or (op.name == "math.cast" and {op.operands[0].dtype, value.dtype} == {I32, I64}):
        return run
    if op.name in ("math.floordiv", "math.mod") and counting == [0] and (divisor := int(constant_of(other) or 0)) > 0:
        length = math.gcd(length, start, divisor)
        return Run(length) if op.name == "math.floordiv" else Run(length, length)
    return Run(1)
