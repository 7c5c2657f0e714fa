"""Builds the indices of one place in each run of a gather."""

from __future__ import annotations

from cutile.grammar.dialects.stage import Access
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.lowering.rewrite import Rewriter


def sampled(b: Rewriter, value: Value, axis: str, step: int) -> Value:
    """Every `step`th place along an axis of a tile that `run_of` has looked into."""
    op = value.source
    if axis not in value.tile.axes or op is None:
        return value
    count = value.tile.sizes[axis] // step
    if op.name == "tile.iota":
        return (b.iota(axis, count) * step).value
    operands = [sampled(b, x, axis, step) if isinstance(x.type, ValueType) else x for x in op.operands]
    return b.value(
        op.name, *operands, type=ValueType.of(value.dtype, value.tile.sizes | {axis: count}), **op.attributes
    )


def in_pieces(b: Rewriter, access: Access, axis: str, length: int, dim: int | None) -> Access:
    """The access with indices for only the first place of each run."""
    indices = tuple(sampled(b, index, axis, length) for index in access.indices)
    return access._replace(indices=indices, axes=tuple(axis if i == dim else a for i, a in enumerate(access.axes)))
