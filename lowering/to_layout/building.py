"""Builds ops among tiles that have layouts already."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import Value
from cutile.grammar.types import ValueType
from cutile.lowering.analysis.ir import is_tile
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.to_layout.algebra import laid_out, layout_of, regrouped


@contextmanager
def in_layout(b: Rewriter, layout: Layout | None) -> Iterator[None]:
    """Each tile that is built within and states no layout gets this one, less the axes that it lacks."""
    first = len(b.block.ops)
    yield
    for value in (value for op in b.block.ops[first:] for value in op.results):
        if layout and is_tile(value.type) and value.tile.layout is None:
            value.type = laid_out(value, layout.project(value.tile.axes))


def regroup(b: Rewriter, x: Value, source: Sequence[Digit], target: Sequence[Digit]) -> Value:
    """A `tile.regroup` that leaves each element in its thread."""
    source, target = (tuple(digit for digit in digits if digit.size > 1) for digits in (source, target))
    type = laid_out(x, regrouped(layout_of(x), source, target))
    return b.value("tile.regroup", x, type=type, source=source, target=target)


def at_place(b: Rewriter, x: Value, axis: str, place: int) -> Value:
    """One place of a tile along an axis."""
    return b.value("stage.window", x, type=ValueType.of(x.dtype, x.tile.sizes | {axis: 1}), axis=axis, offset=place)
