"""Does in 32 bits the integer arithmetic that is proved to fit them, and spells out projections.

    i = tile.project (m) [map: tile.map<{M: 2}, offset: -1>]; j = math.max (i, 0)
    ->  j = math.cast (math.max (2 * m - 1, 0)) : i64

`saturate_indices` later brings the 64-bit start of a box into 32 bits, as TMA needs, if the array allows.

    stage.load (t, i)      ->      stage.load (t, math.cast (clip(i, -2^30, 2^31 - 2^24)) : i32)
"""

from __future__ import annotations

from collections.abc import Iterable

from cutile.grammar.dialects.stage import Access
from cutile.grammar.dtypes import I32, I64
from cutile.grammar.nodes import Op, Value, axes_of
from cutile.grammar.types import SIZE_CLASSES, Projection
from cutile.lowering.analysis.index_widths import Widths
from cutile.lowering.analysis.integers import Integers
from cutile.lowering.analysis.ir import has_trait
from cutile.lowering.rewrite import Index, Replacement, Rewriter, rewrite

FAR_OUTSIDE = -(2**30)


def narrow_indices(kernel: Op) -> Op:
    integers, wide = Integers(axes_of(kernel)), Widths(kernel).wide()

    def fits(value: Value) -> bool:
        return value.dtype is not I64 or integers.of(value).is_index

    def narrowed(b: Rewriter, value: Value) -> Value:
        return b.cast(value, I32) if value.dtype is I64 and fits(value) else value

    def rule(b: Rewriter, op: Op) -> Replacement:
        if op.name == "tile.project":
            dim, pairs = op["map"], zip(op.operands, op["map"].terms, strict=True)
            terms = [(tamed(b, narrowed(b, index), dim, factor), factor) for index, (_, factor) in pairs]
            result = b.cast(project(b, dim, terms, (op, dim) in wide).value, I64)
        elif _could_narrow(op) and all(map(fits, op.operands + op.results)):
            result = b.cast(b.value(op.name, *(narrowed(b, operand) for operand in op.operands)), op.result.dtype)
        else:
            if op.name == "tile.route" or (op.name == "math.cast" and op.result.dtype.is_float):
                op.operands[-1] = narrowed(b, op.operands[-1])
            return None
        integers.known[result] = integers.of(op.result)
        return result

    return rewrite(kernel, rule)


def _could_narrow(op: Op) -> bool:
    return has_trait(op, "any_width") and op.operands[-1].dtype is I64


def tamed(b: Rewriter, index: Value, dim: Projection, factor: int) -> Index:
    """An index that a kernel gives, made signed, and too small for a projection to wrap it back into the array."""
    signed = b.index(index).signed()
    if index.dtype.size < 8 or dim.is_quotient:
        return signed
    return signed.min(dim.limit(factor)).max(-dim.limit(factor))


def project(b: Rewriter, dim: Projection, terms: Iterable[tuple[Index, int]], wide: bool) -> Index:
    """A projection's index, from each of its terms with its coefficient."""
    terms, common = list(terms), dim.common_factor
    total = b.index(dim.offset // common)
    wide |= not dim.is_quotient and any(term.value.dtype is I64 for term, _ in terms)
    for term, factor in terms:
        total += (term.widened() if wide else term) * (factor // common)
    return total.floor_divide(dim.divisor // common)


def saturate_indices(kernel: Op) -> Op:
    return rewrite(kernel, _saturate)


def _saturate(b: Rewriter, op: Op) -> None:
    if op.name not in ("stage.load", "stage.store"):
        return
    access = Access.of(op)
    first = op.operands.index(access.tensor) + 1
    for place, (dim, index) in enumerate(zip(access.tensor.tensor.dims, access.indices, strict=True), first):
        is_huge = isinstance(dim, str) and b.axes[dim].size == "huge"
        if index.dtype is I64 and not index.tile.shape and not is_huge:
            op.operands[place] = b.index(index).min(SIZE_CLASSES["large"]).max(FAR_OUTSIDE).narrowed().value
