"""What can be proved of an integer value: its range, a number that divides it, and linear bounds on it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cutile.grammar.declare import Axes
from cutile.grammar.dtypes import I32, I64, DType
from cutile.grammar.nodes import Op, Value
from cutile.grammar.types import Projection
from cutile.lowering.rewrite import ancestry, constant_of, made_by

_DEEPEST = 12
_MOST_FORMS = 16
_LONGEST_CHAIN = 48
_GREATEST_INDEX = 2**31 - 2**23  # in 32 bits, which leaves room to pad a tile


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


def bounds(value: Value, upper: bool, opaque: Callable[[Value], bool] = lambda _: False, depth: int = 0) -> list[Form]:
    """Forms such that no element of `value` is above the greatest of them (`upper`), or below the least.

    A value that is `opaque`, or not understood, is a term of its own. Multiples of tiles are never looked into, as a
    kernel may mean them to wrap.
    """
    op, number, whole = value.source, constant_of(value), [Form(0, {value: 1})]
    if value.dtype not in (I32, I64):
        return whole
    if number is not None:
        return [Form(int(number))]
    if op is None or depth > _DEEPEST or opaque(value):
        return whole

    def of(position: int, side: bool = upper) -> list[Form]:
        return bounds(op.operands[position], side, opaque, depth + 1)

    forms = whole
    if op.name == "tile.extent":
        forms = [Form(0, {op["axis"]: 1})]
    elif op.name == "tile.iota":
        forms = [Form(value.tile.count - 1 if upper else 0)]
    elif op.name == "tile.broadcast" or (op.name == "math.cast" and op.operands[0].dtype is I32):
        forms = of(0)
    elif op.name in ("math.add", "math.sub"):
        sign = 1 if op.name == "math.add" else -1
        seconds = of(1, upper == (sign > 0))
        forms = [first.plus(second, sign) for first in of(0) for second in seconds]
    elif op.name == "math.mul" and not value.tile.shape and (factor := constant_of(op.operands[1])) is not None:
        forms = [Form().plus(form, int(factor)) for form in of(0, upper == (factor > 0))]
    elif op.name in ("math.max", "math.min"):
        forms = of(0) + of(1) if upper == (op.name == "math.max") else of(0)
    return forms if len(forms) <= _MOST_FORMS else whole


def reaches_edge(count: Value | int, start: Value, size: int, dim: str | Projection, axes: Axes) -> bool:
    """Whether a tile's places from `count` on must all lie outside an array's dimension, if it has any."""
    clamps = {value for value in ancestry([start]) if made_by(value, "math.min", "math.max")}
    counts = [Form(count)] if isinstance(count, int) else bounds(count, False, clamps.__contains__)
    goals = [Form(size)]
    if isinstance(dim, str) and len(starts := bounds(start, False, clamps.__contains__)) == 1:
        fixed = axes[dim].extent
        goals.append((Form(0, {dim: 1}) if fixed is None else Form(fixed)).plus(starts[0], -1))
    return all(any(form.at_least(goal) for goal in goals) for form in counts)


def trend(value: Value, position: Value, depth: int = 0) -> int:
    """A guess, for scheduling only: 1 if a count grows with a position, -1 if it shrinks, and else 0."""
    op = value.source
    if op is None or depth > 2 * _DEEPEST:
        return int(value is position)
    if op.name in ("math.add", "math.sub", "math.min"):
        first, second = (trend(operand, position, depth + 1) for operand in op.operands)
        return max(min(first - second if op.name == "math.sub" else first + second, 1), -1)
    scaled = op.name in ("math.max", "math.mul", "math.quot", "math.floordiv", "math.cast")
    sign = -1 if op.name == "math.mul" and (constant_of(op.operands[1]) or 0) < 0 else 1
    return sign * trend(op.operands[0], position, depth + 1) if scaled else 0


class Known(NamedTuple):
    """Every element of a value lies from `low` to `high`, and is a multiple of `multiple`, which is 0 if it is 0."""

    low: int
    high: int
    multiple: int = 1

    @property
    def is_index(self) -> bool:
        """Whether 32 bits hold it."""
        return self.low >= -_GREATEST_INDEX and self.high <= _GREATEST_INDEX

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
