"""Rewrites pointwise arithmetic into its cheapest form, which may round differently.

    m = max(where(c, s * scale, -inf))       ->      m = max(where(c, s, -inf)) * scale
    exp(s * scale - m)                       ->      exp2(fma(s, scale * log2(e), -m * log2(e)))
    acc / total                              ->      acc * (1 / total), if the quotient is then rounded to 16 bits
    tile.mask (x, n)                         ->      where(iota < n, x, fill)

A scale moves only if it is known to be positive. It folds into the exponent only for scores that come from a
contraction, as only those are short of arithmetic units, and only if `m` is one for each of its rows. Of one for each
column, a thread holds too many for the test that large ones need. If those are loaded, as in a backward pass, they need
no test beside a scale that rounds: the difference already errs in proportion to them. But scores that may be -inf need
one, as the least float for `m` would overflow to +inf beside them.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.tiles import constant
from cutile.grammar.dtypes import BF16, F16, F32
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.floats import is_product, is_scale
from cutile.lowering.analysis.ir import constant_of, find, made_by, maker
from cutile.lowering.analysis.uses import users
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite

LOG2_E = math.log2(math.e)
_MODEST = 256.0


def fast_math(kernel: Op) -> Op:
    uses = users(kernel)
    shared = {op.result for op in find(kernel, "math.mul") if op.result.dtype is F32 and len(uses[op.result]) > 1}
    rough = {
        op.result for op in find(kernel, "math.div") if op.result.dtype is F32 and _is_only_rounded(op.result, uses)
    }

    columns = {(mma.result.tile.shape, mma["columns"]) for mma in find(kernel, "stage.mma")}

    def scaled(value: Value) -> tuple[Value, Value] | None:
        """`value` as a tile and a positive scalar."""
        product = made_by(value, "math.mul")
        for x, scale in (product.operands, product.operands[::-1]) if product and value.dtype is F32 else ():
            if x.tile.shape and is_scale(scale, kernel):
                x.name = x.name or value.name  # which will stand in its place
                return x, scale
        return None

    def where(b: Rewriter, condition: Value, x: Value, y: Value, *, name: str = "") -> Value:
        for kept, other, order in ((x, y, 1), (y, x, -1)):
            if (fill := constant_of(other)) is None or kept.tile.count < other.tile.count:
                continue
            kept.name = kept.name or name
            if math.isinf(fill) and (pair := scaled(kept)):
                shared.add(product := b.math("mul", where(b, condition, *(pair[0], other)[::order]), pair[1]))
                return product
            if (cast := made_by(kept, "math.cast")) and cast.operands[0].dtype is F32 and kept.dtype in (BF16, F16):
                wide = b.constant(float(constant(fill, kept.dtype)), F32)
                return b.cast(where(b, condition, *(cast.operands[0], wide)[::order]), kept.dtype)
        return b.math("where", condition, x, y)

    def rule(b: Rewriter, op: Op) -> Replacement:
        x = op.operands[0] if op.operands else None
        if x is None:
            return None
        if op.name == "tile.mask":
            inside = b.iota(op["axis"], x.tile.sizes[op["axis"]]) < op.operands[1]
            return where(b, inside.named("inside").value, x, b.constant(op.get("fill", 0), x.dtype))
        if op.name == "math.where":
            return where(b, *op.operands, name=op.result.name)
        if op.name == "tile.reduce" and op["by"] in ("max", "min") and (pair := scaled(x)):
            return b.math("mul_rn", b.value("tile.reduce", pair[0], **op.attributes), pair[1])
        if op.name in ("math.exp", "math.exp2") and x.dtype is F32:
            base = LOG2_E if op.name == "math.exp" else 1.0
            difference = made_by(x, "math.sub")
            if difference and difference.operands[1].tile.count < x.tile.count:
                scores, scale = scaled(difference.operands[0]) or (difference.operands[0], b.constant(1, F32))
                by_rows = all((x.tile.shape, axis) not in columns for axis in difference.operands[1].tile.axes)
                if is_product(scores) and scores.tile.shape == x.tile.shape:
                    top = difference.operands[1]
                    if by_rows:
                        return _fused_exponent(b, scores, scale, top, base)
                    if _is_inexact(scale) and _is_given(top) and made_by(scores, "stage.wait"):
                        return _folded_exponent(b, scores, scale, top, base)
            return b.math("exp2", b.math("mul", x, base))
        if op.name == "math.div" and x.dtype is F32 and 1 <= abs(constant_of(x) or 0) <= 2 and not x.tile.shape:
            return b.math("mul", b.math("rcp", op.operands[1]), x)
        if op.name == "math.div" and op.result in rough:
            return _quick_quotient(b, *op.operands)
        return None

    rewrite(kernel, rule)
    for product in shared:  # fused into an addition, it would differ from itself in its other uses
        maker(product).name = "math.mul_rn"
    return kernel


def _is_only_rounded(value: Value, uses: dict[Value, list[Op]], depth: int = 0) -> bool:
    """Whether a value, or its product with others, is only ever rounded to a float of 16 bits or fewer."""
    return depth < 4 and all(
        (op.name == "math.cast" and op.result.dtype.is_float and op.result.dtype.size < 4)
        or (op.name == "math.mul" and _is_only_rounded(op.result, uses, depth + 1))
        for op in uses[value]
    )


def _quick_quotient(b: Rewriter, x: Value, y: Value) -> Value:
    """One reciprocal serves all that share a divisor. Both are first scaled, if it would overflow or underflow."""
    terms = total.operands if (total := made_by(y, "math.add")) else []
    if 1 in map(constant_of, terms) and any(made_by(term, "math.exp", "math.exp2") for term in terms):  # so not small
        return b.math("mul", b.math("mul", x, 0.25), b.math("rcp", b.math("mul", y, 0.25)))
    if y.tile.count == max(x.tile.count, y.tile.count):
        return b.math("div_fast", x, y)
    size = b.math("abs", y)
    large = b.math("where", b.math("lt", 2.0**100, size), b.constant(2.0**-32, F32), 1.0)
    scale = b.math("where", b.math("lt", size, 2.0**-100), 2.0**64, large)
    return b.math("mul", b.math("mul", x, scale), b.math("rcp", b.math("mul", y, scale)))


def _fused_exponent(b: Rewriter, scores: Value, scale: Value, top: Value, base: float) -> Value:
    """The fused form errs in proportion to `top`, so rows where that is not modest subtract it first."""
    fused = b.math("where", b.math("lt", _MODEST, b.math("abs", top)), 0.0, top)
    shifted = b.math("rescale", scores, scale, excess := b.math("sub", top, fused))
    fused.name, excess.name = "modest_top", "excess"
    return _folded_exponent(b, shifted, scale, fused, base)


def _folded_exponent(b: Rewriter, scores: Value, scale: Value, top: Value, base: float) -> Value:
    slope, bias = b.math("mul", scale, base), b.math("mul", top, -base)
    slope.name, bias.name = "scale_log2", "bias_log2"
    return b.math("exp2", b.math("fma", scores, slope, bias))


def _is_inexact(scale: Value) -> bool:
    """Whether multiplying by a scale may round."""
    return math.frexp(constant_of(scale) or 0)[0] != 0.5


def _is_given(top: Value) -> bool:
    """Whether a tile comes straight from memory, so that nothing ties it to the way in which the scores are rounded."""
    cast = made_by(top, "math.cast")
    return made_by(cast.operands[0] if cast else top, "stage.load", "stage.read") is not None
