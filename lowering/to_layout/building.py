"""Builds ops among tiles that have layouts already."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cutile.grammar.dtypes import BOOL, DTYPES, I32, DType
from cutile.grammar.layout import Digit, Layout
from cutile.grammar.nodes import Value
from cutile.grammar.types import BufferType, ValueType
from cutile.lowering import scratch
from cutile.lowering.analysis.ir import is_tile
from cutile.lowering.rewrite import Rewriter
from cutile.lowering.target import HOPPER
from cutile.lowering.to_layout.algebra import gathered, laid_out, layout_of, regrouped, vectorised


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


def gather(b: Rewriter, tiles: Sequence[Value], axis: str, private: bool = False) -> list[Value]:
    """Tiles of one layout, with all of an axis in each warp, after one trip through shared memory.

    Where lanes hold neighbouring vectors along another axis, that one is contiguous there, to keep their banks apart.
    """
    given, layout = layout_of(tiles[0]), gathered(layout_of(tiles[0]), axis)
    last = given.threads[0].axis
    if last != axis and given.run(last) * tiles[0].dtype.size >= HOPPER.vector_bytes:
        layout = vectorised(layout, last)
    else:
        last = axis
    shape = tuple(sorted(tiles[0].tile.shape, key=lambda side: side[0] == last))
    buffers = scratch.share(b, [(x, BufferType(x.dtype, shape)) for x in tiles], private=private)
    return [scratch.read(b, buffer, laid_out(x, layout)) for x, buffer in zip(tiles, buffers, strict=True)]


def as_words(b: Rewriter, x: Value) -> Value:
    """The bits of each element, in 32 bits if it has fewer."""
    if x.dtype is BOOL:
        return b.math("where", x, 1, 0)
    return x if x.dtype.size >= 4 else b.cast(b.bitcast(x, DTYPES[f"u{8 * x.dtype.size}"]), I32)


def from_words(b: Rewriter, words: Value, dtype: DType) -> Value:
    if dtype is BOOL:
        return b.math("ne", words, 0)
    return words if dtype.size >= 4 else b.bitcast(b.cast(words, DTYPES[f"u{8 * dtype.size}"]), dtype)


def at_place(b: Rewriter, x: Value, axis: str, place: int) -> Value:
    """One place of a tile along an axis."""
    return b.value("stage.window", x, type=ValueType.of(x.dtype, x.tile.sizes | {axis: 1}), axis=axis, offset=place)
