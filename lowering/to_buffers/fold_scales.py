"""Brings every way of scaling a product to one form: the product times one scalar.

    s = dot / sqrt(d)          ->      s = dot * (1 / sqrt(d))
    s = a * dot * b            ->      s = dot * (a * b)

Each changes a result by a rounding or two, which is less than the tensor cores' own error. The scalars must be known to
be positive and of modest size, so that nothing overflows that did not before.
"""

from __future__ import annotations

from cutile.grammar.dtypes import F32
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.floats import is_product, is_scale
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def fold_scales(kernel: Op) -> Op:
    scaled: dict[Value, tuple[Value, Value]] = {}  # each result, as a product and its scale

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name not in ("math.mul", "math.div") or op.result.dtype is not F32:
            return None
        x, factor = op.operands[::-1] if op.name == "math.mul" and not op.operands[0].tile.shape else op.operands
        if not x.tile.shape or not is_scale(factor, kernel) or not (x in scaled or is_product(x)):
            return None
        product, before = scaled.get(x) or (x, b.constant(1, F32))
        scale = factor if op.name == "math.mul" and x not in scaled else b.value(op.name, before, factor)
        if not is_scale(scale, kernel):
            return None
        scaled[result := b.math("mul", product, scale)] = product, scale
        return result

    return rewrite(kernel, rule)
