"""What can be proved of a float: that it is a positive scalar of modest size, or that it comes from a product."""

from __future__ import annotations

import math

from cutile.grammar.dtypes import F32
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import constant_of, made_by

_MOST_BITS = 120  # of a scale's exponent, so that its reciprocal and its product with log2(e) stay normal
_ARGUMENT_BITS = 60  # of one that the kernel lists as `positive`
_POWERS = {"math.sqrt": 0.5, "math.rsqrt": 0.5, "math.rcp": 1, "math.mul": 1, "math.mul_rn": 1, "math.div": 1}


def is_scale(value: Value, kernel: Op) -> bool:
    """Whether a value is a positive float32 scalar that is far from overflow and underflow."""
    return value.dtype is F32 and not value.tile.shape and _bits(value, kernel) <= _MOST_BITS


def _bits(value: Value, kernel: Op, depth: int = 0) -> float:
    """A bound on the size of a value's base-2 logarithm, which is infinite unless it is known to be positive."""
    op, number = value.source, constant_of(value)
    if number is not None:
        return abs(math.log2(number)) if number > 0 else math.inf
    if op is None:
        is_positive = any(value is kernel.body.arguments[position] for position in kernel.get("positive", ()))
        return _ARGUMENT_BITS if is_positive else math.inf
    if op.name == "math.cast" and value.dtype is F32 and op.operands[0].dtype.is_integer:
        known = Integers(axes_of(kernel)).of(op.operands[0])
        return math.log2(known.high) if known.low > 0 else math.inf
    if op.name not in _POWERS or depth > 8:
        return math.inf
    bits = sum(_bits(operand, kernel, depth + 1) for operand in op.operands)
    return bits * _POWERS[op.name] if bits <= _MOST_BITS else math.inf


def is_product(value: Value) -> bool:
    """Whether each element is the result of a product on the tensor cores, or infinite."""
    if select := made_by(value, "math.where"):
        return all(is_product(arm) for arm in select.operands[1:])
    return made_by(value, "stage.wait") is not None or math.isinf(constant_of(value) or 0)
