"""Does arithmetic on narrow types in 32 bits, which is what it means.

y = math.exp (x) : bf16        ->      wide = math.cast (x) : f32; e = math.exp (wide); y = math.cast (e) : bf16
"""

from __future__ import annotations

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dtypes import BOOL, E4M3, E5M2, F16, F32
from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite
from cutile.lowering.target import is_paired


def widen_arithmetic(kernel: Op) -> Op:
    return rewrite(rewrite(kernel, _arithmetic), _cast)


def _arithmetic(b: Rewriter, op: Op) -> Replacement:
    if op.name == "tile.print":
        op.operands[0] = b.cast(op.operands[0], op.operands[0].dtype.arithmetic)
    if op.name.removeprefix("math.") not in POINTWISE or is_paired(op):
        return None
    wide = op.operands[0].dtype.arithmetic
    if wide is op.operands[0].dtype:
        return None
    return b.cast(b.value(op.name, *(b.cast(operand, wide) for operand in op.operands)), op.result.dtype)


def _cast(b: Rewriter, op: Op) -> Replacement:
    """Leaves only the casts that are one instruction."""
    if op.name != "math.cast":
        return None
    value, target = op.operands[0], op.result.dtype
    if value.dtype in (E4M3, E5M2):
        value = b.cast(value, F16)  # which is exact
    if value.dtype is target:
        return value
    if value.dtype is BOOL:
        return b.math("where", value, b.constant(1, target), 0)
    value = b.cast(value, value.dtype.arithmetic)
    if target is BOOL:
        return b.math("ne", value, 0)
    return b.cast(b.cast(value, F32) if target.is_float and target.size < 4 else value, target)
