"""Removes the masks that change nothing: those over whole tiles, and zeros where a load gives zeros already.

x = stage.load (a, k) [axes: [K]]; y = tile.mask (x, min(K - k, 64)) [axis: K]      ->      y is x
"""

from __future__ import annotations

from cutile.grammar.declare import Axes
from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Op, Value
from cutile.lowering.analysis.integers import Form, bounds, reaches_edge
from cutile.lowering.analysis.ir import has_trait, made_by
from cutile.lowering.rewrite import Replacement, Rewriter, rewrite


def eliminate_masks(kernel: Op) -> Op:
    return rewrite(kernel, _rule)


def _rule(b: Rewriter, op: Op) -> Replacement:
    if op.name != "tile.mask":
        return None
    (x, count), axis, fill = op.operands, op["axis"], op.get("fill", 0)
    if all(form.at_least(Form(x.tile.sizes[axis])) for form in bounds(count, upper=False)):
        return x
    if fill == 0 and _is_zero_from(x, axis, count, b.axes):
        return x
    inner = made_by(x, "tile.mask")
    if inner and inner["axis"] == axis and inner.get("fill", 0) == fill:
        return b.value("tile.mask", inner.operands[0], b.math("min", count, inner.operands[1]), **op.attributes)
    return None


def _is_zero_from(x: Value, axis: str, count: Value, axes: Axes, depth: int = 0) -> bool:
    op = x.source
    if op is None or axis not in x.tile.axes or depth > 6:
        return False
    if op.name == "stage.load":
        tensor, indices, along, _ = Access.of(op)
        dims = zip(tensor.tensor.dims, indices, along, strict=True)
        size = x.tile.sizes[axis]
        return any(a == axis and not i.tile.shape and reaches_edge(count, i, size, dim, axes) for dim, i, a in dims)
    if op.name == "tile.mask" and op.get("fill", 0) == 0:
        return _is_zero_from(op.operands[0], axis, count, axes, depth + 1)
    return has_trait(op, "keeps_zero") and all(_is_zero_from(x, axis, count, axes, depth + 1) for x in op.operands)
