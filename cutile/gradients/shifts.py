"""How values respond when one of them, such as a softmax's maximum, is shifted by some δ.

`exp(x - top)` is scaled by `exp(-δ)`, and so is its sum; their quotient does not change. If no result does, the
gradient of the maximum is zero, and it can be taken for a constant.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Literal, NamedTuple

from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, made_by

LEAST = -1e30  # and below, a maximum is that of nothing
TINY = 1e-4  # beside a softmax's total, which is at least 1 unless it is empty
_LOGARITHMS = {"math.exp": 1.0, "math.exp2": math.log(2), "math.log": 1.0, "math.log2": 1 / math.log(2)}
EXPONENTIALS = {"math.exp": "log", "math.exp2": "log2"}  # each with its inverse
_LINEAR = ("math.cast", "tile.broadcast", "tile.slice", "tile.concat", "tile.rename")


class Response(NamedTuple):
    """A value gains `k·δ`, or is multiplied by `exp(k·δ)`. `k` is `rate` times powers of some `factors`.

    A test may say whether a softmax is "empty" or "occupied", so far. Of anything "other", nothing is known.
    """

    kind: Literal["shift", "scale", "empty", "occupied", "other"]
    rate: float = 1.0
    factors: frozenset[tuple[Value, int]] = frozenset()

    def times(self, number: float) -> Response:
        return self._replace(rate=self.rate * number)

    def plus(self, other: Response | None) -> Response | None:
        if other is None:
            return self
        if self.kind != other.kind or self.factors != other.factors:
            return OTHER
        return (
            None if math.isclose(self.rate, -other.rate, rel_tol=1e-6) else self._replace(rate=self.rate + other.rate)
        )

    def is_like(self, other: Response | None) -> bool:
        return other is not None and self.kind in ("shift", "scale") and self.plus(other.times(-1)) is None


SHIFT, OTHER = Response("shift"), Response("other")


def is_nonnegative(value: Value, known: Collection[Value] = ()) -> bool:
    op, number = value.source, constant_of(value)
    if value in known or number is not None or op is None:
        return value in known or (number is not None and number >= 0)
    if op.name == "math.where":
        return all(is_nonnegative(x, known) for x in op.operands[1 : 2 if "follows" in op.attributes else 3])
    if op.name in ("math.add", "math.mul", "math.div", "math.max", "math.cast", "tile.broadcast", "tile.reduce"):
        return all(is_nonnegative(x, known) for x in op.operands)
    if op.name == "tile.mask":
        return op.get("fill", 0) >= 0 and is_nonnegative(op.operands[0], known)
    return op.name in EXPONENTIALS


def named_axes(op: Op) -> set[str]:
    """Every name in an op's attributes, and so every axis along which it does more than pass elements through."""

    def names(x: object) -> set[str]:
        parts = [*x, *x.values()] if isinstance(x, dict) else x if isinstance(x, tuple) else ()
        return {x} if isinstance(x, str) else {name for part in parts for name in names(part)}

    return names(tuple(op.attributes.values()))


class Responses(dict[Value, Response]):
    """Those of the values that some ops make, given those of the `seeds`. A value that is missing does not change.

    δ varies along `axes`. `totals` are sums of a softmax's weights, which are zero only if it is empty, each with
    the most that can be added to it to no effect. Unless they must be `exact`, responses are those that gradients see,
    to which a frozen value is a constant.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        seeds: Mapping[Value, Response | None],
        axes: Collection[str],
        totals: Mapping[Value, float] | None = None,
        exact: bool = False,
    ) -> None:
        super().__init__({value: response for value, response in seeds.items() if response})
        self.seeds, self.axes, self.totals, self.exact = seeds, axes, totals or {}, exact
        self.escaping: list[Value] = []  # those that change, and are stored, yielded or carried
        self._visit(ops)

    def _visit(self, ops: Iterable[Op]) -> None:
        for op in ops:
            for body in op.bodies:
                self._visit(body.ops)
            changed = [x for x in (*op.operands, *(x for body in op.bodies for x in body.yielded)) if x in self]
            if op.bodies or not op.results:
                self.escaping += changed
            for result in op.results if changed else ():
                if result not in self.seeds and (response := OTHER if op.bodies else self._of(op)):
                    self[result] = response

    def _of(self, op: Op) -> Response | None:
        first, *_ = found = [self.get(x) for x in op.operands]
        if "follows" in op.attributes:
            is_alike = constant_of(op.operands[2]) is not None or (found[1] and found[1].is_like(found[2]))
            return (found[1] if is_alike else OTHER) if self.exact else found[2] and OTHER
        if op.name == "math.where":
            return self._chosen(op, *found)
        if op.name in ("math.eq", "math.ne", "math.lt", "math.le"):
            is_isnan = op.operands[0] is op.operands[1] and first and first.kind in ("shift", "scale")
            return None if is_isnan else self._tested(op)
        kinds = {x.kind for x in found if x}
        if kinds not in ({"shift"}, {"scale"}) or not op.result.dtype.is_float:
            return OTHER
        is_scale, is_across = kinds == {"scale"}, not named_axes(op).isdisjoint(self.axes)
        if op.name in ("math.mul", "math.div") or (op.name == "tile.dot" and not is_across and not op.get("semiring")):
            return self._product(op, is_scale)
        if op.name in ("math.add", "math.sub", "math.neg") and not is_scale:
            last = found[-1] and found[-1].times(1 if op.name == "math.add" else -1)
            return first.plus(last) if first and found[1:] else last
        if op.name in ("math.add", "math.sub", "math.max", "math.min"):
            return self._either(op, *op.operands)
        if first and op.name in _LOGARITHMS and is_scale == op.name.startswith("math.log"):
            return first.times(_LOGARITHMS[op.name])._replace(kind="shift" if is_scale else "scale")
        if op.name == "tile.mask":
            return first if _is_unmoved(op.get("fill", 0), first) else OTHER
        is_reduction = op.name == "tile.reduce" and (op["by"] in ("max", "min") or (is_scale and op["by"] == "add"))
        if first and not is_across and (is_reduction or op.name in (*_LINEAR, "math.neg")):
            return first if all(map(first.is_like, found)) else OTHER
        return OTHER

    def _product(self, op: Op, is_scale: bool) -> Response | None:
        (x, y), power = op.operands, -1 if op.name == "math.div" else 1
        if is_scale:
            second = self[y].times(power) if y in self else None
            return self[x].plus(second) if x in self else second
        shifted, factor = (x, y) if x in self else (y, x)
        if factor in self or op.name == "tile.dot" or (power < 0 and shifted is y) or constant_of(factor) == 0:
            return OTHER
        if (number := constant_of(factor)) is not None:
            return self[shifted].times(number**power)
        known = self[shifted].factors
        fits = set(factor.tile.axes) <= set(self.axes) and factor not in dict(known)
        return self[shifted]._replace(factors=known | {(factor, power)}) if fits else OTHER

    def _either(self, op: Op, x: Value, y: Value) -> Response:
        """A guard against an empty softmax, such as `maximum(total, 1e-30)`, changes nothing in any other."""
        x, y = (x, y) if x in self else (y, x)
        number, own = constant_of(y), self[x]
        if own.is_like(self.get(y)) or (number is not None and _is_unmoved(number, own)):
            return own
        added = self.totals.get(x, 0)
        most = {"math.max": TINY if added else 0, "math.add": added}.get(op.name, -1)
        return own if number is not None and 0 <= number <= most and own.kind == "scale" else OTHER

    def _has_total(self, value: Value) -> bool:
        """Whether it is zero only if a softmax is empty, as a total is once it has decayed and a sink has joined it."""
        op = made_by(value, "math.add", "math.mul")
        for x, other in (op.operands, op.operands[::-1]) if op else ():
            keeps = (
                is_nonnegative(other, self.totals) if op and op.name == "math.add" else made_by(other, *EXPONENTIALS)
            )
            if keeps and self._has_total(x):
                return True
        return value in self.totals

    def _has_maximum(self, value: Value) -> bool:
        """Whether it is infinite only if the maximum is, unlike a score from which that has been taken."""
        op = made_by(value, "math.add", "math.sub", "math.mul", "math.div", "math.max", "math.neg", *_LINEAR)
        if op is None or value in self.seeds:
            return value in self.seeds
        is_sum = op.name in ("math.add", "math.sub")
        return all(self._has_maximum(x) if x in self else not is_sum or constant_of(x) is not None for x in op.operands)

    def _tested(self, op: Op) -> Response | None:
        """No shift changes whether a value is infinite. If that value is the maximum, the test is of an empty row."""
        is_first = op.operands[0] in self
        x, number = op.operands[not is_first], constant_of(op.operands[is_first])
        if (size := made_by(x, "math.abs")) and self[size.operands[0]].kind == "shift" and number == math.inf:
            x, is_first, number = size.operands[0], not is_first, -math.inf  # as in `isinf` and `isfinite`
        is_shift = self[x].kind == "shift"
        is_least = number is not None and (number <= LEAST if is_shift else number == 0 and self._has_total(x))
        if not is_least or (op.name in ("math.lt", "math.le") and is_first != (op.name == "math.le")):
            return OTHER
        if is_shift and not self._has_maximum(x):
            return None
        return Response("empty" if op.name in ("math.eq", "math.le") else "occupied")

    def _chosen(self, op: Op, test: Response | None, *arms: Response | None) -> Response | None:
        if test is None:
            return self._either(op, *op.operands[1:])
        when_empty = int(test.kind == "occupied")
        is_guard = test.kind in ("empty", "occupied") and constant_of(op.operands[1 + when_empty]) is not None
        return arms[1 - when_empty] if is_guard else OTHER


def _is_unmoved(number: float, response: Response | None) -> bool:
    """Whether a constant would be the same, or as good as, if it responded so."""
    kind = response and response.kind
    return number == 0 if kind == "scale" else kind == "shift" and abs(number) >= -LEAST


def addends(value: Value) -> list[Value]:
    op = made_by(value, "math.add")
    return [part for x in op.operands for part in addends(x)] if op else [value]
