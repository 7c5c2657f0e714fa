"""What can be proved of an integer value: linear bounds on it, and a number that divides it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from cutile.grammar.declare import Axes
from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Value
from cutile.grammar.types import Projection
from cutile.lowering.rewrite import ancestry, constant_of, made_by

_DEEPEST = 12
_MOST_FORMS = 16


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


def multiple_of(value: Value, axes: Axes, depth: int = 0) -> int:
    """A number that divides every element of `value`; 0 if the value is 0."""
    op, number = value.source, constant_of(value)
    if number is not None:
        return abs(int(number))
    if op is None or depth > _DEEPEST:
        return 1
    if op.name == "tile.extent":
        return axes[op["axis"]].multiple
    if op.name == "math.mul":
        return math.prod(multiple_of(operand, axes, depth + 1) for operand in op.operands)
    if op.name in ("math.add", "math.sub", "math.min", "math.max", "math.where", "math.cast", "tile.broadcast"):
        operands = op.operands[op.name == "math.where" :]
        if all(operand.dtype.is_integer for operand in operands):
            return math.gcd(*(multiple_of(operand, axes, depth + 1) for operand in operands))
    return 1
