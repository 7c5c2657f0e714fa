"""Takes a top-k of a small k by one round of reductions after another, which then are scheduled like any others.

    v, i = tile.topk (x, indices, present) [over: N, k: 2]
    ->  v0 = max (where (present, x, -inf)); i0 = min (where (x == v0, indices, ...))
        present = present & (indices != i0); v1 = max (where (present, x, -inf)); ...

`lower_topk` has the other methods.
"""

from __future__ import annotations

import math

from cutile.grammar.dialects.ranking import last_ranked
from cutile.grammar.dialects.tiles import identity
from cutile.grammar.nodes import Op, Value
from cutile.lowering.rewrite import Index, Rewriter, rewrite

_MOST_UNROLLED = 8


def unroll_topk(kernel: Op) -> Op:
    return rewrite(kernel, lambda b, op: by_rounds(b, op) if op.name == "tile.topk" and unrolls(op) else None)


def width_of(topk: Op) -> int:
    return topk.operands[0].tile.sizes.get(topk["over"], 1)


def _rounds(op: Op) -> int:
    return int(min(op["k"], width_of(op)))


def unrolls(op: Op) -> bool:
    return _rounds(op) <= _MOST_UNROLLED


def reduced(b: Rewriter, x: Value, axes: list[str], by: str) -> Value:
    for axis in axes:
        x = b.value("tile.reduce", x, over=axis, by=by) if axis in x.tile.axes else x
    return x


def _greatest(b: Rewriter, x: Value, left: Value, over: list[str]) -> tuple[Value, Value]:
    """The greatest of the elements that are left, or NaN if any is, and the places that have it."""
    best = reduced(b, b.math("where", left, x, identity("max", x.dtype)), over, "max")
    hits = b.math("eq", x, best)
    return best, b.math("or", hits, b.math("ne", x, x)) if x.dtype.is_float else hits


def _least(b: Rewriter, x: Value, left: Value, over: list[str]) -> tuple[Value, Value]:
    """The least of the elements that are left, or NaN if all are, and the places that have it."""
    numbers = b.math("and", left, b.math("eq", x, x)) if x.dtype.is_float else left
    best = reduced(b, b.math("where", numbers, x, identity("min", x.dtype)), over, "min")
    if not x.dtype.is_float:
        return best, b.math("eq", x, best)
    none = b.math("eq", reduced(b, b.math("where", numbers, 1, 0), over, "max"), 0)
    return b.math("where", none, math.nan, best), b.math("or", none, b.math("eq", x, best))


def by_rounds(b: Rewriter, op: Op) -> list[Value]:
    """Each round finds the best of the elements that are left. More than a few rounds make a loop."""
    (x, indices, present), over, into = op.operands, [op["over"]], op["into"]
    ascending = op.get("ascending", False)
    least, nowhere = last_ranked(x.dtype, ascending), identity("min", indices.dtype)

    def step(i: Index, left: Value, *found: Value) -> list[Value]:
        best, hits = (_least if ascending else _greatest)(b, x, left, over)
        first = reduced(b, b.math("where", b.math("and", hits, left), indices, nowhere), over, "min")
        here = b.iota(into, op.result.tile.sizes[into]).equals(i)
        updated = [b.math("where", here, *pair) for pair in zip((best, first), found, strict=True)]
        return [b.math("and", left, b.math("ne", indices, first)), *updated]

    state = [present, *(b.constant(fill, y.tile) for fill, y in zip((least, nowhere), op.results, strict=True))]
    if unrolls(op):
        for i in range(_rounds(op)):
            state = step(b.index(i), *state)
    else:
        state = b.loop(0, _rounds(op), state, step, unroll=4)
    _, values, firsts = state
    return [values, b.math("where", b.math("eq", firsts, nowhere), -1, firsts)]
