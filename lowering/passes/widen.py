"""Does arithmetic on narrow types in 32 bits, which is what it means.

y = math.exp (x) : bf16        ->      wide = math.cast (x) : f32; e = math.exp (wide); y = math.cast (e) : bf16
"""

from __future__ import annotations

from cutile.grammar.dialects.pointwise import POINTWISE
from cutile.grammar.dtypes import BF16, BOOL, F16, F32
from cutile.grammar.nodes import Op
from cutile.lowering.rewrite import Replacement, Rewriter, is_tile, rewrite


def widen(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def is_paired(op: Op) -> bool:
    """Whether the hardware does an op on two 16-bit floats at once, with the same rounding."""
    return (
        op.name in ("math.add", "math.sub", "math.mul") and op.result.dtype in (BF16, F16) and is_tile(op.result.type)
    )


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name == "math.cast":
        source, target = op.operands[0].dtype, op.result.dtype
        value = b.cast(op.operands[0], source.arithmetic)
        if target is BOOL and source is not BOOL:
            return b.math("ne", value, 0)
        if source is BOOL and target is not BOOL:
            return b.math("where", value, b.constant(1, target), 0)
        return b.cast(b.cast(value, F32) if target.is_float and target.size < 4 else value, target)
    if is_paired(op):
        return None
    if op.name == "tile.print":
        op.operands[0] = b.cast(op.operands[0], op.operands[0].dtype.arithmetic)
    if (
        op.name.removeprefix("math.") in POINTWISE
        and (wide := op.operands[0].dtype.arithmetic).size > op.operands[0].dtype.size
    ):
        return b.cast(b.value(op.name, *(b.cast(operand, wide) for operand in op.operands)), op.result.dtype)
    return None
