"""Finds where 0 × ∞ may arise in a backward pass, so that the rules can make it 0 there and cost nothing elsewhere.

In a row with no key, the total is 0. The gradient of `log(total)` is then infinite, and that of `acc / (total + 1e-6)`
is as good as that in float16. It meets weights that are all 0, which no small change of the scores would move.
Conversely, a masked score is -inf and its gradient 0, and their product is the gradient of a temperature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from cutile.gradients.flow import dependences
from cutile.gradients.shifts import EXPONENTIALS
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.ir import constant_of, find, made_by, within
from cutile.lowering.analysis.uses import reachable

_LOGARITHMS = ("math.log", "math.log2", "math.log10")
_POLES = {"math.div": 1} | dict.fromkeys((*_LOGARITHMS, "math.sqrt", "math.rsqrt", "math.cbrt", "math.pow"), 0)
_POWERS = ("math.rsqrt", "math.pow")
_BOUNDED_BELOW = (*EXPONENTIALS, "math.expm1", "math.tanh", "math.erf", "math.erfc", "math.atan")
_SATURATING = (*_BOUNDED_BELOW, "math.pow")  # so that a score of -inf is a fair input, as their last operand
_FINITE = (*_BOUNDED_BELOW, "tile.dot", "tile.load")


@dataclass(frozen=True)
class Singularities:
    """The values that may be `vanishing` or `infinite`, and those that are `steep`: their gradient may be infinite."""

    vanishing: set[Value]
    infinite: set[Value]
    steep: set[Value]


def singularities(nest: Op, steep: Iterable[Value]) -> Singularities:
    """Some of the tensors that the nest stores to may be known to be `steep`."""
    earlier, later = dependences(nest, of_values=True)
    results = [x for op in within(nest) for x in op.results if x in earlier or x in later]
    vanishing = reachable(filter(_may_vanish, results), later.__getitem__)

    def onward(x: Value) -> Iterable[Value]:
        return [y for y in later[x] if _keeps_infinite(y, x)]

    exponents = reachable((op.operands[-1] for op in find(nest, *_SATURATING)), _unless(earlier, _is_finite))
    loaded = reachable((x for x in exponents if made_by(x, "tile.load")), onward) & exponents
    infinite = reachable(filter(_may_be_infinite, results), onward) | loaded
    poles = [op for op in find(nest, *_POLES) if not op.get("guarded") and _nears_pole(op, vanishing)]
    reciprocals = [op.result for op in poles if op.name in _POWERS or op.operands[0] not in vanishing]
    huge = reachable(reciprocals, lambda x: [y for y in later[x] if _keeps_huge(y)])
    poles += [op for op in find(nest, "math.mul") if op.result in huge]
    starts = [*steep, *(x for op in poles for x in op.operands)]
    return Singularities(vanishing, infinite, reachable(starts, _unless(dependences(nest)[0], _absorbs)))


def _unless(edges: Mapping[Value, list[Value]], stops: Callable[[Value], bool]) -> Callable[[Value], list[Value]]:
    return lambda x: [] if stops(x) else edges[x]


def _may_vanish(value: Value) -> bool:
    """Whether it is a weight, or is masked or rectified."""
    if op := made_by(value, "math.where", "math.max", "math.min"):
        return "follows" not in op.attributes and 0 in map(constant_of, op.operands)
    cast = made_by(value, "math.cast")
    return bool(made_by(value, *EXPONENTIALS) or (cast and cast.operands[0].dtype.kind == "bool"))


def _may_be_infinite(value: Value) -> bool:
    mask = made_by(value, "tile.mask")
    return math.isinf(mask.get("fill", 0) if mask else constant_of(value) or 0) or bool(made_by(value, *_LOGARITHMS))


def _is_finite(value: Value) -> bool:
    op = made_by(value, *_FINITE)
    return op is not None and not op.get("semiring")


def _keeps_infinite(result: Value, operand: Value) -> bool:
    """A factor that is broadcast is taken for a scale, not a score."""
    is_scale = made_by(result, "math.mul", "math.div") and operand.tile.count < result.tile.count
    return not (is_scale or _is_finite(result))


def _keeps_huge(result: Value) -> bool:
    op = made_by(result, "math.mul", "math.neg", "math.cast", "math.where", "tile.broadcast")
    return op is not None and "follows" not in op.attributes


def _nears_pole(op: Op, vanishing: set[Value]) -> bool:
    x = op.operands[_POLES[op.name]]
    return x in vanishing and _least(x) < 1 and (op.name != "math.pow" or _least(op.operands[1]) < 1)


def _least(value: Value) -> float:
    if op := made_by(value, "math.add", "math.max"):
        return (sum if op.name == "math.add" else max)(map(_least, op.operands))
    number = constant_of(value)
    return 0 if made_by(value, *EXPONENTIALS) else -math.inf if number is None else number


def _absorbs(value: Value) -> bool:
    """Whether an infinite gradient passes through it only where that is the true one."""
    return bool(made_by(value, *EXPONENTIALS) or (value.source and value.source.get("guarded")))
