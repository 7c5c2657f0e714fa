"""Values whose gradient is not that of the way in which they are computed."""

from __future__ import annotations

from cutile.grammar.dtypes import BOOL
from cutile.language.context import build
from cutile.language.overhang import join_spans, sizes_of
from cutile.language.shaping import broadcast
from cutile.language.tiles import Tile, TileLike, as_tile


def straight_through(value: TileLike, surrogate: TileLike) -> Tile:
    """`value`, with the gradient of `surrogate`, as in `ct.straight_through(ct.round(x), x)`. Only `value` is run."""
    b, value = build(), as_tile(value)
    surrogate = as_tile(surrogate, value.dtype)
    spans = join_spans([value.spans, surrogate.spans])
    arms = [broadcast(x.value, sizes_of(spans)) for x in (value, surrogate)]
    return Tile(b.value("math.where", b.constant(True, BOOL), *arms, follows="always"), spans)


def stop_gradient(value: TileLike) -> Tile:
    """`value`, taken for a constant by the backward pass."""
    return straight_through(value, 0)
